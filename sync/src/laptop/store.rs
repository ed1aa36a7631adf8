//! Contents of files, outside the synced folder, each under its hash.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use serde::Serialize;

use crate::tree::Content;

pub struct Store(pub PathBuf);

impl Store {
    pub fn path(&self, content: Content) -> PathBuf {
        self.0.join(hex::encode(content.sha256))
    }

    pub fn has(&self, content: Content) -> bool {
        self.path(content).metadata().is_ok_and(|file| file.len() == content.size)
    }

    /// Reads as empty where there is no content.
    pub fn open(&self, content: Option<Content>) -> io::Result<Box<dyn Read>> {
        match content {
            Some(content) => Ok(Box::new(File::open(self.path(content))?)),
            None => Ok(Box::new(io::empty())),
        }
    }

    /// Says whether `source` held that content.
    pub fn add(&self, content: Content, source: impl Read, is_durable: bool) -> io::Result<bool> {
        fs::create_dir_all(&self.0)?;
        let draft = tempfile::NamedTempFile::new_in(&self.0)?;
        if Content::copy(source, draft.as_file())? != content {
            return Ok(false);
        }
        if is_durable {
            rustix::fs::fsync(&draft)?;
        }
        draft.persist(self.path(content))?;
        Ok(true)
    }

    pub fn retain(&self, wanted: impl IntoIterator<Item = Content>) {
        let wanted = BTreeSet::from_iter(wanted.into_iter().map(|content| self.path(content)));
        let files = fs::read_dir(&self.0).into_iter().flatten().flatten().map(|file| file.path());
        files.filter(|file| !wanted.contains(file)).for_each(|file| _ = fs::remove_file(file));
    }
}

/// Replaces a file of records in one step, which lasts through a crash.
pub fn write_json(path: &Path, value: &impl Serialize) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    draft.write_all(&serde_json::to_vec(value)?)?;
    rustix::fs::fsync(&draft)?;
    draft.persist(path)?;
    Ok(())
}
