//! What a team sets for all its runs: profiles, prices and webhooks.

use std::sync::Arc;

use axum::{extract::State, http::StatusCode};
use paddock_protocol::{
    Name,
    api::{Document, Page, SetDocument, SetWebhook, Webhook},
};
use utoipa_axum::router::OpenApiRouter;

use super::InTeam;
use crate::{
    catalog::run_settings::{self, FALLBACK, PRICES, PROFILE},
    entrances::http::{
        AppState,
        endpoint::documented,
        extract::{Json, Path, Query},
        paging,
    },
    error::Result,
    identity::{authorization::Action, caller::Caller},
    platform::app::App,
    trail::webhooks,
};

pub fn routes() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::new()
        .routes(documented!(list_profiles))
        .routes(documented!(get_profile, set_profile, delete_profile))
        .routes(documented!(get_prices, set_prices, reset_prices))
        .routes(documented!(get_fallback_price, set_fallback_price, delete_fallback_price))
        .routes(documented!(list_webhooks))
        .routes(documented!(set_webhook, delete_webhook))
}

async fn change(
    app: &App,
    caller: Caller,
    team: InTeam,
    which: (&str, &str),
    source: Option<&str>,
) -> Result<StatusCode> {
    let team = team.authorize(app, &caller.user, Action::Manage).await?;
    if source.is_none() {
        run_settings::find(&app.db, team, which.0, which.1).await?;
    }
    run_settings::set(&app.db, &caller.user, team, which, source)
        .await
        .map(|()| StatusCode::NO_CONTENT)
}

/// List agents' profiles
#[utoipa::path(get, path = "/v1/profiles", tag = "runs", params(InTeam), responses((status = 200, body = Page<Document>)))]
async fn list_profiles(
    State(app): AppState,
    caller: Caller,
    Query(team): Query<InTeam>,
) -> Result<Json<Page<Document>>> {
    run_settings::list(&app.db, team.authorize(&app, &caller.user, Action::View).await?, PROFILE)
        .await
        .map(paging::single_page)
}

/// Show a profile
#[utoipa::path(get, path = "/v1/profiles/{name}", tag = "runs", params(("name" = String, Path), InTeam), responses((status = 200, body = Document)))]
async fn get_profile(
    State(app): AppState,
    caller: Caller,
    Path(name): Path<Name>,
    Query(team): Query<InTeam>,
) -> Result<Json<Document>> {
    run_settings::find(
        &app.db,
        team.authorize(&app, &caller.user, Action::View).await?,
        PROFILE,
        name.as_str(),
    )
    .await
    .map(Json)
}

/// Add a profile, or replace one
#[utoipa::path(
    put, path = "/v1/profiles/{name}", tag = "runs", request_body = SetDocument, params(("name" = String, Path), InTeam),
    responses((status = 204, description = "Done.")),
)]
async fn set_profile(
    State(app): AppState,
    caller: Caller,
    Path(name): Path<Name>,
    Query(team): Query<InTeam>,
    Json(body): Json<SetDocument>,
) -> Result<StatusCode> {
    change(&app, caller, team, (PROFILE, name.as_str()), Some(&body.source)).await
}

/// Delete a profile, or go back to the one that is built in
#[utoipa::path(delete, path = "/v1/profiles/{name}", tag = "runs", params(("name" = String, Path), InTeam), responses((status = 204, description = "Done.")))]
async fn delete_profile(
    State(app): AppState,
    caller: Caller,
    Path(name): Path<Name>,
    Query(team): Query<InTeam>,
) -> Result<StatusCode> {
    change(&app, caller, team, (PROFILE, name.as_str()), None).await
}

/// Show the price table
#[utoipa::path(get, path = "/v1/prices", tag = "runs", params(InTeam), responses((status = 200, body = Document)))]
async fn get_prices(
    State(app): AppState,
    caller: Caller,
    Query(team): Query<InTeam>,
) -> Result<Json<Document>> {
    run_settings::find(
        &app.db,
        team.authorize(&app, &caller.user, Action::View).await?,
        PRICES,
        PRICES,
    )
    .await
    .map(Json)
}

