//! Requests to a forge, within limits, and the forge's refusals in plain words.

use std::time::Duration;

use paddock_protocol::{Name, TeamId, UserId, text::printable};
use reqwest::{
    Method, Request, RequestBuilder, Response, StatusCode,
    header::{self, HeaderMap},
};
use serde_json::Value;
use url::Url;

use super::permission::{self, Token, refused, unavailable};
use crate::{
    error::{Error, Result},
    platform::{
        app::App,
        clock,
        outbound::{Guard, root_cause},
    },
    workflows::runs::run::StoredRun,
};

/// The time limit for one request and its whole answer. An upload also has a second for each
/// [`SLOWEST_BYTES_PER_SECOND`].
const REQUEST_LIMIT: Duration = Duration::from_secs(60);
const SLOWEST_BYTES_PER_SECOND: u64 = 64 << 10;
const MAX_ANSWER_BYTES: usize = 32 << 20;
/// How often a request is sent again, after a redirect or a rate limit.
const MAX_REPEATS: usize = 4;
/// A rate limit that ends later is reported instead of waited for.
const MAX_WAIT_SECONDS: u64 = 30;
const MAX_QUOTED_CHARS: usize = 600;
/// Every request has a limit of its own. The HTTP client's limit on silence also counts the time that an
/// upload takes, so that limit must be no shorter than the largest upload's.
const SILENCE_LIMIT: Duration = Duration::from_secs(12 * 3600);

pub fn upload_limit(length: u64) -> Duration {
    REQUEST_LIMIT + Duration::from_secs(length / SLOWEST_BYTES_PER_SECOND)
}

pub struct Client {
    /// Follows no redirect, and adds no credentials.
    pub http: reqwest::Client,
    pub token: Token,
    /// The forge's host, with any port.
    forge: String,
    guard: Guard,
}

