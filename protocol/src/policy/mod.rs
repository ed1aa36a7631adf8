//! What a session may reach.
//!
//! A [`Policy`] answers five questions, each in one place and each with a [`Decision`]:
//!
//! | Of | Asked by |
//! |---|---|
//! | A connection | [`Policy::decide`] |
//! | A request on that connection | [`Policy::decide_request`] |
//! | A credential that the guest brought itself | [`Policy::decide_foreign_credential`] |
//! | One ref of a push | [`Policy::decide_ref`] |
//! | One call to an MCP server's tool | [`Policy::decide_tool`] |
//!
//! Each first works out what the rules allow, and [`asking`] then says what a person must approve.

mod address;
mod anonymous;
mod asking;
mod connection;
mod decision;
mod destination;
mod effect;
mod git;
mod grants;
mod http;
mod inference;
mod lfs;
mod mcp;
mod mcp_names;
pub mod path;
mod preset;
mod pushes;
mod records;
mod request;
mod requests;
mod rule;
mod subject;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod tests_of_asking;
mod widening;

pub use address::RepoAddress;
pub use asking::{AskRule, AskTimeout};
pub use decision::{Decision, Denial, Permit, Verdict};
pub use destination::{Destination, Hostname};
pub use git::{GitAction, GitRequest, GitRule, RefChange, Repo, RepoRefs};
pub use grants::{Grants, PresetGrant, SecretGrant};
pub use http::{HttpRule, Method};
pub use inference::{Endpoint, ProviderTool};
pub use mcp::McpRule;
pub use mcp_names::{McpTool, McpUrl, is_tool_name};
pub use preset::{Preset, Source};
pub use request::{Body, Request};
pub use rule::{Rule, RuleError};
use serde::{Deserialize, Deserializer, Serialize, de::IntoDeserializer};
pub use subject::{BodySummary, RefUpdate, RequestLine, Subject, ToolCall};
use utoipa::ToSchema;
pub use widening::Widening;

use crate::Mebibytes;

/// Each connection is checked against every rule, so their number is bounded.
pub const MAX_RULES: usize = 1000;
pub const MAX_CONNECTIONS: u32 = 1024;

/// An empty policy allows nothing. A key that is not known is refused, as it may have been meant to
/// forbid something.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    #[serde(deserialize_with = "mode_in_any_case")]
    pub mode: Mode,
    pub presets: Vec<Preset>,
    pub allow: Vec<Rule>,
    /// Beats everything.
    pub deny: Vec<Rule>,
    /// Each request to these destinations waits for a person's approval. `*` is any that no other rule names.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ask: Vec<AskRule>,
    /// How long a request waits for its approval, before it is refused. Defaults to 8 hours.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ask_timeout: Option<AskTimeout>,
    /// Allowed, and not intercepted: for pinned or client certificates.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub passthrough: Vec<Rule>,
    /// Tools that a model's provider may run.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub provider_tools: Vec<ProviderTool>,
    /// Lets `ssh -R` open a way from the session to the client.
    pub reverse_forwarding: bool,
    /// Lets the guest's own credentials reach the destinations of presets and secrets.
    pub foreign_credentials: bool,
    /// Has the host pause the session when the guest's audit log has a gap.
    pub pause_on_gap: bool,
    pub http: Vec<HttpRule>,
    pub git: Vec<GitRule>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mcp: Vec<McpRule>,
    pub limits: Limits,
    /// What presets, secrets and `paddock allow` add. Only the server sets this.
    #[serde(skip_serializing_if = "Grants::is_empty")]
    #[schema(read_only)]
    pub grants: Grants,
    /// The destinations to which an E2B SDK has narrowed the session. Only the server sets this.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(read_only)]
    pub only: Option<Vec<Rule>>,
    /// What an admin has blocked for the whole installation. Only the server sets this, as it tells a host.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(ignore)]
    pub blocked: Vec<Rule>,
    /// The team's ceiling policy, which must allow the same traffic too. Only the server sets this.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(no_recursion, read_only)]
    pub ceiling: Option<Box<Policy>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    #[default]
    Enforce,
    /// Lets through what no rule allows, and records it. `deny` still holds.
    Observe,
}

fn mode_in_any_case<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Mode, D::Error> {
    let word = String::deserialize(deserializer)?.trim().to_ascii_lowercase();
    Mode::deserialize(word.into_deserializer())
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// MiB for each second, both ways together.
    pub bandwidth: Option<Mebibytes>,
    /// How many may be open at once.
    pub connections: Option<u32>,
}

impl Policy {
    /// Says what is wrong with a policy that a person wrote, where the types cannot.
    pub fn check(&self) -> Result<(), String> {
        if self.ceiling.is_some() {
            return Err("a ceiling is set with `paddock policy ceiling`".to_owned());
        }
        if !self.grants.is_empty() || self.only.is_some() || !self.blocked.is_empty() {
            return Err(
                "`grants`, `only` and `blocked` are set by the server. Leave them out".to_owned()
            );
        }
        self.check_size()?;
        self.git.iter().try_for_each(GitRule::check)?;
        self.mcp.iter().try_for_each(McpRule::check)?;
        self.check_asks()?;
        if self.limits.connections.is_some_and(|count| !(1..=MAX_CONNECTIONS).contains(&count)) {
            return Err(format!("`connections` goes from 1 to {MAX_CONNECTIONS}"));
        }
        if self.limits.bandwidth == Some(Mebibytes(0)) {
            return Err("`bandwidth` is at least 1M".to_owned());
        }
        // Only the server knows the destinations of learned presets, and it asks again.
        let presets = self.presets.iter().filter_map(|preset| PresetGrant::fixed(*preset));
        let grants = Grants { presets: presets.collect(), ..Grants::default() };
        let granted = Self { grants, ..self.clone() };
        self.passthrough.iter().try_for_each(|rule| granted.check_passthrough(rule))
    }

