//! The commands that need only a server to talk to.

pub mod access;
pub mod adopt;

pub mod approvals;
pub mod audit;
pub mod completion;
pub mod containment;
pub mod cp;
pub mod credentials;
pub mod doctor;
pub mod exec;
mod git;
pub mod hosts;
pub mod init;
mod input;
pub mod install;
pub mod login;
pub mod mcp;
pub mod me;
pub mod orphans;

pub mod policies;
pub mod pools;
pub mod port;
pub mod presets;
pub mod processes;
pub mod remove;
pub mod runs;
pub mod schedules;
pub mod secrets;
pub mod server_keys;
pub mod sessions;
pub mod sinks;
pub mod snapshots;
pub mod spend;
pub mod ssh;
mod stream;
pub mod teams;
pub mod templates;
pub mod users;
pub mod volumes;
pub mod work;

use anyhow::Result;
use clap::Args;
use paddock_client::{api::Client, output};
use paddock_protocol::{
    Name,
    api::{Session, SessionState, wire_name},
};

// A group of commands on things that belong to a team.
#[derive(Args)]
pub struct InTeam<C: clap::Subcommand> {
    #[command(subcommand)]
    command: C,
    /// The team, if you are in several
    #[arg(long, global = true)]
    team: Option<Name>,
}

impl<C: clap::Subcommand> InTeam<C> {
    fn open(self) -> Result<(Client, C)> {
        Ok((Client::logged_in()?.in_team(self.team), self.command))
    }
}

fn join_words(items: &[impl ToString]) -> String {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join(" ")
}

/// Tells whoever has changed a session that its state is no longer `wanted`.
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
