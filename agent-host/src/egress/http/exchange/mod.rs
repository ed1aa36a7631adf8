//! One request, from its head to its event. [`Exchange::run`] lists the stages.

mod decision;

use std::{ops::ControlFlow, sync::Arc, time::Duration};

use bytes::Bytes;
use chrono::{DateTime, Utc};
use http::{HeaderValue, Request, Response, StatusCode, header, request::Parts};
use hyper::{body::Body as _, upgrade::OnUpgrade};
use paddock_protocol::{
    event::{Detail, Http},
    policy::{self, Body, Denial, Permit, Verdict, Widening},
};
use paddock_text::redact::redacted;

use super::{
    body::ProxyBody,
    git::lfs::LfsCall,
    head::content_length,
    identify::{self, Upgrade},
    in_flight::InFlight,
    mcp::McpExchange,
    mcp_endpoints,
    models::{self, Call, ModelRequest},
    origin::Transport,
    refusal::{self, ErrorFormat},
    relay::{self, Relay},
    secrets::{
        credentials::Credentials, issued::IssuingRequest, response::ResponseScrubber,
        scrub::Scrubber,
    },
};
use crate::{
    egress::{error::ProxyError, rules::Rules, session::Session},
    lock,
};

/// A request with a longer body is not searched for a login, so its response issues nothing.
const MAX_SEARCHED_BYTES: usize = 64 * 1024;

/// How long a request waits for a secret's first token, or for the next one after a pause.
const TOKEN_PATIENCE: Duration = Duration::from_secs(45);

struct Exchange<'a> {
    relay: &'a Relay,
    session: &'a Session,
    time: DateTime<Utc>,
    request: policy::Request,
    upgrade: Option<Upgrade>,
    /// Set if an MCP server's stream has announced the request's address.
    mcp_endpoint: Option<mcp_endpoints::Endpoint>,
    event: Http,
}

/// What the stages before the request is sent leave for the later stages.
struct Authenticated {
    scrubbing: Option<ResponseScrubber>,
    /// The request's body, if the request's response can issue a credential.
    searched_body: Option<Bytes>,
}

pub async fn respond(relay: &Relay, request: Request<ProxyBody>) -> Response<ProxyBody> {
    relay.connection.session.admit_events(1).await;
    let (head, mut body) = request.into_parts();
    let format = ErrorFormat::of(head.version, &head.headers, head.uri.path());
    let mut exchange = Exchange::new(relay, &head);
    let response = match exchange.run(head, &mut body).await {
        Ok(response) => response,
        Err(error) => {
            let response = exchange.refuse(&error, format);
            body.discard_some().await;
            response
        }
    };
    exchange.event.status = Some(response.status().as_u16());
    response
}

impl<'a> Exchange<'a> {
    fn new(relay: &'a Relay, head: &Parts) -> Self {
        let request = identify::request_line(&relay.connection, head);
        let event = Http {
            destination: request.destination.to_string(),
            port: request.port,
            method: request.method.clone(),
            path: redacted(&request.path, request.query.as_deref()),
            status: None,
            verdict: Verdict::Denied,
            rule: None,
            reason: None,
            remedy: None,
            secrets: Vec::new(),
            removed_tools: Vec::new(),
            model: None,
        };
        let session = &relay.connection.session;
        Self { relay, session, time: Utc::now(), request, upgrade: None, mcp_endpoint: None, event }
    }

