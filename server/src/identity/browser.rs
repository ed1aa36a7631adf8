//! Signed-in browsers.
//!
//! A browser sends a cookie to every port of a host, and a guest's server may be forwarded to one of
//! those. So a sign-in has a second half, the *proof*. Our script keeps the proof in `localStorage`,
//! which only our own origin can read, and adds it to each request. The API key behind the sign-in
//! is found by the hash of both halves and the `Host`, so no part is of any use alone.

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv6Addr},
    sync::{Mutex, PoisonError},
};

use axum::http::{HeaderMap, StatusCode, header, request::Parts};
use chrono::TimeDelta;
use paddock_protocol::{
    UserId,
    api::{ExpiringToken, from_wire_name},
    event::Action,
};
use sqlx::{PgConnection, PgPool};
use url::{Host, Url};

use super::credentials::{Caller, Lookup, NewKey, create_api_key, hash, new_secret};
use crate::{
    entrances::listener::Peer,
    error::{Error, Result},
    platform::{
        app::App,
        changes::{Change, announce},
        clock,
    },
    trail,
};

pub const SESSION: &str = "paddock";
/// The header that carries the proof, both ways.
pub const PROOF: &str = "paddock-proof";
/// A script cannot set a WebSocket's headers. Ours offers this subprotocol, and the proof as another.
pub const SUBPROTOCOL: &str = "paddock";
const PROOF_PREFIX: &str = "pdp_";
pub const LIFETIME: TimeDelta = TimeDelta::days(7);
const CODE_LIFETIME: TimeDelta = TimeDelta::minutes(15);
const ATTEMPTS_PER_MINUTE: u32 = 30;
const MAX_ADDRESSES: usize = 65_536;

/// A browser's credential.
pub struct SignIn {
    host: String,
    pub cookie: String,
    pub proof: String,
}

/// Names and sets cookies for one connection.
#[derive(Clone, Copy)]
pub struct Cookies {
    is_secure: bool,
}

/// Attempts to sign in during this minute, by address.
#[derive(Default)]
pub struct Attempts(Mutex<(i64, HashMap<IpAddr, u32>)>);

impl SignIn {
    /// For the host that this request was sent to.
    pub fn generate(headers: &HeaderMap) -> Self {
        Self { host: host(headers), cookie: new_secret("pdb_"), proof: new_secret(PROOF_PREFIX) }
    }

    fn hash(&self) -> Vec<u8> {
        hash(&format!("{}\n{}\n{}", self.host, self.cookie, self.proof))
    }
}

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
            clock::now().timestamp() / 60,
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

fn text(headers: &HeaderMap, name: impl header::AsHeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}

fn host(headers: &HeaderMap) -> String {
    text(headers, header::HOST).unwrap_or_default().to_ascii_lowercase()
}

pub fn session_cookie<'a>(app: &App, parts: &'a Parts) -> Option<&'a str> {
    Cookies::of(app, *parts.extensions.get()?).get(&parts.headers, SESSION)
}

pub fn proof(headers: &HeaderMap) -> Option<&str> {
    text(headers, PROOF).or_else(|| {
        let offered = text(headers, header::SEC_WEBSOCKET_PROTOCOL)?;
        offered.split(',').map(str::trim).find(|name| name.starts_with(PROOF_PREFIX))
    })
}

/// Whoever has signed this browser in.
pub async fn caller(app: &App, parts: &Parts) -> Result<Caller> {
    require_own_host(app, parts)?;
    let signed_out =
        || Error::unauthenticated("this browser is not signed in. Run `paddock dashboard`");
    let sign_in = SignIn {
        host: host(&parts.headers),
        cookie: session_cookie(app, parts).ok_or_else(signed_out)?.to_owned(),
        proof: proof(&parts.headers).ok_or_else(signed_out)?.to_owned(),
    };
    let found = Caller::find(&app.db, Lookup::Browser(sign_in.hash())).await;
    found.map_err(|error| if error.is_refusal() { signed_out() } else { error })
}

