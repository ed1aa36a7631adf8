//! Rules that leave the decision to a person.
//!
//! Where a rule that asks and a rule that allows both match, the narrower rule decides. What a person has
//! added to the session, with `paddock allow` or `--always`, is not asked about again.

use std::{fmt, net::IpAddr, str::FromStr, time::Duration};

use utoipa::ToSchema;

use super::{
    Mode, Policy,
    decision::{Decision, Denial},
    destination::Destination,
    git::GitRequest,
    http::HttpRule,
    path::Segments,
    request::Request,
    rule::{Rule, RuleError},
};
use crate::text::quoted;

/// One entry of `ask`.
#[derive(Clone, Debug, PartialEq, Eq, ToSchema)]
#[schema(value_type = String, example = "*.example.net")]
pub struct AskRule(Option<Rule>);

impl AskRule {
    /// `None` for `*`, which stands for every destination that no other rule names.
    pub fn rule(&self) -> Option<&Rule> {
        self.0.as_ref()
    }
}

impl FromStr for AskRule {
    type Err = RuleError;

    fn from_str(text: &str) -> Result<Self, RuleError> {
        match text.trim() {
            "*" => Ok(Self(None)),
            rule => rule.parse().map(Some).map(Self),
        }
    }
}

impl fmt::Display for AskRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Some(rule) => rule.fmt(f),
            None => f.write_str("*"),
        }
    }
}

crate::serde_as_text!(AskRule);

/// How long a question waits for its answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ToSchema)]
#[schema(value_type = String, example = "8h")]
pub struct AskTimeout(pub Duration);

impl Default for AskTimeout {
    fn default() -> Self {
        Self(Duration::from_hours(8))
    }
}

impl FromStr for AskTimeout {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let allowed = Duration::from_secs(1)..=Duration::from_hours(7 * 24);
        let parsed = humantime::parse_duration(&text.trim().to_ascii_lowercase()).ok();
        parsed.filter(|timeout| allowed.contains(timeout)).map(Self).ok_or_else(|| {
            format!("{} is not a duration from 1s to 7d. Write one like 8h", quoted(text))
        })
    }
}

impl fmt::Display for AskTimeout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

crate::serde_as_text!(AskTimeout);

impl Policy {
    /// Whether any rule, of the session's own or of the ceiling, can lead to a question.
    pub fn asks(&self) -> bool {
        self.layers().any(|layer| {
            !layer.ask.is_empty()
                || layer.http.iter().any(|rule| rule.ask)
                || layer.git.iter().any(|rule| !rule.ask.is_empty())
                || layer.mcp.iter().any(|rule| !rule.ask.is_empty())
        })
    }

    pub fn time_to_answer(&self) -> AskTimeout {
        self.layers().filter_map(|layer| layer.ask_timeout).min().unwrap_or_default()
    }

    pub(super) fn check_asks(&self) -> Result<(), String> {
        let is_allowed =
            |rule: &&Rule| self.allow.contains(rule) || self.passthrough.contains(rule);
        match self.ask.iter().filter_map(AskRule::rule).find(is_allowed) {
            Some(rule) => {
                Err(format!("{rule} is both allowed and under `ask`. Keep one of the two"))
            }
            None => Ok(()),
        }
    }

    /// The entry of this layer's `ask` that decides on the destination, if one does.
    pub(super) fn destination_ask(
        &self,
        destination: &Destination,
        port: Option<u16>,
    ) -> Option<&AskRule> {
        let matches = |rule: &Rule| rule.reaches(destination, port);
        let narrowness = |ask: &&AskRule| ask.rule().map(Rule::narrowness);
        let ask = (self.ask.iter())
            .filter(|ask| ask.rule().map_or_else(|| is_public(destination), matches))
            .max_by_key(narrowness)?;
        let asked = narrowness(&ask);
        // `--always` adds the very rule that asks to `allow`, so there a tie is enough.
        let mut allowed = self.allow.iter().chain(&self.passthrough).filter(|rule| matches(rule));
        let mut narrowed = self.narrowed_destinations().filter(|rule| matches(rule));
        let is_outranked = allowed.any(|rule| Some(rule.narrowness()) >= asked)
            || narrowed.any(|rule| Some(rule.narrowness()) > asked);
        (!is_outranked).then_some(ask)
    }

    /// The destinations that this layer allows only for some uses, without those of `paddock allow`.
    fn narrowed_destinations(&self) -> impl Iterator<Item = &Rule> {
        let http = self.http.iter().filter(|rule| !rule.ask).map(|rule| &rule.destination);
        let git = self.git.iter().chain(&self.grants.run_git).chain(&self.grants.anonymous_git);
        http.chain(git.map(|rule| rule.repo.destination()))
            .chain(self.mcp.iter().map(|rule| rule.url.destination()))
            .chain(self.grants.destinations())
    }

    /// Whether an entry of `ask` stands in for `allow`, so that a yes lets anything through.
    pub(super) fn asks_in_place_of_allow(&self, destination: &Destination, port: u16) -> bool {
        self.destination_ask(destination, Some(port)).is_some()
            && !self.narrowed_destinations().any(|rule| rule.allows(destination, port))
    }

