//! The root process on a host. The supervisor may be killed at any moment, and a restart is the
//! recovery.

mod shutdown;
mod start_counter;

use std::{
    fs::{self, File},
    os::unix::fs::DirBuilderExt,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use chrono::Utc;
use futures_util::future::LocalBoxFuture;
use paddock_protocol::{
    Mebibytes, Resources,
    host_link::{Capabilities, HostStatus},
};
use rustix::process::Signal;
use tokio::sync::Notify;

use crate::{
    config::Config,
    egress::EgressHandle,
    images,
    link::{Link, Services},
    network::firewall,
    platform::{
        deadlines::Deadlines,
        files, machine,
        process::{Process, raise_open_file_limit},
    },
    sessions::{Host, RecordStore, Reports, Sessions, Templates},
    spool::Spool,
    storage::{Folder, SnapshotStore, Store, Volumes},
    vm::{Launcher, Vmm, firecracker::cpu_identity},
};

const RECORD: &str = "supervisor-process.json";
const SPOOL: &str = "spool";
/// Agents mostly wait for a model, so CPUs are shared. Memory and disk are not shared.
const SESSIONS_PER_CPU: u32 = 8;

/// Exclusive use of a host's state.
pub struct Supervisor {
    pub config: Config,
    pub store: Store,
    deadlines: Deadlines,
    _lock: File,
}

impl Supervisor {
    pub async fn open(config: Config) -> Result<Self> {
        ensure!(rustix::process::geteuid().is_root(), "a host must run as root. Use sudo");
        let state_dir = &config.state_dir;
        fs::DirBuilder::new().recursive(true).mode(0o700).create(state_dir)?;
        let lock = File::open(state_dir)?;
        lock.try_lock()
            .map_err(|_| anyhow!("a host is already running in {}", state_dir.display()))?;
        Process::record_self(&state_dir.join(RECORD))?;
        // Jails and the egress process must be able to read what is made for them.
        rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
        raise_open_file_limit()?;
        let store = Store::open(state_dir, config.store_size).await?;
        Ok(Self {
            deadlines: Deadlines { factor: config.deadline_factor },
            config,
            store,
            _lock: lock,
        })
    }

    pub fn running(config: &Config) -> Option<Process> {
        Process::adopt(&config.state_dir.join(RECORD))
    }

    /// Ends a supervisor that is running, and takes its place.
    pub async fn take_over(config: Config) -> Result<Self> {
        if let Some(running) = Self::running(&config) {
            running.stop(Signal::TERM, Duration::from_secs(10)).await?;
        }
        Self::open(config).await
    }

    /// Runs for good. `program` is the `paddock` binary, for the egress process.
    ///
    /// The box keeps the host's code in this crate, and so at this crate's level of optimisation.
    pub fn serve(self, vmm: Arc<dyn Vmm>, program: PathBuf) -> LocalBoxFuture<'static, Result<()>> {
        Box::pin(self.run(vmm, program))
    }

    async fn run(self, vmm: Arc<dyn Vmm>, program: PathBuf) -> Result<()> {
        let Self { config, store, deadlines, .. } = &self;
        let link = Link::new(config, *deadlines)?;
        let launcher = Arc::new(self.launcher(vmm).await?);
        images::BASE.import(&config.cache_dir, store).await?;
        let egress = EgressHandle::start(config, program, self.trusted_cas()?, *deadlines).await?;
        let spools = vec![config.state_dir.join(SPOOL), egress.spool()];
        let status = HostStatus {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            vmm: launcher.vmm.describe() + if config.emulated { " (emulated)" } else { "" },
            capacity: self.capacity()?,
            labels: config.labels.clone(),
            built_ins: Vec::new(),
            kind: launcher.vmm.describe() + &cpu_identity()?,
            capabilities: Capabilities::current(),
            machine: format!("Linux {} on {}", machine::kernel(), machine::cpu_model()),
            store: None,
        };
        let host = Host {
            records: RecordStore::new(config.state_dir.join("sessions")),
            store: store.clone(),
            store_usage: Default::default(),
            cache_dir: config.cache_dir.clone(),
            templates: Templates::new(
                store.clone(),
                launcher.clone(),
                egress.clone(),
                config.clone(),
            ),
            snapshots: SnapshotStore(store.clone()),
            volumes: Volumes(store.clone()),
            launcher,
            egress,
            spool: Spool::open(spools[0].clone())?,
            reports: Reports::new(start_counter::advance(&config.state_dir, Utc::now())?),
        };
        let sessions = Sessions::resume(host).await?;
        let services =
            Services { sessions, status, spools: spools.into(), marks_wanted: Notify::new() };
        match link.stay_connected(services).await {}
    }

    /// Pauses every session and undoes the host's set-up. The sessions resume at the next start.
    pub async fn stop(self, vmm: Arc<dyn Vmm>) -> Result<()> {
        let launcher = self.launcher(vmm).await?;
        let folders = folders(self.store.sessions())?;
        let spool = Spool::open(self.config.state_dir.join(SPOOL))?;
        let snapshots = SnapshotStore(self.store.clone());
        shutdown::save_all(&launcher, &snapshots, &spool, &folders).await?;
        EgressHandle::stop(&self.config.state_dir).await?;
        firewall::remove_egress_guard().await?;
        self.store.close().await
    }

    /// Also throws away what the last supervisor was building, and its spares.
    async fn launcher(&self, vmm: Arc<dyn Vmm>) -> Result<Launcher> {
        let sessions = folders(self.store.sessions())?;
        let launcher = Launcher::new(
            vmm,
            self.store.clone(),
            self.deadlines,
            self.config.first_uid + 1,
            &sessions,
        );
        for leftover in [folders(self.store.builds())?, folders(self.store.spares())?].concat() {
            launcher.clear(&leftover).await?;
            files::remove_folder(&leftover.0).await?;
        }
        Ok(launcher)
    }

    fn capacity(&self) -> Result<Resources> {
        let set = &self.config.capacity;
        let memory = machine::memory().0;
        let cpus = std::thread::available_parallelism()?.get() as u32;
        let disk = self.store.size()?.0;
        Ok(Resources {
            cpus: set.cpus.unwrap_or(cpus * SESSIONS_PER_CPU),
            // The rest is for the host itself, and in the store for caches and for the next snapshot.
            memory: set.memory.unwrap_or(Mebibytes(memory.saturating_sub(512 + memory / 16))),
            disk: set.disk.unwrap_or(Mebibytes(disk.saturating_sub(1024 + disk / 8))),
        })
    }

    fn trusted_cas(&self) -> Result<String> {
        let read = |path: &PathBuf| {
            let text = paddock_text::encoding::decode(&fs::read(path)?).unwrap_or_default();
            // The whole file goes into every guest.
            ensure!(!text.contains("PRIVATE KEY"), "it holds a private key");
            ensure!(text.contains("-----BEGIN CERTIFICATE-----"), "it holds no PEM certificate");
            Ok(format!("{}\n", text.trim()))
        };
        let paths = self.config.trusted_cas.iter();
        paths
            .map(|path| read(path).with_context(|| format!("cannot trust {}", path.display())))
            .collect()
    }
}

fn folders(parent: PathBuf) -> Result<Vec<Folder>> {
    Ok(files::list(&parent)?.into_iter().filter(|path| path.is_dir()).map(Folder).collect())
}
