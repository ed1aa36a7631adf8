//! What became of a run's `install`.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RunInstall {
    pub command: String,
    pub stage: InstallStage,
    /// The dependencies came from the cache, so the command did not run.
    pub cache_hit: bool,
    /// Why later runs cannot use what the command installed.
    pub not_cached: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum InstallStage {
    #[default]
    Pending,
    /// Another run is installing the same dependencies.
    Waiting,
    Installing,
    /// The run's session is starting from the disk that has the dependencies.
    Restoring,
    Done,
}
