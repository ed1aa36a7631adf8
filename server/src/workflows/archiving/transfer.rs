//! Taking a session to the object store, and back. [`crate::sessions::archive`] has the phases.

use std::sync::Arc;

use paddock_protocol::{
    HostId, Mebibytes, Resources, SessionId, SnapshotId,
    api::SessionState,
    host_link::{Goal, Observed},
};
use uuid::Uuid;

use crate::{
    catalog::{hosts::is_draining, quotas},
    error::{ErrorKind, Result, SessionError},
    platform::{app::App, changes::Change, leases::Fence, sql_enum::Sql},
    sessions::{
        self, Phase,
        archive::{bring_back, mark_archived, note_halt, place, placement_of},
        intent,
        placement::{self, PlacementRequest},
        snapshots::{self, outcomes, packs},
        store::{facts, rows, snapshots::Purpose},
    },
    trail::TIMER,
};

/// Takes a session as far as [`Phase::Leaving`]. If archiving fails, the session carries on where it is.
pub async fn archive(app: Arc<App>, id: Uuid, fence: Fence) -> Result<()> {
    let id = SessionId(id);
    let Some(host) = begin(&app, id, fence).await? else { return Ok(()) };
    let uploaded = upload(&app, id, host, fence).await;
    let mut tx = fence.begin(&app.db).await?;
    let stored = intent::lock(&mut tx, id).await?;
    if stored.phase != Phase::Packing {
        return Ok(());
    }
    let is_leaving = match uploaded {
        Ok(archive) => rows::set_archive(&mut tx, id, archive).await?,
        Err(_) => false,
    };
    facts::set_phase(&mut tx, id, if is_leaving { Phase::Leaving } else { Phase::Here }).await?;
    intent::revise(&mut tx, &stored, stored.goal, false).await?;
    note_halt(&mut tx, &stored, stored.goal).await?;
    if is_leaving {
        intent::record(
            &mut tx,
            TIMER,
            id,
            "session.archive",
            Some(format!("from {}", stored.session.host)),
        )
        .await?;
    }
    tx.commit().await?;
    match uploaded {
        // A session that is wanted again, or deleted, has nothing more to upload.
        Err(error)
            if matches!(error.kind(), ErrorKind::Session(SessionError::ArchiveOvertaken)) =>
        {
            Ok(())
        }
        uploaded => uploaded.map(drop),
    }
}

/// Puts a session in [`Phase::Packing`]. A running session is paused only if its host is draining, and
/// another host could take the session now.
async fn begin(app: &App, id: SessionId, fence: Fence) -> Result<Option<HostId>> {
    let before = sessions::load(&app.db, id).await?;
    if before.phase == Phase::Here {
        app.objects.probe().await?;
    }
    let mut tx = fence.begin(&app.db).await?;
    let stored = intent::lock(&mut tx, id).await?;
    let goal = match (stored.phase, stored.session.state) {
        (Phase::Packing, _) => return Ok(Some(stored.host)),
        (Phase::Here, SessionState::Paused) => Goal::Paused,
        (Phase::Here, SessionState::Stopped | SessionState::Failed) => Goal::Stopped,
        (Phase::Here, SessionState::Running) if is_draining(&mut tx, stored.host).await? => {
            let request = PlacementRequest {
                like: Some(stored.host),
                ..placement_of(&stored, stored.session.size)
            };
            placement::choose(&mut tx, &request).await?;
            Goal::Running
        }
        _ => return Ok(None),
    };
    facts::set_phase(&mut tx, id, Phase::Packing).await?;
    intent::revise(&mut tx, &stored, goal, false).await?;
    tx.commit().await?;
    Ok(Some(stored.host))
}

async fn upload(app: &App, id: SessionId, host: HostId, fence: Fence) -> Result<SnapshotId> {
    let mut changes = app.changes.subscribe(move |change| change == Change::Fact { session: id });
    let snapshot = loop {
        let mut tx = fence.begin(&app.db).await?;
        let stored = intent::lock(&mut tx, id).await?;
        let state = sqlx::query_scalar!(
            r#"select state as "state: Sql<Observed>" from session_facts where session_id = $1"#,
            id.0
        )
        .fetch_one(&mut *tx)
        .await?;
        match state.0 {
            _ if stored.phase != Phase::Packing
                || stored.goal == Goal::Deleted
                || !stored.session.host_online =>
            {
                return Err(SessionError::ArchiveOvertaken.into());
            }
            Observed::Running if stored.is_current => {
                return Err(SessionError::CannotPause.into());
            }
            Observed::Paused | Observed::Stopped | Observed::Failed if stored.is_current => {
                let label = uuid::Uuid::now_v7().to_string();
                let snapshot =
                    snapshots::order(&mut tx, &stored, stored.owner, &label, Purpose::Archive)
                        .await?;
                tx.commit().await?;
                break snapshot;
            }
            _ => drop(tx),
        }
        let _ = tokio::time::timeout(sessions::RECHECK, changes.next()).await;
    };
    outcomes::await_snapshot(app, id, snapshot).await?;
    packs::export(app, snapshot, host).await.map(|()| snapshot)
}

/// Places an archived session that was asked to run while it was on its way out. The session waits for as
/// long as no host, or its team, has room.
pub async fn unarchive(app: &App, id: SessionId) -> Result<()> {
    let mut tx = app.db.begin().await?;
    let stored = intent::lock(&mut tx, id).await?;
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
            intent::revise(&mut tx, &stored, Goal::Running, true).await?;
            bring_back(&mut tx, &stored, stored.session.size).await?;
        }
        Err(error) if stored.session.detail == Some(error.to_string()) => {}
        Err(error) => mark_archived(&mut tx, id, Some(&error.to_string())).await?,
    }
    Ok(tx.commit().await?)
}
