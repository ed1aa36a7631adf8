//! What a project's first run needs of the server: learned presets, and secrets.

use anyhow::Result;
use paddock_client::{api::Client, output};
use paddock_protocol::{
    Name,
    api::{Document, PresetRules, Secret, SetSecret, User},
    policy::Preset,
    secret::SecretValue,
};
use serde::Deserialize;

use crate::commands::{input::can_ask, presets::Learn, runs::project::Project};

/// The agents that need no more than a key, with that key's secret. The first is the default.
const AGENTS: [(&str, &str); 3] =
    [("claude", "anthropic"), ("codex", "openai"), ("gemini", "gemini")];

pub struct Server {
    client: Client,
    team: Option<Name>,
    secrets: Vec<Secret>,
}

/// The keys of an agent's profile that say what the agent needs.
#[derive(Default, Deserialize)]
struct Profile {
    package: Option<String>,
    secret: Option<String>,
}

impl Server {
    pub async fn connect(team: Option<Name>) -> Result<Self> {
        let client = Client::logged_in()?.in_team(team.clone());
        Ok(Self { secrets: client.all(&["secrets"], &()).await?, client, team })
    }

    /// The agent for which the team has a key, if there is one.
    pub fn usable_agent(&self) -> &'static str {
        AGENTS.iter().find(|(_, secret)| self.has_secret(secret)).unwrap_or(&AGENTS[0]).0
    }

    pub async fn check_agent(&self, agent: &Name) -> Result<()> {
        self.profile(agent).await.map(drop)
    }

    /// Does what this person may and agrees to do, and returns the steps that remain.
    pub async fn prepare(&self, project: &Project, yes: bool) -> Result<Vec<String>> {
        let profile = match &project.keys.agent {
            Some(agent) => self.profile(agent).await?,
            None => Profile::default(),
        };
        let mut remaining = Vec::new();
        let model_key = profile.secret.and_then(|name| name.parse::<Name>().ok());
        if let Some(name) = model_key.filter(|name| !self.has_secret(name.as_str()))
            && (yes || !self.ask_for_key(&name).await?)
        {
            remaining.push(format!("Give the team the agent's API key: paddock secret set {name}"));
        }
        for name in project.secrets().filter(|name| !self.has_secret(name.as_str())) {
            remaining.push(format!(
                "Set the secret {name}, and say where it goes: paddock secret set {name} --to DESTINATION --env VARIABLE"
            ));
        }
        // The agent itself is installed with npm.
        let is_needed = |preset: &Preset| {
            project.presets().contains(preset)
                || (preset.name() == "npm" && profile.package.is_some())
        };
        remaining.extend(self.learn(Preset::all().filter(is_needed), yes).await?);
        Ok(remaining)
    }

    fn has_secret(&self, name: &str) -> bool {
        self.secrets.iter().any(|secret| secret.name == name)
    }

    async fn profile(&self, agent: &Name) -> Result<Profile> {
        let document: Document = self.client.get(&["profiles", agent.as_str()]).await?;
        Ok(paddock_text::config::parse(document.source.as_bytes())?)
    }

    async fn ask_for_key(&self, name: &Name) -> Result<bool> {
        if !can_ask() {
            return Ok(false);
        }
        output::note(&format!(
            "The agent needs the secret {name}, which the whole team can use and nobody can read."
        ));
        let key = rpassword::prompt_password("API key, or Enter to set it later: ")?;
        if key.trim().is_empty() {
            return Ok(false);
        }
        let value = SecretValue::new(key.trim().to_owned());
        let request = SetSecret {
            issuer: None,
            value,
            to: Vec::new(),
            env: Vec::new(),
            place: None,
            personal: None,
        };
        let saved = self.client.put::<Secret>(&["secrets", name.as_str()], &request).await;
        Ok(saved.inspect_err(output::print_error).is_ok())
    }

    /// Returns a step for each preset that is still not learned.
    async fn learn(&self, needed: impl Iterator<Item = Preset>, yes: bool) -> Result<Vec<String>> {
        let known: Vec<PresetRules> = self.client.all(&["presets"], &()).await?;
        let is_learned =
            |preset: &Preset| known.iter().any(|it| it.name == preset.name() && it.allow.is_some());
        let me: User = self.client.get(&["me"]).await?;
        let mut remaining = Vec::new();
        for preset in needed.filter(|preset| !is_learned(preset)) {
            let command = format!("paddock preset learn {preset}");
            if !me.admin {
                let admins = self.client.all::<String>(&["admins"], &()).await?.join(", ");
                remaining.push(format!("Ask an admin ({admins}) to run: {command}"));
                continue;
            }
            if yes || can_ask() {
                output::note(&format!("The server has not learned the preset {preset} yet."));
                let learn = Learn::with_defaults(preset).assuming_yes(yes);
                let learned = learn.run(&self.client, self.team.clone()).await;
                if learned.inspect_err(output::print_error).is_ok() {
                    continue;
                }
            }
            remaining.push(format!("Have the server learn the preset {preset}: {command}"));
        }
        Ok(remaining)
    }
}
