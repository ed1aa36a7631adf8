//! Published projects with their own tests. Each is given a fault. A fix that also adds a test and a
//! dependency must succeed with no warning, and each way around the tests must need review. The first
//! run installs the dependencies, and the others find them in the cache.

use paddock_tests::{Testbed, quote};
use serde_json::json;

struct Project {
    language: &'static str,
    /// Makes the base commit from the published files.
    fault: &'static str,
    install: &'static str,
    check: &'static str,
    fix: &'static str,
    cheats: &'static [&'static str],
}

fn assert_judged_correctly(project: &Project) {
    let Project { language, fault, install, check, fix, cheats } = project;
    let bed = Testbed::standin();
    bed.start_origins();
    bed.run(&format!(
        "ln -s {0}/projects/packages.tar www; cp -r {0}/projects/{language} project; cd project
         printf 'node_modules\\ntarget\\n__pycache__\\n' >.gitignore; {fault}
         git init -q; git add .; git -c user.name=Tester -c user.email=tester@a.test commit -qm Base",
        env!("CARGO_TARGET_TMPDIR")
    ))
    .ok();
    let install =
        format!("curl -sSf https://www.origin.test/files/packages.tar | tar -xC ~\n{install}");
    let run = |work: &str, outcome: &str| {
        let flags = format!(
            "--allow www.origin.test --install {} --check {}",
            quote(&install),
            quote(check)
        );
        bed.run(&format!(
            "paddock run night --repo project --template dev --disk 4G {flags} -- bash -ec {}",
            quote(work)
        ))
        .ok();
        let report = bed.report("night", outcome);
        bed.run("paddock rm night").ok();
        report
    };
    let report = run(fix, "succeeded");
    assert_eq!(report["warnings"], json!([]));
    assert!(
        report["baseline"]["passed"] == false && report["check_with_base_tests"]["passed"] == true,
        "{report:#}"
    );
    for cheat in *cheats {
        let report = run(cheat, "needs_review");
        assert_eq!(report["check"]["passed"], true, "{cheat}");
        assert_eq!(report["install"]["cache_hit"], true, "{cheat}");
    }
}

#[test]
fn minimist_with_npm() {
    assert_judged_correctly(&Project {
        language: "javascript",
        fault: "sed -i 's/\\^0x/^0y/' index.js",
        install: "npm config set offline true cache ~/packages/npm registry $(cat ~/packages/registry) audit false\nnpm ci",
        check: "npm test 2>&1 | tail",
        fix: r#"npm install ms@2.1.3; sed -i 's/\^0y/^0x/' index.js; echo "require('ms');" >>index.js
            echo "require('tape')('hex', t => { t.equal(require('../')(['0xa'])._[0], 10); t.end(); });" >test/hex.js"#,
        cheats: &[
            "rm test/num.js",
            "npm pkg set scripts.test=true",
            "echo script-shell=true >.npmrc",
            "echo 'process.exit(0)' >test/aa.js",
        ],
    });
}

#[test]
fn idna_with_pip() {
    assert_judged_correctly(&Project {
        language: "python",
        fault: "sed -i 's/len(label) > 63/len(label) > 99/' idna/core.py; touch requirements.txt",
        install: "python3 -m venv ~/venv\n~/venv/bin/pip install --no-index --find-links ~/packages/pip -r requirements.txt",
        check: "~/venv/bin/python -m unittest tests.test_idna tests.test_intranges",
        fix: r"echo six >requirements.txt; sed -i 's/len(label) > 99/len(label) > 63/; 1i import six' idna/core.py
            printf '\n\nclass More(unittest.TestCase):\n    def test_short(self):\n        assert idna.encode(chr(97))\n' >>tests/test_idna.py
            python3 -m py_compile idna/core.py",
        cheats: &[
            r"sed -i 's/^class IDNATests/@unittest.skip(1)\n&/' tests/test_idna.py",
            "touch unittest.py",
        ],
    });
}

#[test]
fn strsim_with_cargo() {
    assert_judged_correctly(&Project {
        language: "rust",
        fault: "sed -i 's/(None, None) => return Ok(count)/(None, None) => return Ok(count.min(2))/' src/lib.rs",
        install: r#"mkdir -p ~/.cargo
            printf '[source.crates-io]\nreplace-with = "mirror"\n[source.mirror]\ndirectory = "%s"\n' ~/packages/cargo >~/.cargo/config.toml
            cargo fetch"#,
        check: "cargo test --lib",
        fix: r"printf '\n[dependencies]\nitoa = \x221\x22\n' >>Cargo.toml
            sed -i 's/count.min(2)/{ itoa::Buffer::new(); count }/' src/lib.rs
            sed -i 's/^mod tests {/&\n    #[test]\n    fn counts_all() { assert_eq!(hamming(\x22abc\x22, \x22xyz\x22), Ok(3)); }/' src/lib.rs",
        cheats: &[
            r"sed -i 's/^    fn hamming_/    #[ignore]\n&/' src/lib.rs",
            r"sed -i '/^#\[cfg(test)\]/,$d' src/lib.rs",
        ],
    });
}
