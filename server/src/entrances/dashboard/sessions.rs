//! The list of sessions, and one session.

use std::sync::Arc;

use askama::Template;
use axum::{Router, routing::get};
use chrono::{DateTime, Utc};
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
    identity::{self, Action},
    platform::app::App,
    sessions::{self, Stored, access::DenySource},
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
        let (db, team) = (&self.app.db, self.team.id);
        Ok(Choices {
            templates: templates::list(db, team).await?,
            policies: policies::list(db, team, None).await?,
        })
    }

    pub(super) async fn session(&self, reference: &str) -> Result<Stored> {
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
    let sessions = sessions::list(&viewer.app.db, viewer.user(), all, before, LISTED).await?;
    let sessions: Vec<Session> = sessions.into_iter().map(|stored| stored.session).collect();
    let older = sessions.get(LISTED as usize - 1).map(|last| last.id.0);
    render(&ListPage { choices: viewer.choices().await?, viewer, sessions, all, older })
}

/// A session or a snapshot, in the tree of what came from what.
struct Relative {
    id: Uuid,
    name: String,
    /// A snapshot's session.
    parent: String,
    is_session: bool,
    is_gone: bool,
    depth: i32,
    created_at: DateTime<Utc>,
}

#[derive(Template)]
#[template(path = "session.html")]
struct OverviewPage {
    viewer: Viewer,
    stored: Stored,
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
    let (samples, size) =
        (viewer.app.links.usage(stored.host, stored.session.id).await, stored.session.size);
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
    let family = family(&viewer, &stored).await?;
    render(&OverviewPage { viewer, stored, plots: plots.into_iter().flatten().collect(), family })
}

/// From its first ancestor down. A snapshot that has gone is left out, and its forks move up.
async fn family(viewer: &Viewer, stored: &Stored) -> Result<Vec<Relative>> {
    let limited = identity::limited_teams(viewer.user());
    let relatives = sqlx::query_as!(
        Relative,
        r#"with recursive visible as not materialized (
               select id, name, born_of, goal = 'deleted' as is_gone, created_at from sessions
               where not is_hidden(private, owner_id, team_id, $2, $3) and name not like 'check-%-%'
           ), up as (
               select $1::uuid as id, 0 as height
               union all
               select parent.id, height + 1 from up join sessions s using (id)
               join snapshots n on n.id = s.born_of join visible parent on parent.id = n.session_id where height < 8
           ), down as (
               select id, name, '' as parent, true as is_session, is_gone, 0 as depth, created_at, array[id] as path
               from sessions, lateral (select goal = 'deleted' as is_gone) gone
               where id = (select id from up order by height desc limit 1)
               union all
               select child.id, child.name, down.name, not down.is_session, child.is_gone,
                      depth + (down.is_session or not down.is_gone)::int, child.created_at, path || child.id
               from down, lateral (
                   select id, label as name, doomed as is_gone, created_at from snapshots
                   where down.is_session and session_id = down.id and state = 'done' and layer_key is null and not is_archive
                   union all
                   select id, name, is_gone, created_at from visible where not down.is_session and born_of = down.id
               ) child where cardinality(path) < 24
           )
           select id as "id!", name as "name!", parent as "parent!", is_session as "is_session!", is_gone as "is_gone!",
                  depth as "depth!", created_at as "created_at!"
           from (select * from down limit 2000) found where is_session or not is_gone order by path limit 200"#,
        stored.session.id.0,
        viewer.user().id.0,
        &limited,
    );
    Ok(relatives.fetch_all(&viewer.app.db).await?)
}

#[derive(Template)]
#[template(path = "terminal.html")]
struct TerminalPage {
    viewer: Viewer,
    stored: Stored,
    /// Played instead of logging in.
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
