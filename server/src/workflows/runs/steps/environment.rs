//! Getting a run the template with its project's environment. Any number of runs can wait for one build, and
//! each copies the build's output into its own log.

use std::sync::Arc;

use paddock_protocol::{
    BuildId,
    api::{Build, BuildLog, Environment},
    guest::Process,
};
use paddock_text::devcontainer::LIFECYCLE;

use super::guest::Guest;
use crate::{
    error::{Result, RunError, unless_missing},
    platform::app::App,
    workflows::{
        builds::{
            self,
            denials::WAS_DENIED,
            environments::{self, Asker, Recipe},
            lifecycle::was_cut_short,
        },
        runs::{
            log,
            machine::Event,
            progress::AwaitedBuild,
            remedies,
            run::{REPO, StoredRun},
            watch,
        },
        shell::script,
    },
};

/// A run needs two builds at most, unless servers keep stopping under them.
const MAX_BUILDS: u32 = 8;

/// Waits for one build, or moves the run on if no build is left.
pub async fn prepare(app: &Arc<App>, run: &StoredRun, recipe: &Recipe) -> Result<()> {
    let progress = &run.progress.environment;
    if let Some(awaited) = progress.awaited {
        let build = copy_log(app, run, awaited).await?;
        return conclude(app, run, build).await;
    } else if progress.builds >= MAX_BUILDS {
        return Err(RunError::step_failed(format!(
            "the build of its environment was cut short {MAX_BUILDS} times. Start the run again"
        )));
    }
    let Environment { template, build } =
        environments::advance(app, run.team, recipe, Asker::Run).await?;
    let mut locked = run.lock(&app.db).await?;
    match build {
        Some(build) => {
            let progress = &mut locked.run.progress.environment;
            progress.awaited = Some(AwaitedBuild { id: build.id, cursor: 0 });
            progress.builds += 1;
            let heading = log::heading(&format!("building {template}"));
            log::append(&mut locked.tx, run.id, &heading).await?;
        }
        None => {
            if progress.builds == 0 {
                let source = recipe.definition.source();
                let note = format!("{source} has not changed since it was built as {template}");
                log::note(&mut locked.tx, run.id, &note).await?;
            }
            locked.run.progress.environment.template = Some(template);
            locked.apply(Event::Installed).await?;
        }
    }
    locked.commit().await
}

/// Returns the build once it has ended, or `None` if the build has been deleted.
async fn copy_log(app: &App, run: &StoredRun, awaited: AwaitedBuild) -> Result<Option<Build>> {
    let AwaitedBuild { id, mut cursor } = awaited;
    loop {
        let page = unless_missing(builds::log::read_unchecked(app, id, cursor).await)?;
        let Some(BuildLog { build, text, next_cursor }) = page else { return Ok(None) };
        cursor = next_cursor.unwrap_or(i64::MAX);
        store_page(app, run, id, cursor, &text, &build).await?;
        if next_cursor.is_none() {
            return Ok(Some(build));
        }
    }
}

async fn store_page(
    app: &App,
    run: &StoredRun,
    id: BuildId,
    cursor: i64,
    text: &str,
    build: &Build,
) -> Result<()> {
    let mut locked = run.lock(&app.db).await?;
    let progress = &mut locked.run.progress.environment;
    progress.awaited = Some(AwaitedBuild { id, cursor });
    for builder in [build.session, build.steps_session].into_iter().flatten() {
        if !progress.builders.contains(&builder) {
            progress.builders.push(builder);
        }
    }
    // The build's headings are no jobs of the run.
    let demote = |line: &str| match line.strip_prefix(log::HEADING) {
        Some(title) => format!("--> {title}"),
        None => line.to_owned(),
    };
    let text: String = text.split_inclusive('\n').map(demote).collect();
    log::append(&mut locked.tx, run.id, &text).await?;
    locked.commit().await
}

async fn conclude(app: &App, run: &StoredRun, build: Option<Build>) -> Result<()> {
    let failed = build.filter(|build| build.error.as_deref().is_some_and(|it| !was_cut_short(it)));
    let Some(build) = failed else {
        return run.update(&app.db, |run| run.progress.environment.awaited = None).await;
    };
    let what = match build.definition.from {
        Some(_) => "the agent could not be installed in its environment",
        None => "its environment could not be built",
    };
    // The run names the denials itself, after the last lines.
    let cause = build.error.unwrap_or_default();
    let cause = cause.split(WAS_DENIED).next().unwrap_or_default();
    let last_lines = log::last_lines(&log::tail(&app.db, run.id).await?);
    let mut reason = format!("{what}: {cause}\n{last_lines}");
    if let Some(builder) = build.steps_session.or(build.session) {
        reason += &watch::denials(app, run, builder).await?;
        if build.definition.from.is_none() {
            reason = remedies::for_next_run(app, run, builder, &reason).await?;
        }
    }
    Err(RunError::step_failed(reason))
}

pub fn is_dev_container(run: &StoredRun) -> bool {
    run.plan.environment.as_ref().is_some_and(|it| it.definition.devcontainer_text.is_some())
}

/// Runs a dev container's lifecycle commands in the fresh clone. Returns their exit status.
pub async fn run_lifecycle(guest: &Guest<'_>, run: &StoredRun) -> Result<u8> {
    // The step is being taken again, and had come as far as the set-up.
    if !is_dev_container(run) || run.attempt.job.as_deref() == Some("setup") {
        return Ok(0);
    }
    let process = Process { cwd: Some(REPO.to_owned()), ..script(r#"exec "$1" up"#, &[LIFECYCLE]) };
    Ok(guest.job("lifecycle", "dev container", process, "").await?.exit_code)
}

/// What a check runs if the work has changed a dependency: the commands that update a dev container, and `setup`.
pub fn setup_again(run: &StoredRun, setup: Option<&String>) -> Option<String> {
    match is_dev_container(run) {
        true => Some(format!("{LIFECYCLE} update; {}", setup.map_or("", String::as_str))),
        false => setup.cloned(),
    }
}
