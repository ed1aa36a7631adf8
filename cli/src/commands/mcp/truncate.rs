//! Keeps what a tool says small enough for a model's context.

pub const MAX_BYTES: usize = 24_000;

/// Keeps the start and the end, and says how much is missing between them.
pub fn truncate_middle(text: &str, limit: usize) -> String {
    if text.len() <= limit {
        return text.to_owned();
    }
    let head = text.floor_char_boundary(limit / 2);
    let tail = text.ceil_char_boundary(text.len() - limit / 2);
    format!("{}\n[{} bytes were cut here]\n{}", &text[..head], tail - head, &text[tail..])
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_cut_falls_between_characters_and_counts_what_it_drops() {
        assert_eq!(super::truncate_middle("abcd", 4), "abcd");
        assert_eq!(super::truncate_middle("aé12éb", 4), "a\n[6 bytes were cut here]\nb");
    }
}
