//! What months of use need: room that is counted, retention that is asked for, and certificates that renew.

use std::{fs, num::NonZeroU32, process::Command, time::Duration};

use chrono::Utc;
use paddock_protocol::{
    Mebibytes,
    api::StoreUsage,
    host_link::{Authority, Stored},
};
use reqwest::Method;
use serde_json::{Value, json};
use uuid::Uuid;

use super::harness::{Paddock, Receiver, assert_includes, assert_says, eventually, text};
use crate::platform::clock;

const DAY: Duration = Duration::from_hours(24);

#[tokio::test]
async fn snapshots_count_against_a_hosts_disk_and_show_in_the_metrics() {
    let paddock = Paddock::without_host(|_| {}).await;
    let [size, free, snapshots, none] = [120, 25, 95, 0].map(Mebibytes::gib);
    let store = StoreUsage {
        size,
        free,
        snapshots,
        sessions: none,
        volumes: none,
        caches: none,
        largest_snapshots: Vec::new(),
    };
    paddock.add_host("host", |host| host.store = Some(store)).await;
    let admin = &paddock.admin;
    admin.create("large", json!({"disk_mib": 6144})).await.refused("no_capacity", "5G disk");
    admin.create("small", json!({"disk_mib": 5120})).await.ok();
    let host = &admin.list("/v1/hosts").await[0];
    assert_includes(
        host,
        json!({"used": {"disk_mib": 102_400}, "store": {"snapshots_mib": 97_280}}),
    );
    assert_eq!(
        metric(&paddock, "paddock_host_store_bytes{", "kind=\"free\"").await,
        Some(free.bytes())
    );
}

async fn metric(paddock: &Paddock, name: &str, label: &str) -> Option<u64> {
    let metrics = text(&paddock.admin.get("/metrics").await.ok());
    let line = metrics.lines().find(|line| line.starts_with(name) && line.contains(label))?;
    line.rsplit(' ').next()?.parse().ok()
}

#[tokio::test]
async fn the_alerts_have_their_metrics_and_a_host_that_is_gone_has_none() {
    let paddock = Paddock::without_host(|_| {}).await;
    let [size, free, none] = [120, 25, 0].map(Mebibytes::gib);
    let store = StoreUsage {
        size,
        free,
        snapshots: none,
        sessions: none,
        volumes: none,
        caches: none,
        largest_snapshots: Vec::new(),
    };
    let host = paddock.add_host("host", |host| host.store = Some(store)).await;
    paddock.admin.create("s", json!({})).await.ok();
    let gaps = async || metric(&paddock, "paddock_audit_recent_gaps", "").await;
    assert_eq!(gaps().await, Some(0));
    host.record("s", json!({"kind": "gap", "reason": "a test's", "lost": null}));
    eventually(&gaps, |count| *count == Some(1)).await;

    let receiver = Receiver::answering(200).await;
    paddock.admin.put("/v1/sinks/logs", json!({"otlp": receiver.url()})).await.ok();
    let rules = include_str!("../../../packaging/alerts.yml");
    let words = rules.split(|c: char| !c.is_ascii_lowercase() && c != '_');
    for name in words.filter(|word| word.starts_with("paddock_")) {
        assert!(metric(&paddock, name, "").await.is_some(), "{name}");
    }

    host.disconnect().await;
    assert_eq!(metric(&paddock, "paddock_host_online", "").await, Some(0));
    paddock.admin.post("/v1/hosts/host/revoke", json!({})).await.ok();
    assert_eq!(metric(&paddock, "paddock_host_online", "").await, None);
}

#[tokio::test]
async fn old_sessions_and_snapshots_go_only_once_retention_is_turned_on() {
    let mut paddock = Paddock::start().await;
    for name in ["resting", "running"] {
        paddock.admin.create(name, json!({})).await.ok();
    }
    paddock
        .admin
        .post("/v1/sessions/running/snapshots?wait=true", json!({"label": "old"}))
        .await
        .ok();
    paddock.admin.change("resting", "pause").await.ok();
    paddock.advance(3 * DAY).await;
    let since = json!(clock::now());
    let has_run = |it: &Value| {
        let jobs = it["jobs"].as_array().unwrap().iter();
        let mut jobs = jobs.filter(|job| text(&job["job"]).starts_with("retention of"));
        jobs.all(|job| job["last_success_at"].as_str() >= since.as_str())
    };
    paddock.tick_until(async || paddock.admin.get("/v1/diagnostics").await.ok(), has_run).await;
    assert_eq!(paddock.admin.state("resting").await, "paused");

    paddock.admin.create("recent", json!({})).await.ok();
    paddock
        .admin
        .post("/v1/sessions/recent/snapshots?wait=true", json!({"label": "new"}))
        .await
        .ok();
    paddock.admin.change("recent", "pause").await.ok();
    assert_eq!(paddock.admin.column("/v1/snapshots", "label").await, ["new", "old"]);
    paddock.stop_server();
    paddock.config.session_retention_days = NonZeroU32::new(2);
    paddock.config.snapshot_retention_days = NonZeroU32::new(2);
    paddock.start_server().await;
    let left = async || {
        let mut names = paddock.admin.column("/v1/sessions", "name").await;
        names.extend(paddock.admin.column("/v1/snapshots", "label").await);
        names.sort();
        names
    };
    paddock.tick_until(left, |names| *names == ["new", "recent", "running"]).await;
}

