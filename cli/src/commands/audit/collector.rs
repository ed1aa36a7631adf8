//! Sending logs to an OpenTelemetry collector, with the retries that OTLP/HTTP specifies.

use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, ensure};
use chrono::Utc;
use paddock_client::{output, saved::variable};
use paddock_protocol::duration::retry_after;
use paddock_text::otlp;
use reqwest::{Client, RequestBuilder, StatusCode, header};
use serde_json::Value;
use url::Url;

const REQUEST_LIMIT: Duration = Duration::from_secs(30);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// How often a command that does not follow the trail tries a collector that is busy.
const MAX_TRIES: u32 = 5;
/// The only statuses after which OTLP lets a request be sent again.
const RETRYABLE: [StatusCode; 4] = [
    StatusCode::TOO_MANY_REQUESTS,
    StatusCode::BAD_GATEWAY,
    StatusCode::SERVICE_UNAVAILABLE,
    StatusCode::GATEWAY_TIMEOUT,
];

pub struct Collector {
    client: Client,
    url: Url,
    /// A collector that is away is waited for, however long that takes.
    is_patient: bool,
    /// The events that the collector has refused.
    dropped: u64,
}

enum Answer {
    /// The collector has dealt with the request for good, and refused this many of its events.
    Final {
        refused: u64,
        why: String,
    },
    Busy {
        error: Error,
        pause: Option<Duration>,
    },
}

impl Collector {
    pub fn new(url: Url, is_patient: bool) -> Result<Self> {
        let url = if url.path() == "/" { url.join("v1/logs")? } else { url };
        Ok(Self { client: Client::new(), url, is_patient, dropped: 0 })
    }

    /// Sends a request that holds `events` events. Events that are refused are dropped and counted.
    pub async fn send(&mut self, body: &Value, events: u64) -> Result<()> {
        let mut backoff = FIRST_PAUSE;
        let mut tries = 1;
        loop {
            let (error, pause) = match self.post(body, events).await {
                Ok(Answer::Final { refused, why }) => {
                    self.drop_events(refused, &why);
                    return Ok(());
                }
                Ok(Answer::Busy { error, pause }) if self.is_patient || tries < MAX_TRIES => {
                    (error, pause)
                }
                Err(error) if self.is_patient => (error, None),
                Ok(Answer::Busy { error, .. }) | Err(error) => return Err(error),
            };
            output::print_error(&error);
            tokio::time::sleep(pause.unwrap_or(backoff).clamp(FIRST_PAUSE, LONGEST_PAUSE)).await;
            backoff = (backoff * 2).min(LONGEST_PAUSE);
            tries = tries.saturating_add(1);
        }
    }

    /// Fails if any event was dropped.
    pub fn finish(self) -> Result<()> {
        ensure!(self.dropped == 0, "the collector refused {} events", self.dropped);
        Ok(())
    }

    fn drop_events(&mut self, count: u64, why: &str) {
        if count > 0 {
            self.dropped += count;
            output::note(&format!(
                "paddock: dropped {count} events, {} in all: {why}",
                self.dropped
            ));
        }
    }

    async fn post(&self, body: &Value, events: u64) -> Result<Answer> {
        let answer =
            self.request().json(body).send().await.context("cannot reach the collector")?;
        let status = answer.status();
        if RETRYABLE.contains(&status) {
            let pause = answer.headers().get(header::RETRY_AFTER);
            let pause = pause.and_then(|value| retry_after(value.to_str().ok()?, Utc::now()));
            return Ok(Answer::Busy { error: anyhow!("the collector answered {status}"), pause });
        }
        // The answer to a request in JSON is in JSON, but a proxy in between may send anything.
        let answer: Value = answer.json().await.unwrap_or_default();
        let (refused, message) = match status.is_success() {
            true => {
                (otlp::rejected(&answer).min(events), &answer["partialSuccess"]["errorMessage"])
            }
            false => (events, &answer["message"]),
        };
        let message = message.as_str().map_or(String::new(), |text| format!(": {text:.300}"));
        Ok(Answer::Final { refused, why: format!("the collector answered {status}{message}") })
    }

    fn request(&self) -> RequestBuilder {
        let request = self.client.post(self.url.clone()).timeout(REQUEST_LIMIT);
        headers_from_environment()
            .into_iter()
            .fold(request, |request, (name, value)| request.header(name, value))
    }
}

/// Reads `OTEL_EXPORTER_OTLP_HEADERS`, which has percent-encoded pairs between commas.
pub fn headers_from_environment() -> Vec<(String, String)> {
    let headers = variable("OTEL_EXPORTER_OTLP_HEADERS")
        .unwrap_or_default()
        .replace('+', "%2B")
        .replace(',', "&");
    let pairs = url::form_urlencoded::parse(headers.as_bytes());
    pairs.map(|(name, value)| (name.trim().to_owned(), value.trim().to_owned())).collect()
}

#[cfg(test)]
mod tests {
    use std::{
        io::{BufRead, BufReader, Write},
        net::TcpListener,
        thread,
    };

    use super::*;

    /// Sends two requests of three events each, and returns how many events were dropped. The collector
    /// has only these answers, and each must be asked for.
    async fn dropped_after(answers: &'static [(u16, &'static str)]) -> u64 {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/v1/logs", listener.local_addr().unwrap()).parse().unwrap();
        let server = thread::spawn(move || {
            for (status, body) in answers {
                let mut stream = listener.accept().unwrap().0;
                BufReader::new(&stream).read_until(b'}', &mut Vec::new()).unwrap();
                let head = format!("HTTP/1.1 {status} \r\nconnection: close\r\nretry-after: 0");
                write!(stream, "{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).unwrap();
            }
        });
        let client = Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        let mut collector = Collector { client, url, is_patient: false, dropped: 0 };
        for _ in 0..2 {
            collector.send(&serde_json::json!({}), 3).await.unwrap();
        }
        let dropped = collector.dropped;
        assert_eq!(collector.finish().is_ok(), dropped == 0);
        server.join().unwrap();
        dropped
    }

    #[tokio::test]
    async fn refused_events_are_dropped_and_counted_and_only_a_busy_collector_is_asked_again() {
        assert_eq!(dropped_after(&[(400, r#"{"message": "bad"}"#), (200, "{}")]).await, 3);
        assert_eq!(dropped_after(&[(500, "<html>"), (413, "")]).await, 6);
        let partial = &[(200, r#"{"partialSuccess": {"rejectedLogRecords": "2"}}"#), (200, "")];
        assert_eq!(dropped_after(partial).await, 2);
        assert_eq!(dropped_after(&[(503, ""), (200, ""), (200, "")]).await, 0);
    }
}
