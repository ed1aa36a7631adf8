//! The machines that run sessions, and what they know that a restored database does not.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{HostId, Name, Resources, SessionId};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(value_type = BTreeMap<String, String>)]
pub struct Labels(pub BTreeMap<Name, Name>);

impl Labels {
    pub fn include(&self, wanted: &Self) -> bool {
        wanted.0.iter().all(|(key, value)| self.0.get(key) == Some(value))
    }
}

impl std::fmt::Display for Labels {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let pairs: Vec<String> =
            self.0.iter().map(|(key, value)| format!("{key}={value}")).collect();
        f.write_str(&pairs.join(" "))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Host {
    pub id: HostId,
    pub name: String,
    pub online: bool,
    /// The host gets no new sessions, and those that it has are moved away.
    pub draining: bool,
    pub revoked: bool,
    /// The host cannot enforce all that this server asks. It keeps its sessions, and gets no new
    /// ones.
    #[serde(default)]
    pub needs_upgrade: bool,
    /// What the host cannot enforce.
    #[serde(default)]
    pub missing_capabilities: Vec<String>,
    pub last_seen: Option<DateTime<Utc>>,
    pub version: String,
    pub vmm: String,
    pub labels: Labels,
    pub capacity: Resources,
    pub used: Resources,
    pub sessions: i64,
    /// Snapshots, templates and volumes that would be lost with the host.
    pub sole_copies: i64,
}

/// The host chooses its id and secret, and saves them first, so that enrolment can be repeated
/// when the answer is lost.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct EnrolHost {
    pub id: HostId,
    pub name: Name,
    pub secret: String,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Drain {
    pub draining: bool,
}

/// What waits for an admin after the database has been restored from a backup.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Restoration {
    /// The oldest 1,000 sessions.
    pub sessions: Vec<HeldSession>,
    pub keys: RestoredKeys,
}

/// A session that is paused, with no egress, until it is adopted or deleted.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct HeldSession {
    pub id: SessionId,
    pub name: String,
    pub team: String,
    pub host: String,
    pub reason: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct RestoredKeys {
    /// The users whose API keys, SSH keys and OIDC sign-ins came from the backup.
    pub users: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Adopt {
    /// For a session that the backup did not have. By default it stays in the team that it was in.
    pub team: Option<Name>,
}
