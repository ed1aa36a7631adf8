//! The guest, as the laptop sees it. Every answer is held to a limit.

use std::{
    collections::BTreeMap,
    io::{Read, Write},
};

use anyhow::{Context, Result, bail, ensure};
use uuid::Uuid;

use super::store::Store;
use crate::{
    folder::{Failure, Folder},
    ignore::Excludes,
    path::{MAX_BYTES, RelPath},
    tree::{self, Change, Content, Entry, MAX_ENTRIES, MAX_FILE_BYTES, Tree},
    wire::{BATCH, Reply, Request, Wire, misbehaved},
};

/// A listing may take every entry away, and bring as many others.
const MAX_BATCHES: usize = 2 * MAX_ENTRIES / BATCH;
const MAX_NAMES_BYTES: usize = 128 << 20;
const MAX_FAILURE_CHARS: usize = 200;

/// One connection to a guest. After any error, a new one is needed.
pub struct Peer {
    wire: Wire,
    pub(super) tree: Tree,
    pub(super) stamp: u64,
    /// The length of all paths and links in `tree`.
    names_bytes: usize,
    excludes: Option<Excludes>,
}

impl Peer {
    pub fn new(input: impl Read + Send + 'static, output: impl Write + Send + 'static) -> Self {
        let wire = Wire::new(input, output);
        Self { wire, tree: Tree::new(), stamp: 0, names_bytes: 0, excludes: None }
    }

    /// Whether the session's folder has nothing in it.
    pub fn is_empty(&mut self) -> Result<bool> {
        self.list(Uuid::nil(), &Excludes::default())?;
        Ok(self.tree.is_empty())
    }

    /// Brings `tree` up to date, and says whether it may have changed.
    pub(super) fn list(&mut self, pair: Uuid, excludes: &Excludes) -> Result<bool> {
        let is_new = self.excludes.as_ref() != Some(excludes);
        if is_new {
            self.wire.send(&Request::Exclude(excludes.clone()))?;
            self.excludes = Some(excludes.clone());
        }
        self.wire.send(&Request::List { pair })?;
        self.wire.flush()?;
        for batches in 0..=MAX_BATCHES {
            match self.wire.receive()? {
                Reply::Entries(entries) => {
                    entries.iter().try_for_each(|(path, entry)| self.note(path, entry.as_ref()))?;
                }
                Reply::Listed { stamp } => {
                    self.stamp = stamp;
                    ensure!(self.tree.len() <= MAX_ENTRIES, too_many());
                    return Ok(is_new || batches > 0);
                }
                Reply::Committed(_) => bail!(misbehaved("the wrong answer")),
            }
        }
        bail!(too_many())
    }

    /// A file that does not come as it was listed is left out of `store`.
    pub(super) fn fetch(&mut self, files: &[(&RelPath, Content)], store: &Store) -> Result<()> {
        for batch in files.chunks(BATCH) {
            let wanted = batch.iter().map(|(path, content)| ((*path).clone(), content.size));
            self.wire.send(&Request::Fetch(wanted.collect()))?;
            self.wire.flush()?;
            for (_, content) in batch {
                self.wire
                    .receive_body(content.size, |body| store.add(*content, body, false))?
                    .with_context(|| format!("cannot write to {}", store.0.display()))?;
            }
        }
        Ok(())
    }

    /// Has the guest make these changes and store `stamp`. Returns the changes that failed.
    pub(super) fn commit(
        &mut self,
        folder: &Folder,
        changes: &[Change],
        pair: Uuid,
        stamp: u64,
    ) -> Result<BTreeMap<RelPath, Failure>> {
        for change in changes {
            let size = change.new_content().map(|content| content.size);
            self.wire.send(&Request::Apply(change.clone()))?;
            self.wire
                .send_body(size.and_then(|_| folder.read(&change.path).ok()), size.unwrap_or(0))?;
        }
        self.wire.send(&Request::Commit { pair, stamp })?;
        self.wire.flush()?;
        let Reply::Committed(failures) = self.wire.receive()? else {
            bail!(misbehaved("the wrong answer"));
        };
        let shorten = |failure| match failure {
            Failure::Changed => Failure::Changed,
            Failure::Other(text) => {
                let text = text.chars().filter(|it| !it.is_control()).take(MAX_FAILURE_CHARS);
                Failure::Other(format!("the session says: {}", String::from_iter(text)))
            }
        };
        Ok(failures.into_iter().map(|(path, failure)| (path, shorten(failure))).collect())
    }

    fn note(&mut self, path: &RelPath, entry: Option<&Entry>) -> Result<()> {
        let is_within_limits = match entry {
            Some(Entry::File { content, .. }) => content.size <= MAX_FILE_BYTES,
            Some(Entry::Link(target)) => target.0.len() <= MAX_BYTES,
            Some(Entry::Skipped(_)) | None => true,
        };
        ensure!(is_within_limits, misbehaved("a file or a link that is too large"));
        let weight = |entry: Option<&Entry>| match entry {
            Some(Entry::Link(target)) => path.as_bytes().len() + target.0.len(),
            Some(_) => path.as_bytes().len(),
            None => 0,
        };
        self.names_bytes = self.names_bytes + weight(entry) - weight(self.tree.get(path));
        tree::set(&mut self.tree, path, entry);
        let has_room = self.names_bytes <= MAX_NAMES_BYTES && self.tree.len() <= 2 * MAX_ENTRIES;
        ensure!(has_room, too_many());
        Ok(())
    }
}

fn too_many() -> String {
    format!(
        "the session lists more than {MAX_ENTRIES} files, or their names are too long. Delete some \
         there, or add them to its .gitignore"
    )
}
