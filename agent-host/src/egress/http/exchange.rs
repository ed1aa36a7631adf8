//! One request, from its head to its event. [`Exchange::run`] lists the stages.

use std::{ops::ControlFlow, sync::Arc};

use bytes::Bytes;
use chrono::{DateTime, Utc};
use http::{HeaderValue, Method, Request, Response, StatusCode, header, request::Parts};
use hyper::{body::Body as _, upgrade::OnUpgrade};
use paddock_protocol::{
    event::{Detail, Http},
    policy::{self, Body, Denial, Endpoint, GitAction, GitRequest, Permit, Verdict, Widening},
    text::quoted,
};
use paddock_text::redact::redacted;

use super::{
    body::Flow,
    git::push,
    head::content_length,
    identify::{self, Upgrade},
    in_flight::Flight,
    models::{self, Call, Question},
    origin::Transport,
    refusal::{self, Form},
    relay::{self, Relay},
    secrets::{credentials::Credentials, issued::Asking, response::Cleaning, scrub::Scrubber},
};
use crate::{
    egress::{error::Stop, rules::Rules, session::Session},
    lock,
};

/// A request with a longer body is not searched for a login, so its answer issues nothing.
const MAX_SEARCHED_BYTES: usize = 64 * 1024;

struct Exchange<'a> {
    relay: &'a Relay,
    session: &'a Session,
    time: DateTime<Utc>,
    asked: policy::Request,
    upgrade: Option<Upgrade>,
    event: Http,
}

/// What the stages before the request is sent leave for those after.
struct Authenticated {
    cleaning: Option<Cleaning>,
    /// The request's body, if the request is one whose answer can issue a credential.
    searched_body: Option<Bytes>,
}

pub async fn answer(relay: &Relay, request: Request<Flow>) -> Response<Flow> {
    relay.connection.session.rate_limit.acquire(1).await;
    let (head, mut body) = request.into_parts();
    let form = Form::of(head.version, &head.headers, head.uri.path());
    let mut exchange = Exchange::new(relay, &head);
    let response = match exchange.run(head, &mut body).await {
        Ok(response) => response,
        Err(stop) => {
            let response = exchange.refuse(&stop, form);
            body.discard_some().await;
            response
        }
    };
    exchange.event.status = Some(response.status().as_u16());
    response
}

impl<'a> Exchange<'a> {
    fn new(relay: &'a Relay, head: &Parts) -> Self {
        let asked = identify::request_line(&relay.connection, head);
        let event = Http {
            destination: asked.destination.to_string(),
            port: asked.port,
            method: asked.method.clone(),
            path: redacted(&asked.path, asked.query.as_deref()),
            status: None,
            verdict: Verdict::Denied,
            rule: None,
            reason: None,
            remedy: None,
            secrets: Vec::new(),
            removed_tools: Vec::new(),
        };
        let session = &relay.connection.session;
        Self { relay, session, time: Utc::now(), asked, upgrade: None, event }
    }

    async fn run(&mut self, mut head: Parts, body: &mut Flow) -> Result<Response<Flow>, Stop> {
        let flight = self.identify(&mut head, body).await?;
        if let ControlFlow::Break(response) = self.decide(&flight, &mut head, body).await? {
            return Ok(response);
        }
        let question = self.screen(&mut head, body).await?;
        let authenticated = self.authenticate(&flight, &mut head, body).await?;
        let mut call = self.meter(question, &mut head).await?;
        let response = self.forward(&flight, &authenticated, &mut call, head, body.take()).await?;
        let response = self.scrub(authenticated, call, response).await?;
        Ok(response.map(|body| body.keeping(flight)))
    }

    /// Works out what is asked for, and lists the request so that any later change of policy finds it.
    async fn identify(&mut self, head: &mut Parts, body: &mut Flow) -> Result<Arc<Flight>, Stop> {
        let Relay { connection, shared, transport, flights, .. } = self.relay;
        if let Transport::Refusing(stop) = transport {
            return Err(stop.clone());
        }
        identify::check_names(connection, head).inspect_err(|stop| self.relay.note(stop))?;
        if !self.session.spool.has_room() {
            return Err(Stop::no_room_to_record());
        }
        // The guest has been told to go on, and an origin's own word would only be waited for.
        head.headers.remove(header::EXPECT);
        self.upgrade = identify::upgrade(head);
        if self.upgrade.is_none() {
            let is_open = self.is_open(&self.session.rules());
            self.asked.body = identify::classify_body(head, body, is_open, &shared.buffers).await?;
        }
        flights.start(self.asked.clone(), &shared.requests)
    }

