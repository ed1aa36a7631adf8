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
    error::Result,
    platform::app::App,
    sessions::{self, approvals::list},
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
    may_answer: bool,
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

async fn cards(viewer: &Viewer, approvals: Vec<Approval>) -> Result<Vec<Card>> {
    let mut cards = Vec::new();
    for approval in approvals {
        let may_answer =
            viewer.may(sessions::load(&viewer.app.db, approval.session_id).await?.control());
        cards.push(Card { approval, may_answer });
    }
    Ok(cards)
}

/// Oldest first, so that a new request moves no button.
async fn show_all(viewer: Viewer) -> Page {
    let mut waiting =
        list::list(&viewer.app.db, viewer.user(), list::Filter::default(), MAX_LISTED).await?;
    waiting.reverse();
    render(&ApprovalsPage { cards: cards(&viewer, waiting).await?, viewer, is_one: false })
}

async fn show_one(viewer: Viewer, Path(id): Path<String>) -> Page {
    let approval = list::show(&viewer.app.db, viewer.user(), &id).await?;
    render(&ApprovalsPage { cards: cards(&viewer, vec![approval]).await?, viewer, is_one: true })
}