    pub(super) fn asking_http_rules(&self) -> impl Iterator<Item = &HttpRule> {
        self.http.iter().filter(|rule| rule.ask)
    }

    /// What this layer makes of a connection, given what its other rules have `decided`.
    pub(super) fn ask_about_connection(
        &self,
        destination: &Destination,
        port: Option<u16>,
        decided: Decision,
    ) -> Decision {
        let mut of_requests = self.asking_http_rules().map(|rule| &rule.destination);
        let rule = match &decided {
            Decision::Deny(Denial::Unlisted(_)) | Decision::Observe(_) => {
                of_requests.find(|rule| rule.reaches(destination, port)).map(Rule::to_string)
            }
            Decision::Allow(_) => None,
            Decision::Ask(_) | Decision::Deny(_) => return decided,
        };
        let own = self.destination_ask(destination, port).map(AskRule::to_string);
        own.or(rule).map_or(decided, Decision::Ask)
    }

    /// What this layer makes of a request or of one of its refs, given what its other rules have `decided`.
    pub(super) fn ask_about_request(
        &self,
        request: &Request,
        path: Option<&[Segments; 2]>,
        decided: Decision,
    ) -> Decision {
        if self.ask.is_empty() && self.asking_http_rules().next().is_none() {
            return decided;
        }
        let Request { destination, port, .. } = request;
        let git = path.and_then(|path| GitRequest::recognise(request, path));
        let is_granted = match &git {
            Some(git) => self.grants.git.iter().any(|rule| rule.matches_repo(request, git)),
            None => false,
        } || path
            .is_some_and(|path| self.grants.http.iter().any(|rule| rule.allows(request, path)));
        let by_request = self.http_ask(request, path).map(HttpRule::to_string);
        let by_destination = self.destination_ask(destination, Some(*port)).map(AskRule::to_string);
        let rule = match &decided {
            Decision::Allow(_) if is_granted => None,
            Decision::Allow(_) | Decision::Observe(_) => by_request.or(by_destination),
            Decision::Ask(_) => None,
            Decision::Deny(_) if self.forbids(destination, *port) => None,
            Decision::Deny(_) if self.asks_in_place_of_allow(destination, *port) => {
                by_request.or(by_destination)
            }
            // Like any HTTP rule, one that asks is no way around git rules, an MCP rule or a token's reach.
            Decision::Deny(_) => by_request.filter(|_| {
                let has_git_limits =
                    self.has_git_rules(destination) || self.has_secret(destination, *port);
                !(git.is_some() && has_git_limits) && self.own_mcp_rule(request, path).is_none()
            }),
        };
        rule.map_or(decided, Decision::Ask)
    }

    /// The `[[http]]` rule that asks about the request, unless a narrower one allows the request.
    pub(super) fn http_ask(
        &self,
        request: &Request,
        path: Option<&[Segments; 2]>,
    ) -> Option<&HttpRule> {
        self.asking_http_rules().find(|asking| {
            let Some(asked) = asking.loose_match(request, path) else { return false };
            let mut allowing = self.http.iter().filter(|rule| !rule.ask);
            !allowing.any(|rule| {
                let allowed = path.and_then(|path| rule.strict_match(request, path));
                allowed.is_some_and(|allowed| allowed.is_narrower_than(asked))
            })
        })
    }

    /// Whether more than the lack of a rule keeps the session from the destination.
    fn forbids(&self, destination: &Destination, port: u16) -> bool {
        match self.decide_own_connection(destination, Some(port)) {
            Decision::Deny(denial) => !matches!(denial, Denial::Unlisted(_)),
            Decision::Allow(_) | Decision::Observe(_) | Decision::Ask(_) => false,
        }
    }

    /// The nearest policy for a host that can neither ask nor read MCP: whatever would need either is denied.
    pub fn without_asks(mut self) -> Self {
        let (asking, allowing) = self.http.into_iter().partition(|rule| rule.ask);
        self.http = allowing;
        let asking: Vec<HttpRule> = asking;
        self.deny.extend(asking.into_iter().map(|rule| rule.destination));
        self.deny.extend(self.mcp.drain(..).map(|rule| rule.url.destination().clone()));
        for ask in self.ask.drain(..) {
            match ask.0 {
                Some(rule) => self.deny.push(rule),
                None => self.mode = Mode::Enforce,
            }
        }
        if self.git.iter().any(|rule| !rule.ask.is_empty()) {
            self.git.iter_mut().for_each(|rule| *rule = rule.without_changes());
        }
        self.ask_timeout = None;
        self.grants.tools.clear();
        self.ceiling = self.ceiling.map(|ceiling| Box::new(ceiling.without_asks()));
        self
    }
}

/// Cloud SDKs probe for a metadata service, which no answer could open.
fn is_public(destination: &Destination) -> bool {
    match destination {
        Destination::Name(name) => name.as_str() != "metadata.google.internal",
        Destination::Address(IpAddr::V4(address)) => !address.is_link_local(),
        Destination::Address(IpAddr::V6(_)) => false,
    }
}
