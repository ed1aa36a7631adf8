//! The session's side, which does as the laptop asks. Nothing here is a security control.

mod watcher;

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{Read, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use uuid::Uuid;

use self::watcher::Watcher;
use crate::{
    folder::{Failure, Folder},
    ignore::{Excludes, Rules},
    path::RelPath,
    scan::Scanner,
    tree::{self, Change, Tree},
    wire::{BATCH, Reply, Request, Wire},
};

/// Up to this many files are flushed one by one, which need not wait for what a build has written.
const FEW_FILES: usize = 16;

struct Server {
    wire: Wire,
    root: PathBuf,
    /// Beside the root, and on the same disk, so that a restore takes both back together.
    state: PathBuf,
    folder: Folder,
    scanner: Scanner,
    /// `None` until the whole folder has been scanned under the present excludes.
    watcher: Option<Watcher>,
    excludes: Excludes,
    /// What the laptop has been told.
    listed: Tree,
    /// The changes since the last commit.
    applied: Vec<Change>,
    failures: Vec<(RelPath, Failure)>,
}

/// Answers one laptop until its input ends.
pub fn serve(
    root: &Path,
    input: impl Read + Send + 'static,
    output: impl Write + Send + 'static,
) -> Result<()> {
    let name = root.file_name().context("the folder has no name")?;
    let state = root.with_file_name(format!(".{}.sync", name.display()));
    let mut server = Server {
        wire: Wire::new(input, output),
        root: root.to_owned(),
        folder: open(root, &state)?,
        scanner: Scanner::with_cache(&state.join("cache")),
        state,
        watcher: None,
        excludes: Excludes::default(),
        listed: Tree::new(),
        applied: Vec::new(),
        failures: Vec::new(),
    };
    while !server.wire.has_ended()? {
        let request = server.wire.receive()?;
        server.answer(request)?;
        server.wire.flush()?;
    }
    server.scanner.save_cache(&server.state.join("cache"));
    Ok(())
}

/// A folder that has to be made anew loses its stamps, so the laptop fills it again.
fn open(root: &Path, state: &Path) -> Result<Folder> {
    if !root.exists() {
        let _ = fs::remove_dir_all(state);
    }
    fs::create_dir_all(root)
        .and_then(|()| Folder::open(root, &Uuid::new_v4().to_string()))
        .with_context(|| format!("cannot open {}", root.display()))
}

impl Server {
    fn answer(&mut self, request: Request) -> Result<()> {
        match request {
            Request::Exclude(excludes) => {
                self.excludes = excludes;
                self.watcher = None;
            }
            Request::List { pair } => self.list(pair)?,
            Request::Fetch(files) => {
                for (path, size) in files {
                    self.wire.send_body(self.folder.read(&path).ok(), size)?;
                }
            }
            Request::Apply(change) => {
                let is_durable = self.applied.len() < FEW_FILES;
                let apply = |body: &mut dyn Read| self.folder.apply(&change, body, is_durable);
                match self.wire.receive_body(u64::MAX, apply)? {
                    Ok(()) => self.applied.push(change),
                    Err(failure) => self.failures.push((change.path, failure)),
                }
            }
            Request::Commit { pair, stamp } => self.commit(pair, stamp)?,
        }
        Ok(())
    }

    fn list(&mut self, pair: Uuid) -> Result<()> {
        if self.refresh()? {
            let tree = &self.scanner.tree;
            let changed = tree::differences(&self.listed, tree);
            let changed =
                Vec::from_iter(changed.map(|path| (path.clone(), tree.get(path).cloned())));
            for batch in changed.chunks(BATCH) {
                self.wire.send(&Reply::Entries(batch.to_vec()))?;
            }
            changed
                .iter()
                .for_each(|(path, entry)| tree::set(&mut self.listed, path, entry.as_ref()));
        }
        let stamp = fs::read_to_string(self.state.join(pair.to_string())).unwrap_or_default();
        Ok(self.wire.send(&Reply::Listed { stamp: stamp.parse().unwrap_or(0) })?)
    }

    /// Says whether anything may have changed.
    fn refresh(&mut self) -> Result<bool> {
        if !self.folder.is_at(&self.root) {
            self.folder = open(&self.root, &self.state)?;
            self.watcher = None;
        }
        let Some(watcher) = &mut self.watcher else {
            let watcher = self.watcher.insert(Watcher::new(&self.root)?);
            let rules = Rules::new(&self.excludes, false);
            self.scanner
                .scan_all(&self.folder, rules, BTreeSet::new(), &mut |it| watcher.add(it))?;
            return Ok(true);
        };
        let changed = watcher.take_changed().unwrap_or_else(|| self.scanner.poll(&self.folder));
        self.scanner.refresh(&self.folder, &changed, &mut |it| watcher.add(it))?;
        Ok(!changed.is_empty())
    }

    fn commit(&mut self, pair: Uuid, stamp: u64) -> Result<()> {
        let applied = std::mem::take(&mut self.applied);
        for change in applied.iter().filter(|change| change.after.is_none()) {
            self.folder.prune(&change.path, &BTreeSet::new());
        }
        // After a crash, a file whose content never reached the disk would look like an edit.
        if applied.len() > FEW_FILES {
            rustix::fs::syncfs(File::open(&self.root)?)?;
        }
        // A stamp that cannot be stored, as on a full disk, only makes the laptop more careful.
        let _ = self.store_stamp(pair, stamp);
        Ok(self.wire.send(&Reply::Committed(std::mem::take(&mut self.failures)))?)
    }

    fn store_stamp(&self, pair: Uuid, stamp: u64) -> Result<()> {
        fs::create_dir_all(&self.state)?;
        let mut draft = tempfile::NamedTempFile::new_in(&self.state)?;
        draft.write_all(stamp.to_string().as_bytes())?;
        draft.persist(self.state.join(pair.to_string()))?;
        Ok(())
    }
}
