//! Folders, copied in and out as tars.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, ErrorKind, Read, stdin},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use paddock_archive::{
    SparseWriter,
    attributes::{set_mode, set_modified, unlock},
};
use paddock_protocol::{copied::Copied, text::quoted};
use tar::{Archive, Entry, EntryType};

use super::{files::TEMP_PREFIX, output::raw_output, tar_path};

/// Setuid, setgid and sticky bits are not taken from a tar.
const PERMISSIONS: u32 = 0o777;

pub fn pack(folder: &Path) -> Result<()> {
    paddock_archive::pack(folder, raw_output()?).map(drop)
}

pub fn unpack(folder: &Path) -> Result<()> {
    let is_new = !folder.exists();
    fs::create_dir_all(folder)?;
    let mut tree = Tree {
        root: folder.canonicalize()?,
        is_new,
        folders: BTreeMap::new(),
        writer: SparseWriter::default(),
        copied: Copied::default(),
    };
    let unpacked = tree.unpack(stdin().lock());
    let closed = tree.close_folders();
    unpacked.and(closed).context(tree.copied)
}

/// The target, while it is written.
struct Tree {
    root: PathBuf,
    /// A root that was there before keeps its mode.
    is_new: bool,
    /// Every folder that has been entered, by its path inside the root.
    folders: BTreeMap<PathBuf, Folder>,
    writer: SparseWriter,
    copied: Copied,
}

/// What a folder gets once it has been filled.
struct Folder {
    mode: Option<u32>,
    modified: Option<u64>,
}

impl Tree {
    fn unpack(&mut self, input: impl Read) -> Result<()> {
        for entry in Archive::new(input).entries()? {
            let mut entry = entry.context("it is not a tar, or is cut short")?;
            let name = entry.path()?.into_owned();
            self.write(&mut entry, &name)
                .with_context(|| format!("cannot write {}", quoted(&name.to_string_lossy())))?;
        }
        Ok(())
    }

    fn write(&mut self, entry: &mut Entry<'_, impl Read>, name: &Path) -> Result<()> {
        let inside = inside_root(name)?;
        let kind = entry.header().entry_type();
        let is_special = matches!(kind, EntryType::Fifo | EntryType::Char | EntryType::Block);
        // Old tars mark a folder only by its name.
        if kind.is_dir() || entry.path_bytes().ends_with(b"/") {
            let takes_mode = self.is_new || inside.file_name().is_some();
            let folder = self.enter(&inside)?;
            folder.modified = entry.header().mtime().ok();
            if let Some(mode) = entry.header().mode().ok().filter(|_| takes_mode) {
                folder.mode = Some(mode & PERMISSIONS);
            }
        } else if let Some(parent) = inside.parent()
            && !is_special
            && !kind.is_pax_global_extensions()
        {
            self.enter(parent)?;
            self.replace(entry, &self.root.join(&inside))?;
            self.copied.add(&inside);
        }
        Ok(())
    }

    /// Makes sure that a folder and those above it exist, are within the root, and can be written.
    fn enter(&mut self, inside: &Path) -> Result<&mut Folder> {
        let path = self.root.join(inside);
        let is_known = self.folders.contains_key(inside);
        if let Some(parent) = inside.parent().filter(|_| !is_known) {
            self.enter(parent)?;
        }
        // Checked each time, since an earlier entry may have replaced a link on the way.
        self.ensure_within(&path)?;
        let mut mode = None;
        if !is_known {
            // What was a file at the last copy may be a folder now.
            if path.symlink_metadata().is_ok_and(|old| old.is_file()) {
                fs::remove_file(&path)?;
            }
            fs::create_dir_all(&path)?;
            mode = unlock(&path)?;
        }
        Ok(self.folders.entry(inside.to_owned()).or_insert(Folder { mode, modified: None }))
    }

    /// Makes the file or link under another name, and renames it once it is whole.
    fn replace(&mut self, entry: &mut Entry<'_, impl Read>, path: &Path) -> Result<()> {
        let mut drafts = tempfile::Builder::new();
        drafts.prefix(TEMP_PREFIX);
        let folder = path.parent().unwrap_or(&self.root);
        let kind = entry.header().entry_type();
        let draft = match entry.link_name()?.map(|it| it.into_owned()) {
            Some(original) if kind.is_hard_link() => {
                let original = self.root.join(inside_root(&original)?);
                self.ensure_within(original.parent().unwrap_or(&self.root))?;
                drafts.make_in(folder, |draft| fs::hard_link(&original, draft))?.into_temp_path()
            }
            Some(leads_to) if kind.is_symlink() => {
                drafts.make_in(folder, |draft| symlink(&leads_to, draft))?.into_temp_path()
            }
            _ => {
                let (file, draft) = drafts.tempfile_in(folder)?.into_parts();
                ensure!(self.writer.fill(&file, &mut *entry)? == entry.size(), "it was cut short");
                set_mode(&draft, entry.header().mode().unwrap_or(0o644) & PERMISSIONS)?;
                draft
            }
        };
        if let Some(seconds) = entry.header().mtime().ok().filter(|_| !kind.is_hard_link()) {
            set_modified(&draft, seconds)?;
        }
        // Renaming one hard link over another of the same file leaves both, so `draft` is still dropped.
        Ok(fs::rename(&draft, path)?)
    }

    fn ensure_within(&self, folder: &Path) -> Result<()> {
        let nearest = folder.ancestors().find(|above| above.symlink_metadata().is_ok());
        let real = nearest.unwrap_or(&self.root).canonicalize()?;
        ensure!(real.starts_with(&self.root), "a link above it leads out of the target");
        Ok(())
    }

    /// Goes from the deepest folder up, since a mode may forbid reaching what is below.
    fn close_folders(&self) -> Result<()> {
        for (inside, folder) in self.folders.iter().rev() {
            match folder.close(&self.root.join(inside)) {
                // Another user's folder, such as /tmp, may be written to and not changed.
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {}
                closed => closed.with_context(|| quoted(&inside.to_string_lossy()))?,
            }
        }
        Ok(())
    }
}

impl Folder {
    fn close(&self, path: &Path) -> io::Result<()> {
        self.mode.map_or(Ok(()), |mode| set_mode(path, mode))?;
        self.modified.map_or(Ok(()), |seconds| set_modified(path, seconds))
    }
}

fn inside_root(name: &Path) -> Result<PathBuf> {
    tar_path::relative(name).context("it leads out of the target")
}
