//! Sinks, to which the server sends the audit trail.

use std::sync::Arc;

use axum::{extract::State, http::StatusCode};
use paddock_protocol::{
    Name,
    api::{Page, SetSink, Sink},
};
use utoipa_axum::router::OpenApiRouter;

use crate::{
    entrances::http::{
        AppState,
        endpoint::documented,
        extract::{Json, Path},
        paging::single_page,
    },
    error::Result,
    identity::{authorization, caller::Caller},
    platform::app::App,
    trail::sinks,
};

pub fn routes() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::new().routes(documented!(list_sinks)).routes(documented!(
        get_sink,
        set_sink,
        delete_sink
    ))
}

/// List sinks
#[utoipa::path(get, path = "/v1/sinks", tag = "audit", responses((status = 200, body = Page<Sink>)))]
async fn list_sinks(State(app): AppState, caller: Caller) -> Result<Json<Page<Sink>>> {
    authorization::require_inspector(&caller.user)?;
    sinks::list(&app.db).await.map(single_page)
}

/// Show how far a sink has come
#[utoipa::path(get, path = "/v1/sinks/{name}", tag = "audit", params(("name" = String, Path)), responses((status = 200, body = Sink)))]
async fn get_sink(
    State(app): AppState,
    caller: Caller,
    Path(name): Path<Name>,
) -> Result<Json<Sink>> {
    authorization::require_inspector(&caller.user)?;
    sinks::find(&app.db, &name).await.map(Json)
}

/// Have the server send the whole trail, and its signed heads, to a receiver of OTLP
///
/// A new sink starts at the oldest event that is kept. A sink that is replaced carries on where it was.
#[utoipa::path(put, path = "/v1/sinks/{name}", tag = "audit", request_body = SetSink, params(("name" = String, Path)), responses((status = 200, body = Sink)))]
async fn set_sink(
    State(app): AppState,
    caller: Caller,
    Path(name): Path<Name>,
    Json(request): Json<SetSink>,
) -> Result<Json<Sink>> {
    authorization::require_admin(&caller.user)?;
    caller.require_api_key()?;
    sinks::set(&app, &caller.user, &name, request).await.map(Json)
}

/// Remove a sink
#[utoipa::path(delete, path = "/v1/sinks/{name}", tag = "audit", params(("name" = String, Path)), responses((status = 204, description = "Done.")))]
async fn delete_sink(
    State(app): AppState,
    caller: Caller,
    Path(name): Path<Name>,
) -> Result<StatusCode> {
    authorization::require_admin(&caller.user)?;
    sinks::delete(&app.db, &caller.user, &name).await.map(|()| StatusCode::NO_CONTENT)
}
