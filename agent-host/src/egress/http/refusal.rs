//! What a guest is told in place of an answer. An agent reads it, so it says what would help.

use http::{HeaderValue, Response, StatusCode, Version, header};
use paddock_protocol::{
    host_link::Spec,
    policy::{Request, Rule, Verdict},
    text::printable,
};

use super::body::Flow;
use crate::egress::stop::Stop;

pub fn explain(spec: &Spec, request: &Request, stop: &Stop, version: Version) -> Response<Flow> {
    let destination = &request.destination;
    let (status, text) = match stop {
        Stop::Denied => (StatusCode::FORBIDDEN, why_denied(spec, request)),
        Stop::Refused(why) => (StatusCode::FORBIDDEN, format!("Refused {destination}: {why}.")),
        Stop::Failed(_) | Stop::Broken(_) => {
            (StatusCode::BAD_GATEWAY, format!("Cannot reach {destination}: {stop}."))
        }
    };
    let mut response =
        Response::new(Flow::whole(format!("paddock: {}\n", printable(&text)).into()));
    *response.status_mut() = status;
    let headers = response.headers_mut();
    // git shows the text only for exactly this type.
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    if version < Version::HTTP_2 {
        headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

fn why_denied(Spec { name, policy, .. }: &Spec, request: &Request) -> String {
    let Request { destination, port, method, path, .. } = request;
    let denied = format!("This session's policy does not allow {destination}:{port}");
    if policy
        .ceiling
        .as_ref()
        .is_some_and(|ceiling| ceiling.decide_request(request).verdict == Verdict::Denied)
    {
        return format!(
            "The team's ceiling policy does not allow this request to {destination}:{port}. Only a team owner can change that."
        );
    }
    let connection = policy.decide(destination, Some(*port));
    match (connection.verdict, connection.rule, policy.decide_request(request).git) {
        (Verdict::Denied, Some(rule), _) => format!("{denied}, by its rule deny = {rule}."),
        (_, _, Some(git)) => {
            let deed = if git.writes { "pushing to" } else { "fetching" };
            format!(
                "This session's policy does not allow {deed} {destination}/{}. That takes a [[git]] rule.",
                git.path
            )
        }
        _ if policy.restricts(destination) => {
            let path: String = path.chars().take(200).collect();
            format!("{denied} for {method} {path}. That takes an [[http]] rule.")
        }
        _ => match Rule::for_connection(&destination.to_string(), *port) {
            Ok(rule) => format!("{denied}. Its owner can run: paddock allow {name} {rule}"),
            Err(_) => format!("{denied}."),
        },
    }
}
