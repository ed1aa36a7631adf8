//! A new user's way to a first good run, on three published projects: `paddock init`, `paddock run`,
//! and no file edited. The server has learned nothing, and every tool keeps its own registry.
//! The other package managers each have a small project, which must pass `paddock check`.

use paddock_tests::{Testbed, heavy};
use serde_json::{Value, json};

const MIRROR: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/first-runs");

/// Has the mock internet answer for each registry in the recording, under the registry's own name.
fn play_registries(bed: &Testbed) {
    bed.run(&format!("recording={MIRROR}/registries\n{}", include_str!("play_registries.sh"))).ok();
}

fn commit_and_init(bed: &Testbed, tool: &str) {
    bed.run(
        "cd project; git init -q; git add --force .
         git -c user.name=Tester -c user.email=tester@a.test commit -qm Published",
    )
    .ok();
    let init = bed.run("cd project; paddock init --yes --json").json();
    assert!(init["found"].to_string().contains(tool) && init["remaining"] == json!([]), "{init:#}");
}

/// The second check shows that the install was cached, and that the cached disk is enough for the tests.
fn assert_checks_pass(bed: &Testbed, tool: &str, flags: &str) {
    commit_and_init(bed, tool);
    for cache in ["cache miss", "cache hit"] {
        let checked = bed.run(&format!("cd project; paddock check {flags} 2>&1")).ok();
        assert!(checked.contains(cache) && checked.contains("and the check pass"), "{checked}");
    }
}

fn assert_small_project_passes(folder: &str, tool: &str) {
    let _turn = heavy();
    let bed = Testbed::standin();
    bed.start_providers();
    play_registries(&bed);
    bed.run(&format!("cp -r {MIRROR}/small/{folder} project")).ok();
    assert_checks_pass(&bed, tool, "");
}

/// `edit` is what the agent does, and `file` is the one file that the edit changes.
fn assert_first_run_is_good(language: &str, tool: &str, file: &str, edit: &str) {
    let _turn = heavy();
    let bed = Testbed::standin();
    bed.start_providers();
    play_registries(&bed);
    bed.run(&format!("cp -r {MIRROR}/{language} project")).ok();
    commit_and_init(&bed, tool);
    let run = |name: &str| -> Value {
        let prompt = format!("RUN<<echo \"{edit}\" | tee -a {file}>>");
        bed.run(&format!("cd project; paddock run {name} --prompt '{prompt}'")).ok();
        bed.report(name, "succeeded")
    };
    let first = run("first");
    assert_eq!(first["check"]["passed"], true, "{first:#}");
    assert_eq!(
        (&first["diffstat"]["files"], &first["warnings"]),
        (&json!(1), &json!([])),
        "{first:#}"
    );
    bed.run("paddock rm first").ok();
    assert_eq!(run("second")["install"]["cache_hit"], true);
}

#[test]
fn split2_with_npm() {
    assert_first_run_is_good("javascript", "npm", "index.js", "// Edited");
}

#[test]
fn blinker_with_pip() {
    assert_first_run_is_good("python", "pip", "src/blinker/base.py", "# Edited");
}

#[test]
fn either_with_cargo() {
    assert_first_run_is_good("rust", "Cargo", "src/lib.rs", "// Edited");
}

#[test]
fn a_small_project_with_pnpm() {
    assert_small_project_passes("pnpm", "pnpm");
}

#[test]
fn a_small_project_with_yarn_1() {
    assert_small_project_passes("yarn-1", "yarn");
}

#[test]
fn a_small_project_with_yarn_4() {
    assert_small_project_passes("yarn-4", "yarn");
}

#[test]
fn a_small_project_with_uv() {
    assert_small_project_passes("uv", "uv");
}

#[test]
fn a_small_project_with_poetry() {
    assert_small_project_passes("poetry", "Poetry");
}

/// The module proxy is a mock, so its preset is given and not learned.
#[test]
fn a_small_project_with_go() {
    let _turn = heavy();
    let bed = Testbed::standin();
    bed.start_providers();
    // The agent's preset is learned, although a check has no agent.
    play_registries(&bed);
    bed.run(include_str!("small_go_project.sh")).ok();
    bed.api("$PADDOCK_TOKEN", "PUT", "/v1/presets/go", r#"-d '{"allow": ["go.origin.test"]}'"#);
    assert_checks_pass(&bed, "Go", "--env GOPROXY=https://go.origin.test/files/go");
}
