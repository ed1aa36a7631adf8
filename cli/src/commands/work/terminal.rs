//! The agent's terminal, or the shell's. The guest keeps it, so it outlives this process.

use std::io::{IsTerminal, Write};

use anyhow::Result;
use paddock_client::{api::Client, saved::variable};
use paddock_protocol::{
    Name,
    api::{ExecRequest, InteractiveAgent, Job, StartProcess},
};

use super::record::REPO;
use crate::commands::stream::{Stream, terminal_size};

const SHELL_TERMINAL: &str = "shell";
/// The toolbox's `sh` can start a login shell as `sshd` does, with a dash before its name.
const LOGIN_SHELL: [&str; 3] = ["/run/paddock/bin/sh", "-c", r#"exec -a "-${SHELL##*/}" "$SHELL""#];
/// Turns off what a program that is left running cannot: colours, a hidden cursor, reports of the mouse,
/// the focus and pastes, and two kinds of extended keys.
const RESET: &str = "\x1b[m\x1b[?25h\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[?1004l\x1b[?2004l\
    \x1b[<99u\x1b[>4m\x1b[?1047l\x1b[999B\r\n";

/// Starts the terminal unless it is running. Returns its exit status, or `None` if it was left running.
pub async fn enter(
    client: &Client,
    session: &str,
    agent: Option<&(Name, InteractiveAgent)>,
) -> Result<Option<u8>> {
    let name = agent.map_or(SHELL_TERMINAL, |(name, _)| name.as_str());
    let processes = ["sessions", session, "processes"];
    let jobs: Vec<Job> = client.all(&processes, &()).await?;
    let is_running = jobs.iter().any(|job| job.name.as_str() == name && job.ending.is_none());
    if !is_running {
        let mut command = ExecRequest {
            argv: LOGIN_SHELL.map(String::from).into(),
            cwd: Some(REPO.to_owned()),
            terminal: Some(terminal_size()),
            ..ExecRequest::default()
        };
        command.env.extend(
            ["TERM", "COLORTERM"].iter().filter_map(|it| Some((it.to_string(), variable(it)?))),
        );
        if let Some((_, agent)) = agent {
            command.argv = agent.argv.clone();
            command.env.extend(agent.env.clone());
        }
        client
            .post::<Job>(&processes, &StartProcess { name: Some(name.parse()?), command })
            .await?;
    }
    // A new program's questions to the terminal must reach it. An old one's screen is drawn afresh.
    let offset = [("offset", (!is_running).then_some(0))];
    let socket = client.socket(&[&processes[..], &[name, "attach"]].concat(), &offset).await?;
    let mut stream = Stream { is_terminal: true, with_input: true, is_detachable: true, offset: 0 };
    let status = stream.run(socket).await;
    let mut stdout = std::io::stdout();
    if stdout.is_terminal() && !matches!(status, Ok(Some(0))) {
        let _ = stdout.write_all(RESET.as_bytes()).and_then(|()| stdout.flush());
    }
    status
}
