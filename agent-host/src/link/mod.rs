//! The host's connections to the servers. Everything else works without them.

mod transfer;

use std::{convert::Infallible, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use futures_util::{SinkExt, StreamExt, future::select_all};
use http::{Request, Response, StatusCode, header};
use http_body_util::Empty;
use hyper::{body::Incoming, server::conn::http2, service::service_fn, upgrade::Upgraded};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use paddock_protocol::{
    HostId, Name,
    api::{EnrolHost, Problem},
    host_link::{self, FromHost, HostStatus, Stream, ToHost, messages},
};
use paddock_telemetry::trace;
use paddock_trust::tls;
use serde::{Deserialize, Serialize};
use tokio::{io::copy_bidirectional_with_sizes, time::sleep};
use tracing::{Instrument, field::Empty as NoValue, info_span};
use url::Url;

use crate::{
    config::Config,
    platform::{deadlines::Deadlines, records},
    sessions::{Host, Sessions},
    spool::shipper,
};

const HEARTBEAT: Duration = Duration::from_secs(10);
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);

#[derive(Serialize, Deserialize)]
struct Identity {
    id: HostId,
    secret: String,
}

pub struct Link {
    client: reqwest::Client,
    servers: Vec<Url>,
    name: Name,
    enrolment_token: Option<String>,
    enrolment_token_file: Option<PathBuf>,
    identity: Identity,
    deadlines: Deadlines,
}

