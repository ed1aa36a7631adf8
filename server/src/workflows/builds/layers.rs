//! Keeping the layers that a team's builds need, and no others.

use paddock_protocol::TeamId;
use sqlx::PgConnection;

use crate::{catalog::templates::builds, error::Result, sessions::store::snapshots};

/// Locks a team's layers. Whoever changes which layers are needed holds this lock, so that no layer is
/// dropped as it is being taken.
pub async fn lock(tx: &mut PgConnection, team: TeamId) -> Result<()> {
    sqlx::query!("select id from teams where id = $1 for no key update", team.0)
        .fetch_one(tx)
        .await?;
    Ok(())
}

/// Drops a team's superseded builds, and then the layers that no build has.
pub async fn drop_unused(tx: &mut PgConnection, team: TeamId) -> Result<()> {
    builds::remove_superseded(tx, team).await?;
    snapshots::discard_unused_layers(tx, team).await
}
