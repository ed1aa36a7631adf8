//! The name and address on the caller's commits.

use std::sync::Arc;

use axum::{extract::State, http::StatusCode};
use paddock_protocol::api::{CommitIdentity, SetCommitIdentity};
use utoipa_axum::router::OpenApiRouter;

use crate::{
    entrances::http::{AppState, endpoint::documented, extract::Json},
    error::Result,
    identity::{caller::Caller, git},
    platform::app::App,
    workflows::git_identity,
};

pub fn routes() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::new().routes(documented!(get_git_identity, set_git_identity, reset_git_identity))
}

/// The name and address on the caller's commits
#[utoipa::path(get, path = "/v1/me/git", tag = "people", responses((status = 200, body = CommitIdentity)))]
async fn get_git_identity(State(app): AppState, caller: Caller) -> Result<Json<CommitIdentity>> {
    git::load(&app.db, caller.user.id).await.map(Json)
}

/// Set the name or the address on the caller's commits
///
/// The caller's sessions follow at once. A run keeps the identity that it was started with.
#[utoipa::path(
    patch, path = "/v1/me/git", tag = "people", request_body = SetCommitIdentity,
    responses((status = 200, body = CommitIdentity)),
)]
async fn set_git_identity(
    State(app): AppState,
    caller: Caller,
    Json(change): Json<SetCommitIdentity>,
) -> Result<Json<CommitIdentity>> {
    git_identity::set(&app, &caller.user, Some(change)).await.map(Json)
}

/// Go back to the account's name and address for the caller's commits
#[utoipa::path(delete, path = "/v1/me/git", tag = "people", responses((status = 204, description = "Done.")))]
async fn reset_git_identity(State(app): AppState, caller: Caller) -> Result<StatusCode> {
    git_identity::set(&app, &caller.user, None).await.map(|_| StatusCode::NO_CONTENT)
}
