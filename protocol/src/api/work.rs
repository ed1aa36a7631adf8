//! Working in a session by day, with an agent on a terminal.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Name;

/// How a profile's agent is started for a person.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct InteractiveAgent {
    pub argv: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// The content of files, by their paths under the user's home.
    pub files: BTreeMap<String, String>,
    /// The secret that the session needs.
    pub secret: Option<Name>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct StartScript {
    /// The process's name. The new process replaces an ended one of the same name.
    pub name: Name,
    /// For bash. As with a run's `setup`, the script fails if any of its commands does.
    pub script: String,
    pub cwd: Option<String>,
}
