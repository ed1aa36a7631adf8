//! A session's way from one host, through the object store, to the next.
//!
//! Its host lets go of it before any other hears of it, so two copies never run. What it has is
//! removed from the first host only once it is in the store, and from there only once it runs again.

use paddock_protocol::{
    HostId, Mebibytes, Resources, SessionId, SnapshotId,
    api::{SessionState, wire_name},
    host_link::{Goal, RestoreMode},
};
use serde::{Deserialize, Serialize};
use sqlx::PgConnection;

use super::{
    Stored, forks, lifecycle,
    placement::{self, Wish},
    snapshots::{self, Purpose, outcomes, packs},
};
use crate::{
    catalog::{hosts::is_draining, quotas},
    error::{Error, Result},
    platform::{
        app::App,
        changes::{Change, announce},
        database::resources,
    },
    workflows::timers::ACTOR,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Here,
    /// Its host keeps it at rest while its state is uploaded.
    Packing,
    /// Its host has been told to remove it.
    Leaving,
    Archived,
}

async fn set_phase(tx: &mut PgConnection, session: SessionId, phase: Phase) -> Result<()> {
    sqlx::query!(
        "update session_facts set phase = $2 where session_id = $1",
        session.0,
        wire_name(&phase)
    )
    .execute(tx)
    .await?;
    Ok(())
}

/// Takes a session as far as [`Phase::Leaving`]. If that fails, it carries on where it is.
pub async fn pack(app: &App, id: SessionId) -> Result<()> {
    let uploaded = match begin(app, id).await? {
        Some(host) => upload(app, id, host).await,
        None => return Ok(()),
    };
    let mut tx = app.db.begin().await?;
    let stored = lifecycle::lock(&mut tx, id).await?;
    if stored.phase != Phase::Packing {
        return Ok(());
    }
    let committed = sqlx::query!(
        "update sessions set archive_id = $2 where id = $1 and goal <> 'deleted' and $2::uuid is not null
         and not exists (select from snapshots where session_id = $1 and state = 'pending')",
        id.0,
        uploaded.as_ref().ok().map(|snapshot| snapshot.0),
    );
    let is_leaving = committed.execute(&mut *tx).await?.rows_affected() > 0;
    set_phase(&mut tx, id, if is_leaving { Phase::Leaving } else { Phase::Here }).await?;
    lifecycle::revise(&mut tx, &stored, stored.goal, false).await?;
    note_halt(&mut tx, &stored, stored.goal).await?;
    if is_leaving {
        lifecycle::record(
            &mut tx,
            ACTOR,
            id,
            "session.archive",
            Some(format!("from {}", stored.session.host)),
        )
        .await?;
    }
    tx.commit().await?;
    match uploaded {
        // A session that is wanted again, or deleted, has nothing more to upload.
        Err(error) if error.code() == "superseded" => Ok(()),
        uploaded => uploaded.map(drop),
    }
}

/// One that runs is paused only if its host is draining, and another could take it now.
async fn begin(app: &App, id: SessionId) -> Result<Option<HostId>> {
    let before = super::load(&app.db, id).await?;
    if before.phase == Phase::Here {
        app.objects.probe().await?;
    }
    let mut tx = app.db.begin().await?;
    let stored = lifecycle::lock(&mut tx, id).await?;
    let goal = match (stored.phase, stored.session.state) {
        (Phase::Packing, _) => return Ok(Some(stored.host)),
        (Phase::Here, SessionState::Paused) => Goal::Paused,
        (Phase::Here, SessionState::Stopped | SessionState::Failed) => Goal::Stopped,
        (Phase::Here, SessionState::Running) if is_draining(&mut tx, stored.host).await? => {
            let wish = Wish { like: Some(stored.host), ..wish_of(&stored, stored.session.size) };
            placement::choose(&mut tx, &wish).await?;
            Goal::Running
        }
        _ => return Ok(None),
    };
    set_phase(&mut tx, id, Phase::Packing).await?;
    lifecycle::revise(&mut tx, &stored, goal, false).await?;
    tx.commit().await?;
    Ok(Some(stored.host))
}

async fn upload(app: &App, id: SessionId, host: HostId) -> Result<SnapshotId> {
    let mut changes = app.changes.subscribe(move |change| change == Change::Fact { session: id });
    let snapshot = loop {
        let mut tx = app.db.begin().await?;
        let stored = lifecycle::lock(&mut tx, id).await?;
        let state =
            sqlx::query_scalar!("select state from session_facts where session_id = $1", id.0)
                .fetch_one(&mut *tx)
                .await?;
        match state.as_str() {
            _ if stored.phase != Phase::Packing
                || stored.goal == Goal::Deleted
                || !stored.session.host_online =>
            {
                return Err(Error::conflict("superseded", "it is wanted, deleted or out of reach"));
            }
            "running" if stored.is_current => {
                return Err(Error::conflict("pause_failed", "its host cannot pause it"));
            }
            "paused" | "stopped" | "failed" if stored.is_current => {
                let label = uuid::Uuid::now_v7().to_string();
                let snapshot =
                    snapshots::order(&mut tx, &stored, stored.owner, &label, Purpose::Archive)
                        .await?;
                tx.commit().await?;
                break snapshot;
            }
            _ => drop(tx),
        }
        let _ = tokio::time::timeout(super::RECHECK, changes.next()).await;
    };
    outcomes::wait(app, id, snapshot.0, "snapshot_failed").await?;
    packs::export(app, snapshot, host).await.map(|()| snapshot)
}

