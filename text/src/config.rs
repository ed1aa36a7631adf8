//! The one reader of TOML that people write.

use std::io::{self, Read};

use serde::de::DeserializeOwned;

use crate::encoding::decode;

const MAX_BYTES: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("the file is larger than {MAX_BYTES} bytes")]
    TooLarge,
    #[error("the file is not text. Save it as UTF-8")]
    Encoding,
    #[error("{0}")]
    Toml(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Reads a file's text, within the limit on its size.
pub fn read(file: impl Read) -> Result<String, ConfigError> {
    let mut bytes = Vec::new();
    file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > MAX_BYTES {
        return Err(ConfigError::TooLarge);
    }
    decode(&bytes).ok_or(ConfigError::Encoding)
}

/// Parses TOML in any encoding that [`decode`] takes. The error for a misspelt key suggests the key.
pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, ConfigError> {
    let text = read(bytes)?;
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

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use paddock_protocol::policy::Policy;

    use super::*;

    #[test]
    fn files_saved_on_windows_read_like_clean_ones() {
        let text = "\u{feff}a = \"é\"\r\n";
        let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.as_bytes(), &utf16] {
            let read: BTreeMap<String, String> = parse(bytes).unwrap();
            assert_eq!(read["a"], "é");
        }
    }

    #[test]
    fn a_misspelt_word_gets_a_suggestion() {
        let error = parse::<Policy>(b"mode = 'observ'").unwrap_err();
        assert!(error.to_string().contains("mean `observe`?"), "{error}");
    }

    #[test]
    fn an_endless_file_is_refused() {
        assert!(matches!(read(io::repeat(b'#')), Err(ConfigError::TooLarge)));
    }
}
