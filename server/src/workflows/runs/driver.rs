//! Takes one run from step to step: it loads the row, asks [`next_step`], does that, and stores what came
//! of it. The row is read afresh for each step, so the driver needs no memory.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use paddock_protocol::{
    api::{RunOutcome, RunState},
    host_link::Goal,
};
use tokio::time::sleep;

use super::{
    ACTOR, StoredRun,
    lease::Lease,
    machine::{Event, Step, next_step},
    progress::Verdict,
    steps::{agent, check, helper, prepare, save},
    watch,
};
use crate::{
    error::{Error, Result},
    platform::{app::App, job_failures},
    sessions::{self, lifecycle},
};

const JOB: &str = "runs";
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);

/// What an error means for the step that met it.
#[derive(PartialEq)]
pub enum Setback {
    /// There is no room, or a host is away. That is part of a run's life.
    Wait,
    /// The object store takes nothing, which an admin must mend.
    StoreFull,
    Transient,
    /// Trying again will not help.
    Permanent,
}

pub fn setback(error: &Error) -> Setback {
    match error.code() {
        "no_capacity" | "over_quota" | "no_host" | "host_offline" | "not_adopted" => Setback::Wait,
        "store_unavailable" | "disk_full" => Setback::StoreFull,
        _ if error.is_refusal() => Setback::Permanent,
        _ => Setback::Transient,
    }
}

/// For a step that can do without its VM. Turns a permanent error into its text, and passes on any other.
pub fn unless_retriable<T>(result: Result<T>) -> Result<Result<T, String>> {
    match result {
        Err(error)
            if setback(&error) == Setback::Permanent || error.code() == "session_unreachable" =>
        {
            Ok(Err(error.to_string()))
        }
        result => result.map(Ok),
    }
}

/// Like [`unless_retriable`]. But whoever has cancelled or reopened a run is waiting for an answer, so
/// such a run does not wait for the object store. Nor does a cancelled one wait for room, just for its diff.
pub fn unless_worth_waiting<T>(run: &StoredRun, result: Result<T>) -> Result<Result<T, String>> {
    let is_cancelled = run.attempt.stop.is_some();
    let gives_up = |error: &Error| match setback(error) {
        Setback::StoreFull => is_cancelled || run.attempt.reopening.is_some(),
        Setback::Wait => is_cancelled && error.is_refusal(),
        Setback::Transient | Setback::Permanent => false,
    };
    match result {
        Err(error) if gives_up(&error) => Ok(Err(error.to_string())),
        result => unless_retriable(result),
    }
}

pub async fn drive(app: Arc<App>, lease: Lease) {
    loop {
        let ended = tokio::select! {
            () = take_steps(&app, lease) => return,
            verdict = watch::until_abandoned(&app, lease.run) => abandon(&app, lease, verdict).await,
        };
        if let Err(error) = ended {
            tracing::warn!(run = %lease.run, "{error}");
        }
    }
}

/// `None` if the lease has been lost.
async fn load_leased(app: &App, lease: Lease) -> Result<Option<StoredRun>> {
    let run = super::load(&app.db, lease.run).await?;
    if run.fence != lease.fence {
        tracing::info!(run = %lease.run, "its lease has gone to another server");
        return Ok(None);
    }
    Ok(Some(run))
}

async fn take_steps(app: &Arc<App>, lease: Lease) {
    let subject = format!("run {}", lease.run);
    let mut pause = FIRST_PAUSE;
    // An earlier driver may have reported a failure.
    let mut may_be_reported = true;
    loop {
        let error = match take_step(app, lease).await {
            Err(error) => error,
            Ok(has_more) => {
                if std::mem::take(&mut may_be_reported) {
                    job_failures::clear(&app.db, JOB, &subject).await;
                }
                pause = FIRST_PAUSE;
                match has_more {
                    true => continue,
                    false => return,
                }
            }
        };
        tracing::debug!(run = %lease.run, "trying again: {error}");
        if setback(&error) == Setback::StoreFull || error.code() == "internal" {
            job_failures::report(&app.db, JOB, &subject, &error).await;
            may_be_reported = true;
        }
        let was_stopped =
            super::load(&app.db, lease.run).await.is_ok_and(|it| it.attempt.stop.is_some());
        let is_newly_stopped = |run: &StoredRun| !was_stopped && run.attempt.stop.is_some();
        if super::wait(app, lease.run, pause, is_newly_stopped).await.is_err() {
            sleep(pause).await;
        }
        // Room may come at any moment, and the queue is held up until this run has taken it.
        let longest =
            if setback(&error) == Setback::Wait { 4 * FIRST_PAUSE } else { LONGEST_PAUSE };
        pause = (pause * 2).min(longest);
    }
}

