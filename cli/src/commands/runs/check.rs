//! `check`. A run whose command does nothing meets the same clone, set-up and check as an agent's run
//! would. The run is removed afterwards, so that the morning's report has only real work.

use std::{collections::VecDeque, convert::Infallible, path::Path, time::Duration};

use anyhow::{Result, bail};
use clap::Args;
use paddock_client::{
    api::{Client, WAIT_LIMIT},
    output::{self, Format},
};
use paddock_flags::Create;
use paddock_protocol::{
    api::{self, Run, RunLimits, RunOutcome, RunState},
    template::DEV,
};
use reqwest::Method;
use serde::Serialize;

use super::{
    denials, get_with_retries, git,
    options::Uncommitted,
    preparation::{Draft, Preparation},
    project::Source,
    read_log, start, wait_until_ended,
};

/// The log has this line above the output of the command that does nothing.
const AGENT_HEADING: &str = "==> agent";
/// More than a reason quotes.
const REMEMBERED_LINES: usize = 100;
const POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Args, Default)]
#[command(
    after_help = "The options come from paddock.toml, as for `paddock run`. Changes that are not \
    committed are left out, unless you add `--uncommitted send`."
)]
pub struct Check {
    #[command(flatten)]
    preparation: Preparation,
    #[command(flatten, next_help_heading = "The session")]
    session: Create,
}

#[derive(Serialize)]
struct Outcome {
    passed: bool,
    /// Null if the set-up failed.
    commit: Option<String>,
    check: Option<api::Check>,
    summary: String,
}

impl Check {
    pub async fn run(self, format: Format) -> Result<u8> {
        let mut draft = self.draft()?;
        let client = draft.upload(None).await?;
        loop {
            let run = draft.submit(&client).await?;
            let id = run.id.to_string();
            let examined = tokio::select! {
                examined = examine(&client, run, &mut draft, format) => examined,
                _ = tokio::signal::ctrl_c() => Ok(Some(130)),
            };
            let purge = client.request(Method::DELETE, &["runs", &id]).timeout(WAIT_LIMIT);
            client.send(purge.query(&[("keep_install", true)])).await?;
            if let Some(status) = examined? {
                return Ok(status);
            }
        }
    }

    fn draft(self) -> Result<Draft> {
        let mut draft = self.preparation.draft(self.session, RunLimits::default())?;
        let request = &mut draft.request;
        let scripts = [&request.install, &request.setup, &request.check];
        if scripts.iter().all(|it| it.is_none()) && draft.environment.is_none() {
            bail!(
                "there is no set-up or check to try. Run `paddock init`, or give `--setup` or `--check`"
            );
        }
        request.limits.attempts = None;
        // Every guest has a shell, and an image may lack `true`.
        request.command = ["sh", "-c", ":"].map(String::from).into();
        let session = &mut request.session;
        let name = format!("check-{:.8}", uuid::Uuid::new_v4().to_string());
        session.name = session.name.take().or(name.parse().ok());
        let has_base =
            session.template.is_some() || session.from.is_some() || draft.environment.is_some();
        // An agent's run would start from this template.
        if draft.project.keys.agent.is_some() && !has_base {
            session.template = DEV.parse().ok();
        }
        draft.uncommitted.get_or_insert(Uncommitted::Leave);
        if draft.source.is_none() {
            draft.source = git::top_folder(Path::new(".")).ok().map(Source::Folder);
        }
        Ok(draft)
    }
}

/// Returns the exit status, or `None` if the person has allowed more and the check is to be tried again.
async fn examine(
    client: &Client,
    run: Run,
    draft: &mut Draft,
    format: Format,
) -> Result<Option<u8>> {
    let mut shown = VecDeque::new();
    let show = |entry: paddock_text::transcript::Entry| {
        let text = entry.to_string();
        if text != AGENT_HEADING {
            output::note(&text);
            shown.extend(text.lines().map(|line| line.trim().to_owned()));
            shown.drain(..shown.len().saturating_sub(REMEMBERED_LINES));
        }
        Ok(())
    };
    tokio::select! {
        read = read_log(client, &run, true, true, show) => read?,
        Err(error) = note_waits(client, &run) => return Err(error),
    }
    let run = wait_until_ended(client, run).await?;
    let outcome = Outcome::of(&run);
    format.show(&outcome, |outcome| {
        let mut lines = outcome.summary.lines();
        let headline = lines.next();
        // A reason quotes the end of the log, which is on the screen already.
        let is_new = |line: &&str| !shown.iter().any(|it| it.starts_with(line.trim()));
        headline.into_iter().chain(lines.filter(is_new)).for_each(output::line);
    })?;
    if !outcome.passed && denials::offer_to_allow(client, &run, draft).await? {
        return Ok(None);
    }
    Ok(Some((!outcome.passed).into()))
}

/// Says what the run is doing while it prints nothing of its own.
async fn note_waits(client: &Client, run: &Run) -> Result<Infallible> {
    let mut noted = String::new();
    loop {
        let run: Run = get_with_retries(client, &["runs", &run.id.to_string()], &()).await?;
        let cause = run.reason.as_ref().map(|it| format!(", because {it}")).unwrap_or_default();
        let note = format!("{} is {}{cause}", run.name, start::activity(&run));
        if run.state <= RunState::Queued && note != noted {
            output::note(&note);
            noted = note;
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

impl Outcome {
    fn of(run: &Run) -> Self {
        let passed = run.outcome == Some(RunOutcome::Succeeded);
        let commit = run.base_commit.as_deref().unwrap_or_default();
        let summary = match run.check.as_ref().map(|check| check.exit_code) {
            Some(Some(0)) if passed => format!("The set-up and the check pass on {commit:.12}."),
            None if passed => format!("The set-up passes on {commit:.12}. There is no check."),
            Some(Some(status @ 1..)) => {
                format!(
                    "The set-up passes on {commit:.12}, and the check fails with status {status}."
                )
            }
            _ => format!("Not passed: {}", run.reason.as_deref().unwrap_or_default()),
        };
        Self { passed, commit: run.base_commit.clone(), check: run.check.clone(), summary }
    }
}
