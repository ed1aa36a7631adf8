//! A run's `install`: what the command is given, how far the install has come, and the cache of results.
//! `steps/install` does the work.

pub mod archive;
pub mod cache;
mod selection;

use paddock_protocol::{
    SnapshotId, TeamId,
    api::{InstallStage, RunInstall, StartRun},
};
use serde::{Deserialize, Serialize};
use sqlx::PgPool;
use uuid::Uuid;

pub use self::selection::Selection;
use crate::error::Result;

/// A request's `install` and `install_files`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recipe {
    pub command: String,
    pub files: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct InstallProgress {
    pub stage: InstallStage,
    /// Kept until the install is done.
    pub inputs: Option<Inputs>,
    /// The cache key that the installer was started under.
    pub key: Option<String>,
    /// The installer's disk.
    pub snapshot: Option<SnapshotId>,
    /// The order that gives the run's session the installed disk.
    pub restore: Option<Uuid>,
    pub cache_hit: bool,
    pub not_cached: Option<String>,
}

/// The files that an install is given.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inputs {
    /// In the object store: the files, as a tar.
    pub object: String,
    /// The SHA-256 of that tar.
    pub digest: String,
    /// The commit that the files are from.
    pub commit: String,
    /// An agent made that commit, or the last change to the files.
    pub is_agents: bool,
}

impl Recipe {
    pub fn of(request: &StartRun) -> Option<Self> {
        Some(Self { command: request.install.clone()?, files: request.install_files.clone() })
    }

    /// The install that a snapshot has had, if a run prepared that snapshot.
    pub async fn of_snapshot(
        db: &PgPool,
        team: TeamId,
        snapshot: Option<&str>,
    ) -> Result<Option<Self>> {
        let recipe = sqlx::query_scalar!(
            "select case when plan #>> '{request,install}' is null then plan -> 'prepared_install' else
                 jsonb_build_object('command', plan #> '{request,install}', 'files', plan #> '{request,install_files}') end
             from runs where team_id = $1 and progress ->> 'snapshot' = $2",
            team.0,
            snapshot,
        );
        Ok(serde_json::from_value(recipe.fetch_optional(db).await?.flatten().unwrap_or_default())?)
    }
}

impl InstallProgress {
    pub fn describe(&self, command: String) -> RunInstall {
        let not_cached = self.not_cached.clone();
        RunInstall { command, stage: self.stage, cache_hit: self.cache_hit, not_cached }
    }
}
