//! What a request to a model asks for, as far as that bears on its cost. The guest wrote the
//! request, and may want the proxy to misread it.

mod fields;
pub mod input;
mod output;
mod pdf;

use bytes::Bytes;
use http::HeaderMap;
use paddock_protocol::policy::{Destination, Endpoint, ProviderTool};
use serde::Deserialize;

use self::{fields::Fields, input::Input, output::Output};
use super::inspect::Inspection;
use crate::egress::http::{head::header_text, json};

/// The searches reserved for a request that sets no limit of its own. A call that searches more is
/// charged in full.
const USUAL_SEARCHES: u64 = 10;
/// These tools cost only their tokens.
const FREE_TOOLS: &[&str] = &["mcp", "web_fetch"];
/// These tiers and speeds cost no more than the table's price.
const USUAL_TIERS: &[&str] =
    &["", "auto", "default", "flex", "standard", "standard_only", "unspecified"];
pub const PRIORITY_TIERS: &[&str] = &["fast", "priority"];
/// Where Anthropic and OpenRouter take the models to try if the first does not answer.
const FALLBACK_KEYS: [&str; 2] = ["fallbacks", "models"];
const MAX_FALLBACKS: usize = 8;
const INCLUDE_USAGE: &str = "stream_options/include_usage";

pub struct ModelRequest {
    pub endpoint: Endpoint,
    pub model: Option<String>,
    pub body: Bytes,
    /// An error says why the cost cannot be known.
    pub terms: Result<Terms, String>,
}

pub struct Terms {
    pub input: Input,
    pub output: Output,
    pub searches: u64,
    /// An option or a tool that the price table cannot price.
    pub surcharge: Option<String>,
    /// The option that asks for the priority tier, or for fast mode.
    pub priority: Option<&'static str>,
    pub is_regional: bool,
    pub fallbacks: Vec<Fallback>,
    /// The request is for a stream that would have no counts.
    pub omits_usage: bool,
}

/// A model that the provider tries if the one before it does not answer.
#[derive(Default, Deserialize)]
pub struct Fallback {
    /// `None` if the provider chooses.
    pub model: Option<String>,
    pub max_tokens: Option<u64>,
    pub speed: Option<String>,
}

/// What the proxy changes in a request to fit the budget.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cuts {
    pub output_limit: Option<u64>,
    pub removes_fallbacks: bool,
}

impl ModelRequest {
    /// The terms are whole only after [`Self::with_tools`].
    pub fn read(
        endpoint: Endpoint,
        destination: &Destination,
        headers: &HeaderMap,
        body: Bytes,
    ) -> Self {
        Self::read_with(endpoint, destination, body, |address, fields| {
            Terms::read(address, headers, fields)
        })
    }

    /// For a destination with no prices. If the destination gets prices before the call begins, a budget refuses the call.
    pub fn read_without_terms(
        endpoint: Endpoint,
        destination: &Destination,
        _: &HeaderMap,
        body: Bytes,
    ) -> Self {
        Self::read_with(endpoint, destination, body, |_, _| {
            Err("it began before its destination had prices".to_owned())
        })
    }

    fn read_with(
        endpoint: Endpoint,
        destination: &Destination,
        body: Bytes,
        read_terms: impl FnOnce(Address<'_>, &Fields<'_>) -> Result<Terms, String>,
    ) -> Self {
        let fields = Fields::read(&body, matches!(endpoint, Endpoint::Gemini { .. }));
        let named = || fields.as_ref().ok()?.get("model").ok()?;
        let model = endpoint.model().map(str::to_owned).or_else(named);
        let address = Address {
            endpoint: &endpoint,
            destination: &destination.to_string(),
            model: model.as_deref().unwrap_or_default(),
        };
        let terms = fields.and_then(|fields| read_terms(address, &fields));
        Self { endpoint, model, body, terms }
    }

    /// Adds what the provider's tools can cost.
    pub fn with_tools(mut self, inspection: &Inspection) -> Self {
        let Ok(terms) = &mut self.terms else { return self };
        let is_search = |tool: &&ProviderTool| tool.as_str() == "web_search";
        let asked = inspection
            .tools
            .iter()
            .find(is_search)
            .map(|_| inspection.max_tool_uses.unwrap_or(USUAL_SEARCHES));
        terms.searches =
            asked.unwrap_or(0).max(self.model.as_deref().is_some_and(searches_unasked).into());
        let unpriced = inspection
            .tools
            .iter()
            .find(|tool| !is_search(tool) && !FREE_TOOLS.contains(&tool.as_str()));
        terms.surcharge =
            terms.surcharge.take().or(unpriced.map(|tool| format!("the tool {tool}")));
        terms.input.is_open_ended |= inspection.runs_tools;
        self
    }

