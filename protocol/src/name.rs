//! Names of sessions, teams, users and hosts.

use std::{fmt, str::FromStr};

use crate::text::quoted;

const MAX_LENGTH: usize = 63;

/// A name that is safe as a hostname, an SSH login and a path segment.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, utoipa::ToSchema)]
#[schema(example = "fix-login")]
pub struct Name(String);

#[derive(Debug, thiserror::Error)]
#[error(
    "{name} is not a valid name: {cause}. Use 1 to {MAX_LENGTH} letters, digits and inner hyphens, \
     such as fix-login"
)]
pub struct NameError {
    name: String,
    cause: &'static str,
}

impl Name {
    /// For a name in this crate's own source.
    pub(crate) fn literal(name: &'static str) -> Self {
        Self(name.to_owned())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Name {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        let name = text.trim().to_ascii_lowercase();
        let cause = if name.is_empty() {
            "it is empty"
        } else if name.len() > MAX_LENGTH {
            "it is too long"
        } else if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
            "it holds other characters"
        } else if name.starts_with('-') || name.ends_with('-') {
            "it starts or ends with a hyphen"
        } else if name.parse::<uuid::Uuid>().is_ok() {
            "it could be mistaken for an id"
        } else {
            return Ok(Self(name));
        };
        Err(NameError { name: quoted(text), cause })
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

crate::serde_as_text!(Name);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn case_and_stray_spaces_are_folded() {
        assert_eq!(" Fix-Login\r\n".parse::<Name>().unwrap().as_str(), "fix-login");
    }

    #[test]
    fn each_refusal_names_its_cause() {
        for (text, cause) in [
            ("", "empty"),
            (&"a".repeat(64), "too long"),
            ("a.b", "other characters"),
            ("../a", "other characters"),
            ("-oProxyCommand", "hyphen"),
            ("0193b2c0-0000-7000-8000-000000000000", "an id"),
        ] {
            let error = text.parse::<Name>().unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
