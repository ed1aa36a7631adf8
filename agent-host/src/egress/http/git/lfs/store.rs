//! The proxy's own requests to a forge's object store. Each request has an event of its own.

use std::sync::{Arc, OnceLock};

use http::{HeaderValue, Request, Response, header};
use paddock_protocol::{
    event::{Detail, Http},
    policy::{self, Body, Verdict},
};
use paddock_text::redact::redacted;
use url::{Position, Url};

use super::LfsCall;
use crate::{
    egress::{
        connection::Connection,
        error::ProxyError,
        http::{body::ProxyBody, lfs_links::Link, origin::Transport},
    },
    lock,
};

const MAX_REDIRECTS: usize = 5;
const RESPONSE_HEADERS: &[&str] =
    &["content-encoding", "content-length", "content-type", "retry-after"];

pub fn redirection(from: &Url, response: &Response<ProxyBody>) -> Option<Url> {
    let location = response.headers().get(header::LOCATION)?.to_str().ok()?;
    from.join(location).ok().filter(|_| response.status().is_redirection())
}

pub async fn download(
    call: &LfsCall<'_>,
    mut link: Link,
) -> Result<Response<ProxyBody>, ProxyError> {
    for _ in 0..=MAX_REDIRECTS {
        let response = send(call, &link, ProxyBody::default()).await?;
        match redirection(&link.url, &response) {
            Some(url) if url.origin() == link.url.origin() => link.url = url,
            Some(url) => link = Link::download(url),
            None => return Ok(for_guest(response)),
        }
    }
    Err(ProxyError::Failed(format!("its LFS store redirected more than {MAX_REDIRECTS} times")))
}

/// The guest learns nothing of the store's addresses.
pub fn for_guest(response: Response<ProxyBody>) -> Response<ProxyBody> {
    let (mut head, body) = response.into_parts();
    let kept = head.headers.iter().filter(|(name, _)| RESPONSE_HEADERS.contains(&name.as_str()));
    head.headers = kept.map(|(name, value)| (name.clone(), value.clone())).collect();
    Response::from_parts(head, body)
}

pub async fn send(
    call: &LfsCall<'_>,
    link: &Link,
    body: ProxyBody,
) -> Result<Response<ProxyBody>, ProxyError> {
    let target = policy::Request::to_url(link.method.as_str(), &link.url, Body::Absent);
    let target = target.ok_or_else(malformed)?;
    let session = &call.relay.connection.session;
    session.admit_events(1).await;
    let sent = exchange(call, link, &target, body).await;
    let allowed = (Verdict::Allowed, Some(call.rule.clone()), None);
    let (verdict, rule, reason) = match &sent {
        Ok(_) => allowed,
        Err(error) => error.for_event(allowed.0, allowed.1),
    };
    session.record(Detail::Http(Http {
        destination: target.destination.to_string(),
        port: target.port,
        method: target.method,
        path: redacted(&target.path, None),
        status: sent.as_ref().ok().map(|response| response.status().as_u16()),
        verdict,
        rule,
        reason,
        remedy: None,
        secrets: Vec::new(),
        removed_tools: Vec::new(),
        model: None,
    }));
    sent.map_err(|error| {
        let why = format!("its LFS files are kept at {}, where {error}", target.destination);
        if error.is_refusal() { ProxyError::Refused(why) } else { ProxyError::Failed(why) }
    })
}

async fn exchange(
    call: &LfsCall<'_>,
    link: &Link,
    target: &policy::Request,
    body: ProxyBody,
) -> Result<Response<ProxyBody>, ProxyError> {
    let session = &call.relay.connection.session;
    *lock(&call.in_flight.lfs_store) = Some((target.destination.clone(), target.port));
    session.rules().spec.policy.decide_lfs_store(&target.destination, target.port).enforce()?;
    let transport = match link.url.scheme() {
        "https" => Transport::tls(None),
        "http" => Transport::plain(None),
        _ => return Err(malformed()),
    };
    let connection = Connection {
        session: session.clone(),
        destination: target.destination.clone(),
        port: target.port,
        verdict: Verdict::Allowed,
        rule: Some(call.rule.clone()),
        dialled: OnceLock::new(),
        totals: Arc::default(),
        socket: Default::default(),
        approval: OnceLock::new(),
        approved_at: tokio::sync::SetOnce::new(),
    };
    let host = HeaderValue::from_str(&link.url[Position::BeforeHost..Position::AfterPort]);
    let mut request = Request::new(body.with_guard(call.in_flight.clone()));
    *request.method_mut() = link.method.clone();
    *request.uri_mut() =
        link.url[Position::BeforePath..Position::AfterQuery].parse().map_err(|_| malformed())?;
    *request.headers_mut() = link.headers.clone();
    request.headers_mut().insert(header::HOST, host.map_err(|_| malformed())?);
    request.headers_mut().insert(header::USER_AGENT, HeaderValue::from_static("git-lfs (Paddock)"));
    let pool = &call.relay.shared.pool;
    let response = transport.send(pool, &connection, &call.in_flight, request).await?;
    Ok(response.map(|body| ProxyBody::from(body).with_guard(call.in_flight.clone())))
}

fn malformed() -> ProxyError {
    ProxyError::Failed("the forge's link to an LFS file is not a web address".to_owned())
}
