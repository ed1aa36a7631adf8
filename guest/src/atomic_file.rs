//! Reading and replacing files, so that no other process ever sees one half written.

use std::{
    fs::{self, File, Metadata, Permissions},
    io::{ErrorKind, Write},
    os::unix::fs::{MetadataExt, PermissionsExt, fchown},
    path::Path,
};

use anyhow::{Context, Result};

/// A missing file reads as empty.
pub fn read(path: impl AsRef<Path>) -> Result<String> {
    let path = path.as_ref();
    match fs::read_to_string(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(String::new()),
        read => read.with_context(|| format!("cannot read {}", path.display())),
    }
}

/// Replaces the file itself, since images often hold a dangling symlink in its place. A file that
/// is already right is left alone.
pub fn replace(path: impl AsRef<Path>, content: impl AsRef<[u8]>, mode: u32) -> Result<()> {
    let path = path.as_ref();
    let content = content.as_ref();
    let has_same_length = |old: Metadata| old.is_file() && old.len() == content.len() as u64;
    if path.symlink_metadata().is_ok_and(has_same_length) && fs::read(path)? == content {
        return Ok(());
    }
    path.parent().map(fs::create_dir_all).transpose()?;
    write_and_rename(path, content, |file| file.set_permissions(Permissions::from_mode(mode)))
}

/// Replaces a file's content, and keeps its owner, mode and time. Bazel treats a new time on a
/// file of its JDK as damage. Other hard links keep the old content.
pub fn rewrite(path: &Path, content: &[u8]) -> Result<()> {
    let old = fs::metadata(path)?;
    write_and_rename(path, content, |file| {
        fchown(file, Some(old.uid()), Some(old.gid()))?;
        file.set_permissions(old.permissions())?;
        file.set_modified(old.modified()?)
    })
}

fn write_and_rename(
    path: &Path,
    content: &[u8],
    set_attributes: impl FnOnce(&File) -> std::io::Result<()>,
) -> Result<()> {
    let write = || {
        let mut temp = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
        temp.write_all(content)?;
        set_attributes(temp.as_file())?;
        temp.persist(path).map(drop).map_err(|failed| failed.error)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
