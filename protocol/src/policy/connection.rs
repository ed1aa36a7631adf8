//! Decisions on connections.

use std::net::IpAddr;

use super::{
    Mode, Policy,
    decision::{Decision, Denial},
    destination::Destination,
    grants::find,
    rule::Rule,
};

impl Policy {
    /// Decides on a connection, or with no port, whether any connection could be allowed.
    pub fn decide(&self, destination: &Destination, port: Option<u16>) -> Decision {
        self.decide_by_layers(&|layer| {
            layer.ask_about_connection(
                destination,
                port,
                layer.decide_own_connection(destination, port),
            )
        })
    }

    /// Decides on the address that an allowed name leads to. Only blocks and `deny` apply to
    /// such an address.
    pub fn decide_address(&self, address: IpAddr, port: u16) -> Decision {
        let address = Destination::Address(address.to_canonical());
        if let Some(denial) = self.block_of(&address, Some(port)) {
            return denial;
        }
        self.decide_by_layers(&|layer| match layer.denying_rule(&address, Some(port)) {
            Some(rule) => Decision::Deny(Denial::Rule(rule.clone())),
            None => Decision::Allow(None),
        })
    }

    pub(super) fn block_of(
        &self,
        destination: &Destination,
        port: Option<u16>,
    ) -> Option<Decision> {
        let rule = self.blocked.iter().find(|rule| rule.denies(destination, port))?;
        Some(Decision::Deny(Denial::Blocked(rule.clone())))
    }

    /// Every decision on a request, a push or an LFS store starts here too.
    pub(super) fn decide_own_connection(
        &self,
        destination: &Destination,
        port: Option<u16>,
    ) -> Decision {
        if let Some(denial) = self.block_of(destination, port) {
            return denial;
        }
        if let Some(rule) = self.denying_rule(destination, port) {
            return Decision::Deny(Denial::Rule(rule.clone()));
        }
        let allows = |rule: &&Rule| rule.reaches(destination, port);
        if self.only.as_ref().is_some_and(|only| !only.iter().any(|rule| allows(&rule))) {
            let reason = "the sandbox's network options leave this destination out";
            return Decision::Deny(Denial::limited(reason, None));
        }
        match self.allowing_rules().find(allows) {
            Some(rule) => Decision::Allow(Some(rule.to_string())),
            None => {
                let wanted = Rule::for_connection(&destination.to_string(), port.unwrap_or(443));
                self.refuse(Denial::Unlisted(wanted.ok()))
            }
        }
    }

    pub(super) fn allowing_rules(&self) -> impl Iterator<Item = &Rule> {
        (self.request_rule_destinations())
            .chain(&self.allow)
            .chain(self.grants.destinations())
            .chain(&self.passthrough)
    }

    pub(super) fn denying_rule(
        &self,
        destination: &Destination,
        port: Option<u16>,
    ) -> Option<&Rule> {
        self.deny.iter().find(|rule| rule.denies(destination, port))
    }

    fn request_rule_destinations(&self) -> impl Iterator<Item = &Rule> {
        let http = self.http_rules().map(|rule| &rule.destination);
        let git = self.git_rules().chain(&self.grants.anonymous_git);
        http.chain(git.map(|rule| rule.repo.destination()))
            .chain(self.mcp.iter().map(|rule| rule.url.destination()))
    }

    /// Whether rules on requests narrow the destination, on whatever port.
    pub fn restricts(&self, destination: &Destination) -> bool {
        self.has_own_rules(destination) || self.is_confined_by_run(destination)
    }

    /// Whether a person has written `http`, `git` or `mcp` rules that narrow the destination.
    pub fn has_own_rules(&self, destination: &Destination) -> bool {
        self.http.iter().any(|rule| !rule.ask && rule.destination.covers(destination))
            || self.mcp.iter().any(|rule| rule.url.destination().covers(destination))
            || self.git.iter().any(|rule| rule.repo.destination().covers(destination))
    }

    pub fn is_confined_by_run(&self, destination: &Destination) -> bool {
        self.grants.run_git.iter().any(|rule| rule.repo.destination().covers(destination))
    }

    pub(super) fn has_git_rules(&self, destination: &Destination) -> bool {
        self.git.iter().any(|rule| rule.repo.destination().covers(destination))
            || self.is_confined_by_run(destination)
    }

