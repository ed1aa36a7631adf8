//! Snapshots, restores and forks. These routes answer when the work is done. The work goes on if the caller
//! leaves.

use std::sync::Arc;

use axum::{extract::State, http::StatusCode};
use futures_util::future::join_all;
use paddock_protocol::{
    SessionId, SnapshotId,
    api::{
        CreateSnapshot, Fork, Page, Rescue, RestoreSession, RestoredSession, Session, Snapshot,
        User,
    },
};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;

use super::SessionPath;
use crate::{
    entrances::{
        api,
        http::{
            AppState,
            endpoint::documented,
            extract::{Json, Path, Query},
            paging::{self, Paging},
        },
    },
    error::{Error, Result, SnapshotError},
    identity::{authorization::Action, caller::Caller},
    platform::app::App,
    sessions::{
        self, StoredSession, create,
        snapshots::{self, Filter, outcomes, restore::restore},
    },
};

pub fn routes() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::new()
        .routes(documented!(create_snapshot))
        .routes(documented!(list_snapshots))
        .routes(documented!(get_snapshot, delete_snapshot))
        .routes(documented!(restore_session))
        .routes(documented!(fork_session))
        .routes(documented!(rescue_session))
}

/// Take a snapshot of a session
#[utoipa::path(
    post, path = "/v1/sessions/{session}/snapshots", tag = "snapshots", request_body = CreateSnapshot,
    params(SessionPath), responses((status = 201, body = Snapshot)),
)]
async fn create_snapshot(
    State(app): AppState,
    Caller { user, .. }: Caller,
    Path(reference): Path<String>,
    Json(CreateSnapshot { label }): Json<CreateSnapshot>,
) -> Result<(StatusCode, Json<Snapshot>)> {
    let session =
        sessions::find(&app.db, &user, &reference, |it| Action::Use(it.team)).await?.session.id;
    let id = snapshots::take(&app.db, &user, session, &label).await?;
    outcomes::await_snapshot(&app, session, id).await?;
    let taken =
        snapshots::find(&app.db, &user, &id.to_string(), None, |it| Action::View(it.team)).await?;
    Ok((StatusCode::CREATED, Json(taken.snapshot)))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Of {
    /// A name, `name.team`, or an id.
    session: Option<String>,
}

/// List snapshots, newest first
#[utoipa::path(get, path = "/v1/snapshots", tag = "snapshots", params(Of, Paging), responses((status = 200, body = Page<Snapshot>)))]
async fn list_snapshots(
    State(app): AppState,
    Caller { user, .. }: Caller,
    Query(of): Query<Of>,
    Query(paging): Query<Paging>,
) -> Result<Json<Page<Snapshot>>> {
    let mut filter = Filter { before: paging.cursor, ..Filter::default() };
    if let Some(reference) = of.session {
        filter.session = Some(
            sessions::find(&app.db, &user, &reference, |it| Action::View(it.team))
                .await?
                .session
                .id,
        );
    }
    let found = snapshots::list(&app.db, &user, filter, paging.rows_to_fetch()?).await?;
    paging.page(found.into_iter().map(|stored| stored.snapshot).collect(), |snapshot| snapshot.id.0)
}

/// Show a snapshot
#[utoipa::path(
    get, path = "/v1/snapshots/{snapshot}", tag = "snapshots",
    params(("snapshot" = String, Path, description = "`SESSION:LABEL`, a label, or an id.")), responses((status = 200, body = Snapshot)),
)]
async fn get_snapshot(
    State(app): AppState,
    caller: Caller,
    Path(reference): Path<String>,
) -> Result<Json<Snapshot>> {
    Ok(Json(
        snapshots::find(&app.db, &caller.user, &reference, None, |it| Action::View(it.team))
            .await?
            .snapshot,
    ))
}

