//! Creating, listing, suspending and removing users, and handing over their work.

use std::sync::Arc;

use axum::{extract::State, http::StatusCode};
use paddock_protocol::{
    Name,
    api::{Belonging, CreateUser, Page, SetEmail, SetSuspension, Transfer, User},
};
use utoipa_axum::router::OpenApiRouter;

use crate::{
    entrances::http::{
        AppState,
        endpoint::documented,
        extract::{Json, Path, Query},
        paging::{Paging, single_page},
    },
    error::Result,
    identity::{authorization, caller::Caller, users},
    platform::app::App,
    workflows::{belongings, people},
};

pub fn routes() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::new()
        .routes(documented!(get_me))
        .routes(documented!(create_user, list_users))
        .routes(documented!(list_admins))
        .routes(documented!(remove_user))
        .routes(documented!(set_email))
        .routes(documented!(set_suspension))
        .routes(documented!(list_belongings))
        .routes(documented!(transfer_belongings))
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
    authorization::require_admin(&caller.user)?;
    caller.require_api_key()?;
    Ok((StatusCode::CREATED, Json(users::create(&app.db, &caller.user, request).await?)))
}

/// List users
#[utoipa::path(get, path = "/v1/users", tag = "people", params(Paging), responses((status = 200, body = Page<User>)))]
async fn list_users(
    State(app): AppState,
    caller: Caller,
    Query(paging): Query<Paging>,
) -> Result<Json<Page<User>>> {
    let users = users::list(&app.db, &caller.user, paging.cursor, paging.rows_to_fetch()?).await?;
    paging.page(users, |user| user.id.0)
}

/// List the admins' names
///
/// Every user may ask, to learn who can do what they cannot.
#[utoipa::path(get, path = "/v1/admins", tag = "people", responses((status = 200, body = Page<String>)))]
async fn list_admins(State(app): AppState, _: Caller) -> Result<Json<Page<String>>> {
    Ok(single_page(users::admin_names(&app.db).await?))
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
    people::remove_user(&app, &caller.user, &name).await.map(|()| StatusCode::NO_CONTENT)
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
    authorization::require_admin(&caller.user)?;
    caller.require_api_key()?;
    users::set_email(&app.db, &caller.user, &name, email).await.map(|()| StatusCode::NO_CONTENT)
}

/// Suspend a user, or end a suspension
///
/// A suspended user's keys and sign-ins stop working, and their work is stopped as by a removal.
#[utoipa::path(
    put, path = "/v1/users/{user}/suspension", tag = "people", request_body = SetSuspension,
    params(("user" = String, Path)), responses((status = 204, description = "Done.")),
)]
async fn set_suspension(
    State(app): AppState,
    caller: Caller,
    Path(name): Path<Name>,
    Json(SetSuspension { suspended }): Json<SetSuspension>,
) -> Result<StatusCode> {
    caller.require_api_key()?;
    people::set_suspension(&app, &caller.user, &name, suspended)
        .await
        .map(|()| StatusCode::NO_CONTENT)
}

/// List what a user has, or what a removed user has left
#[utoipa::path(get, path = "/v1/users/{user}/belongings", tag = "people", params(("user" = String, Path)), responses((status = 200, body = Page<Belonging>)))]
async fn list_belongings(
    State(app): AppState,
    caller: Caller,
    Path(name): Path<Name>,
) -> Result<Json<Page<Belonging>>> {
    belongings::list(&app.db, &caller.user, &name).await.map(single_page)
}

/// Hand a user's sessions, runs, snapshots and volumes to another user
///
/// The sessions lose the former owner's personal secrets. The answer lists what was handed over.
#[utoipa::path(
    post, path = "/v1/users/{user}/transfer", tag = "people", request_body = Transfer,
    params(("user" = String, Path)), responses((status = 200, body = Page<Belonging>)),
)]
async fn transfer_belongings(
    State(app): AppState,
    caller: Caller,
    Path(name): Path<Name>,
    Json(Transfer { to }): Json<Transfer>,
) -> Result<Json<Page<Belonging>>> {
    belongings::transfer(&app, &caller.user, &name, &to).await.map(single_page)
}
