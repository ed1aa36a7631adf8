//! What a host is told of a session's quota of events, and how both ends count against that quota.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use crate::event::Detail;

/// A quota lasts for one day in UTC. Each `until` is the end of such a day, so a host needs no
/// server to lift it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EventQuota {
    /// The host slows a session whose traffic has caused this much, by the host's own count.
    pub bytes_per_day: u64,
    /// The server's count of the session's traffic is past the quota. That count outlasts a VM, and
    /// covers the team.
    pub slowed_until: Option<DateTime<Utc>>,
    /// The server drops the guest's claims.
    pub claims_dropped_until: Option<DateTime<Utc>>,
}

impl EventQuota {
    /// An allowance for an event's row and index entries in Postgres, without its detail.
    pub const ROW_BYTES: u64 = 512;

    /// What an event counts as, in bytes. A guest chooses the length of many events.
    pub fn cost(detail: &Detail) -> u64 {
        Self::ROW_BYTES + serde_json::to_vec(detail).map_or(0, |json| json.len() as u64)
    }

    pub fn slows_at(&self, now: DateTime<Utc>) -> bool {
        self.slowed_until.is_some_and(|until| now < until)
    }

    pub fn drops_claims_at(&self, now: DateTime<Utc>) -> bool {
        self.claims_dropped_until.is_some_and(|until| now < until)
    }
}
