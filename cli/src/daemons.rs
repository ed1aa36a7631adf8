//! `serve`, `backup`, and the `host` commands that act on this machine.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use clap::{Args, Subcommand, ValueEnum};
use paddock_agent_host::{
    config::{Config, DEFAULT_CACHE_DIR, DEFAULT_FILE},
    images::{self, firecracker},
    supervisor::Supervisor,
    vm::firecracker::{Firecracker, probe},
};
use paddock_client::{
    check,
    output::{self, Format, Progress},
    saved,
};
use paddock_flags::values::parse_duration;
use paddock_local::{Location, Preflight};
use paddock_server::{BackupContents, config::Config as ServerConfig};
use paddock_telemetry::logging;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing_subscriber::util::SubscriberInitExt;

#[derive(Args)]
pub struct Serve {
    /// Without a file, a server has the default settings. The flags that exit then act on
    /// DATABASE_URL, or else on this machine's server
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    location: Location,
    /// Print a new API key for the user `admin`, creating that user if need be, and exit
    #[arg(long)]
    admin_token: bool,
    /// Make the keys if the database is new, print the certificate's fingerprint, and exit
    #[arg(long)]
    fingerprint: bool,
    /// Make a new key in place of a key that is lost for good, such as audit.key, and exit
    #[arg(long, value_name = "NAME")]
    new_key: Vec<String>,
    /// Bring the database up to date without the backup that comes first, and exit
    #[arg(long)]
    migrate_without_backup: bool,
    /// Print the API's OpenAPI description, and exit
    #[arg(long)]
    openapi: bool,
}

impl Serve {
    pub async fn run(self) -> Result<()> {
        if self.openapi {
            paddock_server::openapi().to_pretty_json()?.lines().for_each(output::json_line);
            return Ok(());
        }
        let config = self.load_config()?;
        if !self.new_key.is_empty() {
            let replace = |name: &String| paddock_server::replace_lost_key(&config, name);
            return self.new_key.iter().try_for_each(replace);
        }
        if self.migrate_without_backup {
            return paddock_server::migrate_without_backup(&config).await;
        }
        if self.fingerprint {
            output::line(&paddock_server::tls_fingerprint(&config).await?.to_string());
            return Ok(());
        }
        if self.admin_token {
            output::line(&paddock_server::admin_token(&config).await?);
            return Ok(());
        }
        logging::subscriber(Some("paddock-server"), "info")?.init();
        let hard_limit = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: hard_limit, maximum: hard_limit })?;
        paddock_server::serve(config).await
    }

    fn load_config(&self) -> Result<ServerConfig> {
        let is_maintenance = self.admin_token
            || self.fingerprint
            || self.migrate_without_backup
            || !self.new_key.is_empty();
        let file = match &self.config {
            Some(file) => Some(file.clone()),
            None if is_maintenance && saved::variable("DATABASE_URL").is_none() => {
                self.location.server_config()
            }
            None => None,
        };
        file.map_or_else(|| Ok(ServerConfig::default()), |file| ServerConfig::load(&file))
    }
}

#[derive(Subcommand)]
pub enum BackupCommand {
    /// Write the database, the keys and the object store to one file. The server may be running
    Create {
        #[command(flatten)]
        args: BackupArgs,
        /// Leave the object store out, such as a bucket that has backups of its own
        #[arg(long)]
        without_objects: bool,
    },
    /// Put a backup into an empty database, with the servers stopped
    Restore(BackupArgs),
}

#[derive(Args)]
pub struct BackupArgs {
    /// The backup's file
    file: PathBuf,
    /// The server's settings [default: /etc/paddock/server.toml, or else those from `paddock up`]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    location: Location,
}

impl BackupArgs {
    fn load_config(&self) -> Result<ServerConfig> {
        let file = self.config.clone().or_else(|| self.location.server_config());
        ServerConfig::load(
            &file.context(
                "found no server.toml, in /etc/paddock or from `paddock up`. Give --config",
            )?,
        )
    }
}

impl BackupCommand {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::Create { args, without_objects } => {
                let contents = if without_objects {
                    BackupContents::WithoutObjects
                } else {
                    BackupContents::Everything
                };
                let progress = Progress::spinner("Writing the backup");
                paddock_server::create_backup(&args.load_config()?, &args.file, contents)
                    .await
                    .with_context(|| format!("cannot write {}", args.file.display()))?;
                let size = paddock_text::rounded_size(args.file.metadata()?.len());
                progress.done();
                output::note(&format!(
                    "The backup takes {size}. It holds the keys, so guard it as you would the secrets."
                ));
                Ok(())
            }
            Self::Restore(args) => {
                let progress = Progress::spinner("Restoring the backup");
                let admin_key = paddock_server::restore_backup(&args.load_config()?, &args.file)
                    .await
                    .with_context(|| format!("cannot restore {}", args.file.display()))?;
                progress.done();
                output::line(&admin_key);
                output::note(
                    "That is a new API key for admin. The restored keys are suspended. Start the servers, log in with this key, and run `paddock adopt`.",
                );
                Ok(())
            }
        }
    }
}

