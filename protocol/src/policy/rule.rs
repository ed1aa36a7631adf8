//! One entry of `allow` or `deny`: `NAME`, `*.NAME`, an IPv4 address or a range, with an optional
//! `:PORT`.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr},
    str::FromStr,
};

use ipnet::Ipv4Net;

use super::destination::{Destination, Hostname};
use crate::text::quoted;

const WEB_PORTS: [u16; 2] = [80, 443];

#[derive(Clone, Debug, PartialEq, Eq, Hash, utoipa::ToSchema)]
#[schema(value_type = String, example = "*.example.org")]
pub struct Rule(Parts);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Parts {
    pattern: Pattern,
    port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Pattern {
    Exact(Hostname),
    Below(Hostname),
    Range(Ipv4Net),
}

#[derive(Debug, thiserror::Error)]
#[error(
    "{rule} is not a valid rule: {cause}. Write one like example.com, *.example.org or \
     db.example.com:5432"
)]
pub struct RuleError {
    rule: String,
    cause: &'static str,
}

impl Rule {
    pub fn port(&self) -> Option<u16> {
        self.0.port
    }

    /// The narrowest rule that allows this connection.
    pub fn for_connection(destination: &str, port: u16) -> Result<Self, RuleError> {
        if WEB_PORTS.contains(&port) {
            destination.parse()
        } else {
            format!("{destination}:{port}").parse()
        }
    }

    /// One destination and port that the rule allows, for asking what other rules make of this one.
    pub fn example(&self) -> (Destination, u16) {
        let destination = match &self.0.pattern {
            Pattern::Exact(name) => Destination::Name(name.clone()),
            Pattern::Below(parent) => Destination::Name(parent.any_child()),
            Pattern::Range(range) => Destination::Address(range.addr().into()),
        };
        (destination, self.port().unwrap_or(443))
    }

    pub fn allows(&self, destination: &Destination, port: u16) -> bool {
        self.covers(destination) && self.port().map_or(WEB_PORTS.contains(&port), |own| own == port)
    }

    /// Like [`Self::allows`], or with no port, whether the rule allows any connection to the destination.
    pub(super) fn reaches(&self, destination: &Destination, port: Option<u16>) -> bool {
        port.map_or(self.covers(destination), |port| self.allows(destination, port))
    }

    /// Orders rules that match the same destination. The rule that matches the fewest others is the greatest.
    pub(super) fn narrowness(&self) -> usize {
        match &self.0.pattern {
            Pattern::Exact(_) => usize::MAX,
            Pattern::Below(parent) => parent.as_str().len(),
            Pattern::Range(range) => range.prefix_len().into(),
        }
    }

    /// A denial that names no port covers them all.
    pub fn denies(&self, destination: &Destination, port: Option<u16>) -> bool {
        self.covers(destination) && (self.port().is_none() || self.port() == port)
    }

    /// Whether the rule spells out this name, and is no wildcard.
    pub(super) fn is_exactly(&self, name: &Hostname) -> bool {
        matches!(&self.0.pattern, Pattern::Exact(exact) if exact == name)
    }

    /// Whether the rule speaks of this destination, on whatever port.
    pub fn covers(&self, destination: &Destination) -> bool {
        match (&self.0.pattern, destination) {
            (Pattern::Exact(exact), Destination::Name(name)) => exact == name,
            (Pattern::Below(parent), Destination::Name(name)) => name.is_below(parent),
            (Pattern::Range(range), Destination::Address(IpAddr::V4(ip))) => range.contains(ip),
            _ => false,
        }
    }
}

impl FromStr for Rule {
    type Err = RuleError;

    fn from_str(text: &str) -> Result<Self, RuleError> {
        parse(text).map(Self).map_err(|cause| RuleError { rule: quoted(text), cause })
    }
}

fn parse(text: &str) -> Result<Parts, &'static str> {
    let lower = text.trim().to_ascii_lowercase();
    // People paste URLs. A URL without a path says the same as a rule.
    let rest = ["https://", "http://"].iter().find_map(|scheme| lower.strip_prefix(scheme));
    let rest = rest.unwrap_or(&lower);
    let rest = rest.strip_suffix('/').unwrap_or(rest);
    if rest.contains("://") {
        return Err("name the port instead of a scheme");
    }
    if rest.matches(':').count() > 1 {
        return Err("sessions have no IPv6");
    }
    let (host, port) = rest.split_once(':').map_or((rest, None), |(host, port)| (host, Some(port)));
    if port.is_some_and(|port| port.contains('/')) {
        return Err(NO_PATHS);
    }
    let port = port
        .map(|port| port.parse().ok().filter(|port| *port != 0).ok_or("ports go from 1 to 65535"))
        .transpose()?;
    Ok(Parts { pattern: parse_pattern(host)?, port })
}

const NO_PATHS: &str = "a rule covers a whole destination, so it has no path";

fn parse_pattern(host: &str) -> Result<Pattern, &'static str> {
    if let Ok(address) = host.parse::<Ipv4Addr>() {
        return Ok(Pattern::Range(address.into()));
    }
    if let Ok(range) = host.parse::<Ipv4Net>() {
        return Ok(Pattern::Range(range.trunc()));
    }
    let parent = host.strip_prefix("*.");
    match parent.unwrap_or(host) {
        name if name.contains('/') => Err(NO_PATHS),
        name if name.contains('*') => Err("`*` stands only at the start, before a dot and a name"),
        name if parent.is_some() => name.parse().map(Pattern::Below),
        name => name.parse().map(Pattern::Exact),
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0.pattern {
            Pattern::Exact(name) => write!(f, "{name}")?,
            Pattern::Below(parent) => write!(f, "*.{parent}")?,
            Pattern::Range(range) if range.prefix_len() == 32 => write!(f, "{}", range.addr())?,
            Pattern::Range(range) => write!(f, "{range}")?,
        }
        self.0.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

crate::serde_as_text!(Rule);

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn pasted_rules_are_understood() {
        for (text, clean) in [
            (" HTTPS://Example.COM/\n", "example.com"),
            ("example.com.:8443", "example.com:8443"),
            ("*.Bücher.test", "*.xn--bcher-kva.test"),
            ("192.0.2.7/24:22", "192.0.2.0/24:22"),
        ] {
            assert_eq!(text.parse::<Rule>().unwrap().to_string(), clean);
        }
    }

    #[test]
    fn each_refusal_names_its_cause() {
        for (text, cause) in [
            ("https://example.com/api", "no path"),
            ("example.com:8443/api", "no path"),
            ("ssh://example.com", "scheme"),
            ("*", "`*`"),
            ("a.*.com", "`*`"),
            ("example.com:0", "ports"),
            ("example.com:99999", "ports"),
            ("a.com,b.com", "only letters"),
            ("a..com", "empty"),
            ("127.1", "complete address"),
            ("2001:db8::1", "IPv6"),
        ] {
            let error = text.parse::<Rule>().unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn whatever_is_accepted_reads_back_the_same(text in "(\\*\\.)?[aé0.:/_-]{0,12}") {
            if let Ok(rule) = text.parse::<Rule>() {
                prop_assert_eq!(rule.to_string().parse::<Rule>().unwrap(), rule);
            }
        }
    }
}
