//! The first stage: works out what a request asks for, and makes sure that a server will agree.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderValue, Method, Version, header, request::Parts, uri::Authority};
use hyper::body::Body as _;
use paddock_protocol::policy::{self, Body, path};
use serde::{Deserialize, de::IgnoredAny};
use tokio::sync::Semaphore;

use super::{
    body::ProxyBody,
    head::{content_length, header_text, set_target},
    secrets::issued,
};
use crate::egress::{connection::Connection, error::ProxyError};

/// Frameworks obey these headers over the request line, which is what a rule was matched on.
const OVERRIDES: &[&str] = &[
    "x-http-method-override",
    "x-http-method",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
];
/// Git LFS asks for 100 objects at a time, in about 10 KB.
const MAX_BATCH_BYTES: usize = 1 << 20;
const MAX_TOKEN_FORM_BYTES: usize = 4096;

#[derive(Clone, Debug, PartialEq)]
pub enum Upgrade {
    WebSocket,
    /// Such as the raw stream of `docker attach`, or the SPDY of `kubectl exec`.
    Other(String),
}

impl Upgrade {
    pub fn protocol(&self) -> &str {
        match self {
            Self::WebSocket => "websocket",
            Self::Other(protocol) => protocol,
        }
    }
}

/// What the request line says. The body counts as data until [`classify_body`] has looked.
pub fn request_line(connection: &Connection, head: &Parts) -> policy::Request {
    policy::Request {
        destination: connection.destination.clone(),
        port: connection.port,
        method: head.method.as_str().chars().take(32).collect(),
        path: head.uri.path().to_owned(),
        query: head.uri.query().map(str::to_owned),
        body: Body::Data,
    }
}

/// Leaves the request with one name, in `Host`.
pub fn check_names(connection: &Connection, head: &mut Parts) -> Result<(), ProxyError> {
    if head.method == Method::CONNECT {
        return Err(ProxyError::Refused("CONNECT would tunnel to another destination".into()));
    }
    let hosts: Vec<_> = head.headers.get_all(header::HOST).iter().collect();
    let host = match hosts[..] {
        [host] => Authority::try_from(host.as_bytes()).ok(),
        [] if head.version == Version::HTTP_2 => head.uri.authority().cloned(),
        [] if head.version == Version::HTTP_10 => connection.destination.to_string().parse().ok(),
        _ => None,
    };
    let host = host.ok_or_else(|| ProxyError::Refused("the request has no single Host".into()))?;
    // A server obeys an absolute address in the request line over the header.
    for authority in [Some(&host), head.uri.authority()].into_iter().flatten() {
        let has_user = authority.as_str().contains('@');
        connection
            .check_name("HTTP", if has_user { authority.as_str() } else { authority.host() })?;
    }
    if let Ok(host) = HeaderValue::from_str(host.as_str()) {
        head.headers.insert(header::HOST, host);
    }
    if head.uri.authority().is_some() {
        head.uri = head.uri.path_and_query().cloned().map(Into::into).unwrap_or_default();
    }
    Ok(())
}

/// An offer of HTTP/2 or TLS is dropped, as any server may do: the new protocol would carry further
/// names where the proxy does not look.
pub fn upgrade(head: &mut Parts) -> Option<Upgrade> {
    let offer = header_text(&head.headers, header::UPGRADE);
    let is_http =
        |protocol: &str| ["h2", "http", "tls"].iter().any(|name| protocol.trim().starts_with(name));
    if offer.is_empty() || offer.split(',').any(is_http) {
        head.headers.remove(header::UPGRADE);
        return None;
    }
    let is_websocket = offer == "websocket" && head.method == Method::GET;
    Some(if is_websocket { Upgrade::WebSocket } else { Upgrade::Other(offer) })
}

/// Keeps a guest that has come by a token, and that may reach a Paddock server, from answering a question there.
pub fn refuse_own_approval(request: &policy::Request) -> Result<(), ProxyError> {
    let is_answer = |[_, segments]: [path::Segments; 2]| match &segments[..] {
        [.., version, approvals, id, verb] => {
            [&version[..], approvals] == [&b"v1"[..], b"approvals"]
                && [&b"approve"[..], b"refuse"].contains(&&verb[..])
                && uuid::Uuid::try_parse_ascii(id).is_ok()
        }
        _ => false,
    };
    // Paddock's router matches these words only as they are written.
    let is_candidate = request.method == "POST" && request.path.contains("/approvals/");
    match is_candidate && path::readings(&request.path).is_some_and(is_answer) {
        true => Err(ProxyError::Refused("only a person answers a request for approval".to_owned())),
        false => Ok(()),
    }
}

/// Leaves a server only one way to read the request. Used where requests are decided one by one.
pub fn remove_ambiguity(head: &mut Parts) -> Result<(), ProxyError> {
    OVERRIDES.iter().for_each(|name| drop(head.headers.remove(*name)));
    let target = head.uri.clone();
    set_target(head, &path::resolve(target.path()), target.query())
}

/// Reads as much of the body as it takes to tell whether the body could carry data out.
pub async fn classify_body(
    head: &Parts,
    body: &mut ProxyBody,
    is_open: bool,
    buffers: &Arc<Semaphore>,
) -> Result<Body, ProxyError> {
    // Some clients say only after the head that a GET has no body.
    if !is_open
        && !body.is_end_stream()
        && [Method::GET, Method::HEAD].contains(&head.method)
        && content_length(&head.headers).unwrap_or(0) == 0
        && body.peek_all(0).await?.is_some()
    {
        *body = ProxyBody::default();
    }
    if head.method != Method::POST {
        return Ok(if body.is_end_stream() { Body::Absent } else { Body::Data });
    }
    let path = head.uri.path();
    let content_type = header_text(&head.headers, header::CONTENT_TYPE);
    // Another API at the same path could take its fields from the query.
    let has_query = head.uri.query().is_some();
    let is_query = if path.ends_with("/git-upload-pack") {
        !has_query && content_type == "application/x-git-upload-pack-request"
    } else if path.ends_with("/info/lfs/objects/batch") && !has_query {
        let batch = peek(head, body, MAX_BATCH_BYTES, buffers).await?;
        batch.is_some_and(|batch| serde_json::from_slice::<LfsDownload>(&batch).is_ok())
    } else if issued::is_token_path(path)
        && issued::holds_no_login(head.uri.query().unwrap_or_default())
    {
        let form = peek(head, body, MAX_TOKEN_FORM_BYTES, buffers).await?;
        form.is_some_and(|form| str::from_utf8(&form).is_ok_and(issued::holds_no_login))
    } else {
        false
    };
    Ok(match (is_query, body.is_end_stream()) {
        (true, _) => Body::Query,
        (false, true) => Body::Absent,
        (false, false) => Body::Data,
    })
}

/// `None` if the body is longer than `limit`.
async fn peek(
    head: &Parts,
    body: &mut ProxyBody,
    limit: usize,
    buffers: &Arc<Semaphore>,
) -> Result<Option<Bytes>, ProxyError> {
    body.reserve_buffer(content_length(&head.headers).unwrap_or(limit).min(limit), buffers).await?;
    body.peek_all(limit).await
}

/// Any other key is refused, since another API at that path might act on the key.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct LfsDownload {
    #[serde(rename = "operation")]
    _operation: Download,
    #[serde(rename = "objects")]
    _objects: IgnoredAny,
    #[serde(rename = "transfers")]
    _transfers: Option<IgnoredAny>,
    #[serde(rename = "ref")]
    _ref: Option<IgnoredAny>,
    #[serde(rename = "hash_algo")]
    _hash_algo: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Download {
    Download,
}