#[derive(Subcommand)]
pub enum HostCommand {
    /// Run this machine as a host. Ending the process leaves sessions running
    Serve {
        #[command(flatten)]
        file: HostFile,
        /// Take over from a host that is running
        #[arg(long)]
        replace: bool,
    },
    /// Succeed if this machine's host is running
    Status(HostFile),
    /// End this machine's host and pause its sessions until it starts again
    Stop(HostFile),
    /// Build or fetch what VMs are made from, ahead of `host serve`
    Prepare {
        /// What to build or fetch
        #[arg(required = true)]
        parts: Vec<Part>,
        /// Build the images again, from Debian's packages of today. Sessions that exist are not touched
        #[arg(long)]
        refresh: bool,
        /// Keep the results in this folder
        #[arg(long, value_name = "FOLDER", default_value = DEFAULT_CACHE_DIR)]
        cache_dir: PathBuf,
    },
    /// Say whether this machine can be a host, and how to mend what is wrong. It changes nothing
    Check(Preflight),
    /// Boot a VM, to learn whether KVM really works here
    Probe {
        /// A folder with your own `firecracker`
        #[arg(long, value_name = "FOLDER")]
        firecracker_dir: Option<PathBuf>,
        /// Give the VM this long to boot
        #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = parse_duration)]
        timeout: Duration,
    },
    /// The process that `host serve` starts to carry guests' traffic
    #[command(hide = true)]
    Egress { state_dir: PathBuf },
}

#[derive(Args)]
pub struct HostFile {
    /// The host's settings file
    #[arg(long, value_name = "FILE", default_value = DEFAULT_FILE)]
    config: PathBuf,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Part {
    /// The kernel, its modules and auditd
    Toolbox,
    /// The `base` template
    Base,
    /// The `dev` template
    Dev,
    /// The official release of Firecracker
    Firecracker,
    /// An older Firecracker from a package registry, for the emulated host only
    FallbackFirecracker,
}

impl HostCommand {
    pub async fn run(self, format: Format) -> Result<u8> {
        logging::subscriber(Some("paddock-host"), "info")?.init();
        let done = match self {
            Self::Check(preflight) => return check::show(&preflight.checks().await, format),
            Self::Serve { file, replace } => {
                let config = Config::load(&file.config)?;
                probe::check_machine()?;
                let supervisor = match replace {
                    true => Supervisor::take_over(config).await?,
                    false => Supervisor::open(config).await?,
                };
                let vmm = Firecracker::new(&supervisor.config, &supervisor.store).await?;
                supervisor.serve(Arc::new(vmm), std::env::current_exe()?).await
            }
            Self::Status(file) => {
                let running = Supervisor::running(&Config::load(&file.config)?);
                let process = running
                    .context("the host is not running. Start it with `paddock host serve`")?;
                output::line(&format!("running as process {}", process.pid()));
                Ok(())
            }
            Self::Stop(file) => {
                let supervisor = Supervisor::take_over(Config::load(&file.config)?).await?;
                let vmm = Firecracker::new(&supervisor.config, &supervisor.store).await?;
                supervisor.stop(Arc::new(vmm)).await
            }
            Self::Prepare { parts, refresh, cache_dir } => {
                let cache = std::path::absolute(cache_dir)?;
                let build = async |recipe: images::Recipe| match refresh {
                    true => recipe.refresh(&cache).await,
                    false => recipe.build(&cache).await,
                };
                for part in parts {
                    let progress =
                        Progress::spinner("Building or fetching, which can take minutes");
                    let folder = match part {
                        Part::Toolbox => build(images::TOOLBOX).await,
                        Part::Base => build(images::BASE).await,
                        Part::Dev => build(images::DEV).await,
                        Part::Firecracker => firecracker::official(&cache).await,
                        Part::FallbackFirecracker => firecracker::fallback(&cache).await,
                    };
                    drop(progress);
                    output::line(&folder?.to_string_lossy());
                }
                images::remove_unused(&cache).await
            }
            Self::Probe { firecracker_dir, timeout } => {
                probe::check_machine()?;
                let cache = Path::new(DEFAULT_CACHE_DIR);
                let binaries = match firecracker_dir {
                    Some(own) => own,
                    None => firecracker::official(cache).await?,
                };
                probe::boot(&binaries, &images::TOOLBOX.build(cache).await?, timeout).await?;
                output::line("a probe VM booted");
                Ok(())
            }
            Self::Egress { state_dir } => egress(&state_dir),
        };
        done.map(|()| 0)
    }
}

pub fn egress(state_dir: &Path) -> Result<()> {
    logging::subscriber(None, "info")?.init();
    paddock_agent_host::egress::main(state_dir)
}
