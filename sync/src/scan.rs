//! Keeps the [`Tree`] of a folder up to date. Only the folders that have changed are listed again, and
//! only the files that have changed are read again.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fs,
    io::{self, ErrorKind, Read},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::Path,
    time::SystemTime,
};

use anyhow::{Context, Result, ensure};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::{
    folder::{self, Folder, Stat},
    ignore::{self, Rules},
    path::{self, DRAFT_PREFIX, RelPath},
    tree::{Entry, MAX_ENTRIES, Skip, Tree},
};

const MAX_NAME_BYTES: usize = 255;
const MAX_IGNORE_BYTES: u64 = 8 << 20;

/// Is told of each folder just before it is listed.
pub type OnEnter<'a> = &'a mut dyn FnMut(&RelPath);

#[derive(Default)]
pub struct Scanner {
    pub tree: Tree,
    pub rules: Rules,
    /// Treated as ignored, whatever the rules say.
    withheld: BTreeSet<RelPath>,
    folders: BTreeMap<RelPath, Listed>,
    files: HashMap<RelPath, Seen>,
    /// Whether a `.gitignore` has changed since this was last cleared.
    pub have_rules_changed: bool,
}

#[derive(Default)]
struct Listed {
    /// `None` if the folder must be listed again.
    stat: Option<Stat>,
    inode: u64,
    names: BTreeSet<Vec<u8>>,
    /// Set for an ignored folder that is entered for the tracked files in it.
    skip: Option<Skip>,
}

#[derive(Serialize, Deserialize)]
struct Seen {
    /// `None` if the file must be read again.
    stat: Option<Stat>,
    entry: Entry,
}

impl Scanner {
    /// Starts from the hashes that [`Self::save_cache`] has written, if they can be read.
    pub fn with_cache(file: &Path) -> Self {
        let files = fs::read(file).ok().and_then(|json| serde_json::from_slice(&json).ok());
        Self { files: files.unwrap_or_default(), ..Self::default() }
    }

    /// A cache that is lost or cut short costs only time.
    pub fn save_cache(&self, file: &Path) {
        let _ = serde_json::to_vec(&self.files).map(|json| fs::write(file, json));
    }

    pub fn scan_all(
        &mut self,
        folder: &Folder,
        rules: Rules,
        withheld: BTreeSet<RelPath>,
        on_enter: OnEnter<'_>,
    ) -> Result<()> {
        *self = Self { rules, withheld, files: std::mem::take(&mut self.files), ..Self::default() };
        self.visit_folder(folder, &RelPath::default(), None, true, on_enter)?;
        self.files.retain(|path, _| self.tree.contains_key(path));
        Ok(())
    }

    /// The folders in which something has changed, found without any help from the system.
    pub fn poll(&self, folder: &Folder) -> BTreeSet<RelPath> {
        let differs = |path, stat: Option<Stat>| stat.is_none() || stat != folder.stat(path);
        let folders = self.folders.iter().filter(|(path, listed)| differs(*path, listed.stat));
        let files = self.files.iter().filter(|(path, seen)| differs(*path, seen.stat));
        folders.map(|(path, _)| path.clone()).chain(files.map(|(path, _)| path.parent())).collect()
    }

    pub fn refresh(
        &mut self,
        folder: &Folder,
        changed: &BTreeSet<RelPath>,
        on_enter: OnEnter<'_>,
    ) -> Result<()> {
        for path in changed {
            if let Some(skip) = self.folders.get(path).map(|listed| listed.skip) {
                self.visit_folder(folder, path, skip, false, on_enter)?;
            }
        }
        Ok(())
    }

    /// The folders below the root that have a `.git`.
    pub fn nested_checkouts(&self) -> BTreeSet<RelPath> {
        let found = self.folders.iter().filter(|(_, listed)| listed.names.contains(&b".git"[..]));
        found.map(|(path, _)| path.clone()).filter(|path| !path.is_root()).collect()
    }

