//! Firecracker, under its jailer.
//!
//! Every jail holds the same names, as hard links into the store. A snapshot records its devices'
//! paths, and so restores in any jail, and VMs from one snapshot share its page cache.

mod api;
mod binaries;
mod cgroups;
pub mod probe;

use std::{
    fs,
    os::unix::fs::{chown, fchown},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use firecracker_rs_sdk::{
    jailer::JailerOption,
    models::{
        ActionType, BackendType, BootSource, InstanceActionInfo, MachineConfiguration,
        MemoryBackend, SnapshotCreateParams, SnapshotLoadParams, SnapshotType, VM_STATE_PAUSED,
        VM_STATE_RESUMED, Vsock,
    },
};
use paddock_protocol::{DiskRate, Mebibytes, guest::VSOCK_PORT};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
};

pub(crate) use self::binaries::drop_foreign_binaries;
use self::{
    api::{Api, Drive, NetworkInterface},
    binaries::{import_binaries, is_supported, version},
};
use super::vmm::{Allocation, Launch, Vmm};
use crate::{
    config::{Config, Limits},
    images::{self, initramfs, short_hash},
    network::TAP,
    platform::{files, jail::connect_in_jail, records},
    storage::{Folder, Snapshot, Store, link_files, reflink},
};

const KERNEL_ARGUMENTS: &str = "console=ttyS0 quiet loglevel=3 reboot=k panic=-1 pci=off \
     net.ifnames=0 i8042.noaux i8042.nomux i8042.dumbkbd audit=1 audit_backlog_limit=8192";
/// What Firecracker and its page cache may use beyond the guest's memory.
const MEMORY_OVERHEAD: Mebibytes = Mebibytes(128);

const MADE_WITH: &str = "made-with.json";

#[derive(Serialize, Deserialize)]
struct MadeWith {
    cpu: String,
    version: String,
}

pub struct Firecracker {
    binaries: PathBuf,
    version: String,
    toolbox: PathBuf,
    agent: PathBuf,
    /// Written into each jail that boots, so that a host with a full store still starts.
    initramfs: Vec<u8>,
    cpu: String,
    allows_diffs: bool,
    limits: Limits,
    snapshot_key: String,
}

impl Firecracker {
    pub async fn new(config: &Config, store: &Store) -> Result<Self> {
        cgroups::check_controllers()?;
        let binaries = match &config.firecracker_dir {
            Some(folder) => std::path::absolute(folder)?,
            None => images::firecracker::official(&config.cache_dir).await?,
        };
        let version = version(&binaries).await?;
        let binaries = import_binaries(&binaries, store)?;

        ensure!(
            config.emulated || is_supported(&version),
            "Firecracker {version} is out of support. Remove `firecracker_dir` to use {}",
            images::firecracker::VERSION
        );
        let toolbox = images::TOOLBOX.import(&config.cache_dir, store).await?;
        let agent = initramfs::installed_agent()?;
        let archive = initramfs::for_guests(&agent, &toolbox)?;
        let cpu = cpu_identity()?;
        let kernel = rustix::system::uname().release().to_owned();
        let images = format!("{} {}", toolbox.display(), short_hash(&archive));
        let snapshot_key =
            format!("{} {images} {KERNEL_ARGUMENTS} {cpu} {kernel:?}", binaries.display());
        let allows_diffs = config.diff_snapshots;
        let limits = config.limits;
        Ok(Self {
            binaries,
            version,
            toolbox,
            agent,
            initramfs: archive,
            cpu,
            allows_diffs,
            limits,
            snapshot_key,
        })
    }

    /// Gathers what the VM runs with, and starts its record of changed memory. A snapshot brings
    /// its own programs and toolbox, and so outlasts an upgrade of either.
    fn gather_kit(&self, Launch { folder, size, snapshot, .. }: &Launch<'_>) -> Result<()> {
        let kit = kit(folder);
        let Some(snapshot) = snapshot else {
            link_files(&self.binaries, &kit)?;
            fs::hard_link(self.toolbox.join("toolbox.ext4"), kit.join("toolbox"))?;
            let made_with = MadeWith { cpu: self.cpu.clone(), version: self.version.clone() };
            records::save(&kit.join(MADE_WITH), &made_with)?;
            // Memory that has never been touched is all zeros.
            return Ok(fs::write(base(folder), "")?);
        };
        link_files(&snapshot.kit(), &kit)?;
        ensure!(made_with(folder)?.cpu == self.cpu, "it was made on another kind of CPU");
        ensure!(
            kit.join("jailer").exists(),
            "this host has never had Firecracker {}",
            made_with(folder)?.version
        );
        let length = fs::metadata(snapshot.memory()).map_or(0, |file| file.len());
        ensure!(length == size.memory.bytes(), "its memory file is damaged");
        Ok(fs::hard_link(snapshot.memory(), base(folder))?)
    }

