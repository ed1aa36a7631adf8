//! `adopt`.

use anyhow::Result;
use clap::Args;
use paddock_client::{
    api::Client,
    output::{self, Format},
};
use paddock_protocol::{
    Name,
    api::{self, Restoration, RestoredKeys, Session},
};

#[derive(Args)]
#[command(after_help = "With no arguments, this lists what is waiting.")]
pub struct Adopt {
    /// Sessions that are held, by id or name
    #[arg(value_name = "ID", conflicts_with = "keys")]
    sessions: Vec<String>,
    /// The team for sessions that the backup did not have
    #[arg(long, requires = "sessions")]
    team: Option<Name>,
    /// Let the restored API keys, SSH keys and sign-ins work again
    #[arg(long)]
    keys: bool,
}

impl Adopt {
    pub async fn run(self, format: Format) -> Result<()> {
        let client = Client::logged_in()?;
        if self.keys {
            let adopted: RestoredKeys = client.post(&["restoration", "keys", "adopt"], &()).await?;
            return format.show(&adopted, |adopted| {
                if adopted.users.is_empty() {
                    output::note("No keys were waiting.")
                } else {
                    output::note(&format!("The keys of {} work again.", adopted.users.join(", ")))
                }
            });
        }
        if self.sessions.is_empty() {
            return format.show(&client.get::<Restoration>(&["restoration"]).await?, print_waiting);
        }
        let request = api::Adopt { team: self.team };
        let mut adopted: Vec<Session> = Vec::new();
        for session in &self.sessions {
            adopted
                .push(client.post(&["restoration", "sessions", session, "adopt"], &request).await?);
        }
        format.show(&adopted, |adopted| {
            for Session { name, team, .. } in adopted {
                output::note(&format!("Adopted {name}, in the team {team}."));
            }
        })
    }
}

fn print_waiting(Restoration { sessions, keys }: &Restoration) {
    if sessions.is_empty() {
        output::note("No session is held.");
    } else {
        let heading = ["ID", "NAME", "TEAM", "HOST", "HELD BECAUSE"].map(String::from);
        let rows = sessions
            .iter()
            .cloned()
            .map(|held| [held.id.to_string(), held.name, held.team, held.host, held.reason]);
        output::table([heading].into_iter().chain(rows));
        output::note(
            "`paddock adopt ID` lets a session run again, and `paddock rm ID` deletes it.",
        );
    }
    if !keys.users.is_empty() {
        output::note(&format!(
            "The keys of {} are suspended. Remove the users and keys that were removed after the backup, and then run `paddock adopt --keys`.",
            keys.users.join(", ")
        ));
    }
}
