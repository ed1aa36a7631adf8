//! Runs and sessions while the server or a host is away.

use serde_json::{Value, json};

use super::harness::{HOUR, MINUTE, Paddock, Script, assert_includes, text};

/// Returns with the run `night` at work, and an hour until its deadline.
async fn with_run() -> Paddock {
    let paddock = Paddock::start().await;
    paddock.script("night", Script { agent_output: "working\n", ..Script::endless() });
    let request = json!({"check": "test", "limits": {"timeout_seconds": 3600}});
    paddock.admin.start_run("night", request).await.ok();
    paddock.tick_until(async || log(&paddock).await, |log| log.contains("working")).await;
    paddock
}

async fn log(paddock: &Paddock) -> String {
    text(&paddock.admin.get("/v1/runs/night/log").await.ok()["text"])
}

/// Returns once the server's periodic jobs have each had several turns.
async fn let_the_server_look(paddock: &Paddock) {
    for _ in 0..3 {
        let marker = json!({"ttl_seconds": 5, "host_labels": {"role": "marker"}});
        let marker = paddock.admin.post("/v1/sessions", marker).await.ok();
        paddock.tick_until_session(&text(&marker["id"]), "deleted").await;
    }
}

async fn add_host_for_markers(paddock: &Paddock) {
    let labels = serde_json::from_value(json!({"role": "marker"})).unwrap();
    paddock.add_host("markers", |host| host.labels = labels).await;
}

#[tokio::test]
async fn a_run_that_finished_in_time_succeeds_however_late_the_server_returns() {
    let mut paddock = with_run().await;
    paddock.stop_server();
    paddock.host().end_agent("night", 0).await;
    paddock.advance(2 * HOUR).await;
    paddock.start_server().await;
    let run = paddock.tick_until_run("night", "ended").await;
    assert_includes(&run, json!({"outcome": "succeeded", "check": {"passed": true}}));
    assert_eq!(log(&paddock).await.matches("working").count(), 1);
}

#[tokio::test]
async fn a_deadline_that_passed_with_the_server_away_is_reported_when_it_returns() {
    let mut paddock = with_run().await;
    paddock.stop_server();
    paddock.advance(2 * HOUR).await;
    paddock.start_server().await;
    let run = paddock.tick_until_run("night", "ended").await;
    assert_includes(&run, json!({"outcome": "timed_out", "diffstat": {"files": 1}}));
}

#[tokio::test]
async fn a_server_that_returns_to_a_host_stalled_past_a_deadline_waits_for_the_hosts_word() {
    let mut paddock = with_run().await;
    let host = paddock.host();
    add_host_for_markers(&paddock).await;
    let limits = host.intent("night").spec.run;
    host.stall(true);
    paddock.stop_server();
    paddock.advance(2 * HOUR).await;
    paddock.start_server().await;
    let_the_server_look(&paddock).await;
    assert_includes(
        &paddock.admin.run("night").await,
        json!({"state": "running", "outcome": null}),
    );
    assert_eq!(host.intent("night").spec.run, limits);

    host.stall(false);
    let run = paddock.tick_until_run("night", "ended").await;
    assert_includes(
        &run,
        json!({"outcome": "timed_out", "save_error": null, "diffstat": {"files": 1}}),
    );
    assert_eq!(paddock.admin.state("night").await, "paused");
    assert!(host.intent("night").spec.run.unwrap().is_sealed);
}

#[tokio::test]
async fn a_server_that_returns_before_its_host_does_not_end_a_late_run_by_itself() {
    let mut paddock = with_run().await;
    let host = paddock.host();
    add_host_for_markers(&paddock).await;
    host.stall(true);
    host.disconnect().await;
    paddock.stop_server();
    paddock.advance(2 * HOUR).await;
    paddock.start_server().await;
    let_the_server_look(&paddock).await;
    assert_eq!(paddock.admin.run("night").await["outcome"], Value::Null);

    host.stall(false);
    host.connect().await;
    let run = paddock.tick_until_run("night", "ended").await;
    assert_includes(
        &run,
        json!({"outcome": "timed_out", "save_error": null, "diffstat": {"files": 1}}),
    );
}

#[tokio::test]
async fn a_run_on_a_host_that_stays_away_can_be_cancelled_and_keeps_what_was_saved() {
    let paddock = with_run().await;
    let admin = &paddock.admin;
    paddock.advance(5 * MINUTE).await;
    paddock.tick_until(async || admin.run("night").await, |run| run["saved_at"].is_string()).await;
    paddock.host().disconnect().await;
    let ended = paddock.tick_until_run("night", "ended");
    let (removal, run) = tokio::join!(admin.remove("night"), ended);
    removal.refused("busy", "its host is offline. `paddock rm --force night`");
    assert_includes(&run, json!({"outcome": "cancelled", "save_error": "its host is offline"}));
    admin.remove("night").await.refused("busy", "its host is offline");
    admin.delete("/v1/sessions/night?force=true").await.ok();
    admin.get("/v1/runs/night/bundle").await.ok();
}

#[tokio::test]
async fn a_request_stands_until_its_host_is_back() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    admin.create("paused", json!({})).await.ok();
    admin.create("deleted", json!({})).await.ok();
    paddock.host().disconnect().await;
    admin.change("paused", "pause").await.refused("host_offline", "when it is back");
    assert_eq!(admin.remove("deleted").await.ok()["state"], "deleting");
    paddock.host().connect().await;
    admin.until_session("paused", "paused").await;
    admin.until_session("deleted", "deleted").await;
}
