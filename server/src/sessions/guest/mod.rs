//! A process or a connection in a session, as the gateway and the API use it.
//!
//! The channel is resumed here, end to end, and the host only copies bytes. So a command rides out
//! a broken link, a restarted host agent and a snapshot in the same way.

mod git;
pub mod text;

use std::{
    io::ErrorKind,
    pin::pin,
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use bytes::Bytes;
use futures_util::TryStreamExt;
use paddock_protocol::{
    ChannelId,
    api::SessionState,
    guest::{
        Attach, Channel, Command, Exit, Feature, Item, JobRequest, Link, MAX_CHUNK, Pipe, Reply,
        Request, Target, tool_status,
    },
    host_link::{Goal, Stream},
    text::printable,
};
use paddock_telemetry::trace;
use paddock_text::redact::redacted_urls;
use serde::de::DeserializeOwned;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream},
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tracing::Instrument;

use super::{
    lifecycle,
    settling::SETTLE_LIMIT,
    stored::{StoredSession, not_running, wait},
};
use crate::{
    catalog::secrets::{self, env},
    error::{Error, GuestError, Result, Retry},
    platform::{app::App, links::HostStream, requester},
    trail::recordings::Recorder,
};

const FIRST_ATTACH_LIMIT: Duration = Duration::from_secs(60);
/// How long a broken channel is tried again. Shorter than the time for which the guest keeps a detached
/// channel.
const RESUME_LIMIT: Duration = Duration::from_secs(300);
const ATTEMPT_LIMIT: Duration = Duration::from_secs(40);
const CLOSE_LIMIT: Duration = Duration::from_secs(30);
pub const ANSWER_LIMIT: Duration = Duration::from_secs(600);
pub const MAX_ANSWER_BYTES: usize = 16 << 20;

pub enum Output {
    Data(Pipe, Bytes),
    /// This many bytes of a job's output are no longer kept.
    Cut(u64),
    /// The process has ended, or the connection has no more to send.
    Exit(Exit),
}

/// An open channel to a process or a connection in a guest. Dropping the attachment lets go of the process,
/// as a closed SSH channel does.
pub struct Attachment {
    pub channel: Channel,
    failure: Arc<OnceLock<Error>>,
    is_open: watch::Receiver<bool>,
    recorder: Recorder,
    /// A line from Paddock, which comes before the process's own output.
    notice: Mutex<Option<Bytes>>,
}

/// Who has asked for an attachment.
struct Actor {
    name: String,
    /// The server's own commands never end a pause that was asked for.
    is_person: bool,
}

impl Attachment {
    /// Returns at once, and wakes a paused session in the name of `actor`. Input may be written
    /// before the session is ready, and no input is lost.
    pub fn start(
        app: Arc<App>,
        actor: String,
        stored: StoredSession,
        target: Target,
        channel: Channel,
    ) -> Self {
        Self::open(app, Actor { name: actor, is_person: true }, stored, target, channel)
    }

    /// Like [`Self::start`], for what the server does by itself. The attachment waits out a pause that was
    /// asked for.
    pub fn unattended(app: Arc<App>, actor: String, stored: StoredSession, target: Target) -> Self {
        Self::open(app, Actor { name: actor, is_person: false }, stored, target, Channel::default())
    }

