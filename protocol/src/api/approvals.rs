//! Requests that wait for a person, and the answers to them.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{ApprovalId, SessionId, policy::Subject};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ApprovalState {
    Pending,
    Approved,
    Refused,
    /// Nobody answered within the policy's `ask_timeout`.
    Expired,
    /// The session was deleted, or its run ended.
    Withdrawn,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Approval {
    pub id: ApprovalId,
    /// The name of the session that asks.
    pub session: String,
    pub session_id: SessionId,
    pub team: String,
    /// The session's owner.
    pub owner: String,
    pub destination: String,
    /// `subject`, in one line.
    pub what: String,
    pub subject: Subject,
    /// The SHA-256 of `subject`, as the trail has it.
    pub fingerprint: String,
    /// The rule that asks.
    pub rule: String,
    /// The command that the guest claims is behind the request. Root in the guest can forge this.
    pub claimed_command: Option<String>,
    pub state: ApprovalState,
    pub asked_at: DateTime<Utc>,
    pub expires_at: DateTime<Utc>,
    pub answered_by: Option<String>,
    pub answered_at: Option<DateTime<Utc>>,
    /// Why the request was refused.
    pub reason: Option<String>,
    /// The rules that `always` has added to the session, as arguments of `paddock allow`. For a pending request,
    /// the rules that `always` would add.
    pub always: Vec<String>,
    /// After a yes, the request has been made. After a no, the guest has been told.
    pub delivered: bool,
    /// Whether the caller is among those who may answer.
    pub may_answer: bool,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Approve {
    /// Also add a rule to the session, so that it need not ask again.
    pub always: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Refuse {
    /// What the agent is told. At most 1000 bytes.
    pub reason: Option<String>,
}

/// An approval as a report and a receipt list it.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ApprovalRecord {
    pub id: ApprovalId,
    /// As in the trail.
    pub what: String,
    pub fingerprint: String,
    pub state: ApprovalState,
    pub asked_at: DateTime<Utc>,
    pub answered_by: Option<String>,
    pub answered_at: Option<DateTime<Utc>>,
    pub reason: Option<String>,
    pub always: Vec<String>,
    /// The request was approved, and has been made.
    pub used: bool,
}
