//! Meters a run's calls to models. Under a budget, only what can be metered gets through.

mod answer;
mod question;

use std::sync::Arc;

use http::{HeaderValue, Method, StatusCode, header, request::Parts};
use paddock_protocol::{
    event::{Detail, Model},
    policy::Request,
    run::{Supervision, prices::Price},
    text::quoted,
};
use tokio::sync::OwnedSemaphorePermit;

use self::{
    answer::Answer,
    question::{Api, Question},
};
use super::body::Flow;
use crate::egress::{session::Session, stop::Stop};

/// Each may hold some megabytes of its answer.
pub const MAX_CALLS: usize = 32;
/// As much as the providers take.
const MAX_QUESTION_BYTES: usize = 32 << 20;

/// Settled when it is dropped, however the call ended.
pub struct Call {
    session: Arc<Session>,
    destination: String,
    model: String,
    price: Option<Price>,
    reservation: u64,
    /// It never reached the provider, or the provider refused it.
    is_free: bool,
    answer: Answer,
    _place: OwnedSemaphorePermit,
}

impl Call {
    /// `None` for a request that costs nothing, or without a budget for one that cannot be metered.
    pub(in crate::egress) async fn begin(
        session: &Arc<Session>,
        http: &super::Shared,
        run: &Supervision,
        asked: &Request,
        head: &mut Parts,
        body: &mut Flow,
    ) -> Result<Option<Self>, Stop> {
        let unmetered = |what: &str| match run.budget {
            Some(_) => Err(Stop::Refused(format!("the run has a budget, and {what}"))),
            None => Ok(None),
        };
        if matches!(head.method, Method::GET | Method::HEAD) || question::is_free(&asked.path) {
            return Ok(None);
        }
        let Some(api) =
            Api::of(asked).filter(|_| !head.headers.contains_key(header::CONTENT_ENCODING))
        else {
            return unmetered(&format!(
                "this request to {} cannot be metered",
                quoted(&asked.path)
            ));
        };
        let _place = http
            .model_calls
            .clone()
            .acquire_owned()
            .await
            .map_err(|closed| Stop::Failed(closed.to_string()))?;
        let bytes = body.hold(&head.headers, MAX_QUESTION_BYTES, &http.buffers).await?;
        let question = match Question::read(&api, &bytes) {
            Ok(question) => question,
            Err(fault) => return unmetered(&format!("this request cannot be metered: {fault}")),
        };
        let (price, mut reservation) = (run.prices.of(&question.model), 0);
        if let Some(budget) = run.budget {
            let Some(price) = price else {
                return unmetered(&format!(
                    "the model {} has no price. `paddock prices` adds one",
                    quoted(&question.model)
                ));
            };
            if let Some(surcharge) = question.surcharge {
                return unmetered(&format!("the price table does not cover {surcharge}"));
            }
            reservation = question.worst_case(price);
            session.ledger.reserve(reservation, budget).await?;
        }
        head.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        let (session, destination, model) =
            (session.clone(), asked.destination.to_string(), question.model);
        Ok(Some(Self {
            session,
            destination,
            model,
            price,
            reservation,
            is_free: true,
            answer: Answer::default(),
            _place,
        }))
    }

    /// From here on it costs its worst case, unless the answer says otherwise.
    pub async fn send<B>(
        &mut self,
        send: impl Future<Output = Result<http::Response<B>, Stop>>,
    ) -> Result<http::Response<B>, Stop> {
        self.is_free = false;
        let sent = send.await;
        self.is_free = match &sent {
            Ok(response) => response.status() >= StatusCode::MULTIPLE_CHOICES,
            Err(stop) => !matches!(stop, Stop::Broken(_)),
        };
        sent
    }

    pub fn see(&mut self, bytes: &[u8]) {
        self.answer.feed(bytes);
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if self.is_free {
            return self.session.ledger.settle(self.reservation, 0, false);
        }
        let tokens = std::mem::take(&mut self.answer).finish();
        let cost = tokens.zip(self.price).map(|(tokens, price)| price.cost(tokens));
        let cost = cost.or((self.reservation > 0).then_some(self.reservation));
        self.session.ledger.settle(self.reservation, cost.unwrap_or(0), true);
        let (destination, model) =
            (self.destination.clone(), self.model.chars().take(200).collect());
        self.session.record(Detail::Model(Model { destination, model, tokens, cost }));
    }
}
