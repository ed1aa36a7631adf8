//! The `restores` table. Creating a session from a snapshot, a fork, and a restore in place are each one row.

use paddock_protocol::{SessionId, SnapshotId, api::wire_name, host_link::RestoreMode};
use sqlx::{PgConnection, PgPool};
use uuid::Uuid;

use super::{OrderState, rows};
use crate::{
    error::{Result, SnapshotError},
    platform::sql_enum::Sql,
};

/// Orders a restore. A snapshot that is being deleted gains no restore after the transaction that ordered
/// the snapshot, and waits for the restores that it has.
pub async fn order(
    tx: &mut PgConnection,
    session: SessionId,
    snapshot: SnapshotId,
    mode: RestoreMode,
) -> Result<Uuid> {
    let id = Uuid::now_v7();
    rows::set_birth(tx, session, snapshot).await?;
    let ordered = sqlx::query!(
        "insert into restores (id, session_id, snapshot_id, mode) select $1, $2, id, $4 from snapshots
         where id = $3 and (not is_garbage or state = 'pending' or created_at = now()) for share",
        id,
        session.0,
        snapshot.0,
        wire_name(&mode),
    );
    match ordered.execute(tx).await?.rows_affected() {
        0 => Err(SnapshotError::JustDeleted.into()),
        _ => Ok(id),
    }
}

/// Why the session's newest restore that failed did so.
pub async fn last_failure(db: &PgPool, session: SessionId) -> Result<Option<String>> {
    let error = sqlx::query_scalar!(
        "select error from restores where session_id = $1 and state = 'failed' order by id desc limit 1",
        session.0
    );
    Ok(error.fetch_optional(db).await?.flatten())
}

/// `kept` is the snapshot of the state that the restore replaces.
pub async fn set_kept(tx: &mut PgConnection, id: Uuid, kept: Option<SnapshotId>) -> Result<()> {
    sqlx::query!("update restores set kept_id = $2 where id = $1", id, kept.map(|kept| kept.0))
        .execute(tx)
        .await?;
    Ok(())
}

/// Ends the session's pending restore. With `only`, that restore must have this id.
pub async fn finish(
    tx: &mut PgConnection,
    session: SessionId,
    only: Option<Uuid>,
    error: Option<&str>,
) -> Result<()> {
    sqlx::query!(
        "update restores set state = $4, error = $3
         where session_id = $1 and state = 'pending' and ($2::uuid is null or id = $2)",
        session.0,
        only,
        error,
        Sql(OrderState::after(error)) as _,
    )
    .execute(tx)
    .await?;
    Ok(())
}
