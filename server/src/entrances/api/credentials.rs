//! SSH keys, API keys and short-lived tokens.

use std::sync::Arc;

use axum::{extract::State, http::StatusCode};
use paddock_protocol::{
    KeyId, Name, TokenId,
    api::{AddSshKey, CreateToken, ExpiringToken, Page, SshKey, Token},
};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;

use crate::{
    entrances::http::{
        AppState,
        endpoint::documented,
        extract::{Json, Path, Query},
        paging::Paging,
    },
    error::Result,
    identity::{api_keys, caller::Caller, sign_in, ssh_keys, users},
    platform::{app::App, precondition::Precondition},
};

pub fn routes() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::new()
        .routes(documented!(add_key, list_keys))
        .routes(documented!(remove_key))
        .routes(documented!(create_token, list_tokens))
        .routes(documented!(revoke_token))
        .routes(documented!(create_access_token))
        .routes(documented!(create_sign_in_code))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Whose {
    /// An admin may name someone else.
    #[param(value_type = Option<String>)]
    user: Option<Name>,
}

/// Add an SSH key for the caller, or as an admin for another user
///
/// It expires with the API key that adds it. Adding it again renews one that expires.
#[utoipa::path(post, path = "/v1/keys", tag = "credentials", request_body = AddSshKey, params(Precondition), responses((status = 201, body = SshKey)))]
async fn add_key(
    State(app): AppState,
    caller: Caller,
    precondition: Precondition,
    Json(request): Json<AddSshKey>,
) -> Result<(StatusCode, Json<SshKey>)> {
    let key = ssh_keys::add(&app.db, &caller, &request, &precondition).await?;
    Ok((StatusCode::CREATED, Json(key)))
}

/// List SSH keys
#[utoipa::path(get, path = "/v1/keys", tag = "credentials", params(Whose, Paging), responses((status = 200, body = Page<SshKey>)))]
async fn list_keys(
    State(app): AppState,
    caller: Caller,
    Query(Whose { user }): Query<Whose>,
    Query(paging): Query<Paging>,
) -> Result<Json<Page<SshKey>>> {
    let user = users::credentials_owner(&app.db, &caller.user, user.as_ref()).await?;
    let keys = ssh_keys::list(&app.db, user, paging.cursor, paging.rows_to_fetch()?).await?;
    paging.page(keys, |key| key.id.0)
}

/// Remove an SSH key
#[utoipa::path(delete, path = "/v1/keys/{id}", tag = "credentials", params(("id" = KeyId, Path)), responses((status = 204, description = "Done.")))]
async fn remove_key(
    State(app): AppState,
    caller: Caller,
    Path(id): Path<KeyId>,
) -> Result<StatusCode> {
    ssh_keys::remove(&app.db, &caller, id).await.map(|()| StatusCode::NO_CONTENT)
}

/// Create an API key
#[utoipa::path(post, path = "/v1/tokens", tag = "credentials", request_body = CreateToken, responses((status = 201, body = Token)))]
async fn create_token(
    State(app): AppState,
    caller: Caller,
    Json(request): Json<CreateToken>,
) -> Result<(StatusCode, Json<Token>)> {
    Ok((StatusCode::CREATED, Json(api_keys::create(&app.db, &caller, request).await?)))
}

/// List API keys and signed-in browsers
#[utoipa::path(get, path = "/v1/tokens", tag = "credentials", params(Whose, Paging), responses((status = 200, body = Page<Token>)))]
async fn list_tokens(
    State(app): AppState,
    caller: Caller,
    Query(Whose { user }): Query<Whose>,
    Query(paging): Query<Paging>,
) -> Result<Json<Page<Token>>> {
    let user = users::credentials_owner(&app.db, &caller.user, user.as_ref()).await?;
    let tokens = api_keys::list(&app.db, user, paging.cursor, paging.rows_to_fetch()?).await?;
    paging.page(tokens, |token| token.id.0)
}

/// Revoke an API key, and the short-lived tokens made from it
#[utoipa::path(delete, path = "/v1/tokens/{id}", tag = "credentials", params(("id" = TokenId, Path)), responses((status = 204, description = "Done.")))]
async fn revoke_token(
    State(app): AppState,
    caller: Caller,
    Path(id): Path<TokenId>,
) -> Result<StatusCode> {
    api_keys::revoke(&app.db, &caller, id).await.map(|()| StatusCode::NO_CONTENT)
}

/// Exchange an API key for a JWT that lasts 15 minutes
#[utoipa::path(post, path = "/v1/access-tokens", tag = "credentials", responses((status = 201, body = ExpiringToken)))]
async fn create_access_token(
    State(app): AppState,
    caller: Caller,
) -> Result<(StatusCode, Json<ExpiringToken>)> {
    Ok((StatusCode::CREATED, Json(caller.new_jwt(&app.keys.signing.jwt()?)?)))
}

/// Make a one-time code that signs a browser in
///
/// Open `/sign-in#TOKEN` within 15 minutes. The browser gets this key's scope, until this key ends at the latest.
#[utoipa::path(post, path = "/v1/sign-in-codes", tag = "credentials", responses((status = 201, body = ExpiringToken)))]
async fn create_sign_in_code(
    State(app): AppState,
    caller: Caller,
) -> Result<(StatusCode, Json<ExpiringToken>)> {
    Ok((StatusCode::CREATED, Json(sign_in::new_code(&app.db, &caller).await?)))
}
