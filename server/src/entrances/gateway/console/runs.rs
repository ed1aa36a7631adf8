//! The gateway's commands on runs.

use std::time::Duration;

use clap::{Args, Subcommand};
use futures_util::TryStreamExt;
use paddock_flags::{Budget, Create, Delivery, Filter, Limits};
use paddock_protocol::{
    Name, RunId,
    api::{
        ContinueRun, OpenPullRequest, Run, RunLimits, RunLog, RunOutcome, RunState, StartRun,
        TellRun,
    },
    text::printable_code,
};
use paddock_text::{encoding, tables, transcript};
use tokio::time::{Instant, sleep};

use super::{Call, MAX_LISTED, sessions, utc};
use crate::{
    error::{Error, Result},
    identity::authorization::Action,
    platform::{changes::LONG_POLL, objects::read_file},
    workflows::runs::{self, StoredRun, continuation, diff, forge, log, report, start, tell},
};

const MAX_PROMPT_BYTES: usize = 1 << 20;
const START_POLL: Duration = Duration::from_millis(250);
/// A run that is still in the queue after this long is left there.
const QUEUE_WAIT_LIMIT: Duration = Duration::from_secs(5);

#[derive(Subcommand)]
pub enum Command {
    /// Start an agent or a command on a repository, and return once it works
    Run(Box<Start>),
    /// List runs
    Runs(Filter),
    /// Say how a run went
    Report(Named),
    /// Print a run's output
    Logs {
        #[command(flatten)]
        run: Named,
        /// Keep printing until the run has ended
        #[arg(long, short)]
        follow: bool,
    },
    /// Wait for a run to end. The status is 0 only if it has succeeded
    Wait(Named),
    /// Print a run's changes
    Diff(Named),
    /// Have a run that has ended carry on, with a new prompt if you like
    Continue {
        #[command(flatten)]
        run: Named,
        #[command(flatten)]
        task: Task,
        #[command(flatten)]
        budget: Budget,
        /// Give the agent the pull request's unresolved comments and failed CI checks, and then update it
        #[arg(long)]
        from_review: bool,
    },
    /// Give a run's agent a new instruction while it works
    Tell {
        #[command(flatten)]
        run: Named,
        /// The instruction
        text: String,
    },
    /// Stop a run, keeping its work
    Cancel(Named),
    /// Have the server push a run's work and open a pull request
    Pr {
        #[command(flatten)]
        run: Named,
        /// The pull request's title [default: the first line of the prompt]
        #[arg(long)]
        title: Option<String>,
        /// The secret to push with, if several go to the repository
        #[arg(long)]
        secret: Option<Name>,
    },
}

#[derive(Args)]
pub struct Named {
    /// The run's name, `name.team`, or its id
    name: String,
}

#[derive(Args)]
pub struct Task {
    /// The agent's task, or - to read it from standard input
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    #[command(flatten)]
    limits: Limits,
    /// Return as soon as the run is accepted
    #[arg(long, short)]
    detach: bool,
}

#[derive(Args)]
pub struct Start {
    /// The repository to clone, such as github.com/acme/web
    #[arg(long, value_name = "URL")]
    repo: String,
    /// The branch to start from [default: the repository's own]
    #[arg(long, value_name = "BRANCH")]
    base: Option<String>,
    /// The agent: claude, codex, gemini, opencode, or one of your team's profiles
    #[arg(long, conflicts_with = "command")]
    agent: Option<Name>,
    /// The agent's model [default: that of the agent's profile]
    #[arg(long)]
    model: Option<String>,
    /// A script that installs dependencies, whose result is cached
    #[arg(long, value_name = "SCRIPT")]
    install: Option<String>,
    /// A script to run before the agent starts
    #[arg(long, value_name = "SCRIPT")]
    setup: Option<String>,
    /// A script that must pass with the result
    #[arg(long, value_name = "SCRIPT")]
    check: Option<String>,
    #[command(flatten)]
    delivery: Delivery,
    #[command(flatten)]
    task: Task,
    #[command(flatten, next_help_heading = "The session")]
    session: Create,
    /// Run this command instead of an agent
    #[arg(last = true, value_name = "CMD", help_heading = None)]
    command: Vec<String>,
}

