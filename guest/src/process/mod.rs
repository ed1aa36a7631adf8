//! A user's process, which behaves as it would under OpenSSH's sshd.

mod streams;
mod terminal;

use std::{
    ffi::OsStr,
    io::{self, ErrorKind},
    os::unix::{
        ffi::OsStrExt,
        process::{CommandExt, ExitStatusExt},
    },
    path::Path,
    pin::pin,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use paddock_protocol::guest::{Command, Control, Exit, MAX_CHUNK, Pipe, Process};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    process::Child,
    time::timeout,
};

pub use self::streams::Streams;
use self::terminal::Master;
use crate::{
    account::Account,
    auditd, onboarding,
    program::{self, PATH},
    sys::spawn::{self, Login},
    toolbox, trust,
};

/// How long output is forwarded after a command that leaves daemons has exited. A job may wait most
/// of this time for a slow viewer.
const DAEMON_OUTPUT_TIMEOUT: Duration = Duration::from_secs(6);
const DEFAULT_USER: &str = "agent";
const DEFAULT_FOLDER: &str = "/workspace";

/// Returns the process's pid. A program that cannot be run has none, and ends as it would in a shell.
pub fn start(spec: Process, streams: impl Streams) -> Result<Option<Pid>> {
    let account = Account::find(spec.user.as_deref().unwrap_or(DEFAULT_USER))?;
    let mut command = build_command(&spec, &account)?;
    let master = match &spec.terminal {
        Some(terminal) => Some(terminal::open(terminal, &account, &mut command)?),
        None => {
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
            None
        }
    };
    let login = Login {
        uid: account.uid,
        gid: account.gid,
        groups: account.groups,
        has_terminal: master.is_some(),
        // A tool does the agent's work, and keeps the agent's exemption.
        is_audited: auditd::is_enabled() && !matches!(spec.command, Command::Tool(_)),
    };
    spawn::as_login(&mut command, login);
    let program = command.get_program().display().to_string();
    let child = tokio::process::Command::from(command).spawn();
    let group = child.as_ref().ok().and_then(group_of);
    tokio::spawn(async move {
        let finish = async {
            match (child, master) {
                (Ok(child), Some(master)) => run_on_terminal(child, master, &streams).await,
                (Ok(child), None) => run_on_pipes(child, spec.leaves_daemons, &streams).await,
                (Err(error), _) => report_spawn_failure(&program, &error, &streams).await,
            }
        };
        let run =
            async { streams.end(with_timeout(spec.timeout_seconds, group, finish).await).await };
        // A caller that leaves takes the pipes or the terminal with it. The process finds out from
        // SIGPIPE or SIGHUP, and may carry on.
        tokio::select! {
            // A last signal comes just before the close, and must still be delivered.
            biased;
            _ = run => {}
            () = streams.closed() => {}
        }
    });
    Ok(group)
}

async fn with_timeout(
    seconds: Option<u32>,
    group: Option<Pid>,
    finish: impl Future<Output = Exit>,
) -> Exit {
    let (Some(seconds), Some(group)) = (seconds, group) else { return finish.await };
    let mut finish = pin!(finish);
    if let Ok(exit) = timeout(Duration::from_secs(seconds.into()), &mut finish).await {
        return exit;
    }
    let _ = kill_process_group(group, Signal::KILL);
    // The last output gets a moment. A process that left the group could hold the pipes open for ever.
    let _ = timeout(Duration::from_secs(2), finish).await;
    Exit::TimedOut
}

fn build_command(spec: &Process, account: &Account) -> Result<std::process::Command> {
    let shell_name = account.shell.rsplit('/').next().unwrap_or_default();
    let mut command = std::process::Command::new(&account.shell);
    match &spec.command {
        Command::LoginShell => command.arg0(format!("-{shell_name}")),
        Command::Shell(line) => command.arg0(shell_name).arg("-c").arg(OsStr::from_bytes(line)),
        Command::Argv(argv) => {
            command = std::process::Command::new(argv.first().context("the command is empty")?);
            command.args(&argv[1..])
        }
        Command::Sftp => {
            command = std::process::Command::new(format!("{}/sftp-server", toolbox::PROGRAMS));
            &mut command
        }
        Command::Tool(tool) => {
            command = program::command();
            command.arg("tool").arg(serde_json::to_string(tool)?)
        }
    };
    let default = if Path::new(DEFAULT_FOLDER).is_dir() { DEFAULT_FOLDER } else { "/" };
    let folder = Path::new(default).join(spec.cwd.as_deref().unwrap_or(default));
    ensure!(folder.is_dir(), "there is no folder {} in the session", folder.display());
    command
        .current_dir(folder)
        .env_clear()
        .envs([
            ("HOME", account.home.as_str()),
            ("USER", &account.name),
            ("LOGNAME", &account.name),
            ("SHELL", &account.shell),
            ("LANG", "C.UTF-8"),
        ])
        .envs(trust::variables())
        .envs(onboarding::prepare(account, &spec.env))
        .envs(&spec.env)
        .env(
            "PATH",
            format!("{}:{}", spec.env.get("PATH").map_or(PATH, String::as_str), toolbox::PROGRAMS),
        );
    if matches!(spec.command, Command::Sftp) {
        // The image's libraries do not go with the toolbox's C library.
        command.env_remove("LD_PRELOAD");
    }
    Ok(command)
}

