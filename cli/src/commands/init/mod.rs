//! `init`: from a checkout to a `paddock.toml`, and a server that is ready for the first run.

mod checkout;
mod environment;
mod readiness;
mod stages;
mod toolchains;
mod versions;

use std::path::Path;

use anyhow::{Context, Result};
use clap::Args;
use paddock_client::output::{self, Format};
use paddock_protocol::{
    Name,
    policy::{Preset, Rule},
    text::shell_word,
};
use serde::Serialize;

use self::{checkout::Checkout, readiness::Server, toolchains::Toolchain};
use super::{
    input::{can_ask, confirm},
    runs::{
        amendment::Amendment,
        check::Check,
        git,
        project::{FILE, Project},
        trust,
    },
};

/// Enough for a night's work on one task, so that a first run cannot be a costly surprise.
const BUDGET_USD: i64 = 20;

#[derive(Args)]
#[command(
    after_help = "A paddock.toml that exists keeps all that it has, and gains what it lacks."
)]
pub struct Init {
    /// Ask nothing, and have the server learn the presets that it lacks
    #[arg(long, short)]
    yes: bool,
    /// The agent that runs use [default: one for which the team has a key, or else claude]
    #[arg(long)]
    agent: Option<Name>,
    /// Also let runs download from a preset's destinations, such as github
    #[arg(long, value_name = "NAME")]
    preset: Vec<Preset>,
    /// Also let runs reach a destination, such as cdn.example.com
    #[arg(long, value_name = "RULE")]
    allow: Vec<Rule>,
    /// Also let runs use a secret
    #[arg(long, value_name = "NAME")]
    secret: Vec<Name>,
    /// The team, if you are in several
    #[arg(long)]
    team: Option<Name>,
}

#[derive(Default, Serialize)]
struct Findings {
    file: String,
    /// Each tool, with the file that shows it.
    found: Vec<String>,
    /// The lines that the file has gained.
    added: Vec<String>,
    notes: Vec<String>,
    /// What someone must still do before a run can work.
    remaining: Vec<String>,
}

impl Init {
    pub async fn run(self, format: Format) -> Result<u8> {
        let top = git::top_folder(Path::new(".")).ok();
        let top =
            top.context("this folder is not in a git checkout. Go to one, or run `git init`")?;
        let top = top.canonicalize()?;

        let before = Project::find(&top)?.unwrap_or_default();
        if self.is_interactive() {
            trust::require(&before)?;
        }
        let is_trusted = trust::is_trusted(&before)?;
        let team = self.team.clone().or(before.keys.team.clone().filter(|_| is_trusted));
        let server = Server::connect(team).await?;
        if let Some(agent) = &self.agent {
            server.check_agent(agent).await?;
        }

        let mut findings = Findings::default();
        let amendment = self.plan(&top, &before, server.usable_agent(), &mut findings)?;
        let (project, added) = amendment.apply(&top)?;
        findings.file = project.path().display().to_string();
        findings.added = added;
        if !format.json {
            findings.print_file();
        }
        findings.remaining.extend(match is_trusted {
            true => server.prepare(&project, self.yes).await?,
            false => vec![format!(
                "Read what {FILE} held before, accept that with `paddock trust`, and run `paddock init` again"
            )],
});
        if git::is_shallow(&top)? {
            findings.remaining.push("Fetch the whole history: git fetch --unshallow".to_owned());
        }
        format.show(&findings, Findings::print_next_steps)?;

        let can_check = findings.remaining.is_empty() && project.keys.check.is_some();
        if self.is_interactive()
            && can_check
            && !format.json
            && confirm("Run `paddock check` now?")?
        {
            return Check::default().run(format).await;
        }
        Ok(0)
    }

    fn is_interactive(&self) -> bool {
        !self.yes && can_ask()
    }

