//! Quarantines and blocks. These routes answer once the hosts have confirmed.

use std::sync::Arc;

use axum::{extract::State, http::StatusCode};
use paddock_protocol::{
    api::{Block, ChangeBlock, ChangeQuarantine, CopyEvidence, Page, Quarantine, Release, Session},
    policy::Rule,
};
use utoipa_axum::router::OpenApiRouter;

use super::{SessionPath, snapshots::all_started};
use crate::{
    entrances::http::{
        AppState,
        endpoint::documented,
        extract::{Json, Path},
        paging::single_page,
    },
    error::Result,
    identity::caller::Caller,
    platform::app::App,
    sessions::containment::{blocks, evidence, quarantine},
    workflows::release,
};

pub fn routes() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::new()
        .routes(documented!(add_quarantine, list_quarantines))
        .routes(documented!(lift_quarantine))
        .routes(documented!(copy_evidence))
        .routes(documented!(add_block, list_blocks))
        .routes(documented!(remove_block))
}

/// Put a session, a user's work, a team or everything in quarantine
///
/// The answer comes once egress and secrets are cut and the VMs are paused. If a host has not confirmed that, the
/// answer is an error that names the host, with the code `host_offline` or `not_contained`. The quarantine then
/// stands all the same, and the request can be repeated.
#[utoipa::path(post, path = "/v1/quarantines", tag = "containment", request_body = ChangeQuarantine, responses((status = 201, body = Quarantine)))]
async fn add_quarantine(
    State(app): AppState,
    caller: Caller,
    Json(request): Json<ChangeQuarantine>,
) -> Result<(StatusCode, Json<Quarantine>)> {
    Ok((StatusCode::CREATED, Json(quarantine::impose(&app, &caller.user, &request).await?)))
}

/// List quarantines, oldest first
#[utoipa::path(get, path = "/v1/quarantines", tag = "containment", responses((status = 200, body = Page<Quarantine>)))]
async fn list_quarantines(State(app): AppState, caller: Caller) -> Result<Json<Page<Quarantine>>> {
    quarantine::list(&app.db, &caller.user, None).await.map(single_page)
}

/// Lift a quarantine
///
/// The sessions that the quarantine has paused are woken, and their runs carry on.
#[utoipa::path(post, path = "/v1/quarantines/lift", tag = "containment", request_body = ChangeQuarantine, responses((status = 200, body = Release)))]
async fn lift_quarantine(
    State(app): AppState,
    caller: Caller,
    Json(request): Json<ChangeQuarantine>,
) -> Result<Json<Release>> {
    release::lift(&app, &caller.user, &request).await.map(Json)
}

/// Copy a session in quarantine into a new one that has no network
#[utoipa::path(
    post, path = "/v1/sessions/{session}/evidence", tag = "containment", request_body = CopyEvidence,
    params(SessionPath), responses((status = 201, body = Session)),
)]
async fn copy_evidence(
    State(app): AppState,
    Caller { user, .. }: Caller,
    Path(reference): Path<String>,
    Json(request): Json<CopyEvidence>,
) -> Result<(StatusCode, Json<Session>)> {
    let (snapshot, copy) = evidence::copy(&app, &user, &reference, request).await?;
    let mut started = all_started(&app, &user, snapshot, vec![copy]).await?;
    Ok((StatusCode::CREATED, Json(started.remove(0))))
}

/// Block a destination for the whole installation
///
/// The answer comes once every host has cut its connections there. An error names each host that has not.
#[utoipa::path(post, path = "/v1/blocks", tag = "containment", request_body = ChangeBlock, responses((status = 201, body = Block)))]
async fn add_block(
    State(app): AppState,
    caller: Caller,
    Json(request): Json<ChangeBlock>,
) -> Result<(StatusCode, Json<Block>)> {
    Ok((StatusCode::CREATED, Json(blocks::add(&app, &caller.user, request).await?)))
}

/// List blocks
#[utoipa::path(get, path = "/v1/blocks", tag = "containment", responses((status = 200, body = Page<Block>)))]
async fn list_blocks(State(app): AppState, _: Caller) -> Result<Json<Page<Block>>> {
    blocks::list(&app.db).await.map(single_page)
}

/// Remove a block
#[utoipa::path(delete, path = "/v1/blocks/{rule}", tag = "containment", params(("rule" = String, Path)), responses((status = 204, description = "Done.")))]
async fn remove_block(
    State(app): AppState,
    caller: Caller,
    Path(rule): Path<Rule>,
) -> Result<StatusCode> {
    blocks::remove(&app, &caller.user, &rule).await.map(|()| StatusCode::NO_CONTENT)
}
