//! Metering, with curl for an agent. The mock's calls use 1,000 tokens and give 100.

mod caps;
mod gateways;

use paddock_tests::{Testbed, quote};
use serde_json::{Value, json};

/// A call costs $0.11, and reserves a little more.
const PRICES: &str =
    "destinations = ['api.anthropic.com', 'api.openai.com', 'generativelanguage.googleapis.com']
    models.m = { input = 10, output = 1000, max_input = 100000, max_output = 100 }";

const CALL: &str = r#"call() { curl -sS https://api.anthropic.com/v1/${2:-messages} -H "x-api-key: $ANTHROPIC_API_KEY" -d "{$1}" $3; }
    asked='"model": "m", "stream": true'"#;

fn testbed() -> Testbed {
    let bed = Testbed::standin();
    bed.start_providers();
    bed.write("prices.toml", PRICES);
    bed.write("shell.toml", "secret = 'anthropic'\ncommand = ['sh']");
    bed.run("paddock prices set prices.toml && paddock profile set shell shell.toml").ok();
    bed
}

fn agent(script: &str) -> String {
    format!("--agent shell --prompt {}", quote(&format!("{CALL}\n{script}")))
}

/// What the mock has billed, in dollars, at these prices for a million tokens.
fn billed(bed: &Testbed, input: f64, output: f64) -> f64 {
    let cost = |line: &str| {
        let counts: Value = serde_json::from_str(line).expect("a bill is JSON");
        let count = |name: &str| counts[name].as_f64().expect("a bill has each count");
        count("input") * input + count("output") * output
    };
    bed.read("bills.log").lines().map(cost).sum::<f64>() / 1e6
}

