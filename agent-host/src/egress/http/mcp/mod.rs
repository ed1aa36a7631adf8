//! Requests to an MCP server that a rule names. Each message is read whole, and each call to a tool is decided.

mod events;
mod listing;
pub mod message;
mod stream;

use std::ops::ControlFlow;

use chrono::{DateTime, Utc};
use http::{HeaderValue, Method, Response, StatusCode, header, request::Parts};
use paddock_protocol::{
    event::{self, Detail},
    policy::{Decision, Permit, Request, Subject, ToolCall, is_tool_name},
    text::printable,
};
use serde_json::json;

use self::{message::Message, stream::EventStream};
use super::{
    approval, body::ProxyBody, head::header_text, in_flight::InFlight, mcp_endpoints::Endpoint,
    refusal, relay::Relay,
};
use crate::egress::{error::ProxyError, session::Session};

/// The official TypeScript server takes no more.
const MAX_MESSAGE_BYTES: usize = 4 << 20;
const MAX_ASKED_ARGUMENT_BYTES: usize = 128 * 1024;

pub(super) struct McpExchange<'a> {
    relay: &'a Relay,
    in_flight: &'a InFlight,
    /// Set under the SSE transport.
    endpoint: Option<Endpoint>,
    /// Whether the response may hold a list of tools.
    may_list: bool,
}

/// The events of a request's calls, which are recorded also if the guest leaves while a call waits.
struct CallEvents<'a> {
    session: &'a Session,
    time: DateTime<Utc>,
    events: Vec<event::Mcp>,
}

impl Drop for CallEvents<'_> {
    fn drop(&mut self) {
        self.events
            .drain(..)
            .for_each(|event| self.session.record_at(self.time, Detail::Mcp(event)));
    }
}

impl<'a> McpExchange<'a> {
    pub fn new(relay: &'a Relay, in_flight: &'a InFlight, endpoint: Option<Endpoint>) -> Self {
        Self { relay, in_flight, endpoint, may_list: true }
    }

