//! Pausing, resuming, stopping and starting sessions.

use std::sync::Arc;

use axum::extract::State;
use paddock_protocol::{
    api::{Resize, Session, SessionState},
    host_link::Goal,
};
use utoipa_axum::router::OpenApiRouter;

use super::{SessionPath, sessions::Wait};
use crate::{
    entrances::http::{
        AppState,
        endpoint::documented,
        extract::{Json, Path, Query},
    },
    error::Result,
    identity::{authorization::Action, caller::Caller},
    platform::app::App,
    sessions::{self, StoredSession, lifecycle, settling},
};

pub fn routes() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::new()
        .routes(documented!(pause_session))
        .routes(documented!(resume_session))
        .routes(documented!(stop_session))
        .routes(documented!(start_session))
}

async fn answer(
    app: &App,
    caller: &Caller,
    stored: StoredSession,
    Wait { wait }: Wait,
    wanted: SessionState,
) -> Result<Json<Session>> {
    let now = match wait {
        Some(true) => settling::settle_from(app, &stored, wanted).await?,
        _ => sessions::load(&app.db, stored.session.id).await?,
    };
    Ok(Json(now.shown_to(app, &caller.user)))
}

/// Pause a session, keeping its memory and freeing the host's
#[utoipa::path(post, path = "/v1/sessions/{session}/pause", tag = "sessions", params(SessionPath, Wait), responses((status = 200, body = Session)))]
async fn pause_session(
    State(app): AppState,
    caller: Caller,
    Path(reference): Path<String>,
    Query(wait): Query<Wait>,
) -> Result<Json<Session>> {
    let stored = sessions::find(&app.db, &caller.user, &reference, StoredSession::control).await?;
    lifecycle::halt(&app.db, &caller.user.name, stored.session.id, Goal::Paused).await?;
    answer(&app, &caller, stored, wait, SessionState::Paused).await
}

/// Have a session run again
///
/// If its run has ended, this also gives it back its egress and secrets.
#[utoipa::path(post, path = "/v1/sessions/{session}/resume", tag = "sessions", params(SessionPath, Wait), responses((status = 200, body = Session)))]
async fn resume_session(
    State(app): AppState,
    caller: Caller,
    Path(reference): Path<String>,
    Query(wait): Query<Wait>,
) -> Result<Json<Session>> {
    let stored =
        sessions::find(&app.db, &caller.user, &reference, |it| Action::Use(it.team)).await?;
    lifecycle::resume(&app.db, &caller.user.name, stored.session.id).await?;
    answer(&app, &caller, stored, wait, SessionState::Running).await
}

/// Power a session off, keeping its disk
///
/// A later request waits for the stop, so the answer may show a session that is starting again.
#[utoipa::path(post, path = "/v1/sessions/{session}/stop", tag = "sessions", params(SessionPath, Wait), responses((status = 200, body = Session)))]
async fn stop_session(
    State(app): AppState,
    caller: Caller,
    Path(reference): Path<String>,
    Query(wait): Query<Wait>,
) -> Result<Json<Session>> {
    let stored = sessions::find(&app.db, &caller.user, &reference, StoredSession::control).await?;
    lifecycle::halt(&app.db, &caller.user.name, stored.session.id, Goal::Stopped).await?;
    answer(&app, &caller, stored, wait, SessionState::Stopped).await
}

/// Start a stopped session, at another size if need be
#[utoipa::path(
    post, path = "/v1/sessions/{session}/start", tag = "sessions", request_body = Option<Resize>,
    params(SessionPath, Wait), responses((status = 200, body = Session)),
)]
async fn start_session(
    State(app): AppState,
    caller: Caller,
    Path(reference): Path<String>,
    Query(wait): Query<Wait>,
    Json(resize): Json<Resize>,
) -> Result<Json<Session>> {
    let stored = sessions::find(&app.db, &caller.user, &reference, StoredSession::control).await?;
    lifecycle::run(&app.db, &caller.user.name, stored.session.id, resize).await?;
    answer(&app, &caller, stored, wait, SessionState::Running).await
}
