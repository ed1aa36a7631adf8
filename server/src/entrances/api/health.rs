//! Health, readiness, metrics and diagnostics, for load balancers and monitoring.

use std::{sync::Arc, time::Duration};

use axum::{
    extract::State,
    http::{HeaderMap, header},
    response::{IntoResponse, Response},
};
use paddock_protocol::api::Diagnostics;
use utoipa_axum::router::OpenApiRouter;

use crate::{
    entrances::http::{AppState, authentication::bearer, endpoint::documented, extract::Json},
    error::{PlatformError, RequestError, Result},
    identity::{
        authorization,
        authorization::Action,
        caller::{Caller, Lookup},
    },
    platform::{app::App, database, runner::failures},
    workflows::gauges,
};

const READY_TIMEOUT: Duration = Duration::from_secs(2);
const PROBE_TIMEOUT: Duration = Duration::from_secs(20);

pub fn routes() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::new()
        .routes(documented!(health))
        .routes(documented!(readiness))
        .routes(documented!(metrics))
        .routes(documented!(get_diagnostics))
}

/// Whether the server is running
#[utoipa::path(get, path = "/healthz", tag = "server", security(()), responses((status = 200, body = String)))]
async fn health() -> &'static str {
    "ok\n"
}

/// Whether it can also reach its database
#[utoipa::path(get, path = "/readyz", tag = "server", security(()), responses((status = 200, body = String)))]
async fn readiness(State(app): AppState) -> Result<&'static str> {
    match tokio::time::timeout(READY_TIMEOUT, database::is_reachable(&app.db)).await {
        Ok(true) => Ok("ok\n"),
        _ => Err(PlatformError::NotReady.into()),
    }
}

/// Metrics for Prometheus. An admin's token with the scope `metrics` will do
#[utoipa::path(get, path = "/metrics", tag = "server", responses((status = 200, body = String)))]
async fn metrics(State(app): AppState, headers: HeaderMap) -> Result<Response> {
    let caller =
        Caller::find_with_any_scope(&app.db, Lookup::of_bearer(&app, bearer(&headers)?)?).await?;
    authorization::require(&caller.user, Action::ReadMetrics, || RequestError::NoRoute.into())?;
    gauges::measure(&app).await?;
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], app.metrics.text()?).into_response())
}

/// Test the object store, and show how the background jobs are doing
#[utoipa::path(get, path = "/v1/diagnostics", tag = "server", responses((status = 200, body = Diagnostics)))]
async fn get_diagnostics(State(app): AppState, caller: Caller) -> Result<Json<Diagnostics>> {
    authorization::require_inspector(&caller.user)?;
    let object_store_error = match tokio::time::timeout(PROBE_TIMEOUT, app.objects.probe()).await {
        Ok(probed) => probed.err().map(|error| error.cause().to_owned()),
        Err(_) => Some(format!("no answer within {} s", PROBE_TIMEOUT.as_secs())),
    };
    Ok(Json(Diagnostics {
        object_store_error,
        jobs: app.jobs.list(),
        job_failures: failures::list(&app.db).await?,
    }))
}
