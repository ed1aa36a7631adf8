//! The tools for runs. Their comments, and those of their arguments, are what the model reads.
//!
//! A run is granted its agent's key and its forge's token, and may fetch its repository. So the model chooses only
//! among the repositories and the agents that the server's flags name.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use paddock_client::api::WAIT_LIMIT;
use paddock_flags::values::{parse_duration, whole_seconds};
use paddock_protocol::{
    Name,
    api::{CreateSession, ListFilter, Report, Run, RunLimits, RunLog, RunState, StartRun},
};
use paddock_text::{RunText, tables, transcript};
use reqwest::Method;
use rmcp::{handler::server::wrapper::Parameters, schemars, tool, tool_router};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use super::{
    Server,
    tools::{Answer, answer, arguments},
    truncate::{MAX_BYTES, truncate_middle},
};
use crate::commands::{join_words, runs::project::parse_repo};

/// The model may call tools in parallel, and each start must count those before it.
static STARTING: Mutex<()> = Mutex::const_new(());

#[derive(Args, Serialize)]
pub struct RunScope {
    /// Let the agent start runs on this repository, with the forge's token. Without this flag, it can start none
    #[arg(long, value_name = "URL", value_parser = parse_address)]
    repo: Vec<String>,
    /// Let those runs use this coding agent, with its key. Without this flag, they can only run commands
    #[arg(long, value_name = "NAME", requires = "repo")]
    agent: Vec<Name>,
    /// The longest that each run may take [default: 8h]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, requires = "repo")]
    timeout: Option<Duration>,
    /// The most runs that may be at work at once
    #[arg(long, value_name = "N", default_value_t = 4)]
    max_runs: usize,
    /// Let those runs open pull requests
    #[arg(long, requires = "repo")]
    pr: bool,
}

fn parse_address(text: &str) -> Result<String, &'static str> {
    parse_repo(text).map(|_| text.trim().to_owned())
}

arguments! {
    struct Start {
        /// Letters, digits and hyphens. Generated if left out.
        name: Option<String>,
        /// The repository's address. Needed only if you may use several.
        repo: Option<String>,
        /// The branch to start from. Defaults to the repository's own.
        base: Option<String>,
        /// The task for a coding agent. Give this or `command`.
        prompt: Option<String>,
        /// The coding agent, such as `claude`. Needed only if you may use several.
        agent: Option<String>,
        /// For `sh -c`, in the repository, in place of an agent.
        command: Option<String>,
        /// A shell command to run first.
        setup: Option<String>,
        /// A shell command that must pass on the result, in a fresh VM.
        check: Option<String>,
        /// How often to try, for as long as the check fails. 1 by default.
        attempts: Option<u32>,
        /// A lower budget than your own limit for each run, in dollars.
        budget_usd: Option<f64>,
        /// Open a pull request if the run succeeds.
        pr: Option<bool>,
    }
    struct Named {
        run: String,
    }
    struct Awaited {
        run: String,
        /// Wait up to 25 seconds for the run to end.
        wait: Option<bool>,
    }
    struct Reading {
        run: String,
        /// From the last answer, for what follows it.
        cursor: Option<i64>,
    }
}

impl RunScope {
    pub fn allows_any(&self) -> bool {
        !self.repo.is_empty()
    }

    fn request(&self, settings: &CreateSession, arguments: Start) -> Result<StartRun> {
        let Start {
            name,
            repo,
            base,
            prompt,
            agent,
            command,
            setup,
            check,
            attempts,
            budget_usd,
            pr,
        } = arguments;
        let is_repo = |allowed: &String, named: &str| parse_repo(allowed) == parse_repo(named);
        let repo = choose(&self.repo, repo.as_deref(), is_repo, "repo")?;
        ensure!(command.is_some() != prompt.is_some(), "give either `prompt` or `command`");
        let is_agent = |allowed: &Name, named: &str| allowed.as_str() == named;
        let agent = prompt
            .as_ref()
            .map(|_| choose(&self.agent, agent.as_deref(), is_agent, "agent"))
            .transpose()?;
        let pr = pr.unwrap_or(false);
        ensure!(self.pr || !pr, "you may not open pull requests. The server needs `--pr` for that");
        let most = settings.budget_usd.unwrap_or(f64::INFINITY);
        ensure!(
            budget_usd.is_none_or(|usd| usd <= most),
            "a run of yours may spend at most ${most}"
        );
        Ok(StartRun {
            session: CreateSession {
                name: name.map(|name| name.parse()).transpose()?,
                ..settings.clone()
            },
            repo: Some(repo),
            command: command
                .map(|line| vec!["sh".to_owned(), "-c".to_owned(), line])
                .unwrap_or_default(),
            limits: RunLimits {
                attempts,
                budget_usd,
                timeout_seconds: self.timeout.map(whole_seconds),
                ..RunLimits::default()
            },
            base,
            agent,
            prompt,
            setup,
            check,
            pr,
            ..StartRun::default()
        })
    }
}

