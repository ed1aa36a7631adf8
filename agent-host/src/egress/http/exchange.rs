//! One request: decided, given its secrets, sent, and answered without them.

use std::sync::{Arc, OnceLock};

use chrono::{DateTime, Utc};
use http::{
    HeaderValue, Method, Request, Response, StatusCode, header, request::Parts, uri::Authority,
};
use hyper::body::Incoming;
use paddock_protocol::{
    event::{Detail, Git, Http},
    policy::{self, GitRequest, Verdict, path},
    redact::redacted,
};
use tokio::sync::OwnedSemaphorePermit;

use super::{
    MAX_REQUESTS, Relay, Transport, Upgrade,
    body::Flow,
    credentials::Credentials,
    git::{self, Push},
    models::Call,
    refusal,
    scrub::Scrubber,
};
use crate::{
    egress::{rules::Rules, session::Session, stop::Stop},
    lock,
};

/// Frameworks obey these over the request line, which is what a rule was matched on.
const OVERRIDES: &[&str] = &[
    "x-http-method-override",
    "x-http-method",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
];

/// A request for as long as any of it is still moving.
pub struct Flight {
    request: policy::Request,
    secrets: OnceLock<Vec<String>>,
    refs: OnceLock<Vec<String>>,
    _place: OwnedSemaphorePermit,
}

impl Flight {
    pub(in crate::egress) fn is_withdrawn(&self, rules: &Rules) -> bool {
        let (policy, request) = (&rules.spec.policy, &self.request);
        let ruling = policy.decide_request(request);
        let is_granted = |name: &String| {
            rules.bindings(&request.destination, request.port).any(|binding| binding.name == *name)
        };
        let is_refused = |name: &String| {
            ruling
                .git
                .as_ref()
                .is_some_and(|git| policy.decide_ref(request, git, name) == Verdict::Denied)
        };
        ruling.verdict == Verdict::Denied
            || !self.secrets.get().into_iter().flatten().all(is_granted)
            || self.refs.get().into_iter().flatten().any(is_refused)
    }
}

/// The request's event, which is recorded also if the guest leaves before there is an answer.
struct Record {
    session: Arc<Session>,
    time: DateTime<Utc>,
    event: Http,
}

impl Drop for Record {
    fn drop(&mut self) {
        self.session.spool.record_at(self.session.id, self.time, Detail::Http(self.event.clone()));
    }
}

pub(super) async fn answer(relay: Arc<Relay>, request: Request<Incoming>) -> Response<Flow> {
    let connection = &relay.connection;
    connection.session.pace.take(1).await;
    let asked = policy::Request {
        destination: connection.destination.clone(),
        port: connection.port,
        method: request.method().as_str().chars().take(32).collect(),
        path: request.uri().path().to_owned(),
        query: request.uri().query().map(str::to_owned),
    };
    let event = Http {
        destination: asked.destination.to_string(),
        port: asked.port,
        method: asked.method.clone(),
        path: redacted(&asked.path, asked.query.as_deref()),
        status: None,
        verdict: Verdict::Denied,
        rule: None,
        reason: None,
        secrets: Vec::new(),
    };
    let mut record = Record { session: connection.session.clone(), time: Utc::now(), event };
    let (head, body) = request.into_parts();
    let (version, mut body) = (head.version, Flow::from(body));
    let response = match forward(&relay, &asked, head, &mut body, &mut record.event).await {
        Ok(response) => response,
        Err(stop) => {
            if matches!(stop, Stop::Denied | Stop::Refused(_)) {
                record.event.verdict = Verdict::Denied;
            }
            record.event.reason = (!matches!(stop, Stop::Denied)).then(|| stop.to_string());
            body.discard_some().await;
            refusal::explain(&connection.session.rules().spec, &asked, &stop, version)
        }
    };
    record.event.status = Some(response.status().as_u16());
    response
}

