//! Finds the counts of tokens and searches in a model's response, as JSON or as server-sent events.

use bytes::Bytes;
use http::{HeaderMap, header};
use paddock_protocol::run::prices::Tokens;
use serde::Deserialize;
use serde_json::Value;

use super::events::EventDecoder;
use crate::egress::http::head::header_text;

/// The limit for one event, or for a response that is not streamed. Anything longer counts as
/// having no usage.
const MAX_BYTES: usize = 4 << 20;

#[derive(Default)]
pub struct UsageReader {
    format: Format,
    usage: Usage,
}

#[derive(Default)]
enum Format {
    Events(Box<EventDecoder>),
    Json(Vec<u8>),
    /// No usage is found, so the call costs its worst case.
    #[default]
    Unknown,
}

#[derive(Default)]
struct Usage {
    tokens: Option<Tokens>,
    searches: u64,
    /// Counts also come along the way, and only the last are whole.
    is_complete: bool,
}

/// The parts that any of the three providers' messages have their counts in.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Message {
    usage: Option<Value>,
    /// Anthropic's first event.
    message: Option<Inner>,
    /// OpenAI's last event.
    response: Option<Inner>,
    /// OpenAI's items, in a response that is not streamed.
    output: Option<Value>,
    /// OpenAI's item, in the event that says the item is finished.
    item: Option<Value>,
    usage_metadata: Option<Value>,
    #[serde(default)]
    candidates: Vec<Candidate>,
}

#[derive(Deserialize)]
struct Inner {
    usage: Option<Value>,
    output: Option<Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Candidate {
    finish_reason: Option<String>,
    grounding_metadata: Option<Value>,
}

impl UsageReader {
    /// Chooses the format by the response's `Content-Type`.
    pub fn for_response(headers: &HeaderMap) -> Self {
        let content_type = header_text(headers, header::CONTENT_TYPE);
        let format = match content_type.split([';', ',']).next().unwrap_or_default().trim() {
            "text/event-stream" => Format::Events(Box::new(EventDecoder::new(MAX_BYTES))),
            "application/json" => Format::Json(Vec::new()),
            _ => Format::Unknown,
        };
        Self { format, usage: Usage::default() }
    }

    pub fn feed(&mut self, bytes: &Bytes) {
        match &mut self.format {
            Format::Events(decoder) => decoder.feed(bytes, |data| self.usage.read(data.as_bytes())),
            Format::Json(body) if body.len() + bytes.len() <= MAX_BYTES => {
                body.extend_from_slice(bytes)
            }
            Format::Json(_) | Format::Unknown => self.format = Format::Unknown,
        }
    }

    /// The tokens, if the response was whole, and the number of searches.
    pub fn finish(self) -> (Option<Tokens>, u64) {
        let Self { format, mut usage } = self;
        match format {
            Format::Events(decoder) => decoder.finish(|data| usage.read(data.as_bytes())),
            Format::Json(body) => usage.read(&body),
            Format::Unknown => {}
        }
        (usage.tokens.filter(|_| usage.is_complete), usage.searches)
    }
}

impl Usage {
    /// Takes one message, or the array of messages that Gemini streams without `alt=sse`.
    fn read(&mut self, json: &[u8]) {
        let messages = match json.trim_ascii_start().first() {
            Some(b'[') => serde_json::from_slice(json),
            _ => serde_json::from_slice(json).map(|message| vec![message]),
        };
        messages.into_iter().flatten().for_each(|message| self.take(message));
    }

    fn count_searches(&mut self, message: &Message) {
        let is_search = |item: &&Value| item["type"] == "web_search_call";
        let finished =
            message.item.iter().filter(is_search).filter(|item| item["status"] == "completed");
        let output = message
            .output
            .as_ref()
            .or(message.response.as_ref().and_then(|inner| inner.output.as_ref()));
        let listed = output.and_then(Value::as_array).into_iter().flatten().filter(is_search);
        let groundings =
            message.candidates.iter().filter_map(|candidate| candidate.grounding_metadata.as_ref());
        let queries =
            groundings.filter_map(|grounding| grounding["webSearchQueries"].as_array()).flatten();
        let counted = message
            .usage
            .as_ref()
            .and_then(|usage| usage["server_tool_use"]["web_search_requests"].as_u64());
        self.searches = (self.searches.saturating_add(finished.count() as u64))
            .max((listed.count() + queries.count()) as u64)
            .max(counted.unwrap_or(0));
    }

