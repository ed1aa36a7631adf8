//! What a server knows to be wrong with itself.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Diagnostics {
    /// Why a test object could not be written just now.
    pub object_store_error: Option<String>,
    /// Each background job of the server that answers.
    pub jobs: Vec<JobHealth>,
    /// The oldest 100 failures.
    pub job_failures: Vec<JobFailure>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct JobHealth {
    pub job: String,
    /// Null if the job has had no success since the server started.
    pub last_success_at: Option<DateTime<Utc>>,
    /// A success should have come by now, so the job is stuck or keeps failing.
    pub is_overdue: bool,
}

/// Something that a background job could not do. The job tries again, and goes on with the rest.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct JobFailure {
    pub job: String,
    /// The row that failed, such as `session ID`. Null if the job failed as a whole.
    pub subject: Option<String>,
    pub error: String,
    pub attempts: i32,
    pub first_failed_at: DateTime<Utc>,
    pub last_failed_at: DateTime<Utc>,
}
