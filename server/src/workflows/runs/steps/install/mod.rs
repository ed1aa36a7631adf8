//! Installing a run's dependencies, from nothing but its manifests and lock files.
//!
//! ```text
//!               ┌─ the cache has the key ───────────────────┐
//! clone ─> read the inputs ─> an installer runs the command ─> restore the session ─> clone again, and merge
//!               └─ the session cannot be replaced: run the command there, and merge
//! ```
//!
//! The first clone only tells which files there are. The [`installer`] is a helper that has never seen the
//! repository, and its disk replaces the disk of the run's session.

mod command;
mod folders;
mod inputs;
mod installer;
mod key;

use std::{sync::Arc, time::Duration};

use paddock_protocol::{
    api::InstallStage,
    host_link::{Goal, RestoreMode},
};
use tokio::time::sleep;
use uuid::Uuid;

pub use self::folders::merge;
use super::{
    clone,
    guest::{Guest, input},
};
use crate::{
    catalog::amendment,
    error::{Error, Result},
    platform::{app::App, objects},
    sessions::{
        access::Access, intent, lifecycle, not_running, snapshots::outcomes, store::restores,
    },
    workflows::runs::{
        dependencies::{
            Inputs, Recipe,
            cache::{self, Entry},
        },
        locked::{ACTOR, Locked},
        log,
        machine::Event,
        run::StoredRun,
    },
};

const WAIT_POLL: Duration = Duration::from_millis(500);

/// Takes the install one stage further.
pub async fn advance(app: &Arc<App>, run: &StoredRun) -> Result<()> {
    let progress = &run.progress.install;
    let Some(inputs) = &progress.inputs else { return inputs::store(app, run).await };
    match (reason_to_stay(run), progress.restore) {
        (Some(reason), _) => install_in_place(app, run, inputs, reason).await,
        (None, None) => obtain_disk(app, run, inputs).await,
        (None, Some(restore)) => finish(app, run, restore).await,
    }
}

/// Leaves only the install's files at the checkout's path, in a checker. [`merge`] undoes that.
pub async fn hide_source(guest: &Guest<'_>, recipe: &Recipe) -> Result<()> {
    let found = inputs::read(guest, recipe).await?;
    folders::unpack_in_place(guest, input(found.archive)).await
}

/// Why the session's disk cannot be replaced by an installer's.
fn reason_to_stay(run: &StoredRun) -> Option<&'static str> {
    let session = &run.plan.request.session;
    if session.from.is_some() {
        Some("the run starts from a snapshot")
    } else {
        (!session.volumes.is_empty()).then_some("the run has volumes")
    }
}

async fn install_in_place(
    app: &Arc<App>,
    run: &StoredRun,
    inputs: &Inputs,
    reason: &str,
) -> Result<()> {
    let guest = Guest::new(app, run, run.session()?);
    if run.progress.install.stage != InstallStage::Installing {
        let archive = app.objects.read(&objects::of_run(run.id, &inputs.object)).await?;
        folders::unpack_in_place(&guest, archive).await?;
        let mut locked = run.lock(&app.db).await?;
        locked.run.progress.install.stage = InstallStage::Installing;
        command::note_not_cached(&mut locked, reason.to_owned()).await?;
        locked.commit().await?;
    }
    command::run(app, run, &guest).await?;
    merge(&guest).await?;
    run.store(app, Event::DependenciesInstalled).await
}

/// Orders the session's restore, from the cache or from a new installer. Of the runs that need the same disk
/// at the same time, one installs and the others wait.
async fn obtain_disk(app: &Arc<App>, run: &StoredRun, inputs: &Inputs) -> Result<()> {
    let draft = installer::draft(app, run).await?;
    let key = key::of(app, run, &draft, inputs).await?;
    let has_installer = run.attempt.helper.is_some();
    let obtain = Box::pin(async {
        if has_installer || !restore_cached(app, run, &key).await? {
            let (mut locked, entry) = installer::install(app, run, inputs, &draft, &key).await?;
            order_restore(&mut locked, &entry).await?;
            locked.commit().await?;
        }
        Ok(())
    });
    let name = format!("install {key}");
    if let Some(lease) = app.leases.take(&name).await? {
        return lease.hold(obtain).await;
    } else if !has_installer {
        // If the awaited install is not cached, the next is unlikely to be. So each run waits only once.
        until_released(app, run, &name).await?;
    }
    obtain.await
}

async fn until_released(app: &App, run: &StoredRun, lease: &str) -> Result<()> {
    run.update(&app.db, |run| run.progress.install.stage = InstallStage::Waiting).await?;
    loop {
        let held =
            sqlx::query!("select fence from leases where name = $1 and until >= now()", lease);
        if held.fetch_optional(&app.db).await?.is_none() {
            return Ok(());
        }
        sleep(WAIT_POLL).await;
    }
}

/// Returns whether the cache had the key.
async fn restore_cached(app: &App, run: &StoredRun, key: &str) -> Result<bool> {
    let mut locked = run.lock(&app.db).await?;
    amendment::lock_shared(&mut locked.tx, run.team).await?;
    let Some(entry) = cache::take(&mut locked.tx, key).await? else { return Ok(false) };
    locked.run.progress.install.cache_hit = true;
    log::note(&mut locked.tx, run.id, "install: cache hit, so the command is not run").await?;
    order_restore(&mut locked, &entry).await?;
    locked.commit().await.map(|()| true)
}

/// The caller holds the shared lock of amendments.
async fn order_restore(locked: &mut Locked, entry: &Entry) -> Result<()> {
    let session = locked.run.session()?;
    let tx = &mut *locked.tx;
    let stored = intent::lock(tx, session).await?;
    if stored.goal == Goal::Deleted {
        return Err(not_running(&stored.session));
    }
    let access = Access { lineage: entry.lineage, ..stored.access.clone() };
    access.save(tx, stored.team, session).await?;
    let restore = restores::order(tx, session, entry.snapshot, RestoreMode::DiskOnly).await?;
    lifecycle::wake(tx, &stored, stored.session.size).await?;
    let progress = &mut locked.run.progress.install;
    progress.stage = InstallStage::Restoring;
    progress.snapshot = Some(entry.snapshot);
    progress.restore = Some(restore);
    // The guest's jobs end with its memory.
    locked.run.attempt.job = None;
    let detail = format!("to its installed dependencies, from snapshot {}", entry.snapshot);
    locked.record(ACTOR, "session.restore", detail).await
}

async fn finish(app: &Arc<App>, run: &StoredRun, restore: Uuid) -> Result<()> {
    let session = run.session()?;
    match outcomes::await_restore(app, session, restore).await {
        Err(error) if error.is_refusal() && run.progress.install.cache_hit => {
            return drop_damaged(app, run, &error).await;
        }
        restored => restored?,
    }
    clone::clone(app, run).await?;
    merge(&Guest::new(app, run, session)).await?;
    run.store(app, Event::DependenciesInstalled).await
}

/// Removes a cache entry that could not be restored, so that the run installs after all.
async fn drop_damaged(app: &App, run: &StoredRun, error: &Error) -> Result<()> {
    let mut locked = run.lock(&app.db).await?;
    let old = std::mem::take(&mut locked.run.progress.install);
    locked.run.progress.install.inputs = old.inputs;
    if let Some(snapshot) = old.snapshot {
        cache::remove(&mut *locked.tx, snapshot).await?;
    }
    let note = format!("install: the cached disk cannot be used: {error}");
    log::note(&mut locked.tx, run.id, &note).await?;
    locked.commit().await
}