    /// Some models search whether or not a request names the tool.
    pub fn built_in_tool(&self) -> Option<ProviderTool> {
        searches_unasked(self.model.as_deref()?).then(|| "web_search".parse().ok())?
    }
}

fn searches_unasked(model: &str) -> bool {
    let model = model.to_ascii_lowercase();
    let is_marked = |word: &str| ["search", "research", "online"].contains(&word);
    // What follows in a fine-tuned model's name is its owner's choice.
    !model.starts_with("ft:") && model.split(['-', ':']).skip(1).any(is_marked)
}

/// Whom a request is for.
#[derive(Clone, Copy)]
struct Address<'a> {
    endpoint: &'a Endpoint,
    destination: &'a str,
    model: &'a str,
}

impl Terms {
    fn read(
        address: Address<'_>,
        headers: &HeaderMap,
        fields: &Fields<'_>,
    ) -> Result<Self, String> {
        let output = Output::read(address, fields)?;
        let tiers = [
            (fields.word("servicetier"), "that service tier"),
            (header_text(headers, "x-amzn-bedrock-service-tier"), "that service tier"),
            (fields.word("speed"), "that speed"),
            (fields.word("performanceconfig"), "that speed"),
            (header_text(headers, "x-amzn-bedrock-performanceconfig-latency"), "that speed"),
        ];
        let (priority, unpriced): (Vec<_>, Vec<_>) = tiers
            .iter()
            .filter(|(tier, _)| !USUAL_TIERS.contains(&tier.as_str()))
            .partition(|(tier, _)| PRIORITY_TIERS.contains(&tier.as_str()));
        let options = [
            (fields.word("background") == "true", "calls in the background"),
            (fields.has("audio"), "audio"),
        ];
        let option = options.into_iter().find_map(|(is_asked, what)| is_asked.then_some(what));
        let option = option.or(unpriced.first().map(|(_, what)| *what)).map(str::to_owned);
        let is_chat_stream =
            matches!(address.endpoint, Endpoint::Chat { .. }) && fields.word("stream") == "true";
        Ok(Self {
            input: Input::read(address, headers, fields)?,
            output,
            searches: 0,
            surcharge: option,
            priority: priority.first().map(|(_, what)| *what),
            is_regional: !["", "global"].contains(&fields.word("inferencegeo").as_str()),
            fallbacks: fallbacks(fields),
            omits_usage: is_chat_stream && fields.get(INCLUDE_USAGE)? != Some(true),
        })
    }

    /// The body to send in place of `body`, if the body must change.
    pub fn rewrite(&self, body: &[u8], cuts: Cuts) -> Result<Option<String>, serde_json::Error> {
        let lowered = cuts.output_limit.into_iter().flat_map(|limit| self.output.lower_to(limit));
        let mut edits: Vec<_> =
            lowered.map(|(path, value)| (path, Some(value.to_string()))).collect();
        edits.extend(
            FALLBACK_KEYS.iter().filter(|_| cuts.removes_fallbacks).map(|key| (*key, None)),
        );
        edits.extend(self.omits_usage.then(|| (INCLUDE_USAGE, Some("true".to_owned()))));
        if edits.is_empty() {
            return Ok(None);
        }
        let body = String::from_utf8_lossy(body).into_owned();
        let edit = |body: String, (path, value): (&str, Option<String>)| {
            json::set(&body, path, value.as_deref())
        };
        edits.into_iter().try_fold(body, edit).map(Some)
    }
}

/// Anything but a short list of models leaves the choice to the provider.
fn fallbacks(fields: &Fields<'_>) -> Vec<Fallback> {
    let mut fallbacks = Vec::new();
    for list in FALLBACK_KEYS.iter().filter_map(|key| json::find(&fields.members, key)) {
        let Some(items) = json::items(list).ok().filter(|items| items.len() <= MAX_FALLBACKS)
        else {
            fallbacks.push(Fallback::default());
            continue;
        };
        fallbacks.extend(items.iter().map(|item| match json::short_string(item, 200) {
            Some(model) => Fallback { model: Some(model), ..Fallback::default() },
            None => serde_json::from_str(item.get()).unwrap_or_default(),
        }));
    }
    fallbacks
}
