//! The timeline of one session or of all sessions: a list of events, a process tree or a summary.

use std::sync::Arc;

use askama::Template;
use axum::{Router, routing::get};
use chrono::{SecondsFormat, TimeDelta};
use paddock_protocol::{
    api::{EventFilter, SessionState, Summary, from_wire_name},
    event::{Detail, Event, Source},
    policy::Verdict,
};
use paddock_text::{
    event,
    process_tree::{self, Branch},
};
use serde::Deserialize;

use super::{
    Moment, Openness, Page, Viewer, Word,
    charts::{self, Bar},
    render,
};
use crate::{
    entrances::http::extract::{Path, Query},
    error::{Error, Result},
    identity::authorization::Action,
    platform::{app::App, clock},
    sessions::{StoredSession, timeline},
    trail::summary::{self, Slice},
};

const LISTED: i64 = 200;
const IN_TREE: i64 = 1000;
const SHOWN_CHARACTERS: usize = 600;

pub fn routes() -> Router<Arc<App>> {
    Router::new()
        .route("/timeline", get(async |viewer, Query(form)| timeline(viewer, None, form).await))
        .route(
            "/sessions/{session}/timeline",
            get(async |viewer, Path(session), Query(form)| {
                timeline(viewer, Some(session), form).await
            }),
        )
}

/// The filters as their form sends them, where empty means any.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Form {
    view: String,
    text: String,
    kind: String,
    source: String,
    verdict: String,
    to: String,
    path: String,
    hours: String,
    until: String,
}

impl Form {
    fn filter(&self, session: Option<String>) -> Result<EventFilter> {
        fn given<T, E: ToString>(
            text: &str,
            parse: impl Fn(&str) -> Result<T, E>,
        ) -> Result<Option<T>> {
            (!text.trim().is_empty())
                .then(|| parse(text.trim()))
                .transpose()
                .map_err(|error| Error::invalid(error.to_string()))
        }
        let hours = given(&self.hours, str::parse::<u16>)?.or(session.is_none().then_some(24));
        Ok(EventFilter {
            session,
            kind: given(&self.kind, str::parse)?,
            source: given(&self.source, from_wire_name)?,
            verdict: given(&self.verdict, from_wire_name)?,
            to: given(&self.to, str::parse)?,
            path: given(&self.path, str::parse)?,
            text: given(&self.text, str::parse)?,
            since: hours.map(|hours| clock::now() - TimeDelta::hours(hours.into())),
            until: given(&self.until, str::parse)?,
            ..EventFilter::default()
        })
    }
}

struct Row {
    event: Event,
    kind: &'static str,
    text: String,
    is_notable: bool,
    recording: Option<uuid::Uuid>,
}

#[derive(Template)]
#[template(path = "timeline.html")]
struct TimelinePage {
    viewer: Viewer,
    session: Option<StoredSession>,
    form: Form,
    slices: Vec<Slice>,
    bars: Vec<Bar>,
    rows: Vec<Row>,
    /// The `until` of the next page.
    older: Option<String>,
    tree: Vec<Branch>,
    summary: Summary,
}

async fn timeline(viewer: Viewer, reference: Option<String>, form: Form) -> Page {
    let session = match &reference {
        Some(reference) => Some(viewer.session(reference).await?),
        None => None,
    };
    let db = &viewer.app.db;
    let mut filter = form.filter(reference)?;
    if form.view == "tree" {
        filter.kind = Some("exec".to_owned());
    }
    let search = timeline::search(db, viewer.user(), filter).await?;
    let slices = summary::activity(db, &search).await?;
    let (mut rows, mut tree, mut summary) = <(Vec<Row>, _, _)>::default();
    match form.view.as_str() {
        "tree" => tree = process_tree::arrange(search.latest(db, IN_TREE).await?.into_iter().rev()),
        "summary" => summary = summary::of(db, &search, LISTED).await?,
        _ => rows = search.latest(db, LISTED).await?.into_iter().map(row).collect(),
    }
    // The last moment comes again, so that none of its events falls between the pages.
    let older = rows.get(LISTED as usize - 1).map(|last| {
        (last.event.time + TimeDelta::microseconds(1)).to_rfc3339_opts(SecondsFormat::Micros, true)
    });
    render(&TimelinePage {
        bars: charts::bars(&slices),
        viewer,
        session,
        form,
        slices,
        rows,
        older,
        tree,
        summary,
    })
}

fn row(event: Event) -> Row {
    let (kind, mut text) = event::describe(&event);
    if let Some((end, _)) = text.char_indices().nth(SHOWN_CHARACTERS) {
        text.replace_range(end.., " …");
    }
    let verdict = match &event.detail {
        Detail::Connect(connect) => Some(connect.verdict),
        Detail::Http(http) => Some(http.verdict),
        Detail::Git(git) => Some(git.verdict),
        Detail::Dns(dns) => Some(dns.verdict),
        _ => None,
    };
    let recording =
        if let Detail::Recording(recording) = &event.detail { Some(recording.id) } else { None };
    Row {
        is_notable: kind == "gap" || verdict == Some(Verdict::Denied) || event.runs_later.is_some(),
        event,
        kind,
        text,
        recording,
    }
}
