//! Bodies of the HTTP API. Requests refuse unknown fields, so that a typo is not ignored.

mod approvals;
mod audit;
mod containment;
mod diagnostics;
mod environments;
mod files;
mod hosts;
mod installs;
mod listing;
mod people;
mod policies;
mod problem;
mod processes;
mod receipts;
mod run_actions;
mod run_checks;
mod run_results;
mod runs;
mod schedules;
mod spend;
mod templates;
mod volumes;
mod wire;
mod work;

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use self::{
    approvals::*, audit::*, containment::*, diagnostics::*, environments::*, files::*, hosts::*,
    installs::*, listing::*, people::*, policies::*, problem::*, processes::*, receipts::*,
    run_actions::*, run_results::*, runs::*, schedules::*, spend::*, templates::*, volumes::*,
    wire::*, work::*,
};
use crate::{
    DiskRate, Mebibytes, Name, Resources, SessionId, SnapshotId,
    policy::{AskRule, Policy, Preset, RepoRefs, Rule},
};

/// The SSH login under which the gateway runs commands of its own, and enters no session.
pub const CONSOLE_LOGIN: &str = "paddock";

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Page<T> {
    pub items: Vec<T>,
    /// Pass as `cursor` for the next page. Null on the last page.
    pub next_cursor: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum SessionState {
    Starting,
    Running,
    Pausing,
    Paused,
    Stopping,
    Stopped,
    Failed,
    Deleting,
    Deleted,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Session {
    pub id: SessionId,
    pub name: String,
    pub team: String,
    pub owner: String,
    /// Hidden from the team's other members, though not from its owners and auditors.
    pub private: bool,
    pub state: SessionState,
    /// The current step while starting, or the reason for a failure.
    pub detail: Option<String>,
    pub template: String,
    #[serde(flatten)]
    pub size: Resources,
    /// The policy as the session's host enforces it.
    // Not typed, since a newer server may have keys that `Policy` would refuse.
    #[schema(value_type = Policy)]
    pub policy: serde_json::Value,
    /// The named policy that the session follows.
    pub policy_name: Option<String>,
    pub secrets: Vec<String>,
    /// Each value is empty for a caller who may not enter the session.
    pub env: BTreeMap<String, String>,
    pub labels: BTreeMap<String, String>,
    pub volumes: Vec<VolumeMount>,
    pub disk_rate: DiskRate,
    /// The host where the session is, or last was.
    pub host: String,
    /// The session's state is in the object store, and the session wakes on any host that fits.
    pub archived: bool,
    pub host_labels: Labels,
    /// While false, `state` is the last that the host reported.
    pub host_online: bool,
    /// False once the session's trail has a `gap`.
    pub audit_healthy: bool,
    /// The session cannot be woken, entered, copied or deleted. `detail` says who has decided that.
    #[serde(default)]
    pub quarantined: bool,
    /// In an investigator's copy, which has no network: the session that was copied.
    pub evidence_of: Option<SessionId>,
    /// The most that the session and its forks may spend on models. For a run's session, see the run.
    pub budget_usd: Option<f64>,
    pub idle_seconds: Option<u32>,
    pub checkpoint_seconds: Option<u32>,
    /// When the session will be deleted.
    pub expires_at: Option<DateTime<Utc>>,
    pub created_at: DateTime<Utc>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CreateSession {
    /// Generated when absent.
    pub name: Option<Name>,
    /// Needed only by someone in several teams.
    pub team: Option<Name>,
    /// Hide the session from the team's other members.
    pub private: bool,
    pub template: Option<Name>,
    /// A snapshot to start from, as `SESSION:LABEL`, a label or an id. The snapshot gives the team
    /// and the size, but not the policy.
    pub from: Option<String>,
    /// Boot that snapshot's disk, at any size, and do without its memory.
    pub disk_only: bool,
    /// Pause the session after this long with no job running and nobody connected.
    pub idle_seconds: Option<u32>,
    /// Delete the session this long after it was created.
    pub ttl_seconds: Option<u32>,
    /// Take a snapshot this often while the session runs.
    pub checkpoint_seconds: Option<u32>,
    /// How many checkpoints to keep. Defaults to 3.
    pub checkpoints_kept: Option<u32>,
    pub cpus: Option<u32>,
    pub memory_mib: Option<Mebibytes>,
    pub disk_mib: Option<Mebibytes>,
    pub disk_rate: DiskRate,
    pub volumes: Vec<AttachVolume>,
    /// Defaults to the team's default policy.
    pub policy: Option<PolicyChoice>,
    pub secrets: Vec<Name>,
    /// The most that the session and its forks may spend on models.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub budget_usd: Option<f64>,
    /// This key and the five after it go on top of the policy.
    pub presets: Vec<Preset>,
    pub allow: Vec<Rule>,
    pub deny: Vec<Rule>,
    /// Each request to these destinations waits for a person's approval.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ask: Vec<AskRule>,
    /// Allowed, and not intercepted.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub passthrough: Vec<Rule>,
    /// The branches that the session may push.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub push: Vec<RepoRefs>,
    /// Let `ssh -R` open a way from the session to the client.
    pub reverse_forwarding: bool,
    /// Set for every command.
    pub env: BTreeMap<String, String>,
    pub labels: BTreeMap<String, String>,
    /// The session runs only on a host that has all of these labels.
    pub host_labels: Labels,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Sharing {
    pub private: bool,
}

/// What a session's VM took over the last few seconds, as its host sees it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct UsageSample {
    pub time: DateTime<Utc>,
    pub cpus: f64,
    /// Resident on the host, so with the guest's page cache.
    pub memory_bytes: u64,
    pub sent_per_second: u64,
    pub received_per_second: u64,
}

/// What is left out stays as it is. A disk can only grow.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Resize {
    pub cpus: Option<u32>,
    pub memory_mib: Option<Mebibytes>,
    pub disk_mib: Option<Mebibytes>,
}

impl From<Resources> for Resize {
    fn from(Resources { cpus, memory, disk }: Resources) -> Self {
        Self { cpus: Some(cpus), memory_mib: Some(memory), disk_mib: Some(disk) }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Snapshot {
    pub id: SnapshotId,
    pub label: String,
    pub session: SessionId,
    pub session_name: String,
    pub team: String,
    /// Taken by the timer, and deleted when it is old or its session is.
    pub checkpoint: bool,
    #[serde(flatten)]
    pub size: Resources,
    pub created_at: DateTime<Utc>,
    /// For the state that a restore replaced: when it is deleted, unless its session is before that.
    pub expires_at: Option<DateTime<Utc>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateSnapshot {
    pub label: Name,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RestoreSession {
    /// One of the session's labels, `SESSION:LABEL`, or an id.
    pub snapshot: String,
    #[serde(default)]
    pub disk_only: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct RestoredSession {
    #[serde(flatten)]
    pub session: Session,
    /// The state that the restore replaced. Null for a session that had never run.
    pub kept_snapshot: Option<Snapshot>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Fork {
    pub names: Vec<Name>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Rescue {
    /// The new session's name. Generated when absent.
    pub name: Option<Name>,
}

/// What a client needs to know of a server.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ServerInfo {
    pub version: String,
    pub ssh_port: u16,
    pub ssh_host_key: String,
    pub tls_fingerprint: String,
    /// The public key that checks exported audit trails.
    pub audit_key: String,
    /// The keys that signed before `audit_key`, newest first. Older events are checked by these.
    #[serde(default)]
    pub retired_audit_keys: Vec<String>,
    /// Where browsers reach the server, if its operator has said.
    pub public_url: Option<String>,
}

/// One of the server's own keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ServerKey {
    /// Signs the audit trail.
    Audit,
    /// Signs short-lived tokens and links to previews.
    Jwt,
    /// The gateway's host key.
    Ssh,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct RotatedKey {
    /// The file that has the new key, on the server that answered.
    pub file: String,
    /// The servers to which an operator must now copy that file.
    pub other_servers: Vec<String>,
}
