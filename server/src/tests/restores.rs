//! A server whose database has gone back to a backup.

use paddock_protocol::host_link::Goal;
use serde_json::json;

use super::harness::{Client, Database, Paddock, eventually};

async fn back_up(paddock: &mut Paddock) -> Database {
    paddock.stop_server();
    let backup = paddock.database.copy().await;
    paddock.start_server().await;
    backup
}

/// Restores by Postgres's own means, as the manual describes. Returns the admin with a new key, since
/// the restored ones are suspended.
async fn restore(paddock: &mut Paddock, backup: Database) -> Client {
    paddock.stop_server();
    backup.execute("update installation set epoch = extract(epoch from now())").await;
    paddock.database = backup;
    paddock.start_server().await;
    eventually(async || paddock.admin.get("/v1/me").await.status, |status| *status == 401).await;
    paddock.admin.with_token(&crate::admin_token(&paddock.config).await.unwrap())
}

#[tokio::test]
async fn a_session_that_changed_after_the_backup_is_held_and_the_rest_run_on() {
    let mut paddock = Paddock::start().await;
    paddock.admin.create("same", json!({})).await.ok();
    paddock.admin.create("changed", json!({"allow": ["a.test"]})).await.ok();
    let backup = back_up(&mut paddock).await;
    paddock.admin.post("/v1/sessions/changed/access", json!({"deny": ["a.test"]})).await.ok();
    let admin = restore(&mut paddock, backup).await;

    admin.until_session("changed", "paused").await;
    assert_eq!(paddock.host().intent("changed").spec.policy, Default::default());
    admin.change("changed", "resume").await.refused("not_adopted", "paddock adopt");
    assert_eq!(paddock.host().intent("same").goal, Goal::Running);
}

#[tokio::test]
async fn a_new_ceiling_waits_for_no_session_that_was_deleted_after_the_backup() {
    let mut paddock = Paddock::start().await;
    paddock.admin.create("kept", json!({})).await.ok();
    paddock.admin.create("deleted", json!({})).await.ok();
    paddock.admin.put("/v1/policies/top", json!({"source": "allow = ['a.test']"})).await.ok();
    let backup = back_up(&mut paddock).await;
    paddock.admin.remove("deleted").await.ok();
    let admin = restore(&mut paddock, backup).await;
    let held = async || admin.get("/v1/restoration").await.ok()["sessions"].take();
    eventually(held, |held| held[0]["name"] == "deleted").await;

    admin.put("/v1/ceiling-policy", json!({"name": "top"})).await.ok();
    let enforced = json!(paddock.host().intent("kept").spec.policy);
    assert_eq!(enforced["ceiling"]["allow"], json!(["a.test"]));
}
