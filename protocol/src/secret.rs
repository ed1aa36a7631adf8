//! Secrets, as hosts know them. A value travels apart from its binding, and is never saved there.

use std::{collections::BTreeMap, fmt};

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use uuid::Uuid;

use crate::policy::{Destination, Rule};

/// A value that never shows in a log.
#[derive(Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct SecretValue(String);

impl SecretValue {
    pub fn new(value: String) -> Self {
        Self(value)
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    /// The access key's id, its secret, and any session token.
    pub fn aws_parts(&self) -> Option<(&str, &str, Option<&str>)> {
        let mut parts = self.0.splitn(3, ':');
        let id = parts.next()?;
        let secret = parts.next()?;
        let token = parts.next();
        [Some(id), Some(secret), token]
            .iter()
            .flatten()
            .all(|part| part.len() >= 8)
            .then_some((id, secret, token))
    }
}

impl fmt::Debug for SecretValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

/// Values by [`Binding::version`].
pub type SecretValues = BTreeMap<Uuid, SecretValue>;

/// The only part of a request that a value is put in.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = SecretPlace)]
pub enum Place {
    Header(String),
    Query(String),
    /// The request is signed again, with Signature Version 4.
    Aws,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Header(name) => write!(f, "the header {name}"),
            Self::Query(name) => write!(f, "the parameter {name}"),
            Self::Aws => f.write_str("an AWS signature"),
        }
    }
}

/// One secret, as it is granted to one session.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Binding {
    pub name: String,
    /// New each time that the secret is set. In an intent, also new with each renewal.
    pub version: Uuid,
    pub placeholder: String,
    pub to: Vec<Rule>,
    pub place: Place,
    /// The variables that hold the placeholder.
    pub env: Vec<String>,
    /// Set if the value is a short-lived token, which the server renews.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub renewal: Option<Renewal>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Renewal {
    /// For a GitHub App: the `OWNER/NAME`s that the token is narrowed to. Empty for all of the installation's.
    pub repositories: Vec<String>,
    /// Set only in an intent. `None` until there is a token.
    pub expires_at: Option<DateTime<Utc>>,
    /// Set only in an intent: why the last renewal failed.
    pub failure: Option<String>,
}

impl Renewal {
    pub fn is_valid(&self) -> bool {
        self.expires_at.is_some_and(|expires_at| Utc::now() < expires_at)
    }
}

impl Binding {
    /// Part of every placeholder, so that a placeholder can be recognised after its grant has
    /// ended.
    pub const MARK: &str = "paddockplaceholder";

    pub fn covers(&self, destination: &Destination, port: u16) -> bool {
        self.to.iter().any(|rule| rule.allows(destination, port))
    }
}
