//! The stage that asks the policy about a request, and asks a person where the policy says so.

use std::ops::ControlFlow;

use chrono::Utc;
use http::{Method, Response, StatusCode, request::Parts};
use paddock_protocol::{
    policy::{self, Decision, Endpoint, GitAction, GitRequest, Permit, Subject, Verdict},
    text::quoted,
};

use super::Exchange;
use crate::egress::{
    error::ProxyError,
    http::{
        approval,
        body::ProxyBody,
        git::push,
        identify::{self, Upgrade},
        in_flight::InFlight,
        mcp::McpExchange,
    },
    rules::Rules,
};

/// Breaks with a response where a 403 would not tell the client what to do.
type Decided<T> = Result<ControlFlow<Response<ProxyBody>, T>, ProxyError>;

impl Exchange<'_> {
    pub(super) async fn decide(
        &mut self,
        in_flight: &InFlight,
        mcp: Option<&mut McpExchange<'_>>,
        head: &mut Parts,
        body: &mut ProxyBody,
    ) -> Decided<()> {
        let rules = self.session.rules();
        if let Some(response) = self.decide_upgrade(&rules)? {
            return Ok(ControlFlow::Break(response));
        }
        if !self.is_open(&rules) || self.has_models(&rules) {
            identify::remove_ambiguity(head)?;
        }
        let decision = rules.spec.policy.decide_request(&self.request);
        if rules.spec.policy.asks() {
            // This stands only if the guest leaves before there is an answer.
            self.event.verdict = Verdict::Asked;
        }
        drop(rules);
        if let Decision::Ask(rule) = &decision {
            let _ = in_flight.was_asked.set(());
            self.event.rule = Some(rule.clone());
        }
        let is_push =
            |git: &GitRequest| git.action == GitAction::Push && head.method == Method::POST;
        let decided = if let Some(git) = GitRequest::of(&self.request).filter(is_push) {
            self.decide_push(in_flight, git, decision, head, body).await
        } else if let Some(mcp) = mcp.filter(|_| !decision.refuses(true)) {
            self.decide_calls(in_flight, mcp, decision, head, body).await
        } else {
            self.settle(in_flight, decision, head, body).await.map(ControlFlow::Continue)
        };
        if in_flight.was_asked.get().is_some() {
            // In the trail, a request must not seem to have gone out before its answer.
            self.time = Utc::now();
        }
        Ok(decided?.map_continue(|permit| self.note_permit(&self.session.rules(), permit)))
    }

    async fn decide_push(
        &mut self,
        in_flight: &InFlight,
        git: GitRequest,
        decision: Decision,
        head: &mut Parts,
        body: &mut ProxyBody,
    ) -> Decided<Permit> {
        let push = push::read(head, body).await.map_err(|error| match decision.clone() {
            Decision::Deny(denial) => denial.into(),
            Decision::Allow(_) | Decision::Observe(_) | Decision::Ask(_) => error,
        })?;
        // Ahead of a large push git sends a probe with no refs, which is a request like any other.
        if push.updates.is_empty() && matches!(decision, Decision::Ask(_)) {
            return self.settle(in_flight, decision, head, body).await.map(ControlFlow::Continue);
        }
        let decided = push::decide(self.relay, in_flight, git, decision, push, body).await?;
        if decided.is_break() {
            self.event.verdict = Verdict::Denied;
            self.event.reason = Some("it pushes a ref that is not allowed".to_owned());
        }
        Ok(decided)
    }

    async fn decide_calls(
        &mut self,
        in_flight: &InFlight,
        mcp: &mut McpExchange<'_>,
        decision: Decision,
        head: &mut Parts,
        body: &mut ProxyBody,
    ) -> Decided<Permit> {
        match mcp.decide(decision.clone(), head, body).await? {
            ControlFlow::Continue(Some(permit)) => Ok(ControlFlow::Continue(permit)),
            ControlFlow::Continue(None) => {
                self.settle(in_flight, decision, head, body).await.map(ControlFlow::Continue)
            }
            ControlFlow::Break((refusal, error)) => {
                self.note_error(&error);
                Ok(ControlFlow::Break(refusal))
            }
        }
    }

    /// Enforces the decision on a request that has no parts to decide on.
    async fn settle(
        &self,
        in_flight: &InFlight,
        decision: Decision,
        head: &Parts,
        body: &mut ProxyBody,
    ) -> Result<Permit, ProxyError> {
        let body = match decision {
            Decision::Ask(_) => approval::summarise_body(self.relay, head, body).await?,
            Decision::Allow(_) | Decision::Observe(_) | Decision::Deny(_) => None,
        };
        let upgrade = self.upgrade.as_ref().map(|upgrade| upgrade.protocol().to_owned());
        let subject = || Subject { body, ..Subject::of_request(&self.request, upgrade) };
        approval::settle(self.relay, in_flight, decision, subject).await
    }

    fn decide_upgrade(&mut self, rules: &Rules) -> Result<Option<Response<ProxyBody>>, ProxyError> {
        let policy::Request { destination, port, .. } = &self.request;
        let as_plain_call =
            || policy::Request { method: "POST".to_owned(), ..self.request.clone() };
        match &self.upgrade {
            Some(Upgrade::Other(protocol)) if !rules.is_open_once_approved(destination, *port) => {
                let reason =
                    rules.inspection_reason(destination, *port).unwrap_or("the policy".to_owned());
                let protocol = quoted(protocol);
                Err(ProxyError::Refused(format!(
                    "what follows an upgrade to {protocol} cannot be read, and {reason} applies here"
                )))
            }
            Some(Upgrade::WebSocket)
                if rules.must_meter(destination)
                    || ((self.has_models(rules) || rules.has_price(destination))
                        && Endpoint::of(&as_plain_call()).is_some()) =>
            {
                // Codex takes this status as its cue to use plain requests, which can be read.
                self.event.verdict = self.relay.connection.verdict;
                self.event.reason = Some("calls to models cannot go over WebSocket".to_owned());
                let mut response = Response::new(ProxyBody::default());
                *response.status_mut() = StatusCode::UPGRADE_REQUIRED;
                Ok(Some(response))
            }
            Some(Upgrade::Other(_) | Upgrade::WebSocket) | None => Ok(None),
        }
    }
}
