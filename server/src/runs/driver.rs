//! Takes one run from state to state. It reads the row afresh for each step, and so needs no memory.

use std::{sync::Arc, time::Duration};

use futures_util::stream;
use paddock_protocol::{
    RunId,
    api::{BuildState, RunOutcome, RunState},
    guest::{Command, Process},
    host_link::Goal,
};
use tokio::time::sleep;

use super::{
    ACTOR, Locked, StoredRun, Verdict, check,
    guest::{Guest, REPO, script},
    log, save, until_running, watch,
};
use crate::{
    App,
    error::{Error, Result},
    objects,
    sessions::{self, lifecycle},
    snapshots::{self, Purpose, outcomes},
    templates::agents,
};

pub const SNAPSHOT_LABEL: &str = "before-agent";
const RETRY_PAUSE: Duration = Duration::from_secs(2);
const UPLOAD: &str = "/workspace/.uploaded.bundle";

pub async fn drive(app: Arc<App>, id: RunId) {
    loop {
        let ended = tokio::select! {
            () = take_steps(&app, id) => return,
            verdict = watch::until_abandoned(&app, id) => abandon(&app, id, verdict).await,
        };
        if let Err(error) = ended {
            tracing::warn!(run = %id, "{error}");
        }
    }
}

async fn take_steps(app: &Arc<App>, id: RunId) {
    loop {
        let stepped = match super::load(&app.db, id).await {
            Ok(run) if matches!(run.state, RunState::Queued | RunState::Ended) => return,
            Ok(run) => step(app, &run).await,
            Err(error) => Err(error),
        };
        if let Err(error) = stepped {
            tracing::debug!(run = %id, "trying again: {error}");
            sleep(RETRY_PAUSE).await;
        }
    }
}

/// What was last saved is all that there is, until the run is continued.
async fn abandon(app: &App, id: RunId, verdict: Verdict) -> Result<()> {
    let mut locked = Locked::take(&app.db, id).await?;
    if locked.run.state < RunState::Checking {
        locked.run.progress.attempt.save_error = Some("its host is offline".to_owned());
    }
    locked.end(verdict).await?;
    locked.commit().await
}

async fn step(app: &Arc<App>, run: &StoredRun) -> Result<()> {
    let stepped = match run.state {
        RunState::Installing => install(app, run).await.map(Ok),
        RunState::Cloning => watch::unless_cut_off(app, run, run.session()?, clone(app, run)).await,
        RunState::SettingUp => {
            watch::unless_cut_off(app, run, run.session()?, set_up(app, run)).await
        }
        RunState::Running => tokio::select! {
            worked = work(app, run) => worked.map(Ok),
            moved = until_moved_on(app, run) => moved.map(Ok),
        },
        RunState::Saving => save::finish(app, run).await.map(Ok),
        RunState::Checking => check::verify(app, run).await.map(Ok),
        RunState::Queued | RunState::Ended => return Ok(()),
    };
    match stepped {
        Ok(Ok(())) => Ok(()),
        Ok(Err(verdict)) => give_up(app, run, verdict).await,
        Err(error)
            if matches!(
                error.code(),
                "no_capacity" | "over_quota" | "no_host" | "host_offline" | "not_adopted"
            ) =>
        {
            if run.progress.attempt.waiting_for != Some(error.to_string()) {
                run.update(&app.db, |run| {
                    run.progress.attempt.waiting_for = Some(error.to_string())
                })
                .await?;
            }
            Err(error)
        }
        Err(error) if error.is_refusal() => {
            give_up(app, run, (RunOutcome::Failed, error.to_string())).await
        }
        Err(error) => Err(error),
    }
}

/// A run that is sealed as it is cancelled goes on to be saved, whatever its agent does.
async fn until_moved_on(app: &App, run: &StoredRun) -> Result<()> {
    let has_moved = |now: &StoredRun| now.state != run.state;
    while !has_moved(&super::wait(app, run.id, lifecycle::SETTLE_LIMIT, has_moved).await?) {}
    Ok(())
}

/// Before the agent has started there is no work to keep, and the name is wanted for the next try.
async fn give_up(app: &App, run: &StoredRun, mut verdict: Verdict) -> Result<()> {
    if let Some(session) = run.session.filter(|_| run.progress.base_commit.is_none()) {
        verdict = watch::cutoff(run, &sessions::load(&app.db, session).await?).unwrap_or(verdict);
        verdict.1 += &watch::denials(app, session).await?;
        lifecycle::halt(&app.db, ACTOR, session, Goal::Deleted).await?;
    }
    let mut locked = run.lock(&app.db).await?;
    locked.end(locked.run.progress.attempt.stop.clone().unwrap_or(verdict)).await?;
    locked.commit().await
}

