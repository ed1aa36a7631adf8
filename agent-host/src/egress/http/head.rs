//! The parts of a request's head that several stages read or write.

use http::{HeaderMap, header::AsHeaderName, request::Parts};
use paddock_protocol::policy::Destination;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC};

use crate::egress::error::ProxyError;

/// All but RFC 3986's unreserved characters.
pub const RESERVED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub fn set_target(head: &mut Parts, path: &str, query: Option<&str>) -> Result<(), ProxyError> {
    let target = query.map_or_else(|| path.to_owned(), |query| format!("{path}?{query}"));
    head.uri = target
        .try_into()
        .map_err(|_| ProxyError::Refused("the request's path is malformed".into()))?;
    Ok(())
}

/// The destination, as a client writes it in `Host`.
pub fn authority(destination: &Destination, port: u16, usual_port: u16) -> String {
    if port == usual_port { destination.to_string() } else { format!("{destination}:{port}") }
}

/// All of a header's values, in lower case. Empty if the header is absent.
pub fn header_text(headers: &HeaderMap, name: impl AsHeaderName) -> String {
    let values = headers.get_all(name).iter().map(|value| value.to_str().unwrap_or("?").trim());
    values.collect::<Vec<_>>().join(",").to_ascii_lowercase()
}

pub fn content_length(headers: &HeaderMap) -> Option<usize> {
    headers.get(http::header::CONTENT_LENGTH)?.to_str().ok()?.trim().parse().ok()
}