#[tokio::test]
async fn what_the_database_does_not_know_is_listed_and_goes_only_when_asked() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    let upload = async |content: &'static str| {
        let sent = admin.request(Method::POST, "/v1/uploads").body(content).send().await.unwrap();
        assert!(sent.status().is_success());
    };
    upload("after the backup").await;
    paddock.database.execute("delete from uploads").await;
    upload("known").await;
    admin.start_run("night", json!({})).await.ok();
    admin.report("night", "succeeded").await;
    let objects = paddock.config.state_dir.join("objects/v1");
    let pack = format!("snapshots/{}.tar.zst", Uuid::now_v7());
    fs::create_dir_all(objects.join("snapshots")).unwrap();
    fs::write(objects.join(&pack), "newer work").unwrap();
    let known = text(&admin.list("/v1/snapshots").await[0]["id"]).parse().unwrap();
    let unknown = Uuid::now_v7();
    let stored = |id| Stored { id, is_volume: false, bytes: 7, modified_at: Utc::now() };
    paddock.host().set_inventory(vec![stored(known), stored(unknown)]);

    paddock.advance(2 * DAY).await;
    let uploads = async || fs::read_dir(objects.join("uploads")).unwrap().count();
    paddock.tick_until(uploads, |count| *count == 1).await;
    let names = async || {
        let orphans = admin.get("/v1/orphans").await.ok();
        Vec::from_iter(orphans["items"].as_array().unwrap().iter().map(|it| text(&it["name"])))
    };
    let listed = names().await;
    assert_says(&json!(listed[0]), "uploads/");
    assert_eq!(listed[1..], [pack.clone(), format!("hosts/host/snapshots/{unknown}")]);

    let with_known = json!({"names": [pack, format!("hosts/host/snapshots/{known}")]});
    admin.post("/v1/orphans/remove", with_known).await.refused("invalid_request", "not an orphan");
    assert_eq!(names().await, listed);
    admin.post("/v1/orphans/remove", json!({"names": listed})).await.ok();
    assert_eq!(names().await, [""; 0]);
}

#[tokio::test]
async fn a_host_that_does_not_answer_is_not_taken_to_have_no_orphans() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    let id = Uuid::now_v7();
    let volume = Stored { id, is_volume: true, bytes: 7, modified_at: Utc::now() };
    paddock.host().set_inventory(vec![volume]);
    assert_includes(&admin.get("/v1/orphans").await.ok(), json!({"count": 1, "silent_hosts": []}));

    paddock.host().disconnect().await;
    let listed = admin.get("/v1/orphans").await.ok();
    assert_includes(&listed, json!({"count": 0, "silent_hosts": ["host"]}));
    let removal = json!({"names": [format!("hosts/host/volumes/{id}")]});
    admin.post("/v1/orphans/remove", removal).await.refused("host_offline", "did not list");
}

#[tokio::test]
async fn of_many_orphans_the_oldest_are_listed_and_all_are_counted() {
    let paddock = Paddock::start().await;
    let now = Utc::now();
    let stored = |days: u32| Stored {
        id: Uuid::now_v7(),
        is_volume: false,
        bytes: days.into(),
        modified_at: now - days * DAY,
    };
    paddock.host().set_inventory((1..=1200u32).map(stored).collect());
    let listed = paddock.admin.get("/v1/orphans").await.ok();
    assert_includes(&listed, json!({"count": 1200, "bytes": (1..=1200).sum::<u64>()}));
    let sizes = listed["items"].as_array().unwrap().iter().map(|it| it["bytes"].as_u64().unwrap());
    assert!(sizes.eq((201..=1200).rev()));
}

#[tokio::test]
async fn a_hosts_authority_is_renewed_as_the_months_pass() {
    let paddock = Paddock::start().await;
    let is_valid_in_two_months = |authority: &Option<Authority>| {
        let Some(authority) = authority else { return false };
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("root"), &authority.root).unwrap();
        fs::write(folder.path().join("host"), &authority.certificate).unwrap();
        let time = (clock::now() + 60 * DAY).timestamp().to_string();
        let mut openssl = Command::new("openssl");
        openssl.args(["verify", "-attime", &time, "-CAfile", "root", "host"]);
        openssl.current_dir(&folder).output().unwrap().status.success()
    };
    let authority = async || paddock.host().authority();
    for _ in 0..3 {
        let before = eventually(&authority, is_valid_in_two_months).await;
        paddock.advance(50 * DAY).await;
        assert!(!is_valid_in_two_months(&before));
    }
    eventually(&authority, is_valid_in_two_months).await;
}
