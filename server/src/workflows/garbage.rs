//! Discarding the snapshots that nothing needs, and removing garbage from hosts.

use std::sync::Arc;

use paddock_protocol::{HostId, SnapshotId, VolumeId, host_link::Stream};

use crate::{
    error::{Error, HostError, Result},
    platform::{app::App, leases::Fence, runner::Round},
    sessions::{
        store::{copies, rows, snapshots},
        volumes,
    },
};

pub async fn discard_snapshots(round: Round) -> Result<()> {
    let db = &round.app.db;
    snapshots::discard_expired(db).await?;
    snapshots::discard_of_deleted_runs(db).await?;
    rows::clear_archives_of_deleted(db).await?;
    snapshots::discard_spent_archives(db).await
}

pub async fn remove_copies(round: Round) -> Result<()> {
    let leaving = copies::mark_leaving(&round.app.db, &round.app.links.hosts()).await?;
    round.spawn_each(leaving, copies::subject, remove_copy).await
}

async fn remove_copy(
    app: Arc<App>,
    (snapshot, host): (SnapshotId, HostId),
    fence: Fence,
) -> Result<()> {
    // Before this task had the lease, the copy may have been removed and fetched again.
    let leaving = sqlx::query!(
        "select is_leaving from snapshot_copies where (snapshot_id, host_id) = ($1, $2) and is_leaving",
        snapshot.0,
        host.0
    );
    if leaving.fetch_optional(&app.db).await?.is_none() {
        return Ok(());
    }
    ask_host(&app, host, Stream::RemoveSnapshot(snapshot)).await?;
    let mut tx = fence.begin(&app.db).await?;
    copies::remove(&mut tx, snapshot, host).await?;
    Ok(tx.commit().await?)
}

pub async fn remove_volumes(round: Round) -> Result<()> {
    let garbage = sqlx::query!(
        "select id, host_id from volumes where host_id = any($1) and is_garbage",
        &round.app.links.hosts()
    );
    let garbage =
        garbage.map(|row| (row.id.into(), row.host_id.into())).fetch_all(&round.app.db).await?;
    round.spawn_each(garbage, |(volume, _)| format!("volume {volume}"), remove_volume).await
}

async fn remove_volume(
    app: Arc<App>,
    (volume, host): (VolumeId, HostId),
    fence: Fence,
) -> Result<()> {
    ask_host(&app, host, Stream::RemoveVolume(volume)).await?;
    let mut tx = fence.begin(&app.db).await?;
    volumes::forget(&mut tx, volume).await?;
    Ok(tx.commit().await?)
}

/// Has a host remove a snapshot or a volume. The host accepts the stream once it has done the removal.
pub(super) async fn ask_host(app: &App, host: HostId, removal: Stream) -> Result<()> {
    let done = app.links.open(host, removal).await;
    done.map(drop).map_err(|error| Error::from(HostError::Away(format!("{error:#}"))))
}
