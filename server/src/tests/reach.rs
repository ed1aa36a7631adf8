//! Secrets and keys that reach less than their team or their user.

use serde_json::json;

use super::harness::{Paddock, assert_includes};

#[tokio::test]
async fn a_personal_secret_is_its_owners_alone_and_goes_when_the_owner_does() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    let holder = admin.add_user("holder", "default", "member").await;
    let colleague = admin.add_user("colleague", "default", "member").await;
    let values = |session| json!(paddock.host().intent(session).secret_values).to_string();
    let github = || json!({"secrets": ["github"]});
    holder.put("/v1/secrets/github", json!({"value": "personal", "personal": true})).await.ok();

    for other in [&colleague, admin] {
        assert!(other.list("/v1/secrets").await.is_empty());
        other.create("theirs", github()).await.refused("not_found", "github");
    }
    admin.put("/v1/secrets/github", json!({"value": "shared"})).await.ok();
    colleague.create("theirs", github()).await.ok();
    holder.create("s", json!({})).await.ok();
    colleague.session("s").await;
    holder.post("/v1/sessions/s/access", json!({"grant": ["github"]})).await.ok();
    assert!(values("s").contains("personal") && values("theirs").contains("shared"));
    colleague.get("/v1/sessions/s").await.refused("not_found", "");
    holder
        .put("/v1/sessions/s/sharing", json!({"private": false}))
        .await
        .refused("forbidden", "stays private");
    holder
        .post("/v1/sessions/theirs/access", json!({"grant": ["github"]}))
        .await
        .refused("forbidden", "");
    admin.post("/v1/sessions/s/fork", json!({"names": ["twin"]})).await.refused("forbidden", "");
    let shown = holder.get("/v1/secrets/github").await.ok();
    assert_includes(&shown, json!({"creator": "holder", "personal": true}));
    assert_includes(&shown["holders"][0], json!({"name": "s", "owner": "holder"}));

    admin.delete("/v1/users/holder").await.ok();
    admin.change("s", "resume").await.ok();
    assert!(
        paddock.host().intent("s").spec.secrets.is_empty() && values("theirs").contains("shared")
    );
    assert_eq!(paddock.database.execute("select from secrets").await, 1);
}

#[tokio::test]
async fn a_limited_secret_is_granted_only_by_those_named_and_by_the_teams_owners() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    let owner = admin.add_user("owner", "default", "owner").await;
    let named = admin.add_user("named", "default", "member").await;
    let other = admin.add_user("other", "default", "member").await;
    let github = || json!({"secrets": ["github"]});
    owner.put("/v1/secrets/github", json!({"value": "value"})).await.ok();
    owner.put("/v1/secrets/github/grantors", json!({"users": ["named"]})).await.ok();

    owner.create("owners", github()).await.ok();
    named.create("s", github()).await.ok();
    named.post("/v1/sessions/s/snapshots", json!({"label": "v"})).await.ok();
    other.create("plain", json!({})).await.ok();
    for answer in [
        other.create("young", github()).await,
        other.start_run("run", json!({"session": github()})).await,
        other.post("/v1/sessions/plain/access", json!({"grant": ["github"]})).await,
        other.post("/v1/sessions/s/fork", json!({"names": ["twin"]})).await,
    ] {
        answer.refused("forbidden", "may grant the secret github");
    }
    assert_eq!(other.create("copy", json!({"from": "s:v"})).await.ok()["secrets"], json!([]));
    owner.put("/v1/secrets/github/grantors", json!({"users": null})).await.ok();
    other.create("young", github()).await.ok();
}

#[tokio::test]
async fn a_key_reaches_only_its_own_sessions_and_runs_or_only_the_metrics() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    let own = admin.add_token(json!({"name": "ci", "scope": "own"})).await;
    let second = admin.add_token(json!({"name": "second", "scope": "own"})).await;
    admin.create("admins", json!({})).await.ok();
    admin.post("/v1/sessions/admins/snapshots", json!({"label": "v"})).await.ok();
    own.create("s", json!({})).await.ok();
    own.post("/v1/sessions/s/fork", json!({"names": ["twin"]})).await.ok();
    own.start_run("run", json!({"check": "true"})).await.ok();
    own.report("run", "succeeded").await;

    assert_eq!(own.column("/v1/sessions", "name").await, ["run", "s", "twin"]);
    assert!(
        !own.column("/v1/events?limit=1000", "session_name").await.contains(&"admins".to_owned())
    );
    own.get("/v1/sessions/admins").await.refused("not_found", "");
    own.create("copy", json!({"from": "admins:v"})).await.refused("not_found", "");
    own.post("/v1/tokens", json!({"name": "wider"})).await.refused("forbidden", "");
    for list in ["/v1/sessions", "/v1/runs", "/v1/events", "/v1/snapshots"] {
        assert!(second.list(list).await.is_empty(), "{list}");
    }
    own.remove("s").await.ok();

    let scraper = admin.add_token(json!({"name": "scraper", "scope": "metrics"})).await;
    scraper.get("/metrics").await.ok();
    scraper.get("/v1/sessions").await.refused("forbidden", "scope");
}
