//! Background processes and terminals. The guest keeps them, so asking wakes a paused session.

use std::sync::Arc;

use axum::{http::StatusCode, response::Response};
use bytes::Bytes;
use futures_util::FutureExt;
use paddock_protocol::{
    Name,
    api::{Job, Page, SendSignal, StartProcess},
    guest::{JobRequest, Process, Target, Terminal, TerminalSize},
};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;

use super::{
    SessionPath,
    socket::{self, Upgrade},
};
use crate::{
    entrances::http::{
        commands::process_of,
        endpoint::documented,
        extract::{Json, Path, Query},
        in_session::InSession,
        paging,
    },
    error::{Error, Result},
    platform::app::App,
    sessions::guest::Attachment,
};

pub fn routes() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::new()
        .routes(documented!(start_process, list_processes))
        .routes(documented!(get_process, remove_process))
        .routes(documented!(signal_process))
        .routes(documented!(attach_process))
        .routes(documented!(enter_terminal))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct Named {
    #[param(value_type = String)]
    process: Name,
}

async fn only(attachment: Attachment) -> Result<Json<Job>> {
    attachment.answer().await.map(|[job]: [Job; 1]| Json(job))
}

/// Start a process in the background
#[utoipa::path(
    post, path = "/v1/sessions/{session}/processes", tag = "processes", request_body = StartProcess,
    params(SessionPath), responses((status = 201, body = Job)),
)]
async fn start_process(
    in_session: InSession,
    Json(StartProcess { name, mut command }): Json<StartProcess>,
) -> Result<(StatusCode, Json<Job>)> {
    let input = command.stdin.take();
    let owner = in_session.caller.user.name.clone();
    let (process, words) = process_of(command)?;
    // Nobody waits for a background process, so it keeps the output of whatever it leaves running.
    let process = Process { leaves_daemons: false, ..process };
    let start = Target::Jobs(JobRequest::Start { name, owner, process, input });
    Ok((StatusCode::CREATED, only(in_session.open("process.start", &words, start).await?).await?))
}

/// List background processes and terminals
#[utoipa::path(get, path = "/v1/sessions/{session}/processes", tag = "processes", params(SessionPath), responses((status = 200, body = Page<Job>)))]
async fn list_processes(in_session: InSession) -> Result<Json<Page<Job>>> {
    in_session
        .open_unrecorded(Target::Jobs(JobRequest::List))
        .answer()
        .await
        .map(paging::single_page)
}

/// Show a background process or terminal
#[utoipa::path(
    get, path = "/v1/sessions/{session}/processes/{process}", tag = "processes", params(SessionPath, Named),
    responses((status = 200, body = Job)),
)]
async fn get_process(
    in_session: InSession,
    Path(Named { process }): Path<Named>,
) -> Result<Json<Job>> {
    only(in_session.open_unrecorded(Target::Jobs(JobRequest::Show(process)))).await
}

/// Kill a process and all that it has started, and forget it and its output
#[utoipa::path(
    delete, path = "/v1/sessions/{session}/processes/{process}", tag = "processes", params(SessionPath, Named),
    responses((status = 200, body = Job)),
)]
async fn remove_process(
    in_session: InSession,
    Path(Named { process }): Path<Named>,
) -> Result<Json<Job>> {
    only(
        in_session
            .open(
                "process.remove",
                process.as_str(),
                Target::Jobs(JobRequest::Remove(process.clone())),
            )
            .await?,
    )
    .await
}

/// Send a signal to a process and its group
///
/// SIGTERM and SIGKILL go to all that the process has started.
#[utoipa::path(
    post, path = "/v1/sessions/{session}/processes/{process}/signal", tag = "processes", request_body = SendSignal,
    params(SessionPath, Named), responses((status = 200, body = Job)),
)]
async fn signal_process(
    in_session: InSession,
    Path(Named { process }): Path<Named>,
    Json(SendSignal { number }): Json<SendSignal>,
) -> Result<Json<Job>> {
    if !(1..=31).contains(&number) {
        return Err(Error::invalid("signals go from 1 to 31"));
    }
    let detail = format!("{number} to {process}");
    only(
        in_session
            .open("process.signal", &detail, Target::Jobs(JobRequest::Signal(process, number)))
            .await?,
    )
    .await
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Start {
    /// Bytes of output to skip. Without it, a terminal's screen is drawn as it is now, and any other
    /// process is read from its start.
    offset: Option<u64>,
}

/// Attach to a process, over a WebSocket
///
/// The messages are those of a streaming exec, without the first. Where output is no longer kept, the
/// server sends `{"type": "cut", "bytes": N}`. Leaving does not affect the process.
#[utoipa::path(
    get, path = "/v1/sessions/{session}/processes/{process}/attach", tag = "processes",
    params(SessionPath, Named, Start), responses((status = 101, description = "The WebSocket is open.")),
)]
async fn attach_process(
    in_session: InSession,
    Path(Named { process }): Path<Named>,
    Query(Start { offset }): Query<Start>,
    upgrade: Upgrade,
) -> Result<Response> {
    let upgrade = socket::require(upgrade)?;
    let target = Target::Job { name: process.clone(), offset };
    let attachment =
        in_session.open("process.attach", process.as_str(), target).await?.opened().await?;
    Ok(socket::serve(upgrade, in_session, |socket| {
        async move { socket.carry_process(&attachment, Bytes::new()).await.map(Some) }.boxed()
    }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Screen {
    columns: u16,
    rows: u16,
}

/// Log in on a terminal, over a WebSocket
///
/// As with SSH, it is the terminal that the caller last left, or else a new one. The messages are those of attaching.
#[utoipa::path(
    get, path = "/v1/sessions/{session}/terminal", tag = "processes", params(SessionPath, Screen),
    responses((status = 101, description = "The WebSocket is open.")),
)]
async fn enter_terminal(
    in_session: InSession,
    Query(Screen { columns, rows }): Query<Screen>,
    upgrade: Upgrade,
) -> Result<Response> {
    let terminal = Terminal {
        term: "xterm-256color".to_owned(),
        size: TerminalSize::new(columns, rows),
        modes: Vec::new(),
    };
    let env = [("COLORTERM".to_owned(), "truecolor".to_owned())].into();
    let process = Process { terminal: Some(terminal), env, ..Process::default() };
    let target =
        Target::Terminal { name: None, owner: in_session.caller.user.name.clone(), process };
    Ok(socket::serve(socket::require(upgrade)?, in_session.clone(), |socket| {
        async move {
            socket
                .carry_process(
                    &in_session.open("session.terminal", "login shell", target).await?,
                    Bytes::new(),
                )
                .await
                .map(Some)
        }
        .boxed()
    }))
}
