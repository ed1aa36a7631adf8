//! A session's state as people see it, which is derived and stored nowhere. Users write a *goal*, hosts
//! report what they have *observed*, and the *phase* says whether the session is on a host at all.
//!
//! ```text
//!               ┌──────────── start ─────────────┬─────────────────┐
//!               v                                │                 │
//! create ─> starting ─> running ─> stopping ─> stopped           failed <─ from starting or running,
//!               ^          │          ^                                    as the host reports
//!        resume │          v          │
//!            paused <── pausing ──────┘          any state ─> deleting ─> deleted
//! ```
//!
//! A state that ends in -ing lasts from the request until the host reports on that request's generation.
//! A stop may be asked for in any state before `deleting`. A pause that the host cannot carry out leads back
//! to `running`. A session also fails if its host stays away during a start, or if the host is fenced and the
//! session has no snapshot in the object store.

use chrono::{DateTime, TimeDelta, Utc};
use paddock_protocol::{
    api::SessionState,
    host_link::{Goal, Observed},
};
use serde::{Deserialize, Serialize};

use crate::platform::{clock, sql_enum::SqlEnum};

/// Hosts enforce their own deadlines. This limit is for a host that is not there to do so.
const ABSENT_HOST_LIMIT: TimeDelta = TimeDelta::minutes(2);

/// Whether a session is on a host. [`super::archive`] has the diagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Here,
    /// The host keeps the session at rest while its state is uploaded.
    Packing,
    /// The host has been told to remove the session.
    Leaving,
    Archived,
}

/// What a host last said of a session.
pub struct Fact {
    pub state: Observed,
    pub detail: Option<String>,
    /// The host had heard of the last request to run.
    pub knows_wake: bool,
    /// The host had heard of every request.
    pub is_current: bool,
    pub host_absent_since: Option<DateTime<Utc>>,
}

impl SqlEnum for Goal {
    const SQL_TYPE: &str = "session_goal";
}

impl SqlEnum for Observed {
    const SQL_TYPE: &str = "observed_state";
}

impl SqlEnum for Phase {
    const SQL_TYPE: &str = "session_phase";
}

pub fn seal_notice(name: &str) -> String {
    format!(
        "its run has ended, so it has no egress and no secrets. `paddock resume {name}` gives them back"
    )
}

/// The state of a session that is between hosts. `None` where its host's report decides the state.
pub fn derive_between_hosts(
    goal: Goal,
    phase: Phase,
    has_archive: bool,
    fact: &Fact,
) -> Option<(SessionState, Option<String>)> {
    let detail = fact.detail.clone();
    Some(match (goal, phase) {
        (Goal::Deleted, _) | (_, Phase::Here) => return None,
        (_, Phase::Archived) if !has_archive => (SessionState::Failed, detail),
        (Goal::Running, _) => {
            (SessionState::Starting, detail.or(Some("moving to another host".to_owned())))
        }
        (_, Phase::Packing) => return None,
        (Goal::Stopped, _) => (SessionState::Stopped, detail),
        _ => (SessionState::Paused, detail),
    })
}

pub fn derive_state(goal: Goal, fact: Fact) -> (SessionState, Option<String>) {
    use SessionState as State;
    let Fact { detail, host_absent_since, .. } = fact;
    let waiting = host_absent_since.map(|_| "waiting for its host, which is offline".to_owned());
    let is_overdue =
        host_absent_since.is_some_and(|since| clock::now() - since > ABSENT_HOST_LIMIT);
    // A report from before the last request to run says nothing of how that request went.
    let observed = (fact.knows_wake || fact.state == Observed::Deleted).then_some(fact.state);
    match (goal, observed) {
        (_, Some(Observed::Deleted)) => (State::Deleted, None),
        (Goal::Deleted, _) => (State::Deleting, waiting),
        (Goal::Stopped, Some(Observed::Stopped)) => (State::Stopped, None),
        (Goal::Stopped, _) => (State::Stopping, waiting),
        (_, Some(Observed::Failed)) => (State::Failed, detail),
        (_, Some(Observed::Paused)) => (State::Paused, detail),
        // The host could not pause the session, and says why.
        (Goal::Paused, Some(Observed::Running)) if fact.is_current => (State::Running, detail),
        (Goal::Paused, _) | (_, Some(Observed::Pausing)) => (State::Pausing, waiting),
        (_, Some(Observed::Running)) => (State::Running, None),
        _ if is_overdue => {
            (State::Failed, Some("its host went offline before it had started".to_owned()))
        }
        _ => (State::Starting, waiting.or(detail.filter(|_| fact.knows_wake))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_silent_host_fails_a_start_but_not_a_running_session() {
        let state = |observed, minutes| {
            let since = Some(clock::now() - TimeDelta::minutes(minutes));
            let fact = Fact {
                state: observed,
                detail: None,
                knows_wake: true,
                is_current: true,
                host_absent_since: since,
            };
            derive_state(Goal::Running, fact).0
        };
        assert_eq!(state(Observed::Starting, 1), SessionState::Starting);
        assert_eq!(state(Observed::Starting, 3), SessionState::Failed);
        assert_eq!(state(Observed::Running, 999), SessionState::Running);
    }
}
