//! The link between a host and the server.
//!
//! The host dials the server's HTTPS port and upgrades the connection. HTTP/2 then runs on it with
//! the roles reversed, so the host needs no open port and one stalled stream stalls no other. The
//! server opens each [`Stream`] with `CONNECT`.
//!
//! ```text
//! server                                      host
//!    |<--------- Status, as heartbeat ----------|
//!    |---------- Authority -------------------->|   on Stream::Control
//!    |---------- Desired, with a revision ----->|
//!    |<--------- Report, for that revision -----|
//!    |                                          |
//!    |<--------- EventBatch --------------------|   on Stream::Events
//!    |---------- BatchStored ------------------>|
//! ```
//!
//! The two ends may be of different releases. A host declares its [`Capabilities`], and a message that
//! is [`Unreadable`] fails only the session that it is about.

mod capabilities;
mod codec;
mod event_quota;
mod faults;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use uuid::Uuid;

pub use self::{
    capabilities::{Capabilities, Capability},
    codec::{MAX_CHUNK_BYTES, Messages, Unreadable, chunks, decode, messages},
    event_quota::EventQuota,
};
use crate::{
    DiskRate, Mebibytes, Name, Resources, SessionId, SnapshotId, SpoolId, VolumeId,
    api::{Labels, StoreUsage, VolumeMount},
    approval::{Answer, Logbook},
    event::{Detail, Source},
    policy::Policy,
    run::{Cutoff, Spending, Supervision, prices::Prices},
    secret::{Binding, SecretValue, SecretValues},
};

/// The versions of the link that this release speaks, newest first. A host offers all of its own in
/// the `Upgrade` header, and the server answers with one.
pub const VERSIONS: &[&str] = &["paddock-host-link/1"];
pub const PATH: &str = "/v1/hosts/link";
/// The header that says which [`Stream`] is wanted, as JSON.
pub const STREAM_HEADER: &str = "paddock-stream";

/// HTTP/2's own is 16 KiB, and each frame costs a system call.
pub const FRAME_BYTES: u32 = 128 * 1024;
pub const MAX_STREAMS: u32 = 4096;
pub const STREAM_WINDOW: u32 = 500 * 1024;
/// Every stream can fill its own window without filling the connection's.
pub const CONNECTION_WINDOW: u32 = MAX_STREAMS * STREAM_WINDOW;

/// The newest version that both sides speak.
pub fn negotiate(offer: &str) -> Option<&'static str> {
    VERSIONS.iter().copied().find(|ours| offer.split(',').any(|theirs| theirs.trim() == *ours))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stream {
    /// [`ToHost`] goes down and [`FromHost`] comes up.
    Control,
    /// [`EventBatch`] comes up and [`BatchStored`] goes down.
    Events,
    /// Carries nothing. The host sets [`EventBatch::complete_until`] every second for the next minute, as it does
    /// after an event.
    Marks,
    /// A connection to a session's guest agent. The host only copies bytes.
    Guest(SessionId),
    /// Carries nothing. Its acceptance says that the snapshot is gone.
    RemoveSnapshot(SnapshotId),
    /// Carries nothing. Its acceptance says that the volume is gone.
    RemoveVolume(VolumeId),
    /// One message comes up, with the last hour of the session's [`crate::api::UsageSample`]s.
    Usage(SessionId),
    /// One message comes up, with the host's last [`Desired`] for the session, less its secrets' values.
    Intent(SessionId),
    /// One message comes up, with a [`Stored`] for each of the host's snapshots and volumes.
    Inventory,
    /// The snapshot comes up as [`chunks`].
    Export(SnapshotId),
    /// The snapshot goes down as [`chunks`]. Then one chunk comes up, which is empty or says what
    /// went wrong.
    Import { snapshot: SnapshotId, sha256: [u8; 32] },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Stored {
    pub id: Uuid,
    pub is_volume: bool,
    pub bytes: u64,
    pub modified_at: DateTime<Utc>,
}

/// Orders a session's intents. A database restored from backup reuses generations, so it gets a
/// higher epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Revision {
    pub epoch: i64,
    pub generation: i64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToHost {
    /// The first message on a link, and then daily.
    Authority(Authority),
    Desired(Box<Desired>),
}

/// The CA with which a host intercepts TLS, as PEM. The key of its root stays on the server.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Authority {
    pub root: String,
    pub certificate: String,
    pub common_name: String,
    pub key: SecretValue,
}

/// What the user wants of one session. This intent replaces any intent of a lower revision.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Desired {
    pub session: SessionId,
    pub revision: Revision,
    pub goal: Goal,
    pub spec: Spec,
    pub orders: Orders,
    pub traceparent: Option<String>,
    /// The host keeps the values in memory only.
    pub secret_values: SecretValues,
    /// Why the session must not run. The host cuts off its egress, saves it, and keeps the spec that it had.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fault: Option<String>,
    /// Opaque to the host. A server whose database has lost the session learns from this value
    /// whose session it was.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub provenance: Option<serde_json::Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Goal {
    Running,
    Paused,
    Stopped,
    Deleted,
    /// The session's state is in the object store. The host removes its own copy, and may be given
    /// the session again later.
    Released,
}

