//! What a run's calls to models cost, and what follows from them. The host meters calls and enforces a
//! budget. The server gives it the limit, and counts what it reports.

use paddock_protocol::run::Cutoff;
use serde_json::{Value, json};

use super::{
    harness::{Answer, Host, MINUTE, Paddock, SECOND, assert_includes, assert_says, eventually},
    outcomes::warning_codes,
};

const PROVIDER: &str = "api.anthropic.com";

/// Returns with the agent of the run `night` at work.
async fn with_agent(limits: Value) -> Paddock {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    admin.put("/v1/secrets/anthropic", json!({"value": "value"})).await.ok();
    let profile = json!({"source": "secret = 'anthropic'\ncommand = ['agent']"});
    admin.put("/v1/profiles/plain", profile).await.ok();
    paddock.start_endless_run(admin, "night", json!({"agent": "plain", "limits": limits})).await;
    paddock
}

pub fn request(status: u16) -> Value {
    json!({
        "kind": "http", "destination": PROVIDER, "port": 443, "method": "POST", "path": "/v1/messages",
        "status": status, "verdict": "allowed", "rule": PROVIDER, "secrets": ["anthropic"],
    })
}

/// `cost` is in millionths of a dollar.
fn usage(cost: Option<u64>) -> Value {
    json!({"kind": "model", "destination": PROVIDER, "model": "m", "tokens": null, "cost": cost})
}

pub fn call_model(host: &Host, session: &str, cost: Option<u64>) {
    host.record(session, request(200));
    host.record(session, usage(cost));
}

async fn continue_run(paddock: &Paddock, request: Value) -> Answer {
    paddock.admin.post("/v1/runs/night/continue", request).await
}

#[tokio::test]
async fn the_host_is_given_the_budget_and_only_its_own_word_counts_towards_the_cost() {
    let paddock = with_agent(json!({"budget_usd": 2.5})).await;
    let host = paddock.host();
    let intent = host.intent("night");
    assert_eq!(intent.spec.run.unwrap().budget, Some(2_500_000));
    call_model(&host, "night", Some(110_000));
    host.record_from("guest", intent.session, usage(Some(9_000_000)));
    call_model(&host, "night", Some(140_000));
    host.end_agent("night", 0).await;
    let report = paddock.admin.report("night", "succeeded").await;
    assert_includes(&report, json!({"cost_usd": 0.25, "budget_usd": 2.5, "unpriced_calls": 0}));
}

#[tokio::test]
async fn a_call_is_counted_once_however_often_it_is_shipped() {
    let paddock = with_agent(json!({})).await;
    let host = paddock.host();
    call_model(&host, "night", Some(100_000));
    eventually(async || paddock.admin.run("night").await, |run| run["cost_usd"] == 0.1).await;
    host.disconnect().await;
    call_model(&host, "night", Some(200_000));
    host.connect().await;
    host.end_agent("night", 0).await;
    assert_eq!(paddock.tick_until_run("night", "ended").await["cost_usd"], 0.3);
}

#[tokio::test]
async fn a_call_without_a_price_is_counted_apart_and_warned_of() {
    let paddock = with_agent(json!({})).await;
    call_model(&paddock.host(), "night", Some(110_000));
    call_model(&paddock.host(), "night", None);
    paddock.host().end_agent("night", 0).await;
    let report = paddock.admin.report("night", "succeeded").await;
    assert_includes(&report, json!({"cost_usd": 0.11, "unpriced_calls": 1}));
    assert_eq!(warning_codes(&report), ["unpriced_model"]);
}

