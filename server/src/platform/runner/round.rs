//! One round of a job, which works through *subjects*, such as `session ID`. A subject that fails is set
//! aside and tried again after a pause, while the job goes on with the rest.

use std::{
    collections::HashMap,
    panic::AssertUnwindSafe,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio_util::task::AbortOnDropHandle;

use super::{failures, failures::Attempt, job::Job};
use crate::{
    error::{Error, Result},
    platform::{app::App, clock, leases::Fence},
};

#[derive(Clone)]
pub struct Round {
    pub app: Arc<App>,
    pub job: Job,
    /// The job's tasks, by subject. Tasks outlast the round that started them.
    tasks: Arc<Mutex<HashMap<String, AbortOnDropHandle<()>>>>,
    /// The last round had no subjects, and has cleared all earlier failures.
    is_idle: Arc<AtomicBool>,
}

impl Round {
    pub(super) fn new(app: Arc<App>, job: Job) -> Self {
        Self { app, job, tasks: Arc::default(), is_idle: Arc::default() }
    }

    /// Works through `rows` in turn. For work that is quick, and that two servers may do at once.
    pub async fn each<T, F: Future<Output = Result<()>>>(
        &self,
        rows: Vec<T>,
        subject_of: impl Fn(&T) -> String,
        work: impl Fn(T) -> F,
    ) -> Result<()> {
        for (row, attempt) in self.due(rows, subject_of).await? {
            attempt.finish(&self.app.db, &guarded(None, work(row)).await).await;
        }
        Ok(())
    }

    /// Works on each of `rows` in a task of its own, under the lease that is named after its subject.
    pub async fn spawn_each<T: Send + 'static, F: Future<Output = Result<()>> + Send + 'static>(
        &self,
        rows: Vec<T>,
        subject_of: impl Fn(&T) -> String,
        work: fn(Arc<App>, T, Fence) -> F,
    ) -> Result<()> {
        for (row, attempt) in self.due(rows, subject_of).await? {
            let subject = attempt.subject.clone();
            let leased = self.leased(subject.clone(), row, work);
            let db = self.app.db.clone();
            self.start_task(subject, async move {
                // Without the lease, the outcome is another server's to report.
                if let Some(outcome) = leased.await.transpose() {
                    attempt.finish(&db, &outcome).await;
                }
            });
        }
        Ok(())
    }

    /// Like [`Self::spawn_each`], for one subject whose work reports and retries its own failures.
    pub fn spawn<T: Send + 'static, F: Future<Output = Result<()>> + Send + 'static>(
        &self,
        subject: String,
        row: T,
        work: fn(Arc<App>, T, Fence) -> F,
    ) {
        let leased = self.leased(subject.clone(), row, work);
        let job = self.job.name;
        let db = self.app.db.clone();
        self.start_task(subject.clone(), async move {
            if let Err(error) = leased.await {
                failures::report(&db, job, &subject, &error).await;
            }
        });
    }

    async fn due<T>(
        &self,
        rows: Vec<T>,
        subject_of: impl Fn(&T) -> String,
    ) -> Result<Vec<(T, Attempt)>> {
        let is_idle = rows.is_empty() && self.all_tasks().is_empty();
        if is_idle && self.is_idle.load(Relaxed) {
            return Ok(Vec::new());
        }
        let due = failures::due(&self.app.db, self.job.name, rows, subject_of).await?;
        self.is_idle.store(is_idle, Relaxed);
        Ok(due)
    }

    /// The tasks that have not finished.
    fn all_tasks(&self) -> MutexGuard<'_, HashMap<String, AbortOnDropHandle<()>>> {
        let mut tasks = self.tasks.lock().unwrap_or_else(PoisonError::into_inner);
        tasks.retain(|_, task| !task.is_finished());
        tasks
    }

    /// Does `work` under a lease. Gives `None` if the lease is held already.
    fn leased<T: Send + 'static, F: Future<Output = Result<()>> + Send + 'static>(
        &self,
        lease: String,
        row: T,
        work: fn(Arc<App>, T, Fence) -> F,
    ) -> BoxFuture<'static, Result<Option<()>>> {
        let app = self.app.clone();
        let deadline = self.job.task_deadline;
        Box::pin(async move {
            let Some(lease) = app.leases.take(&lease).await? else { return Ok(None) };
            let work = guarded(deadline, work(app, row, lease.fence).boxed());
            lease.hold(work).await.map(Some)
        })
    }

    /// Does nothing if the subject has a task, or the job has reached its limit of tasks. A later round
    /// tries again.
    fn start_task(&self, subject: String, task: impl Future<Output = ()> + Send + 'static) {
        let mut tasks = self.all_tasks();
        if tasks.len() < self.job.max_tasks {
            tasks.entry(subject).or_insert_with(|| AbortOnDropHandle::new(tokio::spawn(task)));
        }
    }
}

/// Turns a panic, or the passing of `deadline`, into an error.
pub(super) async fn guarded(
    deadline: Option<Duration>,
    work: impl Future<Output = Result<()>>,
) -> Result<()> {
    let work = AssertUnwindSafe(work).catch_unwind();
    let outcome = match deadline {
        None => work.await,
        Some(deadline) => clock::timeout(deadline, work).await.ok_or_else(|| {
            Error::internal(format!("the job did not end within {} s", deadline.as_secs()))
        })?,
    };
    outcome.unwrap_or_else(|_| Err(Error::internal("the job panicked")))
}

#[cfg(test)]
mod tests {
    use std::{future::pending, pin::pin};

    use super::*;

    #[tokio::test]
    async fn work_that_panics_or_overruns_its_deadline_fails_with_the_cause() {
        let panicked = guarded(None, async { panic!("on purpose") }).await.unwrap_err();
        assert_eq!(panicked.cause(), "the job panicked");

        let mut stuck = pin!(guarded(Some(Duration::from_secs(60)), pending()));
        assert!(stuck.as_mut().now_or_never().is_none());
        clock::advance(Duration::from_secs(60));
        assert_eq!(stuck.await.unwrap_err().cause(), "the job did not end within 60 s");
    }
}
