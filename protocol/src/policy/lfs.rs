//! Decisions on where a repository's LFS files are kept.

use super::{
    Policy,
    decision::{Decision, Denial},
    destination::Destination,
    git::{GitRequest, GitRule},
    grants::FORGES,
    request::Request,
};

impl Policy {
    /// The rule for the request's repository, if its forge is trusted to say where LFS files are kept. Any
    /// contributor can list a submodule, so that alone does not make a server trusted.
    pub fn lfs_rule(&self, request: &Request) -> Option<&GitRule> {
        let git = GitRequest::of(request)?;
        let is_known = request.destination.is_among(FORGES)
            || self.git_rules().any(|rule| rule.repo.destination().covers(&request.destination));
        let listed = self.grants.anonymous_git.iter().filter(|_| is_known);
        self.git_rules().chain(listed).find(|rule| rule.matches_repo(request, &git))
    }

    /// Decides on the place where a git rule's forge keeps that repository's LFS files. The rule covers
    /// those files, so the place needs no rule of its own, and only what forbids the place counts.
    pub fn decide_lfs_store(&self, store: &Destination, port: u16) -> Decision {
        self.decide_by_layers(&|layer| {
            let decided = match layer.decide_own_connection(store, Some(port)) {
                Decision::Deny(Denial::Unlisted(_)) | Decision::Observe(_) => Decision::Allow(None),
                decision @ (Decision::Allow(_) | Decision::Ask(_) | Decision::Deny(_)) => decision,
            };
            match layer.destination_ask(store, Some(port)).and_then(|ask| ask.rule()) {
                Some(rule) => decided.stricter(Decision::Ask(rule.to_string())),
                None => decided,
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::{assert_requests, parse, request};

    const RUN: &str = "
        allow = ['open.test']
        grants.run_git = [{ repo = 'forge.test/acme/web' }]
        grants.anonymous_git = [{ repo = 'forge.test/a/b' }, { repo = 'github.com/a/b' }, { repo = 'other.test/a/b' }]";

    #[test]
    fn only_a_forge_that_a_person_chose_may_name_an_lfs_store() {
        for (repo, is_trusted) in [
            ("forge.test/acme/web", true),
            ("forge.test/a/b", true),
            ("github.com/a/b", true),
            ("forge.test/acme/other", false),
            ("other.test/a/b", false),
            ("open.test/a/b", false),
        ] {
            let batch = request(&format!("POST+query {repo}.git/info/lfs/objects/batch"));
            assert_eq!(parse(RUN).lfs_rule(&batch).is_some(), is_trusted, "{repo}");
        }
    }

    #[test]
    fn an_lfs_store_needs_no_rule_and_any_layer_can_deny_it() {
        let store = "store.test".parse().unwrap();
        let deny = "deny = ['store.test']";
        for (own, ceiling, is_allowed) in [("", "", true), (deny, "", false), ("", deny, false)] {
            let decision = parse(own).under(parse(ceiling)).decide_lfs_store(&store, 443);
            assert_eq!(decision.enforce().is_ok(), is_allowed, "{own} under {ceiling}");
        }
    }

    #[test]
    fn gitlabs_own_path_to_lfs_files_is_part_of_the_repository() {
        let refused = [
            "PUT forge.test/acme/web.git/gitlab-lfs/objects/ab/2",
            "GET forge.test/acme/other.git/gitlab-lfs/objects/ab",
        ];
        assert_requests(
            &parse(RUN),
            &["GET forge.test/acme/web.git/gitlab-lfs/objects/ab"],
            &refused,
        );
    }
}
