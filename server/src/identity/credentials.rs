//! API keys, and the short-lived JWTs that stand in for them.
//!
//! A JWT names the key that it came from, and that key is looked up on every use. So revoking a
//! key ends its JWTs at once.

use std::sync::Arc;

use axum::{
    extract::FromRequestParts,
    http::{HeaderMap, header, request::Parts},
};
use chrono::{DateTime, TimeDelta, Utc};
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation};
use paddock_protocol::{
    SessionId, TeamId, TokenId, UserId,
    api::{ExpiringToken, Scope, Token, User, from_wire_name, wire_name},
    event::Action,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use sha2::{Digest, Sha256};
use sqlx::{PgConnection, PgPool};

use super::{Action as Deed, browser, load_user, restored, streams::Authentication, until_refused};
use crate::{
    error::{Error, Result, if_taken},
    platform::{app::App, changes::Change, clock},
    sessions, trail,
};

pub const API_KEY_PREFIX: &str = "pdk_";
const JWT_LIFETIME: TimeDelta = TimeDelta::minutes(15);
pub const JWT_ISSUER: &str = "paddock";
const JWT_AUDIENCE: &str = "paddock-api";

/// An authenticated user of the API.
#[derive(Clone)]
pub struct Caller {
    pub user: User,
    /// When the API key behind this call expires.
    pub expires_at: Option<DateTime<Utc>>,
    pub key: TokenId,
    is_jwt: bool,
    pub is_browser: bool,
}

/// How a request names its API key. A browser's key and a bearer's never stand in for each other.
pub(super) enum Lookup {
    /// The hash of a bearer token.
    Bearer(Vec<u8>),
    /// The hash of a [`browser::SignIn`].
    Browser(Vec<u8>),
    /// From a token that this server has signed.
    Id(TokenId),
}

#[derive(Serialize, Deserialize)]
struct Claims {
    iss: String,
    aud: String,
    sub: UserId,
    key: TokenId,
    exp: i64,
}

pub fn new_secret(prefix: &str) -> String {
    format!("{prefix}{}", hex::encode(rand::random::<[u8; 32]>()))
}

pub fn hash(secret: &str) -> Vec<u8> {
    Sha256::digest(secret).to_vec()
}

pub fn bearer(headers: &HeaderMap) -> Result<&str> {
    let value = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    match value.and_then(|value| value.split_once(' ')) {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => Ok(token.trim()),
        _ => Err(Error::unauthenticated("there is no bearer token. Run `paddock login`")),
    }
}

impl FromRequestParts<Arc<App>> for Caller {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self> {
        let caller = Self::of(app, parts).await?;
        parts.extensions.insert(Authentication::new(caller.clone(), app.db.clone()));
        Ok(caller)
    }
}

impl Caller {
    async fn of(app: &App, parts: &Parts) -> Result<Self> {
        if !parts.headers.contains_key(header::AUTHORIZATION)
            && browser::session_cookie(app, parts).is_some()
        {
            browser::require_own_page(app, &parts.headers)?;
            return browser::caller(app, parts).await;
        }
        let token = bearer(&parts.headers)?;
        match verify_jwt(&app.keys.jwt, token) {
            Some(key) => Self::with_key(&app.db, key).await,
            None => Self::with_secret(&app.db, token).await,
        }
    }

    pub async fn with_key(db: &PgPool, key: TokenId) -> Result<Self> {
        Self::find(db, Lookup::Id(key)).await
    }

    pub async fn with_secret(db: &PgPool, api_key: &str) -> Result<Self> {
        Self::find(db, Lookup::Bearer(hash(api_key))).await
    }

    /// Returns when the caller may no longer use the session.
    pub async fn shut_out(&self, app: &App, session: SessionId) -> Error {
        let check = || async {
            let user = Self::with_key(&app.db, self.key).await?.user;
            sessions::find(&app.db, &user, &session.to_string(), |it| Deed::Use(it.team))
                .await
                .map(drop)
        };
        until_refused(app, |change| change == Change::Access, check).await
    }

    pub async fn find(db: &PgPool, lookup: Lookup) -> Result<Self> {
        let is_browser = matches!(lookup, Lookup::Browser(_));
        let (secret_hash, id) = match lookup {
            Lookup::Bearer(hash) | Lookup::Browser(hash) => (Some(hash), None),
            Lookup::Id(id) => (None, Some(id.0)),
        };
        let key = sqlx::query!(
            "select id, user_id, expires_at, scope, browser_until, is_restored from api_keys
             where (id = $1 or secret_hash = $2 and (browser_until is not null) = $3)
               and coalesce(least(expires_at, browser_until) > now(), true)",
            id,
            secret_hash,
            is_browser,
        )
        .fetch_optional(db)
        .await?
        .ok_or_else(|| {
            Error::unauthenticated(
                "the token is unknown, expired or revoked. Run `paddock login` with a new one",
            )
        })?;
        if key.is_restored {
            return Err(restored::refusal());
        }
        let user =
            User { scope: from_wire_name(&key.scope)?, ..load_user(db, key.user_id.into()).await? };
        Ok(Self {
            user,
            expires_at: key.expires_at,
            key: key.id.into(),
            is_jwt: id.is_some(),
            is_browser: key.browser_until.is_some(),
        })
    }

    /// A token that lasts minutes must not be a way to one that lasts longer.
    pub fn require_api_key(&self) -> Result<()> {
        match self.is_jwt {
            true => {
                Err(Error::forbidden("a short-lived token cannot grant access. Use an API key"))
            }
            false => Ok(()),
        }
    }

    /// For making a credential, which must not be a way to a wider scope.
    pub fn require_full_key(&self) -> Result<()> {
        self.require_api_key()?;
        super::require(&self.user, Deed::ManageCredentials(self.user.id), || {
            Error::forbidden("that is not yours")
        })
    }

    pub fn new_jwt(&self, secret: &[u8]) -> Result<ExpiringToken> {
        self.require_api_key()?;
        let expires_at = clock::now() + JWT_LIFETIME;
        let (iss, aud) = (JWT_ISSUER.to_owned(), JWT_AUDIENCE.to_owned());
        let claims =
            Claims { iss, aud, sub: self.user.id, key: self.key, exp: expires_at.timestamp() };
        Ok(ExpiringToken { token: sign(secret, &claims)?, expires_at })
    }
}

pub fn sign(secret: &[u8], claims: &impl Serialize) -> Result<String> {
    EncodingKey::from_secret(secret)
        .and_then(|key| jsonwebtoken::encode(&Header::new(Algorithm::HS256), claims, &key))
        .map_err(Error::internal)
}

fn verify_jwt(secret: &[u8], token: &str) -> Option<TokenId> {
    verify::<Claims>(secret, token, JWT_AUDIENCE).map(|claims| claims.key)
}

pub fn verify<T: DeserializeOwned>(secret: &[u8], token: &str, audience: &str) -> Option<T> {
    let mut validation = Validation::new(Algorithm::HS256);
    validation.leeway = 0;
    validation.set_issuer(&[JWT_ISSUER]);
    validation.set_audience(&[audience]);
    validation.set_required_spec_claims(&["exp", "iss", "aud"]);
    let decoded =
        jsonwebtoken::decode::<T>(token, &DecodingKey::from_secret(secret).ok()?, &validation);
    Some(decoded.ok()?.claims)
}

#[derive(Default)]
pub struct NewKey<'a> {
    pub name: &'a str,
    pub scope: Scope,
    pub expires_at: Option<DateTime<Utc>>,
    /// Of a secret that the client has made.
    pub hash: Option<Vec<u8>>,
    pub browser_until: Option<DateTime<Utc>>,
    pub parent: Option<TokenId>,
}

