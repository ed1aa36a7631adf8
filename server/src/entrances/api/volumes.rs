//! Creating, listing, showing and deleting volumes.

use std::sync::Arc;

use axum::{extract::State, http::StatusCode};
use paddock_protocol::{
    Name,
    api::{CreateVolume, Page, Volume},
};
use utoipa_axum::router::OpenApiRouter;

use super::InTeam;
use crate::{
    entrances::http::{
        AppState,
        endpoint::documented,
        extract::{Json, Path, Query},
        paging::Paging,
    },
    error::Result,
    identity::{authorization::Action, caller::Caller},
    platform::app::App,
    sessions::volumes,
};

pub fn routes() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::new()
        .routes(documented!(create_volume, list_volumes))
        .routes(documented!(get_volume, delete_volume))
}

/// Create a volume
#[utoipa::path(
    post, path = "/v1/volumes", tag = "volumes", request_body = CreateVolume, params(InTeam),
    responses((status = 201, body = Volume)),
)]
async fn create_volume(
    State(app): AppState,
    Caller { user, .. }: Caller,
    Query(team): Query<InTeam>,
    Json(request): Json<CreateVolume>,
) -> Result<(StatusCode, Json<Volume>)> {
    let team = team.authorize(&app, &user, Action::Use).await?;
    Ok((StatusCode::CREATED, Json(volumes::create(&app.db, &user, team, request).await?)))
}

/// List a team's volumes
#[utoipa::path(get, path = "/v1/volumes", tag = "volumes", params(InTeam, Paging), responses((status = 200, body = Page<Volume>)))]
async fn list_volumes(
    State(app): AppState,
    caller: Caller,
    Query(team): Query<InTeam>,
    Query(paging): Query<Paging>,
) -> Result<Json<Page<Volume>>> {
    let team = team.authorize(&app, &caller.user, Action::View).await?;
    let all = volumes::list(&app.db, team, None).await?.into_iter().map(|stored| stored.volume);
    paging.page(all.filter(|volume| Some(volume.id.0) > paging.cursor).collect(), |volume| {
        volume.id.0
    })
}

/// Show a volume
#[utoipa::path(
    get, path = "/v1/volumes/{name}", tag = "volumes", params(("name" = String, Path), InTeam),
    responses((status = 200, body = Volume)),
)]
async fn get_volume(
    State(app): AppState,
    caller: Caller,
    Path(name): Path<Name>,
    Query(team): Query<InTeam>,
) -> Result<Json<Volume>> {
    let team = team.authorize(&app, &caller.user, Action::View).await?;
    Ok(Json(volumes::find(&app.db, team, &name).await?.volume))
}

/// Delete a volume that no session has
#[utoipa::path(
    delete, path = "/v1/volumes/{name}", tag = "volumes", params(("name" = String, Path), InTeam),
    responses((status = 204, description = "Done.")),
)]
async fn delete_volume(
    State(app): AppState,
    Caller { user, .. }: Caller,
    Path(name): Path<Name>,
    Query(team): Query<InTeam>,
) -> Result<StatusCode> {
    volumes::delete(&app.db, &user, team.authorize(&app, &user, Action::Use).await?, &name).await?;
    Ok(StatusCode::NO_CONTENT)
}
