//! The parts of a model provider's API that a key is for, and the tools that a provider runs.

use std::{fmt, str::FromStr};

use super::{
    destination::Destination,
    path::{glob, readings},
    request::Request,
};
use crate::text::quoted;

/// Each provider's built-in secret, and its destination. One `*` stands for a region or an account.
pub(super) const PROVIDERS: &[(&str, &str)] = &[
    ("anthropic", "api.anthropic.com"),
    ("openai", "api.openai.com"),
    ("gemini", "generativelanguage.googleapis.com"),
    ("openrouter", "openrouter.ai"),
    ("azure-openai", "*.openai.azure.com"),
    ("bedrock", "bedrock-runtime.*.amazonaws.com"),
];
/// These providers serve their API at the root, and nowhere else.
const AT_ROOT: &[&str] =
    &["api.anthropic.com", "api.openai.com", "generativelanguage.googleapis.com"];
/// What an account stores. A path below one of these is no inference, however the path ends.
const COLLECTIONS: &[&str] = &[
    "agents",
    "assistants",
    "batches",
    "cachedContents",
    "containers",
    "conversations",
    "evals",
    "files",
    "fine_tuning",
    "keys",
    "organization",
    "organizations",
    "sessions",
    "skills",
    "threads",
    "uploads",
    "vector_stores",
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
    let name = destination.to_string();
    PROVIDERS.iter().any(|(_, pattern)| glob(pattern.as_bytes(), name.as_bytes()))
}

#[derive(Clone, Debug, PartialEq)]
pub enum Endpoint {
    /// Anthropic's Messages API.
    Messages,
    /// OpenAI's Responses API.
    Responses,
    /// The Responses API's summary of a conversation.
    Compaction,
    /// Azure names a deployment in the path, and then ignores the model in the body.
    Chat {
        deployment: Option<String>,
    },
    Embeddings {
        deployment: Option<String>,
    },
    Gemini {
        model: String,
    },
    /// Bedrock's own API.
    Converse {
        model: String,
    },
    /// A model's own API, at Bedrock or Vertex AI.
    Invoke {
        model: String,
    },
    /// Inference whose cost Paddock cannot work out, such as of images.
    Unmetered,
    TokenCount,
    /// The list of models, or a check that the provider can be reached.
    Catalog,
}

impl Endpoint {
    /// What the most lenient server would take the request for. An API is known by how its paths
    /// end, since a gateway may mount the API anywhere.
    pub fn of(request: &Request) -> Option<Self> {
        let [strict, loose] = readings(&request.path)?;
        let path = if holds_arn(&strict) { strict } else { loose };
        let segments: Vec<&str> =
            path.iter().map(|segment| str::from_utf8(segment).ok()).collect::<Option<_>>()?;
        let (endpoint, mount) = match request.method.as_str() {
            _ if request.is_get() => match &segments[..] {
                [] | ["api", "hello"] => return Some(Self::Catalog),
                [mount @ .., "models"] | [mount @ .., "models", _] => (Self::Catalog, mount),
                _ => return None,
            },
            "POST" => Self::posted_to(&segments)?,
            _ => return None,
        };
        is_mount(&request.destination, mount).then_some(endpoint)
    }

