//! The framing of git's protocol: four hex digits of length, and then the line.

pub const FLUSH: &str = "0000";

pub fn encode(line: &str) -> String {
    format!("{:04x}{line}", line.len() + 4)
}

/// Returns the first line and the rest, or `None` if `bytes` does not start with a whole line. A flush is
/// an empty line.
pub fn split_first(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (digits, rest) = bytes.split_at_checked(4)?;
    let length = usize::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()?;
    rest.split_at_checked(length.saturating_sub(4))
}

pub fn lines(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (line, rest) = split_first(bytes)?;
        bytes = rest;
        Some(line)
    })
}
