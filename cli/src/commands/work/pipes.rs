//! A process in a session as a pair of blocking pipes, for code that runs outside the runtime.

use std::{
    io::{self, ErrorKind, Read, Write},
    time::Duration,
};

use anyhow::Result;
use futures_util::{
    SinkExt, StreamExt,
    stream::{SplitSink, SplitStream},
};
use paddock_client::api::{Client, Socket};
use paddock_protocol::{
    SessionId,
    api::{ExecInput, ExecOutcome, ExecRequest, ProblemCode},
    guest::{MAX_CHUNK, Pipe},
};
use serde::Serialize;
use tokio::{runtime::Handle, time::timeout};
use tokio_tungstenite::tungstenite::{Bytes, Message};
use tokio_util::sync::CancellationToken;

use crate::commands::stream::control_message;

/// The server pings every 20 seconds, so a longer silence means that the connection is dead.
const SILENCE_LIMIT: Duration = Duration::from_secs(45);
/// A guest may take long to read a large folder for the first time.
const ANSWER_LIMIT: Duration = Duration::from_mins(10);
const MAX_COMPLAINT_BYTES: usize = 500;

/// The way to one session.
pub struct Remote {
    pub client: Client,
    pub session: String,
    waiter: Waiter,
}

#[derive(Clone)]
struct Waiter {
    runtime: Handle,
    stop: CancellationToken,
}

/// The process's standard output. It ends in an error unless the process succeeds.
pub struct Output {
    messages: SplitStream<Socket>,
    waiter: Waiter,
    unread: Bytes,
    /// The start of the standard error. `None` if that counts as output.
    complaint: Option<Vec<u8>>,
    has_ended: bool,
}

/// The process's standard input. Writing never fails, since [`Output`] can better say what went wrong.
pub struct Input {
    /// `None` once a write has failed.
    sink: Option<SplitSink<Socket, Message>>,
    waiter: Waiter,
}

impl Remote {
    pub fn new(client: Client, session: SessionId) -> Self {
        let waiter = Waiter { runtime: Handle::current(), stop: CancellationToken::new() };
        Self { client, session: session.to_string(), waiter }
    }

    /// Returns a new token, which ends every wait of the pipes that are opened from now on.
    pub fn stopper(&mut self) -> CancellationToken {
        self.waiter.stop = CancellationToken::new();
        self.waiter.stop.clone()
    }

    pub fn is_stopped(&self) -> bool {
        self.waiter.stop.is_cancelled()
    }

    pub fn wait<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.waiter.wait(Duration::MAX, work)?
    }

    pub fn sleep(&self, time: Duration) {
        let _ = self.waiter.wait(time, std::future::pending::<()>());
    }

    /// `route` is a WebSocket under the session's path.
    pub fn open(&self, route: &[&str], query: &impl Serialize) -> Result<(Output, Input)> {
        let path = [&["sessions", &self.session], route].concat();
        let (sink, messages) = self.wait(self.client.socket(&path, query))?.split();
        let output = Output {
            messages,
            waiter: self.waiter.clone(),
            unread: Bytes::new(),
            complaint: Some(Vec::new()),
            has_ended: false,
        };
        Ok((output, Input { sink: Some(sink), waiter: self.waiter.clone() }))
    }

    /// Runs a script of Paddock's own. Arguments never become part of the script.
    pub fn script(&self, text: &str, arguments: &[&str]) -> Result<(Output, Input)> {
        let argv = [&["sh", "-c", text, "paddock-work"], arguments].concat();
        let argv = argv.into_iter().map(String::from).collect();
        let request = ExecRequest { argv, cwd: Some("/".to_owned()), ..ExecRequest::default() };
        let (output, mut input) = self.open(&["exec"], &())?;
        input.send(control_message(&ExecInput::Start(request))?);
        Ok((output, input))
    }
}

/// Whether a pipe failed for a reason that a new connection may not have.
pub fn is_dropped(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(|it: &io::Error| it.kind() == ErrorKind::ConnectionAborted)
}

fn dropped(why: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::ConnectionAborted, why.into())
}

impl Waiter {
    fn wait<T>(&self, limit: Duration, work: impl Future<Output = T>) -> io::Result<T> {
        let limited = async { timeout(limit, work).await };
        match self.runtime.block_on(self.stop.run_until_cancelled(limited)) {
            Some(done) => done.map_err(|_| dropped("the session does not answer")),
            None => Err(dropped("it was interrupted")),
        }
    }
}

impl Output {
    /// For a process whose output is only shown, and which may be silent for long.
    pub fn with_errors(self) -> Self {
        Self { complaint: None, ..self }
    }

    /// Waits for the process to succeed.
    pub fn finish(self) -> io::Result<()> {
        const MAX_BYTES: u64 = 1 << 20;
        io::copy(&mut self.take(MAX_BYTES), &mut io::sink()).map(drop)
    }

    async fn fill(&mut self) -> io::Result<()> {
        while self.unread.is_empty() && !self.has_ended {
            let Ok(Some(Ok(message))) = timeout(SILENCE_LIMIT, self.messages.next()).await else {
                return Err(dropped("the connection to the server broke"));
            };
            match (message, &mut self.complaint) {
                (Message::Binary(bytes), Some(said))
                    if bytes.first() == Some(&(Pipe::Stderr as u8)) =>
                {
                    said.extend(bytes[1..].iter().take(MAX_COMPLAINT_BYTES - said.len()));
                }
                (Message::Binary(bytes), _) if !bytes.is_empty() => self.unread = bytes.slice(1..),
                (Message::Text(outcome), _) => self.end(serde_json::from_str(&outcome)?)?,
                _ => {}
            }
        }
        Ok(())
    }

    fn end(&mut self, outcome: ExecOutcome) -> io::Result<()> {
        let said = String::from_utf8_lossy(self.complaint.as_deref().unwrap_or_default());
        let said = said.trim().replace('\n', " ");
        match outcome {
            ExecOutcome::Cut { .. } | ExecOutcome::Eof => Ok(()),
            ExecOutcome::Exit(ending) if ending.exit_code == 0 => {
                self.has_ended = true;
                Ok(())
            }
            ExecOutcome::Exit(ending) if ending.signal.is_some() => {
                Err(dropped("the process in the session was killed"))
            }
            ExecOutcome::Exit(ending) if said.is_empty() => {
                Err(io::Error::other(format!("it ended with status {}", ending.exit_code)))
            }
            ExecOutcome::Exit(_) => Err(io::Error::other(format!("the session says: {said}"))),
            ExecOutcome::Error(problem) if problem.code == ProblemCode::Unsupported => {
                Err(io::Error::other(problem.detail))
            }
            ExecOutcome::Error(problem) => Err(dropped(problem.detail)),
        }
    }
}

impl Read for Output {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.unread.is_empty() {
            let limit = if self.complaint.is_some() { ANSWER_LIMIT } else { Duration::MAX };
            self.waiter.clone().wait(limit, self.fill())??;
        }
        let length = buffer.len().min(self.unread.len());
        buffer[..length].copy_from_slice(&self.unread.split_to(length));
        Ok(length)
    }
}

impl Input {
    pub fn end(&mut self) -> Result<()> {
        control_message(&ExecInput::Eof).map(|message| self.send(message))
    }

    fn send(&mut self, message: Message) {
        let Some(sink) = &mut self.sink else { return };
        if !matches!(self.waiter.wait(ANSWER_LIMIT, sink.send(message)), Ok(Ok(()))) {
            self.sink = None;
        }
    }
}

impl Write for Input {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(MAX_CHUNK)];
        self.send(Message::binary(chunk.to_vec()));
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
