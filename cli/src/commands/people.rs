//! `team` and `user`.

use anyhow::{Result, bail};
use clap::Subcommand;
use paddock_client::{
    api::{Client, Precondition},
    output::{self, Format},
};
use paddock_protocol::{
    Name,
    api::{
        CreateTeam, CreateUser, Quota, Resize, Role, SetEmail, SetMember, Team, TeamDetails, User,
        wire_name,
    },
};
use paddock_text::QuotaText;
use reqwest::Method;

use super::{arguments::parse_variant, sessions::Size};

#[derive(Subcommand)]
pub enum TeamCommand {
    /// Create a team
    Create {
        /// The new team's name
        name: Name,
    },
    /// List teams
    Ls,
    /// Show a team's members and quota
    Show {
        /// The team's name
        team: Name,
    },
    /// Remove a team that has nothing left. Its audit trail stays
    Rm {
        /// The team's name
        team: Name,
    },
    /// Limit what a team's sessions add up to. What is left out has no limit
    Quota {
        /// The team's name
        team: Name,
        /// The most sessions that the team may have
        #[arg(long, value_name = "N")]
        sessions: Option<u32>,
        #[command(flatten)]
        size: Size,
    },
    /// Add a user to a team, or change their role in it
    Add {
        /// The team's name
        team: Name,
        /// The user's name
        user: Name,
        /// The role: owner, member or auditor. Without this flag, a newcomer is a member, and no role
        /// is changed
        #[arg(long, value_parser = parse_variant::<Role>)]
        role: Option<Role>,
    },
    /// Take a user out of a team
    Remove {
        /// The team's name
        team: Name,
        /// The user's name
        user: Name,
    },
}

impl TeamCommand {
    pub async fn run(self, format: Format) -> Result<()> {
        let client = Client::logged_in()?;
        match self {
            Self::Create { name } => {
                let team: Team = client.post(&["teams"], &CreateTeam { name }).await?;
                format.show(&team, |team| output::line(&team.name))
            }
            Self::Ls => {
                let teams: Vec<Team> = client.all(&["teams"], &()).await?;
                format.list(&teams, ["NAME", "ID"], |team| [team.name.clone(), team.id.to_string()])
            }
            Self::Show { team } => {
                format.show(&client.get::<TeamDetails>(&["teams", team.as_str()]).await?, |team| {
                    let amounts = team.used.amounts().into_iter().zip(team.quota.amounts());
                    output::table(amounts.map(|((what, used), (_, limit))| {
                        [
                            what.to_owned(),
                            used.unwrap_or_default().1,
                            limit.map_or(String::new(), |(_, limit)| format!("of {limit}")),
                        ]
                    }));
                    output::line("");
                    output::table(team.members.iter().map(|member| {
                        [
                            member.name.clone(),
                            wire_name(&member.role),
                            member.email.clone().unwrap_or_default(),
                        ]
                    }));
                })
            }
            Self::Rm { team } => client.delete(&["teams", team.as_str()]).await,
            Self::Quota { team, sessions, size } => {
                let Resize { cpus, memory_mib, disk_mib } = size.into();
                client
                    .replace(
                        &["teams", team.as_str(), "quota"],
                        &Quota { sessions, cpus, memory_mib, disk_mib },
                    )
                    .await
            }
            Self::Add { team, user, role: None } => add_member(&client, &team, &user).await,
            Self::Add { team, user, role: Some(role) } => {
                client
                    .replace(
                        &["teams", team.as_str(), "members", user.as_str()],
                        &SetMember { role },
                    )
                    .await
            }
            Self::Remove { team, user } => {
                client.delete(&["teams", team.as_str(), "members", user.as_str()]).await
            }
        }
    }
}

/// Adding someone who is an owner or an auditor must not quietly make them a member.
async fn add_member(client: &Client, team: &Name, user: &Name) -> Result<()> {
    let details: TeamDetails = client.get(&["teams", team.as_str()]).await?;
    match details
        .members
        .iter()
        .find(|member| member.name == user.as_str())
        .map(|member| member.role)
    {
        Some(Role::Member) => Ok(()),
        Some(role) => bail!(
            "{user} is already in {team}, as {}. To change that, run: paddock team add {team} {user} --role member",
            wire_name(&role)
        ),
        None => {
            let path = ["teams", team.as_str(), "members", user.as_str()];
            let request = client.request_if(Precondition::Absent, Method::PUT, &path);
            client.send(request.json(&SetMember { role: Role::Member })).await.map(drop)
        }
    }
}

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
    /// Remove a user, with their keys and roles, and end their connections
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
        let headings = ["NAME", "ADMIN", "TEAMS"];
        let row = |user: &User| {
            let teams =
                user.teams.iter().map(|of| format!("{} ({})", of.team, wire_name(&of.role)));
            [
                user.name.clone(),
                if user.admin { "yes" } else { "no" }.to_owned(),
                teams.collect::<Vec<_>>().join(", "),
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
            Self::Rm { name } => client.delete(&["users", name.as_str()]).await,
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
