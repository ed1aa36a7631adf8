//! Commands and terminals. Each is a job in the guest, so the process shows in `paddock ps` and outlives
//! its stream.

use std::{collections::BTreeMap, pin::pin};

use axum::{
    extract::Request,
    http::{HeaderMap, StatusCode},
    response::Response,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::{Stream, TryStreamExt, stream};
use paddock_protocol::{
    api::{ExecRequest, Job},
    guest::{Exit, JobRequest, Pipe, Target, TerminalSize},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    Envd, Routes,
    connect::{self, Opening, Outlet},
    header_text, own_path,
};
use crate::{
    entrances::http::{
        commands::process_of, endpoint::endpoint, extract::Json, in_session::InSession,
    },
    error::{Error, Result, SandboxError},
    sessions::{
        guest::{Attachment, Output},
        names::generate_name,
    },
};

/// The limit on a job's note. A command with a longer note is listed by its first words.
const MAX_NOTE_BYTES: usize = 16 * 1024;

pub fn routes(routes: Routes) -> Routes {
    routes
        .add("GET /health", endpoint!(async |_: Envd| StatusCode::NO_CONTENT))
        .add("POST /process.Process/Start", endpoint!(start))
        .add("POST /process.Process/Connect", endpoint!(reconnect))
        .add("POST /process.Process/List", endpoint!(list))
        .add("POST /process.Process/Update", endpoint!(resize))
        .add("POST /process.Process/SendInput", endpoint!(send_input))
        .add("POST /process.Process/StreamInput", endpoint!(stream_input))
        .add("POST /process.Process/SendSignal", endpoint!(send_signal))
        .add("POST /process.Process/CloseStdin", endpoint!(close_input))
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct Config {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cwd: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
struct Note {
    config: Config,
    tag: Option<String>,
}

/// Every request about a process has some of these fields.
#[derive(Default, Deserialize)]
#[serde(default)]
struct ProcessRequest {
    process: Selector,
    pty: Option<Pty>,
    input: Input,
    signal: String,
}

#[derive(Default, Deserialize)]
struct Selector {
    pid: Option<u32>,
    tag: Option<String>,
}

#[derive(Default, Deserialize)]
struct Input {
    #[serde(alias = "pty")]
    stdin: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Pty {
    size: Size,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Size {
    cols: u16,
    rows: u16,
}

impl From<Pty> for TerminalSize {
    fn from(Pty { size }: Pty) -> Self {
        Self::new(size.cols, size.rows)
    }
}

fn note_of(job: &Job) -> Option<Note> {
    serde_json::from_str(job.note.as_ref()?).ok()
}

async fn running(in_session: &InSession) -> Result<Vec<(Job, Note)>> {
    let jobs: Vec<Job> =
        in_session.open_unrecorded(Target::Jobs(JobRequest::List)).answer().await?;
    Ok(jobs
        .into_iter()
        .filter(|job| job.ending.is_none())
        .filter_map(|job| note_of(&job).map(|note| (job, note)))
        .collect())
}

impl Selector {
    async fn find(&self, in_session: &InSession) -> Result<Job> {
        let is_selected = |(job, note): &(Job, Note)| {
            if self.tag.is_some() { note.tag == self.tag } else { job.pid == self.pid }
        };
        running(in_session)
            .await?
            .into_iter()
            .find(is_selected)
            .map(|(job, _)| job)
            .ok_or_else(|| Error::from(SandboxError::ProcessNotFound))
    }
}

async fn list(Envd { in_session, .. }: Envd) -> Result<Json<Value>> {
    let processes = running(&in_session)
        .await?
        .into_iter()
        .map(|(job, note)| json!({"pid": job.pid, "config": note.config, "tag": note.tag}));
    Ok(Json(json!({"processes": processes.collect::<Vec<_>>()})))
}

#[derive(Deserialize)]
struct Start {
    process: Config,
    pty: Option<Pty>,
    tag: Option<String>,
    stdin: Option<bool>,
}

async fn start(
    Envd { in_session, user }: Envd,
    headers: HeaderMap,
    Opening(asked): Opening<Start>,
) -> Result<Response> {
    let mut note = Note { config: asked.process.clone(), tag: asked.tag };
    let Config { cmd, args, envs, cwd } = asked.process;
    let has_input = asked.pty.is_some() || asked.stdin != Some(false);
    let timeout_seconds = timeout_of(&headers)?;
    let argv = [vec![cmd], args].concat();
    let cwd = cwd.as_deref().map(own_path);
    let (mut process, words) = process_of(ExecRequest {
        argv,
        env: envs,
        cwd,
        user,
        stdin: None,
        timeout_seconds,
        terminal: asked.pty.map(Into::into),
    })?;
    if serde_json::to_string(&note)?.len() > MAX_NOTE_BYTES {
        note.config = Config { cmd: words.chars().take(200).collect(), ..Config::default() };
    }
    process.note = Some(serde_json::to_string(&note)?).filter(|note| note.len() <= MAX_NOTE_BYTES);
    let name: paddock_protocol::Name = generate_name("e2b").parse().map_err(Error::internal)?;
    let target = Target::NewJob {
        name: name.clone(),
        owner: in_session.caller.user.name.clone(),
        process,
        has_input,
    };
    let attachment = in_session.open("process.start", &words, target).await?.opened().await?;
    let [job] = in_session.open_unrecorded(Target::Jobs(JobRequest::Show(name))).answer().await?;
    Ok(follow(in_session, job, attachment))
}

async fn reconnect(
    Envd { in_session, .. }: Envd,
    Opening(about): Opening<ProcessRequest>,
) -> Result<Response> {
    let job = about.process.find(&in_session).await?;
    let target = Target::Job { name: job.name.clone(), offset: Some(job.output_bytes) };
    let attachment =
        in_session.open("process.attach", job.name.as_str(), target).await?.opened().await?;
    Ok(follow(in_session, job, attachment))
}

fn follow(in_session: InSession, job: Job, attachment: Attachment) -> Response {
    connect::stream(in_session, json!({"event": {"keepalive": {}}}), async move |outlet: Outlet| {
        outlet.send(json!({"event": {"start": {"pid": job.pid.unwrap_or(0)}}})).await;
        let end = loop {
            let (name, bytes) = match attachment.output().await? {
                Output::Data(_, bytes) if job.terminal => ("pty", bytes),
                Output::Data(Pipe::Stderr, bytes) => ("stderr", bytes),
                Output::Data(_, bytes) => ("stdout", bytes),
                Output::Cut(bytes) => {
                    return Err(SandboxError::OutputLost { bytes: bytes.to_string() }.into());
                }
                Output::Exit(Exit::TimedOut) => {
                    return Err(SandboxError::CommandTimedOut.into());
                }
                Output::Exit(Exit::Code(0)) => {
                    break json!({"exited": true, "status": "exit status 0"});
                }
                Output::Exit(Exit::Code(code)) => {
                    break json!({"exitCode": code, "exited": true, "error": format!("exit status {code}")});
                }
                Output::Exit(Exit::Signal { number, .. }) => {
                    break json!({"exitCode": -1, "error": format!("signal {number}")});
                }
            };
            outlet.send(json!({"event": {"data": {name: BASE64_STANDARD.encode(bytes)}}})).await;
        };
        outlet.send(json!({"event": {"end": end}})).await;
        Ok(())
    })
}

async fn done(attachment: Attachment) -> Result<Json<Value>> {
    attachment.answer::<Value>().await.map(|_| Json(json!({})))
}

async fn resize(
    Envd { in_session, .. }: Envd,
    Json(about): Json<ProcessRequest>,
) -> Result<Json<Value>> {
    let job = about.process.find(&in_session).await?;
    let size = about.pty.ok_or_else(|| Error::invalid("there is no size"))?;
    done(in_session.open_unrecorded(Target::Jobs(JobRequest::Resize(job.name, size.into())))).await
}

async fn close_input(
    Envd { in_session, .. }: Envd,
    Json(about): Json<ProcessRequest>,
) -> Result<Json<Value>> {
    done(in_session.open_unrecorded(Target::Jobs(JobRequest::EndInput(
        about.process.find(&in_session).await?.name,
    ))))
    .await
}

async fn send_signal(
    Envd { in_session, .. }: Envd,
    Json(about): Json<ProcessRequest>,
) -> Result<Json<Value>> {
    let number = match about.signal.as_str() {
        "SIGNAL_SIGKILL" => 9,
        "SIGNAL_SIGTERM" => 15,
        _ => return Err(Error::invalid("the signal is SIGNAL_SIGTERM or SIGNAL_SIGKILL")),
    };
    let name = about.process.find(&in_session).await?.name;
    done(
        in_session
            .open(
                "process.signal",
                &format!("{number} to {name}"),
                Target::Jobs(JobRequest::Signal(name.clone(), number)),
            )
            .await?,
    )
    .await
}

/// Sends input to a process, and returns once the process has all of the input.
async fn feed(
    in_session: &InSession,
    process: &Selector,
    inputs: impl Stream<Item = Result<Input>>,
) -> Result<Json<Value>> {
    let attachment =
        in_session.open_unrecorded(Target::JobInput(process.find(in_session).await?.name));
    let mut inputs = pin!(inputs);
    let send = async {
        while let Some(Input { stdin }) = inputs.try_next().await? {
            let bytes = BASE64_STANDARD
                .decode(stdin.unwrap_or_default())
                .map_err(|_| Error::invalid("the input is not base64"))?;
            let _ = attachment.channel.write(Pipe::Stdin, bytes.into()).await;
        }
        let _ = attachment.channel.end(None).await;
        std::future::pending().await
    };
    let fed = async {
        tokio::select! {
            failed = send => failed,
            taken = attachment.result() => taken,
        }
    };
    in_session.while_allowed(fed).await.map(|_| Json(json!({})))
}

async fn send_input(
    Envd { in_session, .. }: Envd,
    Json(about): Json<ProcessRequest>,
) -> Result<Json<Value>> {
    feed(&in_session, &about.process, stream::iter([Ok(about.input)])).await
}

#[derive(Deserialize)]
struct InputEvent {
    start: Option<ProcessRequest>,
    data: Option<ProcessRequest>,
}

async fn stream_input(Envd { in_session, .. }: Envd, request: Request) -> Result<Response> {
    let mut events = pin!(connect::messages::<InputEvent>(request)?);
    let start = events
        .try_next()
        .await?
        .and_then(|event| event.start)
        .ok_or_else(|| Error::invalid("the first message must be `start`"))?;
    let Json(answer) = feed(
        &in_session,
        &start.process,
        events.map_ok(|event| event.data.unwrap_or_default().input),
    )
    .await?;
    Ok(connect::only(&answer))
}

/// The timeout from Connect's header, in whole seconds. The SDKs send 0 for no limit.
fn timeout_of(headers: &HeaderMap) -> Result<Option<u32>> {
    let text = header_text(headers, "connect-timeout-ms");
    if text.is_empty() {
        return Ok(None);
    }
    let seconds = text.parse::<u64>().ok().and_then(|ms| u32::try_from(ms.div_ceil(1000)).ok());
    let seconds = seconds.ok_or_else(|| {
        Error::invalid("`connect-timeout-ms` is a number of milliseconds, up to 10 years")
    })?;
    Ok(Some(seconds).filter(|seconds| *seconds > 0))
}