    fn open(
        app: Arc<App>,
        actor: Actor,
        stored: StoredSession,
        mut target: Target,
        channel: Channel,
    ) -> Self {
        // A command gets this span as its parent, so what the command exports joins the same trace.
        let span = tracing::info_span!("guest", session = %stored.session.id);
        let terminal = match &target {
            Target::Process(process)
            | Target::Terminal { process, .. }
            | Target::NewJob { process, .. } => {
                process.terminal.as_ref().map(|terminal| terminal.size)
            }
            _ => None,
        };
        let recorder = Recorder::new(app.clone(), stored.session.id, actor.name.clone(), terminal);
        let notice = Mutex::new(notice(&stored, &target).filter(|_| actor.is_person));
        let defaults_applied = span.in_scope(|| apply_session_defaults(&app, &stored, &mut target));
        let (opened, is_open) = watch::channel(false);
        let attachment =
            Self { channel: channel.clone(), failure: Arc::default(), is_open, recorder, notice };
        let failure = attachment.failure.clone();
        let task = async move {
            let closed_for_a_while = async {
                channel.closed().await;
                sleep(CLOSE_LIMIT).await;
            };
            let carried = async {
                defaults_applied?;
                let person = actor.is_person.then_some(actor.name.as_str());
                git::add_identities(&app.db, &stored, person, &mut target).await?;
                carry(&app, &actor, stored, target, &channel, &opened).await
            };
            tokio::select! {
                carried = carried => {
                    let _ = carried.map_err(|error| failure.set(error));
                }
                () = closed_for_a_while => {}
            }
            channel.close();
        };
        tokio::spawn(requester::inherit(task).instrument(span));
        attachment
    }

    /// Waits until the guest has accepted the target.
    pub async fn opened(self) -> Result<Self> {
        let is_open = self.is_open.clone().wait_for(|is_open| *is_open).await.is_ok();
        if is_open { Ok(self) } else { Err(self.failure()) }
    }

    /// Sends all of a process's input. Only `input` can make this call fail: a process need not read its
    /// input.
    pub async fn feed(&self, input: impl futures_util::Stream<Item = Result<Bytes>>) -> Result<()> {
        let mut input = pin!(input);
        while let Some(bytes) = input.try_next().await? {
            let _ = self.channel.write(Pipe::Stdin, bytes).await;
        }
        let _ = self.channel.end(None).await;
        Ok(())
    }

    pub async fn output(&self) -> Result<Output> {
        if let Some(notice) = self.notice.lock().ok().and_then(|mut notice| notice.take()) {
            return Ok(Output::Data(Pipe::Stderr, notice));
        }
        match self.channel.receive().await.ok_or_else(|| self.failure())? {
            Item::Data(Pipe::Cut, count) => number_in(&count).map(Output::Cut),
            Item::Data(pipe, bytes) => {
                self.recorder.record(self.channel.terminal_size(), &bytes);
                Ok(Output::Data(pipe, bytes))
            }
            Item::End(exit) => Ok(Output::Exit(exit.unwrap_or(Exit::Code(0)))),
        }
    }

    /// The next piece of a tool's standard output, or `None` when the tool has succeeded.
    pub async fn result(&self) -> Result<Option<Bytes>> {
        let mut complaint = String::new();
        loop {
            match self.output().await? {
                Output::Data(Pipe::Stderr, bytes) if complaint.len() < 500 => {
                    complaint.extend(String::from_utf8_lossy(&bytes).chars().take(500));
                }
                Output::Data(Pipe::Stdout, bytes) => return Ok(Some(bytes)),
                Output::Data(..) | Output::Cut(_) => {}
                Output::Exit(Exit::Code(0)) => return Ok(None),
                Output::Exit(exit) => {
                    let detail = printable(complaint.trim());
                    return Err(match exit {
                        Exit::Code(tool_status::NOT_FOUND) => GuestError::NotFound(detail).into(),
                        Exit::Code(tool_status::NO_SPACE) => GuestError::DiskFull(detail).into(),
                        Exit::Code(tool_status::DENIED) => {
                            Error::from(GuestError::PermissionDenied(detail))
                        }
                        _ => GuestError::ToolFailed(detail).into(),
                    });
                }
            }
        }
    }

    /// All of a tool's standard output, as JSON. No output at all reads as `()`.
    pub async fn answer<T: DeserializeOwned>(&self) -> Result<T> {
        let collect = async {
            let mut json = Vec::new();
            while let Some(bytes) = self.result().await? {
                json.extend(bytes);
                if json.len() > MAX_ANSWER_BYTES {
                    return Err(misbehaved("its answer is too long"));
                }
            }
            serde_json::from_slice(if json.is_empty() { b"null" } else { &json })
                .map_err(|_| misbehaved("its answer is not understood"))
        };
        timeout(ANSWER_LIMIT, collect).await.map_err(|_| misbehaved("it did not answer in time"))?
    }

