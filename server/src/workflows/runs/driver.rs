//! Takes one run from step to step: the driver loads the row, asks [`next_step`], takes that step, and stores
//! the step's event. The row is read afresh for each step, so the driver needs no memory.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use paddock_protocol::{
    RunId,
    api::{RunOutcome, RunState, SessionState},
    host_link::Goal,
};
use tokio::time::sleep;

use super::{
    forge, hold,
    locked::ACTOR,
    machine::{Event, Step, next_step},
    progress::Verdict,
    record, remedies,
    run::{self, StoredRun},
    steps::{agent, artifacts, check, helper, install, outage, prepare, retry, save},
    watch,
};
use crate::{
    error::{Result, Retry, unless_missing},
    platform::{
        app::App,
        leases::Fence,
        runner::{Round, failures},
    },
    sessions::{self, lifecycle},
};

pub const JOB: &str = "runs";
const MIN_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(15);

/// A run, and the lease under which this server drives it.
#[derive(Clone, Copy)]
struct Leased {
    run: RunId,
    fence: Fence,
}

/// Starts a driver for each run that is at work and has none.
pub async fn drive_all(round: Round) -> Result<()> {
    let undriven = sqlx::query_scalar!(
        "select id from runs where state not in ('queued', 'ended') and hold_of_run(runs) is null
             and not exists (select from leases where name = 'run ' || runs.id and until >= now())"
    );
    for id in undriven.fetch_all(&round.app.db).await? {
        round.spawn(run::subject(&id), RunId(id), drive);
    }
    Ok(())
}

async fn drive(app: Arc<App>, run: RunId, fence: Fence) -> Result<()> {
    let lease = Leased { run, fence };
    loop {
        let ended = tokio::select! {
            () = take_steps(&app, lease) => return Ok(()),
            () = hold::until_held(&app, run) => return Ok(()),
            verdict = watch::until_abandoned(&app, run) => abandon(&app, lease, verdict).await,
        };
        if let Err(error) = ended {
            tracing::warn!(%run, "{error}");
        }
    }
}

async fn load_leased(app: &App, lease: Leased) -> Result<StoredRun> {
    Ok(StoredRun { fence: Some(lease.fence), ..run::load(&app.db, lease.run).await? })
}

async fn take_steps(app: &Arc<App>, lease: Leased) {
    let subject = run::subject(&lease.run.0);
    let mut backoff = MIN_BACKOFF;
    // An earlier driver may have reported a failure.
    let mut may_be_reported = true;
    loop {
        let error = match take_step(app, lease).await {
            Err(error) => error,
            Ok(has_more) => {
                if std::mem::take(&mut may_be_reported) {
                    failures::clear(&app.db, JOB, &subject).await;
                }
                backoff = MIN_BACKOFF;
                match has_more {
                    true => continue,
                    false => return,
                }
            }
        };
        tracing::debug!(run = %lease.run, "trying again: {error}");
        if matches!(error.retry(), Retry::WhenStoreIsMended | Retry::WhenFaultIsMended) {
            failures::report(&app.db, JOB, &subject, &error).await;
            may_be_reported = true;
        }
        let was_stopped =
            run::load(&app.db, lease.run).await.is_ok_and(|it| it.attempt.stop.is_some());
        let is_newly_stopped = |run: &StoredRun| !was_stopped && run.attempt.stop.is_some();
        if run::wait(app, lease.run, backoff, is_newly_stopped).await.is_err() {
            sleep(backoff).await;
        }
        // Room may come at any moment, and the queue is held up until this run has taken the room.
        let is_waiting = matches!(error.retry(), Retry::WhenUnblocked | Retry::WhenHostIsBack);
        let longest = if is_waiting { 4 * MIN_BACKOFF } else { MAX_BACKOFF };
        backoff = (backoff * 2).min(longest);
    }
}

/// Returns whether there was a step to take.
async fn take_step(app: &Arc<App>, lease: Leased) -> Result<bool> {
    // A run may be purged as soon as it has ended.
    let Some(run) = unless_missing(load_leased(app, lease).await)? else { return Ok(false) };
    let Some(step) = next_step(&run) else { return Ok(false) };
    let error = match perform(app, &run, step).await {
        Ok(Ok(())) => return Ok(true),
        Ok(Err(verdict)) => return abort(app, &run, verdict).await.map(|()| true),
        Err(error) => error,
    };
    match error.retry() {
        Retry::Never => {
            return abort(app, &run, (RunOutcome::Failed, error.to_string())).await.map(|()| true);
        }
        Retry::WhenUnblocked | Retry::WhenHostIsBack | Retry::WhenStoreIsMended => {
            run.note_wait(&app.db, error.to_string()).await?;
        }
        Retry::Soon | Retry::WhenFaultIsMended => {}
    }
    Err(error)
}

