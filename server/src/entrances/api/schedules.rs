//! Schedules, which start runs by themselves.

use std::sync::Arc;

use axum::{extract::State, http::StatusCode};
use paddock_protocol::{
    Name, TeamId,
    api::{Page, Run, Schedule, SetSchedule},
};
use utoipa_axum::router::OpenApiRouter;

use super::InTeam;
use crate::{
    entrances::http::{
        AppState,
        endpoint::documented,
        extract::{Json, Path, Query},
        paging::single_page,
    },
    error::Result,
    identity::{
        authorization::{self, Action},
        caller::Caller,
    },
    platform::app::App,
    workflows::{
        runs::report,
        schedules::{self, firing},
    },
};

pub fn routes() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::new()
        .routes(documented!(list_schedules))
        .routes(documented!(get_schedule, set_schedule, delete_schedule))
        .routes(documented!(fire_schedule))
}

/// A key that is limited to its own sessions has no part in schedules.
async fn team_for(
    app: &App,
    caller: &Caller,
    team: &InTeam,
    action: fn(TeamId) -> Action,
) -> Result<TeamId> {
    authorization::require_wider_than_own(&caller.user)?;
    team.authorize(app, &caller.user, action).await
}

/// List schedules
///
/// Without `team`, the list has those of all the caller's teams.
#[utoipa::path(get, path = "/v1/schedules", tag = "runs", params(InTeam), responses((status = 200, body = Page<Schedule>)))]
async fn list_schedules(
    State(app): AppState,
    caller: Caller,
    Query(team): Query<InTeam>,
) -> Result<Json<Page<Schedule>>> {
    authorization::require_wider_than_own(&caller.user)?;
    let only = match team.team {
        Some(_) => Some(team.authorize(&app, &caller.user, Action::View).await?),
        None => None,
    };
    schedules::list(&app.db, &caller.user, only).await.map(single_page)
}

/// Show a schedule
#[utoipa::path(get, path = "/v1/schedules/{name}", tag = "runs", params(("name" = String, Path), InTeam), responses((status = 200, body = Schedule)))]
async fn get_schedule(
    State(app): AppState,
    caller: Caller,
    Path(name): Path<Name>,
    Query(team): Query<InTeam>,
) -> Result<Json<Schedule>> {
    let team = team_for(&app, &caller, &team, Action::View).await?;
    let schedule = schedules::find(&app.db, &caller.user, team, &name).await?;
    schedules::describe(&app.db, schedule).await.map(Json)
}

/// Add or replace a schedule
///
/// Its runs are the caller's. The schedule stops once the caller, or the API key of this call, loses access.
#[utoipa::path(put, path = "/v1/schedules/{name}", tag = "runs", request_body = SetSchedule, params(("name" = String, Path), InTeam), responses((status = 200, body = Schedule)))]
async fn set_schedule(
    State(app): AppState,
    caller: Caller,
    Path(name): Path<Name>,
    Query(team): Query<InTeam>,
    Json(request): Json<SetSchedule>,
) -> Result<Json<Schedule>> {
    let team = InTeam { team: team.team.or(request.run.session.team.clone()) };
    let team = team_for(&app, &caller, &team, Action::Create).await?;
    caller.require_api_key()?;
    schedules::set(&app, &caller, team, &name, request).await.map(Json)
}

/// Remove a schedule, and leave its runs
#[utoipa::path(delete, path = "/v1/schedules/{name}", tag = "runs", params(("name" = String, Path), InTeam), responses((status = 204, description = "Done.")))]
async fn delete_schedule(
    State(app): AppState,
    caller: Caller,
    Path(name): Path<Name>,
    Query(team): Query<InTeam>,
) -> Result<StatusCode> {
    let team = team_for(&app, &caller, &team, Action::View).await?;
    let schedule = schedules::find_controlled(&app.db, &caller.user, team, &name).await?;
    schedules::delete(&app.db, &caller.user.name, &schedule).await.map(|()| StatusCode::NO_CONTENT)
}

/// Start a schedule's run now
///
/// It is refused while the schedule's last run has not ended.
#[utoipa::path(post, path = "/v1/schedules/{name}/fire", tag = "runs", params(("name" = String, Path), InTeam), responses((status = 201, body = Run)))]
async fn fire_schedule(
    State(app): AppState,
    caller: Caller,
    Path(name): Path<Name>,
    Query(team): Query<InTeam>,
) -> Result<(StatusCode, Json<Run>)> {
    let team = team_for(&app, &caller, &team, Action::View).await?;
    let schedule = schedules::find_controlled(&app.db, &caller.user, team, &name).await?;
    let id = firing::fire(&app, &caller.user.name, &schedule).await?;
    Ok((StatusCode::CREATED, Json(report::current(&app.db, id).await?)))
}
