//! The rounds of a sync.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};

use super::{
    history::{History, Journal},
    local::Local,
    pair::Pair,
    peer::Peer,
    report::{Answers, Report},
    screening::Screening,
    store::Store,
};
use crate::{
    folder::Failure,
    ignore,
    merge::{self, Plan, Pull},
    tree::{Change, Content, Entry, Skip, skip_of},
    wire::BATCH,
};

/// A round can leave work for the next one, such as the copy from a conflict to send.
const MAX_ROUNDS: usize = 3;
const CACHE: &str = "cache";

/// One folder's side of its syncs with one session. It can outlast many connections.
pub struct Exchange {
    local: Local,
    pair: Pair,
    history: History,
    /// Contents from the guest, which wait here until they are allowed into the folder.
    incoming: Store,
    /// False until a sync has run to its end on what was last seen.
    is_settled: bool,
}

impl Exchange {
    pub fn open(root: &Path, records: &Path) -> Result<Self> {
        let pair = Pair::open(records)?;
        let _lock = pair.lock()?;
        let history = History::new(records);
        history.expire()?;
        Ok(Self {
            local: Local::open(root, &pair.state.id.to_string(), &records.join(CACHE))?,
            incoming: Store(records.join("incoming")),
            is_settled: false,
            history,
            pair,
        })
    }

    /// Carries the changes of both sides, and adds to `report` even if it then fails. If nothing has
    /// changed since the last call, this costs one poll and one question to the guest.
    pub fn run(&mut self, peer: &mut Peer, answers: &Answers, report: &mut Report) -> Result<()> {
        let was_settled = std::mem::take(&mut self.is_settled) && answers.codes().next().is_none();
        // The first look takes no lock, so that waiting for a paused session holds up no undo.
        if !was_settled || self.pair.reload()? || self.look(peer)? {
            let _lock = self.pair.lock()?;
            self.pair.reload()?;
            let mut journal = self.history.begin();
            for _ in 0..MAX_ROUNDS {
                self.look(peer)?;
                if !self.round(peer, answers, &mut journal, report)? {
                    break;
                }
            }
            if std::mem::take(&mut self.pair.state.must_replace) {
                self.pair.save()?;
            }
            let held = report.held.iter().flat_map(|held| &held.changes);
            self.incoming.retain(held.filter_map(Change::new_content));
        }
        self.is_settled = true;
        Ok(())
    }

    /// Where the content of a held change can be read.
    pub fn held_file(&self, content: Content) -> PathBuf {
        self.incoming.path(content)
    }

    /// How long it last took to find out whether the laptop's folder had changed.
    pub fn poll_time(&self) -> Duration {
        self.local.poll_time
    }

    /// Spares the next process from reading every file.
    pub fn save_cache(&self) {
        self.local.scanner.save_cache(&self.pair.records.join(CACHE));
    }

    fn look(&mut self, peer: &mut Peer) -> Result<bool> {
        let has_changed = self.local.look(&self.pair.state.withheld)?;
        Ok(peer.list(self.pair.state.id, &self.local.checkouts.guests_excludes)? || has_changed)
    }

    /// Says whether another round has work to do.
    fn round(
        &mut self,
        peer: &mut Peer,
        answers: &Answers,
        journal: &mut Journal,
        report: &mut Report,
    ) -> Result<bool> {
        let was_restored = peer.stamp < self.pair.state.stamp;
        if self.pair.state.must_replace {
            self.pair.state.base.clear();
            let files = peer.tree.iter().filter(|(_, entry)| !entry.is_skipped());
            files.for_each(|(path, entry)| self.pair.set_base(path, Some(entry)));
        } else if was_restored {
            report.moved.was_restored = true;
            self.pair.rewind_to(&peer.tree);
            // Before the guest's stamp catches up, and hides that it went back.
            self.pair.save()?;
        }
        let mut plan = merge::plan(&self.pair.state.base, &self.local.scanner.tree, &peer.tree);
        report.held.clear();
        self.note_skipped(peer, &plan, report);
        let withheld = self.pair.state.withheld.len();

        let mut is_unfinished = false;
        let mut allowed = Vec::new();
        if !plan.pulls.is_empty() {
            let Self { local, pair, incoming, .. } = self;
            let mut screening = Screening { local, pair, incoming, answers, report, is_unfinished };
            allowed = screening.run(peer, &plan.pulls)?;
            is_unfinished = screening.is_unfinished;
        }
        let has_records = is_unfinished || withheld != self.pair.state.withheld.len();
        if was_restored || has_records || !allowed.is_empty() || !plan.agreed.is_empty() {
            // The stamp moves before the base, so that no earlier state of the guest passes for current.
            self.push(peer, &[], report)?;
            for path in &plan.agreed {
                self.pair.set_base(path, peer.tree.get(path));
            }
            // What is withheld must be on the disk before the rules that would expose it.
            self.pair.save()?;
        }
        if !allowed.is_empty() {
            let pulled = self.pull(&mut allowed, journal, report);
            self.pair.save()?;
            let pulled = pulled?;
            is_unfinished |=
                pulled.len() < allowed.len() || pulled.iter().any(|it| it.then.is_some());
            plan.pushes.extend(pulled.iter().filter_map(|pull| pull.then.clone()));
        }

        plan.pushes.sort_by_key(|change| change.after.is_some());
        let sends_rules = plan.pushes.iter().any(|it| it.path.name() == ignore::FILE.as_bytes());
        is_unfinished |= sends_rules && !plan.unsent.is_empty();
        if !plan.pushes.is_empty() {
            let pushed = plan.pushes.chunks(BATCH).try_for_each(|batch| {
                self.push(peer, batch, report).map(|has_raced| is_unfinished |= has_raced)
            });
            self.pair.save().and(pushed)?;
        }
        Ok(is_unfinished)
    }

