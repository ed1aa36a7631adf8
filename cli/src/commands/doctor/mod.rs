//! `doctor`.

mod acceptance;
pub mod names;
pub mod probe;
mod report;
mod server;

use std::{fs::File, path::PathBuf};

use anyhow::{Context, Result, bail};
use clap::Args;
use paddock_client::{
    api::Client,
    check::{self, Check, Status},
    output::{self, Format, Progress},
};
use paddock_protocol::policy::Rule;
use tokio::signal::ctrl_c;

use self::names::Names;

#[derive(Args)]
pub struct Doctor {
    #[cfg(daemons)]
    #[command(flatten)]
    location: paddock_local::Location,
    /// A web site for the new VM to fetch
    #[arg(long, value_name = "NAME", default_value = "example.com")]
    fetch: Rule,
    /// Do not boot a VM
    #[arg(long)]
    no_vm: bool,
    /// Also try secrets, the audit trail, a pause, a resume, a fork and the limits, and time each
    #[arg(long, conflicts_with = "no_vm")]
    full: bool,
    /// Write the results to this file too, with no key, address or name in them, for a bug report
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
}

impl Doctor {
    pub async fn run(self, format: Format) -> Result<u8> {
        if let Some(file) = &self.report {
            // A wrong path is told before the minutes that the checks take.
            let opened = File::options().create(true).append(true).open(file);
            opened.with_context(|| format!("cannot write {}", file.display()))?;
        }
        let client = Client::logged_in();
        let mut checks = Vec::new();
        #[cfg(daemons)]
        let client =
            client.or_else(|error| paddock_local::packaged_login().map_or(Err(error), Client::new));
        #[cfg(daemons)]
        {
            let is_laptop = client
                .as_ref()
                .is_ok_and(|client| !paddock_trust::tls::is_loopback(&client.login.url));
            checks.extend(paddock_local::checks(&self.location, is_laptop).await?);
        }
        match &client {
            Ok(client) => checks.extend(self.check_installation(client).await?),
            Err(error) => {
                let status = if self.full { Status::Failed } else { Status::Warning };
                checks.push(Check::with_status("login", status, format!("{error:#}")));
            }
        }
        let status = check::show(&checks, format)?;
        if let Some(file) = &self.report {
            report::write(file, client.as_ref().ok(), &self.fetch, &checks).await?;
            output::note(&format!("The report is in {}.", file.display()));
        }
        Ok(status)
    }

    async fn check_installation(&self, client: &Client) -> Result<Vec<Check>> {
        let mut checks = server::check(client).await;
        if check::all_pass(&checks) && !self.no_vm {
            checks.extend(self.check_vms(client).await?);
        }
        Ok(checks)
    }

    async fn check_vms(&self, client: &Client) -> Result<Vec<Check>> {
        let names = Names::random()?;
        let checks = async {
            match self.full {
                true => acceptance::check(client, &names, &self.fetch).await,
                false => {
                    probe::check(client, &names.session, Some(&self.fetch), Status::Failed).await
                }
            }
        };
        tokio::select! {
            checks = checks => return Ok(checks),
            _ = ctrl_c() => {}
        }
        let left =
            format!("interrupted. Sessions and a secret named {}… may be left", names.session);
        tokio::select! {
            deleted = Progress::around("Deleting what was made", names.delete_all(client)) => deleted.context(left)?,
            _ = ctrl_c() => bail!(left),
        }
        bail!("interrupted. What the doctor made is deleted")
    }
}
