//! What a session may reach. [`Policy::decide`] is the only place that says so of a connection, and
//! [`Policy::decide_request`] of a request on it.

mod destination;
mod git;
mod http;
pub mod path;
mod preset;
mod rule;

pub use destination::{Destination, Hostname};
pub use git::{GitRequest, GitRule, Repo};
pub use http::{HttpRule, Method, Request, Ruling};
pub use preset::{Preset, Source};
pub use rule::{Rule, RuleError};
use serde::{Deserialize, Deserializer, Serialize, de::IntoDeserializer};
use utoipa::ToSchema;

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
    /// Lets `ssh -R` open a way from the session to the client.
    pub reverse_forwarding: bool,
    /// Lets other credentials than the granted ones reach a secret's destinations.
    pub foreign_credentials: bool,
    /// Has the host pause the session when the guest's audit log has a gap.
    pub pause_on_gap: bool,
    pub http: Vec<HttpRule>,
    pub git: Vec<GitRule>,
    pub limits: Limits,
    /// The team's, which must allow it too. Only the server sets this.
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
    /// For each second, both ways together.
    pub bandwidth: Option<Mebibytes>,
    /// Open at once.
    pub connections: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Allowed,
    Denied,
    /// It went through, because the policy only observes.
    WouldDeny,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Decision<'a> {
    pub verdict: Verdict,
    /// `None` when no rule matched.
    pub rule: Option<&'a Rule>,
}

impl Policy {
    /// Says what is wrong that the types cannot.
    pub fn check(&self) -> Result<(), String> {
        let http = self.http.iter().map(|rule| 1 + rule.methods.len() + rule.paths.len());
        let parts: usize = http.chain(self.git.iter().map(|rule| 1 + rule.push.len())).sum();
        if self.allow.len() + self.deny.len() + parts > MAX_RULES {
            return Err(format!("there are more than {MAX_RULES} rules. Use wildcards"));
        }
        if self.ceiling.is_some() {
            return Err("a ceiling is set with `paddock policy ceiling`".to_owned());
        }
        let is_ref = |pattern: &String| {
            (1..=255).contains(&pattern.trim().len())
                && !pattern.trim().contains(|c: char| c.is_control() || c == ' ')
        };
        if let Some(pattern) =
            self.git.iter().flat_map(|rule| &rule.push).find(|pattern| !is_ref(pattern))
        {
            return Err(format!(
                "{} in `push` is not a branch. Write one like agent/*",
                crate::text::quoted(pattern)
            ));
        }
        if self.limits.connections.is_some_and(|count| !(1..=MAX_CONNECTIONS).contains(&count)) {
            return Err(format!("`connections` goes from 1 to {MAX_CONNECTIONS}"));
        }
        if self.limits.bandwidth == Some(Mebibytes(0)) {
            return Err("`bandwidth` is at least 1M".to_owned());
        }
        Ok(())
    }

    /// Both are asked about every connection, request and ref, so no rule has to be compared with another.
    pub fn under(self, ceiling: Self) -> Self {
        let (ours, theirs) = (self.limits, ceiling.limits);
        Self {
            reverse_forwarding: self.reverse_forwarding && ceiling.reverse_forwarding,
            foreign_credentials: self.foreign_credentials && ceiling.foreign_credentials,
            pause_on_gap: self.pause_on_gap || ceiling.pause_on_gap,
            limits: Limits {
                bandwidth: ours.bandwidth.into_iter().chain(theirs.bandwidth).min(),
                connections: ours.connections.into_iter().chain(theirs.connections).min(),
            },
            ceiling: Some(Box::new(Self { mode: Mode::Enforce, ..ceiling })),
            ..self
        }
    }

