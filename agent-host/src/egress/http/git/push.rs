//! Decides each ref of a push. A ref that is not allowed refuses the whole push.

use http::{HeaderValue, Response, header, request::Parts};
use paddock_protocol::{
    event::{Detail, Git},
    policy::{Denial, GitRequest, Permit, Verdict},
};

use super::pkt_line::{self, Push};
use crate::egress::{
    error::ProxyError,
    http::{body::ProxyBody, in_flight::InFlight, refusal},
    rules::Rules,
    session::Session,
};

/// Records each ref. Returns the response for git, if the push must not be sent.
///
/// `request_denial` is what the policy had against the push before its refs were known.
pub async fn decide(
    session: &Session,
    in_flight: &InFlight,
    git: GitRequest,
    request_denial: Option<Denial>,
    head: &Parts,
    body: &mut ProxyBody,
) -> Result<Option<Response<ProxyBody>>, ProxyError> {
    let request = &in_flight.request;
    let push = read(head, body).await?;
    session.admit_events(push.updates.len()).await;
    let rules = session.rules();
    let decide = |update: &pkt_line::Update| {
        let permit =
            rules.spec.policy.decide_ref(request, &git, &update.name, update.change()).enforce()?;
        request_denial.clone().map_or(Ok(permit), Err)
    };
    let decisions: Vec<Result<Permit, Denial>> = push.updates.iter().map(decide).collect();
    let is_refused = request_denial.is_some() || decisions.iter().any(Result::is_err);

    let host = request.rule().map(|rule| rule.to_string()).unwrap_or_default();
    for (update, decision) in push.updates.iter().zip(&decisions) {
        let (verdict, denial) = match decision {
            Ok(_) if is_refused => (Verdict::Denied, None),
            Ok(permit) => (permit.verdict, permit.observed.as_ref()),
            Err(denial) => (Verdict::Denied, Some(denial)),
        };
        session.record(Detail::Git(Git {
            repo: format!("{host}/{}", git.path),
            name: update.name.clone(),
            old: update.old.clone(),
            new: update.new.clone(),
            verdict,
            reason: denial.map(Denial::to_string),
            remedy: denial.and_then(Denial::widening).map(|widening| rules.remedy_for(&widening)),
        }));
    }
    if is_refused {
        body.discard_all().await;
        return Ok(Some(refuse(&rules, &push, &decisions)));
    }
    let refs = push.updates.iter().map(|update| (update.name.clone(), update.change())).collect();
    let _ = in_flight.push.set((git, refs));
    Ok(None)
}

/// Reads the refs, and leaves the body whole.
async fn read(head: &Parts, body: &mut ProxyBody) -> Result<Push, ProxyError> {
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
fn refuse(rules: &Rules, push: &Push, decisions: &[Result<Permit, Denial>]) -> Response<ProxyBody> {
    let reason = |decision: &Result<Permit, Denial>| match decision {
        Ok(_) => "paddock: another ref of this push is refused".to_owned(),
        Err(denial) => {
            let remedy = denial.widening().map(|widening| rules.remedy_for(&widening));
            // Git puts the reason in brackets, and a space keeps the closing bracket out of the
            // command.
            format!("paddock: {denial}.{} ", refusal::advice(rules, remedy.as_deref()))
        }
    };
    let report = push.refusal(&Vec::from_iter(decisions.iter().map(reason)));
    let mut response = Response::new(ProxyBody::whole(report.into()));
    let content_type = HeaderValue::from_static("application/x-git-receive-pack-result");
    response.headers_mut().insert(header::CONTENT_TYPE, content_type);
    response
}
