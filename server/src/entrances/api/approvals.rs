//! Requests that wait for a person.

use std::sync::Arc;

use axum::extract::State;
use paddock_protocol::api::{Approval, Approve, Page, Refuse};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;

use crate::{
    entrances::http::{
        AppState,
        endpoint::documented,
        extract::{Json, Path, Query},
        paging::Paging,
    },
    error::Result,
    identity::{authorization::Action, caller::Caller},
    platform::app::App,
    sessions::{
        self,
        approvals::{answer, list},
    },
};

pub fn routes() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::new()
        .routes(documented!(list_approvals))
        .routes(documented!(get_approval))
        .routes(documented!(approve))
        .routes(documented!(refuse))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Which {
    /// Only this session's: a name, `name.team`, or an id.
    session: Option<String>,
    /// Also those that no longer wait.
    all: Option<bool>,
}

/// List the requests that wait for approval, newest first
#[utoipa::path(get, path = "/v1/approvals", tag = "approvals", params(Which, Paging), responses((status = 200, body = Page<Approval>)))]
async fn list_approvals(
    State(app): AppState,
    Caller { user, .. }: Caller,
    Query(which): Query<Which>,
    Query(paging): Query<Paging>,
) -> Result<Json<Page<Approval>>> {
    let mut filter = list::Filter {
        with_answered: which.all == Some(true),
        before: paging.cursor,
        session: None,
    };
    if let Some(reference) = which.session {
        filter.session = Some(
            sessions::find(&app.db, &user, &reference, |it| Action::View(it.team))
                .await?
                .session
                .id,
        );
    }
    paging.page(list::list(&app.db, &user, filter, paging.rows_to_fetch()?).await?, |approval| {
        approval.id.0
    })
}

/// Show an approval
#[utoipa::path(get, path = "/v1/approvals/{id}", tag = "approvals", params(("id" = String, Path)), responses((status = 200, body = Approval)))]
async fn get_approval(
    State(app): AppState,
    caller: Caller,
    Path(id): Path<String>,
) -> Result<Json<Approval>> {
    list::show(&app.db, &caller.user, &id).await.map(Json)
}

/// Let a request through, once
///
/// For the session's owner and the team's owners. Of two answers the first counts, and the second gets the code
/// `already`.
#[utoipa::path(post, path = "/v1/approvals/{id}/approve", tag = "approvals", request_body = Approve, params(("id" = String, Path)), responses((status = 200, body = Approval)))]
async fn approve(
    State(app): AppState,
    caller: Caller,
    Path(id): Path<String>,
    Json(request): Json<Approve>,
) -> Result<Json<Approval>> {
    answer::approve(&app, &caller.user, &id, request).await.map(Json)
}

/// Refuse a request
#[utoipa::path(post, path = "/v1/approvals/{id}/refuse", tag = "approvals", request_body = Refuse, params(("id" = String, Path)), responses((status = 200, body = Approval)))]
async fn refuse(
    State(app): AppState,
    caller: Caller,
    Path(id): Path<String>,
    Json(request): Json<Refuse>,
) -> Result<Json<Approval>> {
    answer::refuse(&app, &caller.user, &id, request).await.map(Json)
}
