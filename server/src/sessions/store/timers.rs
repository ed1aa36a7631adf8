//! The `session_timers` table: when a session expires, and when it takes checkpoints.

use chrono::{DateTime, Utc};
use paddock_protocol::SessionId;
use sqlx::{PgConnection, PgExecutor, PgPool};
use uuid::Uuid;

use crate::{error::Result, sessions::draft::Settings};

pub async fn save(tx: &mut PgConnection, session: SessionId, settings: &Settings) -> Result<()> {
    sqlx::query!(
        "insert into session_timers values ($1, $2, $3, $4, $5, now() + make_interval(secs => $4::bigint))
         on conflict (session_id) do update set expires_at = $2, sandbox = $3, checkpoint_seconds = $4,
             checkpoints_kept = $5, next_checkpoint_at = excluded.next_checkpoint_at",
        session.0,
        settings.expires_at,
        settings.sandbox.map(serde_json::to_value).transpose()?,
        settings.checkpoint_seconds.map(i64::from),
        i64::from(settings.checkpoints_kept),
    )
    .execute(tx)
    .await?;
    Ok(())
}

/// The caller has locked the session.
pub async fn set_expiry(
    tx: &mut PgConnection,
    session: SessionId,
    at: Option<DateTime<Utc>>,
) -> Result<()> {
    sqlx::query!("update session_timers set expires_at = $2 where session_id = $1", session.0, at)
        .execute(tx)
        .await?;
    Ok(())
}

pub async fn clear_passed_expiry(db: impl PgExecutor<'_>, session: SessionId) -> Result<()> {
    sqlx::query!(
        "update session_timers set expires_at = null where session_id = $1 and expires_at < now()",
        session.0,
    )
    .execute(db)
    .await?;
    Ok(())
}

pub async fn due_checkpoints(db: &PgPool) -> Result<Vec<Uuid>> {
    let due = sqlx::query_scalar!(
        "select s.id from session_timers t join sessions s on s.id = t.session_id join session_facts f on f.session_id = s.id
         where s.goal = 'running' and t.next_checkpoint_at < now() and f.state = 'running' and f.generation = s.generation"
    );
    Ok(due.fetch_all(db).await?)
}

/// Moves on the time of a locked session's next checkpoint. Returns false if another server has done so.
pub async fn take_due_checkpoint(tx: &mut PgConnection, session: SessionId) -> Result<bool> {
    let taken = sqlx::query!(
        "update session_timers set next_checkpoint_at = now() + make_interval(secs => checkpoint_seconds)
         where session_id = $1 and next_checkpoint_at < now()",
        session.0
    );
    Ok(taken.execute(tx).await?.rows_affected() > 0)
}
