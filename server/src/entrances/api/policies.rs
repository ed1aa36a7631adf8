//! Policies and presets. A change answers once every host concerned enforces the change.

use std::sync::Arc;

use axum::{extract::State, http::StatusCode};
use chrono::{DateTime, Utc};
use paddock_protocol::{
    Name,
    api::{
        ChangeAccess, ChoosePolicy, Contact, NamedPolicy, Page, PinPreset, PresetRules,
        RestorePolicy, Session, SetPolicy,
    },
    policy::{Policy, Preset},
};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;

use super::{InTeam, SessionPath};
use crate::{
    catalog::policies::{self, presets},
    entrances::http::{
        AppState,
        endpoint::documented,
        extract::{Json, Path, Query},
        paging::{self, single_page},
    },
    error::Result,
    identity::{
        authorization::{self, Action},
        caller::Caller,
    },
    platform::{
        app::App,
        precondition::{ETag, Precondition},
    },
    sessions::{
        self,
        policy::{change, enforcement, suggestion},
    },
    trail::contacts,
};

pub fn routes() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::new()
        .routes(documented!(list_policies))
        .routes(documented!(get_policy, set_policy, delete_policy))
        .routes(documented!(list_policy_versions))
        .routes(documented!(restore_policy))
        .routes(documented!(set_default_policy))
        .routes(documented!(set_ceiling_policy))
        .routes(documented!(change_access))
        .routes(documented!(list_contacts))
        .routes(documented!(suggest_policy))
        .routes(documented!(list_presets))
        .routes(documented!(pin_preset, forget_preset))
}

/// List a team's policies
#[utoipa::path(get, path = "/v1/policies", tag = "policies", params(InTeam), responses((status = 200, body = Page<NamedPolicy>)))]
async fn list_policies(
    State(app): AppState,
    caller: Caller,
    Query(team): Query<InTeam>,
) -> Result<Json<Page<NamedPolicy>>> {
    policies::list(&app.db, team.authorize(&app, &caller.user, Action::View).await?, None)
        .await
        .map(paging::single_page)
}

/// Show a policy
#[utoipa::path(get, path = "/v1/policies/{name}", tag = "policies", params(("name" = String, Path), InTeam), responses((status = 200, body = NamedPolicy)))]
async fn get_policy(
    app: AppState,
    caller: Caller,
    name: Path<Name>,
    team: Query<InTeam>,
) -> Result<(ETag, Json<NamedPolicy>)> {
    let newest = list_policy_versions(app, caller, name, team).await?.0.items.swap_remove(0);
    Ok((policies::etag(&newest), Json(newest)))
}

/// List a policy's versions, newest first
#[utoipa::path(
    get, path = "/v1/policies/{name}/versions", tag = "policies", params(("name" = String, Path), InTeam),
    responses((status = 200, body = Page<NamedPolicy>)),
)]
async fn list_policy_versions(
    State(app): AppState,
    caller: Caller,
    Path(name): Path<Name>,
    Query(team): Query<InTeam>,
) -> Result<Json<Page<NamedPolicy>>> {
    policies::list(&app.db, team.authorize(&app, &caller.user, Action::View).await?, Some(&name))
        .await
        .map(paging::single_page)
}

/// Save a new version of a policy, for all sessions that follow it
#[utoipa::path(
    put, path = "/v1/policies/{name}", tag = "policies", request_body = SetPolicy,
    params(("name" = String, Path), InTeam, Precondition), responses((status = 200, body = NamedPolicy)),
)]
async fn set_policy(
    State(app): AppState,
    Caller { user, .. }: Caller,
    Path(name): Path<Name>,
    Query(team): Query<InTeam>,
    precondition: Precondition,
    Json(SetPolicy { source }): Json<SetPolicy>,
) -> Result<(ETag, Json<NamedPolicy>)> {
    let team = team.authorize(&app, &user, Action::Configure).await?;
    let (saved, amendment) =
        policies::set(&app.db, &user, team, &name, &source, &precondition).await?;
    enforcement::apply(&app, amendment).await?;
    Ok((policies::etag(&saved), Json(saved)))
}

/// Bring back an earlier version of a policy, as a new version
#[utoipa::path(
    post, path = "/v1/policies/{name}/restore", tag = "policies", request_body = RestorePolicy,
    params(("name" = String, Path), InTeam, Precondition), responses((status = 200, body = NamedPolicy)),
)]
async fn restore_policy(
    State(app): AppState,
    Caller { user, .. }: Caller,
    Path(name): Path<Name>,
    Query(team): Query<InTeam>,
    precondition: Precondition,
    Json(RestorePolicy { version }): Json<RestorePolicy>,
) -> Result<(ETag, Json<NamedPolicy>)> {
    let team = team.authorize(&app, &user, Action::Configure).await?;
    let source = policies::source(&app.db, team, &name, version).await?;
    let (saved, amendment) =
        policies::set(&app.db, &user, team, &name, &source, &precondition).await?;
    enforcement::apply(&app, amendment).await?;
    Ok((policies::etag(&saved), Json(saved)))
}

