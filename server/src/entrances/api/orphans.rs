//! What is stored, and unknown to the database.

use std::sync::Arc;

use axum::{extract::State, http::StatusCode};
use paddock_protocol::api::{Orphans, RemoveOrphans};
use utoipa_axum::router::OpenApiRouter;

use crate::{
    entrances::http::{AppState, endpoint::documented, extract::Json},
    error::Result,
    identity::{authorization, caller::Caller},
    platform::app::App,
    workflows::orphans,
};

pub fn routes() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::new().routes(documented!(list_orphans)).routes(documented!(remove_orphans))
}

/// List the objects, and the snapshots and volumes on hosts, that the database does not know
#[utoipa::path(get, path = "/v1/orphans", tag = "server", responses((status = 200, body = Orphans)))]
async fn list_orphans(State(app): AppState, caller: Caller) -> Result<Json<Orphans>> {
    authorization::require_inspector(&caller.user)?;
    orphans::list(&app).await.map(Json)
}

/// Delete orphans for good
#[utoipa::path(post, path = "/v1/orphans/remove", tag = "server", request_body = RemoveOrphans, responses((status = 204, description = "Done.")))]
async fn remove_orphans(
    State(app): AppState,
    caller: Caller,
    Json(RemoveOrphans { names }): Json<RemoveOrphans>,
) -> Result<StatusCode> {
    authorization::require_admin(&caller.user)?;
    orphans::remove(&app, &caller.user, &names).await.map(|()| StatusCode::NO_CONTENT)
}
