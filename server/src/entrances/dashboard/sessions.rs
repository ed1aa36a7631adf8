//! The list of sessions, and one session.

use std::sync::Arc;

use askama::Template;
use axum::{Router, routing::get};
use paddock_protocol::{
    api::{NamedPolicy, Session, SessionState, Template as SessionTemplate, UsageSample},
    policy::Rule,
};
use serde::Deserialize;
use uuid::Uuid;

use super::{
    Moment, Openness, Page, Viewer, Word,
    assets::HAS_XTERM,
    charts::{Plot, bytes},
    render, render_terminal,
};
use crate::{
    catalog::{policies, templates},
    entrances::http::{
        endpoint::endpoint,
        extract::{Path, Query},
    },
    error::Result,
    identity::authorization::Action,
    platform::app::App,
    sessions::{
        self, StoredSession,
        access::DenySource,
        family::{self, Relative},
    },
};

const LISTED: i64 = 200;

const TERMINAL: &str = "/sessions/{session}/terminal";
const RECORDING: &str = "/sessions/{session}/recordings/{recording}";
/// The routes whose pages hold xterm.js.
pub const TERMINAL_ROUTES: [&str; 2] = [TERMINAL, RECORDING];

pub fn routes() -> Router<Arc<App>> {
    Router::new()
        .route("/sessions", get(endpoint!(list)))
        .route("/sessions/{session}", get(endpoint!(overview)))
        .route(TERMINAL, get(endpoint!(terminal)))
        .route(RECORDING, get(endpoint!(playback)))
}

/// What the forms for a new session and a new run offer.
pub struct Choices {
    pub templates: Vec<SessionTemplate>,
    pub policies: Vec<NamedPolicy>,
}

impl Viewer {
    pub(super) async fn choices(&self) -> Result<Choices> {
        let db = &self.app.db;
        let team = self.team.id;
        Ok(Choices {
            templates: templates::visibility::list(db, self.user(), team).await?,
            policies: policies::list(db, team, None).await?,
        })
    }

    pub(super) async fn session(&self, reference: &str) -> Result<StoredSession> {
        sessions::find(&self.app.db, self.user(), reference, |it| Action::View(it.team)).await
    }
}

#[derive(Deserialize)]
struct Listing {
    all: Option<bool>,
    before: Option<Uuid>,
}

#[derive(Template)]
#[template(path = "sessions.html")]
struct ListPage {
    viewer: Viewer,
    sessions: Vec<Session>,
    all: bool,
    older: Option<Uuid>,
    choices: Choices,
}

async fn list(viewer: Viewer, Query(Listing { all, before }): Query<Listing>) -> Page {
    let all = all == Some(true);
    let sessions =
        sessions::list(&viewer.app.db, viewer.user(), &Default::default(), all, before, LISTED)
            .await?;
    let sessions: Vec<Session> = sessions.into_iter().map(|stored| stored.session).collect();
    let older = sessions.get(LISTED as usize - 1).map(|last| last.id.0);
    render(&ListPage { choices: viewer.choices().await?, viewer, sessions, all, older })
}

#[derive(Template)]
#[template(path = "session.html")]
struct OverviewPage {
    viewer: Viewer,
    stored: StoredSession,
    plots: Vec<Plot>,
    family: Vec<Relative>,
}

impl OverviewPage {
    fn is_removable(&self, deny: &Rule) -> bool {
        self.stored.access.deny_source(&self.stored.policy, deny) == DenySource::Overlay
    }
}

async fn overview(viewer: Viewer, Path(reference): Path<String>) -> Page {
    let stored = viewer.session(&reference).await?;
    let samples = viewer.app.links.usage(stored.host, stored.session.id).await;
    let size = stored.session.size;
    let traffic =
        |sample: &UsageSample| (sample.sent_per_second + sample.received_per_second) as f64;
    let plots = [
        Plot::of(
            "CPU",
            &samples,
            size.cpus.into(),
            |sample| sample.cpus,
            |cpus| format!("{:.0}%", cpus * 100.0),
        ),
        Plot::of(
            "Memory",
            &samples,
            size.memory.bytes() as f64,
            |sample| sample.memory_bytes as f64,
            bytes,
        ),
        Plot::of("Traffic", &samples, 1024.0, traffic, |rate| bytes(rate) + "/s"),
    ];
    let family = family::of(&viewer.app.db, viewer.user(), stored.session.id).await?;
    render(&OverviewPage { viewer, stored, plots: plots.into_iter().flatten().collect(), family })
}

#[derive(Template)]
#[template(path = "terminal.html")]
struct TerminalPage {
    viewer: Viewer,
    stored: StoredSession,
    /// The recording to play instead of logging in.
    recording: Option<Uuid>,
}

async fn terminal(viewer: Viewer, Path(reference): Path<String>) -> Page {
    render_terminal(&TerminalPage {
        stored: viewer.session(&reference).await?,
        viewer,
        recording: None,
    })
}

async fn playback(viewer: Viewer, Path((reference, id)): Path<(String, Uuid)>) -> Page {
    render_terminal(&TerminalPage {
        stored: viewer.session(&reference).await?,
        viewer,
        recording: Some(id),
    })
}
