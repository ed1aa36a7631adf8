//! Puts the HTTP entrances together. The OpenAPI description is generated from the handlers, so no route
//! can be left out of the description.

use std::sync::Arc;

use axum::{
    Router,
    extract::{MatchedPath, Request, State},
    middleware::{self, Next},
    response::Response,
};
use paddock_protocol::{api::Problem, event::Event};
use paddock_telemetry::trace;
use tracing::{Instrument, field::Empty, info_span};
use utoipa::OpenApi;
use utoipa_axum::router::OpenApiRouter;

use super::{
    api, conventions, dashboard, e2b, host_link,
    http::{AppState, attribution, endpoint::documented, extract::Json},
    known_input::{self, KnownInput},
    previews,
};
use crate::{
    error::{Error, RequestError},
    platform::app::App,
};

#[derive(OpenApi)]
#[openapi(
    info(title = "Paddock", description = "Firecracker sandboxes for coding agents."),
    components(schemas(Problem, Event)),
    security(("bearer" = [])),
)]
pub struct Description;

fn routes() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::with_openapi(Description::openapi())
        .routes(documented!(get_openapi))
        .merge(api::routes())
        .merge(host_link::routes())
        .merge(e2b::routes())
}

pub fn openapi() -> utoipa::openapi::OpenApi {
    let mut description = routes().into_openapi();
    known_input::describe_conventions(&mut description);
    conventions::describe(&mut description);
    description
}

pub fn router(app: Arc<App>) -> Router {
    let wrong_method = async || Error::from(RequestError::WrongMethod);
    let known = Arc::new(KnownInput::new(&openapi()));
    Router::from(routes())
        .route_layer(middleware::from_fn_with_state(known, known_input::refuse_unknown))
        .merge(dashboard::routes(app.clone()))
        .fallback(async || Error::from(RequestError::NoRoute))
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn(e2b::reshape_errors))
        .layer(middleware::map_response(dashboard::confine))
        .layer(middleware::from_fn_with_state(app.clone(), previews::divert))
        .layer(middleware::from_fn_with_state(app.clone(), attribution::attribute))
        .layer(middleware::from_fn_with_state(app.clone(), traced))
        .with_state(app)
}

async fn traced(State(app): AppState, request: Request, next: Next) -> Response {
    let route =
        request.extensions().get::<MatchedPath>().map_or("", MatchedPath::as_str).to_owned();
    let method = request.method().clone();
    let started = std::time::Instant::now();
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

#[cfg(test)]
mod tests {
    #[test]
    fn the_committed_description_is_current() {
        let generated = super::openapi().to_pretty_json().unwrap();
        let committed = include_str!("../../../docs/openapi.json");
        assert!(generated == committed.trim_end(), "run `make openapi`");
    }
}
