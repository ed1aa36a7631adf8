//! Joins this terminal, or these pipes, to a process in a session.

use std::{
    io::{ErrorKind, IsTerminal},
    time::Duration,
};

use anyhow::Result;
use futures_util::{
    SinkExt, StreamExt,
    stream::{SplitSink, SplitStream},
};
use paddock_client::{api::Socket, error::ApiError, output};
use paddock_protocol::{
    api::{ExecInput, ExecOutcome},
    guest::{MAX_CHUNK, Pipe, TerminalSize},
};
use rustix::termios::{self, OptionalActions, Termios};
use tokio::{
    io::{AsyncReadExt, AsyncWrite, AsyncWriteExt},
    signal::unix::{SignalKind, signal},
    sync::mpsc,
    time::timeout,
};
use tokio_tungstenite::tungstenite::Message;

/// The exit status that `timeout` gives.
const TIMED_OUT: u8 = 124;
const SIGNAL_LIMIT: Duration = Duration::from_secs(2);
/// Ctrl-], also as a terminal sends it to an agent that has asked for kitty's or xterm's extended keys.
const DETACH_KEYS: &[&[u8]] = &[b"\x1d", b"\x1b[93;5u", b"\x1b[27;5;93~"];

pub struct Stream {
    pub is_terminal: bool,
    pub with_input: bool,
    /// The process outlives us, so an interrupt or the detach key only leaves it.
    pub is_detachable: bool,
    /// Counts the output that has been printed or cut.
    pub offset: u64,
}

impl Stream {
    /// Returns the process's exit status, or `None` if we left it or the connection broke.
    pub async fn run(&mut self, socket: Socket) -> Result<Option<u8>> {
        let _raw = (self.is_terminal && std::io::stdin().is_terminal())
            .then(RawTerminal::enter)
            .transpose()?;
        let (sink, messages) = socket.split();
        let (controls, queued) = mpsc::channel(16);
        if self.is_terminal && self.is_detachable {
            controls.try_send(ExecInput::Resize(terminal_size()))?;
        }
        let detach_keys = if self.is_terminal && self.is_detachable { DETACH_KEYS } else { &[] };
        // A command may finish without reading its input, so a failure to send decides nothing.
        let input = tokio::spawn(send_input(sink, queued, self.with_input, detach_keys));
        tokio::select! {
            status = print_output(messages, &mut self.offset) => status,
            status = forward_signals(controls, self.is_detachable) => status,
            Ok(Ok(())) = input => Ok(None),
        }
    }
}

pub fn control_message(input: &ExecInput) -> Result<Message> {
    Ok(Message::text(serde_json::to_string(input)?))
}

/// Returns `Ok` only when the user has pressed the detach key.
async fn send_input(
    mut sink: SplitSink<Socket, Message>,
    mut controls: mpsc::Receiver<ExecInput>,
    mut is_open: bool,
    detach_keys: &[&[u8]],
) -> Result<()> {
    let mut stdin = tokio::io::stdin();
    let mut buffer = vec![0; MAX_CHUNK];
    loop {
        let message = tokio::select! {
            biased;
            Some(control) = controls.recv() => control_message(&control)?,
            read = stdin.read(&mut buffer), if is_open => match read {
                Ok(length) if detach_keys.contains(&&buffer[..length]) => return Ok(()),
                Ok(length @ 1..) => Message::binary(buffer[..length].to_vec()),
                _ => {
                    is_open = false;
                    control_message(&ExecInput::Eof)?
                }
            },
            else => return Ok(()),
        };
        sink.send(message).await?;
    }
}

/// The first interrupt goes to the command. A second interrupt stops waiting for it.
async fn forward_signals(
    controls: mpsc::Sender<ExecInput>,
    is_detachable: bool,
) -> Result<Option<u8>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut resized = signal(SignalKind::window_change())?;
    let mut was_signalled = false;
    loop {
        let number = tokio::select! {
            _ = interrupt.recv() => 2,
            _ = terminate.recv() => 15,
            _ = resized.recv() => {
                let _ = controls.try_send(ExecInput::Resize(terminal_size()));
                continue;
            }
        };
        if is_detachable {
            return Ok(None);
        } else if std::mem::replace(&mut was_signalled, true) {
            return Ok(Some(128 + number));
        }
        let _ = controls.try_send(ExecInput::Signal { number });
        // A signal that is not sent in time is stuck behind input that the command is not reading.
        // Leaving then hangs up on the command.
        if timeout(SIGNAL_LIMIT, controls.reserve_many(controls.max_capacity())).await.is_err() {
            return Ok(Some(128 + number));
        }
    }
}

async fn print_output(mut messages: SplitStream<Socket>, offset: &mut u64) -> Result<Option<u8>> {
    let mut stdout = tokio::io::stdout();
    let mut stderr = tokio::io::stderr();
    while let Some(Ok(message)) = messages.next().await {
        match message {
            Message::Binary(bytes) => {
                let Some((pipe, bytes)) = bytes.split_first() else { continue };
                let output: &mut (dyn AsyncWrite + Unpin) =
                    if *pipe == Pipe::Stderr as u8 { &mut stderr } else { &mut stdout };
                match output.write_all(bytes).await.and(output.flush().await) {
                    Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(Some(141)),
                    written => written?,
                }
                *offset += bytes.len() as u64;
            }
            Message::Text(outcome) => match serde_json::from_str(&outcome)? {
                ExecOutcome::Exit(ending) if ending.timed_out => {
                    output::note("paddock: the command ran out of time, and was killed");
                    return Ok(Some(TIMED_OUT));
                }
                ExecOutcome::Exit(ending) => return Ok(Some(ending.exit_code)),
                ExecOutcome::Cut { bytes } => {
                    output::note(&format!(
                        "paddock: {bytes} bytes of output are no longer kept, from offset {offset}"
                    ));
                    *offset += bytes;
                }
                ExecOutcome::Eof => {}
                ExecOutcome::Error(problem) => return Err(ApiError::Problem(problem).into()),
            },
            _ => {}
        }
    }
    Ok(None)
}

pub fn terminal_size() -> TerminalSize {
    let size = termios::tcgetwinsize(std::io::stdin()).ok().filter(|size| size.ws_col > 0);
    size.map_or(TerminalSize::new(80, 24), |size| {
        TerminalSize::new(size.ws_col, size.ws_row).with_pixels(size.ws_xpixel, size.ws_ypixel)
    })
}

/// Puts the terminal back as it was when dropped.
struct RawTerminal(Termios);

impl RawTerminal {
    fn enter() -> Result<Self> {
        let before = termios::tcgetattr(std::io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(std::io::stdin(), OptionalActions::Drain, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawTerminal {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(std::io::stdin(), OptionalActions::Drain, &self.0);
    }
}
