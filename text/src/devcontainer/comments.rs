//! JSON with comments and trailing commas, as editors write their settings.

/// Replaces comments and trailing commas with spaces, so that a parser's errors give the right lines and columns.
pub fn to_plain_json(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    let mut rest = text.trim_start_matches('\u{feff}');
    let mut last_comma = None;
    while let Some(first) = rest.chars().next() {
        let comment = comment_length(rest);
        let length = match first {
            '"' => string_length(rest),
            _ => comment.unwrap_or(first.len_utf8()),
        };
        let (token, after) = rest.split_at(length);
        rest = after;
        if comment.is_some() || first.is_whitespace() {
            plain.extend(token.chars().map(|it| if it == '\n' { it } else { ' ' }));
            continue;
        }
        if let Some(comma) = last_comma.take().filter(|_| matches!(first, '}' | ']')) {
            plain.replace_range(comma..=comma, " ");
        }
        if first == ',' {
            last_comma = Some(plain.len());
        }
        plain.push_str(token);
    }
    plain
}

/// A block comment that never ends is left for the parser to refuse.
fn comment_length(text: &str) -> Option<usize> {
    match text.strip_prefix("/*") {
        Some(inside) => inside.find("*/").map(|end| end + "/**/".len()),
        None => text.starts_with("//").then(|| text.find('\n').unwrap_or(text.len())),
    }
}

fn string_length(text: &str) -> usize {
    let mut is_escaped = false;
    let end = text.bytes().skip(1).position(|byte| {
        let is_end = byte == b'"' && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
        is_end
    });
    end.map_or(text.len(), |end| end + 2)
}
