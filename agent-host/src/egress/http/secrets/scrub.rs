//! Takes real values out of a response, in case the destination echoes a secret.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue};

use super::redactor::Redactor;
use crate::egress::http::body::Filter;

#[derive(Clone)]
pub struct Scrubber {
    redactor: Arc<Redactor>,
    /// Lengths have already been promised, so what stands for a value is cut or padded to its
    /// length.
    keeps_length: bool,
    framing: Option<Framing>,
    held: Vec<u8>,
}

impl Scrubber {
    pub fn new(redactor: Arc<Redactor>) -> Self {
        Self { redactor, keeps_length: false, framing: None, held: Vec::new() }
    }

    pub fn for_websocket(self) -> Self {
        Self { keeps_length: true, framing: Some(Framing::new(websocket_header)), ..self }
    }

    pub fn for_grpc(self) -> Self {
        Self { keeps_length: true, framing: Some(Framing::new(grpc_header)), ..self }
    }

    pub fn keeping_length(self) -> Self {
        Self { keeps_length: true, ..self }
    }

    /// The length of the longest spelling, in bytes.
    pub fn longest(&self) -> usize {
        self.redactor.longest()
    }

    pub fn clean_headers(&self, headers: &mut HeaderMap) {
        for value in headers.values_mut() {
            if let Some(clean) = self.redactor.replace(value.as_bytes(), false) {
                *value = HeaderValue::from_bytes(&clean).unwrap_or(HeaderValue::from_static(""));
            }
        }
    }

    /// Holds back an end that could be the start of a value. Any unfinished word is held, and not
    /// only a true prefix, or the delay would confirm the guest's guesses.
    pub fn push(&mut self, bytes: Bytes) -> Bytes {
        let is_whole =
            self.framing.as_mut().is_some_and(|framing| framing.ends_with_message(&bytes));
        let joined = match self.held.is_empty() {
            true => bytes,
            false => [&std::mem::take(&mut self.held)[..], &bytes].concat().into(),
        };
        let mut clean =
            self.redactor.replace(&joined, self.keeps_length).map_or(joined, Bytes::from);
        let longest = if is_whole { 0 } else { self.longest().saturating_sub(1) };
        let is_in_word = |byte: &&u8| self.redactor.is_word_byte(**byte);
        let unfinished = clean.iter().rev().take(longest).take_while(is_in_word).count();
        self.held = clean.split_off(clean.len() - unfinished).into();
        clean
    }

    pub fn release(&mut self) -> Bytes {
        std::mem::take(&mut self.held).into()
    }
}

impl Filter for Scrubber {
    fn data(&mut self, bytes: Bytes) -> Bytes {
        self.push(bytes)
    }

    fn finish(&mut self, trailers: Option<&mut HeaderMap>) -> Bytes {
        trailers.into_iter().for_each(|trailers| self.clean_headers(trailers));
        self.release()
    }
}

/// Follows a stream of messages that each start with their length. Nothing may be held back at the
/// end of a message, as the other side is waiting for the whole message.
#[derive(Clone)]
struct Framing {
    /// The payload's length and whether it ends a message, once the header is complete.
    read_header: fn(&[u8]) -> Option<(u64, bool)>,
    header: Vec<u8>,
    remaining: u64,
    is_last: bool,
}

impl Framing {
    fn new(read_header: fn(&[u8]) -> Option<(u64, bool)>) -> Self {
        Self { read_header, header: Vec::new(), remaining: 0, is_last: true }
    }

    fn ends_with_message(&mut self, mut bytes: &[u8]) -> bool {
        while let Some((first, rest)) = bytes.split_first() {
            if self.remaining > 0 {
                let skipped = self.remaining.min(bytes.len() as u64);
                self.remaining -= skipped;
                bytes = &bytes[skipped as usize..];
                continue;
            }
            self.header.push(*first);
            bytes = rest;
            if let Some(payload) = (self.read_header)(&self.header) {
                (self.remaining, self.is_last) = payload;
                self.header.clear();
            }
        }
        self.remaining == 0 && self.header.is_empty() && self.is_last
    }
}

fn big_endian(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |number, byte| number << 8 | u64::from(*byte))
}

fn grpc_header(header: &[u8]) -> Option<(u64, bool)> {
    Some((big_endian(header.get(1..5)?), true))
}

/// A server's frames are not masked.
fn websocket_header(header: &[u8]) -> Option<(u64, bool)> {
    let length = match header.get(1)? & 0x7f {
        126 => big_endian(header.get(2..4)?),
        127 => big_endian(header.get(2..10)?),
        short => short.into(),
    };
    Some((length, header[0] & 0x80 != 0))
}

#[cfg(test)]
mod tests {
    use base64::{Engine, prelude::BASE64_STANDARD};
    use proptest::{prelude::*, sample::select};

    use super::{super::redactor::Spellings, *};

    const REAL: &str = "sk-real/value+0123";

    fn scrubber() -> Scrubber {
        let mut spellings = Spellings::default();
        spellings.hide(REAL, "<placeholder>");
        Scrubber::new(Arc::new(Redactor::new(spellings).unwrap()))
    }

    fn run(mut scrubber: Scrubber, text: &str, step: usize) -> String {
        let mut out: Vec<u8> = text
            .as_bytes()
            .chunks(step)
            .flat_map(|piece| scrubber.push(piece.to_vec().into()))
            .collect();
        out.extend(scrubber.release());
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn base64_at_any_place_loses_the_value() {
        for before in ["", "a", "ab", "user:"] {
            let clean = run(scrubber(), &BASE64_STANDARD.encode(format!("{before}{REAL}!")), 7);
            assert!(
                !String::from_utf8_lossy(&BASE64_STANDARD.decode(clean).unwrap()).contains("real")
            );
        }
    }

    #[test]
    fn a_finished_event_or_message_is_not_held_back() {
        assert_eq!(scrubber().push("data: sk-real\n\n".into()), "data: sk-real\n\n");
        assert_eq!(
            scrubber().for_websocket().push(Bytes::from_static(b"\x81\x02sk")),
            &b"\x81\x02sk"[..]
        );
        assert_eq!(
            scrubber().push("say sk-r".into()).len(),
            scrubber().push("say sk-x".into()).len()
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn however_a_body_is_cut_up_only_the_value_changes(
            parts in prop::collection::vec(select(vec![REAL, "sk-real", "sk", " ", "\n", "0123"]), 0..12),
            step in 1usize..40,
        ) {
            let text = parts.concat();
            prop_assert_eq!(run(scrubber(), &text, step), text.replace(REAL, "<placeholder>"));
            let same_length = scrubber().keeping_length();
            prop_assert_eq!(run(same_length, &text, step), text.replace(REAL, "<placeholder>*****"));
        }
    }
}
