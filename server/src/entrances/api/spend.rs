//! What calls to models have cost, and a session's budget.

use std::sync::Arc;

use axum::extract::State;
use chrono::{DateTime, TimeDelta, Utc};
use paddock_protocol::{
    Name,
    api::{Session, SetBudget, Spend, SpendBy},
};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;

use super::SessionPath;
use crate::{
    entrances::http::{
        AppState,
        endpoint::documented,
        extract::{Json, Path, Query},
    },
    error::Result,
    identity::{
        authorization::{self, Action},
        caller::Caller,
        teams,
    },
    platform::{app::App, clock},
    sessions::{self, StoredSession, budget, policy::enforcement, spend},
};

const DEFAULT_PERIOD: TimeDelta = TimeDelta::days(30);

pub fn routes() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::new().routes(documented!(get_spend)).routes(documented!(set_budget))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Period {
    /// Defaults to 30 days ago. The whole of that minute counts.
    since: Option<DateTime<Utc>>,
    #[param(inline)]
    by: Option<SpendBy>,
    /// Defaults to every team that the caller can see.
    #[param(value_type = Option<String>)]
    team: Option<Name>,
}

/// Sum up what calls to models have cost
#[utoipa::path(get, path = "/v1/spend", tag = "runs", params(Period), responses((status = 200, body = Spend)))]
async fn get_spend(
    State(app): AppState,
    caller: Caller,
    Query(Period { since, by, team }): Query<Period>,
) -> Result<Json<Spend>> {
    let user = &caller.user;
    authorization::require_wider_than_own(user)?;
    let team = match team {
        Some(name) => Some(teams::find(&app.db, user, name.as_str(), Action::View).await?),
        None => None,
    };
    let since = since.unwrap_or(clock::now() - DEFAULT_PERIOD).max(DateTime::UNIX_EPOCH);
    spend::report(&app.db, user, team, since, by.unwrap_or_default()).await.map(Json)
}

/// Set the most that a session and its forks may spend on models
///
/// The answer comes once the session's host enforces the budget.
#[utoipa::path(put, path = "/v1/sessions/{session}/budget", tag = "sessions", request_body = SetBudget, params(SessionPath), responses((status = 200, body = Session)))]
async fn set_budget(
    State(app): AppState,
    caller: Caller,
    Path(reference): Path<String>,
    Json(SetBudget { budget_usd }): Json<SetBudget>,
) -> Result<Json<Session>> {
    let id =
        sessions::find(&app.db, &caller.user, &reference, StoredSession::control).await?.session.id;
    let changed = budget::set(&app.db, &caller.user.name, id, budget_usd).await?;
    enforcement::enforced(&app, &changed).await?;
    Ok(Json(sessions::load(&app.db, id).await?.shown_to(&app, &caller.user)))
}
