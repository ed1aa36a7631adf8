//! Templates, their builds, and warm pools of them.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    BuildId, Mebibytes, Name, Resources, SessionId,
    template::{Definition, Digest},
};

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Template {
    pub name: String,
    /// Null for a template that is built in.
    pub team: Option<String>,
    /// When the build that new sessions start from began. Null until a build has succeeded.
    pub built_at: Option<DateTime<Utc>>,
    pub last_build: Option<Build>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Build {
    pub id: BuildId,
    pub state: BuildState,
    pub error: Option<String>,
    /// The session that ran the Dockerfile, or else the steps. Its audit trail says what they did.
    pub session: Option<SessionId>,
    /// The session that ran the steps, if `session` ran a Dockerfile.
    #[serde(default)]
    pub steps_session: Option<SessionId>,
    pub definition: Definition,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum BuildState {
    Building,
    Succeeded,
    Failed,
}

#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct StartBuild {
    /// Defaults to the last build's definition.
    pub definition: Option<Definition>,
    /// Run every step, also those that have not changed.
    pub no_cache: bool,
    /// For a build that pulls from one registry. Used for this build, and not stored.
    pub registry_login: Option<RegistryLogin>,
    /// Likewise, for each registry by its host and port, such as `registry.example.com:5000`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub registry_logins: BTreeMap<String, RegistryLogin>,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RegistryLogin {
    pub user: String,
    pub password: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct BuildLog {
    pub build: Build,
    pub text: String,
    /// Pass as `cursor` for what follows. Null when the build has ended and this is the last of it.
    pub next_cursor: Option<i64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Upload {
    pub digest: Digest,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Pool {
    pub team: String,
    pub template: String,
    #[serde(flatten)]
    pub size: Resources,
    pub count: i64,
    pub ready: i64,
    /// Why the pool could not be filled the last time.
    pub error: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SetPool {
    pub template: Name,
    /// With 0, the pool is removed.
    pub count: u32,
    pub cpus: Option<u32>,
    pub memory_mib: Option<Mebibytes>,
    pub disk_mib: Option<Mebibytes>,
}
