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

/// Moves on the time of each checkpoint that is due, and returns those sessions. So each checkpoint goes to
/// one server.
pub async fn take_due_checkpoints(db: &PgPool) -> Result<Vec<Uuid>> {
    let due = sqlx::query_scalar!(
        "update session_timers t set next_checkpoint_at = now() + make_interval(secs => checkpoint_seconds)
         from sessions s join session_facts f on f.session_id = s.id
         where s.id = t.session_id and s.goal = 'running' and t.next_checkpoint_at < now()
             and f.state = 'running' and f.generation = s.generation
         returning s.id"
    );
    Ok(due.fetch_all(db).await?)
}
