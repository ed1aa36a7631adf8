//! `exec`.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result};
use clap::Args;
use futures_util::SinkExt;
use paddock_client::{
    api::Client,
    output::{self, Format},
    saved::variable,
};
use paddock_flags::values::{parse_duration, parse_pair, whole_seconds};
use paddock_protocol::{
    Name,
    api::{ExecInput, ExecRequest, Job, StartProcess},
};

use super::{
    completion,
    stream::{Stream, control_message, terminal_size},
};

#[derive(Args)]
pub struct Exec {
    /// The session's name
    #[arg(add = completion::sessions())]
    name: String,
    /// Run the command on a terminal
    #[arg(long, short)]
    tty: bool,
    /// Leave the command running, and print its name for `paddock attach`
    #[arg(long, short)]
    background: bool,
    /// The name of the background process
    #[arg(long = "name", value_name = "PROCESS", requires = "background")]
    process: Option<Name>,
    /// Run the command in this folder [default: the template's, or else /workspace]
    #[arg(long, value_name = "FOLDER")]
    cwd: Option<String>,
    /// Run the command as this user [default: the template's, or else agent]
    #[arg(long)]
    user: Option<String>,
    /// Set a variable for the command
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_pair)]
    env: Vec<(String, String)>,
    /// Kill the command after this long, and exit with 124
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// The program and its arguments. No shell reads them
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

impl Exec {
    pub async fn run(self, format: Format) -> Result<u8> {
        let of_terminal = ["TERM", "COLORTERM"].into_iter().filter(|_| self.tty);
        let mut env: BTreeMap<_, _> =
            of_terminal.filter_map(|name| Some((name.to_owned(), variable(name)?))).collect();
        env.extend(self.env);
        let request = ExecRequest {
            argv: self.command,
            env,
            cwd: self.cwd,
            user: self.user,
            stdin: None,
            timeout_seconds: self.timeout.map(whole_seconds),
            terminal: self.tty.then(terminal_size),
        };
        let client = Client::logged_in()?;
        if self.background {
            let start = StartProcess { name: self.process, command: request };
            let job: Job = client.post(&["sessions", &self.name, "processes"], &start).await?;
            return format.show(&job, |job| output::line(job.name.as_str())).map(|()| 0);
        }
        let mut socket = client.socket(&["sessions", &self.name, "exec"], &()).await?;
        socket.send(control_message(&ExecInput::Start(request))?).await?;
        let mut stream =
            Stream { is_terminal: self.tty, with_input: true, is_detachable: false, offset: 0 };
        stream
            .run(socket)
            .await?
            .context("the connection to the server broke. The command may still be running")
    }
}
