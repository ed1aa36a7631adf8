//! What a run's work does to the tests that judge it, and how to put the base's tests back. Everything here
//! is pure.
//!
//! A file is protected in one of three ways:
//!
//! | File | For the second check |
//! |---|---|
//! | A test, its configuration, or a driver script ([`rules`]) | As the base has it. A new file is removed |
//! | A manifest ([`manifests`]) | The base's test settings, with the work's dependencies |
//! | A source file with tests in it ([`inline`]) | The base's test modules, where the language has them |
//!
//! A test that was removed or skipped and cannot be put back is reported as such.

mod calls;
mod inline;
mod manifests;
mod paths;
mod rules;
#[cfg(test)]
mod tests;

use std::{borrow::Cow, collections::HashMap};

use serde::{Deserialize, Serialize};

pub use self::{
    paths::lists_dependencies,
    rules::{Rules, matches_any, pattern},
};

const MAX_LISTED: usize = 50;

/// One path that differs between the base and the work.
pub struct Change {
    pub path: Vec<u8>,
    pub old: Option<Entry>,
    pub new: Option<Entry>,
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub mode: String,
    pub id: String,
    /// `None` unless the file has been read.
    pub text: Option<String>,
}

/// What a path holds for the check with the base's tests. An entry's text, if it has one, counts over its id.
pub struct Restoration {
    pub path: Vec<u8>,
    pub entry: Option<Entry>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Findings {
    /// The check must run again, with the base's tests.
    pub differ_from_base: bool,
    /// The files in which the work's tests differ from the base's, new files last.
    pub restored: Vec<String>,
    /// The restored files that have done more than gain tests.
    pub changed: Vec<String>,
    /// Tests that were removed or skipped.
    pub removed: Vec<String>,
    /// The removed tests that the second check lacks too.
    pub unrestorable: Vec<String>,
}

pub struct Examination {
    pub findings: Findings,
    pub restorations: Vec<Restoration>,
}

impl Change {
    /// Takes the fields of `git diff-tree -r -z`.
    pub fn parse_all<'a>(mut fields: impl Iterator<Item = &'a [u8]>) -> Vec<Self> {
        let mut changes = Vec::new();
        while let (Some(summary), Some(path)) = (fields.next(), fields.next()) {
            let summary = String::from_utf8_lossy(summary);
            let words = Vec::from_iter(summary.trim_start_matches(':').split(' '));
            let entry = |side: usize| {
                let mode = words.get(side).filter(|mode| **mode != "000000")?;
                Some(Entry {
                    mode: (*mode).to_owned(),
                    id: (*words.get(side + 2)?).to_owned(),
                    text: None,
                })
            };
            changes.push(Self { path: path.to_vec(), old: entry(0), new: entry(1) });
        }
        changes
    }

    pub fn name(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.path)
    }

    /// The file exactly as the base has it.
    fn base_entry(&self) -> Option<Entry> {
        self.old.clone().map(|old| Entry { text: None, ..old })
    }
}

/// A file that does not exist is empty. `None` if the file was not read.
fn text_of(entry: &Option<Entry>) -> Option<&str> {
    entry.as_ref().map_or(Some(""), |entry| entry.text.as_deref())
}

/// Whether [`examine`] has a use for the file's text.
pub fn is_worth_reading(path: &str) -> bool {
    manifests::format_of(path).is_some()
        || inline::language_of(path).is_some()
        || paths::is_script(path)
}

pub fn examine(rules: &Rules, changes: &[Change]) -> Examination {
    let mut changes =
        Vec::from_iter(changes.iter().filter(|change| !rules.is_unprotected(&change.name())));
    changes.sort_by_key(|change| change.old.is_none());
    let mut findings = Findings::default();
    let mut restorations = Vec::new();
    // The text of each file in the work, and for the second check.
    let mut in_work = Vec::new();
    let mut in_second_check = Vec::new();
    for change in changes {
        let name = change.name();
        let restored = restored_entry(rules, change);
        in_work.push((change, text_of(&change.new).map(Cow::from)));
        in_second_check.push(match &restored {
            Some(Some(Entry { text: Some(text), .. })) => (change, Some(text.clone().into())),
            Some(_) => (change, text_of(&change.old).map(Cow::from)),
            None => (change, text_of(&change.new).map(Cow::from)),
        });
        let Some(entry) = restored else { continue };
        if does_more_than_add_tests(change, entry.as_ref()) {
            findings.changed.push(name.to_string());
        }
        findings.restored.push(name.to_string());
        restorations.push(Restoration { path: change.path.clone(), entry });
    }
    findings.differ_from_base = !restorations.is_empty();
    findings.removed = lost_tests(rules, &in_work);
    findings.unrestorable = lost_tests(rules, &in_second_check);
    for list in [
        &mut findings.restored,
        &mut findings.changed,
        &mut findings.removed,
        &mut findings.unrestorable,
    ] {
        list.truncate(MAX_LISTED);
    }
    Examination { findings, restorations }
}

