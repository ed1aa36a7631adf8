//! All that a guest wants to do in one request or connection, as a person is shown it, and the decision on the whole.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    Policy,
    decision::{Decision, Denial},
    destination::Destination,
    git::{GitRequest, RefChange},
    path::readings,
    pushes,
    request::{Body, Request},
    rule::Rule,
    widening::Widening,
};

/// What a yes is for. Every text in here is the guest's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = ApprovalSubject)]
pub struct Subject {
    pub destination: String,
    pub port: u16,
    /// Null for a connection that is not HTTP. Whatever such a connection carries is not read.
    pub request: Option<RequestLine>,
    /// The body of a request that is neither a push nor a call to a tool.
    pub body: Option<BodySummary>,
    /// What a push changes.
    pub refs: Vec<RefUpdate>,
    pub call: Option<ToolCall>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RequestLine {
    pub method: String,
    pub path: String,
    pub query: Option<String>,
    pub sends: Body,
    /// The protocol that the request switches to, such as `websocket`.
    pub upgrade: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct BodySummary {
    pub bytes: u64,
    /// The boundary of a multipart body is left out, since each try has its own.
    pub sha256: String,
    /// The body's start, if that is text.
    pub start: Option<String>,
    /// `start` is all of the body.
    pub is_whole: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RefUpdate {
    #[serde(rename = "ref")]
    pub name: String,
    /// All zeros if the ref is new.
    pub old: String,
    /// All zeros if the ref is deleted.
    pub new: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ToolCall {
    pub tool: String,
    /// The whole of the arguments, as JSON with sorted keys.
    pub arguments: String,
}

impl RefUpdate {
    pub fn change(&self) -> RefChange {
        if self.new.bytes().all(|digit| digit == b'0') {
            RefChange::Delete
        } else {
            RefChange::Push
        }
    }
}

impl Subject {
    pub fn connection(destination: &Destination, port: u16) -> Self {
        Self { destination: destination.to_string(), port, ..Self::default() }
    }

    pub fn of_request(request: &Request, upgrade: Option<String>) -> Self {
        let Request { destination, port, method, path, query, body } = request.clone();
        let line = RequestLine { method, path, query, sends: body, upgrade };
        Self { request: Some(line), ..Self::connection(&destination, port) }
    }

    /// What the subject acts on, without its contents.
    pub fn target(&self) -> String {
        let line = self.request.iter().flat_map(|line| [&line.method, &line.path]);
        let refs = self.refs.iter().map(|update| &update.name);
        let parts = line.chain(refs).chain(self.call.iter().map(|call| &call.tool));
        parts.fold(format!("{}:{}", self.destination, self.port), |all, part| all + " " + part)
    }

    pub fn as_request(&self) -> Option<Request> {
        let RequestLine { method, path, query, sends: body, .. } = self.request.clone()?;
        let destination = self.destination.parse().ok()?;
        Some(Request { destination, port: self.port, method, path, query, body })
    }
}

impl Policy {
    /// The strictest of the decisions on the subject's parts.
    pub fn decide_subject(&self, subject: &Subject) -> Decision {
        let Some(request) = subject.as_request() else {
            return match subject.destination.parse() {
                Ok(destination) => self.decide(&destination, Some(subject.port)),
                Err(_) => Decision::Deny(Denial::Unlisted(None)),
            };
        };
        let git = GitRequest::of(&request);
        let refs = git.iter().flat_map(|git| {
            let updates = subject.refs.iter();
            updates.map(|update| self.decide_ref(&request, git, &update.name, update.change()))
        });
        let call = subject.call.iter().map(|call| self.decide_tool(&request, &call.tool));
        refs.chain(call).fold(self.decide_request(&request), Decision::stricter)
    }

    /// The narrowest rules by which this policy would no longer ask about the subject. No rule of a session lifts
    /// what its ceiling asks, and none can be written for a name with a `*` in it.
    pub fn standing_rules(&self, subject: &Subject) -> Vec<Widening> {
        if self
            .ceiling
            .as_ref()
            .is_some_and(|ceiling| ceiling.decide_subject(subject).refuses(false))
        {
            return Vec::new();
        }
        let Ok(destination) = subject.destination.parse() else { return Vec::new() };
        let port = subject.port;
        let asks_about_destination = self.destination_ask(&destination, Some(port)).is_some();
        // `allow` would open more of a preset's destination than a yes does.
        let has_preset = self.grants.presets_at(&destination, port).next().is_some();
        let mut rules = Vec::new();
        if asks_about_destination && !has_preset {
            rules.extend(Rule::for_connection(&subject.destination, port).map(Widening::Allow));
        }
        let Some(request) = subject.as_request() else { return rules };
        let path = readings(&request.path);
        if (asks_about_destination && has_preset)
            || self.http_ask(&request, path.as_ref()).is_some()
        {
            rules.extend(Widening::for_request(&request));
        }
        if let Some(git) = GitRequest::of(&request) {
            let asked = subject
                .refs
                .iter()
                .filter(|it| self.git_ask(&request, &git, &it.name, it.change()).is_some());
            rules.extend(
                asked.filter_map(|it| pushes::widening_for(&request, &git, &it.name, it.change())),
            );
        }
        if let Some((call, rule)) =
            subject.call.as_ref().zip(self.own_mcp_rule(&request, path.as_ref()))
        {
            rules.extend(rule.widening(&call.tool));
        }
        rules
    }
}