/// What the server's streams lead to.
pub struct Services {
    pub sessions: Arc<Sessions>,
    pub status: HostStatus,
    /// They go to one server at a time.
    pub spools: tokio::sync::Mutex<Vec<PathBuf>>,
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
        let path = config.state_dir.join("identity.json");
        // Its sessions' limits must be enforced even if no server will know this host.
        let saved = records::load(&path).or_else(|error| {
            let aside = path.with_extension("damaged");
            tracing::error!("{error:#}. It is moved to {}", aside.display());
            std::fs::rename(&path, aside).map(|()| None)
        });
        let identity = match saved? {
            Some(identity) => identity,
            None => {
                let secret = hex::encode(rand::random::<[u8; 32]>());
                let identity = Identity { id: HostId::generate(), secret };
                records::save(&path, &identity)?;
                identity
            }
        };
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
        let mut pause = SHORTEST_PAUSE;
        let mut last_complaint = String::new();
        loop {
            match self.deadlines.within(15.0, "there was no answer", self.dial(server)).await {
                Ok(connection) => {
                    tracing::info!("connected to {server}");
                    let ended = self.serve(connection, services.clone()).await;
                    tracing::warn!("the link to {server} ended: {ended:?}");
                    pause = SHORTEST_PAUSE;
                    last_complaint = String::new();
                }
                Err(error) if format!("{error:#}") != last_complaint => {
                    last_complaint = format!("{error:#}");
                    tracing::warn!("cannot connect to {server}: {last_complaint}");
                }
                Err(_) => {}
            }
            // Jitter keeps a fleet from coming back all at once.
            sleep(pause.mul_f64(rand::random_range(0.5..1.0))).await;
            pause = LONGEST_PAUSE.min(pause * 2);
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
        let from_file = || {
            paddock_text::encoding::decode(
                &std::fs::read(self.enrolment_token_file.as_ref()?).ok()?,
            )
        };
        let token = self.enrolment_token.clone().or_else(from_file).context(
            "the server does not know this host. Set `enrolment_token` from `paddock host token`",
        )?;
        let Identity { id, secret } = &self.identity;
        let body = EnrolHost { id: *id, name: self.name.clone(), secret: secret.clone() };
        let request = self.client.post(server.join("/v1/hosts")?).bearer_auth(token.trim());
        accepted(request.json(&body).send().await?).await.context("cannot enrol").map(drop)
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

impl Services {
    async fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<Empty<Bytes>>, Infallible> {
        let text = |name| request.headers().get(name).and_then(|value| value.to_str().ok());
        let stream =
            text(host_link::STREAM_HEADER).and_then(|json| serde_json::from_str(json).ok());
        let span = trace::continue_in(
            info_span!("stream", ?stream, trace_id = NoValue),
            text(paddock_protocol::TRACE_HEADER),
        );
        let mut response = Response::default();
        *response.status_mut() = self.open(stream, request).instrument(span).await;
        Ok(response)
    }

    async fn open(
        self: Arc<Self>,
        stream: Option<Stream>,
        request: Request<Incoming>,
    ) -> StatusCode {
        match stream {
            None => return StatusCode::NOT_IMPLEMENTED,
            Some(Stream::Control) => {
                on_upgrade(request, async move |server| self.control(server).await)
            }
            Some(Stream::Events) => {
                on_upgrade(request, async move |server| {
                    let mut server = messages(server);
                    let spools = tokio::select! { spools = self.spools.lock() => spools, _ = server.next() => return Ok(()), };
                    shipper::ship(&spools, server).await
                });
            }
            Some(Stream::Usage(session)) => on_upgrade(request, async move |server| {
                Ok(messages::<_, (), _>(server).send(self.sessions.usage(session)).await?)
            }),
            Some(Stream::Intent(session)) => {
                let Some(intent) = self.sessions.intent(session) else {
                    return StatusCode::NOT_FOUND;
                };
                on_upgrade(request, async move |server| {
                    Ok(messages::<_, (), _>(server).send(intent).await?)
                });
            }
            Some(Stream::Export(id)) => on_upgrade(request, async move |server| {
                transfer::export(self.sessions.host.snapshots.named(id), server).await
            }),
            Some(Stream::Import { snapshot, sha256 }) => on_upgrade(request, async move |server| {
                transfer::import(&self.sessions.host.snapshots, snapshot, sha256, server).await
            }),
            Some(Stream::RemoveSnapshot(id)) => {
                let Host { snapshots, templates, .. } = &*self.sessions.host;
                return status_of(
                    templates.forget(id).await.and(snapshots.remove(&snapshots.named(id)).await),
                );
            }
            Some(Stream::RemoveVolume(id)) => {
                return status_of(self.sessions.host.volumes.remove(id).await);
            }
            Some(Stream::Guest(session)) => {
                let Some((guest, visit)) = self.sessions.visit(session) else {
                    return StatusCode::NOT_FOUND;
                };
                let mut resets = guest.resets();
                let Ok(mut guest) = guest.connect().await else { return StatusCode::BAD_GATEWAY };
                on_upgrade(request, async move |mut server| {
                    // Guest connections break as a matter of course, and both ends resume.
                    tokio::select! {
                        _ = copy_bidirectional_with_sizes(&mut server, &mut guest, 1 << 16, 1 << 16) => {}
                        _ = resets.changed() => {}
                    }
                    drop(visit);
                    Ok(())
                });
            }
        }
        StatusCode::OK
    }

    fn status(&self) -> HostStatus {
        HostStatus { built_ins: self.sessions.host.templates.ready(), ..self.status.clone() }
    }

    async fn control(&self, server: TokioIo<Upgraded>) -> Result<()> {
        let (mut reports, mut intents) = messages::<_, ToHost, FromHost>(server).split();
        let obey = async {
            while let Some(message) = intents.next().await {
                match message? {
                    Ok(ToHost::Authority(authority)) => {
                        self.sessions.host.egress.set_authority(authority)
                    }
                    Ok(ToHost::Desired(desired)) => self.sessions.apply(*desired),
                    Err(message) => match message.as_intent(|id| self.sessions.intent(id)) {
                        Some(faulty) => self.sessions.apply(faulty),
                        // The parser's complaint could quote the CA's key.
                        None => {
                            tracing::error!("cannot read a server's message. Upgrade this host")
                        }
                    },
                }
            }
            Ok(())
        };
        let report = async {
            let mut heartbeat = tokio::time::interval(HEARTBEAT);
            let mut sent = 0;
            loop {
                tokio::select! {
                    biased;
                    _ = heartbeat.tick() => reports.send(FromHost::Status(self.status())).await?,
                    newer = self.sessions.host.reports.after(sent) => for report in newer {
                        sent = report.seq;
                        reports.send(FromHost::Report(report)).await?;
                    },
                }
            }
        };
        tokio::select! {
            result = obey => result,
            result = report => result,
        }
    }
}

fn status_of(outcome: Result<()>) -> StatusCode {
    let Err(error) = outcome else { return StatusCode::OK };
    tracing::error!("{error:#}");
    StatusCode::INTERNAL_SERVER_ERROR
}

fn on_upgrade<F: Future<Output = Result<()>> + Send>(
    request: Request<Incoming>,
    serve: impl FnOnce(TokioIo<Upgraded>) -> F + Send + 'static,
) {
    let task = async move {
        let served = async move { serve(TokioIo::new(hyper::upgrade::on(request).await?)).await };
        if let Err(error) = served.await {
            tracing::warn!("a stream from the server ended: {error:#}");
        }
    };
    tokio::spawn(task.in_current_span());
}
