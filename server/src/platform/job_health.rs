//! How each background job of this server is doing, for `paddock doctor`.

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use chrono::{DateTime, Utc};
use paddock_protocol::api::JobHealth;

use super::clock;

#[derive(Default)]
pub struct JobBoard(Mutex<BTreeMap<&'static str, Entry>>);

struct Entry {
    last_success_at: Option<DateTime<Utc>>,
    overdue_at: DateTime<Utc>,
}

impl JobBoard {
    /// Notes that a job has started, or has had a success, and how soon its next success is due.
    pub fn note(
        &self,
        job: &'static str,
        last_success_at: Option<DateTime<Utc>>,
        due_in: Duration,
    ) {
        self.entries().insert(job, Entry { last_success_at, overdue_at: clock::now() + due_in });
    }

    pub fn list(&self) -> Vec<JobHealth> {
        let describe = |(job, entry): (&&str, &Entry)| JobHealth {
            job: job.to_string(),
            last_success_at: entry.last_success_at,
            is_overdue: entry.overdue_at < clock::now(),
        };
        self.entries().iter().map(describe).collect()
    }

    fn entries(&self) -> MutexGuard<'_, BTreeMap<&'static str, Entry>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
