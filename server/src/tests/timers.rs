//! What happens to sessions, snapshots and pools as time passes.

use paddock_protocol::host_link::Goal;
use serde_json::{Value, json};

use super::harness::{
    Answer, Client, HOUR, MINUTE, Paddock, Receiver, RowLock, Script, assert_includes, assert_says,
    eventually, text,
};
use crate::platform::config::S3;

/// Returns once the timers have dealt with every session that is due. One more is made to expire last.
async fn until_expiry_has_run(paddock: &Paddock) {
    let marker = paddock.admin.post("/v1/sessions", json!({"ttl_seconds": 1})).await.ok();
    paddock.tick_until_session(&text(&marker["id"]), "deleted").await;
}

async fn labels(paddock: &Paddock) -> Vec<String> {
    paddock.admin.column("/v1/snapshots", "label").await
}

#[tokio::test]
async fn a_session_ends_with_its_time_and_no_sooner() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    admin.create("brief", json!({"ttl_seconds": 3600})).await.ok();
    admin.create("lasting", json!({})).await.ok();
    paddock.advance(HOUR - 10 * MINUTE).await;
    until_expiry_has_run(&paddock).await;
    assert_eq!(admin.state("brief").await, "running");

    paddock.advance(10 * MINUTE).await;
    paddock.tick_until_session("brief", "deleted").await;
    assert_eq!(admin.state("lasting").await, "running");
    let events = admin.list("/v1/events?session=brief&kind=api").await;
    assert_includes(events.last().unwrap(), json!({"actor": "timer", "action": "session.delete"}));
}

#[tokio::test]
async fn a_server_that_was_away_catches_up() {
    let mut paddock = Paddock::start().await;
    paddock.admin.create("brief", json!({"ttl_seconds": 3600})).await.ok();
    paddock.stop_server();
    paddock.advance(2 * HOUR).await;
    assert_eq!(paddock.host().intent("brief").goal, Goal::Running);
    paddock.start_server().await;
    paddock.tick_until_session("brief", "deleted").await;
}

#[tokio::test]
async fn a_sandbox_is_deleted_or_paused_at_its_timeout_unless_that_is_extended() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    let deleted = admin.create_sandbox(json!({"timeout": 600})).await;
    let paused = admin.create_sandbox(json!({"timeout": 600, "autoPause": true})).await;
    let extended = admin.create_sandbox(json!({"timeout": 600})).await;
    extend(paddock.admin.clone(), extended.clone()).await.ok();
    paddock.advance(10 * MINUTE).await;
    paddock.tick_until_session(&deleted, "deleted").await;
    paddock.tick_until_session(&paused, "paused").await;
    until_expiry_has_run(&paddock).await;
    assert_eq!(admin.state(&extended).await, "running");
}

async fn extend(client: Client, sandbox: String) -> Answer {
    client.post(&format!("/e2b/sandboxes/{sandbox}/timeout"), json!({"timeout": 7200})).await
}

/// Has an extension and the sandbox's expiry wait for its row in the given order. Returns whether the
/// extension was acknowledged, and the state that the sandbox is left in.
async fn race_expiry(fields: Value, is_extension_first: bool) -> (bool, String) {
    let paddock = Paddock::start().await;
    let sandbox = paddock.admin.create_sandbox(fields).await;
    let lock = RowLock::take(&paddock.database, "sessions", &sandbox).await;
    let expire = async || {
        let before = lock.waiters().await;
        paddock.advance(10 * MINUTE).await;
        paddock.tick_until(async || lock.waiters().await, |waiters| *waiters > before).await;
    };
    if !is_extension_first {
        expire().await;
    }
    let before = lock.waiters().await;
    let extension = tokio::spawn(extend(paddock.admin.clone(), sandbox.clone()));
    eventually(async || lock.waiters().await, |waiters| *waiters > before).await;
    if is_extension_first {
        expire().await;
    }
    lock.release().await;
    let is_acknowledged = extension.await.unwrap().status == 204;
    until_expiry_has_run(&paddock).await;
    (is_acknowledged, paddock.admin.state(&sandbox).await)
}