    pub(super) fn has_secret(&self, destination: &Destination, port: u16) -> bool {
        self.grants.secrets_at(destination, port).next().is_some()
    }

    /// The rule by which this layer lets anything at all reach the destination.
    pub(super) fn opening_rule(&self, destination: &Destination, port: u16) -> Option<&Rule> {
        if self.restricts(destination) || self.has_secret(destination, port) {
            return None;
        }
        let passthrough = || {
            find(&self.passthrough, destination, port)
                .filter(|_| self.own_inspection_reason(destination, port).is_none())
        };
        find(&self.allow, destination, port).or_else(passthrough)
    }

    /// Whether a connection that is allowed may carry anything, so that its requests need no deciding.
    pub fn is_open(&self, destination: &Destination, port: u16) -> bool {
        self.is_open_once_approved(destination, port)
            && self.layers().all(|layer| layer.destination_ask(destination, Some(port)).is_none())
    }

    /// Like [`Self::is_open`], for a connection that a person has approved.
    pub fn is_open_once_approved(&self, destination: &Destination, port: u16) -> bool {
        let opens = |layer: &Self| {
            let is_allowed = layer.mode == Mode::Observe
                || layer.opening_rule(destination, port).is_some()
                || layer.asks_in_place_of_allow(destination, port);
            is_allowed && !layer.watches_requests(destination, port)
        };
        !self.restricts(destination)
            && !self.has_secret(destination, port)
            && self.layers().all(opens)
    }

    /// Whether this layer asks about or forbids some requests, also if it only observes.
    fn watches_requests(&self, destination: &Destination, port: u16) -> bool {
        let http = self.asking_http_rules().map(|rule| &rule.destination);
        let git = self.git.iter().filter(|rule| !rule.ask.is_empty());
        (http.chain(git.map(|rule| rule.repo.destination())))
            .chain(self.mcp.iter().map(|rule| rule.url.destination()))
            .any(|rule| rule.allows(destination, port))
    }

    /// Names what needs the proxy to read the destination's requests, if anything does.
    pub fn inspection_reason(&self, destination: &Destination, port: u16) -> Option<String> {
        self.own_inspection_reason(destination, port).or_else(|| {
            Some(format!(
                "{} of the team's ceiling",
                self.ceiling.as_ref()?.inspection_reason(destination, port)?
            ))
        })
    }

    fn own_inspection_reason(&self, destination: &Destination, port: u16) -> Option<String> {
        let secret = self.grants.secrets_at(destination, port).next();
        let preset = self.grants.presets_at(destination, port).next();
        let has_rule = self.restricts(destination)
            || self.watches_requests(destination, port)
            || self.request_rule_destinations().any(|rule| rule.allows(destination, port));
        (secret.map(|(secret, _)| format!("the secret {}", secret.name)))
            .or_else(|| preset.map(|(preset, _)| format!("the preset {}", preset.name)))
            .or_else(|| has_rule.then(|| "an http, git or mcp rule".to_owned()))
            .or_else(|| {
                Some(format!("the rule ask = {}", self.destination_ask(destination, Some(port))?))
            })
    }

    /// Whether TLS to the destination is carried without being intercepted.
    pub fn passes_through(&self, destination: &Destination, port: u16) -> bool {
        find(&self.passthrough, destination, port).is_some()
            && self.passthrough_obstacle(destination, port).is_none()
    }

    /// Says why listing the destination under `passthrough` would not pass it through.
    pub fn passthrough_obstacle(&self, destination: &Destination, port: u16) -> Option<String> {
        if let Some(reason) = self.inspection_reason(destination, port) {
            return Some(format!("{reason} applies there, which needs each request to be read"));
        }
        let lists = |ceiling: &Self| find(&ceiling.passthrough, destination, port).is_some();
        (!self.layers().skip(1).all(lists))
            .then(|| "the team's ceiling policy does not list it under `passthrough`".to_owned())
    }

    /// A wildcard passes, though some names below the wildcard are intercepted all the same.
    pub fn check_passthrough(&self, rule: &Rule) -> Result<(), String> {
        let (destination, port) = rule.example();
        match self.passthrough_obstacle(&destination, port) {
            Some(obstacle) => Err(format!("{rule} cannot be passed through: {obstacle}")),
            None => Ok(()),
        }
    }
}
