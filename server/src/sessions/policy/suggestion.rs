//! The smallest policy that allows again what a session did. What was denied stays out.

use std::collections::{BTreeMap, BTreeSet};

use paddock_protocol::{
    api::Contact,
    policy::{
        Body, Decision, Destination, GitRequest, GitRule, HttpRule, Policy, RefChange, Repo,
        RepoRefs, Request, Rule,
    },
};
use sqlx::PgPool;

use crate::{error::Result, sessions::stored::StoredSession, trail::contacts};

/// With more paths than this for one method, the paths are joined at their first segment.
const MAX_PATHS: usize = 20;

#[derive(Default)]
struct Suggestion {
    reached: Vec<(Rule, Destination, u16)>,
    /// Paths, by destination and method.
    requests: BTreeMap<(String, String), BTreeSet<String>>,
    /// Pushed refs, by repository.
    repos: BTreeMap<String, BTreeSet<String>>,
}

pub async fn suggest(db: &PgPool, stored: &StoredSession) -> Result<Policy> {
    let session = stored.session.id;
    let contacts = contacts::list(db, session, None).await?;
    let draft = Suggestion::of(contacts.clone(), &stored.policy).into_policy(&stored.policy);
    // A rule in a file narrows its destination, so the file must also list what a grant let through there.
    let is_narrowed = |name: &String| name.parse().is_ok_and(|it| draft.restricts(&it));
    let narrowed: Vec<String> =
        contacts.into_iter().map(|it| it.destination).filter(is_narrowed).collect();
    let contacts = contacts::list_with_requests_to(db, session, None, &narrowed).await?;
    Ok(Suggestion::of(contacts, &stored.policy).into_policy(&stored.policy))
}

impl Suggestion {
    fn of(contacts: Vec<Contact>, had: &Policy) -> Self {
        // A guest must not be able to write wildcards into a policy by asking for them.
        let has_wildcard =
            |text: &str| text.contains('*') || text.to_ascii_lowercase().contains("%2a");
        let mut suggestion = Self::default();
        for contact in contacts.into_iter().filter(|contact| contact.verdict.went_through()) {
            let is_approved =
                contact.rule.as_ref().is_some_and(|rule| rule.starts_with("approval "));
            if !is_approved && !has_wildcard(&contact.what) && !has_wildcard(&contact.destination) {
                suggestion.note(contact, had);
            }
        }
        suggestion
    }

    fn note(
        &mut self,
        Contact { kind, destination, port, what, .. }: Contact,
        had: &Policy,
    ) -> Option<()> {
        if kind == "git" {
            let branch = what.trim_start_matches("refs/heads/").to_owned();
            self.repos.entry(destination).or_default().insert(branch);
            return Some(());
        }
        let port = port?;
        let rule = Rule::for_connection(&destination, port).ok()?;
        let destination = destination.parse().ok()?;
        let Some((method, path)) = what.split_once(' ').filter(|_| kind == "http") else {
            self.reached.push((rule, destination, port));
            return Some(());
        };
        let request = Request {
            destination,
            port,
            method: method.to_owned(),
            path: path.to_owned(),
            query: None,
            body: Body::Absent,
        };
        match GitRequest::of(&request) {
            _ if matches!(had.decide_request(&request), Decision::Ask(_)) => {}
            Some(git) => _ = self.repos.entry(format!("{rule}/{}", git.path)).or_default(),
            None => {
                let paths = self.requests.entry((rule.to_string(), request.method)).or_default();
                paths.insert(request.path);
            }
        }
        Some(())
    }

    /// What a preset or a secret gave is not written out as a wider rule, and nor is what a person has approved
    /// once.
    fn into_policy(mut self, had: &Policy) -> Policy {
        let git = self.repos.into_iter().filter_map(|(repo, push)| {
            let repo: Repo = repo.parse().ok()?;
            let same_repo = || had.git_rules().filter(|rule| rule.repo == repo);
            let delete = same_repo().flat_map(|rule| rule.delete.clone()).collect();
            let ask = same_repo().flat_map(|rule| rule.ask.clone()).collect();
            let was_asked = |branch: &String| {
                let refs = RepoRefs::new(repo.clone(), branch);
                refs.is_ok_and(|refs| {
                    matches!(had.decide_refs(&refs, RefChange::Push), Decision::Ask(_))
                })
            };
            let push = push.into_iter().filter(|branch| !was_asked(branch)).collect();
            Some(GitRule { repo: repo.clone(), push, delete, ask })
        });
        let is_for_mcp =
            |rule: &HttpRule| had.mcp.iter().any(|mcp| *mcp.url.destination() == rule.destination);
        let seen = self.requests.into_iter().filter_map(http_rule).filter(|rule| !is_for_mcp(rule));
        let kept = had.http.iter().filter(|rule| rule.ask || is_for_mcp(rule));
        let mut policy = Policy {
            http: seen.chain(kept.cloned()).collect(),
            git: git.collect(),
            provider_tools: had.provider_tools.clone(),
            ask: had.ask.clone(),
            ask_timeout: had.ask_timeout,
            mcp: had.mcp.clone(),
            ..Policy::default()
        };
        self.reached.sort_by_key(|(rule, ..)| rule.to_string());
        self.reached.dedup_by(|later, earlier| later.0 == earlier.0);
        for (rule, destination, port) in self.reached {
            let preset = had.grants.presets_at(&destination, port).next();
            let is_listed = had.allow.iter().any(|rule| rule.allows(&destination, port));
            let has_secret = had.grants.secrets_at(&destination, port).next().is_some();
            match preset.map(|(preset, _)| preset.name) {
                _ if had.restricts(&destination) => {}
                _ if matches!(had.decide(&destination, Some(port)), Decision::Ask(_)) => {}
                // The suggested rules narrow the destination, which would close its downloads.
                Some(_)
                    if policy.restricts(&destination)
                        && !had.grants.has_models_at(&destination, port) =>
                {
                    let methods = Vec::from_iter("GET".parse().ok());
                    policy.http.retain(|it| it.destination != rule || it.methods != methods);
                    policy.http.push(HttpRule {
                        destination: rule,
                        methods,
                        paths: Vec::new(),
                        ask: false,
                    });
                }
                _ if policy.restricts(&destination) || has_secret => {}
                Some(preset) if !is_listed && policy.presets.contains(&preset) => {}
                Some(preset) if !is_listed => policy.presets.push(preset),
                _ if had.passes_through(&destination, port) => policy.passthrough.push(rule),
                _ => policy.allow.push(rule),
            }
        }
        policy
    }
}

fn http_rule(
    ((destination, method), mut paths): ((String, String), BTreeSet<String>),
) -> Option<HttpRule> {
    if paths.len() > MAX_PATHS {
        let under_first_segment =
            |path: &String| format!("/{}/**", path.split('/').nth(1).unwrap_or_default());
        paths = paths.iter().map(under_first_segment).collect();
    }
    let paths: Vec<_> = paths.iter().filter_map(|path| path.parse().ok()).collect();
    let rule = HttpRule {
        destination: destination.parse().ok()?,
        methods: vec![method.parse().ok()?],
        paths,
        ask: false,
    };
    // An empty list would mean any path.
    Some(rule).filter(|rule| !rule.paths.is_empty())
}
