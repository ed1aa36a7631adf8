//! The pages of secrets, templates, hosts, members, and one's own keys.

use std::sync::Arc;

use askama::Template;
use axum::{Router, routing::get};
use paddock_protocol::api::{
    Build, CommitIdentity, Host, SshKey, TeamDetails, Template as SessionTemplate, Token,
};
use paddock_text::{HostText, QuotaText};

use super::{Moment, Page, Viewer, Word, render};
use crate::{
    catalog::{
        hosts, quotas,
        secrets::{self, StoredSecret},
        templates,
    },
    entrances::http::endpoint::endpoint,
    identity::{
        api_keys,
        authorization::{self, Action},
        git, ssh_keys,
    },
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
    let secrets = secrets::list_for(&viewer.app.db, viewer.team.id, viewer.user().id).await?;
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
        templates: templates::visibility::list(&viewer.app.db, viewer.user(), viewer.team.id)
            .await?,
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
    authorization::require_inspector(viewer.user())?;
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
    let team = quotas::describe_team(&viewer.app.db, viewer.user(), &viewer.team.name).await?;
    render(&MembersPage { quota_etag: quotas::etag(&team.quota), viewer, team })
}

#[derive(Template)]
#[template(path = "account.html")]
struct AccountPage {
    viewer: Viewer,
    identity: CommitIdentity,
    keys: Vec<SshKey>,
    tokens: Vec<Token>,
}

async fn account(viewer: Viewer) -> Page {
    let keys = ssh_keys::list(&viewer.app.db, viewer.user().id, None, super::MAX_LISTED).await?;
    let tokens = api_keys::list(&viewer.app.db, viewer.user().id, None, super::MAX_LISTED).await?;
    let identity = git::load(&viewer.app.db, viewer.user().id).await?;
    render(&AccountPage { viewer, identity, keys, tokens })
}
