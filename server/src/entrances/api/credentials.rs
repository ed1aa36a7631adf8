//! SSH keys, API keys and short-lived tokens.

use std::sync::Arc;

use axum::{extract::State, http::StatusCode};
use chrono::TimeDelta;
use paddock_protocol::{
    KeyId, Name, TokenId, UserId,
    api::{AddSshKey, CreateToken, ExpiringToken, Page, SshKey, Token, from_wire_name, wire_name},
    duration::check_seconds,
    event,
    text::printable,
};
use russh::keys::{Algorithm, HashAlg, PublicKey};
use serde::Deserialize;
use sqlx::PgConnection;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;

use super::{
    AppState,
    users::{find_user, no_such_user},
};
use crate::{
    entrances::http::{
        endpoint::documented,
        extract::{Json, Path, Query},
        paging::Paging,
    },
    error::{Error, Result},
    identity::{
        self, Action, browser,
        credentials::{Caller, NewKey, create_api_key},
    },
    platform::{
        app::App,
        changes::{Change, announce},
        clock,
        precondition::{ETag, Precondition},
    },
    trail,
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

#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Whose {
    /// An admin may name someone else.
    #[param(value_type = Option<String>)]
    user: Option<Name>,
}

async fn whose(app: &App, caller: &Caller, named: Option<&Name>) -> Result<UserId> {
    let Some(name) = named else { return Ok(caller.user.id) };
    let user = find_user(&app.db, name).await?;
    identity::require(&caller.user, Action::ManageCredentials(user), || no_such_user(name))?;
    Ok(user)
}

async fn record(
    tx: &mut PgConnection,
    caller: &Caller,
    action: &str,
    detail: String,
) -> Result<()> {
    trail::administration(tx, None, event::Action::new(&caller.user.name, action, Some(detail)))
        .await
}

/// Add an SSH key for the caller
///
/// It expires with the API key that adds it. Adding it again renews one that expires.
#[utoipa::path(post, path = "/v1/keys", tag = "credentials", request_body = AddSshKey, params(Precondition), responses((status = 201, body = SshKey)))]
async fn add_key(
    State(app): AppState,
    caller: Caller,
    precondition: Precondition,
    Json(request): Json<AddSshKey>,
) -> Result<(StatusCode, Json<SshKey>)> {
    caller.require_full_key()?;
    let key = parse_key(&request.public_key)?;
    let comment: String = printable(key.comment().as_str_lossy()).chars().take(200).collect();
    let (id, fingerprint) = (KeyId::generate(), key.fingerprint(HashAlg::Sha256).to_string());
    let mut tx = app.db.begin().await?;
    let saved = sqlx::query_as!(
        SshKey,
        "insert into ssh_keys (id, user_id, fingerprint, public_key, comment, expires_at)
         values ($1, $2, $3, $4, $5, $6)
         on conflict (fingerprint) do update
         set expires_at = case when ssh_keys.expires_at is not null then $6::timestamptz end, is_restored = false
         where ssh_keys.user_id = $2
         returning id, fingerprint, comment, created_at, expires_at",
        id.0,
        caller.user.id.0,
        fingerprint,
        PublicKey::from(key.key_data().clone()).to_openssh().map_err(Error::internal)?,
        comment,
        caller.expires_at,
    )
    .fetch_optional(&mut *tx)
    .await?
    .ok_or_else(|| {
        Error::conflict(
            "key_taken",
            "this key identifies another user. Make a new one with ssh-keygen",
        )
    })?;
    let former = (saved.id != id).then(|| ETag::new(saved.id));
    precondition.check(&format!("the key {fingerprint}"), former)?;
    if saved.id == id {
        record(&mut tx, &caller, "key.add", fingerprint).await?;
    }
    tx.commit().await?;
    Ok((StatusCode::CREATED, Json(saved)))
}

fn parse_key(text: &str) -> Result<PublicKey> {
    if text.contains("PRIVATE KEY") {
        return Err(Error::invalid("that is a private key. Send the file that ends in .pub"));
    }
    let text = text.trim_start_matches('\u{feff}').trim();
    if text.lines().count() > 1 {
        return Err(Error::invalid("that is several lines. Add one key at a time"));
    }
    let line = text.split_whitespace().collect::<Vec<_>>().join(" ");
    let key = PublicKey::from_openssh(&line).map_err(|_| {
        Error::invalid("that is not a public key. It is one line, such as in ~/.ssh/id_ed25519.pub")
    })?;
    let is_short = key.key_data().rsa().is_some_and(|rsa| rsa.key_size() < 2048);
    if is_short || matches!(key.algorithm(), Algorithm::Dsa | Algorithm::Other(_)) {
        return Err(Error::invalid(
            "that key is weak or of an unknown type. Make one with `ssh-keygen -t ed25519`",
        ));
    }
    Ok(key)
}

/// List SSH keys
#[utoipa::path(get, path = "/v1/keys", tag = "credentials", params(Whose, Paging), responses((status = 200, body = Page<SshKey>)))]
pub async fn list_keys(
    State(app): AppState,
    caller: Caller,
    Query(Whose { user }): Query<Whose>,
    Query(paging): Query<Paging>,
) -> Result<Json<Page<SshKey>>> {
    let keys = sqlx::query_as!(
        SshKey,
        "select id, fingerprint, comment, created_at, expires_at from ssh_keys
         where user_id = $1 and ($2::uuid is null or id > $2) order by id limit $3",
        whose(&app, &caller, user.as_ref()).await?.0,
        paging.cursor,
        paging.rows_to_fetch()?,
    );
    paging.page(keys.fetch_all(&app.db).await?, |key| key.id.0)
}