    /// Decides on a connection, or with no port, whether any connection could be allowed.
    pub fn decide(&self, destination: &Destination, port: Option<u16>) -> Decision<'_> {
        let above = self.ceiling.as_ref().map(|ceiling| ceiling.decide(destination, port));
        if let Some(denial) = above.filter(|above| above.verdict == Verdict::Denied) {
            return denial;
        }
        let denies = |rule: &&Rule| {
            // A denial that names no port covers them all.
            rule.covers(destination) && (rule.port().is_none() || rule.port() == port)
        };
        if let Some(rule) = self.deny.iter().find(denies) {
            return Decision { verdict: Verdict::Denied, rule: Some(rule) };
        }
        let allows = |rule: &&Rule| {
            port.map_or(rule.covers(destination), |port| rule.allows(destination, port))
        };
        let rule = self.restricting().chain(&self.allow).find(allows);
        Decision { verdict: if rule.is_some() { Verdict::Allowed } else { self.refusal() }, rule }
    }

    /// Whether only requests that match a rule may reach the destination, on whatever port.
    pub fn restricts(&self, destination: &Destination) -> bool {
        self.restricts_by_itself(destination)
            || self.ceiling.as_ref().is_some_and(|ceiling| ceiling.restricts(destination))
    }

    fn restricts_by_itself(&self, destination: &Destination) -> bool {
        self.restricting().any(|rule| rule.covers(destination))
    }

    fn has_git_rules(&self, destination: &Destination) -> bool {
        self.git.iter().any(|rule| rule.repo.destination().covers(destination))
    }

    /// The verdict on what nothing allows.
    pub fn refusal(&self) -> Verdict {
        match self.mode {
            Mode::Enforce => Verdict::Denied,
            Mode::Observe => Verdict::WouldDeny,
        }
    }

    /// A session that only observes must not get past a ceiling that way.
    pub fn on_foreign_credentials(&self) -> Verdict {
        match &self.ceiling {
            Some(ceiling) if !ceiling.foreign_credentials => Verdict::Denied,
            _ => self.refusal(),
        }
    }

    fn restricting(&self) -> impl Iterator<Item = &Rule> {
        let http = self.http.iter().map(|rule| &rule.destination);
        http.chain(self.git.iter().map(|rule| rule.repo.destination()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn policy(allow: &[&str], deny: &[&str]) -> Policy {
        let rules = |texts: &[&str]| texts.iter().map(|text| text.parse().unwrap()).collect();
        Policy { allow: rules(allow), deny: rules(deny), ..Policy::default() }
    }

    fn allows(policy: &Policy, destination: &str, port: u16) -> bool {
        policy.decide(&destination.parse().unwrap(), Some(port)).verdict == Verdict::Allowed
    }

    #[test]
    fn a_wildcard_covers_whole_labels_below_its_name() {
        let policy = policy(&["*.a.test"], &["no.a.test"]);
        for name in ["x.a.test", "y.x.a.test", "X.A.TEST."] {
            assert!(allows(&policy, name, 443), "{name}");
        }
        for name in ["a.test", "xa.test", "a.test.b.test", "NO.a.test."] {
            assert!(!allows(&policy, name, 443), "{name}");
        }
    }

    #[test]
    fn no_port_means_the_web_when_allowing_and_everything_when_denying() {
        let policy = policy(&["web.test", "db.test:5432", "*.x.test:22"], &["no.x.test"]);
        assert!(allows(&policy, "web.test", 80) && allows(&policy, "web.test", 443));
        assert!(!allows(&policy, "web.test", 22));
        assert!(allows(&policy, "db.test", 5432) && !allows(&policy, "db.test", 443));
        assert!(allows(&policy, "yes.x.test", 22) && !allows(&policy, "no.x.test", 22));
    }

    #[test]
    fn a_mode_is_read_in_any_case() {
        let mode = |text: &str| crate::config::parse::<Policy>(text.as_bytes()).map(|it| it.mode);
        assert_eq!(mode("mode = ' Observe'").unwrap(), Mode::Observe);
        assert!(mode("mode = 'observ'").unwrap_err().to_string().contains("mean `observe`?"));
    }

    #[test]
    fn unicode_and_punycode_are_the_same_name() {
        assert!(allows(&policy(&["Bücher.test"], &[]), "xn--bcher-kva.test", 443));
        assert!(allows(&policy(&["xn--bcher-kva.test"], &[]), "bücher.test", 443));
    }

    #[test]
    fn names_and_addresses_never_match_each_other() {
        let policy = policy(&["192.0.2.0/24:22", "*.test"], &[]);
        assert!(allows(&policy, "192.0.2.9", 22));
        assert!(!allows(&policy, "192.0.3.9", 22) && !allows(&policy, "192.0.2.9", 443));
        assert!(!allows(&policy, "192.0.2.9.test", 22));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn deny_beats_any_allow(name in "[ab]{1,2}(\\.[ab]{1,2}){1,3}", port in 1u16..) {
            let allow = format!("{name}:{port}");
            prop_assert!(allows(&policy(&[&allow], &[]), &name, port));
            prop_assert!(!allows(&policy(&[&allow], &[&name]), &name, port));
        }

        #[test]
        fn a_wildcard_agrees_with_comparing_labels(
            base in prop::collection::vec("[ab]{1,2}", 1..3),
            name in prop::collection::vec("[ab]{1,2}", 1..5),
        ) {
            let policy = policy(&[&format!("*.{}", base.join("."))], &[]);
            let below = name.len() > base.len() && name.ends_with(&base);
            prop_assert_eq!(allows(&policy, &name.join("."), 443), below);
        }
    }
}
