//! Which host a session goes to, and when none will do.

use futures_util::future::join_all;
use paddock_protocol::{
    Mebibytes,
    host_link::{Capabilities, Goal, HostStatus},
};
use serde_json::{Value, json};

use super::harness::{Paddock, assert_includes, assert_says, text};

async fn place(paddock: &Paddock, name: &str, fields: Value) -> String {
    text(&paddock.admin.create(name, fields).await.ok()["host"])
}

#[tokio::test]
async fn a_session_goes_to_the_host_with_the_most_free_memory() {
    let paddock = Paddock::start().await;
    paddock.add_host("larger", |host| host.capacity.memory = Mebibytes::gib(20)).await;
    assert_eq!(place(&paddock, "first", json!({"memory_mib": 8192})).await, "larger");
    assert_eq!(place(&paddock, "second", json!({"memory_mib": 8192})).await, "host");
    assert_eq!(place(&paddock, "third", json!({})).await, "larger");
}

#[tokio::test]
async fn a_host_that_has_the_template_comes_before_a_roomier_one_while_the_session_fits() {
    let paddock = Paddock::start().await;
    let bare = |host: &mut HostStatus| {
        host.capacity.memory = Mebibytes::gib(64);
        host.built_ins.clear();
    };
    paddock.add_host("bare", bare).await;
    assert_eq!(place(&paddock, "first", json!({"cpus": 8})).await, "host");
    assert_eq!(place(&paddock, "second", json!({})).await, "bare");
}

#[tokio::test]
async fn a_host_can_be_filled_exactly_and_no_further() {
    for size in [json!({"cpus": 8}), json!({"memory_mib": 16384}), json!({"disk_mib": 102_400})] {
        let paddock = Paddock::start().await;
        paddock.admin.create("all", size).await.ok();
        paddock.admin.create("more", json!({})).await.refused("no_capacity", "no host has room");
        assert_eq!(paddock.admin.column("/v1/sessions?all=true", "name").await, ["all"]);
    }
}

#[tokio::test]
async fn racing_creates_never_overfill_a_host() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    let creates = ["a", "b", "c", "d", "e", "f"].map(|name| admin.create(name, json!({"cpus": 3})));
    let (made, refused): (Vec<_>, Vec<_>) =
        join_all(creates).await.into_iter().partition(|answer| answer.status == 201);
    assert_eq!(made.len(), 2, "{refused:#?}");
    refused.into_iter().for_each(|it| it.refused("no_capacity", "no host has room for 3 CPU"));
    admin.remove(&text(&made[0].body["name"])).await.ok();
    admin.create("later", json!({"cpus": 3})).await.ok();
}

#[tokio::test]
async fn a_paused_session_gives_up_its_room_only_once_its_host_has_paused_it() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    admin.create("first", json!({"cpus": 8})).await.ok();
    paddock.host().stall(true);
    assert_eq!(admin.post("/v1/sessions/first/pause", json!({})).await.ok()["state"], "pausing");
    admin.create("second", json!({"cpus": 8})).await.refused("no_capacity", "no host has room");

    paddock.host().stall(false);
    admin.until_session("first", "paused").await;
    admin.create("second", json!({"cpus": 8})).await.ok();
    admin.change("first", "resume").await.refused("no_capacity", "no host has room");
    admin.remove("second").await.ok();
    assert_eq!(admin.change("first", "resume").await.ok()["state"], "running");
}

#[tokio::test]
async fn labels_choose_among_hosts() {
    let paddock = Paddock::start().await;
    let labels = serde_json::from_value(json!({"rack": "a", "gpu": "yes"})).unwrap();
    paddock.add_host("labelled", |host| host.labels = labels).await;
    for name in ["first", "second"] {
        assert_eq!(place(&paddock, name, json!({"host_labels": {"rack": "a"}})).await, "labelled");
    }
    let elsewhere = json!({"host_labels": {"rack": "z", "gpu": "yes"}});
    paddock.admin.create("third", elsewhere).await.refused("no_host", "gpu=yes rack=z");
}

