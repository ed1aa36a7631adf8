//! The most that a request to a model can cost. The guest wrote it, and may want it misread.

use paddock_protocol::{policy::Request, run::prices::Price};
use serde::{Deserialize, de::IgnoredAny};

/// What a provider adds to a prompt for tools and the like.
const OVERHEAD_TOKENS: u64 = 4096;
/// Keys and types by which a request brings in more input than it holds.
const OPEN_ENDED: &[&str] = &[
    "previous_response_id",
    "item_reference",
    "file_id",
    "file_url",
    "input_file",
    "file",
    "image_url",
    "image",
    "document",
    "mcp_servers",
    "server_url",
    "vector_store_ids",
    "code_interpreter",
    "cachedContent",
    "cached_content",
    "fileData",
    "file_data",
    "inlineData",
    "inline_data",
    "googleSearch",
    "google_search",
    "urlContext",
    "url_context",
    "codeExecution",
];
const OPEN_ENDED_STARTS: &[&str] = &["web_search", "web_fetch", "code_execution"];

pub enum Api {
    /// These three have the model in the body, and each its own name for the limit on output.
    Messages,
    Responses,
    Chat,
    Gemini {
        model: String,
    },
}

pub struct Question {
    pub model: String,
    /// An option that changes the price.
    pub surcharge: Option<&'static str>,
    /// `None` if only the model limits it.
    input: Option<u64>,
    output: Option<u64>,
    answers: u64,
    may_cache_long: bool,
}

/// A key that comes twice is an error here, as the provider might read the other.
#[derive(Deserialize)]
struct Fields {
    model: Option<String>,
    max_tokens: Option<u64>,
    max_output_tokens: Option<u64>,
    max_completion_tokens: Option<u64>,
    n: Option<u64>,
    #[serde(alias = "generationConfig")]
    generation_config: Option<Generation>,
    #[serde(alias = "serviceTier")]
    service_tier: Option<String>,
    speed: Option<String>,
    background: Option<bool>,
    audio: Option<IgnoredAny>,
    conversation: Option<IgnoredAny>,
    prompt: Option<IgnoredAny>,
    container: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Generation {
    #[serde(alias = "candidateCount")]
    candidate_count: Option<u64>,
}

pub fn is_free(path: &str) -> bool {
    let gemini = path.strip_suffix(":countTokens").and_then(gemini_model);
    gemini.is_some() || ["/v1/messages/count_tokens", "/v1/responses/input_tokens"].contains(&path)
}

fn gemini_model(path: &str) -> Option<&str> {
    let model = path.strip_prefix("/v1beta/models/").or(path.strip_prefix("/v1/models/"))?;
    model
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
        .then_some(model)
}

impl Api {
    pub fn of(request: &Request) -> Option<Self> {
        // Google also takes the body's fields as parameters.
        let is_harmless = |pair: &str| ["alt=sse", "beta=true", ""].contains(&pair);
        if request.method != "POST"
            || !request.query.as_deref().unwrap_or_default().split('&').all(is_harmless)
        {
            return None;
        }
        match request.path.split_once(':') {
            Some((path, "generateContent" | "streamGenerateContent")) => {
                Some(Self::Gemini { model: gemini_model(path)?.to_owned() })
            }
            _ => match request.path.as_str() {
                "/v1/messages" => Some(Self::Messages),
                "/v1/responses" | "/v1/responses/compact" | "/v1/embeddings" => {
                    Some(Self::Responses)
                }
                "/v1/chat/completions" => Some(Self::Chat),
                _ => None,
            },
        }
    }
}

impl Question {
    pub fn read(api: &Api, body: &[u8]) -> Result<Self, String> {
        let fields: Fields = serde_json::from_slice(body)
            .map_err(|error| error.to_string().chars().take(200).collect::<String>())?;
        let (model, output) = match api {
            Api::Messages => (fields.model, fields.max_tokens),
            Api::Responses => (fields.model, fields.max_output_tokens),
            Api::Chat => (fields.model, fields.max_tokens.max(fields.max_completion_tokens)),
            Api::Gemini { model } => (Some(model.clone()), None),
        };
        let (model, output) =
            (model.ok_or("it names no model")?, output.filter(|count| *count > 0));
        let is_usual = |option: &Option<String>| {
            option.as_deref().is_none_or(|it| {
                ["auto", "default", "standard", "standard_only", "flex"].contains(&it)
            })
        };
        let surcharges = [
            (!is_usual(&fields.service_tier), "that service tier"),
            (!is_usual(&fields.speed), "that speed"),
            (fields.background == Some(true), "calls in the background"),
            (fields.audio.is_some(), "audio"),
        ];
        let is_open_ended = |word: &str| {
            OPEN_ENDED.contains(&word)
                || OPEN_ENDED_STARTS.iter().any(|start| word.starts_with(start))
        };
        let (mut input, mut may_cache_long) = (Some(body.len() as u64 + OVERHEAD_TOKENS), false);
        input =
            input.filter(|_| fields.conversation.or(fields.prompt).or(fields.container).is_none());
        for word in short_strings(body) {
            input = input.filter(|_| !is_open_ended(&word));
            may_cache_long |= word == "ttl";
        }
        Ok(Self {
            model,
            surcharge: surcharges.into_iter().find_map(|(is_asked, what)| is_asked.then_some(what)),
            input,
            output,
            answers: fields
                .n
                .max(fields.generation_config.and_then(|it| it.candidate_count))
                .unwrap_or(1)
                .max(1),
            may_cache_long,
        })
    }

