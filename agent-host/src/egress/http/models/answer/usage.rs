//! Each provider's counts, in Paddock's terms.

use paddock_protocol::run::prices::Tokens;
use serde_json::Value;

const MAX_FIELDS: usize = 64;
/// Anthropic and Bedrock count cached tokens beside the input. The others count them as part of it,
/// and have one of these fields.
const INCLUSIVE: &[&str] = &["prompt_tokens", "promptTokenCount", "input_tokens_details"];
const INPUT: &[&str] =
    &["/input_tokens", "/prompt_tokens", "/promptTokenCount", "/inputTokens", "/inputTokenCount"];
const OUTPUT: &[&str] = &[
    "/output_tokens",
    "/completion_tokens",
    "/candidatesTokenCount",
    "/outputTokens",
    "/outputTokenCount",
];
const CACHE_READ: &[&str] = &[
    "/cache_read_input_tokens",
    "/input_tokens_details/cached_tokens",
    "/prompt_tokens_details/cached_tokens",
    "/prompt_cache_hit_tokens",
    "/cachedContentTokenCount",
    "/cacheReadInputTokens",
    "/cacheReadInputTokenCount",
];
const CACHE_WRITE: &[&str] = &[
    "/cache_creation_input_tokens",
    "/cache_creation/ephemeral_5m_input_tokens",
    "/input_tokens_details/cache_write_tokens",
    "/prompt_tokens_details/cache_write_tokens",
    "/prompt_tokens_details/cache_creation_tokens",
    "/cacheWriteInputTokens",
    "/cacheWriteInputTokenCount",
];
/// These counts are part of [`CACHE_WRITE`].
const LONG_CACHE_WRITE: &[&str] = &[
    "/cache_creation/ephemeral_1h_input_tokens",
    "/input_tokens_details/cache_write_tokens_details/ttl_12h_tokens",
    "/prompt_tokens_details/cache_creation_token_details/ephemeral_1h_input_tokens",
];

/// The latest value of each field of an answer's usage.
#[derive(Default)]
pub struct Usage(Value);

/// One run of a model within a call.
pub struct Pass<'a> {
    pub model: Option<&'a str>,
    pub tokens: Tokens,
    /// The pass is not a summary of the conversation, or another model's advice.
    pub is_answer: bool,
}

impl Usage {
    pub fn is_empty(&self) -> bool {
        self.0.is_null()
    }

    /// Counts only grow, so a later message that has nothing for a field leaves the field alone.
    pub(super) fn update(&mut self, usage: Value) {
        let Value::Object(fields) = usage else { return };
        for (name, value) in fields {
            let has_room = self.0.as_object().is_none_or(|known| known.len() < MAX_FIELDS);
            let is_nothing = value.is_null() || (value == 0 && self.0.get(&name).is_some());
            if has_room && !is_nothing {
                self.0[name] = value;
            }
        }
    }

    pub fn tokens(&self) -> Tokens {
        tokens(&self.0)
    }

    /// All that is billed. Where Anthropic lists its passes, the counts at the top leave some out.
    pub fn passes(&self) -> Vec<Pass<'_>> {
        let iterations = self.0["iterations"].as_array().into_iter().flatten();
        let mut passes: Vec<Pass<'_>> = iterations
            .map(|pass| Pass {
                model: pass["model"].as_str(),
                tokens: tokens(pass),
                is_answer: pass["type"] != "compaction" && pass["type"] != "advisor_message",
            })
            .collect();
        if !self.is_empty() && !passes.iter().any(|pass| pass.is_answer) {
            passes.push(Pass { model: None, tokens: self.tokens(), is_answer: true });
        }
        passes
    }

    /// The counts, if they are of the request's input, read once.
    pub fn of_single_pass(&self) -> Option<Tokens> {
        (self.passes().len() == 1).then(|| self.tokens())
    }

    /// What OpenRouter says it has charged, in millionths of a dollar. With the team's own key, the
    /// provider behind OpenRouter charges too.
    pub fn stated_cost(&self) -> Option<u64> {
        let upstream = self.0["cost_details"]["upstream_inference_cost"].as_f64();
        let upstream = upstream.filter(|_| self.0["is_byok"] == true).unwrap_or(0.0);
        let dollars = self.0["cost"].as_f64()? + upstream;
        (dollars > 0.0).then(|| (dollars * 1e6).round() as u64)
    }

    /// Anthropic's `service_tier` is not read: its priority tier is paid for in advance.
    pub(super) fn tier(&self) -> Option<&str> {
        self.0["speed"].as_str().or(self.0["serviceTier"].as_str())
    }

    pub fn is_regional(&self) -> bool {
        self.0["inference_geo"]
            .as_str()
            .is_some_and(|geo| !["", "global", "not_available"].contains(&geo))
    }
}

/// A gateway can give one count under several names, so each count is the largest of its names.
fn tokens(usage: &Value) -> Tokens {
    let count = |places: &[&str]| {
        places.iter().filter_map(|place| usage.pointer(place)?.as_u64()).max().unwrap_or(0)
    };
    let by_lifetime = usage["cacheDetails"].as_array().into_iter().flatten();
    let bedrocks =
        by_lifetime.filter(|it| it["ttl"] == "1h").find_map(|it| it["inputTokens"].as_u64());
    let long_cache_write = count(LONG_CACHE_WRITE).max(bedrocks.unwrap_or(0));
    let cached = Tokens {
        cache_read: count(CACHE_READ),
        cache_write: count(CACHE_WRITE).saturating_sub(long_cache_write),
        long_cache_write,
        ..Tokens::default()
    };
    let is_inclusive = INCLUSIVE.iter().any(|name| usage.get(name).is_some());
    let input = count(INPUT).saturating_sub(if is_inclusive { cached.all_input() } else { 0 });
    // Some chat servers count reasoning only in the total.
    let beyond_prompt = usage["prompt_tokens"]
        .as_u64()
        .map_or(0, |prompt| count(&["/total_tokens"]).saturating_sub(prompt));
    Tokens {
        input: input.saturating_add(count(&["/toolUsePromptTokenCount"])),
        output: count(OUTPUT).saturating_add(count(&["/thoughtsTokenCount"])).max(beyond_prompt),
        ..cached
    }
}
