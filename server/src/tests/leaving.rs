//! Suspending a user, and handing their work over.

use serde_json::{Value, json};

use super::harness::{Paddock, assert_includes, text};

fn names(belongings: &[Value]) -> Vec<String> {
    belongings.iter().map(|it| format!("{} {}", text(&it["kind"]), text(&it["name"]))).collect()
}

#[tokio::test]
async fn a_suspended_user_is_shut_out_and_their_work_stops_until_they_are_back() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    let member = admin.add_user("member", "default", "member").await;
    member.put("/v1/secrets/github", json!({"value": "value", "personal": true})).await.ok();
    member.create("s", json!({})).await.ok();
    paddock.start_endless_run(&member, "run", json!({})).await;
    let suspend = async |user: &str, suspended: bool| {
        admin.put(&format!("/v1/users/{user}/suspension"), json!({"suspended": suspended})).await
    };

    suspend("member", true).await.ok();
    member.get("/v1/me").await.refused("unauthenticated", "suspended");
    assert_eq!(admin.state("s").await, "paused");
    admin.report("run", "cancelled").await;
    suspend("admin", true).await.refused("invalid_request", "");

    suspend("member", false).await.ok();
    member.change("s", "resume").await.ok();
    assert_eq!(member.column("/v1/secrets", "name").await, ["github"]);
}

#[tokio::test]
async fn a_transfer_hands_over_all_or_nothing_and_no_personal_secret() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    admin.add_team("other").await;
    admin.add_user("outsider", "other", "member").await;
    let heir = admin.add_user("heir", "default", "member").await;
    let leaver = admin.add_user("leaver", "default", "member").await;
    leaver.put("/v1/secrets/github", json!({"value": "value", "personal": true})).await.ok();
    leaver.put("/v1/secrets/anthropic", json!({"value": "value"})).await.ok();
    leaver.post("/v1/volumes", json!({"name": "data", "size_mib": 1024})).await.ok();
    leaver.create("s", json!({"secrets": ["github"]})).await.ok();
    leaver.start_run("run", json!({})).await.ok();
    leaver.report("run", "succeeded").await;
    let transfer =
        async |to: &str| admin.post("/v1/users/leaver/transfer", json!({"to": to})).await;

    transfer("outsider").await.refused("invalid_request", "paddock team add default outsider");
    assert_eq!(admin.session("s").await["owner"], "leaver");
    let handed = transfer("heir").await.ok();
    assert_eq!(
        names(handed["items"].as_array().unwrap()),
        ["run run", "session run", "session s", "snapshot run:before-agent", "volume data"]
    );
    assert!(paddock.host().intent("s").spec.secrets.is_empty());
    assert_includes(&heir.run("run").await, json!({"owner": "heir"}));
    heir.remove("s").await.ok();
    heir.delete("/v1/volumes/data").await.ok();

    admin.delete("/v1/users/leaver").await.ok();
    assert_eq!(names(&admin.list("/v1/users/leaver/belongings").await), ["secret anthropic"]);
}
