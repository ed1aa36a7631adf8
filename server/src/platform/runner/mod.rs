//! The one runner of background work.
//!
//! A job is a name, a period, a wake-up and an async function that does one [`Round`]. Each job has a task
//! of its own, so no job waits for another. What there is to do follows from the database, so every server
//! runs every job. Long work is a task under a lease, which keeps the servers apart.

pub mod failures;
mod job;
mod round;

use std::{convert::Infallible, sync::Arc, time::Duration};

use chrono::{DateTime, Utc};
use futures_util::{FutureExt, future::BoxFuture};
use tokio::task::JoinSet;

use self::failures::WHOLE_JOB;
pub use self::{job::Job, round::Round};
use super::{app::App, changes::Subscription, clock};
use crate::error::Result;

/// After a round that failed, the next round comes within this time, however long the job's period is.
const RETRY_LIMIT: Duration = Duration::from_secs(60);
/// How often a pause reads the wall clock. A pause ends by the wall clock, which also counts the time that
/// a laptop has slept.
const WALL_CLOCK_CHECK: Duration = Duration::from_secs(10);

/// How long nothing must change before an unhurried job rests, and how long the job then rests.
const REST: Duration = Duration::from_secs(30);

type Work = Box<dyn Fn(Round) -> BoxFuture<'static, Result<()>> + Send + Sync>;

/// Dropping the runner stops its jobs.
pub struct Runner {
    app: Arc<App>,
    jobs: JoinSet<Infallible>,
}

impl Runner {
    pub fn new(app: Arc<App>) -> Self {
        Self { app, jobs: JoinSet::new() }
    }

    pub fn start<F: Future<Output = Result<()>> + Send + 'static>(
        &mut self,
        job: Job,
        work: impl Fn(Round) -> F + Send + Sync + 'static,
    ) {
        let round = Round::new(self.app.clone(), job);
        self.jobs.spawn(repeat(round, Box::new(move |round| work(round).boxed())));
    }
}

async fn repeat(round: Round, work: Work) -> Infallible {
    let app = &round.app;
    let job = round.job;
    let mut changes = app.changes.subscribe(job.wakes_on);
    app.jobs.note(job.name, None, job.period + job.deadline);
    // An earlier server process may have reported a failure.
    let mut is_reported = true;
    loop {
        changes.drain();
        let started_at = clock::now();
        let outcome = round::guarded(Some(job.deadline), work(round.clone())).await;
        app.metrics.count_round(job.name, outcome.is_ok());
        if outcome.is_ok() {
            app.jobs.note(job.name, Some(clock::now()), job.period + job.deadline);
        }
        if outcome.is_err() || is_reported {
            failures::record(&app.db, job.name, WHOLE_JOB, &outcome).await;
        }
        is_reported = outcome.is_err();
        let length = if is_reported { job.period.min(RETRY_LIMIT) } else { job.period };
        pause(length, started_at, &mut changes).await;
        if job.may_rest && !is_reported {
            clock::timeout(REST, app.changes.until_recent(REST)).await;
        }
    }
}

/// A long pause counts from the start of the round before it. The clock may have jumped during that round,
/// which then did the work of an earlier time.
async fn pause(length: Duration, started_at: DateTime<Utc>, changes: &mut Subscription) {
    while clock::timeout(length.min(WALL_CLOCK_CHECK), changes.next()).await.is_none()
        && length > WALL_CLOCK_CHECK
        && (clock::now() - started_at).to_std().is_ok_and(|elapsed| elapsed < length)
    {}
}
