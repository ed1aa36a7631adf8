//! The dashboard. Pages are rendered here, and change nothing.
//!
//! Every change is a call to the API from `assets/forms.js`, with the browser's sign-in. So nothing is
//! authorized, checked or audited in two places.
//!
//! A page's team is the `team` in its address. A cookie only supplies the team to an address that names no
//! team.
//!
//! A navigation carries only the cookie, which is half of a sign-in ([`browser`]). The answer to a
//! navigation is an empty page, whose `assets/load.js` asks for the same address with both halves.

mod approvals;
mod assets;
mod charts;
mod containment;
mod denials;
mod policies;
mod runs;
mod sessions;
mod settings;
mod sign_in;
mod timeline;

use std::sync::Arc;

use askama::Template;
use axum::{
    Router,
    extract::{FromRequestParts, MatchedPath, Request, State},
    http::{HeaderValue, StatusCode, Uri, header, request::Parts},
    middleware::{self, Next},
    response::{Html, IntoResponse, Redirect, Response},
    routing::get,
};
use chrono::{DateTime, SecondsFormat, Utc};
use paddock_protocol::{
    Name, TeamId,
    api::{Session, Team, User, wire_name},
    text::is_bidi_control,
};
use serde::{Deserialize, Serialize};

use super::http::{AppState, browser, endpoint::endpoint};
use crate::{
    error::{Error, Result, TeamError},
    identity::{
        authorization::{self, Action},
        caller::Caller,
        teams,
    },
    platform::app::App,
};

const CONTENT_POLICY: &str = "default-src 'none'; script-src 'self'; connect-src 'self'; img-src 'self'; \
    form-action 'self'; base-uri 'none'; frame-ancestors 'none'; style-src 'self'";

/// The longest list of teams, and of one user's keys.
const MAX_LISTED: i64 = 1000;

type Page = Result<Response, Failure>;

/// An error, for a person with a browser.
struct Failure(Error);

/// Who is looking, and what the frame around every page needs.
pub struct Viewer {
    app: Arc<App>,
    caller: Caller,
    teams: Vec<Team>,
    /// The page's own team, for what belongs to a team.
    team: Team,
}

#[derive(Template)]
#[template(path = "failure.html")]
struct FailurePage {
    title: String,
    detail: String,
}

#[derive(Template)]
#[template(path = "loader.html")]
struct LoaderPage;

/// How templates show values.
trait Word: Serialize + Sized {
    /// A state or the like, as a word that is also its CSS class.
    fn word(&self) -> String {
        wire_name(self)
    }
}

trait Openness {
    /// Whether the session's policy only observes, so that traffic needs no rule.
    fn is_open(&self) -> bool;
}

trait Moment {
    /// The time as markup, which our script puts in the reader's time zone.
    fn shown(&self) -> askama::filters::Safe<String>;
}

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let problem = self.0.problem();
        let page = render(&FailurePage { title: problem.title, detail: problem.detail }).ok();
        (
            StatusCode::from_u16(problem.status).unwrap_or_default(),
            axum::Extension(self.0),
            page.unwrap_or_default(),
        )
            .into_response()
    }
}

impl FromRequestParts<Arc<App>> for Viewer {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self, Response> {
        if browser::session_cookie(app, parts).is_some() && browser::proof(&parts.headers).is_none()
        {
            return Err(render_loader(parts).into_response());
        }
        let caller = match browser::caller(app, parts).await {
            Ok(caller) => caller,
            Err(error) if !error.is_refusal() => return Err(Failure(error).into_response()),
            _ => return Err(sign_in::redirect(&parts.uri)),
        };
        let teams = teams::list(&app.db, &caller.user, None, MAX_LISTED).await;
        let teams = teams.map_err(|error| Failure(error).into_response())?;
        let team = choose_team(&teams, parts).map_err(|error| Failure(error).into_response())?;
        Ok(Self { app: app.clone(), caller, teams, team })
    }
}