    /// With `is_deep`, also lists the folders inside that are known already.
    fn visit_folder(
        &mut self,
        root: &Folder,
        path: &RelPath,
        skip: Option<Skip>,
        is_deep: bool,
        on_enter: OnEnter<'_>,
    ) -> Result<()> {
        on_enter(path);
        let now = SystemTime::now();
        let stat = root.stat(path);
        let mut listed = Listed {
            stat: stat.and_then(|stat| stat.if_settled(now)),
            inode: stat.map_or(0, |stat| stat.inode),
            names: BTreeSet::new(),
            skip,
        };
        let Contents { folder, children, ignore_text } = match Contents::read(root, path) {
            Ok(contents) if path.is_root() || !contents.is_git_directory() => contents,
            Err(error) if path.is_root() => return Err(error).context("cannot read the folder"),
            // A folder that has just gone is skipped for now. Its parent has changed, and is listed next.
            other => {
                let why = if other.is_ok() { Skip::Repository } else { Skip::Unreadable };
                self.skip(path, why);
                self.folders.insert(path.clone(), listed);
                return Ok(());
            }
        };
        let has_new_rules = self.rules.set_file(path, &ignore_text);
        self.have_rules_changed |= has_new_rules;
        self.tree.remove(path);
        self.files.remove(path);

        listed.names = children.iter().map(|(name, _)| name.clone()).collect();
        let before = self.folders.remove(path).unwrap_or_default();
        before.names.difference(&listed.names).for_each(|name| self.forget(&path.join(name)));
        let is_deep = is_deep || has_new_rules || before.inode != listed.inode;
        self.folders.insert(path.clone(), listed);

        for (name, is_folder) in children {
            let child = path.join(&name);
            let skip = skip.or_else(|| self.skip_of(&child, is_folder));
            if name == b".git" || name.starts_with(DRAFT_PREFIX.as_bytes()) {
                continue;
            } else if path::is_reserved(&name) {
                self.skip(&child, Skip::Repository);
            } else if let Some(why) = skip.filter(|_| !self.rules.is_tracked(&child, is_folder)) {
                self.skip(&child, why);
                if name == ignore::FILE.as_bytes() {
                    // An ignored file of rules must still be polled.
                    let stat = root.stat(&child).and_then(|stat| stat.if_settled(now));
                    self.files.insert(child, Seen { stat, entry: Entry::Skipped(why) });
                }
            } else if !is_folder {
                self.visit_file(folder.as_fd(), child);
            } else if is_deep || !self.is_listed(root, &child) {
                self.visit_folder(root, &child, skip, true, on_enter)?;
            }
        }
        ensure!(
            self.tree.len() <= MAX_ENTRIES,
            "the folder has more than {MAX_ENTRIES} files. Add what need not be synced to .gitignore"
        );
        Ok(())
    }

    fn visit_file(&mut self, folder: BorrowedFd<'_>, path: RelPath) {
        if self.folders.contains_key(&path) {
            self.forget(&path);
        }
        let now = SystemTime::now();
        let flags = rustix::fs::AtFlags::SYMLINK_NOFOLLOW;
        let stat = rustix::fs::statat(folder, path.name(), flags).ok().map(Stat::from);
        let is_current =
            |seen: &&Seen| stat.is_some() && seen.stat == stat && !seen.entry.is_skipped();
        if let Some(seen) = self.files.get(&path).filter(is_current) {
            self.tree.insert(path, seen.entry.clone());
            return;
        }
        let seen = match folder::describe(folder, path.name()) {
            Ok(Some((stat, entry))) => Seen { stat: stat.if_settled(now), entry },
            Ok(None) => return self.forget(&path),
            Err(_) => Seen { stat, entry: Entry::Skipped(Skip::Unreadable) },
        };
        self.tree.insert(path.clone(), seen.entry.clone());
        self.files.insert(path, seen);
    }

    fn skip_of(&self, path: &RelPath, is_folder: bool) -> Option<Skip> {
        match self.rules.matches(path, is_folder) {
            true => Some(Skip::Ignored),
            false => self.withheld.contains(path).then_some(Skip::Withheld),
        }
    }

    /// A folder that was made anew can have the old one's inode, but then has another time.
    fn is_listed(&self, root: &Folder, path: &RelPath) -> bool {
        self.folders.get(path).is_some_and(|it| it.stat.is_some() && it.stat == root.stat(path))
    }

    fn skip(&mut self, path: &RelPath, why: Skip) {
        self.forget(path);
        self.tree.insert(path.clone(), Entry::Skipped(why));
    }

    fn forget(&mut self, path: &RelPath) {
        self.tree.remove(path);
        self.files.remove(path);
        if let Some(listed) = self.folders.remove(path) {
            self.rules.set_file(path, b"");
            listed.names.iter().for_each(|name| self.forget(&path.join(name)));
        }
    }
}

struct Contents {
    folder: OwnedFd,
    children: Vec<(Vec<u8>, bool)>,
    ignore_text: Vec<u8>,
}

impl Contents {
    /// Fails if the folder's `.gitignore` cannot be read, since then nothing in the folder may be sent.
    fn read(root: &Folder, path: &RelPath) -> io::Result<Self> {
        let has_room = path.as_bytes().len() + MAX_NAME_BYTES < path::MAX_BYTES
            && path.names().count() < path::MAX_DEPTH;
        if !has_room {
            return Err(Errno::NAMETOOLONG.into());
        }
        let folder = root.enter(path)?;
        let children = folder::list(folder.as_fd())?;
        let mut ignore_text = Vec::new();
        match folder::open_file(&folder, ignore::FILE.as_bytes()) {
            Ok(file) if file.metadata()?.len() > MAX_IGNORE_BYTES => return Err(Errno::FBIG.into()),
            Ok(file) => _ = file.take(MAX_IGNORE_BYTES).read_to_end(&mut ignore_text)?,
            // Git, too, reads no rules from a link or a folder of that name.
            Err(error) if Errno::from_io_error(&error) == Some(Errno::LOOP) => {}
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidInput) => {
            }
            Err(error) => return Err(error),
        }
        Ok(Self { folder, children, ignore_text })
    }

    /// A bare repository, or the folder that a `.git` file leads to. Its `config` can hold credentials.
    fn is_git_directory(&self) -> bool {
        let has = |wanted: &str| self.children.iter().any(|(name, _)| name == wanted.as_bytes());
        has("HEAD") && (has("commondir") || has("objects") && has("refs"))
    }
}
