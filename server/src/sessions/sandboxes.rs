//! The sessions that an E2B SDK has made.

use std::collections::BTreeMap;

use chrono::{DateTime, TimeDelta, Utc};
use paddock_protocol::{SessionId, api::User, host_link::Goal};
use sqlx::{PgConnection, PgPool};
use uuid::Uuid;

use super::{
    intent,
    store::timers,
    stored::{self, StoredSession},
};
use crate::{
    catalog::lifetimes,
    error::{Result, SandboxError},
    identity::visibility::Visibility,
    platform::clock,
};

pub struct Filter {
    pub labels: BTreeMap<String, String>,
    pub template: Option<String>,
    pub started_after: Option<DateTime<Utc>>,
    /// `running` or `paused`. Empty for both.
    pub states: Vec<String>,
    pub is_ascending: bool,
    pub cursor: Option<Uuid>,
}

pub async fn list(
    db: &PgPool,
    user: &User,
    filter: Filter,
    limit: i64,
) -> Result<Vec<StoredSession>> {
    let visibility = Visibility::of(user);
    let ids = sqlx::query_scalar!(
        "select s.id from sessions s join session_facts f on f.session_id = s.id
             join session_timers t on t.session_id = s.id
         where sandbox is not null and goal <> 'deleted' and ($1::uuid[] is null or team_id = any($1))
           and not is_hidden(private, owner_id, team_id, $2, $3) and ($11::uuid is null or key_id = $11) and labels @> $4 and coalesce(template = $5, true) and created_at >= $6
           and (cardinality($7::text[]) = 0 or case when goal = 'running' and f.state <> 'failed' then 'running' else 'paused' end = any($7))
           and coalesce(case when $8 then s.id > $9 else s.id < $9 end, true)
         order by case when $8 then s.id end, s.id desc limit $10",
        visibility.teams.as_deref(),
        visibility.viewer,
        &visibility.limited_teams,
        serde_json::to_value(filter.labels)?,
        filter.template,
        filter.started_after.max(Some(DateTime::UNIX_EPOCH)),
        &filter.states,
        filter.is_ascending,
        filter.cursor,
        limit, visibility.only_key,
    );
    let mut found = stored::load_many(db, &ids.fetch_all(db).await?).await?;
    if filter.is_ascending {
        found.reverse();
    }
    Ok(found)
}

pub async fn expire_in(db: &PgPool, session: SessionId, seconds: u32) -> Result<()> {
    set_expiry(db, session, Some(clock::now() + TimeDelta::seconds(seconds.into()))).await
}

pub async fn set_expiry(db: &PgPool, session: SessionId, at: Option<DateTime<Utc>>) -> Result<()> {
    let mut tx = db.begin().await?;
    lock_and_set_expiry(&mut tx, session, at).await?;
    Ok(tx.commit().await?)
}

/// Sets a person's new timeout for a sandbox that runs.
pub async fn set_timeout(db: &PgPool, actor: &str, session: SessionId, seconds: u32) -> Result<()> {
    let mut tx = db.begin().await?;
    let at = clock::now() + TimeDelta::seconds(seconds.into());
    let stored = lock_and_set_expiry(&mut tx, session, Some(at)).await?;
    if stored.goal != Goal::Running {
        return Err(stored::not_running(&stored.session));
    }
    intent::record(&mut tx, actor, session, "session.timeout", Some(format!("{seconds} s")))
        .await?;
    Ok(tx.commit().await?)
}

/// The timer also decides under the session's lock, so either the timer or the new time wins.
async fn lock_and_set_expiry(
    tx: &mut PgConnection,
    session: SessionId,
    at: Option<DateTime<Utc>>,
) -> Result<StoredSession> {
    let stored = intent::lock(tx, session).await?;
    if stored.goal == Goal::Deleted {
        return Err(SandboxError::Deleted.into());
    }
    let longest = lifetimes::load(&mut *tx, stored.team).await?.max_ttl_seconds;
    let latest =
        longest.map(|seconds| stored.session.created_at + TimeDelta::seconds(seconds.into()));
    timers::set_expiry(tx, session, at.into_iter().chain(latest).min()).await?;
    Ok(stored)
}
