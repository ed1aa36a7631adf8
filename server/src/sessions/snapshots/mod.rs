//! Snapshots: taking, finding, deleting and restoring them.
//!
//! ```text
//!              the host       uploaded to
//!              has taken it   the object store
//! order ─> pending ─────> done ─────────> done, and packed
//!             │            │                │
//!             │            └───────┬────────┘
//!             v                    v  deleted, expired or no longer used
//!           failed ───────────> garbage ─> its copies and its pack are removed,
//!                   at once                once no session needs them
//! ```
//!
//! `pending`, `done` and `failed` are the row's state. Being packed and being garbage are marks beside the
//! state. A snapshot for a fork or a rescue is garbage from the start, and so lasts only until its restores
//! are done. A snapshot of an archived session shares the archive's pack, and is done at once.
//!
//! Each snapshot or restore is a row that goes to the host with the session's intent until its outcome has
//! come back, so the operation happens once whichever daemon restarts. Other hosts get a snapshot through the
//! object store.

pub mod outcomes;
pub mod packs;
pub mod restore;

use paddock_protocol::{
    HostId, Name, Resources, SessionId, SnapshotId, TeamId, TokenId, UserId,
    api::{SessionState, Snapshot, User},
    text::quoted,
};
use sqlx::{PgConnection, PgPool};
use uuid::Uuid;

use super::{
    intent,
    names::Reference,
    restored,
    store::snapshots::{self, Purpose},
    stored::{StoredSession, not_running},
};
use crate::{
    error::{ContainmentError, Error, Result, SnapshotError},
    identity::{
        authorization::{self, Action},
        visibility::Visibility,
    },
    platform::{clock, database::resources},
};

const MAX_PENDING: i64 = 8;

pub struct StoredSnapshot {
    pub snapshot: Snapshot,
    pub team: TeamId,
    pub owner: UserId,
    /// The snapshot is in the object store, so any host can fetch it.
    pub is_packed: bool,
    /// The host that took the snapshot.
    pub host: HostId,
    /// A run has kept the snapshot with `--keep-prepared`.
    is_prepared: bool,
    /// The API key that made the snapshot's session.
    key: Option<TokenId>,
}

#[derive(Default)]
pub struct Filter<'a> {
    pub id: Option<Uuid>,
    pub session: Option<SessionId>,
    pub session_name: Option<Reference>,
    pub label: Option<&'a str>,
    pub before: Option<Uuid>,
}