#[tokio::test]
async fn an_extension_that_comes_just_before_the_expiry_holds() {
    assert_eq!(race_expiry(json!({"timeout": 600}), true).await, (true, "running".to_owned()));
}

#[tokio::test]
async fn an_extension_that_comes_just_after_the_expiry_is_refused() {
    assert_eq!(race_expiry(json!({"timeout": 600}), false).await, (false, "deleted".to_owned()));
}

#[tokio::test]
async fn a_runs_work_is_saved_before_its_session_expires() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    paddock.start_endless_run(admin, "night", json!({"session": {"ttl_seconds": 600}})).await;
    paddock.advance(10 * MINUTE).await;
    paddock.tick_until_session("night", "deleted").await;
    let report = admin.report("night", "cancelled").await;
    assert_includes(
        &report,
        json!({"reason": "its session reached its `--ttl`", "save_error": null}),
    );
    admin.get("/v1/runs/night/bundle").await.ok();
}

#[tokio::test]
async fn a_session_with_work_that_cannot_be_saved_is_stopped_and_kept_at_its_expiry() {
    let paddock = Paddock::start().await;
    let error = Some("the disk is damaged");
    paddock.script("night", Script { save_error: error, rescue_error: error, ..Script::default() });
    paddock.admin.start_run("night", json!({"session": {"ttl_seconds": 600}})).await.ok();
    paddock.admin.report("night", "failed").await;
    paddock.advance(10 * MINUTE).await;
    assert_eq!(paddock.tick_until_session("night", "stopped").await["expires_at"], Value::Null);
}

#[tokio::test]
async fn only_the_newest_checkpoints_are_kept_and_they_go_with_their_session() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    admin.create("s", json!({"checkpoint_seconds": 3600, "checkpoints_kept": 2})).await.ok();
    let ids = async || admin.column("/v1/snapshots", "id").await;
    let mut taken = Vec::new();
    for _ in 0..3 {
        paddock.advance(HOUR).await;
        let has_new = |ids: &Vec<String>| ids.last().is_some_and(|id| !taken.contains(id));
        let newest = paddock.tick_until(&ids, has_new).await.pop().unwrap();
        taken.push(newest);
    }
    assert_eq!(ids().await, taken[1..]);

    admin.post("/v1/sessions/s/snapshots", json!({"label": "mine"})).await.ok();
    admin.remove("s").await.ok();
    assert_eq!(labels(&paddock).await, ["mine"]);
}

#[tokio::test]
async fn what_a_restore_replaced_is_kept_for_a_day() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    admin.create("s", json!({})).await.ok();
    admin.post("/v1/sessions/s/snapshots", json!({"label": "one"})).await.ok();
    let restore = async || admin.post("/v1/sessions/s/restore", json!({"snapshot": "one"})).await;
    restore().await.ok();
    paddock.advance(HOUR).await;
    restore().await.ok();
    assert_eq!(labels(&paddock).await, ["before-restore-1", "before-restore-2", "one"]);
    paddock.advance(23 * HOUR).await;
    let left = paddock.tick_until(async || labels(&paddock).await, |left| left.len() < 3).await;
    assert_eq!(left, ["before-restore-2", "one"]);
}

#[tokio::test]
async fn a_pool_fills_hands_out_a_member_and_fills_again() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    admin.put("/v1/pools", json!({"template": "base", "count": 2})).await.ok();
    let ready = async || admin.list("/v1/pools").await[0]["ready"].clone();
    paddock.tick_until(&ready, |ready| ready == 2).await;
    let members = Vec::from_iter(paddock.host().intents().iter().map(|it| json!(it.session)));
    assert_eq!(admin.list("/v1/sessions").await, [] as [Value; 0]);

    assert!(members.contains(&admin.create("taken", json!({})).await.ok()["id"]));
    paddock.tick_until(&ready, |ready| ready == 2).await;
    admin.put("/v1/pools", json!({"template": "base", "count": 0})).await.ok();
    let running = async || {
        let intents = paddock.host().intents().into_iter().filter(|it| it.goal == Goal::Running);
        Vec::from_iter(intents.map(|it| it.spec.name.to_string()))
    };
    paddock.tick_until(running, |names| names == &["taken"]).await;
}

