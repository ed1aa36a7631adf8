//! Getting a run's repository into its session, with its submodules. Git runs only in the guest.

mod probe;
mod scripts;
mod submodules;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use paddock_protocol::policy::RepoAddress;

use self::probe::{Probe, probe};
use super::{guest::Guest, until_running};
use crate::{
    catalog::secrets,
    error::{Result, RunError},
    platform::{app::App, objects},
    workflows::{
        runs::{
            log,
            machine::Event,
            run::{REPO, StoredRun},
        },
        shell::script,
    },
};

const UPLOAD: &str = "/workspace/.uploaded.bundle";
/// A history whose pack is no larger is cloned whole.
const WHOLE_HISTORY_KIB: u32 = 32 << 10;

pub async fn clone(app: &Arc<App>, run: &StoredRun) -> Result<()> {
    let request = &run.plan.request;
    let guest = Guest::new(app, run, run.session()?);
    until_running(app, run.session()?).await?;
    if let Some(upload) = request.upload.filter(|_| run.attempt.job.is_none()) {
        let content = app.objects.read(&objects::upload(run.team, upload)).await?;
        guest.text(script(r#"cat >"$1""#, &[UPLOAD]), content).await?;
    }
    let origin = request.repo.as_deref().and_then(RepoAddress::parse);
    let source = request.repo.as_deref().filter(|_| request.upload.is_none()).unwrap_or(UPLOAD);
    let base = run.starting_branch().unwrap_or_default();
    let mut process = scripts::clone(REPO, source, base, &run.branch(), WHOLE_HISTORY_KIB);
    if request.branch.is_some() {
        process.env.insert("PADDOCK_PUSHES_BASE".to_owned(), "yes".to_owned());
    }
    // The base may have moved on since the install's files were read.
    if let Some(inputs) = &run.progress.install.inputs {
        process.env.insert("PADDOCK_COMMIT".to_owned(), inputs.commit.clone());
    }
    let status = guest.job("clone", "clone", process, "").await?.exit_code;
    if status != 0 {
        // The token goes to no repository on a guest's word, so a person must name the new address.
        if let Some(origin) = origin.as_ref().filter(|_| request.upload.is_none())
            && let Probe::Moved(new) = probe(&guest, origin).await?
        {
            return Err(RunError::step_failed(format!(
                "the repository has moved to {new}. Start the run with `--repo {new}`"
            )));
        }
        let last_lines = log::last_lines(&log::tail(&app.db, run.id).await?);
        // Git asks for a login only if the session has no token for the forge.
        let remedy = match last_lines.contains("could not read Username") {
            true => {
                format!("\nFor a private repository, run {}", secrets::forges::how_to_set(source))
            }
            false => String::new(),
        };
        return Err(RunError::step_failed(format!(
            "the clone ended with status {status}:\n{last_lines}{remedy}"
        )));
    }
    submodules::check_out_all(app, run, &guest, origin).await?;
    run.store(app, Event::Cloned).await
}
