//! The host's connections to the servers. Everything else works without a server.

mod control;
mod identity;
mod streams;
mod transfer;

use std::{convert::Infallible, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use backon::{BackoffBuilder, ExponentialBuilder};
use futures_util::future::select_all;
use http::{StatusCode, header};
use hyper::{server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use paddock_protocol::{
    Name,
    api::{EnrolHost, Problem},
    host_link,
};
use paddock_trust::tls;
use tokio::time::sleep;
use url::Url;

pub use self::streams::Services;
use self::{control::HEARTBEAT, identity::Identity};
use crate::{config::Config, platform::deadlines::Deadlines};

/// Jitter, which can double a pause, keeps a fleet from coming back all at once.
const RECONNECT_BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(50))
    .with_max_delay(Duration::from_millis(1500))
    .with_jitter()
    .without_max_times();

pub struct Link {
    client: reqwest::Client,
    servers: Vec<Url>,
    name: Name,
    enrolment_token: Option<String>,
    enrolment_token_file: Option<PathBuf>,
    identity: Identity,
    deadlines: Deadlines,
}

impl Link {
    pub fn new(config: &Config, deadlines: Deadlines) -> Result<Self> {
        let server =
            config.server.clone().context("`server` is not set. See `paddock host token`")?;
        let servers = [&[server][..], &config.other_servers].concat();
        servers.iter().try_for_each(tls::check_server_url).map_err(|error| anyhow!(error))?;
        let mut client = reqwest::Client::builder()
            .http1_only()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none());
        if let Some(fingerprint) = config.fingerprint {
            client = client.tls_backend_preconfigured(fingerprint.client_config()?);
        }
        let identity = Identity::load_or_create(&config.state_dir)?;
        let name = config.name.clone().map_or_else(hostname, Ok)?;
        Ok(Self {
            client: client.build()?,
            servers,
            name,
            enrolment_token: config.enrolment_token.clone(),
            enrolment_token_file: config.enrolment_token_file.clone(),
            identity,
            deadlines,
        })
    }

    pub async fn stay_connected(self, services: Services) -> Infallible {
        let services = Arc::new(services);
        select_all(
            self.servers
                .iter()
                .map(|server| Box::pin(self.stay_connected_to(server, services.clone()))),
        )
        .await
        .0
    }

    async fn stay_connected_to(&self, server: &Url, services: Arc<Services>) -> Infallible {
        let mut backoff = RECONNECT_BACKOFF.build();
        let mut last_logged = None;
        loop {
            match self.deadlines.within(15.0, "there was no answer", self.dial(server)).await {
                Ok(connection) => {
                    tracing::info!("connected to {server}");
                    let ended = self.serve(connection, services.clone()).await;
                    tracing::warn!("the link to {server} ended: {ended:?}");
                    backoff = RECONNECT_BACKOFF.build();
                    last_logged = None;
                }
                Err(error) => {
                    let line = format!("cannot connect to {server}: {error:#}");
                    if last_logged.replace(line.clone()).as_ref() != Some(&line) {
                        tracing::warn!("{line}");
                    }
                }
            }
            sleep(backoff.next().unwrap_or(HEARTBEAT)).await;
        }
    }

    async fn dial(&self, server: &Url) -> Result<reqwest::Upgraded> {
        let request =
            self.client.get(server.join(host_link::PATH)?).bearer_auth(&self.identity.secret);
        let request = request
            .header(header::CONNECTION, "upgrade")
            .header(header::UPGRADE, host_link::VERSIONS.join(", "));
        let mut response = request.try_clone().context("the request has a body")?.send().await?;
        if response.status() == StatusCode::UNAUTHORIZED {
            self.enrol(server).await?;
            response = request.send().await?;
        }
        Ok(accepted(response).await?.upgrade().await?)
    }

    async fn enrol(&self, server: &Url) -> Result<()> {
        let token = self.enrolment_token().await.context(
            "the server does not know this host. Set `enrolment_token` from `paddock host token`",
        )?;
        let Identity { id, secret } = &self.identity;
        let body = EnrolHost { id: *id, name: self.name.clone(), secret: secret.clone() };
        let request = self.client.post(server.join("/v1/hosts")?).bearer_auth(token.trim());
        accepted(request.json(&body).send().await?).await.context("cannot enrol").map(drop)
    }

    async fn enrolment_token(&self) -> Option<String> {
        if let Some(token) = &self.enrolment_token {
            return Some(token.clone());
        }
        let bytes = tokio::fs::read(self.enrolment_token_file.as_ref()?).await.ok()?;
        paddock_text::encoding::decode(&bytes)
    }

    async fn serve(
        &self,
        connection: reqwest::Upgraded,
        services: Arc<Services>,
    ) -> hyper::Result<()> {
        http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(HEARTBEAT)
            .keep_alive_timeout(self.deadlines.seconds(20.0).max(HEARTBEAT))
            .max_concurrent_streams(host_link::MAX_STREAMS)
            .max_frame_size(host_link::FRAME_BYTES)
            .initial_stream_window_size(host_link::STREAM_WINDOW)
            .initial_connection_window_size(host_link::CONNECTION_WINDOW)
            .serve_connection(
                TokioIo::new(connection),
                service_fn(move |request| services.clone().answer(request)),
            )
            .await
    }
}

async fn accepted(response: reqwest::Response) -> Result<reqwest::Response> {
    let status = response.status();
    if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
        return Ok(response);
    }
    bail!(
        response
            .json::<Problem>()
            .await
            .map_or_else(|_| status.to_string(), |problem| problem.detail)
    )
}

fn hostname() -> Result<Name> {
    let full = rustix::system::uname().nodename().to_string_lossy().into_owned();
    full.split('.').next().unwrap_or_default().parse().context("set `name` for this host")
}