    async fn boot(&self, api: &Api, Launch { folder, size, .. }: &Launch<'_>) -> Result<()> {
        let machine = MachineConfiguration {
            vcpu_count: size.cpus as isize,
            mem_size_mib: size.memory.0 as isize,
            track_dirty_pages: Some(true),
            cpu_template: None,
            smt: None,
            huge_pages: None,
        };
        api.put("/machine-config", &machine).await?;
        let kernel = BootSource {
            kernel_image_path: "vmlinux".into(),
            initrd_path: Some("initramfs".into()),
            boot_args: Some(format!("{KERNEL_ARGUMENTS} {} init", initramfs::START_AGENT)),
        };
        api.put("/boot-source", &kernel).await?;
        api.put("/drives/disk", &Drive::new("disk", false)).await?;
        api.put("/drives/toolbox", &Drive::new("toolbox", true)).await?;
        for (name, _) in writable_drives(folder).iter().skip(1) {
            api.put(&format!("/drives/{name}"), &Drive::new(name, false)).await?;
        }
        api.put("/network-interfaces/eth0", &NetworkInterface::new(TAP)).await?;
        api.put("/vsock", &Vsock { guest_cid: 3, uds_path: "vsock".into(), vsock_id: None })
            .await?;
        api.put("/actions", &InstanceActionInfo { action_type: ActionType::InstanceStart }).await
    }

    async fn restore(&self, api: &Api) -> Result<()> {
        let memory =
            MemoryBackend { backend_type: BackendType::File, backend_path: "memory".into() };
        let snapshot = SnapshotLoadParams {
            snapshot_path: "state".into(),
            mem_backend: Some(memory),
            resume_vm: Some(true),
            enable_diff_snapshots: Some(true),
            mem_file_path: None,
        };
        api.put("/snapshot/load", &snapshot).await
    }
}

#[async_trait]
impl Vmm for Firecracker {
    fn describe(&self) -> String {
        format!("firecracker {}", self.version)
    }

    fn snapshot_key(&self) -> String {
        self.snapshot_key.clone()
    }

    fn agent(&self) -> &Path {
        &self.agent
    }

    fn add_tap(&self, uid: u32) -> String {
        format!("tuntap add {TAP} mode tap user {uid}")
    }

    fn prepare(&self, launch: &Launch<'_>) -> Result<Command> {
        let Launch { folder, uid, size, snapshot } = *launch;
        let jail = jail(folder);
        let kit = kit(folder);
        self.gather_kit(launch)?;
        fs::create_dir_all(&jail)?;
        let drives = writable_drives(folder);
        let mut largest_file = size.memory.bytes();
        for (_, file) in &drives {
            chown(file, Some(uid), Some(uid))?;
            largest_file = largest_file.max(fs::metadata(file)?.len());
        }
        let start = match snapshot {
            Some(snapshot) => vec![("memory", snapshot.memory()), ("state", snapshot.state())],
            None => {
                fs::write(jail.join("initramfs"), &self.initramfs)?;
                vec![("vmlinux", self.toolbox.join("vmlinux"))]
            }
        };
        let drives = drives.iter().map(|(name, file)| (name.as_str(), file.clone()));
        for (name, file) in
            start.into_iter().chain(drives).chain([("toolbox", kit.join("toolbox"))])
        {
            fs::hard_link(&file, jail.join(name))
                .with_context(|| format!("cannot use {}", file.display()))?;
        }

        let memory = size.memory.bytes();
        let limits = [
            // A quarter of a CPU is for the thread that emulates devices.
            ("cpu.max", format!("{} 100000", size.cpus * 100_000 + 25_000)),
            // Page tables grow with the guest.
            ("memory.max", (memory + memory / 128 + MEMORY_OVERHEAD.bytes()).to_string()),
            ("pids.max", (size.cpus + 16).to_string()),
        ];

        let jailer = kit.join("jailer");
        let firecracker = kit.join("firecracker");
        let mut command =
            JailerOption::new(jailer, firecracker, folder.id(), uid as usize, uid as usize)
                .chroot_base_dir(Some(folder.runtime_dir()))
                .cgroup_version(Some(2))
                .parent_cgroup(Some(cgroups::PARENT.to_owned()))
                .cgroup(limits.map(|(file, value)| (file.to_owned(), value)).to_vec())
                .resource_limit(vec![
                    ("fsize".to_owned(), largest_file as usize),
                    ("no-file".to_owned(), 2048),
                ])
                .build_cmd()?;
        command.args(["--", "--api-sock", "api", "--level", "Error"]);
        Ok(command)
    }

    async fn start(&self, launch: &Launch<'_>) -> Result<()> {
        let api = Api::at(jail(launch.folder).join("api"));
        api.listening().await?;
        // A guest's memory must not reach the host's swap. A kernel without swap has no such file.
        let _ = fs::write(cgroups::path(launch.folder).join("memory.swap.max"), "0");
        match launch.snapshot {
            Some(_) => self.restore(&api).await,
            None => self.boot(&api, launch).await,
        }
    }

