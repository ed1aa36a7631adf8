//! The build arguments that are declared before the first `FROM`, and that may name an image.

use std::collections::BTreeMap;

use super::instructions::words;
use crate::text::quoted;

/// No image has a longer name.
const MAX_BYTES: usize = 1024;
const MAX_DEPTH: usize = 16;
pub const PLATFORM: &str = "linux/amd64";

/// A value that cannot be worked out is an error only where an image's name needs that value.
pub struct Variables(BTreeMap<String, Result<String, String>>);

impl Variables {
    pub fn new() -> Self {
        let parts = [("PLATFORM", PLATFORM), ("OS", "linux"), ("ARCH", "amd64"), ("VARIANT", "")];
        let of = |side| parts.map(|(part, value)| (format!("{side}{part}"), Ok(value.to_owned())));
        Self(of("BUILD").into_iter().chain(of("TARGET")).collect())
    }

    /// Takes the arguments of an `ARG`.
    pub fn declare(&mut self, arguments: &str, given: &BTreeMap<String, String>) {
        for word in words(arguments) {
            let (name, default) = word.split_once('=').unzip();
            let name = name.unwrap_or(word);
            let value = given.get(name).cloned().map(Ok);
            if let Some(value) = value.or_else(|| Some(self.expand(default?))) {
                self.0.insert(name.to_owned(), value);
            }
        }
    }

    /// Replaces the variables in a word, and removes its quotes.
    pub fn expand(&self, word: &str) -> Result<String, String> {
        self.expand_at(word, 0).map_err(|fault| format!("{} {fault}", quoted(word)))
    }

    fn expand_at(&self, mut rest: &str, depth: usize) -> Result<String, String> {
        let mut expanded = String::new();
        while let Some((before, after)) = rest.split_once('$') {
            expanded += &before.replace(['"', '\''], "");
            let (inside, after) = match after.strip_prefix('{') {
                Some(braced) => split_at_brace(braced).ok_or("lacks a `}`")?,
                None => split_name(after),
            };
            expanded += &self.substitute(inside, depth)?;
            if expanded.len() > MAX_BYTES {
                return Err("is too long".to_owned());
            }
            rest = after;
        }
        Ok(expanded + &rest.replace(['"', '\''], ""))
    }

    /// Takes what is between `${` and `}`.
    fn substitute(&self, inside: &str, depth: usize) -> Result<String, String> {
        if depth > MAX_DEPTH {
            return Err("is nested too deeply".to_owned());
        }
        let (name, modifier) = split_name(inside);
        let unknown = |_| format!("needs {name}, whose default is not understood");
        let mut value = self.0.get(name).cloned().transpose().map_err(unknown)?;
        if modifier.starts_with(':') {
            value.take_if(|value| value.is_empty());
        }
        let modifier = modifier.strip_prefix(':').unwrap_or(modifier);
        match (modifier.split_at_checked(1), value) {
            (Some(("-", word)), None) | (Some(("+", word)), Some(_)) => {
                self.expand_at(word, depth + 1)
            }
            (Some(("?", _)), None) => Err(format!("needs the build argument {name}")),
            (Some(("-" | "+" | "?", _)), value) => Ok(value.unwrap_or_default()),
            (_, value) if modifier.is_empty() => Ok(value.unwrap_or_default()),
            _ => Err("has a pattern in a variable, which is not supported".to_owned()),
        }
    }
}

fn split_name(text: &str) -> (&str, &str) {
    text.split_at(text.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(text.len()))
}

/// Splits around the first `}` that closes no `{` of the text's own.
fn split_at_brace(text: &str) -> Option<(&str, &str)> {
    let mut open = 1;
    let end = text.find(|character| {
        open += i32::from(character == '{') - i32::from(character == '}');
        open == 0
    })?;
    Some((&text[..end], &text[end + 1..]))
}
