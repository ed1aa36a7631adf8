//! Filters, a team's lifetimes, and the totals in the metrics.

use reqwest::Method;
use serde_json::json;

use super::harness::{HOUR, Paddock, assert_includes, assert_says, eventually};

#[tokio::test]
async fn sessions_and_runs_are_filtered_by_team_owner_label_state_and_age() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    admin.add_team("other").await;
    let member = admin.add_user("member", "other", "member").await;
    admin.create("old", json!({"team": "default", "labels": {"a": "1", "b": "2"}})).await.ok();
    paddock.advance(2 * HOUR).await;
    member.create("young", json!({"labels": {"a": "1"}})).await.ok();
    member.change("young", "stop").await.ok();
    let sessions = async |query: &str| admin.column(&format!("/v1/sessions?{query}"), "name").await;
    for (query, expected) in [
        ("team=other", &["young"][..]),
        ("owner=admin", &["old"]),
        ("label=a=1", &["old", "young"]),
        ("label=a=1&label=b=2", &["old"]),
        ("state=stopped,paused", &["young"]),
        ("older_than_seconds=3600", &["old"]),
        ("older_than_seconds=3600&owner=member", &[]),
    ] {
        assert_eq!(sessions(query).await, expected, "{query}");
    }

    member.start_run("done", json!({"session": {"name": "done", "labels": {"a": "1"}}})).await.ok();
    member.report("done", "succeeded").await;
    member
        .start_run("large", json!({"session": {"name": "large", "memory_mib": 16384}}))
        .await
        .ok();
    let runs = async |query: &str| admin.column(&format!("/v1/runs?{query}"), "name").await;
    for (query, expected) in [
        ("state=queued", &["large"][..]),
        ("state=succeeded", &["done"]),
        ("label=a=1&owner=member&team=other", &["done"]),
        ("team=default", &[]),
        ("older_than_seconds=3600", &[]),
    ] {
        assert_eq!(runs(query).await, expected, "{query}");
    }
    let waiting =
        eventually(async || member.run("large").await, |run| run["reason"].is_string()).await;
    assert_says(&waiting["reason"], "memory");

    // A slip must not look like an empty list, or a whole one.
    for list in ["sessions", "runs"] {
        admin.get(&format!("/v1/{list}?state=pasued")).await.refused("invalid_request", "pasued");
        admin.get(&format!("/v1/{list}?label=a")).await.refused("invalid_request", "label");
        admin.get(&format!("/v1/{list}?team=none")).await.refused("not_found", "none");
    }
}

#[tokio::test]
async fn a_team_sets_the_default_and_the_greatest_idle_time_and_life() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    let set = async |lifetimes| admin.put("/v1/teams/default/lifetimes", lifetimes).await;
    set(json!({"idle_seconds": 120, "max_idle_seconds": 60}))
        .await
        .refused("invalid_request", "greatest");
    set(json!({"idle_seconds": 60, "max_idle_seconds": 600, "max_ttl_seconds": 86400})).await.ok();

    admin
        .create("s", json!({"idle_seconds": 601}))
        .await
        .refused("invalid_request", "which is 10m");
    admin
        .start_run("r", json!({"session": {"ttl_seconds": 86401}}))
        .await
        .refused("invalid_request", "--ttl");
    assert_includes(&admin.create("s", json!({})).await.ok(), json!({"idle_seconds": 60}));
    paddock.start_endless_run(admin, "run", json!({})).await;
    let idle = |session| paddock.host().intent(session).spec.idle_seconds;
    assert_eq!([idle("s"), idle("run")], [Some(60), None]);
    paddock.advance(24 * HOUR).await;
    paddock.tick_until_session("s", "deleted").await;
}

#[tokio::test]
async fn the_metrics_count_denials_outcomes_and_spend_by_team_across_a_restart() {
    let mut paddock = Paddock::start().await;
    let admin = &paddock.admin.clone();
    paddock.start_endless_run(admin, "run", json!({})).await;
    paddock.host().deny("run", "a.test");
    paddock.host().deny("run", "b.test");
    let call = json!({"kind": "model", "destination": "a.test", "model": "m", "tokens": null, "cost": 1_500_000});
    paddock.host().record("run", call);
    paddock.host().end_agent("run", 1).await;
    admin.report("run", "failed").await;
    paddock.stop_server();
    paddock.start_server().await;

    let metrics =
        admin.request(Method::GET, "/metrics").send().await.unwrap().text().await.unwrap();
    for (name, label, value) in [
        ("paddock_denials_total", r#"kind="connect""#, " 2"),
        ("paddock_runs_ended_total", r#"outcome="failed""#, " 1"),
        ("paddock_spend_usd_total", r#"team="default""#, " 1.5"),
    ] {
        let is_sample =
            |line: &str| line.starts_with(name) && line.contains(label) && line.ends_with(value);
        assert!(metrics.lines().any(is_sample), "{name} in {metrics}");
    }
}
