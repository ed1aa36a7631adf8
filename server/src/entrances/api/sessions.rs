//! Creating, listing, showing, sharing and deleting sessions, and reading their usage.

use std::{sync::Arc, time::Duration};

use axum::{
    extract::State,
    http::{HeaderMap, StatusCode},
};
use paddock_protocol::{
    SessionId,
    api::{CreateSession, Page, Session, Sharing, UsageSample, User},
};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;

use super::SessionPath;
use crate::{
    entrances::http::{
        AppState,
        endpoint::documented,
        extract::{Json, Path, Query, idempotency_key},
        listing::{Labelled, Listing, Narrowing},
        paging::{Paging, single_page},
    },
    error::Result,
    identity::{authorization::Action, caller::Caller},
    platform::app::App,
    sessions::{
        self, StoredSession,
        create::create,
        settling::{DELETE_WAIT, is_gone, until_started},
        sharing,
    },
    workflows::runs,
};

pub fn routes() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::new()
        .routes(documented!(create_session, list_sessions))
        .routes(documented!(get_session, delete_session))
        .routes(documented!(set_sharing))
        .routes(documented!(get_usage))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Wait {
    /// Answer when the change has taken effect, instead of at once.
    pub wait: Option<bool>,
}

/// Create a session
///
/// With `wait`, a session that fails to start is removed again, and the answer is an error with the
/// code `start_failed`. Without it, such a session stays, as `failed`, until it is deleted.
#[utoipa::path(
    post, path = "/v1/sessions", tag = "sessions", request_body = CreateSession,
    params(Wait, ("Idempotency-Key" = Option<String>, Header, description = "Makes a retry return the same session.")),
    responses((status = 201, body = Session)),
)]
async fn create_session(
    State(app): AppState,
    Caller { user, .. }: Caller,
    Query(Wait { wait }): Query<Wait>,
    headers: HeaderMap,
    Json(request): Json<CreateSession>,
) -> Result<(StatusCode, Json<Session>)> {
    let id = create(&app, &user, request, idempotency_key(&headers)?).await?;
    // A retry may come long after, when the user has left the team.
    let stored = sessions::find(&app.db, &user, &id.to_string(), |it| Action::Use(it.team)).await?;
    if wait != Some(true) {
        return Ok((StatusCode::CREATED, Json(stored.shown_to(&app, &user))));
    }
    Ok((StatusCode::CREATED, Json(started(&app, &user, id).await?)))
}

/// Waits for a new session, and returns the session as its creator sees it.
pub async fn started(app: &App, user: &User, id: SessionId) -> Result<Session> {
    until_started(app, user, id).await?;
    Ok(sessions::load(&app.db, id).await?.shown_to(app, user))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Filter {
    /// Include deleted sessions.
    all: Option<bool>,
}

/// List sessions, newest first
#[utoipa::path(get, path = "/v1/sessions", tag = "sessions", params(Filter, Narrowing, Labelled, Paging), responses((status = 200, body = Page<Session>)))]
async fn list_sessions(
    State(app): AppState,
    Caller { user, .. }: Caller,
    Query(Filter { all }): Query<Filter>,
    Listing(filter): Listing,
    Query(paging): Query<Paging>,
) -> Result<Json<Page<Session>>> {
    let stored = sessions::list(
        &app.db,
        &user,
        &filter,
        all == Some(true),
        paging.cursor,
        paging.rows_to_fetch()?,
    )
    .await?;
    let sessions = stored.into_iter().map(|stored| stored.shown_to(&app, &user));
    paging.page(sessions.collect(), |session| session.id.0)
}

/// Show a session
#[utoipa::path(
    get, path = "/v1/sessions/{session}", tag = "sessions",
    params(SessionPath),
    responses((status = 200, body = Session)),
)]
async fn get_session(
    State(app): AppState,
    caller: Caller,
    Path(reference): Path<String>,
) -> Result<Json<Session>> {
    let stored =
        sessions::find(&app.db, &caller.user, &reference, |it| Action::View(it.team)).await?;
    Ok(Json(stored.shown_to(&app, &caller.user)))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Force {
    /// Delete a run's session even if its work is not saved.
    force: Option<bool>,
}

/// Delete a session and its disk
///
/// Its name is free at once, and its audit trail stays. If its host is offline, the session stays
/// `deleting` until the host is back. A run in it is cancelled first, or saved again if the session has
/// woken since the run ended. The delete is refused unless all its work is saved within two minutes.
#[utoipa::path(
    delete, path = "/v1/sessions/{session}", tag = "sessions",
    params(SessionPath, Wait, Force),
    responses((status = 200, body = Session)),
)]
async fn delete_session(
    State(app): AppState,
    Caller { user, .. }: Caller,
    Path(reference): Path<String>,
    Query(Wait { wait }): Query<Wait>,
    Query(Force { force }): Query<Force>,
) -> Result<Json<Session>> {
    let stored = sessions::find(&app.db, &user, &reference, StoredSession::control).await?;
    runs::delete_session(&app, &user.name, stored.session.id, force == Some(true)).await?;
    let limit = if wait == Some(true) { DELETE_WAIT } else { Duration::ZERO };
    Ok(Json(sessions::wait(&app, stored.session.id, limit, is_gone).await?.shown_to(&app, &user)))
}

/// Make a session private, or share it with its team
#[utoipa::path(
    put, path = "/v1/sessions/{session}/sharing", tag = "sessions", request_body = Sharing, params(SessionPath),
    responses((status = 200, body = Session)),
)]
async fn set_sharing(
    State(app): AppState,
    Caller { user, .. }: Caller,
    Path(reference): Path<String>,
    Json(Sharing { private }): Json<Sharing>,
) -> Result<Json<Session>> {
    let id = sessions::find(&app.db, &user, &reference, StoredSession::control).await?.session.id;
    sharing::set_private(&app.db, &user.name, id, private).await?;
    Ok(Json(sessions::load(&app.db, id).await?.shown_to(&app, &user)))
}

/// Get a session's CPU, memory and traffic over the last hour
///
/// Its host keeps these in memory, so they are empty while that is away.
#[utoipa::path(get, path = "/v1/sessions/{session}/usage", tag = "sessions", params(SessionPath), responses((status = 200, body = Page<UsageSample>)))]
async fn get_usage(
    State(app): AppState,
    caller: Caller,
    Path(reference): Path<String>,
) -> Result<Json<Page<UsageSample>>> {
    let stored =
        sessions::find(&app.db, &caller.user, &reference, |it| Action::View(it.team)).await?;
    Ok(single_page(app.links.usage(stored.host, stored.session.id).await))
}
