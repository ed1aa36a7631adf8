//! Snapshots: a disk, and usually the memory and device state from the same instant.
//!
//! A snapshot is a folder that appears whole, by a rename, and never changes. Its files are links
//! or reflinks, so the filesystem counts the references: removing one snapshot harms neither another
//! nor a VM that was restored from it.

use std::{
    fs::{self, File},
    path::PathBuf,
};

use anyhow::Result;
use paddock_protocol::{Mebibytes, SnapshotId, guest::Request, host_link::LogMark};

use crate::{
    audit::GuestAudit,
    records,
    store::{Store, link_files, reflink},
    vm::{Folder, Vm},
};

#[derive(Clone, Debug)]
pub struct Snapshot(pub PathBuf);

impl Snapshot {
    pub fn disk(&self) -> PathBuf {
        self.0.join("disk.ext4")
    }

    pub fn memory(&self) -> PathBuf {
        self.0.join("memory")
    }

    pub fn state(&self) -> PathBuf {
        self.0.join("state")
    }

    /// The very programs and toolbox that its memory was running with.
    pub fn kit(&self) -> PathBuf {
        self.0.join("kit")
    }

    pub(crate) fn volume(&self, index: usize) -> PathBuf {
        self.0.join(format!("volume-{index}.ext4"))
    }

    pub(crate) fn has_memory(&self) -> bool {
        self.memory().exists() || self.state().exists()
    }

    pub(crate) fn audit_cursor(&self) -> PathBuf {
        self.0.join("audit.json")
    }

    fn names(&self) -> PathBuf {
        self.0.join("names")
    }
}

#[derive(Clone)]
pub(crate) struct Snapshots(pub Store);

impl Snapshots {
    pub fn named(&self, id: SnapshotId) -> Snapshot {
        Snapshot(self.0.snapshots().join(id.to_string()))
    }

    /// Leaves the VM frozen, unless it fails before touching it. `audit` is how far its log has been
    /// read.
    pub async fn of_running(&self, vm: &Vm, audit: LogMark, target: &Snapshot) -> Result<()> {
        self.0.require_room(vm.run.size.memory, "a snapshot")?;
        // Then the disk is also good without the memory. A guest that hangs is saved as it is.
        let _ = vm.guest.deadlines.within(30.0, "no sync", vm.guest.call(|| Request::Sync)).await;
        tracing::debug!(step = "guest-synced");
        self.commit(target, async |draft| {
            vm.freeze_into(draft).await?;
            copy_volumes(&vm.folder, draft).await?;
            copy_names(&vm.folder.names(), &draft.names()).await?;
            records::save(&draft.audit_cursor(), &audit)
        })
        .await
    }

    /// Of the disks alone, as they would be after a sync and a power cut. The VM runs on.
    pub async fn of_disks(&self, vm: &Vm, target: &Snapshot) -> Result<()> {
        self.0.require_room(Mebibytes(0), "a snapshot")?;
        let sync = vm.guest.call(|| Request::Sync);
        vm.guest.deadlines.within(300.0, "the guest did not write out its disk", sync).await?;
        self.of_resting(&vm.folder, target).await
    }

    /// Pauses: from here on the session's own snapshot is the truth, and the VM is of no more use.
    pub async fn save(&self, vm: &Vm, audit: &mut GuestAudit) -> Result<()> {
        audit.drain().await;
        let saved = self.of_running(vm, audit.position(), &vm.folder.saved()).await;
        if saved.is_err() {
            // The VM will run on, and must never be replaced by this older state.
            self.remove(&vm.folder.saved()).await?;
        }
        saved
    }

    /// Of a session that has no VM.
    pub async fn of_resting(&self, folder: &Folder, target: &Snapshot) -> Result<()> {
        self.commit(target, async |draft| match folder.saved() {
            saved if saved.0.exists() => link_files(&saved.0, &draft.0),
            _ => {
                reflink(&folder.disk(), &draft.disk(), 0o400).await?;
                copy_volumes(folder, draft).await
            }
        })
        .await
    }

    pub async fn commit(
        &self,
        target: &Snapshot,
        fill: impl AsyncFnOnce(&Snapshot) -> Result<()>,
    ) -> Result<()> {
        let draft = Snapshot(self.0.scratch());
        let committed = async {
            fs::create_dir(&draft.0)?;
            fill(&draft).await?;
            File::open(&draft.0)?.sync_all()?;
            tracing::debug!(step = "snapshot-written");
            fs::rename(&draft.0, &target.0)?;
            File::open(target.0.join(".."))?.sync_all()?;
            tracing::debug!(step = "snapshot-committed");
            Ok(())
        }
        .await;
        records::remove_folder(&draft.0).await?;
        committed
    }

    /// Replaces the folder's disk, and the addresses that its guest knows, with the snapshot's.
    pub async fn unpack(&self, snapshot: &Snapshot, folder: &Folder) -> Result<()> {
        fs::create_dir_all(&folder.0)?;
        for file in [folder.disk(), folder.names()] {
            records::unless_missing(tokio::fs::remove_file(file).await)?;
        }
        reflink(&snapshot.disk(), &folder.disk(), 0o600).await?;
        copy_names(&snapshot.names(), &folder.names()).await
    }

    pub async fn remove(&self, snapshot: &Snapshot) -> Result<()> {
        // Out of sight first, so that a crash leaves no half of a snapshot.
        let doomed = self.0.scratch();
        if records::unless_missing(fs::rename(&snapshot.0, &doomed))?.is_some() {
            File::open(self.0.builds())?.sync_all()?;
        }
        records::remove_folder(&doomed).await
    }
}

async fn copy_volumes(folder: &Folder, into: &Snapshot) -> Result<()> {
    for (index, volume) in folder.volumes().iter().enumerate() {
        reflink(volume, &into.volume(index), 0o400).await?;
    }
    Ok(())
}

async fn copy_names(from: &std::path::Path, to: &std::path::Path) -> Result<()> {
    if from.exists() {
        reflink(from, to, 0o600).await?;
    }
    Ok(())
}