/// The checks in these methods only decide which buttons are shown.
impl Viewer {
    fn user(&self) -> &User {
        &self.caller.user
    }

    fn may(&self, action: Action) -> bool {
        authorization::authorize(self.user(), action).is_ok()
    }

    fn may_here(&self, action: fn(TeamId) -> Action) -> bool {
        self.may(action(self.team.id))
    }
}

impl<T: Serialize> Word for T {}

impl Openness for Session {
    fn is_open(&self) -> bool {
        self.policy["mode"] == "observe"
    }
}

impl Moment for DateTime<Utc> {
    fn shown(&self) -> askama::filters::Safe<String> {
        let exact = self.to_rfc3339_opts(SecondsFormat::Secs, true);
        askama::filters::Safe(format!(
            r#"<time datetime="{exact}">{}</time>"#,
            self.format("%b %d, %H:%M:%S UTC")
        ))
    }
}

pub fn routes(app: Arc<App>) -> Router<Arc<App>> {
    Router::new()
        .route("/", get(async || Redirect::to("/sessions")))
        .route("/assets/{name}", get(endpoint!(assets::get)))
        .merge(sign_in::routes())
        .merge(sessions::routes())
        .merge(timeline::routes())
        .merge(approvals::routes())
        .merge(denials::routes())
        .merge(containment::routes())
        .merge(policies::routes())
        .merge(runs::routes())
        .merge(settings::routes())
        .route_layer(middleware::from_fn_with_state(app, check_host))
}

async fn check_host(State(app): AppState, request: Request, next: Next) -> Result<Response, Error> {
    let (parts, body) = request.into_parts();
    browser::require_own_host(&app, &parts)?;
    Ok(next.run(Request::from_parts(parts, body)).await)
}

/// Sets the security headers of every answer of ours. Whatever is not a page, such as a guest's file, can
/// do nothing in a browser.
pub async fn confine(mut response: Response) -> Response {
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, "default-src 'none'; frame-ancestors 'none'; sandbox"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}

fn render(page: &impl Template) -> Page {
    render_under(CONTENT_POLICY.to_owned(), page)
}

/// xterm.js writes styles of its own. These pages have no other text from a guest.
fn render_terminal(page: &impl Template) -> Page {
    render_under(format!("{CONTENT_POLICY} 'unsafe-inline'"), page)
}

/// The page that the loader fetches runs under the loader's policy, so the two pages must have the same
/// policy.
fn render_loader(parts: &Parts) -> Page {
    let route = parts.extensions.get::<MatchedPath>().map_or("", MatchedPath::as_str);
    match sessions::TERMINAL_ROUTES.contains(&route) {
        true => render_terminal(&LoaderPage),
        false => render(&LoaderPage),
    }
}

fn render_under(policy: String, page: &impl Template) -> Page {
    // Askama keeps text from being markup, but not from reversing the direction of the text that follows.
    let html = page.render().map_err(Error::internal)?.replace(is_bidi_control, "\u{fffd}");
    Ok(([(header::CONTENT_SECURITY_POLICY, policy)], Html(html)).into_response())
}

/// The team that an address names.
fn named_team(address: &Uri) -> Result<Option<Name>, Error> {
    #[derive(Deserialize)]
    struct InTeam {
        team: Option<Name>,
    }
    Ok(axum::extract::Query::<InTeam>::try_from_uri(address)?.0.team)
}

/// An address that names a team never leads to another team's page.
fn choose_team(teams: &[Team], parts: &Parts) -> Result<Team, Error> {
    let find = |name: &str| teams.iter().find(|team| team.name == name);
    let chosen = match named_team(&parts.uri)? {
        Some(name) => find(name.as_str())
            .ok_or_else(|| Error::from(TeamError::NotVisible { name: name.to_string() })),
        None => (browser::cookie(&parts.headers, "team").and_then(find).or(teams.first()))
            .ok_or_else(|| Error::from(TeamError::NoMembership)),
    };
    chosen.cloned()
}
