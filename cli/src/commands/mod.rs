//! The commands that need only a server to talk to.

pub mod access;
pub mod adopt;
pub mod audit;
pub mod cp;
pub mod credentials;
pub mod doctor;
pub mod exec;
pub mod hosts;
pub mod install;
pub mod login;
pub mod mcp;
pub mod people;
pub mod policies;
pub mod pools;
pub mod port;
pub mod presets;
pub mod processes;
pub mod runs;
pub mod secrets;
pub mod sessions;
pub mod snapshots;
pub mod ssh;
mod stream;
pub mod templates;
pub mod volumes;

use std::{
    io::{IsTerminal, Read},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use paddock_client::{api::Client, output};
pub use paddock_protocol::duration::parse as parse_duration;
use paddock_protocol::{
    Name,
    api::{Session, SessionState, wire_name},
    config,
};

/// A group of commands on things that belong to a team.
#[derive(Args)]
pub struct InTeam<C: clap::Subcommand> {
    #[command(subcommand)]
    command: C,
    /// Needed only if you are in several
    #[arg(long, global = true)]
    team: Option<Name>,
}

impl<C: clap::Subcommand> InTeam<C> {
    fn open(self) -> Result<(Client, C)> {
        Ok((Client::logged_in()?.in_team(self.team), self.command))
    }
}

/// From a hidden prompt, or from standard input if that is no terminal.
fn read_secret(prompt: &str) -> Result<String> {
    const MAX_BYTES: usize = 64 * 1024;
    let text = if std::io::stdin().is_terminal() {
        rpassword::prompt_password(prompt)?
    } else {
        let mut bytes = Vec::new();
        std::io::stdin().take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() <= MAX_BYTES, "the input is longer than {MAX_BYTES} bytes");
        config::decode(&bytes).context("the input is not text")?
    };
    ensure!(!text.trim().is_empty(), "nothing was given on standard input or at the prompt");
    Ok(text.trim().to_owned())
}

/// A file as its editor saved it, or with `-` standard input.
fn read_text(path: &Path) -> Result<String> {
    let read = || {
        let file: Box<dyn Read> = if path == "-" {
            Box::new(std::io::stdin())
        } else {
            Box::new(std::fs::File::open(path)?)
        };
        let mut bytes = Vec::new();
        file.take(config::MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() <= config::MAX_BYTES, config::ConfigError::TooLarge);
        config::decode(&bytes).context(config::ConfigError::Encoding)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// One of a type's words on the wire, in any case.
fn parse_word<T: serde::de::DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    paddock_protocol::api::from_wire_name(&text.trim().to_ascii_lowercase().replace('-', "_"))
}

fn parse_pair(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("write it as KEY=VALUE")?;
    Ok((key.trim().to_owned(), value.to_owned()))
}

fn confirm(question: &str) -> Result<bool> {
    paddock_client::output::note(&format!("{question} [y/N]"));
    let answer = std::io::stdin().lines().next().transpose()?.unwrap_or_default();
    Ok(answer.trim().to_ascii_lowercase().starts_with('y'))
}

fn words(items: &[impl ToString]) -> String {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join(" ")
}

/// Rounds up. Whatever [`parse_duration`] returns fits, and the server refuses `u32::MAX`.
fn whole_seconds(duration: Duration) -> u32 {
    u32::try_from(duration.as_millis().div_ceil(1000)).unwrap_or(u32::MAX)
}

/// Tells whoever has changed a session that its state is already another than `wanted`.
fn note_if_overtaken(session: &Session, wanted: SessionState) {
    if session.state != wanted {
        let state = wire_name(&session.state);
        let reason = session.detail.as_deref().unwrap_or("a later request has changed it");
        output::note(&format!("That was done, but {} is now {state}: {reason}.", session.name));
    }
}

/// Tells whoever has just used a session what is unusual about it, such as the seal of an ended run.
fn note_state(session: &Session) {
    if let Session { state: SessionState::Running, detail: Some(detail), name, .. } = session {
        output::note(&format!("{name}: {detail}"));
    }
}
