//! A session that has been checked and is about to be written.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use paddock_protocol::{
    DiskRate, Mebibytes, Resources, SessionId, TeamId, TokenId, UserId,
    api::{Labels, VolumeMount},
    host_link::Image,
    run::{Supervision, millionths},
};
use uuid::Uuid;

use super::{
    access::Access,
    placement::PlacementRequest,
    stored::{self, StoredSession},
    volumes,
};
use crate::catalog::templates::Origin;

pub struct Draft {
    pub team: TeamId,
    pub owner: UserId,
    pub name: String,
    pub origin: Origin,
    pub size: Resources,
    pub kind: SessionKind,
    pub settings: Settings,
}

/// The role that a new session has.
#[derive(Clone, Copy, PartialEq)]
pub enum SessionKind {
    Ordinary,
    /// The session's disk is about to come from a snapshot.
    Copy,
    Builder,
    Pooled(Uuid),
}

/// All the settings that can be given to a VM which is already running, apart from `volumes`.
#[derive(Clone, Default)]
pub struct Settings {
    pub access: Access,
    pub private: bool,
    /// The API key that makes the session.
    pub key: Option<TokenId>,
    pub env: BTreeMap<String, String>,
    pub labels: BTreeMap<String, String>,
    pub host_labels: Labels,
    pub disk_rate: DiskRate,
    pub volumes: Vec<VolumeMount>,
    pub idle_seconds: Option<u32>,
    pub expires_at: Option<DateTime<Utc>>,
    pub checkpoint_seconds: Option<u32>,
    pub checkpoints_kept: u32,
    pub run: Option<Supervision>,
    /// In millionths of a dollar, for a session that is no run's.
    pub budget: Option<u64>,
    /// The session whose run's limits, or whose budget, this session shares.
    pub fork_of: Option<SessionId>,
    /// The session of the run whose work this session checks, or for which this builder installs.
    pub check_of: Option<SessionId>,
    /// The session in quarantine of which this session is an investigator's copy.
    pub evidence_of: Option<SessionId>,
    pub sandbox: Option<stored::Sandbox>,
    /// The session lives for a moment and shares nearly all of its disk, which therefore is not counted.
    pub is_ephemeral: bool,
    /// The session is for a run that is leaving the queue.
    pub is_from_queue: bool,
    /// An idempotency key, and the hash of its request.
    pub request: Option<(String, Vec<u8>)>,
}

impl Settings {
    pub fn inherited_from(parent: &StoredSession) -> Self {
        let session = parent.session.clone();
        Self {
            // Nothing would withdraw a set-up's access from a copy.
            access: Access { setup: Default::default(), ..parent.access.clone() },
            private: session.private,
            key: parent.key,
            env: session.env,
            labels: session.labels,
            host_labels: session.host_labels,
            disk_rate: session.disk_rate,
            volumes: volumes::private_copies(&session.volumes),
            idle_seconds: session.idle_seconds,
            expires_at: session.expires_at,
            checkpoint_seconds: session.checkpoint_seconds,
            checkpoints_kept: parent.checkpoints_kept,
            sandbox: parent.sandbox,
            run: parent.run.as_ref().map(limits_from),
            budget: session.budget_usd.map(millionths),
            fork_of: origin_for(parent),
            ..Self::default()
        }
    }
}

impl Draft {
    /// The built-in template or the layer that the disk starts as.
    pub fn image(&self) -> (Option<&str>, Option<Uuid>) {
        match &self.origin.image {
            Image::BuiltIn(name) => (Some(name.as_str()), None),
            Image::Layer(id) => (None, Some(id.0)),
        }
    }

    pub fn placement(&self) -> PlacementRequest {
        let disk = if self.settings.is_ephemeral { Mebibytes(0) } else { self.size.disk };
        PlacementRequest {
            labels: self.settings.host_labels.clone(),
            is_from_queue: self.settings.is_from_queue,
            snapshot: self.origin.snapshot,
            built_in: self.image().0.map(String::from),
            ..PlacementRequest::on(self.origin.host, Resources { disk, ..self.size })
        }
    }
}

/// The session whose limits a new fork of `parent` shares, if `parent` has limits.
pub fn origin_for(parent: &StoredSession) -> Option<SessionId> {
    let has_limits = parent.run.is_some() || parent.session.budget_usd.is_some();
    has_limits.then(|| parent.fork_of.unwrap_or(parent.session.id))
}

/// The limits that a fork gets from its run. A fork has no stall limit, since no agent needs to be at work
/// there. Nor has a fork any work to save.
pub fn limits_from(run: &Supervision) -> Supervision {
    Supervision {
        deadline: run.deadline.filter(|_| !run.is_sealed),
        stall_seconds: None,
        ..run.clone()
    }
}