pub async fn create_api_key(db: &mut PgConnection, user: UserId, key: NewKey<'_>) -> Result<Token> {
    let NewKey { name, scope, expires_at, .. } = key;
    let (id, secret) =
        (TokenId::generate(), key.hash.is_none().then(|| new_secret(API_KEY_PREFIX)));
    let created_at = sqlx::query_scalar!(
        "insert into api_keys (id, user_id, name, secret_hash, expires_at, scope, browser_until, parent_id)
         values ($1, $2, $3, $4, $5, $6, $7, $8) returning created_at",
id.0, user.0, name, key.hash.or(secret.as_deref().map(hash)), expires_at, wire_name(&scope), key.browser_until, key.parent.map(|parent| parent.0),
).fetch_one(db).await.map_err(if_taken("key_taken", "that has been approved already".to_owned()))?;
    Ok(Token { id, name: name.to_owned(), scope, created_at, expires_at, secret })
}

pub async fn for_first_admin(db: &PgPool) -> Result<String> {
    let mut tx = db.begin().await?;
    let admin = sqlx::query_scalar!(
        "with admin as (
             insert into users (id, name, admin) values ($1, 'admin', true)
             on conflict (name) where removed_at is null do update set admin = true returning id
         ), team as (
             insert into teams (id, name) values ($2, 'default') on conflict do nothing returning id
         ), membership as (
             insert into memberships select admin.id, team.id, 'owner' from admin, team
         )
         select id from admin",
        UserId::generate().0,
        TeamId::generate().0,
    )
    .fetch_one(&mut *tx)
    .await?;
    let key =
        create_api_key(&mut tx, admin.into(), NewKey { name: "console", ..NewKey::default() })
            .await?;
    let action = Action::new("console", "token.create", Some("console for admin".to_owned()));
    trail::administration(&mut tx, None, action).await?;
    tx.commit().await?;
    Ok(key.secret.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_jwt_needs_our_signature_issuer_audience_and_time_left() {
        let (secret, key) = ([7; 32], TokenId::generate());
        let now = Utc::now().timestamp();
        let good = json!({
            "iss": JWT_ISSUER, "aud": JWT_AUDIENCE, "sub": UserId::generate(), "key": key, "exp": now + 60,
        });
        assert_eq!(verify_jwt(&secret, &sign(&secret, &good).unwrap()), Some(key));
        assert_eq!(verify_jwt(&secret, &sign(&[8; 32], &good).unwrap()), None);
        for (claim, value) in [("iss", json!("x")), ("aud", json!("x")), ("exp", json!(now - 5))] {
            let mut bad = good.clone();
            bad[claim] = value;
            assert_eq!(verify_jwt(&secret, &sign(&secret, &bad).unwrap()), None, "{claim}");
        }
    }
}