/// A stranger can point a name of their own at this server, and their page is then of the same origin
/// as ours (DNS rebinding).
pub fn require_own_host(app: &App, parts: &Parts) -> Result<()> {
    let has_tls = parts.extensions.get::<Peer>().is_some_and(|peer| peer.has_tls);
    match is_own_host(&host(&parts.headers), has_tls, app.config.public_url.as_ref()) {
        true => Ok(()),
        false => Err(Error::forbidden(
            "the dashboard is not served under this name. Use the address from `paddock dashboard`, \
             or have an admin set `public_url`",
        )),
    }
}

/// Nobody else's DNS answers for an address or for `localhost`. Over TLS, with no `public_url` to
/// compare with, the name is left to the browser's check of our certificate.
fn is_own_host(authority: &str, has_tls: bool, public_url: Option<&Url>) -> bool {
    let Ok(url) = Url::parse(&format!("http://{authority}")) else { return false };
    match url.host() {
        None => false,
        Some(Host::Ipv4(_) | Host::Ipv6(_)) => true,
        Some(Host::Domain(name)) if name == "localhost" || name.ends_with(".localhost") => true,
        name => public_url.map_or(has_tls, |public| public.host() == name),
    }
}

/// A preview, or a port that is forwarded to the laptop, can be the same *site* as the dashboard. So
/// `SameSite` is not enough, and the browser must say that the request is from the same origin.
pub fn require_own_page(app: &App, headers: &HeaderMap) -> Result<()> {
    let text = |name: &str| text(headers, name);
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
    let (token, expires_at) = (new_secret("pdc_"), clock::now() + CODE_LIFETIME);
    sqlx::query!(
        "with old as (delete from sign_in_codes where expires_at < now()) insert into sign_in_codes values ($1, $2, $3)",
        hash(&token), caller.key.0, expires_at,
    ).execute(db).await?;
    Ok(ExpiringToken { token, expires_at })
}

pub async fn redeem(db: &PgPool, code: &str, browser: &SignIn) -> Result<()> {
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
    sign_in(&mut tx, parent.user_id.into(), browser, key, "a link").await?;
    Ok(tx.commit().await?)
}

pub async fn sign_in(
    tx: &mut PgConnection,
    user: UserId,
    browser: &SignIn,
    key: NewKey<'_>,
    how: &str,
) -> Result<()> {
    let key = NewKey {
        name: "browser",
        hash: Some(browser.hash()),
        browser_until: Some(clock::now() + LIFETIME),
        ..key
    };
    create_api_key(tx, user, key).await?;
    let name = sqlx::query_scalar!(
        "with old as (delete from api_keys where browser_until < now()) select name from users where id = $1",
        user.0
    );
    let action =
        Action::new(name.fetch_one(&mut *tx).await?, "browser.sign_in", Some(format!("by {how}")));
    trail::administration(tx, None, action).await
}

pub async fn sign_out(db: &PgPool, caller: &Caller) -> Result<()> {
    let mut tx = db.begin().await?;
    sqlx::query!("delete from api_keys where id = $1 and browser_until is not null", caller.key.0)
        .execute(&mut *tx)
        .await?;
    announce(&mut tx, Change::Access).await?;
    trail::administration(&mut tx, None, Action::new(&caller.user.name, "browser.sign_out", None))
        .await?;
    Ok(tx.commit().await?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_dashboard_answers_under_no_name_that_a_stranger_controls() {
        let public = Url::parse("https://paddock.example.com:7420").unwrap();
        for own in ["127.0.0.1:7420", "[::1]:8000", "localhost:9", "a.localhost", "192.0.2.1"] {
            assert!(is_own_host(own, false, None), "{own}");
        }
        for foreign in ["evil.test:7420", "localhost.evil.test", "127.0.0.1.evil.test", ""] {
            assert!(!is_own_host(foreign, false, None), "{foreign}");
            assert!(!is_own_host(foreign, true, Some(&public)), "{foreign}");
        }
        assert!(is_own_host("paddock.example.com", false, Some(&public)));
        assert!(is_own_host("paddock.example.com:7420", true, None));
    }
}
