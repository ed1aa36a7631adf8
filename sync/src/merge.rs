//! The three-way merge of the laptop's tree and the session's, as a pure function.
//!
//! | Laptop | Session | Result |
//! |---|---|---|
//! | Changed | As it was | Push |
//! | As it was | Changed | Pull |
//! | Changed | Deleted, or the reverse | The change wins |
//! | Changed | Changed otherwise | The laptop's version keeps the path, and the session's gets a new one |
//!
//! A file on one side and a folder on the other is a conflict too.

use std::collections::BTreeSet;

use crate::{
    path::RelPath,
    tree::{Change, Entry, Tree, differences, fingerprint, skip_of},
};

/// Leaves room in a name for the mark of a copy.
const MAX_STEM_BYTES: usize = 200;

#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    pub pulls: Vec<Pull>,
    pub pushes: Vec<Change>,
    /// Where both sides have made the same change.
    pub agreed: Vec<RelPath>,
    /// The laptop's changes to paths that the session skips.
    pub unsent: Vec<RelPath>,
}

/// A change to the laptop.
#[derive(Clone, Debug, PartialEq)]
pub struct Pull {
    pub change: Change,
    /// For a conflict, `change` makes the copy. Only once the copy is safe does this push replace the
    /// session's version.
    pub then: Option<Change>,
}

impl Pull {
    /// Where the session has what is pulled.
    pub fn source(&self) -> &RelPath {
        &self.then.as_ref().unwrap_or(&self.change).path
    }
}

pub fn plan(base: &Tree, local: &Tree, remote: &Tree) -> Plan {
    let change = |path: &RelPath, from: &Tree, to: &Tree| Change {
        path: path.clone(),
        before: from.get(path).cloned(),
        after: to.get(path).cloned(),
    };
    let mut plan = Plan::default();
    let mut wanted = Vec::new();
    for path in BTreeSet::from_iter(differences(base, local).chain(differences(base, remote))) {
        let [old, ours, theirs] = [base, local, remote].map(|tree| tree.get(path));
        let differ_only_in_mode = || {
            let content = ours.and_then(Entry::content);
            content.is_some() && content == theirs.and_then(Entry::content)
        };
        if skip_of(local, path).is_some() {
            continue;
        } else if skip_of(remote, path).is_some() {
            plan.unsent.extend((ours != old && ours.is_some()).then(|| path.clone()));
        } else if ours == theirs {
            plan.agreed.push(path.clone());
        } else if theirs == old || ours != old && (theirs.is_none() || differ_only_in_mode()) {
            plan.pushes.push(change(path, remote, local));
        } else {
            wanted.push((path, ours != old && ours.is_some()));
        }
    }

    let deleted = wanted.iter().map(|(path, _)| *path).filter(|path| !remote.contains_key(*path));
    let deleted = BTreeSet::from_iter(deleted.map(RelPath::as_bytes));
    let stays = |path: &&RelPath| !deleted.contains(path.as_bytes());
    for &(path, is_conflict) in &wanted {
        let above = path.folders().filter_map(|folder| local.get_key_value(folder));
        let file_above = above.map(|(path, _)| path).find(stays);
        let mut below = local.range::<RelPath, _>(path.descendants()).map(|(path, _)| path);
        let is_blocked = is_conflict || file_above.is_some() || below.find(stays).is_some();
        plan.pulls.push(match remote.get(path).filter(|_| is_blocked) {
            Some(theirs) => {
                let copy = free_copy_path(path, file_above, theirs, local, remote);
                let before = local.get(&copy).cloned();
                let copy = Change { path: copy, before, after: Some(theirs.clone()) };
                Pull { change: copy, then: Some(change(path, remote, local)) }
            }
            None => Pull { change: change(path, local, remote), then: None },
        });
    }
    plan
}

/// The name depends only on the versions, so a sync that is repeated makes no second copy.
fn free_copy_path(
    path: &RelPath,
    file_above: Option<&RelPath>,
    theirs: &Entry,
    local: &Tree,
    remote: &Tree,
) -> RelPath {
    let mut attempt = 0;
    loop {
        let copy = match file_above {
            // All that the session has in that folder stays together.
            Some(file) => marked(file, "conflict", fingerprint((local.get(file), attempt)))
                .join(path.after(file.as_bytes())),
            None => marked(path, "conflict", fingerprint((theirs, attempt))),
        };
        if [local, remote].iter().all(|tree| tree.get(&copy).is_none_or(|entry| entry == theirs)) {
            return copy;
        }
        attempt += 1;
    }
}

/// A path beside `path`. The mark comes last, so that no tool takes the copy for source or settings.
pub fn marked(path: &RelPath, mark: &str, hash: [u8; 8]) -> RelPath {
    let name = path.name();
    let limit = str::from_utf8(name)
        .map_or(MAX_STEM_BYTES, |name| name.floor_char_boundary(MAX_STEM_BYTES));
    let mark = format!(".{mark}-{}", hex::encode(&hash[..4]));
    path.parent().join(&[&name[..name.len().min(limit)], mark.as_bytes()].concat())
}
