//! Getting a run's work out of its session, as a git bundle. The server never runs git on it.

use std::{convert::Infallible, path::Path, sync::Arc, time::Duration};

use chrono::Utc;
use futures_util::stream;
use paddock_protocol::guest::SIGKILL;
use paddock_protocol::{
    api::{ExecEnding, RunOutcome, RunState, SessionState},
    guest::JobRequest,
    host_link::Goal,
    run::transcript::{self, Entry},
};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    time::{sleep, timeout},
};

use super::{
    ACTOR, StoredRun, Verdict,
    guest::{Guest, REPO, script},
    log, until_running,
    watch::{self, FirstCall},
};
use crate::{
    App,
    error::{Error, Result},
    objects,
    sessions::{self, lifecycle},
};

pub const WORK_REF: &str = "refs/paddock/work";
const MAX_BUNDLE_BYTES: usize = 1 << 30;
const MAX_HEADER_BYTES: u64 = 1 << 20;
const DEFAULT_INTERVAL_SECONDS: u32 = 300;
const SAVE_LIMIT: Duration = Duration::from_secs(600);
const ANSWER_LIMIT: Duration = Duration::from_secs(60);

pub struct Header {
    /// `None` if only other branches have changed.
    pub work: Option<String>,
    /// Where the pack starts.
    pub length: u64,
}

pub fn commit_id(text: &str) -> Result<String> {
    let is_id = text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_id.then(|| text.to_owned()).ok_or_else(|| Error::invalid("git gave no SHA-1 commit id"))
}

pub async fn read_header(bundle: &Path) -> Result<Header> {
    let mut reader = BufReader::new(tokio::fs::File::open(bundle).await?.take(MAX_HEADER_BYTES));
    let (mut header, mut line) = (Header { work: None, length: 0 }, Vec::new());
    while line != b"\n" {
        line.clear();
        if reader.read_until(b'\n', &mut line).await? == 0
            || (header.length == 0 && line != b"# v2 git bundle\n")
        {
            return Err(Error::invalid("what git printed is not a bundle"));
        }
        header.length += line.len() as u64;
        if let Some((id, WORK_REF)) = String::from_utf8_lossy(line.trim_ascii_end()).split_once(' ')
            && header.work.replace(commit_id(id)?).is_some()
        {
            return Err(Error::invalid("the bundle names its work twice"));
        }
    }
    Ok(header)
}

/// Replaces the saved work only once all of the new has come.
async fn save(app: &Arc<App>, run: &StoredRun, is_final: bool) -> Result<()> {
    let base = run.progress.base_commit.as_deref().unwrap_or_default();
    let process =
        script(include_str!("save.sh"), &[REPO, base, &is_final.to_string(), &run.branch()]);
    let fetch = async {
        let bundle = Guest::new(app, run, run.session()?)
            .output(process, stream::empty(), MAX_BUNDLE_BYTES)
            .await?;
        app.objects.draft(bundle).await
    };
    let draft = timeout(SAVE_LIMIT, fetch)
        .await
        .map_err(|_| Error::invalid("it took more than ten minutes"))??;
    let (target, is_empty) = (objects::of_run(run.id, "bundle"), draft.metadata()?.len() == 0);
    let head = if is_empty { None } else { read_header(&draft).await?.work };
    app.objects.put(&target, &draft).await?;
    let mut locked = run.lock(&app.db).await?;
    (locked.run.progress.head_commit, locked.run.progress.saved_at) = (head, Some(Utc::now()));
    locked.commit().await
}

pub async fn now_and_then(app: &Arc<App>, run: &StoredRun) -> Infallible {
    let seconds = run.progress.attempt.limits.save_seconds.unwrap_or(DEFAULT_INTERVAL_SECONDS);
    loop {
        sleep(Duration::from_secs(seconds.into())).await;
        if let Err(error) = save(app, run, false).await {
            tracing::warn!(run = %run.id, "its work was not saved this time: {error}");
        }
    }
}

