//! The order in which runs start when there is no room for all.

use chrono::TimeDelta;
use serde_json::{Value, json};

use super::harness::{
    Client, HOUR, Paddock, RowLock, SECOND, Script, assert_includes, assert_says, eventually, text,
};
use crate::platform::clock;

/// Asks for a run that works until the test ends its agent. It changes nothing, so no helper VM takes room.
async fn enqueue(paddock: &Paddock, client: &Client, name: &str, session: Value) {
    paddock.script(name, Script { edited: &[], ..Script::endless() });
    client.start_run(name, json!({"session": session})).await.ok();
}

/// Returns the run once the queue has tried it and found no room.
async fn until_waiting(paddock: &Paddock, name: &str) -> Value {
    let has_been_tried = |run: &Value| run["state"] != "queued" || run["reason"].is_string();
    let run = paddock.tick_until(async || paddock.admin.run(name).await, has_been_tried).await;
    assert_eq!(run["state"], "queued", "{run:#}");
    run
}

async fn states<const N: usize>(paddock: &Paddock, names: [&str; N]) -> Vec<String> {
    let mut states = Vec::new();
    for name in names {
        states.push(text(&paddock.admin.run(name).await["state"]));
    }
    states
}

#[tokio::test]
async fn a_run_waits_for_room_says_so_and_has_its_whole_time_once_it_starts() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    admin.create("blocker", json!({"cpus": 8})).await.ok();
    paddock.script("night", Script::endless());
    admin.start_run("night", json!({"limits": {"timeout_seconds": 3600}})).await.ok();
    let waiting = until_waiting(&paddock, "night").await;
    assert_says(&waiting["reason"], "no host has room");
    assert_includes(&waiting, json!({"session": null, "deadline": null}));

    paddock.advance(2 * HOUR).await;
    let freed_at = clock::now();
    admin.remove("blocker").await.ok();
    assert_eq!(paddock.tick_until_run("night", "running").await["reason"], Value::Null);
    let deadline = paddock.host().intent("night").spec.run.unwrap().deadline.unwrap();
    assert!((freed_at + HOUR..=clock::now() + HOUR).contains(&deadline), "{deadline}");
}

#[tokio::test]
async fn within_a_team_the_oldest_run_goes_first() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    admin.create("blocker", json!({"cpus": 8})).await.ok();
    for name in ["first", "second", "third"] {
        enqueue(&paddock, admin, name, json!({"cpus": 8})).await;
    }
    admin.remove("blocker").await.ok();
    let all = async || states(&paddock, ["first", "second", "third"]).await;
    let has_one_running = |states: &Vec<String>| states.contains(&"running".to_owned());
    assert_eq!(paddock.tick_until(&all, has_one_running).await, ["running", "queued", "queued"]);
    paddock.host().end_agent("first", 0).await;
    admin.until_run("first", "ended").await;
    assert_eq!(paddock.tick_until(&all, has_one_running).await, ["ended", "running", "queued"]);
}

#[tokio::test]
async fn the_team_with_the_fewest_runs_at_work_goes_first() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    admin.add_team("other").await;
    for name in ["a1", "a2"] {
        enqueue(&paddock, admin, name, json!({"cpus": 4})).await;
        admin.until_run(name, "running").await;
    }
    enqueue(&paddock, admin, "a3", json!({"cpus": 4})).await;
    enqueue(&paddock, admin, "b1", json!({"cpus": 4, "team": "other"})).await;
    paddock.host().end_agent("a1", 0).await;
    let waiting = async || states(&paddock, ["a3", "b1"]).await;
    let after = paddock.tick_until(waiting, |states| states.contains(&"running".to_owned())).await;
    assert_eq!(after, ["queued", "running"]);
}

