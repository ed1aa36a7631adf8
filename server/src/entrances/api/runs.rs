//! Starting, following, cancelling, continuing and purging runs, and getting their work.

use std::sync::Arc;

use axum::{
    body::Body,
    extract::State,
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
};
use chrono::{DateTime, Utc};
use paddock_protocol::{
    RunId,
    api::{
        ContinueRun, Issue, OpenPullRequest, Page, Receipt, Report, Rerun, Run, RunLog, RunState,
        StartRun, TellRun,
    },
};
use serde::Deserialize;
use tempfile::TempPath;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;

use super::InTeam;
use crate::{
    entrances::http::{
        AppState,
        endpoint::documented,
        extract::{Json, Path, Query, idempotency_key},
        listing::{Labelled, Listing, Narrowing},
        paging::Paging,
    },
    error::Result,
    identity::{authorization::Action, caller::Caller},
    platform::{app::App, changes::LONG_POLL, objects::read_file},
    workflows::runs::{
        self, StoredRun, artifacts, continuation, diff, forge, log, purge, receipt, report, rerun,
        start, tell,
    },
};

pub fn routes() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::new()
        .routes(documented!(start_run, list_runs))
        .routes(documented!(get_run, purge_run))
        .routes(documented!(get_report))
        .routes(documented!(get_log))
        .routes(documented!(get_diff))
        .routes(documented!(get_bundle))
        .routes(documented!(get_lfs))
        .routes(documented!(cancel_run))
        .routes(documented!(continue_run))
        .routes(documented!(open_pull_request))
        .routes(documented!(tell_run))
        .routes(documented!(repeat_run))
        .routes(documented!(get_receipt))
        .routes(documented!(get_artifacts))
        .routes(documented!(get_issue))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct Named {
    /// A name, `name.team`, or an id.
    run: String,
}

impl Named {
    async fn visible(&self, app: &App, caller: &Caller) -> Result<StoredRun> {
        runs::find(&app.db, &caller.user, &self.run, |run| Action::View(run.team)).await
    }

    async fn controlled(&self, app: &App, caller: &Caller) -> Result<StoredRun> {
        runs::find(&app.db, &caller.user, &self.run, StoredRun::control).await
    }
}

async fn current(app: &App, id: RunId) -> Result<Json<Run>> {
    report::current(&app.db, id).await.map(Json)
}