/// The finished snapshots that the user can see, newest first.
pub async fn list(
    db: &PgPool,
    user: &User,
    filter: Filter<'_>,
    limit: i64,
) -> Result<Vec<StoredSnapshot>> {
    let visibility = Visibility::of(user);
    let rows = sqlx::query!(
        r#"select n.id, n.session_id, n.owner_id, n.host_id, n.pack_id, n.label, n.is_checkpoint, n.cpus, n.memory_mib,
                n.disk_mib, n.created_at, n.expires_at, s.name as session_name, s.team_id, s.key_id, t.name as team,
                exists (select from runs where session_id = s.id and plan #>> '{request,keep_prepared}' = n.label) as "is_prepared!"
         from snapshots n join sessions s on s.id = n.session_id join teams t on t.id = s.team_id
         where not n.is_garbage and n.state = 'done' and n.layer_key is null and not n.is_archive
           and ($1::uuid[] is null or s.team_id = any($1))
           and ($2::uuid is null or n.id = $2) and ($3::uuid is null or s.id = $3)
           and ($4::text is null or s.name = $4) and ($10::text is null or t.name = $10)
           and ($5::text is null or n.label = $5) and ($6::uuid is null or n.id < $6)
           and not is_hidden(s.private, s.owner_id, s.team_id, $8, $9) and ($11::uuid is null or s.key_id = $11)
         order by n.id desc limit $7"#,
        visibility.teams.as_deref(),
        filter.id,
        filter.session.map(|session| session.0),
        filter.session_name.as_ref().and_then(Reference::name),
        filter.label,
        filter.before,
        limit,
        visibility.viewer,
        &visibility.limited_teams,
        filter.session_name.as_ref().and_then(Reference::team),
        visibility.only_key,
    );
    let stored = rows.fetch_all(db).await?.into_iter().map(|row| StoredSnapshot {
        snapshot: Snapshot {
            id: row.id.into(),
            label: row.label,
            session: row.session_id.into(),
            session_name: row.session_name,
            team: row.team,
            checkpoint: row.is_checkpoint,
            size: resources(row.cpus, row.memory_mib, row.disk_mib),
            created_at: row.created_at,
            expires_at: row.expires_at,
        },
        team: row.team_id.into(),
        owner: row.owner_id.into(),
        host: row.host_id.into(),
        is_packed: row.pack_id.is_some(),
        is_prepared: row.is_prepared,
        key: row.key_id.map(TokenId),
    });
    Ok(stored.collect())
}

/// Finds a snapshot by id, `SESSION:LABEL` or label, if the user may do `action` to it. With
/// `within`, a bare label is the label of one of that session's snapshots. Of the snapshots that runs have
/// prepared under one label, the newest is meant.
pub async fn find(
    db: &PgPool,
    user: &User,
    reference: &str,
    within: Option<SessionId>,
    action: fn(&StoredSnapshot) -> Action,
) -> Result<StoredSnapshot> {
    let missing = || Error::from(SnapshotError::NotFound { reference: quoted(reference) });
    let text = reference.trim().to_ascii_lowercase().replace('\0', "?");
    let filter = match (text.parse().ok(), text.split_once([':', '/'])) {
        (Some(id), _) => Filter { id: Some(id), ..Filter::default() },
        (None, Some((name, label))) => {
            let session = Reference::parse(name).ok_or_else(missing)?;
            Filter {
                session: session.id().map(SessionId),
                session_name: Some(session),
                label: Some(label),
                ..Filter::default()
            }
        }
        (None, None) => Filter { session: within, label: Some(&text), ..Filter::default() },
    };
    let found = list(db, user, filter, 2).await?;
    if let [first, second] = &found[..]
        && !(first.is_prepared && first.team == second.team)
    {
        let first = first.snapshot.id;
        let second = second.snapshot.id;
        return Err(SnapshotError::Ambiguous {
            first: first.to_string(),
            second: second.to_string(),
        }
        .into());
    }
    let stored = found.into_iter().next().ok_or_else(missing)?;
    authorization::require_on_session(user, stored.key, action(&stored), missing)?;
    if !action(&stored).only_looks() {
        let free = require_not_quarantined(&mut *db.acquire().await?, stored.snapshot.id).await;
        free.map_err(|error| error.concerning(stored.snapshot.session))?;
    }
    Ok(stored)
}

/// A snapshot is in quarantine with its session, even after that session has been deleted.
pub async fn require_not_quarantined(tx: &mut PgConnection, snapshot: SnapshotId) -> Result<()> {
    let notice = sqlx::query_scalar!(
        "select quarantine_of(session_id) from snapshots where id = $1",
        snapshot.0
    );
    ContainmentError::unless_free(notice.fetch_one(tx).await?.as_deref())
}

/// Orders a snapshot of a locked session.
pub async fn order(
    tx: &mut PgConnection,
    stored: &StoredSession,
    owner: UserId,
    label: &str,
    purpose: Purpose<'_>,
) -> Result<SnapshotId> {
    use SessionState::{Deleted, Deleting, Starting};
    let session = &stored.session;
    let is_moving =
        session.state == Starting && !matches!(purpose, Purpose::Archive | Purpose::BeforeRestore);
    if !stored.has_run
        || is_moving
        || stored.is_lost()
        || matches!(session.state, Deleting | Deleted)
    {
        return Err(not_running(session));
    }
    if purpose == Purpose::Fork {
        restored::require_current(tx, stored).await?;
    }
    ensure_room_for_orders(tx, stored, MAX_PENDING).await?;
    let id = snapshots::insert(tx, stored, owner, label, purpose).await?;
    intent::revise(tx, stored, stored.goal, false).await?;
    Ok(id)
}

/// Orders carry no sequence, so a restore waits beside nothing but the snapshot that it keeps.
async fn ensure_room_for_orders(
    tx: &mut PgConnection,
    stored: &StoredSession,
    snapshots: i64,
) -> Result<()> {
    let is_busy = sqlx::query_scalar!(
        r#"select (select count(*) from snapshots where session_id = $1 and state = 'pending') >= $2
               or exists (select from restores where session_id = $1 and state = 'pending') as "busy!""#,
        stored.session.id.0,
        snapshots,
    );
    if is_busy.fetch_one(tx).await? {
        let name = &stored.session.name;
        return Err(SnapshotError::Busy { name: name.to_string() }.into());
    }
    Ok(())
}

pub async fn take(
    db: &PgPool,
    user: &User,
    session: SessionId,
    label: &Name,
) -> Result<SnapshotId> {
    let mut tx = db.begin().await?;
    let stored = intent::lock(&mut tx, session).await?;
    stored.require_not_evidence()?;
    let id = order(&mut tx, &stored, user.id, label.as_str(), Purpose::Keep).await?;
    intent::record(
        &mut tx,
        &user.name,
        session,
        "snapshot.create",
        Some(format!("{label}, as {id}")),
    )
    .await?;
    tx.commit().await?;
    Ok(id)
}

/// Orders a checkpoint of a locked session.
pub async fn checkpoint(tx: &mut PgConnection, actor: &str, stored: &StoredSession) -> Result<()> {
    let label = clock::now().format("auto-%Y%m%d-%H%M%S").to_string();
    let id = order(tx, stored, stored.owner, &label, Purpose::Checkpoint).await?;
    let detail = format!("{label}, as {id}");
    intent::record(tx, actor, stored.session.id, "snapshot.create", Some(detail)).await
}

/// Says why a VM of this size cannot start from the snapshot.
pub fn check_fit(snapshot: &Snapshot, size: Resources, disk_only: bool) -> Result<()> {
    if size.disk < snapshot.size.disk {
        return Err(Error::invalid(format!(
            "the snapshot's disk is {}. Ask for that or more",
            snapshot.size.disk
        )));
    }
    if size != snapshot.size && !disk_only {
        let theirs = snapshot.size;
        return Err(Error::invalid(format!(
            "the snapshot's memory fits only {theirs}. `--disk-only` boots its disk at any size"
        )));
    }
    Ok(())
}

pub async fn delete(db: &PgPool, user: &User, stored: &StoredSnapshot) -> Result<()> {
    let Snapshot { id, session, label, .. } = &stored.snapshot;
    let mut tx = db.begin().await?;
    require_no_run_needs(&mut tx, &stored.snapshot).await?;
    snapshots::discard(&mut tx, *id).await?;
    intent::record(&mut tx, &user.name, *session, "snapshot.delete", Some(label.clone())).await?;
    Ok(tx.commit().await?)
}

/// Each check of a run starts from the run's snapshot, also after `paddock continue`.
async fn require_no_run_needs(tx: &mut PgConnection, snapshot: &Snapshot) -> Result<()> {
    let run = sqlx::query!(
        r#"select r.name, s.goal = 'deleted' as "is_ending!" from runs r join sessions s on s.id = r.session_id
           where r.session_id = $1 and r.progress ->> 'snapshot' = $2::uuid::text
             and (r.state <> 'ended' or s.goal <> 'deleted')"#,
        snapshot.session.0,
        snapshot.id.0,
    );
    let Some(run) = run.fetch_optional(tx).await? else { return Ok(()) };
    let Snapshot { session_name, label, .. } = snapshot;
    let remedy = match run.is_ending {
        true => format!("Run `paddock wait {}` first", run.name),
        false => format!("It is needed until the session {session_name} is deleted"),
    };
    Err(SnapshotError::NeededByRun {
        run: run.name.to_string(),
        session_name: session_name.to_string(),
        label: label.to_string(),
        remedy: remedy.to_string(),
    }
    .into())
}

pub async fn size_of(db: &PgPool, id: SnapshotId) -> Result<Resources> {
    let size = sqlx::query!("select cpus, memory_mib, disk_mib from snapshots where id = $1", id.0);
    Ok(size.map(|row| resources(row.cpus, row.memory_mib, row.disk_mib)).fetch_one(db).await?)
}