    /// Asks the policy. Breaks with an answer where a 403 would not tell the client what to do.
    async fn decide(
        &mut self,
        flight: &Flight,
        head: &mut Parts,
        body: &mut Flow,
    ) -> Result<ControlFlow<Response<Flow>>, Stop> {
        let rules = self.session.rules();
        if let Some(response) = self.decide_upgrade(&rules)? {
            return Ok(ControlFlow::Break(response));
        }
        if !self.is_open(&rules) || self.has_models(&rules) {
            identify::remove_ambiguity(head, &self.asked)?;
        }
        let decided = rules.spec.policy.decide_request(&self.asked).enforce();
        let denial = decided.map(|permit| self.note_permit(&rules, permit)).err();
        drop(rules);
        let is_push =
            |git: &GitRequest| git.action == GitAction::Push && head.method == Method::POST;
        let Some(git) = GitRequest::of(&self.asked).filter(is_push) else {
            return denial.map_or(Ok(ControlFlow::Continue(())), |denial| Err(denial.into()));
        };
        let decided = push::decide(self.session, flight, git, denial.clone(), head, body).await;
        match decided.map_err(|stop| denial.map_or(stop, Stop::Denied))? {
            Some(refusal) => {
                self.event.verdict = Verdict::Denied;
                self.event.reason = Some("it pushes a ref that is not allowed".to_owned());
                Ok(ControlFlow::Break(refusal))
            }
            None => Ok(ControlFlow::Continue(())),
        }
    }

    fn decide_upgrade(&mut self, rules: &Rules) -> Result<Option<Response<Flow>>, Stop> {
        let policy::Request { destination, port, .. } = &self.asked;
        let as_plain_call = || policy::Request { method: "POST".to_owned(), ..self.asked.clone() };
        match &self.upgrade {
            Some(Upgrade::Other(protocol)) if !self.is_open(rules) => {
                let reader = rules.reader(destination, *port).unwrap_or("the policy".to_owned());
                let protocol = quoted(protocol);
                Err(Stop::Refused(format!(
                    "what follows an upgrade to {protocol} cannot be read, and {reader} applies here"
                )))
            }
            Some(Upgrade::WebSocket)
                if rules.metering(destination).is_some()
                    || (self.has_models(rules) && Endpoint::of(&as_plain_call()).is_some()) =>
            {
                // Codex takes this status as its cue to use plain requests, which can be read.
                self.event.verdict = self.relay.connection.verdict;
                self.event.reason = Some("calls to models cannot go over WebSocket".to_owned());
                let mut response = Response::new(Flow::default());
                *response.status_mut() = StatusCode::UPGRADE_REQUIRED;
                Ok(Some(response))
            }
            Some(Upgrade::Other(_) | Upgrade::WebSocket) | None => Ok(None),
        }
    }

