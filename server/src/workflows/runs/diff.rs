//! A run's changes, as a patch.

use std::{sync::Arc, time::Duration};

use paddock_protocol::api::RunState;
use tempfile::TempPath;

use super::{
    report::{download, no_result, no_work},
    run::{self, StoredRun},
    steps::save,
};
use crate::{error::Result, platform::app::App};

/// How long a request waits for work that is just being saved and inspected.
const INSPECTION_PATIENCE: Duration = Duration::from_secs(20);

/// While the agent works, the patch is of its files as they are now, and is its guest's claim. Afterwards the patch
/// is of the saved result, and comes from the check's VM.
pub async fn of(app: &Arc<App>, run: &StoredRun) -> Result<TempPath> {
    let name = &run.name;
    let is_in_between = |run: &StoredRun| {
        run.state == RunState::Saving
            || (run.state == RunState::Checking && !run.attempt.is_inspected)
    };
    let run = run::wait(app, run.id, INSPECTION_PATIENCE, |run| !is_in_between(run)).await?;
    if is_in_between(&run) {
        Err(no_work(format!("the work of {name} is just being saved. Try again")))
    } else if run.state == RunState::Running {
        let patch = save::diff_so_far(app, &run).await?;
        let is_empty = patch.metadata()?.len() == 0;
        if is_empty {
            Err(no_work(format!("{name} has changed nothing so far")))
        } else {
            Ok(patch)
        }
    } else if run.state != RunState::Ended && run.progress.base_commit.is_none() {
        Err(no_work(format!("{name} has not started its work yet")))
    } else {
        of_result(app, &run).await
    }
}

async fn of_result(app: &App, run: &StoredRun) -> Result<TempPath> {
    let name = &run.name;
    let inspection = run.progress.current_inspection();
    match download(app, run, inspection.and_then(|it| it.object.as_ref())).await? {
        Some(file) => Ok(file),
        None if run.progress.head_commit().is_none() => Err(no_result(run)),
        None if inspection.is_some_and(|it| it.diffstat.files == 0) => Err(no_work(format!(
            "the commits of {name} leave every file as it was. `paddock pull {name}` gets them"
        ))),
        None if inspection.is_some_and(|it| it.object.is_some()) => Err(no_work(format!(
            "the diff of {name} is missing from the object store. `paddock pull {name}` gets its work"
        ))),
        None => Err(no_work(format!(
            "the diff of {name} is over 64 MiB, or could not be made. `paddock pull {name}` gets its work"
        ))),
    }
}