/// Returns whether there was a step to take.
async fn take_step(app: &Arc<App>, lease: Lease) -> Result<bool> {
    let Some(run) = load_leased(app, lease).await? else { return Ok(false) };
    let Some(step) = next_step(&run) else { return Ok(false) };
    let error = match perform(app, &run, step).await {
        Ok(Ok(())) => return Ok(true),
        Ok(Err(verdict)) => return abort(app, &run, verdict).await.map(|()| true),
        Err(error) => error,
    };
    match setback(&error) {
        Setback::Permanent => {
            return abort(app, &run, (RunOutcome::Failed, error.to_string())).await.map(|()| true);
        }
        Setback::Wait | Setback::StoreFull => {
            let reason = Some(error.to_string());
            if run.attempt.waiting_for != reason {
                run.update(&app.db, |run| run.attempt.waiting_for = reason).await?;
            }
        }
        Setback::Transient => {}
    }
    Err(error)
}

/// A verdict says that the run cannot go on.
async fn perform(app: &Arc<App>, run: &StoredRun, step: Step) -> Result<Result<(), Verdict>> {
    let work = work_of(app, run, step);
    match step {
        Step::Clone | Step::ReadBase | Step::SetUp | Step::AwaitSnapshot(_) => {
            watch::unless_cut_off(app, run, run.session()?, work).await
        }
        _ => work.await.map(Ok),
    }
}

/// Each step stores its own event, since some must do so in one transaction with a session's change.
/// The futures are boxed, because together they are too large for a thread's stack.
fn work_of<'a>(app: &'a Arc<App>, run: &'a StoredRun, step: Step) -> BoxFuture<'a, Result<()>> {
    match step {
        Step::Install => prepare::install(app, run).boxed(),
        Step::Clone => prepare::clone(app, run).boxed(),
        Step::ReadBase => prepare::read_base(app, run).boxed(),
        Step::SetUp => prepare::set_up(app, run).boxed(),
        Step::OrderSnapshot => prepare::order_snapshot(app, run).boxed(),
        Step::AwaitSnapshot(snapshot) => prepare::await_snapshot(app, run, snapshot).boxed(),
        Step::Work => agent::work(app, run).boxed(),
        Step::Conclude => agent::conclude(app, run).boxed(),
        Step::Save => save::finally(app, run).boxed(),
        Step::Rest => agent::rest(app, run).boxed(),
        Step::Rescue => save::rescue(app, run).boxed(),
        Step::Inspect => check::inspect(app, run).boxed(),
        Step::Check(subject) => check::run(app, run, subject).boxed(),
        Step::DismissHelper(session) => helper::dismiss(app, run, session).boxed(),
        Step::End => end(app, run).boxed(),
    }
}

async fn end(app: &App, run: &StoredRun) -> Result<()> {
    watch::await_events(app, run).await?;
    run.store(app, Event::Judged).await
}

/// Before the agent has started there is no work to keep, and the name is wanted for the next try.
async fn abort(app: &App, run: &StoredRun, mut verdict: Verdict) -> Result<()> {
    let unused = run.session.filter(|_| run.progress.base_commit.is_none());
    if let Some(session) = unused {
        verdict = watch::cutoff(run, &sessions::load(&app.db, session).await?).unwrap_or(verdict);
        verdict.1 += &watch::denials(app, session).await?;
    }
    let mut locked = run.lock(&app.db).await?;
    if let Some(session) = unused {
        lifecycle::halt_within(&mut locked.tx, ACTOR, session, Goal::Deleted).await?;
    }
    let save_error = is_unsaved(run).then(|| verdict.1.clone());
    locked.apply(Event::Aborted { verdict, save_error }).await?;
    locked.commit().await
}

/// What was last saved is all that there is, until the host is back.
async fn abandon(app: &App, lease: Lease, verdict: Verdict) -> Result<()> {
    let Some(run) = load_leased(app, lease).await? else { return Ok(()) };
    let save_error = is_unsaved(&run).then(|| "its host is offline".to_owned());
    run.store(app, Event::Aborted { verdict, save_error }).await
}

fn is_unsaved(run: &StoredRun) -> bool {
    matches!(run.state, RunState::Running | RunState::Saving)
}