#[tokio::test]
async fn a_fallback_price_joins_the_built_in_table_and_its_use_is_warned_of() {
    let paddock = with_agent(json!({})).await;
    let host = paddock.host();
    let set = async |source: &str| {
        paddock.admin.put("/v1/prices/fallback", json!({"source": source})).await
    };
    set("input = -1\noutput = 5").await.refused("invalid_request", "prices from 0");
    set("input = 1\noutput = 5").await.ok();
    let mut call = usage(Some(110_000));
    call["at_fallback_price"] = json!(true);
    host.record("night", request(200));
    host.record("night", call);
    host.end_agent("night", 0).await;
    let report = paddock.admin.report("night", "succeeded").await;
    assert_includes(&report, json!({"cost_usd": 0.11, "unpriced_calls": 0}));
    assert_eq!(warning_codes(&report), ["unpriced_model"]);

    continue_run(&paddock, json!({})).await.ok();
    host.until_agent_works("night").await;
    let prices = host.intent("night").spec.run.unwrap().prices;
    assert_eq!(prices.fallback.map(|price| price.output), Some(5.0));
    assert!(["opus", "sonnet", "haiku"].iter().all(|alias| prices.of(alias).is_some()));
}

#[tokio::test]
async fn each_built_in_model_secret_goes_only_where_a_budget_holds() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    let azure = json!(["acme.openai.azure.com"]);
    for (name, to) in [("openrouter", json!([])), ("bedrock", json!([])), ("azure-openai", azure)] {
        admin.put(&format!("/v1/secrets/{name}"), json!({"value": "value", "to": to})).await.ok();
        let profile = json!({"source": format!("secret = '{name}'\ncommand = ['agent']")});
        admin.put(&format!("/v1/profiles/{name}"), profile).await.ok();
        admin.start_run(name, json!({"agent": name, "limits": {"budget_usd": 1}})).await.ok();
    }
}

#[tokio::test]
async fn a_gemini_secret_of_the_first_release_gains_opencodes_variable() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    let newer = "GOOGLE_GENERATIVE_AI_API_KEY";
    admin
        .put("/v1/secrets/gemini", json!({"value": "value", "env": ["GEMINI_API_KEY"]}))
        .await
        .ok();
    assert_eq!(admin.get("/v1/secrets/gemini").await.ok()["env"], json!(["GEMINI_API_KEY", newer]));
    admin
        .put("/v1/secrets/own", json!({"value": "value", "to": ["a.test"], "env": [newer]}))
        .await
        .ok();
    assert_eq!(admin.get("/v1/secrets/gemini").await.ok()["env"], json!(["GEMINI_API_KEY"]));
}

#[tokio::test]
async fn a_run_over_its_budget_keeps_its_work_and_continues_only_with_a_higher_one() {
    let paddock = with_agent(json!({"budget_usd": 1})).await;
    let host = paddock.host();
    call_model(&host, "night", Some(900_000));
    host.cut_off("night", Cutoff::OverBudget);
    let report = paddock.admin.report("night", "over_budget").await;
    assert_includes(&report, json!({"cost_usd": 0.9, "diffstat": {"files": 1}}));
    assert_says(&report["reason"], "its budget of $1.00");
    for limits in [json!({}), json!({"budget_usd": 1})] {
        continue_run(&paddock, json!({"limits": limits}))
            .await
            .refused("not_continuable", "--budget");
    }

    continue_run(&paddock, json!({"limits": {"budget_usd": 2}})).await.ok();
    host.until_agent_works("night").await;
    let intent = host.intent("night");
    assert_eq!(intent.spec.run.unwrap().budget, Some(2_000_000));
    assert_eq!(intent.orders.spent, 900_000);
    call_model(&host, "night", Some(300_000));
    host.end_agent("night", 0).await;
    let report = paddock.admin.report("night", "succeeded").await;
    assert_eq!(report["cost_usd"], 1.2);
    assert_eq!([0, 1].map(|number| &report["attempts"][number]["cost_usd"]), [0.9, 0.3]);
}

