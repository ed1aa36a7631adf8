//! Moving a checker's submodules to the commits that the work names.
//!
//! A commit comes from the snapshot or from the submodule's forge, and never from the agent's bundle: the diff
//! would not show what such a commit holds.

use paddock_protocol::{SessionId, text::quoted};

use super::repository::Repository;
use crate::{
    error::{Result, RunError},
    platform::app::App,
    workflows::runs::{
        protected::Change, run::StoredRun, setback::unless_retriable, steps::access,
    },
};

const GITLINK: &str = "160000";

/// Takes a path, its commit and an option. Without `--init`, git leaves alone what the base did not list.
const SCRIPT: &str = r#"
    GIT_TERMINAL_PROMPT=0 git --literal-pathspecs submodule --quiet update --checkout --force --recursive $3 -- "$1"
    [ ! -e "$1/.git" ] || [ "$(git -C "./$1" rev-parse HEAD)" = "$2" ]"#;

struct Moved {
    path: String,
    commit: String,
}

/// Follows the first checkout in a checker, and fetches the commits that its snapshot lacks.
pub async fn fetch(
    app: &App,
    run: &StoredRun,
    checker: SessionId,
    repository: &Repository<'_>,
    target: &str,
) -> Result<()> {
    for moved in list(repository, repository.base, target).await? {
        if unless_retriable(moved.update(repository, "--no-fetch").await)?.is_err() {
            access::with_forge_tokens(app, run, checker, moved.update(repository, "")).await??;
        }
    }
    Ok(())
}

/// Follows a later checkout. The agent's code has run by then, so no token is lent.
pub async fn follow(repository: &Repository<'_>, previous: &str, target: &str) -> Result<()> {
    for moved in list(repository, previous, target).await? {
        moved.update(repository, "").await?;
    }
    Ok(())
}

/// `None` unless the change leaves a submodule at its path.
pub fn new_commit(change: &Change) -> Option<&str> {
    change.new.as_ref().filter(|entry| entry.mode == GITLINK).map(|entry| entry.id.as_str())
}

async fn list(repository: &Repository<'_>, old: &str, new: &str) -> Result<Vec<Moved>> {
    let changes = repository.compare(old, new).await?;
    let moved = changes.iter().filter_map(|change| {
        Some(Moved { path: change.name().into_owned(), commit: new_commit(change)?.to_owned() })
    });
    Ok(moved.collect())
}

impl Moved {
    async fn update(&self, repository: &Repository<'_>, option: &str) -> Result<()> {
        let updated = repository.ask(SCRIPT, &[&self.path, &self.commit, option]).await;
        unless_retriable(updated)?.map(drop).map_err(|why| {
            RunError::step_failed(format!(
                "the submodule {} cannot be moved to a commit that its forge may lack: {why}",
                quoted(&self.path)
            ))
        })
    }
}
