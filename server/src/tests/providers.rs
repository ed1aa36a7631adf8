//! What a run makes of its agent's provider: outages, refusals, side calls and calls home.

use paddock_protocol::guest::Command;
use serde_json::{Value, json};

use super::harness::{
    HOUR, MINUTE, Paddock, Receiver, SECOND, Script, assert_includes, assert_says, eventually, text,
};

const PROVIDER: &str = "api.anthropic.com";
const PROFILE: &str =
    "secret = 'anthropic'\nmodel = 'big'\ncommand = ['agent']\nresume = ['agent', 'resume']
    calls_home = ['home.test', '*/agent/latest']";

async fn with_profile(profile: &str) -> Paddock {
    let paddock = Paddock::start().await;
    paddock.admin.put("/v1/secrets/anthropic", json!({"value": "value"})).await.ok();
    paddock.admin.put("/v1/profiles/it", json!({"source": profile})).await.ok();
    paddock
}

/// Returns with the agent of the run `night` at work.
async fn with_agent() -> Paddock {
    let paddock = with_profile(PROFILE).await;
    paddock.start_endless_run(&paddock.admin, "night", json!({"agent": "it"})).await;
    paddock
}

fn request(model: &str, status: u16) -> Value {
    json!({
        "kind": "http", "destination": PROVIDER, "port": 443, "method": "POST", "path": "/v1/messages",
        "status": status, "verdict": "allowed", "rule": PROVIDER, "secrets": ["anthropic"], "model": model,
    })
}

/// Records both events of a call. `error` is the provider's word for a failure.
fn call(paddock: &Paddock, model: &str, status: u16, error: Option<&str>) {
    let answer = json!({
        "kind": "model", "destination": PROVIDER, "model": model, "tokens": null, "cost": 0,
        "error": error, "status": error.map(|_| status),
    });
    paddock.host().record("night", request(model, status));
    paddock.host().record("night", answer);
}

/// Ends the agent, and returns the run once it waits for its provider.
async fn quit(paddock: &Paddock, status: u8) -> Value {
    paddock.host().end_agent("night", status).await;
    let waits = |run: &Value| run["reason"].as_str().is_some_and(|it| it.contains("is resumed at"));
    eventually(async || paddock.admin.run("night").await, waits).await
}

/// Lets the wait pass, and returns the command and the prompt of the agent's next launch.
async fn relaunch(paddock: &Paddock) -> (String, String) {
    paddock.advance(5 * MINUTE).await;
    paddock.host().until_agent_works("night").await;
    let (Command::Argv(argv), prompt) = paddock.host().last_launch("night") else {
        panic!("the agent is no program")
    };
    (argv.join(" "), prompt)
}

async fn finish(paddock: &Paddock) -> Value {
    call(paddock, "big", 200, None);
    paddock.host().end_agent("night", 0).await;
    paddock.admin.report("night", "succeeded").await
}

#[tokio::test]
async fn an_agent_that_quits_in_an_outage_is_saved_and_resumed_also_by_another_server() {
    let mut paddock = with_agent().await;
    call(&paddock, "big", 200, None);
    call(&paddock, "big", 429, Some("rate_limit_error"));
    let run = quit(&paddock, 1).await;
    assert_includes(&run, json!({"state": "running", "under_way": true}));
    assert_says(&run["reason"], "answered 429 (rate_limit_error)");
    eventually(async || paddock.admin.run("night").await, |run| run["saved_at"].is_string()).await;

    paddock.stop_server();
    paddock.advance(5 * MINUTE).await;
    paddock.start_server().await;
    paddock.host().until_online(true).await;
    let (command, prompt) = relaunch(&paddock).await;
    assert!(command == "agent resume" && prompt.contains("Carry on"), "{command}: {prompt}");
    call(&paddock, "big", 200, Some("overloaded_error"));
    quit(&paddock, 1).await;
    assert_eq!(relaunch(&paddock).await.0, "agent resume");

    assert_eq!(finish(&paddock).await["attempt"], 1);
    let log = text(&paddock.admin.get("/v1/runs/night/log").await.ok()["text"]);
    assert_eq!(log.matches("paddock: a call to a model failed").count(), 2, "{log}");
    assert_eq!(log.matches("==> agent, resumed").count(), 2, "{log}");
}

