//! Starting the next attempt of a series. The run keeps its room, its deadline and its budget.

use paddock_protocol::host_link::Goal;

use super::helper;
use crate::{
    catalog::quotas,
    error::Result,
    platform::{app::App, clock},
    sessions::{self, intent, lifecycle, placement},
    workflows::runs::{locked::ACTOR, log, machine::Event, record, report, run::StoredRun, watch},
};

pub async fn begin(app: &App, run: &StoredRun) -> Result<()> {
    let session = run.session()?;
    if run.attempt.deadline.is_some_and(|deadline| deadline <= clock::now()) {
        return run.store(app, Event::OutOfTime).await;
    }
    tokio::try_join!(watch::await_events(app, run), record::checks(app, run))?;
    helper::until_room_is_free(app, run).await?;
    let mut locked = run.lock(&app.db).await?;
    // The next step ends a run that has just been cancelled.
    if locked.run.attempt.stop.is_some() {
        return Ok(());
    }
    let stored = intent::lock(&mut locked.tx, session).await?;
    if stored.goal == Goal::Deleted {
        return Err(sessions::not_running(&stored.session));
    } else if !stored.holds_memory {
        placement::place(&mut locked.tx, &lifecycle::placement_to_wake(&stored)).await?;
        quotas::check(&mut locked.tx, stored.team, 0, stored.room_to_wake()).await?;
    }
    let cost_usd = report::describe(&mut locked.tx, &locked.run).await?.cost_usd;
    locked.apply(Event::Retried { at: clock::now(), cost_usd }).await?;
    let attempt = &locked.run.attempt;
    let deadline = attempt.deadline;
    let jobs = locked.run.job_prefix();
    let words = format!(
        "attempt {} of {}, since the check failed",
        attempt.series.retries + 1,
        attempt.limits.attempts.unwrap_or(1)
    );
    let unseal = locked.supervise(session, Some(Goal::Running), |supervision| {
        supervision.jobs = jobs;
        supervision.deadline = deadline;
        supervision.is_sealed = false;
    });
    unseal.await?;
    log::note(&mut locked.tx, run.id, &words).await?;
    locked.record(ACTOR, "run.attempt", words).await?;
    locked.commit().await
}
