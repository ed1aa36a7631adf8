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
    fs::File,
    os::unix::fs::{MetadataExt, chown, fchown},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use paddock_protocol::{
    DiskRate, Mebibytes, Resources,
    firecracker::{PINNED, Version},
    guest::VSOCK_PORT,
};
use rustix::process::{Pid, Resource, Rlimit, prlimit};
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
    storage::{Folder, Snapshot, Store, link_files, reflink_unsynced},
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

    /// Dirty pages are tracked only for a VM that will take diffs, since tracking keeps KVM from using huge pages.
    fn takes_diffs(&self, version: Version, size: Resources) -> bool {
        // Before 1.15, diffs of guests above 3 GiB are corrupt.
        self.allows_diffs && (version.is_accepted() || size.memory <= Mebibytes::gib(3))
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

    fn fill_jail(&self, launch: &Launch<'_>) -> Result<()> {
        let Launch { folder, uid, snapshot, .. } = *launch;
        let jail = jail(folder);
        self.gather_kit(launch)?;
        fs::create_dir_all(&jail)?;
        let drives = writable_drives(folder);
        drives.iter().try_for_each(|(_, file)| chown(file, Some(uid), Some(uid)))?;
        let start = match snapshot {
            Some(snapshot) => vec![("memory", snapshot.memory()), ("state", snapshot.state())],
            None => {
                fs::write(jail.join("initramfs"), &self.initramfs)?;
                vec![("vmlinux", self.toolbox.join("vmlinux"))]
            }
        };
        let drives = drives.iter().map(|(name, file)| (name.as_str(), file.clone()));
        for (name, file) in
            start.into_iter().chain(drives).chain([("toolbox", kit::of(folder).join("toolbox"))])
        {
            fs::hard_link(&file, jail.join(name))
                .with_context(|| format!("cannot use {}", file.display()))?;
        }
        Ok(())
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
        self.fill_jail(launch)?;
        Ok(jailer(&kit::of(launch.folder), launch.folder, launch.uid))
    }

    fn spare_command(&self, folder: &Folder, uid: u32) -> Option<Command> {
        Some(jailer(&self.binaries, folder, uid))
    }

    fn prepare_in_spare(&self, launch: &Launch<'_>) -> Result<bool> {
        let jails = jails(launch.folder);
        let inode =
            |binaries: &Path| fs::metadata(binaries.join("firecracker")).map(|it| it.ino()).ok();
        if launch.snapshot.is_some_and(|snapshot| inode(&snapshot.kit()) != inode(&self.binaries)) {
            return Ok(false);
        }
        let spares_jail = files::list(&jails)?.pop().context("the spare has no jail")?;
        fs::rename(spares_jail, jails.join(launch.folder.id()))?;
        self.fill_jail(launch).map(|()| true)
    }

    async fn until_listening(&self, folder: &Folder) -> Result<()> {
        api_of(folder).listening().await
    }

    async fn start(&self, launch: &Launch<'_>, pid: i32) -> Result<()> {
        cgroups::confine(launch.folder, launch.size, pid)
            .await
            .context("cannot set up the VM's cgroup")?;
        limit_file_size(launch, pid).context("cannot limit the size of the VM's files")?;
        let api = api_of(launch.folder);
        let version = version_of(launch.folder)?;
        let volumes = writable_drives(launch.folder).into_iter().skip(1).map(|(name, _)| name);
        let takes_diffs = self.takes_diffs(version, launch.size);
        if !takes_diffs {
            fs::write(launch.folder.untracked_marker(), "")?;
        }
        let requests = match launch.snapshot {
            Some(_) => vec![requests::load_snapshot(version, takes_diffs)],
            None => requests::boot(version, launch.size, takes_diffs, &Vec::from_iter(volumes)),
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

    fn needs_balloon(&self, folder: &Folder) -> bool {
        version_of(folder).is_ok_and(|version| !version.has_free_page_reporting())
    }

    async fn resize_balloon(&self, folder: &Folder, size: Mebibytes) -> Result<()> {
        api_of(folder).send(requests::resize_balloon(size)).await.map(drop)
    }

    /// Firecracker writes only the pages that changed, onto its own copy of the last memory file.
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
        // `diff_snapshots` may have changed either way since the VM started.
        let diff = self.takes_diffs(version_of(folder)?, size)
            && !folder.untracked_marker().exists()
            && base.exists();
        if diff && base.symlink_metadata()?.uid() == uid {
            fs::rename(&base, &memory)?;
        } else if diff {
            fchown(reflink_unsynced(&base, &memory, 0o600).await?, Some(uid), Some(uid))?;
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
            let copies = [
                reflink_unsynced(&memory, &into.memory(), 0o444).await?,
                reflink_unsynced(&state, &into.state(), 0o444).await?,
                reflink_unsynced(&folder.disk(), &into.disk(), 0o400).await?,
            ];
            link_files(&kit::of(folder), &into.kit())?;
            // The first sync writes the filesystem's log for all.
            tokio::task::spawn_blocking(move || copies.iter().try_for_each(File::sync_all))
                .await??;
            anyhow::Ok(fs::rename(&memory, &base)?)
        }
        .await;
        remove_output();
        written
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

fn jailer(binaries: &Path, folder: &Folder, uid: u32) -> Command {
    let mut command = Command::new(binaries.join("jailer"));
    command.arg("--exec-file").arg(binaries.join("firecracker"));
    command.arg("--chroot-base-dir").arg(folder.runtime_dir());
    command.args(["--id", &folder.id(), "--uid", &uid.to_string(), "--gid", &uid.to_string()]);
    command.args([
        "--resource-limit",
        "no-file=2048",
        "--",
        "--api-sock",
        "api",
        "--level",
        "Error",
    ]);
    command
}

/// Firecracker writes only to its drives and to a snapshot of its memory.
fn limit_file_size(launch: &Launch<'_>, pid: i32) -> Result<()> {
    let mut largest = launch.size.memory.bytes();
    for (_, file) in writable_drives(launch.folder) {
        largest = largest.max(fs::metadata(file)?.len());
    }
    let pid = Pid::from_raw(pid).context("pid 0")?;
    prlimit(Some(pid), Resource::Fsize, Rlimit { current: Some(largest), maximum: Some(largest) })?;
    Ok(())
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
    jails(folder).join(folder.id()).join("root")
}

/// Where the jailer makes a jail, under the id that it is given.
fn jails(folder: &Folder) -> PathBuf {
    folder.runtime_dir().join("firecracker")
}

/// A snapshot restores only on the kind of CPU that it was made on.
pub(crate) fn cpu_identity() -> Result<String> {
    let facts = machine::cpu_facts(&["vendor_id", "cpu family", "model", "stepping"])?;
    Ok(short_hash(facts.concat().as_bytes()))
}
