//! Whose an event is, and the questions that reach across sessions.

use paddock_protocol::api::{ExportFilter, ServerInfo};
use paddock_trust::{
    bundle::Reader,
    chain::{Anchors, Verified},
};
use reqwest::Method;
use serde_json::{Value, json};

use super::harness::{Client, HOUR, MINUTE, Paddock, assert_includes, eventually, text};
use crate::platform::clock;

fn request_with(secret: &str) -> Value {
    json!({
        "kind": "http", "destination": "a.test", "port": 443, "method": "GET", "path": "/",
        "status": 200, "verdict": "allowed", "rule": null, "secrets": [secret],
    })
}

fn upload(bytes: u64) -> Value {
    json!({
        "kind": "connect", "destination": "b.test", "port": 443, "protocol": "tcp",
        "verdict": "allowed", "rule": null, "bytes_sent": bytes, "bytes_received": 1,
    })
}

async fn until_events(client: &Client, query: &str, count: usize) -> Vec<Value> {
    let path = format!("/v1/events?limit=1000&{query}");
    eventually(async || client.list(&path).await, |events| events.len() == count).await
}

async fn export(client: &Client, filter: Value) -> String {
    let filter: ExportFilter = serde_json::from_value(filter).unwrap();
    let answer = client.request(Method::GET, "/v1/events/export").query(&filter).send().await;
    answer.unwrap().error_for_status().unwrap().text().await.unwrap()
}

async fn audit_keys(client: &Client) -> Vec<String> {
    let server: ServerInfo = serde_json::from_value(client.get("/v1/server").await.ok()).unwrap();
    [vec![server.audit_key], server.retired_audit_keys].concat()
}

fn verify(bundle: &str, keys: &[String]) -> Result<Verified, String> {
    let mut reader =
        Reader::new(Anchors::new(keys.iter().map(|key| key.parse().unwrap()).collect()));
    bundle.lines().try_for_each(|line| reader.feed(line.as_bytes()))?;
    reader.finish()
}

#[tokio::test]
async fn an_event_keeps_the_team_owner_host_key_and_address_that_it_had() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    let member = admin.add_user("member", "default", "member").await;
    let key = member.list("/v1/tokens").await[0]["id"].clone();
    let other_key = member.add_token(json!({"name": "other"})).await;
    member.with_header("x-forwarded-for", "203.0.113.9").create("s", json!({})).await.ok();
    other_key.change("s", "pause").await.ok();
    paddock.host().deny("s", "a.test");
    until_events(admin, "kind=connect", 1).await;
    admin.post("/v1/users/member/transfer", json!({"to": "admin"})).await.ok();

    let whose = json!({"team": "default", "owner": "member", "host": "host"});
    assert_includes(&admin.list("/v1/events?kind=connect&owner=member").await[0], whose.clone());
    let by_key = admin.list(&format!("/v1/events?session=s&key_id={}", text(&key))).await;
    assert_eq!(by_key.len(), 1, "{by_key:#?}");
    assert_includes(&by_key[0], whose);
    assert_includes(
        &by_key[0],
        json!({"actor": "member", "address": "127.0.0.1", "forwarded_for": "203.0.113.9"}),
    );
    assert_eq!(admin.list("/v1/events?session=s&actor=member").await.len(), 2);
    let tokens = member.list("/v1/tokens").await;
    assert!(
        tokens
            .iter()
            .all(|it| it["last_used_at"].is_string() && it["last_used_from"] == "127.0.0.1"),
        "{tokens:#?}"
    );
}

#[tokio::test]
async fn a_run_that_the_queue_starts_is_still_the_doing_of_the_key_that_asked() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    let key = text(&admin.list("/v1/tokens").await[0]["id"]);
    admin.start_run("run", json!({})).await.ok();
    admin.report("run", "succeeded").await;
    let by_key = admin.column(&format!("/v1/events?session=run&key_id={key}"), "action").await;
    assert_eq!(by_key, ["run.command", "session.create"]);
}

#[tokio::test]
async fn a_summary_says_who_used_a_secret_who_reached_a_place_and_what_left() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    let host = paddock.host();
    let member = admin.add_user("member", "default", "member").await;
    admin.create("old", json!({})).await.ok();
    member.create("young", json!({})).await.ok();
    host.record("old", request_with("github"));
    until_events(admin, "kind=http", 1).await;
    paddock.advance(HOUR).await;
    let since = clock::now().format("%FT%TZ");
    host.record("old", request_with("other"));
    host.record("young", request_with("github"));
    host.record("old", upload(700));
    host.record("old", upload(300));
    let mut unfinished = upload(5);
    unfinished["open"] = true.into();
    host.record("old", unfinished);
    host.record("old", json!({"kind": "git", "repo": "forge.test/a/b", "ref": "refs/heads/x", "old": "0", "new": "abc", "verdict": "allowed"}));
    until_events(admin, "kind=git", 1).await;

    let summary = async |query: &str| admin.get(&format!("/v1/events/summary?{query}")).await.ok();
    let sessions = async |query: &str| {
        let found = summary(query).await["sessions"].as_array().unwrap().clone();
        Vec::from_iter(
            found.iter().map(|it| format!("{} of {}", text(&it["name"]), text(&it["owner"]))),
        )
    };
    assert_eq!(sessions("secret=github").await, ["young of member", "old of admin"]);
    assert_eq!(sessions(&format!("secret=github&since={since}")).await, ["young of member"]);
    assert_eq!(sessions("to=b.test").await, ["old of admin"]);
    let left = summary("session=old").await;
    assert_includes(&left, json!({"bytes_sent": 1000, "open_connections": 1}));
    assert_includes(
        &left["pushes"][0],
        json!({"repo": "forge.test/a/b", "count": 1, "last_commit": "abc"}),
    );
}

