//! What a guest is told in place of a response. An agent reads the text, so the text says what
//! would help, and comes in the format that the client shows.

use http::{HeaderMap, HeaderValue, Response, StatusCode, Version, header};
use hyper::ext::ReasonPhrase;
use paddock_protocol::{
    policy::{Denial, GitRequest, Request, Widening},
    text::printable,
};
use serde_json::json;

use super::{body::ProxyBody, head::header_text};
use crate::egress::{error::ProxyError, rules::Rules};

/// Git shows an error's text only for exactly this type.
const PLAIN_TEXT: &str = "text/plain; charset=utf-8";

/// How a client wants to be told of an error.
#[derive(Clone, Copy)]
pub struct ErrorFormat {
    version: Version,
    style: Style,
}

#[derive(Clone, Copy)]
enum Style {
    Text,
    /// npm shows `error` only if the value is a string.
    Npm,
    /// One document with the keys of the model providers, GitHub, Git LFS, Cargo and image
    /// registries.
    Json,
}

impl ErrorFormat {
    pub fn of(version: Version, headers: &HeaderMap, path: &str) -> Self {
        let agent = header_text(headers, header::USER_AGENT);
        let starts = |names: &[&str]| names.iter().any(|name| agent.starts_with(name));
        let wants_json = header_text(headers, header::ACCEPT).contains("json")
            || (path.starts_with("/v2/")
                && starts(&["docker", "containerd", "buildkit", "containers"]))
            || headers.contains_key("x-goog-api-client");
        let style = if starts(&["npm/", "pnpm/", "yarn/", "bun/"]) {
            Style::Npm
        } else if wants_json && !starts(&["pip/", "uv/"]) {
            Style::Json
        } else {
            Style::Text
        };
        Self { version, style }
    }
}

pub fn explain(
    rules: &Rules,
    request: &Request,
    error: &ProxyError,
    remedy: Option<&str>,
    format: ErrorFormat,
) -> Response<ProxyBody> {
    let status = if error.is_refusal() { StatusCode::FORBIDDEN } else { StatusCode::BAD_GATEWAY };
    let text = printable(&format!("paddock: {}.{}", cause(request, error), advice(rules, remedy)));
    let (content_type, body) = match format.style {
        Style::Text => (PLAIN_TEXT, format!("{text}\n")),
        Style::Npm => ("application/json", json!({"error": text}).to_string()),
        Style::Json => {
            let document = json!({
                "type": "error",
                "message": text,
                "error": {"type": "permission_error", "code": status.as_u16(), "message": text},
                "errors": [{"code": "DENIED", "message": text, "detail": text}],
            });
            ("application/json", document.to_string())
        }
    };
    let mut response = Response::new(ProxyBody::whole(body.into()));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    if format.version < Version::HTTP_2 {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        // apt, pip, twine, wget and Maven show only the status line.
        if let Ok(reason) = ReasonPhrase::try_from(text.into_bytes()) {
            response.extensions_mut().insert(reason);
        }
    }
    response
}

/// Git takes a forge's 401 for a wrong token. So where the proxy has kept the token back, the text that git
/// shows says so.
pub fn explain_missing_token(
    rules: &Rules,
    request: &Request,
    response: Response<ProxyBody>,
) -> Response<ProxyBody> {
    let is_for_lack_of_token = response.status() == StatusCode::UNAUTHORIZED
        && request.path.ends_with("/info/refs")
        && rules.bindings(&request.destination, request.port).next().is_some()
        && rules.spec.policy.is_anonymous(request);
    let git = is_for_lack_of_token.then(|| GitRequest::of(request)).flatten();
    let Some(repo) = git.and_then(|git| git.repo(request)) else { return response };
    let remedy = rules.remedy_for(&Widening::Fetch(repo.clone()));
    let text = format!(
        "paddock: {repo} is not public, and the token goes only to repositories that a [[git]] rule names.{}\n",
        advice(rules, Some(&remedy))
    );
    let (mut head, _) = response.into_parts();
    head.headers.remove(header::CONTENT_LENGTH);
    head.headers.remove(header::CONTENT_ENCODING);
    head.headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(PLAIN_TEXT));
    Response::from_parts(head, ProxyBody::whole(text.into()))
}

/// The sentence that gives the remedy, with a space to follow a full stop.
pub fn advice(rules: &Rules, remedy: Option<&str>) -> String {
    match remedy {
        Some(remedy) if rules.builds_template() => format!(" To allow it, {remedy}"),
        Some(command) => format!(" Its owner can run: {command}"),
        None => String::new(),
    }
}

fn cause(request: &Request, error: &ProxyError) -> String {
    let Request { destination, port, method, path, .. } = request;
    let denied = format!("This session's policy does not allow {destination}:{port}");
    let path: String = path.chars().take(200).collect();
    match error {
        ProxyError::Denied(Denial::Rule(rule)) => format!("{denied}, by its rule deny = {rule}"),
        ProxyError::Denied(Denial::Unlisted(_)) => denied,
        ProxyError::Denied(
            denial @ (Denial::Blocked(_) | Denial::Limited { .. } | Denial::Ceiling(_)),
        ) => {
            format!("Refused {method} {path} at {destination}: {denial}")
        }
        ProxyError::Refused(_) | ProxyError::Distrusted(_) => {
            format!("Refused {destination}: {error}")
        }
        ProxyError::Failed(_) | ProxyError::Tls(_) | ProxyError::Broken(_) => {
            format!("Cannot reach {destination}: {error}")
        }
    }
}
