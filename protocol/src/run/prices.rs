//! What model calls cost. People write this as TOML.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::model_names::spellings;
use crate::{
    policy::{Destination, Rule},
    text::quoted,
};

const MAX_MODELS: usize = 500;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Prices {
    /// The destinations that are metered. Any of them may speak any of the APIs.
    pub destinations: Vec<Rule>,
    pub models: BTreeMap<String, Price>,
    /// Other names of the models, such as those of a gateway or of Azure's deployments.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub aliases: BTreeMap<String, String>,
    /// The price of any model that the table lacks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fallback: Option<Price>,
    #[serde(default, skip_serializing_if = "SearchFees::is_default")]
    pub search: SearchFees,
}

/// In dollars for one search that a provider makes, beside its tokens.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SearchFees {
    pub anthropic: f64,
    pub openai: f64,
    pub gemini: f64,
}

impl Default for SearchFees {
    fn default() -> Self {
        Self { anthropic: 0.01, openai: 0.01, gemini: 0.014 }
    }
}

impl SearchFees {
    fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

/// In dollars for a million tokens, which is millionths of a dollar for one.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Price {
    pub input: f64,
    pub output: f64,
    /// Each defaults to `input`.
    pub cache_read: Option<f64>,
    pub cache_write: Option<f64>,
    /// Defaults to twice `input`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub long_cache_write: Option<f64>,
    /// The most tokens that the model takes, and gives.
    #[serde(default = "usual_max_input")]
    pub max_input: u64,
    #[serde(default = "usual_max_output")]
    pub max_output: u64,
    pub long: Option<LongContext>,
    /// The factor for the priority tier, or for fast mode.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<f64>,
}

fn usual_max_input() -> u64 {
    1 << 20
}

fn usual_max_output() -> u64 {
    128_000
}

/// With more input than `above`, the prices are multiplied by these factors.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LongContext {
    pub above: u64,
    pub input: f64,
    pub output: f64,
}

/// No token is in two of these counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Tokens {
    pub input: u64,
    pub output: u64,
    pub cache_read: u64,
    pub cache_write: u64,
    /// Written to the cache for longer than usual: an hour at Anthropic, or 12 hours at OpenAI.
    pub long_cache_write: u64,
}

impl Tokens {
    /// All of the input, cached or not.
    pub fn all_input(self) -> u64 {
        let cached = [self.cache_read, self.cache_write, self.long_cache_write];
        cached.into_iter().fold(self.input, u64::saturating_add)
    }

    pub fn saturating_add(self, other: Self) -> Self {
        Self {
            input: self.input.saturating_add(other.input),
            output: self.output.saturating_add(other.output),
            cache_read: self.cache_read.saturating_add(other.cache_read),
            cache_write: self.cache_write.saturating_add(other.cache_write),
            long_cache_write: self.long_cache_write.saturating_add(other.long_cache_write),
        }
    }
}

impl Prices {
    pub fn check(&self) -> Result<(), String> {
        if self.models.len() + self.aliases.len() + self.destinations.len() > MAX_MODELS {
            return Err(format!(
                "there are more than {MAX_MODELS} models, aliases and destinations"
            ));
        }
        let SearchFees { anthropic, openai, gemini } = self.search;
        if ![anthropic, openai, gemini].iter().all(|fee| (0.0..1e3).contains(fee)) {
            return Err("the fees under [search] are dollars, from 0".to_owned());
        }
        for (name, price) in &self.models {
            if name.contains(char::is_control) {
                return Err(format!("{} is not a model's name", quoted(name)));
            }
            price.check().map_err(|fault| format!("{}: {fault}", quoted(name)))?;
        }
        for (alias, model) in &self.aliases {
            if alias.contains(char::is_control) || self.listed(model).is_none() {
                return Err(format!("the alias {} names no model under [models]", quoted(alias)));
            }
        }
        self.fallback
            .iter()
            .try_for_each(Price::check)
            .map_err(|fault| format!("fallback: {fault}"))
    }

    /// Without the keys that a host of release 0.1.0 would refuse.
    pub fn as_of_first_release(&self) -> Self {
        let plain = |(name, price): (&String, &Price)| {
            (name.clone(), Price { long_cache_write: None, priority: None, ..*price })
        };
        Self {
            destinations: self.destinations.clone(),
            models: self.models.iter().map(plain).collect(),
            ..Self::default()
        }
    }

    pub fn meters(&self, destination: &Destination) -> bool {
        self.destinations.iter().any(|rule| rule.covers(destination))
    }

    /// The table's price for the most exact spelling of the name that the table has.
    pub fn of(&self, model: &str) -> Option<Price> {
        spellings(model).find_map(|spelling| {
            let aliased = || self.listed(find(&self.aliases, &spelling.name)?);
            let price = find(&self.models, &spelling.name).copied().or_else(aliased)?;
            Some(price.times(spelling.factor))
        })
    }

    fn listed(&self, model: &str) -> Option<Price> {
        spellings(model)
            .find_map(|spelling| Some(find(&self.models, &spelling.name)?.times(spelling.factor)))
    }
}

fn find<'a, T>(table: &'a BTreeMap<String, T>, name: &str) -> Option<&'a T> {
    table.iter().find(|(key, _)| key.trim().eq_ignore_ascii_case(name)).map(|(_, value)| value)
}

impl Price {
    pub const FREE: Self = Self {
        input: 0.0,
        output: 0.0,
        cache_read: None,
        cache_write: None,
        long_cache_write: None,
        max_input: 1,
        max_output: 1,
        long: None,
        priority: Some(1.0),
    };

