//! The agent's job, from its start until its session is put to sleep.

use std::{sync::Arc, time::Duration};

use paddock_protocol::{
    api::{ExecEnding, RunOutcome},
    guest::{Command, JobRequest, Process, SIGKILL},
    host_link::Goal,
};
use paddock_text::transcript::{self, Entry};
use tokio::time::timeout;

use super::{
    guest::Guest,
    save,
    seal::{leaves_awake, wake_sealed},
};
use crate::{
    error::Result,
    platform::app::App,
    sessions::{self, intent, settling},
    workflows::runs::{
        judge::{self, FirstCall},
        log,
        machine::Event,
        progress::{AGENT_JOB, Verdict},
        run::{self, REPO, StoredRun},
        watch,
    },
};

const ANSWER_LIMIT: Duration = Duration::from_secs(60);
const MAX_LAST_WORDS: usize = 1000;

pub async fn work(app: &Arc<App>, run: &StoredRun) -> Result<()> {
    let request = &run.plan.request;
    let (argv, env) = match run.profile() {
        Some(profile) => {
            (profile.argv(request.model.as_deref(), run.attempt.resumes), profile.env.clone())
        }
        None => (request.command.clone(), Default::default()),
    };
    let process = Process {
        command: Command::Argv(argv),
        env,
        cwd: Some(REPO.to_owned()),
        ..Process::default()
    };
    let guest = Guest::new(app, run, run.session()?);
    let prompt = run.attempt.prompt.as_deref().unwrap_or_default();
    let job = async {
        tokio::select! {
            ending = guest.job(AGENT_JOB, AGENT_JOB, process, prompt) => ending,
            never = watch::monitor(app, run) => match never {},
            never = save::save_periodically(app, run) => match never {},
        }
    };
    let exit = tokio::select! {
        exit = watch::unless_cut_off(app, run, run.session()?, job) => exit,
        moved = until_moved_on(app, run) => return moved,
    };
    let exit = match exit {
        Err(error) if error.is_refusal() => Err((RunOutcome::Interrupted, error.to_string())),
        exit => exit?,
    };
    run.store(app, Event::AgentExited(exit)).await
}

/// A run that is sealed as it is cancelled goes on to be saved, whatever its agent does.
async fn until_moved_on(app: &App, run: &StoredRun) -> Result<()> {
    let has_moved = |now: &StoredRun| now.state != run.state;
    while !has_moved(&run::wait(app, run.id, settling::SETTLE_LIMIT, has_moved).await?) {}
    Ok(())
}

pub async fn conclude(app: &Arc<App>, run: &StoredRun) -> Result<()> {
    let guest = Guest::new(app, run, run.session()?);
    let name = guest.job_name(AGENT_JOB)?;
    let is_awake = wake_sealed(app, run).await?.is_ok();
    let mut found = None;
    if is_awake
        && let Ok(Ok(job)) = timeout(ANSWER_LIMIT, guest.ask(JobRequest::Show(name.clone()))).await
    {
        found = job.and_then(|job| job.ending);
    }
    if is_awake {
        let silence = async {
            guest.ask(JobRequest::Signal(name, SIGKILL)).await?;
            guest.follow(AGENT_JOB).await
        };
        // The job may be long gone, and what it printed is in the log already.
        let _ = timeout(ANSWER_LIMIT, silence).await;
    }
    let output = log::tail(&app.db, run.id).await?;
    let ending = find_ending(app, run, found, &output).await?;
    let last_words = transcript::entries(&output).into_iter().rev().find_map(|entry| match entry {
        Entry::Said(words) => Some(words.trim().chars().take(MAX_LAST_WORDS).collect()),
        _ => None,
    });
    run.store(app, Event::Concluded { ending, last_words }).await
}

/// `found` is how the job is seen to have ended now, if the job was given up on before.
async fn find_ending(
    app: &App,
    run: &StoredRun,
    found: Option<ExecEnding>,
    output: &str,
) -> Result<Verdict> {
    let session = run.session()?;
    let now = run::load(&app.db, run.id).await?;
    let attempt = now.attempt.clone();
    let cutoff = watch::cutoff(run, &sessions::load(&app.db, session).await?);
    let status = match (cutoff, attempt.stop, found.map(Ok).or(attempt.exit)) {
        (Some(verdict @ (RunOutcome::OverBudget, _)), ..)
        | (_, Some(verdict), _)
        | (Some(verdict), ..)
        | (.., Some(Err(verdict))) => return Ok(verdict),
        (.., ending) => ending.and_then(Result::ok).map_or(u8::MAX, |ending| ending.exit_code),
    };
    let mut first_call = watch::first_call(app, run).await?;
    if !matches!(first_call, FirstCall::Worked) {
        let has_all_events = watch::await_events(app, &now).await?;
        first_call = match watch::first_call(app, run).await? {
            FirstCall::Awaited | FirstCall::Refused { .. } if !has_all_events => FirstCall::Unknown,
            first_call => first_call,
        };
    }
    let who = if run.profile().is_some() { "the agent" } else { "the command" };
    match judge::ending(who, status, first_call) {
        ending @ (RunOutcome::Succeeded, _) => {
            run.update(&app.db, StoredRun::note_under_way).await.map(|()| ending)
        }
        (outcome, why) => {
            let why = format!("{why}\n{}", log::last_lines(output));
            Ok((outcome, why.trim_end().to_owned() + &watch::denials(app, session).await?))
        }
    }
}

pub async fn pause_session(app: &App, run: &StoredRun) -> Result<()> {
    let session = run.session()?;
    let mut locked = run.lock(&app.db).await?;
    if !leaves_awake(run) {
        let is_stopped = intent::lock(&mut locked.tx, session).await?.goal == Goal::Stopped;
        // The session stays sealed until someone wakes it, also if it cannot be paused.
        let goal = (!is_stopped).then_some(Goal::Paused);
        let seal = locked.supervise(session, goal, |run| {
            run.is_sealed = true;
            run.deadline = None;
        });
        seal.await?;
    }
    locked.apply(Event::Rested).await?;
    locked.commit().await
}
