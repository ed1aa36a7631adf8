//! How the API reports an error.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::wire::wire_name;

/// An error, as in RFC 9457.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Problem {
    pub title: String,
    pub status: u16,
    /// Stable, for programs.
    #[schema(value_type = String)]
    pub code: ProblemCode,
    /// The cause and the next step, for people.
    pub detail: String,
}

/// The kinds of [`Problem`]. `docs/api.md` gives each one's status and meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProblemCode {
    AboveCeiling,
    /// Only on the E2B routes: the sandbox is in the requested state already.
    Already,
    AlreadyExists,
    AmbiguousName,
    Busy,
    Changed,
    Damaged,
    DatabaseUnavailable,
    DiskFull,
    ExecRefused,
    FileError,
    Forbidden,
    GuestError,
    HostOffline,
    IdempotencyKeyReused,
    InUse,
    Internal,
    InvalidRequest,
    IssueNotAccepted,
    KeyMissing,
    KeyTaken,
    LinkVersion,
    MethodNotAllowed,
    NameTaken,
    NoCapacity,
    NoEffect,
    NoHost,
    NoPreviews,
    NoWork,
    NotAdopted,
    NotBuilt,
    NotContained,
    NotContinuable,
    NotFound,
    NotHeld,
    NotLearned,
    NotRunning,
    NotStopped,
    OverQuota,
    PauseFailed,
    PermissionDenied,
    PullRequestFailed,
    Quarantined,
    QueueFull,
    RestoreFailed,
    SessionUnreachable,
    SnapshotFailed,
    StartFailed,
    StillStopping,
    StoreUnavailable,
    Superseded,
    TimedOut,
    TlsRequired,
    TooManyAttempts,
    Unauthenticated,
    Undelivered,
    Unsupported,
    WouldLoseData,
    /// A code that a newer server sent.
    #[serde(other)]
    Unknown,
}

impl fmt::Display for ProblemCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&wire_name(self))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::from_wire_name;

    #[test]
    fn a_newer_servers_code_is_read_as_unknown() {
        assert_eq!(from_wire_name::<ProblemCode>("telepathy").unwrap(), ProblemCode::Unknown);
    }

    #[test]
    fn every_documented_code_is_known() {
        let page = include_str!("../../../docs/api.md");
        let (_, section) = page.split_once("\n## Errors\n").unwrap();
        let table = section.lines().skip_while(|line| !line.starts_with("|--"));
        let cells = table.map_while(|row| row.split('|').nth(2));
        let codes: Vec<&str> = cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).collect();
        assert!(codes.len() > 40, "{codes:?}");
        for code in codes {
            assert_eq!(from_wire_name::<ProblemCode>(code).unwrap().to_string(), code);
        }
    }
}
