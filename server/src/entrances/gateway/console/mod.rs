//! `ssh paddock@gateway COMMAND`, for someone who has only OpenSSH. The commands are the CLI's own where they need no
//! local file. The line is only split into words, and no shell reads it.

mod access;
mod runs;
mod sessions;

use std::sync::Arc;

use chrono::{DateTime, Utc};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use paddock_protocol::{
    api::User,
    guest,
    text::{printable, printable_code, printable_json},
};
use russh::{ChannelWriteHalf, server::Msg};
use serde::Serialize;

use super::{input::Input, login::Login};
use crate::{
    error::{Error, Result},
    platform::app::App,
};

const STDERR: u32 = 1;
const MAX_LINE_BYTES: usize = 128 << 10;
/// The longest list. A filter narrows a longer one.
const MAX_LISTED: i64 = 1000;
const USAGE_ERROR: u8 = 2;

/// Sessions and runs, with nothing but OpenSSH
#[derive(Parser)]
#[command(
    name = "paddock", bin_name = "ssh paddock@gateway", no_binary_name = true, color = clap::ColorChoice::Never,
    after_help = "`ssh NAME@gateway` enters a session. Times are in UTC, and --until is read by the server's clock.\n\
                  ssh joins its arguments with spaces, so quote twice: --prompt \"'Fix the build'\"."
)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print data as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Sessions(sessions::Command),
    #[command(flatten)]
    Runs(runs::Command),
    #[command(flatten)]
    Access(access::Command),
}

/// One channel of the login `paddock`.
pub struct Console<'a> {
    pub login: &'a Login,
    pub client: &'a ChannelWriteHalf<Msg>,
    pub input: &'a Input,
    pub line_end: &'a str,
}

/// A command that has been parsed, and whose user is known.
struct Call<'a> {
    console: &'a Console<'a>,
    app: &'a Arc<App>,
    user: User,
    is_json: bool,
}

impl Console<'_> {
    /// Returns the exit status, which is that of the CLI.
    pub async fn run(&self, command: &guest::Command) -> u8 {
        match self.parse_and_run(command).await {
            Ok(status) => status,
            Err(error) => {
                self.report(&error).await;
                1
            }
        }
    }

    async fn report(&self, error: &Error) {
        self.login.record_refusal("request.refused", error).await;
        self.note(&format!("paddock: {error}")).await;
    }

    async fn parse_and_run(&self, command: &guest::Command) -> Result<u8> {
        let matches = match Arguments::command().try_get_matches_from(words(command)?) {
            Ok(matches) => matches,
            Err(error) if error.use_stderr() => {
                self.note(&error.to_string()).await;
                return Ok(USAGE_ERROR);
            }
            Err(help) => return self.print(help.to_string().lines()).await.map(|()| 0),
        };
        let Arguments { command, json } =
            Arguments::from_arg_matches(&matches).map_err(Error::internal)?;
        let user = self.login.user().await?;
        // Only the command's name is recorded, since a flag may hold the value of a variable.
        self.login
            .record(&user, None, "command", matches.subcommand_name().map(str::as_bytes))
            .await?;
        let call = Call { console: self, app: &self.login.app, user, is_json: json };
        match command {
            Command::Sessions(command) => Box::pin(command.run(&call)).await,
            Command::Access(command) => Box::pin(command.run(&call)).await.map(|()| 0),
            Command::Runs(command) => Box::pin(command.run(&call)).await,
        }
    }

    /// Prints lines to standard output. No control character but a tab reaches the client's terminal.
    async fn print(&self, lines: impl IntoIterator<Item = impl AsRef<str>>) -> Result<()> {
        let safe = |line: &str| printable_code(line) + self.line_end;
        self.write(
            String::from_iter(lines.into_iter().map(|line| safe(line.as_ref()))).into_bytes(),
        )
        .await
    }

    async fn write(&self, bytes: Vec<u8>) -> Result<()> {
        self.client.data_bytes(bytes).await.map_err(|_| Error::invalid("the client left"))
    }

    async fn note(&self, text: &str) {
        let lines = String::from_iter(text.lines().map(|line| printable(line) + self.line_end));
        let _ = self.client.extended_data_bytes(STDERR, lines).await;
    }
}

impl Call<'_> {
    async fn show<T: Serialize + ?Sized>(
        &self,
        value: &T,
        for_people: impl FnOnce(&T) -> Vec<String>,
    ) -> Result<()> {
        match self.is_json {
            true => self.print_json(&serde_json::to_string_pretty(value)?).await,
            false => self.console.print(for_people(value)).await,
        }
    }

    async fn print_json(&self, json: &str) -> Result<()> {
        let lines = json.lines().map(|line| printable_json(line) + self.console.line_end);
        self.console.write(String::from_iter(lines).into_bytes()).await
    }

    /// Cuts a list that was fetched with one item more than [`MAX_LISTED`], and says so.
    async fn cut<T>(&self, mut items: Vec<T>) -> Vec<T> {
        if items.len() > MAX_LISTED as usize {
            items.truncate(MAX_LISTED as usize);
            self.console.note(&format!("These are the newest {MAX_LISTED}. A filter such as --older-than gets at the rest.")).await;
        }
        items
    }
}

/// A login without a command gets the help.
fn words(command: &guest::Command) -> Result<Vec<String>> {
    let guest::Command::Shell(line) = command else { return Ok(vec!["help".to_owned()]) };
    let line = str::from_utf8(line)
        .ok()
        .filter(|line| line.len() <= MAX_LINE_BYTES && !line.contains('\0'));
    let line = line.ok_or_else(|| {
        Error::invalid(format!("a command is at most {MAX_LINE_BYTES} bytes of UTF-8"))
    })?;
    // A shell would take a word that starts with `#` for a comment, and drop the rest of a prompt in silence.
    let mut lexer = shlex::Shlex::new(line);
    let words = Vec::from_iter(&mut lexer);
    let has_comment =
        shlex::split(&format!("{line} end")).is_some_and(|longer| longer.len() == words.len());
    match lexer.had_error || has_comment {
        true => Err(Error::invalid(
            "the command has a quote that is not closed, or a # outside quotes. ssh takes away one pair of quotes, so write two",
        )),
        false => Ok(words),
    }
}

fn utc(time: DateTime<Utc>) -> String {
    time.format("%Y-%m-%d %H:%M:%S").to_string()
}
