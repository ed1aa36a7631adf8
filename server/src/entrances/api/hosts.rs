//! Enrolling hosts, listing them, and the door that their links come through.

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
};
use chrono::TimeDelta;
use paddock_protocol::{
    HostId, Name,
    api::{Drain, EnrolHost, ExpiringToken, Host, Page},
    event::Action,
    host_link::{VERSIONS, negotiate},
};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;

use super::AppState;
use crate::{
    catalog::hosts,
    entrances::{
        host_link::connection,
        http::{
            endpoint::documented,
            extract::{Json, Path, Query},
            paging::Paging,
        },
    },
    error::{Error, Result, if_taken},
    identity::{
        self,
        credentials::{Caller, bearer, hash, new_secret},
    },
    platform::{app::App, clock},
    trail,
    workflows::fencing,
};

const ENROLMENT_LIFETIME: TimeDelta = TimeDelta::hours(24);

pub fn routes() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::new()
        .routes(documented!(list_hosts, enrol_host))
        .routes(documented!(create_enrolment_token))
        .routes(documented!(open_host_link))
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
    identity::require_inspector(&caller.user)?;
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
    identity::require_admin(&caller.user)?;
    caller.require_api_key()?;
    let (token, expires_at) = (new_secret("pde_"), clock::now() + ENROLMENT_LIFETIME);
    let mut tx = app.db.begin().await?;
    sqlx::query!(
        "with expired as (delete from enrolment_tokens where expires_at < now())
         insert into enrolment_tokens values ($1, $2)",
        hash(&token),
        expires_at,
    )
    .execute(&mut *tx)
    .await?;
    trail::administration(&mut tx, None, Action::new(&caller.user.name, "host.token", None))
        .await?;
    tx.commit().await?;
    Ok((StatusCode::CREATED, Json(ExpiringToken { token, expires_at })))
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
    let token = hash(bearer(&headers)?);
    let mut tx = app.db.begin().await?;
    sqlx::query!("delete from enrolment_tokens where secret_hash = $1 and expires_at > now() returning expires_at", token)
        .fetch_optional(&mut *tx)
        .await?
        .ok_or_else(|| Error::unauthenticated("the enrolment token is unknown, used or expired. Run `paddock host token`"))?;
    let Json(EnrolHost { id, name, secret }) = body?;
    if secret.len() < 32 {
        return Err(Error::invalid("a host's secret has at least 32 characters"));
    }
    sqlx::query!(
        "insert into hosts (id, name, secret_hash) values ($1, $2, $3)",
        id.0,
        name.as_str(),
        hash(&secret)
    )
    .execute(&mut *tx)
    .await
    .map_err(if_taken(
        "name_taken",
        format!("there is or was a host {name}. Set another `name` in host.toml, and after a revocation remove identity.json"),
    ))?;
    trail::administration(&mut tx, None, Action::new("host", "host.enrol", Some(name.to_string())))
        .await?;
    tx.commit().await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Open a host's link
///
/// For `paddock host serve`. The bearer token is the host's secret.
#[utoipa::path(get, path = "/v1/hosts/link", tag = "hosts", responses((status = 101, description = "The link is open.")))]
async fn open_host_link(State(app): AppState, request: Request) -> Result<Response> {
    let secret = hash(bearer(request.headers())?);
    let host =
        sqlx::query_scalar!("select id from hosts where secret_hash = $1 and not revoked", secret)
            .fetch_optional(&app.db)
            .await?;
    let host = HostId(host.ok_or_else(|| {
        Error::unauthenticated("this host has not enrolled, or has been revoked")
    })?);
    let Some(version) =
        request.headers().get(header::UPGRADE).and_then(|offer| negotiate(offer.to_str().ok()?))
    else {
        let detail = format!(
            "this server speaks {}. Upgrade whichever of it and the host is older",
            VERSIONS.join(", ")
        );
        return Err(Error::new(StatusCode::UPGRADE_REQUIRED, "link_version", detail));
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
    identity::require_admin(&caller.user)?;
    fencing::drain(&app.db, &caller.user, &name, draining).await.map(|()| StatusCode::NO_CONTENT)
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
    identity::require_admin(&caller.user)?;
    fencing::revoke(&app.db, &caller.user, &name).await.map(|()| StatusCode::NO_CONTENT)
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
    identity::require_admin(&caller.user)?;
    fencing::fence(&app.db, &caller.user, &name, force == Some(true)).await?;
    Ok(StatusCode::NO_CONTENT)
}
