//! What a guest connects to, in the one spelling that rules are compared in.

use std::{fmt, net::IpAddr, str::FromStr};

/// A DNS name in lower-case ASCII, with no trailing dot.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Hostname(String);

impl Hostname {
    pub const MAX_LENGTH: usize = 253;

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub(super) fn any_child(&self) -> Self {
        Self(format!("any.{}", self.0))
    }

    pub(super) fn is_below(&self, parent: &Hostname) -> bool {
        self.0.strip_suffix(&parent.0).is_some_and(|start| start.ends_with('.'))
    }
}

impl FromStr for Hostname {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // Punycode is slow on long input, and no character takes more than four bytes.
        if text.len() > 4 * Self::MAX_LENGTH {
            return Err("the name is too long");
        }
        let ascii = idna::domain_to_ascii(text).map_err(|_| "it is not a valid domain name")?;
        let name = ascii.strip_suffix('.').unwrap_or(&ascii);
        if name.len() > Self::MAX_LENGTH || name.split('.').any(|label| label.len() > 63) {
            return Err("the name is too long");
        }
        if name.split('.').any(str::is_empty) {
            return Err("part of the name is empty");
        }
        if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte)) {
            return Err("a name holds only letters, digits, hyphens and dots");
        }
        // Resolvers read names such as `127.1` as addresses.
        if name.rsplit('.').next().is_some_and(|last| last.bytes().all(|b| b.is_ascii_digit())) {
            return Err("it is neither a name nor a complete address");
        }
        Ok(Self(name.to_owned()))
    }
}

impl fmt::Display for Hostname {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Destination {
    Name(Hostname),
    Address(IpAddr),
}

impl Destination {
    pub(super) fn is_among(&self, names: &[&str]) -> bool {
        matches!(self, Self::Name(name) if names.contains(&name.as_str()))
    }
}

impl FromStr for Destination {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().map(Self::Address).or_else(|_| text.parse().map(Self::Name))
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::Address(address) => address.fmt(f),
        }
    }
}
