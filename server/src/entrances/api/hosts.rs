//! Listing hosts, letting new hosts enrol, and taking hosts out of service.

use std::sync::Arc;

use axum::{extract::State, http::StatusCode};
use paddock_protocol::{
    Name,
    api::{Drain, ExpiringToken, Host, Page},
};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;

use crate::{
    catalog::hosts::{self, enrolment},
    entrances::http::{
        AppState,
        endpoint::documented,
        extract::{Json, Path, Query},
        paging::Paging,
    },
    error::Result,
    identity::{authorization, caller::Caller},
    platform::app::App,
    workflows::fencing,
};

pub fn routes() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::new()
        .routes(documented!(list_hosts))
        .routes(documented!(create_enrolment_token))
        .routes(documented!(drain_host))
        .routes(documented!(revoke_host))
        .routes(documented!(fence_host))
}

/// List hosts
#[utoipa::path(get, path = "/v1/hosts", tag = "hosts", params(Paging), responses((status = 200, body = Page<Host>)))]
async fn list_hosts(
    State(app): AppState,
    caller: Caller,
    Query(paging): Query<Paging>,
) -> Result<Json<Page<Host>>> {
    authorization::require_inspector(&caller.user)?;
    let mut all = hosts::list(&mut *app.db.acquire().await?).await?;
    all.retain(|host| paging.cursor.is_none_or(|cursor| host.id.0 > cursor));
    paging.page(all, |host| host.id.0)
}

/// Create a token with which one host can enrol, within a day
#[utoipa::path(post, path = "/v1/enrolment-tokens", tag = "hosts", responses((status = 201, body = ExpiringToken)))]
async fn create_enrolment_token(
    State(app): AppState,
    caller: Caller,
) -> Result<(StatusCode, Json<ExpiringToken>)> {
    authorization::require_admin(&caller.user)?;
    caller.require_api_key()?;
    Ok((StatusCode::CREATED, Json(enrolment::create_token(&app.db, &caller.user).await?)))
}

/// Have a host's sessions moved away, or let it take sessions again
#[utoipa::path(
    put, path = "/v1/hosts/{host}/drain", tag = "hosts", request_body = Drain,
    params(("host" = String, Path)), responses((status = 204, description = "Done.")),
)]
async fn drain_host(
    State(app): AppState,
    caller: Caller,
    Path(name): Path<Name>,
    Json(Drain { draining }): Json<Drain>,
) -> Result<StatusCode> {
    authorization::require_admin(&caller.user)?;
    hosts::drain(&app.db, &caller.user, &name, draining).await.map(|()| StatusCode::NO_CONTENT)
}

/// Shut a host out for good
///
/// Its sessions may still be running, so they stay with it until it is fenced.
#[utoipa::path(post, path = "/v1/hosts/{host}/revoke", tag = "hosts", params(("host" = String, Path)), responses((status = 204, description = "Done.")))]
async fn revoke_host(
    State(app): AppState,
    caller: Caller,
    Path(name): Path<Name>,
) -> Result<StatusCode> {
    authorization::require_admin(&caller.user)?;
    hosts::revoke(&app.db, &caller.user, &name).await.map(|()| StatusCode::NO_CONTENT)
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Fence {
    /// Give up whatever only this host has.
    force: Option<bool>,
}

/// Say that a host is off for good
///
/// Its sessions go back to their newest snapshots in the object store, and its volumes are forgotten.
/// If anything would be lost, then without `force` nothing is changed, and an error with the code
/// `would_lose_data` lists the losses.
#[utoipa::path(post, path = "/v1/hosts/{host}/fence", tag = "hosts", params(("host" = String, Path), Fence), responses((status = 204, description = "Done.")))]
async fn fence_host(
    State(app): AppState,
    caller: Caller,
    Path(name): Path<Name>,
    Query(Fence { force }): Query<Fence>,
) -> Result<StatusCode> {
    authorization::require_admin(&caller.user)?;
    fencing::fence(&app.db, &caller.user, &name, force == Some(true)).await?;
    Ok(StatusCode::NO_CONTENT)
}
