//! Refuses input that a route would otherwise ignore, since an ignored filter widens what a script
//! goes on to act on. What each route takes comes from the OpenAPI description, so a new route is
//! covered as soon as it exists. The fields of a route's own body are checked by that body's type.

use std::{collections::HashMap, sync::Arc};

use axum::{
    body::{Body, HttpBody},
    extract::{MatchedPath, Request, State},
    http::Method,
    middleware::Next,
    response::Response,
};
use paddock_protocol::text::quoted;
use serde_json::Value;
use utoipa::{
    IntoParams,
    openapi::{
        OpenApi, RefOr,
        path::{Operation, ParameterIn},
    },
};

use super::{e2b, http::extract::read_json};
use crate::error::{Error, RequestError, Result};

/// The routes whose changes have always taken effect by the time of their answer.
const ALWAYS_WAITING: [&str; 6] = [
    "/v1/sessions/{session}/evidence",
    "/v1/runs/{run}/pull-request",
    "/v1/sessions/{session}/fork",
    "/v1/sessions/{session}/rescue",
    "/v1/sessions/{session}/restore",
    "/v1/sessions/{session}/snapshots",
];

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
#[expect(dead_code, reason = "it is only described")]
struct WholeList {
    /// Changes nothing: this list is short, and comes whole.
    limit: Option<u32>,
}

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
#[expect(dead_code, reason = "it is only described")]
struct AlwaysWaiting {
    /// Changes nothing: this route always waits.
    wait: Option<bool>,
}

/// What each of our own routes takes, by method and path.
pub struct KnownInput(HashMap<(Method, String), RouteInput>);

struct RouteInput {
    parameters: Vec<String>,
    has_body: bool,
}

impl KnownInput {
    pub fn new(description: &OpenApi) -> Self {
        let mut routes = HashMap::new();
        // E2B's SDKs choose what they send.
        let own = description.paths.paths.iter().filter(|(path, _)| !path.starts_with(e2b::PREFIX));
        for (path, item) in own {
            for (method, operation) in [
                (Method::GET, &item.get),
                (Method::HEAD, &item.get),
                (Method::POST, &item.post),
                (Method::PUT, &item.put),
                (Method::PATCH, &item.patch),
                (Method::DELETE, &item.delete),
            ] {
                let Some(operation) = operation else { continue };
                let input = RouteInput {
                    parameters: query_parameters(operation),
                    has_body: operation.request_body.is_some(),
                };
                routes.insert((method, path.clone()), input);
            }
        }
        Self(routes)
    }
}

/// Lets a client pass `limit` to every list, and `wait` to every slow change.
pub fn describe_conventions(description: &mut OpenApi) {
    for (path, item) in &mut description.paths.paths {
        if let Some(list) = item.get.as_mut().filter(|operation| is_list(operation)) {
            add_if_missing::<WholeList>(list);
        }
        if let Some(change) = item.post.as_mut().filter(|_| ALWAYS_WAITING.contains(&&path[..])) {
            add_if_missing::<AlwaysWaiting>(change);
        }
    }
}

fn is_list(operation: &Operation) -> bool {
    let responses = serde_json::to_value(&operation.responses).unwrap_or_default();
    let schema = responses["200"]["content"]["application/json"]["schema"]["$ref"].as_str();
    schema.is_some_and(|schema| schema.contains("/Page_"))
}

fn add_if_missing<P: IntoParams>(operation: &mut Operation) {
    for parameter in P::into_params(|| None) {
        if !query_parameters(operation).contains(&parameter.name) {
            operation.parameters.get_or_insert_default().push(RefOr::T(parameter));
        }
    }
}

fn query_parameters(operation: &Operation) -> Vec<String> {
    let name = |parameter: &RefOr<utoipa::openapi::path::Parameter>| match parameter {
        RefOr::T(it) if it.parameter_in == ParameterIn::Query => Some(it.name.clone()),
        _ => None,
    };
    operation.parameters.iter().flatten().filter_map(name).collect()
}

pub async fn refuse_unknown(
    State(known): State<Arc<KnownInput>>,
    path: MatchedPath,
    mut request: Request,
    next: Next,
) -> Result<Response> {
    if let Some(route) = known.0.get(&(request.method().clone(), path.as_str().to_owned())) {
        check_query(request.uri().query().unwrap_or_default(), &route.parameters)?;
        if !route.has_body && !request.body().is_end_stream() {
            check_empty(std::mem::take(request.body_mut())).await?;
        }
    }
    Ok(next.run(request).await)
}

fn check_query(query: &str, known: &[String]) -> Result<()> {
    let mut names = url::form_urlencoded::parse(query.as_bytes()).map(|(name, _)| name);
    let Some(unknown) = names.find(|name| !known.iter().any(|known| known == name)) else {
        return Ok(());
    };
    let taken = if known.is_empty() { "none".to_owned() } else { known.join(", ") };

    Err(RequestError::UnknownParameter { unknown: quoted(&unknown), taken: taken.to_string() }
        .into())
}

/// Many clients send `{}` or `null` for no body, and a null field asks for nothing.
async fn check_empty(body: Body) -> Result<()> {
    let json = read_json(body).await?;
    match serde_json::from_slice(&json) {
        Ok(Value::Null) => Ok(()),
        Ok(Value::Object(fields)) => match fields.iter().find(|(_, value)| !value.is_null()) {
            None => Ok(()),
            Some((name, _)) => Err(Error::invalid(format!(
                "unknown field {}. This route takes no body",
                quoted(name)
            ))),
        },
        _ => Err(Error::invalid("this route takes no body")),
    }
}