async fn forward(
    relay: &Relay,
    asked: &policy::Request,
    mut head: Parts,
    body: &mut Flow,
    event: &mut Http,
) -> Result<Response<Flow>, Stop> {
    let session = &relay.connection.session;
    if let Transport::Refusing(stop) = &relay.transport {
        return Err(stop.clone());
    }
    check_names(relay, &head).inspect_err(|stop| drop(relay.stop.set(stop.clone())))?;
    let flight = take_off(relay, asked)?;

    // Read after the flight is listed, so that any later change finds it.
    let rules = session.rules();
    let policy = &rules.spec.policy;
    let ruling = policy.decide_request(asked);
    (event.verdict, event.rule) = (ruling.verdict, ruling.rule);
    if ruling.verdict == Verdict::Denied {
        return Err(Stop::Denied);
    }
    let metering = rules.metering(&asked.destination);
    if policy.restricts(&asked.destination) || metering.is_some() {
        OVERRIDES.iter().for_each(|name| drop(head.headers.remove(*name)));
        set_target(&mut head, &path::resolve(&asked.path), asked.query.as_deref())?;
    }
    let is_websocket = keep_only_websocket_upgrade(&mut head);
    if is_websocket && metering.is_some() {
        // Codex takes this status as its cue to use plain requests, which can be metered.
        event.reason = Some("a run's calls to models cannot go over WebSocket".to_owned());
        let mut response = Response::new(Flow::default());
        *response.status_mut() = StatusCode::UPGRADE_REQUIRED;
        return Ok(response);
    }
    let guest_upgrade = head.extensions.remove::<hyper::upgrade::OnUpgrade>();
    let is_tls = matches!(relay.transport, Transport::Tls);
    let mut credentials = Credentials::new(&rules, asked, is_tls);
    credentials.swap(&mut head, body, &relay.connection.http.buffers).await?;
    if let Some(foreign) = credentials.foreign(&head).filter(|_| !policy.foreign_credentials) {
        match policy.on_foreign_credentials() {
            Verdict::Denied => return Err(Stop::Refused(foreign)),
            verdict => (event.verdict, event.reason) = (verdict, Some(foreign)),
        }
    }
    let _ = flight.secrets.set(credentials.used());
    if let Some(git) =
        GitRequest::of(asked).filter(|git| git.is_push && head.method == Method::POST)
    {
        let push = git::read_push(&head, body).await?;
        let _ = flight.refs.set(push.updates.iter().map(|update| update.name.clone()).collect());
        if let Some(refusal) = decide_push(session, asked, &git, &push, event).await {
            body.discard_all().await;
            return Ok(refusal);
        }
    }

    let mut call = match metering {
        Some(run) => {
            Call::begin(session, &relay.connection.http, run, asked, &mut head, body).await?
        }
        None => None,
    };
    // The guest decides how long its body takes, and the rules may have changed in that time.
    if flight.is_withdrawn(&session.rules()) {
        return Err(Stop::Denied);
    }
    event.secrets = credentials.used();
    let scrubber = credentials.into_scrubber(&mut head);
    drop(rules);

    let (is_head, request) =
        (head.method == Method::HEAD, Request::from_parts(head, body.take().during(&flight)));
    let send = relay.transport.send(relay, request, is_websocket);
    let mut response = match &mut call {
        Some(call) => call.send(send).await?,
        None => send.await?,
    };
    if let (StatusCode::SWITCHING_PROTOCOLS, Some(guest)) =
        (response.status(), guest_upgrade.filter(|_| is_websocket))
    {
        let (origin, scrubber) =
            (hyper::upgrade::on(&mut response), scrubber.clone().map(Scrubber::for_websocket));
        *lock(&relay.upgrade) = Some(Upgrade { guest, origin, scrubber, _flight: flight.clone() });
    }
    let response = response.map(|body| Flow::from(body).during(&flight).metered(call));
    match scrubber {
        Some(scrubber) => scrubber.clean_response(response, is_head).await,
        None => Ok(response),
    }
}

