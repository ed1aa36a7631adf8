//! What has happened to a session, as far as files and processes do not show it.

use std::collections::VecDeque;

use chrono::{DateTime, Utc};
use paddock_protocol::{
    Mebibytes,
    host_link::{Desired, Orders, Outcome},
    run::Cutoff,
};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// Far more than the server has pending at once.
const REMEMBERED_OUTCOMES: usize = 64;

#[derive(Default, Serialize, Deserialize)]
pub struct Facts {
    pub has_run: bool,
    pub failure: Option<Failure>,
    pub hold: Option<Hold>,
    /// The last limit that a run passed, with the prefix of that attempt's jobs.
    pub last_cutoff: Option<(String, Cutoff)>,
    /// The earlier record was lost, and with it any hold. The next intent that is whole gets a new
    /// hold.
    ///
    /// 0.1.0 did not write this field.
    #[serde(default)]
    pub is_lost: bool,
    /// The [`Orders::wake`] under which the session's ledger was last found whole.
    pub ledger_wake: Option<i64>,
    /// What the session took of the store when it last came to rest, if its run had ended.
    #[serde(skip)]
    pub disk_used: Option<Mebibytes>,
    /// Finished operations, which are never done again, however often they are ordered.
    outcomes: VecDeque<Outcome>,
}

#[derive(Serialize, Deserialize)]
pub struct Failure {
    /// The failure stands until [`Orders::wake`] differs from this value.
    pub wake: i64,
    pub reason: String,
}

/// A pause that the host has decided on.
#[derive(Clone, Serialize, Deserialize)]
pub struct Hold {
    /// The hold lasts until [`Orders::wake`] differs from this value.
    pub wake: i64,
    pub reason: String,
    /// The hold is for idleness, so a login may end the hold.
    pub is_idle: bool,
    /// Set if the hold is a run's sleep, until a question is answered. Such a hold counts as idleness.
    pub asleep_since: Option<DateTime<Utc>>,
}

impl Facts {
    /// With no record to say otherwise, a disk that exists may hold work.
    pub fn lost() -> Self {
        Self { has_run: true, is_lost: true, ..Self::default() }
    }

    pub fn hold(&self, orders: &Orders) -> Option<&Hold> {
        self.hold.as_ref().filter(|hold| hold.wake == orders.wake)
    }

    pub fn failure(&self, orders: &Orders) -> Option<&str> {
        let current = self.failure.as_ref().filter(|failure| failure.wake == orders.wake);
        current.map(|failure| failure.reason.as_str())
    }

    pub fn cutoff(&self, desired: &Desired) -> Option<Cutoff> {
        let (jobs, cutoff) = self.last_cutoff.as_ref()?;
        (*jobs == desired.spec.run.as_ref()?.jobs).then_some(*cutoff)
    }

    pub fn is_done(&self, operation: Uuid) -> bool {
        self.outcomes.iter().any(|outcome| outcome.operation == operation)
    }

    pub fn finish(&mut self, operation: Uuid, error: Option<String>) {
        if self.outcomes.len() == REMEMBERED_OUTCOMES {
            self.outcomes.pop_front();
        }
        self.outcomes.push_back(Outcome { operation, error });
    }

    /// The outcomes that the server is still waiting for.
    pub fn outcomes_of(&self, orders: &Orders) -> Vec<Outcome> {
        let is_ordered = |outcome: &&Outcome| {
            orders.restore.is_some_and(|restore| restore.operation == outcome.operation)
                || orders.snapshots.iter().any(|capture| capture.snapshot.0 == outcome.operation)
        };
        self.outcomes.iter().filter(is_ordered).cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_releases_record_is_read_and_an_empty_one_is_damage() {
        let first_release =
            r#"{"has_run":true,"failure":null,"hold":null,"last_cutoff":null,"outcomes":[]}"#;
        let facts: Facts = serde_json::from_str(first_release).unwrap();
        assert!(facts.has_run && !facts.is_lost);
        assert!(serde_json::from_str::<Facts>("{}").is_err());
    }
}