#[tokio::test]
async fn a_run_that_is_cancelled_or_too_late_leaves_the_queue_without_a_session() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    admin.create("blocker", json!({"cpus": 8})).await.ok();
    admin.start_run("cancelled", json!({})).await.ok();
    let until = clock::now() + TimeDelta::hours(1);
    admin.start_run("late", json!({"limits": {"until": until}})).await.ok();

    admin.cancel("cancelled").await;
    let cancelled = admin.report("cancelled", "cancelled").await;
    assert_includes(&cancelled, json!({"session": null, "reason": "admin cancelled it"}));
    until_waiting(&paddock, "late").await;
    paddock.advance(HOUR).await;
    let late = paddock.tick_until_run("late", "ended").await;
    assert_includes(&late, json!({"session": null, "outcome": "timed_out"}));
    assert_says(&late["reason"], "while it waited for room");
}

#[tokio::test]
async fn a_run_that_no_host_could_ever_hold_is_refused() {
    let paddock = Paddock::start().await;
    let refusal = paddock.admin.start_run("huge", json!({"session": {"cpus": 9}})).await;
    refusal.refused("no_capacity", "no host is large enough");
    assert_eq!(paddock.admin.list("/v1/runs").await, [] as [Value; 0]);
}

#[tokio::test]
async fn a_run_that_waits_for_an_absent_host_holds_up_no_other() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    enqueue(&paddock, admin, "picky", json!({"host_labels": {"rack": "a"}})).await;
    assert_says(&until_waiting(&paddock, "picky").await["reason"], "no host with rack=a");
    enqueue(&paddock, admin, "easy", json!({})).await;
    admin.until_run("easy", "running").await;

    let labels = serde_json::from_value(json!({"rack": "a"})).unwrap();
    paddock.add_host("labelled", |host| host.labels = labels).await;
    paddock.tick_until_run("picky", "running").await;
}

#[tokio::test]
async fn a_run_whose_session_can_no_longer_be_made_fails_and_the_queue_goes_on() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    admin.create("blocker", json!({"cpus": 8})).await.ok();
    admin.put("/v1/secrets/anthropic", json!({"value": "value"})).await.ok();
    enqueue(&paddock, admin, "broken", json!({"secrets": ["anthropic"]})).await;
    enqueue(&paddock, admin, "sound", json!({})).await;
    admin.delete("/v1/secrets/anthropic").await.ok();
    // A pass of the queue that began before the deletion has found the secret.
    until_queue_has_run(&paddock).await;
    admin.remove("blocker").await.ok();
    paddock.tick_until_run("sound", "running").await;
    let report = admin.report("broken", "failed").await;
    assert_says(&report["reason"], "its session cannot be made: there is no secret anthropic");
}

#[tokio::test]
async fn a_run_that_cannot_be_read_is_reported_and_holds_up_no_other() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    let far = json!({"limits": {"until": "9999-12-31T23:59:59-05:00"}});
    admin.start_run("far", far).await.refused("invalid_request", "too far off");
    admin.start_run("damaged", json!({})).await.ok();
    let damaged = text(&admin.report("damaged", "succeeded").await["id"]);
    let damage = r#"
        update run_attempts set progress = '{"number": "one", "limits": {"until": "+10000-01-01T00:00:00Z"}}';
        update runs set state = 'queued'"#;
    paddock.database.execute(damage).await;

    admin.start_run("sound", json!({})).await.ok();
    admin.report("sound", "succeeded").await;
    let failures = async || admin.get("/v1/diagnostics").await.ok()["job_failures"].take();
    paddock.tick_until(failures, |all| all[0]["subject"] == format!("run {damaged}")).await;
}

/// Returns once the queue has been through every run that waits. Each pass also ends the runs that are late.
async fn until_queue_has_run(paddock: &Paddock) {
    for name in ["marker-1", "marker-2"] {
        let session = json!({"host_labels": {"rack": "none"}});
        let limits = json!({"until": clock::now() + 10 * SECOND});
        paddock.admin.start_run(name, json!({"session": session, "limits": limits})).await.ok();
        paddock.tick_until_run(name, "ended").await;
    }
}

