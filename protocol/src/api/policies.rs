//! Policies, presets and secrets.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize, de::Error};
use utoipa::ToSchema;

use crate::{
    Name,
    policy::{Policy, Rule, Verdict},
    secret::{Place, SecretValue},
};

/// The name of one of the team's policies, or a policy for this session alone.
#[derive(Clone, Debug, PartialEq, Serialize, ToSchema)]
#[serde(untagged)]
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
    /// For sessions that name no policy.
    pub default: bool,
    /// No session of the team can reach more than it allows.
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
    /// Secrets. Commands that start afterwards have their variables.
    pub grant: Vec<Name>,
    pub revoke: Vec<Name>,
}

/// All of a session's connections to one port, or refused requests or pushes, with one verdict.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Contact {
    /// `connect`, `http` or `git`.
    pub kind: String,
    /// For `git`, the repository.
    pub destination: String,
    pub port: Option<u16>,
    /// The protocol, the request or the ref.
    pub what: String,
    pub verdict: Verdict,
    pub rule: Option<String>,
    pub reason: Option<String>,
    pub count: i64,
    pub bytes_sent: i64,
    pub bytes_received: i64,
    pub last_at: DateTime<Utc>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct PresetRules {
    pub name: String,
    /// Null until it has been learned.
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
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct KeyRotation {
    /// How many secrets are now under the new key.
    pub secrets: usize,
}
