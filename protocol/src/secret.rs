//! Secrets, as hosts know them. A value travels apart from its binding, and is never saved there.

use std::{collections::BTreeMap, fmt};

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
    /// New each time that the secret is set.
    pub version: Uuid,
    pub placeholder: String,
    pub to: Vec<Rule>,
    pub place: Place,
    /// The variables that hold the placeholder.
    pub env: Vec<String>,
}

impl Binding {
    /// Part of every placeholder, so that a placeholder can be recognised after its grant has
    /// ended.
    pub const MARK: &str = "paddockplaceholder";

    pub fn covers(&self, destination: &Destination, port: u16) -> bool {
        self.to.iter().any(|rule| rule.allows(destination, port))
    }
}