    async fn limit_disks(&self, folder: &Folder, rate: DiskRate) -> Result<()> {
        let Limits { disk_rate, disk_iops } = self.limits;
        let bytes = rate.mib_per_second.unwrap_or(disk_rate).min(disk_rate).bytes();
        let operations = rate.operations_per_second.unwrap_or(disk_iops).min(disk_iops);
        let each_second = |size: u64| json!({ "size": size, "refill_time": 1000 });
        let limiter =
            json!({ "bandwidth": each_second(bytes), "ops": each_second(operations.into()) });
        let api = Api::at(jail(folder).join("api"));
        for (name, _) in writable_drives(folder) {
            let change = json!({ "drive_id": name, "rate_limiter": limiter });
            api.patch(&format!("/drives/{name}"), &change).await?;
        }
        Ok(())
    }

    /// Firecracker writes only the pages that changed, onto a reflink of the last memory file.
    /// Firecracker then forgets which pages those were, so that file is withdrawn first: after any
    /// attempt that does not reach its end, the next snapshot is a full snapshot.
    async fn snapshot(
        &self,
        folder: &Folder,
        Allocation { uid, size }: Allocation,
        into: &Snapshot,
    ) -> Result<()> {
        let jail = jail(folder);
        let base = base(folder);
        let memory = jail.join("memory.new");
        let state = jail.join("state.new");
        let remove_output = || [&memory, &state].map(|file| fs::remove_file(file).is_ok());
        remove_output();
        // Before 1.15, diffs of guests above 3 GiB are corrupt.
        let is_sound =
            is_supported(&made_with(folder)?.version) || size.memory <= Mebibytes::gib(3);
        let diff = self.allows_diffs && is_sound && base.exists();
        if diff {
            fchown(reflink(&base, &memory, 0o600).await?, Some(uid), Some(uid))?;
        }
        files::ignore_not_found(fs::remove_file(&base))?;
        tracing::debug!(step = "memory-cloned");

        let api = Api::at(jail.join("api"));
        let request = SnapshotCreateParams {
            mem_file_path: "memory.new".into(),
            snapshot_path: "state.new".into(),
            snapshot_type: Some(if diff { SnapshotType::Diff } else { SnapshotType::Full }),
            version: None,
        };
        let written = async {
            api.patch("/vm", &VM_STATE_PAUSED).await?;
            api.put("/snapshot/create", &request).await?;
            tracing::debug!(step = "memory-written");
            // Firecracker trusts snapshot files, so other VMs get copies that this VM never had
            // open.
            reflink(&memory, &into.memory(), 0o444).await?;
            reflink(&state, &into.state(), 0o444).await?;
            reflink(&folder.disk(), &into.disk(), 0o400).await
        }
        .await;
        remove_output();
        written?;
        link_files(&kit(folder), &into.kit())?;
        Ok(fs::hard_link(into.memory(), base)?)
    }

    async fn thaw(&self, folder: &Folder) -> Result<()> {
        Api::at(jail(folder).join("api")).patch("/vm", &VM_STATE_RESUMED).await
    }

    async fn connect(&self, folder: &Folder) -> Result<UnixStream> {
        let mut stream = connect_in_jail(&jail(folder).join("vsock")).await?;
        stream.write_all(format!("CONNECT {VSOCK_PORT}\n").as_bytes()).await?;
        // Byte by byte, because what follows the line is the guest's.
        let mut line = Vec::new();
        while line.last() != Some(&b'\n') && line.len() < 32 {
            line.push(stream.read_u8().await?);
        }
        ensure!(line.starts_with(b"OK "), "Firecracker refused the connection");
        Ok(stream)
    }

    async fn release(&self, folder: &Folder) -> Result<()> {
        cgroups::remove(folder).await
    }
}

/// The session's own disk and then its volumes, with their names in the jail.
fn writable_drives(folder: &Folder) -> Vec<(String, PathBuf)> {
    let volumes =
        folder.volumes().into_iter().zip(0..).map(|(file, index)| (format!("volume{index}"), file));
    [("disk".to_owned(), folder.disk())].into_iter().chain(volumes).collect()
}

fn kit(folder: &Folder) -> PathBuf {
    folder.runtime_dir().join("kit")
}

/// The VM's memory as it was when Firecracker last began to count changed pages.
fn base(folder: &Folder) -> PathBuf {
    folder.runtime_dir().join("base")
}

fn made_with(folder: &Folder) -> Result<MadeWith> {
    records::load(&kit(folder).join(MADE_WITH))?.context("it does not say what it was made with")
}

fn jail(folder: &Folder) -> PathBuf {
    folder.runtime_dir().join("firecracker").join(folder.id()).join("root")
}

/// A snapshot restores only on the kind of CPU that it was made on.
pub(crate) fn cpu_identity() -> Result<String> {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo")?;
    let first_cpu = cpuinfo.lines().take_while(|line| !line.is_empty());
    let keys = ["vendor_id", "cpu family", "model", "stepping"];
    let facts: String =
        first_cpu.filter(|line| keys.iter().any(|key| line.starts_with(key))).collect();
    Ok(short_hash(facts.as_bytes()))
}
