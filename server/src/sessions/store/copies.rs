//! The `snapshot_copies` table: which host has which snapshot.

use paddock_protocol::{HostId, SnapshotId};
use sqlx::{PgConnection, PgPool};
use uuid::Uuid;

use crate::error::Result;

/// `error` says why the snapshot is not on the host after all.
pub async fn insert(
    tx: &mut PgConnection,
    snapshot: SnapshotId,
    host: HostId,
    error: Option<&str>,
) -> Result<()> {
    sqlx::query!(
        "insert into snapshot_copies values ($1, $2, $3) on conflict do nothing",
        snapshot.0,
        host.0,
        error,
    )
    .execute(tx)
    .await?;
    Ok(())
}

pub async fn forget_failure(
    tx: &mut PgConnection,
    snapshot: SnapshotId,
    host: HostId,
) -> Result<()> {
    sqlx::query!(
        "delete from snapshot_copies where (snapshot_id, host_id) = ($1, $2) and error is not null",
        snapshot.0,
        host.0,
    )
    .execute(tx)
    .await?;
    Ok(())
}

/// Marks and returns the copies that these hosts have no more use for. From then on a copy counts as
/// absent, and a session that needs the snapshot after all waits for another copy.
pub async fn mark_leaving(db: &PgPool, hosts: &[Uuid]) -> Result<Vec<(SnapshotId, HostId)>> {
    let leaving = sqlx::query!(
        "update snapshot_copies c set is_leaving = true from snapshots n
         where n.id = c.snapshot_id and c.host_id = any($1) and n.state <> 'pending' and (c.is_leaving or (
             (n.is_garbage or c.error is not null or (n.is_archive and n.pack_id is not null))
             and (n.id, c.host_id) not in (select snapshot_id, host_id from snapshot_needs)))
         returning n.id, c.host_id",
        hosts
    );
    Ok(leaving
        .fetch_all(db)
        .await?
        .into_iter()
        .map(|row| (row.id.into(), row.host_id.into()))
        .collect())
}

/// Names a copy, in a job's failure and as the lease under which the copy is made or removed.
pub fn subject((snapshot, host): &(SnapshotId, HostId)) -> String {
    format!("snapshot {snapshot} on host {host}")
}

pub async fn remove(tx: &mut PgConnection, snapshot: SnapshotId, host: HostId) -> Result<()> {
    sqlx::query!(
        "delete from snapshot_copies where (snapshot_id, host_id) = ($1, $2)",
        snapshot.0,
        host.0,
    )
    .execute(tx)
    .await?;
    Ok(())
}

pub async fn remove_all_on(tx: &mut PgConnection, host: HostId) -> Result<()> {
    sqlx::query!("delete from snapshot_copies where host_id = $1", host.0).execute(tx).await?;
    Ok(())
}
