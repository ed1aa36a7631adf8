//! The steps before the agent starts.

use std::{sync::Arc, time::Duration};

use futures_util::stream;
use paddock_protocol::{SnapshotId, api::BuildState, guest::Process, run::SNAPSHOT_LABEL};
use tokio::time::sleep;

pub use super::clone::clone;
use super::{access, environment, git, guest::Guest, save};
use crate::{
    error::{Error, ErrorKind, Result, RunError, TemplateError},
    platform::app::App,
    sessions::{
        intent,
        snapshots::{self, outcomes},
        store::snapshots::Purpose,
    },
    workflows::{
        builds::agents,
        runs::{
            log,
            machine::Event,
            run::{REPO, StoredRun},
            setback::unless_retriable,
        },
        shell::{script, strict, syntax_check},
    },
};

const BUILD_POLL: Duration = Duration::from_millis(500);

pub async fn install(app: &Arc<App>, run: &StoredRun) -> Result<()> {
    if let Some(recipe) = &run.plan.environment {
        return environment::prepare(app, run, recipe).await;
    }
    let name = run.plan.request.session.template.clone();
    let name = name.ok_or_else(|| Error::internal("the run has no template"))?;
    let mut awaited = None;
    loop {
        let template = agents::find(&app.db, run.team, &name).await?;
        if template.as_ref().is_some_and(|template| template.built_at.is_some()) {
            return run.store(app, Event::Installed).await;
        }
        match template.and_then(|template| template.last_build) {
            Some(build) if build.state == BuildState::Building => awaited = Some(build.id),
            Some(build) if awaited == Some(build.id) => {
                let cause = build.error.unwrap_or_default();
                return Err(RunError::step_failed(format!(
                    "the agent could not be installed: {cause}. See `paddock template logs {name}`"
                )));
            }
            _ => {
                let definition = run.plan.install.clone();
                let definition =
                    definition.ok_or_else(|| Error::internal("the run has nothing to install"))?;
                match agents::install(app.clone(), run.team, name.clone(), definition).await {
                    Err(error)
                        if matches!(
                            error.kind(),
                            ErrorKind::Template(TemplateError::BeingBuilt { .. })
                        ) => {}
                    started => awaited = Some(started?),
                }
            }
        }
        sleep(BUILD_POLL).await;
    }
}

/// Completes the checkout, and notes its commit.
pub async fn read_base(app: &Arc<App>, run: &StoredRun) -> Result<()> {
    let guest = Guest::new(app, run, run.session()?);
    let complete = async {
        git::set_identity(&guest, run).await?;
        let status = git::check_out_lfs(app, &guest, run).await?;
        require_success(app, run, "checking out the LFS files", status).await
    };
    let head = guest.text(script(r#"git -C "$1" rev-parse HEAD"#, &[REPO]), stream::empty());
    // Neither is cancelled halfway if the other fails.
    let (completed, head) = tokio::join!(complete, head);
    let head = completed.and(head)?;
    run.store(app, Event::BaseRead(save::commit_id(head.trim())?)).await
}

pub async fn set_up(app: &Arc<App>, run: &StoredRun) -> Result<()> {
    let guest = Guest::new(app, run, run.session()?);
    // The syntax is checked now, or a slip in the check would show only after the agent has finished.
    if let Some(text) = &run.plan.request.check
        && let Err(why) = unless_retriable(guest.text(syntax_check(text), stream::empty()).await)?
    {
        return Err(RunError::step_failed(format!("the check is not a valid script: {why}")));
    }
    let status = environment::run_lifecycle(&guest, run).await?;
    require_success(app, run, "a command of the dev container", status).await?;
    if let Some(text) = &run.plan.request.setup {
        let ending = guest
            .job("setup", "setup", Process { cwd: Some(REPO.to_owned()), ..strict(text) }, "")
            .await?;
        require_success(app, run, "the set-up", ending.exit_code).await?;
    }
    if run.plan.request.setup.is_some() || environment::is_dev_container(run) {
        // The set-up may have moved the hooks into the checkout. Git LFS would add its own there at the agent's
        // first git command, and those would pass for the agent's work.
        git::enable_lfs(&guest).await?;
    }
    for (path, content) in run.profile().iter().flat_map(|profile| &profile.files) {
        let write = script(
            r#"cd && mkdir -p -- "$(dirname -- "$1")" && printf %s "$2" >"$1""#,
            &[path, content],
        );
        guest.text(write, stream::empty()).await?;
    }
    run.store(app, Event::SetUp(save::record_setup(app, run).await?)).await
}

/// The set-up's access ends first, so that the snapshot holds no connection which that access has opened.
pub async fn order_snapshot(app: &App, run: &StoredRun) -> Result<()> {
    access::end_setup(app, run, run.session()?).await?;
    let mut locked = run.lock(&app.db).await?;
    let stored = intent::lock(&mut locked.tx, run.session()?).await?;
    let label = run.plan.request.keep_prepared.as_ref().map_or(SNAPSHOT_LABEL, |it| it.as_str());
    let snapshot =
        snapshots::order(&mut locked.tx, &stored, run.owner, label, Purpose::Keep).await?;
    locked.apply(Event::SnapshotOrdered(snapshot)).await?;
    locked.commit().await
}

pub async fn await_snapshot(app: &App, run: &StoredRun, snapshot: SnapshotId) -> Result<()> {
    outcomes::await_snapshot(app, run.session()?, snapshot).await?;
    run.store(app, Event::SnapshotTaken).await
}

async fn require_success(app: &App, run: &StoredRun, what: &str, exit_code: u8) -> Result<()> {
    if exit_code == 0 {
        return Ok(());
    }
    let last_lines = log::last_lines(&log::tail(&app.db, run.id).await?);
    Err(RunError::step_failed(format!("{what} ended with status {exit_code}:\n{last_lines}")))
}
