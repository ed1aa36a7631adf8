//! `user`.

use anyhow::Result;
use clap::Subcommand;
use paddock_client::{
    api::Client,
    output::{self, Format},
};
use paddock_flags::values::parse_variant;
use paddock_protocol::{
    Name,
    api::{Belonging, CreateUser, Page, Role, SetEmail, SetSuspension, Transfer, User, wire_name},
};

#[derive(Subcommand)]
pub enum UserCommand {
    /// Create a user. Then give them a key from `paddock token create --user`
    Create {
        /// The new user's name
        name: Name,
        /// The team that the user joins
        #[arg(long, default_value = "default")]
        team: Name,
        /// The user's role in that team: owner, member or auditor
        #[arg(long, default_value = "member", value_parser = parse_variant::<Role>)]
        role: Role,
        /// Let the user do everything, in every team
        #[arg(long)]
        admin: bool,
        /// Whoever signs in with this address through OIDC is this user
        #[arg(long)]
        email: Option<String>,
    },
    /// Set or remove the address by which a user signs in through OIDC
    Email {
        /// The user's name
        name: Name,
        /// The address. Leave it out to remove the one that is set
        email: Option<String>,
    },
    /// List users
    Ls,
    /// Stop a user's keys and sign-ins from working, and stop their work, until `resume`
    Suspend {
        /// The user's name
        name: Name,
    },
    /// End a user's suspension
    Resume {
        /// The user's name
        name: Name,
    },
    /// Hand a user's sessions, runs, snapshots and volumes to another user
    Transfer {
        /// The user's name. The user may have been removed
        name: Name,
        /// The new owner
        #[arg(long, value_name = "USER")]
        to: Name,
    },
    /// Remove a user, with their keys, roles and personal secrets, and list what remains of theirs
    Rm {
        /// The user's name
        name: Name,
    },
    /// Show a user, or who you are logged in as
    Show {
        /// The user's name [default: your own]
        name: Option<Name>,
    },
}

impl UserCommand {
    pub async fn run(self, format: Format) -> Result<()> {
        let client = Client::logged_in()?;
        let headings = ["NAME", "ADMIN", "TEAMS", "STATE"];
        let row = |user: &User| {
            let teams =
                user.teams.iter().map(|of| format!("{} ({})", of.team, wire_name(&of.role)));
            [
                user.name.clone(),
                if user.admin { "yes" } else { "no" }.to_owned(),
                teams.collect::<Vec<_>>().join(", "),
                if user.suspended { "suspended" } else { "active" }.to_owned(),
            ]
        };
        match self {
            Self::Email { name, email } => {
                client.replace(&["users", name.as_str(), "email"], &SetEmail { email }).await
            }
            Self::Create { name, team, role, admin, email } => {
                let user: User = client
                    .post(&["users"], &CreateUser { name, team, role: Some(role), admin, email })
                    .await?;
                format.show(&user, |user| output::line(&user.name))
            }
            Self::Suspend { name } => {
                client
                    .replace(
                        &["users", name.as_str(), "suspension"],
                        &SetSuspension { suspended: true },
                    )
                    .await
            }
            Self::Resume { name } => {
                client
                    .replace(
                        &["users", name.as_str(), "suspension"],
                        &SetSuspension { suspended: false },
                    )
                    .await
            }
            Self::Transfer { name, to } => {
                let handed: Page<Belonging> = client
                    .post(&["users", name.as_str(), "transfer"], &Transfer { to: to.clone() })
                    .await?;
                let title = if handed.items.is_empty() {
                    format!("{name} had nothing to hand over.")
                } else {
                    format!("These now belong to {to}:")
                };
                show_belongings(&title, &handed.items, format)
            }
            Self::Rm { name } => {
                client.delete(&["users", name.as_str()]).await?;
                let left: Vec<Belonging> =
                    client.all(&["users", name.as_str(), "belongings"], &()).await?;
                let title = match left.is_empty() {
                    true => format!("{name} is removed, and has left nothing."),
                    false => format!(
                        "{name} is removed. These remain with their teams, and `paddock user transfer {name} --to USER` hands over the work:"
                    ),
                };
                show_belongings(&title, &left, format)
            }
            Self::Ls => format.list(&client.all(&["users"], &()).await?, headings, row),
            Self::Show { name: Some(name) } => format.find(
                "user",
                name.as_str(),
                &client.all(&["users"], &()).await?,
                headings,
                row,
            ),
            Self::Show { name: None } => format.one(&client.get(&["me"]).await?, headings, row),
        }
    }
}

fn show_belongings(title: &str, items: &[Belonging], format: Format) -> Result<()> {
    output::note(title);
    if items.is_empty() && !format.json {
        return Ok(());
    }
    format.list(items, ["KIND", "NAME", "TEAM"], |it| {
        [it.kind.clone(), it.name.clone(), it.team.clone()]
    })
}
