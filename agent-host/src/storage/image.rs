//! The XFS image that is the store, on a host whose own filesystem has no reflinks.

use std::{
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::Path,
};

use anyhow::{Context, Result, ensure};
use paddock_protocol::Mebibytes;
use rustix::fs::{FallocateFlags, major, minor};

use crate::platform::{
    files::free_space,
    programs::{command, run},
};

const SMALLEST: Mebibytes = Mebibytes::gib(2);

/// Without a size, the image takes half of what is free.
pub async fn create(image: &Path, size: Option<Mebibytes>) -> Result<()> {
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

pub async fn mount(image: &Path, root: &Path) -> Result<()> {
    run(command("mount").args(["-o", "loop,noatime"]).arg(image).arg(root)).await.map(drop)
}

/// Keeps the host from caching each block twice, as part of a file in the store and as part of the image.
pub async fn use_direct_io(root: &Path) -> Result<()> {
    let enabled = run(command("losetup").arg("--direct-io=on").arg(loop_device(root)?)).await;
    enabled.map(drop).context("the store is cached twice, since its disk refuses direct I/O")
}

/// Grows a mounted image under its running sessions. Safe to repeat, also after a crash halfway. XFS
/// cannot shrink.
pub async fn grow(image: &Path, root: &Path, size: Mebibytes) -> Result<()> {
    let file = File::options().write(true).open(image)?;
    let length = file.metadata()?.len();
    if size.bytes() > length {
        let free = free_space(image)?;
        let added = size.bytes() - length;
        ensure!(added < free.bytes(), "cannot grow the store to {size} with {free} free");
        rustix::fs::fallocate(&file, FallocateFlags::empty(), length, added)?;
        file.sync_all()?;
    }
    run(command("losetup").arg("--set-capacity").arg(loop_device(root)?)).await?;
    run(command("xfs_growfs").arg("-d").arg(root)).await.map(drop)
}

fn loop_device(root: &Path) -> Result<String> {
    let device = fs::metadata(root)?.dev();
    let name = fs::read_link(format!("/sys/dev/block/{}:{}", major(device), minor(device)))?;
    Ok(format!("/dev/{}", name.file_name().unwrap_or_default().display()))
}
