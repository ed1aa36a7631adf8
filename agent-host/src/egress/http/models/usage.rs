//! Finds the counts of tokens and searches in a model's answer, as JSON or as server-sent events.

use paddock_protocol::run::prices::Tokens;
use serde::Deserialize;
use serde_json::Value;

/// For one event, or an answer that is not streamed. A longer one counts as not saying.
const MAX_BYTES: usize = 4 << 20;

#[derive(Default)]
pub struct Answer {
    buffer: Vec<u8>,
    tokens: Option<Tokens>,
    searches: u64,
    /// Counts come along the way too, and only the last are whole.
    is_complete: bool,
}

/// The parts that any of the three providers' messages have their counts in.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Message {
    usage: Option<Value>,
    /// Anthropic's first event.
    message: Option<Inner>,
    /// OpenAI's last.
    response: Option<Inner>,
    /// OpenAI's, in an answer that is not streamed.
    output: Option<Value>,
    /// OpenAI's, in the event for one finished item.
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

impl Answer {
    pub fn feed(&mut self, bytes: &[u8]) {
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            self.buffer.extend(&piece[..piece.len().min(MAX_BYTES - self.buffer.len())]);
            if piece.ends_with(b"\n") && !matches!(self.buffer.first(), Some(b'{' | b'[')) {
                self.take_buffer();
            }
        }
    }

    /// The tokens, if the answer was whole, and the searches.
    pub fn finish(mut self) -> (Option<Tokens>, u64) {
        self.take_buffer();
        (self.tokens.filter(|_| self.is_complete), self.searches)
    }

    fn take_buffer(&mut self) {
        let buffer = std::mem::take(&mut self.buffer);
        let json = buffer.strip_prefix(b"data:").unwrap_or(&buffer);
        let messages = match json.first() {
            Some(b'[') => serde_json::from_slice(json),
            _ => serde_json::from_slice(json).map(|message| vec![message]),
        };
        messages.into_iter().flatten().for_each(|message| self.take(message));
    }

    fn count_searches(&mut self, message: &Message) {
        let is_search = |item: &&Value| item["type"] == "web_search_call";
        let finished =
            message.item.iter().filter(is_search).filter(|it| it["status"] == "completed");
        let output =
            message.output.as_ref().or(message.response.as_ref().and_then(|it| it.output.as_ref()));
        let listed = output.and_then(Value::as_array).into_iter().flatten().filter(is_search);
        let groundings = message.candidates.iter().filter_map(|it| it.grounding_metadata.as_ref());
        let queries = groundings.filter_map(|it| it["webSearchQueries"].as_array()).flatten();
        let counted = message
            .usage
            .as_ref()
            .and_then(|it| it["server_tool_use"]["web_search_requests"].as_u64());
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
        // Anthropic counts cached tokens beside the input. The others count them as part of it.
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

    #[test]
    fn each_providers_searches_are_counted_once() {
        let item = r#"{"type": "web_search_call", "status": "completed"}"#;
        let event = format!("data: {{\"item\": {item}}}\n\n");
        for text in [
            r#"data: {"usage": {"server_tool_use": {"web_search_requests": 2}}}"#,
            &format!(r#"{event}{event}data: {{"response": {{"output": [{item}, {item}]}}}}"#),
            &format!(r#"{{"output": [{item}, {{"type": "message"}}, {item}]}}"#),
            r#"{"candidates": [{"groundingMetadata": {"webSearchQueries": ["a", "b"]}}]}"#,
        ] {
            let mut answer = Answer::default();
            answer.feed(text.as_bytes());
            assert_eq!(answer.finish().1, 2, "{text}");
        }
    }

    #[test]
    fn each_providers_counts_are_found_streamed_or_not_and_a_cut_answer_has_none() {
        let start = r#"data: {"message": {"usage": {"input_tokens": 7, "cache_read_input_tokens": 3, "output_tokens": 1}}}"#;
        let gemini = r#"{"candidates": [{"finishReason": "STOP"}], "usageMetadata": {"promptTokenCount": 10, "cachedContentTokenCount": 3, "candidatesTokenCount": 2, "thoughtsTokenCount": 3}}"#;
        let tokens_in = |text: &str| {
            let mut answer = Answer::default();
            text.as_bytes().chunks(5).for_each(|piece| answer.feed(piece));
            answer.finish().0.map(|it| (it.input, it.cache_read, it.output))
        };
        for text in [
            &format!(
                "event: message_start\n{start}\n\ndata: {{\"usage\": {{\"output_tokens\": 5}}}}\n\n"
            ),
            "{\n\"content\": [{\"input\": {\"usage\": {\"output_tokens\": 0}}}],\n\"usage\": {\"input_tokens\": 7, \"cache_read_input_tokens\": 3, \"output_tokens\": 5}}",
            r#"data: {"response": {"usage": {"input_tokens": 10, "input_tokens_details": {"cached_tokens": 3}, "output_tokens": 5}}}"#,
            r#"{"usage": {"prompt_tokens": 10, "prompt_tokens_details": {"cached_tokens": 3}, "completion_tokens": 5}}"#,
            &format!("data: {gemini}\r\n\r\n"),
            &format!("[{{}},\n{gemini}]"),
        ] {
            assert_eq!(tokens_in(text), Some((7, 3, 5)), "{text}");
        }
        for cut in [
            start,
            &gemini.replace("finishReason", "index"),
            r#"data: {"response": {"usage": null}}"#,
        ] {
            assert_eq!(tokens_in(cut), None, "{cut}");
        }
    }
}
