//! Reading the audit trail.

use std::sync::Arc;

use axum::{
    body::Body,
    extract::State,
    http::header,
    response::{IntoResponse, Response},
};
use paddock_protocol::{
    api::{EventFilter, Page, Summary},
    event::{self, Detail, Event},
};
use serde::Deserialize;
use tokio::time::{Instant, timeout_at};
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use uuid::Uuid;

use super::{AppState, SessionPath};
use crate::{
    entrances::http::{
        endpoint::documented,
        extract::{Json, Path, Query},
        paging::page_size,
    },
    error::{Error, Result},
    identity::{self, Action, credentials::Caller},
    platform::{
        app::App,
        changes::{Change, LONG_POLL},
        objects,
    },
    sessions,
    trail::{
        self, bundle,
        search::{Cursor, Found, Search},
        summary,
    },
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
    let (follow, size) = (filter.follow.unwrap_or(false), page_size(filter.limit)?);
    let mut cursor = match &filter.cursor {
        Some(text) => Cursor::parse(text)
            .ok_or_else(|| Error::invalid("`cursor` is not one that this route gave"))?,
        None => Cursor::default(),
    };
    let search = Search::new(&app.db, &caller.user, filter).await?;
    let (mut changes, deadline) =
        (app.changes.subscribe(|change| change == Change::Events), Instant::now() + LONG_POLL);
    let Found { events: rows, is_full } = loop {
        let newest = sqlx::query_scalar!("select max(id) from events").fetch_one(&app.db).await?;
        let rows = search.page(&app.db, cursor, size).await?;
        if !rows.events.is_empty() || !follow {
            break rows;
        }
        // Nothing up to here matches, so it need not be read again.
        cursor.id = cursor.id.max(newest.unwrap_or(0));
        let news = changes.next();
        if timeout_at(deadline, news).await.is_err() || Instant::now() >= deadline {
            break rows;
        }
    };
    let last = rows.last().map_or(cursor, |(cursor, _)| *cursor);
    let next_cursor = (follow || is_full).then(|| last.text());
    Ok(Page { items: rows.into_iter().map(|(_, event)| event).collect(), next_cursor })
}

/// Sum up files changed, destinations contacted, secrets used and gaps
#[utoipa::path(get, path = "/v1/events/summary", tag = "audit", params(EventFilter), responses((status = 200, body = Summary)))]
async fn summarise(
    State(app): AppState,
    caller: Caller,
    Query(filter): Query<EventFilter>,
) -> Result<Json<Summary>> {
    let limit = page_size(filter.limit)?;
    summary::of(&app.db, &Search::new(&app.db, &caller.user, filter).await?, limit).await.map(Json)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct Trail {
    /// Without it, the trail of administration, which only an admin may export.
    session: Option<String>,
}

/// Export a trail as a signed bundle, for `paddock verify`
#[utoipa::path(
    get, path = "/v1/events/export", tag = "audit", params(Trail),
    responses((status = 200, content_type = "application/jsonl", body = String)),
)]
async fn export(
    State(app): AppState,
    caller: Caller,
    Query(Trail { session }): Query<Trail>,
) -> Result<Response> {
    let user = &caller.user;
    let action = event::Action::new(&user.name, "audit.export", None);
    let session = match session {
        Some(reference) => Some(
            sessions::find(&app.db, user, &reference, |it| Action::View(it.team)).await?.session.id,
        ),
        None => identity::require_inspector(user).map(|()| None)?,
    };
    let mut tx = app.db.begin().await?;
    match session {
        Some(session) => trail::record(&mut tx, session, Detail::Api(action)).await?,
        None => trail::administration(&mut tx, None, action).await?,
    }
    tx.commit().await?;
    let trail = bundle::export(app.clone(), session).await?;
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
    let missing = || {
        Error::not_found(format!(
            "there is no such recording. `paddock recording ls {}` lists them",
            stored.session.name
        ))
    };
    let cast = objects::unless_missing(
        app.objects.bytes(&objects::recording(stored.session.id, id)).await,
    )?
    .ok_or_else(missing)?;
    Ok(([(header::CONTENT_TYPE, "application/x-asciicast")], cast).into_response())
}
