//! Changes to what sessions' access is made of: named policies, presets and secrets.
//!
//! The catalog only describes such a change, as an [`Amendment`]. The layer above applies the amendment to
//! sessions, in the same transaction.

use paddock_protocol::{SessionId, TeamId, event};
use sqlx::{PgConnection, Postgres, Transaction};

use crate::error::Result;

/// The key of all teams' advisory lock, and the seed of each team's key: "access" in ASCII.
const LOCK_KEY: i64 = 0x6163_6365_7373;

/// A change that is written under [`lock_team`] or [`lock_all_teams`], and is not yet committed.
#[must_use]
pub struct Amendment {
    pub tx: Transaction<'static, Postgres>,
    /// Whose sessions the change concerns. `None` for all teams.
    pub team: Option<TeamId>,
    /// What the trail records of the change.
    pub action: event::Action,
}

/// Takes the lock for a transaction that works out the access of a team's session. This lock comes before any other.
pub async fn lock_shared(tx: &mut PgConnection, team: TeamId) -> Result<()> {
    sqlx::query!(
        "select pg_advisory_xact_lock_shared($1) as all_teams, pg_advisory_xact_lock_shared(hashtextextended($2::uuid::text, $1))",
        LOCK_KEY,
        team.0
    )
    .execute(tx)
    .await?;
    Ok(())
}

/// [`lock_shared`] for the session's team. A session changes its team only under the exclusive lock of all teams.
pub async fn lock_shared_for(tx: &mut PgConnection, session: SessionId) -> Result<()> {
    sqlx::query!("select pg_advisory_xact_lock_shared($1)", LOCK_KEY).execute(&mut *tx).await?;
    sqlx::query!(
        "select pg_advisory_xact_lock_shared(hashtextextended(team_id::text, $1)) from sessions where id = $2",
        LOCK_KEY,
        session.0
    )
    .execute(tx)
    .await?;
    Ok(())
}

/// Takes the lock for a transaction that changes a team's named policies or secrets. Other teams carry on.
pub async fn lock_team(tx: &mut PgConnection, team: TeamId) -> Result<()> {
    sqlx::query!(
        "select pg_advisory_xact_lock_shared($1), pg_advisory_xact_lock(hashtextextended($2::uuid::text, $1))",
        LOCK_KEY,
        team.0
    )
    .execute(tx)
    .await?;
    Ok(())
}

/// Takes the lock for a transaction that changes what any team's access may be made of, such as a preset.
pub async fn lock_all_teams(tx: &mut PgConnection) -> Result<()> {
    sqlx::query!("select pg_advisory_xact_lock($1)", LOCK_KEY).execute(tx).await?;
    Ok(())
}
