//! Teams, and who is in which.

use std::sync::Arc;

use axum::{extract::State, http::StatusCode};
use paddock_protocol::{
    Name, TeamId, UserId,
    api::{
        CreateTeam, Member, Page, Quota, Role, SetMember, Team, TeamDetails, from_wire_name,
        wire_name,
    },
    event,
};
use sqlx::PgConnection;
use utoipa_axum::router::OpenApiRouter;

use super::{AppState, users::find_user};
use crate::{
    catalog::quotas,
    entrances::http::{
        endpoint::documented,
        extract::{Json, Path, Query},
        paging::Paging,
    },
    error::{Error, Result, if_taken},
    identity::{self, Action, credentials::Caller},
    platform::{
        app::App,
        changes::{Change, announce},
        precondition::{ETag, Precondition},
    },
    trail,
    workflows::departures::Departure,
};

pub fn routes() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::new()
        .routes(documented!(create_team, list_teams))
        .routes(documented!(get_team, remove_team))
        .routes(documented!(set_member, remove_member))
        .routes(documented!(set_quota))
}

/// Create a team
#[utoipa::path(post, path = "/v1/teams", tag = "people", request_body = CreateTeam, responses((status = 201, body = Team)))]
async fn create_team(
    State(app): AppState,
    caller: Caller,
    Json(request): Json<CreateTeam>,
) -> Result<(StatusCode, Json<Team>)> {
    identity::require_admin(&caller.user)?;
    let team = Team { id: TeamId::generate(), name: request.name.to_string() };
    let mut tx = app.db.begin().await?;
    sqlx::query!("insert into teams (id, name) values ($1, $2)", team.id.0, team.name)
        .execute(&mut *tx)
        .await
        .map_err(if_taken(
            "name_taken",
            format!("there is already a team {}. Choose another name", team.name),
        ))?;
    let action = event::Action::new(&caller.user.name, "team.create", Some(team.name.clone()));
    trail::administration(&mut tx, Some(team.id), action).await?;
    tx.commit().await?;
    Ok((StatusCode::CREATED, Json(team)))
}

/// List the teams that the caller can see
#[utoipa::path(get, path = "/v1/teams", tag = "people", params(Paging), responses((status = 200, body = Page<Team>)))]
pub async fn list_teams(
    State(app): AppState,
    caller: Caller,
    Query(paging): Query<Paging>,
) -> Result<Json<Page<Team>>> {
    let visible = identity::visible_teams(&caller.user);
    let teams = sqlx::query_as!(
        Team,
        "select id, name from teams
         where removed_at is null and ($1::uuid[] is null or id = any($1)) and ($2::uuid is null or id > $2) order by id limit $3",
        visible.as_deref(),
        paging.cursor,
        paging.rows_to_fetch()?,
    );
    paging.page(teams.fetch_all(&app.db).await?, |team| team.id.0)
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
    identity::require_admin(&user)?;
    let team = identity::find_team(&app.db, &user, name.as_str(), Action::Manage).await?;
    let mut tx = app.db.begin().await?;
    // This waits for whatever is being made in it.
    sqlx::query!("select from teams where id = $1 for update", team.0).execute(&mut *tx).await?;
    let left = sqlx::query_scalar!(
        r#"select 'sessions' as "kind!" from sessions where team_id = $1 and goal <> 'deleted'
           union select 'snapshots' from snapshots n join sessions s on s.id = n.session_id
                 where team_id = $1 and not doomed and layer_key is null and not is_archive
           union select 'runs at work' from runs where team_id = $1 and state <> 'ended'
           union select 'templates' from templates where team_id = $1 union select 'pools' from pools where team_id = $1
           union select 'volumes' from volumes where team_id = $1 union select 'secrets' from secrets where team_id = $1
           union select 'webhooks' from webhooks where team_id = $1 order by 1"#,
        team.0
    ).fetch_all(&mut *tx).await?;
    if !left.is_empty() {
        return Err(Error::conflict(
            "in_use",
            format!("{name} still has {}. Remove those first", left.join(", ")),
        ));
    }
    sqlx::query!("with roles as (delete from memberships where team_id = $1) update teams set removed_at = now() where id = $1", team.0).execute(&mut *tx).await?;
    announce(&mut tx, Change::Access).await?;
    trail::administration(
        &mut tx,
        Some(team),
        event::Action::new(&user.name, "team.remove", Some(name.to_string())),
    )
    .await?;
    tx.commit().await?;
    Ok(StatusCode::NO_CONTENT)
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
    let team = identity::find_team(&app.db, &caller.user, team.as_str(), Action::Manage).await?;
    let user = find_user(&app.db, &name).await?;
    let mut tx = app.db.begin().await?;
    check_membership(&mut tx, team, user, &name, &precondition).await?;
    save_role(&mut tx, team, user, role).await?;
    // It stops nothing if the new role may still use the team.
    let departure = Departure::record(&mut tx, &caller.user.name, user, Some(team)).await?;
    announce(&mut tx, Change::Access).await?;
    let action = event::Action::new(
        &caller.user.name,
        "member.set",
        Some(format!("{name} as {}", wire_name(&role))),
    );
    trail::administration(&mut tx, Some(team), action).await?;
    tx.commit().await?;
    departure
        .carry_out(&app)
        .await
        .map(|()| (StatusCode::NO_CONTENT, ETag::new(wire_name(&role)), ()))
}

