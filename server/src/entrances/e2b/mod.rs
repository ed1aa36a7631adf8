//! E2B's API, for its SDKs. This entrance only translates: a sandbox is a session, and every call ends in
//! one of our own operations, with that operation's checks and audit.

mod connect;
mod files;
mod network;
mod processes;
mod sandboxes;
mod snapshots;
mod watch;

use std::sync::Arc;

use axum::{
    Extension,
    extract::{FromRequestParts, Request},
    http::{HeaderMap, StatusCode, header, request::Parts},
    middleware::Next,
    response::{AppendHeaders, IntoResponse, Response},
    routing::{MethodFilter, on},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use chrono::TimeDelta;
use paddock_protocol::{SessionId, TokenId, api::SessionState};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::{
    PartialSchema,
    openapi::{
        HttpMethod, PathItem, PathsBuilder, Required, ResponseBuilder,
        path::{OperationBuilder, ParameterBuilder, ParameterIn},
    },
};
use utoipa_axum::router::OpenApiRouter;
use uuid::Uuid;

use super::http::{endpoint::Endpoint, extract::Json, in_session::InSession};
use crate::{
    error::{
        AccessError, Error, ErrorKind, GuestError, PlacementError, RequestError, Result,
        SandboxError,
    },
    identity::{
        authorization::Action,
        caller::Caller,
        streams::Authentication,
        tokens::{self, API_KEY_PREFIX, JWT_ISSUER},
    },
    platform::{app::App, clock},
    sessions::{self, StoredSession},
};

pub const PREFIX: &str = "/e2b";
/// The SDKs offer what this version of E2B's own agent has, and refuse the rest by themselves.
const ENVD_VERSION: &str = "0.5.7";
const AUDIENCE: &str = "paddock-e2b";
const TOKEN_LIFETIME: TimeDelta = TimeDelta::days(30);

/// Keeps each route in the OpenAPI description too, though the route's shapes are for E2B to describe.
struct Routes(OpenApiRouter<Arc<App>>);

/// The caller of the REST routes.
struct ApiKey(Caller);

/// A token that opens one sandbox, for as long as the API key behind the token may use that sandbox.
#[derive(Serialize, Deserialize)]
struct AccessToken {
    iss: String,
    aud: String,
    exp: i64,
    key: TokenId,
    session: SessionId,
}

/// A call into a sandbox that runs.
struct Envd {
    in_session: InSession,
    /// The user to act as in the sandbox.
    user: Option<String>,
}

impl Routes {
    fn add(self, route: &str, handler: Endpoint) -> Self {
        let (verb, path) = route.split_once(' ').unwrap_or_default();
        let (method, filter) = match verb {
            "GET" => (HttpMethod::Get, MethodFilter::GET),
            "PUT" => (HttpMethod::Put, MethodFilter::PUT),
            "DELETE" => (HttpMethod::Delete, MethodFilter::DELETE),
            _ => (HttpMethod::Post, MethodFilter::POST),
        };
        let id = ParameterBuilder::new()
            .name("id")
            .parameter_in(ParameterIn::Path)
            .required(Required::True)
            .schema(Some(String::schema()));
        let operation = OperationBuilder::new()
            .tag("e2b")
            .parameters(path.contains("{id}").then_some([id]))
            .response("default", ResponseBuilder::new().description("As in E2B's API."));
        let paths =
            PathsBuilder::new().path(format!("{PREFIX}{path}"), PathItem::new(method, operation));
        Self(self.0.routes((Vec::new(), paths.build(), on(filter, handler))))
    }
}

impl FromRequestParts<Arc<App>> for ApiKey {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self> {
        // Older SDKs insist on E2B's prefix.
        let key = header_text(&parts.headers, "x-api-key").replacen("e2b_", API_KEY_PREFIX, 1);
        let caller = Caller::with_secret(&app.db, &key).await?;
        parts.extensions.insert(Authentication::new(caller.clone(), app.db.clone()));
        Ok(Self(caller))
    }
}

impl FromRequestParts<Arc<App>> for Envd {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self> {
        let headers = &parts.headers;
        let id = header_text(&parts.headers, "e2b-sandbox-id");
        let token = tokens::verify::<AccessToken>(
            &app.keys.signing.jwt()?,
            header_text(headers, "x-access-token"),
            AUDIENCE,
        );
        let token = token.filter(|token| token.session.to_string() == id);
        let token = token.ok_or_else(|| Error::from(AccessError::WrongSandboxToken))?;
        let caller = Caller::with_key(&app.db, token.key).await?;
        let away = |why: &str| Error::from(SandboxError::NotRunning { why: why.to_string() });
        let stored = match find(app, &caller, id, |it| Action::Use(it.team)).await {
            Err(error) if error.is_not_found() => return Err(away("")),
            found => found?,
        };
        match stored.sandbox.filter(|_| is_paused(&stored)) {
            Some(sandbox) if sandbox.resumes => {
                sessions::sandboxes::expire_in(&app.db, token.session, sandbox.timeout_seconds)
                    .await?
            }
            Some(_) => return Err(away(". It is paused, and `connect` resumes it")),
            None => {}
        }
        let basic = header_text(headers, "authorization")
            .strip_prefix("Basic ")
            .and_then(|login| BASE64_STANDARD.decode(login).ok());
        let user =
            basic.and_then(|login| own_user(String::from_utf8_lossy(&login).split(':').next()?));
        parts.extensions.insert(Authentication::new(caller.clone(), app.db.clone()));
        Ok(Self { in_session: InSession { app: app.clone(), caller, stored }, user })
    }
}

pub fn routes() -> OpenApiRouter<Arc<App>> {
    let all = [
        sandboxes::routes,
        snapshots::routes,
        network::routes,
        processes::routes,
        files::routes,
        watch::routes,
    ];
    all.into_iter().fold(Routes(OpenApiRouter::new()), |routes, more| more(routes)).0
}

fn header_text<'a>(headers: &'a HeaderMap, name: &str) -> &'a str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default().trim()
}