    fn take(&mut self, message: Message) {
        self.count_searches(&message);
        let Message { usage, message, response, usage_metadata, candidates, .. } = message;
        let last = usage.or(response.and_then(|response| response.usage));
        self.is_complete |=
            last.is_some() || candidates.iter().any(|candidate| candidate.finish_reason.is_some());
        let Some(usage) = last.or(usage_metadata).or(message.and_then(|message| message.usage))
        else {
            return;
        };
        let sum = |places: &[&str]| {
            places
                .iter()
                .filter_map(|place| usage.pointer(place)?.as_u64())
                .fold(0, u64::saturating_add)
        };
        // Anthropic counts cached tokens beside the input. The other providers count cached tokens
        // as part of the input.
        let within_read = sum(&[
            "/input_tokens_details/cached_tokens",
            "/prompt_tokens_details/cached_tokens",
            "/cachedContentTokenCount",
        ]);
        let within_write = sum(&[
            "/input_tokens_details/cache_write_tokens",
            "/prompt_tokens_details/cache_write_tokens",
        ]);
        let input = sum(&[
            "/input_tokens",
            "/prompt_tokens",
            "/promptTokenCount",
            "/toolUsePromptTokenCount",
        ]);
        let before = self.tokens.unwrap_or_default();
        let long_cache_write =
            before.long_cache_write.max(sum(&["/cache_creation/ephemeral_1h_input_tokens"]));
        let input = input.saturating_sub(within_read).saturating_sub(within_write);
        self.tokens = Some(Tokens {
            input: if input > 0 { input } else { before.input },
            output: before.output.max(sum(&[
                "/output_tokens",
                "/completion_tokens",
                "/candidatesTokenCount",
                "/thoughtsTokenCount",
            ])),
            cache_read: before.cache_read.max(within_read).max(sum(&["/cache_read_input_tokens"])),
            cache_write: before
                .cache_write
                .max(within_write)
                .max(sum(&["/cache_creation_input_tokens"]).saturating_sub(long_cache_write)),
            long_cache_write,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EVENTS: &str = "text/event-stream; charset=utf-8";
    const JSON: &str = "application/json";

    fn read(content_type: &str, text: &str) -> (Option<Tokens>, u64) {
        let headers = HeaderMap::from_iter([(header::CONTENT_TYPE, content_type.parse().unwrap())]);
        let mut reader = UsageReader::for_response(&headers);
        text.as_bytes().chunks(5).for_each(|piece| reader.feed(&Bytes::copy_from_slice(piece)));
        reader.finish()
    }

    fn tokens_in(content_type: &str, text: &str) -> Option<(u64, u64, u64)> {
        read(content_type, text).0.map(|tokens| (tokens.input, tokens.cache_read, tokens.output))
    }

    #[test]
    fn each_providers_searches_are_counted_once() {
        let item = r#"{"type": "web_search_call", "status": "completed"}"#;
        let event = format!("data: {{\"item\": {item}}}\n\n");
        for (content_type, text) in [
            (EVENTS, r#"data: {"usage": {"server_tool_use": {"web_search_requests": 2}}}"#),
            (
                EVENTS,
                &format!(r#"{event}{event}data: {{"response": {{"output": [{item}, {item}]}}}}"#),
            ),
            (JSON, &format!(r#"{{"output": [{item}, {{"type": "message"}}, {item}]}}"#)),
            (JSON, r#"{"candidates": [{"groundingMetadata": {"webSearchQueries": ["a", "b"]}}]}"#),
        ] {
            assert_eq!(read(content_type, text).1, 2, "{text}");
        }
    }

    #[test]
    fn each_providers_counts_are_found_streamed_or_not_and_a_cut_response_has_none() {
        let start = r#"data: {"message": {"usage": {"input_tokens": 7, "cache_read_input_tokens": 3, "output_tokens": 1}}}"#;
        let gemini = r#"{"candidates": [{"finishReason": "STOP"}], "usageMetadata": {"promptTokenCount": 10, "cachedContentTokenCount": 3, "candidatesTokenCount": 2, "thoughtsTokenCount": 3}}"#;
        let end = r#"data: {"usage": {"output_tokens": 5}}"#;
        for (content_type, text) in [
            (EVENTS, format!("event: message_start\n{start}\n\n{end}\n\n").as_str()),
            (
                JSON,
                "{\n\"content\": [{\"input\": {\"usage\": {\"output_tokens\": 0}}}],\n\"usage\": {\"input_tokens\": 7, \"cache_read_input_tokens\": 3, \"output_tokens\": 5}}",
            ),
            (
                EVENTS,
                r#"data: {"response": {"usage": {"input_tokens": 10, "input_tokens_details": {"cached_tokens": 3}, "output_tokens": 5}}}"#,
            ),
            (
                JSON,
                r#"{"usage": {"prompt_tokens": 10, "prompt_tokens_details": {"cached_tokens": 3}, "completion_tokens": 5}}"#,
            ),
            (EVENTS, &format!("data: {gemini}\r\n\r\n")),
            (JSON, &format!("[{{}},\n{gemini}]")),
        ] {
            assert_eq!(tokens_in(content_type, text), Some((7, 3, 5)), "{text}");
        }
        for (content_type, cut) in [
            (EVENTS, start),
            (JSON, &gemini.replace("finishReason", "index")),
            (EVENTS, r#"data: {"response": {"usage": null}}"#),
        ] {
            assert_eq!(tokens_in(content_type, cut), None, "{cut}");
        }
    }

    #[test]
    fn a_body_is_read_only_as_the_type_that_it_declares() {
        let json = r#"{"usage": {"output_tokens": 5}}"#;
        let event = format!("data: {json}\n\n");
        assert!(tokens_in(JSON, json).is_some() && tokens_in(EVENTS, &event).is_some());
        for (content_type, text) in [(EVENTS, json), (JSON, &event), ("text/plain", json)] {
            assert_eq!(tokens_in(content_type, text), None, "{content_type}");
        }
    }
}
