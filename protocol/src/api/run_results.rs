//! What a run has kept, and what a person should do next.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Artifact {
    /// Relative to the repository.
    pub path: String,
    pub bytes: u64,
    /// The file is from the check's session, and not from the agent's.
    pub is_from_check: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Attention {
    ReadyToReview,
    NeedsDecision,
    Failed,
    AtWork,
    /// The run changed nothing, or a person has cancelled it.
    NothingToReview,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct NextStep {
    pub attention: Attention,
    /// One line.
    pub why: String,
    pub command: String,
}
