//! Removing runs for good.

use std::fs;

use serde_json::json;

use super::harness::{HOUR, Paddock, Script, assert_includes, assert_says, eventually};

fn stored_objects(paddock: &Paddock) -> usize {
    fs::read_dir(paddock.config.state_dir.join("objects/v1/runs")).unwrap().count()
}

async fn finish_run(paddock: &Paddock, name: &str) {
    paddock.script(name, Script { agent_output: "the key is hunter2\n", ..Script::default() });
    paddock.admin.start_run(name, json!({})).await.ok();
    paddock.admin.report(name, "succeeded").await;
}

#[tokio::test]
async fn purging_removes_one_runs_session_log_and_work_and_leaves_the_trail() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    finish_run(&paddock, "kept").await;
    let objects_of_kept = stored_objects(&paddock);
    finish_run(&paddock, "leaky").await;
    let id = admin.get("/v1/runs/leaky").await.ok()["id"].clone();
    let stray = format!("objects/v1/runs/{}.bundle-stray.zst", id.as_str().unwrap());
    fs::write(paddock.config.state_dir.join(stray), "left by a server that died").unwrap();

    assert_includes(&admin.delete("/v1/runs/leaky").await.ok(), json!({"id": id}));
    for part in ["", "/log", "/bundle", "/diff", "/report"] {
        admin.get(&format!("/v1/runs/leaky{part}")).await.refused("not_found", "there is no run");
    }
    assert_eq!(stored_objects(&paddock), objects_of_kept);
    assert_eq!(admin.column("/v1/snapshots", "session_name").await, ["kept"]);
    paddock.tick_until_session("leaky", "deleted").await;
    let purges = admin.list("/v1/events?session=leaky&text=run.purge").await;
    assert_eq!(purges.len(), 1, "{purges:?}");
    assert_says(&admin.get("/v1/runs/kept/log").await.ok()["text"], "hunter2");
    assert_says(&admin.get("/v1/runs/kept/diff").await.ok(), "diff");
}

#[tokio::test]
async fn a_run_at_work_is_ended_as_it_is_purged() {
    let paddock = Paddock::start().await;
    paddock.start_endless_run(&paddock.admin, "night", json!({})).await;
    let purged = paddock.admin.delete("/v1/runs/night").await.ok();
    assert_includes(&purged, json!({"outcome": "cancelled"}));
    assert_eq!(stored_objects(&paddock), 0);
    assert!(paddock.admin.list("/v1/runs").await.is_empty());
}

#[tokio::test]
async fn retention_is_off_by_default_and_spares_a_run_whose_session_remains() {
    let mut paddock = Paddock::start().await;
    for name in ["old", "with-session"] {
        finish_run(&paddock, name).await;
    }
    paddock.admin.remove("old").await.ok();
    paddock.advance(24 * 400 * HOUR).await;
    finish_run(&paddock, "recent").await;
    paddock.admin.remove("recent").await.ok();
    paddock.advance(24 * HOUR).await;
    assert_eq!(paddock.admin.column("/v1/runs", "name").await, ["old", "recent", "with-session"]);

    paddock.stop_server();
    paddock.config.run_retention_days = std::num::NonZero::new(30);
    paddock.start_server().await;
    let names = async || paddock.admin.column("/v1/runs", "name").await;
    let names = eventually(names, |names| names.len() < 3).await;
    assert_eq!(names, ["recent", "with-session"]);
}
