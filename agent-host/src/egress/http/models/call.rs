//! Meters a session's calls to models. Under a budget, only what can be metered gets through.

use std::{
    sync::{Arc, Mutex},
    time::Instant,
};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, header, request::Parts};
use paddock_protocol::{
    event::{Detail, Model},
    policy::{Endpoint, Request},
    run::prices::Prices,
    text::quoted,
};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    task::block_in_place,
};

use super::{
    answer::{AnswerReader, UsageChunkFilter},
    bill::{Ending, Order},
    estimate::{Estimate, Quote, asked_factor},
    history::History,
    request::{Cuts, ModelRequest, Terms},
};
use crate::{
    egress::{
        error::ProxyError,
        http::{
            body::{Filter, ProxyBody},
            head::content_length,
            limits::MAX_METERED_CALLS,
        },
        ledger::Limit,
        session::Session,
    },
    lock,
};

const NO_PRICE_REMEDY: &str = "A team owner can add one with `paddock prices set`, or price every \
    unknown model with `paddock prices fallback --input 10 --output 50`. Runs that start or continue \
    after that have the price";

/// What the calls of one session share.
pub struct Meter {
    permits: Arc<Semaphore>,
    history: Arc<Mutex<History>>,
}

/// One call to a model. Its cost is settled on drop, however the call ended.
pub struct Call {
    session: Arc<Session>,
    history: Arc<Mutex<History>>,
    destination: String,
    is_local: bool,
    terms: Terms,
    order: Order,
    cuts: Cuts,
    /// `None` if the call has not reached the provider.
    sent_at: Option<Instant>,
    status: Option<u16>,
    reader: AnswerReader,
    /// How much more of the response's body there is, if the response has said.
    bytes_to_come: Option<usize>,
    ending: Ending,
    usage_chunk: Option<UsageChunkFilter>,
    _permit: OwnedSemaphorePermit,
}

impl Default for Meter {
    fn default() -> Self {
        Self { permits: Arc::new(Semaphore::new(MAX_METERED_CALLS)), history: Arc::default() }
    }
}

impl Meter {
    /// Returns at a moment when no call is under way.
    pub async fn until_idle(&self) {
        drop(self.permits.acquire_many(MAX_METERED_CALLS as u32).await);
    }

    /// `None` for a request that costs nothing, or without a budget for a request that cannot be
    /// metered. A destination that the price table does not list is local, and so is free.
    pub async fn begin(
        &self,
        session: &Arc<Session>,
        prices: &Prices,
        request: &Request,
        model_request: Option<ModelRequest>,
        head: &mut Parts,
        body: &mut ProxyBody,
    ) -> Result<Option<Call>, ProxyError> {
        let is_local = !prices.meters(&request.destination);
        let limit = Limit::of(&session.rules().spec).filter(|_| !is_local);
        let cause = limit.map_or("", |limit| limit.source.as_cause());
        let refusal = |what: &str| ProxyError::Refused(format!("{cause}, and {what}"));
        let is_plain = Endpoint::is_spelled_plainly(request);
        if request.is_get() || (is_plain && Endpoint::of(request) == Some(Endpoint::TokenCount)) {
            return Ok(None);
        }
        let (endpoint, model, bytes, terms) = match model_request.filter(|_| is_plain) {
            Some(ModelRequest { endpoint, model: Some(model), body, terms: Ok(terms) }) => {
                (endpoint, model, body, terms)
            }
            _ if limit.is_none() => return Ok(None),
            Some(ModelRequest { terms, .. }) => {
                let fault = terms.err().unwrap_or("it names no model".to_owned());
                return Err(refusal(&format!("this request cannot be metered: {fault}")));
            }
            None => {
                let path = quoted(&request.path);
                return Err(refusal(&format!("this request to {path} cannot be metered")));
            }
        };
        let closed = |closed: tokio::sync::AcquireError| ProxyError::Failed(closed.to_string());
        let permit = self.permits.clone().acquire_owned().await.map_err(closed)?;
        let quote =
            if is_local { Some(Quote::FREE) } else { Quote::find(prices, &endpoint, &model) };
        let estimate = |quote| {
            block_in_place(|| Estimate::new(prices, quote, &model, &terms, &lock(&self.history)))
        };
        let first_estimate = quote.map(estimate);
        let mut reserved = None;
        if let Some(limit) = limit {
            let quote = require_price(quote, &model, &terms).map_err(|what| refusal(&what))?;
            let claim = || {
                let estimate = estimate(quote);
                move |funds| estimate.fit(funds)
            };
            reserved = Some(session.ledger.reserve(limit, claim).await?);
        }
        let (reservation, cuts) = reserved.unzip();
        let is_chat = matches!(endpoint, Endpoint::Chat { .. });
        let call = Call {
            session: session.clone(),
            history: self.history.clone(),
            destination: request.destination.to_string(),
            is_local,
            order: Order {
                model: model.chars().take(200).collect(),
                quote,
                estimate: first_estimate,
                reservation,
                asks_priority: terms.priority.is_some(),
                unreported_searches: u64::from(is_chat && terms.searches > 0),
            },
            terms,
            cuts: cuts.unwrap_or_default(),
            sent_at: None,
            status: None,
            reader: AnswerReader::default(),
            bytes_to_come: None,
            ending: Ending::Cut,
            usage_chunk: None,
            _permit: permit,
        };
        let rewritten = block_in_place(|| call.terms.rewrite(&bytes, call.cuts));
        let unwritable =
            |error| ProxyError::Failed(format!("the request cannot be edited: {error}"));
        if let Some(rewritten) = rewritten.map_err(unwritable)? {
            body.replace(&mut head.headers, rewritten.into());
        }
        head.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        Ok(Some(call))
    }
}

