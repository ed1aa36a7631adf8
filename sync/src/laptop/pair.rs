//! What the laptop remembers of one folder and one session. The records are outside the folder.

use std::{
    collections::{BTreeSet, HashSet},
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::store::write_json;
use crate::{
    folder::Stat,
    path::RelPath,
    tree::{self, Entry, Tree, fingerprint},
};

const STATE: &str = "state.json";
/// The fingerprint of every version that the base has ever had.
const AGREED: &str = "agreed";

/// What the first sync makes of files that the session already has.
#[derive(Clone, Copy, PartialEq)]
pub enum Start {
    /// The session becomes a copy of the folder.
    Replace,
    /// Each side gets the other's files.
    Merge,
}

#[derive(Default, Serialize, Deserialize)]
pub struct State {
    pub id: Uuid,
    /// Goes into the codes of held changes, and never to the guest.
    pub salt: Uuid,
    /// Counts up, and is stored in the guest too. A guest with a lower one has gone back in time.
    pub stamp: u64,
    pub must_replace: bool,
    /// The last version of each path that both sides had.
    pub base: Tree,
    /// What was ignored when the guest asked for a change that might expose it.
    pub withheld: BTreeSet<RelPath>,
    /// Since the person last accepted a large amount.
    pub received: Amount,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Amount {
    pub files: u64,
    pub bytes: u64,
}

pub struct Pair {
    pub records: PathBuf,
    pub state: State,
    /// Of the state's file, while `state` is what that file holds.
    stat: Option<Stat>,
    newly_agreed: Vec<u8>,
}

/// Starts a pair's records in a folder of their own.
pub fn create(records: &Path, start: Start) -> Result<()> {
    let must_replace = start == Start::Replace;
    let state =
        State { id: Uuid::new_v4(), salt: Uuid::new_v4(), must_replace, ..State::default() };
    Ok(write_json(&records.join(STATE), &state)?)
}

impl Amount {
    pub fn plus(self, entry: Option<&Entry>) -> Self {
        let size = entry.and_then(Entry::content).map_or(0, |content| content.size);
        Self { files: self.files + u64::from(entry.is_some()), bytes: self.bytes + size }
    }
}

impl Pair {
    pub fn open(records: &Path) -> Result<Self> {
        let records = records.to_owned();
        let mut pair =
            Self { records, state: State::default(), stat: None, newly_agreed: Vec::new() };
        pair.reload()?;
        Ok(pair)
    }

    /// Waits for any other sync of this pair to finish its round. The lock lasts as long as the file.
    pub fn lock(&self) -> Result<File> {
        let lock = File::create(self.records.join("lock"))?;
        lock.lock()?;
        Ok(lock)
    }

    /// Says whether another process has changed the state.
    pub fn reload(&mut self) -> Result<bool> {
        let path = self.records.join(STATE);
        let stat = Stat::of(&path);
        if stat.is_some() && stat == self.stat {
            return Ok(false);
        }
        let read = || anyhow::Ok(serde_json::from_slice(&fs::read(&path)?)?);
        self.state = read().with_context(|| format!("cannot read {}", path.display()))?;
        self.stat = stat;
        Ok(true)
    }

    pub fn save(&mut self) -> Result<()> {
        let path = self.records.join(STATE);
        let mut log = File::options().append(true).create(true).open(self.records.join(AGREED))?;
        log.write_all(&std::mem::take(&mut self.newly_agreed))
            .and_then(|()| write_json(&path, &self.state))
            .with_context(|| format!("cannot write {}", path.display()))?;
        self.stat = Stat::of(&path);
        Ok(())
    }

    pub fn set_base(&mut self, path: &RelPath, entry: Option<&Entry>) {
        self.newly_agreed.extend(entry.iter().flat_map(|entry| fingerprint((path, entry))));
        tree::set(&mut self.state.base, path, entry);
    }

    /// For a session that has gone back in time. Its old versions then count as unchanged, and what it
    /// lacks as never sent, so neither comes to the laptop as a change.
    pub fn rewind_to(&mut self, remote: &Tree) {
        let log = fs::read(self.records.join(AGREED)).unwrap_or_default();
        let agreed: HashSet<&[u8]> = log.chunks(8).collect();
        let known = remote.iter().filter(|version| agreed.contains(&fingerprint(version)[..]));
        self.state.base = known.map(|(path, entry)| (path.clone(), entry.clone())).collect();
    }
}
