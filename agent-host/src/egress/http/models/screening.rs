//! Holds a request to a model to the session's policy.

use std::{io::Read, sync::Arc};

use bytes::Bytes;
use flate2::read::MultiGzDecoder;
use http::{HeaderMap, header, request::Parts};
use paddock_protocol::{
    policy::{Body, Denial, Endpoint, Permit, Policy, ProviderTool, Request, Widening},
    text::quoted,
};
use tokio::{sync::Semaphore, task::block_in_place};
use url::Url;

use super::{
    inspect::{self, Address},
    request::ModelRequest,
};
use crate::egress::{
    error::ProxyError,
    http::{
        body::ProxyBody,
        head::{content_length, header_text},
    },
    memory,
    session::Session,
};

/// As much as the providers take.
const MAX_REQUEST_BYTES: usize = 32 << 20;

pub struct Screened {
    pub model_request: ModelRequest,
    pub removed_tools: Vec<ProviderTool>,
    /// A permit for each address that the provider will fetch.
    pub permits: Vec<Permit>,
}

/// `None` for a request that asks nothing of a model.
pub async fn screen(
    session: &Session,
    request: &Request,
    head: &mut Parts,
    body: &mut ProxyBody,
    buffers: &Arc<Semaphore>,
) -> Result<Option<Screened>, ProxyError> {
    let Some(endpoint) = Endpoint::of(request).filter(|_| request.body != Body::Absent) else {
        return Ok(None);
    };
    let bytes = buffer_uncompressed(head, body, buffers).await?;
    let rules = session.rules();
    let policy = &rules.spec.policy;
    let unreadable = |fault: String| {
        let fault: String = fault.chars().take(200).collect();
        ProxyError::Refused(format!(
            "a request to a model must be read, and this one cannot be: {fault}"
        ))
    };
    let read = if rules.has_price(&request.destination) {
        ModelRequest::read
    } else {
        ModelRequest::read_without_terms
    };
    let reading = |headers: &HeaderMap, bytes: Bytes| {
        let endpoint = endpoint.clone();
        let destination = request.destination.clone();
        let headers = headers.clone();
        move || read(endpoint, &destination, &headers, bytes)
    };
    // A long conversation takes as long to read for its cost as to inspect.
    let (inspection, model_request) = memory::side_by_side(
        || inspect::read(&bytes, &|tool| policy.allows_provider_tool(tool)),
        reading(&head.headers, bytes.clone()),
    );
    let mut inspection = inspection.map_err(unreadable)?;
    let mut model_request = model_request.map_err(|error| unreadable(error.to_string()))?;
    if let Some(rewritten) = inspection.rewritten.take().map(Bytes::from) {
        body.replace(&mut head.headers, rewritten.clone());
        model_request = block_in_place(reading(&head.headers, rewritten));
    }
    let model_request = model_request.with_tools(&inspection);

    if let Some(tool) =
        model_request.built_in_tool().filter(|tool| !policy.allows_provider_tool(tool))
    {
        let reason = "that model searches the web by itself".to_owned();
        return Err(Denial::Limited { reason, widening: Some(Widening::ProviderTool(tool)) }.into());
    }
    let permits = inspection.addresses.iter().map(|address| decide(policy, address));
    let permits = permits.collect::<Result<_, _>>()?;
    Ok(Some(Screened {
        model_request,
        removed_tools: inspection.removed_tools.into_iter().collect(),
        permits,
    }))
}

/// Recognises a call that is only to be counted, and that no policy screens. Any other request passes as
/// it is, since the destination may be no model's server at all.
pub async fn recognise(
    request: &Request,
    head: &Parts,
    body: &mut ProxyBody,
    buffers: &Arc<Semaphore>,
) -> Result<Option<ModelRequest>, ProxyError> {
    let is_held = content_length(&head.headers).is_some_and(|length| length <= MAX_REQUEST_BYTES);
    let Some(endpoint) = Endpoint::of(request).filter(|_| is_held && request.body != Body::Absent)
    else {
        return Ok(None);
    };
    let bytes = body.buffer_all(&head.headers, MAX_REQUEST_BYTES, buffers).await?;
    let read = || {
        let inspection = inspect::read(&bytes, &|_| true).ok()?;
        Some(
            ModelRequest::read(endpoint, &request.destination, &head.headers, bytes)
                .with_tools(&inspection),
        )
    };
    Ok(block_in_place(read).filter(|read| read.model.is_some() && read.terms.is_ok()))
}

