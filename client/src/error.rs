//! The ways in which a request to the server fails.

use paddock_protocol::api::{Problem, ProblemCode};
use paddock_trust::tls;
use reqwest::StatusCode;
use url::Url;

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    /// The server refused or failed, and said why.
    #[error("{}", .0.detail)]
    Problem(Problem),
    /// With `may_have_arrived`, the request was for a change and the connection broke after it left.
    #[error(
        "cannot reach {url}: {cause}. {remedy}{}",
        if *may_have_arrived { ". The request was sent, and may have been carried out" } else { "" }
    )]
    Unreachable { url: Url, cause: String, remedy: &'static str, may_have_arrived: bool },
    /// An error with no problem document, such as a reverse proxy gives while the server is away.
    #[error("{url} answered {status}. Is it a Paddock server?")]
    UnexpectedStatus { url: Url, status: StatusCode },
    #[error("cannot read the answer of {url}")]
    Interrupted { url: Url, source: reqwest::Error },
    #[error("cannot read the answer of {url}")]
    Malformed { url: Url, source: serde_json::Error },
}

impl ApiError {
    pub(crate) fn unreachable(url: &Url, error: reqwest::Error, is_change: bool) -> Self {
        let remedy = if tls::is_certificate_error(&error) {
            "Pin the server's own with `paddock login URL --fingerprint`; `paddock doctor` on the server prints it"
        } else if tls::is_loopback(url) {
            "Start it with `paddock up`"
        } else {
            "Check the address, and that the server is running"
        };
        let may_have_arrived = is_change && !error.is_connect();
        let cause = anyhow::Error::from(error).root_cause().to_string();
        Self::Unreachable { url: url.clone(), cause, remedy, may_have_arrived }
    }
}

/// `None` unless `error` is a problem that the server explained.
pub fn problem_code(error: &anyhow::Error) -> Option<ProblemCode> {
    match error.downcast_ref()? {
        ApiError::Problem(problem) => Some(problem.code),
        _ => None,
    }
}

/// `None` if the server has no such thing.
pub fn unless_missing<T>(result: anyhow::Result<T>) -> anyhow::Result<Option<T>> {
    match result {
        Err(error) if problem_code(&error) == Some(ProblemCode::NotFound) => Ok(None),
        result => result.map(Some),
    }
}