    fn plan(
        &self,
        top: &Path,
        before: &Project,
        usable_agent: &str,
        findings: &mut Findings,
    ) -> Result<Amendment> {
        let checkout = Checkout::open(top)?;
        let toolchains = toolchains::detect(&checkout)?;
        findings.found.extend(toolchains.iter().map(|it| format!("{} ({})", it.name, it.evidence)));
        findings.notes.extend(toolchains.iter().flat_map(|it| it.notes.clone()));

        let mut keys = Amendment::default();
        keys.set("repo", ".");
        keys.set_if_some("team", self.team.as_ref().map(Name::as_str));
        keys.set("agent", self.agent.as_ref().map_or(usable_agent, Name::as_str));
        if let (Some(kept), Some(asked)) = (&before.keys.agent, &self.agent)
            && kept != asked
        {
            findings
                .notes
                .push(format!("{FILE} names the agent {kept}, and `init` changes no key"));
        }
        keys.set("budget", BUDGET_USD);
        let mut presets = Vec::from_iter(self.preset.iter().map(|preset| preset.name()));
        if !before.names_environment() {
            let environment = environment::detect(&checkout);
            environment.keys.into_iter().for_each(|(key, value)| keys.set(key, value));
            presets.extend(environment.presets);
            for rule in environment.allow.iter().filter(|rule| !self.allow.contains(rule)) {
                // The repository chose this destination, so only a person's yes adds it.
                let need = format!("The dev container's features come from {rule}");
                let question = format!("{need}. Allow it? The agent can then send anything there");
                if self.is_interactive() && confirm(&question)? {
                    keys.extend("allow", [rule]);
                } else {
                    let rule = shell_word(&rule.to_string());
                    findings
                        .remaining
                        .push(format!("{need}. To let runs reach it: paddock init --allow {rule}"));
                }
            }
            findings.found.extend(environment.found);
            findings.notes.extend(environment.notes);
        }
        // A set-up that a person wrote installs the dependencies in its own way.
        let needs_set_up = before.keys.setup.is_none() && before.keys.install.is_none();
        let to_set_up = if needs_set_up { &toolchains[..] } else { &[] };
        presets.extend(to_set_up.iter().flat_map(|it| &it.presets));
        keys.extend("presets", presets);
        keys.extend("allow", &self.allow);
        keys.extend("secrets", &self.secret);
        keys.set_if_some("install", script(to_set_up, |it| &it.install));
        keys.set_if_some("setup", script(to_set_up, |it| &it.setup));
        let check = script(&toolchains, |it| it.check.as_slice());
        let check = check.or(toolchains::test_script(checkout.top())?);
        if check.is_none() && before.keys.check.is_none() {
            findings.notes.push(
                "No tests were found, so nothing will check a run's work. `paddock run --check CMD` gives a check".to_owned(),
            );
        }
        keys.set_if_some("check", check);
        Ok(keys)
    }
}

/// One step of every toolchain, a command to a line.
fn script(toolchains: &[Toolchain], step: impl Fn(&Toolchain) -> &[String]) -> Option<String> {
    let script = Vec::from_iter(toolchains.iter().flat_map(step).map(String::as_str)).join("\n");
    let end = if script.contains('\n') { "\n" } else { "" };
    (!script.is_empty()).then(|| script + end)
}

impl Findings {
    fn print_file(&self) {
        output::line(&match self.found.join(", ").as_str() {
            "" => "Found no lock file, manifest, dev container or Dockerfile.".to_owned(),
            found => format!("Found {found}."),
        });
        output::line(&match self.added.is_empty() {
            true => format!("{} lacks nothing.", self.file),
            false => format!("Wrote to {}:", self.file),
        });
        self.added.iter().flat_map(|it| it.lines()).for_each(|it| output::line(&format!("  {it}")));
        self.notes.iter().for_each(|note| output::line(&format!("Note: {note}.")));
    }

    fn print_next_steps(&self) {
        if !self.remaining.is_empty() {
            output::line("Before the first run:");
            self.remaining.iter().for_each(|step| output::line(&format!("  {step}")));
        }
        output::line("Next:");
        output::table(
            [
                ["  paddock check", "try the set-up and the check, with no agent"],
                ["  paddock run --prompt 'THE TASK'", "leave a task to the agent"],
                ["  paddock work", "work on this folder in a session"],
            ]
            .map(|row| row.map(String::from)),
        );
    }
}