impl Goal {
    pub fn is_removal(self) -> bool {
        matches!(self, Self::Deleted | Self::Released)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    pub name: Name,
    pub image: Image,
    /// The session's image is used just this once, so a snapshot of the boot would be wasted.
    pub is_builder: bool,
    pub size: Resources,
    pub disk_rate: DiskRate,
    pub volumes: Vec<VolumeMount>,
    /// With its presets, and its secrets' destinations, already in `allow`.
    pub policy: Policy,
    pub secrets: Vec<Binding>,
    /// The host pauses the session when it has been idle for this long.
    pub idle_seconds: Option<u32>,
    pub run: Option<Supervision>,
    #[serde(default)]
    pub spending: Spending,
    /// In a fork of a session that has a run or a budget, however distant: that session, whose ledger it spends from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fork_of: Option<SessionId>,
    /// The first release sends no quota.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub event_quota: Option<EventQuota>,
    /// The name of the session's team, which may be permitted private addresses of its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub team: Option<Name>,
    /// The answers to the session's questions. `None` if the session may not ask, as a check or a build may not.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub answers: Option<Vec<Answer>>,
}

impl Spec {
    /// `None` if the session is not metered.
    pub fn prices(&self) -> Option<&Prices> {
        self.spending.prices.as_ref().or(self.run.as_ref().map(|run| &run.prices))
    }

    /// The budget that a person has set.
    pub fn budget(&self) -> Option<u64> {
        self.run.as_ref().and_then(|run| run.budget).or(self.spending.budget)
    }

    /// The most that the session's ledger may show.
    pub fn spending_limit(&self) -> Option<u64> {
        self.budget().into_iter().chain(self.spending.share).min()
    }

    /// Takes away all egress and secrets.
    pub fn close(&mut self) {
        self.policy = Policy::default();
        self.secrets.clear();
    }
}

/// What a session's disk starts as.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Image {
    BuiltIn(Name),
    /// The disk after one step of a template's build.
    Layer(SnapshotId),
}

/// What is to happen once. Each order is repeated until its [`Outcome`] has been reported.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Orders {
    /// Changes whenever someone asks for the session to run. Only that ends a pause which the host
    /// decided on, or tries a failed start again.
    pub wake: i64,
    pub snapshots: Vec<Capture>,
    pub restore: Option<Restore>,
    /// Why the snapshot or layer that the session starts from could not be brought to the host.
    pub unavailable: Option<String>,
    /// The session has had a disk, so an empty disk must not take its place.
    pub has_run: bool,
    /// What the server has counted of the calls to models, in millionths of a dollar. The
    /// host raises its ledger to this amount.
    #[serde(default)]
    pub spent: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Restore {
    pub operation: Uuid,
    pub snapshot: SnapshotId,
    pub mode: RestoreMode,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RestoreMode {
    Whole,
    DiskOnly,
    /// The session boots its own image, with the snapshot's disk as its one volume.
    Rescue,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Capture {
    pub snapshot: SnapshotId,
    pub with_memory: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    /// A restore's own id, or the id of the snapshot that was to be taken.
    pub operation: Uuid,
    pub error: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FromHost {
    /// The first message on a link, and then the heartbeat.
    Status(HostStatus),
    Report(Report),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostStatus {
    pub version: String,
    pub vmm: String,
    pub capacity: Resources,
    pub labels: Labels,
    /// The built-in templates that the host need not build first.
    pub built_ins: Vec<String>,
    /// Memory that one host has saved is restored only by another of the same kind.
    pub kind: String,
    #[serde(default)]
    pub capabilities: Capabilities,
    /// The kernel and the CPU, for people.
    #[serde(default)]
    pub machine: String,
    pub store: Option<StoreUsage>,
}

/// What the host sees of one session.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub session: SessionId,
    /// The intent that the host was following.
    pub revision: Revision,
    /// Orders reports within a revision.
    pub seq: i64,
    pub state: Observed,
    /// The session has run, so its disk may hold work.
    pub has_run: bool,
    /// The host has paused the session for a reason that a login does not overrule.
    pub is_held: bool,
    /// The host has ended the run's present attempt.
    pub cutoff: Option<Cutoff>,
    pub outcomes: Vec<Outcome>,
    /// The current step while starting, or the reason for a failure.
    pub detail: Option<String>,
    /// For an ended run's session that is at rest: how much of the store the session really takes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disk_used: Option<Mebibytes>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub approvals: Option<Logbook>,
    /// The host has paused the session's run at this time, until a question is answered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub asleep_since: Option<DateTime<Utc>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Observed {
    Starting,
    Running,
    Pausing,
    Paused,
    Stopping,
    Stopped,
    Failed,
    Deleted,
    Released,
}

/// An event as a host keeps it until the server has stored it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostEvent {
    pub session: SessionId,
    pub time: DateTime<Utc>,
    pub source: Source,
    pub detail: Detail,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mark: Option<LogMark>,
}

/// Where in a guest's audit log an event ended. A restarted host reads part of the log again, and
/// the server drops what is not past the last mark that it stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogMark {
    pub log: Uuid,
    pub offset: i64,
}

/// Events are shipped at least once. The server keeps a cursor for each spool and drops repeats.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EventBatch {
    pub spool: SpoolId,
    /// Each [`HostEvent`] with the spool offset just past it, ascending. The server reads them one by
    /// one, so that an unreadable event costs no other.
    pub events: Vec<(i64, Box<RawValue>)>,
    /// In a batch with no events: the host has shipped all that it had recorded by then, in every spool.
    pub complete_until: Option<DateTime<Utc>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BatchStored {}