/// Takes one step. A verdict says that the run cannot go on.
async fn perform(app: &Arc<App>, run: &StoredRun, step: Step) -> Result<Result<(), Verdict>> {
    let work = work_of(app, run, step);
    match step {
        Step::Clone
        | Step::InstallDependencies
        | Step::ReadBase
        | Step::SetUp
        | Step::AwaitSnapshot(_) => watch::unless_cut_off(app, run, run.session()?, work).await,
        _ => work.await.map(Ok),
    }
}

/// Each step stores its own event, since some steps must do so in one transaction with a session's change.
/// The futures are boxed, because together they are too large for a thread's stack.
fn work_of<'a>(app: &'a Arc<App>, run: &'a StoredRun, step: Step) -> BoxFuture<'a, Result<()>> {
    match step {
        Step::Install => prepare::install(app, run).boxed(),
        Step::Clone => prepare::clone(app, run).boxed(),
        Step::InstallDependencies => install::advance(app, run).boxed(),
        Step::ReadBase => prepare::read_base(app, run).boxed(),
        Step::SetUp => prepare::set_up(app, run).boxed(),
        Step::OrderSnapshot => prepare::order_snapshot(app, run).boxed(),
        Step::AwaitSnapshot(snapshot) => prepare::await_snapshot(app, run, snapshot).boxed(),
        Step::CatchUp => forge::catch_up(app, run).boxed(),
        Step::Work => agent::work(app, run).boxed(),
        Step::AwaitProvider => outage::wait(app, run).boxed(),
        Step::Conclude => agent::conclude(app, run).boxed(),
        Step::Save => save::save_at_end(app, run).boxed(),
        Step::KeepArtifacts => artifacts::keep_agents(app, run).boxed(),
        Step::Rest => agent::pause_session(app, run).boxed(),
        Step::Rescue => save::rescue(app, run).boxed(),
        Step::Inspect => check::inspect(app, run).boxed(),
        Step::Check(subject) => check::run(app, run, subject).boxed(),
        Step::DismissHelper(session) => helper::dismiss(app, run, session).boxed(),
        Step::Retry => retry::begin(app, run).boxed(),
        Step::Publish => forge::publish(app, run).boxed(),
        Step::End => end(app, run).boxed(),
    }
}

async fn end(app: &App, run: &StoredRun) -> Result<()> {
    tokio::try_join!(watch::await_events(app, run), record::checks(app, run))?;
    run.store(app, Event::Judged).await
}

/// Ends a run that cannot go on. Before the agent has started there is no work to keep, so the session is
/// deleted: its name is wanted for the next try.
async fn abort(app: &App, run: &StoredRun, mut verdict: Verdict) -> Result<()> {
    let unused = run.session.filter(|_| run.progress.base_commit.is_none());
    if let Some(session) = unused {
        let stored = sessions::load(&app.db, session).await?;
        verdict = watch::cutoff(run, &stored).unwrap_or(verdict);
        // The usual advice, to start or rescue the session, does not hold for one that is being deleted.
        if let (SessionState::Failed, Some(why)) = (stored.session.state, &stored.session.detail) {
            verdict.1 = format!("its session failed: {why}");
        }
        verdict.1 += &watch::denials(app, run, session).await?;
        verdict.1 = remedies::for_next_run(app, run, session, &verdict.1).await?;
    }
    let mut locked = run.lock(&app.db).await?;
    if let Some(session) = unused {
        lifecycle::halt_within(&mut locked.tx, ACTOR, session, Goal::Deleted).await?;
    }
    let save_error = is_unsaved(run).then(|| verdict.1.clone());
    locked.apply(Event::Aborted { verdict, save_error }).await?;
    locked.commit().await
}

/// Ends a run whose host stays away. What was last saved is all that there is, until the host is back.
async fn abandon(app: &App, lease: Leased, verdict: Verdict) -> Result<()> {
    let run = load_leased(app, lease).await?;
    let save_error = is_unsaved(&run).then(|| "its host is offline".to_owned());
    run.store(app, Event::Aborted { verdict, save_error }).await
}

fn is_unsaved(run: &StoredRun) -> bool {
    matches!(run.state, RunState::Running | RunState::Saving)
}
