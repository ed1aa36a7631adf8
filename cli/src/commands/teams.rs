//! `team`.

use std::time::Duration;

use anyhow::{Result, bail};
use clap::Subcommand;
use paddock_client::{
    api::{Client, Precondition},
    output::{self, Format},
};
use paddock_flags::{
    Size,
    values::{parse_dollars, parse_duration, parse_variant, whole_seconds},
};
use paddock_protocol::{
    Name,
    api::{CreateTeam, Lifetimes, Quota, Resize, Role, SetMember, Team, TeamDetails, wire_name},
};
use paddock_text::{QuotaText, money};
use reqwest::Method;

#[derive(Subcommand)]
pub enum TeamCommand {
    /// Create a team
    Create {
        /// The new team's name
        name: Name,
    },
    /// List teams
    Ls,
    /// Show a team's members, quota and lifetimes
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
        /// The most that the team's calls to models may cost in a calendar month
        #[arg(long, value_name = "USD", value_parser = parse_dollars)]
        monthly_spend: Option<f64>,
    },
    /// Set how long a team's new sessions may idle and live. What is left out has no default, or no limit
    Lifetimes {
        /// The team's name
        team: Name,
        /// The --idle of a session that gives none
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        idle: Option<Duration>,
        /// The greatest --idle, which is also the default if there is no other
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        max_idle: Option<Duration>,
        /// The --ttl of a session that gives none
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        ttl: Option<Duration>,
        /// The greatest --ttl, which is also the default if there is no other
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        max_ttl: Option<Duration>,
        /// Remove all four
        #[arg(long, conflicts_with_all = ["idle", "max_idle", "ttl", "max_ttl"], required_unless_present_any = ["idle", "max_idle", "ttl", "max_ttl"])]
        none: bool,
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
                    let spend = [
                        "spend this month".to_owned(),
                        money(team.used.monthly_spend_usd.unwrap_or_default()),
                        team.quota
                            .monthly_spend_usd
                            .map_or(String::new(), |cap| format!("of {}", money(cap))),
                    ];
                    let rows = amounts.map(|((what, used), (_, limit))| {
                        [
                            what.to_owned(),
                            used.unwrap_or_default().1,
                            limit.map_or(String::new(), |(_, limit)| format!("of {limit}")),
                        ]
                    });
                    output::table(rows.chain([spend]));
                    print_lifetimes(team.lifetimes);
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
            Self::Quota { team, sessions, size, monthly_spend } => {
                let Resize { cpus, memory_mib, disk_mib } = size.into();
                client
                    .replace(
                        &["teams", team.as_str(), "quota"],
                        &Quota {
                            sessions,
                            cpus,
                            memory_mib,
                            disk_mib,
                            monthly_spend_usd: monthly_spend,
                        },
                    )
                    .await
            }
            Self::Lifetimes { team, idle, max_idle, ttl, max_ttl, none: _ } => {
                let [idle_seconds, max_idle_seconds, ttl_seconds, max_ttl_seconds] =
                    [idle, max_idle, ttl, max_ttl].map(|time| time.map(whole_seconds));
                let lifetimes =
                    Lifetimes { idle_seconds, max_idle_seconds, ttl_seconds, max_ttl_seconds };
                client.replace(&["teams", team.as_str(), "lifetimes"], &lifetimes).await?;
                format.show(&lifetimes, |lifetimes| print_lifetimes(*lifetimes))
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

fn print_lifetimes(lifetimes: Lifetimes) {
    let rows = [
        ("default --idle", lifetimes.idle_seconds),
        ("greatest --idle", lifetimes.max_idle_seconds),
        ("default --ttl", lifetimes.ttl_seconds),
        ("greatest --ttl", lifetimes.max_ttl_seconds),
    ];
    output::table(rows.map(|(label, seconds)| {
        [label.to_owned(), seconds.map_or("none".to_owned(), paddock_text::duration)]
    }));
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
