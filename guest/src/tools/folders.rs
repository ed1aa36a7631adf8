//! Folders, copied in and out as tars.

use std::{
    fs::{self, File},
    io::{self, Read, Write, stdin},
    mem::ManuallyDrop,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use paddock_protocol::{copied::Copied, text::quoted};
use tar::{Archive, Entry};

use super::{files::TEMP_PREFIX, output::raw_output, tar_path};

pub fn pack(folder: &Path) -> Result<()> {
    ensure!(fs::metadata(folder)?.is_dir(), "it is not a folder");
    // A builder that is dropped writes the tar's end, whose zeros could pass for the rest of a file.
    let mut tar = ManuallyDrop::new(tar::Builder::new(raw_output()?));
    tar.follow_symlinks(false);
    pack_into(&mut tar, folder, Path::new(""))?;
    tar.finish()?;
    Ok(tar.get_mut().flush()?)
}

/// Leaves out sockets and devices, which a working folder often has and a tar cannot hold.
fn pack_into(tar: &mut tar::Builder<impl Write>, root: &Path, inside: &Path) -> Result<()> {
    for entry in fs::read_dir(root.join(inside))? {
        let entry = entry?;
        let name = inside.join(entry.file_name());
        let kind = entry.file_type()?;
        let context = || name.display().to_string();
        if kind.is_file() {
            pack_file(tar, &entry.path(), &name).with_context(context)?;
        } else if kind.is_dir() || kind.is_symlink() {
            tar.append_path_with_name(entry.path(), &name).with_context(context)?;
        }
        if kind.is_dir() {
            pack_into(tar, root, &name)?;
        }
    }
    Ok(())
}

fn pack_file(tar: &mut tar::Builder<impl Write>, path: &Path, name: &Path) -> io::Result<()> {
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    let mut header = tar::Header::new_gnu();
    header.set_metadata(&metadata);
    tar.append_data(&mut header, name, ExactLength(file.take(metadata.len())))
}

/// A file's content must be as long as its header says, or the reader takes the next entry for content.
struct ExactLength(io::Take<File>);

impl Read for ExactLength {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer)? {
            0 if self.0.limit() > 0 => Err(io::Error::other("it shrank while it was copied")),
            length => Ok(length),
        }
    }
}

pub fn unpack(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    let mut copied = Copied::default();
    unpack_into(stdin().lock(), &folder.canonicalize()?, &mut copied).context(copied)
}

fn unpack_into(input: impl Read, root: &Path, copied: &mut Copied) -> Result<()> {
    let mut archive = Archive::new(input);
    let mut folders = Vec::new();
    for entry in archive.entries()? {
        let mut entry = entry.context("it is not a tar, or is cut short")?;
        let name = entry.path()?.into_owned();
        let context = || format!("cannot write {}", quoted(&name.to_string_lossy()));
        let inside = inside_root(&name).with_context(context)?;
        let kind = entry.header().entry_type();
        // Old tars mark a folder only by its name.
        if kind.is_dir() || entry.path_bytes().ends_with(b"/") {
            folders.push((inside, entry));
        } else if !kind.is_pax_global_extensions() && inside.file_name().is_some() {
            replace(&mut entry, root, &inside).with_context(context)?;
            copied.add(&inside);
        }
    }
    // Folders come last, and the deepest first, since a mode may forbid writing into a folder.
    folders.sort_by(|(first, _), (second, _)| second.cmp(first));
    folders.iter_mut().try_for_each(|(_, folder)| Ok(folder.unpack_in(root).map(drop)?))
}

fn inside_root(name: &Path) -> Result<PathBuf> {
    tar_path::relative(name).context("it leads out of the target")
}

/// Makes the file or link under another name, and renames it once it is whole.
fn replace(entry: &mut Entry<'_, impl Read>, root: &Path, inside: &Path) -> Result<()> {
    let path = root.join(inside);
    let folder = path.parent().unwrap_or(root);
    ensure_within(root, folder)?;
    fs::create_dir_all(folder)?;
    let temp = tempfile::Builder::new().prefix(TEMP_PREFIX).tempfile_in(folder)?.into_temp_path();
    match entry.link_name()? {
        Some(original) if entry.header().entry_type().is_hard_link() => {
            let original = root.join(inside_root(&original)?);
            ensure_within(root, original.parent().unwrap_or(root))?;
            fs::remove_file(&temp)?;
            fs::hard_link(original, &temp)?;
        }
        _ => drop(entry.unpack(&temp).map_err(root_cause)?),
    }
    // Renaming one hard link over another of the same file leaves both, so `temp` is still dropped.
    Ok(fs::rename(&temp, path)?)
}

fn ensure_within(root: &Path, folder: &Path) -> Result<()> {
    let nearest = folder.ancestors().find(|above| above.symlink_metadata().is_ok());
    let real = nearest.unwrap_or(root).canonicalize()?;
    ensure!(real.starts_with(root), "a link above it leads out of the target");
    Ok(())
}

/// The library's own message names the temporary file, which means nothing to the user.
fn root_cause(error: io::Error) -> io::Error {
    io::Error::new(error.kind(), anyhow::Error::from(error).root_cause().to_string())
}
