//! An agent's calls to its models, as the host's events tell of them.

use chrono::{DateTime, TimeDelta, Utc};
use paddock_protocol::{
    Name,
    event::{Detail, Http, Model},
    policy::{Body, Destination, Endpoint, Request, Verdict},
};
use sqlx::PgPool;

use crate::{
    error::Result,
    sessions::{self, StoredSession},
    workflows::runs::run::StoredRun,
};

/// How many of the latest events are read.
pub const MAX_CALLS: usize = 400;
/// Providers' words for an account that has no credit left. OpenAI sends these with the status of a rate limit.
const NO_CREDIT: &[&str] = &["insufficient_quota", "billing", "budget_exceeded", "credit"];
/// Parts of providers' words for a transient error. An error inside a stream has no status to go by.
const TRANSIENT: &[&str] = &[
    "api_error",
    "deadline",
    "exhausted",
    "http_",
    "internal",
    "overload",
    "rate_limit",
    "server",
    "slow_down",
    "stream",
    "throttl",
    "timeout",
    "unavailable",
];

#[derive(Clone, Debug)]
pub struct Call {
    pub time: DateTime<Utc>,
    /// `None` if the host does not say.
    pub model: Option<String>,
    pub result: CallResult,
    /// A call has an event for its request. A metered call has a second event when its answer has ended.
    pub is_request: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum CallResult {
    Worked,
    Failed(Failure),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    pub why: String,
    /// The same call may work later: the provider is rate-limited, overloaded, failing or unreachable.
    pub is_transient: bool,
    /// The answer had begun with 200.
    pub is_in_stream: bool,
}

impl Call {
    pub fn failure(&self) -> Option<&Failure> {
        match &self.result {
            CallResult::Worked => None,
            CallResult::Failed(failure) => Some(failure),
        }
    }
}

/// The calls since the agent was last launched, oldest first.
pub async fn load(db: &PgPool, run: &StoredRun) -> Result<Vec<Call>> {
    let stored = sessions::load(db, run.session()?).await?;
    let secret = run.plan.secret.as_ref();
    // The host's clock may be a little behind.
    let started_at = run.attempt.started_at.unwrap_or_default() - TimeDelta::seconds(1);
    let rows = sqlx::query!(
        "select time, detail from events
         where session_id = $1 and time >= $2 and source = 'host'
           and (kind = 'model' or kind = 'http' and detail ->> 'method' = 'POST'
                and (detail ?| array['model', 'reason'] or detail -> 'secrets' ? $3))
         order by time desc, id desc limit $4",
        stored.session.id.0,
        run.attempt.outages.last_quit_at.unwrap_or(started_at),
        secret.map_or("", Name::as_str),
        MAX_CALLS as i64,
    );
    let mut calls = Vec::new();
    for row in rows.fetch_all(db).await?.into_iter().rev() {
        let (model, result, is_request) = match serde_json::from_value(row.detail) {
            Ok(Detail::Model(call)) => (Some(call.model.clone()), of_answer(&call, secret), false),
            Ok(Detail::Http(request)) if is_for_model(&request, &stored, secret) => {
                let Some(result) = of_request(&request, secret) else { continue };
                (request.model, result, true)
            }
            _ => continue,
        };
        calls.push(Call { time: row.time, model, result, is_request });
    }
    Ok(calls)
}

/// A request that could not reach its destination has no model and no secret, and is known by its destination.
fn is_for_model(request: &Http, stored: &StoredSession, secret: Option<&Name>) -> bool {
    let is_agents = |name: &str| secret.is_some_and(|secret| secret.as_str() == name);
    let is_provider = |destination: Destination| {
        let mut bindings = stored.bindings.iter().filter(|it| is_agents(&it.name));
        bindings.any(|it| it.covers(&destination, request.port))
            || stored.run.as_ref().is_some_and(|run| run.prices.meters(&destination))
    };
    match endpoint_of(request) {
        Some(Endpoint::TokenCount) => false,
        _ if request.model.is_some() || request.secrets.iter().any(|name| is_agents(name)) => true,
        endpoint => endpoint.is_some() && request.destination.parse().is_ok_and(is_provider),
    }
}

fn endpoint_of(Http { destination, method, path, .. }: &Http) -> Option<Endpoint> {
    let url = format!("https://{destination}{path}").parse().ok()?;
    Endpoint::of(&Request::to_url(method, &url, Body::Data)?)
}

/// `None` if the guest left before there was an answer.
fn of_request(request: &Http, secret: Option<&Name>) -> Option<CallResult> {
    let destination = &request.destination;
    let failed = |is_transient: bool, why: String| {
        CallResult::Failed(Failure { why, is_transient, is_in_stream: false })
    };
    Some(match (request.status?, &request.reason) {
        (..300, _) => CallResult::Worked,
        (_, Some(reason)) if request.verdict == Verdict::Denied => {
            failed(false, format!("its call to {destination} was refused: {reason}"))
        }
        (502, Some(reason)) => {
            failed(true, format!("{destination} could not be reached: {reason}"))
        }
        (status, _) => CallResult::Failed(answered(destination, status, None, secret)),
    })
}

fn of_answer(call: &Model, secret: Option<&Name>) -> CallResult {
    let Some(error) = &call.error else { return CallResult::Worked };
    CallResult::Failed(match call.status {
        Some(status) => answered(&call.destination, status, Some(error), secret),
        None => Failure {
            why: format!("{} broke off before it answered", call.destination),
            is_transient: true,
            is_in_stream: false,
        },
    })
}

/// What a provider's error comes to. `word` is the provider's own name for the error.
fn answered(destination: &str, status: u16, word: Option<&str>, secret: Option<&Name>) -> Failure {
    let lower_case = word.unwrap_or_default().to_ascii_lowercase();
    let is_among = |parts: &[&str]| parts.iter().any(|part| lower_case.contains(part));
    let has_no_credit = status == 402 || is_among(NO_CREDIT);
    let is_in_stream = status < 300;
    // Some gateways give a status in place of a word.
    let is_transient = match lower_case.parse().ok().filter(|_| is_in_stream).unwrap_or(status) {
        ..300 => is_among(TRANSIENT),
        code => matches!(code, 408 | 409 | 425 | 429 | 500 | 502..),
    };
    let mut why = match is_in_stream {
        true => format!("{destination} failed in the middle of an answer"),
        false => format!("{destination} answered {status}"),
    };
    if let Some(word) = word.filter(|word| !word.starts_with("http_")) {
        why += &format!(" ({word})");
    }
    match (status, secret) {
        _ if has_no_credit => why += ". Add credit to the provider's account",
        (401 | 403, Some(secret)) => {
            why += &format!(". Check the key, and set it with `paddock secret set {secret}`");
        }
        (404, _) => why += ". Check `--model`",
        _ => {}
    }
    Failure { why, is_transient: is_transient && !has_no_credit, is_in_stream }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_error_that_may_pass_is_transient() {
        let is_transient = |(status, word)| answered("a.test", status, word, None).is_transient;
        for error in [
            (429, None),
            (429, Some("RESOURCE_EXHAUSTED")),
            (500, Some("api_error")),
            (529, Some("overloaded_error")),
            (200, Some("overloaded_error")),
            (200, Some("server_error")),
            (200, Some("UNAVAILABLE")),
            (200, Some("throttlingException")),
            (200, Some("broken_stream")),
            (200, Some("503")),
        ] {
            assert!(is_transient(error), "{error:?}");
        }
        for error in [
            (429, Some("insufficient_quota")),
            (429, Some("budget_exceeded")),
            (200, Some("insufficient_quota")),
            (200, Some("context_length_exceeded")),
            (200, Some("invalid_request_error")),
            (200, Some("400")),
            (400, Some("billing_error")),
            (401, None),
            (402, None),
            (404, Some("not_found_error")),
            (501, None),
        ] {
            assert!(!is_transient(error), "{error:?}");
        }
    }
}