/// Replace the price table
#[utoipa::path(put, path = "/v1/prices", tag = "runs", request_body = SetDocument, params(InTeam), responses((status = 204, description = "Done.")))]
async fn set_prices(
    State(app): AppState,
    caller: Caller,
    Query(team): Query<InTeam>,
    Json(body): Json<SetDocument>,
) -> Result<StatusCode> {
    change(&app, caller, team, (PRICES, PRICES), Some(&body.source)).await
}

/// Go back to the price table that is built in
#[utoipa::path(delete, path = "/v1/prices", tag = "runs", params(InTeam), responses((status = 204, description = "Done.")))]
async fn reset_prices(
    State(app): AppState,
    caller: Caller,
    Query(team): Query<InTeam>,
) -> Result<StatusCode> {
    change(&app, caller, team, (PRICES, PRICES), None).await
}

/// Show the price of models that the table lacks
#[utoipa::path(get, path = "/v1/prices/fallback", tag = "runs", params(InTeam), responses((status = 200, body = Document)))]
async fn get_fallback_price(
    State(app): AppState,
    caller: Caller,
    Query(team): Query<InTeam>,
) -> Result<Json<Document>> {
    let team = team.authorize(&app, &caller.user, Action::View).await?;
    run_settings::find(&app.db, team, PRICES, FALLBACK).await.map(Json)
}

/// Set the price of models that the table lacks
///
/// The source is TOML, with the keys of one model in the price table.
#[utoipa::path(put, path = "/v1/prices/fallback", tag = "runs", request_body = SetDocument, params(InTeam), responses((status = 204, description = "Done.")))]
async fn set_fallback_price(
    State(app): AppState,
    caller: Caller,
    Query(team): Query<InTeam>,
    Json(body): Json<SetDocument>,
) -> Result<StatusCode> {
    change(&app, caller, team, (PRICES, FALLBACK), Some(&body.source)).await
}

/// Delete the price of models that the table lacks
#[utoipa::path(delete, path = "/v1/prices/fallback", tag = "runs", params(InTeam), responses((status = 204, description = "Done.")))]
async fn delete_fallback_price(
    State(app): AppState,
    caller: Caller,
    Query(team): Query<InTeam>,
) -> Result<StatusCode> {
    change(&app, caller, team, (PRICES, FALLBACK), None).await
}

/// List webhooks
#[utoipa::path(get, path = "/v1/webhooks", tag = "runs", params(InTeam), responses((status = 200, body = Page<Webhook>)))]
async fn list_webhooks(
    State(app): AppState,
    caller: Caller,
    Query(team): Query<InTeam>,
) -> Result<Json<Page<Webhook>>> {
    webhooks::list(&app.db, team.authorize(&app, &caller.user, Action::View).await?)
        .await
        .map(paging::single_page)
}

/// Add a webhook, or replace one and its signing secret
#[utoipa::path(
    put, path = "/v1/webhooks/{name}", tag = "runs", request_body = SetWebhook, params(("name" = String, Path), InTeam),
    responses((status = 200, body = Webhook)),
)]
async fn set_webhook(
    State(app): AppState,
    Caller { user, .. }: Caller,
    Path(name): Path<Name>,
    Query(team): Query<InTeam>,
    Json(body): Json<SetWebhook>,
) -> Result<Json<Webhook>> {
    webhooks::set(&app, &user, team.authorize(&app, &user, Action::Manage).await?, &name, body)
        .await
        .map(Json)
}

/// Delete a webhook
#[utoipa::path(delete, path = "/v1/webhooks/{name}", tag = "runs", params(("name" = String, Path), InTeam), responses((status = 204, description = "Done.")))]
async fn delete_webhook(
    State(app): AppState,
    Caller { user, .. }: Caller,
    Path(name): Path<Name>,
    Query(team): Query<InTeam>,
) -> Result<StatusCode> {
    webhooks::delete(&app.db, &user, team.authorize(&app, &user, Action::Manage).await?, &name)
        .await
        .map(|()| StatusCode::NO_CONTENT)
}