/// Delete a snapshot
///
/// Sessions that were made from it are not affected. The snapshot that a run's checks start from is
/// refused with `in_use`, until the run has ended and its session has been deleted.
#[utoipa::path(
    delete, path = "/v1/snapshots/{snapshot}", tag = "snapshots",
    params(("snapshot" = String, Path, description = "`SESSION:LABEL`, a label, or an id.")), responses((status = 204, description = "Done.")),
)]
async fn delete_snapshot(
    State(app): AppState,
    Caller { user, .. }: Caller,
    Path(reference): Path<String>,
) -> Result<StatusCode> {
    let stored = snapshots::find(&app.db, &user, &reference, None, |it| Action::Control {
        team: it.team,
        owner: it.owner,
    })
    .await?;
    snapshots::delete(&app.db, &user, &stored).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Put a session back to a snapshot
///
/// Its present state is kept as a snapshot for 24 hours. If the restore fails, the session carries on
/// as it was. The session of a run that has not ended is refused with `in_use`.
#[utoipa::path(
    post, path = "/v1/sessions/{session}/restore", tag = "snapshots", request_body = RestoreSession,
    params(SessionPath), responses((status = 200, body = RestoredSession)),
)]
async fn restore_session(
    State(app): AppState,
    Caller { user, .. }: Caller,
    Path(reference): Path<String>,
    Json(RestoreSession { snapshot, disk_only }): Json<RestoreSession>,
) -> Result<Json<RestoredSession>> {
    let session =
        sessions::find(&app.db, &user, &reference, StoredSession::control).await?.session.id;
    let from = snapshots::find(&app.db, &user, &snapshot, Some(session), |it| Action::Use(it.team))
        .await?;
    let restored = restore(&app, &user, session, &from, disk_only).await?;
    let session = restored.stored.shown_to(&app, &user);
    Ok(Json(RestoredSession { session, kept_snapshot: restored.kept }))
}

/// Waits for the sessions that are made from a new snapshot. Once the snapshot has been taken, the new
/// sessions need nothing of the original session, so only their own outcomes count.
pub async fn all_started(
    app: &App,
    user: &User,
    snapshot: SnapshotId,
    copies: Vec<SessionId>,
) -> Result<Vec<Session>> {
    let starts = copies.into_iter().map(|copy| api::sessions::started(app, user, copy));
    let mut started = Vec::new();
    let mut errors = Vec::new();
    for outcome in join_all(starts).await {
        match outcome {
            Ok(session) => started.push(session),
            Err(error) => errors.push(error),
        }
    }
    let mut errors = errors.into_iter();
    let Some(first) = errors.next() else { return Ok(started) };
    if started.is_empty()
        && first.is_refusal()
        && let Some(reason) = outcomes::failed_snapshot(&app.db, snapshot).await?
    {
        return Err(Error::from(SnapshotError::Failed(reason)).noting("No new session was made"));
    }
    let error = errors.fold(first, |error, other| error.noting(&other.to_string()));
    let names: Vec<&str> = started.iter().map(|session| session.name.as_str()).collect();
    match names[..] {
        [] => Err(error),
        _ => Err(error.noting(&format!("These were made, and stay: {}", names.join(", ")))),
    }
}

/// Fork a session into new ones, with its processes still running
///
/// If a name is taken or the host has no room, none is made. A fork that does not start is removed,
/// and the error names the forks that stay.
#[utoipa::path(
    post, path = "/v1/sessions/{session}/fork", tag = "snapshots", request_body = Fork,
    params(SessionPath), responses((status = 201, body = Page<Session>)),
)]
async fn fork_session(
    State(app): AppState,
    Caller { user, .. }: Caller,
    Path(reference): Path<String>,
    Json(Fork { names }): Json<Fork>,
) -> Result<(StatusCode, Json<Page<Session>>)> {
    let parent =
        sessions::find(&app.db, &user, &reference, |it| Action::Use(it.team)).await?.session.id;
    let (snapshot, forks) = create::fork(&app.db, &user, parent, &names).await?;
    let items = all_started(&app, &user, snapshot, forks).await?;
    Ok((StatusCode::CREATED, paging::single_page(items)))
}

/// Get at the files of a session that does not start
///
/// This makes a `base` session with no egress, and a copy of the other's disk at `/rescue`.
#[utoipa::path(
    post, path = "/v1/sessions/{session}/rescue", tag = "snapshots", request_body = Rescue,
    params(SessionPath), responses((status = 201, body = Session)),
)]
async fn rescue_session(
    State(app): AppState,
    Caller { user, .. }: Caller,
    Path(reference): Path<String>,
    Json(Rescue { name }): Json<Rescue>,
) -> Result<(StatusCode, Json<Session>)> {
    let broken =
        sessions::find(&app.db, &user, &reference, |it| Action::Use(it.team)).await?.session.id;
    let (snapshot, rescuer) = create::rescue(&app, &user, broken, name).await?;
    let mut started = all_started(&app, &user, snapshot, vec![rescuer]).await?;
    Ok((StatusCode::CREATED, Json(started.remove(0))))
}
