//! A team's policies, and the versions of one policy.

use std::sync::Arc;

use askama::Template;
use axum::{Router, routing::get};
use paddock_protocol::{Name, api::NamedPolicy};
use serde::Deserialize;

use super::{Moment, Page, Viewer, render};
use crate::{
    catalog::policies,
    entrances::http::{
        endpoint::endpoint,
        extract::{Path, Query},
    },
    identity::authorization::Action,
    platform::{app::App, precondition::ETag},
};

const LISTED_VERSIONS: usize = 20;

pub fn routes() -> Router<Arc<App>> {
    Router::new()
        .route("/policies", get(endpoint!(list)))
        .route("/policies/{name}", get(endpoint!(versions)))
}

#[derive(Template)]
#[template(path = "policies.html")]
struct ListPage {
    viewer: Viewer,
    policies: Vec<NamedPolicy>,
    /// The names of the team's default and ceiling, which are empty for none.
    default: String,
    ceiling: String,
}

impl ListPage {
    fn height(policy: &NamedPolicy) -> usize {
        policy.source.lines().count().clamp(3, 24)
    }

    fn etag(policy: &NamedPolicy) -> ETag {
        policies::etag(policy)
    }

    fn choice_etag(name: &str) -> ETag {
        policies::choice_etag(Some(name))
    }
}

async fn list(viewer: Viewer) -> Page {
    let policies = policies::list(&viewer.app.db, viewer.team.id, None).await?;
    let holder = |has_role: fn(&&NamedPolicy) -> bool| {
        policies.iter().find(has_role).map(|policy| policy.name.clone()).unwrap_or_default()
    };
    let default = holder(|policy| policy.default);
    let ceiling = holder(|policy| policy.ceiling);
    render(&ListPage { viewer, policies, default, ceiling })
}

#[derive(Deserialize)]
struct Paging {
    before: Option<i64>,
}

#[derive(Template)]
#[template(path = "versions.html")]
struct VersionsPage {
    viewer: Viewer,
    newest: NamedPolicy,
    etag: ETag,
    versions: Vec<NamedPolicy>,
    /// The `before` of the next page.
    older: Option<i64>,
}

async fn versions(viewer: Viewer, Path(name): Path<Name>, Query(paging): Query<Paging>) -> Page {
    let mut versions = policies::list(&viewer.app.db, viewer.team.id, Some(&name)).await?;
    let newest = versions[0].clone();
    versions.retain(|policy| paging.before.is_none_or(|before| policy.version < before));
    let older = versions.get(LISTED_VERSIONS).map(|next| next.version + 1);
    versions.truncate(LISTED_VERSIONS);
    render(&VersionsPage { viewer, etag: policies::etag(&newest), newest, versions, older })
}
