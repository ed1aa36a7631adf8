//! A user's process, which behaves as it would under OpenSSH's sshd.

mod environment;
mod locale;
mod relay;
mod streams;
mod terminal;
mod terminfo;
mod tree;

use std::{
    ffi::OsStr,
    io::{self, ErrorKind},
    os::unix::{ffi::OsStrExt, process::CommandExt},
    path::Path,
    pin::pin,
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use paddock_protocol::guest::{Command, Exit, HomePath, Pipe, Process};
use rustix::process::Pid;
use tokio::{process::Child, sync::watch, time::timeout};

pub use self::{streams::Streams, tree::Tree};
use crate::{
    account::Account,
    auditd,
    image_config::ImageConfig,
    pam, program,
    sys::spawn::{self, Login, LoginId},
    toolbox,
};

const DEFAULT_FOLDER: &str = "/workspace";

/// A program that cannot be run has no tree, and ends as it would in a shell.
pub fn start(mut spec: Process, streams: impl Streams) -> Result<Option<Tree>> {
    let account = ImageConfig::load().apply(&mut spec)?;
    spec.paths_mut().for_each(|path| expand_home(path, &account));
    let mut command = build_command(&spec, &account)?;
    let master = match &spec.terminal {
        Some(terminal) => {
            let (master, device) = terminal::open(terminal, &mut command)?;
            command.envs(environment::is_over_ssh(&spec).then_some(("SSH_TTY", device)));
            Some(master)
        }
        None => {
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
            None
        }
    };
    spawn::as_login(&mut command, login_of(&spec, account));
    let program = command.get_program().display().to_string();
    let started = tokio::process::Command::from(command).spawn().and_then(with_tree);
    let tree = started.as_ref().ok().map(|(_, tree)| *tree);
    tokio::spawn(async move {
        let is_over = watch::Sender::new(false);
        let finish = async {
            match (started, master) {
                (Ok((child, tree)), Some(master)) => {
                    relay::on_terminal(child, tree, master, &streams).await
                }
                (Ok((child, tree)), None) => {
                    relay::on_pipes(child, tree, spec.leaves_daemons, &is_over, &streams).await
                }
                (Err(error), _) => report_spawn_failure(&program, &error, &streams).await,
            }
        };
        let run = async {
            streams.end(with_timeout(spec.timeout_seconds, tree, &is_over, finish).await).await
        };
        // A caller that leaves takes the pipes or the terminal with it. The process finds out from
        // SIGPIPE or SIGHUP, and may carry on.
        tokio::select! {
            // A last signal comes just before the close, and must still be delivered.
            biased;
            _ = run => {}
            () = streams.closed() => {}
        }
    });
    Ok(tree)
}

/// As in a shell, `~name` stays as it is if there is no such user.
fn expand_home(path: &mut String, account: &Account) {
    let Some(HomePath { user, rest }) = HomePath::parse(path) else { return };
    let home = match user {
        Some(user) => Account::find(user).map(|other| other.home),
        None => Ok(account.home.clone()),
    };
    if let Ok(home) = home {
        *path = home + rest;
    }
}

fn login_of(spec: &Process, account: Account) -> Login {
    // A tool does the agent's work, and keeps the agent's limits and its exemption from auditing.
    let is_tool = matches!(spec.command, Command::Tool(_));
    Login {
        limits: if is_tool { Vec::new() } else { pam::limits::of(&account) },
        uid: account.uid,
        gid: account.gid,
        groups: account.groups,
        has_terminal: spec.terminal.is_some(),
        login_id: if is_tool { LoginId::Inherited } else { LoginId::own(auditd::is_enabled()) },
    }
}

fn with_tree(child: Child) -> io::Result<(Child, Tree)> {
    let pid = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
    Ok((child, Tree::of(pid.ok_or(ErrorKind::NotFound)?)))
}

async fn with_timeout(
    seconds: Option<u32>,
    tree: Option<Tree>,
    is_over: &watch::Sender<bool>,
    finish: impl Future<Output = Exit>,
) -> Exit {
    let (Some(seconds), Some(tree)) = (seconds, tree) else { return finish.await };
    let mut finish = pin!(finish);
    if let Ok(exit) = timeout(Duration::from_secs(seconds.into()), &mut finish).await {
        return exit;
    }
    if *is_over.borrow() {
        return finish.await;
    }
    tree.kill();
    // The last output gets a moment. A process outside the tree may have been handed the pipes.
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
    command.current_dir(folder).env_clear().envs(environment::of(spec, account));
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
