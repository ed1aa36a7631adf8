//! `up`. Every step looks before it acts, so running `up` again repairs what is missing and
//! restarts only what has changed.

use std::{net::IpAddr, path::PathBuf};

use anyhow::Result;
use clap::Args;
use ipnet::IpNet;
use paddock_client::{
    output,
    saved::{self, Login},
    ssh::Gateway,
};
use paddock_protocol::Mebibytes;
use paddock_server::config::PreviewUrl;

use crate::{
    demo::{self, DEMO},
    disk_space::default_store_size,
    host,
    installation::{Installation, Location},
    packages::{self, Needs},
    ports,
    prepare::prepare,
    server,
    settings::{Settings, Vmm},
};

#[derive(Args)]
#[command(
    after_help = "Settings are remembered in up.toml. DATABASE_URL replaces the private Postgres."
)]
pub struct Up {
    #[command(flatten)]
    location: Location,
    /// Use 0.0.0.0 to be reachable from other machines, or :: for IPv6 too [default: 127.0.0.1]
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<IpAddr>,
    /// The API's port [default: 7420]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    port: Option<u16>,
    /// The SSH gateway's port [default: 2222]
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    ssh_port: Option<u16>,
    /// What runs the VMs [default: kvm, if a probe VM boots]
    #[arg(long)]
    vmm: Option<Vmm>,
    /// Let allowed names lead to these private addresses, such as 10.1.0.0/16
    #[arg(long, value_name = "RANGE")]
    permit_range: Vec<IpNet>,
    /// Let nothing lead to these addresses
    #[arg(long, value_name = "RANGE")]
    forbid_range: Vec<IpNet>,
    /// Give sessions addresses of this range for names, if their programs refuse the default [default: 198.18.0.0/15]
    #[arg(long, value_name = "RANGE")]
    name_range: Option<paddock_agent_host::config::NameRange>,
    /// Send sessions' traffic through a corporate proxy, such as http://proxy.example.com:3128
    #[arg(long, value_name = "URL")]
    egress_proxy: Option<url::Url>,
    /// Serve previews of sessions' ports, such as at 'https://*.preview.example.com:7420'
    #[arg(long, value_name = "URL")]
    preview_url: Option<PreviewUrl>,
    /// Remove events and recordings after this many days [default: never]
    #[arg(long, value_name = "DAYS")]
    audit_retention_days: Option<std::num::NonZeroU32>,
    /// Purge runs whose sessions are deleted, this many days after they ended [default: never]
    #[arg(long, value_name = "DAYS")]
    run_retention_days: Option<std::num::NonZeroU32>,
    /// Delete sessions that have been paused or stopped for this many days [default: never]
    #[arg(long, value_name = "DAYS")]
    session_retention_days: Option<std::num::NonZeroU32>,
    /// Delete snapshots this many days after they were taken [default: never]
    #[arg(long, value_name = "DAYS")]
    snapshot_retention_days: Option<std::num::NonZeroU32>,
    /// Where browsers reach the server, such as https://paddock.example.com:7420
    #[arg(long, value_name = "URL")]
    public_url: Option<url::Url>,
    /// Room for sessions' disks. A larger size grows the store [default: half of the free disk]
    #[arg(long, value_name = "SIZE")]
    store_size: Option<Mebibytes>,
    /// A folder with your own `firecracker` and `jailer`
    #[arg(long, value_name = "FOLDER")]
    firecracker_dir: Option<PathBuf>,
    /// Build the `dev` template now. The emulated host cannot do that when it is first needed
    #[arg(long)]
    with_dev: bool,
    /// Name missing packages instead of installing them
    #[arg(long)]
    no_install: bool,
    /// Do not create the session `demo`
    #[arg(long)]
    no_demo: bool,
    /// Start only the server
    #[arg(long)]
    no_host: bool,
    /// Install and build what is needed, and start nothing
    #[arg(long)]
    prepare_only: bool,
}

