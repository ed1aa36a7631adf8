//! A project's own environment: a template that Paddock builds from the project's files, and names itself.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Build, CreateSession, RegistryLogin};
use crate::{Name, template::Definition};

#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PrepareEnvironment {
    /// The session that the template is for. The build has this session's size, and may reach what it may.
    pub session: CreateSession,
    /// A Dockerfile or a dev container, with no size and no grants of its own.
    pub environment: Option<Definition>,
    /// A profile whose agent is installed on top: of `environment`, or else of the session's template.
    pub agent: Option<Name>,
    /// For each registry of the environment's images. Used for this build, and not stored.
    pub registry_logins: BTreeMap<String, RegistryLogin>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Environment {
    pub template: Name,
    /// Null if sessions can start from `template`. Otherwise ask again once this build has succeeded.
    pub build: Option<Build>,
}

/// Says what keeps a definition from being the environment of a session.
pub fn check_environment(definition: &Definition, session: &CreateSession) -> Result<(), String> {
    let Definition { cpus, memory, disk, policy, from, .. } = definition;
    let has_size = cpus.is_some() || memory.is_some() || disk.is_some();
    let has_grants = policy.is_some()
        || !(definition.presets.is_empty()
            && definition.allow.is_empty()
            && definition.secrets.is_empty()
            && definition.passthrough.is_empty()
            && definition.requests.is_empty()
            && definition.push.is_empty());
    let fault = if session.template.is_some() || session.from.is_some() || from.is_some() {
        "give either a template or snapshot, or a `dockerfile` or `devcontainer`"
    } else if has_size || has_grants {
        "an environment takes its size and its grants from `session`. Give them there"
    } else {
        return definition.check();
    };
    Err(fault.to_owned())
}
