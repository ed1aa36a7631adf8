//! The requests that wait for a person. A webhook's link leads to the page of one request.

use std::sync::Arc;

use askama::Template;
use axum::{Router, routing::get};
use paddock_protocol::{
    api::{Approval, ApprovalState},
    text::printable_code,
};

use super::{Moment, Page, Viewer, Word, render};
use crate::{
    entrances::http::{endpoint::endpoint, extract::Path},
    platform::app::App,
    sessions::approvals::list,
};

const MAX_LISTED: i64 = 50;

pub fn routes() -> Router<Arc<App>> {
    Router::new()
        .route("/approvals", get(endpoint!(show_all)))
        .route("/approvals/{id}", get(endpoint!(show_one)))
}

#[derive(Template)]
#[template(path = "approvals.html")]
struct ApprovalsPage {
    viewer: Viewer,
    cards: Vec<Card>,
    is_one: bool,
}

struct Card {
    approval: Approval,
}

impl Card {
    fn is_pending(&self) -> bool {
        self.approval.state == ApprovalState::Pending
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        let visible = |text: &str| Vec::from_iter(text.lines().map(printable_code)).join("\n");
        paddock_text::approval::details(&self.approval)
            .iter()
            .map(|(label, text)| (*label, visible(text)))
            .collect()
    }
}

/// Oldest first, so that a new request moves no button.
async fn show_all(viewer: Viewer) -> Page {
    let mut waiting =
        list::list(&viewer.app.db, viewer.user(), list::Filter::default(), MAX_LISTED).await?;
    waiting.reverse();
    let cards = waiting.into_iter().map(|approval| Card { approval }).collect();
    render(&ApprovalsPage { cards, viewer, is_one: false })
}

async fn show_one(viewer: Viewer, Path(id): Path<String>) -> Page {
    let approval = list::show(&viewer.app.db, viewer.user(), &id).await?;
    render(&ApprovalsPage { cards: vec![Card { approval }], viewer, is_one: true })
}
