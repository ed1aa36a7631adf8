//! Carries a running process's input, output and controls, on pipes or on a terminal.

use std::{
    io,
    os::unix::process::ExitStatusExt,
    process::ExitStatus,
    time::{Duration, Instant},
};

use bytes::Bytes;
use paddock_protocol::guest::{Control, Exit, MAX_CHUNK, Pipe, SIGKILL};
use rustix::process::Signal;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    process::Child,
    sync::{Notify, watch},
    time::timeout,
};

use super::{streams::Streams, terminal::Master, tree::Tree};

/// How long, in all, more output is awaited once a command that leaves daemons has exited. A filter
/// such as `tee` may still be at work. Waiting for a slow viewer does not count.
const LATE_OUTPUT_TIMEOUT: Duration = Duration::from_secs(2);
/// More than a few pipes hold, so whatever follows comes from a daemon.
const MAX_LATE_BYTES: u64 = 4 << 20;

/// The command is over when it has exited and, unless it leaves daemons, everything that shares its
/// outputs has closed them. `is_over` is set once only late output is left to forward.
pub async fn on_pipes(
    mut child: Child,
    tree: Tree,
    leaves_daemons: bool,
    is_over: &watch::Sender<bool>,
    streams: &impl Streams,
) -> Exit {
    let (Some(stdin), Some(stdout), Some(stderr)) =
        (child.stdin.take(), child.stdout.take(), child.stderr.take())
    else {
        return exit_of(child.wait().await);
    };
    let output_closed = Notify::new();
    let exited = async {
        let status = child.wait().await;
        is_over.send_replace(leaves_daemons);
        status
    };
    let out = async {
        tokio::select! {
            () = forward_output(stdout, Pipe::Stdout, is_over.subscribe(), streams) => {}
            () = output_closed.notified() => {}
        }
    };
    let err = forward_output(stderr, Pipe::Stderr, is_over.subscribe(), streams);
    let controls = apply_controls(streams, |control| match control {
        Control::Resize(_) => {}
        Control::Signal(number) => send_signal(tree, number),
        Control::CloseOutput => output_closed.notify_one(),
    });
    tokio::select! {
        (status, (), ()) = async { tokio::join!(exited, out, err) } => exit_of(status),
        never = forward_input(stdin, streams) => never,
        never = controls => never,
    }
}

/// The command is over when it has exited, whatever it left running on the terminal.
pub async fn on_terminal(
    mut child: Child,
    tree: Tree,
    master: Master,
    streams: &impl Streams,
) -> Exit {
    let Master { mut reader, writer, resizer } = master;
    let finished = async {
        let mut buffer = vec![0; MAX_CHUNK];
        let status = loop {
            tokio::select! {
                status = child.wait() => break status,
                Ok(length @ 1..) = reader.read(&mut buffer) => send(&buffer[..length], Pipe::Stdout, streams).await,
            }
        };
        // A terminal buffers less than this many bytes, so whatever follows comes from a background job.
        let mut rest = reader.take(256 * 1024);
        while let Ok(Ok(length @ 1..)) =
            timeout(Duration::from_millis(100), rest.read(&mut buffer)).await
        {
            send(&buffer[..length], Pipe::Stdout, streams).await;
        }
        status
    };
    let controls = apply_controls(streams, |control| match control {
        Control::Resize(size) => resizer.resize(size),
        Control::Signal(number) => send_signal(tree, number),
        // A terminal has no SIGPIPE.
        Control::CloseOutput => tree.signal_group(Signal::HUP),
    });
    tokio::select! {
        status = finished => exit_of(status),
        never = forward_input(writer, streams) => never,
        never = controls => never,
    }
}

async fn send(bytes: &[u8], pipe: Pipe, streams: &impl Streams) {
    streams.write(pipe, Bytes::copy_from_slice(bytes)).await;
}

/// Forwards a pipe to its end, or until shortly after `is_over`.
async fn forward_output(
    mut output: impl AsyncRead + Unpin + Send + 'static,
    pipe: Pipe,
    mut is_over: watch::Receiver<bool>,
    streams: &impl Streams,
) {
    let mut buffer = vec![0; MAX_CHUNK];
    loop {
        let read = tokio::select! {
            read = output.read(&mut buffer) => read,
            _ = is_over.wait_for(|is_over| *is_over) => break,
        };
        let Ok(length @ 1..) = read else { return };
        send(&buffer[..length], pipe, streams).await;
    }
    let mut late = output.take(MAX_LATE_BYTES);
    let mut patience = LATE_OUTPUT_TIMEOUT;
    loop {
        let since = Instant::now();
        let Ok(Ok(length @ 1..)) = timeout(patience, late.read(&mut buffer)).await else { break };
        patience = patience.saturating_sub(since.elapsed());
        send(&buffer[..length], pipe, streams).await;
    }
    // A daemon would die of a closed pipe.
    tokio::spawn(async move { tokio::io::copy(late.get_mut(), &mut tokio::io::sink()).await });
}

/// Input that the process does not want is discarded, so that the sender is never stuck.
async fn forward_input(mut input: impl AsyncWrite + Unpin, streams: &impl Streams) -> Exit {
    while let Some(bytes) = streams.input().await {
        let _ = input.write_all(&bytes).await;
    }
    drop(input);
    std::future::pending().await
}

async fn apply_controls(streams: &impl Streams, apply: impl Fn(Control)) -> Exit {
    while let Some(control) = streams.control().await {
        apply(control);
    }
    std::future::pending().await
}

/// No process can pass SIGKILL on to its children, so that signal goes to the whole tree.
fn send_signal(tree: Tree, number: u8) {
    if number == SIGKILL {
        tree.kill();
    } else if let Some(signal) = Signal::from_named_raw(number.into()) {
        tree.signal_group(signal);
    }
}

fn exit_of(status: io::Result<ExitStatus>) -> Exit {
    let Ok(status) = status else { return Exit::Code(255) };
    match status.signal() {
        Some(number) => Exit::Signal { number: number as u8, core_dumped: status.core_dumped() },
        None => Exit::Code(status.code().unwrap_or(255) as u8),
    }
}