fn check_names(relay: &Relay, head: &Parts) -> Result<(), Stop> {
    if head.method == Method::CONNECT {
        return Err(Stop::Refused("CONNECT would tunnel to another destination".into()));
    }
    let hosts: Vec<_> = head.headers.get_all(header::HOST).iter().collect();
    let host = match hosts[..] {
        [host] => Authority::try_from(host.as_bytes()).ok(),
        [] if head.version == http::Version::HTTP_2 => head.uri.authority().cloned(),
        _ => None,
    };
    let host = host.ok_or_else(|| Stop::Refused("the request has no single Host".into()))?;
    // A server obeys an absolute address in the request line over the header.
    for authority in [Some(&host), head.uri.authority()].into_iter().flatten() {
        let has_user = authority.as_str().contains('@');
        relay
            .connection
            .check_name("HTTP", if has_user { authority.as_str() } else { authority.host() })?;
    }
    Ok(())
}

fn take_off(relay: &Relay, asked: &policy::Request) -> Result<Arc<Flight>, Stop> {
    let session = &relay.connection.session;
    if !session.spool.has_room() {
        return Err(Stop::Refused("the host has no room to record it".to_owned()));
    }
    let busy =
        |_| Stop::Refused(format!("the session already has {MAX_REQUESTS} requests under way"));
    let _place = relay.connection.http.requests.clone().try_acquire_owned().map_err(busy)?;
    let flight = Arc::new(Flight {
        request: asked.clone(),
        secrets: OnceLock::new(),
        refs: OnceLock::new(),
        _place,
    });
    let mut flights = lock(&relay.flights);
    flights.retain(|flight| flight.strong_count() > 0);
    flights.push(Arc::downgrade(&flight));
    Ok(flight)
}

pub fn set_target(head: &mut Parts, path: &str, query: Option<&str>) -> Result<(), Stop> {
    let target = query.map_or_else(|| path.to_owned(), |query| format!("{path}?{query}"));
    head.uri =
        target.try_into().map_err(|_| Stop::Refused("the request's path is malformed".into()))?;
    Ok(())
}

/// HTTP/2 would carry further host names where we do not look. WebSocket cannot.
fn keep_only_websocket_upgrade(head: &mut Parts) -> bool {
    let is_websocket =
        |protocol: &HeaderValue| protocol.as_bytes().eq_ignore_ascii_case(b"websocket");
    let protocols = head.headers.get_all(header::UPGRADE);
    if head.method != Method::GET || !protocols.iter().all(is_websocket) {
        head.headers.remove(header::UPGRADE);
    }
    head.headers.contains_key(header::UPGRADE)
}

/// Records each ref. One that is not allowed refuses the whole push, and the answer says so.
async fn decide_push(
    session: &Session,
    asked: &policy::Request,
    git: &GitRequest,
    push: &Push,
    event: &mut Http,
) -> Option<Response<Flow>> {
    session.pace.take(push.updates.len()).await;
    let rules = session.rules();
    let policy = &rules.spec.policy;
    let verdicts: Vec<Verdict> =
        push.updates.iter().map(|update| policy.decide_ref(asked, git, &update.name)).collect();
    let is_refused = verdicts.contains(&Verdict::Denied);
    let host = policy::Rule::for_connection(&event.destination, asked.port)
        .map(|rule| rule.to_string())
        .unwrap_or_default();
    for (update, verdict) in push.updates.iter().zip(&verdicts) {
        let (name, old, new) = (update.name.clone(), update.old.clone(), update.new.clone());
        let verdict = if is_refused { Verdict::Denied } else { *verdict };
        session.record(Detail::Git(Git {
            repo: format!("{host}/{}", git.path),
            name,
            old,
            new,
            verdict,
        }));
    }
    is_refused.then(|| {
        (event.verdict, event.reason) =
            (Verdict::Denied, Some("it pushes a ref that is not allowed".to_owned()));
        let allowed: Vec<&str> = {
            let refusing = policy.ceiling.as_deref().filter(|ceiling| {
                push.updates
                    .iter()
                    .any(|update| ceiling.decide_ref(asked, git, &update.name) == Verdict::Denied)
            });
            refusing.unwrap_or(policy).pushable(asked, git).take(10).collect()
        };
        git::refuse(
            push,
            &verdicts,
            &format!("paddock: this session may push only to {}", allowed.join(", ")),
        )
    })
}
