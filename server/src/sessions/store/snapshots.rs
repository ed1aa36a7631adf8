//! The `snapshots` table. A snapshot that is *discarded* becomes garbage, and is removed once no restore
//! needs it.

use chrono::TimeDelta;
use paddock_protocol::{HostId, SessionId, SnapshotId, TeamId, UserId, run::SNAPSHOT_LABEL};
use sqlx::{PgConnection, PgPool};
use uuid::Uuid;

use super::{OrderState, copies};
use crate::{
    error::{Result, SnapshotError, if_taken},
    platform::{
        changes::{Change, announce},
        clock,
        sql_enum::Sql,
    },
    sessions::stored::StoredSession,
};

/// How long the state that a restore replaces is kept.
const BEFORE_RESTORE_LIFETIME: TimeDelta = TimeDelta::hours(24);

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose<'a> {
    Keep,
    Checkpoint,
    /// The state that a restore replaces. Such a snapshot expires.
    BeforeRestore,
    /// Removed once the forks have been restored.
    Fork,
    /// Of the disk alone, and removed once the rescue's session has been restored.
    Rescue,
    /// The disk of a builder, under this key.
    Layer(&'a [u8]),
    /// The state of a session that is leaving its host.
    Archive,
}

/// Discards all but the newest checkpoints, or all checkpoints when the session has been deleted. What
/// restores have kept goes with the session too.
pub async fn discard_checkpoints(tx: &mut PgConnection, session: SessionId) -> Result<()> {
    sqlx::query!(
        "update snapshots set is_garbage = true where id in (
             select id from snapshots where session_id = $1 and is_checkpoint and not is_garbage and state = 'done'
             order by id desc
             offset (select case when goal = 'deleted' then 0 else checkpoints_kept end
                     from sessions join session_timers on session_id = id where id = $1)
         ) or id in (
             select n.id from snapshots n join sessions s on s.id = n.session_id
             where s.id = $1 and s.goal = 'deleted' and n.expires_at is not null and not n.is_garbage
         )",
        session.0,
    )
    .execute(&mut *tx)
    .await?;
    announce(tx, Change::Garbage).await
}

pub async fn discard_expired(db: &PgPool) -> Result<()> {
    let mut tx = db.begin().await?;
    let discarded = sqlx::query!(
        "update snapshots set is_garbage = true where expires_at < now() and not is_garbage and state = 'done'
             and quarantine_of(session_id) is null"
    );
    if discarded.execute(&mut *tx).await?.rows_affected() > 0 {
        announce(&mut tx, Change::Garbage).await?;
    }
    Ok(tx.commit().await?)
}

/// A run's snapshot goes with its session, unless the snapshot was asked to be kept.
pub async fn discard_of_deleted_runs(db: &PgPool) -> Result<()> {
    let mut tx = db.begin().await?;
    let discarded = sqlx::query!(
        "update snapshots n set is_garbage = true from runs r join sessions s on s.id = r.session_id
         where n.label = $1 and not n.is_garbage and n.session_id = s.id and s.goal = 'deleted' and r.state = 'ended'",
        SNAPSHOT_LABEL,
    );
    if discarded.execute(&mut *tx).await?.rows_affected() > 0 {
        announce(&mut tx, Change::Garbage).await?;
    }
    Ok(tx.commit().await?)
}

/// An archived session's state is in the object store already, so its snapshot is done at once.
pub async fn insert(
    tx: &mut PgConnection,
    stored: &StoredSession,
    owner: UserId,
    label: &str,
    purpose: Purpose<'_>,
) -> Result<SnapshotId> {
    let id = SnapshotId::generate();
    let session = &stored.session;
    let pack = sqlx::query_scalar!(
        "insert into snapshots (id, session_id, owner_id, host_id, label, is_checkpoint, is_garbage, with_memory,
             layer_key, is_archive, cpus, memory_mib, disk_mib, pack_id, state, finished_at, expires_at)
         select $1, s.id, $3, $4, $5, $6, $7, $8, $9, $10, s.cpus, s.memory_mib, s.disk_mib,
             archive.pack_id, coalesce(archive.state, 'pending'), archive.finished_at, $11
         from sessions s left join snapshots archive on archive.id = s.archive_id where s.id = $2
         returning pack_id",
        id.0,
        session.id.0,
        owner.0,
        stored.host.0,
        label,
        purpose == Purpose::Checkpoint,
        matches!(purpose, Purpose::Fork | Purpose::Rescue),
        !matches!(purpose, Purpose::Rescue | Purpose::Layer(_)),
        if let Purpose::Layer(key) = purpose { Some(key) } else { None },
        purpose == Purpose::Archive,
        (purpose == Purpose::BeforeRestore).then(|| clock::now() + BEFORE_RESTORE_LIFETIME),
    )
    .fetch_one(&mut *tx)
    .await
    .map_err(if_taken(SnapshotError::LabelTaken {
        name: session.name.to_string(),
        label: label.to_string(),
    }))?;

    if pack.is_none() {
        copies::insert(tx, id, stored.host, None).await?;
    }
    Ok(id)
}

