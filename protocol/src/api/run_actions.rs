//! What can be done with a run after it has started, and the issue that a run can start from.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::RunLimits;
use crate::Name;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TellRun {
    /// At most 16 KiB.
    pub text: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Rerun {
    /// Defaults to the run's own name, with a number after it.
    pub name: Option<Name>,
    /// What is left out stays as it was. An `until` becomes a timeout of the same length.
    pub limits: RunLimits,
}

/// An issue at a forge, as a run would be given it.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Issue {
    pub repo: String,
    pub title: String,
    pub body: String,
    pub author: String,
    /// False also if the forge does not tell the token.
    pub author_can_write: bool,
    /// Pass as `accept_issue`, to say that a person has read this very text.
    pub digest: String,
}
