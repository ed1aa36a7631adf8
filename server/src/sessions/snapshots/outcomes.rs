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
    error::{Error, Result},
    platform::{
        app::App,
        changes::{Change, announce},
    },
    sessions::{
        self, RECHECK,
        lifecycle::{SETTLE_LIMIT, host_is_away},
    },
};

/// Part of saving a report that has been accepted from this host.
pub async fn save(tx: &mut PgConnection, host: HostId, report: &Report) -> Result<()> {
    let session = report.session;
    let reported =
        report.outcomes.iter().map(|it| (Some(it.operation), it.error.as_deref().map(printable)));
    let rest = (report.state == Observed::Deleted)
        .then(|| (None, Some("the session was deleted".to_owned())));
    let outcomes: Vec<_> = reported.chain(rest).collect();
    for (operation, error) in &outcomes {
        let forks = sqlx::query_scalar!(
            "with taken as (
                 update snapshots
                 set state = case when $3::text is null then 'done' else 'failed' end, error = $3, finished_at = now(), doomed = doomed or $3 is not null,
                     -- Its time counts from when it was taken, however long its host was away.
                     expires_at = expires_at + (now() - created_at)
                 where session_id = $1 and state = 'pending' and ($2::uuid is null or id = $2) returning id
             ), restored as (
                 update restores set state = case when $3 is null then 'done' else 'failed' end, error = $3
                 where session_id = $1 and state = 'pending' and ($2 is null or id = $2)
             )
             select session_id from restores where state = 'pending' and snapshot_id in (select id from taken)",
            session.0,
            *operation,
            error.as_deref(),
        );
        // Their intents were held back until there was something to restore.
        for fork in forks.fetch_all(&mut *tx).await? {
            announce(tx, Change::Intent { session: fork.into(), host }).await?;
        }
    }
    if report.has_run && report.outcomes.iter().any(|outcome| outcome.error.is_none()) {
        // It has arrived, and from here on this host has its state.
        sqlx::query!("update sessions set archive_id = null from session_facts where id = $1 and session_id = $1 and phase = 'here' and archive_id is not null", session.0).execute(&mut *tx).await?;
    }
    if outcomes.is_empty() { Ok(()) } else { drop_checkpoints(tx, session).await }
}

/// Dooms all but the newest checkpoints, or all of them when the session has been deleted. What
/// restores have kept goes with the session too.
pub async fn drop_checkpoints(tx: &mut PgConnection, session: SessionId) -> Result<()> {
    sqlx::query!("update snapshots set doomed = true where id in (
             select id from snapshots where session_id = $1 and is_checkpoint and not doomed and state = 'done'
             order by id desc
             offset (select case when goal = 'deleted' then 0 else checkpoints_kept end from sessions where id = $1)
         ) or id in (
             select n.id from snapshots n join sessions s on s.id = n.session_id
             where s.id = $1 and s.goal = 'deleted' and n.expires_at is not null and not n.doomed
         )",
        session.0,
    )
    .execute(&mut *tx)
    .await?;
    announce(tx, Change::Garbage).await
}

/// Why the session's newest restore that failed did so.
pub async fn failed_restore(db: &PgPool, session: SessionId) -> Result<Option<String>> {
    let error = sqlx::query_scalar!(
        "select error from restores where session_id = $1 and state = 'failed' order by id desc limit 1",
        session.0
    );
    Ok(error.fetch_optional(db).await?.flatten())
}

/// Why the snapshot could not be taken, if that is known.
pub async fn failed_snapshot(db: &PgPool, snapshot: SnapshotId) -> Result<Option<String>> {
    let error = sqlx::query_scalar!("select error from snapshots where id = $1", snapshot.0);
    Ok(error.fetch_one(db).await?)
}

/// Waits for a snapshot or restore of this session. If it fails, the error has this `code`.
pub async fn wait(
    app: &App,
    session: SessionId,
    operation: Uuid,
    code: &'static str,
) -> Result<()> {
    let (mut changes, started) =
        (app.changes.subscribe(move |change| change == Change::Fact { session }), Instant::now());
    loop {
        let outcome = sqlx::query_scalar!(
            "select error from snapshots where id = $1 and state <> 'pending'
             union all select error from restores where id = $1 and state <> 'pending'",
            operation,
        );
        if let Some(error) = outcome.fetch_optional(&app.db).await? {
            return error.map_or(Ok(()), |reason| Err(Error::conflict(code, reason)));
        }
        let stored = sessions::load(&app.db, session).await?;
        if !stored.session.host_online || started.elapsed() > SETTLE_LIMIT {
            return Err(host_is_away(&stored));
        }
        let _ = timeout(RECHECK, changes.next()).await;
    }
}