pub struct Answer {
    /// Where the last redirect led.
    pub url: Url,
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl Client {
    /// A client with the run's usual token, or else the one that is `named`, as far as `user` may grant it.
    pub async fn for_run(
        app: &App,
        run: &StoredRun,
        user: UserId,
        repo: &str,
        named: Option<&str>,
    ) -> Result<Self> {
        let granted = run.plan.request.session.secrets.iter().map(Name::as_str);
        let last_used = run.progress.publication.secret.as_deref();
        let preferred = Vec::from_iter(last_used.into_iter().chain(granted));
        let token = permission::token(app, run.team, user, repo, named, &preferred).await?;
        Self::new(app, run.team, repo, token).await
    }

    pub async fn new(app: &App, team: TeamId, repo: &str, token: Token) -> Result<Self> {
        let guard = Guard::for_team(app, team).await?;
        let url = Url::parse(repo).map_err(Error::internal)?;
        guard.check_url(&url).map_err(refused)?;
        let http = guard.client().read_timeout(SILENCE_LIMIT).build().map_err(Error::internal)?;
        Ok(Self { http, token, forge: url.authority().to_owned(), guard })
    }

    /// Fails unless the forge answers with success. `action` says what the request is for, as in "push".
    pub async fn send(&self, action: &str, request: RequestBuilder) -> Result<Answer> {
        self.require_success(action, self.exchange(request).await?)
    }

    /// Like [`Self::send`], for a request whose body is a stream of `length` bytes.
    pub async fn upload(
        &self,
        action: &str,
        request: RequestBuilder,
        length: u64,
    ) -> Result<Answer> {
        let limit = upload_limit(length);
        let request = request.header(header::CONTENT_LENGTH, length);
        let request = request.build().map_err(Error::internal)?;
        self.require_success(action, self.exchange_once(limit, request).await?)
    }

    /// Like [`Self::send`], for a long answer. The caller limits the answer's size and time.
    pub async fn download(&self, action: &str, request: RequestBuilder) -> Result<Response> {
        let response = request.send().await.map_err(|error| self.unreachable(&error))?;
        match response.status().is_success() {
            true => Ok(response),
            false => Err(self.refusal(action, &self.read(response).await?)),
        }
    }

    /// The end of a log, which may be long. GitHub redirects to a signed address elsewhere, which gets no token.
    pub async fn read_end(&self, request: RequestBuilder, max_bytes: usize) -> Result<Vec<u8>> {
        let unreachable = |error| self.unreachable(&error);
        let read = async {
            let mut response = request.send().await.map_err(unreachable)?;
            let location = response
                .headers()
                .get(header::LOCATION)
                .filter(|_| response.status().is_redirection());
            if let Some(url) = location.and_then(|it| response.url().join(it.to_str().ok()?).ok()) {
                self.guard.check_url(&url).map_err(refused)?;
                response = self.http.get(url).send().await.map_err(unreachable)?;
            }
            if !response.status().is_success() {
                return Err(self.refusal("read a log", &self.read(response).await?));
            }
            let mut end = Vec::new();
            while let Some(chunk) = response.chunk().await.map_err(unreachable)? {
                end.extend(chunk);
                end.drain(..end.len().saturating_sub(max_bytes));
            }
            Ok(end)
        };
        clock::timeout(REQUEST_LIMIT, read)
            .await
            .ok_or_else(|| unavailable("the log is too long to read"))?
    }

    /// Waits out a short rate limit, and follows a read's redirects within the forge.
    pub async fn exchange(&self, request: RequestBuilder) -> Result<Answer> {
        let mut request = request.build().map_err(Error::internal)?;
        for _ in 0..MAX_REPEATS {
            let Some(copy) = request.try_clone() else { break };
            let answer = self.exchange_once(REQUEST_LIMIT, copy).await?;
            let may_follow =
                |to: &Url| to.origin() == answer.url.origin() && request.method() == Method::GET;
            if let Some(location) = answer.location().filter(may_follow) {
                *request.url_mut() = location;
            } else if let Some(seconds @ ..=MAX_WAIT_SECONDS) = answer.rate_limit_seconds() {
                clock::sleep(Duration::from_secs(seconds.max(1))).await;
            } else {
                return Ok(answer);
            }
        }
        self.exchange_once(REQUEST_LIMIT, request).await
    }

    /// A forge that drips its answer never trips the HTTP client's limit on silence.
    async fn exchange_once(&self, limit: Duration, request: Request) -> Result<Answer> {
        let exchange = async {
            let response = self.http.execute(request).await;
            self.read(response.map_err(|error| self.unreachable(&error))?).await
        };
        clock::timeout(limit, exchange).await.ok_or_else(|| {
            unavailable(format!(
                "{} did not finish its answer within {} s",
                self.forge,
                limit.as_secs()
            ))
        })?
    }

    async fn read(&self, mut response: Response) -> Result<Answer> {
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(|error| self.unreachable(&error))? {
            body.extend(chunk);
            if body.len() > MAX_ANSWER_BYTES {
                let limit = MAX_ANSWER_BYTES >> 20;
                return Err(refused(format!("{} answered with over {limit} MiB", self.forge)));
            }
        }
        let url = response.url().clone();
        Ok(Answer { url, status: response.status(), headers: response.headers().clone(), body })
    }

    pub fn unreachable(&self, error: &reqwest::Error) -> Error {
        unavailable(format!("cannot reach {}: {}", self.forge, root_cause(error)))
    }

    fn require_success(&self, action: &str, answer: Answer) -> Result<Answer> {
        if answer.status.is_success() { Ok(answer) } else { Err(self.refusal(action, &answer)) }
    }

    pub fn refusal(&self, action: &str, answer: &Answer) -> Error {
        let forge = &self.forge;
        let secret = &self.token.secret;
        let said = match self.quote(&answer.message()) {
            message if message.is_empty() => answer.status.to_string(),
            message => format!("{}: {message}", answer.status.as_u16()),
        };
        let replace = format!("Replace the token with `paddock secret set {secret}`");
        let may_pass = answer.rate_limit_seconds().is_some() || answer.status.is_server_error();
        let error = if may_pass { unavailable } else { refused };
        error(match (answer.rate_limit_seconds(), answer.location(), answer.status.as_u16()) {
            (Some(seconds), ..) => format!(
                "the secret {secret} has reached the rate limit of {forge}. Try again in {} min",
                seconds.div_ceil(60).max(1)
            ),
            (_, Some(to), _) => format!(
                "cannot {action}: {forge} redirects to {}{}, and the token does not follow",
                to.authority(),
                self.quote(to.path())
            ),
            (.., 401) => format!("{forge} does not accept the secret {secret} ({said}). {replace}"),
            (.., 403) => {
                format!("the secret {secret} may not {action} at {forge} ({said}). {replace}")
            }
            (.., 413) => format!("cannot {action}: the request is too large for {forge} ({said})"),
            (.., 500..) => format!("cannot {action}: {forge} has failed ({said}). Try again later"),
            _ => format!("{forge} refused to {action} ({said})"),
        })
    }

    pub fn redact(&self, words: &str) -> String {
        words.replace(self.token.value.expose(), "REDACTED")
    }

    /// A forge's words, as one short line without the token.
    pub fn quote(&self, words: &str) -> String {
        let words = self.redact(words);
        let line = Vec::from_iter(words.split_whitespace()).join(" ");
        printable(&line.chars().take(MAX_QUOTED_CHARS).collect::<String>())
    }
}

impl Answer {
    /// Null if the answer is not JSON.
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub fn has_next_page(&self) -> bool {
        self.header("link").is_some_and(|links| links.contains("rel=\"next\""))
    }

