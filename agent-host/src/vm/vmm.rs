//! What the host asks of a virtual machine monitor.

use std::{path::Path, process::Command};

use anyhow::Result;
use async_trait::async_trait;
use paddock_protocol::{DiskRate, Mebibytes, Resources};
use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;

use crate::storage::{Folder, Snapshot};

/// A virtual machine monitor. The product has Firecracker, and the tests bring their own.
#[async_trait]
pub trait Vmm: Send + Sync {
    /// The monitor's name and version, for people.
    fn describe(&self) -> String;

    /// Changes whenever a snapshot from before would not restore, or would hold an older agent.
    fn snapshot_key(&self) -> String;

    /// The guest agent's program, as VMs that boot now get it.
    fn agent(&self) -> &Path;

    /// The line for `ip -batch` that creates [`crate::network::TAP`] for a VM that runs as `uid`.
    fn add_tap(&self, uid: u32) -> String;

    /// Lays out the VM's files, and returns the process to run in its network namespace.
    fn prepare(&self, launch: &Launch<'_>) -> Result<Command>;

    /// A process that can be started before its VM is known, if this monitor has one.
    fn spare_command(&self, _folder: &Folder, _uid: u32) -> Option<Command> {
        None
    }

    /// Takes the place of [`Self::prepare`] where the folder has a spare's process. Returns false if that process
    /// cannot run this VM.
    fn prepare_in_spare(&self, _launch: &Launch<'_>) -> Result<bool> {
        Ok(false)
    }

    /// Waits until the folder's process takes requests.
    async fn until_listening(&self, _folder: &Folder) -> Result<()> {
        Ok(())
    }

    /// Limits the process, which is listening, and boots or restores the VM in it.
    async fn start(&self, launch: &Launch<'_>, pid: i32) -> Result<()>;

    async fn limit_disks(&self, folder: &Folder, rate: DiskRate) -> Result<()>;

    /// Whether memory that the guest frees comes back only by [`Self::resize_balloon`].
    fn needs_balloon(&self, folder: &Folder) -> bool;

    async fn resize_balloon(&self, folder: &Folder, size: Mebibytes) -> Result<()>;

    /// Freezes the VM, and saves its memory, devices and disk.
    async fn snapshot(
        &self,
        folder: &Folder,
        allocation: Allocation,
        into: &Snapshot,
    ) -> Result<()>;

    /// Lets a frozen VM run again. Safe to repeat.
    async fn thaw(&self, folder: &Folder, allocation: Allocation) -> Result<()>;

    /// Opens one connection to the guest agent.
    async fn connect(&self, folder: &Folder) -> Result<UnixStream>;

    /// Removes whatever a VM that has ended left outside its folder.
    async fn release(&self, folder: &Folder) -> Result<()>;
}

/// What a VM was started with.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Allocation {
    pub uid: u32,
    pub size: Resources,
}

pub struct Launch<'a> {
    pub folder: &'a Folder,
    pub uid: u32,
    pub size: Resources,
    /// Without a snapshot, the VM boots from its disk.
    pub snapshot: Option<&'a Snapshot>,
}
