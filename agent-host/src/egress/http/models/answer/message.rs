//! What the messages of an answer say: its counts, its model, its end, and any failure. Every
//! provider's messages are read alike, since a gateway may mix them.

use base64::{Engine, prelude::BASE64_STANDARD};
use http::HeaderMap;
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use super::usage::Usage;

const MAX_ITEM_IDS: usize = 256;
const MAX_NAME_CHARS: usize = 200;
/// The types of the events that end a stream.
const LAST_EVENTS: &[&str] = &["message_stop", "response.completed", "response.incomplete"];
/// Where an error's own word can be, with the most telling place first.
const ERROR_WORDS: &[&str] = &["/metadata/error_type", "/code", "/status", "/type"];

#[derive(Default)]
pub struct Answer {
    pub usage: Usage,
    /// Counts also come along the way, and only the last are whole.
    pub is_counted: bool,
    /// The answer is a stream whose last event has not come.
    pub is_unfinished: bool,
    /// The provider's word for its failure.
    pub error: Option<String>,
    pub model: Option<String>,
    pub id: Option<String>,
    /// The ids of the output's items, by which a later request can refer to them.
    pub item_ids: Vec<String>,
    pub searches: u64,
    pub bytes: u64,
    service_tier: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Message<'a> {
    #[serde(rename = "type")]
    kind: Value,
    id: Value,
    #[serde(alias = "modelVersion")]
    model: Value,
    #[serde(alias = "serviceTier")]
    service_tier: Value,
    #[serde(alias = "usageMetadata")]
    usage: Value,
    #[serde(rename = "amazon-bedrock-invocationMetrics")]
    metrics: Value,
    #[serde(alias = "candidates")]
    choices: Value,
    #[serde(rename = "stopReason")]
    stop_reason: Value,
    #[serde(rename = "promptFeedback")]
    prompt_feedback: Value,
    trace: Value,
    error: Value,
    code: Value,
    status: Value,
    /// OpenAI's items: all of them, and one in the event that says the item is finished.
    output: Value,
    item: Value,
    /// Anthropic's first event has the answer so far.
    #[serde(borrow)]
    message: Option<&'a RawValue>,
    /// OpenAI's first and last events have the answer so far.
    #[serde(borrow)]
    response: Option<&'a RawValue>,
}

/// How Bedrock wraps an event of a model's own API.
#[derive(Deserialize)]
struct Chunk {
    bytes: String,
}

impl Answer {
    /// The tier or the speed at which the provider says it answered.
    pub fn tier(&self) -> Option<&str> {
        self.usage.tier().or(self.service_tier.as_deref())
    }

    /// Keeps the first failure, and only as a word, since the rest may echo the request.
    pub(super) fn fail(&mut self, word: &str) {
        let is_plain = |letter: &char| letter.is_ascii_alphanumeric() || "_-.".contains(*letter);
        let word: String = word.chars().take_while(is_plain).take(64).collect();
        self.error.get_or_insert(if word.is_empty() { "error".to_owned() } else { word });
    }

    pub(super) fn read_bedrocks_headers(&mut self, headers: &HeaderMap) {
        let text = |name: &str| headers.get(name)?.to_str().ok();
        let count =
            |kind: &str| text(&format!("x-amzn-bedrock-{kind}-token-count"))?.parse::<u64>().ok();
        text("x-amzn-errortype").into_iter().for_each(|word| self.fail(word));
        self.service_tier = text("x-amzn-bedrock-service-tier").map(str::to_owned);
        if let Some(input) = count("input") {
            self.is_counted = true;
            self.usage.update(json!({
                "inputTokenCount": input,
                "outputTokenCount": count("output"),
                "cacheReadInputTokenCount": count("cache-read-input"),
                "cacheWriteInputTokenCount": count("cache-write-input"),
            }));
        }
    }

    pub(super) fn read_event(&mut self, name: &str, data: &str) {
        self.is_unfinished &= data.trim() != "[DONE]";
        serde_json::from_str(data).into_iter().for_each(|message| self.take(message));
        if name == "error" {
            self.fail(name);
        }
    }

    pub(super) fn read_frame(&mut self, payload: &[u8]) {
        let chunk = serde_json::from_slice::<Chunk>(payload).ok();
        let unwrapped = chunk.and_then(|chunk| BASE64_STANDARD.decode(chunk.bytes).ok());
        let message = serde_json::from_slice(unwrapped.as_deref().unwrap_or(payload));
        message.into_iter().for_each(|message| self.take(message));
    }

