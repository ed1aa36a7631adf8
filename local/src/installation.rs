//! Where an installation is, and what its folder holds.
//!
//! ```text
//! up.toml        the flags that `up` was given, so that they need not be repeated
//! postgres/      a private cluster, reachable only through a socket in this folder
//! server/        the server's keys, and the admin's API key
//! host/          the state of a host on KVM
//! emulated/      the disks of an emulated host
//! logs/          one file for each daemon
//! run/           generated configuration, and a record of each daemon's process
//! ```

use std::{
    fs::{self, File},
    path::PathBuf,
};

use anyhow::{Context, Result, anyhow};
use clap::Args;
use paddock_client::saved;

use crate::{daemon::Daemon, root};

const PACKAGED_SERVER_CONFIG: &str = "/etc/paddock/server.toml";
pub const SERVER_CONFIG: &str = "run/server.toml";

#[derive(Args)]
pub struct Location {
    /// Where the installation is [default: /var/lib/paddock for root, else ~/.local/share/paddock]
    #[arg(long, env = "PADDOCK_DIR", value_name = "FOLDER")]
    dir: Option<PathBuf>,
}

impl Location {
    pub(crate) fn is_explicit(&self) -> bool {
        self.dir.is_some()
    }

    pub(crate) fn folder(&self) -> Result<PathBuf> {
        match &self.dir {
            Some(folder) => Ok(std::path::absolute(folder)?),
            None if root::is_root() => Ok("/var/lib/paddock".into()),
            None => saved::xdg_folder("XDG_DATA_HOME", ".local/share"),
        }
    }

    /// The `server.toml` of this machine's server. The package's file comes first, unless `--dir` is given.
    pub fn server_config(&self) -> Option<PathBuf> {
        let packaged = Some(PathBuf::from(PACKAGED_SERVER_CONFIG));
        let generated = self.folder().ok().map(|folder| folder.join(SERVER_CONFIG));
        let candidates =
            if self.is_explicit() { [generated, packaged] } else { [packaged, generated] };
        // A file in a folder that this user cannot open is kept, so that the error names the cause.
        candidates.into_iter().flatten().find(|file| file.try_exists().unwrap_or(true))
    }
}

/// An installation that no other `up` or `down` is working on.
pub struct Installation {
    pub folder: PathBuf,
    _lock: File,
}

impl Installation {
    pub fn lock(folder: PathBuf) -> Result<Self> {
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

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    pub fn daemon(&self, name: &'static str) -> Daemon {
        Daemon::new(&self.folder, name)
    }
}