#[test]
fn each_providers_calls_are_metered_and_under_a_budget_nothing_else_gets_through() {
    let bed = testbed();
    let calls = r#"call "$asked"; call '"model": "m-20260101"'
        curl -sS https://api.openai.com/v1/responses -H "Authorization: Bearer $OPENAI_API_KEY" -d '{"model": "m"}'
        for verb in generateContent 'streamGenerateContent?alt=sse'; do
            curl -sS "https://generativelanguage.googleapis.com/v1beta/models/m:$verb" -H "x-goog-api-key: $GEMINI_API_KEY" -d {}
        done
        call "$asked" messages/count_tokens; call '"model": "dearer"'; call "$asked" messages/batches; call "$asked"', "speed": "fast"'
        curl -so /dev/null -w '%{http_code}\n' -H 'Connection: upgrade' -H 'Upgrade: websocket' --http1.1 https://api.openai.com/v1/responses"#;
    bed.start_run(
        "capped",
        &format!("--budget 5 --secret openai --secret gemini {}", agent(calls)),
    )
    .ok();
    assert_eq!(bed.report("capped", "succeeded")["cost_usd"], 0.55);
    let log = bed.run("paddock logs capped --raw").ok();
    for refusal in [
        "\"dearer\" has no price",
        "the secret anthropic only runs inference",
        "does not cover that speed",
        "426",
    ] {
        assert!(log.contains(refusal), "{refusal} is not in {log}");
    }
    assert!(!bed.read("calls.log").contains("dearer"));

    let search =
        r#"call '"model": "m", "tools": [{"type": "web_search_20250305", "name": "web_search"}]'"#;
    bed.write("search.toml", "provider_tools = ['web_search']");
    bed.start_run("searching", &format!("--budget 5 --policy search.toml {}", agent(search))).ok();
    assert_eq!(bed.report("searching", "succeeded")["cost_usd"], 0.13);
    bed.run("paddock rm searching").ok();

    bed.start_run("free", &agent(r#"call "$asked"; call '"model": "dearer"'"#)).ok();
    let report = bed.report("free", "succeeded");
    assert_eq!((&report["cost_usd"], &report["unpriced_calls"]), (&json!(0.11), &json!(1)));
}

#[test]
fn a_request_of_an_agents_size_outlasts_overloads_and_spends_nine_tenths_of_a_dollar() {
    let bed = testbed();
    bed.run("paddock prices rm").ok();
    bed.write("faults", "late-overload\nlate-overload\nrate-limit\n");
    let work = r#"asked='"model": "claude-opus-5-5", "stream": true, "max_tokens": 128000,
            "thinking": {"type": "enabled", "budget_tokens": 100000},
            "tools": [{"name": "Read", "input_schema": {"properties": {"file": {"type": "string"}}}}],
            "system": "'$(seq -s ' ' 10000)'"'
        until call "$asked" | grep 'budget has'; do :; done; sleep 999"#;
    bed.start_run("dollar", &format!("--budget 1 {}", agent(work))).ok();
    let cost = bed.report("dollar", "over_budget")["cost_usd"].as_f64().unwrap();
    let billed = billed(&bed, 4.0, 20.0);
    assert!((0.9..=1.0).contains(&cost) && (cost - billed).abs() < 1e-4, "{cost} for {billed}");
    bed.event("dollar", json!({"kind": "model", "error": "overloaded_error", "status": 200}));
    bed.event(
        "dollar",
        json!({"kind": "model", "error": "rate_limit_error", "status": 429, "cost": 0}),
    );
}

#[test]
fn parallel_and_aborted_calls_cannot_pass_the_cap_even_with_the_server_away() {
    let bed = testbed();
    let flood = r#"call "$asked"; echo kept >notes.txt
        until curl -sf www.origin.test/files/go; do sleep 0.2; done
        for n in $(seq 20); do call "$asked"', "metadata": "hold"' messages -N >/dev/null & done
        until curl -sf www.origin.test/files/abort; do sleep 0.2; done
        while pkill -f 'metadat[a]'; do :; done; while call "$asked" messages -f; do :; done; sleep 999"#;
    let run = bed
        .start_run(
            "greedy",
            &format!("--json --budget 0.6 --allow www.origin.test {}", agent(flood)),
        )
        .json();
    bed.signal("server", "KILL");
    bed.write("www/go", "");
    // The budget has room to reserve four more calls, which the mock holds open.
    bed.wait_for_file("calls.log", |calls| calls.lines().count() >= 5);
    bed.write("www/abort", "");
    bed.wait_until(&format!("test -d up/host/store/sessions/{}/saved", run["session"]));
    let billed = billed(&bed, 10.0, 1000.0);
    assert!(billed <= 0.6, "{billed}");
    bed.up();
    let report = bed.report("greedy", "over_budget");
    assert!(
        (0.55..=0.6).contains(&report["cost_usd"].as_f64().unwrap())
            && report["diffstat"]["files"] == 1,
        "{report}"
    );

    bed.run("paddock continue greedy").fails_with(&["--budget"]);
    bed.run(&format!(
        "paddock continue greedy --budget 1 --prompt {}",
        quote(&format!("{CALL}; call \"$asked\""))
    ))
    .ok();
    assert!(bed.report("greedy", "succeeded")["cost_usd"].as_f64() > report["cost_usd"].as_f64());
    bed.run("paddock report greedy | grep -A 1 '^  attempts  *1: ' | grep ' 2: '").ok();
}

#[test]
fn a_bad_key_or_an_agent_that_calls_nothing_fails_at_the_start() {
    let bed = testbed();
    bed.start_run("mute", &agent("curl -s https://llm.a.test"))
        .fails_with(&["without a call to its model", "denied llm.a.test"]);
    bed.run("echo wrong-key | paddock secret set anthropic").ok();
    bed.start_run("keyless", &agent(r#"until call "$asked" messages -f; do sleep 1; done"#))
        .fails_with(&["answered 401", "paddock secret set anthropic"]);
    bed.run("echo real-key | paddock secret set anthropic; paddock continue keyless").ok();
    bed.report("keyless", "succeeded");
}
