//! Applies one layer of an OCI image. This runs in the VM that the image is for, so the worst that a
//! hostile layer can do is to spoil its own disk.

use std::{
    collections::HashSet,
    fs,
    io::{self, BufRead, BufReader, Read},
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use paddock_protocol::text::quoted;
use tar::{Archive, Entry, EntryType};

/// Something else is mounted on each of these.
const HIDDEN: &[&str] = &["dev", "proc", "run", "sys", "var/log/audit"];

pub fn apply(mut input: impl BufRead, root: &Path) -> Result<()> {
    let mut magic = Vec::new();
    (&mut input).take(4).read_to_end(&mut magic)?;
    let input = magic.chain(input);
    let tar: Box<dyn Read> = match magic[..] {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(input)),
        [0x28, 0xb5, 0x2f, 0xfd] => Box::new(ruzstd::decoding::StreamingDecoder::new(input)?),
        _ => Box::new(input),
    };
    let mut archive = Archive::new(BufReader::with_capacity(1 << 16, tar));
    archive.set_preserve_permissions(true);
    archive.set_preserve_ownerships(rustix::process::geteuid().is_root());
    let mut written = HashSet::new();
    for entry in archive.entries()? {
        let mut entry = entry.context("it is not a tar, or is cut short")?;
        let name = entry.path()?.into_owned();
        apply_entry(&mut entry, &name, root, &mut written)
            .with_context(|| format!("cannot unpack {}", quoted(&name.to_string_lossy())))?;
    }
    Ok(())
}

fn apply_entry(
    entry: &mut Entry<'_, impl Read>,
    name: &Path,
    root: &Path,
    written: &mut HashSet<PathBuf>,
) -> Result<()> {
    let inside = inside_root(name)?;
    let Some(last) = inside.file_name() else { return Ok(()) };
    if HIDDEN.iter().any(|hidden| inside.starts_with(hidden)) {
        return Ok(());
    }
    let (path, device) = (root.join(&inside), fs::metadata(root)?.dev());
    let folder = path.parent().unwrap_or(root);
    // A whiteout removes only what lower layers left.
    match last.as_bytes().strip_prefix(b".wh.") {
        Some(b".wh..opq") => return Ok(empty(folder, device, written)?),
        Some(b"" | b"." | b"..") => bail!("it is a whiteout of nothing"),
        Some(hidden) => {
            return Ok(remove(&folder.join(std::ffi::OsStr::from_bytes(hidden)), device, written)?);
        }
        None => {}
    }
    let kind = entry.header().entry_type();
    if matches!(kind, EntryType::Char | EntryType::Block | EntryType::Fifo) {
        return Ok(());
    }
    if !(kind.is_dir() && path.symlink_metadata().is_ok_and(|old| old.is_dir())) {
        remove(&path, device, &HashSet::new())?;
    }
    fs::create_dir_all(folder)?;
    match entry.link_name()? {
        Some(target) if kind.is_hard_link() => {
            fs::hard_link(root.join(inside_root(&target)?), &path)?
        }
        _ => {
            // File capabilities, as on ping. Other attributes belong to whatever built the image.
            let capability =
                entry.pax_extensions()?.into_iter().flatten().flatten().find_map(|it| {
                    (it.key_bytes() == b"SCHILY.xattr.security.capability")
                        .then(|| it.value_bytes().to_vec())
                });
            entry.unpack(&path)?;
            if let Some(value) = capability {
                let _ = rustix::fs::lsetxattr(
                    &path,
                    "security.capability",
                    &value,
                    rustix::fs::XattrFlags::empty(),
                );
            }
        }
    }
    written.extend(path.ancestors().map(Path::to_owned));
    Ok(())
}

fn inside_root(name: &Path) -> Result<PathBuf> {
    ensure!(
        !name.components().any(|part| part == Component::ParentDir),
        "it leads out of the image"
    );
    Ok(name.components().filter(|part| matches!(part, Component::Normal(_))).collect())
}

/// Spares what is in `keep`, and other filesystems.
fn remove(path: &Path, device: u64, keep: &HashSet<PathBuf>) -> io::Result<()> {
    let Ok(found) = path.symlink_metadata() else { return Ok(()) };
    if found.dev() != device {
        return Ok(());
    }
    if found.is_dir() {
        empty(path, device, keep)?;
    }
    match (keep.contains(path), found.is_dir()) {
        (true, _) => Ok(()),
        (false, true) if fs::read_dir(path)?.next().is_some() => Ok(()),
        (false, true) => fs::remove_dir(path),
        (false, false) => fs::remove_file(path),
    }
}

fn empty(folder: &Path, device: u64, keep: &HashSet<PathBuf>) -> io::Result<()> {
    let entries = fs::read_dir(folder).into_iter().flatten();
    entries.into_iter().try_for_each(|entry| remove(&entry?.path(), device, keep))
}
