//! `snapshot`, `restore` and `fork`.

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use paddock_client::{
    api::Client,
    output::{self, Format},
};
use paddock_protocol::{
    Name,
    api::{
        self, CreateSnapshot, Page, RestoreSession, RestoredSession, Session, SessionState,
        Snapshot,
    },
};

use super::{completion, note_if_overtaken};

#[derive(Subcommand)]
pub enum SnapshotCommand {
    /// Save a session's memory and disk. The session keeps running
    Create {
        /// The session's name
        #[arg(add = completion::sessions())]
        name: String,
        /// A name for the snapshot
        label: Name,
    },
    /// List snapshots, of one session or of all
    Ls {
        /// List only this session's snapshots
        #[arg(add = completion::sessions())]
        name: Option<String>,
    },
    /// Show a snapshot
    Show {
        /// The snapshot, as NAME:LABEL, a label, or an id
        snapshot: String,
    },
    /// Delete snapshots
    Rm {
        /// The snapshots, each as NAME:LABEL, a label, or an id
        #[arg(required = true, value_name = "SNAPSHOT")]
        snapshots: Vec<String>,
    },
}

impl SnapshotCommand {
    pub async fn run(self, format: Format) -> Result<()> {
        let client = Client::logged_in()?;
        let headings = ["SNAPSHOT", "TEAM", "SIZE", "TAKEN", "ID", "EXPIRES"];
        let reference =
            |snapshot: &Snapshot| format!("{}:{}", snapshot.session_name, snapshot.label);
        let row = |snapshot: &Snapshot| {
            [
                reference(snapshot),
                snapshot.team.clone(),
                snapshot.size.to_string(),
                output::local_time(snapshot.created_at),
                snapshot.id.to_string(),
                snapshot.expires_at.map(output::local_time).unwrap_or_default(),
            ]
        };
        match self {
            Self::Create { name, label } => {
                let title = format!("Taking a snapshot of {name}");
                let path = ["sessions", &name, "snapshots"];
                let snapshot =
                    client.post_and_wait(title, &path, &CreateSnapshot { label }).await?;
                format.show(&snapshot, |snapshot| output::line(&reference(snapshot)))
            }
            Self::Ls { name } => {
                format.list(&client.all(&["snapshots"], &[("session", name)]).await?, headings, row)
            }
            Self::Show { snapshot } => {
                format.one(&client.get(&["snapshots", &snapshot]).await?, headings, row)
            }
            Self::Rm { snapshots } => {
                for (index, snapshot) in snapshots.iter().enumerate() {
                    let deleted = client.delete(&["snapshots", snapshot]).await;
                    match &snapshots[..index] {
                        [] => deleted?,
                        done => deleted.with_context(|| {
                            format!("deleted {}, and stopped at {snapshot}", done.join(", "))
                        })?,
                    }
                }
                Ok(())
            }
        }
    }
}

#[derive(Args)]
pub struct Restore {
    /// The session's name
    #[arg(add = completion::sessions())]
    name: String,
    /// One of the session's labels, or another session's as NAME:LABEL
    label: String,
    /// Boot the snapshot's disk, and do without its memory
    #[arg(long)]
    disk_only: bool,
}

impl Restore {
    pub async fn run(self, format: Format) -> Result<()> {
        let Self { name, label, disk_only } = self;
        let title = format!("Restoring {name}");
        let request = RestoreSession { snapshot: label, disk_only };
        let restored: RestoredSession = Client::logged_in()?
            .post_and_wait(title, &["sessions", &name, "restore"], &request)
            .await?;
        if let Some(Snapshot { label, expires_at: Some(expires_at), .. }) = &restored.kept_snapshot
        {
            let until = output::local_time(*expires_at);
            let has_volumes = restored.session.volumes.iter().any(|mount| mount.volume.is_some());
            let flag = if has_volumes { " --disk-only" } else { "" };
            output::note(&format!(
                "Its earlier state is kept as the snapshot {name}:{label} until {until}, or until {name} is deleted. `paddock restore {name} {label}{flag}` brings that back."
            ));
        }
        note_if_overtaken(&restored.session, SessionState::Running);
        format.show(&restored, |restored| output::line(&restored.session.name))
    }
}

#[derive(Args)]
pub struct Fork {
    /// The session's name
    #[arg(add = completion::sessions())]
    name: String,
    /// A name for each new session
    #[arg(required = true)]
    new: Vec<Name>,
}

impl Fork {
    pub async fn run(self, format: Format) -> Result<()> {
        let title = format!("Forking {}", self.name);
        let request = api::Fork { names: self.new };
        let forks: Page<Session> = Client::logged_in()?
            .post_and_wait(title, &["sessions", &self.name, "fork"], &request)
            .await?;
        forks.items.iter().for_each(|fork| note_if_overtaken(fork, SessionState::Running));
        format.show(&forks.items, |forks| forks.iter().for_each(|fork| output::line(&fork.name)))
    }
}

#[derive(Args)]
pub struct Rescue {
    /// The session's name
    #[arg(add = completion::sessions())]
    name: String,
    /// The new session's name [default: a generated one]
    new: Option<Name>,
}

impl Rescue {
    pub async fn run(self, format: Format) -> Result<()> {
        let title = format!("Rescuing {}", self.name);
        let request = api::Rescue { name: self.new };
        let session: Session = Client::logged_in()?
            .post_and_wait(title, &["sessions", &self.name, "rescue"], &request)
            .await?;
        output::note(&format!("The files of {} are under /rescue in {}.", self.name, session.name));
        format.show(&session, |session| output::line(&session.name))
    }
}
