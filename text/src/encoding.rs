//! Turning bytes into text.

/// Decodes a file as editors save it: in UTF-8, or in the encoding that its byte order mark declares.
/// Each line then ends with a line feed. `None` if the bytes are not valid in that encoding.
pub fn decode(bytes: &[u8]) -> Option<String> {
    let (text, _, has_errors) = encoding_rs::UTF_8.decode(bytes);
    (!has_errors).then(|| text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// How much of a piece of a stream can be decoded now: all but a last character whose rest may be yet to come.
pub fn decodable_len(bytes: &[u8]) -> usize {
    bytes.len() - bytes.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_byte_order_mark_chooses_the_encoding() {
        for bytes in [
            &b"\xc3\xa9\r"[..],
            b"\xef\xbb\xbf\xc3\xa9\r\n",
            b"\xff\xfe\xe9\0\n\0",
            b"\xfe\xff\0\xe9\0\n",
        ] {
            assert_eq!(decode(bytes).as_deref(), Some("é\n"), "{bytes:?}");
        }
    }

    #[test]
    fn bytes_that_are_not_text_are_refused_and_never_replaced() {
        for bytes in [&b"caf\xe9"[..], b"\xff\xfe\0\xd8", b"\xff\xfea\0b"] {
            assert_eq!(decode(bytes), None, "{bytes:?}");
        }
    }
}
