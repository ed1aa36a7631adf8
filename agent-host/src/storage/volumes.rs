//! Volumes. A session holds a hard link to a shared volume's file, and a reflink of a private copy.
//! The server gives a shared volume to only one session at a time.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use paddock_protocol::{VolumeId, api::VolumeMount};

use super::{copy::reflink, folder::Folder, snapshot::Snapshot, store::Store};
use crate::platform::files;

pub struct Volumes(pub Store);

/// What a session's volumes are to hold.
#[derive(Clone, Copy)]
pub enum VolumeContent<'a> {
    /// The volumes' present content. A volume that has never been used starts as the disk `blank`.
    Current { blank: &'a Path },
    /// Private copies are the snapshot's. Shared volumes never go back in time.
    Restored(&'a Snapshot),
    /// Every volume is as when the session was paused, which is what the saved memory expects. A
    /// resume that failed may have written to the volumes since.
    Paused(&'a Snapshot),
}

impl Volumes {
    pub async fn attach(
        &self,
        folder: &Folder,
        mounts: &[VolumeMount],
        content: VolumeContent<'_>,
    ) -> Result<()> {
        for (index, mount) in mounts.iter().enumerate() {
            let own = folder.volume(index);
            let file = mount.volume.map_or_else(|| own.clone(), |id| self.file(id));
            let source = match content {
                VolumeContent::Current { blank } if !file.exists() => Some(blank.to_owned()),
                VolumeContent::Restored(snapshot) if mount.volume.is_none() => {
                    Some(snapshot.volume(index))
                }
                VolumeContent::Paused(snapshot) => Some(snapshot.volume(index)),
                _ => None,
            };
            let attach = async {
                if let Some(source) = source {
                    self.replace(&file, &source, mount.size_mib.bytes()).await?;
                }
                if file != own {
                    files::ignore_not_found(fs::remove_file(&own))?;
                    fs::hard_link(&file, &own)?;
                }
                anyhow::Ok(())
            };
            attach.await.with_context(|| format!("cannot attach the volume {}", mount.name))?;
        }
        Ok(files::sync(&folder.0)?)
    }

    pub async fn remove(&self, id: VolumeId) -> Result<()> {
        Ok(files::ignore_not_found(tokio::fs::remove_file(self.file(id)).await).map(drop)?)
    }

    async fn replace(&self, file: &Path, source: &Path, bytes: u64) -> Result<()> {
        let folder = self.0.scratch();
        fs::create_dir(&folder)?;
        let copy = reflink(source, &folder.join("volume"), 0o600).await?;
        copy.set_len(bytes.max(copy.metadata()?.len()))?;
        fs::rename(folder.join("volume"), file)?;
        files::sync(&self.0.volumes())?;
        Ok(fs::remove_dir(folder)?)
    }

    fn file(&self, id: VolumeId) -> PathBuf {
        self.0.volumes().join(format!("{id}.ext4"))
    }
}
