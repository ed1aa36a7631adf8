//! One SSH channel, relayed to a process in the session.

use std::sync::Arc;

use paddock_protocol::guest::{self, Command, Exit, Pipe, Process, SIGNALS, Target};
use russh::{
    ChannelWriteHalf, Sig,
    server::{Handle, Msg},
};

use super::{console::Console, home, input::Input, login::Login};
use crate::{
    error::{Error, Result},
    sessions::guest::{Attachment, Output},
};

const STDERR: u32 = 1;
/// What `ssh` itself exits with when the fault is not the command's.
const GATEWAY_FAILURE: u32 = 255;

pub struct Relay {
    pub login: Arc<Login>,
    pub client: ChannelWriteHalf<Msg>,
    pub handle: Handle,
    pub input: Input,
    pub guest: guest::Channel,
}

impl Relay {
    pub async fn run(self, process: Process) {
        let line_end = if process.terminal.is_some() { "\r\n" } else { "\n" };
        // The writes to the client fail only when the client has gone, and then there is nobody to tell.
        match self.relay(process, line_end).await {
            Ok(Exit::Code(code)) => _ = self.client.exit_status(code.into()).await,
            Ok(Exit::Signal { number, core_dumped }) => {
                let name =
                    SIGNALS.iter().find(|(known, _)| *known == number).map(|(_, name)| *name);
                let signal = Sig::Custom(name.unwrap_or("SIG@openssh.com").to_owned());
                let id = self.client.id();
                let none = String::new;
                let _ =
                    self.handle.exit_signal_request(id, signal, core_dumped, none(), none()).await;
            }
            Ok(Exit::TimedOut) => _ = self.client.exit_status(GATEWAY_FAILURE).await,
            Err(error) => {
                self.say(&error.to_string(), line_end).await;
                let _ = self.client.exit_status(GATEWAY_FAILURE).await;
            }
        }
        let _ = self.client.eof().await;
        let _ = self.client.close().await;
    }

    async fn say(&self, words: &str, line_end: &str) {
        let _ =
            self.client.extended_data_bytes(STDERR, format!("paddock: {words}{line_end}")).await;
    }

    async fn relay(&self, mut process: Process, line_end: &str) -> Result<Exit> {
        if self.login.is_console() && process.command != Command::Sftp {
            let console =
                Console { login: &self.login, client: &self.client, input: &self.input, line_end };
            return Ok(Exit::Code(console.run(&process.command).await));
        }
        if self.login.would_create() && copies_files(&process.command) {
            return Err(Error::invalid(
                "`new` makes a session only for a shell or a command. Run `ssh paddock@gateway create NAME`, and copy to or from NAME",
            ));
        }
        let admitted = self.login.admit().await?;
        let name = self.login.terminal()?;
        if let Some(greeting) = self.login.take_greeting() {
            self.say(&greeting, line_end).await;
        }
        let (action, detail) = match &process.command {
            Command::Shell(line) => ("exec", Some(line.clone())),
            Command::Sftp => ("sftp", None),
            _ => ("shell", name.as_ref().map(|name| name.to_string().into_bytes())),
        };
        home::redirect(&mut process, &self.login.name);
        // Programs such as bash and tmux behave differently under SSH, and look for these variables.
        let peer = self.login.peer;
        let ours = self.login.app.config.ssh_listen;
        let client = format!("{} {}", peer.ip(), peer.port());
        process.env.insert("SSH_CLIENT".to_owned(), format!("{client} {}", ours.port()));
        process
            .env
            .insert("SSH_CONNECTION".to_owned(), format!("{client} {} {}", ours.ip(), ours.port()));
        let is_durable = process.terminal.is_some()
            && (name.is_some() || process.command == Command::LoginShell);
        let target = match is_durable {
            true => Target::Terminal { name, owner: admitted.user.name.clone(), process },
            false => Target::Process(process),
        };
        let attachment =
            admitted.open(action, detail.as_deref(), target, self.guest.clone()).await?;
        let input = async {
            self.input.send_to(&self.guest).await;
            std::future::pending().await
        };
        tokio::select! {
            exit = self.send_output(&attachment, line_end) => exit,
            never = input => never,
        }
    }

    async fn send_output(&self, attachment: &Attachment, line_end: &str) -> Result<Exit> {
        loop {
            let sent = match attachment.output().await? {
                Output::Cut(bytes) => {
                    self.say(
                        &format!("{bytes} bytes of output came too fast, and were skipped"),
                        line_end,
                    )
                    .await;
                    continue;
                }
                Output::Exit(exit) => return Ok(exit),
                Output::Data(Pipe::Stderr, bytes) => {
                    self.client.extended_data_bytes(STDERR, bytes).await
                }
                Output::Data(_, bytes) => self.client.data_bytes(bytes).await,
            };
            sent.map_err(|_| Error::invalid("the client left"))?;
        }
    }
}

/// Whether the command is the far end of scp, sftp or rsync. Those tools would leave their files in a session whose
/// name they may not even show, and each try would make another.
fn copies_files(command: &Command) -> bool {
    let Command::Shell(line) = command else { return *command == Command::Sftp };
    let line = String::from_utf8_lossy(line);
    let mut words = line.split_whitespace();
    match words.next() {
        Some("scp") => {
            words.take_while(|word| word.starts_with('-')).any(|flags| flags.ends_with(['t', 'f']))
        }
        Some("rsync") => words.next() == Some("--server"),
        _ => false,
    }
}

pub fn signal_number(signal: &Sig) -> Option<u8> {
    let name = match signal {
        Sig::Custom(name) => name.clone(),
        named => format!("{named:?}"),
    };
    SIGNALS.iter().find(|(_, known)| *known == name).map(|(number, _)| *number)
}
