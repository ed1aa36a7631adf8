//! Finds every spelling of a set of secrets in one pass, and replaces each.

use std::{
    collections::{BTreeMap, VecDeque},
    iter::repeat,
    sync::{Arc, Mutex},
};

use aho_corasick::{AhoCorasick, AhoCorasickKind, BuildError, Input, MatchKind};
use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use crate::{egress::http::head::RESERVED, lock};

/// Shorter pieces of base64 would also be found where no secret is.
const SHORTEST_BASE64: usize = 12;
/// A guest can make new sets at will, by changing the user of a Basic login.
const MAX_CACHED: usize = 16;

/// What to hide. Every request names this anew, so the spellings are worked out only for a new [`Redactor`].
#[derive(Default, PartialEq)]
pub struct Spellings(Vec<Hidden>);

#[derive(PartialEq)]
struct Hidden {
    real: String,
    replacement: String,
    is_exact: bool,
}

impl Spellings {
    /// Covers the ways in which servers commonly write a string.
    pub fn hide(&mut self, real: &str, replacement: &str) {
        self.0.push(Hidden {
            real: real.to_owned(),
            replacement: replacement.to_owned(),
            is_exact: false,
        });
    }

    pub fn hide_exactly(&mut self, real: &str, replacement: &str) {
        self.0.push(Hidden {
            real: real.to_owned(),
            replacement: replacement.to_owned(),
            is_exact: true,
        });
    }

    fn patterns(&self) -> Patterns {
        let mut patterns = Patterns::default();
        for Hidden { real, replacement, is_exact } in &self.0 {
            match is_exact {
                true => patterns.add(real, replacement),
                false => patterns.add_every_spelling(real, replacement),
            }
        }
        patterns
    }
}

/// Each text to look for, with its replacement.
#[derive(Default)]
struct Patterns(BTreeMap<String, String>);

impl Patterns {
    fn add_every_spelling(&mut self, real: &str, replacement: &str) {
        let json = serde_json::to_string(real).unwrap_or_default();
        let json = json.get(1..json.len().saturating_sub(1)).unwrap_or(real);
        let [encoded, all_encoded] =
            [RESERVED, NON_ALPHANUMERIC].map(|set| utf8_percent_encode(real, set).to_string());
        for spelling in [real, json, &json.replace('/', r"\/"), &encoded, &all_encoded] {
            self.add(spelling, replacement);
        }
        // Within longer base64 the value can start at three places, and its first and last digits
        // vary.
        for skew in 0..3 {
            let digits = BASE64_STANDARD_NO_PAD.encode([&[0; 2][..skew], real.as_bytes()].concat());
            let certain =
                digits.get((skew * 4).div_ceil(3)..(skew + real.len()) * 4 / 3).unwrap_or_default();
            if certain.len() >= SHORTEST_BASE64 {
                self.add(certain, &"A".repeat(certain.len()));
            }
        }
    }

    fn add(&mut self, real: &str, replacement: &str) {
        if !real.is_empty() {
            self.0.entry(real.to_owned()).or_insert_with(|| replacement.to_owned());
        }
    }
}

pub struct Redactor {
    spellings: Spellings,
    searcher: AhoCorasick,
    /// By the searcher's pattern id.
    replacements: Vec<String>,
    is_word_byte: [bool; 256],
}

impl Redactor {
    pub fn new(spellings: Spellings) -> Result<Self, BuildError> {
        let Patterns(patterns) = spellings.patterns();
        let searcher = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            // A DFA would take a row of transitions for each byte of a long secret.
            .kind(Some(AhoCorasickKind::ContiguousNFA))
            .build(patterns.keys())?;
        let mut is_word_byte = std::array::from_fn(|byte| (byte as u8).is_ascii_alphanumeric());
        for byte in patterns.keys().flat_map(|real| real.bytes()) {
            is_word_byte[usize::from(byte)] = true;
        }
        let replacements = patterns.into_values().collect();
        Ok(Self { spellings, searcher, replacements, is_word_byte })
    }

    /// The length of the longest spelling, in bytes.
    pub fn longest(&self) -> usize {
        self.searcher.max_pattern_len()
    }

    /// Whether the byte is a letter, a digit, or part of any spelling.
    pub fn is_word_byte(&self, byte: u8) -> bool {
        self.is_word_byte[usize::from(byte)]
    }

    /// Returns `None` if there is nothing to replace. With `keep_length`, each replacement is cut
    /// or padded to the length of what it hides.
    pub fn replace(&self, text: &[u8], keep_length: bool) -> Option<Vec<u8>> {
        let mut clean = Vec::new();
        let mut copied = 0;
        let mut search_from = 0;
        while let Some(found) = self.searcher.find(Input::new(text).range(search_from..)) {
            // Spellings can overlap, and no part of either may stay.
            search_from = found.start() + 1;
            if found.end() <= copied {
                continue;
            }
            let start = found.start().max(copied);
            let replacement = &self.replacements[found.pattern()];
            let length = if keep_length { found.end() - start } else { replacement.len() };
            clean.extend_from_slice(&text[copied..start]);
            clean.extend(replacement.bytes().chain(repeat(b'*')).take(length));
            copied = found.end();
        }
        (copied > 0).then(|| [&clean, &text[copied..]].concat())
    }
}

/// One session's redactors, newest first. Building a searcher costs more than most searches.
#[derive(Default)]
pub struct RedactorCache(Mutex<VecDeque<Arc<Redactor>>>);

impl RedactorCache {
    pub fn get(&self, spellings: Spellings) -> Result<Arc<Redactor>, BuildError> {
        if let Some(known) = lock(&self.0).iter().find(|known| known.spellings == spellings) {
            return Ok(known.clone());
        }
        let redactor = Arc::new(Redactor::new(spellings)?);
        let mut cached = lock(&self.0);
        cached.push_front(redactor.clone());
        cached.truncate(MAX_CACHED);
        Ok(redactor)
    }

    pub fn clear(&self) {
        lock(&self.0).clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spellings(pairs: &[(&str, &str)]) -> Spellings {
        let mut spellings = Spellings::default();
        pairs.iter().for_each(|(real, replacement)| spellings.hide_exactly(real, replacement));
        spellings
    }

    #[test]
    fn no_part_of_values_that_overlap_or_nest_is_left() {
        let redactor =
            Redactor::new(spellings(&[("abcd", "1"), ("cdefgh", "2"), ("ef", "3")])).unwrap();
        assert_eq!(redactor.replace(b"<abcdefgh> ef", false).unwrap(), b"<12> 3");
        assert_eq!(redactor.replace(b"<abcdefgh> ef", true).unwrap(), b"<1***2***> 3*");
        assert_eq!(redactor.replace(b"abc", false), None);
    }

    #[test]
    fn a_set_of_secrets_is_compiled_once_and_the_cache_is_bounded() {
        let cache = RedactorCache::default();
        let get = |real: &str| cache.get(spellings(&[(real, "x")])).unwrap();
        let first = get("first");
        assert!(Arc::ptr_eq(&first, &get("first")));
        (0..MAX_CACHED).for_each(|number| drop(get(&number.to_string())));
        assert!(!Arc::ptr_eq(&first, &get("first")));
    }
}
