//! `up`. Every step looks before it acts, so running it again repairs what is missing and restarts
//! only what has changed.

use std::{
    fs,
    net::{IpAddr, SocketAddr, TcpListener},
    path::PathBuf,
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use ipnet::IpNet;
use paddock_client::{
    api::Client,
    error::problem_code,
    output::{self, Progress},
    saved::{self, Login},
    ssh::Gateway,
};
use paddock_protocol::{
    Mebibytes,
    api::{CreateSession, ProblemCode, Session, SessionState, User},
};
use paddock_server::config::{Config, PreviewUrl};
use rustix::process::Signal;

use super::{
    Installation, Location, default_store_size, host,
    packages::{self, Needs},
    postgres,
    settings::{Settings, Vmm},
};

const DEMO: &str = "demo";
const DEMO_COMMAND: &str =
    r#"echo "Hello from $(hostname), a Firecracker VM running Linux $(uname -r)""#;

#[derive(Args)]
#[command(
    after_help = "Settings are remembered in up.toml. DATABASE_URL replaces the private Postgres."
)]
pub struct Up {
    #[command(flatten)]
    location: Location,
    /// Use 0.0.0.0 to be reachable from other machines [default: 127.0.0.1]
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<IpAddr>,
    /// The API's port [default: 7420]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    port: Option<u16>,
    /// The SSH gateway's port [default: 2222]
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    ssh_port: Option<u16>,
    /// [default: kvm, if a probe VM boots]
    #[arg(long)]
    vmm: Option<Vmm>,
    /// Let allowed names lead to these private addresses, such as 10.1.0.0/16
    #[arg(long, value_name = "RANGE")]
    permit_range: Vec<IpNet>,
    /// Let nothing lead to these addresses
    #[arg(long, value_name = "RANGE")]
    forbid_range: Vec<IpNet>,
    /// Send sessions' traffic through a corporate proxy, such as http://proxy.example.com:3128
    #[arg(long, value_name = "URL")]
    egress_proxy: Option<url::Url>,
    /// Serve previews of sessions' ports, such as at 'https://*.preview.example.com:7420'
    #[arg(long, value_name = "URL")]
    preview_url: Option<PreviewUrl>,
    /// Remove events and recordings after this many days [default: never]
    #[arg(long, value_name = "DAYS")]
    audit_retention_days: Option<std::num::NonZeroU32>,
    /// Where browsers reach the server, such as https://paddock.example.com:7420
    #[arg(long, value_name = "URL")]
    public_url: Option<url::Url>,
    /// Room for sessions' disks. Read when the store is first made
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
        let installation = Installation::open(self.location.folder()?)?;
        let before = Settings::load(&installation.folder)?;
        let mut settings = self.applied_to(before.clone())?;
        if !self.prepare_only {
            // Before the slow steps, and before a server that works is stopped.
            let is_running = installation.daemon("server").process().is_some();
            check_ports(&settings, is_running.then_some(&before))?;
        }
        let provide = async |vmm| {
            let needs = Needs { vmm, postgres: settings.database_url.is_none() };
            if self.no_install { packages::check(needs) } else { packages::install(needs).await }
        };
        let prepared = match self.no_host {
            true => provide(None).await.map(|()| None)?,
            false => Some(host::prepare(&settings, self.with_dev, provide).await?),
        };
        if self.prepare_only {
            return Ok(());
        }
        settings.vmm = prepared.as_ref().map(|prepared| prepared.vmm).or(settings.vmm);
        if settings.vmm == Some(Vmm::Kvm) && settings.store_size.is_none() {
            settings.store_size = Some(default_store_size(&installation.folder)?);
        }

        let client = start_server(&installation, &settings).await?;
        // Only now, so that a setting that does not work is not remembered.
        settings.save(&installation.folder)?;
        client.login.save_keeping_other()?;
        let gateway = Gateway::prepare(&client, None).await?;
        let alias = gateway.install_anywhere()?;
        let with_demo = prepared.is_some() && !self.no_demo;
        if let Some(prepared) = prepared {
            host::start(&installation, &settings, &prepared, &client).await?;
        }
        if with_demo {
            run_demo(&client, &gateway, &settings.host_name()).await?;
        }
        explain(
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
            forbid_ranges: ranges(&self.forbid_range, saved.forbid_ranges),
            preview_url: self.preview_url.clone().or(saved.preview_url),
            audit_retention_days: self.audit_retention_days.or(saved.audit_retention_days),
            public_url: self.public_url.clone().or(saved.public_url),
            oidc: saved.oidc,
            s3: saved.s3,
            archive_after_seconds: saved.archive_after_seconds,
            egress_proxy: self.egress_proxy.clone().or(saved.egress_proxy),
            store_size: self.store_size.or(saved.store_size),
            firecracker_dir: own_firecracker.or(saved.firecracker_dir),
            database_url: saved::variable("DATABASE_URL").or(saved.database_url),
            id: saved.id,
        })
    }
}

