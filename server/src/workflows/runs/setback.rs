//! What an error means for the step of a run that met it.

use super::run::StoredRun;
use crate::error::{Error, Result};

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

pub fn of(error: &Error) -> Setback {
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
        Err(error) if of(&error) == Setback::Permanent || error.code() == "session_unreachable" => {
            Ok(Err(error.to_string()))
        }
        result => result.map(Ok),
    }
}

/// Like [`unless_retriable`]. But whoever has cancelled or reopened a run is waiting for an answer, so
/// such a run does not wait for the object store. Nor does a cancelled one wait for room, just for its diff.
pub fn unless_worth_waiting<T>(run: &StoredRun, result: Result<T>) -> Result<Result<T, String>> {
    let is_cancelled = run.attempt.stop.is_some();
    let gives_up = |error: &Error| match of(error) {
        Setback::StoreFull => is_cancelled || run.attempt.reopening.is_some(),
        Setback::Wait => is_cancelled && error.is_refusal(),
        Setback::Transient | Setback::Permanent => false,
    };
    match result {
        Err(error) if gives_up(&error) => Ok(Err(error.to_string())),
        result => unless_retriable(result),
    }
}
