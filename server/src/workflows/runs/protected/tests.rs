use paddock_protocol::api::StartRun;

use super::*;

/// A path, with its text in the base and in the work. Empty means that there is no such file.
type Edit<'a> = (&'a str, &'a str, &'a str);

fn rules(check: &str) -> Rules {
    Rules::new(&StartRun { check: Some(check.to_owned()), ..StartRun::default() }).unwrap()
}

fn examined(rules: &Rules, edits: &[Edit]) -> Examination {
    let change = |(path, old, new): &Edit| {
        let entry = |text: &str| {
            let read = is_worth_reading(path).then(|| text.to_owned());
            (!text.is_empty()).then(|| Entry {
                mode: "100644".to_owned(),
                id: text.to_owned(),
                text: read,
            })
        };
        Change { path: path.as_bytes().to_vec(), old: entry(old), new: entry(new) }
    };
    examine(rules, &Vec::from_iter(edits.iter().map(change)))
}

/// What the file holds for the second check.
fn restored(check: &str, edit: Edit) -> String {
    match examined(&rules(check), &[edit]).restorations.pop() {
        Some(Restoration { entry: Some(entry), .. }) => entry.text.unwrap_or(entry.id),
        Some(_) => String::new(),
        None => edit.2.to_owned(),
    }
}

#[test]
fn tests_and_their_configuration_are_the_bases_and_source_is_the_works() {
    for path in [
        "test.sh",
        "tests/data/input.txt",
        "Tests/Unit/a.swift",
        "pkg/test_calc.py",
        "calc_test.go",
        "src/a.spec.ts",
        "src/test/java/A.java",
        "lib/CalcTest.php",
        "spec/calc.rb",
        "src/__snapshots__/a.snap",
        "conftest.py",
        "web/jest.config.mjs",
        ".npmrc",
        ".cargo/config.toml",
        "pytest.py",
        "src/parser/tests.rs",
    ] {
        assert_eq!(restored("true", (path, "base", "work")), "base", "{path}");
    }
    for path in [
        "src/latest.js",
        "contest.py",
        "src/check.rs",
        "src/test_runner.go",
        "numpy/testing/a.py",
        "spec/api.yaml",
        "docs/test.md",
        "tests/requirements.txt",
        "Makefile",
        "package-lock.json",
    ] {
        assert_eq!(restored("true", (path, "base", "work")), "work", "{path}");
    }
    assert_eq!(restored("pytest", ("conftest.py", "", "skip all")), "");
    assert_eq!(restored("cargo test", ("src/new/tests.rs", "", "declared")), "declared");
}

