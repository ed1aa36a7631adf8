//! Makes, unpacks and removes snapshots.
//!
//! A snapshot is a folder that appears whole, by a rename, and never changes. A snapshot's files
//! are links or reflinks, so the filesystem counts the references: removing one snapshot harms
//! neither another nor a VM that was restored from the removed snapshot.

use std::{fs, path::Path};

use anyhow::Result;
use paddock_protocol::SnapshotId;

use super::{
    copy::{link_files, reflink},
    folder::Folder,
    snapshot::Snapshot,
    store::Store,
};
use crate::platform::files;

#[derive(Clone)]
pub(crate) struct SnapshotStore(pub Store);

impl SnapshotStore {
    pub fn named(&self, id: SnapshotId) -> Snapshot {
        Snapshot(self.0.snapshots().join(id.to_string()))
    }

    /// Takes a snapshot of a session that has no VM.
    pub async fn capture_offline(&self, folder: &Folder, target: &Snapshot) -> Result<()> {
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
            files::sync(&draft.0)?;
            tracing::debug!(step = "snapshot-written");
            fs::rename(&draft.0, &target.0)?;
            files::sync(&target.0.join(".."))?;
            tracing::debug!(step = "snapshot-committed");
            Ok(())
        }
        .await;
        files::remove_folder(&draft.0).await?;
        committed
    }

    /// Replaces the folder's disk, and the addresses that its guest knows, with the snapshot's.
    pub async fn unpack(&self, snapshot: &Snapshot, folder: &Folder) -> Result<()> {
        fs::create_dir_all(&folder.0)?;
        for file in [folder.disk(), folder.names()] {
            files::ignore_not_found(tokio::fs::remove_file(file).await)?;
        }
        reflink(&snapshot.disk(), &folder.disk(), 0o600).await?;
        copy_names(&snapshot.names(), &folder.names()).await
    }

    pub async fn remove(&self, snapshot: &Snapshot) -> Result<()> {
        // The rename comes first, so that a crash leaves no half of a snapshot.
        let trash = self.0.scratch();
        if files::ignore_not_found(fs::rename(&snapshot.0, &trash))?.is_some() {
            files::sync(&self.0.builds())?;
        }
        files::remove_folder(&trash).await
    }
}

pub async fn copy_volumes(folder: &Folder, into: &Snapshot) -> Result<()> {
    for (index, volume) in folder.volumes().iter().enumerate() {
        reflink(volume, &into.volume(index), 0o400).await?;
    }
    Ok(())
}

pub async fn copy_names(from: &Path, to: &Path) -> Result<()> {
    if from.exists() {
        reflink(from, to, 0o600).await?;
    }
    Ok(())
}
