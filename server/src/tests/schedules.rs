//! When a schedule starts runs, and when it does not.

use serde_json::{Value, json};

use super::harness::{Answer, Client, HOUR, Paddock, Script, assert_includes, assert_says};

const PATH: &str = "/v1/schedules/nightly";

async fn set(client: &Client, cron: &str, more: Value) -> Answer {
    let mut request =
        json!({"cron": cron, "run": {"repo": "forge.test/acme/web", "command": ["work"]}});
    request.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    client.put(PATH, request).await
}

async fn until(paddock: &Paddock, is_expected: impl Fn(&Value) -> bool) -> Value {
    paddock.tick_until(async || paddock.admin.get(PATH).await.ok(), is_expected).await
}

#[tokio::test]
async fn a_schedule_catches_up_once_and_never_overlaps_itself() {
    let mut paddock = Paddock::start().await;
    let admin = paddock.admin.clone();
    let run = json!({"repo": "forge.test/acme/web", "command": ["work"], "session": {"env": {"KEY": "hunter2"}}});
    let schedule =
        set(&admin, "0 * * * *", json!({"run": run, "time_zone": "asia/kolkata"})).await.ok();
    assert_includes(
        &schedule,
        json!({"time_zone": "Asia/Kolkata", "run": {"session": {"env": {"KEY": ""}}}}),
    );
    assert_says(&schedule["next_at"], ":30:00Z");
    assert_eq!(
        paddock
            .database
            .execute("select from schedules where request::text like '%hunter2%'")
            .await,
        0
    );
    admin.post("/v1/secret-keys", json!({})).await.ok();

    paddock.script("nightly-1", Script::endless());
    paddock.stop_server();
    paddock.advance(5 * HOUR).await;
    paddock.start_server().await;
    paddock.host().connect().await;
    until(&paddock, |it| it["last_run"] == "nightly-1").await;
    paddock.host().until_agent_works("nightly-1").await;
    assert_eq!(admin.session("nightly-1").await["env"]["KEY"], "hunter2");

    paddock.advance(HOUR).await;
    assert_says(
        &until(&paddock, |it| it["problem"].is_string()).await["problem"],
        "nightly-1, has not ended",
    );
    admin.post(&format!("{PATH}/fire"), json!({})).await.refused("busy", "nightly-1");
    paddock.host().end_agent("nightly-1", 0).await;
    assert_eq!(paddock.tick_until_run("nightly-1", "ended").await["schedule"], "nightly");
    assert_eq!(admin.column("/v1/runs", "name").await, ["nightly-1"]);

    paddock.advance(HOUR).await;
    assert_eq!(until(&paddock, |it| it["last_run"] == "nightly-2").await["problem"], Value::Null);
}

#[tokio::test]
async fn of_many_who_fire_a_schedule_at_once_one_starts_a_run() {
    let paddock = Paddock::start().await;
    paddock.script("nightly-1", Script::endless());
    set(&paddock.admin, "0 0 29 2 *", json!({})).await.ok();
    let path = format!("{PATH}/fire");
    let answers =
        futures_util::future::join_all((0..8).map(|_| paddock.admin.post(&path, json!({})))).await;
    assert_eq!(answers.iter().filter(|answer| answer.status == 201).count(), 1, "{answers:?}");
    assert_eq!(paddock.admin.column("/v1/runs", "name").await, ["nightly-1"]);
}

#[tokio::test]
async fn a_schedule_stops_when_its_owner_or_its_key_loses_access() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    for name in ["leaves", "audits", "suspended", "revoked"] {
        let owner = admin.add_user(name, "default", "owner").await;
        assert_eq!(set(&owner, "0 0 29 2 *", json!({})).await.ok()["problem"], Value::Null);
        let member = format!("/v1/teams/default/members/{name}");
        let key = owner.list("/v1/tokens").await.remove(0);
        match name {
            "leaves" => admin.delete(&member).await,
            "audits" => admin.put(&member, json!({"role": "auditor"})).await,
            "suspended" => {
                admin.put("/v1/users/suspended/suspension", json!({"suspended": true})).await
            }
            _ => admin.delete(&format!("/v1/tokens/{}", key["id"].as_str().unwrap())).await,
        }
        .ok();
        assert_says(&until(&paddock, |it| it["next_at"].is_null()).await["problem"], "lost access");
        admin
            .post(&format!("{PATH}/fire"), json!({}))
            .await
            .refused("invalid_request", "has stopped");
    }
    assert_eq!(admin.list("/v1/runs").await, [] as [Value; 0]);
}

#[tokio::test]
async fn a_schedule_that_could_not_work_is_refused_when_it_is_set() {
    let paddock = Paddock::start().await;
    let with_secret =
        json!({"repo": "a.test/b", "command": ["a"], "session": {"secrets": ["absent"]}});
    for (cron, more, code, words) in [
        ("0 0 31 4 *", json!({}), "invalid_request", "never fires"),
        ("0 22 * * *", json!({"time_zone": "CEST"}), "invalid_request", "not a time zone"),
        ("0 22 * * *", json!({"run": {"repo": "a.test/b"}}), "invalid_request", "give either"),
        ("0 22 * * *", json!({"run": with_secret}), "not_found", "absent"),
    ] {
        set(&paddock.admin, cron, more).await.refused(code, words);
    }
    paddock.admin.get(PATH).await.refused("not_found", "no schedule nightly");
}