/// The allowed value that the model has named, or the only one. `flag` is the argument's name and the server's flag.
fn choose<T: Clone + ToString>(
    allowed: &[T],
    named: Option<&str>,
    is_same: impl Fn(&T, &str) -> bool,
    flag: &str,
) -> Result<T> {
    ensure!(
        !allowed.is_empty(),
        "you may not start such a run. The server needs `--{flag}` for that"
    );
    let found = match named {
        Some(named) => allowed.iter().find(|it| is_same(it, named)),
        None => allowed.first().filter(|_| allowed.len() == 1),
    };
    found
        .cloned()
        .with_context(|| format!("`{flag}` must be one of these: {}", join_words(allowed)))
}

impl Server {
    /// Newest first.
    async fn own_runs(&self) -> Result<Vec<Run>> {
        let filter = ListFilter {
            labels: Vec::from_iter(self.settings.labels.clone()),
            ..ListFilter::default()
        };
        let mut runs: Vec<Run> = self.client.all(&["runs"], &filter.to_query()).await?;
        runs.retain(|run| run.owner == self.user);
        Ok(runs)
    }

    async fn own_run(&self, name: &str) -> Result<Run> {
        let mut runs = self.own_runs().await?.into_iter();
        let found = runs
            .find(|run| run.name.eq_ignore_ascii_case(name.trim()) || run.id.to_string() == name);
        found.context("you have no such run. list_runs shows yours")
    }
}

#[tool_router(router = run_tools, vis = "pub(super)")]
impl Server {
    /// Start a coding agent or a command on a repository, in a VM of its own. The run goes on by itself, and
    /// read_run says how it went.
    #[tool]
    async fn start_run(&self, Parameters(arguments): Parameters<Start>) -> Answer {
        answer(async {
            let request = self.runs.request(&self.settings, arguments)?;
            let _turn = STARTING.lock().await;
            let at_work =
                self.own_runs().await?.iter().filter(|run| run.state != RunState::Ended).count();
            ensure!(
                at_work < self.runs.max_runs,
                "you have {at_work} runs at work, which is the most. Wait for one, or cancel one"
            );
            let run: Run = self.client.post(&["runs"], &request).await?;
            Ok(format!("{} is {}", run.name, run.status()))
        })
        .await
    }

    /// List your runs, newest first.
    #[tool(annotations(read_only_hint = true))]
    async fn list_runs(&self) -> Answer {
        answer(async {
            let runs = self.own_runs().await?;
            let table = tables::runs(&runs, |time| time.format("%F %R UTC").to_string()).join("\n");
            Ok(if runs.is_empty() {
                "There are none.".to_owned()
            } else {
                truncate_middle(&table, MAX_BYTES)
            })
        })
        .await
    }

    /// A run's report: its outcome, warnings, check, cost and pull request.
    #[tool(annotations(read_only_hint = true))]
    async fn read_run(&self, Parameters(Awaited { run, wait }): Parameters<Awaited>) -> Answer {
        answer(async {
            let id = self.own_run(&run).await?.id.to_string();
            let awaited = self.client.request(Method::GET, &["runs", &id]).query(&[("wait", wait)]);
            self.client.send(awaited).await?;
            let report: Report = self.client.get(&["runs", &id, "report"]).await?;
            Ok(truncate_middle(&tables::report(&report).join("\n"), MAX_BYTES))
        })
        .await
    }

    /// What a run's set-up, agent and check have printed.
    #[tool(annotations(read_only_hint = true))]
    async fn read_run_log(
        &self,
        Parameters(Reading { run, cursor }): Parameters<Reading>,
    ) -> Answer {
        answer(async {
            let id = self.own_run(&run).await?.id.to_string();
            let request = self
                .client
                .request(Method::GET, &["runs", &id, "log"])
                .query(&[("cursor", cursor)]);
            let RunLog { text, next_cursor } = self.client.fetch(request).await?;
            let lines = String::from_iter(
                transcript::entries(&text).iter().map(|entry| format!("{entry}\n")),
            );
            let end = next_cursor.map_or("[That is all.]".to_owned(), |cursor| {
                format!("[The cursor {cursor} reads on.]")
            });
            Ok(truncate_middle(&lines, MAX_BYTES) + &end)
        })
        .await
    }

    /// A run's changes as a patch, also while it works.
    #[tool(annotations(read_only_hint = true))]
    async fn read_run_diff(&self, Parameters(Named { run }): Parameters<Named>) -> Answer {
        answer(async {
            let id = self.own_run(&run).await?.id.to_string();
            let request =
                self.client.request(Method::GET, &["runs", &id, "diff"]).timeout(WAIT_LIMIT);
            Ok(truncate_middle(&self.client.send(request).await?.text().await?, MAX_BYTES))
        })
        .await
    }

    /// Stop a run, keeping its work.
    #[tool]
    async fn cancel_run(&self, Parameters(Named { run }): Parameters<Named>) -> Answer {
        answer(async {
            let id = self.own_run(&run).await?.id.to_string();
            let run: Run =
                self.client.post(&["runs", &id, "cancel"], &serde_json::json!({})).await?;
            Ok(format!("{} is {}", run.name, run.status()))
        })
        .await
    }
}
