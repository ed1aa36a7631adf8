//! The entrance for hosts: enrolling, and opening a link.

mod connection;

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
};
use paddock_protocol::{
    api::EnrolHost,
    host_link::{VERSIONS, negotiate},
};
use utoipa_axum::router::OpenApiRouter;

use super::http::{AppState, authentication::bearer, endpoint::documented, extract::Json};
use crate::{
    catalog::hosts::{self, enrolment},
    error::{HostError, Result},
    platform::app::App,
};

pub fn routes() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::new().routes(documented!(enrol_host)).routes(documented!(open_host_link))
}

/// Enrol a host
///
/// For `paddock host serve`. The bearer token is an enrolment token.
#[utoipa::path(post, path = "/v1/hosts", tag = "hosts", request_body = EnrolHost, responses((status = 204, description = "Done.")))]
async fn enrol_host(
    State(app): AppState,
    headers: HeaderMap,
    body: Result<Json<EnrolHost>>,
) -> Result<StatusCode> {
    enrolment::enrol(&app.db, bearer(&headers)?, body.map(|Json(request)| request)).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Open a host's link
///
/// For `paddock host serve`. The bearer token is the host's secret.
#[utoipa::path(get, path = "/v1/hosts/link", tag = "hosts", responses((status = 101, description = "The link is open.")))]
async fn open_host_link(State(app): AppState, request: Request) -> Result<Response> {
    let host = hosts::authenticate(&app.db, bearer(request.headers())?).await?;
    let Some(version) =
        request.headers().get(header::UPGRADE).and_then(|offer| negotiate(offer.to_str().ok()?))
    else {
        return Err(HostError::LinkVersion { versions: VERSIONS.join(", ") }.into());
    };
    tokio::spawn(async move {
        let link = async { connection::serve(app, host, hyper::upgrade::on(request).await?).await };
        if let Err(error) = link.await {
            tracing::warn!(%host, "a host's link ended: {error:#}");
        }
    });
    let headers = [(header::CONNECTION, "upgrade"), (header::UPGRADE, version)];
    Ok((StatusCode::SWITCHING_PROTOCOLS, headers).into_response())
}
