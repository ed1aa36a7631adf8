//! Requests that wait for a person, in words. Most of the text is a guest's, so each caller escapes the result
//! for its own medium.

use paddock_protocol::{
    api::{Approval, ApprovalRecord, ApprovalState, wire_name},
    policy::{GitRequest, RefChange, RefUpdate, RequestLine, Subject},
};

use crate::redact::redacted;

const MAX_LINE_CHARACTERS: usize = 300;

/// The subject in one line.
pub fn what(subject: &Subject) -> String {
    let arguments = subject.call.as_ref().map(|call| format!(" with {}", call.arguments));
    abridged(&(line(subject, whole_path) + &arguments.unwrap_or_default()))
}

/// Like [`what`], without a tool's arguments and whatever looks like a credential. For the trail and the receipt.
pub fn what_for_record(subject: &Subject) -> String {
    line(subject, |request| redacted(&request.path, request.query.as_deref()))
}

/// The sort of request and its destination, for a chat. Brackets keep a chat service from taking the destination
/// for a link, and fetching that.
pub fn what_for_chat(subject: &Subject) -> String {
    let sort = match subject {
        Subject { call: Some(_), .. } => "a call to an MCP tool at",
        Subject { refs, .. } if !refs.is_empty() => "a git push to",
        Subject { request: Some(_), .. } => "an HTTP request to",
        Subject { request: None, .. } => "a connection to",
    };
    format!("{sort} {}", subject.destination.replace('.', "[.]"))
}

fn line(subject: &Subject, path_of: fn(&RequestLine) -> String) -> String {
    let place = place(subject);
    match (&subject.request, &subject.call) {
        (None, _) => format!("a connection to {}:{}", subject.destination, subject.port),
        (Some(request), Some(call)) => format!("call {} at {place}{}", call.tool, path_of(request)),
        (Some(request), None) if subject.refs.is_empty() => {
            format!("{} {place}{}", request.method, path_of(request))
        }
        (Some(_), None) => {
            let refs = Vec::from_iter(subject.refs.iter().map(ref_update));
            format!("push to {}: {}", repository(subject), refs.join(", "))
        }
    }
}

fn place(subject: &Subject) -> String {
    match subject.port {
        443 => subject.destination.clone(),
        port => format!("{}:{port}", subject.destination),
    }
}

fn whole_path(request: &RequestLine) -> String {
    let query = request.query.as_ref().map(|query| format!("?{query}"));
    request.path.clone() + &query.unwrap_or_default()
}

fn repository(subject: &Subject) -> String {
    let git = subject.as_request().and_then(|request| GitRequest::of(&request));
    format!("{}/{}", place(subject), git.map(|git| git.path).unwrap_or_default())
}

fn ref_update(update: &RefUpdate) -> String {
    let RefUpdate { name, old, new } = update;
    match update.change() {
        RefChange::Delete => format!("DELETE {name}, which is at {old}"),
        RefChange::Push if old.bytes().all(|digit| digit == b'0') => {
            format!("create {name} at {new}")
        }
        RefChange::Push => format!("move {name} from {old} to {new}"),
    }
}

fn abridged(line: &str) -> String {
    match line.char_indices().nth(MAX_LINE_CHARACTERS) {
        Some((end, _)) => format!("{}…", &line[..end]),
        None => line.to_owned(),
    }
}

/// All that a yes is for, as labelled rows. Only a body is ever cut short, and its row says so.
pub fn details(approval: &Approval) -> Vec<(&'static str, String)> {
    let Approval { session, owner, team, subject, .. } = approval;
    let mut rows = vec![
        ("session", format!("{session}, of {owner} in {team}")),
        ("destination", format!("{}:{}", subject.destination, subject.port)),
    ];
    match &subject.request {
        None => rows.push(("request", "one connection, which can carry anything".to_owned())),
        Some(request) => {
            rows.push(("request", format!("{} {}", request.method, whole_path(request))));
            let upgrade = request.upgrade.iter();
            rows.extend(
                upgrade.map(|it| ("switches to", format!("{it}, which can carry anything"))),
            );
        }
    }
    rows.extend(subject.refs.iter().map(|update| ("ref", ref_update(update))));
    if let Some(call) = &subject.call {
        rows.extend([("tool", call.tool.clone()), ("arguments", call.arguments.clone())]);
    }
    if let Some(body) = &subject.body {
        rows.push(("body size", format!("{} bytes, SHA-256 {}", body.bytes, body.sha256)));
        rows.push(match &body.start {
            Some(start) if body.is_whole => ("body", start.clone()),
            Some(start) => ("body's start", start.clone()),
            None => ("body", "not text, so not shown".to_owned()),
        });
    }
    let claim = approval.claimed_command.clone();
    rows.push(("the guest claims", claim.unwrap_or("no command".to_owned())));
    rows.push(("asked by the rule", approval.rule.clone()));
    rows
}

/// What became of a question and of its request.
pub fn outcome(record: &ApprovalRecord) -> String {
    let is_unused = record.state == ApprovalState::Approved && !record.used;
    answer(record) + if is_unused { ", but the request was not made" } else { "" }
}

pub fn answer(record: &ApprovalRecord) -> String {
    let by = record.answered_by.as_ref().map(|actor| format!(" by {actor}")).unwrap_or_default();
    let always = record.always.iter().map(|rule| format!(", and {rule} was allowed"));
    match record.state {
        ApprovalState::Approved => format!("approved{by}{}", always.collect::<String>()),
        ApprovalState::Refused => {
            let reason = record.reason.as_ref().map(|reason| format!(": {reason}"));
            format!("refused{by}{}", reason.unwrap_or_default())
        }
        ApprovalState::Pending | ApprovalState::Expired | ApprovalState::Withdrawn => {
            wire_name(&record.state)
        }
    }
}