impl Up {
    pub async fn run(self) -> Result<()> {
        let installation = Installation::lock(self.location.folder()?)?;
        let before = Settings::load(&installation.folder)?;
        let mut settings = self.applied_to(before.clone())?;
        if !self.prepare_only {
            // The ports are checked before the slow steps, and before a server that works is stopped.
            let is_running = installation.daemon("server").process().is_some();
            ports::check(&settings, is_running.then_some(&before))?;
        }
        let ensure_packages = async |vmm| {
            let needs = Needs { vmm, postgres: settings.database_url.is_none() };
            if self.no_install { packages::check(needs) } else { packages::install(needs).await }
        };
        let prepared = match self.no_host {
            true => ensure_packages(None).await.map(|()| None)?,
            false => Some(prepare(&settings, self.with_dev, ensure_packages).await?),
        };
        if self.prepare_only {
            return Ok(());
        }
        settings.vmm = prepared.as_ref().map(|prepared| prepared.vmm).or(settings.vmm);
        if settings.vmm == Some(Vmm::Kvm) && settings.store_size.is_none() {
            settings.store_size = Some(default_store_size(&installation.folder)?);
        }

        let client = server::start(&installation, &settings).await?;
        // The settings are saved only now, so that a setting that does not work is not remembered.
        settings.save(&installation.folder)?;
        client.login.save_keeping_other()?;
        let gateway = Gateway::prepare(&client, None).await?;
        let alias = gateway.install_anywhere()?;
        let with_demo = prepared.is_some() && !self.no_demo;
        if let Some(prepared) = prepared {
            host::start(&installation, &settings, &prepared, &client).await?;
        }
        if with_demo {
            demo::run(&client, &gateway, &settings.host_name()).await?;
        }
        print_summary(
            &settings,
            &client.login,
            with_demo.then_some(alias),
            &client.sign_in_link().await?,
        );
        Ok(())
    }

    fn applied_to(&self, saved: Settings) -> Result<Settings> {
        let ranges =
            |given: &Vec<IpNet>, saved| if given.is_empty() { saved } else { given.clone() };
        let own_firecracker = self.firecracker_dir.as_ref().map(std::path::absolute).transpose()?;
        Ok(Settings {
            listen: self.listen.unwrap_or(saved.listen),
            port: self.port.unwrap_or(saved.port),
            ssh_port: self.ssh_port.unwrap_or(saved.ssh_port),
            vmm: self.vmm.or(saved.vmm),
            permit_ranges: ranges(&self.permit_range, saved.permit_ranges),
            team_ranges: saved.team_ranges,
            forbid_ranges: ranges(&self.forbid_range, saved.forbid_ranges),
            name_range: self.name_range.or(saved.name_range),
            preview_url: self.preview_url.clone().or(saved.preview_url),
            audit_retention_days: self.audit_retention_days.or(saved.audit_retention_days),
            run_retention_days: self.run_retention_days.or(saved.run_retention_days),
            session_retention_days: self.session_retention_days.or(saved.session_retention_days),
            snapshot_retention_days: self.snapshot_retention_days.or(saved.snapshot_retention_days),
            public_url: self.public_url.clone().or(saved.public_url),
            oidc: saved.oidc,
            s3: saved.s3,
            archive_after_seconds: saved.archive_after_seconds,
            audit_quota: saved.audit_quota,
            egress_proxy: self.egress_proxy.clone().or(saved.egress_proxy),
            store_size: self.store_size.or(saved.store_size),
            firecracker_dir: own_firecracker.or(saved.firecracker_dir),
            database_url: saved::variable("DATABASE_URL").or(saved.database_url),
            id: saved.id,
        })
    }
}

fn print_summary(
    settings: &Settings,
    login: &Login,
    demo_alias: Option<&str>,
    dashboard: &url::Url,
) {
    let row = |command: &str, purpose: &str| [format!("  {command}"), purpose.to_owned()];
    let mut rows = Vec::new();
    if let Some(alias) = demo_alias {
        rows.push(row(
            &format!("ssh {DEMO}@{alias}"),
            "a shell in the VM, which can reach nothing",
        ));
        rows.push(row(&format!("paddock audit {DEMO}"), "what it did"));
    }
    rows.push(row("paddock create web --allow example.com", "a VM that can reach one site"));
    rows.push(row("paddock down", "stop, keeping the data"));
    output::line("");
    output::line(&format!("Paddock is up at {}, and you are logged in as admin.", login.url));
    output::line("");
    output::table(rows);
    output::line("");
    output::line("The dashboard, by a link that works once (`paddock dashboard` makes another):");
    output::line(&format!("  {dashboard}"));
    if let Some(fingerprint) = login.fingerprint.filter(|_| !settings.listen.is_loopback()) {
        let address = match settings.listen.is_unspecified() {
            true => format!("THIS-MACHINE:{}", settings.port),
            false => settings.api().to_string(),
        };
        output::line("");
        output::line("From another machine, with a key from `paddock token create laptop`:");
        output::line(&format!("  paddock login https://{address} --fingerprint {fingerprint}"));
    }
}