async fn install(app: &Arc<App>, run: &StoredRun) -> Result<()> {
    let name = run
        .plan
        .request
        .session
        .template
        .clone()
        .ok_or_else(|| Error::internal("the run has no template"))?;
    let mut awaited = None;
    loop {
        let template = agents::find(&app.db, run.team, &name).await?;
        if template.as_ref().is_some_and(|template| template.built_at.is_some()) {
            return run.update(&app.db, |run| run.state = RunState::Queued).await;
        }
        match template.and_then(|template| template.last_build) {
            Some(build) if build.state == BuildState::Building => awaited = Some(build.id),
            Some(build) if awaited == Some(build.id) => {
                let cause = build.error.unwrap_or_default();
                return Err(Error::invalid(format!(
                    "the agent could not be installed: {cause}. See `paddock template logs {name}`"
                )));
            }
            _ => {
                let definition = run.plan.install.clone();
                let definition =
                    definition.ok_or_else(|| Error::internal("the run has nothing to install"))?;
                match agents::install(app.clone(), run.team, name.clone(), definition).await {
                    Err(error) if error.code() == "busy" => {}
                    started => awaited = Some(started?),
                }
            }
        }
        sleep(RETRY_PAUSE / 4).await;
    }
}

async fn clone(app: &Arc<App>, run: &StoredRun) -> Result<()> {
    let (request, guest) = (&run.plan.request, Guest::new(app, run, run.session()?));
    until_running(app, run.session()?).await?;
    let (source, base) = match request.upload {
        Some(upload) if !run.progress.attempt.has_job => {
            let content = app.objects.read(&objects::upload(run.team, upload)).await?;
            guest.text(script(r#"cat >"$1""#, &[UPLOAD]), content).await.map(|_| (UPLOAD, None))?
        }
        Some(_) => (UPLOAD, None),
        None => (request.repo.as_deref().unwrap_or_default(), request.base.as_deref()),
    };
    let start = base.map_or("HEAD".to_owned(), |base| format!("refs/heads/{base}"));
    let process = script(include_str!("clone.sh"), &[REPO, source, &start, &run.branch()]);
    succeed(app, run, "the clone", guest.job("clone", process, "").await?.exit_code).await?;
    run.update(&app.db, |run| run.state = RunState::SettingUp).await
}

async fn set_up(app: &Arc<App>, run: &StoredRun) -> Result<()> {
    let (request, session) = (&run.plan.request, run.session()?);
    let guest = Guest::new(app, run, session);
    let Some(snapshot) = run.progress.snapshot else {
        if let Some(line) = &request.setup {
            succeed(app, run, "the set-up", guest.job("setup", shell(line), "").await?.exit_code)
                .await?;
        }
        for (path, content) in run.profile().iter().flat_map(|profile| &profile.files) {
            let write = script(
                r#"cd && mkdir -p -- "$(dirname -- "$1")" && printf %s "$2" >"$1""#,
                &[path, content],
            );
            guest.text(write, stream::empty()).await?;
        }
        let mut locked = run.lock(&app.db).await?;
        let stored = lifecycle::lock(&mut locked.tx, session).await?;
        let label = request.keep_prepared.as_ref().map_or(SNAPSHOT_LABEL, |label| label.as_str());
        locked.run.progress.snapshot =
            Some(snapshots::order(&mut locked.tx, &stored, run.owner, label, Purpose::Keep).await?);
        return locked.commit().await;
    };
    outcomes::wait(app, session, snapshot.0, "snapshot_failed").await?;
    let base =
        guest.text(script(r#"git -C "$1" rev-parse HEAD"#, &[REPO]), stream::empty()).await?;
    let base = save::commit_id(base.trim())?;
    run.update(&app.db, |run| {
        (run.progress.base_commit, run.state) = (Some(base), RunState::Running)
    })
    .await
}

async fn succeed(app: &App, run: &StoredRun, what: &str, exit_code: u8) -> Result<()> {
    if exit_code == 0 {
        return Ok(());
    }
    let last_lines = log::last_lines(&log::tail(&app.db, run.id).await?);
    Err(Error::invalid(format!("{what} ended with status {exit_code}:\n{last_lines}")))
}

pub fn shell(line: &str) -> Process {
    Process {
        command: Command::Shell(line.into()),
        cwd: Some(REPO.to_owned()),
        ..Process::default()
    }
}

async fn work(app: &Arc<App>, run: &StoredRun) -> Result<()> {
    let (request, attempt, session) = (&run.plan.request, &run.progress.attempt, run.session()?);
    let (argv, env) = match run.profile() {
        Some(profile) => {
            (profile.argv(request.model.as_deref(), attempt.resumes), profile.env.clone())
        }
        None => (request.command.clone(), Default::default()),
    };
    let process = Process {
        command: Command::Argv(argv),
        env,
        cwd: Some(REPO.to_owned()),
        ..Process::default()
    };
    let guest = Guest::new(app, run, session);
    let job = async {
        tokio::select! {
            ending = guest.job("agent", process, attempt.prompt.as_deref().unwrap_or_default()) => ending,
            never = watch::attend(app, run) => match never {},
            never = save::now_and_then(app, run) => match never {},
        }
    };
    let exit = match watch::unless_cut_off(app, run, session, job).await {
        Err(error) if error.is_refusal() => Err((RunOutcome::Interrupted, error.to_string())),
        exit => exit?,
    };
    run.update(&app.db, |run| {
        (run.progress.attempt.exit, run.state) = (Some(exit), RunState::Saving)
    })
    .await
}
