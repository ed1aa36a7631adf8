//! The HTTP API, from the outside.

use std::{io::Write, path::Path, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use paddock_protocol::{
    Name,
    api::{CreateSession, ExpiringToken, Page, ServerInfo, Session, SessionState},
};
use paddock_trust::tls;
use reqwest::{Method, RequestBuilder, Response, StatusCode, header};
use serde::{Serialize, de::DeserializeOwned};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{handshake::client::generate_key, protocol::Role},
};

use crate::{
    error::ApiError,
    output::Progress,
    retry::is_transient,
    saved::{Login, variable},
};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);
const CONNECT_LIMIT: Duration = Duration::from_secs(15);
/// For requests that the server answers at once.
const ANSWER_LIMIT: Duration = Duration::from_secs(180);
/// Longer than the server waits for a change to take effect.
pub const WAIT_LIMIT: Duration = Duration::from_secs(2 * 3600);
/// The routes under these segments refuse `team`: each names its own subject, or belongs to no
/// team.
const WITHOUT_TEAM: [&str; 8] =
    ["admins", "builds", "environments", "me", "presets", "runs", "secret-keys", "sessions"];

pub type Socket = WebSocketStream<reqwest::Upgraded>;

/// What a change expects to find. The server refuses the change if it finds something else.
pub enum Precondition {
    Unconditional,
    Absent,
    /// The state that has this `ETag`, with its quotes.
    Matches(String),
}

impl Precondition {
    /// For a flag that asks never to replace anything.
    pub fn absent_if(is_new: bool) -> Self {
        if is_new { Self::Absent } else { Self::Unconditional }
    }
}

pub struct Client {
    http: reqwest::Client,
    pub login: Login,
    team: Option<Name>,
}

impl Client {
    pub fn logged_in() -> Result<Self> {
        Self::new(Login::current()?)
    }

    pub fn new(login: Login) -> Result<Self> {
        tls::check_server_url(&login.url).map_err(|error| anyhow!(error))?;
        ensure!(
            login.token.bytes().all(|byte| byte.is_ascii_graphic()),
            "the token has spaces or other stray characters in it"
        );
        let mut http = reqwest::Client::builder()
            .http1_only()
            .connect_timeout(CONNECT_LIMIT)
            .redirect(reqwest::redirect::Policy::none())
            .user_agent(concat!("paddock/", env!("CARGO_PKG_VERSION")));
        if tls::is_loopback(&login.url) {
            http = http.no_proxy();
        }
        if let Some(fingerprint) = login.fingerprint {
            http = http.tls_backend_preconfigured(fingerprint.client_config()?);
        } else if login.url.scheme() == "http" {
            // Reading the system's CAs would take longer than the request.
            http = http.tls_certs_only([]);
        }
        Ok(Self { http: http.build()?, login, team: None })
    }

    /// Names the team in every request whose route takes one.
    pub fn in_team(self, team: Option<Name>) -> Self {
        Self { team, ..self }
    }

