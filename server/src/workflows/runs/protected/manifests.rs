//! Files that say both how tests are run and what a project needs. The first part is the base's to say,
//! and the second the work's.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::value::RawValue;
use toml::{Table, Value};

use super::paths::extension;

/// Sections of `package.json` that configure a test runner.
const JSON_SECTIONS: &[&str] = &["ava", "c8", "jest", "mocha", "nyc", "tap", "vitest"];
const PYPROJECT_KEYS: &[&[&str]] = &[
    &["tool", "pytest"],
    &["tool", "coverage"],
    &["tool", "tox"],
    &["tool", "poe"],
    &["tool", "pdm", "scripts"],
    &["tool", "hatch", "envs", "*", "scripts"],
    &["project", "entry-points", "pytest11"],
];
const CARGO_KEYS: &[&[&str]] = &[
    &["test"],
    &["package", "autotests"],
    &["lib", "test"],
    &["lib", "doctest"],
    &["lib", "harness"],
    &["bin", "*", "test"],
    &["bin", "*", "harness"],
    &["profile", "test"],
    &["workspace", "default-members"],
    &["workspace", "exclude"],
];
const INI_SECTIONS: &[&str] = &["[tool:pytest]", "[pytest]", "[coverage:", "[tox:", "[testenv"];
const COMPILED: &[&str] = &["c", "cc", "cpp", "h", "hpp", "o"];

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    /// JSON, with the key under which the manifest has its scripts.
    Json(&'static str),
    Toml(&'static [&'static [&'static str]]),
    Ini,
    Makefile,
}

/// Whether the check's command names a script.
type IsNamed<'a> = &'a dyn Fn(&str) -> bool;
type Object = BTreeMap<String, Box<RawValue>>;
type Scripts = BTreeMap<String, serde_json::Value>;

pub fn format_of(path: &str) -> Option<Format> {
    Some(match path.rsplit('/').next()? {
        "package.json" | "composer.json" => Format::Json("scripts"),
        "deno.json" => Format::Json("tasks"),
        "pyproject.toml" => Format::Toml(PYPROJECT_KEYS),
        "Cargo.toml" => Format::Toml(CARGO_KEYS),
        "setup.cfg" => Format::Ini,
        "Makefile" | "makefile" | "GNUmakefile" | "justfile" | "Justfile" => Format::Makefile,
        name if name.ends_with(".mk") || name.starts_with("Makefile.") => Format::Makefile,
        _ => return None,
    })
}

/// The work's manifest with the base's test settings. `None` if the manifest has those settings already. A
/// manifest that cannot be read is taken whole from the base.
pub fn restore(format: Format, is_named: IsNamed, old: &str, new: &str) -> Option<String> {
    let without_mark = |text| str::trim_start_matches(text, '\u{feff}');
    let restored = match format {
        Format::Json(scripts) => {
            restore_json(scripts, is_named, without_mark(old), without_mark(new)).ok()
        }
        Format::Toml(keys) => restore_toml(keys, without_mark(old), without_mark(new)),
        Format::Ini => Some(restore_ini(old, new)),
        Format::Makefile => Some(restore_makefile(old, new)),
    };
    restored.unwrap_or_else(|| Some(old.to_owned()))
}

/// The shell commands that the check runs through this manifest.
pub fn test_commands(format: Format, is_named: IsNamed, text: &str) -> String {
    match format {
        Format::Json(key) => {
            let scripts =
                parse_json(text).and_then(|object| scripts_of(&object, key)).unwrap_or_default();
            let used = used_scripts(is_named, &scripts).into_iter();
            Vec::from_iter(used.filter_map(|name| scripts.get(&name)?.as_str())).join("\n")
        }
        Format::Makefile => text.to_owned(),
        Format::Toml(_) | Format::Ini => String::new(),
    }
}

fn parse_json(text: &str) -> serde_json::Result<Object> {
    serde_json::from_str(if text.is_empty() { "{}" } else { text })
}

fn scripts_of(object: &Object, key: &str) -> serde_json::Result<Scripts> {
    serde_json::from_str(object.get(key).map_or("{}", |raw| raw.get()))
}

/// The scripts that the check names, the scripts that those scripts name in turn, and the hooks of each.
fn used_scripts(is_named: IsNamed, scripts: &Scripts) -> BTreeSet<String> {
    let is_used = |name: &&String| name.starts_with("test") || is_named(name);
    let mut used = BTreeSet::new();
    let mut next: Vec<String> = scripts.keys().filter(is_used).cloned().collect();
    while let Some(name) = next.pop() {
        for name in [format!("pre{name}"), format!("post{name}"), name] {
            if used.insert(name.clone())
                && let Some(command) = scripts.get(&name).map(ToString::to_string)
            {
                let words = Vec::from_iter(
                    command.split(|it: char| !it.is_alphanumeric() && !":_-".contains(it)),
                );
                next.extend(scripts.keys().filter(|it| words.contains(&it.as_str())).cloned());
            }
        }
    }
    used
}

/// Values stay as they are written, since the order of the keys in `exports` has a meaning.
fn restore_json(
    key: &str,
    is_named: IsNamed,
    old_text: &str,
    new: &str,
) -> serde_json::Result<Option<String>> {
    let old = parse_json(old_text)?;
    let new = parse_json(new)?;
    let mut restored = new.clone();
    for section in JSON_SECTIONS {
        restored.remove(*section);
        restored.extend(old.get_key_value(*section).map(|(name, raw)| (name.clone(), raw.clone())));
    }
    let old_scripts = scripts_of(&old, key)?;
    let mut scripts = scripts_of(&new, key)?;
    for name in used_scripts(is_named, &old_scripts) {
        scripts.remove(&name);
        scripts.extend(old_scripts.get(&name).map(|command| (name, command.clone())));
    }
    if scripts != scripts_of(&new, key)? {
        restored.insert(key.to_owned(), serde_json::value::to_raw_value(&scripts)?);
    }
    let value = |object: &Object| {
        serde_json::from_str::<serde_json::Value>(&serde_json::to_string(object)?)
    };
    Ok(match value(&restored)? {
        restored if restored == value(&new)? => None,
        restored if restored == value(&old)? => Some(old_text.to_owned()),
        _ => Some(serde_json::to_string_pretty(&restored)?),
    })
}

/// `None` if either manifest cannot be read.
fn restore_toml(keys: &[&[&str]], old_text: &str, new: &str) -> Option<Option<String>> {
    let old = Value::Table(old_text.parse().ok()?);
    let new = Value::Table(new.parse().ok()?);
    let mut restored = new.clone();
    for key in keys {
        copy_key(Some(&old), &mut restored, key);
    }
    // A member that leaves a workspace takes its tests along.
    let members = old.get("workspace").and_then(|it| it.get("members")?.as_array());
    if let Some(now) =
        restored.get_mut("workspace").and_then(|it| it.get_mut("members")?.as_array_mut())
    {
        let missing =
            Vec::from_iter(members.into_iter().flatten().filter(|it| !now.contains(it)).cloned());
        now.extend(missing);
    }
    Some(match restored {
        restored if restored == new => None,
        restored if restored == old => Some(old_text.to_owned()),
        restored => Some(toml::to_string(&restored).ok()?),
    })
}

/// Gives `to` the value that `from` has under `key`, or none. `*` stands for every entry that `to` has.
fn copy_key(from: Option<&Value>, to: &mut Value, key: &[&str]) {
    match (key, to) {
        (["*", rest @ ..], Value::Table(table)) => {
            for (name, value) in table {
                copy_key(from.and_then(|it| it.get(name)), value, rest);
            }
        }
        (["*", rest @ ..], Value::Array(items)) => {
            let olds = from.and_then(Value::as_array);
            for item in items {
                let old =
                    olds.into_iter().flatten().find(|old| old.get("name") == item.get("name"));
                copy_key(old, item, rest);
            }
        }
        ([name, rest @ ..], Value::Table(table)) => {
            let old = from.and_then(|it| it.get(name));
            match (rest, old, table.get_mut(*name)) {
                ([], None, _) => drop(table.remove(*name)),
                ([], Some(old), _) => drop(table.insert((*name).to_owned(), old.clone())),
                (_, _, Some(value)) => copy_key(old, value, rest),
                (_, _, None) => {
                    let mut value = Value::Table(Table::new());
                    copy_key(old, &mut value, rest);
                    if value.as_table().is_some_and(|it| !it.is_empty()) {
                        table.insert((*name).to_owned(), value);
                    }
                }
            }
        }
        _ => {}
    }
}

fn restore_ini(old: &str, new: &str) -> Option<String> {
    let split = |text: &str| -> (String, String) {
        let mut is_for_tests = false;
        text.lines().map(|line| format!("{line}\n")).partition(|line| {
            if line.starts_with('[') {
                is_for_tests = INI_SECTIONS.iter().any(|section| line.starts_with(section));
            }
            is_for_tests
        })
    };
    let (old_settings, _) = split(old);
    let (new_settings, rest) = split(new);
    (old_settings.trim() != new_settings.trim()).then(|| format!("{rest}\n{old_settings}"))
}

/// The base's Makefile, but for its version and its lists of files, as when a fix adds a source file.
fn restore_makefile(old: &str, new: &str) -> Option<String> {
    let joined = |text: &str| text.replace("\\\n", " ");
    let old_text = joined(old);
    let new_text = joined(new);
    let new_lists: BTreeMap<_, _> =
        new_text.lines().filter_map(|line| Some((list_in(line)?.0, line))).collect();
    let updated = |line| {
        let (name, before) = list_in(line)?;
        let new_line = *new_lists.get(name)?;
        let (_, after) = list_in(new_line)?;
        let is_version = name.trim().to_ascii_lowercase().ends_with("version");
        (is_version || only_adds_or_renames_files(&before, &after)).then_some(new_line)
    };
    match Vec::from_iter(old_text.lines().map(|line| updated(line).unwrap_or(line))) {
        restored if restored.iter().copied().eq(new_text.lines()) => None,
        restored if restored.iter().copied().eq(old_text.lines()) => Some(old.to_owned()),
        restored => Some(restored.join("\n") + "\n"),
    }
}

/// A variable with its words, or a target with its prerequisites, unless the line is about tests.
fn list_in(line: &str) -> Option<(&str, BTreeSet<&str>)> {
    let (name, words) = line.split_once(['=', ':'])?;
    let is_list = !line.starts_with('\t') && !name.to_ascii_lowercase().contains("test");
    is_list.then(|| (name, words.split_whitespace().collect()))
}

fn only_adds_or_renames_files(before: &BTreeSet<&str>, after: &BTreeSet<&str>) -> bool {
    let is_file =
        |word: &&str| word.starts_with("-l") || (word.contains('.') && !word.starts_with('-'));
    let is_source = |word: &&str| {
        COMPILED.contains(&extension(word).as_str())
            && !["test", "check"].iter().any(|it| word.to_ascii_lowercase().contains(it))
    };
    after.len() >= before.len()
        && after.difference(before).all(is_file)
        && before.difference(after).all(is_source)
}
