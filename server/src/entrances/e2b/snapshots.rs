//! E2B's snapshot routes. To the SDKs a snapshot is a template, and a snapshot's id goes where a template's
//! name does.

use axum::{extract::State, http::StatusCode, response::Response};
use paddock_protocol::{
    Name,
    api::{Resize, Snapshot, User},
};
use serde::Deserialize;
use serde_json::{Value, json};
use uuid::Uuid;

use super::{ApiKey, Routes, page, unsupported};
use crate::{
    catalog::templates,
    entrances::http::{
        AppState,
        endpoint::endpoint,
        extract::{Json, Path, Query},
        paging::page_size,
    },
    error::{Error, Result, SandboxError, unless_missing},
    identity::{authorization::Action, teams},
    platform::app::App,
    sessions::{
        names::generate_name,
        snapshots::{self, Filter, outcomes},
    },
};

pub fn routes(routes: Routes) -> Routes {
    routes
        .add("POST /sandboxes/{id}/snapshots", endpoint!(create))
        .add("GET /snapshots", endpoint!(list))
        .add("DELETE /templates/{id}", endpoint!(delete))
}

/// Returns a template or a snapshot. A label counts only among the user's own snapshots, and after the
/// templates, so that nobody can put a snapshot in the way of another's code.
pub async fn resolve(
    app: &App,
    user: &User,
    team: Option<&Name>,
    reference: &str,
) -> Result<(Option<Name>, Option<Uuid>)> {
    if let Ok(id) = reference.parse() {
        return Ok((None, Some(id)));
    }
    let name: Name = reference.parse().map_err(|_| Error::from(SandboxError::TemplateNotFound))?;
    let team = teams::choose(&app.db, user, team, Action::Create).await?;
    if unless_missing(templates::resolve(app, team, name.as_str(), Resize::default()).await)?
        .is_none()
    {
        let filter = Filter { label: Some(name.as_str()), ..Filter::default() };
        let found = snapshots::list(&app.db, user, filter, 1000).await?;
        if let Some(own) = found.iter().find(|it| (it.team, it.owner) == (team, user.id)) {
            return Ok((None, Some(own.snapshot.id.0)));
        }
    }
    Ok((Some(name), None))
}

fn describe(snapshot: &Snapshot) -> Value {
    json!({"snapshotID": snapshot.id, "names": [snapshot.label]})
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Create {
    name: Option<Name>,
    memory: Option<bool>,
}

async fn create(
    State(app): AppState,
    ApiKey(caller): ApiKey,
    Path(id): Path<String>,
    Json(asked): Json<Create>,
) -> Result<(StatusCode, Json<Value>)> {
    let session = super::find(&app, &caller, &id, |it| Action::Use(it.team)).await?.session.id;
    if asked.memory == Some(false) {
        return Err(unsupported("snapshots without memory"));
    }
    let label = asked
        .name
        .map_or_else(|| generate_name("snapshot").parse(), Ok)
        .map_err(Error::internal)?;
    let id = snapshots::take(&app.db, &caller.user, session, &label).await?;
    outcomes::await_snapshot(&app, session, id).await?;
    let taken =
        snapshots::find(&app.db, &caller.user, &id.to_string(), None, |it| Action::View(it.team))
            .await?;
    Ok((StatusCode::CREATED, Json(describe(&taken.snapshot))))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Listing {
    #[serde(rename = "sandboxID")]
    sandbox: Option<Uuid>,
    name: Option<Name>,
    next_token: Option<Uuid>,
    limit: Option<u32>,
}

async fn list(
    State(app): AppState,
    ApiKey(caller): ApiKey,
    Query(asked): Query<Listing>,
) -> Result<Response> {
    let size = page_size(asked.limit)?;
    let label = asked.name.as_ref().map(Name::as_str);
    let filter = Filter {
        session: asked.sandbox.map(Into::into),
        label,
        before: asked.next_token,
        ..Filter::default()
    };
    let found = snapshots::list(&app.db, &caller.user, filter, size + 1).await?;
    Ok(page(
        found.iter().map(|stored| (stored.snapshot.id.0, describe(&stored.snapshot))).collect(),
        size,
    ))
}

async fn delete(
    State(app): AppState,
    ApiKey(caller): ApiKey,
    Path(id): Path<String>,
) -> Result<StatusCode> {
    let stored = snapshots::find(&app.db, &caller.user, &id, None, |it| Action::Control {
        team: it.team,
        owner: it.owner,
    })
    .await?;
    snapshots::delete(&app.db, &caller.user, &stored).await.map(|()| StatusCode::NO_CONTENT)
}
