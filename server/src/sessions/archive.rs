//! The phases of a session on its way from one host, through the object store, to the next host.
//!
//! ```text
//!          at rest for long,              uploaded             the host
//!          or its host drains                                  has let go
//! here ───────────────────────> packing ───────────> leaving ───────────> archived
//!  ^  ^                            │                                         │
//!  │  └── failed, or wanted again ─┘                                         │
//!  └──────────────────────── asked to run, and placed ───────────────────────┘
//! ```
//!
//! A session whose host is fenced becomes `archived` from any phase.
//!
//! The first host lets go of the session before any other host hears of it, so two copies never run. The
//! session's state leaves that host only once the store has that state, and the store only once the session
//! runs again.

use paddock_protocol::{
    HostId, Resources, SessionId,
    host_link::{Goal, RestoreMode},
};
use sqlx::PgConnection;

use super::{
    forks,
    placement::{self, PlacementRequest},
    state::Phase,
    store::{copies, facts, restores, rows, snapshots},
    stored::StoredSession,
};
use crate::{
    catalog::hosts::is_draining,
    error::Result,
    platform::{
        changes::{Change, announce},
        database::resources,
    },
};

pub fn placement_of(stored: &StoredSession, size: Resources) -> PlacementRequest {
    PlacementRequest {
        labels: stored.session.host_labels.clone(),
        snapshot: stored.archive,
        ..PlacementRequest::on(None, size)
    }
}

/// Chooses a host for an archived session, which joins any other session that is spending from the same
/// budget.
pub async fn place(
    tx: &mut PgConnection,
    stored: &StoredSession,
    size: Resources,
) -> Result<HostId> {
    let only = match forks::other_spender(tx, stored.session.id).await? {
        Some(spender) if spender.is_draining => return Err(spender.refusal()),
        spender => spender.map(|spender| spender.host),
    };
    placement::place(tx, &PlacementRequest { only, ..placement_of(stored, size) }).await
}

/// Marks a locked session as archived if it was leaving `host`, which says that it has let go of the session.
pub async fn note_release(tx: &mut PgConnection, session: SessionId, host: HostId) -> Result<()> {
    let leaving = sqlx::query_scalar!(
        "select session_id from session_facts where session_id = $1 and host_id = $2 and phase = 'leaving'",
        session.0,
        host.0,
    );
    match leaving.fetch_optional(&mut *tx).await? {
        Some(_) => mark_archived(tx, session, None).await,
        None => Ok(()),
    }
}

/// Marks a locked session as archived, once no host has the session any more.
pub async fn mark_archived(
    tx: &mut PgConnection,
    session: SessionId,
    detail: Option<&str>,
) -> Result<()> {
    // With no host to confirm a stop, dropping the archive's memory carries the stop out.
    if rows::confirm_stop(tx, session, i64::MAX).await? {
        snapshots::drop_archived_memory(tx, session).await?;
    }
    facts::mark_archived(tx, session, detail).await?;
    announce(tx, Change::Fact { session }).await
}

/// Carries out a pause, stop or delete of a locked session as far as its archive goes, since no host is there
/// to do so.
pub async fn note_halt(tx: &mut PgConnection, stored: &StoredSession, goal: Goal) -> Result<()> {
    if goal == Goal::Stopped {
        snapshots::drop_archived_memory(tx, stored.session.id).await?;
    }
    if stored.phase == Phase::Archived {
        mark_archived(tx, stored.session.id, None).await?;
    }
    Ok(())
}

/// Called after each request for a locked session to run. Puts the session on a host if it is on none.
pub async fn bring_back(
    tx: &mut PgConnection,
    stored: &StoredSession,
    size: Resources,
) -> Result<()> {
    let id = stored.session.id;
    let mut host = stored.host;
    if stored.phase == Phase::Packing && !is_draining(tx, host).await? {
        return facts::set_phase(tx, id, Phase::Here).await;
    }
    let Some(archive) = stored.archive.filter(|_| stored.phase != Phase::Leaving) else {
        return Ok(());
    };
    if stored.phase == Phase::Archived {
        host = place(tx, stored, size).await?;
        facts::move_to(tx, id, host).await?;
        announce(tx, Change::Intent { session: id, host }).await?;
    }
    // An earlier attempt may have failed, and a fetch that failed is tried again.
    copies::forget_failure(tx, archive, host).await?;
    let saved = sqlx::query!(
        r#"select with_memory, cpus, memory_mib, disk_mib,
               exists (select from restores where session_id = $2 and state = 'pending') as "is_ordered!"
           from snapshots where id = $1"#,
        archive.0,
        id.0,
    );
    let saved = saved.fetch_one(&mut *tx).await?;
    if !saved.is_ordered {
        let memory_fits =
            saved.with_memory && resources(saved.cpus, saved.memory_mib, saved.disk_mib) == size;
        restores::order(
            tx,
            id,
            archive,
            if memory_fits { RestoreMode::Whole } else { RestoreMode::DiskOnly },
        )
        .await?;
    }
    Ok(())
}
