//! `run`, `rerun` and `continue`. These commands return once the run is seen to work, so that a run which
//! cannot start fails before the laptop closes.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Error, Result, anyhow};
use clap::Args;
use paddock_client::{
    api::Client,
    output::{self, Format, Progress},
};
use paddock_flags::{Budget, Create, Delivery, Limits};
use paddock_protocol::{
    Name,
    api::{self, ContinueRun, InstallStage, Run, RunLimits, RunState},
};
use paddock_text::RunText;

use super::{
    denials, get_with_retries,
    options::Prompt,
    preparation::{Draft, Preparation},
};
use crate::commands::completion;

const QUEUE_WAIT_LIMIT: Duration = Duration::from_secs(5);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Args)]
#[command(after_help = "A paddock.toml at the top of your checkout can hold these options, and \
    `paddock init` writes one. Those that grant, spend or send need `paddock trust` first.")]
pub struct Start {
    /// Return as soon as the run is accepted
    #[arg(long, short)]
    detach: bool,
    #[command(flatten)]
    options: Options,
}

// What a run is to do, for `run` and for a schedule.
#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    preparation: Preparation,
    /// The agent: claude, codex, gemini, opencode, or one of your team's profiles
    #[arg(long, conflicts_with = "command")]
    agent: Option<Name>,
    /// The agent's model, or an alias such as sonnet [default: that of the agent's profile]
    #[arg(long)]
    model: Option<String>,
    #[command(flatten)]
    prompt: Prompt,
    /// Count these paths as tests too: the check must also pass with them as the base has them
    #[arg(long, value_name = "GLOB")]
    protect: Vec<String>,
    /// Let the run change these tests, for a task that is meant to
    #[arg(long, value_name = "GLOB")]
    unprotect: Vec<String>,
    /// Keep the snapshot after set-up, so that later runs can skip that with --from LABEL
    #[arg(long, value_name = "LABEL")]
    keep_prepared: Option<Name>,
    #[command(flatten)]
    delivery: Delivery,
    #[command(flatten)]
    limits: Limits,
    #[command(flatten, next_help_heading = "The session")]
    session: Create,
    /// Run this command instead of an agent
    #[arg(last = true, value_name = "CMD", help_heading = None)]
    command: Vec<String>,
}

impl Options {
    /// Also returns the prompt's file, which is no part of a folder's changes.
    pub fn draft(self) -> Result<(Draft, Option<PathBuf>)> {
        let mut draft = self.preparation.draft(self.session, self.limits.into())?;
        let prompt_file = self.prompt.file().and_then(|file| file.canonicalize().ok());
        let file = &draft.project.keys;
        let request = &mut draft.request;
        request.agent = self.agent.or(file.agent.clone().filter(|_| self.command.is_empty()));
        request.model = self.model.or(file.model.clone());
        request.prompt = self.prompt.read()?;
        request.command = self.command;
        request.protect = [file.protect.clone(), self.protect].concat();
        request.unprotect = [file.unprotect.clone(), self.unprotect].concat();
        request.keep_prepared = self.keep_prepared;
        request.issue = file.issue.clone().filter(|_| request.prompt.is_none());
        request.branch = file.branch.clone();
        request.pr = file.pr;
        request.artifacts = file.artifacts.clone();
        self.delivery.apply(request);
        if request.branch.is_some() {
            draft.use_origin("`--branch`")?;
        }
        Ok((draft, prompt_file))
    }
}

impl Start {
    pub async fn run(self, format: Format) -> Result<u8> {
        let (mut draft, prompt_file) = self.options.draft()?;
        let client = draft.upload(prompt_file).await?;
        loop {
            let run =
                wait_until_under_way(&client, draft.submit(&client).await?, self.detach).await?;
            let status = conclude(&run, format)?;
            let is_set_up = run.base_commit.is_some();
            if status == 0
                || is_set_up
                || !denials::offer_to_allow(&client, &run, &mut draft).await?
            {
                return Ok(status);
            }
        }
    }
}

#[derive(Args)]
pub struct Continue {
    /// The run's name
    #[arg(add = completion::runs())]
    name: String,
    #[command(flatten)]
    prompt: Prompt,
    /// Give the agent the pull request's unresolved comments and failed CI checks, and then update the pull request
    #[arg(long)]
    from_review: bool,
    #[command(flatten)]
    budget: Budget,
    #[command(flatten)]
    limits: Limits,
    /// Return as soon as the attempt is accepted
    #[arg(long, short)]
    detach: bool,
}