async fn buffer_uncompressed(
    head: &mut Parts,
    body: &mut ProxyBody,
    buffers: &Arc<Semaphore>,
) -> Result<Bytes, ProxyError> {
    let coding = header_text(&head.headers, header::CONTENT_ENCODING);
    if ["", "identity"].contains(&coding.as_str()) {
        return body.buffer_all(&head.headers, MAX_REQUEST_BYTES, buffers).await;
    }
    // With no length stated, there is room for the most that the body can grow to.
    head.headers.remove(header::CONTENT_LENGTH);
    let compressed = body.buffer_all(&head.headers, MAX_REQUEST_BYTES, buffers).await?;
    let inflate = || {
        let decoder: Box<dyn Read> = match coding.as_str() {
            "gzip" => Box::new(MultiGzDecoder::new(&compressed[..])),
            "zstd" => Box::new(zstd::Decoder::with_buffer(&compressed[..]).ok()?),
            _ => return None,
        };
        let mut bytes = Vec::new();
        decoder.take(MAX_REQUEST_BYTES as u64 + 1).read_to_end(&mut bytes).ok()?;
        (bytes.len() <= MAX_REQUEST_BYTES).then(|| Bytes::from(bytes))
    };
    let bytes = block_in_place(inflate).ok_or_else(|| {
        ProxyError::Refused(
            "a request to a model is at most 32 MiB, plain or in gzip or zstd".to_owned(),
        )
    })?;
    head.headers.remove(header::CONTENT_ENCODING);
    body.replace(&mut head.headers, bytes.clone());
    Ok(bytes)
}

/// The provider may do what the session could have done itself.
fn decide(policy: &Policy, address: &Address) -> Result<Permit, Denial> {
    let (text, method, body) = match address {
        Address::Download(text) => (text, "GET", Body::Absent),
        Address::Server(text) => (text, "POST", Body::Data),
    };
    let request = parse(text).and_then(|url| Request::to_url(method, &url, body));
    let about = |denial: Denial| Denial::Limited {
        reason: format!(
            "the provider would fetch {}, and {denial}",
            quoted(text.split('?').next().unwrap_or(text))
        ),
        widening: match denial {
            Denial::Unlisted(_) => request.as_ref().and_then(Widening::for_request),
            Denial::Blocked(_) | Denial::Rule(_) | Denial::Limited { .. } | Denial::Ceiling(_) => {
                denial.widening()
            }
        },
    };
    let unreadable =
        || Denial::Limited { reason: "that is no plain web address".to_owned(), widening: None };
    let request = request.as_ref().ok_or_else(|| about(unreadable()))?;
    let permit = policy.decide_request(request).enforce().map_err(about)?;
    // A server's entry can hold a login, in more places than are worth searching.
    if body == Body::Data {
        policy.decide_foreign_credential(request).enforce().map_err(about)?;
    }
    Ok(Permit { observed: permit.observed.map(about), ..permit })
}

/// Parsers disagree on which host a URL with a login, a backslash or a space names.
fn parse(text: &str) -> Option<Url> {
    let (scheme, rest) = text.split_once("://")?;
    let authority = rest.split(['/', '?', '#']).next()?;
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || ".-_:".contains(letter);
    let is_web = ["http", "https"].iter().any(|web| web.eq_ignore_ascii_case(scheme));
    (is_web && !authority.is_empty() && authority.chars().all(is_plain))
        .then(|| Url::parse(text).ok())?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_passes_only_if_every_parser_would_find_an_allowed_host() {
        let policy = Policy { allow: vec!["yes.test".parse().unwrap()], ..Policy::default() };
        let passes = |text: &str| decide(&policy, &Address::Download(text.to_owned())).is_ok();
        assert!(passes("HTTPS://Yes.test/a@b?c"));
        for text in [
            "https://no.test/",
            "https://yes.test:8443/",
            "https://yes.test\\@no.test/",
            "https://yes.test@no.test/",
            "https:///yes.test",
            "gs://yes.test/",
            "yes.test",
        ] {
            assert!(!passes(text), "{text}");
        }
    }
}
