use std::fs;

use super::*;
use crate::commands::runs::git::git;

const TESTED: (&str, &str) = ("package.json", r#"{"scripts": {"test": "tape"}}"#);
const PYTHON_TEST: (&str, &str) = ("tests/test_a.py", "");

fn in_checkout<T>(files: &[(&str, &str)], look: impl FnOnce(&Checkout) -> T) -> T {
    let folder = tempfile::tempdir().unwrap();
    let top = folder.path().canonicalize().unwrap();
    git(&top, ["init", "--quiet"]).unwrap();
    for (name, content) in files {
        let path = top.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        match content.strip_prefix("-> ") {
            Some(target) => std::os::unix::fs::symlink(target, path).unwrap(),
            None => fs::write(path, content).unwrap(),
        }
    }
    look(&Checkout::open(&top).unwrap())
}

/// Each toolchain as `presets | install | setup | check`.
fn commands(files: &[(&str, &str)]) -> Vec<String> {
    let describe = |it: &Toolchain| {
        let check = it.check.clone().unwrap_or_default();
        [it.presets.join(" "), it.install.join("; "), it.setup.join("; "), check].join(" | ")
    };
    in_checkout(files, |checkout| detect(checkout).unwrap().iter().map(describe).collect())
}

#[track_caller]
fn assert_has(files: &[(&str, &str)], parts: &[&str]) {
    let commands = commands(files);
    assert_eq!(commands.len(), 1, "{commands:#?}");
    for part in parts {
        assert!(commands[0].contains(part), "{part:?} is not in {:?}", commands[0]);
    }
}

#[test]
fn each_lock_file_gives_its_managers_commands() {
    assert_eq!(commands(&[TESTED, ("package-lock.json", "{}")]), ["npm | npm ci |  | npm test"]);
    assert_has(&[TESTED], &["npm install --no-package-lock"]);
    assert_has(
        &[TESTED, ("pnpm-lock.yaml", "lockfileVersion: '6.0'")],
        &["pnpm@8", "pnpm install --frozen-lockfile", "| pnpm test"],
    );
    assert_has(&[TESTED, ("yarn.lock", "# v1")], &["yarn@1", "--frozen-lockfile", "| yarn test"]);
    assert_has(&[TESTED, ("yarn.lock", "__metadata:")], &["cli-dist@4", "--immutable"]);
    assert_has(
        &[("requirements.txt", "six"), ("requirements-dev.txt", "PyTest"), PYTHON_TEST],
        &[
            "-r requirements.txt; .venv/bin/pip install -r requirements-dev.txt |  | .venv/bin/python -m pytest",
        ],
    );
    assert_has(
        &[("pyproject.toml", "dependency-groups.tests = []"), ("uv.lock", "pytest"), PYTHON_TEST],
        &["--no-install-workspace --group tests | uv sync", "uv run --frozen --group tests python"],
    );
    assert_has(
        &[("pyproject.toml", ""), ("poetry.lock", "pytest"), PYTHON_TEST],
        &["pip |", "poetry install --no-root", "| poetry run python -m pytest"],
    );
    assert_has(&[("Cargo.toml", ""), ("Cargo.lock", "")], &["cargo | cargo fetch", "cargo test"]);
    assert_eq!(commands(&[("go.mod", "")]), ["go | go mod download |  | go test ./..."]);
    assert_has(&[("pom.xml", "")], &["apt maven |", "go-offline", "mvn --batch-mode test"]);
}

#[test]
fn what_needs_the_source_is_left_to_the_set_up() {
    let member = ("packages/a/package.json", r#"{"scripts": {"prepare": "tsc"}}"#);
    assert_has(&[TESTED, ("package-lock.json", ""), member], &["| npm ci --ignore-scripts | npm"]);
    assert_has(
        &[("package.json", member.1)],
        &["delete scripts.prepare; npm", "| npm run prepare |"],
    );
    assert_has(&[("requirements.txt", "-e .")], &["venv .venv | .venv/bin/pip install -r"]);
    assert_has(
        &[("pyproject.toml", "[project.optional-dependencies]\ntest = ['pytest']"), PYTHON_TEST],
        &["venv .venv | .venv/bin/pip install -e '.[test]'"],
    );
}

#[test]
fn a_check_is_one_that_the_project_really_has() {
    let placeholder = r#"{"scripts": {"test": "echo \"Error: no test specified\" && exit 1"}}"#;
    assert!(commands(&[("package.json", placeholder)])[0].ends_with("|  | "));
    assert!(commands(&[("requirements.txt", "pytest")])[0].ends_with("|  | "));
    assert_has(&[("requirements.txt", ""), PYTHON_TEST], &["pip install pytest"]);
    assert_has(&[("requirements.txt", ""), ("manage.py", ""), PYTHON_TEST], &["manage.py test"]);
    let script = |files| in_checkout(files, |checkout| test_script(checkout.top()).unwrap());
    assert_eq!(script(&[("Makefile", "tests := a\r\ntest : all\r\n")]).unwrap(), "make test");
    assert_eq!(script(&[("Makefile", "test := a"), ("script/test", "")]).unwrap(), "./script/test");
    assert_eq!(script(&[("Makefile", "test-all:")]), None);
}

#[test]
fn the_declared_manager_wins_and_its_version_stays_text() {
    let declaring =
        |manager: &str| format!("\u{feff}{{\r\n\"packageManager\": \"{manager}\"}}\r\n");
    let stale = ("yarn.lock", "");
    assert_has(&[("package.json", &declaring("pnpm@9.1.0+sha512.ab")), stale], &["pnpm@9.1.0;"]);
    assert_has(&[("package.json", &declaring("pnpm@9; reboot"))], &["pnpm@10; pnpm install"]);
}

#[test]
fn only_files_that_a_run_would_get_count() {
    let ignored = [TESTED, ("package-lock.json", "{}"), (".gitignore", "package-lock.json")];
    assert_has(&ignored, &["npm install"]);
    assert_eq!(commands(&[("requirements.txt", "-> /etc/passwd")]), [""; 0]);
    let broken = in_checkout(&[("package.json", "{")], |checkout| detect(checkout).map(drop));
    assert_eq!(broken.unwrap_err().to_string(), "cannot read package.json");
}

#[test]
fn a_language_that_the_top_lacks_is_found_one_folder_down() {
    let files = [
        ("go.mod", ""),
        ("tools/go.mod", ""),
        ("web app/Cargo.toml", ""),
        ("docs/requirements.txt", ""),
    ];
    let commands = commands(&files);
    assert_eq!(commands.len(), 2, "{commands:#?}");
    assert!(commands[0].ends_with("(cd './web app'; cargo test --workspace)"), "{commands:#?}");
}

#[test]
fn a_dependency_at_github_adds_that_preset() {
    let lock = ("Cargo.lock", "source = \"git+https://github.com/acme/lib#0\"");
    assert_has(&[("Cargo.toml", ""), lock], &["cargo github |"]);
    let own_address = r#"{"repository": {"url": "git+https://github.com/acme/web"}}"#;
    assert_has(&[("package.json", own_address)], &["npm | npm"]);
}

#[test]
fn a_registrys_token_is_named_and_never_granted() {
    let files = [TESTED, (".npmrc", "//npm.a.test/x/:_authToken=${NPM_TOKEN}\r\n")];
    let found = in_checkout(&files, |checkout| detect(checkout).unwrap());
    assert!(found[0].notes[0].contains("--to npm.a.test --env NPM_TOKEN"), "{:?}", found[0].notes);
}