#[tokio::test]
async fn a_session_that_rests_for_long_leaves_its_host_and_comes_back_when_resumed() {
    let paddock = Paddock::without_host(|config| config.archive_after_seconds = Some(3600)).await;
    let admin = &paddock.admin;
    paddock.add_host("host", |_| {}).await;
    admin.create("resting", json!({})).await.ok();
    admin.create("working", json!({})).await.ok();
    admin.change("resting", "pause").await.ok();
    paddock.advance(HOUR).await;
    let sessions_on_host = async || admin.list("/v1/hosts").await[0]["sessions"].clone();
    paddock.tick_until(sessions_on_host, |count| count == 1).await;
    assert_includes(&admin.session("resting").await, json!({"archived": true, "state": "paused"}));
    assert_eq!(admin.session("working").await["archived"], false);

    admin.post("/v1/sessions/resting/resume", json!({})).await.ok();
    assert_eq!(paddock.tick_until_session("resting", "running").await["archived"], false);
}

#[tokio::test]
async fn a_session_that_cannot_be_read_is_reported_while_the_rest_expire() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    let damaged = text(&admin.create("damaged", json!({"ttl_seconds": 600})).await.ok()["id"]);
    admin.create("sound", json!({"ttl_seconds": 600})).await.ok();
    paddock.database.execute("update sessions set labels = '7' where name = 'damaged'").await;
    paddock.advance(10 * MINUTE).await;
    paddock.tick_until_session("sound", "deleted").await;
    let failures = async || admin.get("/v1/diagnostics").await.ok()["job_failures"].take();
    let failure = &paddock.tick_until(&failures, |all| *all != json!([])).await[0];
    assert_eq!(failure["subject"], format!("session {damaged}"));
    assert_says(&failure["error"], "invalid type: integer `7`");

    paddock.database.execute("update sessions set labels = '{}'").await;
    paddock.tick_until(&failures, |all| *all == json!([])).await;
    admin.until_session("damaged", "deleted").await;
}

#[tokio::test]
async fn an_object_store_that_hangs_stalls_neither_expiry_nor_signing() {
    let store = Receiver::hanging().await;
    let s3 = S3 {
        bucket: "paddock".to_owned(),
        endpoint: Some(store.url().parse().unwrap()),
        region: None,
        access_key_id: "id".to_owned(),
        secret_access_key: serde_json::from_value(json!("key")).unwrap(),
    };
    let mut paddock = Paddock::without_host(|config| config.s3 = Some(s3)).await;
    // As it starts again, the server asks the store to remove this upload.
    paddock.stop_server();
    paddock
        .database
        .execute("insert into uploads values (gen_random_uuid(), sha256(''), '2000-01-01')")
        .await;
    paddock.start_server().await;
    let admin = &paddock.admin;
    paddock.add_host("host", |_| {}).await;
    paddock.tick_until(async || store.requests(), |requests| !requests.is_empty()).await;

    let session = admin.post("/v1/sessions", json!({"name": "brief", "ttl_seconds": 1})).await.ok();
    paddock.tick_until_session("brief", "deleted").await;
    let path = format!("/v1/events/export?session={}", text(&session["id"]));
    let trail = async || text(&admin.get(&path).await.ok());
    paddock.tick_until(trail, |trail| trail.contains(r#"{"checkpoint":"#)).await;
    assert!(store.is_still_awaited());
}

#[tokio::test]
async fn an_extension_that_comes_just_after_a_sandbox_has_been_paused_is_refused() {
    let pausing = json!({"timeout": 600, "autoPause": true});
    assert_eq!(race_expiry(pausing, false).await, (false, "paused".to_owned()));
}
