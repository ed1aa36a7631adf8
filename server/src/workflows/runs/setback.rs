//! Errors that a step turns into part of a run's report, instead of trying again.

use super::run::StoredRun;
use crate::error::{Error, ErrorKind, GuestError, Result, Retry};

/// For a step that can do without its VM. Turns a permanent error into its text, and passes on any other
/// error.
pub fn unless_retriable<T>(result: Result<T>) -> Result<Result<T, String>> {
    match result {
        Err(error)
            if error.retry() == Retry::Never
                || matches!(error.kind(), ErrorKind::Guest(GuestError::Unreachable { .. })) =>
        {
            Ok(Err(error.to_string()))
        }
        result => result.map(Ok),
    }
}

/// Like [`unless_retriable`]. But whoever has cancelled or reopened a run is waiting for an answer, so
/// such a run does not wait for the object store. Nor does a cancelled run wait for room, just for its diff.
pub fn unless_worth_waiting<T>(run: &StoredRun, result: Result<T>) -> Result<Result<T, String>> {
    let is_cancelled = run.attempt.stop.is_some();
    let gives_up = |error: &Error| match error.retry() {
        Retry::WhenStoreIsMended => is_cancelled || run.attempt.reopening.is_some(),
        Retry::WhenUnblocked => is_cancelled,
        Retry::Never | Retry::Soon | Retry::WhenHostIsBack | Retry::WhenFaultIsMended => false,
    };
    match result {
        Err(error) if gives_up(&error) => Ok(Err(error.to_string())),
        result => unless_retriable(result),
    }
}
