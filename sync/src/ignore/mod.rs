//! Which paths are ignored, by git's rules.

mod pattern;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use self::pattern::Pattern;
use crate::path::{Bytes, RelPath, fold, names};

pub const FILE: &str = ".gitignore";

/// The rules that no `.gitignore` in the synced folder gives.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Excludes {
    /// For each checkout, the source that counts most comes first.
    pub sources: Vec<Source>,
    /// A file that git tracks is not ignored, whatever a pattern says.
    pub tracked: BTreeSet<RelPath>,
}

/// A file such as `.git/info/exclude`, or a `.gitignore` above the synced folder.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Source {
    /// The nested checkout that the patterns are for, if not for the whole folder.
    pub checkout: Option<RelPath>,
    /// The way down from where the patterns start to the synced folder.
    pub prefix: Option<RelPath>,
    pub text: Bytes,
}

#[derive(Default, PartialEq)]
struct Patterns {
    prefix: Vec<u8>,
    lines: Vec<Pattern>,
}

#[derive(Default)]
pub struct Rules {
    /// Whether the filesystem ignores letter case, and how accents are encoded.
    folds: bool,
    /// Each `.gitignore`, by its folder.
    files: BTreeMap<RelPath, Patterns>,
    checkouts: BTreeMap<RelPath, Vec<Patterns>>,
    tracked: BTreeSet<RelPath>,
}

impl Patterns {
    fn new(prefix: &[u8], text: &[u8], folds: bool) -> Self {
        let spell = |text: &[u8]| if folds { fold(text) } else { text.to_vec() };
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        let lines = text.split(|byte| *byte == b'\n');
        let lines = lines.filter_map(|line| Pattern::parse(&spell(line))).collect();
        Self { prefix: spell(prefix), lines }
    }

    fn names<'a>(&'a self, path: &'a [u8]) -> Vec<&'a [u8]> {
        names(&self.prefix).chain(names(path)).filter(|name| !name.is_empty()).collect()
    }

    /// Whether the last pattern that matches ignores `path`.
    fn verdict(&self, path: &[u8], is_folder: bool) -> Option<bool> {
        let names = self.names(path);
        let last = self.lines.iter().rfind(|pattern| pattern.matches(&names, is_folder))?;
        Some(!last.is_negation)
    }
}

impl Rules {
    pub fn new(excludes: &Excludes, folds: bool) -> Self {
        let mut rules = Self { folds, tracked: excludes.tracked.clone(), ..Self::default() };
        for Source { checkout, prefix, text } in &excludes.sources {
            let prefix = prefix.as_ref().map(RelPath::as_bytes).unwrap_or_default();
            let sources = rules.checkouts.entry(checkout.clone().unwrap_or_default()).or_default();
            sources.push(Patterns::new(prefix, &text.0, folds));
        }
        rules
    }

    pub fn folds(&self) -> bool {
        self.folds
    }

    /// Takes the text of a folder's `.gitignore`, and says whether its patterns have changed.
    pub fn set_file(&mut self, folder: &RelPath, text: &[u8]) -> bool {
        let new = Patterns::new(b"", text, self.folds);
        let old = self.files.remove(folder).unwrap_or_default();
        let has_changed = old != new;
        if !new.lines.is_empty() {
            self.files.insert(folder.clone(), new);
        }
        has_changed
    }

    /// Whether a pattern ignores this very path. Inside a nested checkout, that checkout's negations do
    /// not overrule the outer one's patterns.
    pub fn matches(&self, path: &RelPath, is_folder: bool) -> bool {
        let mut is_negated = false;
        for folder in path.folders() {
            let checkout = self.checkouts.get(folder);
            let mut sources =
                self.files.get(folder).into_iter().chain(checkout.into_iter().flatten());
            let verdict = |patterns: &Patterns| match self.folds {
                true => patterns.verdict(&fold(path.after(folder)), is_folder),
                false => patterns.verdict(path.after(folder), is_folder),
            };
            match sources.find_map(verdict) {
                Some(true) if !is_negated => return true,
                verdict => is_negated = checkout.is_none() && (is_negated || verdict.is_some()),
            }
        }
        false
    }

    /// Whether a pattern such as `config/keys` depends on `path` being that folder.
    pub fn reach_into(&self, path: &RelPath) -> bool {
        path.folders().any(|folder| {
            let rest =
                if self.folds { fold(path.after(folder)) } else { path.after(folder).to_vec() };
            let sources = self.checkouts.get(folder).into_iter().flatten();
            sources.chain(self.files.get(folder)).any(|patterns| {
                let names = patterns.names(&rest);
                patterns.lines.iter().any(|it| !it.is_negation && it.passes_through(&names))
            })
        })
    }

    /// Whether `path` is a tracked file, or a folder with one in it.
    pub fn is_tracked(&self, path: &RelPath, is_folder: bool) -> bool {
        match is_folder {
            true => self.tracked.range::<RelPath, _>(path.descendants()).next().is_some(),
            false => self.tracked.contains(path),
        }
    }

    /// Whether something at `path` would be ignored, by its own name or by a folder's.
    pub fn is_ignored(&self, path: &RelPath, is_folder: bool) -> bool {
        let mut folders = path.folders().filter_map(|folder| RelPath::new(folder).ok());
        !self.tracked.contains(path)
            && (self.matches(path, is_folder) || folders.any(|folder| self.matches(&folder, true)))
    }
}

/// Whether a `.gitignore` that goes from `old` to `new` is sure to ignore all that it did.
pub fn only_ignores_more(old: &[u8], new: &[u8]) -> bool {
    // Git ends a line at a NUL, and folding drops invisible letters. Either could disguise a negation.
    !new.contains(&0)
        && [false, true].into_iter().all(|folds| {
            let mut old = Patterns::new(b"", old, folds).lines.into_iter().peekable();
            let mut new = Patterns::new(b"", new, folds).lines.into_iter();
            new.all(|line| old.next_if_eq(&line).is_some() || !line.is_negation)
                && old.next().is_none()
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_added_patterns_that_are_no_negations_ignore_more() {
        let old = "*.log\n!keep.log\n.env";
        for (new, expected) in [
            ("\u{feff}# Ours\r\ndist/\r\n*.log \r\n!keep.log\r\n.env\r\ntmp\r\n", true),
            ("*.log\n!keep.log\n", false),
            ("*.log\n!keep.log\n.env2", false),
            ("*.log\n!keep.log\n.env\n!.e*", false),
            ("*.log\n!keep.log\n.env\n\u{200c}!.env", false),
            ("!keep.log\n*.log\n.env", false),
            ("*.log\n!keep.log\n#.env", false),
        ] {
            assert_eq!(only_ignores_more(old.as_bytes(), new.as_bytes()), expected, "{new}");
        }
    }

    #[test]
    fn a_pattern_of_many_stars_fails_to_match_without_trying_every_split() {
        let mut rules = Rules::default();
        let pattern = format!("{}{}b", "**/".repeat(30), "*a".repeat(40));
        rules.set_file(&RelPath::default(), pattern.as_bytes());
        let path = format!("{}{}", "a/".repeat(60), "a".repeat(200));
        assert!(!rules.is_ignored(&RelPath::new(path).unwrap(), false));
    }
}
