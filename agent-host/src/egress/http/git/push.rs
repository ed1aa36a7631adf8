//! Decides each ref of a push. A ref that is not allowed refuses the whole push, and a ref that needs approval
//! holds the whole push.

use std::ops::ControlFlow;

use http::{HeaderValue, Response, header, request::Parts};
use paddock_protocol::{
    event::{Detail, Git},
    policy::{Decision, Denial, GitRequest, Permit, RefUpdate, Subject, Verdict},
};

use super::pkt_line::{self, Push};
use crate::egress::{
    error::ProxyError,
    http::{approval, body::ProxyBody, in_flight::InFlight, refusal, relay::Relay},
    rules::Rules,
};

/// Records each ref. Breaks with the response for git, if the push must not be sent.
///
/// `of_request` is the decision on the push before its refs were known.
pub async fn decide(
    relay: &Relay,
    in_flight: &InFlight,
    git: GitRequest,
    of_request: Decision,
    push: Push,
    body: &mut ProxyBody,
) -> Result<ControlFlow<Response<ProxyBody>, Permit>, ProxyError> {
    let session = &relay.connection.session;
    let request = &in_flight.request;
    session.admit_events(push.updates.len()).await;
    let decide = |update: &RefUpdate| {
        let of_ref =
            session.rules().spec.policy.decide_ref(request, &git, &update.name, update.change());
        match of_request {
            Decision::Ask(_) | Decision::Deny(_) => of_ref.stricter(of_request.clone()),
            Decision::Allow(_) | Decision::Observe(_) => of_ref,
        }
    };
    let decisions: Vec<Decision> = push.updates.iter().map(decide).collect();
    let stopping = decisions.iter().filter(|decision| decision.refuses(false));
    let of_push = stopping.cloned().fold(of_request, Decision::stricter);
    let was_asked = matches!(of_push, Decision::Ask(_));
    let subject = || Subject { refs: push.updates.clone(), ..Subject::of_request(request, None) };
    let outcome = match approval::settle(relay, in_flight, of_push, subject).await {
        Ok(permit) => Ok(permit),
        Err(ProxyError::Denied(denial)) => Err(denial),
        Err(error) => return Err(error),
    };

    let rules = session.rules();
    let objections = Vec::from_iter(decisions.into_iter().map(|decision| match decision {
        Decision::Deny(denial) => Some(denial),
        Decision::Observe(denial) if outcome.is_ok() => Some(denial),
        Decision::Ask(_) if was_asked => outcome.clone().err(),
        Decision::Allow(_) | Decision::Observe(_) | Decision::Ask(_) => None,
    }));
    let host = request.rule().map(|rule| rule.to_string()).unwrap_or_default();
    for (update, objection) in push.updates.iter().zip(&objections) {
        let RefUpdate { name, old, new } = update.clone();
        let verdict = match (&outcome, objection) {
            (Err(_), _) => Verdict::Denied,
            (Ok(_), Some(_)) => Verdict::WouldDeny,
            (Ok(_), None) => Verdict::Allowed,
        };
        session.record(Detail::Git(Git {
            repo: format!("{host}/{}", git.path),
            name,
            old,
            new,
            verdict,
            reason: objection.as_ref().map(Denial::to_string),
            remedy: objection.as_ref().and_then(Denial::widening).map(|it| rules.remedy_for(&it)),
        }));
    }
    let Ok(permit) = outcome else {
        body.discard_all().await;
        return Ok(ControlFlow::Break(refuse(&rules, &push, &objections)));
    };
    let refs = push.updates.iter().map(|update| (update.name.clone(), update.change())).collect();
    let _ = in_flight.push.set((git, refs));
    Ok(ControlFlow::Continue(permit))
}

/// Reads the refs, and leaves the body whole.
pub async fn read(head: &Parts, body: &mut ProxyBody) -> Result<Push, ProxyError> {
    if head.headers.contains_key(header::CONTENT_ENCODING) {
        return Err(ProxyError::Refused("a compressed push cannot be checked".to_owned()));
    }
    let mut start = Vec::new();
    // Each read looks at everything again, so a guest that drips bytes is cut off.
    for _ in 0..1024 {
        let Some(bytes) = body.read().await? else { break };
        start.extend(bytes);
        if let Some(push) =
            pkt_line::parse(&start).map_err(|why| ProxyError::Refused(why.to_owned()))?
        {
            body.put_back(start.into());
            return Ok(push);
        }
    }
    Err(ProxyError::Refused("the push is cut short".to_owned()))
}

/// After a 403, git would print "Everything up-to-date". So the response is a 200 that refuses each
/// ref.
fn refuse(rules: &Rules, push: &Push, objections: &[Option<Denial>]) -> Response<ProxyBody> {
    let reason = |objection: &Option<Denial>| match objection {
        None => "paddock: another ref of this push is refused".to_owned(),
        Some(denial) => {
            let remedy = denial.widening().map(|widening| rules.remedy_for(&widening));
            // Git puts the reason in brackets, and a space keeps the closing bracket out of the
            // command.
            format!("paddock: {denial}.{} ", refusal::advice(rules, remedy.as_deref()))
        }
    };
    let report = push.refusal(&Vec::from_iter(objections.iter().map(reason)));
    let mut response = Response::new(ProxyBody::whole(report.into()));
    let content_type = HeaderValue::from_static("application/x-git-receive-pack-result");
    response.headers_mut().insert(header::CONTENT_TYPE, content_type);
    response
}
