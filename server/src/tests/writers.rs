//! Writers that work side by side: hosts with their events, and teams with their secrets.

use serde_json::{Value, json};
use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection};

use super::harness::{Client, Paddock, RowLock, eventually, text};

/// Leaves a transaction open as a host's batch does, with the session's trail locked and one event written.
async fn begin_slow_batch(paddock: &Paddock, session: &str) -> PgConnection {
    let mut writer = paddock.database.connect().await;
    let detail = json!({"kind": "lifecycle", "actor": "host", "action": "slow"});
    let batch = format!(
        "begin;
         with head as (
             update event_heads set seq = seq + 1 from sessions s where s.id = session_id and s.name = '{session}'
             returning session_id, team_id, seq
         )
         insert into events (session_id, team_id, seq, time, source, kind, detail, hash)
         select *, now(), 'host', 'lifecycle', '{detail}', '' from head"
    );
    sqlx::raw_sql(AssertSqlSafe(batch)).execute(&mut writer).await.unwrap();
    writer
}

fn record(paddock: &Paddock, session: &str, action: &str) {
    paddock.host().record(session, json!({"kind": "lifecycle", "actor": "host", "action": action}));
}

/// Follows the events from `cursor` on, until one has this action. Returns the actions, and moves `cursor`.
async fn follow_until(
    client: &Client,
    filter: &str,
    cursor: &mut String,
    last: &str,
) -> Vec<String> {
    let mut actions = Vec::new();
    while actions.last().is_none_or(|action| action != last) {
        let path = format!("/v1/events?follow=true&kind=lifecycle&cursor={cursor}{filter}");
        let page = client.get(&path).await.ok();
        *cursor = text(&page["next_cursor"]);
        actions
            .extend(page["items"].as_array().unwrap().iter().map(|event| text(&event["action"])));
    }
    actions
}

async fn with_sessions() -> Paddock {
    let paddock = Paddock::start().await;
    for name in ["loud", "quiet"] {
        paddock.admin.create(name, json!({})).await.ok();
    }
    paddock
}

#[tokio::test]
async fn a_slow_batch_holds_up_no_other_trail_and_no_follower_misses_it() {
    let paddock = with_sessions().await;
    let admin = &paddock.admin;
    let [mut of_all, mut of_quiet] = ["0_0", "0_0"].map(String::from);
    for (end, expected) in [("commit", &["slow", "after"][..]), ("rollback", &["after"])] {
        record(&paddock, "quiet", "before");
        follow_until(admin, "", &mut of_all, "before").await;
        record(&paddock, "quiet", "last to settle");
        follow_until(admin, "&session=quiet", &mut of_quiet, "last to settle").await;

        let mut writer = begin_slow_batch(&paddock, "loud").await;
        record(&paddock, "quiet", "after");
        assert_eq!(follow_until(admin, "&session=quiet", &mut of_quiet, "after").await, ["after"]);
        assert_eq!(
            follow_until(admin, "", &mut of_all, "last to settle").await,
            ["last to settle"]
        );

        let (seen, _) =
            tokio::join!(follow_until(admin, "", &mut of_all, "after"), writer.execute(end));
        assert_eq!(seen, expected);
    }
}

#[tokio::test]
async fn a_batch_that_finds_a_trail_busy_waits_and_carries_on_its_numbers() {
    let paddock = with_sessions().await;
    let mut writer = begin_slow_batch(&paddock, "loud").await;
    for session in ["quiet", "loud"] {
        record(&paddock, session, "later");
    }
    let waiters = "select from pg_stat_activity where datname = current_database() and wait_event = 'transactionid'";
    eventually(async || paddock.database.execute(waiters).await, |waiters| *waiters == 1).await;
    writer.execute("commit").await.unwrap();
    writer.close().await.unwrap();

    let loud = async || paddock.admin.list("/v1/events?session=loud").await;
    let events =
        eventually(loud, |events| events.iter().any(|event| event["action"] == "later")).await;
    let mut numbers =
        Vec::from_iter(events.iter().filter_map(|event: &Value| event["seq"].as_u64()));
    numbers.sort();
    assert_eq!(numbers, Vec::from_iter(1..=events.len() as u64));
}

#[tokio::test]
async fn a_change_of_one_teams_secret_holds_up_no_other_team() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    admin.add_team("other").await;
    let [own, other] = [
        admin.add_user("own", "default", "owner").await,
        admin.add_user("other", "other", "owner").await,
    ];
    own.put("/v1/secrets/anthropic", json!({"value": "older"})).await.ok();
    let session = own.create("s", json!({"secrets": ["anthropic"]})).await.ok();

    let lock = RowLock::take(&paddock.database, "sessions", &text(&session["id"])).await;
    let change =
        tokio::spawn(
            async move { own.put("/v1/secrets/anthropic", json!({"value": "newer"})).await },
        );
    eventually(async || lock.waiters().await, |waiters| *waiters == 1).await;
    other.put("/v1/secrets/anthropic", json!({"value": "theirs"})).await.ok();
    other.create("t", json!({"secrets": ["anthropic"]})).await.ok();
    lock.release().await;
    change.await.unwrap().ok();
}
