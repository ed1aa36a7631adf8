//! Finding the headline in a task's prose.

/// An earlier full stop is that of an abbreviation, or of a list's number.
const MIN_SENTENCE_BYTES: usize = 15;

/// The line up to the full stop of its first sentence, or all of a line that has only one sentence.
pub fn first_sentence(line: &str) -> &str {
    let end = line.match_indices(". ").map(|(at, _)| at).find(|at| *at > MIN_SENTENCE_BYTES);
    &line[..end.unwrap_or(line.len())]
}