    async fn run(
        &mut self,
        mut head: Parts,
        body: &mut ProxyBody,
    ) -> Result<Response<ProxyBody>, ProxyError> {
        let in_flight = self.identify(&mut head, body).await?;
        let is_mcp = self.session.rules().spec.policy.is_mcp(&self.request);
        let mut mcp =
            is_mcp.then(|| McpExchange::new(self.relay, &in_flight, self.mcp_endpoint.take()));
        if let ControlFlow::Break(response) =
            self.decide(&in_flight, mcp.as_mut(), &mut head, body).await?
        {
            return Ok(response);
        }
        let lfs_call = LfsCall::recognise(self.relay, &in_flight, &mut head);
        if let Some(lfs_call) = &lfs_call
            && let Some(response) = lfs_call.follow_link(&head, body).await?
        {
            return Ok(response);
        }
        let model_request = self.screen(&mut head, body).await?;
        // The meter may edit the body, which a signature covers.
        let mut call = self.meter(model_request, &mut head, body).await?;
        let authenticated = self.authenticate(&in_flight, &mut head, body).await?;
        let response =
            self.forward(&in_flight, &authenticated, &mut call, head, body.take()).await?;
        let mut response = self.scrub(authenticated, call, response).await?;
        if let Some(lfs_call) = lfs_call {
            response = lfs_call.keep_links(response).await?;
        }
        if let Some(mcp) = mcp {
            response = mcp.filter(response).await?;
        }
        let response =
            refusal::explain_missing_token(&self.session.rules(), &self.request, response);
        Ok(response.map(|body| body.with_guard(in_flight)))
    }

    /// Works out what is asked for, and registers the request for any later change of policy to
    /// find.
    async fn identify(
        &mut self,
        head: &mut Parts,
        body: &mut ProxyBody,
    ) -> Result<Arc<InFlight>, ProxyError> {
        let Relay { connection, shared, transport, requests, .. } = self.relay;
        if let Transport::Refusing(error) = transport {
            return Err(error.clone());
        }
        identify::check_names(connection, head).inspect_err(|error| self.relay.note(error))?;
        if !self.session.spool.has_room() {
            return Err(ProxyError::no_room_to_record());
        }
        // The guest has been told to go on, and an origin's own `100 Continue` would only be waited
        // for.
        head.headers.remove(header::EXPECT);
        self.upgrade = identify::upgrade(head);
        if self.upgrade.is_none() {
            let is_open = self.is_open(&self.session.rules());
            self.request.body =
                identify::classify_body(head, body, is_open, &shared.buffers).await?;
        }
        identify::refuse_own_approval(&self.request)?;
        self.mcp_endpoint = shared.mcp_endpoints.find(&self.request);
        if let Some(endpoint) = &self.mcp_endpoint {
            self.request.path = endpoint.stream.path.clone();
            self.request.query = endpoint.stream.query.clone();
        }
        requests.start(self.request.clone(), &shared.requests)
    }

    /// Keeps a model's provider from reaching what the session itself may not.
    async fn screen(
        &mut self,
        head: &mut Parts,
        body: &mut ProxyBody,
    ) -> Result<Option<ModelRequest>, ProxyError> {
        if !self.has_models(&self.session.rules()) {
            return Ok(None);
        }
        let buffers = &self.relay.shared.buffers;
        let Some(screened) =
            models::screen(self.session, &self.request, head, body, buffers).await?
        else {
            return Ok(None);
        };
        let rules = self.session.rules();
        screened
            .permits
            .into_iter()
            .filter(|permit| permit.observed.is_some())
            .for_each(|permit| self.note_permit(&rules, permit));
        if let Some(tool) = screened.removed_tools.first() {
            let may_be_named = rules
                .spec
                .policy
                .ceiling
                .as_ref()
                .is_none_or(|ceiling| ceiling.allows_provider_tool(tool));
            self.event.remedy =
                may_be_named.then(|| rules.remedy_for(&Widening::ProviderTool(tool.clone())));
        }
        self.event.removed_tools = screened.removed_tools.iter().map(ToString::to_string).collect();
        let model = screened.model_request.model.as_ref();
        self.event.model = model.map(|model| model.chars().take(200).collect());
        Ok(Some(screened.model_request))
    }

    /// Reserves the most that a call to a model can cost. A call in plain HTTP to a server that
    /// the price table does not list is free, and is only counted.
    async fn meter(
        &self,
        mut model_request: Option<ModelRequest>,
        head: &mut Parts,
        body: &mut ProxyBody,
    ) -> Result<Option<Call>, ProxyError> {
        let Relay { connection, shared, transport, .. } = self.relay;
        let rules = self.session.rules();
        let Some(prices) = rules.spec.prices() else { return Ok(None) };
        let is_priced = prices.meters(&self.request.destination);
        if !is_priced && (matches!(transport, Transport::Tls(_)) || rules.spec.run.is_none()) {
            return Ok(None);
        } else if !is_priced || !self.has_models(&rules) {
            model_request = models::recognise(&self.request, head, body, &shared.buffers).await?;
        }
        shared
            .meter
            .begin(&connection.session, prices, &self.request, model_request, head, body)
            .await
    }

