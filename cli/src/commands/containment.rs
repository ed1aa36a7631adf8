//! `quarantine` and `block`.

use anyhow::Result;
use clap::{Args, Subcommand};
use paddock_client::{
    api::{Client, WAIT_LIMIT},
    output::{self, Format, Progress},
};
use paddock_protocol::{
    Name,
    api::{Block, ChangeBlock, ChangeQuarantine, CopyEvidence, Quarantine, Session, wire_name},
    policy::Rule,
};
use reqwest::Method;

use super::completion;

#[derive(Subcommand)]
pub enum QuarantineCommand {
    /// Cut off and pause sessions, and return once their hosts have done so
    Add(Target),
    /// List quarantines
    Ls,
    /// Lift a quarantine. What it has paused wakes, and runs carry on
    Rm(Target),
    /// Copy a session in quarantine into a new one that has no network, for you to enter
    Copy {
        /// The session in quarantine
        #[arg(add = completion::sessions())]
        name: String,
        /// The copy's name [default: a generated one]
        new_name: Option<Name>,
        /// Run none of the session's programs: boot `base`, with a copy of the disk at /rescue
        #[arg(long)]
        disk_only: bool,
    },
}

#[derive(Args)]
#[command(group(clap::ArgGroup::new("target").required(true).multiple(true)))]
pub struct Target {
    /// One session, with its run's helpers and forks
    #[arg(group = "target", conflicts_with_all = ["user", "team", "all"], add = completion::sessions())]
    name: Option<String>,
    /// All of this user's sessions. With --team, only those in that team
    #[arg(long, group = "target")]
    user: Option<Name>,
    /// All of this team's sessions
    #[arg(long, group = "target")]
    team: Option<Name>,
    /// Every session
    #[arg(long, group = "target", conflicts_with_all = ["user", "team"])]
    all: bool,
    /// Why, for the trail. Whoever runs into a quarantine is shown its reason
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

impl From<Target> for ChangeQuarantine {
    fn from(Target { name, user, team, all, reason }: Target) -> Self {
        Self { session: name, user, team, all, reason }
    }
}

impl QuarantineCommand {
    pub async fn run(self, format: Format) -> Result<()> {
        let client = Client::logged_in()?;
        let headings = ["COVERS", "SESSIONS", "STATE", "BY", "RANK TO LIFT", "SINCE", "REASON"];
        match self {
            Self::Add(target) => {
                let request = ChangeQuarantine::from(target);
                let imposed = Progress::around(
                    "Cutting off and pausing",
                    client.post(&["quarantines"], &request),
                );
                format.one(&imposed.await?, headings, row)
            }
            Self::Ls => format.list(&client.all(&["quarantines"], &()).await?, headings, row),
            Self::Rm(target) => {
                let request =
                    client.request(Method::POST, &["quarantines", "lift"]).timeout(WAIT_LIMIT);
                format.show(
                    &client.fetch(request.json(&ChangeQuarantine::from(target))).await?,
                    |release| {
                        paddock_text::release(release).iter().for_each(|line| output::line(line))
                    },
                )
            }
            Self::Copy { name, new_name, disk_only } => {
                let request = CopyEvidence { name: new_name, disk_only };
                let copy: Session = client
                    .post_and_wait(
                        format!("Copying {name}"),
                        &["sessions", &name, "evidence"],
                        &request,
                    )
                    .await?;
                output::note(&format!(
                    "The copy has no network. Enter it with `paddock ssh {}`.",
                    copy.name
                ));
                format.show(&copy, |copy| output::line(&copy.name))
            }
        }
    }
}

fn row(quarantine: &Quarantine) -> [String; 7] {
    [
        paddock_text::quarantine_target(quarantine),
        quarantine.sessions.to_string(),
        match &quarantine.unconfirmed_hosts[..] {
            [] => "contained".to_owned(),
            hosts => format!("not confirmed by {}", hosts.join(", ")),
        },
        quarantine.actor.clone(),
        wire_name(&quarantine.rank),
        output::local_time(quarantine.created_at),
        quarantine.reason.clone().unwrap_or_default(),
    ]
}

#[derive(Subcommand)]
pub enum BlockCommand {
    /// Keep every session from a destination, and return once the hosts have cut their connections to it
    Add {
        /// The destination: example.com, '*.example.org', 203.0.113.0/24 or db.example.com:5432
        rule: Rule,
        /// Why, for `paddock block ls` and the trail
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
    },
    /// List blocks
    Ls,
    /// Remove a block
    Rm {
        /// The rule, as `paddock block ls` shows it
        rule: Rule,
    },
}

impl BlockCommand {
    pub async fn run(self, format: Format) -> Result<()> {
        let client = Client::logged_in()?;
        let headings = ["RULE", "BY", "SINCE", "REASON"];
        let row = |block: &Block| {
            [
                block.rule.clone(),
                block.actor.clone(),
                output::local_time(block.created_at),
                block.reason.clone().unwrap_or_default(),
            ]
        };
        match self {
            Self::Add { rule, reason } => format.one(
                &client.post(&["blocks"], &ChangeBlock { rule, reason }).await?,
                headings,
                row,
            ),
            Self::Ls => format.list(&client.all(&["blocks"], &()).await?, headings, row),
            Self::Rm { rule } => client.delete(&["blocks", &rule.to_string()]).await,
        }
    }
}