    /// No token is shorter than a byte.
    pub fn worst_case(&self, price: Price) -> u64 {
        let input = self.input.map_or(price.max_input, |bytes| bytes.min(price.max_input));
        price.worst_case(
            input,
            self.output.unwrap_or(price.max_output).saturating_mul(self.answers),
            self.may_cache_long,
        )
    }
}

/// The keys and short values of valid JSON, unescaped. It builds no tree, whose size the guest would
/// choose. A name in a tool's schema, which is followed by an object with a `type`, is left out.
fn short_strings(mut json: &[u8]) -> impl Iterator<Item = String> {
    const LONGEST: usize = 200;
    std::iter::from_fn(move || {
        loop {
            json = &json[memchr::memchr(b'"', json)?..];
            let mut end = 1;
            while *json.get(end)? != b'"' {
                end += if json[end] == b'\\' { 2 } else { 1 };
            }
            let (string, rest) = json.split_at(end + 1);
            json = rest;
            let is_in_schema = [&br#":{"type":"string""#[..], br#":{"description":"#]
                .iter()
                .any(|start| rest.starts_with(start));
            if string.len() <= LONGEST && !is_in_schema {
                return Some(serde_json::from_slice(string).unwrap_or_default());
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const PRICE: Price = Price {
        input: 1.0,
        output: 10.0,
        cache_read: None,
        cache_write: None,
        max_input: 100_000,
        max_output: 1000,
        long: None,
    };

    #[test]
    fn no_way_of_asking_hides_what_a_call_can_cost() {
        let worst = |fields: &str| {
            let body = format!(r#"{{"model": "m", {fields}}}"#);
            Question::read(&Api::Chat, body.as_bytes()).ok().map(|it| it.worst_case(PRICE) / 1000)
        };
        for (fields, thousands) in [
            (r#""max_tokens": 100"#, Some(5)),
            (
                r#""max_tokens": 100, "input": "say \"file_id\"", "x": {"file":{"type":"string"}}"#,
                Some(5),
            ),
            (r#""max_tokens": 100, "max_completion_tokens": 2000"#, Some(24)),
            (r#""max_tokens": 0"#, Some(14)),
            (r#""max_output_tokens": 1"#, Some(14)),
            (r#""max_tokens": 100, "tools": [{"required": ["prompt"]}]"#, Some(5)),
            (r#""n": 3"#, Some(34)),
            (r#""previous_response_\u0069d": "r""#, Some(110)),
            (r#""tools": [{"type": "web_search_20250305"}]"#, Some(110)),
            (r#""max_tokens": 1, "max_tokens": 9999"#, None),
            (r#""m\u006fdel": "dearer""#, None),
            (r#""max_tokens": "9999""#, None),
        ] {
            assert_eq!(worst(fields), thousands, "{fields}");
        }
    }
}