/// Start a run
///
/// It answers once the run is accepted. Follow it until `under_way` to know that it works.
#[utoipa::path(
    post, path = "/v1/runs", tag = "runs", request_body = StartRun,
    params(("Idempotency-Key" = Option<String>, Header, description = "Makes a retry return the same run.")),
    responses((status = 201, body = Run)),
)]
async fn start_run(
    State(app): AppState,
    caller: Caller,
    headers: HeaderMap,
    Json(request): Json<StartRun>,
) -> Result<(StatusCode, Json<Run>)> {
    let id = start::start(&app, &caller.user, request, idempotency_key(&headers)?).await?;
    // A retry may come long after, when the user has left the team.
    Named { run: id.to_string() }.visible(&app, &caller).await?;
    Ok((StatusCode::CREATED, current(&app, id).await?))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Since {
    /// Leave out those that ended before this.
    since: Option<DateTime<Utc>>,
}

/// List runs, newest first
#[utoipa::path(get, path = "/v1/runs", tag = "runs", params(Since, Narrowing, Labelled, Paging), responses((status = 200, body = Page<Run>)))]
async fn list_runs(
    State(app): AppState,
    caller: Caller,
    Query(Since { since }): Query<Since>,
    Listing(filter): Listing,
    Query(paging): Query<Paging>,
) -> Result<Json<Page<Run>>> {
    let found =
        runs::list(&app.db, &caller.user, &filter, since, paging.cursor, paging.rows_to_fetch()?)
            .await?;
    paging.page(found, |run| run.id.0)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Wait {
    /// Wait up to 25 seconds for it to end.
    wait: Option<bool>,
}

/// Show a run
#[utoipa::path(get, path = "/v1/runs/{run}", tag = "runs", params(Named, Wait), responses((status = 200, body = Run)))]
async fn get_run(
    State(app): AppState,
    caller: Caller,
    Path(named): Path<Named>,
    Query(Wait { wait }): Query<Wait>,
) -> Result<Json<Run>> {
    let id = named.visible(&app, &caller).await?.id;
    if wait == Some(true) {
        let ended = runs::wait(&app, id, LONG_POLL, |run| run.state == RunState::Ended);
        while_visible(&app, &caller, id, ended).await?;
    }
    current(&app, id).await
}

/// Get a run's report
#[utoipa::path(get, path = "/v1/runs/{run}/report", tag = "runs", params(Named), responses((status = 200, body = Report)))]
async fn get_report(
    State(app): AppState,
    caller: Caller,
    Path(named): Path<Named>,
) -> Result<Json<Report>> {
    report::of(&app, &caller.user, &named.visible(&app, &caller).await?).await.map(Json)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Reading {
    /// From the last answer's `next_cursor`.
    cursor: Option<i64>,
    /// Wait up to 25 seconds for more.
    follow: Option<bool>,
}

/// Read a run's output
#[utoipa::path(get, path = "/v1/runs/{run}/log", tag = "runs", params(Named, Reading), responses((status = 200, body = RunLog)))]
async fn get_log(
    State(app): AppState,
    caller: Caller,
    Path(named): Path<Named>,
    Query(reading): Query<Reading>,
) -> Result<Json<RunLog>> {
    let id = named.visible(&app, &caller).await?.id;
    let cursor = reading.cursor.unwrap_or(0).max(0);
    let news = log::read(&app, id, cursor, reading.follow == Some(true));
    while_visible(&app, &caller, id, news).await.map(Json)
}

/// While the caller waits, they may lose their role, or the run's session may be made private.
async fn while_visible<T>(
    app: &App,
    caller: &Caller,
    id: RunId,
    wait: impl Future<Output = Result<T>>,
) -> Result<T> {
    let news = caller.while_entitled(app, wait).await?;
    Named { run: id.to_string() }.visible(app, caller).await.map(|_| news)
}

async fn download(app: Arc<App>, caller: Caller, file: TempPath) -> Result<Response> {
    let content = read_file(&file, 0, u64::MAX).await?;
    let body = Body::from_stream(caller.guard(app, content));
    Ok(([(header::CONTENT_TYPE, "application/octet-stream")], body).into_response())
}

/// Get a run's changes, as a patch
///
/// While the agent works, the patch is of its files as they are now.
#[utoipa::path(get, path = "/v1/runs/{run}/diff", tag = "runs", params(Named), responses((status = 200, content_type = "application/octet-stream", body = String)))]
async fn get_diff(
    State(app): AppState,
    caller: Caller,
    Path(named): Path<Named>,
) -> Result<Response> {
    let run = named.visible(&app, &caller).await?;
    let diff = diff::of(&app, &run).await?;
    download(app, caller, diff).await
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct WhichSave {
    /// Get the save that was kept beside the last one. The run's `earlier_saved_at` says if there is one.
    earlier: Option<bool>,
}

/// Get a run's work, as a git bundle
///
/// Its result is `refs/paddock/work`, and all else that it saved is under `refs/paddock/other/`. The guest made it, so it is a stranger's.
#[utoipa::path(get, path = "/v1/runs/{run}/bundle", tag = "runs", params(Named, WhichSave), responses((status = 200, content_type = "application/octet-stream", body = String)))]
async fn get_bundle(
    State(app): AppState,
    caller: Caller,
    Path(named): Path<Named>,
    Query(WhichSave { earlier }): Query<WhichSave>,
) -> Result<Response> {
    let run = runs::find(&app.db, &caller.user, &named.run, |run| Action::Use(run.team)).await?;
    let bundle = report::bundle(&app, &run, earlier == Some(true)).await?;
    download(app, caller, bundle).await
}

/// Get the contents of the LFS files in a run's work
///
/// The answer is a tar that is laid out like `.git/lfs/objects`, or is empty if the work has no LFS files.
#[utoipa::path(get, path = "/v1/runs/{run}/lfs", tag = "runs", params(Named, WhichSave), responses((status = 200, content_type = "application/octet-stream", body = String)))]
async fn get_lfs(
    State(app): AppState,
    caller: Caller,
    Path(named): Path<Named>,
    Query(WhichSave { earlier }): Query<WhichSave>,
) -> Result<Response> {
    let run = runs::find(&app.db, &caller.user, &named.run, |run| Action::Use(run.team)).await?;
    let archive = runs::lfs_archive(&app, &run, earlier == Some(true)).await?;
    download(app, caller, archive).await
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Purge {
    /// Leave what the run has installed in the cache.
    keep_install: Option<bool>,
}

/// Purge a run: its session, report, log and saved work
///
/// A run at work is cancelled, and nothing more of it is saved. Its audit trail stays.
#[utoipa::path(delete, path = "/v1/runs/{run}", tag = "runs", params(Named, Purge), responses((status = 200, description = "The run as it ended", body = Run)))]
async fn purge_run(
    State(app): AppState,
    caller: Caller,
    Path(named): Path<Named>,
    Query(query): Query<Purge>,
) -> Result<Json<Run>> {
    let run = named.controlled(&app, &caller).await?;
    purge::purge(&app, &caller.user.name, &run, query.keep_install.unwrap_or_default())
        .await
        .map(Json)
}

/// Cancel a run
///
/// The agent is asked to stop, and its work is saved. The answer does not wait for that.
#[utoipa::path(post, path = "/v1/runs/{run}/cancel", tag = "runs", params(Named), responses((status = 200, body = Run)))]
async fn cancel_run(
    State(app): AppState,
    caller: Caller,
    Path(named): Path<Named>,
) -> Result<Json<Run>> {
    let id = runs::find_despite_quarantine(&app.db, &caller.user, &named.run, StoredRun::control)
        .await?
        .id;
    runs::cancel(&app.db, &caller.user.name, id).await?;
    current(&app, id).await
}

/// Continue a run that has ended, in the same session
#[utoipa::path(post, path = "/v1/runs/{run}/continue", tag = "runs", request_body = ContinueRun, params(Named), responses((status = 200, body = Run)))]
async fn continue_run(
    State(app): AppState,
    caller: Caller,
    Path(named): Path<Named>,
    Json(request): Json<ContinueRun>,
) -> Result<Json<Run>> {
    let id = named.controlled(&app, &caller).await?.id;
    continuation::continue_run(&app, &caller.user, id, request).await?;
    current(&app, id).await
}

/// Push a run's saved work, and open or update its pull request
///
/// If the run's session has been awake since the run ended, it is first saved and checked again.
#[utoipa::path(post, path = "/v1/runs/{run}/pull-request", tag = "runs", request_body = OpenPullRequest, params(Named), responses((status = 200, body = Run)))]
async fn open_pull_request(
    State(app): AppState,
    caller: Caller,
    Path(named): Path<Named>,
    Json(request): Json<OpenPullRequest>,
) -> Result<Json<Run>> {
    let run = named.controlled(&app, &caller).await?;
    forge::open(&app, &caller.user, &run, request).await?;
    current(&app, run.id).await
}

/// Give a run's agent a new instruction
///
/// The agent is interrupted, and resumes its conversation with the instruction. The answer does not wait for that.
#[utoipa::path(post, path = "/v1/runs/{run}/tell", tag = "runs", request_body = TellRun, params(Named), responses((status = 200, body = Run)))]
async fn tell_run(
    State(app): AppState,
    caller: Caller,
    Path(named): Path<Named>,
    Json(request): Json<TellRun>,
) -> Result<Json<Run>> {
    let id = named.controlled(&app, &caller).await?.id;
    tell::tell(&app.db, &caller.user, id, request).await?;
    current(&app, id).await
}

/// Start a new run with the task and the options of this one
#[utoipa::path(post, path = "/v1/runs/{run}/rerun", tag = "runs", request_body = Rerun, params(Named), responses((status = 201, body = Run)))]
async fn repeat_run(
    State(app): AppState,
    caller: Caller,
    Path(named): Path<Named>,
    Json(request): Json<Rerun>,
) -> Result<(StatusCode, Json<Run>)> {
    let earlier = named.controlled(&app, &caller).await?;
    let id = rerun::rerun(&app, &caller.user, &earlier, request).await?;
    Ok((StatusCode::CREATED, current(&app, id).await?))
}

/// Get an ended run's receipt, signed by the audit key
#[utoipa::path(get, path = "/v1/runs/{run}/receipt", tag = "runs", params(Named), responses((status = 200, body = Receipt)))]
async fn get_receipt(
    State(app): AppState,
    caller: Caller,
    Path(named): Path<Named>,
) -> Result<Json<Receipt>> {
    receipt::sign(&app, &caller.user, &named.visible(&app, &caller).await?).await.map(Json)
}

/// Get a run's artifacts, as a tar
#[utoipa::path(get, path = "/v1/runs/{run}/artifacts", tag = "runs", params(Named), responses((status = 200, content_type = "application/octet-stream", body = String)))]
async fn get_artifacts(
    State(app): AppState,
    caller: Caller,
    Path(named): Path<Named>,
) -> Result<Response> {
    let run = runs::find(&app.db, &caller.user, &named.run, |run| Action::Use(run.team)).await?;
    let archive = artifacts::archive(&app, &run).await?;
    download(app, caller, archive).await
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct IssueAt {
    /// The issue's address, as a browser shows it.
    url: String,
    /// Needed only by someone in several teams.
    #[param(value_type = Option<String>)]
    team: Option<paddock_protocol::Name>,
}

/// Read an issue at a forge, as a run would be given it
#[utoipa::path(get, path = "/v1/issue", tag = "runs", params(IssueAt), responses((status = 200, body = Issue)))]
async fn get_issue(
    State(app): AppState,
    caller: Caller,
    Query(IssueAt { url, team }): Query<IssueAt>,
) -> Result<Json<Issue>> {
    let team = InTeam { team }.authorize(&app, &caller.user, Action::Create).await?;
    forge::read_issue(&app, &caller.user, team, &url, &[]).await.map(Json)
}
