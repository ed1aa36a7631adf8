//! Deleting users' old sessions and snapshots. Neither happens unless the operator has set a number of days.

use std::num::NonZeroU32;

use paddock_protocol::{
    SessionId, SnapshotId, api::SessionState, host_link::Goal, run::SNAPSHOT_LABEL,
};

use super::runs::{self, Expiry};
use crate::{
    error::Result,
    platform::{app::App, runner::Round},
    sessions::{self, StoredSession, intent, lifecycle, store::snapshots},
    trail::TIMER,
};

/// The most rows that one round deletes.
const BATCH: i64 = 500;

fn seconds(days: NonZeroU32) -> i64 {
    i64::from(days.get()) * 86_400
}

/// A session that a restore has left in doubt stays, since its row does not say when it was last used.
pub async fn delete_old_sessions(round: Round) -> Result<()> {
    let app = &round.app;
    let Some(days) = app.config.session_retention_days else { return Ok(()) };
    let old = sqlx::query_scalar!(
        "select s.id from sessions s join session_facts f on f.session_id = s.id
         where f.state in ('paused', 'stopped', 'failed') and s.goal <> 'deleted' and s.pool_id is null and not s.is_builder
             and extract(epoch from now() - greatest(f.state_since, s.changed_at)) > $1::bigint
             and not exists (select from runs where session_id = s.id and state <> 'ended')
             and not exists (select from restored_sessions where session_id = s.id) and quarantine_of(s.id) is null
         order by f.state_since",
        seconds(days),
    );
    round
        .each(old.fetch_all(&app.db).await?, sessions::subject, |id| delete_session(app, id.into()))
        .await
}

/// A run's session stays while its disk has work that is not saved.
async fn delete_session(app: &App, id: SessionId) -> Result<()> {
    use SessionState::{Failed, Paused, Stopped};
    let is_at_rest = |it: &StoredSession| matches!(it.session.state, Paused | Stopped | Failed);
    match runs::prepare_expiry(&app.db, TIMER, id).await? {
        Expiry::Delete => lifecycle::halt_if(&app.db, TIMER, id, Goal::Deleted, is_at_rest).await,
        Expiry::Wait | Expiry::Keep(_) => Ok(()),
    }
}

/// Templates, archives, and the snapshot that a run's checks start from are not users' snapshots.
pub async fn delete_old_snapshots(round: Round) -> Result<()> {
    let app = &round.app;
    let Some(days) = app.config.snapshot_retention_days else { return Ok(()) };
    let old = sqlx::query!(
        "select n.id, n.session_id, n.label from snapshots n
         where n.state = 'done' and not n.is_garbage and n.layer_key is null and not n.is_archive and n.label <> $2 and quarantine_of(n.session_id) is null
             and extract(epoch from now() - n.finished_at) > $1::bigint
             and not exists (
                 select from runs r join sessions s on s.id = r.session_id
                 where s.id = n.session_id and r.progress ->> 'snapshot' = n.id::text
                     and (r.state <> 'ended' or s.goal <> 'deleted'))
         order by n.id limit $3",
        seconds(days),
        SNAPSHOT_LABEL,
        BATCH,
    );
    let old = old
        .map(|row| (SnapshotId(row.id), SessionId(row.session_id), row.label))
        .fetch_all(&app.db)
        .await?;
    round
        .each(old, |(id, ..)| format!("snapshot {id}"), |snapshot| delete_snapshot(app, snapshot))
        .await
}

async fn delete_snapshot(
    app: &App,
    (id, session, label): (SnapshotId, SessionId, String),
) -> Result<()> {
    let mut tx = app.db.begin().await?;
    snapshots::discard(&mut tx, id).await?;
    intent::record(&mut tx, TIMER, session, "snapshot.delete", Some(label)).await?;
    Ok(tx.commit().await?)
}