    /// A connection as an ordinary stream, which lasts until the stream is dropped.
    pub fn into_stream(self) -> DuplexStream {
        let (ours, theirs) = tokio::io::duplex(MAX_CHUNK);
        let (mut reader, mut writer) = tokio::io::split(ours);
        tokio::spawn(async move {
            let input = async {
                let mut buffer = vec![0; MAX_CHUNK];
                while let Ok(length @ 1..) = reader.read(&mut buffer).await {
                    let _ = self
                        .channel
                        .write(Pipe::Stdin, Bytes::copy_from_slice(&buffer[..length]))
                        .await;
                }
            };
            let output = async {
                while let Ok(Output::Data(_, bytes)) = self.output().await
                    && writer.write_all(&bytes).await.is_ok()
                {}
            };
            tokio::select! {
                () = input => {}
                () = output => {}
            }
        });
        theirs
    }

    fn failure(&self) -> Error {
        self.failure.get().cloned().unwrap_or_else(|| misbehaved("it let go of the command"))
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.channel.close();
    }
}

/// Gives a process the session's user and variables, wherever the process does not set its own.
fn apply_session_defaults(app: &App, stored: &StoredSession, target: &mut Target) -> Result<()> {
    if let Target::Process(process)
    | Target::Terminal { process, .. }
    | Target::NewJob { process, .. }
    | Target::Jobs(JobRequest::Start { process, .. }) = target
    {
        let given = std::mem::replace(&mut process.env, stored.defaults.env.clone());
        process.env.extend(secrets::variables(&stored.bindings));
        process.env.extend(env::open(&app.vault, stored.team, &stored.session.env)?);
        process.env.extend(trace::current().map(|context| ("TRACEPARENT".to_owned(), context)));
        process.env.extend(given);
        process.user = process.user.take().or(stored.defaults.user.clone());
    }
    Ok(())
}

/// What a command's caller is told of a sealed session. A tool gets no notice, since a program reads its
/// output.
fn notice(stored: &StoredSession, target: &Target) -> Option<Bytes> {
    let (Target::Process(process) | Target::Terminal { process, .. }) = target else { return None };
    stored
        .run
        .as_ref()
        .filter(|run| run.is_over() && !matches!(process.command, Command::Tool(_)))?;
    let name = &stored.session.name;
    let words = format!(
        "its run has ended, so {name} has no egress and no secrets, and sleeps again when idle. `paddock resume {name}` gives them back"
    );
    let line_end = if process.terminal.is_some() { "\r\n" } else { "\n" };
    Some(format!("paddock: {words}{line_end}").into())
}

pub fn number_in(bytes: &[u8]) -> Result<u64> {
    bytes.try_into().map(u64::from_be_bytes).map_err(|_| misbehaved("it sent a malformed number"))
}

fn misbehaved(what: impl std::fmt::Display) -> Error {
    GuestError::Misbehaved { what: what.to_string() }.into()
}

