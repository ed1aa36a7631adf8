//! The filesystem that holds disks and snapshots. The store needs reflinks, which make a copy of
//! any size instant. Where the host's own filesystem has none, the store is an XFS image.

use std::{
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use paddock_protocol::Mebibytes;
use rustix::fs::{FallocateFlags, StatVfsMountFlags, statvfs};

use crate::platform::programs::{command, run};

const SMALLEST: Mebibytes = Mebibytes::gib(2);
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
                make_image(&image, image_size).await?;
            }
            run(command("mount").args(["-o", "loop,noatime"]).arg(&image).arg(&store.root)).await?;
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
            store.sessions(),
            store.snapshots(),
            store.volumes(),
        ] {
            fs::create_dir_all(folder)?;
        }
        Ok(store)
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
        let free = free_space(&self.root)?;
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

    /// A folder for each session, with its disk.
    pub fn sessions(&self) -> PathBuf {
        self.root.join("sessions")
    }
}

pub fn free_space(folder: &Path) -> Result<Mebibytes> {
    let stat = statvfs(folder)?;
    Ok(Mebibytes::from_bytes(stat.f_bavail * stat.f_frsize))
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

async fn make_image(image: &Path, size: Option<Mebibytes>) -> Result<()> {
    let draft = image.with_extension("new");
    let file = File::create(&draft)?;
    let free = free_space(&draft)?;
    let size = size.unwrap_or(Mebibytes(free.0 / 2));
    ensure!(
        size >= SMALLEST && size < free,
        "cannot make a store of {size} with {free} free. Free some space, or set `store_size` to \
         at least {SMALLEST}"
    );
    // A sparse image would turn a full host disk into I/O errors inside XFS.
    rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, size.bytes())
        .with_context(|| format!("cannot reserve {size} for {}", image.display()))?;
    run(command("mkfs.xfs").args(["-q", "-K", "-m", "reflink=1"]).arg(&draft)).await?;
    file.sync_all()?;
    Ok(fs::rename(draft, image)?)
}