fn unsupported(what: &str) -> Error {
    Error::invalid(format!("Paddock does not support {what}"))
}

/// Finds a session that is a sandbox. An SDK puts a timeout on whatever it connects to, so an SDK must not
/// reach other sessions.
async fn find(
    app: &App,
    caller: &Caller,
    id: &str,
    action: fn(&StoredSession) -> Action,
) -> Result<StoredSession> {
    let missing = || Error::from(SandboxError::NotFound);
    let stored = match sessions::find(&app.db, &caller.user, id, action).await {
        Err(error) if error.is_not_found() => return Err(missing()),
        found => found?,
    };
    let is_gone = matches!(stored.session.state, SessionState::Deleting | SessionState::Deleted);
    Some(stored).filter(|stored| stored.sandbox.is_some() && !is_gone).ok_or_else(missing)
}

fn is_paused(stored: &StoredSession) -> bool {
    !matches!(stored.session.state, SessionState::Running | SessionState::Starting)
}

fn access_token(app: &App, caller: &Caller, session: SessionId) -> Result<String> {
    let iss = JWT_ISSUER.to_owned();
    let aud = AUDIENCE.to_owned();
    let exp = (clock::now() + TOKEN_LIFETIME).timestamp();
    tokens::sign(&app.keys.signing.jwt()?, &AccessToken { iss, aud, exp, key: caller.key, session })
}

/// E2B's usual user stands for the session's user.
fn own_user(name: &str) -> Option<String> {
    (!matches!(name, "" | "user")).then(|| name.to_owned())
}

/// E2B's home folder is our working folder.
fn own_path(path: &str) -> String {
    match path {
        "" | "~" | "~/" => ".",
        _ => path.strip_prefix("~/").unwrap_or(path),
    }
    .to_owned()
}

/// Puts our errors in the shape that the SDKs expect of each kind of route.
pub async fn reshape_errors(request: Request, next: Next) -> Response {
    let path = request
        .uri()
        .path()
        .strip_prefix(PREFIX)
        .filter(|rest| rest.starts_with('/'))
        .map(String::from);
    let is_stream =
        header_text(request.headers(), header::CONTENT_TYPE.as_str()).starts_with(connect::STREAM);
    let response = next.run(request).await;
    let (Some(path), Some(error)) = (path, response.extensions().get::<Error>().cloned()) else {
        return response;
    };
    let is_unknown = matches!(
        error.kind(),
        ErrorKind::Request(RequestError::WrongMethod | RequestError::NoRoute)
    );
    let error = match is_unknown {
        true => SandboxError::Unsupported.into(),
        false => error,
    };
    let status = status_of(&error);
    let body = match path.starts_with("/process.") || path.starts_with("/filesystem.") {
        true if is_stream => {
            return (Extension(error.clone()), connect::failed_stream(&error)).into_response();
        }
        true => connect::error(&error),
        false => {
            json!({"code": status.as_u16(), "message": error.to_string().replace("unknown field", "Paddock does not support")})
        }
    };
    (status, Extension(error), Json(body)).into_response()
}

/// To the SDKs a 409 means that there was nothing to do, so no failure may have that status.
fn status_of(error: &Error) -> StatusCode {
    match error.kind() {
        ErrorKind::Sandbox(SandboxError::NothingToDo(_)) => StatusCode::CONFLICT,
        ErrorKind::Quota(_)
        | ErrorKind::Sandbox(SandboxError::OutputLost { .. } | SandboxError::ChangesLost) => {
            StatusCode::TOO_MANY_REQUESTS
        }
        ErrorKind::Placement(PlacementError::NoRoom { .. }) => StatusCode::SERVICE_UNAVAILABLE,
        ErrorKind::Guest(GuestError::PermissionDenied(_)) => StatusCode::FORBIDDEN,
        ErrorKind::Guest(GuestError::DiskFull(_)) => StatusCode::INSUFFICIENT_STORAGE,
        _ => match error.status() {
            StatusCode::CONFLICT | StatusCode::UNPROCESSABLE_ENTITY => StatusCode::BAD_REQUEST,
            status => status,
        },
    }
}

fn already(what: &str) -> Error {
    SandboxError::NothingToDo(what.to_string()).into()
}

/// A page, with the header that leads to the next page.
pub fn page(mut items: Vec<(Uuid, Value)>, size: i64) -> Response {
    let next = (items.len() as i64 > size)
        .then(|| ("x-next-token", items[size as usize - 1].0.to_string()));
    items.truncate(size as usize);
    (AppendHeaders(next), Json(items.into_iter().map(|(_, item)| item).collect::<Vec<_>>()))
        .into_response()
}