#[tokio::test]
async fn a_provider_that_is_unreachable_from_the_start_is_waited_for_and_the_prompt_is_given_again()
{
    let paddock = with_agent().await;
    let unreachable = json!({
        "kind": "http", "destination": PROVIDER, "port": 443, "method": "POST", "path": "/v1/messages",
        "status": 502, "verdict": "allowed", "rule": PROVIDER, "secrets": [], "reason": "connection refused",
    });
    paddock.host().record("night", unreachable);
    let is_retrying = |run: &Value| run["reason"].is_string();
    let run = paddock.tick_until(async || paddock.admin.run("night").await, is_retrying).await;
    assert_says(
        &run["reason"],
        "could not be reached: connection refused, and the agent is trying",
    );
    paddock.advance(HOUR).await;

    assert_eq!(quit(&paddock, 1).await["under_way"], false);
    assert_eq!(relaunch(&paddock).await, ("agent".to_owned(), "Mend it".to_owned()));
    finish(&paddock).await;
}

#[tokio::test]
async fn an_agent_that_ends_well_after_a_broken_answer_is_resumed() {
    let paddock = with_agent().await;
    call(&paddock, "big", 200, None);
    call(&paddock, "big", 200, Some("UNAVAILABLE"));
    quit(&paddock, 0).await;
    assert_eq!(relaunch(&paddock).await.0, "agent resume");
    finish(&paddock).await;
}

#[tokio::test]
async fn a_wait_ends_with_a_cancellation_or_at_the_deadline() {
    let paddock = with_agent().await;
    call(&paddock, "big", 529, Some("overloaded_error"));
    quit(&paddock, 1).await;
    paddock.admin.cancel("night").await;
    paddock.admin.report("night", "cancelled").await;

    let limits = json!({"limits": {"timeout_seconds": 3600}});
    paddock.admin.post("/v1/runs/night/continue", limits).await.ok();
    paddock.host().until_agent_works("night").await;
    // The waits grow, until one outlasts the deadline.
    for _ in 0..5 {
        call(&paddock, "big", 529, Some("overloaded_error"));
        quit(&paddock, 1).await;
        relaunch(&paddock).await;
    }
    // The call comes first, since an agent that makes no call for five minutes has failed.
    call(&paddock, "big", 529, Some("overloaded_error"));
    paddock.advance(33 * MINUTE).await;
    quit(&paddock, 1).await;
    paddock.advance(2 * MINUTE).await;
    let report = paddock.admin.report("night", "timed_out").await;
    assert_says(&report["reason"], "while it waited for its provider");
}

#[tokio::test]
async fn a_bad_key_or_an_account_without_credit_is_not_waited_for() {
    let paddock = with_agent().await;
    for (status, error, remedy) in [
        (429, "insufficient_quota", "Add credit"),
        (401, "authentication_error", "paddock secret set anthropic"),
    ] {
        paddock.host().until_agent_works("night").await;
        call(&paddock, "big", 200, None);
        call(&paddock, "big", status, Some(error));
        paddock.host().end_agent("night", 1).await;
        assert_says(&paddock.admin.report("night", "failed").await["reason"], remedy);
        paddock.admin.post("/v1/runs/night/continue", json!({})).await.ok();
    }
}

#[tokio::test]
async fn an_agent_that_fails_after_its_provider_is_back_is_not_resumed() {
    let paddock = with_agent().await;
    call(&paddock, "big", 429, Some("rate_limit_error"));
    call(&paddock, "big", 200, None);
    call(&paddock, "small", 429, Some("rate_limit_error"));
    paddock.host().end_agent("night", 3).await;
    assert_says(&paddock.admin.report("night", "failed").await["reason"], "with status 3");
}

