//! Firecracker, under its jailer.
//!
//! Every jail holds the same names, as hard links into the store. A snapshot records its devices'
//! paths, and so restores in any jail, and VMs from one snapshot share its page cache.

mod api;
mod binaries;
mod cgroups;
mod kit;
#[cfg(target_arch = "x86_64")]
mod kvm;
pub mod probe;
pub mod requests;

use std::{
    fs,
    os::unix::fs::{chown, fchown},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use paddock_protocol::{
    DiskRate, Mebibytes,
    firecracker::{PINNED, Version},
    guest::VSOCK_PORT,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
};

pub(crate) use self::binaries::drop_foreign_binaries;
use self::{
    api::Api,
    binaries::{import_binaries, version},
    kit::MadeWith,
    requests::KERNEL_ARGUMENTS,
};
use super::vmm::{Allocation, Launch, Vmm};
use crate::{
    config::{Config, Limits},
    images::{self, initramfs, short_hash},
    network::TAP,
    platform::{files, jail::connect_in_jail, machine},
    storage::{Folder, Snapshot, Store, link_files, reflink},
};

pub struct Firecracker {
    binaries: PathBuf,
    version: Version,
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
            config.emulated || version.is_accepted(),
            "Firecracker {version} is out of support. Remove `firecracker_dir` to use {}",
            PINNED.version
        );
        let toolbox = images::TOOLBOX.import(&config.cache_dir, store).await?;
        let agent = initramfs::installed_agent()?;
        let archive = initramfs::for_guests(&agent, &toolbox)?;
        let cpu = cpu_identity()?;
        let kernel = machine::kernel();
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

    /// Gathers what the VM runs with, and starts its record of changed memory.
    fn gather_kit(&self, Launch { folder, size, snapshot, .. }: &Launch<'_>) -> Result<()> {
        let kit = kit::of(folder);
        let Some(snapshot) = snapshot else {
            link_files(&self.binaries, &kit)?;
            fs::hard_link(self.toolbox.join("toolbox.ext4"), kit.join("toolbox"))?;
            MadeWith { cpu: self.cpu.clone(), version: self.version }.save(&kit)?;
            // Memory that has never been touched is all zeros.
            return Ok(fs::write(folder.base_memory(), "")?);
        };
        link_files(&snapshot.kit(), &kit)?;
        let MadeWith { cpu, version } = MadeWith::load(&kit)?;
        ensure!(cpu == self.cpu, "it was made on another kind of CPU");
        ensure!(kit.join("jailer").exists(), "this host has never had Firecracker {version}");
        let length = fs::metadata(snapshot.memory()).map_or(0, |file| file.len());
        ensure!(length == size.memory.bytes(), "its memory file is damaged");
        Ok(fs::hard_link(snapshot.memory(), folder.base_memory())?)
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
        let kit = kit::of(folder);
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

        let mut command = Command::new(kit.join("jailer"));
        command.arg("--exec-file").arg(kit.join("firecracker"));
        command.arg("--chroot-base-dir").arg(folder.runtime_dir());
        command.args(["--id", &folder.id(), "--uid", &uid.to_string(), "--gid", &uid.to_string()]);
        command.args(["--cgroup-version", "2", "--parent-cgroup", cgroups::PARENT]);
        for limit in cgroups::limits(size) {
            command.args(["--cgroup", &limit]);
        }
        for limit in [&format!("fsize={largest_file}"), "no-file=2048"] {
            command.args(["--resource-limit", limit]);
        }
        command.args(["--", "--api-sock", "api", "--level", "Error"]);
        Ok(command)
    }

    async fn start(&self, launch: &Launch<'_>) -> Result<()> {
        let api = api_of(launch.folder);
        api.listening().await?;
        // A guest's memory must not reach the host's swap. A kernel without swap has no such file.
        let _ = fs::write(cgroups::path(launch.folder).join("memory.swap.max"), "0");
        let version = version_of(launch.folder)?;
        let volumes = writable_drives(launch.folder).into_iter().skip(1).map(|(name, _)| name);
        let requests = match launch.snapshot {
            Some(_) => vec![requests::load_snapshot(version)],
            None => requests::boot(version, launch.size, &Vec::from_iter(volumes)),
        };
        for request in requests {
            api.send(request).await?;
        }
        Ok(())
    }

    async fn limit_disks(&self, folder: &Folder, rate: DiskRate) -> Result<()> {
        let Limits { disk_rate, disk_iops } = self.limits;
        let bytes = rate.mib_per_second.unwrap_or(disk_rate).min(disk_rate).bytes();
        let operations = rate.operations_per_second.unwrap_or(disk_iops).min(disk_iops);
        for (name, _) in writable_drives(folder) {
            api_of(folder).send(requests::limit_drive(&name, bytes, operations)).await?;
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
        let base = folder.base_memory();
        let memory = jail.join("memory.new");
        let state = jail.join("state.new");
        let remove_output = || [&memory, &state].map(|file| fs::remove_file(file).is_ok());
        remove_output();
        // Before 1.15, diffs of guests above 3 GiB are corrupt.
        let is_sound = version_of(folder)?.is_accepted() || size.memory <= Mebibytes::gib(3);
        let diff = self.allows_diffs && is_sound && base.exists();
        if diff {
            fchown(reflink(&base, &memory, 0o600).await?, Some(uid), Some(uid))?;
        }
        files::ignore_not_found(fs::remove_file(&base))?;
        tracing::debug!(step = "memory-cloned");

        let api = api_of(folder);
        let written = async {
            cgroups::make_room_for_snapshot(folder, size).await?;
            api.send(requests::pause()).await?;
            api.send(requests::create_snapshot(diff)).await?;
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
        link_files(&kit::of(folder), &into.kit())?;
        Ok(fs::hard_link(into.memory(), base)?)
    }

    async fn thaw(&self, folder: &Folder, allocation: Allocation) -> Result<()> {
        let api = api_of(folder);
        // Firecracker answers once any snapshot that it is writing is done.
        let is_paused = api.is_paused().await?;
        cgroups::restore_memory_limit(folder, allocation.size).await?;
        // In 1.16.0 and 1.16.1, resuming a VM that runs leaves its vsock dead.
        if is_paused {
            api.send(requests::resume()).await?;
        }
        Ok(())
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

/// A restored VM runs the Firecracker of its snapshot, which may be older than the host's.
fn version_of(folder: &Folder) -> Result<Version> {
    Ok(MadeWith::load(&kit::of(folder))?.version)
}

fn api_of(folder: &Folder) -> Api {
    Api::at(jail(folder).join("api"))
}

fn jail(folder: &Folder) -> PathBuf {
    folder.runtime_dir().join("firecracker").join(folder.id()).join("root")
}

/// A snapshot restores only on the kind of CPU that it was made on.
pub(crate) fn cpu_identity() -> Result<String> {
    let facts = machine::cpu_facts(&["vendor_id", "cpu family", "model", "stepping"])?;
    Ok(short_hash(facts.concat().as_bytes()))
}
