//! Secrets, which can be written and used, and never read.

use std::sync::Arc;

use axum::{extract::State, http::StatusCode};
use paddock_protocol::{
    Name,
    api::{KeyRotation, Page, Secret, SecretDetails, SetGrantors, SetSecret},
};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;

use super::InTeam;
use crate::{
    catalog::secrets,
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
    platform::{
        app::App,
        precondition::{ETag, Precondition},
    },
    sessions::{holders, policy::enforcement},
    workflows::key_rotation,
};

pub fn routes() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::new()
        .routes(documented!(list_secrets))
        .routes(documented!(get_secret, set_secret, delete_secret))
        .routes(documented!(set_grantors))
        .routes(documented!(rotate_key))
}

/// List a team's secrets and the caller's personal ones, without their values
#[utoipa::path(get, path = "/v1/secrets", tag = "secrets", params(InTeam), responses((status = 200, body = Page<Secret>)))]
async fn list_secrets(
    State(app): AppState,
    caller: Caller,
    Query(team): Query<InTeam>,
) -> Result<Json<Page<Secret>>> {
    let team = team.authorize(&app, &caller.user, Action::View).await?;
    let stored = secrets::list_for(&app.db, team, caller.user.id).await?;
    Ok(single_page(stored.into_iter().map(|stored| stored.secret).collect()))
}

/// Show a secret and the sessions that hold it, without its value
#[utoipa::path(get, path = "/v1/secrets/{name}", tag = "secrets", params(("name" = String, Path), InTeam, Whose), responses((status = 200, body = SecretDetails)))]
async fn get_secret(
    State(app): AppState,
    caller: Caller,
    Path(name): Path<Name>,
    Query(team): Query<InTeam>,
    Query(Whose { personal }): Query<Whose>,
) -> Result<(ETag, Json<SecretDetails>)> {
    let team = team.authorize(&app, &caller.user, Action::View).await?;
    let stored = secrets::find(&app.db, team, caller.user.id, &name, personal).await?;
    Ok((stored.etag(), Json(holders::describe(&app.db, &caller.user, team, stored).await?)))
}

/// Limit who may grant one of the team's secrets
///
/// The team's owners always may. Sessions that hold the secret keep it.
#[utoipa::path(
    put, path = "/v1/secrets/{name}/grantors", tag = "secrets", request_body = SetGrantors,
    params(("name" = String, Path), InTeam), responses((status = 200, body = Secret)),
)]
async fn set_grantors(
    State(app): AppState,
    Caller { user, .. }: Caller,
    Path(name): Path<Name>,
    Query(team): Query<InTeam>,
    Json(SetGrantors { users }): Json<SetGrantors>,
) -> Result<Json<Secret>> {
    let team = team.authorize(&app, &user, Action::Manage).await?;
    secrets::set_grantors(&app.db, &user, team, &name, users).await.map(Json)
}

/// Create or replace a secret
///
/// Sessions that have it use the new value from the answer on, with the same placeholder. A key is tried at its issuer,
/// and is saved also if `renewal_error` then says that the try has failed.
#[utoipa::path(
    put, path = "/v1/secrets/{name}", tag = "secrets", request_body = SetSecret,
    params(("name" = String, Path), InTeam, Precondition), responses((status = 200, body = Secret)),
)]
async fn set_secret(
    State(app): AppState,
    Caller { user, .. }: Caller,
    Path(name): Path<Name>,
    Query(team): Query<InTeam>,
    precondition: Precondition,
    Json(request): Json<SetSecret>,
) -> Result<(ETag, Json<Secret>)> {
    let team = team.authorize(&app, &user, Action::Configure).await?;
    let (saved, amendment) = secrets::set(&app, &user, team, &name, request, &precondition).await?;
    enforcement::apply(&app, amendment).await?;
    let renewal_error = secrets::tokens::try_key(&app, &saved).await?;
    Ok((saved.etag(), Json(Secret { renewal_error, ..saved.secret })))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Whose {
    /// True for the caller's own secret, and false for the team's. Defaults to the caller's own if that exists.
    personal: Option<bool>,
}

/// Delete a secret, and revoke it from every session
#[utoipa::path(
    delete, path = "/v1/secrets/{name}", tag = "secrets", params(("name" = String, Path), InTeam, Whose, Precondition),
    responses((status = 204, description = "Done.")),
)]
async fn delete_secret(
    State(app): AppState,
    Caller { user, .. }: Caller,
    Path(name): Path<Name>,
    Query(team): Query<InTeam>,
    Query(Whose { personal }): Query<Whose>,
    precondition: Precondition,
) -> Result<StatusCode> {
    let team = team.authorize(&app, &user, Action::Configure).await?;
    let amendment = secrets::delete(&app.db, &user, team, &name, personal, &precondition).await?;
    enforcement::apply(&app, amendment).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Encrypt all teams' secrets under a new key
#[utoipa::path(post, path = "/v1/secret-keys", tag = "secrets", responses((status = 200, body = KeyRotation)))]
async fn rotate_key(State(app): AppState, caller: Caller) -> Result<Json<KeyRotation>> {
    authorization::require_admin(&caller.user)?;
    Ok(Json(KeyRotation { secrets: key_rotation::rotate_key(&app, &caller.user).await? }))
}
