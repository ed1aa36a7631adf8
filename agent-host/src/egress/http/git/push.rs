//! Decides each ref of a push. One that is not allowed refuses the whole push.

use http::{HeaderValue, Response, header, request::Parts};
use paddock_protocol::{
    event::{Detail, Git},
    policy::{Denial, GitRequest, Permit, Verdict},
};

use super::pkt_line::{self, Push};
use crate::egress::{
    error::Stop,
    http::{body::Flow, in_flight::Flight, refusal},
    rules::Rules,
    session::Session,
};

/// Records each ref. Returns the answer for git, if the push must not be sent.
///
/// `request_denial` is what the policy had against the push before its refs were known.
pub async fn decide(
    session: &Session,
    flight: &Flight,
    git: GitRequest,
    request_denial: Option<Denial>,
    head: &Parts,
    body: &mut Flow,
) -> Result<Option<Response<Flow>>, Stop> {
    let asked = &flight.request;
    let push = read(head, body).await?;
    session.rate_limit.acquire(push.updates.len()).await;
    let rules = session.rules();
    let decide = |update: &pkt_line::Update| {
        let permit =
            rules.spec.policy.decide_ref(asked, &git, &update.name, update.change()).enforce()?;
        request_denial.clone().map_or(Ok(permit), Err)
    };
    let decisions: Vec<Result<Permit, Denial>> = push.updates.iter().map(decide).collect();
    let is_refused = request_denial.is_some() || decisions.iter().any(Result::is_err);

    let host = asked.rule().map(|rule| rule.to_string()).unwrap_or_default();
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
            remedy: denial.and_then(Denial::widening).map(|widening| rules.spell(&widening)),
        }));
    }
    if is_refused {
        body.discard_all().await;
        return Ok(Some(refuse(&rules, &push, &decisions)));
    }
    let refs = push.updates.iter().map(|update| (update.name.clone(), update.change())).collect();
    let _ = flight.push.set((git, refs));
    Ok(None)
}

/// Leaves the body whole.
async fn read(head: &Parts, body: &mut Flow) -> Result<Push, Stop> {
    if head.headers.contains_key(header::CONTENT_ENCODING) {
        return Err(Stop::Refused("a compressed push cannot be checked".to_owned()));
    }
    let mut start = Vec::new();
    // Each read looks at everything again, so a guest that drips bytes is cut off.
    for _ in 0..1024 {
        let Some(bytes) = body.read().await? else { break };
        start.extend(bytes);
        if let Some(push) = pkt_line::parse(&start).map_err(|why| Stop::Refused(why.to_owned()))? {
            body.put_back(start.into());
            return Ok(push);
        }
    }
    Err(Stop::Refused("the push is cut short".to_owned()))
}

/// After a 403, git would print "Everything up-to-date". So this is a 200 that refuses each ref.
fn refuse(rules: &Rules, push: &Push, decisions: &[Result<Permit, Denial>]) -> Response<Flow> {
    let reason = |decision: &Result<Permit, Denial>| match decision {
        Ok(_) => "paddock: another ref of this push is refused".to_owned(),
        Err(denial) => {
            let remedy = denial.widening().map(|widening| rules.spell(&widening));
            // Git puts the reason in brackets, and a space keeps the last one out of the command.
            format!("paddock: {denial}.{} ", refusal::advice(rules, remedy.as_deref()))
        }
    };
    let report = push.refusal(&Vec::from_iter(decisions.iter().map(reason)));
    let mut response = Response::new(Flow::whole(report.into()));
    let content_type = HeaderValue::from_static("application/x-git-receive-pack-result");
    response.headers_mut().insert(header::CONTENT_TYPE, content_type);
    response
}
