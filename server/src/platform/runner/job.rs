//! What a background job is.

use std::time::Duration;

use crate::platform::changes::Change;

/// A job's name, when the job runs, and its limits.
#[derive(Clone, Copy)]
pub struct Job {
    pub name: &'static str,
    pub(super) period: Duration,
    pub(super) wakes_on: fn(Change) -> bool,
    pub(super) may_rest: bool,
    pub(super) deadline: Duration,
    pub(super) max_tasks: usize,
    pub(super) task_deadline: Option<Duration>,
}

impl Job {
    /// A job that has a round every two seconds, and a minute for each round.
    pub fn new(name: &'static str) -> Self {
        Self {
            name,
            period: Duration::from_secs(2),
            wakes_on: |_| false,
            may_rest: false,
            deadline: Duration::from_secs(60),
            max_tasks: 0,
            task_deadline: None,
        }
    }

    /// Like [`Self::new`], for a job whose work comes of changes, or can be half a minute late. While nothing at all
    /// changes, such a job has a round only that often.
    pub fn unhurried(name: &'static str) -> Self {
        Self { may_rest: true, ..Self::new(name) }
    }

    /// Sets the pause between rounds.
    pub fn every(self, period: Duration) -> Self {
        Self { period, ..self }
    }

    /// Sets the changes that end the pause early.
    pub fn woken_by(self, wakes_on: fn(Change) -> bool) -> Self {
        Self { wakes_on, ..self }
    }

    /// Sets a round's deadline. A round that takes longer is dropped, and counts as failed.
    pub fn within(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// Lets rounds start tasks, up to `max_tasks` at once. Only work that has a deadline of its own may
    /// pass `None` as `task_deadline`.
    pub fn with_tasks(self, max_tasks: usize, task_deadline: Option<Duration>) -> Self {
        Self { max_tasks, task_deadline, ..self }
    }
}
