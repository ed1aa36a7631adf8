//! The checkout that a Dockerfile or a dev container is in. A stranger may have written its files, so no path
//! in them leads out of the checkout, and what git ignores stays on this machine.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fs::{self, File},
    io::Seek,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use paddock_protocol::text::quoted;

use crate::commands::git;

pub struct Checkout {
    /// No part of this path is a link.
    pub top: PathBuf,
    is_repository: bool,
}

/// The real paths of some files, and of the folders that hold them. `None` stands for every file.
pub struct Files(Option<BTreeSet<PathBuf>>);

impl Checkout {
    /// The checkout that a project's folder is part of. A folder in which git tracks nothing stands alone, since
    /// the repository around it may be a whole home folder.
    pub fn around(folder: &Path) -> Result<Self> {
        let real = folder.canonicalize();
        let folder = real.with_context(|| format!("cannot open {}", folder.display()))?;
        let top = git::top_folder(&folder).ok().and_then(|top| top.canonicalize().ok());
        let has_files = || git::git(&folder, ["ls-files"]).is_ok_and(|files| !files.is_empty());
        Ok(match top {
            Some(top) if top == folder || has_files() => Self { top, is_repository: true },
            _ => Self { top: folder, is_repository: false },
        })
    }

    /// The real path of something that a file in `folder` names.
    pub fn resolve(&self, folder: &Path, written: &str) -> Result<PathBuf> {
        // A file that was written on Windows may have its separators.
        let path = folder.join(written.trim().replace('\\', "/")).canonicalize();
        let path = path.with_context(|| format!("cannot open {}", quoted(written)))?;
        ensure!(
            path.starts_with(&self.top),
            "{} leads out of the checkout. Move what it names into {}",
            quoted(written),
            self.top.display()
        );
        Ok(path)
    }

    /// A path as it is written in the repository.
    pub fn name_of(&self, path: &Path) -> String {
        let inside = path.strip_prefix(&self.top).ok().or(path.file_name().map(Path::new));
        match inside.unwrap_or(path).to_string_lossy() {
            name if name.is_empty() => ".".to_owned(),
            name => name.into_owned(),
        }
    }

    fn list(&self, arguments: &[&str]) -> Result<BTreeSet<PathBuf>> {
        let names = self.ask(arguments.iter().chain(&["-z"]))?;
        let names = names.split(|byte| *byte == 0).filter(|name| !name.is_empty());
        Ok(names.map(|name| self.top.join(OsStr::from_bytes(name))).collect())
    }

    fn ask<A: AsRef<OsStr>>(&self, arguments: impl IntoIterator<Item = A>) -> Result<Vec<u8>> {
        let done = git::command(&self.top, arguments).output().context("cannot run git")?;
        ensure!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr).trim());
        Ok(done.stdout)
    }

    /// All that git does not ignore.
    pub fn files(&self) -> Result<Files> {
        if !self.is_repository {
            return Ok(Files(None));
        }
        let mut files = self.list(&["ls-files", "--cached", "--recurse-submodules"])?;
        files.extend(self.list(&["ls-files", "--others", "--exclude-standard"])?);
        let folders = files.iter().flat_map(|file| file.ancestors().map(Path::to_owned));
        Ok(Files(Some(folders.collect())))
    }

    /// The files that the last commit lacks, and those that it has with other content.
    pub fn uncommitted(&self) -> Result<(BTreeSet<PathBuf>, BTreeSet<PathBuf>)> {
        if !self.is_repository {
            return Ok(Default::default());
        }
        let mut new = self.list(&["ls-files", "--others", "--exclude-standard"])?;
        if self.ask(["rev-parse", "--verify", "HEAD"]).is_err() {
            new.extend(self.list(&["ls-files", "--cached"])?);
            return Ok((new, BTreeSet::new()));
        }
        let differing = |filter| {
            self.list(&[
                "--no-optional-locks",
                "diff",
                "--name-only",
                "--no-renames",
                filter,
                "HEAD",
            ])
        };
        // What was a link in the last commit and is a file now has no committed content to send.
        new.extend(differing("--diff-filter=AT")?);
        Ok((new, differing("--diff-filter=M")?))
    }

    /// Copies a tar of `folder`, with the last commit's content for each of the `changed` files.
    pub fn revert(
        &self,
        mut tar: File,
        folder: &Path,
        changed: &BTreeSet<PathBuf>,
    ) -> Result<File> {
        tar.rewind()?;
        let mut reverted = tar::Builder::new(tempfile::tempfile()?);
        for entry in tar::Archive::new(tar).entries()? {
            let entry = entry?;
            let name = entry.path()?.into_owned();
            let mut header = entry.header().clone();
            // A shorter target would leave the end of the present one in the header.
            header.as_old_mut().linkname.fill(0);
            let path = folder.join(&name);
            let committed = || {
                let object = format!("HEAD:{}", self.name_of(&path));
                self.ask(["cat-file", "--filters", &object])
            };
            let is_changed = changed.contains(&path) && !header.entry_type().is_dir();
            match (entry.link_name()?.map(|target| target.into_owned()), is_changed) {
                (Some(target), false) => reverted.append_link(&mut header, name, target)?,
                (Some(_), true) => {
                    reverted.append_link(&mut header, name, OsStr::from_bytes(&committed()?))?
                }
                (None, false) => reverted.append_data(&mut header, name, entry)?,
                (None, true) => {
                    let content = committed()?;
                    header.set_size(content.len() as u64);
                    reverted.append_data(&mut header, name, content.as_slice())?;
                }
            }
        }
        Ok(reverted.into_inner()?)
    }

    /// A tar of these files and folders, by their paths in the checkout under `prefix`. No link is followed, and
    /// the same files always give the same tar.
    pub fn pack(&self, paths: &BTreeSet<PathBuf>, files: &Files, prefix: &str) -> Result<File> {
        let mut tar = tar::Builder::new(tempfile::tempfile()?);
        tar.mode(tar::HeaderMode::Deterministic);
        tar.follow_symlinks(false);
        tar.sparse(false);
        let mut waiting = paths.clone();
        while let Some(path) = waiting.pop_first() {
            let failed = || format!("cannot read {}", path.display());
            let kind = path.symlink_metadata().with_context(failed)?.file_type();
            if kind.is_dir() {
                for entry in fs::read_dir(&path).with_context(failed)? {
                    waiting.extend(Some(entry?.path()).filter(|inner| files.has(inner)));
                }
            }
            let name = Path::new(prefix).join(path.strip_prefix(&self.top)?);
            if (kind.is_dir() || kind.is_file() || kind.is_symlink()) && name != Path::new("") {
                tar.append_path_with_name(&path, name).with_context(failed)?;
            }
        }
        Ok(tar.into_inner()?)
    }
}

impl Files {
    pub const ALL: Self = Self(None);

    pub fn has(&self, path: &Path) -> bool {
        self.0.as_ref().is_none_or(|paths| paths.contains(path))
    }
}
