//! A browser's sign-in as HTTP carries it, and the checks that a request comes from our own pages.

use axum::http::{HeaderMap, header, request::Parts};
use chrono::TimeDelta;
use url::{Host, Url};

use crate::{
    error::{AccessError, Error, Result},
    identity::{
        caller::{Caller, Lookup},
        sign_in::{PROOF_PREFIX, SignIn},
    },
    platform::{app::App, peers::Peer},
};

pub const SESSION: &str = "paddock";
/// The header that carries the proof, both ways.
pub const PROOF: &str = "paddock-proof";
/// A script cannot set a WebSocket's headers. Our script offers this subprotocol, and the proof as a second
/// subprotocol.
pub const SUBPROTOCOL: &str = "paddock";

/// Names and sets cookies for one connection.
#[derive(Clone, Copy)]
pub struct Cookies {
    is_secure: bool,
}

impl Cookies {
    pub fn of(app: &App, peer: Peer) -> Self {
        Self {
            is_secure: peer.has_tls
                || app.config.public_url.as_ref().is_some_and(|url| url.scheme() == "https"),
        }
    }

    /// The prefix keeps a preview on a neighbouring name from setting our cookies.
    fn name(self, name: &str) -> String {
        if self.is_secure { format!("__Host-{name}") } else { name.to_owned() }
    }

    pub fn get<'a>(self, headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
        cookie(headers, &self.name(name))
    }

    pub fn set(self, name: &str, value: &str, lifetime: TimeDelta) -> (header::HeaderName, String) {
        let name = self.name(name);
        let secure = if self.is_secure { "; Secure" } else { "" };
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

fn text(headers: &HeaderMap, name: impl header::AsHeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}

pub fn host(headers: &HeaderMap) -> String {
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
    let signed_out = || Error::from(AccessError::SignedOut);
    let sign_in = SignIn {
        host: host(&parts.headers),
        cookie: session_cookie(app, parts).ok_or_else(signed_out)?.to_owned(),
        proof: proof(&parts.headers).ok_or_else(signed_out)?.to_owned(),
    };
    let found = Caller::find(&app.db, Lookup::Browser(sign_in.hash())).await;
    found.map_err(|error| if error.is_refusal() { signed_out() } else { error })
}

/// A stranger can point a name of their own at this server, and their page is then of the same origin as
/// our pages (DNS rebinding).
pub fn require_own_host(app: &App, parts: &Parts) -> Result<()> {
    let has_tls = parts.extensions.get::<Peer>().is_some_and(|peer| peer.has_tls);
    match is_own_host(&host(&parts.headers), has_tls, app.config.public_url.as_ref()) {
        true => Ok(()),
        false => Err(AccessError::ForeignHost.into()),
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
    is_own.then_some(()).ok_or_else(|| Error::from(AccessError::ForeignPage))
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
