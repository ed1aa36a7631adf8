//! Conditional requests (RFC 9110), with which a change replaces only what its sender has seen.
//!
//! An operation checks its [`Precondition`] under the same lock as its write.

use std::{convert::Infallible, fmt};

use axum::{
    extract::FromRequestParts,
    http::{HeaderMap, HeaderName, HeaderValue, header, request::Parts},
    response::{IntoResponseParts, ResponseParts},
};
use utoipa::{
    IntoParams, PartialSchema,
    openapi::path::{Parameter, ParameterBuilder, ParameterIn},
};

use crate::error::{Error, RequestError, Result};

/// Names one state of a resource. The tag is shown with its quotes, as in a header.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ETag(String);

/// A request's `If-Match` and `If-None-Match`. The default has neither, and always holds.
#[derive(Debug, Default)]
pub struct Precondition {
    if_match: Option<Tags>,
    if_none_match: Option<Tags>,
}

#[derive(Debug)]
enum Tags {
    Any,
    Listed(Vec<ETag>),
}

impl ETag {
    pub fn new(state: impl fmt::Display) -> Self {
        Self(state.to_string())
    }
}

impl fmt::Display for ETag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\"", self.0)
    }
}

impl IntoResponseParts for ETag {
    type Error = Infallible;

    fn into_response_parts(self, mut parts: ResponseParts) -> Result<ResponseParts, Infallible> {
        let value = HeaderValue::try_from(self.to_string()).ok();
        parts.headers_mut().extend(value.map(|value| (header::ETAG, value)));
        Ok(parts)
    }
}

impl Tags {
    fn read(headers: &HeaderMap, name: HeaderName) -> Result<Option<Self>> {
        let values = headers.get_all(&name).into_iter();
        let values: Vec<_> = values.map(|it| String::from_utf8_lossy(it.as_bytes())).collect();
        let entries: Vec<&str> =
            values.iter().flat_map(|value| value.split(',')).map(str::trim).collect();
        // A reverse proxy that compresses an answer marks its tag as weak.
        let parse = |entry: &&str| {
            Some(ETag::new(entry.trim_start_matches("W/").strip_prefix('"')?.strip_suffix('"')?))
        };
        match entries[..] {
            [] => Ok(None),
            ["*"] => Ok(Some(Self::Any)),
            _ => match entries.iter().map(parse).collect() {
                Some(tags) => Ok(Some(Self::Listed(tags))),
                None => Err(Error::invalid(format!(
                    "the header {name} holds * or the value of an ETag header, with its double quotes"
                ))),
            },
        }
    }

    fn include(&self, tag: &ETag) -> bool {
        match self {
            Self::Any => true,
            Self::Listed(tags) => tags.contains(tag),
        }
    }
}

impl Precondition {
    fn read(headers: &HeaderMap) -> Result<Self> {
        Ok(Self {
            if_match: Tags::read(headers, header::IF_MATCH)?,
            if_none_match: Tags::read(headers, header::IF_NONE_MATCH)?,
        })
    }

    /// `current` is `None` if `subject`, such as "the policy web", does not exist.
    pub fn check(&self, subject: &str, current: Option<ETag>) -> Result<()> {
        let subject = subject.to_owned();
        let error = match (&current, &self.if_match, &self.if_none_match) {
            (None, Some(_), _) => RequestError::Removed { subject },
            (Some(tag), Some(expected), _) if !expected.include(tag) => {
                RequestError::Changed { subject }
            }
            (Some(tag), _, Some(unwanted)) if unwanted.include(tag) => {
                RequestError::AlreadyExists { subject }
            }
            _ => return Ok(()),
        };
        Err(error.into())
    }
}

impl<S: Sync> FromRequestParts<S> for Precondition {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        Self::read(&parts.headers)
    }
}

impl IntoParams for Precondition {
    fn into_params(_: impl Fn() -> Option<ParameterIn>) -> Vec<Parameter> {
        let headers = [
            ("If-Match", "An `ETag`. The answer is 412 if that is no longer the current one."),
            ("If-None-Match", "With `*`, the answer is 412 if the thing already exists."),
        ];
        let describe = |(name, description): (&str, &str)| {
            ParameterBuilder::new()
                .name(name)
                .parameter_in(ParameterIn::Header)
                .description(Some(description))
                .schema(Some(String::schema()))
                .build()
        };
        headers.map(describe).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_goes_ahead_only_on_the_state_that_it_names() {
        for (name, value, current, refusal) in [
            ("accept", "*", Some("1"), None),
            ("if-none-match", "*", None, None),
            ("if-none-match", "*", Some("1"), Some("already_exists")),
            ("if-match", "*", Some("1"), None),
            ("if-match", "*", None, Some("changed")),
            ("if-match", r#""0", W/"1""#, Some("1"), None),
            ("if-match", r#""1""#, Some("2"), Some("changed")),
            ("if-match", r#""1""#, None, Some("changed")),
            ("if-match", r#""""#, Some(""), None),
            ("if-match", "1", Some("1"), Some("invalid_request")),
            ("if-match", "", Some("1"), Some("invalid_request")),
        ] {
            let header = (HeaderName::from_static(name), HeaderValue::from_static(value));
            let outcome = Precondition::read(&HeaderMap::from_iter([header]))
                .and_then(|precondition| precondition.check("it", current.map(ETag::new)));
            assert_eq!(
                outcome.err().map(|error| error.problem().code.to_string()).as_deref(),
                refusal,
                "{name}: {value}"
            );
        }
    }
}
