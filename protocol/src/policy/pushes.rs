//! Decisions on git's requests, and on each ref of a push.

use super::{
    Policy,
    decision::{Decision, Denial},
    git::{GitAction, GitRequest, GitRule, RefChange, RepoRefs, narrowest_match},
    path::readings,
    request::Request,
    widening::Widening,
};

/// In a refusal.
const MAX_LISTED_PATTERNS: usize = 10;

impl Policy {
    /// `None` where git's request is decided like any other.
    pub(super) fn decide_git(&self, request: &Request, git: &GitRequest) -> Option<Decision> {
        let Request { destination, port, .. } = request;
        let allows_action = |rule: &&GitRule| match git.action {
            GitAction::Fetch | GitAction::ListForPush => true,
            GitAction::Push => {
                [&rule.push, &rule.delete, &rule.ask].iter().any(|refs| !refs.is_empty())
            }
            GitAction::Upload => !rule.push.is_empty(),
        };
        if let Some(rule) = self.matching_git_rules(request, git).find(allows_action) {
            return Some(Decision::Allow(Some(rule.to_string())));
        }
        // All that is left for such a rule is an upload of large files, which comes before its push.
        if let Some(rule) = self.matching_git_rules(request, git).find(|rule| !rule.ask.is_empty())
        {
            return Some(Decision::Ask(rule.to_string()));
        }
        // No HTTP rule, however wide, is a way around the repositories of git rules.
        let is_narrowed = self.has_git_rules(destination);
        let repo = git.repo(request);
        let denial = match git.action {
            GitAction::Fetch if is_narrowed => {
                let reason = format!("no [[git]] rule allows fetching {destination}/{}", git.path);
                Denial::limited(reason, repo.map(Widening::Fetch))
            }
            GitAction::Fetch => return None,
            // The push itself is then refused, when the refusal can name its branch.
            GitAction::ListForPush
                if request.is_get() && !is_narrowed && self.has_secret(destination, *port) =>
            {
                return None;
            }
            GitAction::ListForPush | GitAction::Push | GitAction::Upload => {
                if self.allows_any_push(request) {
                    return None;
                }
                let reason =
                    format!("no [[git]] rule allows pushing to {destination}/{}", git.path);
                let refs = repo.and_then(|repo| RepoRefs::new(repo, "*").ok());
                Denial::limited(reason, refs.map(Widening::Push))
            }
        };
        Some(self.refuse(denial))
    }

    pub fn decide_ref(
        &self,
        request: &Request,
        git: &GitRequest,
        name: &str,
        change: RefChange,
    ) -> Decision {
        let path = readings(&request.path);
        self.decide_by_layers(&|layer| {
            let decided = layer.decide_own_ref(request, git, name, change);
            layer.ask_about_request(request, path.as_ref(), decided)
        })
    }

    /// The rule that asks about the ref, unless a narrower pattern allows the change or a person has.
    pub(super) fn git_ask(
        &self,
        request: &Request,
        git: &GitRequest,
        name: &str,
        change: RefChange,
    ) -> Option<&GitRule> {
        let mut granted = self.grants.git.iter().filter(|rule| rule.matches_repo(request, git));
        if granted.any(|rule| rule.allows_ref(name, change)) {
            return None;
        }
        let rules = || self.git.iter().filter(|rule| rule.matches_repo(request, git));
        let allowed = narrowest_match(rules().flat_map(|rule| rule.patterns(change)), name);
        rules().find(|rule| {
            let asked = narrowest_match(rule.ask.iter().map(|pattern| pattern.trim()), name);
            asked.is_some() && asked >= allowed
        })
    }

    fn decide_own_ref(
        &self,
        request: &Request,
        git: &GitRequest,
        name: &str,
        change: RefChange,
    ) -> Decision {
        match self.decide_own_connection(&request.destination, Some(request.port)) {
            Decision::Allow(rule) if self.allows_any_push(request) => return Decision::Allow(rule),
            Decision::Allow(_) => {}
            refusal @ (Decision::Observe(_) | Decision::Ask(_) | Decision::Deny(_)) => {
                return refusal;
            }
        }
        if let Some(rule) = self.git_ask(request, git, name, change) {
            return Decision::Ask(rule.to_string());
        }
        let rules = || self.matching_git_rules(request, git);
        if let Some(rule) = rules().find(|rule| rule.allows_ref(name, change)) {
            return Decision::Allow(Some(rule.to_string()));
        }
        let patterns: Vec<&str> =
            rules().flat_map(|rule| rule.patterns(change)).take(MAX_LISTED_PATTERNS).collect();
        let reason = match (change, patterns.join(", ").as_str()) {
            (RefChange::Push, "") => "pushing takes a [[git]] rule".to_owned(),
            (RefChange::Push, patterns) => format!("this session may push only to {patterns}"),
            (RefChange::Delete, "") => "deleting a ref takes a [[git]] rule's `delete`".to_owned(),
            (RefChange::Delete, patterns) => format!("this session may delete only {patterns}"),
        };
        let asked = rules().flat_map(|rule| &rule.ask).map(|pattern| pattern.trim());
        let reason = match Vec::from_iter(asked.take(MAX_LISTED_PATTERNS)).join(", ").as_str() {
            "" => reason,
            asked => format!("{reason}, and a person can approve {asked}"),
        };
        self.refuse(Denial::limited(reason, widening_for(request, git, name, change)))
    }

    /// With a secret, or beside any git rule, only git rules allow a push.
    fn allows_any_push(&self, request: &Request) -> bool {
        let Request { destination, port, .. } = request;
        let is_allowed = self.opening_rule(destination, *port).is_some()
            || self.matching_http_rule(request, readings(&request.path).as_ref()).is_some();
        is_allowed && !self.has_git_rules(destination) && !self.has_secret(destination, *port)
    }

    fn matching_git_rules(
        &self,
        request: &Request,
        git: &GitRequest,
    ) -> impl Iterator<Item = &GitRule> {
        self.git_rules().filter(move |rule| rule.matches_repo(request, git))
    }
}

pub(super) fn widening_for(
    request: &Request,
    git: &GitRequest,
    name: &str,
    change: RefChange,
) -> Option<Widening> {
    let branch = name.strip_prefix("refs/heads/").filter(|branch| !branch.starts_with("refs/"));
    let refs = RepoRefs::new(git.repo(request)?, branch.unwrap_or(name)).ok()?;
    // A guest must not get a wildcard into a command by asking for one.
    if name.contains(['*', ':']) || !refs.rule(change).allows_ref(name, change) {
        return None;
    }
    Some(match change {
        RefChange::Push => Widening::Push(refs),
        RefChange::Delete => Widening::Delete(refs),
    })
}
