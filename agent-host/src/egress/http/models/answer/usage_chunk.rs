//! Takes the counts out of a chat stream whose client did not ask for them. The chunk with the
//! counts has no choices, and such a client may expect one in every chunk.

use bytes::Bytes;
use serde::{Deserialize, de::IgnoredAny};

/// A longer line is not the one with the counts.
const MAX_LINE_BYTES: usize = 8192;

#[derive(Default)]
pub struct UsageChunkFilter {
    line: Vec<u8>,
    /// The blank line after the counts goes with them.
    has_just_removed: bool,
}

#[derive(Deserialize)]
struct Chunk {
    choices: Vec<IgnoredAny>,
    usage: Option<IgnoredAny>,
    error: Option<IgnoredAny>,
}

impl UsageChunkFilter {
    pub fn pass(&mut self, bytes: &[u8]) -> Bytes {
        let mut passed = Vec::new();
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            self.line.extend_from_slice(piece);
            if piece.ends_with(b"\n") || self.line.len() > MAX_LINE_BYTES {
                let line = std::mem::take(&mut self.line);
                let is_leftover = self.has_just_removed && line.trim_ascii().is_empty();
                self.has_just_removed = has_only_counts(&line);
                if !self.has_just_removed && !is_leftover {
                    passed.extend(line);
                }
            }
        }
        passed.into()
    }

    pub fn finish(self) -> Bytes {
        self.line.into()
    }
}

fn has_only_counts(line: &[u8]) -> bool {
    let chunk = line.strip_prefix(b"data:").and_then(|json| serde_json::from_slice(json).ok());
    chunk.is_some_and(|Chunk { choices, usage, error }| {
        choices.is_empty() && usage.is_some() && error.is_none()
    })
}