/// Makes an archive that shares the pack of `source`.
pub async fn insert_archive_of(tx: &mut PgConnection, source: SnapshotId) -> Result<SnapshotId> {
    let id = SnapshotId::generate();
    sqlx::query!(
        "insert into snapshots (id, session_id, owner_id, host_id, label, is_checkpoint, is_garbage, with_memory,
             is_archive, cpus, memory_mib, disk_mib, pack_id, state, finished_at)
         select $2, session_id, owner_id, host_id, $2::uuid::text, false, false, false,
             true, cpus, memory_mib, disk_mib, pack_id, 'done', finished_at
         from snapshots where id = $1",
        source.0,
        id.0,
    )
    .execute(tx)
    .await?;
    Ok(id)
}

/// Ends one of a session's pending snapshots, or with no `only` all of them. Returns the snapshots that have
/// ended.
pub async fn finish(
    tx: &mut PgConnection,
    session: SessionId,
    only: Option<Uuid>,
    error: Option<&str>,
) -> Result<Vec<Uuid>> {
    let finished = sqlx::query_scalar!(
        "update snapshots set state = $4, error = $3, finished_at = now(), is_garbage = is_garbage or $3::text is not null,
             -- A snapshot's time counts from when it was taken, however long its host was away.
             expires_at = expires_at + (now() - created_at)
         where session_id = $1 and state = 'pending' and ($2::uuid is null or id = $2) returning id",
        session.0,
        only,
        error,
        Sql(OrderState::after(error)) as _,
    );
    Ok(finished.fetch_all(tx).await?)
}

/// Stops a session that no host has, by dropping the memory from its archive.
pub async fn drop_archived_memory(tx: &mut PgConnection, session: SessionId) -> Result<()> {
    sqlx::query!(
        "update snapshots set with_memory = false where id = (select archive_id from sessions where id = $1)",
        session.0,
    )
    .execute(tx)
    .await?;
    Ok(())
}

pub async fn discard(tx: &mut PgConnection, id: SnapshotId) -> Result<()> {
    sqlx::query!("update snapshots set is_garbage = true where id = $1", id.0)
        .execute(&mut *tx)
        .await?;
    announce(tx, Change::Garbage).await
}

pub async fn discard_unused_layers(tx: &mut PgConnection, team: TeamId) -> Result<()> {
    sqlx::query!(
        "update snapshots n set is_garbage = true from sessions s
         where s.id = n.session_id and s.team_id = $1 and n.layer_key is not null and not n.is_garbage
           and s.check_of is null and not exists (select from builds where n.id = any(layers))",
        team.0,
    )
    .execute(&mut *tx)
    .await?;
    announce(tx, Change::Garbage).await
}

/// An installer's disk goes with the installer, unless the cache has an entry for that disk.
pub async fn discard_uncached_installs(db: &mut PgConnection) -> Result<()> {
    let discarded = sqlx::query!(
        "update snapshots n set is_garbage = true from sessions s
         where s.id = n.session_id and s.check_of is not null and s.goal = 'deleted' and n.layer_key is not null
           and not n.is_garbage and not exists (select from cached_installs where snapshot_id = n.id)",
    );
    match discarded.execute(&mut *db).await?.rows_affected() {
        0 => Ok(()),
        _ => announce(db, Change::Garbage).await,
    }
}

/// Discards the archives that no session has its state in, or is about to.
pub async fn discard_spent_archives(db: &PgPool) -> Result<()> {
    sqlx::query!(
        "update snapshots n set is_garbage = true from sessions s join session_facts f on f.session_id = s.id
         where n.is_archive and not n.is_garbage and s.id = n.session_id and n.id is distinct from s.archive_id
             and (f.phase <> 'packing' or s.goal = 'deleted')",
    )
    .execute(db)
    .await?;
    Ok(())
}

/// Discards the snapshots that only a lost host had.
pub async fn discard_unpacked_on(tx: &mut PgConnection, host: HostId) -> Result<()> {
    sqlx::query!(
        "update snapshots set is_garbage = true where host_id = $1 and pack_id is null",
        host.0,
    )
    .execute(tx)
    .await?;
    Ok(())
}

/// A pack has the id of the snapshot that it was made from.
pub async fn set_packed(tx: &mut PgConnection, id: Uuid, is_packed: bool) -> Result<()> {
    sqlx::query!(
        "update snapshots set pack_id = case when $2 then id end where id = $1",
        id,
        is_packed,
    )
    .execute(tx)
    .await?;
    Ok(())
}

/// Takes the packs away from the discarded snapshots that no session waits for.
pub async fn release_packs(db: &PgPool) -> Result<()> {
    sqlx::query!(
        "update snapshots set pack_id = null
         where is_garbage and pack_id is not null and id not in (select snapshot_id from snapshot_needs)",
    )
    .execute(db)
    .await?;
    Ok(())
}

pub async fn transfer(tx: &mut PgConnection, from: UserId, to: UserId) -> Result<()> {
    sqlx::query!(
        "update snapshots set owner_id = $2 where owner_id = $1 and layer_key is null",
        from.0,
        to.0
    )
    .execute(tx)
    .await?;
    Ok(())
}
