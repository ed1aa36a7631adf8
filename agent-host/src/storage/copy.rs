//! Copies that take no time and no room.

use std::{
    fs::{self, File},
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use anyhow::{Context, Result};

use crate::platform::{files, jail::open_in_jail};

/// Fills `to` with hard links to the files in `from`, which must never change.
pub fn link_files(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to)?;
    for path in files::list(from)? {
        let target = to.join(path.file_name().unwrap_or_default());
        if path.is_dir() { link_files(&path, &target)? } else { fs::hard_link(&path, target)? }
    }
    Ok(())
}

/// Makes `to` a new file that shares the blocks of `from`, and syncs the new file.
pub async fn reflink(from: &Path, to: &Path, mode: u32) -> Result<File> {
    clone_file(from, to, mode, File::sync_all).await
}

/// For a copy that need not outlast a power cut, or that is synced together with others.
pub async fn reflink_unsynced(from: &Path, to: &Path, mode: u32) -> Result<File> {
    clone_file(from, to, mode, |_| Ok(())).await
}

async fn clone_file(
    from: &Path,
    to: &Path,
    mode: u32,
    finish: fn(&File) -> std::io::Result<()>,
) -> Result<File> {
    let source = from.to_owned();
    let target = to.to_owned();
    let copy = tokio::task::spawn_blocking(move || -> std::io::Result<File> {
        let source = open_in_jail(&source)?;
        let target = File::options().write(true).create_new(true).mode(mode).open(target)?;
        rustix::fs::ioctl_ficlone(&target, source)?;
        finish(&target)?;
        Ok(target)
    });
    copy.await?.with_context(|| format!("cannot copy {} to {}", from.display(), to.display()))
}
