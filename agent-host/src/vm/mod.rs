//! One VM: starting it, finding it again after a restart, and removing every trace of it.
//!
//! A VM has a [`Folder`]. Its disk lasts; all that belongs to one run is under `run/`, and
//! [`Launcher::clear`] removes that from any state. So a start that is cancelled or crashes
//! halfway needs no undoing of its own.

mod console;
pub mod firecracker;
mod folder;
mod guest;
mod launcher;
mod retrofit;

use std::{
    fs,
    os::{fd::AsRawFd, unix::fs::FileTypeExt},
    path::Path,
    process::Command,
};

use anyhow::{Result, ensure};
use async_trait::async_trait;
use paddock_protocol::{DiskRate, Resources, guest::Request};
use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;

use self::console::Console;
pub use self::folder::Folder;
pub(crate) use self::{guest::Guest, launcher::Launcher};
pub use crate::network::TAP;
use crate::{network::Namespace, process::Process, snapshots::Snapshot};

/// What runs VMs. There is one in production, and a stand-in in the tests.
#[async_trait]
pub trait Vmm: Send + Sync {
    /// Its name and version, for people.
    fn describe(&self) -> String;

    /// Changes whenever a snapshot from before would not restore, or would hold an older agent.
    fn snapshot_key(&self) -> String;

    /// The guest agent's program, as VMs that boot now get it.
    fn agent(&self) -> &Path;

    /// The line for `ip -batch` that creates [`TAP`] for a VM that runs as `uid`.
    fn add_tap(&self, uid: u32) -> String;

    /// Lays out the VM's files, and returns the process to run in its network namespace.
    fn prepare(&self, launch: &Launch<'_>) -> Result<Command>;

    /// Boots or restores the VM, once that process is running.
    async fn start(&self, launch: &Launch<'_>) -> Result<()>;

    async fn limit_disks(&self, folder: &Folder, rate: DiskRate) -> Result<()>;

    /// Freezes the VM, and saves its memory, devices and disk.
    async fn snapshot(&self, folder: &Folder, run: Run, into: &Snapshot) -> Result<()>;

    /// Lets a frozen VM run again. Safe to repeat.
    async fn thaw(&self, folder: &Folder) -> Result<()>;

    /// Opens one connection to the guest agent.
    async fn connect(&self, folder: &Folder) -> Result<UnixStream>;

    /// Removes whatever a VM that has ended left outside its folder.
    async fn release(&self, folder: &Folder) -> Result<()>;
}

/// What a VM was started with.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Run {
    pub uid: u32,
    pub size: Resources,
}

pub struct Launch<'a> {
    pub folder: &'a Folder,
    pub uid: u32,
    pub size: Resources,
    /// Without one, the VM boots from its disk.
    pub snapshot: Option<&'a Snapshot>,
}

pub(crate) struct Vm {
    pub folder: Folder,
    pub network: Namespace,
    pub guest: Guest,
    pub run: Run,
    process: Process,
    console: Console,
}

impl Vm {
    pub fn mark_ready(&self) -> Result<()> {
        Ok(fs::write(self.folder.ready_marker(), "")?)
    }

    pub async fn limit_disks(&self, rate: DiskRate) -> Result<()> {
        let limit = self.guest.vmm.limit_disks(&self.folder, rate);
        self.guest.deadlines.within(15.0, "its disks were not limited", limit).await
    }

    pub async fn exited(&self) {
        self.process.exited().await;
    }

    pub async fn freeze_into(&self, snapshot: &Snapshot) -> Result<()> {
        fs::write(self.folder.frozen_marker(), "")?;
        let saved = self.guest.vmm.snapshot(&self.folder, self.run, snapshot);
        self.guest.deadlines.within(300.0, "the snapshot was not written", saved).await
    }

    pub fn is_frozen(&self) -> bool {
        self.folder.frozen_marker().exists()
    }

    /// `greeting` puts the guest's clock right, and shows that its link has come back.
    pub async fn thaw(&self, greeting: impl Fn() -> Request) -> Result<()> {
        let thaw = async {
            self.guest.vmm.thaw(&self.folder).await?;
            self.guest.call(greeting).await
        };
        self.guest
            .deadlines
            .within(60.0, "the guest did not answer after a snapshot", thaw)
            .await?;
        self.guest.resets.send_replace(());
        Ok(fs::remove_file(self.folder.frozen_marker())?)
    }

    /// The end of the console's output, as a sentence to add to an error.
    pub async fn last_words(&self) -> String {
        match self.console.tail().await {
            tail if tail.is_empty() => tail,
            tail => format!(". Its console ended with: {tail}"),
        }
    }

    /// Gives the guest the chance to leave its disk clean.
    pub async fn power_off(&self) -> Result<()> {
        self.guest
            .deadlines
            .within(15.0, "the guest did not power off", async {
                self.guest.vmm.thaw(&self.folder).await?;
                tokio::select! {
                    () = self.exited() => {}
                    // The answer can be lost with the guest's last breath, so only its exit counts.
                    _ = self.guest.call(|| Request::PowerOff) => self.exited().await,
                }
                Ok(())
            })
            .await
    }
}

/// Connects to a socket in a folder that a VM can write to. A symlink is not followed, and the
/// path may be longer than the 108 bytes of a socket address.
pub async fn connect_in_jail(path: &Path) -> Result<UnixStream> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let socket = fs::File::from(rustix::fs::open(path, flags, Mode::empty())?);
    ensure!(socket.metadata()?.file_type().is_socket(), "{} is not a socket", path.display());
    Ok(UnixStream::connect(format!("/proc/self/fd/{}", socket.as_raw_fd())).await?)
}