    fn location(&self) -> Option<Url> {
        let location = self.header("location").filter(|_| self.status.is_redirection())?;
        self.url.join(location).ok()
    }

    /// How long until a rate limit ends, if the answer is about one. GitHub may report a limit with 403.
    fn rate_limit_seconds(&self) -> Option<u64> {
        let number = |name: &str| self.header(name)?.trim().parse::<u64>().ok();
        let retry_after = number("retry-after");
        let is_limited = match self.status {
            StatusCode::TOO_MANY_REQUESTS => true,
            StatusCode::FORBIDDEN => {
                retry_after.is_some()
                    || number("x-ratelimit-remaining") == Some(0)
                    || self.message().contains("rate limit")
            }
            _ => false,
        };
        let reset = number("x-ratelimit-reset").or(number("ratelimit-reset"));
        let until_reset =
            reset.map(|at| at.saturating_sub(clock::now().timestamp().unsigned_abs()));
        is_limited.then(|| retry_after.or(until_reset).unwrap_or(60))
    }

    /// The explanation in an error's body. A web page has none that is worth showing.
    fn message(&self) -> String {
        let json = self.json();
        if json.is_object() {
            let parts = ["message", "errors", "error", "error_description"];
            return parts
                .iter()
                .flat_map(|key| sentences(&json[key]))
                .collect::<Vec<_>>()
                .join(". ");
        }
        let is_text = self.header("content-type").is_some_and(|it| it.starts_with("text/plain"));
        if is_text { String::from_utf8_lossy(&self.body).into_owned() } else { String::new() }
    }
}

/// GitHub lists errors as objects with a message, or a field and a code. GitLab lists them by field.
fn sentences(error: &Value) -> Vec<String> {
    match error {
        Value::String(text) => vec![text.trim_end_matches('.').to_owned()],
        Value::Array(errors) => errors.iter().flat_map(sentences).collect(),
        Value::Object(fields) => match (&error["message"], &error["field"], &error["code"]) {
            (message @ Value::String(_), ..) => sentences(message),
            (_, Value::String(field), Value::String(code)) => vec![format!("{field} is {code}")],
            _ => Vec::from_iter(
                fields.iter().map(|(field, why)| format!("{field} {}", sentences(why).join(", "))),
            ),
        },
        _ => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use paddock_protocol::secret::SecretValue;
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpListener,
    };

    use super::*;

    fn client() -> Client {
        let http = reqwest::Client::builder().no_proxy().build().unwrap();
        let value = SecretValue::new("hunter2".to_owned());
        let token = Token { secret: "gitea".to_owned(), value };
        Client { http, token, forge: "forge.test".to_owned(), guard: Guard::new(&[]) }
    }

    #[tokio::test]
    async fn a_forge_that_drips_its_answer_is_given_up_on() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let client = client();
        let request = client.http.get(format!("http://{}", listener.local_addr().unwrap()));
        let drip = async {
            let (mut stream, _) = listener.accept().await.unwrap();
            stream.read_u8().await.unwrap();
            stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 1000\r\n\r\n").await.unwrap();
            for _ in 0..100 {
                stream.write_all(b".").await.unwrap();
                clock::advance(Duration::from_secs(10));
                tokio::task::yield_now().await;
            }
        };
        let error = tokio::select! {
            answer = client.send("read", request) => answer.map(drop).unwrap_err(),
            () = drip => panic!("the request has no deadline"),
        };
        assert!(error.to_string().ends_with("did not finish its answer within 60 s"), "{error}");
    }

    #[test]
    fn each_forges_errors_are_put_in_words() {
        let github =
            r#"{"message": "Validation Failed", "errors": [{"field": "base", "code": "invalid"}]}"#;
        let gitlab = r#"{"message": {"title": ["is too long"]}}"#;
        let plain = ("content-type", "text/plain");
        let html = ("content-type", "text/html");
        for (status, (name, value), body, words) in [
            (422, html, github, "(422: Validation Failed. base is invalid)"),
            (400, html, gitlab, "(400: title is too long)"),
            (401, plain, "bad\ntoken hunter2\x1b", r"(401: bad token REDACTED\u{1b}). Replace"),
            (502, html, "<html>", "has failed (502 Bad Gateway)"),
            (403, ("retry-after", "90"), "", "rate limit of forge.test. Try again in 2 min"),
            (403, ("x-ratelimit-remaining", "7"), "", "the secret gitea may not push"),
            (301, ("location", "https://new.test/web"), "", "redirects to new.test/web"),
        ] {
            let answer = Answer {
                url: "https://forge.test".parse().unwrap(),
                status: StatusCode::from_u16(status).unwrap(),
                headers: HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]),
                body: body.into(),
            };
            let error = client().refusal("push", &answer).to_string();
            assert!(error.contains(words), "{error}");
        }
    }
}
