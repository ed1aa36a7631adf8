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
    answers,
    guest::{Guest, input},
    interruption, outage, save,
    seal::{leaves_awake, wake_sealed},
};
use crate::{
    error::{ErrorKind, Result, RunError},
    platform::app::App,
    sessions::{self, intent, settling},
    workflows::{
        runs::{
            instructions::Instruction,
            judge::{self, FirstCall},
            log,
            machine::Event,
            progress::Verdict,
            run::{self, REPO, StoredRun},
            setback::unless_retriable,
            task::{self, CHECK_OUTPUT_PATH},
            watch::{self, looping, provider},
        },
        shell::busybox_script,
    },
};

const ANSWER_LIMIT: Duration = Duration::from_secs(60);
const MAX_LAST_WORDS: usize = 1000;

pub async fn work(app: &Arc<App>, run: &StoredRun) -> Result<()> {
    let request = &run.plan.request;
    let outages = &run.attempt.outages;
    let (argv, mut env) = match run.profile() {
        Some(profile) => {
            let resumes = run.attempt.resumes || task::carries_on(run);
            (profile.argv(request.model.as_deref(), resumes), profile.env.clone())
        }
        None => (request.command.clone(), Default::default()),
    };
    let guest = Guest::new(app, run, run.session()?);
    env.insert("PADDOCK_ATTEMPT".to_owned(), run.attempt.number.to_string());
    if run.attempt.failed_check.is_some() {
        env.insert("PADDOCK_CHECK_OUTPUT".to_owned(), CHECK_OUTPUT_PATH.to_owned());
    }
    let process = Process {
        command: Command::Argv(argv),
        env,
        cwd: Some(REPO.to_owned()),
        ..Process::default()
    };
    let prompt = task::input(run);
    let phase = outages.job();
    let job = async {
        if let Some(output) = run.attempt.failed_check.clone().filter(|_| run.attempt.job.is_none())
        {
            let write = busybox_script(r#""$0" rm -f "$1"; "$0" cat >"$1""#, &[CHECK_OUTPUT_PATH]);
            // A full disk is for the agent to mend, and the agent's prompt has the output's end too.
            let _ = unless_retriable(guest.text(write, input(output)).await)?;
        }
        let ending = tokio::select! {
            ending = guest.job(&phase, outages.heading(), process, &prompt) => ending,
            never = interruption::when_due(app, run, &guest) => match never {},
            never = watch::monitor(app, run) => match never {},
            never = save::save_periodically(app, run) => match never {},
        };
        Box::pin(wait_for_answers(app, run, ending)).await
    };
    let exit = tokio::select! {
        exit = watch::unless_cut_off(app, run, run.session()?, job) => exit,
        moved = until_moved_on(app, run) => return moved,
    };
    let exit = match exit {
        Err(error) if error.is_refusal() => Err((RunOutcome::Interrupted, error.to_string())),
        exit => exit?,
    };
    let is_told = interruption::is_told(&run.refreshed(&app.db).await?);
    if let Some(ending) = exit.as_ref().ok().filter(|_| !is_told)
        && let Some(quit) = outage::detect(app, run, ending).await?
    {
        return outage::begin_wait(app, run, quit).await;
    }
    interruption::store_exit(app, run, exit).await
}

/// Passes on how the agent's job has ended, once the agent has no more to learn of its questions.
async fn wait_for_answers(
    app: &App,
    run: &StoredRun,
    ending: Result<ExecEnding>,
) -> Result<ExecEnding> {
    let is_lost =
        matches!(&ending, Err(error) if *error.kind() == ErrorKind::Run(RunError::JobLost));
    if ending.is_err() && !is_lost {
        return ending;
    }
    answers::await_all(app, run).await?;
    answers::tell(app, run).await?;
    let instructions = run.refreshed(&app.db).await?.attempt.instructions.pending().to_vec();
    // A run that has woken without its memory still has its disk, and with that its agent's conversation.
    if is_lost && instructions.iter().any(|it| matches!(it, Instruction::Answer { .. })) {
        return Ok(ExecEnding {
            exit_code: 128 + SIGKILL,
            signal: Some(SIGKILL),
            timed_out: false,
        });
    }
    ending
}

/// A run that is sealed as it is cancelled goes on to be saved, whatever its agent does.
async fn until_moved_on(app: &App, run: &StoredRun) -> Result<()> {
    let has_moved = |now: &StoredRun| now.state != run.state;
    while !has_moved(&run::wait(app, run.id, settling::SETTLE_LIMIT, has_moved).await?) {}
    Ok(())
}

pub async fn conclude(app: &Arc<App>, run: &StoredRun) -> Result<()> {
    let guest = Guest::new(app, run, run.session()?);
    let phase = run.attempt.outages.job();
    let name = guest.job_name(&phase)?;
    let is_awake = wake_sealed(app, run).await?.is_ok();
    let mut found = None;
    if is_awake
        && let Ok(Ok(job)) = timeout(ANSWER_LIMIT, guest.ask(JobRequest::Show(name.clone()))).await
    {
        // An agent that was waiting for its provider had ended, but that is not why the attempt ends.
        found = job.and_then(|job| job.ending).filter(|_| run.attempt.outages.wait.is_none());
    }
    if is_awake {
        let silence = async {
            match guest.ask(JobRequest::Signal(name, SIGKILL)).await? {
                Some(_) => guest.follow(&phase, run.attempt.outages.heading()).await.map(drop),
                None => Ok(()),
            }
        };
        // The job may be long gone, and what it printed is in the log already.
        let _ = timeout(ANSWER_LIMIT, silence).await;
    }
    let output = log::tail(&app.db, run.id).await?;
    provider::judge_brief_start(app, &run.refreshed(&app.db).await?).await?;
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
    let who = if run.profile().is_some() { "the agent" } else { "the command" };
    let admits_failure = run.profile().is_some() && transcript::ends_in_failure(output);
    let first_call = first_call(app, &now, status != 0 || admits_failure).await?;
    match judge::ending(who, status, first_call) {
        ending @ (RunOutcome::Succeeded, _) if !admits_failure => {
            run.update(&app.db, StoredRun::note_under_way).await.map(|()| ending)
        }
        (outcome, why) => {
            let why = match outcome {
                RunOutcome::Succeeded => "the agent ended with an error".to_owned(),
                _ => why,
            };
            let why = format!("{why}\n{}", log::last_lines(output));
            let denials = watch::denials(app, run, session).await?;
            Ok((RunOutcome::Failed, why.trim_end().to_owned() + &denials))
        }
    }
}

/// What the host's events say of the calls of an agent that has ended. A command needs no model.
async fn first_call(app: &App, run: &StoredRun, has_failed: bool) -> Result<FirstCall> {
    if run.profile().is_none() {
        return Ok(FirstCall::Worked);
    }
    let has_all_events = watch::await_events(app, run).await?;
    let main = provider::main_model(&app.db, run).await?;
    let has_worked = main.worked_at.is_some()
        || main.has_worked_with_any
        || (run.attempt.is_under_way && main.failing.is_none());
    Ok(match main.failing {
        _ if has_worked && !has_failed => FirstCall::Worked,
        _ if !has_all_events => FirstCall::Unknown,
        Some((failure, _)) => FirstCall::Refused(failure.why),
        None if has_worked || run.plan.secret.is_none() => FirstCall::Worked,
        None => FirstCall::Awaited,
    })
}

pub async fn pause_session(app: &App, run: &StoredRun) -> Result<()> {
    // By now the agent's last requests have had the time of the save to arrive.
    if run.attempt.reopening.is_none() {
        watch::await_events(app, run).await?;
        looping::flag(app, run).await?;
    }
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
