//! The weekly partitions of the trail. Each partition is named for its Monday, in UTC.

use chrono::{Days, NaiveDate, Weekday};
use paddock_trust::chain::{Claim, Occasion};
use sqlx::{AssertSqlSafe, PgConnection, PgPool, Postgres, Transaction};
use uuid::Uuid;

use super::{administration, checkpoints, heads, sinks};
use crate::{
    error::Result,
    platform::{app::App, clock, objects, runner::failures},
};

pub const JOB: &str = "trail retention";
const PARTITION_NAME_FORMAT: &str = "events_%Y%m%d";
const WEEK: Days = Days::new(7);

/// Makes last week's partition, in case the database's clock is behind, and the partitions of this week and
/// a few weeks ahead.
pub async fn make_partitions(db: &PgPool) -> Result<()> {
    let last_week = (clock::now().date_naive() - WEEK).week(Weekday::Mon).first_day();
    let existing = partitions(db).await?;
    for monday in last_week.iter_weeks().take(5).filter(|monday| !existing.contains(monday)) {
        let mut tx = begin(db).await?;
        let name = monday.format(PARTITION_NAME_FORMAT);
        let next = monday + WEEK;
        run(
            &mut tx,
            format!("create table if not exists {name} partition of events for values from ('{monday} Z') to ('{next} Z')"),
        )
        .await?;
        tx.commit().await?;
    }
    Ok(())
}

/// Drops the weeks that lie wholly before the retention time, with their recordings.
pub async fn prune(app: &App) -> Result<()> {
    let Some(days) = app.config.audit_retention_days else { return Ok(()) };
    let is_over = |monday: &NaiveDate| {
        (clock::now().date_naive() - (*monday + WEEK)).num_days() >= days.get().into()
    };
    // A trail can only be verified if it is cut from its start, so a week that fails holds up the later
    // weeks.
    for monday in partitions(&app.db).await?.into_iter().filter(is_over) {
        let pruned = prune_week(app, monday).await;
        pruned.map_err(|error| error.about(&format!("the week of {monday}")))?;
    }
    Ok(())
}

async fn prune_week(app: &App, monday: NaiveDate) -> Result<()> {
    let name = monday.format(PARTITION_NAME_FORMAT).to_string();
    let last_id = sqlx::query_scalar(AssertSqlSafe(format!("select max(id) from {name}")));
    sinks::require_sent(&app.db, last_id.fetch_one(&app.db).await?).await?;
    // The partition is read first, since no event can be stored while it is being dropped.
    let recordings =
        format!("select session_id, (detail ->> 'id')::uuid from {name} where kind = 'recording'");
    let recordings: Vec<(Uuid, Uuid)> =
        sqlx::query_as(AssertSqlSafe(recordings)).fetch_all(&app.db).await?;
    let ends = format!(
        "select distinct on (session_id) coalesce(session_id, $1), seq, hash from {name} order by session_id desc, id desc"
    );
    let ends: Vec<(Uuid, i64, Vec<u8>)> =
        sqlx::query_as(AssertSqlSafe(ends)).bind(Uuid::nil()).fetch_all(&app.db).await?;
    let key = app.keys.signing.audit()?.current;
    let sign = |(trail, seq, hash): (Uuid, i64, Vec<u8>)| {
        let signed = key.sign(&Claim { trail, seq, hash: &hash, occasion: Occasion::Pruned });
        (trail, serde_json::json!(signed), hash)
    };
    let (trails, signatures, hashes): (Vec<_>, Vec<_>, Vec<_>) =
        ends.into_iter().map(sign).collect();

    let mut tx = begin(&app.db).await?;
    checkpoints::remove_up_to(&mut tx, &trails, &signatures).await?;
    heads::note_pruned(&mut tx, &trails, &signatures, &hashes).await?;
    run(&mut tx, format!("drop table {name}")).await?;
    if !trails.is_empty() {
        let action = paddock_protocol::event::Action::new(
            super::TIMER,
            "audit.prune",
            Some(format!("the week of {monday}")),
        );
        administration(&mut tx, None, action).await?;
    }
    tx.commit().await?;
    for (session, id) in recordings {
        let key = objects::recording(session.into(), id);
        if let Err(error) = app.objects.remove(&key).await {
            failures::report(&app.db, JOB, key.as_ref(), &error).await;
        }
    }
    Ok(())
}

/// The Monday of each partition, oldest first.
async fn partitions(db: &PgPool) -> Result<Vec<NaiveDate>> {
    let names = sqlx::query_scalar!(
        r#"select inhrelid::regclass::text as "name!" from pg_inherits where inhparent = 'events'::regclass order by 1"#
    );
    Ok(names
        .fetch_all(db)
        .await?
        .iter()
        .filter_map(|name| NaiveDate::parse_from_str(name, PARTITION_NAME_FORMAT).ok())
        .collect())
}

/// Begins a transaction that changes partitions. Such a change waits for every reader, and writers wait
/// behind the change, so the transaction soon gives up on a lock.
async fn begin(db: &PgPool) -> Result<Transaction<'static, Postgres>> {
    let mut tx = db.begin().await?;
    heads::take_turn(&mut tx).await?;
    run(&mut tx, "set local lock_timeout = '2s'".to_owned()).await?;
    Ok(tx)
}

async fn run(tx: &mut PgConnection, statement: String) -> Result<()> {
    sqlx::query(AssertSqlSafe(statement)).persistent(false).execute(tx).await?;
    Ok(())
}