async fn report_spawn_failure(program: &str, error: &io::Error, streams: &impl Streams) -> Exit {
    let (code, cause) = match error.kind() {
        ErrorKind::NotFound => (127, "command not found".to_owned()),
        _ => (126, error.to_string()),
    };
    streams.write(Pipe::Stderr, format!("{program}: {cause}\n").into()).await;
    Exit::Code(code)
}

/// The command is over when it has exited and everything that shares its outputs has closed them.
async fn run_on_pipes(mut child: Child, leaves_daemons: bool, streams: &impl Streams) -> Exit {
    let group = group_of(&child);
    let (Some(stdin), Some(mut stdout), Some(mut stderr)) =
        (child.stdin.take(), child.stdout.take(), child.stderr.take())
    else {
        return exit_of(child.wait().await);
    };
    let finished = async {
        let status = {
            let out = forward_output(&mut stdout, Pipe::Stdout, streams);
            let err = forward_output(&mut stderr, Pipe::Stderr, streams);
            let mut outputs = pin!(async { tokio::join!(out, err) });
            let status = tokio::select! {
                status = child.wait() => status,
                _ = &mut outputs => return child.wait().await,
            };
            let limit = if leaves_daemons { DAEMON_OUTPUT_TIMEOUT } else { Duration::MAX };
            let _ = timeout(limit, outputs).await;
            status
        };
        // A daemon would die of a closed pipe.
        tokio::spawn(discard(stdout));
        tokio::spawn(discard(stderr));
        status
    };
    tokio::select! {
        status = finished => exit_of(status),
        never = forward_input(stdin, streams) => never,
        never = apply_controls(streams, group, None) => never,
    }
}

async fn discard(mut output: impl AsyncRead + Unpin) {
    let _ = tokio::io::copy(&mut output, &mut tokio::io::sink()).await;
}

/// The command is over when it has exited, whatever it left running on the terminal.
async fn run_on_terminal(mut child: Child, master: Master, streams: &impl Streams) -> Exit {
    let Master { mut reader, writer, resizer } = master;
    let group = group_of(&child);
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
    tokio::select! {
        status = finished => exit_of(status),
        never = forward_input(writer, streams) => never,
        never = apply_controls(streams, group, Some(&resizer)) => never,
    }
}

async fn send(bytes: &[u8], pipe: Pipe, streams: &impl Streams) {
    streams.write(pipe, Bytes::copy_from_slice(bytes)).await;
}

async fn forward_output(output: &mut (impl AsyncRead + Unpin), pipe: Pipe, streams: &impl Streams) {
    let mut buffer = vec![0; MAX_CHUNK];
    while let Ok(length @ 1..) = output.read(&mut buffer).await {
        send(&buffer[..length], pipe, streams).await;
    }
}

/// Input that the process does not want is discarded, so that the sender is never stuck.
async fn forward_input(mut input: impl AsyncWrite + Unpin, streams: &impl Streams) -> Exit {
    while let Some(bytes) = streams.input().await {
        let _ = input.write_all(&bytes).await;
    }
    drop(input);
    std::future::pending().await
}

async fn apply_controls(
    streams: &impl Streams,
    group: Option<Pid>,
    resizer: Option<&terminal::Resizer>,
) -> Exit {
    while let Some(control) = streams.control().await {
        match control {
            Control::Resize(size) => resizer.into_iter().for_each(|resizer| resizer.resize(size)),
            Control::Signal(number) => {
                if let (Some(group), Some(signal)) = (group, Signal::from_named_raw(number.into()))
                {
                    let _ = kill_process_group(group, signal);
                }
            }
        }
    }
    std::future::pending().await
}

fn group_of(child: &Child) -> Option<Pid> {
    Pid::from_raw(child.id()?.try_into().ok()?)
}

fn exit_of(status: io::Result<ExitStatus>) -> Exit {
    let Ok(status) = status else { return Exit::Code(255) };
    match status.signal() {
        Some(number) => Exit::Signal { number: number as u8, core_dumped: status.core_dumped() },
        None => Exit::Code(status.code().unwrap_or(255) as u8),
    }
}
