//! The HTTP API. Its OpenAPI description is generated from the handlers, so no route can be left
//! out of it.

pub mod credentials;
mod events;
pub mod exec;
pub mod files;
mod health;
mod hosts;
mod known_input;
mod lifecycle;
mod policies;
mod ports;
mod processes;
mod restoration;
mod run_settings;
mod runs;
mod secrets;
pub mod sessions;
mod snapshots;
mod socket;
pub mod teams;
mod templates;
mod users;
mod volumes;

use std::sync::Arc;

use axum::{
    Router,
    extract::{MatchedPath, Request, State},
    http::StatusCode,
    middleware::{self, Next},
    response::Response,
};
use paddock_protocol::{
    Name, TeamId,
    api::{Problem, ServerInfo, User},
};
use paddock_telemetry::trace;
use serde::Deserialize;
use tracing::{Instrument, field::Empty, info_span};
use utoipa::{
    IntoParams, OpenApi, PartialSchema,
    openapi::{
        Content, Ref, Required, ResponseBuilder,
        path::{Parameter, ParameterBuilder, ParameterIn},
        security::{Http, HttpAuthScheme, SecurityScheme},
    },
};
use utoipa_axum::router::OpenApiRouter;

use self::known_input::KnownInput;
use super::{
    dashboard, e2b,
    http::{endpoint::documented, extract::Json},
    previews,
};
use crate::{
    error::{Error, Result},
    identity::{self, Action, credentials::Caller},
    platform::app::App,
};

pub type AppState = State<Arc<App>>;

#[derive(OpenApi)]
#[openapi(
    info(title = "Paddock", description = "Firecracker sandboxes for coding agents."),
    components(schemas(Problem)),
    security(("bearer" = [])),
)]
struct Description;

fn routes() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::with_openapi(Description::openapi())
        .routes(documented!(get_openapi))
        .routes(documented!(get_server))
        .merge(sessions::routes())
        .merge(lifecycle::routes())
        .merge(snapshots::routes())
        .merge(templates::routes())
        .merge(volumes::routes())
        .merge(policies::routes())
        .merge(secrets::routes())
        .merge(runs::routes())
        .merge(run_settings::routes())
        .merge(exec::routes())
        .merge(processes::routes())
        .merge(files::routes())
        .merge(ports::routes())
        .merge(events::routes())
        .merge(users::routes())
        .merge(teams::routes())
        .merge(credentials::routes())
        .merge(hosts::routes())
        .merge(restoration::routes())
        .merge(health::routes())
        .merge(e2b::routes())
}

pub fn openapi() -> utoipa::openapi::OpenApi {
    let mut description = routes().into_openapi();
    known_input::describe_conventions(&mut description);
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    description.components.get_or_insert_default().add_security_scheme("bearer", bearer);
    let problem = ResponseBuilder::new()
        .description("An error. What the caller may not see is 404.")
        .content("application/problem+json", Content::new(Some(Ref::from_schema_name("Problem"))))
        .build();
    for path in description.paths.paths.values_mut() {
        for operation in
            [&mut path.get, &mut path.post, &mut path.put, &mut path.delete].into_iter().flatten()
        {
            operation
                .responses
                .responses
                .entry("default".to_owned())
                .or_insert(problem.clone().into());
        }
    }
    description
}

pub fn router(app: Arc<App>) -> Router {
    let wrong_method = async || {
        Error::new(
            StatusCode::METHOD_NOT_ALLOWED,
            "method_not_allowed",
            "see /v1/openapi.json for this route's methods",
        )
    };
    let known = Arc::new(KnownInput::new(&openapi()));
    Router::from(routes())
        .route_layer(middleware::from_fn_with_state(known, known_input::refuse_unknown))
        .merge(dashboard::routes(app.clone()))
        .fallback(async || Error::not_found("there is no such route. See /v1/openapi.json"))
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn(e2b::reshape_errors))
        .layer(middleware::map_response(dashboard::confine))
        .layer(middleware::from_fn_with_state(app.clone(), previews::divert))
        .layer(middleware::from_fn_with_state(app.clone(), traced))
        .with_state(app)
}

async fn traced(State(app): AppState, request: Request, next: Next) -> Response {
    let route =
        request.extensions().get::<MatchedPath>().map_or("", MatchedPath::as_str).to_owned();
    let (method, started) = (request.method().clone(), std::time::Instant::now());
    let span = info_span!("request", %method, route, trace_id = Empty);
    let parent =
        request.headers().get(paddock_protocol::TRACE_HEADER).and_then(|value| value.to_str().ok());
    let span = trace::continue_in(span, parent);
    let response = next.run(request).instrument(span).await;
    app.metrics.count_request(&method, route, response.status(), started.elapsed());
    response
}

/// This description
#[utoipa::path(get, path = "/v1/openapi.json", tag = "server", security(()), responses((status = 200, body = Object)))]
async fn get_openapi() -> Json<utoipa::openapi::OpenApi> {
    Json(openapi())
}

/// The server's version and public keys
#[utoipa::path(get, path = "/v1/server", tag = "server", responses((status = 200, body = ServerInfo)))]
async fn get_server(State(app): AppState, _: Caller) -> Result<Json<ServerInfo>> {
    Ok(Json(ServerInfo {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        ssh_port: app.config.ssh_listen.port(),
        ssh_host_key: app.keys.ssh_host.public_key().to_openssh().map_err(Error::internal)?,
        tls_fingerprint: app.keys.fingerprint.to_string(),
        audit_key: app.keys.audit.public().to_string(),
        public_url: app.config.public_url.as_ref().map(ToString::to_string),
    }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct InTeam {
    /// Needed only by someone in several teams.
    #[param(value_type = Option<String>)]
    team: Option<Name>,
}

impl InTeam {
    async fn allowing(
        &self,
        app: &App,
        user: &User,
        action: fn(TeamId) -> Action,
    ) -> Result<TeamId> {
        identity::choose_team(&app.db, user, self.team.as_ref(), action).await
    }
}

/// Describes the path parameter that most routes have.
struct SessionPath;

impl IntoParams for SessionPath {
    fn into_params(_: impl Fn() -> Option<ParameterIn>) -> Vec<Parameter> {
        let parameter = ParameterBuilder::new()
            .name("session")
            .parameter_in(ParameterIn::Path)
            .required(Required::True);
        vec![
            parameter
                .description(Some("A name, `name.team`, or an id."))
                .schema(Some(String::schema()))
                .build(),
        ]
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_committed_description_is_current() {
        let generated = super::openapi().to_pretty_json().unwrap();
        let committed = include_str!("../../../../docs/openapi.json");
        assert!(generated == committed.trim_end(), "run `make openapi`");
    }
}
