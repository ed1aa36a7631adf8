//! Secrets, templates, hosts, members, and one's own keys.

use std::sync::Arc;

use askama::Template;
use axum::{Router, extract::State, routing::get};
use paddock_protocol::api::{Build, Host, SshKey, TeamDetails, Template as SessionTemplate, Token};

use super::{Moment, Page, Viewer, Word, render};
use crate::{
    catalog::{
        hosts,
        secrets::{self, StoredSecret},
        templates,
    },
    entrances::{
        api::{
            credentials::{Whose, list_keys, list_tokens},
            teams::get_team,
        },
        http::{
            endpoint::endpoint,
            extract::{Json, Path, Query},
            paging::Paging,
        },
    },
    error::Error,
    identity::{self, Action},
    platform::{app::App, precondition::ETag},
};

pub fn routes() -> Router<Arc<App>> {
    Router::new()
        .route("/secrets", get(endpoint!(secrets)))
        .route("/templates", get(endpoint!(templates)))
        .route("/hosts", get(endpoint!(hosts)))
        .route("/members", get(endpoint!(members)))
        .route("/account", get(endpoint!(account)))
}

#[derive(Template)]
#[template(path = "secrets.html")]
struct SecretsPage {
    viewer: Viewer,
    secrets: Vec<StoredSecret>,
}

async fn secrets(viewer: Viewer) -> Page {
    let secrets = secrets::list(&viewer.app.db, viewer.team.id).await?;
    render(&SecretsPage { viewer, secrets })
}

#[derive(Template)]
#[template(path = "templates.html")]
struct TemplatesPage {
    viewer: Viewer,
    templates: Vec<SessionTemplate>,
}

impl TemplatesPage {
    fn etag(build: &Build) -> ETag {
        templates::etag(Some(build.id))
    }
}

async fn templates(viewer: Viewer) -> Page {
    render(&TemplatesPage {
        templates: templates::list(&viewer.app.db, viewer.team.id).await?,
        viewer,
    })
}

#[derive(Template)]
#[template(path = "hosts.html")]
struct HostsPage {
    viewer: Viewer,
    hosts: Vec<Host>,
}

async fn hosts(viewer: Viewer) -> Page {
    identity::require_inspector(viewer.user())?;
    let hosts = hosts::list(&mut *viewer.app.db.acquire().await?).await?;
    render(&HostsPage { hosts, viewer })
}

#[derive(Template)]
#[template(path = "members.html")]
struct MembersPage {
    viewer: Viewer,
    team: TeamDetails,
    quota_etag: ETag,
}

async fn members(viewer: Viewer) -> Page {
    let name = viewer.team.name.parse().map_err(Error::internal)?;
    let (quota_etag, Json(team)) =
        get_team(State(viewer.app.clone()), viewer.caller.clone(), Path(name)).await?;
    render(&MembersPage { viewer, team, quota_etag })
}

#[derive(Template)]
#[template(path = "account.html")]
struct AccountPage {
    viewer: Viewer,
    keys: Vec<SshKey>,
    tokens: Vec<Token>,
}

async fn account(viewer: Viewer) -> Page {
    let (app, caller, own) =
        (State(viewer.app.clone()), &viewer.caller, || Query(Whose::default()));
    let keys = list_keys(app.clone(), caller.clone(), own(), Paging::LONGEST).await?.0.items;
    let tokens = list_tokens(app, caller.clone(), own(), Paging::LONGEST).await?.0.items;
    render(&AccountPage { viewer, keys, tokens })
}