    /// Each part of `path` is one segment under `/v1`, whatever it holds.
    pub fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let mut url = self.login.url.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            // URLs drop such segments, which would turn the request into one for another route.
            let kept =
                path.iter().map(|part| if matches!(*part, "" | "." | "..") { "-" } else { part });
            segments.clear().push("v1").extend(kept);
        }
        let request =
            self.http.request(method, url).bearer_auth(&self.login.token).timeout(ANSWER_LIMIT);
        let takes_team = path.first().is_some_and(|noun| !WITHOUT_TEAM.contains(noun));
        let request = request.query(&[("team", self.team.as_ref().filter(|_| takes_team))]);
        match variable("TRACEPARENT") {
            Some(parent) => request.header(paddock_protocol::TRACE_HEADER, parent),
            None => request,
        }
    }

    /// [`Self::request`], with a precondition.
    pub fn request_if(
        &self,
        precondition: Precondition,
        method: Method,
        path: &[&str],
    ) -> RequestBuilder {
        let request = self.request(method, path);
        match precondition {
            Precondition::Unconditional => request,
            Precondition::Absent => request.header(header::IF_NONE_MATCH, "*"),
            Precondition::Matches(tag) => request.header(header::IF_MATCH, tag),
        }
    }

    pub async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let url = &self.login.url;
        let request = request.build().map_err(|error| ApiError::unreachable(url, error, false))?;
        let is_change = !request.method().is_safe();
        let response = self.http.execute(request).await;
        let response = response.map_err(|error| ApiError::unreachable(url, error, is_change))?;
        let status = response.status();
        if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
            return Ok(response);
        }
        Err(match response.json().await {
            Ok(problem) => ApiError::Problem(problem).into(),
            Err(_) => ApiError::UnexpectedStatus { url: url.clone(), status }.into(),
        })
    }

    pub async fn fetch<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        Ok(self.read_json(self.send(request).await?).await?)
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &[&str]) -> Result<T> {
        self.fetch(self.request(Method::GET, path)).await
    }

    /// Also returns the precondition that the resource is still as it was read.
    pub async fn get_tagged<T: DeserializeOwned>(
        &self,
        path: &[&str],
    ) -> Result<(T, Precondition)> {
        let response = self.send(self.request(Method::GET, path)).await?;
        let tag = response.headers().get(header::ETAG).and_then(|tag| tag.to_str().ok());
        let tag = tag.context("the server is too old to detect conflicts. Upgrade it")?.to_owned();
        Ok((self.read_json(response).await?, Precondition::Matches(tag)))
    }

    pub async fn post<T: DeserializeOwned>(
        &self,
        path: &[&str],
        body: &impl Serialize,
    ) -> Result<T> {
        self.fetch(self.request(Method::POST, path).json(body)).await
    }

    /// A change that takes a while, shown under `title` until it has taken effect.
    pub async fn post_and_wait<T: DeserializeOwned>(
        &self,
        title: String,
        path: &[&str],
        body: &impl Serialize,
    ) -> Result<T> {
        Progress::around(title, self.post_and_wait_quietly(path, body)).await
    }

    /// For a caller that shows its own progress.
    pub async fn post_and_wait_quietly<T: DeserializeOwned>(
        &self,
        path: &[&str],
        body: &impl Serialize,
    ) -> Result<T> {
        let request = self.request(Method::POST, path).query(&[("wait", true)]).timeout(WAIT_LIMIT);
        self.fetch(request.json(body)).await
    }

    pub async fn put<T: DeserializeOwned>(
        &self,
        path: &[&str],
        body: &impl Serialize,
    ) -> Result<T> {
        self.fetch(self.request(Method::PUT, path).json(body)).await
    }

    /// For a route that answers with no content.
    pub async fn replace(&self, path: &[&str], body: &impl Serialize) -> Result<()> {
        self.send(self.request(Method::PUT, path).json(body)).await.map(drop)
    }

    pub async fn delete(&self, path: &[&str]) -> Result<()> {
        self.send(self.request(Method::DELETE, path)).await.map(drop)
    }

    pub async fn page<T: DeserializeOwned>(
        &self,
        path: &[&str],
        query: &impl Serialize,
        cursor: Option<&str>,
    ) -> Result<Page<T>> {
        let request = self.request(Method::GET, path).query(query);
        self.fetch(request.query(&[("limit", Some("1000")), ("cursor", cursor)])).await
    }

    /// Every page of a list.
    pub async fn all<T: DeserializeOwned>(
        &self,
        path: &[&str],
        query: &impl Serialize,
    ) -> Result<Vec<T>> {
        let mut items = Vec::new();
        let mut cursor = None;
        loop {
            let page = self.page(path, query, cursor.as_deref()).await?;
            items.extend(page.items);
            cursor = page.next_cursor;
            if cursor.is_none() {
                return Ok(items);
            }
        }
    }

    /// The file appears only when all of it has come.
    pub async fn download(&self, request: RequestBuilder, file: &Path) -> Result<()> {
        let meter = Progress::spinner("Downloading").meter();
        let mut response = self.send(request.timeout(WAIT_LIMIT)).await?;
        let cannot = || format!("cannot write {}", file.display());
        let mut draft =
            tempfile::NamedTempFile::new_in(file.parent().unwrap_or(file)).with_context(cannot)?;
        while let Some(bytes) = response.chunk().await.context("the download broke off")? {
            draft.write_all(&bytes).with_context(cannot)?;
            meter.add(bytes.len());
        }
        draft.persist(file).map(drop).with_context(cannot)
    }

    pub async fn socket(&self, path: &[&str], query: &impl Serialize) -> Result<Socket> {
        let request = self
            .request(Method::GET, path)
            .query(query)
            .header(header::CONNECTION, "upgrade")
            .header(header::UPGRADE, "websocket")
            .header(header::SEC_WEBSOCKET_VERSION, "13")
            .header(header::SEC_WEBSOCKET_KEY, generate_key());
        let stream = self.send(request).await?.upgrade().await?;
        Ok(WebSocketStream::from_raw_socket(stream, Role::Client, None).await)
    }

    /// Sends the same request twice: once to learn the session's id, and once to wait for the
    /// session to run.
    pub async fn create_session(&self, request: &CreateSession) -> Result<Session> {
        let key = uuid::Uuid::new_v4().to_string();
        let post = || {
            self.request(Method::POST, &["sessions"]).header("idempotency-key", &key).json(request)
        };
        let accepted: Session = self.fetch(post()).await?;
        let mut progress = Progress::start(format!("Starting {}", accepted.name));
        let show_progress = async {
            loop {
                tokio::time::sleep(PROGRESS_INTERVAL).await;
                if let Ok(Session { state: SessionState::Starting, detail: Some(detail), .. }) =
                    self.get(&["sessions", &accepted.id.to_string()]).await
                {
                    progress.detail(&detail);
                }
            }
        };
        let session = tokio::select! {
            session = self.fetch(post().query(&[("wait", true)]).timeout(WAIT_LIMIT)) => session,
            never = show_progress => never,
        };
        let session = session.map_err(|error| {
            if is_transient(&error) {
                error.context(format!("{} was created, but may not run yet", accepted.name))
            } else {
                error
            }
        })?;
        progress.done();
        Ok(session)
    }

    pub async fn sign_in_link(&self) -> Result<url::Url> {
        let public = self
            .get::<ServerInfo>(&["server"])
            .await?
            .public_url
            .map(|url| url.parse())
            .transpose()?;
        let code: ExpiringToken = self.post(&["sign-in-codes"], &()).await?;
        Ok(public
            .unwrap_or_else(|| self.login.url.clone())
            .join(&format!("/sign-in#{}", code.token))?)
    }

    /// Reads the body first, so that a broken connection can be told from an answer of another shape.
    async fn read_json<T: DeserializeOwned>(&self, response: Response) -> Result<T, ApiError> {
        let url = || self.login.url.clone();
        let body = response.bytes().await;
        let body = body.map_err(|source| ApiError::Interrupted { url: url(), source })?;
        serde_json::from_slice(&body).map_err(|source| ApiError::Malformed { url: url(), source })
    }
}
