//! The four real agents, installed by their built-in profiles, against the mock's model APIs.

use paddock_protocol::secret::Binding;
use paddock_tests::Testbed;

fn completes_a_scripted_edit_and_is_continued(agent: &str) {
    let bed = Testbed::standin();
    bed.start_providers();
    bed.run(&format!("ln -s {}/npm www/npm", env!("CARGO_TARGET_TMPDIR"))).ok();
    bed.api(
        "$PADDOCK_TOKEN",
        "PUT",
        "/v1/presets/npm",
        r#"-d '{"allow": ["packages.origin.test"]}'"#,
    );
    bed.write("node.toml", "from = 'dev'\nmemory = '1G'\ndisk = '4G'\nenv.npm_config_registry = 'https://packages.origin.test/files/npm'");
    bed.run("paddock template build node").ok();

    let prompt = "--prompt '--version RUN<<echo new >notes.txt; env | grep _API_KEY >keys>>'";
    let started = bed.start_run(
        "edit",
        &format!(
            "--template node --agent {agent} --budget 50 --check 'grep new notes.txt' {prompt}"
        ),
    );
    assert_eq!(
        started.status,
        0,
        "{started:#?}\n{}",
        bed.run("paddock logs edit --raw; paddock denied edit").stdout
    );
    let report = bed.report("edit", "succeeded");
    assert!(report["cost_usd"].as_f64() > Some(0.0) && report["unpriced_calls"] == 0, "{report:#}");
    assert_eq!(report["last_words"], "All done, and the tests pass.");
    let diff = bed.run("paddock diff edit").ok();
    let log = bed.run("paddock logs edit").ok();
    assert!(diff.contains("+new") && !diff.contains("real-"), "{diff}");
    // Some agents keep keys from the commands that they run.
    assert!(diff.contains(Binding::MARK) || !diff.contains("_API_KEY"), "{diff}");
    assert!(log.contains("→") && !log.contains("{\""), "{log}");

    bed.run("paddock continue edit --prompt 'RUN<<echo newer | tee -a notes.txt>>'").ok();
    assert!(
        bed.report("edit", "succeeded")["diffstat"]["insertions"].as_u64()
            > report["diffstat"]["insertions"].as_u64()
    );
    let calls = bed.read("calls.log");
    assert!(
        calls.lines().any(|call| call.contains("echo newer") && call.contains("--version RUN")),
        "it forgot the first prompt"
    );
}

#[test]
fn claude_code() {
    completes_a_scripted_edit_and_is_continued("claude");
}

#[test]
fn codex() {
    completes_a_scripted_edit_and_is_continued("codex");
}

#[test]
fn gemini_cli() {
    completes_a_scripted_edit_and_is_continued("gemini");
}

#[test]
fn opencode() {
    completes_a_scripted_edit_and_is_continued("opencode");
}
