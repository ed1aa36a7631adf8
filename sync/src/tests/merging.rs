//! Properties of the merge, over generated trees.

use proptest::{collection::vec, prelude::*, sample::select};

use super::seeded;
use crate::{
    merge::{Plan, plan},
    path::{Bytes, RelPath},
    tree::{self, Change, Content, Entry, Skip, Tree, skip_of},
};

type Edit = (RelPath, Option<Entry>);

fn edits(with_skips: bool) -> impl Strategy<Value = Vec<Edit>> {
    let path = select(vec!["a", "a/a", "a/b", "a/a/a", "a.b", "a0", "b", "b/a", "c"]);
    let entry = (0..12u8, any::<bool>()).prop_map(move |(kind, is_executable)| match kind {
        0..3 => None,
        3 => Some(Entry::Link(Bytes(vec![b'a' + u8::from(is_executable)]))),
        4 if with_skips => Some(Entry::Skipped(Skip::Ignored)),
        kind => {
            Some(Entry::File { content: Content { sha256: [kind; 32], size: 1 }, is_executable })
        }
    });
    vec((path.prop_map(|path| RelPath::new(path).unwrap()), entry), 0..7)
}

fn clashes(one: &RelPath, other: &RelPath) -> bool {
    let is_above = |one: &RelPath, other: &RelPath| other.folders().any(|it| it == one.as_bytes());
    is_above(one, other) || is_above(other, one)
}

/// As on a disk, a file and a folder cannot have the same path.
fn edited(tree: &Tree, edits: &[Edit]) -> Tree {
    let mut tree = tree.clone();
    for (path, entry) in edits {
        tree.retain(|other, _| !clashes(path, other));
        tree::set(&mut tree, path, entry.as_ref());
    }
    tree
}

fn apply<'a>(tree: &mut Tree, changes: impl Iterator<Item = &'a Change>) {
    let mut changes = Vec::from_iter(changes);
    changes.sort_by_key(|change| change.after.is_some());
    for Change { path, before, after } in changes {
        assert_eq!(tree.get(path), before.as_ref(), "{path}");
        if after.is_none() || !tree.keys().any(|other| clashes(path, other)) {
            tree::set(tree, path, after.as_ref());
        }
    }
}

/// Carries out one plan, and returns the base, the laptop's tree and the session's.
fn round([mut base, mut local, mut remote]: [Tree; 3]) -> [Tree; 3] {
    let Plan { pulls, pushes, agreed, .. } = plan(&base, &local, &remote);
    apply(&mut local, pulls.iter().map(|pull| &pull.change));
    let pushes = pushes.iter().chain(pulls.iter().filter_map(|pull| pull.then.as_ref()));
    apply(&mut remote, pushes.clone());
    let pulled = pulls.iter().map(|pull| pull.source());
    for path in pushes.map(|push| &push.path).chain(pulled).chain(&agreed) {
        if local.get(path) == remote.get(path) {
            tree::set(&mut base, path, local.get(path));
        }
    }
    [base, local, remote]
}

fn trees(with_skips: bool) -> impl Strategy<Value = [Tree; 3]> {
    (edits(false), edits(with_skips), edits(with_skips)).prop_map(|(start, ours, theirs)| {
        let base = edited(&Tree::new(), &start);
        [base.clone(), edited(&base, &ours), edited(&base, &theirs)]
    })
}

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn two_rounds_bring_the_sides_into_step(trees in trees(false)) {
        let [base, local, remote] = round(round(trees));
        prop_assert_eq!(&local, &remote);
        prop_assert_eq!(plan(&base, &local, &remote), Plan::default());
    }

    #[test]
    fn no_new_version_is_lost_and_the_laptops_keeps_its_path(trees in trees(true)) {
        let [base, ours, theirs] = trees.clone();
        let [_, local, remote] = round(round(trees));
        let is_new = |(path, entry): &(&RelPath, &Entry)| base.get(*path) != Some(*entry);
        for (path, entry) in ours.iter().filter(is_new) {
            prop_assert_eq!(local.get(path), Some(entry));
        }
        for (path, entry) in theirs.iter().filter(is_new) {
            let is_same = |it: &Entry| it == entry || it.content().is_some_and(|it| Some(it) == entry.content());
            prop_assert!(local.values().any(is_same) || remote.get(path) == Some(entry), "{path}");
        }
    }

    #[test]
    fn a_change_on_one_side_alone_is_carried_as_it_is(trees in trees(false)) {
        let [base, changed, _] = trees;
        let expected = [changed.clone(), changed.clone(), changed.clone()];
        prop_assert_eq!(&round([base.clone(), changed.clone(), base.clone()]), &expected);
        prop_assert_eq!(&round([base.clone(), base, changed]), &expected);
    }

    #[test]
    fn nothing_that_either_side_skips_is_touched(trees in trees(true)) {
        let [base, local, remote] = trees;
        let Plan { pulls, pushes, .. } = plan(&base, &local, &remote);
        for path in pushes.iter().map(|push| &push.path).chain(pulls.iter().map(|pull| pull.source())) {
            prop_assert!(skip_of(&local, path).or(skip_of(&remote, path)).is_none(), "{path}");
        }
    }
}
