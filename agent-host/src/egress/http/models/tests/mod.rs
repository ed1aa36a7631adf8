//! The meter without a proxy around it: requests and answers go in, and costs come out.

mod answers;
mod requests;
mod spending;

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, StatusCode, header};
use paddock_protocol::{policy::Endpoint, run::prices::Prices};
use serde_json::{Value, json};

use super::{
    answer::{Answer, AnswerReader},
    bill::{Bill, Ending, Order},
    estimate::{Estimate, Quote},
    history::History,
    inspect,
    request::{ModelRequest, Terms},
};
use crate::egress::ledger::Funds;

const EVENTS: &str = "text/event-stream; charset=utf-8";
const JSON: &str = "application/json";
const MODEL: &str = "claude-main";
const CHAT: Endpoint = Endpoint::Chat { deployment: None };
const DOLLAR: u64 = 1_000_000;

fn prices() -> Prices {
    let table = json!({"destinations": [], "models": {
        MODEL: {"input": 4, "output": 20, "cache_read": 0.2, "cache_write": 5, "priority": 2},
        "claude-dear": {"input": 10, "output": 50},
    }});
    serde_json::from_value(table).unwrap()
}

fn gemini() -> Endpoint {
    Endpoint::Gemini { model: MODEL.to_owned() }
}

fn converse() -> Endpoint {
    Endpoint::Converse { model: MODEL.to_owned() }
}

fn try_read(endpoint: Endpoint, body: &str) -> Result<Terms, String> {
    let inspection = inspect::read(body.as_bytes(), &|_| true)?;
    let destination = "gateway.test".parse().unwrap();
    let body = Bytes::copy_from_slice(body.as_bytes());
    ModelRequest::read(endpoint, &destination, &HeaderMap::new(), body)
        .with_tools(&inspection)
        .terms
}

fn read(endpoint: Endpoint, request: &Value) -> Terms {
    let mut request = request.clone();
    request["model"] = json!(MODEL);
    try_read(endpoint, &request.to_string()).unwrap()
}

fn quote() -> Quote {
    Quote::find(&prices(), &Endpoint::Messages, MODEL).unwrap()
}

fn estimate(terms: &Terms, history: &History) -> Estimate {
    Estimate::new(&prices(), quote(), MODEL, terms, history)
}

fn unspent(budget: u64) -> Funds {
    Funds { budget, left: budget, free: budget }
}

fn events(messages: &[Value]) -> Vec<u8> {
    messages.iter().flat_map(|message| format!("data: {message}\r\n\r\n").into_bytes()).collect()
}

fn receive(status: u16, content_type: &str, body: &[u8], ending: Ending) -> Answer {
    let headers = HeaderMap::from_iter([(header::CONTENT_TYPE, content_type.parse().unwrap())]);
    let mut reader = AnswerReader::new(StatusCode::from_u16(status).unwrap(), &headers, 1);
    body.chunks(7).for_each(|piece| reader.feed(&Bytes::copy_from_slice(piece)));
    reader.finish(ending == Ending::Whole)
}

fn whole(message: &Value) -> Answer {
    receive(200, JSON, message.to_string().as_bytes(), Ending::Whole)
}

/// Bills a call that took two seconds.
fn bill(answer: &Answer, ending: Ending, reservation: u64) -> Bill {
    let order = Order {
        model: MODEL.to_owned(),
        quote: Some(quote()),
        estimate: Some(estimate(&read(Endpoint::Messages, &json!({})), &History::default())),
        reservation: Some(reservation),
        asks_priority: false,
        unreported_searches: 0,
    };
    order.bill(&prices(), answer, ending, Duration::from_secs(2))
}
