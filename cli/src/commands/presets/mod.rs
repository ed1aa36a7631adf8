//! `preset`.

mod probes;

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use chrono::{DateTime, Utc};
use clap::{Args, Subcommand};
use paddock_client::{
    api::{Client, WAIT_LIMIT},
    output::{self, Format, Progress},
};
use paddock_protocol::{
    Name,
    api::{CreateSession, ExecRequest, ExecResult, PinPreset, PolicyChoice, PresetRules},
    event::Event,
    policy::{Mode, Policy, Preset, Rule},
};
use reqwest::Method;

use self::probes::Probe;
use super::{
    InTeam, access,
    input::{can_ask, confirm},
    join_words, sessions,
};

const PROBE_SECONDS: u32 = 3600;
const EVENT_LIMIT: Duration = Duration::from_secs(120);

#[derive(Subcommand)]
pub enum PresetCommand {
    /// List presets, and what they allow
    Ls,
    /// Show a preset
    Show {
        /// The preset's name, such as npm
        preset: Preset,
    },
    /// Run a package manager in a clean VM, and add the names that it reaches
    Learn(Learn),
    /// Forget what a preset has learned
    Rm {
        /// The preset's name, such as npm
        preset: Preset,
    },
}

#[derive(Args)]
pub struct Learn {
    /// The preset's name, such as npm
    preset: Preset,
    /// Run this shell command instead of the preset's own
    #[arg(long, value_name = "CMD")]
    probe: Option<String>,
    /// The template to run in, such as one that is set up for your own mirror
    #[arg(long)]
    template: Option<Name>,
    /// Pin what the probe finds without asking
    #[arg(long, short)]
    yes: bool,
}

impl InTeam<PresetCommand> {
    pub async fn run(self, format: Format) -> Result<()> {
        let team = self.team.clone();
        let (client, command) = self.open()?;
        let preset = match command {
            PresetCommand::Ls => None,
            PresetCommand::Rm { preset } => {
                return client.delete(&["presets", &preset.to_string()]).await;
            }
            PresetCommand::Show { preset } => Some(preset),
            PresetCommand::Learn(learn) => {
                learn.run(&client, team).await.map(|()| Some(learn.preset))?
            }
        };
        let all: Vec<PresetRules> = client.all(&["presets"], &()).await?;
        let headings = ["NAME", "LEARNED", "ALLOWS"];
        let row = |rules: &PresetRules| {
            let allows = rules
                .allow
                .as_deref()
                .map_or(format!("nothing yet: paddock preset learn {}", rules.name), join_words);
            [
                rules.name.clone(),
                rules.learned_at.map_or("-".to_owned(), output::local_time),
                allows,
            ]
        };
        match preset {
            Some(preset) => format.find("preset", preset.name(), &all, headings, row),
            None => format.list(&all, headings, row),
        }
    }
}

impl Learn {
    pub fn with_defaults(preset: Preset) -> Self {
        Self { preset, probe: None, template: None, yes: false }
    }

    pub fn assuming_yes(self, yes: bool) -> Self {
        Self { yes, ..self }
    }

    pub async fn run(&self, client: &Client, team: Option<Name>) -> Result<()> {
        let Some(Probe { template, setup, command }) = Probe::of(self.preset) else {
            bail!("{} is fixed, and needs no learning", self.preset);
        };
        ensure!(self.yes || can_ask(), "there is no terminal to confirm on. Pass --yes");
        let (setup, probe) = self.probe.as_deref().map_or((setup, command), |own| ("", own));
        let request = CreateSession {
            team,
            template: self.template.clone().or(template.parse().ok()),
            policy: Some(PolicyChoice::Inline(Policy { mode: Mode::Observe, ..Policy::default() })),
            ttl_seconds: Some(3 * PROBE_SECONDS),
            ..CreateSession::default()
        };
        let session = client.create_session(&request).await?.id.to_string();
        let reached =
            Progress::around(format!("Running {probe}"), observe(client, &session, setup, probe))
                .await;
        sessions::delete(client, &session, false).await?;
        let reached = reached?;
        ensure!(!reached.is_empty(), "the probe reached nothing");
        output::note(&format!("It reached {}.", join_words(&reached)));
        self.add(client, reached).await
    }

    /// Learning only adds, since one probe does not reach all that the preset's users need.
    async fn add(&self, client: &Client, mut reached: Vec<Rule>) -> Result<()> {
        let preset = self.preset.to_string();
        let all: Vec<PresetRules> = client.all(&["presets"], &()).await?;
        let known = all.into_iter().find(|rules| rules.name == preset);
        let known = known.and_then(|rules| rules.allow).unwrap_or_default();
        reached.retain(|rule| !known.contains(rule));
        if reached.is_empty() {
            output::note(&format!("The preset {preset} has all of these already."));
            return Ok(());
        }
        known.iter().for_each(|rule| output::note(&format!("  {rule}")));
        reached.iter().for_each(|rule| output::note(&format!("+ {rule}")));
        if !self.yes {
            let question =
                format!("Add the names with + for every session that has the preset {preset}?");
            ensure!(confirm(&question)?, "nothing was changed");
        }
        let allow = [known, reached].concat();
        client.replace(&["presets", &preset], &PinPreset { allow }).await
    }
}

async fn observe(client: &Client, session: &str, setup: &str, probe: &str) -> Result<Vec<Rule>> {
    let since = run_and_mark(client, session, setup, "probe-starts.invalid").await?;
    run_and_mark(client, session, probe, "probe-ends.invalid").await?;
    let reached = access::contacts(client, session, Some(since)).await?.into_iter();
    let reached =
        reached.filter(|contact| contact.kind == "connect" && contact.verdict.went_through());
    let mut rules: Vec<Rule> = reached
        .filter_map(|contact| Rule::for_connection(&contact.destination, contact.port?).ok())
        .collect();
    rules.sort_by_key(Rule::to_string);
    rules.dedup();
    Ok(rules)
}

/// The host ships events in order. So once a lookup that follows the script has arrived, so has all
/// that the script did.
async fn run_and_mark(
    client: &Client,
    session: &str,
    script: &str,
    marker: &str,
) -> Result<DateTime<Utc>> {
    let argv = ["sh", "-c", r#"sh -c "$0" >&2 && sleep 3 && getent hosts "$1""#, script, marker]
        .map(String::from)
        .into();
    let request =
        ExecRequest { argv, timeout_seconds: Some(PROBE_SECONDS), ..ExecRequest::default() };
    let exec = client.request(Method::POST, &["sessions", session, "exec"]).timeout(WAIT_LIMIT);
    let ExecResult { ending, stderr, .. } = client.fetch(exec.json(&request)).await?;
    let last_lines: Vec<&str> = stderr.lines().rev().take(10).collect();
    ensure!(
        ending.exit_code == 0,
        "the probe failed:\n{}",
        last_lines.into_iter().rev().collect::<Vec<_>>().join("\n")
    );
    let arrival = async {
        loop {
            let events: Vec<Event> =
                client.all(&["events"], &[("session", session), ("to", marker)]).await?;
            match events.first() {
                Some(event) => return Ok(event.time),
                None => tokio::time::sleep(Duration::from_millis(200)).await,
            }
        }
    };
    tokio::time::timeout(EVENT_LIMIT, arrival).await.context("the host's events did not arrive")?
}
