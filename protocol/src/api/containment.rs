//! Quarantines and blocks.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Name, policy::Rule};

/// How much say someone has over a team's sessions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Rank {
    Member,
    Owner,
    Admin,
}

/// What to put in quarantine, or to release. Give one of `session`, `user`, `team` and `all`, or `user` with `team`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ChangeQuarantine {
    /// A name, `name.team`, or an id.
    pub session: Option<String>,
    pub user: Option<Name>,
    pub team: Option<Name>,
    pub all: bool,
    /// Shown to whoever runs into the quarantine, and kept in the trail.
    pub reason: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Quarantine {
    /// With no `session`, `user` or `team`, the quarantine covers everything.
    pub session: Option<String>,
    pub user: Option<String>,
    pub team: Option<String>,
    pub actor: String,
    /// The least rank that may lift the quarantine.
    pub rank: Rank,
    pub reason: Option<String>,
    pub created_at: DateTime<Utc>,
    /// How many sessions the quarantine covers.
    pub sessions: i64,
    /// The hosts that have not yet said that all of those sessions are paused.
    pub unconfirmed_hosts: Vec<String>,
}

/// What came of lifting a quarantine.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Release {
    /// For each quarantine that is lifted, who had added it and why. Each rank may have added one.
    pub lifted: Vec<String>,
    /// How many sessions are waking again.
    pub woken: u64,
    /// How many sessions another quarantine still covers.
    pub still_quarantined: u64,
    /// For each session that wakes later, what the session waits for.
    pub waiting: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CopyEvidence {
    /// The copy's name. Generated when absent.
    pub name: Option<Name>,
    /// Run none of the session's programs: boot `base`, with a copy of the disk at `/rescue`.
    pub disk_only: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ChangeBlock {
    pub rule: Rule,
    pub reason: Option<String>,
}

/// A destination that nothing in the installation may reach.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Block {
    pub rule: String,
    pub actor: String,
    pub reason: Option<String>,
    pub created_at: DateTime<Utc>,
}
