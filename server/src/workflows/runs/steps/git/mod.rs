//! What git in a run's session needs beside the clone: an identity, and the contents of LFS files.

use std::sync::Arc;

use futures_util::stream;
use paddock_protocol::{SessionId, guest::Process};

use super::guest::Guest;
use crate::{
    error::Result,
    platform::{
        app::App,
        objects::{self, Content},
    },
    workflows::{
        runs::run::{REPO, StoredRun},
        shell::script,
    },
};

/// Commits are the starter's, unless the image, the set-up or the agent says whose they are.
pub async fn set_identity(guest: &Guest<'_>, run: &StoredRun) -> Result<()> {
    let request = &run.plan.request;
    let name = request.author_name.as_deref().unwrap_or("Paddock run");
    let email = request.author_email.as_deref().unwrap_or("run@paddock.invalid");
    let process = script(include_str!("system.sh"), &[name, email]);
    let process = Process { user: Some("root".to_owned()), ..process };
    let done = guest.text(process, stream::empty()).await;
    done.map(drop).map_err(|error| error.about("cannot configure git"))
}

/// Installs the filter and the hooks of Git LFS, and returns whether the checkout uses LFS.
pub async fn enable_lfs(guest: &Guest<'_>) -> Result<bool> {
    let enable = script(include_str!("enable_lfs.sh"), &[REPO]);
    Ok(!guest.text(enable, stream::empty()).await?.is_empty())
}

/// Gives a fresh clone the contents of its LFS files, if it has any. Returns the exit status.
pub async fn check_out_lfs(app: &App, guest: &Guest<'_>, run: &StoredRun) -> Result<u8> {
    if !enable_lfs(guest).await? {
        return Ok(0);
    }
    let request = &run.plan.request;
    if let Some(upload) = request.lfs_upload.filter(|_| run.attempt.job.as_deref() != Some("lfs")) {
        unpack_lfs(guest, app.objects.read(&objects::upload(run.team, upload)).await?).await?;
    }
    let how = if request.upload.is_some() { "checkout" } else { "pull" };
    let fetch = script(include_str!("fetch_lfs.sh"), &[REPO, how]);
    Ok(guest.job("lfs", "Git LFS", fetch, "").await?.exit_code)
}

/// Gives a checker the contents that the run has saved. Those of the base are in the checker's snapshot, so
/// the check needs no token for the forge.
pub async fn restore_lfs(app: &Arc<App>, run: &StoredRun, checker: SessionId) -> Result<()> {
    let Some(lfs) = run.progress.save.as_ref().and_then(|save| save.lfs.as_ref()) else {
        return Ok(());
    };
    let archive = app.objects.read(&objects::of_run(run.id, &lfs.object)).await?;
    unpack_lfs(&Guest::new(app, run, checker), archive).await
}

async fn unpack_lfs(guest: &Guest<'_>, archive: Content) -> Result<()> {
    let done = guest.text(script(include_str!("unpack_lfs.sh"), &[REPO]), archive).await;
    done.map(drop).map_err(|error| error.about("cannot unpack the LFS files"))
}
