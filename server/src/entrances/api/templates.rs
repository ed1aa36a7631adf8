//! Templates, their builds and uploads, and warm pools.

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    http::StatusCode,
};
use paddock_protocol::{
    BuildId, Name,
    api::{Build, BuildLog, Page, Pool, SetPool, StartBuild, Template, Upload},
};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;

use super::InTeam;
use crate::{
    catalog::templates,
    entrances::http::{
        AppState,
        endpoint::documented,
        extract::{Json, Path, Query, streamed},
        paging,
    },
    error::{Result, TemplateError},
    identity::{authorization::Action, caller::Caller},
    platform::{
        app::App,
        precondition::{ETag, Precondition},
    },
    workflows::{
        builds::{self, log},
        pools, uploads,
    },
};

const MAX_UPLOAD_BYTES: u64 = 16 << 30;

pub fn routes() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::new()
        .routes(documented!(list_templates))
        .routes(documented!(get_template, delete_template))
        .routes(documented!(start_build))
        .routes(documented!(get_build_log))
        .routes(documented!(create_upload))
        .routes(documented!(list_pools, set_pool))
}

/// List a team's templates, after those that are built in
#[utoipa::path(get, path = "/v1/templates", tag = "templates", params(InTeam), responses((status = 200, body = Page<Template>)))]
async fn list_templates(
    State(app): AppState,
    caller: Caller,
    Query(team): Query<InTeam>,
) -> Result<Json<Page<Template>>> {
    let team = team.authorize(&app, &caller.user, Action::View).await?;
    templates::visibility::list(&app.db, &caller.user, team).await.map(paging::single_page)
}

/// Show a template
#[utoipa::path(
    get, path = "/v1/templates/{name}", tag = "templates", params(("name" = String, Path), InTeam),
    responses((status = 200, body = Template)),
)]
async fn get_template(
    State(app): AppState,
    caller: Caller,
    Path(name): Path<Name>,
    Query(team): Query<InTeam>,
) -> Result<(ETag, Json<Template>)> {
    let team = team.authorize(&app, &caller.user, Action::View).await?;
    templates::visibility::require(&app.db, &caller.user, team, name.as_str()).await?;
    let template = templates::find(&app.db, team, &name).await?;
    Ok((templates::etag(template.last_build.as_ref().map(|build| build.id)), Json(template)))
}

/// Delete a template and its pools. Its sessions are not affected
#[utoipa::path(
    delete, path = "/v1/templates/{name}", tag = "templates", params(("name" = String, Path), InTeam, Precondition),
    responses((status = 204, description = "Done.")),
)]
async fn delete_template(
    State(app): AppState,
    Caller { user, .. }: Caller,
    Path(name): Path<Name>,
    Query(team): Query<InTeam>,
    precondition: Precondition,
) -> Result<StatusCode> {
    let team = team.authorize(&app, &user, Action::Use).await?;
    builds::delete(&app.db, &user, team, &name, &precondition).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Start building a template
///
/// If the build succeeds, new sessions start from it. Those that exist are not touched.
#[utoipa::path(
    post, path = "/v1/templates/{name}/builds", tag = "templates", request_body = StartBuild,
    params(("name" = String, Path), InTeam, Precondition), responses((status = 202, body = Build)),
)]
async fn start_build(
    State(app): AppState,
    Caller { user, .. }: Caller,
    Path(name): Path<Name>,
    Query(team): Query<InTeam>,
    precondition: Precondition,
    Json(request): Json<StartBuild>,
) -> Result<(StatusCode, ETag, Json<Build>)> {
    let team = team.authorize(&app, &user, Action::Use).await?;
    let id = builds::start(app.clone(), user, team, name, request, &precondition).await?;
    let (build, _) = templates::builds::load(&app.db, id).await?.ok_or(TemplateError::Deleted)?;
    Ok((StatusCode::ACCEPTED, templates::etag(Some(id)), Json(build)))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct After {
    /// From the last answer's `next_cursor`.
    cursor: Option<i64>,
}

/// Read a build's log, waiting up to 25 seconds for more
#[utoipa::path(
    get, path = "/v1/builds/{build}/log", tag = "templates", params(("build" = BuildId, Path), After),
    responses((status = 200, body = BuildLog)),
)]
async fn get_build_log(
    State(app): AppState,
    caller: Caller,
    Path(id): Path<BuildId>,
    Query(after): Query<After>,
) -> Result<Json<BuildLog>> {
    let news = log::read(&app, &caller.user, id, after.cursor.unwrap_or(0));
    caller.while_entitled(&app, news).await.map(Json)
}

/// Upload an image archive, or a tar for a template's step
///
/// It holds up to 16 GiB, and is kept for a day, or for as long as a template needs it.
#[utoipa::path(
    post, path = "/v1/uploads", tag = "templates", request_body(content_type = "application/x-tar"),
    params(InTeam), responses((status = 201, body = Upload)),
)]
async fn create_upload(
    State(app): AppState,
    caller: Caller,
    Query(team): Query<InTeam>,
    request: Request,
) -> Result<(StatusCode, Json<Upload>)> {
    let team = team.authorize(&app, &caller.user, Action::Create).await?;
    let digest = uploads::save(&app, team, streamed(request, MAX_UPLOAD_BYTES)?).await?;
    Ok((StatusCode::CREATED, Json(Upload { digest })))
}

/// List a team's warm pools
#[utoipa::path(get, path = "/v1/pools", tag = "templates", params(InTeam), responses((status = 200, body = Page<Pool>)))]
async fn list_pools(
    State(app): AppState,
    caller: Caller,
    Query(team): Query<InTeam>,
) -> Result<Json<Page<Pool>>> {
    pools::list(&app.db, team.authorize(&app, &caller.user, Action::View).await?)
        .await
        .map(paging::single_page)
}

/// Set how many sessions of a template and size are kept running ahead of need
#[utoipa::path(
    put, path = "/v1/pools", tag = "templates", request_body = SetPool, params(InTeam),
    responses((status = 204, description = "Done.")),
)]
async fn set_pool(
    State(app): AppState,
    Caller { user, .. }: Caller,
    Query(team): Query<InTeam>,
    Json(request): Json<SetPool>,
) -> Result<StatusCode> {
    pools::set(&app, &user, team.authorize(&app, &user, Action::Manage).await?, request).await?;
    Ok(StatusCode::NO_CONTENT)
}
