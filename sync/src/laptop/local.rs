//! The laptop's folder, as it is now. It is polled, which works alike on a Mac, on Linux and on a
//! network's disk.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};

use super::checkouts::Checkouts;
use crate::{folder::Folder, ignore::Rules, path::RelPath, scan::Scanner};

/// An editor or git may take a `.gitignore` away for a moment while it replaces that file.
const SETTLE_TIME: Duration = Duration::from_millis(250);
/// A long rebase changes the rules many times over.
const MAX_LOOKS: usize = 200;

pub struct Local {
    /// No part of the path is a link.
    pub root: PathBuf,
    pub folder: Folder,
    pub scanner: Scanner,
    pub checkouts: Checkouts,
    pub poll_time: Duration,
    ignores_case: bool,
    /// What was withheld at the last whole scan. `None` if such a scan is due.
    scanned_with: Option<BTreeSet<RelPath>>,
}

impl Local {
    pub fn open(root: &Path, writer: &str, cache: &Path) -> Result<Self> {
        let cannot = || format!("cannot open {}", root.display());
        let root = root.canonicalize().with_context(cannot)?;
        let folder = Folder::open(&root, writer).with_context(cannot)?;
        Ok(Self {
            ignores_case: cfg!(target_os = "macos") || folder.ignores_case(),
            checkouts: Checkouts::read(&root, BTreeSet::new())?,
            scanner: Scanner::with_cache(cache),
            scanned_with: None,
            poll_time: Duration::ZERO,
            root,
            folder,
        })
    }

    /// Brings the tree up to date, and says whether it may have changed. Returns only once the tree was
    /// made under the present rules.
    pub fn look(&mut self, withheld: &BTreeSet<RelPath>) -> Result<bool> {
        ensure!(self.folder.is_at(&self.root), "{} was moved or deleted", self.root.display());
        let mut has_changed = false;
        for _ in 0..MAX_LOOKS {
            let has_new_rules = if self.scanned_with.as_ref() == Some(withheld) {
                let started = Instant::now();
                let changed = self.scanner.poll(&self.folder);
                self.poll_time = started.elapsed();
                has_changed |= !changed.is_empty();
                self.scanner.have_rules_changed = false;
                self.scanner.refresh(&self.folder, &changed, &mut |_| {})?;
                self.scanner.have_rules_changed
            } else {
                let folds = self.ignores_case || self.checkouts.ignores_case;
                let rules = Rules::new(&self.checkouts.excludes, folds);
                self.scanner.scan_all(&self.folder, rules, withheld.clone(), &mut |_| {})?;
                self.scanned_with = Some(withheld.clone());
                has_changed = true;
                false
            };
            let nested = self.scanner.nested_checkouts();
            if has_new_rules || self.checkouts.is_stale(&nested) {
                let old =
                    std::mem::replace(&mut self.checkouts, Checkouts::read(&self.root, nested)?);
                if old.excludes != self.checkouts.excludes
                    || old.ignores_case != self.checkouts.ignores_case
                {
                    self.scanned_with = None;
                }
            }
            if has_new_rules {
                sleep(SETTLE_TIME);
            } else if self.scanned_with.is_some() {
                return Ok(has_changed);
            }
        }
        bail!("what is ignored in {} keeps changing. Try again", self.root.display())
    }
}