    /// Takes one message, or the array of messages that Gemini streams without `alt=sse`.
    pub(super) fn read_document(&mut self, json: &[u8]) {
        let messages = match json.trim_ascii_start().first() {
            Some(b'[') => serde_json::from_slice(json),
            _ => serde_json::from_slice(json).map(|message| vec![message]),
        };
        messages.into_iter().flatten().for_each(|message| self.take(message));
        self.is_counted |= !self.usage.is_empty();
    }

    fn take(&mut self, message: Message<'_>) {
        fn inner(json: Option<&RawValue>) -> Option<Message<'_>> {
            serde_json::from_str(json?.get()).ok()
        }
        if let Some(start) = inner(message.message) {
            self.note_names(&start);
            self.usage.update(start.usage);
        }
        if let Some(response) = inner(message.response) {
            self.take_own_fields(response);
        }
        self.take_own_fields(message);
    }

    fn take_own_fields(&mut self, message: Message<'_>) {
        self.note_names(&message);
        self.note_failure(&message);
        self.count_searches(&message);
        let choices = items(&message.choices);
        let has_finished = |choice: &Value| {
            ["finish_reason", "finishReason"].iter().any(|key| text(&choice[key]).is_some())
        };
        let is_last = choices.iter().any(has_finished)
            || message.kind.as_str().is_some_and(|kind| LAST_EVENTS.contains(&kind))
            || message.stop_reason.is_string();
        self.is_unfinished &= !is_last;
        // Gemini and some chat servers send running counts with each piece of the answer.
        let is_running = self.is_unfinished
            && (!choices.is_empty() || message.usage.get("promptTokenCount").is_some());
        self.is_counted |=
            (message.usage.is_object() && !is_running) || message.metrics.is_object();
        self.usage.update(message.usage);
        self.usage.update(message.metrics);
    }

    fn note_names(&mut self, message: &Message<'_>) {
        let routed = &message.trace["promptRouter"]["invokedModelId"];
        self.model = text(&message.model).or_else(|| text(routed)).or(self.model.take());
        self.id = text(&message.id).or(self.id.take());
        let tier = text(&message.service_tier).or_else(|| text(&message.service_tier["type"]));
        self.service_tier = tier.or(self.service_tier.take());
        for id in items(&message.output)
            .iter()
            .chain([&message.item])
            .filter_map(|item| text(&item["id"]))
        {
            if self.item_ids.len() < MAX_ITEM_IDS && !self.item_ids.contains(&id) {
                self.item_ids.push(id);
            }
        }
    }

    fn note_failure(&mut self, message: &Message<'_>) {
        let choices = items(&message.choices);
        let mut errors = choices.iter().map(|choice| &choice["error"]).chain([&message.error]);
        if let Some(error) = errors.find(|error| error.is_object() || text(error).is_some()) {
            let word = ERROR_WORDS.iter().find_map(|place| text(error.pointer(place)?));
            let number = error["code"].as_u64().map(|code| format!("http_{code}"));
            self.fail(&word.or(number).unwrap_or_default());
        } else if let Some(reason) = message.prompt_feedback["blockReason"].as_str() {
            self.fail(reason);
        } else if ["error", "response.error", "response.failed"]
            .iter()
            .any(|kind| message.kind == *kind)
            || message.status == "failed"
            || choices.iter().any(|choice| choice["finish_reason"] == "error")
        {
            self.fail(message.code.as_str().unwrap_or_default());
        }
    }

    fn count_searches(&mut self, message: &Message<'_>) {
        // Opening a page, and finding words in it, are free.
        let is_search = |item: &&Value| {
            item["type"] == "web_search_call"
                && item["action"]["type"].as_str().is_none_or(|action| action == "search")
        };
        let is_finished = is_search(&&message.item) && message.item["status"] == "completed";
        let listed = items(&message.output).iter().filter(is_search).count();
        let queries = items(&message.choices)
            .iter()
            .flat_map(|candidate| items(&candidate["groundingMetadata"]["webSearchQueries"]));
        let counted = message.usage["server_tool_use"]["web_search_requests"].as_u64();
        self.searches = (self.searches.saturating_add(is_finished.into()))
            .max((listed + queries.count()) as u64)
            .max(counted.unwrap_or(0));
    }
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn text(value: &Value) -> Option<String> {
    Some(value.as_str().filter(|text| !text.is_empty())?.chars().take(MAX_NAME_CHARS).collect())
}
