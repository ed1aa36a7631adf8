//! Applies one layer of an OCI image. This code runs in the VM that the image is for, so the worst that
//! a hostile layer can do is to spoil its own disk.

use std::{
    collections::HashSet,
    fs,
    io::{self, BufRead, BufReader, Read},
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use paddock_protocol::{guest::LayerCompression, text::quoted};
use rustix::fs::{XattrFlags, lsetxattr};
use tar::{Archive, Entry, EntryType};

use super::tar_path;

/// Another filesystem is mounted on each of these folders, so a layer's entries there are skipped.
const MOUNT_POINTS: &[&str] = &["dev", "proc", "run", "sys", "var/log/audit"];

pub fn apply(input: impl BufRead, compression: LayerCompression, root: &Path) -> Result<()> {
    // Both decoders read on past a member or a frame. Layers for lazy pulling have one for each file.
    let tar: Box<dyn Read> = match compression {
        LayerCompression::None => Box::new(input),
        LayerCompression::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(input)),
        LayerCompression::Zstd => Box::new(zstd::Decoder::with_buffer(input)?),
    };
    let mut archive = Archive::new(BufReader::with_capacity(1 << 16, tar));
    archive.set_preserve_permissions(true);
    archive.set_preserve_ownerships(rustix::process::geteuid().is_root());
    let mut written = HashSet::new();
    for entry in archive.entries()? {
        let mut entry = entry
            .context("the layer is cut short, or is not of the type that its image declares")?;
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
    if MOUNT_POINTS.iter().any(|folder| inside.starts_with(folder)) {
        return Ok(());
    }
    let path = root.join(&inside);
    let device = fs::metadata(root)?.dev();
    let folder = path.parent().unwrap_or(root);
    // A whiteout removes only what lower layers left.
    match last.as_bytes().strip_prefix(b".wh.") {
        Some(b".wh..opq") => return Ok(remove_contents(folder, device, written)?),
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
            let capabilities = file_capabilities(entry)?;
            entry.unpack(&path)?;
            if let Some(value) = capabilities {
                let _ = lsetxattr(&path, "security.capability", &value, XattrFlags::empty());
            }
        }
    }
    written.extend(path.ancestors().map(Path::to_owned));
    Ok(())
}

/// Programs such as ping need their capabilities. Other attributes belong to whatever built the image.
fn file_capabilities(entry: &mut Entry<'_, impl Read>) -> io::Result<Option<Vec<u8>>> {
    let mut records = entry.pax_extensions()?.into_iter().flatten().flatten();
    let found = records.find(|record| record.key_bytes() == b"SCHILY.xattr.security.capability");
    Ok(found.map(|record| record.value_bytes().to_vec()))
}

fn inside_root(name: &Path) -> Result<PathBuf> {
    tar_path::relative(name).context("it leads out of the image")
}

/// Removes a file or a tree, but spares what is in `keep`, and other filesystems.
fn remove(path: &Path, device: u64, keep: &HashSet<PathBuf>) -> io::Result<()> {
    let Ok(found) = path.symlink_metadata() else { return Ok(()) };
    if found.dev() != device {
        return Ok(());
    }
    if found.is_dir() {
        remove_contents(path, device, keep)?;
    }
    match (keep.contains(path), found.is_dir()) {
        (true, _) => Ok(()),
        (false, true) if fs::read_dir(path)?.next().is_some() => Ok(()),
        (false, true) => fs::remove_dir(path),
        (false, false) => fs::remove_file(path),
    }
}

fn remove_contents(folder: &Path, device: u64, keep: &HashSet<PathBuf>) -> io::Result<()> {
    let entries = fs::read_dir(folder).into_iter().flatten();
    entries.into_iter().try_for_each(|entry| remove(&entry?.path(), device, keep))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A tar of two files, each in a zstd frame of its own, with skippable frames as `zstd:chunked` has.
    fn two_frames() -> Vec<u8> {
        let frame = |name| {
            let mut header = tar::Header::new_gnu();
            header.set_path(name).unwrap();
            header.set_mode(0o644);
            header.set_uid(0);
            header.set_gid(0);
            header.set_size(0);
            header.set_cksum();
            zstd::encode_all(&header.as_bytes()[..], 1).unwrap()
        };
        let skippable = [0x50, 0x2a, 0x4d, 0x18, 1, 0, 0, 0, 0];
        ["first", "second"].map(|name| [frame(name), skippable.into()].concat()).concat()
    }

    #[test]
    fn a_layer_of_several_zstd_frames_is_unpacked_whole() {
        let root = tempfile::tempdir().unwrap();
        apply(&two_frames()[..], LayerCompression::Zstd, root.path()).unwrap();
        assert!(root.path().join("first").is_file());
        assert!(root.path().join("second").is_file());
    }

    #[test]
    fn a_layer_of_another_type_than_declared_is_refused() {
        let root = tempfile::tempdir().unwrap();
        for declared in [LayerCompression::None, LayerCompression::Gzip] {
            assert!(apply(&two_frames()[..], declared, root.path()).is_err(), "{declared:?}");
        }
        assert_eq!(fs::read_dir(root.path()).unwrap().count(), 0);
    }
}
