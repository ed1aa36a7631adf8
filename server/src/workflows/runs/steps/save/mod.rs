//! Getting a run's work out of its session, as a git bundle and the contents of its LFS files. The server
//! never runs git on the bundle.
//!
//! One script does the reading, and writes only to scratch space. In the session's own VM that space is
//! memory, so a full disk is no obstacle. If that VM cannot save everything at the end, the script runs
//! again in a helper VM, on a copy of the disk.

pub mod lfs;
pub mod manifest;
mod subject;
#[cfg(test)]
mod tests;

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures_util::stream;
use paddock_protocol::{SessionId, api::SessionState, guest::Process, host_link::Goal};
use tempfile::TempPath;

pub use self::manifest::commit_id;
use self::manifest::{MAX_LFS_BYTES, MAX_LFS_FILES};
use super::{
    guest::{Guest, input},
    helper, seal,
};
use crate::{
    error::{Result, Retry, RunError},
    platform::{
        app::App,
        clock,
        objects::{self, read_file},
    },
    sessions,
    workflows::{
        runs::{
            machine::Event,
            progress::{Save, Setup},
            run::{REPO, StoredRun},
            setback::unless_worth_waiting,
        },
        shell::as_root_in_namespace,
    },
};

const SCRIPT: &str = concat!(
    include_str!("scratch.sh"),
    include_str!("commits.sh"),
    include_str!("lfs.sh"),
    include_str!("files.sh"),
    include_str!("setup.sh"),
    include_str!("result.sh"),
    include_str!("main.sh"),
);
pub const MAX_BUNDLE_BYTES: usize = 1 << 30;
pub const MAX_DIFF_BYTES: usize = 64 << 20;
const MAX_SETUP_FILES: usize = 200;
const DEFAULT_INTERVAL_SECONDS: u32 = 300;
const TURN_LIMIT: Duration = Duration::from_secs(60);
const SAVE_LIMIT: Duration = Duration::from_secs(600);

/// Where the script runs.
struct Place {
    prelude: &'static str,
    scratch: &'static str,
}

const IN_GUEST: Place =
    Place { prelude: include_str!("in_guest.sh"), scratch: "/run/paddock/save" };
const IN_RESCUE: Place =
    Place { prelude: include_str!("in_rescue.sh"), scratch: "/var/lib/paddock-save" };

impl Place {
    fn script(&self, run: &StoredRun, mode: &str, base: Option<&String>) -> Process {
        let started = run.progress.started_at.unwrap_or_default().timestamp().to_string();
        let base = base.map_or("", String::as_str);
        let subject = subject::of(&run.plan.request);
        let [bytes, files] = [MAX_LFS_BYTES.to_string(), MAX_LFS_FILES.to_string()];
        let arguments =
            [mode, REPO, self.scratch, base, &run.branch(), &started, &subject, &bytes, &files];
        as_root_in_namespace(self.prelude, self.scratch, SCRIPT, &arguments)
    }
}

/// Notes what the set-up has left, so that saves can tell the set-up's files from the agent's work.
pub async fn record_setup(app: &Arc<App>, run: &StoredRun) -> Result<Setup> {
    let process = IN_GUEST.script(run, "record", run.progress.cloned_commit.as_ref());
    let record = Guest::new(app, run, run.session()?).bytes(process, stream::empty()).await;
    let record = record.map_err(|error| error.about("cannot read what the set-up left"))?;
    let files = manifest::recorded_files(&record).take(MAX_SETUP_FILES);
    let files = files.map(|path| String::from_utf8_lossy(path).into_owned()).collect();
    let base_commit = manifest::recorded_base(&record)?;
    let object = run.put_object(app, "setup", &app.objects.draft(input(record)).await?).await?;
    Ok(Setup { base_commit, files, object })
}

pub async fn setup_record(app: &App, run: &StoredRun) -> Result<Vec<u8>> {
    match &run.progress.setup {
        Some(setup) => app.objects.bytes(&objects::of_run(run.id, &setup.object)).await,
        None => Ok(Vec::new()),
    }
}

