//! The page of quarantines and blocks, and for admins of sinks.

use std::sync::Arc;

use askama::Template;
use axum::{Router, routing::get};
use paddock_protocol::api::{Block, Quarantine, Sink};

use super::{Moment, Page, Viewer, Word, render};
use crate::{
    entrances::http::endpoint::endpoint,
    identity::authorization::Action,
    platform::app::App,
    sessions::containment::{blocks, quarantine},
    trail::sinks,
};

pub fn routes() -> Router<Arc<App>> {
    Router::new().route("/containment", get(endpoint!(show)))
}

#[derive(Template)]
#[template(path = "containment.html")]
struct ContainmentPage {
    viewer: Viewer,
    quarantines: Vec<Quarantine>,
    blocks: Vec<Block>,
    sinks: Vec<Sink>,
}

async fn show(viewer: Viewer) -> Page {
    let db = &viewer.app.db;
    let quarantines = quarantine::list(db, viewer.user(), None).await?;
    let blocks = blocks::list(db).await?;
    let sinks = if viewer.may(Action::Inspect) { sinks::list(db).await? } else { Vec::new() };
    render(&ContainmentPage { viewer, quarantines, blocks, sinks })
}