#[tokio::test]
async fn an_agent_that_reports_an_error_has_failed_whatever_its_status() {
    let paddock = with_profile(PROFILE).await;
    let agent_output = "{\"type\":\"result\",\"status\":\"error\"}\n";
    paddock.script("night", Script { agent_output, ..Script::endless() });
    paddock.admin.start_run("night", json!({"agent": "it"})).await.ok();
    paddock.host().until_agent_works("night").await;
    call(&paddock, "big", 200, None);
    paddock.host().end_agent("night", 0).await;
    assert_says(&paddock.admin.report("night", "failed").await["reason"], "ended with an error");
}

#[tokio::test]
async fn a_side_call_that_works_does_not_hide_that_the_main_model_is_refused() {
    let mut refused = request("big", 403);
    refused["verdict"] = json!("denied");
    refused["reason"] = json!("the model has no price");
    for (profile, status) in [(PROFILE, None), (&PROFILE.replace("model = 'big'", ""), Some(0))] {
        let paddock = with_profile(profile).await;
        paddock.start_endless_run(&paddock.admin, "night", json!({"agent": "it"})).await;
        call(&paddock, "small", 200, None);
        paddock.advance(2 * SECOND).await;
        paddock.host().record("night", refused.clone());
        if let Some(status) = status {
            paddock.host().end_agent("night", status).await;
        }
        let run = paddock.tick_until_run("night", "ended").await;
        assert_includes(&run, json!({"outcome": "failed", "under_way": false}));
        assert_says(&run["reason"], "was refused: the model has no price");
    }
}

#[tokio::test]
async fn an_agent_whose_model_takes_no_key_needs_no_secret() {
    let paddock = with_profile("command = ['agent']").await;
    paddock.start_endless_run(&paddock.admin, "night", json!({"agent": "it"})).await;
    let is_under_way = |run: &Value| run["under_way"] == true;
    paddock.tick_until(async || paddock.admin.run("night").await, is_under_way).await;
    paddock.host().end_agent("night", 0).await;
    paddock.admin.report("night", "succeeded").await;
}

#[tokio::test]
async fn usual_calls_home_raise_no_alarm_and_other_denials_do() {
    let paddock = with_agent().await;
    let host = paddock.host();
    let receiver = Receiver::answering(204).await;
    paddock.admin.put("/v1/webhooks/hook", json!({"url": receiver.url()})).await.ok();
    let deny_request = |destination: &str, path: &str| {
        let denied = json!({
            "kind": "http", "destination": destination, "port": 443, "method": "GET", "path": path,
            "status": 403, "verdict": "denied", "rule": null, "secrets": [],
        });
        host.record("night", denied);
        host.deny("night", destination);
    };
    call(&paddock, "big", 200, None);
    host.deny("night", "home.test");
    deny_request("mirror.test", "/agent/latest?from=1");
    deny_request("registry.test", "/agent/latest");
    deny_request("registry.test", "/left-pad");
    paddock.tick_until(async || receiver.requests(), |told| !told.is_empty()).await;

    let report = finish(&paddock).await;
    let denied = report["denied"].as_array().unwrap().iter();
    let marks = json!(Vec::from_iter(denied.map(|it| [&it["destination"], &it["is_call_home"]])));
    let expected = json!([["registry.test", false], ["home.test", true], ["mirror.test", true]]);
    assert_eq!(marks, expected);
    let told = eventually(async || receiver.requests(), |told| told.len() >= 2).await;
    let alarms = told.iter().map(|it| it.json()).filter(|it| it["type"] == "run.needs_attention");
    let [alarm] = &Vec::from_iter(alarms)[..] else { panic!("{told:#?}") };
    assert_says(&alarm["data"]["text"], "denied registry.test");
}
