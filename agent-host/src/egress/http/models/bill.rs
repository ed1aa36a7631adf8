//! What a call has cost, once it is over.

use std::time::Duration;

use paddock_protocol::run::{
    model_names::{REGIONAL_FACTOR, plainest},
    prices::{Price, Prices, Tokens},
};

use super::{
    answer::Answer,
    estimate::{Estimate, Quote},
    request::PRIORITY_TIERS,
};

const FLEX_FACTOR: f64 = 0.5;
/// For the output of a call that broke off, which includes reasoning that was never sent.
const MAX_TOKENS_PER_SECOND: u64 = 250;
const BYTES_PER_TOKEN: u64 = 4;

/// How an exchange ended.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    /// The provider ended its response in good order.
    Whole,
    /// The provider's connection broke.
    Broken,
    /// The guest left, or the host cut the call.
    Cut,
}

/// What was known of a call when it was sent.
pub struct Order {
    pub model: String,
    /// `None` for a model without a price, which only a run without a budget may call.
    pub quote: Option<Quote>,
    pub estimate: Option<Estimate>,
    /// `None` without a budget.
    pub reservation: Option<u64>,
    pub asks_priority: bool,
    /// A chat completion that may search always does, and does not say so.
    pub unreported_searches: u64,
}

#[derive(Debug, Default)]
pub struct Bill {
    pub tokens: Option<Tokens>,
    pub searches: u64,
    pub cost: Option<u64>,
    pub error: Option<String>,
    /// The model that answered, if that was not the one that was asked.
    pub answered_by: Option<String>,
    pub at_fallback_price: bool,
    pub is_estimated: bool,
}

impl Order {
    pub fn bill(
        &self,
        prices: &Prices,
        answer: &Answer,
        ending: Ending,
        elapsed: Duration,
    ) -> Bill {
        if answer.is_counted || answer.error.is_some() {
            return self.by_counts(prices, answer);
        }
        let is_free = self.quote.is_some_and(|quote| quote.price.input + quote.price.output == 0.0);
        let worst_case = Bill {
            cost: self.reservation.or(is_free.then_some(0)),
            at_fallback_price: self.quote.is_some_and(|quote| quote.is_fallback),
            is_estimated: self.reservation.is_some(),
            ..Bill::default()
        };
        if ending == Ending::Cut || (ending == Ending::Whole && !answer.is_unfinished) {
            return worst_case;
        }
        let cost = self.quote.zip(self.estimate).map(|(quote, estimate)| {
            let mut tokens = answer.usage.tokens();
            if tokens.all_input() == 0 {
                tokens.input = estimate.input;
            }
            let by_time = elapsed.as_secs().saturating_mul(MAX_TOKENS_PER_SECOND);
            let output = by_time.max(answer.bytes / BYTES_PER_TOKEN).min(estimate.output);
            tokens.output = tokens.output.max(output.saturating_mul(estimate.answers));
            let cost = quote.price.times(self.billed_factor(answer, quote.price)).cost(tokens);
            cost.min(self.reservation.unwrap_or(u64::MAX))
        });
        Bill { cost, error: Some("broken_stream".to_owned()), is_estimated: true, ..worst_case }
    }

    fn by_counts(&self, prices: &Prices, answer: &Answer) -> Bill {
        let passes = answer.usage.passes();
        let served = passes.iter().rev().find(|pass| pass.is_answer).and_then(|pass| pass.model);
        let served = served.or(answer.model.as_deref()).filter(|model| !self.is_asked(model));
        let mut bill = Bill {
            searches: answer.searches.max(self.unreported_searches * u64::from(answer.is_counted)),
            cost: Some(0),
            error: answer.error.clone(),
            answered_by: served.map(|model| model.chars().take(200).collect()),
            ..Bill::default()
        };
        for pass in &passes {
            bill.tokens = Some(bill.tokens.unwrap_or_default().saturating_add(pass.tokens));
            let quote = match pass.model {
                Some(model) => self.quote_for(prices, model, prices.fallback),
                // Where a later pass fell back, the earlier passes were of the model that was asked.
                None if passes.iter().any(|pass| pass.is_answer && pass.model.is_some()) => {
                    self.quote
                }
                // A gateway's name for the model that answered need not be in the table.
                None => served.map_or(self.quote, |model| self.quote_for(prices, model, None)),
            };
            bill.at_fallback_price |= quote.is_some_and(|quote| quote.is_fallback);
            let price =
                quote.map(|quote| quote.price.times(self.billed_factor(answer, quote.price)));
            bill.cost = bill
                .cost
                .zip(price)
                .map(|(sum, price)| sum.saturating_add(price.cost(pass.tokens)));
        }
        let fees = self.quote.map_or(0, |quote| quote.search_fee.saturating_mul(bill.searches));
        bill.cost = bill.cost.map(|cost| cost.saturating_add(fees));
        if let Some(stated) = answer.usage.stated_cost() {
            bill.cost = Some(stated);
            bill.at_fallback_price = false;
        }
        bill
    }

    fn is_asked(&self, model: &str) -> bool {
        plainest(model).name == plainest(&self.model).name
    }

    fn quote_for(&self, prices: &Prices, model: &str, fallback: Option<Price>) -> Option<Quote> {
        if self.is_asked(model) {
            return self.quote;
        }
        // An answer names its model without the region that was asked for.
        let region = (plainest(&self.model).factor / plainest(model).factor).max(1.0);
        let quote = |price: Price, is_fallback| Quote { price, is_fallback, search_fee: 0 };
        let listed = prices.of(model).map(|price| quote(price.times(region), false));
        listed.or(fallback.map(|price| quote(price, true))).or(self.quote)
    }

    /// The factor for the tier and the region that the provider says it used.
    pub fn billed_factor(&self, answer: &Answer, price: Price) -> f64 {
        let is_priority = |tier: &str| PRIORITY_TIERS.contains(&tier);
        let tier = match answer.tier() {
            Some("flex") => FLEX_FACTOR,
            tier if tier.map_or(self.asks_priority, is_priority) => price.priority.unwrap_or(1.0),
            _ => 1.0,
        };
        tier * if answer.usage.is_regional() { REGIONAL_FACTOR } else { 1.0 }
    }
}
