//! What a run's report and its trail say.

use paddock_protocol::run::Cutoff;
use serde_json::{Value, json};

use super::harness::{Client, Paddock, Script, assert_includes, assert_says, eventually, text};

/// The details of the events in a run's trail that have this action.
async fn recorded(client: &Client, run: &str, action: &str) -> Vec<String> {
    let events = client.list(&format!("/v1/events?session={run}&kind=api")).await;
    let events = events.iter().filter(|event| event["action"] == action);
    events.map(|event| text(&event["detail"])).collect()
}

#[tokio::test]
async fn the_trail_has_what_each_attempt_was_asked_and_how_it_ended() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    admin.start_run("night", json!({"command": ["sh", "-c", "a b"], "prompt": "First"})).await.ok();
    admin.report("night", "succeeded").await;
    admin.post("/v1/runs/night/continue", json!({"prompt": "Second"})).await.ok();
    admin.report("night", "succeeded").await;
    assert_eq!(recorded(admin, "night", "run.prompt").await, ["First", "Second"]);
    assert_eq!(recorded(admin, "night", "run.command").await[0], "sh -c 'a b'");
    assert_eq!(recorded(admin, "night", "run.continue").await, ["attempt 2"]);
    let ends = recorded(admin, "night", "run.end").await;
    assert!(ends.len() == 2 && ends.iter().all(|end| end.starts_with("succeeded")), "{ends:?}");
}

#[tokio::test]
async fn a_run_that_was_cut_short_before_any_change_has_no_check_that_passed() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    paddock.script("cut", Script { edited: &[], ..Script::endless() });
    admin.start_run("cut", json!({"check": "test", "limits": {"budget_usd": 1}})).await.ok();
    paddock.host().until_agent_works("cut").await;
    paddock.host().cut_off("cut", Cutoff::OverBudget);
    let report = admin.report("cut", "over_budget").await;
    let not_run = json!({"passed": false, "exit_code": null});
    assert_includes(&report, json!({"check": not_run, "baseline": {"passed": true}}));
    assert_eq!(report["attempts"][0]["check"], Value::Null);

    paddock.script("idle", Script { edited: &[], ..Script::default() });
    admin.start_run("idle", json!({"check": "test"})).await.ok();
    assert_says(&admin.report("idle", "succeeded").await["reason"], "passed on the base commit");
}

#[tokio::test]
async fn an_earlier_attempts_denial_is_not_given_as_the_reason_for_a_later_failure() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    paddock.start_endless_run(admin, "night", json!({})).await;
    paddock.host().deny("night", "no.test");
    paddock.host().end_agent("night", 1).await;
    assert_says(&admin.report("night", "failed").await["reason"], "denied no.test");
    admin.post("/v1/runs/night/continue", json!({})).await.ok();
    paddock.host().end_agent("night", 1).await;
    let reason = text(&admin.report("night", "failed").await["reason"]);
    assert!(!reason.contains("denied"), "{reason}");
}

#[tokio::test]
async fn a_label_that_runs_share_means_the_newest_prepared_snapshot() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    for name in ["older", "newer"] {
        admin.start_run(name, json!({"keep_prepared": "warm"})).await.ok();
        admin.report(name, "succeeded").await;
    }
    let newest = text(&admin.list("/v1/snapshots").await[0]["id"]);
    admin.start_run("next", json!({"session": {"from": "warm"}})).await.ok();
    admin.report("next", "succeeded").await;
    let created = recorded(admin, "next", "session.create").await;
    assert!(created.last().is_some_and(|it| it.ends_with(&newest)), "{created:?}");
}

#[tokio::test]
async fn no_refusal_says_to_delete_a_colleagues_run() {
    let paddock = Paddock::start().await;
    let member = paddock.admin.add_user("member", "default", "member").await;
    paddock.start_endless_run(&paddock.admin, "night", json!({})).await;
    member.start_run("night", json!({})).await.refused("name_taken", "show whose");
    member.create("night", json!({})).await.refused("name_taken", "shows whose");
}

#[tokio::test]
async fn a_run_whose_session_cannot_start_gives_no_advice_about_that_deleted_session() {
    let paddock = Paddock::start().await;
    paddock.host().fail_starts(Some("the store is full"));
    paddock.admin.start_run("night", json!({})).await.ok();
    let run = paddock.admin.until_run("night", "ended").await;
    assert_eq!(run["reason"], "its session failed: the store is full");
}

#[tokio::test]
async fn an_agent_that_is_cut_off_as_it_starts_has_all_its_output_in_the_log() {
    let mut paddock = Paddock::start().await;
    paddock.script("cut", Script { agent_output: "its very first words\n", ..Script::endless() });
    paddock.admin.start_run("cut", json!({})).await.ok();
    let log = async |admin: &Client| text(&admin.get("/v1/runs/cut/log").await.ok()["text"]);
    eventually(async || log(&paddock.admin).await, |log| log.contains("first words")).await;

    // The guest has started the agent, and the server has stored only how far it had read the clone's output.
    paddock.stop_server();
    let forget = r#"update runs set job_offset = 8; delete from run_logs;
        update run_attempts set progress = progress || '{"job": "clone"}'"#;
    paddock.database.execute(forget).await;
    paddock.host().cut_off("cut", Cutoff::OverBudget);
    paddock.start_server().await;
    paddock.tick_until_run("cut", "ended").await;
    assert_says(&json!(log(&paddock.admin).await), "==> agent\nits very first words");
}