    pub fn check(&self) -> Result<(), String> {
        let cached = [self.cache_read, self.cache_write, self.long_cache_write];
        let mut rates = cached.into_iter().flatten().chain([self.input, self.output]);
        let long = self.long.iter().flat_map(|long| [long.input, long.output]);
        let is_valid = rates.all(|rate| (0.0..1e6).contains(&rate))
            && self.max_input.min(self.max_output) > 0
            && long.chain(self.priority).all(|factor| (1.0..1e3).contains(&factor));
        let fault = || "a model needs prices from 0, limits from 1, and factors from 1".to_owned();
        is_valid.then_some(()).ok_or_else(fault)
    }

    /// The price with every rate multiplied.
    pub fn times(self, factor: f64) -> Self {
        let scale = |rate: f64| rate * factor;
        Self {
            input: scale(self.input),
            output: scale(self.output),
            cache_read: self.cache_read.map(scale),
            cache_write: self.cache_write.map(scale),
            long_cache_write: self.long_cache_write.map(scale),
            ..self
        }
    }

    pub fn cost(&self, tokens: Tokens) -> u64 {
        let inputs = [
            (tokens.input, self.input),
            (tokens.cache_read, self.cache_read.unwrap_or(self.input)),
            (tokens.cache_write, self.cache_write.unwrap_or(self.input)),
            (tokens.long_cache_write, self.long_cache_write.unwrap_or(2.0 * self.input)),
        ];
        let count: f64 = inputs.iter().map(|(count, _)| *count as f64).sum();
        let long = self.long.filter(|long| count > long.above as f64);
        let (input_factor, output_factor) =
            long.map_or((1.0, 1.0), |long| (long.input, long.output));
        let input: f64 = inputs.iter().map(|(count, rate)| *count as f64 * rate).sum();
        let cost = input * input_factor + tokens.output as f64 * self.output * output_factor;
        // A rate such as 2.2 is not exact, which must not round a whole cost up.
        (cost - 1e-6).ceil() as u64
    }

    /// The most that a call with this much input and output can cost.
    pub fn worst_case(&self, input: u64, output: u64, may_cache_long: bool) -> u64 {
        let only_output = Tokens { output, ..Tokens::default() };
        let ways = [
            Tokens { input, ..only_output },
            Tokens { cache_read: input, ..only_output },
            Tokens { cache_write: input, ..only_output },
            Tokens { long_cache_write: if may_cache_long { input } else { 0 }, ..only_output },
        ];
        ways.into_iter().map(|tokens| self.cost(tokens)).max().unwrap_or(u64::MAX)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn prices() -> Prices {
        let price = "input = 2, output = 10, cache_read = 0.2, cache_write = 2.5, max_input = 900, max_output = 90";
        toml::from_str(&format!("destinations = []\nmodels.m-5 = {{ {price}, long = {{ above = 100, input = 2, output = 1.5 }} }}")).unwrap()
    }

    #[test]
    fn only_a_date_may_follow_a_models_name() {
        let known = ["m-5", "m-5-20260101", "m-5-2026-01-01", "m-5-pro", "m-5-1", "m-50", "m"]
            .map(|name| prices().of(name).is_some());
        assert_eq!(known, [true, true, true, false, false, false, false]);
    }

    #[test]
    fn a_model_has_its_price_under_every_gateways_name_and_its_aliases() {
        let table = "destinations = []
            aliases = { opus = 'claude-opus-5-5', 'my deployment' = 'eu.anthropic.claude-opus-5-5' }
            models.claude-opus-5-5 = { input = 10, output = 20 }
            models.'jp.anthropic.claude-opus-5-5' = { input = 7, output = 20 }";
        let prices: Prices = toml::from_str(table).unwrap();
        assert_eq!(prices.check(), Ok(()));
        for (name, rate) in [
            (" Opus", Some(10.0)),
            ("My Deployment", Some(11.0)),
            ("openrouter/anthropic/claude-opus-5.5", Some(10.0)),
            ("claude-opus-5-5@20260101", Some(10.0)),
            ("global.anthropic.claude-opus-5-5-20260101-v1:0", Some(10.0)),
            (
                "arn:aws:bedrock:us-east-1:1:inference-profile/us.anthropic.claude-opus-5-5",
                Some(11.0),
            ),
            ("jp.anthropic.claude-opus-5-5-v1", Some(7.0)),
            ("arn:aws:bedrock:us-east-1:1:application-inference-profile/opus", None),
            ("reseller/claude-opus-5-5", None),
            ("anthropic/claude-opus-5.5:nitro", None),
        ] {
            assert_eq!(prices.of(name).map(|price| price.input), rate, "{name}");
        }
        let dangling: Prices =
            toml::from_str(&table.replace("opus = 'claude", "opus = 'c")).unwrap();
        assert!(dangling.check().unwrap_err().contains("names no model"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_mix_of_tokens_costs_more_than_its_reservation(counts in prop::array::uniform5(0u64..80), slack in 0u64..50) {
            let [input, output, cache_read, cache_write, long_cache_write] = counts;
            let price = prices().of("m-5").unwrap();
            let cost = price.cost(Tokens { input, output, cache_read, cache_write, long_cache_write });
            prop_assert!(cost <= price.worst_case(input + cache_read + cache_write + long_cache_write + slack, output, true));
        }
    }
}
