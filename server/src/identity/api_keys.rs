//! API keys: the `api_keys` table. A signed-in browser has an API key too.

use chrono::{DateTime, TimeDelta, Utc};
use paddock_protocol::{
    Name, TokenId, UserId,
    api::{CreateToken, Scope, Token, from_wire_name, wire_name},
    duration::check_seconds,
    event,
};
use sqlx::{PgConnection, PgPool};
use uuid::Uuid;

use super::{
    authorization::{self, Action},
    caller::Caller,
    tokens::{self, API_KEY_PREFIX, new_secret},
    users,
};
use crate::{
    error::{Error, KeyError, Result, if_taken},
    platform::clock,
    trail,
};

#[derive(Default)]
pub struct NewKey<'a> {
    pub name: &'a str,
    pub scope: Scope,
    pub expires_at: Option<DateTime<Utc>>,
    /// The hash of a secret that the client has made.
    pub hash: Option<Vec<u8>>,
    pub browser_until: Option<DateTime<Utc>>,
    pub parent: Option<TokenId>,
}

pub async fn insert(db: &mut PgConnection, user: UserId, key: NewKey<'_>) -> Result<Token> {
    let NewKey { name, scope, expires_at, .. } = key;
    let id = TokenId::generate();
    let secret = key.hash.is_none().then(|| new_secret(API_KEY_PREFIX));
    let created_at = sqlx::query_scalar!(
        "insert into api_keys (id, user_id, name, secret_hash, expires_at, scope, browser_until, parent_id)
         values ($1, $2, $3, $4, $5, $6, $7, $8) returning created_at",
        id.0,
        user.0,
        name,
        key.hash.or(secret.as_deref().map(tokens::hash)),
        expires_at,
        wire_name(&scope),
        key.browser_until,
        key.parent.map(|parent| parent.0),
    )
    .fetch_one(db)
    .await
    .map_err(if_taken(KeyError::AlreadyApproved))?;
    Ok(Token {
        id,
        name: name.to_owned(),
        scope,
        created_at,
        expires_at,
        last_used_at: None,
        last_used_from: None,
        secret,
    })
}

pub async fn create(db: &PgPool, caller: &Caller, request: CreateToken) -> Result<Token> {
    caller.require_full_key()?;
    let user = users::credentials_owner(db, &caller.user, request.user.as_ref()).await?;
    if request.scope == Scope::Metrics && !users::load(db, user).await?.admin {
        return Err(Error::invalid(
            "only an admin reads the metrics, so only an admin's key can have that scope",
        ));
    }
    check_seconds("expires_in_seconds", request.expires_in_seconds).map_err(Error::invalid)?;
    let asked =
        request.expires_in_seconds.map(|seconds| clock::now() + TimeDelta::seconds(seconds.into()));
    // A key that expires must not be a way to a key that lasts longer.
    let expires_at = asked.into_iter().chain(caller.expires_at).min();
    let mut tx = db.begin().await?;
    let key = NewKey {
        name: request.name.as_str(),
        scope: request.scope,
        expires_at,
        hash: request.approve.map(|digest| digest.0.to_vec()),
        ..NewKey::default()
    };
    let token = insert(&mut tx, user, key).await?;
    let owner = request.user.as_ref().map_or(caller.user.name.as_str(), Name::as_str);
    let action = event::Action::new(
        &caller.user.name,
        "token.create",
        Some(format!(
            "{} for {owner}, with the scope {} and the id {}",
            token.name,
            wire_name(&token.scope),
            token.id
        )),
    );
    trail::administration(&mut tx, None, action).await?;
    tx.commit().await?;
    Ok(token)
}

pub async fn list(
    db: &PgPool,
    user: UserId,
    after: Option<Uuid>,
    limit: i64,
) -> Result<Vec<Token>> {
    let rows = sqlx::query!(
        r#"select id, name, scope, created_at, least(expires_at, browser_until) as expires_at,
                  used_at as "used_at?", address as "address?"
           from api_keys left join key_uses on key_id = id
           where user_id = $1 and coalesce(browser_until > now(), true) and ($2::uuid is null or id > $2)
           order by id limit $3"#,
        user.0,
        after,
        limit,
    );
    let tokens = rows.fetch_all(db).await?.into_iter().map(|row| {
        let scope = from_wire_name(&row.scope)?;
        Ok(Token {
            id: row.id.into(),
            name: row.name,
            scope,
            created_at: row.created_at,
            expires_at: row.expires_at,
            last_used_at: row.used_at,
            last_used_from: row.address,
            secret: None,
        })
    });
    tokens.collect()
}

pub async fn revoke(db: &PgPool, caller: &Caller, id: TokenId) -> Result<()> {
    let missing = || Error::from(KeyError::TokenNotFound);
    let mut tx = db.begin().await?;
    let revoked = sqlx::query!("delete from api_keys where id = $1 returning user_id, name", id.0);
    let revoked = revoked.fetch_optional(&mut *tx).await?.ok_or_else(missing)?;
    authorization::require(
        &caller.user,
        Action::ManageCredentials(revoked.user_id.into()),
        missing,
    )?;
    let action = event::Action::new(
        &caller.user.name,
        "token.revoke",
        Some(format!("{}, with the id {id}", revoked.name)),
    );
    trail::administration(&mut tx, None, action).await?;
    Ok(tx.commit().await?)
}

pub async fn remove_all(tx: &mut PgConnection, user: UserId) -> Result<()> {
    sqlx::query!("delete from api_keys where user_id = $1", user.0).execute(tx).await?;
    Ok(())
}

/// Removes the key of a browser that signs out, and the keys of browsers whose time is up.
pub async fn remove_browsers(tx: &mut PgConnection, signed_out: Option<TokenId>) -> Result<()> {
    sqlx::query!(
        "delete from api_keys where browser_until < now() or (id = $1 and browser_until is not null)",
        signed_out.map(|key| key.0)
    )
    .execute(tx)
    .await?;
    Ok(())
}

pub async fn set_all_suspended(tx: &mut PgConnection, is_suspended: bool) -> Result<()> {
    sqlx::query!("update api_keys set is_restored = $1 where is_restored <> $1", is_suspended)
        .execute(tx)
        .await?;
    Ok(())
}
