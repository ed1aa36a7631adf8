//! How much of the hosts one team may take.

use futures_util::future::join_all;
use serde_json::{Value, json};

use super::harness::{Paddock, Script, assert_says};

async fn with_quota(quota: Value) -> Paddock {
    let paddock = Paddock::start().await;
    paddock.admin.put("/v1/teams/default/quota", quota).await.ok();
    paddock
}

async fn used(paddock: &Paddock) -> Value {
    paddock.admin.get("/v1/teams/default").await.ok()["used"].take()
}

#[tokio::test]
async fn each_limit_can_be_reached_and_not_passed() {
    for (quota, words) in [
        (json!({"sessions": 2}), "quota for sessions is 2"),
        (json!({"cpus": 2}), "quota for CPUs is 2"),
        (json!({"memory_mib": 2048}), "quota for memory is 2G"),
        (json!({"disk_mib": 2048}), "quota for disk is 2G"),
    ] {
        let paddock = with_quota(quota).await;
        let admin = &paddock.admin;
        admin.create("first", json!({})).await.ok();
        admin.create("second", json!({})).await.ok();
        admin.create("third", json!({})).await.refused("over_quota", words);
        admin.remove("first").await.ok();
        admin.create("third", json!({})).await.ok();
    }
}

#[tokio::test]
async fn racing_creates_do_not_share_the_last_room() {
    let paddock = with_quota(json!({"cpus": 2})).await;
    let creates = ["a", "b", "c", "d", "e"].map(|name| paddock.admin.create(name, json!({})));
    let (made, refused): (Vec<_>, Vec<_>) =
        join_all(creates).await.into_iter().partition(|answer| answer.status == 201);
    assert_eq!(made.len(), 2, "{refused:#?}");
    refused.into_iter().for_each(|answer| answer.refused("over_quota", "quota for CPUs"));
}

#[tokio::test]
async fn a_quota_holds_on_every_way_to_take_room() {
    let paddock = with_quota(json!({"cpus": 2, "memory_mib": 4096, "disk_mib": 5120})).await;
    let admin = &paddock.admin;
    admin.create("first", json!({})).await.ok();
    admin.create("second", json!({})).await.ok();
    admin.post("/v1/sessions/first/snapshots", json!({"label": "v"})).await.ok();
    for answer in [
        admin.post("/v1/sessions/first/fork", json!({"names": ["twin"]})).await,
        admin.post("/v1/sessions/first/rescue", json!({})).await,
        admin.create("copy", json!({"from": "first:v"})).await,
        admin.start_run("large", json!({"session": {"cpus": 4}})).await,
    ] {
        answer.refused("over_quota", "quota for CPUs is 2");
    }
    assert_says(&admin.post("/e2b/sandboxes", json!({})).await.body["message"], "quota for CPUs");
    let volume = json!({"name": "large", "size_mib": 4096});
    admin.post("/v1/volumes", volume).await.refused("over_quota", "quota for disk is 5G");

    admin.change("first", "stop").await.ok();
    let start = async |size| admin.post("/v1/sessions/first/start", size).await;
    start(json!({"memory_mib": 4096})).await.refused("over_quota", "quota for memory");
    start(json!({"disk_mib": 5120})).await.refused("over_quota", "quota for disk");
    admin.change("second", "pause").await.ok();
    admin.create("third", json!({"cpus": 2})).await.ok();
    admin.change("first", "start").await.refused("over_quota", "quota for CPUs");
    admin.change("second", "resume").await.refused("over_quota", "quota for CPUs");
}

#[tokio::test]
async fn a_session_at_rest_takes_only_its_disk_and_its_place() {
    let paddock = with_quota(json!({"sessions": 3})).await;
    let admin = &paddock.admin;
    for name in ["running", "paused", "stopped"] {
        admin.create(name, json!({})).await.ok();
    }
    admin.change("paused", "pause").await.ok();
    admin.change("stopped", "stop").await.ok();
    admin.post("/v1/volumes", json!({"name": "data", "size_mib": 2048})).await.ok();
    let expected = json!({"sessions": 3, "monthly_spend_usd": 0.0, "cpus": 1, "memory_mib": 1024, "disk_mib": 5120});
    assert_eq!(used(&paddock).await, expected);
    admin.create("fourth", json!({})).await.refused("over_quota", "quota for sessions is 3");
    admin.change("paused", "resume").await.ok();
}

#[tokio::test]
async fn a_lowered_quota_stops_nothing_binds_no_other_team_and_is_in_the_trail() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    admin.create("large", json!({"cpus": 4})).await.ok();
    admin.put("/v1/teams/default/quota", json!({"cpus": 1})).await.ok();
    assert_eq!(admin.state("large").await, "running");
    admin.create("small", json!({})).await.refused("over_quota", "quota for CPUs is 1");
    admin.post("/v1/volumes", json!({"name": "data", "size_mib": 1024})).await.ok();
    assert!(admin.column("/v1/events?kind=api", "action").await.contains(&"team.quota".to_owned()));

    admin.add_team("other").await;
    admin.create("elsewhere", json!({"team": "other", "cpus": 2})).await.ok();
    assert_eq!(used(&paddock).await["cpus"], 4);
}

#[tokio::test]
async fn a_run_waits_for_its_teams_quota_and_holds_up_no_other_team() {
    let paddock = with_quota(json!({"cpus": 1})).await;
    let admin = &paddock.admin;
    admin.create("blocker", json!({})).await.ok();
    paddock.script("waiting", Script::endless());
    admin.start_run("waiting", json!({})).await.ok();
    admin.add_team("other").await;
    paddock.start_endless_run(admin, "free", json!({"session": {"team": "other"}})).await;
    let waiting = admin.run("waiting").await;
    assert_eq!(waiting["state"], "queued");
    assert_says(&waiting["reason"], "quota for CPUs is 1");

    admin.remove("blocker").await.ok();
    paddock.tick_until_run("waiting", "running").await;
}
