//! Putting someone else's text into a forge's Markdown, so that it stays text.
//!
//! As code, text cannot format, link, load an image or mention anyone. Two things need more. GitLab reads quick
//! actions and closing keywords from the source, and any forge does so once a description has become the message
//! of a squashed commit.

use paddock_protocol::text::printable;

/// A word joiner, which has no width. A forge's patterns do not match across it.
pub const JOINER: char = '\u{2060}';
/// The stems of the words that close or reopen an issue on any of the forges.
const KEYWORD_STEMS: [&str; 5] = ["clos", "fix", "resolv", "implement", "reopen"];
const KEYWORD_ENDINGS: [&str; 6] = ["", "e", "s", "es", "ed", "ing"];
const CUT: &str = "…";

/// One line as inline code, of about `max_bytes` at most.
pub fn code_span(text: &str, max_bytes: usize) -> String {
    let line = Vec::from_iter(text.split_whitespace()).join(" ");
    match shorten(&inert(&line), max_bytes) {
        line if line.contains('`') => format!("`` {line} ``"),
        line if line.is_empty() => line,
        line => format!("`{line}`"),
    }
}

/// Lines as a block of code, of about `max_bytes` at most.
pub fn code_block(text: &str, max_bytes: usize) -> String {
    // A quick action is a line that starts with a slash, and Paddock's own markers are comments at the margin.
    let text =
        format!("\n{}", inert(text.trim_end())).replace("\n/", "\n /").replace("\n<!--", "\n <!--");
    format!("```text{}\n```", shorten(&text, max_bytes))
}

/// Leaves no control character, closing keyword or run of backticks.
fn inert(text: &str) -> String {
    let lines = Vec::from_iter(text.lines().map(|line| printable(&line.replace('\t', "    "))));
    let apart = format!("`{JOINER}`");
    without_closing_keywords(&lines.join("\n")).replace("``", &apart).replace("``", &apart)
}

/// Puts a joiner after each keyword that something like a reference follows, such as `#12` or an issue's URL.
pub fn without_closing_keywords(text: &str) -> String {
    let mut result = String::with_capacity(text.len());
    let mut rest = text;
    while !rest.is_empty() {
        let end = rest.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(rest.len());
        let (word, after) = rest.split_at(end);
        result += word;
        if is_keyword(word) && starts_with_reference(after) {
            result.push(JOINER);
        }
        let mut after = after.chars();
        result.extend(after.next());
        rest = after.as_str();
    }
    result
}

fn is_keyword(word: &str) -> bool {
    let word = word.to_ascii_lowercase();
    let mut endings = KEYWORD_STEMS.iter().filter_map(|stem| word.strip_prefix(stem));
    endings.any(|ending| KEYWORD_ENDINGS.contains(&ending))
}

fn starts_with_reference(text: &str) -> bool {
    let is_separator = |c: char| c.is_whitespace() || c == ':';
    let is_filler = |word: &&str| matches!(word.to_lowercase().as_str(), "issue" | "issues");
    let next = text.trim_start_matches(is_separator).split_whitespace().find(|it| !is_filler(it));
    text.starts_with(is_separator)
        && next.is_some_and(|it| it.contains(|c: char| c.is_ascii_digit()))
}

fn shorten(text: &str, max_bytes: usize) -> String {
    match text.len() <= max_bytes {
        true => text.to_owned(),
        false => format!("{}{CUT}", &text[..text.floor_char_boundary(max_bytes)]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(text: String) -> String {
        text.replace(JOINER, "^")
    }

    #[test]
    fn text_cannot_leave_its_code() {
        assert_eq!(
            shown(code_block("/merge\r\n````\n\t<b>\r/close\x1b\n", 100)),
            "```text\n /merge\n`^`^`^`\n    <b>\\r/close\\u{1b}\n```"
        );
        assert_eq!(shown(code_span("a `` b\n\n@c`", 100)), "`` a `^` b @c` ``");
        assert_eq!(code_span("ééé", 3), "`é…`");
    }

    #[test]
    fn only_a_keyword_before_a_reference_is_changed() {
        for expected in [
            "Fixes^ #1, CLOSED^: a/b#2 and resolving^ issues  #3",
            "closes^\nhttps://forge.test/a/b/issues/4",
            "fix^ x1,fixes^: GH-5 (implements^ ABC-6)",
            "Fix the prefix 7, fixture 8 and fix9 für 1",
        ] {
            assert_eq!(shown(without_closing_keywords(&expected.replace('^', ""))), expected);
        }
    }
}