#[tokio::test]
async fn refusals_are_events_and_a_flood_from_outside_hides_none_of_a_users() {
    const FLOOD: usize = 50;
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    admin.add_team("other").await;
    let outsider = admin.add_user("outsider", "other", "member").await;
    admin.create("s", json!({"team": "default"})).await.ok();
    for _ in 0..FLOOD {
        admin.with_token("pdk_guessed").get("/v1/sessions").await.refused("unauthenticated", "");
    }
    outsider.post("/v1/teams", json!({"name": "mine"})).await.refused("forbidden", "admin");
    let id = text(&admin.session("s").await["id"]);
    outsider.change(&id, "pause").await.refused("not_found", "");

    let own = until_events(admin, "actor=outsider&verdict=denied", 2).await;
    assert_includes(
        &own[0],
        json!({"action": "request.refused", "session": null, "address": "127.0.0.1"}),
    );
    assert_eq!(own[1]["session_name"], "s");
    assert!(!outsider.list("/v1/events").await.iter().any(|it| it["session_name"] == "s"));

    paddock.advance(MINUTE).await;
    let accounted = async || {
        let events = admin.list("/v1/events?verdict=denied&limit=1000").await;
        assert!(!json!(events).to_string().contains("guessed"));
        let recorded = events.iter().filter(|it| it["actor"] == "(unknown)").count();
        let skipped = events.iter().filter(|it| it["action"] == "refusals.skipped");
        let count =
            |it: &Value| text(&it["detail"]).split(' ').next().unwrap().parse::<usize>().unwrap();
        (recorded, skipped.map(count).sum::<usize>())
    };
    let (recorded, _) =
        paddock.tick_until(accounted, |(recorded, skipped)| recorded + skipped == FLOOD).await;
    // The flood may reach into a second minute.
    assert!((10..=20).contains(&recorded), "{recorded}");
}

#[tokio::test]
async fn an_export_of_a_team_and_a_period_has_only_that_and_shows_any_line_that_is_left_out() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    let host = paddock.host();
    admin.add_team("other").await;
    for (name, team) in [("a", "default"), ("b", "default"), ("foreign", "other")] {
        admin.create(name, json!({"team": team})).await.ok();
    }
    let mut bounds = Vec::new();
    for (round, place) in ["before.test", "within.test", "after.test"].into_iter().enumerate() {
        paddock.advance(HOUR).await;
        bounds.push(clock::now());
        ["a", "b", "foreign"].iter().for_each(|name| host.deny(name, place));
        until_events(admin, "kind=connect", 3 * (round + 1)).await;
    }

    let bundle =
        export(admin, json!({"team": "default", "since": bounds[1], "until": bounds[2]})).await;
    let keys = audit_keys(admin).await;
    assert_eq!(verify(&bundle, &keys).unwrap().trails, 2);
    assert_eq!(
        ["before.test", "within.test", "after.test"].map(|place| bundle.matches(place).count()),
        [0, 2, 0]
    );
    let lines = Vec::from_iter(bundle.lines());
    for index in 0..lines.len() {
        let cut = [&lines[..index], &lines[index + 1..]].concat().join("\n");
        assert!(verify(&cut, &keys).is_err(), "without {}", lines[index]);
    }
    assert!(verify(&bundle.replace("within.test", "benign.test"), &keys).is_err());
}

#[tokio::test]
async fn trails_verify_across_a_new_audit_key_and_a_new_jwt_key_ends_old_tokens() {
    let mut paddock = Paddock::start().await;
    let admin = &paddock.admin.clone();
    admin.create("s", json!({})).await.ok();
    let before = export(admin, json!({"session": "s"})).await;
    let old_keys = audit_keys(admin).await;
    let unsigned =
        async || paddock.database.execute("select from event_heads where signed_seq < seq").await;
    paddock.tick_until(unsigned, |rows| *rows == 0).await;
    let jwt =
        admin.with_token(&text(&admin.post("/v1/access-tokens", json!({})).await.ok()["token"]));
    jwt.get("/v1/me").await.ok();

    for key in ["audit", "audit", "jwt"] {
        admin.post(&format!("/v1/server-keys/{key}/rotate"), json!({})).await.ok();
    }
    jwt.get("/v1/me").await.refused("unauthenticated", "");
    admin.change("s", "pause").await.ok();
    paddock.stop_server();
    paddock.start_server().await;

    let after = export(admin, json!({"session": "s"})).await;
    let keys = audit_keys(admin).await;
    assert_eq!((keys.len(), &keys[2]), (3, &old_keys[0]));
    verify(&before, &keys).unwrap();
    assert_eq!(verify(&after, &keys).unwrap().signed_by, keys[0]);
    assert!(verify(&after, &old_keys).is_err());
}
