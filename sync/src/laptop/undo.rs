//! Takes back the last sync that changed the laptop.
//!
//! The base stays as that sync left it. So what comes back counts as the person's own edit, which the
//! next sync sends to the session.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    io::{self, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde::Serialize;
use uuid::Uuid;

use super::{history::History, pair::Pair};
use crate::{
    folder::{Failure, Folder},
    merge::marked,
    path::RelPath,
    tree::{Change, fingerprint},
};

#[derive(Debug, Default, Serialize)]
pub struct Undone {
    pub restored: BTreeSet<RelPath>,
    pub removed: BTreeSet<RelPath>,
    /// Paths that were edited since, and are left alone. Each comes with the copy that has its old
    /// version, if it had one.
    pub edited: BTreeMap<RelPath, Option<RelPath>>,
    /// Where the session's versions have been put.
    pub saved_in: Option<PathBuf>,
}

/// `None` if no sync is left to undo.
pub fn undo(root: &Path, records: &Path) -> Result<Option<Undone>> {
    let mut pair = Pair::open(records)?;
    let _lock = pair.lock()?;
    pair.reload()?;
    let history = History::new(records);
    let folder = Folder::open(root, &pair.state.id.to_string())?;
    while let Some(mut journal) = history.last()? {
        let mut steps = reversed(&journal.changes);
        // A sync that was killed has not made all of its changes.
        steps.retain(|step| !folder.entry(&step.path).is_ok_and(|now| now == step.after));
        let mut undone = Undone::default();
        for step in &steps {
            // Nor has that sync moved the base.
            if pair.state.base.get(&step.path) == step.after.as_ref() {
                pair.set_base(&step.path, step.before.as_ref());
            }
        }
        pair.save()?;
        for step in &steps {
            take_back(&folder, &history, step, &mut undone)
                .with_context(|| format!("cannot bring back {}", step.path))?;
        }
        undone.removed.iter().for_each(|path| folder.prune(path, &BTreeSet::new()));
        journal.changes.clear();
        journal.save()?;
        if !steps.is_empty() {
            return Ok(Some(undone));
        }
    }
    Ok(None)
}

/// One change for each path, with removals first to make room.
fn reversed(changes: &[Change]) -> Vec<Change> {
    let mut steps = BTreeMap::new();
    for Change { path, before, after } in changes {
        let first = || Change { path: path.clone(), before: None, after: before.clone() };
        steps.entry(path).or_insert_with(first).before = after.clone();
    }
    let mut steps = Vec::from_iter(steps.into_values());
    steps.sort_by_key(|step| step.after.is_some());
    steps
}

fn take_back(folder: &Folder, history: &History, step: &Change, undone: &mut Undone) -> Result<()> {
    let apply = |change: &Change| -> Result<(), Failure> {
        folder.apply(change, history.kept.open(change.new_content())?, true)
    };
    let is_untouched =
        step.before.is_none() || folder.entry(&step.path).is_ok_and(|now| now == step.before);
    if is_untouched && step.before.is_some() {
        let saved_in =
            undone.saved_in.get_or_insert_with(|| history.undone.join(Uuid::now_v7().to_string()));
        save_sessions_version(folder, step, saved_in)?;
    }
    if is_untouched && apply(step).is_ok() {
        let list = if step.after.is_some() { &mut undone.restored } else { &mut undone.removed };
        list.insert(step.path.clone());
        return Ok(());
    }
    let mut copy = None;
    if step.after.is_some() {
        let beside = marked(&step.path, "before-sync", fingerprint((&step.path, &step.after)));
        // The file's folder may have become a file.
        let at_top = RelPath::default().join(beside.name());
        let write = |path: RelPath| {
            apply(&Change { path: path.clone(), before: None, after: step.after.clone() })
                .map(|()| path)
        };
        copy = Some(write(beside).or_else(|_| write(at_top))?);
    }
    undone.edited.insert(step.path.clone(), copy);
    Ok(())
}

fn save_sessions_version(folder: &Folder, step: &Change, target: &Path) -> Result<()> {
    fs::create_dir_all(target)?;
    let source: Box<dyn Read> = match step.old_content() {
        Some(_) => Box::new(folder.read(&step.path)?),
        None => Box::new(io::empty()),
    };
    let copy = Change { path: step.path.clone(), before: None, after: step.before.clone() };
    Ok(Folder::open(target, "undo")?.apply(&copy, source, true)?)
}
