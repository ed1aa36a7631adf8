//! Meters a run's calls to models. Under a budget, only what can be metered gets through.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderValue, StatusCode, header, request::Parts};
use paddock_protocol::{
    event::{Detail, Model},
    policy::{Endpoint, Request},
    run::{
        Supervision,
        prices::{Price, SearchFees},
    },
    text::quoted,
};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{request::ModelRequest, usage::UsageReader};
use crate::egress::{error::ProxyError, http::body::Filter, session::Session};

/// One call to a model. Its cost is settled on drop, however the call ended.
pub struct Call {
    session: Arc<Session>,
    destination: String,
    model: String,
    price: Option<Price>,
    /// The fee for one search, in millionths of a dollar.
    search_fee: u64,
    /// A chat completion that may search always does, and does not say so.
    unreported_searches: u64,
    reservation: u64,
    /// The call never reached the provider, or was refused there.
    is_free: bool,
    usage: UsageReader,
    _permit: OwnedSemaphorePermit,
}

impl Call {
    /// `None` for a request that costs nothing, or without a budget for a request that cannot be
    /// metered.
    pub async fn begin(
        session: &Arc<Session>,
        permits: &Arc<Semaphore>,
        run: &Supervision,
        request: &Request,
        model_request: Option<ModelRequest>,
        head: &mut Parts,
    ) -> Result<Option<Self>, ProxyError> {
        let unmetered = |what: &str| match run.budget {
            Some(_) => Err(ProxyError::Refused(format!("the run has a budget, and {what}"))),
            None => Ok(None),
        };
        let is_plain = Endpoint::is_spelled_plainly(request);
        if request.is_get() || (is_plain && Endpoint::of(request) == Some(Endpoint::TokenCount)) {
            return Ok(None);
        }
        let (endpoint, model, bounds) = match model_request.filter(|_| is_plain) {
            Some(ModelRequest { endpoint, model: Some(model), bounds: Ok(bounds) }) => {
                (endpoint, model, bounds)
            }
            Some(ModelRequest { bounds, .. }) => {
                let fault = bounds.err().unwrap_or("it names no model".to_owned());
                return unmetered(&format!("this request cannot be metered: {fault}"));
            }
            None => {
                return unmetered(&format!(
                    "this request to {} cannot be metered",
                    quoted(&request.path)
                ));
            }
        };
        let closed = |closed: tokio::sync::AcquireError| ProxyError::Failed(closed.to_string());
        let permit = permits.clone().acquire_owned().await.map_err(closed)?;
        let price = run.prices.of(&model);
        let search_fee = search_fee(run.prices.search, &endpoint);
        let mut reservation = 0;
        if let Some(budget) = run.budget {
            let Some(price) = price else {
                let model = quoted(&model);
                return unmetered(&format!(
                    "the model {model} has no price. `paddock prices` adds one"
                ));
            };
            if let Some(surcharge) = &bounds.surcharge {
                return unmetered(&format!("the price table does not cover {surcharge}"));
            }
            reservation =
                bounds.worst_case(price).saturating_add(search_fee.saturating_mul(bounds.searches));
            session.ledger.reserve(reservation, budget).await?;
        }
        head.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        Ok(Some(Self {
            session: session.clone(),
            destination: request.destination.to_string(),
            model: model.chars().take(200).collect(),
            price,
            search_fee,
            unreported_searches: u64::from(endpoint == Endpoint::Chat && bounds.searches > 0),
            reservation,
            is_free: true,
            usage: UsageReader::default(),
            _permit: permit,
        }))
    }

    /// From here on the call costs its worst case, unless the response says otherwise.
    pub async fn send<B>(
        &mut self,
        send: impl Future<Output = Result<http::Response<B>, ProxyError>>,
    ) -> Result<http::Response<B>, ProxyError> {
        self.is_free = false;
        let sent = send.await;
        if let Ok(response) = &sent {
            self.usage = UsageReader::for_response(response.headers());
        }
        self.is_free = match &sent {
            Ok(response) => response.status() >= StatusCode::MULTIPLE_CHOICES,
            Err(error) => !matches!(error, ProxyError::Broken(_)),
        };
        sent
    }
}

fn search_fee(fees: SearchFees, endpoint: &Endpoint) -> u64 {
    let dollars = match endpoint {
        Endpoint::Messages => fees.anthropic,
        Endpoint::Gemini { .. } => fees.gemini,
        _ => fees.openai,
    };
    (dollars * 1e6).round() as u64
}

impl Filter for Call {
    fn data(&mut self, bytes: Bytes) -> Bytes {
        self.usage.feed(&bytes);
        bytes
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if self.is_free {
            return self.session.ledger.settle(self.reservation, 0, false);
        }
        let (tokens, searches) = std::mem::take(&mut self.usage).finish();
        let searches = searches.max(self.unreported_searches);
        let fees = self.search_fee.saturating_mul(searches);
        let cost =
            tokens.zip(self.price).map(|(tokens, price)| price.cost(tokens).saturating_add(fees));
        let cost = cost.or((self.reservation > 0).then_some(self.reservation));
        self.session.ledger.settle(self.reservation, cost.unwrap_or(0), true);
        self.session.record(Detail::Model(Model {
            destination: self.destination.clone(),
            model: self.model.clone(),
            tokens,
            searches: (searches > 0).then_some(searches),
            cost,
        }));
    }
}
