//! A run that is steered and tries again, in a VM that is paused with its memory between its attempts.

use serde_json::json;

use crate::testbed;

/// Every launch calls its model. The first waits to be told something, and leaves a daemon for the last to find.
const AGENT: &str = r#"prompt=$(cat)
    curl -sSf https://api.anthropic.com/v1/messages -H "x-api-key: $ANTHROPIC_API_KEY" \
        -d '{"model": "claude-opus-5-5", "max_tokens": 100}' >/dev/null
    case $prompt in
        Wait*) setsid sleep 9999 >/dev/null 2>&1 & echo $! >~/daemon; echo draft >notes.txt; sleep 900;;
        Proceed*) curl -sS http://self.paddock.internal/ >left.json;;
        *) kill -0 $(cat ~/daemon) && cp "$PADDOCK_CHECK_OUTPUT" mended;;
    esac"#;

#[test]
#[ignore = "`make test-slow-vms` runs it"]
fn an_agent_is_told_something_and_tries_again_in_the_same_vm() {
    let bed = testbed();
    bed.start_providers();
    let command = json!(["sh", "-c", AGENT]);
    bed.write(
        "obey.toml",
        format!("secret = 'anthropic'\ncommand = {command}\nresume = {command}"),
    );
    bed.run("paddock profile set obey obey.toml; paddock team quota default --monthly-spend 10")
        .ok();
    let flags =
        "--disk 2G --agent obey --prompt Wait --attempts 2 --artifact left.json --artifact mended";
    bed.start_run("one", &format!("{flags} --check 'echo Missing; test -e mended'")).ok();
    bed.wait_until("paddock diff one | grep +draft");
    bed.run("paddock tell one Proceed").ok();
    assert_eq!(bed.report("one", "succeeded")["attempt"], 2);
    bed.run("paddock artifacts one out; grep Missing out/mended").ok();
    let left = bed.run("cat out/left.json").json();
    assert!((4.9..5.0).contains(&left["share_left_usd"].as_f64().unwrap()), "{left}");
}