    /// Returns the pulls that were made.
    fn pull<'p>(
        &mut self,
        pulls: &mut [&'p Pull],
        journal: &mut Journal,
        report: &mut Report,
    ) -> Result<Vec<&'p Pull>> {
        pulls.sort_by_key(|pull| pull.change.after.is_some());
        let earlier = journal.changes.len();
        journal.changes.extend(pulls.iter().map(|pull| pull.change.clone()));
        let written = pulls.iter().filter(|pull| pull.change.after.is_some());
        let needed = BTreeSet::from_iter(written.flat_map(|pull| pull.change.path.folders()));
        journal.save()?;
        let mut made = Vec::new();
        for &pull in pulls.iter() {
            let Change { path, after, .. } = &pull.change;
            if let Err(failure) = self.keep_and_apply(&pull.change)? {
                report.skipped.insert(pull.source().clone(), failure.to_string());
                continue;
            }
            made.push(pull);
            self.pair.state.received = self.pair.state.received.plus(after.as_ref());
            if pull.then.is_some() {
                report.moved.conflicts.insert(pull.source().clone(), path.clone());
                continue;
            }
            self.pair.set_base(path, after.as_ref());
            if after.is_some() {
                report.moved.deleted.remove(path);
                report.moved.received.insert(path.clone());
            } else {
                self.local.folder.prune(path, &needed);
                report.moved.received.remove(path);
                report.moved.deleted.insert(path.clone());
            }
        }
        if made.len() < pulls.len() {
            journal.changes.truncate(earlier);
            journal.changes.extend(made.iter().map(|pull| pull.change.clone()));
            journal.save()?;
        }
        Ok(made)
    }

    /// The outer error is for old content that cannot be kept, which ends the sync.
    fn keep_and_apply(&self, change: &Change) -> Result<Result<(), Failure>> {
        let Self { local: Local { folder, .. }, history: History { kept, .. }, .. } = self;
        if let Some(old) = change.old_content().filter(|old| !kept.has(*old)) {
            let Ok(file) = folder.read(&change.path) else { return Ok(Err(Failure::Changed)) };
            let cannot = || format!("cannot keep {} in {}", change.path, kept.0.display());
            if !kept.add(old, file, true).with_context(cannot)? {
                return Ok(Err(Failure::Changed));
            }
        }
        Ok(folder.apply(change, self.incoming.open(change.new_content())?, true))
    }

    /// Says whether a file changed under one of the pushes.
    fn push(&mut self, peer: &mut Peer, changes: &[Change], report: &mut Report) -> Result<bool> {
        let stamp = self.pair.state.stamp + 1;
        let failures = peer.commit(&self.local.folder, changes, self.pair.state.id, stamp)?;
        self.pair.state.stamp = stamp;
        for Change { path, after, .. } in changes {
            if let Some(failure) = failures.get(path) {
                report.skipped.insert(path.clone(), failure.to_string());
            } else {
                self.pair.set_base(path, after.as_ref());
                report.moved.sent.insert(path.clone());
            }
        }
        Ok(failures.values().any(|failure| matches!(failure, Failure::Changed)))
    }

    fn note_skipped(&self, peer: &Peer, plan: &Plan, report: &mut Report) {
        let local = &self.local.scanner.tree;
        let unusual = |entry: &Entry| match entry {
            Entry::Skipped(Skip::Ignored | Skip::Special) | Entry::File { .. } | Entry::Link(_) => {
                None
            }
            Entry::Skipped(why) => Some(*why),
        };
        let theirs = peer.tree.iter().filter_map(|(path, entry)| Some((path, unusual(entry)?)));
        let theirs = theirs.filter(|(path, _)| skip_of(local, path).is_none());
        let unsent = plan.unsent.iter().filter_map(|path| Some((path, skip_of(&peer.tree, path)?)));
        let theirs =
            theirs.chain(unsent).map(|(path, why)| (path, format!("in the session, {why}")));
        let ours =
            local.iter().filter_map(|(path, entry)| Some((path, unusual(entry)?.to_string())));
        report.skipped = theirs.chain(ours).map(|(path, why)| (path.clone(), why)).collect();
    }
}
