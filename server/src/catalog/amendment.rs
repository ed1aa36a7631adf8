//! Changes to what sessions' access is made of: named policies, presets and secrets.
//!
//! The catalog only describes such a change, as an [`Amendment`]. The layer above applies the amendment to
//! sessions, in the same transaction.

use paddock_protocol::{TeamId, event};
use sqlx::{PgConnection, Postgres, Transaction};

use crate::error::Result;

/// The advisory lock's key: "access" in ASCII.
const LOCK_KEY: i64 = 0x6163_6365_7373;

/// A change that is written under [`lock_exclusive`], and is not yet committed.
#[must_use]
pub struct Amendment {
    pub tx: Transaction<'static, Postgres>,
    /// Whose sessions the change concerns. `None` for all teams.
    pub team: Option<TeamId>,
    /// What the trail records of the change.
    pub action: event::Action,
}

/// Takes the lock for a transaction that works out a session's access. This lock comes before any other.
pub async fn lock_shared(tx: &mut PgConnection) -> Result<()> {
    sqlx::query!("select pg_advisory_xact_lock_shared($1)", LOCK_KEY).execute(tx).await?;
    Ok(())
}

/// Takes the lock for a transaction that changes a named policy, a preset or a secret.
pub async fn lock_exclusive(tx: &mut PgConnection) -> Result<()> {
    sqlx::query!("select pg_advisory_xact_lock($1)", LOCK_KEY).execute(tx).await?;
    Ok(())
}
