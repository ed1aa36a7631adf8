//! Teams, and their members and quotas.

use std::sync::Arc;

use axum::{extract::State, http::StatusCode};
use paddock_protocol::{
    Name,
    api::{CreateTeam, Lifetimes, Page, Quota, SetMember, Team, TeamDetails, wire_name},
};
use utoipa_axum::router::OpenApiRouter;

use crate::{
    catalog::{lifetimes, quotas},
    entrances::http::{
        AppState,
        endpoint::documented,
        extract::{Json, Path, Query},
        paging::Paging,
    },
    error::Result,
    identity::{
        authorization::{self, Action},
        caller::Caller,
        teams,
    },
    platform::{
        app::App,
        precondition::{ETag, Precondition},
    },
    sessions::shares,
    workflows::people,
};

pub fn routes() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::new()
        .routes(documented!(create_team, list_teams))
        .routes(documented!(get_team, remove_team))
        .routes(documented!(set_member, remove_member))
        .routes(documented!(set_quota))
        .routes(documented!(set_lifetimes))
}

/// Create a team
#[utoipa::path(post, path = "/v1/teams", tag = "people", request_body = CreateTeam, responses((status = 201, body = Team)))]
async fn create_team(
    State(app): AppState,
    caller: Caller,
    Json(request): Json<CreateTeam>,
) -> Result<(StatusCode, Json<Team>)> {
    Ok((StatusCode::CREATED, Json(teams::create(&app.db, &caller.user, &request.name).await?)))
}

/// List the teams that the caller can see
#[utoipa::path(get, path = "/v1/teams", tag = "people", params(Paging), responses((status = 200, body = Page<Team>)))]
async fn list_teams(
    State(app): AppState,
    caller: Caller,
    Query(paging): Query<Paging>,
) -> Result<Json<Page<Team>>> {
    let teams = teams::list(&app.db, &caller.user, paging.cursor, paging.rows_to_fetch()?).await?;
    paging.page(teams, |team| team.id.0)
}

/// Remove a team that has nothing left
///
/// Its audit trail stays, and so its name stays taken.
#[utoipa::path(delete, path = "/v1/teams/{team}", tag = "people", params(("team" = String, Path)), responses((status = 204, description = "Done.")))]
async fn remove_team(
    State(app): AppState,
    Caller { user, .. }: Caller,
    Path(name): Path<Name>,
) -> Result<StatusCode> {
    people::remove_team(&app.db, &user, &name).await.map(|()| StatusCode::NO_CONTENT)
}

/// Add a user to a team, or change their role in it
///
/// Making someone an auditor stops their work in the team, as removing them does. The `ETag` is the role.
#[utoipa::path(
    put, path = "/v1/teams/{team}/members/{user}", tag = "people", request_body = SetMember,
    params(("team" = String, Path), ("user" = String, Path), Precondition), responses((status = 204, description = "Done.")),
)]
async fn set_member(
    State(app): AppState,
    caller: Caller,
    Path((team, name)): Path<(Name, Name)>,
    precondition: Precondition,
    Json(SetMember { role }): Json<SetMember>,
) -> Result<(StatusCode, ETag, ())> {
    caller.require_api_key()?;
    people::set_role(&app, &caller.user, &team, &name, Some(role), &precondition).await?;
    Ok((StatusCode::NO_CONTENT, ETag::new(wire_name(&role)), ()))
}

/// Remove a user from a team
///
/// Their runs in it are cancelled and saved, and their sessions are paused.
#[utoipa::path(
    delete, path = "/v1/teams/{team}/members/{user}", tag = "people",
    params(("team" = String, Path), ("user" = String, Path), Precondition), responses((status = 204, description = "Done.")),
)]
async fn remove_member(
    State(app): AppState,
    caller: Caller,
    Path((team, name)): Path<(Name, Name)>,
    precondition: Precondition,
) -> Result<StatusCode> {
    people::set_role(&app, &caller.user, &team, &name, None, &precondition).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Show a team's members and quota
///
/// The `ETag` is that of the quota.
#[utoipa::path(get, path = "/v1/teams/{team}", tag = "people", params(("team" = String, Path)), responses((status = 200, body = TeamDetails)))]
async fn get_team(
    State(app): AppState,
    caller: Caller,
    Path(name): Path<Name>,
) -> Result<(ETag, Json<TeamDetails>)> {
    let details = quotas::describe_team(&app.db, &caller.user, name.as_str()).await?;
    Ok((quotas::etag(&details.quota), Json(details)))
}

/// Set a team's quota
#[utoipa::path(
    put, path = "/v1/teams/{team}/quota", tag = "people", request_body = Quota, params(("team" = String, Path), Precondition),
    responses((status = 204, description = "Done.")),
)]
async fn set_quota(
    State(app): AppState,
    Caller { user, .. }: Caller,
    Path(name): Path<Name>,
    precondition: Precondition,
    Json(quota): Json<Quota>,
) -> Result<(StatusCode, ETag, ())> {
    authorization::require_admin(&user)?;
    let team = teams::find(&app.db, &user, name.as_str(), Action::Manage).await?;
    quotas::set(&app.db, &user, team, quota, &precondition).await?;
    shares::announce_cap(&app.db, team).await?;
    Ok((StatusCode::NO_CONTENT, quotas::etag(&quota), ()))
}

/// Set how long a team's new sessions may idle and live
#[utoipa::path(
    put, path = "/v1/teams/{team}/lifetimes", tag = "people", request_body = Lifetimes,
    params(("team" = String, Path)), responses((status = 204, description = "Done.")),
)]
async fn set_lifetimes(
    State(app): AppState,
    Caller { user, .. }: Caller,
    Path(name): Path<Name>,
    Json(request): Json<Lifetimes>,
) -> Result<StatusCode> {
    let team = teams::find(&app.db, &user, name.as_str(), Action::Manage).await?;
    lifetimes::set(&app.db, &user, team, request).await.map(|()| StatusCode::NO_CONTENT)
}