#[tokio::test]
async fn a_host_that_is_offline_draining_outdated_or_revoked_gets_no_session() {
    let paddock = Paddock::without_host(|_| {}).await;
    let admin = &paddock.admin;
    admin.create("s", json!({})).await.refused("no_host", "no host is connected");
    let offline = paddock.add_host("offline", |_| {}).await;
    offline.disconnect().await;
    paddock.add_host("draining", |_| {}).await;
    admin.put("/v1/hosts/draining/drain", json!({"draining": true})).await.ok();
    paddock.add_host("revoked", |_| {}).await;
    admin.post("/v1/hosts/revoked/revoke", json!({})).await.ok();
    admin.create("s", json!({})).await.refused("no_host", "no host is connected");
    paddock.add_host("outdated", |host| host.capabilities = Capabilities::default()).await;
    admin.create("s", json!({})).await.refused("no_host", "needs an upgrade");

    offline.connect().await;
    assert_eq!(place(&paddock, "s", json!({})).await, "offline");
}

#[tokio::test]
async fn a_session_follows_its_volume_and_a_fork_its_parent() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    admin.post("/v1/volumes", json!({"name": "data", "size_mib": 1024})).await.ok();
    admin.create("parent", json!({})).await.ok();
    paddock.add_host("roomier", |host| host.capacity.memory = Mebibytes::gib(64)).await;

    let volumes = json!({"volumes": [{"name": "data", "path": "/data"}]});
    assert_eq!(place(&paddock, "writer", volumes).await, "host");
    admin.post("/v1/sessions/parent/fork", json!({"names": ["twin"]})).await.ok();
    assert_eq!(admin.session("twin").await["host"], "host");
    assert_eq!(place(&paddock, "free", json!({})).await, "roomier");
}

#[tokio::test]
async fn a_session_that_fails_to_start_is_removed_and_gives_back_its_room() {
    let paddock = Paddock::start().await;
    paddock.host().fail_starts(Some("the VM exited"));
    paddock.admin.create("s", json!({"cpus": 8})).await.refused("start_failed", "the VM exited");
    paddock.host().fail_starts(None);
    paddock.admin.create("s", json!({"cpus": 8})).await.ok();
}

#[tokio::test]
async fn a_drained_hosts_session_continues_on_another() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    admin.create("s", json!({})).await.ok();
    let spare = paddock.add_host("spare", |_| {}).await;
    admin.put("/v1/hosts/host/drain", json!({"draining": true})).await.ok();
    let has_moved = |it: &Value| it["host"] == "spare" && it["state"] == "running";
    paddock.tick_until(async || admin.session("s").await, has_moved).await;
    assert_eq!(paddock.host().intent("s").goal, Goal::Released);
    assert_eq!(spare.intent("s").goal, Goal::Running);
}

#[tokio::test]
async fn a_silent_hosts_session_stays_its_own_until_the_host_is_fenced() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    admin.create("s", json!({})).await.ok();
    let spare = paddock.add_host("spare", |_| {}).await;
    assert_says(&admin.post("/v1/hosts/host/fence", json!({})).await.body["detail"], "is online");
    paddock.host().disconnect().await;
    let unchanged = json!({"host": "host", "host_online": false, "state": "running"});
    assert_includes(&admin.session("s").await, unchanged);

    admin.post("/v1/hosts/host/fence", json!({})).await.refused("would_lose_data", "s.default");
    admin.post("/v1/hosts/host/fence?force=true", json!({})).await.ok();
    assert_eq!(admin.column("/v1/hosts", "name").await, ["spare"]);
    admin.change("s", "start").await.refused("not_running", "lost with its host");
    assert_eq!(spare.intents(), []);
}

#[tokio::test]
async fn a_host_with_nothing_to_lose_is_fenced_unasked() {
    let paddock = Paddock::start().await;
    paddock.admin.post("/v1/hosts/host/fence", json!({})).await.ok();
    assert_eq!(paddock.admin.list("/v1/hosts").await, [] as [Value; 0]);
}
