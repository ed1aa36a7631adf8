//! The most that a request to a model can cost. The guest wrote the request, and may want the proxy
//! to misread it.

use paddock_protocol::{
    policy::{Endpoint, ProviderTool},
    run::prices::Price,
};
use serde::{Deserialize, de::IgnoredAny};

use super::inspect::Inspection;

/// What a provider adds to a prompt for tools and the like.
const OVERHEAD_TOKENS: u64 = 4096;
/// The searches reserved for a request that sets no limit of its own. A call that searches more is
/// charged in full.
const USUAL_SEARCHES: u64 = 10;
/// These tools cost only their tokens.
const FREE_TOOLS: &[&str] = &["mcp", "web_fetch"];

pub struct ModelRequest {
    pub endpoint: Endpoint,
    pub model: Option<String>,
    /// An error says why the cost cannot be known.
    pub bounds: Result<Bounds, String>,
}

pub struct Bounds {
    /// An option or a tool that changes the price.
    pub surcharge: Option<String>,
    pub searches: u64,
    /// `None` if only the model limits the input.
    input: Option<u64>,
    output: Option<u64>,
    answers: u64,
    may_cache_long: bool,
}

#[derive(Deserialize)]
struct Named {
    model: Option<String>,
}

#[derive(Deserialize)]
struct Fields {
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

impl ModelRequest {
    pub fn read(endpoint: Endpoint, body: &[u8], inspection: &Inspection) -> Self {
        let model = match &endpoint {
            Endpoint::Gemini { model } => Some(model.clone()),
            _ => serde_json::from_slice(body).ok().and_then(|named: Named| named.model),
        };
        let mut model_request =
            Self { bounds: Bounds::read(&endpoint, body, inspection), endpoint, model };
        if model_request.built_in_tool().is_some()
            && let Ok(bounds) = &mut model_request.bounds
        {
            bounds.searches = bounds.searches.max(1);
        }
        model_request
    }

    /// Some models search whether or not a request names the tool.
    pub fn built_in_tool(&self) -> Option<ProviderTool> {
        let model = self.model.as_deref()?.to_ascii_lowercase();
        let is_marked = |word: &str| ["search", "research", "online"].contains(&word);
        // What follows in a fine-tuned model's name is its owner's choice.
        let searches = !model.starts_with("ft:") && model.split(['-', ':']).skip(1).any(is_marked);
        searches.then(|| "web_search".parse().ok())?
    }
}

impl Bounds {
    fn read(endpoint: &Endpoint, body: &[u8], inspection: &Inspection) -> Result<Self, String> {
        let fields: Fields = serde_json::from_slice(body)
            .map_err(|error| error.to_string().chars().take(200).collect::<String>())?;
        let output = match endpoint {
            Endpoint::Messages => fields.max_tokens,
            Endpoint::Responses => fields.max_output_tokens,
            Endpoint::Chat => fields.max_tokens.max(fields.max_completion_tokens),
            Endpoint::Gemini { .. } => None,
            Endpoint::Unmetered | Endpoint::TokenCount | Endpoint::Catalog => {
                return Err("the price table does not cover this API".to_owned());
            }
        };
        let is_usual = |option: &Option<String>| {
            option.as_deref().is_none_or(|value| {
                ["auto", "default", "standard", "standard_only", "flex"].contains(&value)
            })
        };
        let surcharges = [
            (!is_usual(&fields.service_tier), "that service tier"),
            (!is_usual(&fields.speed), "that speed"),
            (fields.background == Some(true), "calls in the background"),
            (fields.audio.is_some(), "audio"),
        ];
        let option = surcharges.into_iter().find_map(|(is_asked, what)| is_asked.then_some(what));
        let is_search = |tool: &&ProviderTool| tool.as_str() == "web_search";
        let unpriced_tool = inspection
            .tools
            .iter()
            .find(|tool| !is_search(tool) && !FREE_TOOLS.contains(&tool.as_str()));
        let is_open_ended = inspection.is_open_ended
            || fields.conversation.or(fields.prompt).or(fields.container).is_some();
        let candidates = fields.generation_config.and_then(|config| config.candidate_count);
        Ok(Self {
            surcharge: option
                .map(str::to_owned)
                .or(unpriced_tool.map(|tool| format!("the tool {tool}"))),
            searches: match inspection.tools.iter().find(is_search) {
                Some(_) => inspection.max_tool_uses.unwrap_or(USUAL_SEARCHES),
                None => 0,
            },
            input: (!is_open_ended).then_some(body.len() as u64 + OVERHEAD_TOKENS),
            output: output.filter(|count| *count > 0),
            answers: fields.n.max(candidates).unwrap_or(1).max(1),
            may_cache_long: inspection.may_cache_long,
        })
    }

    /// The most that the tokens can cost. No token is shorter than a byte.
    pub fn worst_case(&self, price: Price) -> u64 {
        let input = self.input.map_or(price.max_input, |bytes| bytes.min(price.max_input));
        price.worst_case(
            input,
            self.output.unwrap_or(price.max_output).saturating_mul(self.answers),
            self.may_cache_long,
        )
    }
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
            let inspection = super::super::inspect::read(body.as_bytes(), &|_| true).ok()?;
            let model_request = ModelRequest::read(Endpoint::Chat, body.as_bytes(), &inspection);
            model_request.bounds.ok().map(|bounds| bounds.worst_case(PRICE) / 1000)
        };
        for (fields, thousands) in [
            (r#""max_tokens": 100"#, Some(5)),
            (
                r#""max_tokens": 100, "input": "say \"file_id\"", "parameters": {"file":{"type":"string"}}"#,
                Some(5),
            ),
            (r#""max_tokens": 100, "max_completion_tokens": 2000"#, Some(24)),
            (r#""max_tokens": 0"#, Some(14)),
            (r#""max_output_tokens": 1"#, Some(14)),
            (r#""max_tokens": 100, "tools": [{"name": "a", "required": ["prompt"]}]"#, Some(5)),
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
