//! The filesystem that holds disks and snapshots. The store needs reflinks, which make a copy of
//! any size instant. Where the host's own filesystem has none, the store is an XFS image.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use paddock_protocol::{Mebibytes, host_link::Stored};
use rustix::fs::{StatVfsMountFlags, statvfs};

use super::image;
use crate::platform::{
    files,
    programs::{command, run},
};

const HEADROOM: Mebibytes = Mebibytes(256);

#[derive(Clone)]
pub struct Store {
    root: PathBuf,
}

impl Store {
    pub async fn open(state_dir: &Path, image_size: Option<Mebibytes>) -> Result<Self> {
        let store = Self { root: state_dir.join("store") };
        let image = state_dir.join("store.xfs");
        fs::create_dir_all(&store.root)?;
        if !store.is_mounted()? && (image.exists() || !is_suitable(&store.root)?) {
            if !image.exists() {
                image::create(&image, image_size).await?;
            }
            image::mount(&image, &store.root).await?;
        }
        if image.exists() {
            // A host that cannot do these must still serve the sessions that it has.
            if let Err(error) = image::use_direct_io(&store.root).await {
                tracing::warn!("{error:#}");
            }
            if let Some(size) = image_size
                && let Err(error) = image::grow(&image, &store.root, size).await
            {
                tracing::error!("{error:#}");
            }
        }
        ensure!(
            is_suitable(&store.root)?,
            "{} has no reflinks, or is nodev or noexec. Mount XFS or Btrfs there, or nothing at all",
            store.root.display()
        );
        for folder in [
            store.images(),
            store.templates(),
            store.builds(),
            store.spares(),
            store.sessions(),
            store.snapshots(),
            store.volumes(),
        ] {
            fs::create_dir_all(folder)?;
        }
        Ok(store)
    }

    #[cfg(test)]
    pub fn without_reflinks(root: &Path) -> Self {
        let store = Self { root: root.to_owned() };
        [store.images(), store.builds()].iter().try_for_each(fs::create_dir_all).unwrap();
        store
    }

    /// Unmounts the store, if [`Self::open`] mounted it.
    pub async fn close(self) -> Result<()> {
        if self.is_mounted()? && self.root.with_extension("xfs").exists() {
            run(command("umount").arg(&self.root)).await?;
        }
        Ok(())
    }

    fn is_mounted(&self) -> Result<bool> {
        Ok(fs::metadata(&self.root)?.dev() != fs::metadata(self.root.join(".."))?.dev())
    }

    pub fn size(&self) -> Result<Mebibytes> {
        let stat = statvfs(&self.root)?;
        Ok(Mebibytes::from_bytes(stat.f_blocks * stat.f_frsize))
    }

    pub fn free(&self) -> Result<Mebibytes> {
        files::free_space(&self.root)
    }

    /// The snapshots and volumes that the store has.
    pub fn inventory(&self) -> Result<Vec<Stored>> {
        let describe = |path: PathBuf| {
            let is_volume = !path.is_dir();
            let parts = if is_volume { vec![path.clone()] } else { files::under(&path) };
            let blocks: u64 = parts.iter().flat_map(fs::metadata).map(|part| part.blocks()).sum();
            Some(Stored {
                id: path.file_stem()?.to_str()?.parse().ok()?,
                is_volume,
                bytes: blocks * 512,
                modified_at: fs::metadata(&path).ok()?.modified().ok()?.into(),
            })
        };
        let paths = [files::list(&self.snapshots())?, files::list(&self.volumes())?].concat();
        Ok(paths.into_iter().filter_map(describe).collect())
    }

    /// Kernels, root filesystems and binaries, none of which ever change.
    pub fn images(&self) -> PathBuf {
        self.root.join("images")
    }

    /// A cache of snapshots of freshly booted templates.
    pub fn templates(&self) -> PathBuf {
        self.root.join("templates")
    }

    /// The snapshots that users have taken.
    pub fn snapshots(&self) -> PathBuf {
        self.root.join("snapshots")
    }

    pub fn volumes(&self) -> PathBuf {
        self.root.join("volumes")
    }

    /// An unused path under [`Self::builds`].
    pub fn scratch(&self) -> PathBuf {
        self.builds().join(uuid::Uuid::now_v7().to_string())
    }

    /// Refuses what would leave running sessions no room to write to their disks.
    pub fn require_room(&self, size: Mebibytes, what: &str) -> Result<()> {
        let free = self.free()?;
        let needed = Mebibytes(size.0 + HEADROOM.0);
        ensure!(
            free >= needed,
            "the host's store has {free} free, and {what} may need {needed}. Remove sessions or snapshots"
        );
        Ok(())
    }

    /// Work in progress, which a restart throws away.
    pub fn builds(&self) -> PathBuf {
        self.root.join("builds")
    }

    /// What is made ready for the next VMs, which a restart throws away too.
    pub fn spares(&self) -> PathBuf {
        self.root.join("spares")
    }

    /// A folder for each session, with its disk.
    pub fn sessions(&self) -> PathBuf {
        self.root.join("sessions")
    }
}

/// Jails are in the store too, with their device nodes and their copy of Firecracker.
fn is_suitable(folder: &Path) -> Result<bool> {
    if statvfs(folder)?.f_flag.intersects(StatVfsMountFlags::NODEV | StatVfsMountFlags::NOEXEC) {
        return Ok(false);
    }
    let from = tempfile::tempfile_in(folder)?;
    let to = tempfile::tempfile_in(folder)?;
    Ok(rustix::fs::ioctl_ficlone(to, from).is_ok())
}
