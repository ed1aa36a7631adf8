//! `mcp`. Whoever starts the MCP server chooses the policy and the secrets, and no tool has a say
//! in either.
//!
//! Nor does any tool reach a session that was made in another way, which may have more of either.

mod runs;
mod tools;
mod truncate;

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use clap::Args;
use paddock_client::{api::Client, error::problem_code};
use paddock_flags::values::parse_dollars;
use paddock_protocol::{
    Name,
    api::{CreateSession, ProblemCode, Session, SessionState, User},
    policy::{AskRule, Preset, RepoRefs, Rule},
};
use rmcp::ServiceExt;
use sha2::{Digest, Sha256};

use self::runs::RunScope;
use super::policies;

const LABEL: &str = "mcp";

#[derive(Args)]
pub struct Mcp {
    /// The policy of every session that the agent makes: one of the team's, or a TOML file
    /// [default: the team's default]
    #[arg(long, value_name = "NAME|FILE")]
    policy: Option<String>,
    /// Let those sessions download from a preset's destinations, such as github or npm
    #[arg(long, value_name = "NAME")]
    preset: Vec<Preset>,
    /// Let those sessions reach a destination
    #[arg(long, value_name = "RULE")]
    allow: Vec<Rule>,
    /// Have those sessions' requests to a destination wait for your approval. No tool can approve
    #[arg(long, value_name = "RULE")]
    ask: Vec<AskRule>,
    /// Let those sessions reach a destination without interception
    #[arg(long, value_name = "RULE")]
    passthrough: Vec<Rule>,
    /// Let those sessions push to a repository
    #[arg(long, value_name = "REPO[:BRANCH]")]
    push: Vec<RepoRefs>,
    /// Let those sessions use a secret
    #[arg(long, value_name = "NAME")]
    secret: Vec<Name>,
    /// The most that each of those sessions, and each run, may spend on models
    #[arg(long, value_name = "USD", value_parser = parse_dollars)]
    budget: Option<f64>,
    /// Keeps this agent's sessions apart from those of another with the same flags
    #[arg(long, value_name = "NAME")]
    group: Option<Name>,
    /// The team, if you are in several
    #[arg(long)]
    team: Option<Name>,
    #[command(flatten, next_help_heading = "The agent's runs")]
    runs: RunScope,
}

struct Server {
    client: Client,
    user: String,
    /// What every session is made with.
    settings: CreateSession,
    runs: RunScope,
}

impl Mcp {
    pub async fn run(self) -> Result<()> {
        let client = Client::logged_in()?;
        let user = client.get::<User>(&["me"]).await?.name;
        let policy = self.policy.as_deref().map(policies::choose).transpose()?;
        // The label is a hash of the flags, so an agent finds its sessions again after a restart,
        // and none that were made with other flags.
        let mut flags = serde_json::to_vec(&(
            &self.group,
            &self.team,
            &policy,
            &self.preset,
            &self.allow,
            &self.secret,
        ))?;
        flags.extend(
            self.passthrough.iter().flat_map(|rule| format!(" --passthrough {rule}").into_bytes()),
        );
        flags.extend(self.ask.iter().flat_map(|rule| format!(" --ask {rule}").into_bytes()));
        flags.extend(self.push.iter().flat_map(|refs| format!(" --push {refs}").into_bytes()));
        flags.extend(self.budget.iter().flat_map(|usd| format!(" --budget {usd}").into_bytes()));
        if self.runs.allows_any() {
            flags.extend(serde_json::to_vec(&self.runs)?);
        }
        let labels =
            BTreeMap::from([(LABEL.to_owned(), hex::encode(&Sha256::digest(flags)[..16]))]);
        let settings = CreateSession {
            team: self.team,
            policy,
            presets: self.preset,
            allow: self.allow,
            ask: self.ask,
            passthrough: self.passthrough,
            push: self.push,
            secrets: self.secret,
            budget_usd: self.budget,
            labels,
            ..CreateSession::default()
        };
        let service = Server { client, user, settings, runs: self.runs }
            .serve(rmcp::transport::stdio())
            .await?;
        Ok(service.waiting().await.map(drop)?)
    }
}

impl Server {
    fn is_own(&self, session: &Session) -> bool {
        session.owner == self.user
            && session.labels.get(LABEL) == self.settings.labels.get(LABEL)
            && session
                .secrets
                .iter()
                .all(|name| self.settings.secrets.iter().any(|ours| ours.as_str() == name))
    }

    async fn own_sessions(&self) -> Result<Vec<Session>> {
        let mut all: Vec<Session> = self.client.all(&["sessions"], &()).await?;
        all.retain(|session| self.is_own(session) && session.state != SessionState::Deleting);
        Ok(all)
    }

    /// Later requests name the session by this id, so the session that was checked is the one used.
    async fn own_session_id(&self, name: &str) -> Result<String> {
        let reference = self
            .settings
            .team
            .as_ref()
            .filter(|_| name.parse::<uuid::Uuid>().is_err())
            .map_or(name.to_owned(), |team| format!("{name}.{team}"));
        let found = match self.client.get::<Session>(&["sessions", &reference]).await {
            Err(error) if problem_code(&error) == Some(ProblemCode::NotFound) => None,
            found => Some(found?).filter(|session| self.is_own(session)),
        };
        found
            .map(|session| session.id.to_string())
            .context("you have no such session. list_sessions shows yours")
    }
}
