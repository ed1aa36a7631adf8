//! The `quarantine_pauses` table: the sessions that a quarantine has paused, and owes a wake. A caller has locked
//! the sessions.

use chrono::{DateTime, Utc};
use paddock_protocol::SessionId;
use sqlx::PgConnection;
use uuid::Uuid;

use crate::error::Result;

/// Notes those of the sessions that are awake or waking, and returns them. A session that its host has paused is
/// left out, since a wake would end the host's hold.
pub async fn insert(tx: &mut PgConnection, sessions: &[Uuid]) -> Result<Vec<Uuid>> {
    let paused = sqlx::query_scalar!(
        "insert into quarantine_pauses (session_id)
         select s.id from sessions s join session_facts f on f.session_id = s.id
         where s.id = any($1) and s.goal = 'running' and (f.generation < s.wake or f.state in ('starting', 'running'))
         on conflict do nothing returning session_id",
        sessions,
    );
    Ok(paused.fetch_all(tx).await?)
}

/// Forgets the wake that a session is owed. Returns when the session was paused, if a wake was owed.
pub async fn take(tx: &mut PgConnection, session: SessionId) -> Result<Option<DateTime<Utc>>> {
    let paused_at = sqlx::query_scalar!(
        "delete from quarantine_pauses where session_id = $1 returning paused_at",
        session.0
    );
    Ok(paused_at.fetch_optional(tx).await?)
}
