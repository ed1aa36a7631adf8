//! Finds the count of tokens in a model's answer, as JSON or as server-sent events.

use paddock_protocol::run::prices::Tokens;
use serde::Deserialize;
use serde_json::Value;

/// For one event, or an answer that is not streamed. A longer one counts as not saying.
const MAX_BYTES: usize = 4 << 20;

#[derive(Default)]
pub struct Answer {
    buffer: Vec<u8>,
    tokens: Option<Tokens>,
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
    usage_metadata: Option<Value>,
    #[serde(default)]
    candidates: Vec<Candidate>,
}

#[derive(Deserialize)]
struct Inner {
    usage: Option<Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Candidate {
    finish_reason: Option<String>,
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

    pub fn finish(mut self) -> Option<Tokens> {
        self.take_buffer();
        self.tokens.filter(|_| self.is_complete)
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

    fn take(&mut self, Message { usage, message, response, usage_metadata, candidates }: Message) {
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
    fn each_providers_counts_are_found_streamed_or_not_and_a_cut_answer_has_none() {
        let start = r#"data: {"message": {"usage": {"input_tokens": 7, "cache_read_input_tokens": 3, "output_tokens": 1}}}"#;
        let gemini = r#"{"candidates": [{"finishReason": "STOP"}], "usageMetadata": {"promptTokenCount": 10, "cachedContentTokenCount": 3, "candidatesTokenCount": 2, "thoughtsTokenCount": 3}}"#;
        let tokens_in = |text: &str| {
            let mut answer = Answer::default();
            text.as_bytes().chunks(5).for_each(|piece| answer.feed(piece));
            answer.finish().map(|it| (it.input, it.cache_read, it.output))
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
