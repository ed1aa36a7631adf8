//! Reading the audit trail.

use std::sync::Arc;

use axum::{
    body::Body,
    extract::State,
    http::header,
    response::{IntoResponse, Response},
};
use paddock_protocol::{
    api::{EventFilter, ExportFilter, Page, Summary},
    event::Event,
};
use utoipa_axum::router::OpenApiRouter;
use uuid::Uuid;

use super::SessionPath;
use crate::{
    entrances::http::{
        AppState,
        endpoint::documented,
        extract::{Json, Path, Query},
        paging::page_size,
    },
    error::{self, Error, Result, SessionError},
    identity::{authorization::Action, caller::Caller},
    platform::{app::App, objects},
    sessions::{self, timeline},
    trail::{search::Cursor, summary},
};

pub fn routes() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::new()
        .routes(documented!(list_events))
        .routes(documented!(summarise))
        .routes(documented!(export))
        .routes(documented!(get_recording))
}

/// List audit events, oldest first
#[utoipa::path(get, path = "/v1/events", tag = "audit", params(EventFilter), responses((status = 200, body = Page<Event>)))]
async fn list_events(
    State(app): AppState,
    caller: Caller,
    Query(filter): Query<EventFilter>,
) -> Result<Json<Page<Event>>> {
    let follow = filter.follow == Some(true);
    let page = next_page(&app, &caller, filter);
    Ok(Json(if follow { caller.while_entitled(&app, page).await? } else { page.await? }))
}

async fn next_page(app: &App, caller: &Caller, filter: EventFilter) -> Result<Page<Event>> {
    let size = page_size(filter.limit)?;
    let cursor = match &filter.cursor {
        Some(text) => Cursor::parse(text)
            .ok_or_else(|| Error::invalid("`cursor` is not one that this route gave"))?,
        None => Cursor::default(),
    };
    let search = timeline::search(&app.db, &caller.user, filter).await?;
    search.next_page(app, cursor, size).await
}

/// Sum up sessions, files changed, destinations contacted, pushes, secrets used and gaps
#[utoipa::path(get, path = "/v1/events/summary", tag = "audit", params(EventFilter), responses((status = 200, body = Summary)))]
async fn summarise(
    State(app): AppState,
    caller: Caller,
    Query(filter): Query<EventFilter>,
) -> Result<Json<Summary>> {
    let limit = page_size(filter.limit)?;
    summary::of(&app.db, &timeline::search(&app.db, &caller.user, filter).await?, limit)
        .await
        .map(Json)
}

/// Export a trail as a signed bundle, for `paddock verify`
///
/// With `team`, `since` or `until`, the bundle has that part of several trails. With a period alone, it has every
/// trail. With no parameter, it has the trail of administration. Those last two are for admins.
#[utoipa::path(
    get, path = "/v1/events/export", tag = "audit", params(ExportFilter),
    responses((status = 200, content_type = "application/jsonl", body = String)),
)]
async fn export(
    State(app): AppState,
    caller: Caller,
    Query(filter): Query<ExportFilter>,
) -> Result<Response> {
    let trail = timeline::export(app.clone(), &caller.user, filter).await?;
    let body = Body::from_stream(caller.guard(app, trail));
    Ok(([(header::CONTENT_TYPE, "application/jsonl")], body).into_response())
}

/// Get a terminal recording
///
/// Its id is in its `recording` event. It holds whatever escape sequences the guest sent.
#[utoipa::path(
    get, path = "/v1/sessions/{session}/recordings/{recording}", tag = "audit",
    params(SessionPath, ("recording" = Uuid, Path)),
    responses((status = 200, content_type = "application/x-asciicast", body = String)),
)]
async fn get_recording(
    State(app): AppState,
    caller: Caller,
    Path((reference, id)): Path<(String, Uuid)>,
) -> Result<Response> {
    let stored =
        sessions::find(&app.db, &caller.user, &reference, |it| Action::View(it.team)).await?;
    let missing =
        || Error::from(SessionError::RecordingNotFound { name: stored.session.name.to_string() });
    let cast =
        error::unless_missing(app.objects.bytes(&objects::recording(stored.session.id, id)).await)?
            .ok_or_else(missing)?;
    Ok(([(header::CONTENT_TYPE, "application/x-asciicast")], cast).into_response())
}
