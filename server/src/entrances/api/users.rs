//! Users.

use std::sync::Arc;

use axum::{extract::State, http::StatusCode};
use paddock_protocol::{
    Name, UserId,
    api::{CreateUser, Page, Role, SetEmail, User, wire_name},
    event,
};
use sqlx::{PgConnection, PgPool};
use utoipa_axum::router::OpenApiRouter;

use super::{AppState, teams::save_role};
use crate::{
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
    },
    trail,
    workflows::departures::Departure,
};

pub fn routes() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::new()
        .routes(documented!(get_me))
        .routes(documented!(create_user, list_users))
        .routes(documented!(remove_user))
        .routes(documented!(set_email))
}

/// Who the caller is
#[utoipa::path(get, path = "/v1/me", tag = "people", responses((status = 200, body = User)))]
async fn get_me(caller: Caller) -> Json<User> {
    Json(caller.user)
}

/// Create a user, in a team
#[utoipa::path(post, path = "/v1/users", tag = "people", request_body = CreateUser, responses((status = 201, body = User)))]
async fn create_user(
    State(app): AppState,
    caller: Caller,
    Json(request): Json<CreateUser>,
) -> Result<(StatusCode, Json<User>)> {
    identity::require_admin(&caller.user)?;
    caller.require_api_key()?;
    let CreateUser { name, team, role, admin, email } = request;
    let team = identity::find_team(&app.db, &caller.user, team.as_str(), Action::Manage).await?;
    let id = UserId::generate();
    let mut tx = app.db.begin().await?;
    sqlx::query!(
        "insert into users (id, name, admin) values ($1, $2, $3)",
        id.0,
        name.as_str(),
        admin
    )
    .execute(&mut *tx)
    .await
    .map_err(if_taken(
        "name_taken",
        format!("there is already a user {name}. Choose another name"),
    ))?;
    save_email(&mut tx, id, email.as_deref()).await?;
    let role = role.unwrap_or(Role::Member);
    save_role(&mut tx, team, id, role).await?;
    let detail = format!("{name} as {}{}", wire_name(&role), if admin { " and admin" } else { "" });
    trail::administration(
        &mut tx,
        Some(team),
        event::Action::new(&caller.user.name, "user.create", Some(detail)),
    )
    .await?;
    tx.commit().await?;
    Ok((StatusCode::CREATED, Json(identity::load_user(&app.db, id).await?)))
}

/// List users
#[utoipa::path(get, path = "/v1/users", tag = "people", params(Paging), responses((status = 200, body = Page<User>)))]
async fn list_users(
    State(app): AppState,
    caller: Caller,
    Query(paging): Query<Paging>,
) -> Result<Json<Page<User>>> {
    identity::require_inspector(&caller.user)?;
    let ids = sqlx::query_scalar!(
        "select id from users where removed_at is null and ($1::uuid is null or id > $1) order by id limit $2",
        paging.cursor,
        paging.rows_to_fetch()?,
    );
    let mut users = Vec::new();
    for id in ids.fetch_all(&app.db).await? {
        users.push(identity::load_user(&app.db, id.into()).await?);
    }
    paging.page(users, |user| user.id.0)
}

/// Remove a user, with their keys and roles, and end their connections
///
/// Their runs are cancelled and saved, and their sessions are paused and stay with their teams. If
/// that takes too long, the answer has the code `still_stopping`, and the user is removed all the same.
#[utoipa::path(delete, path = "/v1/users/{user}", tag = "people", params(("user" = String, Path)), responses((status = 204, description = "Done.")))]
async fn remove_user(
    State(app): AppState,
    caller: Caller,
    Path(name): Path<Name>,
) -> Result<StatusCode> {
    identity::require_admin(&caller.user)?;
    let user = find_user(&app.db, &name).await?;
    if user == caller.user.id {
        return Err(Error::invalid("you cannot remove yourself. Ask another admin"));
    }
    let mut tx = app.db.begin().await?;
    sqlx::query!(
        "with ssh as (delete from ssh_keys where user_id = $1), api as (delete from api_keys where user_id = $1),
              roles as (delete from memberships where user_id = $1)
         update users set removed_at = now(), admin = false where id = $1",
        user.0
    )
    .execute(&mut *tx)
    .await?;
    announce(&mut tx, Change::Access).await?;
    let departure = Departure::record(&mut tx, &caller.user.name, user, None).await?;
    let action = event::Action::new(&caller.user.name, "user.remove", Some(name.to_string()));
    trail::administration(&mut tx, None, action).await?;
    tx.commit().await?;
    departure.carry_out(&app).await.map(|()| StatusCode::NO_CONTENT)
}

/// Set the address by which a user signs in through OIDC
///
/// It also forgets the account that last did.
#[utoipa::path(
    put, path = "/v1/users/{user}/email", tag = "people", request_body = SetEmail, params(("user" = String, Path)),
    responses((status = 204, description = "Done.")),
)]
async fn set_email(
    State(app): AppState,
    caller: Caller,
    Path(name): Path<Name>,
    Json(SetEmail { email }): Json<SetEmail>,
) -> Result<StatusCode> {
    identity::require_admin(&caller.user)?;
    caller.require_api_key()?;
    let (user, mut tx) = (find_user(&app.db, &name).await?, app.db.begin().await?);
    save_email(&mut tx, user, email.as_deref()).await?;
    let action = event::Action::new(
        &caller.user.name,
        "user.email",
        Some(format!("{name}: {}", email.unwrap_or_default())),
    );
    trail::administration(&mut tx, None, action).await?;
    tx.commit().await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn save_email(tx: &mut PgConnection, user: UserId, email: Option<&str>) -> Result<()> {
    let email = email.map(|email| email.trim().to_lowercase());
    if email.as_ref().is_some_and(|email| {
        email.len() > 254
            || !email.contains('@')
            || email.contains(|c: char| c.is_control() || c == ' ')
    }) {
        return Err(Error::invalid("write an address like dev@example.com"));
    }
    let saved =
        sqlx::query!("update users set email = $2, identity = null where id = $1", user.0, email)
            .execute(tx)
            .await;
    saved.map(drop).map_err(if_taken("name_taken", "another user has that address".to_owned()))
}

pub fn no_such_user(name: &Name) -> Error {
    Error::not_found(format!("there is no user {name}. An admin can run `paddock user create`"))
}

pub async fn find_user(db: &PgPool, name: &Name) -> Result<UserId> {
    let id = sqlx::query_scalar!(
        "select id from users where name = $1 and removed_at is null",
        name.as_str()
    )
    .fetch_optional(db)
    .await?;
    id.map(UserId).ok_or_else(|| no_such_user(name))
}