/// Cuts the session off from everything, finds out how the agent ended, and saves what it left.
pub async fn finish(app: &Arc<App>, run: &StoredRun) -> Result<()> {
    let session = run.session()?;
    // Waking it takes it out of a pause that its host has decided on.
    let mut locked = run.lock(&app.db).await?;
    locked.supervise(session, Some(Goal::Running), |run| run.is_sealed = true).await?;
    locked.run.progress.attempt.waiting_for = None;
    locked.commit().await?;
    let awake = lasting(until_running(app, session).await)?;

    let guest = Guest::new(app, run, session);
    if run.progress.attempt.verdict.is_none() {
        let job = match &awake {
            Ok(_) => timeout(ANSWER_LIMIT, guest.ask(JobRequest::Show(guest.job_name("agent")?)))
                .await
                .ok()
                .and_then(Result::ok)
                .flatten(),
            Err(_) => None,
        };
        let verdict = judge(app, run, job.and_then(|job| job.ending)).await?;
        run.update(&app.db, |run| run.progress.attempt.verdict = Some(verdict)).await?;
    }
    let saved = match awake {
        Ok(_) => {
            let silence = async {
                guest.ask(JobRequest::Signal(guest.job_name("agent")?, SIGKILL)).await?;
                guest.follow("agent").await
            };
            // The job may be long gone, and what it printed is in the log already.
            let _ = timeout(ANSWER_LIMIT, silence).await;
            save_or_reboot(app, run).await?
        }
        Err(error) => Err(error),
    };

    let output = log::tail(&app.db, run.id).await?;
    let mut locked = run.lock(&app.db).await?;
    // It stays sealed until someone wakes it, also if it cannot be paused.
    locked.supervise(session, Some(Goal::Paused), |run| run.deadline = None).await?;
    let attempt = &mut locked.run.progress.attempt;
    attempt.last_words =
        transcript::entries(&output).into_iter().rev().find_map(|entry| match entry {
            Entry::Said(words) => Some(words.trim().chars().take(1000).collect()),
            _ => None,
        });
    attempt.save_error = saved.err().map(|error| error.to_string());
    locked.run.state = RunState::Checking;
    locked.commit().await
}

/// Whatever the agent left running may be in the way, and a cold boot ends all of that.
async fn save_or_reboot(app: &Arc<App>, run: &StoredRun) -> Result<Result<()>> {
    if save(app, run, true).await.is_ok() {
        return Ok(Ok(()));
    }
    let again = async {
        let session = run.session()?;
        lifecycle::halt(&app.db, ACTOR, session, Goal::Stopped).await?;
        lifecycle::settle(app, session, SessionState::Stopped).await?;
        lifecycle::run(&app.db, ACTOR, session, Default::default()).await?;
        until_running(app, session).await?;
        save(app, run, true).await
    };
    lasting(again.await)
}

/// Sets apart the errors that trying again will not mend.
pub fn lasting<T>(result: Result<T>) -> Result<Result<T>> {
    match result {
        Err(error)
            if error.code() == "session_unreachable"
                || (error.is_refusal()
                    && !matches!(error.code(), "no_capacity" | "over_quota" | "not_adopted")) =>
        {
            Ok(Err(error))
        }
        result => result.map(Ok),
    }
}

/// `found` is how the job is seen to have ended now, if it was given up on before.
async fn judge(app: &App, run: &StoredRun, found: Option<ExecEnding>) -> Result<Verdict> {
    let (session, attempt) = (run.session()?, super::load(&app.db, run.id).await?.progress.attempt);
    let cutoff = watch::cutoff(run, &sessions::load(&app.db, session).await?);
    let ending = match (cutoff, attempt.stop, found.map(Ok).or(attempt.exit)) {
        (Some(verdict @ (RunOutcome::OverBudget, _)), ..)
        | (_, Some(verdict), _)
        | (Some(verdict), ..)
        | (.., Some(Err(verdict))) => return Ok(verdict),
        (.., ending) => ending.and_then(Result::ok).map_or(u8::MAX, |ending| ending.exit_code),
    };
    let who = if run.profile().is_some() { "the agent" } else { "the command" };
    let denials = if ending == 0 && attempt.is_under_way {
        String::new()
    } else {
        watch::denials(app, session).await?
    };
    let last_lines = log::last_lines(&log::tail(&app.db, run.id).await?);
    let why = match (watch::first_call(app, run).await?, ending) {
        (FirstCall::Worked, 0) => {
            run.update(&app.db, |run| {
                (run.progress.attempt.is_under_way, run.progress.has_history) = (true, true)
            })
            .await?;
            return Ok((RunOutcome::Succeeded, format!("{who} finished")));
        }
        (FirstCall::Refused { why, .. }, _) => why,
        (FirstCall::Awaited, 0) => {
            "the agent ended without a call to its model that worked".to_owned()
        }
        _ => format!("{who} ended with status {ending}"),
    };
    Ok((RunOutcome::Failed, format!("{why}\n{last_lines}").trim_end().to_owned() + &denials))
}
