//! `host`.

use std::{io::IsTerminal, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use paddock_client::{
    api::{Client, refusal_code},
    output::{self, Format, Progress},
};
use paddock_protocol::{
    Name,
    api::{Drain, ExpiringToken, Host},
};
use reqwest::Method;

#[derive(Subcommand)]
pub enum HostCommand {
    /// List hosts, and how full they are
    Ls,
    /// Show a host
    Show { name: Name },
    /// Remove a host that has been drained
    Rm { name: Name },
    /// Make a token with which one host can enrol
    Token,
    /// Give a host no new sessions, and move those that it has to others
    Drain {
        name: Name,
        /// Return once nothing would be lost with it
        #[arg(long)]
        wait: bool,
    },
    /// Let a host take sessions again
    Undrain { name: Name },
    /// Shut a host out for good. Its sessions stay with it until it is fenced
    Revoke { name: Name },
    /// Say that a host is off for good. Its sessions go back to their newest snapshots
    Fence {
        name: Name,
        /// Give up whatever only this host has, without asking
        #[arg(long)]
        force: bool,
    },
    #[cfg(daemons)]
    #[command(flatten)]
    Local(crate::daemons::HostCommand),
}

impl HostCommand {
    pub async fn run(self, format: Format) -> Result<()> {
        let wanted = if let Self::Show { name: it } = &self { Some(it.to_string()) } else { None };
        match self {
            Self::Ls | Self::Show { .. } => {
                let hosts: Vec<Host> = Client::logged_in()?.all(&["hosts"], &()).await?;
                format.list_or_one(
                    wanted,
                    &hosts,
                    ["NAME", "STATE", "SESSIONS", "CPUS", "MEMORY", "DISK", "VMM", "LABELS"],
                    |host| {
                        let Host { used, capacity, .. } = host;
                        [
                            host.name.clone(),
                            host.status(),
                            host.sessions.to_string(),
                            format!("{}/{}", used.cpus, capacity.cpus),
                            format!("{}/{}", used.memory, capacity.memory),
                            format!("{}/{}", used.disk, capacity.disk),
                            host.vmm.clone(),
                            host.labels.to_string(),
                        ]
                    },
                )
            }
            Self::Drain { name, wait } => {
                let client = Client::logged_in()?;
                client
                    .replace(&["hosts", name.as_str(), "drain"], &Drain { draining: true })
                    .await?;
                if wait { until_empty(&client, &name).await } else { Ok(()) }
            }
            Self::Undrain { name } => {
                Client::logged_in()?
                    .replace(&["hosts", name.as_str(), "drain"], &Drain { draining: false })
                    .await
            }
            Self::Rm { name } => {
                let hosts: Vec<Host> = Client::logged_in()?.all(&["hosts"], &()).await?;
                let is_needed =
                    |host: &Host| !host.draining || host.sessions + host.sole_copies > 0;
                ensure!(
                    !hosts.iter().any(|host| host.name == name.as_str() && is_needed(host)),
                    "run `paddock host drain {name} --wait` first"
                );
                fence(&name, false).await
            }
            Self::Revoke { name } => {
                let client = Client::logged_in()?;
                let request = client.request(Method::POST, &["hosts", name.as_str(), "revoke"]);
                client.send(request).await.map(drop)
            }
            Self::Fence { name, force } => match fence(&name, force).await {
                Err(losses)
                    if refusal_code(&losses) == Some("would_lose_data")
                        && std::io::stdin().is_terminal() =>
                {
                    output::note(&losses.to_string());
                    ensure!(super::confirm(&format!("Fence {name}?"))?, "nothing was changed");
                    fence(&name, true).await
                }
                fenced => fenced,
            },
            Self::Token => {
                let token: ExpiringToken =
                    Client::logged_in()?.post(&["enrolment-tokens"], &()).await?;
                format.show(&token, |ExpiringToken { token, expires_at }| {
                    output::line(token);
                    let until = output::local_time(*expires_at);
                    output::note(&format!(
                        "Set it as `enrolment_token` in host.toml. It works once, until {until}."
                    ));
                })
            }
            #[cfg(daemons)]
            Self::Local(command) => command.run().await,
        }
    }
}

async fn fence(name: &Name, force: bool) -> Result<()> {
    let client = Client::logged_in()?;
    let request = client.request(Method::POST, &["hosts", name.as_str(), "fence"]);
    client.send(request.query(&[("force", force)])).await.map(drop)
}

async fn until_empty(client: &Client, name: &Name) -> Result<()> {
    let mut progress = Progress::start(format!(
        "Draining {name}. Runs finish first, and volumes and their sessions never move"
    ));
    loop {
        let hosts: Vec<Host> = client.all(&["hosts"], &()).await?;
        let host = hosts
            .into_iter()
            .find(|host| host.name == name.as_str())
            .context("it has been fenced")?;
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
