//! Snapshots in the object store, and their copies on hosts. A *pack* is one snapshot as one object.

use std::time::Duration;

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
    error::{Error, Result},
    platform::{
        app::App,
        changes::{Change, announce},
        job_failures, leases, objects,
    },
};

pub const PRUNING: &str = "removing snapshots from the object store";
const SILENCE_LIMIT: Duration = Duration::from_secs(600);
const IMPORTS_AT_ONCE: usize = 4;
/// The object store may be away for a moment.
const IMPORT_ATTEMPTS: u32 = 5;

/// How a job's failure names a snapshot.
pub fn subject(id: &Uuid) -> String {
    format!("snapshot {id}")
}

fn broke_off(cause: impl std::fmt::Display) -> Error {
    Error::unavailable("host_offline", format!("the transfer broke off: {cause:#}"))
}

pub async fn export(app: &App, snapshot: SnapshotId, host: HostId) -> Result<()> {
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
                app.objects.put_as_is(&objects::pack(snapshot.0), content).await?.to_vec()
            }
        };
        sqlx::query!(
            "with pack as (update packs set sha256 = $2 where id = $1) update snapshots set pack_id = $1 where id = $1",
            snapshot.0,
            sha256
        )
        .execute(&app.db)
        .await?;
        Ok(())
    };
    let done = leases::alone(&app.db, &format!("pack {snapshot}"), upload).await;
    if done.is_err() {
        // The object may have been written after another server had pruned the pack. With its row
        // back, the pack is pruned again.
        sqlx::query!("insert into packs values ($1) on conflict do nothing", snapshot.0)
            .execute(&app.db)
            .await?;
    }
    done?.ok_or_else(|| Error::unavailable("busy", "another server is uploading it"))
}

/// Brings a host what its sessions are waiting for.
pub async fn supply(app: &App, host: HostId) -> Result<()> {
    let needed = sqlx::query_scalar!(
        r#"select distinct snapshot_id as "id!" from snapshot_needs n where host_id = $1
           and not exists (select from snapshot_copies where (host_id, snapshot_id) = (n.host_id, n.snapshot_id))"#,
        host.0
    );
    let job = format!("bringing snapshots to host {host}");
    let due = job_failures::due(&app.db, &job, needed.fetch_all(&app.db).await?, subject).await?;
    stream::iter(due)
        .for_each_concurrent(IMPORTS_AT_ONCE, |(id, attempt)| async move {
            let lease = format!("copy {id} {host}");
            let supplied = leases::alone(&app.db, &lease, supply_one(app, id.into(), host)).await;
            attempt.finish(&app.db, &supplied).await;
        })
        .await;
    Ok(())
}

async fn supply_one(app: &App, snapshot: SnapshotId, host: HostId) -> Result<()> {
    let mut attempt = 1;
    let error = loop {
        match import(app, snapshot, host).await {
            Err(error) if matches!(error.code(), "host_offline" | "database_unavailable") => {
                return Err(error);
            }
            Err(error) if error.is_temporary() && attempt < IMPORT_ATTEMPTS => attempt += 1,
            imported => {
                break imported.err().map(|error| format!("its state cannot be fetched: {error}"));
            }
        }
        tokio::time::sleep(Duration::from_secs(1 << attempt)).await;
    };
    let mut tx = app.db.begin().await?;
    let waiting = sqlx::query_scalar!(
        r#"with copy as (insert into snapshot_copies values ($1, $2, $3) on conflict do nothing)
           select session_id as "id!" from snapshot_needs where (snapshot_id, host_id) = ($1, $2)"#,
        snapshot.0,
        host.0,
        error,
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
    let (id, sha256) = pack.ok_or_else(|| Error::not_found("the only host that had it is gone"))?;
    let mut content = app.objects.read_as_is(&objects::pack(id)).await?;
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
            Err(Error::conflict("damaged", printable(&String::from_utf8_lossy(&complaint))))
        }
    }
}

/// Has a host remove the copies that are of no more use to it.
pub async fn clear(app: &App, host: HostId) -> Result<()> {
    // From this on a copy counts as absent, and a session that needs it after all waits for another.
    let leaving = sqlx::query_scalar!(
        "update snapshot_copies c set is_leaving = true from snapshots n
         where n.id = c.snapshot_id and c.host_id = $1 and n.state <> 'pending' and (c.is_leaving or (
             (n.doomed or c.error is not null or (n.is_archive and n.pack_id is not null))
             and n.id not in (select snapshot_id from snapshot_needs where host_id = $1)))
         returning n.id",
        host.0
    );
    let job = format!("removing snapshots from host {host}");
    let leaving = leaving.fetch_all(&app.db).await?;
    for (id, attempt) in job_failures::due(&app.db, &job, leaving, subject).await? {
        let remove = async {
            let is_due = sqlx::query!(
                "select from snapshot_copies where (snapshot_id, host_id) = ($1, $2) and is_leaving",
                id,
                host.0
            );
            if is_due.execute(&app.db).await?.rows_affected() > 0 {
                app.links.open(host, Stream::RemoveSnapshot(id.into())).await.map_err(broke_off)?;
                sqlx::query!(
                    "delete from snapshot_copies where (snapshot_id, host_id) = ($1, $2)",
                    id,
                    host.0
                )
                .execute(&app.db)
                .await?;
            }
            Ok(())
        };
        let removed = leases::alone(&app.db, &format!("copy {id} {host}"), remove).await;
        attempt.finish(&app.db, &removed).await;
    }
    Ok(())
}

/// Removes the packs that no snapshot needs.
pub async fn prune(app: &App) -> Result<()> {
    sqlx::query!(
        "update snapshots set pack_id = null where doomed and pack_id is not null and id not in (select snapshot_id from snapshot_needs)"
    )
    .execute(&app.db)
    .await?;
    let unused = sqlx::query_scalar!(
        "select p.id from packs p join snapshots first using (id) where first.doomed and not exists (select from snapshots where pack_id = p.id)"
    );
    let unused = unused.fetch_all(&app.db).await?;
    for (id, attempt) in job_failures::due(&app.db, PRUNING, unused, subject).await? {
        let remove = async {
            app.objects.remove(&objects::pack(id)).await?;
            Ok(sqlx::query!(
                "with late as (update snapshots set pack_id = null where id = $1) delete from packs where id = $1",
                id
            )
            .execute(&app.db)
            .await?)
        };
        let removed = leases::alone(&app.db, &format!("pack {id}"), remove).await;
        attempt.finish(&app.db, &removed).await;
    }
    Ok(())
}
