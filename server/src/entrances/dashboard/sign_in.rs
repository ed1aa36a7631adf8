//! Signing a browser in and out, and approving a `paddock login`.

use std::sync::Arc;

use askama::Template;
use axum::{
    Extension, Router,
    extract::State,
    http::{HeaderMap, StatusCode, Uri},
    response::{AppendHeaders, IntoResponse, Redirect, Response},
    routing::{get, post},
};
use chrono::TimeDelta;
use paddock_protocol::{template::Digest, text::printable};
use serde::Deserialize;

use super::{Page, Viewer, named_team, render};
use crate::{
    entrances::http::{
        AppState,
        browser::{self, Cookies, PROOF, SESSION},
        endpoint::endpoint,
        extract::{Json, Path, Query},
    },
    error::{AccessError, Error, Result},
    identity::{
        caller::Caller,
        oidc,
        sign_in::{self, SignIn},
    },
    platform::{app::App, peers::Peer},
};

const PENDING: &str = "paddock-oidc";
const ATTEMPTS_PER_MINUTE: u32 = 30;

pub fn routes() -> Router<Arc<App>> {
    Router::new()
        .route("/sign-in", get(endpoint!(form)).post(endpoint!(redeem)))
        .route("/sign-in/oidc", get(endpoint!(begin)))
        .route(oidc::CALLBACK, get(endpoint!(finish)))
        .route("/sign-out", post(endpoint!(sign_out)))
        .route("/approve/{hash}", get(endpoint!(approve)))
}

fn count_attempt(app: &App, peer: Peer) -> Result<()> {
    match app.sign_ins.admit(peer.address, ATTEMPTS_PER_MINUTE) {
        true => Ok(()),
        false => Err(AccessError::TooManyAttempts.into()),
    }
}

pub fn redirect(wanted: &Uri) -> Response {
    let next = match named_team(wanted) {
        Ok(Some(team)) => format!("{}?team={team}", wanted.path()),
        _ => wanted.path().to_owned(),
    };
    let next: String = url::form_urlencoded::byte_serialize(next.as_bytes()).collect();
    Redirect::to(&format!("/sign-in?next={next}")).into_response()
}

#[derive(Deserialize)]
struct Next {
    next: Option<String>,
}

impl Next {
    /// The path of one of our own pages, whatever the link said.
    fn path(self) -> String {
        let is_plain = |path: &String| {
            path.len() < 200
                && path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/-.?=".contains(&byte))
        };
        self.next
            .filter(|path| path.starts_with('/') && !path.contains("//") && is_plain(path))
            .unwrap_or("/sessions".to_owned())
    }
}

#[derive(Template)]
#[template(path = "sign_in.html")]
struct SignInPage {
    has_oidc: bool,
    next: String,
}

async fn form(State(app): AppState, Query(next): Query<Next>) -> Page {
    render(&SignInPage { has_oidc: app.config.oidc.is_some(), next: next.path() })
}

#[derive(Deserialize)]
struct Code {
    code: String,
}

async fn redeem(
    State(app): AppState,
    Extension(peer): Extension<Peer>,
    headers: HeaderMap,
    Json(Code { code }): Json<Code>,
) -> Result<Response> {
    count_attempt(&app, peer)?;
    browser::require_own_page(&app, &headers)?;
    let sign_in = SignIn::generate(browser::host(&headers));
    sign_in::redeem(&app.db, &code, &sign_in).await?;
    let cookie = Cookies::of(&app, peer).set(SESSION, &sign_in.cookie, sign_in::LIFETIME);
    Ok((StatusCode::NO_CONTENT, [cookie], [(PROOF, sign_in.proof)]).into_response())
}

async fn begin(
    State(app): AppState,
    Extension(peer): Extension<Peer>,
    Query(next): Query<Next>,
) -> Page {
    count_attempt(&app, peer)?;
    let (url, pending) = oidc::begin(&app, next.path()).await?;
    Ok(([Cookies::of(&app, peer).set(PENDING, &pending, oidc::LIFETIME)], Redirect::to(&url))
        .into_response())
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Callback {
    state: String,
    code: Option<String>,
    error: String,
}

/// Hands the proof to our script, which then goes on to `next`.
#[derive(Template)]
#[template(path = "signed_in.html")]
struct SignedInPage {
    proof: String,
    next: String,
}

async fn finish(
    State(app): AppState,
    Extension(peer): Extension<Peer>,
    headers: HeaderMap,
    Query(answer): Query<Callback>,
) -> Page {
    count_attempt(&app, peer)?;
    let cookies = Cookies::of(&app, peer);
    let said: String = printable(&answer.error).chars().take(40).collect();
    let code = answer
        .code
        .ok_or_else(|| Error::from(AccessError::ProviderRefused { said: said.to_string() }))?;
    let sign_in = SignIn::generate(browser::host(&headers));
    let pending = cookies.get(&headers, PENDING);
    let next = oidc::finish(&app, pending, &answer.state, code, &sign_in).await?;
    let set = [
        cookies.set(SESSION, &sign_in.cookie, sign_in::LIFETIME),
        cookies.set(PENDING, "", TimeDelta::zero()),
    ];
    Ok((AppendHeaders(set), render(&SignedInPage { proof: sign_in.proof, next })?).into_response())
}

async fn sign_out(
    State(app): AppState,
    Extension(peer): Extension<Peer>,
    caller: Caller,
) -> Result<Response> {
    sign_in::close(&app.db, &caller).await?;
    Ok((StatusCode::NO_CONTENT, [Cookies::of(&app, peer).set(SESSION, "", TimeDelta::zero())])
        .into_response())
}

#[derive(Template)]
#[template(path = "approve.html")]
struct ApprovePage {
    viewer: Viewer,
    hash: Digest,
    code: String,
}

async fn approve(viewer: Viewer, Path(hex): Path<String>) -> Page {
    let hash: Digest = format!("sha256:{hex}").parse().map_err(Error::invalid)?;
    render(&ApprovePage { viewer, code: hex::encode(&hash.0[..4]), hash })
}
