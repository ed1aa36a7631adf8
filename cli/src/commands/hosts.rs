//! `host`.

use std::{io::IsTerminal, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use paddock_client::{
    api::Client,
    error::problem_code,
    output::{self, Format, Progress},
};
use paddock_protocol::{
    Name,
    api::{Drain, ExpiringToken, Host, ProblemCode, Snapshot},
};
use paddock_text::{HostText, rounded_size};
use reqwest::Method;

use super::input::confirm;

#[derive(Subcommand)]
pub enum HostCommand {
    /// List hosts, and how full they are
    Ls,
    /// Show a host, and the snapshots that take the most of its store
    Show {
        /// The host's name
        name: Name,
    },
    /// Remove a host that has been drained
    Rm {
        /// The host's name
        name: Name,
    },
    /// Make a token with which one host can enrol
    Token,
    /// Give a host no new sessions, and move those that it has to others
    Drain {
        /// The host's name
        name: Name,
        /// Return once nothing would be lost with the host
        #[arg(long)]
        wait: bool,
    },
    /// Let a host take sessions again
    Undrain {
        /// The host's name
        name: Name,
    },
    /// Shut a host out for good. Its sessions stay with it until it is fenced
    Revoke {
        /// The host's name
        name: Name,
    },
    /// Say that a host is off for good. Its sessions go back to their newest snapshots
    Fence {
        /// The host's name
        name: Name,
        /// Give up whatever only this host has, without asking
        #[arg(long)]
        force: bool,
    },
}

impl HostCommand {
    pub async fn run(self, format: Format) -> Result<()> {
        let client = Client::logged_in()?;
        match self {
            Self::Ls => format.list(&list(&client).await?, HEADINGS, row),
            Self::Show { name } => show(&client, &name, format).await,
            Self::Drain { name, wait } => {
                set_draining(&client, &name, true).await?;
                if wait { wait_until_drained(&client, &name).await } else { Ok(()) }
            }
            Self::Undrain { name } => set_draining(&client, &name, false).await,
            Self::Rm { name } => {
                let is_drained =
                    |host: Host| host.draining && host.sessions + host.sole_copies == 0;
                ensure!(
                    find(&client, &name).await?.is_none_or(is_drained),
                    "run `paddock host drain {name} --wait` first"
                );
                fence(&client, &name, false).await
            }
            Self::Revoke { name } => {
                let request = client.request(Method::POST, &["hosts", name.as_str(), "revoke"]);
                client.send(request).await.map(drop)
            }
            Self::Fence { name, force } => match fence(&client, &name, force).await {
                Err(losses)
                    if problem_code(&losses) == Some(ProblemCode::WouldLoseData)
                        && std::io::stdin().is_terminal() =>
                {
                    output::note(&losses.to_string());
                    ensure!(confirm(&format!("Fence {name}?"))?, "nothing was changed");
                    fence(&client, &name, true).await
                }
                fenced => fenced,
            },
            Self::Token => {
                let token: ExpiringToken = client.post(&["enrolment-tokens"], &()).await?;
                format.show(&token, |ExpiringToken { token, expires_at }| {
                    output::line(token);
                    let until = output::local_time(*expires_at);
                    output::note(&format!(
                        "Set it as `enrolment_token` in host.toml. It works once, until {until}."
                    ));
                })
            }
        }
    }
}

const HEADINGS: [&str; 9] =
    ["NAME", "STATE", "SESSIONS", "CPUS", "MEMORY", "DISK", "VMM", "LABELS", "STORE"];

fn row(host: &Host) -> [String; 9] {
    let Host { used, capacity, .. } = host;
    [
        host.name.clone(),
        host.status(),
        host.sessions.to_string(),
        format!("{}/{}", used.cpus, capacity.cpus),
        format!("{}/{}", used.memory, capacity.memory),
        format!("{}/{}", host.used_disk(), capacity.disk),
        host.vmm.clone(),
        host.labels.to_string(),
        host.room(),
    ]
}

async fn show(client: &Client, name: &Name, format: Format) -> Result<()> {
    let hosts = list(client).await?;
    format.find("host", name.as_str(), &hosts, HEADINGS, row)?;
    let stores =
        hosts.into_iter().filter(|host| host.name == name.as_str()).filter_map(|host| host.store);
    let largest = Vec::from_iter(stores.flat_map(|store| store.largest_snapshots));
    if format.json || largest.is_empty() {
        return Ok(());
    }
    let snapshots: Vec<Snapshot> = client.all(&["snapshots"], &()).await?;
    output::line("");
    format.list(&largest, ["TAKES", "ID", "SNAPSHOT"], |usage| {
        let snapshot = snapshots.iter().find(|snapshot| snapshot.id == usage.id);
        let label = snapshot.map_or("(a template's layer, or Paddock's own)".to_owned(), |it| {
            format!("{}:{}", it.session_name, it.label)
        });
        [rounded_size(usage.size.bytes()), usage.id.to_string(), label]
    })
}

pub(super) async fn list(client: &Client) -> Result<Vec<Host>> {
    client.all(&["hosts"], &()).await
}

async fn find(client: &Client, name: &Name) -> Result<Option<Host>> {
    Ok(list(client).await?.into_iter().find(|host| host.name == name.as_str()))
}

async fn set_draining(client: &Client, name: &Name, draining: bool) -> Result<()> {
    client.replace(&["hosts", name.as_str(), "drain"], &Drain { draining }).await
}

async fn fence(client: &Client, name: &Name, force: bool) -> Result<()> {
    let request = client.request(Method::POST, &["hosts", name.as_str(), "fence"]);
    client.send(request.query(&[("force", force)])).await.map(drop)
}

async fn wait_until_drained(client: &Client, name: &Name) -> Result<()> {
    let mut progress = Progress::start(format!(
        "Draining {name}. Runs finish first, and volumes and their sessions never move"
    ));
    loop {
        let host = find(client, name).await?.context("it has been fenced")?;
        if host.sessions + host.sole_copies == 0 {
            progress.done();
            return Ok(());
        }
        ensure!(host.draining && !host.revoked, "it is no longer draining");
        progress.detail(&format!(
            "{} sessions, and {} snapshots or volumes, are left",
            host.sessions, host.sole_copies
        ));
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}
