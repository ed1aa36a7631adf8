//! Runs: following them, and the morning after.

mod denials;
mod history;
mod lfs;
mod options;
mod preparation;
mod pull;

pub mod amendment;
pub mod artifacts;
mod author;
pub mod check;
pub mod environment;
pub mod git;
pub mod issue;
pub mod project;
pub mod settings;
pub mod start;
pub mod trust;

use std::io::{IsTerminal, Write};

use anyhow::Result;
use chrono::{DateTime, TimeDelta, Utc};
use clap::Args;
use paddock_client::{
    api::{Client, WAIT_LIMIT},
    error::problem_code,
    output::{self, Format, Progress},
    retry,
};
use paddock_flags::values::parse_since;
use paddock_protocol::{
    Name,
    api::{
        ListFilter, OpenPullRequest, ProblemCode, Report, Run, RunLog, RunOutcome, RunState,
        Schedule, TellRun,
    },
};
use paddock_text::{ReportText, RunText, money, tables, transcript, triage};
use reqwest::Method;
use serde::{Serialize, de::DeserializeOwned};

pub use self::pull::Pull;
use crate::commands::{completion, input::read_text};

/// A run goes on while the server restarts, and so does whoever waits for the run.
async fn get_with_retries<T: DeserializeOwned>(
    client: &Client,
    path: &[&str],
    query: &impl Serialize,
) -> Result<T> {
    retry::while_server_is_away(|| client.fetch(client.request(Method::GET, path).query(query)))
        .await
}

/// Later requests name the run by its id, so that a new run of the same name does not take over.
async fn find(name: &str) -> Result<(Client, Run)> {
    let client = Client::logged_in()?;
    let run = client.get(&["runs", name]).await?;
    Ok((client, run))
}

async fn wait_until_ended(client: &Client, mut run: Run) -> Result<Run> {
    while run.state != RunState::Ended {
        run = get_with_retries(client, &["runs", &run.id.to_string()], &[("wait", true)]).await?;
    }
    Ok(run)
}

pub async fn list(filter: &ListFilter, format: Format) -> Result<()> {
    let runs: Vec<Run> = Client::logged_in()?.all(&["runs"], &filter.to_query()).await?;
    format.show(&runs, |runs| match &runs[..] {
        [] if filter.is_empty() => output::note("There are no runs. Start one with `paddock run`."),
        [] => output::note("No run matches."),
        _ => output::lines(tables::runs(runs, output::local_time)),
    })
}

/// The status is 0 only if all the runs have succeeded.
pub async fn wait(names: &[String], format: Format) -> Result<u8> {
    let mut ended = Vec::new();
    for name in names {
        let (client, run) = find(name).await?;
        let _progress = Progress::spinner(format!("Waiting for {name} to end"));
        ended.push(wait_until_ended(&client, run).await?);
    }
    match &ended[..] {
        [only] => format.show(only, summarise)?,
        all => format.show(all, |all| all.iter().for_each(summarise))?,
    }
    Ok(ended.iter().any(|run| run.outcome != Some(RunOutcome::Succeeded)).into())
}

fn summarise(run: &Run) {
    output::lines(tables::summary(run));
}

fn note_staleness(run: &Run) {
    if let Some(text) = run.staleness() {
        output::note(&format!("paddock: {text}"));
    }
}

pub async fn cancel(name: &str, format: Format) -> Result<()> {
    let client = Client::logged_in()?;
    let run = client.post(&["runs", name, "cancel"], &serde_json::json!({})).await?;
    format.show(
        &Progress::around(
            format!("Stopping {name}, and saving its work"),
            wait_until_ended(&client, run),
        )
        .await?,
        summarise,
    )
}

pub async fn tell(name: &str, text: String, format: Format) -> Result<()> {
    let request = TellRun { text: if text == "-" { read_text("-".as_ref())? } else { text } };
    let run: Run = Client::logged_in()?.post(&["runs", name, "tell"], &request).await?;
    format.show(&run, |Run { name, .. }| {
        output::note(&format!("The agent is interrupted, and goes on with that instruction. See `paddock logs -f {name}`"))
    })
}

#[derive(Args)]
pub struct ShowReport {
    /// The run [default: all that are at work, or have ended since --since]
    #[arg(add = completion::runs())]
    name: Option<String>,
    /// Report on the runs since this time, such as 18:00, 2d or 2026-03-01 [default: 24h]
    #[arg(long, value_name = "WHEN", value_parser = parse_since, conflicts_with = "name")]
    since: Option<DateTime<Utc>>,
    /// Print the report as Markdown
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
}