    /// Keeps a model's provider from reaching what the session itself may not.
    async fn screen(
        &mut self,
        head: &mut Parts,
        body: &mut Flow,
    ) -> Result<Option<Question>, Stop> {
        if !self.has_models(&self.session.rules()) {
            return Ok(None);
        }
        let buffers = &self.relay.shared.buffers;
        let Some(screened) = models::screen(self.session, &self.asked, head, body, buffers).await?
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
            let may_be_named =
                rules.spec.policy.ceiling.as_ref().is_none_or(|it| it.allows_provider_tool(tool));
            self.event.remedy =
                may_be_named.then(|| rules.spell(&Widening::ProviderTool(tool.clone())));
        }
        self.event.removed_tools = screened.removed_tools.iter().map(ToString::to_string).collect();
        Ok(Some(screened.question))
    }

    /// Puts the session's secrets in, and keeps the guest's own credentials out.
    async fn authenticate(
        &mut self,
        flight: &Flight,
        head: &mut Parts,
        body: &mut Flow,
    ) -> Result<Authenticated, Stop> {
        let shared = &self.relay.shared;
        let rules = self.session.rules();
        let is_tls = matches!(self.relay.transport, Transport::Tls(_));
        let mut credentials = Credentials::new(&rules, &flight.request, is_tls);
        credentials.swap(head, body, &shared.buffers).await?;
        let _ = flight.secrets.set(credentials.used());

        let mut foreign = credentials.foreign(head);
        foreign.retain(|credential| !shared.issued.covers(&flight.request, credential));
        let decide = || rules.spec.policy.decide_foreign_credential(&flight.request).enforce();
        if let Some(credential) = foreign.first() {
            let explain = |denial: Denial| match denial {
                Denial::Limited { reason, widening } => {
                    let place = &credential.place;
                    let advice =
                        credentials.advice().map(|it| format!(". {it}")).unwrap_or_default();
                    let reason = format!(
                        "{place} holds a credential that is not granted to this session, and {reason}{advice}"
                    );
                    Denial::Limited { reason, widening }
                }
                Denial::Rule(_) | Denial::Unlisted(_) | Denial::Ceiling(_) => denial,
            };
            let permit = decide().map_err(explain)?;
            if let Some(denial) = permit.observed.clone() {
                self.note_permit(&rules, Permit { observed: Some(explain(denial)), ..permit });
            }
            let _ = flight.has_foreign_credential.set(());
        }
        // Clients send cookies unasked, so those are dropped and not refused.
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
            Stop::Failed(format!("the answer could not be searched for secrets: {error}"))
        })?;
        let cleaning =
            redactor.map(|redactor| Cleaning::prepare(Scrubber::new(redactor), is_aws, head));
        Ok(Authenticated { cleaning, searched_body })
    }

    async fn searchable_body(
        &self,
        uses_secret: bool,
        head: &mut Parts,
        body: &mut Flow,
    ) -> Result<Option<Bytes>, Stop> {
        let will_read = self.relay.shared.issued.will_read(&self.asked);
        if will_read && !uses_secret && !self.session.rules().spec.policy.grants.is_empty() {
            head.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        }
        let is_short = content_length(&head.headers).is_some_and(|it| it <= MAX_SEARCHED_BYTES);
        let is_held = body.size_hint().exact().is_some();
        if self.asked.body == Body::Absent || is_held || (is_short && (uses_secret || will_read)) {
            return body.peek_all(MAX_SEARCHED_BYTES).await;
        }
        Ok(None)
    }

    /// Reserves the most that a run's call to a model can cost.
    async fn meter(
        &self,
        question: Option<Question>,
        head: &mut Parts,
    ) -> Result<Option<Call>, Stop> {
        let rules = self.session.rules();
        let Some(run) = rules.metering(&self.asked.destination) else { return Ok(None) };
        let Relay { connection, shared, .. } = self.relay;
        Call::begin(&connection.session, &shared.metered_calls, run, &self.asked, question, head)
            .await
    }

    async fn forward(
        &mut self,
        flight: &Arc<Flight>,
        authenticated: &Authenticated,
        call: &mut Option<Call>,
        mut head: Parts,
        body: Flow,
    ) -> Result<Response<Flow>, Stop> {
        let Relay { connection, shared, transport, .. } = self.relay;
        // The guest decides how long its body takes, and the rules may have changed in that time.
        if flight.is_withdrawn(&self.session.rules()) {
            return Err(Stop::cut_by_policy());
        }
        self.event.secrets = flight.secrets.get().cloned().unwrap_or_default();
        let guest_upgrade =
            head.extensions.remove::<OnUpgrade>().filter(|_| self.upgrade.is_some());
        let request = Request::from_parts(head, body.keeping(flight.clone()));
        let send = transport.send(&shared.pool, connection, flight, request);
        let sent = match call {
            Some(call) => call.send(send).await,
            None => send.await,
        };
        let mut response = sent.inspect_err(|stop| self.relay.note(stop))?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let unasked = || Stop::Broken("it switched protocols unasked".to_owned());
            let cleaning = authenticated.cleaning.as_ref();
            *lock(&self.relay.upgrade) = Some(relay::Upgrade {
                guest: guest_upgrade.ok_or_else(unasked)?,
                origin: hyper::upgrade::on(&mut response),
                scrubber: cleaning.map(|cleaning| cleaning.scrubber.clone().for_websocket()),
                flight: flight.clone(),
            });
        }
        Ok(response.map(Flow::from))
    }

    /// Takes the secrets out of the answer. The meter reads it first, and then what it issues is noted.
    async fn scrub(
        &self,
        Authenticated { cleaning, searched_body }: Authenticated,
        call: Option<Call>,
        mut response: Response<Flow>,
    ) -> Result<Response<Flow>, Stop> {
        if let Some(cleaning) = &cleaning {
            response = cleaning.inflate(response)?;
        }
        if let Some(call) = call {
            response = response.map(|body| body.filtered(call));
        }
        if let Some(cleaning) = cleaning {
            response = cleaning.scrub(response).await?;
        }
        let rules = self.session.rules();
        let issued = &self.relay.shared.issued;
        if !self.is_open(&rules) {
            issued.note_challenge(&self.asked, &response);
        }
        let used_secret = !self.event.secrets.is_empty();
        let asking = searched_body.and_then(|body| Asking::new(&self.asked, &body, used_secret));
        if let Some(asking) = asking {
            issued.learn(&rules.spec.policy, &asking, &mut response).await?;
        }
        Ok(response)
    }

    fn note_permit(&mut self, rules: &Rules, Permit { verdict, rule, observed }: Permit) {
        self.event.verdict = verdict;
        self.event.rule = rule;
        self.event.reason = observed.as_ref().and_then(Denial::reason);
        self.event.remedy = observed.and_then(|it| it.widening()).map(|it| rules.spell(&it));
    }

    fn refuse(&mut self, stop: &Stop, form: Form) -> Response<Flow> {
        let rules = self.session.rules();
        let event = &mut self.event;
        (event.verdict, event.rule, event.reason) =
            stop.for_event(event.verdict, event.rule.take());
        event.remedy = rules.remedy(stop, &self.asked.destination, self.asked.port);
        refusal::explain(&rules, &self.asked, stop, event.remedy.as_deref(), form)
    }

    fn is_open(&self, rules: &Rules) -> bool {
        rules.is_open(&self.asked.destination, self.asked.port)
    }

    fn has_models(&self, rules: &Rules) -> bool {
        rules.has_models(&self.asked.destination, self.asked.port)
    }
}

/// The last stage, which also happens if the guest leaves before there is an answer.
impl Drop for Exchange<'_> {
    fn drop(&mut self) {
        self.session.spool.record_at(self.session.id, self.time, Detail::Http(self.event.clone()));
    }
}
