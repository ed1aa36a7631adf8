//! What hosts say became of snapshots and restores, and clearing up after them.

use paddock_protocol::{
    HostId, SessionId, SnapshotId,
    host_link::{Observed, Report},
    text::printable,
};
use sqlx::{PgConnection, PgPool};
use tokio::time::{Instant, timeout};
use uuid::Uuid;

use crate::{
    error::{RestoreError, Result, SnapshotError},
    platform::{
        app::App,
        changes::{Change, announce},
    },
    sessions::{
        settling::{SETTLE_LIMIT, host_is_away},
        store::{
            restores, rows,
            snapshots::{self, discard_checkpoints},
        },
        stored::{self, RECHECK},
    },
};

/// Finishes the snapshots and restores whose outcomes a report has. Part of saving a report that has been
/// accepted from this host.
pub async fn save(tx: &mut PgConnection, host: HostId, report: &Report) -> Result<()> {
    let session = report.session;
    let reported =
        report.outcomes.iter().map(|it| (Some(it.operation), it.error.as_deref().map(printable)));
    let rest = (report.state == Observed::Deleted)
        .then(|| (None, Some("the session was deleted".to_owned())));
    let outcomes: Vec<_> = reported.chain(rest).collect();
    for (operation, error) in &outcomes {
        let taken = snapshots::finish(tx, session, *operation, error.as_deref()).await?;
        restores::finish(tx, session, *operation, error.as_deref()).await?;
        let forks = sqlx::query_scalar!(
            "select session_id from restores where state = 'pending' and snapshot_id = any($1)",
            &taken
        );
        // The forks' intents were held back until there was something to restore.
        for fork in forks.fetch_all(&mut *tx).await? {
            announce(tx, Change::Intent { session: fork.into(), host }).await?;
        }
    }
    if report.has_run && report.outcomes.iter().any(|outcome| outcome.error.is_none()) {
        rows::clear_archive(tx, session).await?;
    }
    if outcomes.is_empty() { Ok(()) } else { discard_checkpoints(tx, session).await }
}

/// Why the snapshot could not be taken, if that is known.
pub async fn failed_snapshot(db: &PgPool, snapshot: SnapshotId) -> Result<Option<String>> {
    let error = sqlx::query_scalar!("select error from snapshots where id = $1", snapshot.0);
    Ok(error.fetch_one(db).await?)
}

pub async fn await_snapshot(app: &App, session: SessionId, snapshot: SnapshotId) -> Result<()> {
    wait(app, session, snapshot.0)
        .await?
        .map_or(Ok(()), |reason| Err(SnapshotError::Failed(reason).into()))
}

pub async fn await_restore(app: &App, session: SessionId, restore: Uuid) -> Result<()> {
    wait(app, session, restore)
        .await?
        .map_or(Ok(()), |reason| Err(RestoreError::Failed(reason).into()))
}

/// Waits for a snapshot or restore of this session, and returns why the operation failed, if it did.
async fn wait(app: &App, session: SessionId, operation: Uuid) -> Result<Option<String>> {
    let mut changes = app.changes.subscribe(move |change| change == Change::Fact { session });
    let started = Instant::now();
    loop {
        let outcome = sqlx::query_scalar!(
            "select error from snapshots where id = $1 and state <> 'pending'
             union all select error from restores where id = $1 and state <> 'pending'",
            operation,
        );
        if let Some(error) = outcome.fetch_optional(&app.db).await? {
            return Ok(error);
        }
        let stored = stored::load(&app.db, session).await?;
        if !stored.session.host_online || started.elapsed() > SETTLE_LIMIT {
            return Err(host_is_away(&stored));
        }
        let _ = timeout(RECHECK, changes.next()).await;
    }
}