async fn save(app: &Arc<App>, run: &StoredRun, session: SessionId, place: &Place) -> Result<Save> {
    let saved_at = clock::now();
    let process = place.script(run, "save", run.progress.base_commit.as_ref());
    let record = setup_record(app, run).await?;
    let fetch = async {
        let limit = MAX_BUNDLE_BYTES + MAX_LFS_BYTES as usize;
        let output = Guest::new(app, run, session).output(process, input(record), limit).await?;
        app.objects.draft(output).await
    };
    let output = clock::timeout(SAVE_LIMIT, fetch).await;
    let output = output.ok_or_else(|| RunError::step_failed("it took more than ten minutes"))??;
    let mut manifest = manifest::read(&output).await?;
    let start = manifest.length + manifest.lfs_bytes();
    match output.metadata()?.len().checked_sub(start) {
        None => return Err(RunError::step_failed("the contents of its LFS files are cut short")),
        Some(0) => return Ok(Save { saved_at, notes: manifest.notes, ..Save::default() }),
        Some(length) if length > MAX_BUNDLE_BYTES as u64 => {
            let why = format!("it is larger than {} MiB", MAX_BUNDLE_BYTES >> 20);
            return Err(RunError::step_failed(why));
        }
        Some(_) => {}
    }
    let bundle = app.objects.draft(read_file(&output, start, u64::MAX).await?).await?;
    let header = manifest::read_header(&bundle).await?;
    let lfs = lfs::store(app, run, &output, &mut manifest).await?;
    let object = Some(run.put_object(app, "bundle", &bundle).await?);
    let notes = manifest.notes;
    Ok(Save { saved_at, object, lfs, commit: header.work, others: header.others, notes })
}

/// The patch of what a save would now take for the result. Nothing is stored.
pub async fn diff_so_far(app: &Arc<App>, run: &StoredRun) -> Result<TempPath> {
    let session = sessions::load(&app.db, run.session()?).await?.session;
    if session.state != SessionState::Running || !session.host_online {
        return Err(sessions::not_running(&session));
    }
    // Each reading takes memory from the agent, so there is only one at a time.
    let busy =
        || RunError::NoWork(format!("another diff of {} is being made. Try again", run.name));
    let turn =
        app.leases.take_within(&format!("diff {}", run.id), TURN_LIMIT).await?.ok_or_else(busy)?;
    let process = IN_GUEST.script(run, "print_diff", run.progress.base_commit.as_ref());
    let fetch = async {
        let record = input(setup_record(app, run).await?);
        let patch =
            Guest::new(app, run, session.id).output(process, record, MAX_DIFF_BYTES).await?;
        app.objects.draft(patch).await
    };
    let patch = clock::timeout(SAVE_LIMIT, turn.hold(fetch)).await;
    patch.ok_or_else(|| RunError::step_failed("the diff took more than ten minutes"))?
}

pub async fn save_periodically(app: &Arc<App>, run: &StoredRun) -> Infallible {
    let seconds = run.attempt.limits.save_seconds.unwrap_or(DEFAULT_INTERVAL_SECONDS);
    loop {
        clock::sleep(Duration::from_secs(seconds.into())).await;
        save_meanwhile(app, run).await;
    }
}

/// A save before the run's end. A failure stops nothing.
pub async fn save_meanwhile(app: &Arc<App>, run: &StoredRun) {
    let stored = async {
        let saved = save(app, run, run.session()?, &IN_GUEST).await;
        // A save waits for a run that sleeps, and that wait is no failure to report.
        if saved.is_err() && sessions::load(&app.db, run.session()?).await?.asleep_since.is_some() {
            return Ok(());
        }
        run.store(app, Event::SavedMeanwhile(saved.map_err(|error| error.to_string()))).await
    };
    if let Err(error) = stored.await {
        tracing::warn!(run = %run.id, "its work was not saved this time: {error}");
    }
}

/// Saves what the agent has left, once nothing in its session can reach anything.
pub async fn save_at_end(app: &Arc<App>, run: &StoredRun) -> Result<()> {
    let session = run.session()?;
    let awake = seal::wake_sealed(app, run).await?;
    let stored = sessions::load(&app.db, session).await?;
    let saved = match awake {
        Ok(()) => save(app, run, session, &IN_GUEST).await,
        Err(why) => Err(RunError::step_failed(why)),
    };
    let is_store_full =
        saved.as_ref().is_err_and(|error| error.retry() == Retry::WhenStoreIsMended);
    let can_be_rescued = !is_store_full && stored.goal != Goal::Deleted && !stored.is_lost();
    let save = unless_worth_waiting(run, saved)?;
    run.store(app, Event::Saved { save, wake: stored.wake, can_be_rescued }).await
}

pub async fn rescue(app: &Arc<App>, run: &StoredRun) -> Result<()> {
    let saved = async { save(app, run, helper::start_rescuer(app, run).await?, &IN_RESCUE).await };
    run.store(app, Event::Rescued(unless_worth_waiting(run, saved.await)?)).await
}