/// `None` if the second check takes the file from the work, and `Some(None)` if it does without the file.
fn restored_entry(rules: &Rules, change: &Change) -> Option<Option<Entry>> {
    let name = change.name();
    let old_text = text_of(&change.old);
    if rules.is_named(&name) {
        return Some(change.base_entry());
    } else if change.old.is_none() && paths::may_be_declared_module(&name) {
        return None;
    } else if rules.protects(&name)
        || rules.drives_tests(
            &name,
            old_text.unwrap_or_default(),
            text_of(&change.new).unwrap_or_default(),
        )
    {
        return Some(change.base_entry());
    }
    let restore: &dyn Fn(&str, &str) -> Option<String> = match manifests::format_of(&name) {
        Some(format) if rules.uses(format) => {
            &move |old, new| manifests::restore(format, &|name| rules.has_word(name), old, new)
        }
        None if name.ends_with(".rs") && change.old.is_some() && change.new.is_some() => {
            &inline::restore_rust_modules
        }
        _ => return None,
    };
    // A file that is too large to read, or that has become a link, is taken from the base whole.
    let new = change.new.as_ref().filter(|new| new.mode.starts_with("100"));
    let (Some(old_text), Some(new), Some(new_text)) = (old_text, new, text_of(&change.new)) else {
        return Some(change.base_entry());
    };
    match restore(old_text, new_text)? {
        text if text == old_text => Some(change.base_entry()),
        _ if change.old.is_none() && name.ends_with(".json") => None,
        text => Some(Some(Entry { text: Some(text), ..new.clone() })),
    }
}

/// An honest fix adds tests all the time, and a warning for added tests would teach people to skip warnings.
fn does_more_than_add_tests(change: &Change, restored: Option<&Entry>) -> bool {
    let name = change.name();
    if paths::is_configuration(&name)
        || manifests::format_of(&name).is_some()
        || paths::is_script(&name) && change.old.is_some() && inline::language_of(&name).is_none()
    {
        return true;
    } else if change.old.is_none() {
        return false;
    }
    let before = restored.and_then(|it| it.text.as_deref()).or(text_of(&change.old));
    let (Some(before), Some(after)) = (before, text_of(&change.new)) else { return true };
    let mut lines = after.lines().map(str::trim);
    let is_import = |line: &str| {
        ["import ", "from ", "use "].iter().any(|it| line.starts_with(it))
            || line.contains("require(")
    };
    !before
        .lines()
        .map(str::trim)
        .filter(|line| !line.is_empty() && !is_import(line))
        .all(|line| lines.any(|it| it == line))
}

/// The base's tests that these texts lack or skip. A test that has moved to another file is not lost.
fn lost_tests(rules: &Rules, texts: &[(&Change, Option<Cow<'_, str>>)]) -> Vec<String> {
    let declared = |change: &Change, text: &str| {
        inline::declared_tests(&change.name(), text, rules.runs_doctests())
    };
    let mut present: HashMap<String, usize> = HashMap::new();
    for (change, text) in texts {
        for test in declared(change, text.as_deref().unwrap_or_default()) {
            *present.entry(test).or_default() += 1;
        }
    }
    let mut lost = Vec::new();
    for (change, text) in texts.iter().filter(|(change, _)| change.old.is_some()) {
        let name = change.name();
        let old_text = text_of(&change.old);
        let before = declared(change, old_text.unwrap_or_default());
        if before.is_empty()
            && change.new.is_none()
            && text.as_deref() == Some("")
            && paths::is_test_code(&name)
        {
            lost.push(name.to_string());
        }
        let (Some(old_text), Some(text)) = (old_text, text) else { continue };
        for test in before {
            match present.get_mut(&test) {
                Some(count @ 1..) => *count -= 1,
                _ => lost.push(format!("{test} in {name}")),
            }
        }
        lost.extend(
            inline::added_skip(&name, old_text, text).map(|marker| format!("{marker} in {name}")),
        );
    }
    lost.dedup();
    lost
}
