//! Snapshots in the object store, and their copies on hosts. A *pack* is one snapshot as one object.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use bytes::Bytes;
use futures_util::{SinkExt, StreamExt, TryStreamExt, stream};
use paddock_protocol::{
    HostId, SnapshotId,
    host_link::{MAX_CHUNK_BYTES, Stream, chunks},
    text::printable,
};
use tokio::time::timeout;
use uuid::Uuid;

use crate::{
    error::{Error, HostError, Result, Retry, SnapshotError},
    platform::{
        app::App,
        changes::{Change, announce},
        leases::Fence,
        objects,
        runner::Round,
    },
    sessions::store::{copies, snapshots},
};

const SILENCE_LIMIT: Duration = Duration::from_secs(600);
/// The most packs that one host fetches at once.
const IMPORTS_AT_ONCE: i64 = 4;
/// An import is tried again, since the object store may be away for a moment.
const IMPORT_ATTEMPTS: u32 = 5;

/// Names the lease under which a pack is written or removed.
fn subject(id: &Uuid) -> String {
    format!("pack {id}")
}

fn broke_off(cause: impl std::fmt::Display) -> Error {
    HostError::TransferBroke { cause: format!("{cause:#}") }.into()
}

pub async fn export(app: &App, snapshot: SnapshotId, host: HostId) -> Result<()> {
    let lease = app.leases.take(&subject(&snapshot.0)).await?;
    let lease = lease.ok_or(SnapshotError::BeingUploaded)?;
    let fence = lease.fence;
    let upload = async {
        let is_done = sqlx::query_scalar!(
            "insert into packs values ($1) on conflict (id) do update set id = $1 returning sha256",
            snapshot.0
        );
        let sha256 = match is_done.fetch_one(&app.db).await? {
            Some(sha256) => sha256,
            None => {
                let link = chunks(
                    app.links.open(host, Stream::Export(snapshot)).await.map_err(broke_off)?,
                );
                let content = stream::try_unfold(link, async |mut link| {
                    let next = timeout(SILENCE_LIMIT, link.next()).await.map_err(broke_off)?;
                    let bytes = next
                        .ok_or_else(|| broke_off("the host could not read it"))?
                        .map_err(broke_off)?;
                    Ok((!bytes.is_empty()).then(|| (bytes.freeze(), link)))
                });
                app.objects.put_compressed(&objects::pack(snapshot.0), content).await?.to_vec()
            }
        };
        let mut tx = fence.begin(&app.db).await?;
        sqlx::query!("update packs set sha256 = $2 where id = $1", snapshot.0, sha256)
            .execute(&mut *tx)
            .await?;
        snapshots::set_packed(&mut tx, snapshot.0, true).await?;
        Ok(tx.commit().await?)
    };
    let done = lease.hold(upload).await;
    if done.is_err() {
        // The object may have been written after another server had pruned the pack. With the pack's row
        // back, the pack is pruned again.
        sqlx::query!("insert into packs values ($1) on conflict do nothing", snapshot.0)
            .execute(&app.db)
            .await?;
    }
    done
}

/// Brings hosts the snapshots that their sessions are waiting for.
pub async fn import_needed(round: Round) -> Result<()> {
    let needed = sqlx::query!(
        r#"select snapshot_id as "snapshot!", host_id as "host!" from (
               select snapshot_id, host_id, row_number() over (partition by host_id order by snapshot_id) as place
               from snapshot_needs n where host_id = any($1) and not exists (
                   select from snapshot_copies where (host_id, snapshot_id) = (n.host_id, n.snapshot_id))
               group by snapshot_id, host_id
           ) needs where place <= $2"#,
        &round.app.links.hosts(),
        IMPORTS_AT_ONCE,
    );
    let needed =
        needed.map(|row| (row.snapshot.into(), row.host.into())).fetch_all(&round.app.db).await?;
    round.spawn_each(needed, copies::subject, supply_one).await
}

async fn supply_one(
    app: Arc<App>,
    (snapshot, host): (SnapshotId, HostId),
    fence: Fence,
) -> Result<()> {
    let mut attempt = 1;
    let error = loop {
        match import(&app, snapshot, host).await {
            Err(error) if matches!(error.retry(), Retry::Soon | Retry::WhenHostIsBack) => {
                return Err(error);
            }
            Err(error)
                if error.retry() == Retry::WhenStoreIsMended && attempt < IMPORT_ATTEMPTS =>
            {
                attempt += 1
            }
            imported => {
                break imported.err().map(|error| format!("its state cannot be fetched: {error}"));
            }
        }
        tokio::time::sleep(Duration::from_secs(1 << attempt)).await;
    };
    let mut tx = fence.begin(&app.db).await?;
    copies::insert(&mut tx, snapshot, host, error.as_deref()).await?;
    let waiting = sqlx::query_scalar!(
        r#"select session_id as "id!" from snapshot_needs where (snapshot_id, host_id) = ($1, $2)"#,
        snapshot.0,
        host.0
    );
    for session in waiting.fetch_all(&mut *tx).await? {
        announce(&mut tx, Change::Intent { session: session.into(), host }).await?;
    }
    Ok(tx.commit().await?)
}

async fn import(app: &App, snapshot: SnapshotId, host: HostId) -> Result<()> {
    let pack = sqlx::query!(
        "select p.id, p.sha256 from snapshots n join packs p on p.id = n.pack_id where n.id = $1",
        snapshot.0
    );
    let pack = pack
        .fetch_optional(&app.db)
        .await?
        .and_then(|pack| Some((pack.id, pack.sha256?.try_into().ok()?)));
    let (id, sha256) = pack.ok_or(SnapshotError::Lost)?;
    let mut content = app.objects.read_compressed(&objects::pack(id)).await?;
    let link =
        app.links.open(host, Stream::Import { snapshot, sha256 }).await.map_err(broke_off)?;
    let mut link = chunks(link);
    while let Some(mut bytes) = content.try_next().await? {
        while !bytes.is_empty() {
            link.send(bytes.split_to(bytes.len().min(MAX_CHUNK_BYTES))).await.map_err(broke_off)?;
        }
    }
    let answer = async {
        link.send(Bytes::new()).await?;
        anyhow::Ok(timeout(SILENCE_LIMIT, link.next()).await?.context("the host left")??)
    };
    match answer.await.map_err(broke_off)? {
        complaint if complaint.is_empty() => Ok(()),
        complaint => {
            Err(SnapshotError::Damaged(printable(&String::from_utf8_lossy(&complaint))).into())
        }
    }
}

/// Removes the packs that no snapshot needs.
pub async fn prune(round: Round) -> Result<()> {
    snapshots::release_packs(&round.app.db).await?;
    let unused = sqlx::query_scalar!(
        "select p.id from packs p join snapshots first using (id) where first.is_garbage and not exists (select from snapshots where pack_id = p.id)"
    );
    round.spawn_each(unused.fetch_all(&round.app.db).await?, subject, remove).await
}

async fn remove(app: Arc<App>, pack: Uuid, fence: Fence) -> Result<()> {
    app.objects.remove(&objects::pack(pack)).await?;
    let mut tx = fence.begin(&app.db).await?;
    // An upload may have ended after the pack was found unused.
    snapshots::set_packed(&mut tx, pack, false).await?;
    sqlx::query!("delete from packs where id = $1", pack).execute(&mut *tx).await?;
    Ok(tx.commit().await?)
}
