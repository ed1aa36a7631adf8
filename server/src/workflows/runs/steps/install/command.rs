//! Running the install's command.

use paddock_protocol::guest::Process;

use crate::{
    error::{Error, Result, RunError},
    platform::app::App,
    workflows::{
        runs::{
            dependencies::Recipe,
            locked::Locked,
            log,
            run::{REPO, StoredRun},
            steps::guest::Guest,
        },
        shell::strict,
    },
};

pub const JOB: &str = "install";

pub fn recipe(run: &StoredRun) -> Result<Recipe> {
    Recipe::of(&run.plan.request).ok_or_else(|| Error::internal("the run has no install"))
}

pub async fn run(app: &App, run: &StoredRun, guest: &Guest<'_>) -> Result<()> {
    let process = Process { cwd: Some(REPO.to_owned()), ..strict(&recipe(run)?.command) };
    let status = guest.job(JOB, "install", process, "").await?.exit_code;
    if status == 0 {
        return Ok(());
    }
    let last_lines = log::last_lines(&log::tail(&app.db, run.id).await?);
    Err(RunError::step_failed(format!(
        "the install ended with status {status}:\n{last_lines}\nAn install sees only manifests and lock files. \
         If the command needs another file, add `--install-file PATH`, or move that part to `--setup`"
    )))
}

pub async fn note_not_cached(locked: &mut Locked, reason: String) -> Result<()> {
    let note = format!("install: not cached, because {reason}");
    locked.run.progress.install.not_cached = Some(reason);
    log::note(&mut locked.tx, locked.run.id, &note).await
}