fn wish_of(stored: &Stored, size: Resources) -> Wish {
    Wish {
        labels: stored.session.host_labels.clone(),
        snapshot: stored.archive,
        ..Wish::on(None, size)
    }
}

/// An archived session joins any other that is spending from the same budget.
async fn place(tx: &mut PgConnection, stored: &Stored, size: Resources) -> Result<HostId> {
    let only = match forks::other_spender(tx, stored.session.id).await? {
        Some(spender) if spender.is_draining => return Err(spender.refusal()),
        spender => spender.map(|spender| spender.host),
    };
    placement::place(tx, &Wish { only, ..wish_of(stored, size) }).await
}

/// For a locked session that `host` says it has let go of.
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

/// For a locked session that no host has any more.
pub async fn mark_archived(
    tx: &mut PgConnection,
    session: SessionId,
    detail: Option<&str>,
) -> Result<()> {
    // With no host to confirm a stop, dropping the archive's memory carries it out.
    sqlx::query!(
        "with stopped as (
             update sessions set pending_stop = null where id = $1 and pending_stop is not null returning archive_id
         ) update snapshots set with_memory = false from stopped where id = archive_id",
        session.0
    )
    .execute(&mut *tx)
    .await?;
    sqlx::query!(
        "update session_facts f set phase = 'archived', detail = $2, generation = s.generation,
             state = case when s.goal = 'deleted' then 'deleted' else 'paused' end
         from sessions s where s.id = $1 and session_id = $1",
        session.0,
        detail,
    )
    .execute(&mut *tx)
    .await?;
    announce(tx, Change::Fact { session }).await
}

/// Does for a locked session what no host is there to do.
pub async fn note_halt(tx: &mut PgConnection, stored: &Stored, goal: Goal) -> Result<()> {
    let id = stored.session.id.0;
    if goal == Goal::Stopped {
        sqlx::query!("update snapshots set with_memory = false where id = (select archive_id from sessions where id = $1)", id)
            .execute(&mut *tx)
            .await?;
    }
    if stored.phase == Phase::Archived {
        mark_archived(tx, stored.session.id, None).await?;
    }
    Ok(())
}

/// Follows each request for a locked session to run, and puts it on a host if it is on none.
pub async fn recall(tx: &mut PgConnection, stored: &Stored, size: Resources) -> Result<()> {
    let (id, mut host) = (stored.session.id, stored.host);
    if stored.phase == Phase::Packing && !is_draining(tx, host).await? {
        return set_phase(tx, id, Phase::Here).await;
    }
    let Some(archive) = stored.archive.filter(|_| stored.phase != Phase::Leaving) else {
        return Ok(());
    };
    if stored.phase == Phase::Archived {
        host = place(tx, stored, size).await?;
        sqlx::query!(
            "update session_facts set past_hosts = array_remove(past_hosts, host_id) || host_id, host_id = $2,
                   phase = 'here', state = 'starting', detail = 'fetching its state', has_run = false, is_held = false, seq = 0
               where session_id = $1",
            id.0,
            host.0,
        )
        .execute(&mut *tx)
        .await?;
        announce(tx, Change::Intent { session: id, host }).await?;
    }
    // An earlier attempt may have failed, and a fetch that did is tried again.
    let saved = sqlx::query!(
        r#"with failed as (delete from snapshot_copies where (snapshot_id, host_id) = ($1, $2) and error is not null)
           select with_memory, cpus, memory_mib, disk_mib,
                  exists (select from restores where session_id = $3 and state = 'pending') as "is_ordered!"
           from snapshots where id = $1"#,
        archive.0,
        host.0,
        id.0,
    );
    let saved = saved.fetch_one(&mut *tx).await?;
    if !saved.is_ordered {
        let memory_fits =
            saved.with_memory && resources(saved.cpus, saved.memory_mib, saved.disk_mib) == size;
        snapshots::order_restore(
            tx,
            id,
            archive,
            if memory_fits { RestoreMode::Whole } else { RestoreMode::DiskOnly },
        )
        .await?;
    }
    Ok(())
}

/// For one that was to run while it was on its way out. It waits for as long as no host, or its team, has room.
pub async fn land(app: &App, id: SessionId) -> Result<()> {
    let mut tx = app.db.begin().await?;
    let stored = lifecycle::lock(&mut tx, id).await?;
    if (stored.phase, stored.goal) != (Phase::Archived, Goal::Running) {
        return Ok(());
    }
    let room = async {
        place(&mut tx, &stored, stored.session.size).await?;
        quotas::check(
            &mut tx,
            stored.team,
            0,
            Resources { disk: Mebibytes(0), ..stored.session.size },
        )
        .await
    };
    match room.await {
        Ok(()) => {
            lifecycle::revise(&mut tx, &stored, Goal::Running, true).await?;
            recall(&mut tx, &stored, stored.session.size).await?;
        }
        Err(error) if stored.session.detail == Some(error.to_string()) => {}
        Err(error) => mark_archived(&mut tx, id, Some(&error.to_string())).await?,
    }
    Ok(tx.commit().await?)
}
