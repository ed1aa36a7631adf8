//! The `cached_installs` table. An entry is a snapshot of an installer's disk, which stays on its host.
//!
//! The cache takes only disk that no session or volume has been given, so an entry never keeps a session from
//! starting: [`evict`] makes way.

use std::collections::{HashMap, HashSet};

use paddock_protocol::{Mebibytes, RunId, SnapshotId};
use sqlx::{PgConnection, PgExecutor};
use uuid::Uuid;

use crate::{
    catalog::{hosts, quotas},
    error::Result,
    platform::runner::Round,
    sessions::store::snapshots,
};

/// Counted from the install, however often the entry is used, since not every dependency is pinned.
const LIFETIME_DAYS: i32 = 7;
/// For one team on one host.
const MAX_ENTRIES: usize = 20;

pub struct Entry {
    pub snapshot: SnapshotId,
    /// The installer's lineage. A session needs it for the placeholders that the install wrote to files.
    pub lineage: Uuid,
}

pub struct NewEntry<'a> {
    pub entry: &'a Entry,
    pub key: &'a str,
    pub run: RunId,
    pub size: Mebibytes,
    pub secret_versions: Vec<Uuid>,
}

/// Finds an entry, and notes its use. The entry cannot be evicted until `tx` ends.
pub async fn take(tx: &mut PgConnection, key: &str) -> Result<Option<Entry>> {
    let found = sqlx::query_as!(
        Entry,
        "update cached_installs c set used_at = now() from snapshots n
         where c.key = $1 and c.expires_at > now() and n.id = c.snapshot_id and not n.is_garbage
           and quarantine_of(n.session_id) is null
         returning c.snapshot_id as snapshot, c.lineage",
        key
    );
    Ok(found.fetch_optional(tx).await?)
}

/// Replaces any entry that has the same key.
pub async fn insert(tx: &mut PgConnection, new: NewEntry<'_>) -> Result<()> {
    sqlx::query!("delete from cached_installs where key = $1", new.key).execute(&mut *tx).await?;
    sqlx::query!(
        "insert into cached_installs (key, snapshot_id, run_id, team_id, owner_id, lineage, secret_versions, disk_mib, expires_at)
         select $1, $2, id, team_id, owner_id, $4, $5, $6, now() + make_interval(days => $7) from runs where id = $3
         on conflict do nothing",
        new.key,
        new.entry.snapshot.0,
        new.run.0,
        new.entry.lineage,
        &new.secret_versions,
        i64::from(new.size.0),
        LIFETIME_DAYS,
    )
    .execute(tx)
    .await?;
    Ok(())
}

/// Lets the entry that this run made outlast the run.
pub async fn detach(db: impl PgExecutor<'_>, run: RunId) -> Result<()> {
    sqlx::query!("update cached_installs set run_id = null where run_id = $1", run.0)
        .execute(db)
        .await?;
    Ok(())
}

pub async fn remove(db: impl PgExecutor<'_>, snapshot: SnapshotId) -> Result<()> {
    sqlx::query!("delete from cached_installs where snapshot_id = $1", snapshot.0)
        .execute(db)
        .await?;
    Ok(())
}

/// Removes the entries that may no longer be used or have no room, and discards the snapshots of no entry.
pub async fn evict(round: Round) -> Result<()> {
    let mut db = round.app.db.acquire().await?;
    sqlx::query!(
        "delete from cached_installs c using snapshots n, users u, teams t
         where (n.id, u.id, t.id) = (c.snapshot_id, c.owner_id, c.team_id) and (
             c.expires_at <= now() or n.is_garbage or t.removed_at is not null
             or not (u.admin or exists (
                 select from memberships where (user_id, team_id) = (u.id, t.id) and role <> 'auditor'))
             or not c.secret_versions <@ array(select version from secrets where team_id = t.id))"
    )
    .execute(&mut *db)
    .await?;
    for snapshot in without_room(&mut db).await? {
        remove(&mut *db, snapshot).await?;
    }
    snapshots::discard_uncached_installs(&mut db).await
}

/// The entries that are over a limit, when the most recently used are served first.
async fn without_room(db: &mut PgConnection) -> Result<Vec<SnapshotId>> {
    let entries = sqlx::query!(
        "select c.snapshot_id, c.disk_mib, n.host_id, c.team_id
         from cached_installs c join snapshots n on n.id = c.snapshot_id  order by c.used_at desc"
    );
    let entries = entries.fetch_all(&mut *db).await?;
    if entries.is_empty() {
        return Ok(Vec::new());
    }
    let mib = |size: Mebibytes| i64::from(size.0);
    // By the id of a host or of a team.
    let mut free = HashMap::new();
    for host in hosts::list(db).await? {
        free.insert(host.id.0, mib(host.capacity.disk) - mib(host.used.disk));
    }
    for team in HashSet::<Uuid>::from_iter(entries.iter().map(|entry| entry.team_id)) {
        let (quota, used) = quotas::load(db, team.into()).await?;
        free.insert(team, quota.disk_mib.map_or(i64::MAX, mib) - used.disk_mib.map_or(0, mib));
    }
    let mut counts = HashMap::new();
    let mut evicted = Vec::new();
    for entry in entries {
        let holders = [entry.host_id, entry.team_id];
        let count: &mut usize = counts.entry(holders).or_default();
        let has_room = |id| free.get(id).is_some_and(|free| *free >= entry.disk_mib);
        if *count < MAX_ENTRIES && holders.iter().all(has_room) {
            *count += 1;
            for id in holders {
                free.entry(id).and_modify(|free| *free -= entry.disk_mib);
            }
        } else {
            evicted.push(entry.snapshot_id.into());
        }
    }
    Ok(evicted)
}
