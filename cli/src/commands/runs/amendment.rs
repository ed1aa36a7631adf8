//! Adding to a `paddock.toml`. Whatever a person wrote there stays as they wrote it.

use std::{collections::BTreeSet, fs, path::Path};

use anyhow::{Context, Result, ensure};
use toml::{Table, Value};

use super::{
    project::{FILE, Project},
    trust,
};
use crate::commands::input::read_text;

const HEADER: &str = "# The options of `paddock run`, `paddock check` and `paddock work`.\n";

/// Keys to add, in order. A list adds its items to the file's. Any other value is for a key that the
/// file lacks.
#[derive(Default)]
pub struct Amendment(Vec<(&'static str, Value)>);

impl Amendment {
    pub fn set(&mut self, key: &'static str, value: impl Into<Value>) {
        self.0.push((key, value.into()));
    }

    pub fn set_if_some(&mut self, key: &'static str, value: Option<impl Into<Value>>) {
        self.0.extend(value.map(|value| (key, value.into())));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn extend(&mut self, key: &'static str, items: impl IntoIterator<Item = impl ToString>) {
        self.set(key, Vec::from_iter(items.into_iter().map(|item| item.to_string())));
    }

    /// Writes the file, and returns it with the lines that were added. The additions are trusted only
    /// if all that the file held before was.
    pub fn apply(self, folder: &Path) -> Result<(Project, Vec<String>)> {
        let path = folder.join(FILE);
        ensure!(!path.is_symlink(), "{} is a link. Replace it with a file", path.display());
        let (was_trusted, before) = match Project::find(folder)? {
            Some(project) => (trust::is_trusted(&project)?, read_text(&path)?),
            None => (true, HEADER.to_owned()),
        };
        let (text, added) = self.add_to(before)?;
        if !added.is_empty() {
            let has_crlf = fs::read(&path).is_ok_and(|bytes| bytes.contains(&b'\r'));
            let text = if has_crlf { text.replace('\n', "\r\n") } else { text };
            fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
        }
        let project = Project::find(folder)?.with_context(|| format!("{FILE} is gone"))?;
        if was_trusted {
            trust::record(&project)?;
        }
        Ok((project, added))
    }

    fn add_to(self, mut text: String) -> Result<(String, Vec<String>)> {
        let mut added = Vec::new();
        for (key, mut value) in self.0 {
            let present = toml::from_str::<Table>(&text)?.remove(key);
            if let Value::Array(items) = &mut value {
                let known = present.iter().filter_map(Value::as_array).flatten();
                let mut seen =
                    BTreeSet::from_iter(known.filter_map(Value::as_str).map(String::from));
                items.retain(|item| item.as_str().is_some_and(|it| seen.insert(it.to_owned())));
            }
            let line = format!("{key} = {value}");
            text = match (present, value) {
                (_, Value::Array(items)) if items.is_empty() => continue,
                (Some(_), Value::Array(items)) => with_items(&text, key, &items)?,
                (Some(_), _) => continue,
                (None, _) => with_line(&text, key, &line),
            };
            added.push(line);
        }
        Ok((text, added))
    }
}

/// The items go first, where no comment or trailing comma is in the way.
fn with_items(text: &str, key: &str, items: &[Value]) -> Result<String> {
    let document = toml::de::DeTable::parse(text)?;
    let list = document.get_ref().get(key).with_context(|| format!("{FILE} has no `{key}`"))?;
    let (before, after) = text.split_at(list.span().start + 1);
    let items = Vec::from_iter(items.iter().map(Value::to_string)).join(", ");
    let separator = if after.trim_start().starts_with(']') { "" } else { ", " };
    Ok(format!("{before}{items}{separator}{after}"))
}

/// The line goes last, unless that would put it inside a table such as `[env]`.
fn with_line(text: &str, key: &str, line: &str) -> String {
    let appended = format!("{}\n{line}\n", text.trim_end()).trim_start().to_owned();
    match toml::from_str::<Table>(&appended).is_ok_and(|table| table.contains_key(key)) {
        true => appended,
        false => format!("{line}\n{text}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn amended(text: &str) -> String {
        let mut amendment = Amendment::default();
        amendment.set("check", "npm test");
        amendment.extend("allow", ["a.test", "b.test", "b.test"]);
        amendment.extend("presets", [""; 0]);
        amendment.add_to(text.to_owned()).unwrap().0
    }

    #[test]
    fn what_the_file_has_stays_as_it_was_written() {
        for (before, after) in [
            ("", "check = \"npm test\"\nallow = [\"a.test\", \"b.test\"]\n"),
            (
                "check='make'  # mine\nallow = [ # why\n  'a.test',\n]",
                "check='make'  # mine\nallow = [\"b.test\",  # why\n  'a.test',\n]",
            ),
            (
                "allow = []\n[env]\nA = 'b'\n",
                "check = \"npm test\"\nallow = [\"a.test\", \"b.test\"]\n[env]\nA = 'b'\n",
            ),
        ] {
            assert_eq!(amended(before), after);
            assert_eq!(amended(after), after);
        }
    }
}