async fn check_membership(
    tx: &mut PgConnection,
    team: TeamId,
    user: UserId,
    name: &Name,
    precondition: &Precondition,
) -> Result<()> {
    // Someone who is not yet a member has no row to lock.
    sqlx::query!("select pg_advisory_xact_lock(hashtextextended($1, 0))", format!("{team} {user}"))
        .execute(&mut *tx)
        .await?;
    let role = sqlx::query_scalar!(
        "select role from memberships where team_id = $1 and user_id = $2",
        team.0,
        user.0
    );
    precondition.check(&format!("the member {name}"), role.fetch_optional(tx).await?.map(ETag::new))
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
    let team = identity::find_team(&app.db, &caller.user, team.as_str(), Action::Manage).await?;
    let user = find_user(&app.db, &name).await?;
    let mut tx = app.db.begin().await?;
    check_membership(&mut tx, team, user, &name, &precondition).await?;
    sqlx::query!("delete from memberships where team_id = $1 and user_id = $2", team.0, user.0)
        .execute(&mut *tx)
        .await?;
    announce(&mut tx, Change::Access).await?;
    let departure = Departure::record(&mut tx, &caller.user.name, user, Some(team)).await?;
    let action = event::Action::new(&caller.user.name, "member.remove", Some(name.to_string()));
    trail::administration(&mut tx, Some(team), action).await?;
    tx.commit().await?;
    departure.carry_out(&app).await.map(|()| StatusCode::NO_CONTENT)
}

/// Show a team's members and quota
///
/// The `ETag` is that of the quota.
#[utoipa::path(get, path = "/v1/teams/{team}", tag = "people", params(("team" = String, Path)), responses((status = 200, body = TeamDetails)))]
pub async fn get_team(
    State(app): AppState,
    caller: Caller,
    Path(name): Path<Name>,
) -> Result<(ETag, Json<TeamDetails>)> {
    let id = identity::find_team(&app.db, &caller.user, name.as_str(), Action::View).await?;
    let rows = sqlx::query!(
        "select name, email, role from memberships join users on id = user_id where team_id = $1 order by name",
        id.0
    );
    let members = rows.fetch_all(&app.db).await?.into_iter().map(|row| {
        Ok(Member { name: row.name, email: row.email, role: from_wire_name(&row.role)? })
    });
    let (quota, used) = quotas::load(&mut *app.db.acquire().await?, id).await?;
    let details = TeamDetails {
        id,
        name: name.to_string(),
        quota,
        used,
        members: members.collect::<Result<_>>()?,
    };
    Ok((quotas::etag(&quota), Json(details)))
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
    identity::require_admin(&user)?;
    let team = identity::find_team(&app.db, &user, name.as_str(), Action::Manage).await?;
    quotas::set(&app.db, &user, team, quota, &precondition).await?;
    Ok((StatusCode::NO_CONTENT, quotas::etag(&quota), ()))
}

pub async fn save_role(
    tx: &mut PgConnection,
    team: TeamId,
    user: UserId,
    role: Role,
) -> Result<()> {
    sqlx::query!(
        "insert into memberships (team_id, user_id, role) values ($1, $2, $3)
         on conflict (user_id, team_id) do update set role = excluded.role",
        team.0,
        user.0,
        wire_name(&role),
    )
    .execute(tx)
    .await?;
    Ok(())
}
