//! Projects' own environments, for sessions that are no run's.

use std::sync::Arc;

use axum::extract::State;
use paddock_protocol::api::{Environment, PrepareEnvironment};
use utoipa_axum::router::OpenApiRouter;

use crate::{
    entrances::http::{AppState, endpoint::documented, extract::Json},
    error::Result,
    identity::caller::Caller,
    platform::app::App,
    workflows::builds::environments,
};

pub fn routes() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::new().routes(documented!(prepare_environment))
}

/// Find or build the template with a project's environment and an agent
///
/// The same files give the same template. While `build` is not null, follow that build's log, and then ask again.
#[utoipa::path(
    post, path = "/v1/environments", tag = "templates", request_body = PrepareEnvironment,
    responses((status = 200, body = Environment)),
)]
async fn prepare_environment(
    State(app): AppState,
    Caller { user, .. }: Caller,
    Json(request): Json<PrepareEnvironment>,
) -> Result<Json<Environment>> {
    environments::prepare(&app, &user, request).await.map(Json)
}
