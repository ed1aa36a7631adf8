//! A whole installation on this machine, with no configuration: `up` and `down`.
//!
//! ```text
//! up.toml        the flags that `up` was given, so that they need not be repeated
//! postgres/      a private cluster, reachable only through a socket in this folder
//! server/        the server's keys, and the admin's API key
//! host/          the host's state, with KVM
//! emulated/      the emulated host's disk, without
//! logs/          one file for each daemon
//! run/           generated configuration, and which processes are ours
//! ```

mod daemon;
mod emulated;
mod host;
mod images;
mod installed;
mod packages;
mod postgres;
mod root;
mod settings;
mod up;

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
pub use emulated::qemu_with_interrupt_fix;
use paddock_agent_host::{storage::free_space, vm::firecracker::probe};
use paddock_client::{
    check::{Check, Status},
    output, saved,
};
use paddock_protocol::Mebibytes;
use rustix::process::Signal;
pub use up::Up;

use self::{daemon::Daemon, settings::Settings};

/// For the images, and a few sessions.
const NEEDED_SPACE: Mebibytes = Mebibytes::gib(10);
const LARGEST_DEFAULT_STORE: Mebibytes = Mebibytes::gib(100);

const PACKAGED_SERVER_CONFIG: &str = "/etc/paddock/server.toml";
const SERVER_CONFIG: &str = "run/server.toml";

#[derive(Args)]
pub struct Location {
    /// Where the installation is [default: /var/lib/paddock for root, else ~/.local/share/paddock]
    #[arg(long, env = "PADDOCK_DIR", value_name = "FOLDER")]
    dir: Option<PathBuf>,
}

impl Location {
    fn folder(&self) -> Result<PathBuf> {
        match &self.dir {
            Some(folder) => Ok(std::path::absolute(folder)?),
            None if root::is_root() => Ok("/var/lib/paddock".into()),
            None => saved::xdg_folder("XDG_DATA_HOME", ".local/share"),
        }
    }

    /// The `server.toml` of this machine's server. The package's comes first, unless `--dir` is given.
    pub fn server_config(&self) -> Option<PathBuf> {
        let packaged = Some(PathBuf::from(PACKAGED_SERVER_CONFIG));
        let generated = self.folder().ok().map(|folder| folder.join(SERVER_CONFIG));
        let candidates = match self.dir {
            Some(_) => [generated, packaged],
            None => [packaged, generated],
        };
        // A file in a folder that this user cannot open is kept, so that the error names the cause.
        candidates.into_iter().flatten().find(|file| file.try_exists().unwrap_or(true))
    }
}

/// An installation that no other `up` or `down` is working on.
struct Installation {
    folder: PathBuf,
    _lock: File,
}

impl Installation {
    fn open(folder: PathBuf) -> Result<Self> {
        fs::create_dir_all(&folder).with_context(|| {
            format!("cannot create {}. Choose another with --dir", folder.display())
        })?;
        let lock = File::open(&folder)?;
        lock.try_lock().map_err(|_| {
            anyhow!("another `paddock up` or `down` is running. Wait for it to finish")
        })?;
        for private in ["run", "logs", "server"] {
            saved::make_private_folder(&folder.join(private))?;
        }
        Ok(Self { folder, _lock: lock })
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    fn daemon(&self, name: &'static str) -> Daemon {
        Daemon::new(&self.folder, name)
    }
}

pub async fn down(location: &Location) -> Result<()> {
    let folder = location.folder()?;
    if !folder.join("run").exists() {
        output::note(&format!("Nothing is running from {}.", folder.display()));
        return Ok(());
    }
    let installation = Installation::open(folder)?;
    // The rest is stopped even if the host could not be.
    let host = host::stop(&installation).await;
    installation.daemon("server").stop(Signal::TERM, Duration::from_secs(5)).await?;
    postgres::stop(&installation).await?;
    host?;
    output::note(&format!(
        "Paddock has stopped. Its data stays in {}.",
        installation.folder.display()
    ));
    Ok(())
}

/// On a laptop that uses someone else's server, none of this matters.
pub async fn checks(location: &Location, is_laptop: bool) -> Result<Vec<Check>> {
    if location.dir.is_none() && Path::new(paddock_agent_host::config::DEFAULT_FILE).exists() {
        return Ok(installed::checks());
    }
    let folder = location.folder()?;
    if is_laptop && !folder.exists() {
        return Ok(Vec::new());
    }
    let settings = Settings::load(&folder)?;
    let kvm = host::check_kvm(&settings).await;
    let guess =
        if probe::check_machine().is_ok() { settings::Vmm::Kvm } else { settings::Vmm::Emulated };
    let needs = packages::Needs {
        vmm: Some(settings.vmm.unwrap_or(guess)),
        postgres: settings.database_url.is_none() && saved::variable("DATABASE_URL").is_none(),
    };
    let ports = match Daemon::new(&folder, "server").process() {
        Some(_) => Ok("in use by Paddock".to_owned()),
        None => up::check_ports(&settings, None)
            .map(|()| format!("{} and {} are free", settings.port, settings.ssh_port)),
    };
    Ok(vec![
        Check::new(
            "programs",
            Status::Failed,
            packages::check(needs).map(|()| "all are installed".to_owned()),
        ),
        Check::new("kvm", Status::Warning, kvm.context("sessions run in the slow emulated host")),
        Check::new("disk", Status::Warning, check_space(&folder)),
        Check::new("ports", Status::Failed, ports),
    ])
}

/// How much to reserve for the store of a KVM host, when the user has not said.
fn default_store_size(folder: &Path) -> Result<Mebibytes> {
    check_space(folder)?;
    Ok(Mebibytes(free_space(folder)?.0 / 2).min(LARGEST_DEFAULT_STORE))
}

fn check_space(folder: &Path) -> Result<String> {
    let existing = folder.ancestors().find(|path| path.exists()).unwrap_or(folder);
    let free = free_space(existing)?;
    ensure!(
        free >= NEEDED_SPACE,
        "{} has only {free} free. Make room for {NEEDED_SPACE}",
        existing.display()
    );
    Ok(format!("{}G free in {}", free.0 / 1024, existing.display()))
}
