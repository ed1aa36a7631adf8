//! Small operations on files and folders.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use paddock_protocol::Mebibytes;

pub fn ignore_not_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// The entries of a folder, sorted by name.
pub fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).and_then(|all| all.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> =
        entries.with_context(|| format!("cannot list {}", folder.display()))?;
    paths.sort();
    Ok(paths)
}

/// Every file below a folder. A folder that has gone has none.
pub fn under(folder: &Path) -> Vec<PathBuf> {
    let entries = list(folder).unwrap_or_default().into_iter();
    entries.flat_map(|path| if path.is_dir() { under(&path) } else { vec![path] }).collect()
}

pub fn free_space(path: &Path) -> Result<Mebibytes> {
    let stat = rustix::fs::statvfs(path)?;
    Ok(Mebibytes::from_bytes(stat.f_bavail * stat.f_frsize))
}

/// Marks a cached folder as used now.
pub fn touch(folder: &Path) -> io::Result<()> {
    File::open(folder)?.set_modified(SystemTime::now())
}

/// How long ago a folder was made or [touched](touch).
pub fn age(folder: &Path) -> io::Result<Duration> {
    Ok(fs::metadata(folder)?.modified()?.elapsed().unwrap_or_default())
}

pub async fn remove_folder(folder: &Path) -> Result<()> {
    ignore_not_found(tokio::fs::remove_dir_all(folder).await)
        .with_context(|| format!("cannot remove {}", folder.display()))?;
    Ok(())
}

pub fn name_starts_with(path: &Path, prefix: &str) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
}

/// Waits until a file's content, or a folder's list of entries, is on the disk.
pub fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}
