//! The machines that run sessions, and what they know that a restored database does not.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{HostId, Mebibytes, Name, Resources, SessionId, SnapshotId};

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
    /// The host's kernel and CPU. Empty if its release does not say.
    #[serde(default)]
    pub machine: String,
    pub labels: Labels,
    pub capacity: Resources,
    /// Disks and volumes count at their stated size, and snapshots for what they really take.
    pub used: Resources,
    /// Null until the host has measured its store.
    pub store: Option<StoreUsage>,
    pub sessions: i64,
    /// Snapshots, templates and volumes that would be lost with the host.
    pub sole_copies: i64,
}

/// What really takes the room in a host's store. A block that files share is counted once.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct StoreUsage {
    #[serde(rename = "size_mib")]
    pub size: Mebibytes,
    #[serde(rename = "free_mib")]
    pub free: Mebibytes,
    /// Sessions' disks.
    #[serde(rename = "sessions_mib")]
    pub sessions: Mebibytes,
    /// What only snapshots, built templates and the memory of paused sessions hold.
    #[serde(rename = "snapshots_mib")]
    pub snapshots: Mebibytes,
    #[serde(rename = "volumes_mib")]
    pub volumes: Mebibytes,
    /// Built-in images and booted templates, which the host clears by itself.
    #[serde(rename = "caches_mib")]
    pub caches: Mebibytes,
    /// The 20 snapshots and layers of templates that take the most.
    pub largest_snapshots: Vec<SnapshotUsage>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct SnapshotUsage {
    pub id: SnapshotId,
    /// The blocks that no session, cache or older snapshot has.
    #[serde(rename = "size_mib")]
    pub size: Mebibytes,
}

impl StoreUsage {
    pub fn parts(&self) -> [(&'static str, Mebibytes); 5] {
        [
            ("sessions", self.sessions),
            ("snapshots", self.snapshots),
            ("volumes", self.volumes),
            ("caches", self.caches),
            ("free", self.free),
        ]
    }
}

/// An object, or a host's snapshot or volume, that the database does not know.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Orphan {
    /// An object's key, `hosts/HOST/snapshots/ID` or `hosts/HOST/volumes/ID`.
    pub name: String,
    /// With any blocks that a host's file shares with others.
    pub bytes: u64,
    pub modified_at: DateTime<Utc>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Orphans {
    /// The oldest 1,000.
    pub items: Vec<Orphan>,
    /// How many there are in all.
    pub count: u64,
    pub bytes: u64,
    /// The hosts that did not list their files, whose orphans are therefore left out.
    pub silent_hosts: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RemoveOrphans {
    pub names: Vec<String>,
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
