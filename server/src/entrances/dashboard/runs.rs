//! The morning page, which lists recent runs, and the page of one run.

use std::sync::Arc;

use askama::Template;
use axum::{Router, routing::get};
use chrono::TimeDelta;
use paddock_protocol::api::{Document, Report, Run, RunOutcome, RunState};
use paddock_text::{
    ReportText, RunText, money,
    transcript::{self, Entry},
};
use serde::Deserialize;
use tokio::io::AsyncReadExt;

use super::{Moment, Page, Viewer, Word, render, sessions::Choices};
use crate::{
    catalog::run_settings,
    entrances::http::{
        endpoint::endpoint,
        extract::{Path, Query},
    },
    identity::authorization::Action,
    platform::{app::App, clock},
    workflows::runs::{self, diff, log, report},
};

const LISTED: i64 = 200;
/// How much is shown of the transcript's end, and of the diff's start.
const SHOWN_BYTES: usize = 512 * 1024;

pub fn routes() -> Router<Arc<App>> {
    Router::new().route("/runs", get(endpoint!(morning))).route("/runs/{run}", get(endpoint!(one)))
}

#[derive(Deserialize)]
struct Span {
    days: Option<u16>,
}

#[derive(Template)]
#[template(path = "runs.html")]
struct MorningPage {
    viewer: Viewer,
    days: u16,
    runs: Vec<Run>,
    figures: [(&'static str, String); 4],
    profiles: Vec<Document>,
    choices: Choices,
}

async fn morning(viewer: Viewer, Query(Span { days }): Query<Span>) -> Page {
    let db = &viewer.app.db;
    let days = days.unwrap_or(1);
    let runs = runs::list(
        db,
        viewer.user(),
        &Default::default(),
        Some(clock::now() - TimeDelta::days(days.into())),
        None,
        LISTED,
    )
    .await?;
    let count = |fits: fn(Option<RunOutcome>) -> bool| {
        runs.iter().filter(|run| fits(run.outcome)).count().to_string()
    };
    let figures = [
        ("Succeeded", count(|outcome| outcome == Some(RunOutcome::Succeeded))),
        (
            "Need a look",
            count(|outcome| outcome.is_some_and(|outcome| outcome != RunOutcome::Succeeded)),
        ),
        ("At work or queued", count(|outcome| outcome.is_none())),
        ("Spent", money(runs.iter().fold(0.0, |sum, run| sum + run.cost_usd))),
    ];
    let profiles = run_settings::list(db, viewer.team.id, run_settings::PROFILE).await?;
    let choices = viewer.choices().await?;
    render(&MorningPage { viewer, days, runs, figures, profiles, choices })
}

#[derive(Deserialize)]
struct Tab {
    #[serde(default)]
    view: String,
}

#[derive(Template)]
#[template(path = "run.html")]
struct RunPage {
    viewer: Viewer,
    view: String,
    report: Report,
    may_control: bool,
    /// The lines of the transcript or the diff, each with its CSS class.
    lines: Vec<(&'static str, String)>,
    note: Option<String>,
}

async fn one(
    viewer: Viewer,
    Path(reference): Path<String>,
    Query(Tab { view }): Query<Tab>,
) -> Page {
    let app = &viewer.app;
    let run = runs::find(&app.db, viewer.user(), &reference, |run| Action::View(run.team)).await?;
    let report = report::of(app, viewer.user(), &run).await?;
    let mut lines = Vec::new();
    let mut note = None;
    if view == "transcript" {
        let text = log::last_rows(&app.db, run.id, SHOWN_BYTES as i64).await?.concat();
        note = (text.len() >= SHOWN_BYTES)
            .then(|| format!("This is its end. `paddock logs {}` prints it all.", run.name));
        lines = transcript::entries(&text)
            .into_iter()
            .map(|entry| (class_of(&entry), entry.to_string()))
            .collect();
    } else if view == "diff" {
        match diff::of(app, &run).await {
            Ok(path) => {
                let mut patch = Vec::new();
                tokio::fs::File::open(&path)
                    .await?
                    .take(SHOWN_BYTES as u64)
                    .read_to_end(&mut patch)
                    .await?;
                note = (patch.len() == SHOWN_BYTES).then(|| {
                    format!("This is its start. `paddock diff {}` prints it all.", run.name)
                });
                lines = diff_lines(&String::from_utf8_lossy(&patch));
            }
            Err(error) => note = Some(error.to_string()),
        }
    }
    render(&RunPage { may_control: viewer.may(run.control()), viewer, view, report, lines, note })
}

fn class_of(entry: &Entry) -> &'static str {
    match entry {
        Entry::Said(_) => "said",
        Entry::Tool(_) => "hunk",
        Entry::ToolResult(_) => "faint",
        Entry::Error(_) => "removed",
        Entry::Plain(text) if text.starts_with(log::HEADING) => "file",
        Entry::Plain(_) => "",
    }
}

/// Within a hunk every line is a change or its context, however much it looks like a header.
fn diff_lines(patch: &str) -> Vec<(&'static str, String)> {
    let mut is_in_hunk = false;
    let classed = patch.lines().map(|line| {
        is_in_hunk = line.starts_with("@@") || (is_in_hunk && !line.starts_with("diff "));
        let class = match (is_in_hunk, line.bytes().next()) {
            (false, _) if line.starts_with("diff ") => "file",
            (false, _) => "faint",
            (_, Some(b'@')) => "hunk",
            (_, Some(b'+')) => "added",
            (_, Some(b'-')) => "removed",
            _ => "",
        };
        (class, line.to_owned())
    });
    classed.collect()
}
