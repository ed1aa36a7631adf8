//! What model calls cost. People write this as TOML.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::policy::{Destination, Rule};

const MAX_MODELS: usize = 500;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Prices {
    /// The destinations that are metered. Any of them may speak any of the APIs.
    pub destinations: Vec<Rule>,
    pub models: BTreeMap<String, Price>,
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
    /// The most tokens that the model takes, and gives.
    pub max_input: u64,
    pub max_output: u64,
    pub long: Option<LongContext>,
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
    /// Written to Anthropic's cache for an hour, at twice the price of input.
    pub long_cache_write: u64,
}

impl Prices {
    pub fn check(&self) -> Result<(), String> {
        if self.models.len() + self.destinations.len() > MAX_MODELS {
            return Err(format!("there are more than {MAX_MODELS} models and destinations"));
        }
        let SearchFees { anthropic, openai, gemini } = self.search;
        if ![anthropic, openai, gemini].iter().all(|fee| (0.0..1e3).contains(fee)) {
            return Err("the fees under [search] are dollars, from 0".to_owned());
        }
        let is_valid = |price: &Price| {
            let mut rates = [price.input, price.output]
                .into_iter()
                .chain(price.cache_read)
                .chain(price.cache_write);
            rates.all(|rate| (0.0..1e6).contains(&rate))
                && price.max_input.min(price.max_output) > 0
                && price.long.is_none_or(|long| {
                    [long.input, long.output].iter().all(|factor| (1.0..1e3).contains(factor))
                })
        };
        match self
            .models
            .iter()
            .find(|(name, price)| name.contains(char::is_control) || !is_valid(price))
        {
            Some((name, _)) => Err(format!(
                "{} needs prices from 0, limits from 1, and factors from 1",
                crate::text::quoted(name)
            )),
            None => Ok(()),
        }
    }

    /// Without the keys that a host of release 0.1.0 would refuse.
    pub fn as_of_first_release(&self) -> Self {
        Self { search: SearchFees::default(), ..self.clone() }
    }

    pub fn meters(&self, destination: &Destination) -> bool {
        self.destinations.iter().any(|rule| rule.covers(destination))
    }

    /// A name may have a date after it. Any other ending, such as `-pro`, is another model.
    pub fn of(&self, model: &str) -> Option<Price> {
        let is_date = |rest: &str| {
            rest.starts_with("-20")
                && rest.len() >= 9
                && rest.bytes().all(|byte| byte == b'-' || byte.is_ascii_digit())
        };
        let dated =
            || self.models.iter().find(|(name, _)| model.strip_prefix(*name).is_some_and(is_date));
        self.models.get_key_value(model).or_else(dated).map(|(_, price)| *price)
    }
}

impl Price {
    pub fn cost(&self, tokens: Tokens) -> u64 {
        let inputs = [
            (tokens.input, self.input),
            (tokens.cache_read, self.cache_read.unwrap_or(self.input)),
            (tokens.cache_write, self.cache_write.unwrap_or(self.input)),
            (tokens.long_cache_write, 2.0 * self.input),
        ];
        let count: f64 = inputs.iter().map(|(count, _)| *count as f64).sum();
        let long = self.long.filter(|long| count > long.above as f64);
        let (input_factor, output_factor) =
            long.map_or((1.0, 1.0), |long| (long.input, long.output));
        let input: f64 = inputs.iter().map(|(count, rate)| *count as f64 * rate).sum();
        (input * input_factor + tokens.output as f64 * self.output * output_factor).ceil() as u64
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
