//! Decisions on single requests, and on the credentials in them.

use super::{
    Policy,
    decision::{Decision, Denial},
    git::GitRequest,
    grants::find,
    http::HttpRule,
    path::{Segments, readings},
    request::Request,
    widening::Widening,
};

impl Policy {
    /// A push that this lets through must then have each of its refs decided, and a request to an MCP server each of
    /// its calls.
    pub fn decide_request(&self, request: &Request) -> Decision {
        let path = readings(&request.path);
        self.decide_by_layers(&|layer| {
            let decided = layer.decide_own_request(request, path.as_ref());
            layer.ask_about_request(request, path.as_ref(), decided)
        })
    }

    fn decide_own_request(&self, request: &Request, path: Option<&[Segments; 2]>) -> Decision {
        let Request { destination, port, .. } = request;
        match self.decide_own_connection(destination, Some(*port)) {
            Decision::Allow(_) => {}
            Decision::Observe(_) if self.restricts(destination) => {}
            refusal @ (Decision::Observe(_) | Decision::Ask(_) | Decision::Deny(_)) => {
                return refusal;
            }
        }
        if let Some(rule) = self.own_mcp_rule(request, path) {
            return rule.decide_request(request, path);
        }
        if let Some(rule) = self.opening_rule(destination, *port) {
            return Decision::Allow(Some(rule.to_string()));
        }
        if let Some(rule) = self.anonymous_rule(request, path) {
            return Decision::Allow(Some(rule));
        }
        let git = path.and_then(|path| GitRequest::recognise(request, path));
        if let Some(decision) = git.and_then(|git| self.decide_git(request, &git)) {
            return decision;
        }
        if let Some(rule) = self.matching_http_rule(request, path) {
            return Decision::Allow(Some(rule.to_string()));
        }
        match self.admit_by_grant(request, path) {
            Ok(rule) => Decision::Allow(Some(rule)),
            Err(reason) => self.refuse(Denial::limited(reason, Widening::for_request(request))),
        }
    }

    pub(super) fn matching_http_rule(
        &self,
        request: &Request,
        path: Option<&[Segments; 2]>,
    ) -> Option<&HttpRule> {
        self.http_rules().find(|rule| path.is_some_and(|path| rule.allows(request, path)))
    }

    /// Returns the rule of the secret or preset that admits the request, or why none does.
    fn admit_by_grant(
        &self,
        request: &Request,
        path: Option<&[Segments; 2]>,
    ) -> Result<String, String> {
        let Request { destination, port, .. } = request;
        let mut outcome = Err("no [[http]] rule of this destination matches".to_owned());
        if self.restricts(destination) {
            return outcome;
        }
        // The guest chooses which secret to use, so the one with the least reach decides.
        for (secret, rule) in self.grants.secrets_at(destination, *port) {
            secret.admit(request)?;
            if path.is_none() && !request.is_get() {
                return Err("servers would read this path in different ways".to_owned());
            }
            outcome = Ok(rule.to_string());
        }
        for (preset, rule) in self.grants.presets_at(destination, *port) {
            outcome = outcome.or_else(|_| preset.admit(request).map(|()| rule.to_string()));
        }
        outcome
    }

    /// Decides on a request that holds a credential which Paddock did not grant. With such a
    /// credential, the guest could reach a stranger's account at a preset's or a secret's destination.
    pub fn decide_foreign_credential(&self, request: &Request) -> Decision {
        let path = readings(&request.path);
        let Some(guard) = self.layers().find_map(|layer| layer.guard(request, path.as_ref()))
        else {
            return Decision::Allow(None);
        };
        self.decide_by_layers(&|layer| {
            let is_granted =
                find(&layer.grants.foreign_credentials, &request.destination, request.port)
                    .is_some();
            // Where only the ceiling guards the destination, the session's own policy has no say.
            let is_guarded =
                layer.ceiling.is_none() || layer.guard(request, path.as_ref()).is_some();
            if layer.foreign_credentials || is_granted || !is_guarded {
                return Decision::Allow(None);
            }
            let reason = format!("{guard} lets no credential of the guest's own through");
            layer.refuse(Denial::limited(reason, request.rule().map(Widening::ForeignCredentials)))
        })
    }

    /// Names the secret at the request's destination, or the preset that alone admits the request.
    fn guard(&self, request: &Request, path: Option<&[Segments; 2]>) -> Option<String> {
        let Request { destination, port, .. } = request;
        if let Some((secret, _)) = self.grants.secrets_at(destination, *port).next() {
            return Some(format!("the destination of the secret {}", secret.name));
        }
        let (preset, _) = self.grants.presets_at(destination, *port).next()?;
        let git = path.and_then(|path| GitRequest::recognise(request, path));
        let is_allowed_by_person = self.opening_rule(destination, *port).is_some()
            || self.matching_http_rule(request, path).is_some()
            || self.own_mcp_rule(request, path).is_some()
            || git.is_some_and(|git| self.git_rules().any(|rule| rule.matches_repo(request, &git)));
        (!is_allowed_by_person).then(|| format!("the preset {}", preset.name))
    }
}