    pub fn check_size(&self) -> Result<(), String> {
        let plain = [&self.allow, &self.deny, &self.passthrough, &self.grants.foreign_credentials];
        let sizes = (plain.into_iter().map(Vec::len))
            .chain([self.provider_tools.len(), self.grants.anonymous_git.len()])
            .chain([self.ask.len(), self.grants.tools.len()])
            .chain(self.mcp.iter().map(|rule| 1 + rule.patterns().count()))
            .chain(
                self.http
                    .iter()
                    .chain(&self.grants.http)
                    .map(|rule| 1 + rule.methods.len() + rule.paths.len()),
            )
            .chain(
                self.git_rules()
                    .map(|rule| 1 + rule.push.len() + rule.delete.len() + rule.ask.len()),
            );
        if sizes.sum::<usize>() > MAX_RULES {
            return Err(format!("there are more than {MAX_RULES} rules. Use wildcards"));
        }
        Ok(())
    }

    /// Puts this policy under a ceiling. Both policies are asked about every connection, request
    /// and ref, so no rule has to be compared with another.
    pub fn under(self, ceiling: Self) -> Self {
        let ours = self.limits;
        let theirs = ceiling.limits;
        Self {
            reverse_forwarding: self.reverse_forwarding && ceiling.reverse_forwarding,
            pause_on_gap: self.pause_on_gap || ceiling.pause_on_gap,
            limits: Limits {
                bandwidth: ours.bandwidth.into_iter().chain(theirs.bandwidth).min(),
                connections: ours.connections.into_iter().chain(theirs.connections).min(),
            },
            ceiling: Some(Box::new(ceiling)),
            ..self
        }
    }

    /// The nearest policy that a host of release 0.1.0 can read. Such a host opens the whole of a
    /// preset's or a secret's destination, and knows none of what `paddock allow` adds to those.
    pub fn as_of_first_release(&self) -> Self {
        let mut ceiling = self.ceiling.as_deref().map(Self::as_of_first_release);
        let foreign_credentials = self.foreign_credentials
            && ceiling.as_ref().is_none_or(|ceiling| ceiling.foreign_credentials);
        if let Some(allow) = self.only.clone() {
            let team = ceiling.map(Box::new);
            ceiling = Some(Self { allow, foreign_credentials, ceiling: team, ..Self::default() });
        }
        let opened = self.allow.iter().chain(&self.passthrough).chain(self.grants.destinations());
        let git = self.git.iter().map(|rule| GitRule { delete: Vec::new(), ..rule.clone() });
        let http = self.http.iter().map(|rule| {
            let paths = rule.paths.iter().map(path::PathPattern::as_of_first_release);
            HttpRule { paths: paths.collect(), ..rule.clone() }
        });
        Self {
            http: http.collect(),
            allow: opened.cloned().collect(),
            git: git.collect(),
            foreign_credentials,
            ceiling: ceiling.map(Box::new),
            passthrough: Vec::new(),
            provider_tools: Vec::new(),
            grants: Grants::default(),
            only: None,
            ..self.clone()
        }
    }

    /// The nearest policy for a host that cannot withhold a secret. A run's repositories then narrow their
    /// destinations as a person's rules do.
    pub fn without_anonymous_reads(mut self) -> Self {
        self.git.append(&mut self.grants.run_git);
        self.grants.anonymous_git.clear();
        self
    }

    pub fn allows_provider_tool(&self, tool: &ProviderTool) -> bool {
        self.layers().all(|layer| layer.provider_tools.contains(tool))
    }

    /// The session's own policy, and then the ceiling.
    fn layers(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |layer| layer.ceiling.as_deref())
    }

    /// Has each layer decide. A ceiling can only object or ask, and one that observes objects only by `deny`.
    fn decide_by_layers(&self, decide: &impl Fn(&Self) -> Decision) -> Decision {
        match self.ceiling.as_ref().map(|ceiling| ceiling.decide_by_layers(decide)) {
            Some(Decision::Deny(denial)) => Decision::Deny(Denial::Ceiling(Box::new(denial))),
            Some(Decision::Ask(rule)) => {
                Decision::Ask(format!("{rule} of the team's ceiling")).stricter(decide(self))
            }
            Some(Decision::Allow(_) | Decision::Observe(_)) | None => decide(self),
        }
    }

    /// The decision on what nothing allows.
    fn refuse(&self, denial: Denial) -> Decision {
        match self.mode {
            Mode::Enforce => Decision::Deny(denial),
            Mode::Observe => Decision::Observe(denial),
        }
    }

    /// The policy's own rules that allow requests, and then those that were granted.
    pub fn http_rules(&self) -> impl Iterator<Item = &HttpRule> {
        self.http.iter().filter(|rule| !rule.ask).chain(&self.grants.http)
    }

    pub fn git_rules(&self) -> impl Iterator<Item = &GitRule> {
        self.git.iter().chain(&self.grants.run_git).chain(&self.grants.git)
    }
}
