//! The files of a checkout that a run would get. A stranger may have written them.

use std::{
    collections::BTreeSet,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use paddock_text::encoding;

use crate::commands::runs::git;

/// Enough for the lock file of a large monorepo.
const MAX_FILE_BYTES: u64 = 64 << 20;

pub struct Checkout {
    top: PathBuf,
    /// Tracked and untracked files. An ignored lock file is left out, since no run would have it.
    files: BTreeSet<String>,
}

/// The top of a checkout, or a folder in it. Names are relative to that folder.
#[derive(Clone, Copy)]
pub struct Folder<'a> {
    checkout: &'a Checkout,
    /// Empty, or ends in `/`.
    prefix: &'a str,
}

impl Checkout {
    /// No part of `top` is a link.
    pub fn open(top: &Path) -> Result<Self> {
        let listed =
            git::git(top, ["ls-files", "-z", "--cached", "--others", "--exclude-standard"])?;
        let files = listed.split_terminator('\0').map(String::from).collect();
        Ok(Self { top: top.to_owned(), files })
    }

    pub fn path(&self) -> &Path {
        &self.top
    }

    pub fn top(&self) -> Folder<'_> {
        Folder { checkout: self, prefix: "" }
    }

    /// The folders directly below the top.
    pub fn subfolders(&self) -> impl Iterator<Item = Folder<'_>> {
        let prefixes = self.files.iter().filter_map(|file| Some(&file[..=file.find('/')?]));
        BTreeSet::from_iter(prefixes).into_iter().map(|prefix| Folder { checkout: self, prefix })
    }
}

impl<'a> Folder<'a> {
    /// `None` for the top.
    pub fn name(self) -> Option<&'a str> {
        self.prefix.strip_suffix('/')
    }

    /// The file's path from the top of the checkout.
    pub fn path(self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    /// Every file in the folder, at any depth.
    pub fn files(self) -> impl Iterator<Item = &'a str> {
        self.checkout.files.iter().filter_map(move |file| file.strip_prefix(self.prefix))
    }

    pub fn has(self, name: &str) -> bool {
        self.locate(name).is_some()
    }

    pub fn first_of<'n>(self, names: &[&'n str]) -> Option<&'n str> {
        names.iter().copied().find(|name| self.has(name))
    }

    /// A file that is missing reads as empty.
    pub fn read(self, name: &str) -> Result<String> {
        let Some(path) = self.locate(name) else { return Ok(String::new()) };
        let read = || {
            let mut bytes = Vec::new();
            File::open(path)?.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
            encoding::decode(&bytes).context("the file is not text. Save it as UTF-8")
        };
        read().with_context(|| format!("cannot read {}", self.path(name)))
    }

    /// A link out of the checkout counts as missing, as it would be in a run.
    fn locate(self, name: &str) -> Option<PathBuf> {
        let Checkout { top, files } = self.checkout;
        let real = top.join(files.get(&self.path(name))?).canonicalize().ok()?;
        (real.starts_with(top) && real.is_file()).then_some(real)
    }
}
