//! Signed-in browsers. Each has an API key in a cookie, which counts only on requests from our own pages.

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv6Addr},
    sync::{Mutex, PoisonError},
};

use axum::http::{HeaderMap, StatusCode, header, request::Parts};
use chrono::{TimeDelta, Utc};
use paddock_protocol::{
    UserId,
    api::{ExpiringToken, from_wire_name},
    event::Action,
};
use sqlx::{PgConnection, PgPool};

use super::credentials::{Caller, NewKey, create_api_key, hash, new_secret};
use crate::{
    App,
    changes::{Change, announce},
    error::{Error, Result},
    events,
    listener::Peer,
};

pub const SESSION: &str = "paddock";
pub const LIFETIME: TimeDelta = TimeDelta::days(7);
const CODE_LIFETIME: TimeDelta = TimeDelta::minutes(15);
const ATTEMPTS_PER_MINUTE: u32 = 30;
const MAX_ADDRESSES: usize = 65_536;

/// Names and sets cookies for one connection.
#[derive(Clone, Copy)]
pub struct Cookies {
    is_secure: bool,
}

/// Attempts to sign in during this minute, by address.
#[derive(Default)]
pub struct Attempts(Mutex<(i64, HashMap<IpAddr, u32>)>);

impl Cookies {
    pub fn of(app: &App, peer: Peer) -> Self {
        Self {
            is_secure: peer.has_tls
                || app.config.public_url.as_ref().is_some_and(|url| url.scheme() == "https"),
        }
    }

    /// The prefix keeps a preview on a neighbouring name from setting ours.
    fn name(self, name: &str) -> String {
        if self.is_secure { format!("__Host-{name}") } else { name.to_owned() }
    }

    pub fn get<'a>(self, headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
        cookie(headers, &self.name(name))
    }

    pub fn set(self, name: &str, value: &str, lifetime: TimeDelta) -> (header::HeaderName, String) {
        let (name, secure) = (self.name(name), if self.is_secure { "; Secure" } else { "" });
        (
            header::SET_COOKIE,
            format!(
                "{name}={value}; Path=/; Max-Age={}; HttpOnly; SameSite=Lax{secure}",
                lifetime.num_seconds()
            ),
        )
    }
}

pub fn cookie<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    let mut pairs = headers
        .get_all(header::COOKIE)
        .iter()
        .filter_map(|value| value.to_str().ok())
        .flat_map(|value| value.split(';'));
    pairs.find_map(|pair| pair.trim().strip_prefix(name)?.strip_prefix('='))
}

impl Attempts {
    pub fn count(&self, peer: Peer) -> Result<()> {
        // One IPv6 customer has a whole /64.
        let address = match peer.address.to_canonical() {
            IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
            address => address,
        };
        let ((minute, counts), now) = (
            &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner),
            Utc::now().timestamp() / 60,
        );
        if std::mem::replace(minute, now) != now || counts.len() >= MAX_ADDRESSES {
            counts.clear();
        }
        let count = counts.entry(address).or_default();
        *count += 1;
        match *count {
            ..=ATTEMPTS_PER_MINUTE => Ok(()),
            _ => Err(Error::new(
                StatusCode::TOO_MANY_REQUESTS,
                "too_many_attempts",
                "there have been too many attempts to sign in. Wait a minute",
            )),
        }
    }
}

/// `None` if there is no cookie.
pub async fn caller(app: &App, parts: &Parts) -> Result<Option<Caller>> {
    let secret = parts
        .extensions
        .get()
        .and_then(|peer| Cookies::of(app, *peer).get(&parts.headers, SESSION));
    let Some(secret) = secret else { return Ok(None) };
    Ok(Some(Caller { is_jwt: false, ..Caller::find(&app.db, hash(secret), None).await? }))
}

/// A preview, or a port that is forwarded to the laptop, can be the same *site* as the dashboard. So
/// `SameSite` is not enough, and the browser must say that the request is from the same origin.
pub fn require_own_page(app: &App, headers: &HeaderMap) -> Result<()> {
    let text = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
    let is_public = |origin: &str| {
        app.config
            .public_url
            .as_ref()
            .is_some_and(|url| url.origin().ascii_serialization() == origin)
    };
    let is_own = match (text("origin"), text("host")) {
        (Some(origin), Some(host)) => {
            origin.split_once("://").is_some_and(|(_, rest)| rest == host) || is_public(origin)
        }
        _ => text("sec-fetch-site") == Some("same-origin"),
    };
    is_own
        .then_some(())
        .ok_or_else(|| Error::forbidden("a browser's sign-in works only from Paddock's own pages"))
}

pub async fn new_code(db: &PgPool, caller: &Caller) -> Result<ExpiringToken> {
    caller.require_api_key()?;
    if caller.is_browser {
        return Err(Error::forbidden("a browser cannot sign in another. Run `paddock dashboard`"));
    }
    let (token, expires_at) = (new_secret("pdc_"), Utc::now() + CODE_LIFETIME);
    sqlx::query!(
        "with old as (delete from sign_in_codes where expires_at < now()) insert into sign_in_codes values ($1, $2, $3)",
        hash(&token), caller.key.0, expires_at,
    ).execute(db).await?;
    Ok(ExpiringToken { token, expires_at })
}

/// Returns the cookie's value.
pub async fn redeem(db: &PgPool, code: &str) -> Result<String> {
    let mut tx = db.begin().await?;
    let parent = sqlx::query!(
        "delete from sign_in_codes c using api_keys k where c.secret_hash = $1 and c.expires_at > now() and k.id = c.key_id
         returning k.id, k.user_id, k.scope, k.expires_at",
        hash(code.trim()),
    );
    let used = || {
        Error::unauthenticated(
            "that link has been used, or is too old. `paddock dashboard` makes another",
        )
    };
    let parent = parent.fetch_optional(&mut *tx).await?.ok_or_else(used)?;
    let key = NewKey {
        scope: from_wire_name(&parent.scope)?,
        expires_at: parent.expires_at,
        parent: Some(parent.id.into()),
        ..NewKey::default()
    };
    let secret = sign_in(&mut tx, parent.user_id.into(), key, "a link").await?;
    tx.commit().await?;
    Ok(secret)
}

pub async fn sign_in(
    tx: &mut PgConnection,
    user: UserId,
    key: NewKey<'_>,
    how: &str,
) -> Result<String> {
    let token = create_api_key(
        tx,
        user,
        NewKey { name: "browser", browser_until: Some(Utc::now() + LIFETIME), ..key },
    )
    .await?;
    let name = sqlx::query_scalar!(
        "with old as (delete from api_keys where browser_until < now()) select name from users where id = $1",
        user.0
    );
    let action =
        Action::new(name.fetch_one(&mut *tx).await?, "browser.sign_in", Some(format!("by {how}")));
    events::administration(tx, None, action).await?;
    Ok(token.secret.unwrap_or_default())
}

pub async fn sign_out(db: &PgPool, caller: &Caller) -> Result<()> {
    let mut tx = db.begin().await?;
    sqlx::query!("delete from api_keys where id = $1 and browser_until is not null", caller.key.0)
        .execute(&mut *tx)
        .await?;
    announce(&mut tx, Change::Access).await?;
    events::administration(&mut tx, None, Action::new(&caller.user.name, "browser.sign_out", None))
        .await?;
    Ok(tx.commit().await?)
}
