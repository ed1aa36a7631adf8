//! What background jobs could not do, for `paddock doctor` to show: the `job_failures` table.
//!
//! Recording never fails a job, so the functions that record only log their own errors.

use std::collections::HashMap;

use paddock_protocol::{api::JobFailure, text::printable};
use sqlx::PgPool;

use crate::error::{Error, Result};

/// The subject of a failure that belongs to no single row.
pub const WHOLE_JOB: &str = "";
/// The pause before a subject is tried again doubles from two seconds up to this limit.
const MAX_PAUSE_SECONDS: f64 = 30.0;
/// A failure that no job repeats or clears is dropped after this long. Every job retries sooner.
const LIFETIME_HOURS: i32 = 6;
const MAX_ERROR_CHARS: i32 = 1000;
const MAX_LISTED: i64 = 100;

/// One try of a job at one subject.
#[must_use]
pub struct Attempt {
    job: &'static str,
    pub subject: String,
    has_failed_before: bool,
}

impl Attempt {
    pub async fn finish<T>(self, db: &PgPool, outcome: &Result<T>) {
        if outcome.is_err() || self.has_failed_before {
            record(db, self.job, &self.subject, outcome).await;
        }
    }
}

/// Takes all the rows that `job` has to work on, and returns the rows that are not set aside. Failures of
/// any other subjects are cleared, since the job has nothing more to do for those subjects.
pub async fn due<T>(
    db: &PgPool,
    job: &'static str,
    rows: Vec<T>,
    subject_of: impl Fn(&T) -> String,
) -> Result<Vec<(T, Attempt)>> {
    let subjects: Vec<String> = rows.iter().map(subject_of).collect();
    let failures = sqlx::query!(
        r#"with settled as (delete from job_failures where job = $1 and subject <> '' and subject <> all($2))
           select subject, last_failed_at + make_interval(secs => least(2 ^ least(attempts, 16), $3)) > now() as "is_set_aside!"
           from job_failures where job = $1"#,
        job,
        &subjects,
        MAX_PAUSE_SECONDS,
    );
    let failures = failures.fetch_all(db).await?;
    let is_set_aside: HashMap<String, bool> =
        failures.into_iter().map(|row| (row.subject, row.is_set_aside)).collect();
    let mut due = Vec::new();
    for (row, subject) in rows.into_iter().zip(subjects) {
        let earlier = is_set_aside.get(&subject);
        if earlier != Some(&true) {
            let has_failed_before = earlier.is_some();
            due.push((row, Attempt { job, subject, has_failed_before }));
        }
    }
    Ok(due)
}

/// Reports an error, or clears the earlier error after a success.
pub async fn record<T>(db: &PgPool, job: &str, subject: &str, outcome: &Result<T>) {
    match outcome {
        Ok(_) => clear(db, job, subject).await,
        Err(error) => report(db, job, subject, error).await,
    }
}

pub async fn report(db: &PgPool, job: &str, subject: &str, error: &Error) {
    tracing::warn!(job, subject, "{}", error.cause());
    if error.is_database_away() {
        return;
    }
    let saved = sqlx::query!(
        "insert into job_failures (job, subject, error) values ($1, $2, left($3, $4))
         on conflict (job, subject) do update
         set error = excluded.error, attempts = job_failures.attempts + 1, last_failed_at = now()",
        job,
        subject,
        printable(error.cause()),
        MAX_ERROR_CHARS,
    );
    if let Err(error) = saved.execute(db).await {
        tracing::warn!(job, subject, "cannot record a failure: {error}");
    }
}

pub async fn clear(db: &PgPool, job: &str, subject: &str) {
    let cleared =
        sqlx::query!("delete from job_failures where (job, subject) = ($1, $2)", job, subject);
    if let Err(error) = cleared.execute(db).await {
        tracing::warn!(job, subject, "cannot clear a failure: {error}");
    }
}

pub async fn prune(db: &PgPool) -> Result<()> {
    let stale = sqlx::query!(
        "delete from job_failures where last_failed_at < now() - make_interval(hours => $1)",
        LIFETIME_HOURS
    );
    Ok(stale.execute(db).await.map(drop)?)
}

/// Lists the oldest failures.
pub async fn list(db: &PgPool) -> Result<Vec<JobFailure>> {
    let failures = sqlx::query_as!(
        JobFailure,
        "select job, nullif(subject, '') as subject, error, attempts, first_failed_at, last_failed_at
         from job_failures order by first_failed_at limit $1",
        MAX_LISTED
    );
    Ok(failures.fetch_all(db).await?)
}
