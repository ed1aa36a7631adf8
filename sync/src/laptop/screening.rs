//! Sorts a round's pulls into those to make, those that wait for the person, and those that are refused.

use std::collections::BTreeSet;

use anyhow::Result;

use super::{
    guard::{Guard, Verdict},
    local::Local,
    pair::{Amount, Pair},
    peer::Peer,
    report::{Answers, Held, Reason, Report},
    store::Store,
};
use crate::{
    folder::Failure,
    ignore,
    merge::Pull,
    path::{RelPath, canonical_name},
    tree::{Entry, Skip, Tree, fingerprint},
};

/// How much the guest may put on the laptop's disk between two questions.
const ALLOWANCE: Amount = Amount { files: 100_000, bytes: 2 << 30 };
/// Losing up to this many files is ordinary work, even in a small folder.
const FEW_FILES: usize = 10;

pub struct Screening<'a> {
    pub local: &'a Local,
    pub pair: &'a mut Pair,
    pub incoming: &'a Store,
    pub answers: &'a Answers,
    pub report: &'a mut Report,
    /// Whether another round has work to do.
    pub is_unfinished: bool,
}

impl Screening<'_> {
    /// Returns the pulls to make, whose contents are then in `incoming`.
    pub fn run<'p>(&mut self, peer: &mut Peer, pulls: &'p [Pull]) -> Result<Vec<&'p Pull>> {
        let mut guard = Guard::new(self.local, pulls);
        let mut candidates = Vec::new();
        for pull in pulls {
            match guard.check_path(pull) {
                Verdict::Ignore => {}
                Verdict::Refuse(why) => self.skip(pull, why),
                verdict => candidates.push((pull, verdict)),
            }
        }
        let all = Vec::from_iter(candidates.iter().map(|(pull, _)| *pull));
        if !self.is_within_allowance(&all) {
            return Ok(Vec::new());
        }
        let mut seen = BTreeSet::new();
        let files = all.iter().filter_map(|pull| Some((pull.source(), pull.change.new_content()?)));
        let missing =
            files.filter(|(_, it)| seen.insert((it.sha256, it.size)) && !self.incoming.has(*it));
        peer.fetch(&Vec::from_iter(missing), self.incoming)?;

        let mut allowed = Vec::new();
        for (pull, of_path) in candidates {
            if pull.change.new_content().is_some_and(|content| !self.incoming.has(content)) {
                self.skip(pull, &Failure::Changed.to_string());
                self.is_unfinished = true;
                continue;
            }
            match (guard.check_content(&pull.change, self.incoming), of_path) {
                (Verdict::Refuse(why), _) => self.skip(pull, why),
                (Verdict::Hold(reason), _) | (_, Verdict::Hold(reason)) => {
                    if reason == Reason::Unignores {
                        self.withhold_what_is_ignored(&pull.change.path);
                    }
                    if self.ask(reason, &[pull], fingerprint(&pull.change)) {
                        allowed.push(pull);
                    }
                }
                _ => allowed.push(pull),
            }
        }
        if has_lost_most(&self.pair.state.base, &peer.tree, &all) {
            let deletions =
                Vec::from_iter(allowed.extract_if(.., |pull| pull.change.after.is_none()));
            let subject = fingerprint(Vec::from_iter(deletions.iter().map(|pull| &pull.change)));
            if !deletions.is_empty() && self.ask(Reason::DeletesMost, &deletions, subject) {
                allowed.extend(deletions);
            }
        }
        Ok(allowed)
    }

    fn is_within_allowance(&mut self, pulls: &[&Pull]) -> bool {
        let add = |sum: Amount, pull: &&Pull| sum.plus(pull.change.after.as_ref());
        let total = pulls.iter().fold(self.pair.state.received, add);
        if pulls.is_empty() || total.files <= ALLOWANCE.files && total.bytes <= ALLOWANCE.bytes {
            return true;
        }
        // The code outlasts small changes, or an agent at work would outrun every answer.
        let scale = [total.files, total.bytes].map(u64::checked_ilog2);
        let is_accepted =
            self.ask(Reason::TooMuch, pulls, fingerprint((self.pair.state.received, scale)));
        if is_accepted {
            self.pair.state.received = Amount::default();
        }
        is_accepted
    }

    /// Says whether the person has accepted. Without an answer, the pulls are held.
    fn ask(&mut self, reason: Reason, pulls: &[&Pull], subject: [u8; 8]) -> bool {
        let code = hex::encode(&fingerprint((self.pair.state.salt, subject))[..4]);
        let is_accepted = self.answers.accept.contains(&code);
        if !is_accepted && !self.answers.reject.contains(&code) {
            let changes = pulls.iter().map(|pull| pull.change.clone()).collect();
            self.report.held.push(Held { code, reason, changes });
            return false;
        }
        for pull in pulls.iter().filter(|_| !is_accepted) {
            // With the session's version as the base, the laptop's version counts as an edit of it.
            self.pair.set_base(pull.source(), pull.change.after.as_ref());
            self.is_unfinished = true;
        }
        self.report.answered.insert(code);
        is_accepted
    }

    /// However the new rules reach the laptop, as by an answer or by a merge of the session's commits,
    /// they expose nothing that is ignored now.
    fn withhold_what_is_ignored(&mut self, rules: &RelPath) {
        let is_nested = canonical_name(rules.name()) == ignore::FILE;
        let folder = if is_nested { rules.parent() } else { RelPath::default() };
        let state = &mut self.pair.state;
        let ignored = self.local.scanner.tree.range::<RelPath, _>(folder.descendants());
        let ignored = ignored.filter(|(_, entry)| **entry == Entry::Skipped(Skip::Ignored));
        state.withheld.extend(ignored.map(|(path, _)| path.clone()));
    }

    fn skip(&mut self, pull: &Pull, why: &str) {
        self.report.skipped.insert(pull.source().clone(), why.to_owned());
    }
}

/// A file that has only been renamed is not lost. `rm -r *` spares hidden files, so those are not asked for.
fn has_lost_most(base: &Tree, remote: &Tree, pulls: &[&Pull]) -> bool {
    let deleted = pulls.iter().filter(|pull| pull.change.after.is_none());
    if deleted.clone().count() < 2 {
        return false;
    }
    let hashes =
        BTreeSet::from_iter(remote.values().filter_map(Entry::content).map(|it| it.sha256));
    let is_lost =
        |pull: &&&Pull| pull.change.old_content().is_none_or(|it| !hashes.contains(&it.sha256));
    let lost = deleted.filter(is_lost).count();
    let is_emptied =
        remote.iter().all(|(path, it)| path.as_bytes().starts_with(b".") || it.is_skipped());
    lost > 1 && is_emptied || lost > FEW_FILES && 2 * lost > base.len()
}
