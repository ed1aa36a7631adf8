//! Judges one change that the session wants on the laptop.

use std::{
    collections::{BTreeSet, HashMap},
    ffi::OsStr,
    hash::{BuildHasher, RandomState},
    io::Read,
    os::unix::ffi::OsStrExt,
};

use super::{
    autorun::{Autorun, Places, follow},
    local::Local,
    report::Reason,
    store::Store,
};
use crate::{
    ignore,
    merge::Pull,
    path::{RelPath, canonical_name, fold, is_reserved, names},
    tree::{Change, Entry, skip_of},
};

/// Every pattern is tried on every file, so a longer `.gitignore` needs the person's word.
const MAX_RULES_BYTES: u64 = 64 * 1024;
const MAX_HEAD_BYTES: u64 = 256;
const BELONGS_TO_GIT: &str = "it would belong to a repository, whose settings git obeys";

#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    Allow,
    /// Such a path takes no part, so nothing is said.
    Ignore,
    Refuse(&'static str),
    Hold(Reason),
}

pub struct Guard<'a> {
    local: &'a Local,
    autorun: Autorun,
    rule_files: Places,
    /// Where case is ignored: how each path and folder is spelled, by a hash of its folded form.
    spellings: HashMap<u64, &'a [u8]>,
    hasher: RandomState,
}

impl<'a> Guard<'a> {
    pub fn new(local: &'a Local, pulls: &[Pull]) -> Self {
        let mut guard = Self {
            local,
            autorun: Autorun::find(local),
            rule_files: Places::default(),
            spellings: HashMap::new(),
            hasher: RandomState::new(),
        };
        local.checkouts.rule_files.iter().for_each(|file| guard.rule_files.add(&local.root, file));
        if local.scanner.rules.folds() {
            // A deletion frees its spelling, for a rename that changes only the case.
            let deleted = pulls.iter().filter(|pull| pull.change.after.is_none());
            let deleted = BTreeSet::from_iter(deleted.map(|pull| &pull.change.path));
            for path in local.scanner.tree.keys().filter(|path| !deleted.contains(path)) {
                guard.claim_spelling(path);
            }
        }
        guard
    }

    /// Comes first, and needs no content.
    pub fn check_path(&mut self, pull: &'a Pull) -> Verdict {
        let Change { path, after, .. } = &pull.change;
        let rules = &self.local.scanner.rules;
        if path.names().any(is_reserved) {
            return Verdict::Refuse(BELONGS_TO_GIT);
        }
        // A link where an ignored folder belongs would catch what the person later saves there.
        let is_link = matches!(after, Some(Entry::Link(_)));
        let is_ignored = |is_folder| rules.is_ignored(pull.source(), is_folder);
        if is_ignored(false) || is_link && is_ignored(true) {
            return Verdict::Ignore;
        }
        if path.folders().any(|folder| self.has_head(folder)) {
            return Verdict::Refuse(BELONGS_TO_GIT);
        }
        if after.is_some() && rules.folds() && !self.claim_spelling(path) {
            return Verdict::Refuse("this disk takes its name for that of another file or folder");
        }
        let of_link = match after {
            Some(Entry::Link(target)) => self.check_link(path, &target.0),
            _ => Verdict::Allow,
        };
        match of_link {
            Verdict::Refuse(_) => of_link,
            _ if self.rule_files.covers(path) => Verdict::Hold(Reason::Unignores),
            _ if self.autorun.covers(path) => Verdict::Hold(Reason::RunsByItself),
            _ => of_link,
        }
    }

    /// For a change whose content is in `incoming`. A refusal or a hold from here overrules the path's.
    pub fn check_content(&self, change: &Change, incoming: &Store) -> Verdict {
        let start = |limit| read_start(incoming.open(change.new_content()).ok(), limit);
        let is_link = matches!(change.after, Some(Entry::Link(_)));
        let name = canonical_name(change.path.name());
        // No folder is a repository without this file, in whatever order the rest arrives.
        if name == "head" && (is_link || start(MAX_HEAD_BYTES).is_none_or(|text| is_head(&text))) {
            return Verdict::Refuse(BELONGS_TO_GIT);
        }
        if name != ignore::FILE {
            return Verdict::Allow;
        }
        let old = match change.old_content() {
            Some(_) => read_start(self.local.folder.read(&change.path).ok(), u64::MAX),
            None => Some(Vec::new()),
        };
        let new = start(MAX_RULES_BYTES).filter(|text| (text.len() as u64) < MAX_RULES_BYTES);
        match old.zip(new) {
            Some((old, new)) if !is_link && ignore::only_ignores_more(&old, &new) => Verdict::Allow,
            _ => Verdict::Hold(Reason::Unignores),
        }
    }

    fn check_link(&self, path: &RelPath, target: &[u8]) -> Verdict {
        const LEADS_OUT: Verdict = Verdict::Refuse("it is a link that leads out of the folder");
        let Local { root, scanner, .. } = self.local;
        let parts = Vec::from_iter(names(target).filter(|name| !matches!(*name, b"" | b".")));
        let ups = parts.iter().take_while(|name| **name == b"..").count();
        // A `..` after a name leads wherever a later link of that name makes it lead.
        if target.starts_with(b"/")
            || ups >= path.names().count()
            || parts[ups..].contains(&&b".."[..])
        {
            return LEADS_OUT;
        }
        let start = root.join(path.parent().as_path()).join(OsStr::from_bytes(target));
        let end = follow(&start).pop().unwrap_or_default();
        let Ok(end) = end.strip_prefix(root).map(|end| end.as_os_str().as_bytes()) else {
            return LEADS_OUT;
        };
        if parts.iter().copied().chain(names(end)).any(is_reserved) {
            return Verdict::Refuse("it is a link into a repository's own folder");
        }
        let is_ignored = |end: RelPath| {
            skip_of(&scanner.tree, &end).is_some() || scanner.rules.is_ignored(&end, true)
        };
        // What the person later saves through the link would land where no pattern covers it.
        match RelPath::new(end).is_ok_and(is_ignored) || scanner.rules.reach_into(path) {
            true => Verdict::Hold(Reason::LinksToIgnored),
            false => Verdict::Allow,
        }
    }

    /// Whether the folder is a git directory, or lacks only empty folders to be one.
    fn has_head(&self, folder: &[u8]) -> bool {
        let head = RelPath::new(folder).unwrap_or_default().join(b"HEAD");
        let text = read_start(self.local.folder.read(&head).ok(), MAX_HEAD_BYTES);
        text.is_some_and(|text| is_head(&text))
    }

    /// False if the path, or a folder of it, already has another spelling.
    fn claim_spelling(&mut self, path: &'a RelPath) -> bool {
        let keys = Vec::from_iter(path.lineage().map(|it| (self.hasher.hash_one(fold(it)), it)));
        let is_free =
            keys.iter().all(|(key, own)| self.spellings.get(key).is_none_or(|it| it == own));
        if is_free {
            self.spellings.extend(keys);
        }
        is_free
    }
}

fn read_start(source: Option<impl Read>, limit: u64) -> Option<Vec<u8>> {
    let mut start = Vec::new();
    source?.take(limit).read_to_end(&mut start).ok()?;
    Some(start)
}

/// Whether git would take this text for a `HEAD`.
fn is_head(text: &[u8]) -> bool {
    text.starts_with(b"ref:")
        || text.get(..40).is_some_and(|id| id.iter().all(u8::is_ascii_hexdigit))
}
