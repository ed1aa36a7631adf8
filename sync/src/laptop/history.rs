//! What each sync has changed on the laptop, with the contents that it replaced.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};

use super::store::{Store, write_json};
use crate::tree::Change;

/// By age and never by number, or the guest could push a loss out of the history with small changes.
const RETENTION: Duration = Duration::from_hours(30 * 24);

pub struct History {
    journals: PathBuf,
    pub kept: Store,
    /// Holds a folder for each undo, with the session's versions that it took out.
    pub undone: PathBuf,
}

/// The changes of one sync, in order. They are written before they are made.
pub struct Journal {
    file: PathBuf,
    pub changes: Vec<Change>,
}

impl History {
    pub fn new(records: &Path) -> Self {
        Self {
            journals: records.join("history"),
            kept: Store(records.join("kept")),
            undone: records.join("undone"),
        }
    }

    pub fn begin(&self) -> Journal {
        let number = self.numbers().max().map_or(0, |last| last + 1);
        Journal { file: self.file(number), changes: Vec::new() }
    }

    pub fn last(&self) -> Result<Option<Journal>> {
        self.numbers().max().map(|number| self.read(number)).transpose()
    }

    pub fn expire(&self) -> Result<()> {
        let is_old = |path: &PathBuf| {
            let time = path.metadata().and_then(|file| file.modified());
            time.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > RETENTION))
        };
        entries(&self.undone).filter(is_old).try_for_each(fs::remove_dir_all)?;
        let expired = Vec::from_iter(entries(&self.journals).filter(is_old));
        if !expired.is_empty() {
            expired.iter().try_for_each(fs::remove_file)?;
            let journals: Vec<_> = self.numbers().map(|it| self.read(it)).collect::<Result<_>>()?;
            let changes = journals.iter().flat_map(|journal| &journal.changes);
            self.kept.retain(changes.filter_map(Change::old_content));
        }
        Ok(())
    }

    fn numbers(&self) -> impl Iterator<Item = u64> {
        entries(&self.journals).filter_map(|file| file.file_stem()?.to_str()?.parse().ok())
    }

    fn file(&self, number: u64) -> PathBuf {
        self.journals.join(format!("{number}.json"))
    }

    fn read(&self, number: u64) -> Result<Journal> {
        let file = self.file(number);
        let read = || anyhow::Ok(serde_json::from_slice(&fs::read(&file)?)?);
        let changes = read().with_context(|| format!("cannot read {}", file.display()))?;
        Ok(Journal { file, changes })
    }
}

impl Journal {
    /// A journal without changes is removed.
    pub fn save(&self) -> Result<()> {
        match self.changes.is_empty() {
            true if self.file.exists() => fs::remove_file(&self.file),
            true => Ok(()),
            false => write_json(&self.file, &self.changes),
        }
        .with_context(|| format!("cannot write {}", self.file.display()))
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
