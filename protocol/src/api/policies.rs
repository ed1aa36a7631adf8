//! Policies, presets and secrets.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize, de::Error};
use utoipa::ToSchema;

use crate::{
    Name,
    policy::{HttpRule, McpTool, Policy, ProviderTool, Repo, RepoRefs, Rule, Verdict, Widening},
    secret::{Place, SecretValue},
};

/// The name of one of the team's policies, or a policy for this session alone.
#[derive(Clone, Debug, PartialEq, Serialize, ToSchema)]
#[serde(untagged)]
#[expect(clippy::large_enum_variant, reason = "a request has only one")]
pub enum PolicyChoice {
    Named(Name),
    Inline(Policy),
}

/// Serde's own would only say that neither variant fits.
impl<'de> Deserialize<'de> for PolicyChoice {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match serde_json::Value::deserialize(deserializer)? {
            serde_json::Value::String(name) => {
                name.parse().map(Self::Named).map_err(D::Error::custom)
            }
            policy => serde_json::from_value(policy).map(Self::Inline).map_err(D::Error::custom),
        }
    }
}

/// One version of a named policy.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct NamedPolicy {
    pub name: String,
    pub version: i64,
    /// The policy is for sessions that name none.
    pub default: bool,
    /// No session of the team can reach more than this policy allows.
    pub ceiling: bool,
    /// TOML, as it was written.
    pub source: String,
    pub author: String,
    pub created_at: DateTime<Utc>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SetPolicy {
    /// TOML.
    pub source: String,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RestorePolicy {
    /// The earlier version, whose text is saved as a new one.
    pub version: i64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ChoosePolicy {
    /// Null for none.
    pub name: Option<Name>,
}

/// Changes to what one session has on top of its policy.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ChangeAccess {
    pub allow: Vec<Rule>,
    pub deny: Vec<Rule>,
    /// Allowed, and not intercepted.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub passthrough: Vec<Rule>,
    /// Allowed beside what presets and secrets allow. Unlike a policy's `http`, these rules narrow
    /// nothing.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub requests: Vec<HttpRule>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub fetch: Vec<Repo>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub push: Vec<RepoRefs>,
    /// The refs that the session may delete.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub delete: Vec<RepoRefs>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub provider_tools: Vec<ProviderTool>,
    /// More tools of the servers that the policy's `mcp` rules name.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tools: Vec<McpTool>,
    /// Where the session may use credentials of its own, beside a preset or a secret.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub foreign_credentials: Vec<Rule>,
    /// Takes back what the keys above have added before. Nothing else removes a `deny` rule.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub undo: bool,
    /// Secrets. Commands that start afterwards have their variables.
    pub grant: Vec<Name>,
    pub revoke: Vec<Name>,
}

impl ChangeAccess {
    pub fn widenings(&self) -> Vec<Widening> {
        let Self {
            allow,
            passthrough,
            requests,
            fetch,
            push,
            delete,
            provider_tools,
            tools,
            foreign_credentials,
            deny: _,
            undo: _,
            grant: _,
            revoke: _,
        } = self.clone();
        (allow.into_iter().map(Widening::Allow))
            .chain(passthrough.into_iter().map(Widening::Passthrough))
            .chain(requests.into_iter().map(Widening::Requests))
            .chain(fetch.into_iter().map(Widening::Fetch))
            .chain(push.into_iter().map(Widening::Push))
            .chain(delete.into_iter().map(Widening::Delete))
            .chain(provider_tools.into_iter().map(Widening::ProviderTool))
            .chain(tools.into_iter().map(Box::new).map(Widening::Tool))
            .chain(foreign_credentials.into_iter().map(Widening::ForeignCredentials))
            .collect()
    }
}

/// All of a session's connections to one port, or refused requests or pushes, with one verdict.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Contact {
    /// `connect`, `http`, `git`, `mcp`, or `tool` for one that was removed from requests to a model.
    pub kind: String,
    /// For `git`, the repository.
    pub destination: String,
    pub port: Option<u16>,
    /// The protocol, the request, the ref or the tool.
    pub what: String,
    pub verdict: Verdict,
    pub rule: Option<String>,
    pub reason: Option<String>,
    /// What a person can do to allow the contact.
    pub remedy: Option<String>,
    pub count: i64,
    pub bytes_sent: i64,
    pub bytes_received: i64,
    pub last_at: DateTime<Utc>,
    /// A run's check did this, and not the run's own session.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_check: bool,
    /// In a run's report: the agent's profile lists this among the agent's usual calls home.
    #[serde(default)]
    pub is_call_home: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct PresetRules {
    pub name: String,
    /// Null until the preset has been learned.
    pub allow: Option<Vec<Rule>>,
    pub learned_at: Option<DateTime<Utc>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PinPreset {
    pub allow: Vec<Rule>,
}

/// No route returns a secret's value.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Secret {
    pub name: String,
    pub to: Vec<Rule>,
    pub env: Vec<String>,
    pub place: Place,
    pub updated_at: DateTime<Utc>,
    #[serde(default)]
    pub creator: String,
    /// Only the creator sees and grants the secret.
    #[serde(default)]
    pub personal: bool,
    /// Who may grant the secret, beside the team's owners. Null for every member.
    pub grantors: Option<Vec<String>>,
    /// Set if the secret is a key with which the server gets short-lived tokens.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub issuer: Option<Issuer>,
    /// Why a token could not be renewed, until one has been.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub renewal_error: Option<String>,
}

/// Where the server gets a secret's tokens. Hosts get only the tokens.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum Issuer {
    /// The secret's value is the app's private key, as PEM.
    GithubApp {
        /// The app's id, or its client id.
        id: String,
    },
    /// The client credentials grant. The secret's value is the client's secret.
    Oauth { token_url: String, client_id: String, scope: Option<String> },
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SecretDetails {
    #[serde(flatten)]
    pub secret: Secret,
    /// The sessions that have been granted the secret.
    #[serde(default)]
    pub holders: Vec<Holder>,
    /// How many more sessions have the secret, and are hidden from the caller.
    #[serde(default)]
    pub hidden_holders: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Holder {
    pub session: crate::SessionId,
    pub name: String,
    pub owner: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SetGrantors {
    /// Who may grant the secret, beside the team's owners. Null for every member.
    pub users: Option<Vec<Name>>,
}

/// What is left out stays as it was, or is what a well-known name implies.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SetSecret {
    /// For AWS, `ACCESS_KEY_ID:SECRET_ACCESS_KEY`, and `:SESSION_TOKEN` if there is one.
    pub value: SecretValue,
    #[serde(default)]
    pub to: Vec<Rule>,
    #[serde(default)]
    pub env: Vec<String>,
    /// Defaults to the header `Authorization`.
    pub place: Option<Place>,
    /// True for the caller's own secret, and false for the team's. Defaults to the caller's own if that exists.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub personal: Option<bool>,
    /// Makes `value` a key for short-lived tokens. A secret that has an issuer keeps it until it is deleted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub issuer: Option<Issuer>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct KeyRotation {
    /// How many secrets are now under the new key.
    pub secrets: usize,
}