/// Delete a policy that no session follows
#[utoipa::path(
    delete, path = "/v1/policies/{name}", tag = "policies", params(("name" = String, Path), InTeam, Precondition),
    responses((status = 204, description = "Done.")),
)]
async fn delete_policy(
    State(app): AppState,
    Caller { user, .. }: Caller,
    Path(name): Path<Name>,
    Query(team): Query<InTeam>,
    precondition: Precondition,
) -> Result<StatusCode> {
    let team = team.authorize(&app, &user, Action::Configure).await?;
    policies::delete(&app.db, &user, team, &name, &precondition).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Choose the policy of new sessions that name none
///
/// The `ETag` is the chosen policy's name, and empty for none.
#[utoipa::path(
    put, path = "/v1/default-policy", tag = "policies", request_body = ChoosePolicy, params(InTeam, Precondition),
    responses((status = 204, description = "Done.")),
)]
async fn set_default_policy(
    State(app): AppState,
    Caller { user, .. }: Caller,
    Query(team): Query<InTeam>,
    precondition: Precondition,
    Json(ChoosePolicy { name }): Json<ChoosePolicy>,
) -> Result<(StatusCode, ETag, ())> {
    let team = team.authorize(&app, &user, Action::Manage).await?;
    policies::set_default(&app.db, &user, team, name.as_ref(), &precondition).await?;
    Ok((StatusCode::NO_CONTENT, policies::choice_etag(name.as_ref().map(Name::as_str)), ()))
}

/// Choose the policy that no session of the team can exceed
///
/// The `ETag` is the chosen policy's name, and empty for none.
#[utoipa::path(
    put, path = "/v1/ceiling-policy", tag = "policies", request_body = ChoosePolicy, params(InTeam, Precondition),
    responses((status = 204, description = "Done.")),
)]
async fn set_ceiling_policy(
    State(app): AppState,
    Caller { user, .. }: Caller,
    Query(team): Query<InTeam>,
    precondition: Precondition,
    Json(ChoosePolicy { name }): Json<ChoosePolicy>,
) -> Result<(StatusCode, ETag, ())> {
    let team = team.authorize(&app, &user, Action::Manage).await?;
    let amendment =
        policies::set_ceiling(&app.db, &user, team, name.as_ref(), &precondition).await?;
    enforcement::apply(&app, amendment).await?;
    Ok((StatusCode::NO_CONTENT, policies::choice_etag(name.as_ref().map(Name::as_str)), ()))
}

/// Allow or deny destinations, requests and pushes, and grant or revoke secrets, for one session
///
/// Connections that this withdraws are cut. Allowing what a `deny` rule forbids is refused.
#[utoipa::path(
    post, path = "/v1/sessions/{session}/access", tag = "policies", request_body = ChangeAccess,
    params(SessionPath), responses((status = 200, body = Session)),
)]
async fn change_access(
    State(app): AppState,
    Caller { user, .. }: Caller,
    Path(reference): Path<String>,
    Json(change): Json<ChangeAccess>,
) -> Result<Json<Session>> {
    change::apply(&app, &user, &reference, change).await.map(Json)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Since {
    since: Option<DateTime<Utc>>,
}

/// Sum up where a session connected and what was denied, most frequent first
#[utoipa::path(get, path = "/v1/sessions/{session}/contacts", tag = "audit", params(SessionPath, Since), responses((status = 200, body = Page<Contact>)))]
async fn list_contacts(
    State(app): AppState,
    caller: Caller,
    Path(reference): Path<String>,
    Query(Since { since }): Query<Since>,
) -> Result<Json<Page<Contact>>> {
    let stored =
        sessions::find(&app.db, &caller.user, &reference, |it| Action::View(it.team)).await?;
    contacts::list(&app.db, stored.session.id, since.max(Some(DateTime::UNIX_EPOCH)))
        .await
        .map(paging::single_page)
}

/// The smallest policy that allows what a session did
#[utoipa::path(get, path = "/v1/sessions/{session}/suggested-policy", tag = "policies", params(SessionPath), responses((status = 200, body = Policy)))]
async fn suggest_policy(
    State(app): AppState,
    caller: Caller,
    Path(reference): Path<String>,
) -> Result<Json<Policy>> {
    let stored =
        sessions::find(&app.db, &caller.user, &reference, |it| Action::View(it.team)).await?;
    suggestion::suggest(&app.db, &stored).await.map(Json)
}

/// List presets
#[utoipa::path(get, path = "/v1/presets", tag = "policies", responses((status = 200, body = Page<PresetRules>)))]
async fn list_presets(State(app): AppState, _: Caller) -> Result<Json<Page<PresetRules>>> {
    let mut db = app.db.acquire().await?;
    let mut all = Vec::new();
    for preset in Preset::all() {
        all.push(presets::load(&mut db, preset).await?);
    }
    Ok(single_page(all))
}

/// Say what a learned preset allows, for all teams
#[utoipa::path(
    put, path = "/v1/presets/{preset}", tag = "policies", request_body = PinPreset, params(("preset" = String, Path)),
    responses((status = 204, description = "Done.")),
)]
async fn pin_preset(
    State(app): AppState,
    caller: Caller,
    Path(preset): Path<Preset>,
    Json(PinPreset { allow }): Json<PinPreset>,
) -> Result<StatusCode> {
    authorization::require_admin(&caller.user)?;
    enforcement::apply(&app, presets::pin(&app.db, &caller.user, preset, &allow).await?).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Forget what a preset has learned
#[utoipa::path(delete, path = "/v1/presets/{preset}", tag = "policies", params(("preset" = String, Path)), responses((status = 204, description = "Done.")))]
async fn forget_preset(
    State(app): AppState,
    caller: Caller,
    Path(preset): Path<Preset>,
) -> Result<StatusCode> {
    authorization::require_admin(&caller.user)?;
    enforcement::forget_preset(&app.db, &caller.user, preset).await.map(|()| StatusCode::NO_CONTENT)
}