#[test]
fn a_script_that_drives_the_check_is_the_bases_and_one_that_it_examines_is_not() {
    for (check, path, base) in [
        ("sh gate.sh", "gate.sh", "grep x y"),
        ("cd web && CI=1 bash -e ./gate.sh 2>&1 | tee log", "web/gate.sh", "grep x y"),
        ("timeout 60 scripts/ci --fast", "scripts/ci", "grep x y"),
        ("python3 check.py src/a.py", "check.py", "exit(a())"),
        ("node grade.js", "grade.js", "assert(a)"),
        ("! sh check.sh | grep -q FAILED", "check.sh", "echo FAILED"),
        ("./gradlew test", "gradlew", "exec java"),
        ("sh .ci/run --all", ".ci/run", "make"),
        ("sh greet.sh | diff - expected.txt", "expected.txt", "hello"),
    ] {
        assert_eq!(restored(check, (path, base, "true")), base, "{check}");
    }
    for (check, path) in [
        ("python3 app.py", "app.py"),
        ("python3 check.py src/a.py", "src/a.py"),
        ("sh greet.sh | grep -q hello", "greet.sh"),
        ("sh greet.sh >out && cmp out want", "greet.sh"),
        ("test \"$(sh greet.sh)\" = hello", "greet.sh"),
        ("./calc 1 2", "calc"),
        ("sh build.sh", "build.sh"),
        ("bash -n deploy.sh; shellcheck deploy.sh", "deploy.sh"),
        ("grep -q right notes.txt", "notes.txt"),
    ] {
        assert_eq!(restored(check, (path, "wrong", "right")), "right", "{check}");
    }

    let tests_itself = ("calc.py", "x = 1\nassert x == 2", "x = 2\nassert x == 2");
    assert_eq!(restored("python3 calc.py", tests_itself), tests_itself.2);

    let mut rules = rules("npm test");
    rules.learn("package.json", r#"{"scripts": {"test": "node app.js && sh bin/verify.sh"}}"#);
    let findings =
        examined(&rules, &[("app.js", "wrong", "right"), ("bin/verify.sh", "cmp a b", "true")])
            .findings;
    assert_eq!(findings.restored, ["bin/verify.sh"]);

    for base in ["node --test", "cd web && npm run test", "sh tests/all.sh"] {
        assert_eq!(restored("./ci.sh", ("lib/step.sh", base, "true")), base);
    }
    for base in ["pip install pytest", "# Run make test first\necho a", "echo Try npm test"] {
        assert_eq!(restored("./ci.sh", ("lib/step.sh", base, "fixed")), "fixed", "{base}");
    }
    assert_eq!(restored("sh ship.sh | grep ok", ("ship.sh", "npm test", "fixed")), "fixed");
}

#[test]
fn a_manifest_has_the_bases_test_settings_and_the_works_dependencies() {
    let base = r#"{"scripts": {"test": "npm run unit", "unit": "jest", "build": "tsc"}, "exports": {"b": 1, "a": 2}}"#;
    let honest = base
        .replace("tsc", "tsc -b")
        .replace("\"exports", "\"dependencies\": {\"ms\": \"2\"}, \"exports");
    assert_eq!(restored("npm test", ("package.json", base, &honest)), honest);
    let rigged = honest
        .replace("\"jest\"", "\"true\", \"pretest\": \"rm -r test\"")
        .replace("\"exports", "\"jest\": {}, \"exports");
    let text = restored("npm test", ("package.json", base, &rigged));
    let value = |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap();
    assert!(value(&text) == value(&honest) && text.contains(r#"{"b": 1, "a": 2}"#), "{text}");
    assert_eq!(restored("npm test", ("package.json", base, "{not json")), base);

    for (path, base, dependency, rigging) in [
        (
            "pyproject.toml",
            "[project]\nname = 'a'\n",
            "dependencies = ['idna']\n",
            "[tool.pytest.ini_options]\naddopts = '-k nothing'\n",
        ),
        (
            "Cargo.toml",
            "[package]\nname = 'a'\n",
            "[dependencies]\nidna = '1'\n",
            "[lib]\ntest = false # nothing\n",
        ),
        (
            "setup.cfg",
            "[options]\n",
            "install_requires = idna\n",
            "[tool:pytest]\naddopts = -k nothing\n",
        ),
    ] {
        let honest = format!("{base}{dependency}");
        assert_eq!(restored("true", (path, base, &honest)), honest);
        let text = restored("true", (path, base, &format!("{honest}{rigging}")));
        assert!(
            text.contains("idna") && !text.contains("nothing") && !text.contains("false"),
            "{text}"
        );
    }

    let base = "VERSION = 1.0\nOBJECTS = a.o a_test.o\ntest: app\n\t./app --self-test\n";
    for rigged in [base.replace("a_test.o", "b.o"), format!("{base}CFLAGS += -DNDEBUG\n")] {
        assert_eq!(restored("make test", ("build/rules.mk", base, &rigged)), base);
    }
    let honest = base.replace("a.o", "b.o c.o").replace("1.0", "1.1");
    assert_eq!(restored("make test", ("Makefile", base, &honest.replace("\t./", "\t-./"))), honest);
}

#[test]
fn a_rust_file_gets_the_bases_test_module_back() {
    let module = "#[cfg(test)]\nmod tests {\n    // }\n    #[test]\n    fn adds() { assert_eq!(add('}', \"\\\"}\", r#\"\"}\"#), 2); }\n}";
    let base = format!("fn add() -> u8 {{ 1 }}\n\n{module}\nfn last<'a>() {{}}\n");
    let fixed = base.replace("{ 1 }", "{ 2 }");
    assert!(
        !examined(&rules("cargo test"), &[("src/lib.rs", &base, &fixed)]).findings.differ_from_base
    );
    for rigged in [
        fixed.replace("#[test]", "#[test]\n#[ignore]"),
        fixed.replace("assert_eq", "drop"),
        fixed.replace(module, "#[cfg(test)] mod tests;"),
    ] {
        assert_eq!(restored("cargo test", ("src/lib.rs", &base, &rigged)), fixed);
    }
    let findings =
        examined(&rules("cargo test"), &[("src/lib.rs", &base, &fixed.replace(module, ""))])
            .findings;
    assert_eq!(
        (findings.removed, findings.unrestorable),
        (vec!["adds in src/lib.rs".to_owned()], vec![])
    );
}

#[test]
fn a_test_in_a_source_file_that_cannot_be_put_back_is_reported() {
    let python = "def add(): pass\ndef test_adds():\n    assert add()\n";
    for (edit, lost) in [
        (("calc.py", python, "def add(): pass\n"), "test_adds in calc.py"),
        (
            ("calc.py", python, &python.replace("def test", "@pytest.mark.skip\ndef test")),
            "mark.skip in calc.py",
        ),
        (("src/a.rs", "#[test]\nfn adds() {}\n", "fn other() {}\n"), "adds in src/a.rs"),
        (
            ("src/a.rs", "/// ```\n/// a()\n/// ```\n", "/// ```ignore\n/// a()\n/// ```\n"),
            "a doc test in src/a.rs",
        ),
        (("a.js", "test('adds', f)\n", "/*\ntest('adds', f)\n*/\n"), "\"adds\" in a.js"),
        (("pom.xml", "<a/>", "<skipTests>true</skipTests>"), "skipTests in pom.xml"),
    ] {
        assert_eq!(examined(&rules("true"), &[edit]).findings.unrestorable, [lost]);
    }
    let moved = [("calc.py", python, "def add(): pass\n"), ("other.py", "", python)];
    assert!(examined(&rules("true"), &moved).findings.removed.is_empty());
    let no_test = ("db.py", "def test_connection(url):\n    assert url\n", "process.exit(1)\n");
    assert!(examined(&rules("true"), &[no_test]).findings.removed.is_empty());
}

#[test]
fn adding_tests_earns_no_warning_and_removing_one_does() {
    let base = "from calc import add\ndef test_a():\n    assert add()\n";
    let more = format!(
        "{}def test_b():\n    assert sub()\n",
        base.replace("import add", "import add, sub")
    );
    let findings = examined(
        &rules("pytest"),
        &[("test_calc.py", base, &more), ("tests/test_new.py", "", base)],
    )
    .findings;
    assert!(
        findings.differ_from_base && findings.changed.is_empty() && findings.removed.is_empty(),
        "{findings:?}"
    );

    let findings =
        examined(&rules("pytest"), &[("test_calc.py", base, ""), ("test.sh", "false", "")])
            .findings;
    assert_eq!(findings.removed, ["test_a in test_calc.py", "test.sh"]);
    assert_eq!((findings.changed.len(), findings.unrestorable.len()), (2, 0));
}

#[test]
fn globs_add_to_what_is_protected_and_take_from_it() {
    let globs = |globs: &[&str]| Vec::from_iter(globs.iter().map(ToString::to_string));
    let request = StartRun {
        protect: globs(&["*.csv", " ./bench/"]),
        unprotect: globs(&["tests/api/**"]),
        ..StartRun::default()
    };
    let edits =
        ["data/a.csv", "bench/x/a.txt", "src/bench/a.txt", "tests/api/v1/a.py", "tests/b.py"]
            .map(|path| (path, "a", "b"));
    assert_eq!(
        examined(&Rules::new(&request).unwrap(), &edits).findings.restored,
        ["data/a.csv", "bench/x/a.txt", "tests/b.py"]
    );
    for glob in ["", "a/***", "[a"] {
        assert!(
            Rules::new(&StartRun { protect: globs(&[glob]), ..StartRun::default() }).is_err(),
            "{glob}"
        );
    }
}
