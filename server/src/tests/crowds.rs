//! Many runs on one host.

use paddock_protocol::Mebibytes;
use serde_json::{Value, json};

use super::harness::{Paddock, Script, assert_says, eventually};

async fn disk_used(paddock: &Paddock) -> Value {
    paddock.admin.list("/v1/hosts").await[0]["used"]["disk_mib"].take()
}

#[tokio::test]
async fn an_ended_run_counts_only_the_disk_that_it_holds_and_takes_the_rest_back_to_continue() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    // The host has 100G, and each ended run really holds 1G.
    let large = json!({"session": {"disk_mib": Mebibytes::gib(40)}});
    for name in ["a", "b", "c"] {
        admin.start_run(name, large.clone()).await.ok();
        paddock.tick_until_run(name, "ended").await;
    }
    paddock.tick_until(async || disk_used(&paddock).await, |used| *used == 3 * 1024).await;

    admin.create("blocker", json!({"disk_mib": Mebibytes::gib(90)})).await.ok();
    admin.change("b", "resume").await.refused("no_capacity", "no host has room");
    admin.post("/v1/runs/a/continue", json!({})).await.ok();
    let has_reason = |run: &Value| run["reason"].is_string();
    let waiting = paddock.tick_until(async || admin.run("a").await, has_reason).await;
    assert_says(&waiting["reason"], "no host has room");
    // A sealed session wakes all the same, so that a full host can be looked at and cleared.
    admin.change("c", "start").await.ok();
    admin.remove("c").await.ok();

    admin.remove("blocker").await.ok();
    assert_eq!(paddock.tick_until_run("a", "ended").await["outcome"], "succeeded");
}

#[tokio::test]
async fn more_runs_than_the_server_has_connections_end_together_and_none_waits_for_a_slow_one() {
    let paddock = Paddock::without_host(|_| {}).await;
    let host = paddock
        .add_host("large", |host| {
            host.capacity.cpus = 100;
            host.capacity.memory = Mebibytes::gib(100);
            host.capacity.disk = Mebibytes::gib(1000);
        })
        .await;
    let names = Vec::from_iter((0..20).map(|number| format!("run-{number}")));
    for name in &names {
        paddock.script(name, Script::endless());
        paddock.admin.start_run(name, json!({"check": "test"})).await.ok();
    }
    for name in &names {
        host.until_agent_works(name).await;
    }
    for name in &names[1..] {
        host.end_agent(name, 0).await;
    }
    // The runs share the machine, so the first to end may take as long as all of them.
    let states = async || paddock.admin.column("/v1/runs", "state").await;
    eventually(states, |all| all.iter().filter(|state| *state == "ended").count() == 19).await;
    for name in &names[1..] {
        paddock.admin.report(name, "succeeded").await;
    }
    assert_eq!(paddock.admin.run(&names[0]).await["state"], "running");
}