impl ShowReport {
    pub async fn run(self, format: Format) -> Result<()> {
        let client = Client::logged_in()?;
        let print = |report: &Report| {
            if self.markdown {
                report.markdown().lines().for_each(output::line)
            } else {
                print_report(report)
            }
        };
        if let Some(name) = &self.name {
            return format.show(&client.get(&["runs", name, "report"]).await?, print);
        }
        let since = self.since.unwrap_or(Utc::now() - TimeDelta::days(1));
        let mut reports = Vec::<Report>::new();
        for run in client.all::<Run>(&["runs"], &[("since", since)]).await?.iter().rev() {
            reports.push(client.get(&["runs", &run.id.to_string(), "report"]).await?);
        }
        // A key that is limited to its own runs sees no schedules.
        let schedules: Vec<Schedule> = match client.all(&["schedules"], &()).await {
            Err(error) if problem_code(&error) == Some(ProblemCode::Forbidden) => Vec::new(),
            schedules => schedules?,
        };
        format.show(&reports, |reports| {
            let runs = Vec::from_iter(reports.iter().map(|report| &report.run));
            output::lines(triage::lines(&runs, &schedules, self.markdown));
            let succeeded = reports
                .iter()
                .filter(|report| report.run.outcome == Some(RunOutcome::Succeeded))
                .count();
            let cost = money(reports.iter().fold(0.0, |sum, report| sum + report.run.cost_usd));

            let heading = if self.markdown { "## " } else { "" };
            output::line(&format!(
                "{heading}Since {}: {succeeded} of {} runs succeeded, for {cost}",
                output::local_time(since),
                reports.len()
            ));
            if !self.markdown && !reports.is_empty() {
                for Report { run, .. } in reports {
                    output::lines(tables::warnings(run, &format!("warning for {}", run.name)));
                }
                output::line("");
                output::lines(tables::runs(
                    reports.iter().map(|report| &report.run),
                    output::local_time,
                ));
            }
            for report in reports {
                output::line("");
                print(report);
            }
        })
    }
}

fn print_report(report: &Report) {
    output::lines(tables::report(report));
}

#[derive(Args)]
pub struct Logs {
    /// The run's name
    #[arg(add = completion::runs())]
    name: String,
    /// Keep printing until the run has ended
    #[arg(long, short)]
    follow: bool,
    /// Print the agent's own JSON Lines
    #[arg(long)]
    raw: bool,
}

impl Logs {
    pub async fn run(self, format: Format) -> Result<()> {
        let (client, run) = find(&self.name).await?;
        let print = |entry: transcript::Entry| {
            if format.json {
                output::json_line(&serde_json::to_string(&entry)?)
            } else {
                entry.to_string().split('\n').for_each(output::code_line)
            }
            Ok(())
        };
        read_log(&client, &run, self.raw, self.follow, print).await
    }
}

async fn read_log(
    client: &Client,
    run: &Run,
    raw: bool,
    follow: bool,
    mut take: impl FnMut(transcript::Entry) -> Result<()>,
) -> Result<()> {
    let mut cursor = Some(0);
    let mut reader = transcript::Reader::new(raw || run.agent.is_none());
    while let Some(from) = cursor {
        let query = [("cursor", from.to_string()), ("follow", follow.to_string())];
        let RunLog { text, next_cursor } =
            get_with_retries(client, &["runs", &run.id.to_string(), "log"], &query).await?;
        cursor = next_cursor.filter(|_| follow || !text.is_empty());
        let mut entries = reader.feed(&text);
        entries.extend(if cursor.is_none() { reader.finish() } else { Vec::new() });
        entries.into_iter().try_for_each(&mut take)?;
    }
    Ok(())
}

/// Prints the patch exactly, for `git apply`, unless it goes to a terminal.
pub async fn diff(name: &str) -> Result<()> {
    let (client, run) = find(name).await?;
    note_staleness(&run);
    let patch = client
        .send(client.request(Method::GET, &["runs", name, "diff"]).timeout(WAIT_LIMIT))
        .await?
        .bytes()
        .await?;
    if std::io::stdout().is_terminal() {
        String::from_utf8_lossy(&patch).lines().for_each(output::code_line);
        return Ok(());
    }
    match std::io::stdout().write_all(&patch) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

#[derive(Args)]
pub struct PullRequest {
    /// The run's name
    #[arg(add = completion::runs())]
    name: String,
    /// The pull request's title [default: the first line of the prompt]
    #[arg(long)]
    title: Option<String>,
    /// The secret to push with, if several go to the repository
    #[arg(long)]
    secret: Option<Name>,
}

impl PullRequest {
    pub async fn run(self, format: Format) -> Result<()> {
        let request = OpenPullRequest { title: self.title, secret: self.secret };
        let title = format!("Pushing {}", self.name);
        let run: Run = Client::logged_in()?
            .post_and_wait(title, &["runs", &self.name, "pull-request"], &request)
            .await?;
        format.show(&run, |run| output::line(run.pull_request.as_deref().unwrap_or_default()))
    }
}
