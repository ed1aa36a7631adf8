//! The cache of installs: who shares an entry, what is never cached, and when an entry goes.

use paddock_protocol::run::Cutoff;
use serde_json::{Value, json};

use super::harness::{Client, HOUR, Paddock, assert_includes, assert_says, eventually};

fn request(session: Value) -> Value {
    json!({"install": "npm ci", "session": session})
}

/// Runs to the end, lets `meanwhile` act on the installer, and returns what the report says of the install.
async fn miss(
    paddock: &Paddock,
    client: &Client,
    (name, fields): (&str, Value),
    meanwhile: impl AsyncFnOnce(&str),
) -> Value {
    client.start_run(name, fields).await.ok();
    let installer = paddock.host().until_installer_works().await;
    meanwhile(&installer).await;
    paddock.host().end_jobs(&installer, 0);
    let install = client.report(name, "succeeded").await["install"].take();
    assert_includes(&install, json!({"cache_hit": false, "stage": "done"}));
    install
}

async fn cache(paddock: &Paddock, client: &Client, name: &str, fields: Value) {
    assert_eq!(
        miss(paddock, client, (name, fields), async |_| {}).await["not_cached"],
        json!(null)
    );
}

async fn hit(client: &Client, name: &str, fields: Value) {
    client.start_run(name, fields).await.ok();
    assert_eq!(client.report(name, "succeeded").await["install"]["cache_hit"], true);
}

async fn count_entries(paddock: &Paddock) -> u64 {
    paddock.database.execute("select from cached_installs").await
}

async fn until_empty(paddock: &Paddock) {
    let kept = "select from snapshots where label = 'install' and not is_garbage";
    paddock.tick_until(async || paddock.database.execute(kept).await, |count| *count == 0).await;
    assert_eq!(count_entries(paddock).await, 0);
}

#[tokio::test]
async fn an_entry_serves_only_runs_with_the_same_inputs_grants_and_audience() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    admin.add_team("other").await;
    let maker = admin.add_user("maker", "default", "member").await;
    let peer = admin.add_user("peer", "default", "member").await;
    let stranger = admin.add_user("stranger", "other", "member").await;
    let set_secret = async |value: &str| {
        admin
            .put(
                "/v1/secrets/npm?team=default",
                json!({"value": value, "to": ["a.test"], "env": ["NPM_TOKEN"]}),
            )
            .await
            .ok()
    };
    set_secret("old-key").await;

    cache(&paddock, &maker, "private", request(json!({"private": true}))).await;
    hit(&maker, "private-again", request(json!({"private": true}))).await;
    cache(&paddock, &peer, "peers-private", request(json!({"private": true}))).await;
    cache(&paddock, &maker, "shared", request(json!({}))).await;
    hit(&peer, "peers", json!({"install": "npm ci", "setup": "make", "command": ["other"]})).await;
    cache(&paddock, &stranger, "strangers", request(json!({}))).await;
    for (name, fields) in [
        ("command", json!({"install": "npm install"})),
        ("variable", request(json!({"env": {"A": "b"}}))),
        ("grant", request(json!({"allow": ["a.test"]}))),
        ("disk", request(json!({"disk_mib": 2048}))),
        ("secret", request(json!({"secrets": ["npm"]}))),
    ] {
        cache(&paddock, &maker, name, fields.clone()).await;
        hit(&maker, &format!("{name}-again"), fields).await;
    }
    // The install may have written a placeholder to a file, and placeholders follow from the lineage.
    let same_lineage = "select from sessions s join session_access a on a.session_id = s.id
                        join cached_installs c on a.access ->> 'lineage' = c.lineage::text
                        where s.name in ('secret', 'secret-again')";
    assert_eq!(paddock.database.execute(same_lineage).await, 2);

    let before = count_entries(&paddock).await;
    set_secret("new-key").await;
    paddock.tick_until(async || count_entries(&paddock).await, |now| *now == before - 1).await;
    cache(&paddock, &maker, "replaced", request(json!({"secrets": ["npm"]}))).await;
}

