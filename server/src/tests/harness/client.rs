//! The HTTP API, as one user calls it. Bodies are plain JSON, so a test sees what a client sees.

use http::{HeaderMap, Method};
use serde_json::Value;

use super::wait::PATIENCE;

#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    url: String,
    pub token: String,
    headers: Vec<(&'static str, String)>,
}

#[derive(Debug)]
#[must_use]
pub struct Answer {
    request: String,
    pub status: u16,
    headers: HeaderMap,
    /// A body that is not JSON is one string.
    pub body: Value,
}

impl Client {
    pub fn new(url: String, token: &str) -> Self {
        // No connection is kept, since the server at its other end may be stopped.
        let http = reqwest::Client::builder().pool_max_idle_per_host(0);
        let http = http.no_proxy().tls_certs_only([]).build().unwrap();
        Self { http, url, token: token.to_owned(), headers: Vec::new() }
    }

    pub fn with_token(&self, token: &str) -> Self {
        Self { token: token.to_owned(), ..self.clone() }
    }

    pub fn with_header(&self, name: &'static str, value: &str) -> Self {
        let mut client = self.clone();
        client.headers.push((name, value.to_owned()));
        client
    }

    pub fn request(&self, method: Method, path: &str) -> reqwest::RequestBuilder {
        let request = self.http.request(method, format!("{}{path}", self.url));
        let request = match path.starts_with("/e2b/") {
            true => request.header("x-api-key", &self.token),
            false => request.bearer_auth(&self.token),
        };
        self.headers.iter().fold(request, |request, (name, value)| request.header(*name, value))
    }

    pub async fn send(&self, method: Method, path: &str, body: String) -> Answer {
        let request = format!("{method} {path}");
        let exchange = async {
            let response = self.request(method, path).body(body).timeout(PATIENCE).send().await?;
            reqwest::Result::Ok((
                response.status(),
                response.headers().clone(),
                response.text().await?,
            ))
        };
        let (status, headers, text) =
            exchange.await.unwrap_or_else(|error| panic!("{request} got no answer: {error:?}"));
        let body = serde_json::from_str(&text).unwrap_or(Value::String(text));
        Answer { request, status: status.as_u16(), headers, body }
    }

    pub async fn get(&self, path: &str) -> Answer {
        self.send(Method::GET, path, String::new()).await
    }

    pub async fn post(&self, path: &str, body: Value) -> Answer {
        self.send(Method::POST, path, body.to_string()).await
    }

    pub async fn put(&self, path: &str, body: Value) -> Answer {
        self.send(Method::PUT, path, body.to_string()).await
    }

    pub async fn delete(&self, path: &str) -> Answer {
        self.send(Method::DELETE, path, String::new()).await
    }

    /// The first page of a list.
    pub async fn list(&self, path: &str) -> Vec<Value> {
        serde_json::from_value(self.get(path).await.ok()["items"].take()).unwrap()
    }

    /// One field of each item of a list, in sorted order.
    pub async fn column(&self, path: &str, field: &str) -> Vec<String> {
        let mut values = Vec::from_iter(self.list(path).await.iter().map(|it| text(&it[field])));
        values.sort();
        values
    }
}

impl Answer {
    #[track_caller]
    pub fn header(&self, name: &str) -> String {
        self.headers[name].to_str().unwrap().to_owned()
    }

    #[track_caller]
    pub fn ok(self) -> Value {
        assert!(self.status < 300, "{} answered {}: {:#}", self.request, self.status, self.body);
        self.body
    }

    /// Asserts that this is a problem document with `code`, whose detail holds `words`.
    #[track_caller]
    pub fn refused(self, code: &str, words: &str) {
        assert!(
            self.body["code"] == code && text(&self.body["detail"]).contains(words),
            "{} should be refused with {code} and {words:?}, but answered {}: {:#}",
            self.request,
            self.status,
            self.body
        );
    }
}

#[track_caller]
pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string")).to_owned()
}

/// Asserts that `actual` has each field of `expected`, at any depth. It may have more.
#[track_caller]
pub fn assert_includes(actual: &Value, expected: Value) {
    assert!(includes(actual, &expected), "expected {expected:#} in {actual:#}");
}

fn includes(actual: &Value, expected: &Value) -> bool {
    match expected.as_object() {
        Some(fields) => fields
            .iter()
            .all(|(name, value)| actual.get(name).is_some_and(|found| includes(found, value))),
        None => actual == expected,
    }
}

#[track_caller]
pub fn assert_says(value: &Value, words: &str) {
    assert!(text(value).contains(words), "expected {words:?} in {value}");
}
