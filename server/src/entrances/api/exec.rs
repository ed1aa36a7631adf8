//! Running a command: whole in one request, or streamed over a WebSocket.

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::response::Response;
use bytes::Bytes;
use futures_util::FutureExt;
use paddock_protocol::{
    api::{ExecInput, ExecRequest, ExecResult},
    guest::{Control, Pipe, Target},
};
use tokio::time::sleep;
use utoipa_axum::router::OpenApiRouter;

use super::{
    SessionPath,
    socket::{self, Upgrade},
};
use crate::{
    entrances::http::{
        commands::process_of, endpoint::documented, extract::Json, in_session::InSession,
    },
    error::{Error, GuestError, Result},
    platform::app::App,
    sessions::{
        guest::{Attachment, Output},
        settling::SETTLE_LIMIT,
    },
};

const DEFAULT_TIMEOUT_SECONDS: u32 = 60;
const MAX_OUTPUT_BYTES: usize = 4 << 20;
const SIGHUP: u8 = 1;

/// A running command, which gets SIGHUP if its caller leaves first.
struct Run {
    attachment: Attachment,
    has_ended: bool,
}

impl Run {
    /// Starts the command, and also returns the input that came with the request.
    async fn start(in_session: &InSession, mut request: ExecRequest) -> Result<(Self, Bytes)> {
        let stdin = request.stdin.take().unwrap_or_default();
        let (process, words) = process_of(request)?;
        let attachment = in_session.open("session.exec", &words, Target::Process(process)).await?;
        Ok((Self { attachment, has_ended: false }, stdin.into()))
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        if !self.has_ended {
            self.attachment.channel.send_control(Control::Signal(SIGHUP));
        }
    }
}

pub fn routes() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::new().routes(documented!(exec, exec_stream))
}

/// Run a command and wait for its result
#[utoipa::path(
    post, path = "/v1/sessions/{session}/exec", tag = "sessions", request_body = ExecRequest,
    params(SessionPath),
    responses((status = 200, body = ExecResult)),
)]
async fn exec(
    in_session: InSession,
    Json(mut request): Json<ExecRequest>,
) -> Result<Json<ExecResult>> {
    let seconds = *request.timeout_seconds.get_or_insert(DEFAULT_TIMEOUT_SECONDS);
    let (mut run, stdin) = Run::start(&in_session, request).await?;
    let channel = run.attachment.channel.clone();
    let feed = async {
        let _ = channel.write(Pipe::Stdin, stdin).await;
        let _ = channel.end(None).await;
        std::future::pending::<Infallible>().await
    };
    let collect = async {
        let mut stdout = Vec::new();
        let mut stderr = Vec::new();
        let mut truncated = false;
        loop {
            match run.attachment.output().await? {
                Output::Cut(_) => {}
                Output::Data(pipe, bytes) => {
                    let kept = if pipe == Pipe::Stderr { &mut stderr } else { &mut stdout };
                    let room = MAX_OUTPUT_BYTES - kept.len();
                    truncated |= bytes.len() > room;
                    kept.extend(&bytes[..bytes.len().min(room)]);
                }
                Output::Exit(exit) => {
                    run.has_ended = true;
                    let [stdout, stderr] =
                        [stdout, stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
                    return Ok(Json(ExecResult { ending: exit.into(), stdout, stderr, truncated }));
                }
            }
        }
    };
    tokio::select! {
        result = in_session.while_allowed(collect) => result,
        // The guest enforces the timeout, but cannot be trusted to do so.
        () = sleep(SETTLE_LIMIT + Duration::from_secs(seconds.into())) => {
            Err(GuestError::CommandOverran.into())
        }
        never = feed => match never {},
    }
}

/// Run a command, streaming over a WebSocket
///
/// The first message is text: an `ExecRequest` with `"type": "start"`. After it, binary messages are
/// standard input, and text ones are `{"type": "eof"}`, `{"type": "signal", "number": 2}` or
/// `{"type": "resize", "columns": 80, "rows": 24}`. From the server, a binary message is output
/// after one byte, 1 for stdout or 2 for stderr. Its last message is text, with `"type": "exit"`
/// and `exit_code`, `signal` and `timed_out`, or with `"type": "error"` and a problem's fields.
#[utoipa::path(
    get, path = "/v1/sessions/{session}/exec", tag = "sessions",
    params(SessionPath),
    responses((status = 101, description = "The WebSocket is open.")),
)]
async fn exec_stream(in_session: InSession, upgrade: Upgrade) -> Result<Response> {
    Ok(socket::serve(socket::require(upgrade)?, in_session.clone(), |socket| {
        async move {
            let Some(ExecInput::Start(request)) = socket.first_message().await? else {
                return Err(Error::invalid(
                    "the first message must be text, with the type `start`",
                ));
            };
            let (mut run, stdin) = Run::start(&in_session, request).await?;
            let outcome = socket.carry_process(&run.attachment, stdin).await?;
            run.has_ended = true;
            Ok(Some(outcome))
        }
        .boxed()
    }))
}
