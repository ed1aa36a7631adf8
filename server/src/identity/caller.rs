//! Who is calling: the user behind an API key, or behind a short-lived JWT that stands in for an API key.
//!
//! A JWT names the key that it came from, and that key is looked up on every use. So revoking a
//! key ends its JWTs at once.

use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use paddock_protocol::{
    TokenId, UserId,
    api::{ExpiringToken, Scope, User, from_wire_name},
};
use serde::{Deserialize, Serialize};
use sqlx::PgPool;

use super::{
    authorization::{self, Action},
    key_use,
    tokens::{API_KEY_PREFIX, JWT_ISSUER, hash, sign, verify},
    users,
};
use crate::{
    error::{AccessError, Error, Result},
    platform::{app::App, changes::Change, clock, requester},
};

const JWT_LIFETIME: TimeDelta = TimeDelta::minutes(15);
const JWT_AUDIENCE: &str = "paddock-api";
/// How often a caller is checked again without a wake-up, and how soon after a check that could not be made.
const RECHECK_PERIOD: Duration = Duration::from_secs(3600);
const RETRY_PAUSE: Duration = Duration::from_secs(10);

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

/// How a request names its API key. A browser's key and a bearer's key never stand in for each other.
pub enum Lookup {
    /// The hash of a bearer token.
    Bearer(Vec<u8>),
    /// The hash of a [`SignIn`](super::sign_in::SignIn).
    Browser(Vec<u8>),
    /// The key's id, from a token that this server has signed.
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

impl Lookup {
    pub fn of_bearer(app: &App, token: &str) -> Result<Self> {
        let jwt = match token.starts_with(API_KEY_PREFIX) {
            true => None,
            false => verify_jwt(&app.keys.signing.jwt()?, token),
        };
        Ok(jwt.map_or_else(|| Self::Bearer(hash(token)), Self::Id))
    }
}

impl Caller {
    /// Authenticates an API key, or a JWT that stands in for an API key.
    pub async fn with_bearer(app: &App, token: &str) -> Result<Self> {
        Self::find(&app.db, Lookup::of_bearer(app, token)?).await
    }

    pub async fn with_key(db: &PgPool, key: TokenId) -> Result<Self> {
        Self::find(db, Lookup::Id(key)).await
    }

    pub async fn with_secret(db: &PgPool, api_key: &str) -> Result<Self> {
        Self::find(db, Lookup::Bearer(hash(api_key))).await
    }

    /// Refuses a key for metrics, so that no route can forget to.
    pub async fn find(db: &PgPool, lookup: Lookup) -> Result<Self> {
        let caller = Self::find_with_any_scope(db, lookup).await?;
        match caller.user.scope {
            Scope::Metrics => {
                Err(AccessError::Forbidden(authorization::NARROW_SCOPE.to_owned()).into())
            }
            _ => Ok(caller),
        }
    }

    pub async fn find_with_any_scope(db: &PgPool, lookup: Lookup) -> Result<Self> {
        let is_browser = matches!(lookup, Lookup::Browser(_));
        let (secret_hash, id) = match lookup {
            Lookup::Bearer(hash) | Lookup::Browser(hash) => (Some(hash), None),
            Lookup::Id(id) => (None, Some(id.0)),
        };
        let key = sqlx::query!(
            r#"select id, user_id, expires_at, scope, browser_until, is_restored,
                      coalesce(least(expires_at, browser_until) <= now(), false) as "has_expired!",
                      not exists (select from key_uses where key_id = id and used_at > now() - interval '1 minute') as "is_use_news!"
               from api_keys where id = $1 or secret_hash = $2 and (browser_until is not null) = $3"#,
            id,
            secret_hash,
            is_browser,
        )
        .fetch_optional(db)
        .await?
        .ok_or_else(|| Error::from(AccessError::BadToken))?;
        let user = User {
            scope: from_wire_name(&key.scope)?,
            key: Some(key.id.into()),
            ..users::load(db, key.user_id.into()).await?
        };
        let address = requester::identify(&user.name, key.id);
        if key.has_expired {
            return Err(AccessError::BadToken.into());
        } else if key.is_restored {
            return Err(AccessError::AwaitsAdoption.into());
        } else if user.suspended {
            return Err(AccessError::UserSuspended.into());
        }
        if let Some(address) = address.filter(|_| key.is_use_news) {
            key_use::note(db, key.id, address).await?;
        }
        Ok(Self {
            user,
            expires_at: key.expires_at,
            key: key.id.into(),
            is_jwt: id.is_some(),
            is_browser: key.browser_until.is_some(),
        })
    }

    /// Refuses a JWT. A token that lasts minutes must not be a way to a credential that lasts longer.
    pub fn require_api_key(&self) -> Result<()> {
        match self.is_jwt {
            true => Err(AccessError::NeedsApiKey.into()),
            false => Ok(()),
        }
    }

    /// Checks that the caller may make a credential, which must not be a way to a wider scope.
    pub fn require_full_key(&self) -> Result<()> {
        self.require_api_key()?;
        authorization::require(&self.user, Action::ManageCredentials(self.user.id), || {
            Error::from(AccessError::NotOwn)
        })
    }

    pub fn new_jwt(&self, secret: &[u8]) -> Result<ExpiringToken> {
        self.require_api_key()?;
        let expires_at = clock::now() + JWT_LIFETIME;
        let iss = JWT_ISSUER.to_owned();
        let aud = JWT_AUDIENCE.to_owned();
        let claims =
            Claims { iss, aud, sub: self.user.id, key: self.key, exp: expires_at.timestamp() };
        Ok(ExpiringToken { token: sign(secret, &claims)?, expires_at })
    }
}

fn verify_jwt(secret: &[u8], token: &str) -> Option<TokenId> {
    verify::<Claims>(secret, token, JWT_AUDIENCE).map(|claims| claims.key)
}

/// For connections that last: returns when `check` no longer passes. The check runs again after each change
/// that `matters`. A database that is away ends nothing.
pub async fn until_refused<F: Future<Output = Result<()>>>(
    app: &App,
    matters: impl Fn(Change) -> bool + Send + 'static,
    check: impl Fn() -> F,
) -> Error {
    let mut changes = app.changes.subscribe(matters);
    loop {
        let pause = match check().await {
            Ok(()) => RECHECK_PERIOD,
            Err(error) if error.is_refusal() => return error,
            Err(_) => RETRY_PAUSE,
        };
        let _ = tokio::time::timeout(pause, changes.next()).await;
        changes.drain();
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_jwt_needs_our_signature_issuer_audience_and_time_left() {
        let secret = [7; 32];
        let key = TokenId::generate();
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