fn require_price(quote: Option<Quote>, model: &str, terms: &Terms) -> Result<Quote, String> {
    let no_price = || format!("the model {} has no price. {NO_PRICE_REMEDY}", quoted(model));
    let quote = quote.ok_or_else(no_price)?;
    let unpriced_tier = terms.priority.filter(|_| quote.price.priority.is_none());
    match terms.surcharge.as_deref().or(unpriced_tier) {
        Some(surcharge) => Err(format!("the price table does not cover {surcharge}")),
        None => Ok(quote),
    }
}

impl Call {
    /// From here on the call costs its worst case, unless the provider says otherwise.
    pub async fn send<B>(
        &mut self,
        send: impl Future<Output = Result<http::Response<B>, ProxyError>>,
    ) -> Result<http::Response<B>, ProxyError> {
        self.sent_at = Some(Instant::now());
        let mut response = send.await.inspect_err(|error| match error {
            ProxyError::Broken(_) => self.ending = Ending::Broken,
            _ => self.sent_at = None,
        })?;
        self.status = Some(response.status().as_u16());
        self.reader =
            AnswerReader::new(response.status(), response.headers(), self.terms.output.answers);
        self.bytes_to_come = content_length(response.headers());
        if self.terms.omits_usage && self.reader.reads_events() {
            response.headers_mut().remove(header::CONTENT_LENGTH);
            self.usage_chunk = Some(UsageChunkFilter::default());
        }
        Ok(response)
    }
}

impl Filter for Call {
    fn data(&mut self, bytes: Bytes) -> Bytes {
        self.reader.feed(&bytes);
        // A body of a stated length is not read on to its end.
        self.bytes_to_come = self.bytes_to_come.map(|count| count.saturating_sub(bytes.len()));
        if self.bytes_to_come == Some(0) {
            self.ending = Ending::Whole;
        }
        match &mut self.usage_chunk {
            Some(filter) => filter.pass(&bytes),
            None => bytes,
        }
    }

    fn finish(&mut self, _trailers: Option<&mut HeaderMap>) -> Bytes {
        self.ending = Ending::Whole;
        self.usage_chunk.take().map(UsageChunkFilter::finish).unwrap_or_default()
    }

    fn fail(&mut self) {
        self.ending = Ending::Broken;
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let reservation = self.order.reservation.unwrap_or(0);
        let Some(sent_at) = self.sent_at else {
            return self.session.ledger.settle(reservation, 0, false);
        };
        let answer = std::mem::take(&mut self.reader).finish(self.ending == Ending::Whole);
        let rules = self.session.rules();
        let no_prices = Prices::default();
        let prices = rules.spec.prices().filter(|_| !self.is_local).unwrap_or(&no_prices);
        let bill = self.order.bill(prices, &answer, self.ending, sent_at.elapsed());
        if let Some(Quote { price, .. }) = self.order.quote.filter(|_| answer.is_counted) {
            let mut history = lock(&self.history);
            history.remember(&self.terms.input, &answer);
            history.note_surcharge(
                self.order.billed_factor(&answer, price) / asked_factor(&self.terms, price),
            );
        }
        let cost = if self.is_local { Some(0) } else { bill.cost };
        self.session.ledger.settle(reservation, cost.unwrap_or(0), bill.error.is_none());
        self.session.record(Detail::Model(Model {
            destination: self.destination.clone(),
            model: self.order.model.clone(),
            tokens: bill.tokens,
            searches: (bill.searches > 0).then_some(bill.searches),
            cost,
            status: self.status.filter(|_| bill.error.is_some()),
            error: bill.error,
            answered_by: bill.answered_by,
            lowered_output_limit: self.cuts.output_limit,
            removed_fallbacks: self.cuts.removes_fallbacks,
            at_fallback_price: bill.at_fallback_price,
            is_estimated: bill.is_estimated,
        }));
    }
}
