//! The agent's job, from its start until its session is put to sleep.

use std::{sync::Arc, time::Duration};

use paddock_protocol::{
    api::{ExecEnding, RunOutcome},
    guest::{Command, JobRequest, Process, SIGKILL},
    host_link::Goal,
};
use paddock_text::transcript::{self, Entry};
use tokio::time::timeout;

use super::save;
use crate::{
    error::Result,
    platform::{app::App, clock},
    sessions::{self, lifecycle},
    workflows::runs::{
        self, REPO, StoredRun,
        driver::unless_retriable,
        guest::Guest,
        judge::{self, FirstCall},
        log,
        machine::Event,
        progress::Verdict,
        until_running, watch,
    },
};

pub const JOB: &str = "agent";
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
            ending = guest.job(JOB, JOB, process, prompt) => ending,
            never = watch::attend(app, run) => match never {},
            never = save::now_and_then(app, run) => match never {},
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
    while !has_moved(&runs::wait(app, run.id, lifecycle::SETTLE_LIMIT, has_moved).await?) {}
    Ok(())
}

/// Cuts the session off from everything, and takes it out of any pause. Returns why that left it
/// without a running VM, if it did. A session that someone has stopped stays so.
pub async fn wake_sealed(app: &App, run: &StoredRun) -> Result<Result<(), String>> {
    let session = run.session()?;
    let mut locked = run.lock(&app.db).await?;
    let is_stopped = lifecycle::lock(&mut locked.tx, session).await?.goal == Goal::Stopped;
    if !leaves_awake(run) {
        let goal = (!is_stopped).then_some(Goal::Running);
        // With a deadline, its host does not take the session for an ended run's, and pause it as idle.
        let deadline = clock::now() + lifecycle::SETTLE_LIMIT;
        let seal = locked.supervise(session, goal, |run| {
            run.is_sealed = true;
            run.deadline.get_or_insert(deadline);
        });
        if let Err(why) = unless_retriable(seal.await)? {
            return Ok(Err(why));
        }
        locked.run.attempt.sealed_at.get_or_insert(clock::now());
    }
    locked.commit().await?;
    match is_stopped {
        true => Ok(Err("its session is stopped".to_owned())),
        false => unless_retriable(until_running(app, session).await.map(drop)),
    }
}

fn leaves_awake(run: &StoredRun) -> bool {
    run.attempt.reopening.as_ref().is_some_and(|it| it.leaves_awake)
}

pub async fn conclude(app: &Arc<App>, run: &StoredRun) -> Result<()> {
    let guest = Guest::new(app, run, run.session()?);
    let name = guest.job_name(JOB)?;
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
            guest.follow(JOB).await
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

/// `found` is how the job is seen to have ended now, if it was given up on before.
async fn find_ending(
    app: &App,
    run: &StoredRun,
    found: Option<ExecEnding>,
    output: &str,
) -> Result<Verdict> {
    let session = run.session()?;
    let now = runs::load(&app.db, run.id).await?;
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

pub async fn rest(app: &App, run: &StoredRun) -> Result<()> {
    let session = run.session()?;
    let mut locked = run.lock(&app.db).await?;
    if !leaves_awake(run) {
        let is_stopped = lifecycle::lock(&mut locked.tx, session).await?.goal == Goal::Stopped;
        // It stays sealed until someone wakes it, also if it cannot be paused.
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

impl StoredRun {
    pub fn note_under_way(&mut self) {
        self.attempt.is_under_way = true;
        self.progress.has_history = true;
    }
}