/// Remove an SSH key
#[utoipa::path(delete, path = "/v1/keys/{id}", tag = "credentials", params(("id" = KeyId, Path)), responses((status = 204, description = "Done.")))]
async fn remove_key(
    State(app): AppState,
    caller: Caller,
    Path(id): Path<KeyId>,
) -> Result<StatusCode> {
    let missing = || Error::not_found("there is no such key. `paddock key ls` lists yours");
    let mut tx = app.db.begin().await?;
    let removed =
        sqlx::query!("delete from ssh_keys where id = $1 returning user_id, fingerprint", id.0);
    let removed = removed.fetch_optional(&mut *tx).await?.ok_or_else(missing)?;
    identity::require(&caller.user, Action::ManageCredentials(removed.user_id.into()), missing)?;
    announce(&mut tx, Change::Access).await?;
    record(&mut tx, &caller, "key.remove", removed.fingerprint).await?;
    tx.commit().await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Create an API key
#[utoipa::path(post, path = "/v1/tokens", tag = "credentials", request_body = CreateToken, responses((status = 201, body = Token)))]
async fn create_token(
    State(app): AppState,
    caller: Caller,
    Json(request): Json<CreateToken>,
) -> Result<(StatusCode, Json<Token>)> {
    caller.require_full_key()?;
    let user = whose(&app, &caller, request.user.as_ref()).await?;
    check_seconds("expires_in_seconds", request.expires_in_seconds).map_err(Error::invalid)?;
    let asked =
        request.expires_in_seconds.map(|seconds| clock::now() + TimeDelta::seconds(seconds.into()));
    // A key that expires must not be a way to one that lasts longer.
    let expires_at = asked.into_iter().chain(caller.expires_at).min();
    let mut tx = app.db.begin().await?;
    let key = NewKey {
        name: request.name.as_str(),
        scope: request.scope,
        expires_at,
        hash: request.approve.map(|digest| digest.0.to_vec()),
        ..NewKey::default()
    };
    let token = create_api_key(&mut tx, user, key).await?;
    let owner = request.user.as_ref().map_or(caller.user.name.as_str(), Name::as_str);
    record(
        &mut tx,
        &caller,
        "token.create",
        format!("{} for {owner}, with the scope {}", token.name, wire_name(&token.scope)),
    )
    .await?;
    tx.commit().await?;
    Ok((StatusCode::CREATED, Json(token)))
}

/// List API keys and signed-in browsers
#[utoipa::path(get, path = "/v1/tokens", tag = "credentials", params(Whose, Paging), responses((status = 200, body = Page<Token>)))]
pub async fn list_tokens(
    State(app): AppState,
    caller: Caller,
    Query(Whose { user }): Query<Whose>,
    Query(paging): Query<Paging>,
) -> Result<Json<Page<Token>>> {
    let rows = sqlx::query!(
        "select id, name, scope, created_at, least(expires_at, browser_until) as expires_at from api_keys
         where user_id = $1 and coalesce(browser_until > now(), true) and ($2::uuid is null or id > $2) order by id limit $3",
whose(&app, &caller, user.as_ref()).await?.0,
        paging.cursor,
        paging.rows_to_fetch()?,
    );
    let tokens = rows.fetch_all(&app.db).await?.into_iter().map(|row| {
        let scope = from_wire_name(&row.scope)?;
        Ok(Token {
            id: row.id.into(),
            name: row.name,
            scope,
            created_at: row.created_at,
            expires_at: row.expires_at,
            secret: None,
        })
    });
    paging.page(tokens.collect::<Result<_>>()?, |token| token.id.0)
}

/// Revoke an API key, and the short-lived tokens made from it
#[utoipa::path(delete, path = "/v1/tokens/{id}", tag = "credentials", params(("id" = TokenId, Path)), responses((status = 204, description = "Done.")))]
async fn revoke_token(
    State(app): AppState,
    caller: Caller,
    Path(id): Path<TokenId>,
) -> Result<StatusCode> {
    let missing = || Error::not_found("there is no such token. `paddock token ls` lists yours");
    let mut tx = app.db.begin().await?;
    let revoked = sqlx::query!("delete from api_keys where id = $1 returning user_id, name", id.0);
    let revoked = revoked.fetch_optional(&mut *tx).await?.ok_or_else(missing)?;
    identity::require(&caller.user, Action::ManageCredentials(revoked.user_id.into()), missing)?;
    announce(&mut tx, Change::Access).await?;
    record(&mut tx, &caller, "token.revoke", revoked.name).await?;
    tx.commit().await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Exchange an API key for a JWT that lasts 15 minutes
#[utoipa::path(post, path = "/v1/access-tokens", tag = "credentials", responses((status = 201, body = ExpiringToken)))]
async fn create_access_token(
    State(app): AppState,
    caller: Caller,
) -> Result<(StatusCode, Json<ExpiringToken>)> {
    Ok((StatusCode::CREATED, Json(caller.new_jwt(&app.keys.jwt)?)))
}

/// Make a one-time code that signs a browser in
///
/// Open `/sign-in#TOKEN` within 15 minutes. The browser gets this key's scope, until this key ends at the latest.
#[utoipa::path(post, path = "/v1/sign-in-codes", tag = "credentials", responses((status = 201, body = ExpiringToken)))]
async fn create_sign_in_code(
    State(app): AppState,
    caller: Caller,
) -> Result<(StatusCode, Json<ExpiringToken>)> {
    Ok((StatusCode::CREATED, Json(browser::new_code(&app.db, &caller).await?)))
}