impl Continue {
    pub async fn run(self, format: Format) -> Result<u8> {
        let limits = RunLimits { budget_usd: self.budget.budget, ..self.limits.into() };
        let request =
            ContinueRun { prompt: self.prompt.read()?, from_review: self.from_review, limits };
        request.check().map_err(Error::msg)?;
        let client = Client::logged_in()?;
        let run = client.post(&["runs", &self.name, "continue"], &request).await?;
        follow(&client, run, self.detach, format).await
    }
}

#[derive(Args)]
pub struct Rerun {
    /// The earlier run
    #[arg(value_name = "NAME", add = completion::runs())]
    earlier: String,
    /// The new run's name [default: NAME-rerun-1, and so on]
    #[arg(long)]
    name: Option<Name>,
    #[command(flatten)]
    budget: Budget,
    #[command(flatten)]
    limits: Limits,
    /// Return as soon as the run is accepted
    #[arg(long, short)]
    detach: bool,
}

impl Rerun {
    pub async fn run(self, format: Format) -> Result<u8> {
        let limits = RunLimits { budget_usd: self.budget.budget, ..self.limits.into() };
        let request = api::Rerun { name: self.name, limits };
        let client = Client::logged_in()?;
        let run = client.post(&["runs", &self.earlier, "rerun"], &request).await?;
        follow(&client, run, self.detach, format).await
    }
}

/// Waits until a run that has been accepted works, and returns the exit status.
pub async fn follow(client: &Client, run: Run, detach: bool, format: Format) -> Result<u8> {
    conclude(&wait_until_under_way(client, run, detach).await?, format)
}

/// What a run that has not ended is doing.
pub fn activity(run: &Run) -> &'static str {
    match run.state {
        RunState::Installing => "preparing its template, which takes minutes the first time",
        RunState::Queued => "in the queue",
        RunState::Cloning => "cloning",
        RunState::SettingUp => match run.install.as_ref().map(|install| install.stage) {
            Some(InstallStage::Pending) => "looking for its dependencies in the cache",
            Some(InstallStage::Waiting) => "waiting for the same install in another run",
            Some(InstallStage::Installing) => "installing dependencies",
            Some(InstallStage::Restoring) => "starting with the installed dependencies",
            Some(InstallStage::Done) | None => "setting up",
        },
        RunState::Running if run.agent.is_some() => "waiting for its first model call",
        RunState::Running => "starting the command",
        _ => "saving and checking",
    }
}

/// Prints the run's name, or why the run could not start. Returns the exit status.
fn conclude(run: &Run, format: Format) -> Result<u8> {
    let Run { name, reason, .. } = run;
    if run.has_failed_to_start() {
        let reason = reason.as_deref().unwrap_or_default();
        let status = run.status();
        output::print_error(&anyhow!(
            "{name} {status}: {reason}\n`paddock logs {name}` has all of its output"
        ));
        return Ok(1);
    }
    format.show(run, |run| output::line(&run.name)).map(|()| 0)
}

async fn wait_until_under_way(client: &Client, mut run: Run, detach: bool) -> Result<Run> {
    if detach {
        return Ok(run);
    }
    let id = run.id.to_string();
    let name = run.name.clone();
    let mut progress = Progress::start(format!("Starting {name}"));
    let mut queued_since = None;
    let mut is_stuck_in_queue = |run: &Run| {
        run.state == RunState::Queued
            && queued_since.get_or_insert_with(Instant::now).elapsed() > QUEUE_WAIT_LIMIT
    };
    let is_blocked = |run: &Run| run.state <= RunState::Running && run.reason.is_some();
    while !run.under_way
        && run.state != RunState::Ended
        && !is_stuck_in_queue(&run)
        && !is_blocked(&run)
    {
        progress.detail(activity(&run));
        tokio::time::sleep(PROGRESS_INTERVAL).await;
        run = get_with_retries(client, &["runs", &id], &()).await?;
    }
    if run.has_failed_to_start() {
        return Ok(run);
    }
    let reason = run.reason.as_deref().unwrap_or("other runs are ahead of it");
    progress.done();
    output::note(&match run.state {
        RunState::Cloning | RunState::SettingUp => {
            format!("{name} has not started its work yet. It waits because {reason}")
        }
        RunState::Running if !run.under_way => format!(
            "{name} has had no answer from its model yet, and keeps trying until its deadline. It waits because {reason}"
        ),
        RunState::Queued => format!(
            "{name} is queued, so nothing of it has been tried yet. It waits because {reason}"
        ),
        _ => format!(
            "{name} is under way, and no longer needs this machine. See `paddock logs -f {name}` and `paddock report`"
        ),
    });
    Ok(run)
}
