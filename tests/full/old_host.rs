//! An installation of 0.1.0, upgraded as the changelog says: its server first, and then its host.

use paddock_tests::Testbed;
use serde_json::json;

use super::rented::FIRST_RELEASE;

const FRONTED: &str = "curl -sSf -H 'Host: denied.test' https://www.origin.test";
const PRICES: &str = "destinations = ['api.anthropic.com']
    models.m = { input = 10, output = 1000, max_input = 100000, max_output = 100 }";
/// Each call costs $0.11, and reserves about $0.15.
const CALL: &str = r#"curl -sS --fail-with-body https://api.anthropic.com/v1/messages -H "x-api-key: $ANTHROPIC_API_KEY" -d '{"model": "m", "stream": true}'"#;

#[test]
fn sessions_and_runs_go_on_while_first_the_server_and_then_the_host_is_upgraded() {
    let mut bed = Testbed::without_host();
    bed.reinstall_from(FIRST_RELEASE.as_ref());
    bed.start_providers();
    bed.write("prices.toml", PRICES);
    bed.run("paddock prices set prices.toml").ok();
    bed.create_session("s", "--allow www.origin.test --preset openai --secret github --env A=kept");
    let until_told = "sh -c 'until [ -e /tmp/done ]; do sleep 0.1; done; echo new >notes.txt'";
    bed.start_run("early", &format!("-- {until_told}")).ok();
    bed.start_run("night", "--budget 0.45 --secret anthropic -- sleep 999").ok();
    bed.ssh("night", CALL).ok();
    bed.ssh("s", FRONTED).ok();

    bed.signal("server", "TERM");
    bed.run("rm release").ok();
    bed.up();
    bed.wait_until("paddock host ls | grep 'online, needs upgrade'");
    bed.run("paddock create other").fails_with(&["needs an upgrade", "standin"]);
    bed.run("paddock pause s; paddock resume s; paddock allow s more.origin.test").ok();
    assert_eq!(bed.run("paddock exec s -- printenv A").ok(), "kept");
    bed.ssh("s", "curl -sSf https://more.origin.test").ok();
    bed.run("paddock deny s more.origin.test").ok();
    bed.ssh("s", "curl -sSf http://more.origin.test").fails_with(&["403"]);
    bed.wait_until("paddock audit s | grep 'DENIED  more.origin.test:80'");
    bed.ssh("night", CALL).ok();
    bed.ssh("early", "touch /tmp/done").ok();
    bed.wait_until("paddock report early | grep 'needs an upgrade'");

    bed.restart_host_agent();
    bed.report("early", "succeeded");
    bed.wait_until("paddock create other");
    bed.ssh("s", "curl -sSf https://www.origin.test/app/seen").ok();
    bed.event("s", json!({"kind": "http", "path": "/app/seen"}));
    bed.ssh("s", FRONTED).fails_with(&["curl: (22)"]);
    bed.ssh("night", CALL).ok();
    bed.ssh("night", CALL).ok();
    bed.ssh("night", CALL).fails_with(&["budget"]);
    assert_eq!(bed.report("night", "over_budget")["cost_usd"], 0.44);
}
