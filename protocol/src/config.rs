//! The one reader of TOML that people write.

use serde::de::DeserializeOwned;

pub const MAX_BYTES: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("the file is larger than {MAX_BYTES} bytes")]
    TooLarge,
    #[error("the file is not text. Save it as UTF-8")]
    Encoding,
    #[error("{0}")]
    Toml(String),
}

/// Reads TOML as editors save it: with or without a byte order mark, in UTF-8 or UTF-16, with
/// any line ending.
pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, ConfigError> {
    if bytes.len() > MAX_BYTES {
        return Err(ConfigError::TooLarge);
    }
    let text = decode(bytes).ok_or(ConfigError::Encoding)?;
    toml::from_str(&text).map_err(|error: toml::de::Error| {
        let guess = suggestion(error.message()).map(|word| format!(". Did you mean `{word}`?"));
        ConfigError::Toml(error.to_string().trim_end().to_owned() + &guess.unwrap_or_default())
    })
}

/// Serde's message quotes the unknown word, and then all that it knows.
fn suggestion(message: &str) -> Option<&str> {
    let mut words = message.strip_prefix("unknown ")?.split('`').skip(1).step_by(2);
    let written = words.next().filter(|word| word.len() < 64)?.to_ascii_lowercase();
    let scored = words.map(|known| (strsim::damerau_levenshtein(&written, known), known));
    scored.min().filter(|(edits, known)| *edits <= known.len().div_ceil(3)).map(|(_, known)| known)
}

/// Decodes a text file, dropping its byte order mark and ending each line with a line feed.
pub fn decode(bytes: &[u8]) -> Option<String> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = rest.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16(&units).ok()
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok()?,
    };
    Some(text.replace("\r\n", "\n").replace('\r', "\n"))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    #[test]
    fn files_saved_on_windows_read_like_clean_ones() {
        let text = "\u{feff}a = \"é\"\r\n";
        let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.as_bytes(), &utf16] {
            let read: BTreeMap<String, String> = super::parse(bytes).unwrap();
            assert_eq!(read["a"], "é");
        }
    }
}
