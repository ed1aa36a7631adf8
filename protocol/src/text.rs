//! Carrying text that someone else chose, in an error or an event.

use std::fmt::Write;

/// Makes text harmless on a terminal: whatever could move the cursor, start a line or reorder
/// what follows is spelled out.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || is_bidi_control(c) {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

pub fn is_bidi_control(c: char) -> bool {
    matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Quotes bad input for an error message, cut to a length that a message can carry.
pub fn quoted(text: &str) -> String {
    let start: String = text.chars().take(80).collect();
    let ellipsis = if start.len() < text.len() { "…" } else { "" };
    format!("\"{}{ellipsis}\"", printable(&start))
}

/// Quotes a word, where a shell would make anything else of it.
pub fn shell_word(word: &str) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || "-_./:=@%+,".contains(c);
    if !word.is_empty() && word.chars().all(is_plain) {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

/// Whether JSON and Postgres can hold these bytes as they are.
pub fn is_plain(bytes: &[u8]) -> bool {
    str::from_utf8(bytes).is_ok() && !bytes.contains(&0)
}

/// Writes any bytes reversibly as text: `\\` for a backslash, `\xNN` for NUL and invalid UTF-8.
pub fn escape_bytes(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(&chunk.valid().replace('\\', r"\\").replace('\0', r"\x00"));
        for byte in chunk.invalid() {
            let _ = write!(text, r"\x{byte:02x}");
        }
    }
    text
}

/// Like [`printable`], but keeps tabs.
pub fn printable_code(line: &str) -> String {
    line.split('\t').map(printable).collect::<Vec<_>>().join("\t")
}

/// JSON leaves some control characters bare, and terminals obey them. Escaped, they mean the same.
pub fn printable_json(line: &str) -> String {
    let mut safe = String::with_capacity(line.len());
    for character in line.chars() {
        match character.is_control() {
            true => safe += &format!("\\u{:04x}", u32::from(character)),
            false => safe.push(character),
        }
    }
    safe
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn terminal_controls_are_spelled_out() {
        assert_eq!(printable("a\x1b[2J\n\u{202e}é"), r"a\u{1b}[2J\n\u{202e}é");
    }

    #[test]
    fn escaped_bytes_cannot_be_confused_with_text_that_looks_escaped() {
        assert_eq!(escape_bytes(b"\xff\0"), r"\xff\x00");
        assert_eq!(escape_bytes(br"\xff"), r"\\xff");
    }
}
