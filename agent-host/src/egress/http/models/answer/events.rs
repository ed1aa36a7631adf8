//! Decodes server-sent events from a body that is passing through, within a limit on memory.
//!
//! `sse-stream` pulls from a stream and buffers an event of any length. This module pushes each
//! chunk to it instead, and starts it afresh after an event that is too long or is not UTF-8.

use std::{
    convert::Infallible,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::{FutureExt, Stream, StreamExt};
use sse_stream::SseByteStream;

use crate::lock;

const TEXT_EVENTS: [&str; 4] = [
    "content_block_delta",
    "response.output_text.delta",
    "response.function_call_arguments.delta",
    "response.reasoning_summary_text.delta",
];

pub struct EventDecoder {
    input: Input,
    events: SseByteStream<Input>,
    max_event_bytes: usize,
    /// How much has been fed since the last event.
    pending_bytes: usize,
    is_mid_line: bool,
    /// The lines that are JSON and no field. Gemini ends a stream that fails with such lines.
    bare_json: Vec<u8>,
    is_in_bare_json: bool,
}

impl EventDecoder {
    pub fn new(max_event_bytes: usize) -> Self {
        let input = Input::default();
        Self {
            events: SseByteStream::new(input.clone()),
            input,
            max_event_bytes,
            pending_bytes: 0,
            is_mid_line: false,
            bare_json: Vec::new(),
            is_in_bare_json: false,
        }
    }

    /// Calls `on_data` with the name and the data of each event that `bytes` complete, but may skip [`TEXT_EVENTS`].
    pub fn feed(&mut self, bytes: &Bytes, mut on_data: impl FnMut(&str, &str)) {
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            let is_between_events = self.pending_bytes == 0 && !self.is_mid_line;
            if is_between_events && let Some(after) = after_text_event(rest) {
                rest = after;
                continue;
            }
            let line;
            (line, rest) =
                rest.split_at(memchr::memchr(b'\n', rest).map_or(rest.len(), |end| end + 1));
            if !std::mem::replace(&mut self.is_mid_line, !line.ends_with(b"\n")) {
                self.is_in_bare_json = matches!(line.first(), Some(b'{' | b'}' | b' ' | b'"'));
            }
            if self.is_in_bare_json {
                let room = self.max_event_bytes - self.bare_json.len();
                self.bare_json.extend(line.iter().take(room));
                continue;
            }
            self.pending_bytes = self.pending_bytes.saturating_add(line.len());
            if self.pending_bytes <= self.max_event_bytes {
                self.decode(bytes.slice_ref(line), &mut on_data);
            }
            // Only at a line's end, or the middle of a line could pass for a field.
            if self.pending_bytes > self.max_event_bytes && line.ends_with(b"\n") {
                *self = Self::new(self.max_event_bytes);
            }
        }
    }

    /// Also gives a last event that lacks its blank line.
    pub fn finish(mut self, mut on_data: impl FnMut(&str, &str)) {
        self.feed(&Bytes::from_static(b"\n\n"), &mut on_data);
        if !self.bare_json.is_empty() {
            on_data("", &String::from_utf8_lossy(&self.bare_json));
        }
    }

    fn decode(&mut self, line: Bytes, on_data: &mut impl FnMut(&str, &str)) {
        *lock(&self.input.0) = Some(line);
        while let Some(decoded) = self.events.next().now_or_never().flatten() {
            match decoded {
                Ok(event) => {
                    self.pending_bytes = 0;
                    let name = event.event.as_deref().unwrap_or_default();
                    event.data.iter().for_each(|data| on_data(name, data));
                }
                // The event is dropped as if it were too long.
                Err(_) => self.pending_bytes = usize::MAX,
            }
        }
    }
}

/// Skips a whole event that is only a piece of the answer's text, if it is written as its provider writes it.
/// Nearly all of a stream is such events, and they say nothing of the cost.
fn after_text_event(bytes: &[u8]) -> Option<&[u8]> {
    let named = bytes.strip_prefix(b"event: ")?;
    let data = TEXT_EVENTS
        .iter()
        .find_map(|name| named.strip_prefix(name.as_bytes())?.strip_prefix(b"\ndata: "))?;
    data[memchr::memchr2(b'\n', b'\r', data)?..].strip_prefix(b"\n\n")
}

/// The decoder's input. No waker is needed, since the decoder is polled after each line.
#[derive(Clone, Default)]
struct Input(Arc<Mutex<Option<Bytes>>>);

impl Stream for Input {
    type Item = Result<Bytes, Infallible>;

    fn poll_next(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        lock(&self.0).take().map_or(Poll::Pending, |line| Poll::Ready(Some(Ok(line))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_or_damaged_event_is_dropped_and_the_next_is_read_however_the_bytes_arrive() {
        let long = format!("data: {}data: forged\n\n", "x".repeat(26));
        let body =
            [b": note\ndata: a\r\ndata: b\r\n\r\n", long.as_bytes(), b"data: \xff\n\ndata: c"]
                .concat();
        for step in 1..body.len() {
            let mut decoder = EventDecoder::new(32);
            let mut seen = Vec::new();
            for piece in body.chunks(step) {
                decoder.feed(&Bytes::copy_from_slice(piece), |_, data| seen.push(data.to_owned()));
            }
            decoder.finish(|_, data| seen.push(data.to_owned()));
            assert_eq!(seen, ["a\nb", "c"], "{step}");
        }
    }

    #[test]
    fn only_a_whole_event_of_text_is_skipped_however_the_bytes_arrive() {
        let text = "event: content_block_delta\ndata: text\n\n";
        let body = format!(
            "{text}event: message_delta\ndata: a\n\n{text}\
             event: content_block_delta\ndata: b\revent: message_delta\n\n\
             data: c\n{text}event: content_block_delta\ndata: d\nevent: error\n\n{text}"
        );
        for step in 1..=body.len() {
            let mut decoder = EventDecoder::new(128);
            let mut seen = Vec::new();
            for piece in body.as_bytes().chunks(step) {
                decoder.feed(&Bytes::copy_from_slice(piece), |_, data| seen.push(data.to_owned()));
            }
            assert!(step < body.len() || !seen.contains(&"text".to_owned()), "{seen:?}");
            seen.retain(|data| data != "text");
            assert_eq!(seen, ["a", "b", "c\ntext", "d"], "{step}");
        }
    }
}
