//! Connections to Postgres, and values on their way to and from the database.
//!
//! Postgres plans a prepared query anew for each array that it is given, which can take longer than running the
//! query. So a frequent query writes `any((select $1::uuid[])::uuid[])`: the planner cannot see into that, and
//! keeps one plan.

use std::time::Duration;

use anyhow::{Context, Result};
use paddock_protocol::{Mebibytes, Resources};
use serde_json::Value;
use sqlx::{
    Connection, Executor, PgConnection, PgPool, Postgres, Transaction, postgres::PgPoolOptions,
};

use super::{config::Config, database_url};

/// Compiling a query takes longer than running any of our queries. The default cost of a page suits a
/// spinning disk, and has Postgres read all sessions to find a hundred.
const PLANNER_SETTINGS: &str = "set jit = off; set random_page_cost = 1.1";

pub async fn connect(config: &Config) -> Result<PgConnection> {
    PgConnection::connect(&config.database_url()?).await.context(database_url::ADVICE)
}

pub async fn pool(config: &Config) -> anyhow::Result<PgPool> {
    PgPoolOptions::new()
        .max_connections(16)
        .acquire_timeout(Duration::from_secs(15))
        // A connection that has only just been used is alive, and a ping would double most queries' time.
        .test_before_acquire(false)
        .before_acquire(|db, state| {
            Box::pin(async move {
                if state.idle_for > Duration::from_millis(100) {
                    db.ping().await?;
                }
                Ok(true)
            })
        })
        .after_connect(|db, _| Box::pin(async { db.execute(PLANNER_SETTINGS).await.map(drop) }))
        .connect(&config.database_url()?)
        .await
        .context(database_url::ADVICE)
}

pub async fn is_reachable(db: &PgPool) -> bool {
    sqlx::query!("select epoch from installation").fetch_one(db).await.is_ok()
}

/// Begins a transaction that Postgres ends if this server is suspended, so that the transaction's locks are
/// free for another server.
pub async fn begin_with_idle_limit(db: &PgPool) -> sqlx::Result<Transaction<'static, Postgres>> {
    db.begin_with("begin; set local idle_in_transaction_session_timeout = '30s'").await
}

/// Whether a server has ever run on this database. The database may be of any release, or empty.
pub async fn is_used(db: &mut PgConnection) -> Result<bool> {
    let has_tables = sqlx::query_scalar!(r#"select to_regclass('servers') is not null as "has!""#);
    if !has_tables.fetch_one(&mut *db).await? {
        return Ok(false);
    }
    let is_used = sqlx::query_scalar!(
        r#"select exists (select from servers) or exists (select from event_checkpoints)
               or exists (select from hosts) or exists (select from secrets) as "is_used!""#
    );
    Ok(is_used.fetch_one(db).await?)
}

pub fn resources(cpus: i64, memory_mib: i64, disk_mib: i64) -> Resources {
    let narrow = |number| u32::try_from(number).unwrap_or(u32::MAX);
    Resources {
        cpus: narrow(cpus),
        memory: Mebibytes(narrow(memory_mib)),
        disk: Mebibytes(narrow(disk_mib)),
    }
}

/// Serializes `value` with each NUL escaped. Postgres refuses NUL, and one event with a NUL would block all
/// the events behind it.
pub fn without_nul(value: &impl serde::Serialize) -> serde_json::Result<Value> {
    let mut value = serde_json::to_value(value)?;
    replace_nul(&mut value);
    Ok(value)
}

fn replace_nul(value: &mut Value) {
    match value {
        Value::String(text) if text.contains('\0') => *text = text.replace('\0', r"\x00"),
        Value::Array(items) => items.iter_mut().for_each(replace_nul),
        Value::Object(fields) => fields.values_mut().for_each(replace_nul),
        _ => {}
    }
}
