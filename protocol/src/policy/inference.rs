//! The parts of a model provider's API that a key is for, and the tools that a provider runs.

use std::{fmt, str::FromStr};

use super::{destination::Destination, path::readings, request::Request};
use crate::text::quoted;

/// Each name is that of a built-in secret and of a preset.
pub(super) const PROVIDERS: &[(&str, &str)] = &[
    ("anthropic", "api.anthropic.com"),
    ("openai", "api.openai.com"),
    ("gemini", "generativelanguage.googleapis.com"),
];
const VERSIONS: &[&str] = &["v1", "v1beta", "v1alpha"];
/// Google also takes a body's fields, and even the method, as parameters.
const HARMLESS_PARAMETERS: &[&str] = &[
    "after_id",
    "alt",
    "api-version",
    "before_id",
    "beta",
    "client_version",
    "key",
    "limit",
    "pageSize",
    "pageToken",
];

pub(super) fn is_provider(destination: &Destination) -> bool {
    PROVIDERS.iter().any(|(_, name)| destination.is_among(&[name]))
}

#[derive(Clone, Debug, PartialEq)]
pub enum Endpoint {
    /// Anthropic's Messages API.
    Messages,
    /// OpenAI's Responses API, with its compaction and embeddings.
    Responses,
    Chat,
    Gemini {
        model: String,
    },
    /// Inference whose cost Paddock cannot work out, such as of images.
    Unmetered,
    TokenCount,
    /// The list of models, or a check that the provider can be reached.
    Catalog,
}

impl Endpoint {
    /// What the most lenient server would take the request for.
    pub fn of(request: &Request) -> Option<Self> {
        let [_, loose] = readings(&request.path)?;
        let segments: Vec<&str> =
            loose.iter().map(|segment| str::from_utf8(segment).ok()).collect::<Option<_>>()?;
        if request.is_get() && matches!(segments[..], [] | ["api", "hello"]) {
            return Some(Self::Catalog);
        }
        // A gateway may be mounted below its root, or leave out the version.
        let version = segments.iter().position(|segment| VERSIONS.contains(segment));
        let route = match (version, is_provider(&request.destination)) {
            (Some(0), _) => &segments[1..],
            (Some(index), false) => &segments[index + 1..],
            (None, false) => &segments[..],
            (_, true) => return None,
        };
        let route = route.strip_prefix(&["openai"]).unwrap_or(route);
        if request.is_get() {
            return matches!(route, ["models"] | ["models", _]).then_some(Self::Catalog);
        }
        (request.method == "POST").then(|| Self::posted_to(route))?
    }

    fn posted_to(route: &[&str]) -> Option<Self> {
        Some(match route {
            ["messages"] => Self::Messages,
            ["responses"] | ["responses", "compact"] | ["embeddings"] => Self::Responses,
            ["chat", "completions"] | ["deployments", _, "chat", "completions"] => Self::Chat,
            ["messages", "count_tokens"] | ["responses", "input_tokens"] => Self::TokenCount,
            ["completions" | "moderations"] | ["images", "generations"] | ["audio", "speech"] => {
                Self::Unmetered
            }
            ["models", call] => match call.split_once(':')? {
                (model, "generateContent" | "streamGenerateContent") => {
                    Self::Gemini { model: model.to_owned() }
                }
                (_, "countTokens") => Self::TokenCount,
                (_, "embedContent" | "batchEmbedContents") => Self::Unmetered,
                _ => return None,
            },
            _ => return None,
        })
    }

    /// Whether every server would read the request's address as [`Self::of`] does.
    pub fn is_spelled_plainly(request: &Request) -> bool {
        let is_harmless = |pair: &str| {
            pair.is_empty() || HARMLESS_PARAMETERS.contains(&pair.split('=').next().unwrap_or(pair))
        };
        readings(&request.path).is_some_and(|[strict, loose]| strict == loose)
            && request.query.as_deref().unwrap_or_default().split(['&', ';']).all(is_harmless)
    }
}

/// A tool that a model's provider runs. One name stands for all its versions, at every provider.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, utoipa::ToSchema)]
#[schema(value_type = String, example = "web_search")]
pub struct ProviderTool(String);

impl ProviderTool {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for ProviderTool {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid = || format!("{} is not a tool. Write one like web_search", quoted(text));
        let written = text.trim();
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_-:.".contains(&byte);
        if written.len() > 64 || !written.bytes().all(is_plain) {
            return Err(invalid());
        }
        let mut snake_case = String::new();
        let mut follows_lower_case = false;
        for letter in written.chars() {
            if letter.is_ascii_uppercase() && follows_lower_case {
                snake_case.push('_');
            }
            follows_lower_case = letter.is_ascii_lowercase();
            snake_case.push(if letter == '-' { '_' } else { letter.to_ascii_lowercase() });
        }
        let is_version = |word: &str| word == "preview" || word.bytes().all(|b| b.is_ascii_digit());
        let words: Vec<&str> = snake_case.split('_').take_while(|word| !is_version(word)).collect();
        match words.join("_").as_str() {
            "" => Err(invalid()),
            "google_search" | "google_search_retrieval" => Ok(Self("web_search".to_owned())),
            "url_context" => Ok(Self("web_fetch".to_owned())),
            name => Ok(Self(name.to_owned())),
        }
    }
}

impl fmt::Display for ProviderTool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

crate::serde_as_text!(ProviderTool);
