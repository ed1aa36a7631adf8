//! What one session has on top of its policy: its flags, and later `paddock allow` and `deny`.

use paddock_protocol::policy::{
    AskRule, GitRule, HttpRule, McpTool, Policy, Preset, ProviderTool, RefChange, Repo, RepoRefs,
    Rule, Widening,
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Overlay {
    pub presets: Vec<Preset>,
    pub allow: Vec<Rule>,
    pub deny: Vec<Rule>,
    pub reverse_forwarding: bool,
    pub passthrough: Vec<Rule>,
    pub requests: Vec<HttpRule>,
    pub fetch: Vec<Repo>,
    pub push: Vec<RepoRefs>,
    pub delete: Vec<RepoRefs>,
    pub provider_tools: Vec<ProviderTool>,
    pub foreign_credentials: Vec<Rule>,
    pub ask: Vec<AskRule>,
    pub tools: Vec<McpTool>,
}

impl Overlay {
    /// Rules on requests become grants, so that they narrow nothing.
    pub fn apply(&self, policy: &mut Policy) {
        let overlay = self.clone();
        policy.presets.extend(overlay.presets);
        // The session's own word comes after its policy's.
        for allowed in [&mut policy.allow, &mut policy.passthrough] {
            allowed.retain(|rule| overlay.ask.iter().all(|ask| ask.rule() != Some(rule)));
        }
        policy.ask.extend(overlay.ask);
        policy.grants.tools = overlay.tools;
        overlay.allow.into_iter().for_each(|rule| add(&mut policy.allow, rule));
        policy.deny.extend(overlay.deny);
        policy.reverse_forwarding |= overlay.reverse_forwarding;
        policy.passthrough.extend(overlay.passthrough);
        policy.provider_tools.extend(overlay.provider_tools);
        policy.grants.http = overlay.requests;
        policy.grants.foreign_credentials = overlay.foreign_credentials;
        policy.grants.git = (overlay.fetch.into_iter().map(GitRule::fetching))
            .chain(overlay.push.iter().map(|refs| refs.rule(RefChange::Push)))
            .chain(overlay.delete.iter().map(|refs| refs.rule(RefChange::Delete)))
            .collect();
    }

    /// Leaves every `deny` rule in place: removing such a rule is an act of its own.
    pub fn widen(&mut self, widening: Widening) {
        match widening {
            Widening::Allow(rule) => add(&mut self.allow, rule),
            Widening::Passthrough(rule) => add(&mut self.passthrough, rule),
            Widening::ForeignCredentials(rule) => add(&mut self.foreign_credentials, rule),
            Widening::Requests(rule) => add(&mut self.requests, rule),
            Widening::Fetch(repo) => add(&mut self.fetch, repo),
            Widening::Push(refs) => add(&mut self.push, refs),
            Widening::Delete(refs) => add(&mut self.delete, refs),
            Widening::ProviderTool(tool) => add(&mut self.provider_tools, tool),
            Widening::Tool(tool) => add(&mut self.tools, *tool),
        }
    }

    /// Removes a widening, and says whether the widening was there.
    pub fn undo(&mut self, widening: &Widening) -> bool {
        match widening {
            Widening::Allow(rule) => remove(&mut self.allow, rule),
            Widening::Passthrough(rule) => remove(&mut self.passthrough, rule),
            Widening::ForeignCredentials(rule) => remove(&mut self.foreign_credentials, rule),
            Widening::Requests(rule) => remove(&mut self.requests, rule),
            Widening::Fetch(repo) => remove(&mut self.fetch, repo),
            Widening::Push(refs) => remove(&mut self.push, refs),
            Widening::Delete(refs) => remove(&mut self.delete, refs),
            Widening::ProviderTool(tool) => remove(&mut self.provider_tools, tool),
            Widening::Tool(tool) => remove(&mut self.tools, tool),
        }
    }

    /// Adds a `deny` rule. Also takes back all that was added for the destination, so that allowing the
    /// destination again starts afresh.
    pub fn narrow(&mut self, rule: &Rule) {
        for rules in [&mut self.allow, &mut self.passthrough, &mut self.foreign_credentials] {
            rules.retain(|added| added != rule);
        }
        self.requests.retain(|added| added.destination != *rule);
        self.tools.retain(|tool| tool.url().destination() != rule);
        self.fetch.retain(|repo| repo.destination() != rule);
        for all in [&mut self.push, &mut self.delete] {
            all.retain(|refs| refs.repo().destination() != rule);
        }
        add(&mut self.deny, rule.clone());
    }

    /// Removes a `deny` rule. What [`Self::narrow`] took back stays gone.
    pub fn undo_narrow(&mut self, rule: &Rule) {
        remove(&mut self.deny, rule);
    }

    /// The overlay's widenings, of the kinds that a request for a new session can name.
    pub fn asked_for(&self) -> impl Iterator<Item = Widening> {
        (self.allow.iter().cloned().map(Widening::Allow))
            .chain(self.passthrough.iter().cloned().map(Widening::Passthrough))
            .chain(self.push.iter().cloned().map(Widening::Push))
    }
}

fn add<T: PartialEq>(list: &mut Vec<T>, entry: T) {
    if !list.contains(&entry) {
        list.push(entry);
    }
}

fn remove<T: PartialEq>(list: &mut Vec<T>, entry: &T) -> bool {
    list.extract_if(.., |listed| listed == entry).count() > 0
}