#[tokio::test]
async fn forks_of_any_depth_spend_the_runs_budget() {
    let paddock = with_agent(json!({"budget_usd": 1})).await;
    let host = paddock.host();
    for (parent, fork) in [("night", "child"), ("child", "grandchild")] {
        let path = format!("/v1/sessions/{parent}/fork");
        paddock.admin.post(&path, json!({"names": [fork]})).await.ok();
        let spec = host.intent(fork).spec;
        assert_eq!(spec.fork_of, Some(host.intent("night").session));
        assert_eq!(spec.run.unwrap().budget, Some(1_000_000));
        call_model(&host, fork, Some(200_000));
    }
    call_model(&host, "night", Some(100_000));
    host.end_agent("night", 0).await;
    assert_eq!(paddock.admin.report("night", "succeeded").await["cost_usd"], 0.5);
}

#[tokio::test]
async fn a_budget_that_would_not_hold_is_refused() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    let secret = json!({"value": "value", "to": ["models.test"], "env": ["KEY"]});
    admin.put("/v1/secrets/own", secret).await.ok();
    admin
        .put("/v1/profiles/own", json!({"source": "secret = 'own'\ncommand = ['agent']"}))
        .await
        .ok();
    let start = async |budget: Value| {
        admin.start_run("night", json!({"agent": "own", "limits": {"budget_usd": budget}})).await
    };
    start(json!(0)).await.refused("invalid_request", "a budget goes from");
    start(json!(5)).await.refused("invalid_request", "calls to models.test are not metered");
    start(Value::Null).await.ok();
}

#[tokio::test]
async fn an_agent_that_ends_without_a_call_has_failed_and_its_denials_are_named() {
    let paddock = with_agent(json!({})).await;
    paddock.host().deny("night", "models.test");
    paddock.host().end_agent("night", 0).await;
    let report = paddock.admin.report("night", "failed").await;
    assert_says(&report["reason"], "without a call to its model");
    assert_says(&report["reason"], "denied models.test");
}

#[tokio::test]
async fn an_agent_whose_key_is_refused_is_stopped_and_can_continue_with_another() {
    let paddock = with_agent(json!({})).await;
    let host = paddock.host();
    host.record("night", request(401));
    paddock.advance(10 * SECOND).await;
    let run = paddock.tick_until_run("night", "ended").await;
    assert_includes(&run, json!({"outcome": "failed", "under_way": false}));
    assert_says(&run["reason"], "answered 401");
    assert_says(&run["reason"], "paddock secret set anthropic");

    continue_run(&paddock, json!({})).await.ok();
    host.until_agent_works("night").await;
    call_model(&host, "night", Some(1));
    host.end_agent("night", 0).await;
    paddock.admin.report("night", "succeeded").await;
}

#[tokio::test]
async fn an_agent_that_calls_nothing_for_five_minutes_is_stopped() {
    let paddock = with_agent(json!({})).await;
    paddock.advance(5 * MINUTE).await;
    let run = paddock.tick_until_run("night", "ended").await;
    assert_eq!(run["outcome"], "failed");
    assert_says(&run["reason"], "in the first five minutes");
}

#[tokio::test]
async fn an_outcome_stands_while_its_hosts_events_are_late() {
    let paddock = with_agent(json!({})).await;
    let host = paddock.host();
    host.withhold_events(true);
    call_model(&host, "night", Some(110_000));
    host.end_agent("night", 0).await;
    let run = paddock.tick_until_run("night", "ended").await;
    assert_includes(&run, json!({"outcome": "succeeded", "cost_usd": 0.0}));
    assert_eq!(warning_codes(&run), ["events_pending"]);

    host.withhold_events(false);
    let is_complete = |run: &Value| run["events_pending"] == false && run["cost_usd"] != 0.0;
    let run = eventually(async || paddock.admin.run("night").await, is_complete).await;
    assert_includes(&run, json!({"outcome": "succeeded", "cost_usd": 0.11, "warnings": []}));
    assert_eq!(run["attempts"][0]["cost_usd"], 0.11);
}
