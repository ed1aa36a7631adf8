//! Adopting what waits after a restore from a backup.

use std::sync::Arc;

use axum::extract::State;
use paddock_protocol::api::{Adopt, Restoration, RestoredKeys, Session};
use utoipa_axum::router::OpenApiRouter;

use super::SessionPath;
use crate::{
    entrances::http::{
        AppState,
        endpoint::documented,
        extract::{Json, Path},
    },
    error::Result,
    identity::{authorization, caller::Caller, restored},
    platform::app::App,
    sessions::{self, StoredSession, adoption, policy::enforcement},
};

pub fn routes() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::new()
        .routes(documented!(get_restoration))
        .routes(documented!(adopt_session))
        .routes(documented!(adopt_keys))
}

/// List the sessions and keys that wait for an admin after a restore
#[utoipa::path(get, path = "/v1/restoration", tag = "server", responses((status = 200, body = Restoration)))]
async fn get_restoration(State(app): AppState, caller: Caller) -> Result<Json<Restoration>> {
    authorization::require_inspector(&caller.user)?;
    let sessions = adoption::list(&app.db).await?;
    Ok(Json(Restoration { sessions, keys: restored::list(&app.db).await? }))
}

/// Let a session that was held after a restore run again
///
/// Whatever was denied or revoked after the backup stays so.
#[utoipa::path(
    post, path = "/v1/restoration/sessions/{session}/adopt", tag = "server", request_body = Option<Adopt>,
    params(SessionPath), responses((status = 200, body = Session)),
)]
async fn adopt_session(
    State(app): AppState,
    caller: Caller,
    Path(reference): Path<String>,
    Json(Adopt { team }): Json<Adopt>,
) -> Result<Json<Session>> {
    authorization::require_admin(&caller.user)?;
    let stored = sessions::find(&app.db, &caller.user, &reference, StoredSession::control).await?;
    adoption::adopt(&app.db, &caller.user, &stored, team.as_ref()).await?;
    enforcement::enforced(&app, &[stored.session.id]).await?;
    Ok(Json(sessions::load(&app.db, stored.session.id).await?.session))
}

/// Let the API keys, SSH keys and sign-ins from a restored backup work again
///
/// First remove the users and keys that were removed after the backup.
#[utoipa::path(post, path = "/v1/restoration/keys/adopt", tag = "server", responses((status = 200, body = RestoredKeys)))]
async fn adopt_keys(State(app): AppState, caller: Caller) -> Result<Json<RestoredKeys>> {
    authorization::require_admin(&caller.user)?;
    caller.require_api_key()?;
    restored::adopt(&app.db, &caller.user).await.map(Json)
}