#[tokio::test]
async fn an_install_that_failed_was_denied_or_may_have_been_tampered_with_is_not_cached() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    let host = paddock.host();
    let member = admin.add_user("member", "default", "member").await;

    member.start_run("failed", request(json!({}))).await.ok();
    host.end_jobs(&host.until_installer_works().await, 3);
    let report = member.report("failed", "failed").await;
    assert_says(&report["reason"], "the install ended with status 3");

    member.start_run("stalled", request(json!({}))).await.ok();
    host.cut_off(&host.until_installer_works().await, Cutoff::Stalled);
    member.report("stalled", "stalled").await;

    let denied = miss(&paddock, &member, ("denied", request(json!({}))), async |installer| {
        host.deny(installer, "cdn.test");
        member.get(&format!("/v1/sessions/{installer}")).await.refused("not_found", "there is no");
    });
    assert_says(&denied.await["not_cached"], "denied cdn.test");
    let report = member.report("denied", "succeeded").await;
    assert_includes(&report["denied"][0], json!({"destination": "cdn.test"}));
    assert_ne!(report["denied"][0]["is_check"], true);

    let entered = miss(&paddock, &member, ("entered", request(json!({}))), async |installer| {
        let exec = json!({"argv": ["true"]});
        admin.post(&format!("/v1/sessions/{installer}/exec"), exec).await.ok();
    });
    assert_says(&entered.await["not_cached"], "admin entered");

    let branch = json!({"install": "npm ci", "base": "agent/earlier"});
    let from_agent = miss(&paddock, &member, ("branch", branch), async |_| {}).await;
    assert_says(&from_agent["not_cached"], "an agent's commit");
    until_empty(&paddock).await;
}

#[tokio::test]
async fn runs_that_start_together_install_once_even_if_the_server_restarts() {
    let mut paddock = Paddock::start().await;
    let names = ["a", "b", "c", "d"];
    paddock.admin.start_run("first", request(json!({}))).await.ok();
    let installer = paddock.host().until_installer_works().await;
    paddock.stop_server();
    paddock.start_server().await;
    let leases = async || {
        paddock
            .database
            .execute(
                "select from leases where name like 'install %' and until > now() + interval '6 s'",
            )
            .await
    };
    paddock.advance(HOUR).await;
    paddock.tick_until(leases, |count| *count == 1).await;
    for name in names {
        paddock.admin.start_run(name, request(json!({}))).await.ok();
        let stage = async || paddock.admin.run(name).await["install"]["stage"].take();
        eventually(stage, |stage| stage == "waiting").await;
    }
    paddock.host().end_jobs(&installer, 0);
    assert_eq!(paddock.admin.report("first", "succeeded").await["install"]["cache_hit"], false);
    for name in names {
        assert_eq!(paddock.admin.report(name, "succeeded").await["install"]["cache_hit"], true);
    }
}

#[tokio::test]
async fn an_entry_goes_with_its_run_its_user_its_room_and_its_time() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    let member = admin.add_user("member", "default", "member").await;

    cache(&paddock, admin, "purged", request(json!({}))).await;
    admin.delete("/v1/runs/purged").await.ok();
    until_empty(&paddock).await;

    cache(&paddock, &member, "members", request(json!({}))).await;
    member.delete("/v1/runs/members?keep_install=true").await.ok();
    hit(admin, "after-purge", request(json!({}))).await;
    admin.delete("/v1/users/member").await.ok();
    until_empty(&paddock).await;

    cache(&paddock, admin, "crowded", request(json!({}))).await;
    admin.put("/v1/teams/default/quota", json!({"disk_mib": 2048})).await.ok();
    until_empty(&paddock).await;
    admin.put("/v1/teams/default/quota", json!({})).await.ok();

    cache(&paddock, admin, "old", request(json!({}))).await;
    admin.remove("old").await.ok();
    paddock.advance(6 * 24 * HOUR).await;
    hit(admin, "sixth-day", request(json!({}))).await;
    paddock.advance(25 * HOUR).await;
    until_empty(&paddock).await;
}