    /// Returns the endpoint, and the segments that come before its route.
    fn posted_to<'a>(segments: &'a [&'a str]) -> Option<(Self, &'a [&'a str])> {
        let deployment = |mount: &[&str]| match mount {
            [.., "deployments" | "engines", name] => Some((*name).to_owned()),
            _ => None,
        };
        Some(match segments {
            [
                mount @ ..,
                "model",
                model,
                verb @ ("converse"
                | "converse-stream"
                | "invoke"
                | "invoke-with-response-stream"
                | "count-tokens"),
            ] => {
                let model = (*model).to_owned();
                match *verb {
                    "converse" | "converse-stream" => (Self::Converse { model }, mount),
                    "count-tokens" => (Self::TokenCount, mount),
                    _ => (Self::Invoke { model }, mount),
                }
            }
            [mount @ .., "messages"] => (Self::Messages, mount),
            [mount @ .., "responses"] => (Self::Responses, mount),
            [mount @ .., "responses", "compact"] => (Self::Compaction, mount),
            [mount @ .., "chat", "completions"] => {
                (Self::Chat { deployment: deployment(mount) }, mount)
            }
            [mount @ .., "embeddings"] => {
                (Self::Embeddings { deployment: deployment(mount) }, mount)
            }
            [mount @ .., "messages", "count_tokens"]
            | [mount @ .., "responses", "input_tokens"] => (Self::TokenCount, mount),
            [mount @ .., "completions" | "moderations"]
            | [mount @ .., "images", "generations"]
            | [mount @ .., "audio", "speech"] => (Self::Unmetered, mount),
            [mount @ .., "models", call] => (Self::of_googles_call(call)?, mount),
            _ => return None,
        })
    }

    fn of_googles_call(call: &str) -> Option<Self> {
        let (model, verb) = call.rsplit_once(':')?;
        let model = model.to_owned();
        match verb {
            "generateContent" | "streamGenerateContent" => Some(Self::Gemini { model }),
            "rawPredict" | "streamRawPredict" => Some(Self::Invoke { model }),
            "countTokens" => Some(Self::TokenCount),
            "embedContent" | "batchEmbedContents" => Some(Self::Unmetered),
            _ => None,
        }
    }

    /// The model, if the path names it.
    pub fn model(&self) -> Option<&str> {
        match self {
            Self::Gemini { model } | Self::Converse { model } | Self::Invoke { model } => {
                Some(model)
            }
            Self::Chat { deployment } | Self::Embeddings { deployment } => deployment.as_deref(),
            _ => None,
        }
    }

    /// Whether every server would read the request's address as [`Self::of`] does.
    pub fn is_spelled_plainly(request: &Request) -> bool {
        let is_harmless = |pair: &str| {
            pair.is_empty() || HARMLESS_PARAMETERS.contains(&pair.split('=').next().unwrap_or(pair))
        };
        readings(&request.path).is_some_and(|[strict, loose]| strict == loose || holds_arn(&strict))
            && request.query.as_deref().unwrap_or_default().split(['&', ';']).all(is_harmless)
    }
}

/// Whether an API can be mounted below these segments.
fn is_mount(destination: &Destination, mount: &[&str]) -> bool {
    let version = mount.iter().position(|segment| VERSIONS.contains(segment));
    let below_version = &mount[version.map_or(0, |at| at + 1)..];
    if destination.is_among(AT_ROOT) {
        return version == Some(0) && matches!(below_version, [] | ["openai"]);
    }
    !below_version
        .iter()
        .any(|segment| COLLECTIONS.iter().any(|it| it.eq_ignore_ascii_case(segment)))
}

/// Bedrock takes an ARN for a model. The ARN's encoded `/` is the one ambiguity that a path may have.
fn holds_arn(strict: &[Vec<u8>]) -> bool {
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b":.-_".contains(byte);
    let [before @ .., arn, verb] = strict else { return false };
    before.last().is_some_and(|segment| segment == b"model")
        && arn.starts_with(b"arn:")
        && before.iter().flatten().chain(verb).all(is_plain)
        && arn.iter().filter(|byte| !is_plain(byte)).eq(b"/")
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::Body;

    fn post(address: &str) -> Option<Endpoint> {
        let url = format!("https://{address}").parse().unwrap();
        let request = Request::to_url("POST", &url, Body::Data).unwrap();
        Endpoint::of(&request).filter(|_| Endpoint::is_spelled_plainly(&request))
    }

    #[test]
    fn an_api_is_known_by_its_shape_wherever_a_gateway_mounts_it() {
        let chat = |name: Option<&str>| Endpoint::Chat { deployment: name.map(str::to_owned) };
        for (address, endpoint) in [
            ("gateway.test/v1/account/team/anthropic/v1/messages", Endpoint::Messages),
            ("gateway.test/v1/account/team/openai/responses", Endpoint::Responses),
            ("gateway.test/agents/v1/messages/count_tokens", Endpoint::TokenCount),
            ("gateway.test/api/paas/v4/chat/completions", chat(None)),
            ("openrouter.ai/api/v1/chat/completions", chat(None)),
            (
                "a.openai.azure.com/openai/deployments/d/chat/completions?api-version=1",
                chat(Some("d")),
            ),
            ("a.openai.azure.com/openai/responses?api-version=1", Endpoint::Responses),
            (
                "gateway.test/v1/projects/p/publishers/google/models/m:generateContent",
                Endpoint::Gemini { model: "m".into() },
            ),
            ("gateway.test/aws/model/m-v1%3A0/invoke", Endpoint::Invoke { model: "m-v1:0".into() }),
            (
                "bedrock-runtime.eu-west-1.amazonaws.com/model/arn%3Aaws%3Aprofile%2Fm/converse-stream",
                Endpoint::Converse { model: "arn:aws:profile/m".into() },
            ),
        ] {
            assert_eq!(post(address), Some(endpoint), "{address}");
        }
    }

    #[test]
    fn what_an_account_stores_is_no_inference_behind_a_gateway_either() {
        for address in [
            "gateway.test/llm/v1/threads/t/messages",
            "gateway.test/llm/v1/messages/batches",
            "a.openai.azure.com/openai/Threads/t/messages",
            "a.openai.azure.com/openai/fine_tuning/jobs",
            "openrouter.ai/api/v1/keys",
            "gateway.test/async-invoke",
            "gateway.test/model/arn:a%2F..%2F..%2Ffiles/invoke",
            "gateway.test/files%3F/model/arn:a%2Fb/invoke",
            "api.openai.com/v1/deployments/cheap/chat/completions",
        ] {
            assert_eq!(post(address), None, "{address}");
        }
    }
}
