//! `me`: the name and address on your commits.

use std::path::Path;

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use paddock_client::{
    api::Client,
    output::{self, Format},
};
use paddock_protocol::api::{CommitIdentity, SetCommitIdentity};
use reqwest::Method;

use super::runs::git;

const PATH: [&str; 2] = ["me", "git"];

#[derive(Args)]
pub struct Me {
    #[command(subcommand)]
    command: Option<MeCommand>,
}

#[derive(Subcommand)]
enum MeCommand {
    /// Show the name and address that your commits get, unless a repository sets its own
    Show,
    /// Set the name or the address. With neither flag, take both from git on this machine
    Set {
        /// Put this name on your commits
        #[arg(long, allow_hyphen_values = true)]
        name: Option<String>,
        /// Put this address on your commits. The address that you sign in with stays as it is
        #[arg(long)]
        email: Option<String>,
    },
    /// Go back to the name and address of your account
    Reset,
}

impl Me {
    pub async fn run(self, format: Format) -> Result<()> {
        let client = Client::logged_in()?;
        match self.command.unwrap_or(MeCommand::Show) {
            MeCommand::Show => {}
            MeCommand::Set { name, email } => {
                let change = match (&name, &email) {
                    (None, None) => from_local_git()?,
                    _ => SetCommitIdentity { name, email },
                };
                client.send(client.request(Method::PATCH, &PATH).json(&change)).await?;
            }
            MeCommand::Reset => client.delete(&PATH).await?,
        }
        format.show(&client.get(&PATH).await?, show)
    }
}

fn from_local_git() -> Result<SetCommitIdentity> {
    let name = git::identity(Path::new("."), "name");
    let email = git::identity(Path::new("."), "email");
    ensure!(
        name.is_some() || email.is_some(),
        "git has no identity on this machine. Run `paddock me set --name NAME --email ADDRESS`"
    );
    Ok(SetCommitIdentity { name, email })
}

fn show(identity: &CommitIdentity) {
    output::table(
        [("user", &identity.user), ("name", &identity.name), ("email", &identity.email)]
            .map(|(label, value)| [label.to_owned(), value.clone()]),
    );
    if !identity.is_name_set && !identity.is_email_set {
        output::note(
            "These are your account's. `paddock me set` takes those of git on this machine",
        );
    }
}