/// `ours` are the settings of our own server, if it is running and holds its ports.
pub fn check_ports(settings: &Settings, ours: Option<&Settings>) -> Result<()> {
    ensure!(settings.port != settings.ssh_port, "--port and --ssh-port are the same. Choose two");
    for (port, flag) in [(settings.port, "--port"), (settings.ssh_port, "--ssh-port")] {
        // Where the port is our own server's, only the address is in doubt.
        let is_ours = ours.is_some_and(|ours| ours.port == port || ours.ssh_port == port);
        let address = SocketAddr::new(settings.listen, port);
        if let Err(error) = TcpListener::bind((settings.listen, if is_ours { 0 } else { port })) {
            let remedy = match error.kind() {
                std::io::ErrorKind::AddrNotAvailable => {
                    "Give --listen one of this machine's addresses".to_owned()
                }
                _ => format!(
                    "Stop what is using it, or choose another with `paddock up {flag} PORT`"
                ),
            };
            anyhow::bail!("cannot listen on {address}: {error}. {remedy}");
        }
    }
    Ok(())
}

/// Returns a client that is logged in as the admin.
async fn start_server(installation: &Installation, settings: &Settings) -> Result<Client> {
    let file = installation.path(super::SERVER_CONFIG);
    let config = Config {
        listen: SocketAddr::new(settings.listen, settings.port),
        ssh_listen: SocketAddr::new(settings.listen, settings.ssh_port),
        database_url: Some(match &settings.database_url {
            Some(url) => url.clone(),
            None => postgres::start(installation).await?,
        }),
        state_dir: installation.path("server"),
        defaults: settings.session_size(),
        preview_url: settings.preview_url.clone(),
        public_url: settings.public_url.clone(),
        oidc: settings.oidc.clone(),
        s3: settings.s3.clone(),
        archive_after_seconds: settings.archive_after_seconds,
        audit_retention_days: settings.audit_retention_days,
        permit_ranges: settings.permit_ranges.clone(),
        file: Some(file.clone()),
    };
    let text = toml::to_string(&config)?;
    // Written first, since the commands that a refusal suggests read it.
    saved::write_private(&file, &text)?;
    let fingerprint = paddock_server::tls_fingerprint(&config).await?;
    let scheme = if settings.api().ip().is_loopback() { "http" } else { "https" };
    let url: url::Url = format!("{scheme}://{}", settings.api()).parse()?;
    let connect =
        |token| Client::new(Login { url: url.clone(), token, fingerprint: Some(fingerprint) });
    let token_file = installation.path("server/admin.token");
    let client = connect(fs::read_to_string(&token_file).unwrap_or_default().trim().to_owned())?;

    let mut daemon = installation.daemon("server");
    if daemon.process().is_none() || !daemon.is_current(&text)? {
        let progress = Progress::start("Starting the server");
        // Before the stop, so that a backup which fails leaves the older server running.
        let backup = paddock_server::back_up_if_outdated(&config).await?;
        daemon.stop(Signal::TERM, Duration::from_secs(5)).await?;
        if let Some(backup) = backup {
            output::note(&format!("The database before this upgrade is in {}", backup.display()));
            paddock_server::migrate_without_backup(&config).await?;
        }
        daemon
            .start(Command::new(std::env::current_exe()?).args(["serve", "--config"]).arg(file))?;
        let answers = async || client.get::<serde_json::Value>(&["openapi.json"]).await.is_ok();
        daemon.wait_until(Duration::from_secs(120), answers).await?;
        daemon.mark_current(&text)?;
        progress.done();
    }
    match client.get::<User>(&["me"]).await {
        Err(error) if problem_code(&error) == Some(ProblemCode::Unauthenticated) => {
            let token = paddock_server::admin_token(&config).await?;
            saved::write_private(&token_file, &token)?;
            connect(token)
        }
        user => user.map(|_| client),
    }
}

async fn run_demo(client: &Client, gateway: &Gateway, host: &str) -> Result<()> {
    let name = format!("{DEMO}.default");
    let existing = match client.get::<Session>(&["sessions", &name]).await {
        Err(error) if problem_code(&error) == Some(ProblemCode::NotFound) => None,
        found => Some(found?)
            .filter(|demo| !matches!(demo.state, SessionState::Deleting | SessionState::Deleted)),
    };
    if let Some(demo) = existing.as_ref().filter(|demo| demo.host != host && !demo.host_online) {
        output::note(&format!(
            "{DEMO} is on the host {}, which is offline. `paddock rm {DEMO}` frees the name.",
            demo.host
        ));
        return Ok(());
    }
    if existing.as_ref().is_some_and(|demo| demo.state == SessionState::Stopped) {
        output::note(&format!("{DEMO} is stopped. `paddock start {DEMO}` boots it."));
        return Ok(());
    }
    if existing.is_none() {
        let request = CreateSession {
            name: Some(DEMO.parse()?),
            team: Some("default".parse()?),
            ..Default::default()
        };
        client.create_session(&request).await?;
    }
    let mut ssh = gateway.ssh(&name);
    ssh.arg(DEMO_COMMAND).stdin(Stdio::null());
    let title = format!("Running a command over SSH in {DEMO}");
    let run = async {
        let run = tokio::process::Command::from(ssh).output().await.context("cannot run ssh")?;
        ensure!(
            run.status.success(),
            "ssh failed: {}",
            String::from_utf8_lossy(&run.stderr).trim()
        );
        Ok(run.stdout)
    };
    String::from_utf8_lossy(&Progress::around(title, run).await?).lines().for_each(output::line);
    Ok(())
}

fn explain(settings: &Settings, login: &Login, demo_alias: Option<&str>, dashboard: &url::Url) {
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
