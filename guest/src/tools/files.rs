//! The file API's side in the guest.

use std::{
    fs::{self, File, Permissions},
    io::{self, Write, stdin},
    os::unix::fs::{FileExt, MetadataExt, PermissionsExt},
    path::Path,
    sync::LazyLock,
};

use anyhow::{Context, Result, ensure};
use chrono::{DateTime, Utc};
use paddock_archive::SparseWriter;
use paddock_protocol::api::{FileInfo, FileKind, Page};
use procfs::{Current, Meminfo};

use super::output::{print_json, raw_output};

/// Starts the name of an upload until it is whole.
pub const TEMP_PREFIX: &str = ".paddock-upload-";
static USERS: LazyLock<String> =
    LazyLock::new(|| fs::read_to_string("/etc/passwd").unwrap_or_default());
static GROUPS: LazyLock<String> =
    LazyLock::new(|| fs::read_to_string("/etc/group").unwrap_or_default());

fn name_in(table: &str, id: u32) -> String {
    let id = id.to_string();
    let row = table.lines().find(|row| row.split(':').nth(2) == Some(&id));
    row.and_then(|row| row.split(':').next()).map_or(id.clone(), String::from)
}

pub fn usage() -> Result<()> {
    let disk = rustix::fs::statvfs("/")?;
    let used_bytes = (disk.f_blocks - disk.f_bfree) * disk.f_frsize;
    print_json(&[used_bytes, Meminfo::current()?.cached])
}

pub fn describe(path: &Path) -> Result<FileInfo> {
    let metadata = fs::metadata(path).or_else(|_| fs::symlink_metadata(path))?;
    Ok(FileInfo {
        path: std::path::absolute(path)?.to_string_lossy().into_owned(),
        kind: match metadata.file_type() {
            kind if kind.is_file() => FileKind::File,
            kind if kind.is_dir() => FileKind::Folder,
            _ => FileKind::Other,
        },
        size: metadata.len(),
        mode: metadata.mode() & 0o7777,
        uid: metadata.uid(),
        gid: metadata.gid(),
        owner: name_in(&USERS, metadata.uid()),
        group: name_in(&GROUPS, metadata.gid()),
        modified_at: DateTime::from_timestamp(metadata.mtime(), metadata.mtime_nsec() as u32)
            .unwrap_or_default(),
        target: fs::read_link(path).ok().map(|target| target.to_string_lossy().into_owned()),
    })
}

pub fn list(folder: &Path, after: Option<String>, limit: usize) -> Result<()> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder)? {
        let name = entry?.file_name();
        names.push((name.to_string_lossy().into_owned(), name));
    }
    names.retain(|(text, _)| Some(text) > after.as_ref());
    names.sort();
    let next_cursor = (names.len() > limit).then(|| names[limit - 1].0.clone());
    // An entry that has just been removed is left out.
    let items = names.iter().take(limit).filter_map(|(_, name)| describe(&folder.join(name)).ok());
    print_json(&Page { items: items.collect(), next_cursor })
}

pub fn read(path: &Path) -> Result<()> {
    ensure!(fs::metadata(path)?.is_file(), "it is not a plain file");
    let mut output = raw_output()?;
    io::copy(&mut File::open(path)?, &mut output)?;
    Ok(output.flush()?)
}

pub fn write(
    path: &Path,
    mode: Option<u32>,
    modified_at: Option<DateTime<Utc>>,
    seal: [u8; 16],
) -> Result<()> {
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let old = fs::metadata(&path).ok();
    let folder = path.parent().context("it is a folder")?;
    ensure!(old.as_ref().is_none_or(fs::Metadata::is_file), "it is not a plain file");
    fs::create_dir_all(folder)?;
    let temp = tempfile::Builder::new().prefix(TEMP_PREFIX).tempfile_in(folder)?;
    let file = temp.as_file();
    let length =
        SparseWriter::default().fill(file, stdin().lock())?.saturating_sub(seal.len() as u64);
    let mut end = [0; 16];
    ensure!(file.read_exact_at(&mut end, length).is_ok() && end == seal, "the upload broke off");
    file.set_len(length)?;
    modified_at.map_or(Ok(()), |time| file.set_modified(time.into()))?;
    if let Some(old) = &old {
        // Only root can keep another user's ownership.
        let _ = std::os::unix::fs::fchown(file, Some(old.uid()), Some(old.gid()));
    }
    file.set_permissions(Permissions::from_mode(
        mode.or(old.map(|old| old.mode())).unwrap_or(0o644),
    ))?;
    Ok(temp.persist(&path).map(drop).map_err(|failed| failed.error)?)
}

pub fn remove(path: &Path, recursive: bool) -> Result<()> {
    Ok(match (fs::symlink_metadata(path)?.is_dir(), recursive) {
        (true, true) => fs::remove_dir_all(path),
        (true, false) => fs::remove_dir(path),
        (false, _) => fs::remove_file(path),
    }?)
}