async fn small_runs_overtake_until_the_large_one_would_fit(team: &str) {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    admin.add_team("other").await;
    admin.create("blocker", json!({"cpus": 4})).await.ok();
    enqueue(&paddock, admin, "large", json!({"cpus": 8})).await;
    until_waiting(&paddock, "large").await;
    enqueue(&paddock, admin, "small", json!({"cpus": 2, "team": team})).await;
    paddock.tick_until_run("small", "running").await;

    // From here on, only the run that overtook it keeps the large run from starting.
    admin.remove("blocker").await.ok();
    enqueue(&paddock, admin, "later", json!({"cpus": 2, "team": team})).await;
    until_queue_has_run(&paddock).await;
    assert_eq!(states(&paddock, ["large", "later"]).await, ["queued", "queued"]);
    paddock.host().end_agent("small", 0).await;
    paddock.tick_until_run("large", "running").await;
    assert_eq!(states(&paddock, ["later"]).await, ["queued"]);
    paddock.host().end_agent("large", 0).await;
    paddock.tick_until_run("later", "running").await;
}

#[tokio::test]
async fn another_teams_run_that_fits_goes_ahead_and_a_large_run_still_gets_its_turn() {
    small_runs_overtake_until_the_large_one_would_fit("other").await;
}

#[tokio::test]
async fn the_same_teams_run_that_fits_goes_ahead_and_a_large_run_still_gets_its_turn() {
    small_runs_overtake_until_the_large_one_would_fit("default").await;
}

#[tokio::test]
async fn a_removed_users_queued_run_is_cancelled_even_if_the_queue_comes_to_it_first() {
    let paddock = Paddock::start().await;
    let admin = paddock.admin.clone();
    let member = admin.add_user("member", "default", "member").await;
    let working =
        paddock.start_endless_run(&member, "working", json!({"session": {"cpus": 8}})).await;
    // The removal waits at the run that is at work, while the queue goes on.
    let lock = RowLock::take(&paddock.database, "runs", &text(&working["id"])).await;
    enqueue(&paddock, &member, "queued", json!({})).await;
    until_waiting(&paddock, "queued").await;
    let removal = tokio::spawn(async move { admin.delete("/v1/users/member").await });
    eventually(async || member.get("/v1/me").await.status, |status| *status == 401).await;
    until_queue_has_run(&paddock).await;
    lock.release().await;

    let report = paddock.admin.report("queued", "cancelled").await;
    assert!(!text(&report["reason"]).contains("no team"), "{report:#}");
    paddock.tick_until(async || removal.is_finished(), |is_finished| *is_finished).await;
    removal.await.unwrap().ok();
}

#[tokio::test]
async fn a_finished_run_is_checked_before_the_next_takes_its_room() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    paddock
        .start_endless_run(admin, "first", json!({"session": {"cpus": 8}, "check": "test"}))
        .await;
    enqueue(&paddock, admin, "second", json!({"cpus": 8})).await;
    until_waiting(&paddock, "second").await;
    paddock.host().end_agent("first", 0).await;
    assert_eq!(paddock.tick_until_run("first", "ended").await["outcome"], "succeeded");
    paddock.tick_until_run("second", "running").await;
}

#[tokio::test]
async fn a_run_that_its_host_has_cut_off_is_saved_before_the_next_takes_its_room() {
    let mut paddock = Paddock::start().await;
    let request = json!({"session": {"cpus": 8}, "limits": {"timeout_seconds": 3600}});
    paddock.start_endless_run(&paddock.admin, "first", request).await;
    enqueue(&paddock, &paddock.admin, "second", json!({"cpus": 8})).await;
    until_waiting(&paddock, "second").await;
    paddock.stop_server();
    paddock.advance(HOUR).await;
    paddock.start_server().await;
    let first = paddock.tick_until_run("first", "ended").await;
    assert_includes(&first, json!({"outcome": "timed_out", "diffstat": {"files": 1}}));
    paddock.tick_until_run("second", "running").await;
}
