//! Questions that a host puts to a person, and their answers, as they cross the host link.
//!
//! ```text
//! guest            egress process                supervisor              server
//!   |-- a request -->| holds it, and notes a         |                      |
//!   |                | Question in its Logbook ----->|------ Report ------->| a row, an event, webhooks
//!   |                |                               | pauses a run         |
//!   |                |                               |                      |<-- a person answers
//!   |                |<------------------------------|<-- Answer, a wake ---|
//!   |-- its retry -->| notes the Delivery, and only  |                      |
//!   |                | then sends the request ------>|------ Report ------->| the answer is used up
//! ```
//!
//! Both directions carry state and not news, so a message that is lost or repeated changes nothing.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use crate::{ApprovalId, policy::Subject};

/// The most questions of one session that can wait at once.
pub const MAX_WAITING: usize = 16;
/// What a guest is told when nobody has answered.
pub const UNANSWERED: &str =
    "nobody approved it in time. Carry on without it, and say what could not be done";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Question {
    pub id: ApprovalId,
    /// A hash of the subject, by which a repeat is recognised.
    pub fingerprint: String,
    pub subject: Subject,
    /// The rule that asks.
    pub rule: String,
    pub asked_at: DateTime<Utc>,
    pub expires_at: DateTime<Utc>,
}

/// All that a host keeps of one session's questions. No snapshot includes it, so no restore brings a yes back.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Logbook {
    pub waiting: Vec<Question>,
    /// The latest, oldest first.
    pub deliveries: Vec<Delivery>,
    /// A question has waited for so long that the session's run should sleep.
    pub is_sleep_due: bool,
}

/// A request of the guest's has met with the outcome of its question.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Delivery {
    pub id: ApprovalId,
    pub went_through: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Answer {
    pub id: ApprovalId,
    pub fingerprint: String,
    /// The subject's [`Subject::target`]. After `--always` a rule lets the retry through, which then has no
    /// fingerprint.
    pub target: String,
    pub ruling: Ruling,
    /// From then on, the same request is a new question.
    pub until: DateTime<Utc>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ruling {
    Yes,
    /// Holds what the guest is told.
    No(String),
    /// Nobody is going to answer.
    Withdrawn,
}
