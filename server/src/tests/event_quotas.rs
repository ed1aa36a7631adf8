//! What one session and one team may add to the trail in a day.

use chrono::{DateTime, Days, NaiveTime, Utc};
use paddock_protocol::{
    Mebibytes,
    host_link::{EventQuota, Goal},
};
use serde_json::{Value, json};

use super::harness::{Paddock, SECOND, assert_says, eventually, text};
use crate::platform::{clock, config::AuditQuota};

/// Of the text in a large event. Sixteen such events fill a session's quota of 1M.
const LARGE: usize = 64 * 1024;

/// Starts just after midnight, so that no test's day ends by itself.
async fn with_sessions(names: &[&str]) -> Paddock {
    let quota = AuditQuota { session: Mebibytes(1), team: Mebibytes(2) };
    let paddock = Paddock::without_host(|config| config.audit_quota = quota).await;
    pass_midnight(&paddock).await;
    paddock.add_host("host", |_| {}).await;
    for name in names {
        paddock.admin.create(name, json!({})).await.ok();
    }
    paddock
}

fn next_midnight() -> DateTime<Utc> {
    (clock::now().date_naive() + Days::new(1)).and_time(NaiveTime::MIN).and_utc()
}

async fn pass_midnight(paddock: &Paddock) {
    paddock.advance((next_midnight() - clock::now()).to_std().unwrap() + SECOND).await;
}

fn claim(paddock: &Paddock, session: &str, count: usize, length: usize) {
    let host = paddock.host();
    let path = "x".repeat(length);
    let file = json!({"kind": "file", "op": "write", "path": path, "pid": 1, "uid": 0, "exe": "a"});
    let id = host.intent(session).session;
    (0..count).for_each(|_| host.record_from("guest", id, file.clone()));
}

fn request(paddock: &Paddock, session: &str, count: usize, length: usize) {
    let http = json!({
        "kind": "http", "destination": "a.test", "port": 443, "method": "X".repeat(length), "path": "/",
        "status": 200, "verdict": "allowed", "rule": "a.test", "secrets": [],
    });
    (0..count).for_each(|_| paddock.host().record(session, http.clone()));
}

/// Waits until the server has dealt with all that the host has recorded, and lists what `filter` finds.
async fn stored(paddock: &Paddock, session: &str, filter: &str) -> Vec<Value> {
    let marker = uuid::Uuid::now_v7().to_string();
    paddock.host().record(session, json!({"kind": "lifecycle", "actor": "host", "action": marker}));
    let list = async |filter: &str| {
        paddock.admin.list(&format!("/v1/events?session={session}&{filter}")).await
    };
    eventually(async || list(&format!("text={marker}")).await, |found| !found.is_empty()).await;
    list(filter).await
}

async fn until_told(paddock: &Paddock, session: &str, is_expected: impl Fn(EventQuota) -> bool) {
    let told = async || paddock.host().intent(session).spec.event_quota;
    eventually(told, |quota| quota.is_some_and(&is_expected)).await;
}

#[tokio::test]
async fn claims_past_the_quota_become_one_gap_until_the_next_day() {
    let paddock = with_sessions(&["loud", "quiet"]).await;
    claim(&paddock, "loud", 20, LARGE);
    assert_eq!(stored(&paddock, "loud", "kind=file").await.len(), 16);
    claim(&paddock, "loud", 20, LARGE);
    request(&paddock, "loud", 1, 3);
    claim(&paddock, "quiet", 2, LARGE);
    assert_eq!(stored(&paddock, "loud", "kind=file").await.len(), 16);
    assert_eq!(stored(&paddock, "loud", "kind=http").await.len(), 1);
    assert_eq!(stored(&paddock, "quiet", "kind=file,gap").await.len(), 2);

    let gaps = stored(&paddock, "loud", "kind=gap").await;
    assert_eq!(gaps.len(), 1, "{gaps:#?}");
    for words in ["the session", "1M", "00:00 UTC", "`session` under [audit_quota]"] {
        assert_says(&gaps[0]["reason"], words);
    }
    // A heavy build must not cost a session its network.
    let midnight = Some(next_midnight());
    until_told(&paddock, "loud", |it| {
        it.claims_dropped_until == midnight && it.slowed_until.is_none()
    })
    .await;

    pass_midnight(&paddock).await;
    claim(&paddock, "loud", 2, LARGE);
    assert_eq!(stored(&paddock, "loud", "kind=file").await.len(), 18);
}

#[tokio::test]
async fn traffic_past_the_quota_is_slowed_and_all_of_it_is_stored() {
    let mut paddock = with_sessions(&["loud", "quiet"]).await;
    until_told(&paddock, "loud", |it| it.bytes_per_day == 1 << 20 && it.slowed_until.is_none())
        .await;
    // This is more than the whole team's quota, as a host that slows nobody could ship.
    request(&paddock, "loud", 40, LARGE);
    assert_eq!(stored(&paddock, "loud", "kind=http,gap").await.len(), 40);
    until_told(&paddock, "loud", |it| it.slowed_until == Some(next_midnight())).await;
    assert_eq!(paddock.host().intent("loud").goal, Goal::Running);
    let notices = stored(&paddock, "loud", "text=audit.quota").await;
    assert_eq!(notices.len(), 1, "{notices:#?}");
    assert_says(&notices[0]["detail"], "slowed until 00:00 UTC");

    request(&paddock, "quiet", 2, LARGE);
    assert_eq!(stored(&paddock, "quiet", "text=audit.quota").await.len(), 0);

    paddock.stop_server();
    paddock.config.audit_quota = AuditQuota { session: Mebibytes(8), team: Mebibytes(16) };
    paddock.start_server().await;
    until_told(&paddock, "loud", |it| it.bytes_per_day == 8 << 20 && it.slowed_until.is_none())
        .await;
}

#[tokio::test]
async fn past_a_teams_quota_each_of_its_sessions_keeps_a_small_share() {
    let paddock = with_sessions(&["first", "second", "late"]).await;
    paddock.admin.add_team("other").await;
    paddock.admin.create("stranger", json!({"team": "other"})).await.ok();
    for session in ["first", "second"] {
        claim(&paddock, session, 16, LARGE);
        request(&paddock, session, 16, LARGE);
    }
    // The share is 32 KiB, which the fourth of these events passes.
    for session in ["late", "stranger"] {
        claim(&paddock, session, 6, LARGE / 8);
        request(&paddock, session, 6, LARGE / 8);
    }
    assert_eq!(stored(&paddock, "late", "kind=file").await.len(), 4);
    assert_eq!(stored(&paddock, "late", "kind=http").await.len(), 6);
    let reason = &stored(&paddock, "late", "kind=gap").await[0]["reason"];
    assert_says(reason, "`team` under [audit_quota]");
    until_told(&paddock, "late", |it| it.slowed_until.is_some()).await;

    let stranger = text(&json!(paddock.host().intent("stranger").session));
    let events = paddock.admin.list(&format!("/v1/events?session={stranger}&kind=file,gap")).await;
    assert_eq!(events.len(), 6);
}