impl Command {
    pub(super) async fn run(self, call: &Call<'_>) -> Result<u8> {
        let Call { app, user, .. } = call;
        let db = &app.db;
        match self {
            Self::Run(flags) => {
                let Start {
                    repo,
                    base,
                    agent,
                    model,
                    install,
                    setup,
                    check,
                    delivery,
                    task,
                    session,
                    command,
                } = *flags;
                let mut request = StartRun {
                    session: sessions::request(session)?,
                    repo: Some(repo),
                    prompt: read_prompt(call, task.prompt).await?,
                    limits: task.limits.into(),
                    base,
                    agent,
                    model,
                    install,
                    setup,
                    check,
                    command,
                    ..StartRun::default()
                };
                delivery.apply(&mut request);
                return until_under_way(
                    call,
                    start::start(app, user, request, None).await?,
                    task.detach,
                )
                .await;
            }
            Self::Tell { run, text } => {
                let id = runs::find(db, user, &run.name, StoredRun::control).await?.id;
                tell::tell(db, user, id, TellRun { text }).await?;
            }
            Self::Continue { run, task, budget, from_review } => {
                let id = runs::find(db, user, &run.name, StoredRun::control).await?.id;
                let request = ContinueRun {
                    prompt: read_prompt(call, task.prompt).await?,
                    from_review,
                    limits: RunLimits { budget_usd: budget.budget, ..task.limits.into() },
                };
                continuation::continue_run(app, user, id, request).await?;
                return until_under_way(call, id, task.detach).await;
            }
            Self::Runs(filter) => {
                let found = call
                    .cut(runs::list(db, user, &filter.request(), None, None, MAX_LISTED + 1).await?)
                    .await;
                call.show(&found, |found| tables::runs(found, utc)).await?;
            }
            Self::Report(run) => {
                call.show(
                    &report::of(app, user, &visible(call, &run.name).await?).await?,
                    tables::report,
                )
                .await?;
            }
            Self::Logs { run, follow } => {
                print_log(call, visible(call, &run.name).await?.id, follow).await?
            }
            Self::Diff(run) => print_diff(call, &visible(call, &run.name).await?).await?,
            Self::Wait(run) => {
                let ended = until_ended(call, visible(call, &run.name).await?.id).await?;
                return Ok((ended.outcome != Some(RunOutcome::Succeeded)).into());
            }
            Self::Cancel(run) => {
                let id = runs::find_despite_quarantine(db, user, &run.name, StoredRun::control)
                    .await?
                    .id;
                runs::cancel(db, &user.name, id).await?;
                until_ended(call, id).await?;
            }
            Self::Pr { run, title, secret } => {
                let run = runs::find(db, user, &run.name, StoredRun::control).await?;
                forge::open(app, user, &run, OpenPullRequest { title, secret }).await?;
                call.show(&report::current(db, run.id).await?, |run| {
                    Vec::from_iter(run.pull_request.clone())
                })
                .await?;
            }
        }
        Ok(0)
    }
}

/// A command that waits asks again before it prints, since the user may have lost a role meanwhile.
async fn visible(call: &Call<'_>, reference: &str) -> Result<StoredRun> {
    let user = call.console.login.user().await?;
    runs::find(&call.app.db, &user, reference, |run| Action::View(run.team)).await
}

async fn read_prompt(call: &Call<'_>, prompt: Option<String>) -> Result<Option<String>> {
    if prompt.as_deref() != Some("-") {
        return Ok(prompt);
    }
    let bytes = call.console.input.read_to_end(MAX_PROMPT_BYTES).await?;
    encoding::decode(&bytes).ok_or_else(|| Error::invalid("the prompt is not text")).map(Some)
}

/// Returns once the run is seen to work or says what it waits for, so that a run which cannot start fails at once.
async fn until_under_way(call: &Call<'_>, id: RunId, is_detached: bool) -> Result<u8> {
    let started = Instant::now();
    let run = loop {
        let run = report::current(&call.app.db, id).await?;
        let is_queued = run.state == RunState::Queued && started.elapsed() > QUEUE_WAIT_LIMIT;
        if is_detached || run.under_way || run.reason.is_some() || is_queued {
            break run;
        }
        sleep(START_POLL).await;
    };
    if run.has_failed_to_start() || (run.reason.is_some() && run.state != RunState::Ended) {
        call.console.note(&tables::summary(&run).join("\n")).await;
    }
    if !run.has_failed_to_start() {
        call.show(&run, |run| vec![run.name.clone()]).await?;
    }
    Ok(run.has_failed_to_start().into())
}

async fn until_ended(call: &Call<'_>, id: RunId) -> Result<Run> {
    let has_ended = |run: &StoredRun| run.state == RunState::Ended;
    while !has_ended(&visible(call, &id.to_string()).await?) {
        runs::wait(call.app, id, LONG_POLL, has_ended).await?;
    }
    let run = report::current(&call.app.db, id).await?;
    call.show(&run, tables::summary).await.map(|()| run)
}

async fn print_log(call: &Call<'_>, id: RunId, follow: bool) -> Result<()> {
    let mut reader =
        transcript::Reader::new(report::current(&call.app.db, id).await?.agent.is_none());
    let mut cursor = Some(0);
    while let Some(from) = cursor {
        let RunLog { text, next_cursor } = log::read(call.app, id, from, follow).await?;
        visible(call, &id.to_string()).await?;
        cursor = next_cursor.filter(|_| follow || !text.is_empty());
        let mut entries = reader.feed(&text);
        entries.extend(if cursor.is_none() { reader.finish() } else { Vec::new() });
        for entry in entries {
            match call.is_json {
                true => call.print_json(&serde_json::to_string(&entry)?).await?,
                false => call.console.print(entry.to_string().split('\n')).await?,
            }
        }
    }
    Ok(())
}

/// Prints the patch exactly, for `git apply`, unless the channel has a terminal.
async fn print_diff(call: &Call<'_>, run: &StoredRun) -> Result<()> {
    let file = diff::of(call.app, run).await?;
    let mut patch = std::pin::pin!(read_file(&file, 0, u64::MAX).await?);
    while let Some(bytes) = patch.try_next().await? {
        match call.console.line_end {
            "\n" => call.console.write(bytes.into()).await?,
            line_end => {
                let text = String::from_utf8_lossy(&bytes);
                call.console
                    .write(
                        Vec::from_iter(text.split('\n').map(printable_code))
                            .join(line_end)
                            .into_bytes(),
                    )
                    .await?
            }
        }
    }
    Ok(())
}
