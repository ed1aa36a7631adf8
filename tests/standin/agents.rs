//! What the real host and guest do for an agent. The real agents are in the tier `full`.

use paddock_tests::{Testbed, quote};

const CALL: &str = r#"curl -sS --fail-with-body https://api.anthropic.com/v1/messages -H "x-api-key: $ANTHROPIC_API_KEY" \
    -d '{"model": "claude-haiku-4-5", "max_tokens": 100, "tools": [{"name": "edit"}]}'"#;

#[test]
fn an_outage_is_waited_out_past_the_stall_and_idle_limits() {
    let bed = Testbed::standin();
    bed.start_providers();
    bed.write("shell.toml", "secret = 'anthropic'\ncommand = ['sh']");
    bed.run("paddock profile set shell shell.toml").ok();
    bed.write("faults", "rate-limit\n");
    let work = quote(&format!("{CALL} && cp ~/.claude.json settings.json"));
    let started =
        bed.start_run("night", &format!("--agent shell --stall 6s --idle 4s --prompt {work}"));
    assert!(started.status == 0 && started.stderr.contains("answered 429"), "{started:#?}");

    bed.report("night", "succeeded");
    assert!(bed.run("paddock logs night").ok().contains("==> agent, resumed"));
    // The guest has told Claude Code of its key.
    let diff = bed.run("paddock diff night").ok();
    assert!(diff.contains("hasCompletedOnboarding"), "{diff}");
}
