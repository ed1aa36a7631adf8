//! The gateway's commands on what a session may reach.

use clap::{Args, Subcommand};
use paddock_flags::{Allowance, Denial};
use paddock_protocol::api::ChangeQuarantine;

use super::Call;
use crate::{
    error::Result,
    sessions::{containment::quarantine, policy::change},
    workflows::release,
};

#[derive(Subcommand)]
pub enum Command {
    /// Let a session reach more
    Allow {
        /// The session's name
        name: String,
        #[command(flatten)]
        wanted: Allowance,
    },
    /// Keep a session from destinations
    Deny {
        /// The session's name
        name: String,
        #[command(flatten)]
        wanted: Denial,
    },
    /// Freeze a session, or let it go again
    #[command(subcommand)]
    Quarantine(Quarantine),
}

#[derive(Subcommand)]
pub enum Quarantine {
    /// Cut off and pause a session
    Add(Target),
    /// Lift a session's quarantine
    Rm(Target),
}

#[derive(Args)]
pub struct Target {
    /// The session's name
    name: String,
    /// Why, for the trail
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

impl From<Target> for ChangeQuarantine {
    fn from(Target { name, reason }: Target) -> Self {
        Self { session: Some(name), reason, ..Self::default() }
    }
}

impl Command {
    pub(super) async fn run(self, call: &Call<'_>) -> Result<()> {
        let Call { app, user, .. } = call;
        let (name, wanted) = match self {
            Self::Allow { name, wanted } => (name, wanted.request()),
            Self::Deny { name, wanted } => (name, wanted.request()),
            Self::Quarantine(Quarantine::Add(target)) => {
                let imposed = quarantine::impose(app, user, &target.into()).await?;
                return call.show(&imposed, |it| vec![paddock_text::quarantine_target(it)]).await;
            }
            Self::Quarantine(Quarantine::Rm(target)) => {
                let release = release::lift(app, user, &target.into()).await?;
                return call.show(&release, paddock_text::release).await;
            }
        };
        call.show(&change::apply(app, user, &name, wanted).await?, |_| Vec::new()).await
    }
}
