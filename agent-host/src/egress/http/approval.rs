//! The stage at which a request waits for a person, and what that person is shown of the request's body.

use std::sync::atomic::Ordering::SeqCst;

use http::{header, request::Parts};
use paddock_protocol::policy::{BodySummary, Decision, Permit, Subject};
use sha2::{Digest, Sha256};

use super::{body::ProxyBody, in_flight::InFlight, relay::Relay};
use crate::egress::error::ProxyError;

/// A yes is for one body, so the body is held whole.
const MAX_BODY_BYTES: usize = 8 << 20;
const SHOWN_BODY_BYTES: usize = 16 * 1024;
/// As JSON. What is too long to show is not asked about.
const MAX_SUBJECT_BYTES: usize = 128 * 1024;

/// Enforces the decision on a request, after asking a person if the decision calls for that.
pub async fn settle(
    relay: &Relay,
    in_flight: &InFlight,
    decision: Decision,
    subject: impl FnOnce() -> Subject,
) -> Result<Permit, ProxyError> {
    let session = &relay.connection.session;
    let Decision::Ask(_) = decision else {
        let permit = decision.enforce()?;
        session.questions.note_allowed(&session.rules(), subject);
        return Ok(permit);
    };
    let _ = in_flight.was_asked.set(());
    let subject = subject();
    if !serde_json::to_vec(&subject).is_ok_and(|json| json.len() <= MAX_SUBJECT_BYTES) {
        return Err(too_long_to_show());
    }
    in_flight.is_held.store(true, SeqCst);
    let permit = relay.connection.ask(subject, false).await?;
    in_flight.is_held.store(false, SeqCst);
    Ok(permit)
}

pub fn too_long_to_show() -> ProxyError {
    let kib = MAX_SUBJECT_BYTES / 1024;
    ProxyError::Refused(format!(
        "it needs a person's approval, and a person is shown at most {kib} KiB"
    ))
}

/// `None` for a request that has no body.
pub async fn summarise_body(
    relay: &Relay,
    head: &Parts,
    body: &mut ProxyBody,
) -> Result<Option<BodySummary>, ProxyError> {
    if hyper::body::Body::is_end_stream(body) {
        return Ok(None);
    }
    let all = body.buffer_all(&head.headers, MAX_BODY_BYTES, &relay.shared.buffers).await?;
    let content_type = head.headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
    Ok((!all.is_empty()).then(|| summary(&all, content_type.and_then(boundary))))
}

fn boundary(content_type: &str) -> Option<&str> {
    let (_, rest) = content_type.strip_prefix("multipart/")?.split_once("boundary=")?;
    Some(rest.split(';').next()?.trim().trim_matches('"')).filter(|boundary| !boundary.is_empty())
}

fn summary(body: &[u8], boundary: Option<&str>) -> BodySummary {
    let mut alike = Vec::with_capacity(body.len());
    let mut rest = body;
    if let Some(delimiter) = boundary.map(|boundary| format!("--{boundary}")) {
        let finder = memchr::memmem::Finder::new(&delimiter);
        while let Some(at) = finder.find(rest) {
            alike.extend([&rest[..at], b"--BOUNDARY"].into_iter().flatten());
            rest = &rest[at + delimiter.len()..];
        }
    }
    alike.extend(rest);
    let start = &alike[..alike.len().min(SHOWN_BODY_BYTES)];
    let is_whole = start.len() == alike.len();
    // The cut may fall inside a character.
    let text = start.utf8_chunks().next().map(|chunk| chunk.valid());
    let text = text.filter(|text| {
        start.len() - text.len() <= if is_whole { 0 } else { 3 } && !text.contains('\0')
    });
    BodySummary {
        bytes: alike.len() as u64,
        sha256: hex::encode(Sha256::digest(&alike)),
        start: text.map(str::to_owned),
        is_whole,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_tries_of_one_form_are_alike_and_another_form_is_not() {
        let form = |mark: &str, value: &str| {
            let body = format!(
                "--{mark}\r\nContent-Disposition: form-data\r\n\r\n{value}\r\n--{mark}--\r\n"
            );
            summary(body.as_bytes(), boundary(&format!("multipart/form-data; boundary=\"{mark}\"")))
        };
        assert_eq!(form("a1", "x"), form("b22", "x"));
        assert_ne!(form("a1", "x").sha256, form("a1", "y").sha256);
    }

    #[test]
    fn a_long_body_is_shown_as_cut_and_hashed_whole() {
        let long = |end: &str| summary(("€".repeat(SHOWN_BODY_BYTES) + end).as_bytes(), None);
        assert!(long("a").start.is_some() && !long("a").is_whole);
        assert_ne!(long("a").sha256, long("b").sha256);
        assert_eq!(summary(b"shown\xffhidden", None).start, None);
    }
}
