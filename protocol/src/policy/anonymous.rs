//! Reads that pass without the session's secrets.
//!
//! A run confines its forge to its own repositories, since the forge's token opens many more. A read
//! that carries no token gets only what is public, and so may pass that confinement.

use super::{
    Policy,
    git::{GitAction, GitRequest},
    grants::find,
    path::{Segments, readings},
    request::Request,
};

impl Policy {
    /// Whether the request must go without any secret.
    pub fn is_anonymous(&self, request: &Request) -> bool {
        self.anonymous_rule(request, readings(&request.path).as_ref()).is_some()
    }

    /// Whether the secret is a forge's token. Tools send such a token to the forge's other names too.
    pub fn is_git_token(&self, name: &str) -> bool {
        let secrets = self.grants.secrets.iter().filter(|secret| secret.name == name);
        secrets.flat_map(|secret| secret.to.iter().map(move |rule| (secret, rule.example().0))).any(
            |(secret, destination)| {
                secret.is_git_token_at(&destination) || self.has_git_rules(&destination)
            },
        )
    }

    /// The rule that admits the request as an anonymous read, unless another lets it carry a secret.
    pub(super) fn anonymous_rule(
        &self,
        request: &Request,
        path: Option<&[Segments; 2]>,
    ) -> Option<String> {
        let Request { destination, port, .. } = request;
        if !request.is_download() {
            return None;
        }
        if let Some(git) = path.and_then(|path| GitRequest::recognise(request, path)) {
            if git.action != GitAction::Fetch
                || self.git_rules().any(|rule| rule.matches_repo(request, &git))
            {
                return None;
            }
            let mut listed = self.grants.anonymous_git.iter();
            if let Some(rule) = listed.find(|rule| rule.matches_repo(request, &git)) {
                return Some(rule.to_string());
            }
        } else if self.matching_http_rule(request, path).is_some() {
            return None;
        }
        if !self.is_confined_by_run(destination) || self.has_own_rules(destination) {
            return None;
        }
        let preset = || {
            let mut presets = self.grants.presets_at(destination, *port);
            presets.find(|(preset, _)| preset.admit(request).is_ok()).map(|(_, rule)| rule)
        };
        find(&self.allow, destination, *port).or_else(preset).map(ToString::to_string)
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::tests::{assert_requests, parse, request},
        Policy,
    };

    const RUN: &str = "
        grants.secrets = [{ name = 'token', to = ['forge.test'] }, { name = 'pay', to = ['pay.test'] }]
        grants.run_git = [{ repo = 'forge.test/acme/web' }]
        grants.anonymous_git = [{ repo = 'forge.test/acme/lib' }, { repo = 'other.test/a/b' }]";
    const OWN: &str = "POST+query forge.test/acme/web.git/git-upload-pack";
    const LISTED: [&str; 3] = [
        "GET forge.test/acme/lib/info/refs?service=git-upload-pack",
        "POST+query forge.test/acme/lib.git/info/lfs/objects/batch",
        "POST+query other.test/a/b/git-upload-pack",
    ];
    const READS: [&str; 4] = [
        "GET forge.test/tools/x/releases/download/v1/x.tar.gz",
        "GET forge.test/api/v1/repos/tools/x",
        "GET forge.test/acme/web.git/info/refs/../../../secret/raw/a",
        "POST+query forge.test/tools/x.git/git-upload-pack",
    ];
    const WRITES: [&str; 6] = [
        "POST forge.test/api/v1/user/repos",
        "GET+data forge.test/socket",
        "POST forge.test/tools/x/git-upload-pack",
        "GET forge.test/acme/lib/info/refs?service=git-receive-pack",
        "POST forge.test/acme/web/git-receive-pack",
        "POST other.test/a/b/git-receive-pack",
    ];

    #[track_caller]
    fn assert_anonymous(policy: &Policy, lines: &[&str], expected: bool) {
        assert_requests(policy, lines, &[]);
        for line in lines {
            assert_eq!(policy.is_anonymous(&request(line)), expected, "{line}");
        }
    }

    #[test]
    fn a_run_reaches_its_repository_with_its_token_and_listed_submodules_without() {
        let policy = parse(RUN);
        assert_anonymous(&policy, &[OWN], false);
        assert_anonymous(&policy, &LISTED, true);
        assert_requests(&policy, &[], &[&READS[..], &WRITES, &["GET other.test/a/b"]].concat());
        assert_requests(&policy.without_anonymous_reads().as_of_first_release(), &[OWN], &LISTED);
    }

    #[test]
    fn allowing_a_runs_forge_lets_only_reads_through_and_none_has_the_token() {
        for grant in
            ["allow = ['*.test']", "grants.presets = [{ name = 'go', to = ['forge.test'] }]"]
        {
            let policy = parse(&format!("{grant}{RUN}"));
            assert_anonymous(&policy, &READS, true);
            assert_anonymous(&policy, &[OWN], false);
            assert_requests(&policy, &[], &WRITES[..5]);
        }
    }

    #[test]
    fn a_persons_rules_still_narrow_the_forge_and_still_carry_the_token() {
        let policy = parse(&format!(
            "allow = ['forge.test']\ngit = [{{ repo = 'forge.test/acme/lib' }}]{RUN}"
        ));
        assert_requests(&policy, &[], &READS);
        assert_anonymous(&policy, &LISTED[..2], false);
    }

    #[test]
    fn a_listed_submodule_passes_no_denial_and_no_ceiling_and_closes_nothing() {
        assert_requests(&parse(&format!("deny = ['*.test']{RUN}")), &[], &LISTED);
        let ceiling = parse("git = [{ repo = 'forge.test/acme/web' }]");
        assert_requests(&parse(RUN).under(ceiling), &[OWN], &LISTED);
        let open = parse(&format!("allow = ['other.test']{RUN}"));
        assert_requests(&open, &["POST other.test/upload"], &[]);
    }

    #[test]
    fn a_secret_for_a_runs_forge_is_a_git_token_whatever_its_name() {
        assert!(parse(RUN).is_git_token("token") && !parse(RUN).is_git_token("pay"));
    }
}
