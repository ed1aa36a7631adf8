//! Parts of sentences: the headline of a task's prose, and a list that stays short.

use std::fmt::Display;

/// An earlier full stop is that of an abbreviation, or of a list's number.
const MIN_SENTENCE_BYTES: usize = 15;
const MAX_NAMED: usize = 10;

/// The line up to the full stop of its first sentence, or all of a line that has only one sentence.
pub fn first_sentence(line: &str) -> &str {
    let end = line.match_indices(". ").map(|(at, _)| at).find(|at| *at > MIN_SENTENCE_BYTES);
    &line[..end.unwrap_or(line.len())]
}

/// The first few items, and the count of the rest.
pub fn abridged(items: impl IntoIterator<Item: Display>) -> String {
    abridged_to(MAX_NAMED, items)
}

/// The first `most` items, and the count of the rest.
pub fn abridged_to(most: usize, items: impl IntoIterator<Item: Display>) -> String {
    let mut items = items.into_iter();
    let named = Vec::from_iter(items.by_ref().take(most).map(|it| it.to_string())).join(", ");
    match items.count() {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}