    /// Returns `None` if the request calls no tool. Breaks with a response that the client's model gets to read,
    /// and with why. `of_request` is the decision on the request before its messages were known, and is no denial.
    pub async fn decide(
        &mut self,
        of_request: Decision,
        head: &mut Parts,
        body: &mut ProxyBody,
    ) -> Result<ControlFlow<(Response<ProxyBody>, ProxyError), Option<Permit>>, ProxyError> {
        head.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        if head.method != Method::POST {
            return Ok(ControlFlow::Continue(None));
        }
        check_encoding(head)?;
        let bytes =
            body.buffer_all(&head.headers, MAX_MESSAGE_BYTES, &self.relay.shared.buffers).await?;
        let messages = message::read(&bytes).map_err(not_plain)?;
        check_routing_headers(head, &messages)?;
        self.may_list = messages.iter().any(|it| it.method.as_deref() == Some(message::LIST));
        let calls = Vec::from_iter(messages.iter().filter_map(|message| message.call.as_ref()));
        let Some(first) = calls.first() else { return Ok(ControlFlow::Continue(None)) };

        let session = &*self.relay.connection.session;
        let request = &self.in_flight.request;
        session.admit_events(calls.len()).await;
        let decide = |call: &&message::Call<'_>| {
            session.rules().spec.policy.decide_tool(request, &call.tool)
        };
        let decision = calls.iter().map(decide).fold(of_request, Decision::stricter);
        let events = calls.iter().map(|call| call_event(session, request, &call.tool, &decision));
        let mut recorded = CallEvents { session, time: Utc::now(), events: events.collect() };
        let outcome = self.settle(decision, first, messages.len()).await;
        recorded.time = Utc::now();
        let rules = session.rules();
        let remedy = outcome
            .as_ref()
            .err()
            .and_then(|it| rules.remedy(it, &request.destination, request.port));
        for event in &mut recorded.events {
            match &outcome {
                Ok(permit) => (event.verdict, event.rule) = (permit.verdict, permit.rule.clone()),
                Err(error) => {
                    (event.verdict, event.rule, event.reason) =
                        error.for_event(event.verdict, event.rule.take());
                    event.remedy = remedy.clone();
                }
            }
        }
        let error = match outcome {
            Ok(permit) => return Ok(ControlFlow::Continue(Some(permit))),
            Err(error) => error,
        };
        let advice = refusal::advice(&rules, remedy.as_deref());
        let text =
            printable(&format!("paddock: Refused the call to {}: {error}.{advice}", first.tool));
        match self.refuse(&messages, &text).filter(|_| error.is_refusal()) {
            Some(response) => Ok(ControlFlow::Break((response, error))),
            None => Err(error),
        }
    }

    async fn settle(
        &self,
        decision: Decision,
        call: &message::Call<'_>,
        messages: usize,
    ) -> Result<Permit, ProxyError> {
        let arguments = match decision {
            Decision::Ask(_) if messages > 1 => {
                let reason = "a call that needs a person's approval cannot be part of a batch. Send it alone";
                return Err(ProxyError::Refused(reason.to_owned()));
            }
            Decision::Ask(_) if call.argument_bytes() > MAX_ASKED_ARGUMENT_BYTES => {
                return Err(approval::too_long_to_show());
            }
            Decision::Ask(_) => call.canonical_arguments().map_err(not_plain)?,
            Decision::Allow(_) | Decision::Observe(_) | Decision::Deny(_) => String::new(),
        };
        let subject = || Subject {
            call: Some(ToolCall { tool: call.tool.clone(), arguments }),
            ..Subject::of_request(&self.in_flight.request, None)
        };
        approval::settle(self.relay, self.in_flight, decision, subject).await
    }

    /// Clients take an HTTP error for a broken connection, and hand a tool's error to their model. So the refusal
    /// of a single call is the tool's error.
    fn refuse(&self, messages: &[Message<'_>], text: &str) -> Option<Response<ProxyBody>> {
        let [Message { id: Some(id), .. }] = messages else { return None };
        let result = json!({"resultType": "complete", "content": [{"type": "text", "text": text}], "isError": true});
        let answer = format!(r#"{{"jsonrpc":"2.0","id":{id},"result":{result}}}"#);
        let mut response = Response::new(ProxyBody::default());
        match &self.endpoint {
            Some(endpoint) => {
                *response.status_mut() = endpoint.answer(answer).then_some(StatusCode::ACCEPTED)?
            }
            None => {
                response
                    .headers_mut()
                    .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
                *response.body_mut() = ProxyBody::whole(answer.into());
            }
        }
        Some(response)
    }

    /// Takes the tools that the session may not call out of any list in the response.
    pub async fn filter(
        self,
        response: Response<ProxyBody>,
    ) -> Result<Response<ProxyBody>, ProxyError> {
        let content_type = header_text(response.headers(), header::CONTENT_TYPE);
        let is_stream = content_type.starts_with("text/event-stream");
        let is_document =
            content_type.starts_with("application/json") && self.in_flight.request.method == "POST";
        if !self.may_list || !(is_stream || is_document) {
            return Ok(response);
        } else if !["", "identity"]
            .contains(&&*header_text(response.headers(), header::CONTENT_ENCODING))
        {
            return Err(ProxyError::Failed(
                "the MCP server compressed its answer unasked".to_owned(),
            ));
        }
        let session = self.relay.connection.session.clone();
        let request = self.in_flight.request.clone();
        let filter = move |message: &str| {
            let rules = session.rules();
            let may_be_called = |tool: &str| {
                is_tool_name(tool) && !rules.spec.policy.decide_tool(&request, tool).refuses(true)
            };
            listing::filter(message, &may_be_called)
        };
        let (mut head, mut body) = response.into_parts();
        if is_stream {
            head.headers.remove(header::CONTENT_LENGTH);
            let endpoints = self.relay.shared.mcp_endpoints.clone();
            body = ProxyBody::new(EventStream::new(
                body,
                self.in_flight.request.clone(),
                endpoints,
                filter,
            ));
        } else {
            let all = body
                .buffer_all(&head.headers, MAX_MESSAGE_BYTES, &self.relay.shared.buffers)
                .await?;
            if let Some(filtered) = str::from_utf8(&all).ok().and_then(filter) {
                body.replace(&mut head.headers, filtered.into());
            }
        }
        Ok(Response::from_parts(head, body))
    }
}

fn call_event(session: &Session, request: &Request, tool: &str, decision: &Decision) -> event::Mcp {
    let (verdict, rule) = decision.clone().summary();
    let observed = decision.clone().enforce().ok().and_then(|permit| permit.observed);
    event::Mcp {
        destination: request.destination.to_string(),
        port: request.port,
        path: request.path.clone(),
        tool: tool.to_owned(),
        verdict,
        rule,
        reason: observed.as_ref().and_then(|denial| denial.reason()),
        remedy: observed
            .and_then(|denial| denial.widening())
            .map(|it| session.rules().remedy_for(&it)),
    }
}

/// A server would decode another type, charset or compression into other messages than the bytes show.
fn check_encoding(head: &Parts) -> Result<(), ProxyError> {
    let content_type = header_text(&head.headers, header::CONTENT_TYPE).replace([' ', '"'], "");
    let is_plain = ["application/json", "application/json;charset=utf-8"].contains(&&*content_type)
        && ["", "identity"].contains(&&*header_text(&head.headers, header::CONTENT_ENCODING))
        && ["", "chunked"].contains(&&*header_text(&head.headers, header::TRANSFER_ENCODING));
    is_plain
        .then_some(())
        .ok_or_else(|| not_plain("it must be application/json in UTF-8, and not compressed".into()))
}

/// A gateway routes by these headers, where a client sends them.
fn check_routing_headers(head: &Parts, messages: &[Message<'_>]) -> Result<(), ProxyError> {
    let differs =
        |name: &str, stated: &str| head.headers.get_all(name).iter().any(|value| value != stated);
    let is_belied = |message: &Message<'_>| {
        differs("mcp-method", message.method.as_deref().unwrap_or_default())
            || message.call.as_ref().is_some_and(|call| differs("mcp-name", &call.tool))
    };
    match messages.iter().any(is_belied) {
        true => Err(not_plain("Mcp-Method or Mcp-Name differs from the body".to_owned())),
        false => Ok(()),
    }
}

fn not_plain(why: String) -> ProxyError {
    ProxyError::Refused(format!("an MCP message must have one meaning for every server, but {why}"))
}