    /// Puts the session's secrets in, and keeps the guest's own credentials out.
    async fn authenticate(
        &mut self,
        in_flight: &InFlight,
        head: &mut Parts,
        body: &mut ProxyBody,
    ) -> Result<Authenticated, ProxyError> {
        let shared = &self.relay.shared;
        let has_tokens =
            |rules: &Rules| !rules.awaits_token(&self.request.destination, self.request.port);
        if !has_tokens(&self.session.rules()) {
            let mut rules = self.session.rules.subscribe();
            let _ = tokio::time::timeout(TOKEN_PATIENCE, rules.wait_for(|rules| has_tokens(rules)))
                .await;
        }
        let rules = self.session.rules();
        let is_tls = matches!(self.relay.transport, Transport::Tls(_));
        let mut credentials = Credentials::new(&rules, &in_flight.request, is_tls);
        credentials.swap(head, body, &shared.buffers).await?;
        let _ = in_flight.secrets.set(credentials.used());

        let mut foreign = credentials.foreign(head);
        foreign.retain(|credential| !shared.issued.covers(&in_flight.request, credential));
        let decide = || rules.spec.policy.decide_foreign_credential(&in_flight.request).enforce();
        if let Some(credential) = foreign.first() {
            let explain = |denial: Denial| match denial {
                Denial::Limited { reason, widening } => {
                    let place = &credential.place;
                    let advice = credentials
                        .advice()
                        .map(|advice| format!(". {advice}"))
                        .unwrap_or_default();
                    let reason = format!(
                        "{place} holds a credential that is not granted to this session, and {reason}{advice}"
                    );
                    Denial::Limited { reason, widening }
                }
                Denial::Blocked(_) | Denial::Rule(_) | Denial::Unlisted(_) | Denial::Ceiling(_) => {
                    denial
                }
            };
            let permit = decide().map_err(explain)?;
            if let Some(denial) = permit.observed.clone() {
                self.note_permit(&rules, Permit { observed: Some(explain(denial)), ..permit });
            }
            let _ = in_flight.has_foreign_credential.set(());
        }
        // Clients send cookies unasked, so cookies are dropped and not refused.
        if head.headers.contains_key(header::COOKIE) && decide().is_err() {
            head.headers.remove(header::COOKIE);
        }

        let has_login = !foreign.is_empty() || head.headers.contains_key(header::COOKIE);
        let may_issue = !has_login && self.upgrade.is_none() && !self.has_models(&rules);
        let uses_secret = !credentials.used().is_empty();
        let searched_body =
            if may_issue { self.searchable_body(uses_secret, head, body).await? } else { None };
        let is_aws = credentials.are_all_aws();
        let redactor =
            credentials.into_spellings().map(|spellings| shared.redactors.get(spellings));
        let redactor = redactor.transpose().map_err(|error| {
            ProxyError::Failed(format!("the answer could not be searched for secrets: {error}"))
        })?;
        let scrubbing = redactor
            .map(|redactor| ResponseScrubber::prepare(Scrubber::new(redactor), is_aws, head));
        Ok(Authenticated { scrubbing, searched_body })
    }

    async fn searchable_body(
        &self,
        uses_secret: bool,
        head: &mut Parts,
        body: &mut ProxyBody,
    ) -> Result<Option<Bytes>, ProxyError> {
        let will_read = self.relay.shared.issued.will_read(&self.request);
        if will_read && !uses_secret && !self.session.rules().spec.policy.grants.is_empty() {
            head.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        }
        let is_short =
            content_length(&head.headers).is_some_and(|length| length <= MAX_SEARCHED_BYTES);
        let is_held = body.size_hint().exact().is_some();
        if self.request.body == Body::Absent || is_held || (is_short && (uses_secret || will_read))
        {
            return body.peek_all(MAX_SEARCHED_BYTES).await;
        }
        Ok(None)
    }

