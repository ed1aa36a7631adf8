//! How much output a request allows, and how each API is told to allow less.

use paddock_protocol::{policy::Endpoint, run::model_names::plainest};

use super::{Address, fields::Fields};

/// The least that Anthropic takes as a budget for thinking, which must be below the output limit.
const MIN_THINKING_TOKENS: u64 = 1024;
/// The least that the Responses API takes as a limit.
const MIN_RESPONSE_TOKENS: u64 = 16;
const THINKING_BUDGETS: &[&str] = &[
    "thinking/budget_tokens",
    "reasoning/max_tokens",
    "additionalModelRequestFields/thinking/budget_tokens",
    "additionalModelRequestFields/reasoning_config/budget_tokens",
    "generationConfig/thinkingConfig/thinkingBudget",
];

pub struct Output {
    /// The limit for each answer. `None` if only the model limits an answer.
    pub limit: Option<u64>,
    pub answers: u64,
    /// The lowest limit that the provider would take. `None` if the API has no limit to lower.
    pub lowest: Option<u64>,
    /// The paths that hold the limit, or should, each with its value.
    limits: Vec<(&'static str, u64)>,
    thinking_budgets: Vec<(&'static str, u64)>,
}

impl Output {
    pub(super) fn read(address: Address<'_>, fields: &Fields<'_>) -> Result<Self, String> {
        let paths = limit_paths(address, fields)?;
        let mut limits = counts(fields, paths)?;
        let mut limit = limits.iter().map(|(_, count)| *count).max();
        // At Anthropic a limit of zero warms the cache. Other servers take zero for no limit.
        let is_warming = address.destination == "api.anthropic.com"
            && fields.get::<i64>("max_tokens")? == Some(0);
        if is_warming || matches!(address.endpoint, Endpoint::Embeddings { .. }) {
            limit = Some(0);
        }
        limit = limit.filter(|count| *count < u64::MAX);
        if limits.is_empty() {
            limits.extend(paths.first().map(|path| (*path, u64::MAX)));
        }
        let mut thinking_budgets = counts(fields, THINKING_BUDGETS)?;
        thinking_budgets.retain(|(_, count)| *count < u64::MAX);
        let lowest = match address.endpoint {
            _ if paths.is_empty() => None,
            _ if !thinking_budgets.is_empty() => Some(MIN_THINKING_TOKENS + 1),
            Endpoint::Responses => Some(MIN_RESPONSE_TOKENS),
            _ => Some(1),
        };
        let answers = counts(fields, &["n", "generationConfig/candidateCount"])?;
        let answers =
            answers.iter().map(|(_, count)| *count).filter(|count| *count < u64::MAX).max();
        Ok(Self { limit, answers: answers.unwrap_or(1), lowest, limits, thinking_budgets })
    }

    /// The values to write. Thinking that would fill the new limit gets half, to leave room for an
    /// answer.
    pub fn lower_to(&self, limit: u64) -> impl Iterator<Item = (&'static str, u64)> {
        let limits = self.limits.iter().map(move |(path, old)| (*path, limit.min(*old)));
        let new_limit = limits.clone().map(|(_, count)| count).min().unwrap_or(limit);
        let too_large = self.thinking_budgets.iter().filter(move |(_, count)| *count >= new_limit);
        limits
            .chain(too_large.map(move |(path, _)| (*path, MIN_THINKING_TOKENS.max(new_limit / 2))))
    }
}

/// The paths that can hold the limit. A request that has none of them gets the first.
fn limit_paths(
    address: Address<'_>,
    fields: &Fields<'_>,
) -> Result<&'static [&'static str], String> {
    Ok(match address.endpoint {
        Endpoint::Messages => &["max_tokens"],
        Endpoint::Invoke { .. } if fields.has("anthropicversion") => &["max_tokens"],
        Endpoint::Responses => &["max_output_tokens"],
        // OpenAI's reasoning models refuse the older key, which is the only one that some servers know.
        Endpoint::Chat { .. } if is_openais(address) => &["max_completion_tokens", "max_tokens"],
        Endpoint::Chat { .. } => &["max_tokens", "max_completion_tokens"],
        Endpoint::Gemini { .. } => &["generationConfig/maxOutputTokens"],
        Endpoint::Converse { .. } => &["inferenceConfig/maxTokens"],
        Endpoint::Compaction | Endpoint::Embeddings { .. } | Endpoint::Invoke { .. } => &[],
        Endpoint::Unmetered | Endpoint::TokenCount | Endpoint::Catalog => {
            return Err("the price table does not cover this API".to_owned());
        }
    })
}

fn is_openais(address: Address<'_>) -> bool {
    let model = plainest(address.model).name;
    let is_versioned = |family: &str| {
        model
            .strip_prefix(family)
            .is_some_and(|rest| rest.starts_with(|it: char| it.is_ascii_digit()))
    };
    address.destination == "api.openai.com"
        || address.destination.ends_with(".openai.azure.com")
        || ["gpt-", "o"].into_iter().any(is_versioned)
}

/// The counts that the request has at these paths. A count below one stands for no limit.
fn counts(fields: &Fields<'_>, paths: &[&'static str]) -> Result<Vec<(&'static str, u64)>, String> {
    let mut found = Vec::new();
    for path in paths {
        if let Some(count) = fields.get::<i64>(path)? {
            found.push((*path, if count > 0 { count.unsigned_abs() } else { u64::MAX }));
        }
    }
    Ok(found)
}
