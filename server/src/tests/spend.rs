//! What the team has spent, the budgets of sessions, and the shares of a monthly cap.

use paddock_protocol::host_link::Capabilities;
use serde_json::{Value, json};

use super::{
    budgets::call_model,
    harness::{Client, Paddock, WEEK, assert_includes, eventually},
};

const DOLLAR: u64 = 1_000_000;

async fn with_key() -> Paddock {
    let paddock = Paddock::start().await;
    paddock.admin.put("/v1/secrets/anthropic", json!({"value": "value"})).await.ok();
    paddock
}

fn spender() -> Value {
    json!({"secrets": ["anthropic"]})
}

async fn cap(paddock: &Paddock, usd: Value) {
    paddock.admin.put("/v1/teams/default/quota", json!({"monthly_spend_usd": usd})).await.ok();
}

async fn rows(client: &Client, query: &str) -> Vec<(String, f64)> {
    let items = client.list(&format!("/v1/spend?{query}")).await;
    items
        .iter()
        .map(|it| (it["name"].as_str().unwrap().to_owned(), it["cost_usd"].as_f64().unwrap()))
        .collect()
}

async fn until_share(paddock: &Paddock, session: &str, expected: Option<u64>) {
    let share = async || paddock.host().intent(session).spec.spending.share;
    paddock.tick_until(share, |share| *share == expected).await;
}

#[tokio::test]
async fn spend_is_summed_by_user_model_and_run_and_outlasts_a_purge() {
    let paddock = with_key().await;
    let admin = &paddock.admin;
    let host = paddock.host();
    let member = admin.add_user("member", "default", "member").await;
    admin.create("hidden", json!({"secrets": ["anthropic"], "private": true})).await.ok();
    admin.create("offline", json!({})).await.ok();
    assert!(
        host.intent("hidden").spec.prices().is_some()
            && host.intent("offline").spec.prices().is_none()
    );
    paddock.start_endless_run(&member, "night", json!({})).await;
    member.post("/v1/sessions/night/fork?wait=true", json!({"names": ["fork"]})).await.ok();
    for (session, dollars) in [("hidden", 4), ("night", 2), ("fork", 1)] {
        call_model(&host, session, Some(dollars * DOLLAR));
    }
    call_model(&host, "night", None);
    let by_model = eventually(
        async || member.get("/v1/spend?by=model").await.ok(),
        |it| it["items"][0]["calls"] == 4,
    )
    .await;
    assert_includes(
        &by_model["items"][0],
        json!({"name": "m", "cost_usd": 7.0, "unpriced_calls": 1}),
    );
    member.delete("/v1/runs/night").await.ok();
    let named = |names: [&str; 2]| [(names[0].to_owned(), 4.0), (names[1].to_owned(), 3.0)];
    assert_eq!(rows(&member, "").await, named(["admin", "member"]));
    assert_eq!(rows(&member, "by=run").await, named(["(private)", "night"]));
    assert_eq!(rows(admin, "by=run").await, named(["hidden", "night"]));

    admin.add_team("other").await;
    assert_eq!(rows(&admin.add_user("outsider", "other", "owner").await, "").await, []);
    paddock.advance(5 * WEEK).await;
    assert_eq!(rows(admin, "").await, []);
    assert_eq!(rows(admin, "since=2020-01-01T00:00:00Z").await.len(), 2);
}

#[tokio::test]
async fn a_sessions_forks_spend_its_budget_and_an_older_host_gets_no_key_to_spend_with() {
    let paddock = with_key().await;
    let admin = &paddock.admin;
    let host = paddock.host();
    admin.create("day", json!({"budget_usd": 0})).await.refused("invalid_request", "a budget goes");
    admin.create("day", json!({"secrets": ["anthropic"], "budget_usd": 2})).await.ok();
    admin.post("/v1/sessions/day/fork?wait=true", json!({"names": ["fork"]})).await.ok();
    assert_eq!(
        admin.put("/v1/sessions/day/budget", json!({"budget_usd": 3})).await.ok()["budget_usd"],
        3.0
    );
    let fork = host.intent("fork").spec;
    assert_eq!(
        (fork.spending_limit(), fork.fork_of),
        (Some(3 * DOLLAR), Some(host.intent("day").session))
    );

    host.declare(Capabilities::default()).await;
    eventually(async || host.intent("day").spec.secrets, Vec::is_empty).await;
}

#[tokio::test]
async fn shares_are_given_before_a_session_starts_and_never_add_up_to_more_than_the_cap() {
    let paddock = with_key().await;
    let admin = &paddock.admin;
    let host = paddock.host();
    admin.create("before", spender()).await.ok();
    cap(&paddock, json!(16)).await;
    until_share(&paddock, "before", Some(8 * DOLLAR)).await;
    admin.create("offline", json!({})).await.ok();
    admin.create("after", spender()).await.ok();
    assert_eq!(host.intent("after").spec.spending.share, Some(4 * DOLLAR));
    assert_eq!(admin.get("/v1/spend").await.ok()["caps"][0]["reserved_usd"], 12.0);

    // A session that rests keeps its share for as long as calls of its may be uncounted.
    host.withhold_events(true);
    call_model(&host, "before", Some(6 * DOLLAR));
    admin.change("before", "pause").await.ok();
    until_share(&paddock, "before", Some(1)).await;
    paddock.tick_until_session("before", "paused").await;
    assert_eq!(host.intent("after").spec.spending.share, Some(4 * DOLLAR));
    host.withhold_events(false);
    until_share(&paddock, "after", Some(5 * DOLLAR)).await;

    call_model(&host, "after", Some(5 * DOLLAR));
    until_share(&paddock, "after", Some(7_500_000)).await;
    cap(&paddock, json!(11)).await;
    until_share(&paddock, "after", Some(5 * DOLLAR)).await;
    admin
        .put("/v1/profiles/plain", json!({"source": "secret = 'anthropic'\ncommand = ['a']"}))
        .await
        .ok();
    admin
        .start_run("night", json!({"agent": "plain"}))
        .await
        .refused("over_quota", "monthly cap of $11.00");

    paddock.advance(5 * WEEK).await;
    until_share(&paddock, "after", Some(10_500_000)).await;
    cap(&paddock, Value::Null).await;
    until_share(&paddock, "after", None).await;
}