    async fn forward(
        &mut self,
        in_flight: &Arc<InFlight>,
        authenticated: &Authenticated,
        call: &mut Option<Call>,
        mut head: Parts,
        body: ProxyBody,
    ) -> Result<Response<ProxyBody>, ProxyError> {
        let Relay { connection, shared, transport, .. } = self.relay;
        // The guest decides how long its body takes, and the rules may have changed in that time.
        if in_flight.is_withdrawn(&self.session.rules()) {
            return Err(ProxyError::cut_by_policy());
        }
        self.event.secrets = in_flight.secrets.get().cloned().unwrap_or_default();
        let guest_upgrade =
            head.extensions.remove::<OnUpgrade>().filter(|_| self.upgrade.is_some());
        let request = Request::from_parts(head, body.with_guard(in_flight.clone()));
        let send = transport.send(&shared.pool, connection, in_flight, request);
        let sent = match call {
            Some(call) => call.send(send).await,
            None => send.await,
        };
        let mut response = sent.inspect_err(|error| self.relay.note(error))?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let unasked = || ProxyError::Broken("it switched protocols unasked".to_owned());
            let scrubbing = authenticated.scrubbing.as_ref();
            *lock(&self.relay.upgrade) = Some(relay::Upgrade {
                guest: guest_upgrade.ok_or_else(unasked)?,
                origin: hyper::upgrade::on(&mut response),
                scrubber: scrubbing.map(|scrubbing| scrubbing.scrubber.clone().for_websocket()),
                in_flight: in_flight.clone(),
            });
        }
        Ok(response.map(ProxyBody::from))
    }

    /// Takes the secrets out of the response. The meter reads the response first, and any
    /// credentials that the response issues are noted last.
    async fn scrub(
        &self,
        Authenticated { scrubbing, searched_body }: Authenticated,
        call: Option<Call>,
        mut response: Response<ProxyBody>,
    ) -> Result<Response<ProxyBody>, ProxyError> {
        if let Some(scrubbing) = &scrubbing {
            response = scrubbing.inflate(response)?;
        }
        if let Some(call) = call {
            response = response.map(|body| body.filtered(call));
        }
        if let Some(scrubbing) = scrubbing {
            response = scrubbing.scrub(response).await?;
        }
        let rules = self.session.rules();
        let issued = &self.relay.shared.issued;
        if !self.is_open(&rules) {
            issued.note_challenge(&self.request, &response);
        }
        let used_secret = !self.event.secrets.is_empty();
        let issuing =
            searched_body.and_then(|body| IssuingRequest::new(&self.request, &body, used_secret));
        if let Some(issuing) = issuing {
            issued.learn(&rules.spec.policy, &issuing, &mut response).await?;
        }
        Ok(response)
    }

    fn note_permit(&mut self, rules: &Rules, Permit { verdict, rule, observed }: Permit) {
        self.event.verdict = verdict;
        self.event.rule = rule;
        self.event.reason = observed.as_ref().and_then(Denial::reason);
        self.event.remedy = observed
            .and_then(|denial| denial.widening())
            .map(|widening| rules.remedy_for(&widening));
    }

    fn note_error(&mut self, error: &ProxyError) {
        let rules = self.session.rules();
        let event = &mut self.event;
        (event.verdict, event.rule, event.reason) =
            error.for_event(event.verdict, event.rule.take());
        event.remedy = rules.remedy(error, &self.request.destination, self.request.port);
    }

    fn refuse(&mut self, error: &ProxyError, format: ErrorFormat) -> Response<ProxyBody> {
        self.note_error(error);
        refusal::explain(
            &self.session.rules(),
            &self.request,
            error,
            self.event.remedy.as_deref(),
            format,
        )
    }

    fn is_open(&self, rules: &Rules) -> bool {
        rules.is_open(&self.request.destination, self.request.port)
    }

    fn has_models(&self, rules: &Rules) -> bool {
        rules.has_models(&self.request.destination, self.request.port)
    }
}

/// The last stage, which also happens if the guest leaves before there is a response.
impl Drop for Exchange<'_> {
    fn drop(&mut self) {
        self.session.record_at(self.time, Detail::Http(self.event.clone()));
    }
}