async fn carry(
    app: &App,
    actor: &Actor,
    mut stored: StoredSession,
    target: Target,
    channel: &Channel,
    opened: &watch::Sender<bool>,
) -> Result<()> {
    let id = ChannelId::generate();
    let mut open = Some(target);
    let mut pause = Duration::ZERO;
    let mut failing_since = None;
    loop {
        // The caller has only just looked, so the first attempt does not look again.
        if stored.session.state != SessionState::Running || !pause.is_zero() {
            match until_running(app, actor, &stored, open.is_some(), channel).await {
                Ok((now, has_waited)) => {
                    (stored, failing_since) = (now, failing_since.filter(|_| !has_waited))
                }
                // A running command does not need the database.
                Err(error) if matches!(error.retry(), Retry::Soon | Retry::WhenHostIsBack) => {}
                Err(error) => return Err(error),
            }
        }
        if channel.is_closed() && open.is_some() {
            return Ok(());
        }
        let attach = Attach { channel: id, received: channel.received(), open: open.clone() };
        let attempt = timeout(ATTEMPT_LIMIT, attach_once(app, &stored, attach)).await;
        match attempt.unwrap_or_else(|_| Err(anyhow::anyhow!("it does not answer"))) {
            Ok((link, Reply::Attached { received })) => {
                (open, failing_since) = (None, None);
                opened.send_replace(true);
                match channel.carry(link, received).await {
                    Ok(()) => return Ok(()),
                    Err(error) => {
                        fail_if_permanent(&error, &stored)?;
                        tracing::debug!("resuming a channel: {error}");
                    }
                }
                pause = Duration::ZERO;
            }
            Ok((_, Reply::Refused(reason))) => return Err(GuestError::Refused(reason).into()),
            Ok((_, Reply::Missing(reason))) => return Err(GuestError::NotFound(reason).into()),
            Ok(_) => return Err(misbehaved("it gave the wrong reply")),
            Err(error) => {
                if let Some(cause) = error.downcast_ref() {
                    fail_if_permanent(cause, &stored)?;
                }
                let limit = if open.is_some() { FIRST_ATTACH_LIMIT } else { RESUME_LIMIT };
                if failing_since.get_or_insert_with(Instant::now).elapsed() > limit {
                    let name = &stored.session.name;
                    return Err(GuestError::Unreachable {
                        name: name.to_string(),
                        error: error.to_string(),
                    }
                    .into());
                }
            }
        }
        pause = (pause * 2).clamp(Duration::from_millis(20), Duration::from_secs(1));
        sleep(pause).await;
    }
}

/// Fails if another connection to the guest would meet the same `error`.
fn fail_if_permanent(error: &std::io::Error, stored: &StoredSession) -> Result<()> {
    if let Some(missing) = Feature::missing_in(error) {
        return Err(GuestError::Outdated { name: stored.session.name.to_string(), missing }.into());
    }
    match error.kind() {
        ErrorKind::InvalidData => Err(misbehaved(format!("it sent {error}"))),
        _ => Ok(()),
    }
}

/// A person's new command wakes any paused session. Any other command waits out a pause that someone
/// asked for, and a run's sleep. A command that has been let go of wakes nothing. Also says whether there was any
/// waiting.
async fn until_running(
    app: &App,
    actor: &Actor,
    stored: &StoredSession,
    is_new: bool,
    channel: &Channel,
) -> Result<(StoredSession, bool)> {
    use SessionState::{Paused, Pausing, Running, Starting};
    let id = stored.session.id;
    let mut seen = None;
    let may_wake = |now: &StoredSession| {
        let ends_pause = is_new && actor.is_person;
        let is_asleep = matches!(now.session.state, Paused | Pausing) && !now.is_held;
        is_asleep
            && !channel.is_closed()
            && (ends_pause || (now.goal == Goal::Running && now.asleep_since.is_none()))
    };
    loop {
        let now = wait(app, id, SETTLE_LIMIT, |now| Some(now.session.state) != seen).await?;
        match now.session.state {
            Running => return Ok((now, seen.is_some())),
            Paused if now.is_held => return Err(not_running(&now.session)),
            Pausing if now.is_held => seen = Some(Pausing),
            _ if may_wake(&now) => {
                lifecycle::wake_if(&app.db, &actor.name, id, may_wake).await?;
                seen = Some(Starting);
            }
            state @ (Starting | Pausing | Paused) => seen = Some(state),
            _ => return Err(not_running(&now.session)),
        }
    }
}

async fn attach_once(
    app: &App,
    stored: &StoredSession,
    attach: Attach,
) -> anyhow::Result<(Link<HostStream>, Reply)> {
    let mut link =
        Link::connect(app.links.open(stored.host, Stream::Guest(stored.session.id)).await?).await?;
    let reply = link.call(Request::Attach(Box::new(attach))).await?;
    Ok((link, reply))
}

/// A command as the server's own events show it. The guest's `exec` event has the whole command.
pub fn abridged(command: &[u8]) -> String {
    const SHOWN: usize = 2048;
    let text = redacted_urls(&String::from_utf8_lossy(&command[..command.len().min(SHOWN)]));
    if command.len() > SHOWN { format!("{text}… ({} bytes)", command.len()) } else { text }
}
