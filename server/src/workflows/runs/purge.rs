//! Removing a run for good, with its report, its log and its saved work. The audit trail stays.

use paddock_protocol::{
    RunId,
    api::{Run, RunState},
    host_link::Goal,
};
use sqlx::PgPool;
use uuid::Uuid;

use super::{
    cancellation,
    dependencies::cache,
    locked::Locked,
    report,
    run::{self, StoredRun},
    store,
};
use crate::{
    error::{Result, RunError, unless_missing},
    platform::{
        app::App,
        changes::{Change, announce},
        runner::Round,
    },
    sessions::{lifecycle, settling, store::snapshots},
    trail,
};

/// The most runs that one round of retention removes.
const BATCH: i64 = 500;

/// Ends the run, deletes its session whatever the session holds, and removes the run. Returns the run as it
/// ended. What the run has installed leaves the cache too, unless `keep_install`.
pub async fn purge(app: &App, actor: &str, run: &StoredRun, keep_install: bool) -> Result<Run> {
    cancellation::cancel_and_seal(&app.db, actor, run.id).await?;
    // The run may have left the queue since it was read.
    if let Some(session) = run::load(&app.db, run.id).await?.session {
        lifecycle::halt(&app.db, actor, session, Goal::Deleted).await?;
    }
    let has_ended = |run: &StoredRun| run.state == RunState::Ended;
    let run = run::wait(app, run.id, settling::DELETE_WAIT, has_ended).await?;
    if !has_ended(&run) {
        return Err(RunError::StillEnding { name: run.name }.into());
    }
    let described = report::describe(&mut *app.db.acquire().await?, &run).await?;
    app.objects.remove_of_runs(&[run.id]).await?;
    if keep_install {
        cache::detach(&app.db, run.id).await?;
    }
    forget(&app.db, actor, run.id).await.map(|()| described)
}

/// Removes the runs that ended more than `run_retention_days` ago. A run stays for as long as its session
/// does, or a snapshot that the run has prepared for other runs.
pub async fn purge_old(round: Round) -> Result<()> {
    let app = &round.app;
    let Some(days) = app.config.run_retention_days else { return Ok(()) };
    let old = sqlx::query_scalar!(
        "select r.id from runs r left join sessions s on s.id = r.session_id
         where r.state = 'ended' and extract(epoch from now() - r.ended_at) > $1::bigint * 86400
             and coalesce(s.goal = 'deleted', true) and hold_of_run(r) is null
             and not exists (
                 select from snapshots n
                 where n.session_id = s.id and n.id::text = r.progress ->> 'snapshot' and not n.is_garbage)
         order by r.ended_at limit $2",
        i64::from(days.get()),
        BATCH,
    );
    let old = old.fetch_all(&app.db).await?;
    // The rows go last, so that a failure leaves no object which nothing refers to.
    app.objects.remove_of_runs(&Vec::from_iter(old.iter().copied().map(RunId))).await?;
    round.each(old, run::subject, |id: Uuid| forget(&app.db, trail::TIMER, id.into())).await
}

async fn forget(db: &PgPool, actor: &str, id: RunId) -> Result<()> {
    // Only the run's row leads to the snapshot that was taken before its agent started.
    snapshots::discard_of_deleted_runs(db).await?;
    // Another request, or another server, may have just done this.
    let Some(mut locked) = unless_missing(Locked::take(db, id).await)? else { return Ok(()) };
    store::remove(&mut locked.tx, id).await?;
    crate::sessions::approvals::store::prune(&mut *locked.tx).await?;
    locked.record(actor, "run.purge", "with its log and saved work".to_owned()).await?;
    announce(&mut locked.tx, Change::Run(id)).await?;
    Ok(locked.tx.commit().await?)
}
