//! The most that a call can cost, and how the call is cut down to what a budget has left.
//!
//! All input is priced at its dearest rate, even what the provider had cached a moment ago. No
//! provider promises a hit, and a miss is billed before anything could stop the call.

use paddock_protocol::{
    policy::Endpoint,
    run::{
        model_names::{REGIONAL_FACTOR, plainest},
        prices::{Price, Prices},
    },
};

use super::{
    history::History,
    request::{Cuts, Fallback, Terms, input::UNBOUNDED},
};
use crate::egress::ledger::{Funds, Shortfall};

/// An output limit that few answers reach. A call waits for other calls sooner than go below it.
const AMPLE_OUTPUT: u64 = 8192;
/// A limit below this is of little use, unless this many tokens are over 1% of the budget.
const USEFUL_OUTPUT: u64 = 1024;

/// The price of the model that a request names.
#[derive(Clone, Copy)]
pub struct Quote {
    pub price: Price,
    pub is_fallback: bool,
    /// In millionths of a dollar.
    pub search_fee: u64,
}

#[derive(Clone, Copy)]
pub struct Estimate {
    price: Price,
    pub input: u64,
    is_unbounded: bool,
    may_cache_long: bool,
    /// The limit on each answer, as the request stands.
    pub output: u64,
    lowest_output: Option<u64>,
    pub answers: u64,
    passes: u64,
    fees: u64,
    /// What the models to fall back on can add.
    fallbacks: Option<u64>,
}

impl Quote {
    /// For a server of the team's own.
    pub const FREE: Self = Self { price: Price::FREE, is_fallback: false, search_fee: 0 };

    pub fn find(prices: &Prices, endpoint: &Endpoint, model: &str) -> Option<Self> {
        let listed = prices.of(model);
        let search_fee = match endpoint {
            Endpoint::Messages => prices.search.anthropic,
            Endpoint::Gemini { .. } => prices.search.gemini,
            _ => prices.search.openai,
        };
        Some(Self {
            price: listed.or(prices.fallback)?,
            is_fallback: listed.is_none(),
            search_fee: (search_fee * 1e6).round() as u64,
        })
    }
}

/// The factor for the tier and the region that a request asks for.
pub fn asked_factor(terms: &Terms, price: Price) -> f64 {
    let tier = terms.priority.and(price.priority).unwrap_or(1.0);
    tier * if terms.is_regional { REGIONAL_FACTOR } else { 1.0 }
}

impl Estimate {
    pub fn new(
        prices: &Prices,
        quote: Quote,
        model: &str,
        terms: &Terms,
        history: &History,
    ) -> Self {
        let priced =
            |price: Price| price.times(asked_factor(terms, price) * history.unasked_factor());
        let bound = history.bound(&terms.input);
        let output = terms.output.limit.unwrap_or(quote.price.max_output);
        // The inputs of a request for embeddings each have the model's window to themselves.
        let window = if output == 0 && bound < UNBOUNDED { bound } else { quote.price.max_input };
        let mut estimate = Self {
            price: priced(quote.price),
            input: bound.min(window),
            is_unbounded: bound >= UNBOUNDED,
            // A conversation that the provider has stored may have asked for the long cache.
            may_cache_long: terms.input.may_cache_long
                || (terms.input.previous.is_some() && model.contains("claude")),
            output,
            lowest_output: terms.output.lowest,
            answers: terms.output.answers,
            passes: 1 + u64::from(terms.input.may_compact),
            fees: quote.search_fee.saturating_mul(terms.searches),
            fallbacks: None,
        };
        let hop = |fallback: &Fallback| {
            let cost = |price: Price| {
                let speed = fallback.speed.as_ref().and(price.priority).unwrap_or(1.0);
                // The next model also reads what the one before had written.
                let input = bound.saturating_add(output).min(price.max_input);
                let hop = Self { price: priced(price).times(speed), input, ..estimate };
                hop.cost(fallback.max_tokens.unwrap_or(output))
            };
            candidates(prices, model, fallback).into_iter().map(cost).max().unwrap_or(u64::MAX)
        };
        estimate.fallbacks = terms.fallbacks.iter().map(hop).reduce(u64::saturating_add);
        estimate
    }

    fn cost(&self, output_limit: u64) -> u64 {
        let output = output_limit.saturating_mul(self.answers);
        let pass = self.price.worst_case(self.input, output, self.may_cache_long);
        pass.saturating_mul(self.passes).saturating_add(self.fees)
    }

    /// The highest output limit whose cost is within `money`, or zero.
    fn output_within(&self, money: u64) -> u64 {
        let bits = (0..u64::BITS).rev().map(|bit| 1 << bit);
        bits.fold(0, |limit, bit| {
            let higher = limit | bit;
            if higher <= self.output && self.cost(higher) <= money { higher } else { limit }
        })
    }

    /// Returns what to reserve, and what to change in the request so that it costs no more.
    pub fn fit(self, funds: Funds) -> Result<(u64, Cuts), Shortfall> {
        let alone = self.cost(self.output);
        let with_fallbacks = alone.saturating_add(self.fallbacks.unwrap_or(0));
        if with_fallbacks <= funds.free {
            return Ok((with_fallbacks, Cuts::default()));
        }
        let cuts = Cuts { output_limit: None, removes_fallbacks: self.fallbacks.is_some() };
        if alone <= funds.free {
            return Ok((alone, cuts));
        }
        let without_input = Self { input: 0, fees: 0, ..self };
        let useful = USEFUL_OUTPUT.min(without_input.output_within(funds.budget / 100));
        let least =
            self.lowest_output.map_or(self.output, |lowest| lowest.max(useful).min(self.output));
        let wanted = AMPLE_OUTPUT.min(self.output_within(funds.left)).max(least);
        if self.cost(wanted) > funds.free {
            let is_own_fault = self.is_unbounded && without_input.cost(least) <= funds.left;
            let cause = "the provider may fill the model's context from a tool, a file or a stored conversation";
            return Err(Shortfall { cost: self.cost(least), cause: is_own_fault.then_some(cause) });
        }
        // A quarter stays free, so that a side call need not wait for this one.
        let limit = wanted.max(self.output_within(funds.free) / 4 * 3);
        Ok((self.cost(limit), Cuts { output_limit: Some(limit), ..cuts }))
    }
}

/// The prices that a model to fall back on can have. A provider chooses among its own models.
fn candidates(prices: &Prices, asked: &str, fallback: &Fallback) -> Vec<Price> {
    if let Some(model) = &fallback.model {
        return prices.of(model).or(prices.fallback).into_iter().collect();
    }
    let family = |model: &str| plainest(model).name.split('-').next().map(str::to_owned);
    let own = family(asked);
    prices
        .models
        .iter()
        .filter(|(model, _)| family(model) == own)
        .map(|(_, price)| *price)
        .collect()
}
