//! The `runs` and `run_attempts` tables.

use std::ops::Range;

use paddock_protocol::{RunId, UserId};
use serde_json::Value;
use sqlx::{PgConnection, PgPool};

use super::run::StoredRun;
use crate::{
    error::{Result, RunError, if_taken},
    platform::{database, sql_enum::Sql},
};

/// How a run came to be started.
#[derive(Default)]
pub struct Origin<'a> {
    pub idempotency_key: Option<&'a str>,
    pub request_hash: &'a [u8],
    pub schedule: Option<uuid::Uuid>,
}

pub async fn insert(tx: &mut PgConnection, run: &StoredRun, origin: &Origin<'_>) -> Result<()> {
    sqlx::query!(
        "with run as (
             insert into runs (id, team_id, owner_id, name, state, plan, progress, idempotency_key, request_hash, key_id, schedule_id)
             values ($1, $2, $3, $4, $5, $6, $7, $8, $9, $11, $12) returning id
         ) insert into run_attempts select id, 1, $10 from run",
        run.id.0,
        run.team.0,
        run.owner.0,
        run.name,
        Sql(run.state) as _,
        serde_json::to_value(&run.plan)?,
        serde_json::to_value(&run.progress)?,
        origin.idempotency_key,
        origin.request_hash,
        serde_json::to_value(&run.attempt)?,
        run.key.map(|key| key.0),
        origin.schedule,
    )
    .execute(tx)
    .await
    .map_err(if_taken(RunError::NameTaken { name: run.name.clone() }))?;
    Ok(())
}

/// Saves a locked run. An attempt that is saved again keeps the time of its end.
pub async fn save(tx: &mut PgConnection, run: &StoredRun) -> Result<()> {
    sqlx::query!(
        "with attempt as (
             insert into run_attempts values ($1, $6, $7) on conflict (run_id, number) do update set progress = $7
         )
         update runs set state = $2::run_state, progress = $3, session_id = $4, job_offset = $5,
             ended_at = case when $2 = 'ended' then coalesce(ended_at, now()) when $2 <> 'queued' then ended_at end,
             queued_at = case when $2 = 'queued' and state <> $2 then now() else queued_at end
         where id = $1",
        run.id.0,
        Sql(run.state) as _,
        database::without_nul(&run.progress)?,
        run.session.map(|session| session.0),
        run.job_offset,
        run.attempt.number,
        database::without_nul(&run.attempt)?,
    )
    .execute(tx)
    .await?;
    Ok(())
}

/// Returns false if the run has moved on, or that part of its job's output is in the log already.
pub async fn advance_job_offset(
    tx: &mut PgConnection,
    run: &StoredRun,
    range: Range<i64>,
) -> Result<bool> {
    let changed = sqlx::query!(
        "update runs set job_offset = $4 where id = $1 and state = $2 and job_offset = $3",
        run.id.0,
        Sql(run.state) as _,
        range.start,
        range.end,
    );
    Ok(changed.execute(tx).await?.rows_affected() > 0)
}

/// Returns the log's new length.
pub async fn lengthen_log(tx: &mut PgConnection, id: RunId, bytes: usize) -> Result<i64> {
    let length = sqlx::query_scalar!(
        "update runs set log_bytes = log_bytes + $2 where id = $1 returning log_bytes",
        id.0,
        bytes as i64
    );
    Ok(length.fetch_one(tx).await?)
}

/// Has the queue pass the run over for a few seconds.
pub async fn postpone(db: &PgPool, id: RunId) -> Result<()> {
    sqlx::query!("update runs set retry_at = now() + interval '5 s' where id = $1", id.0)
        .execute(db)
        .await?;
    Ok(())
}

/// Does nothing if the variables are no longer `old`.
pub async fn replace_env(db: &PgPool, id: RunId, old: &Value, new: &Value) -> Result<()> {
    sqlx::query!(
        "update runs set plan = jsonb_set(plan, '{request,session,env}', $3)
         where id = $1 and plan #> '{request,session,env}' = $2",
        id.0,
        old,
        new,
    )
    .execute(db)
    .await?;
    Ok(())
}

/// The run's attempts and its log are removed with the run.
pub async fn remove(tx: &mut PgConnection, id: RunId) -> Result<()> {
    sqlx::query!("delete from runs where id = $1", id.0).execute(tx).await?;
    Ok(())
}

/// Hands all of a user's runs to another user. A key of the former owner has no more claim to them.
pub async fn transfer(tx: &mut PgConnection, from: UserId, to: UserId) -> Result<()> {
    sqlx::query!(
        "update runs set owner_id = $2, key_id = null, idempotency_key = null where owner_id = $1",
        from.0,
        to.0
    )
    .execute(tx)
    .await?;
    Ok(())
}
