//! The `schedules` table.

use chrono::{DateTime, NaiveTime, Utc};
use paddock_protocol::{TeamId, TokenId, UserId, api::StartRun};
use serde_json::Value;
use sqlx::{PgConnection, PgExecutor, PgPool};
use uuid::Uuid;

use crate::{error::Result, platform::database};

#[derive(Clone, PartialEq)]
pub struct StoredSchedule {
    pub(super) id: Uuid,
    pub(super) team: TeamId,
    pub(super) name: String,
    pub(super) owner: UserId,
    /// The API key that set the schedule. Its runs have that key's rights.
    pub(super) key: TokenId,
    pub(super) cron: String,
    pub(super) time_zone: String,
    pub(super) until: Option<NaiveTime>,
    /// Its variables are sealed.
    pub(super) request: StartRun,
    /// `None` once the schedule has stopped.
    pub(super) next_at: Option<DateTime<Utc>>,
    pub(super) last_number: i64,
    /// The newest of its runs. It is read with the schedule's row, so that it is of the same moment as `problem`.
    pub(super) last_run: Option<String>,
    pub(super) problem: Option<String>,
}

/// Whoever changes one of a team's schedules, or starts a run for one, holds this lock.
pub(super) async fn lock_team(tx: &mut PgConnection, team: TeamId) -> Result<()> {
    sqlx::query!(
        "select pg_advisory_xact_lock(hashtextextended('schedules ' || $1::uuid, 0))",
        team.0
    )
    .execute(tx)
    .await?;
    Ok(())
}

pub(super) async fn of_team(db: impl PgExecutor<'_>, team: TeamId) -> Result<Vec<StoredSchedule>> {
    select(db, Some(team.0), None).await
}

/// `None` if the schedule has been removed.
pub(super) async fn load(db: impl PgExecutor<'_>, id: Uuid) -> Result<Option<StoredSchedule>> {
    Ok(select(db, None, Some(id)).await?.pop())
}

async fn select(
    db: impl PgExecutor<'_>,
    team: Option<Uuid>,
    id: Option<Uuid>,
) -> Result<Vec<StoredSchedule>> {
    let rows = sqlx::query!(
        "select s.*, (select name from runs where schedule_id = s.id order by id desc limit 1) as last_run
         from schedules s where team_id = $1 or id = $2 order by name",
        team,
        id
    );
    let schedules = rows.fetch_all(db).await?.into_iter().map(|row| {
        Ok(StoredSchedule {
            id: row.id,
            team: TeamId(row.team_id),
            name: row.name,
            owner: UserId(row.owner_id),
            key: TokenId(row.key_id),
            cron: row.cron,
            time_zone: row.time_zone,
            until: row.until,
            request: serde_json::from_value(row.request)?,
            next_at: row.next_at,
            last_number: row.last_number,
            last_run: row.last_run,
            problem: row.problem,
        })
    });
    schedules.collect()
}

pub(super) async fn save(tx: &mut PgConnection, schedule: &StoredSchedule) -> Result<()> {
    sqlx::query!(
        "insert into schedules values ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12)
         on conflict (id) do update set owner_id = $4, key_id = $5, cron = $6, time_zone = $7, until = $8,
             request = $9, next_at = $10, last_number = $11, problem = $12",
        schedule.id,
        schedule.team.0,
        schedule.name,
        schedule.owner.0,
        schedule.key.0,
        schedule.cron,
        schedule.time_zone,
        schedule.until,
        database::without_nul(&schedule.request)?,
        schedule.next_at,
        schedule.last_number,
        schedule.problem,
    )
    .execute(tx)
    .await?;
    Ok(())
}

/// Locks the schedule's row, and returns whether the row is still as `schedule` has it.
pub(super) async fn lock_unchanged(
    tx: &mut PgConnection,
    schedule: &StoredSchedule,
) -> Result<bool> {
    lock_team(tx, schedule.team).await?;
    sqlx::query!("select from schedules where id = $1 for no key update", schedule.id)
        .execute(&mut *tx)
        .await?;
    Ok(load(tx, schedule.id).await?.as_ref() == Some(schedule))
}

pub(super) async fn remove(tx: &mut PgConnection, id: Uuid) -> Result<()> {
    sqlx::query!("delete from schedules where id = $1", id).execute(tx).await?;
    Ok(())
}

/// Does nothing if the variables are no longer `old`.
pub async fn replace_env(db: &PgPool, id: Uuid, old: &Value, new: &Value) -> Result<()> {
    sqlx::query!(
        "update schedules set request = jsonb_set(request, '{session,env}', $3)
         where id = $1 and request #> '{session,env}' = $2",
        id,
        old,
        new,
    )
    .execute(db)
    .await?;
    Ok(())
}
