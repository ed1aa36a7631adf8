//! The streams that a server opens on a link. Each has its own task.

use std::{convert::Infallible, path::PathBuf, sync::Arc};

use anyhow::Result;
use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use http::{Request, Response, StatusCode};
use http_body_util::Empty;
use hyper::{body::Incoming, upgrade::Upgraded};
use hyper_util::rt::TokioIo;
use paddock_protocol::{
    SessionId,
    host_link::{self, HostStatus, Stream, messages},
};
use paddock_telemetry::trace;
use serde::Serialize;
use tokio::{
    io::copy_bidirectional_with_sizes,
    sync::{Mutex, Notify},
};
use tracing::{Instrument, field, info_span};

use super::{control, transfer};
use crate::{platform::threads, sessions::Sessions, spool::shipper};

const COPY_BUFFER_BYTES: usize = 64 << 10;

/// What a server's streams lead to.
pub struct Services {
    pub sessions: Arc<Sessions>,
    pub status: HostStatus,
    /// The spools' folders. The lock has them shipped to one server at a time.
    pub spools: Mutex<Vec<PathBuf>>,
    /// Wakes the shipper when a server wants to know up to when it has every event.
    pub marks_wanted: Notify,
}

impl Services {
    pub(super) async fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<Empty<Bytes>>, Infallible> {
        let header = |name| request.headers().get(name).and_then(|value| value.to_str().ok());
        let stream =
            header(host_link::STREAM_HEADER).and_then(|json| serde_json::from_str(json).ok());
        let span = info_span!("stream", ?stream, trace_id = field::Empty);
        let span = trace::continue_in(span, header(paddock_protocol::TRACE_HEADER));
        let mut response = Response::default();
        *response.status_mut() = match stream {
            Some(stream) => self.open(stream, request).instrument(span).await,
            None => StatusCode::NOT_IMPLEMENTED,
        };
        Ok(response)
    }

    async fn open(self: Arc<Self>, stream: Stream, request: Request<Incoming>) -> StatusCode {
        let host = self.sessions.host.clone();
        match stream {
            Stream::Control => upgrade(request, async move |server| {
                control::run(&self.sessions, &self.status, server).await
            }),
            Stream::Events => {
                upgrade(request, async move |server| threads::run(self.ship_events(server)).await?)
            }
            Stream::Marks => {
                self.marks_wanted.notify_one();
                StatusCode::OK
            }
            Stream::Guest(session) => self.connect_guest(session, request).await,
            Stream::Usage(session) => reply(request, self.sessions.usage(session)),
            Stream::Intent(session) => match self.sessions.intent(session) {
                Some(intent) => reply(request, intent),
                None => StatusCode::NOT_FOUND,
            },
            Stream::Inventory => {
                match threads::run(async move { host.store.inventory() }).await.flatten() {
                    Ok(inventory) => reply(request, inventory),
                    Err(error) => status_of(Err(error)),
                }
            }
            Stream::Export(id) => upgrade(request, async move |server| {
                transfer::export(host.snapshots.named(id), server).await
            }),
            Stream::Import { snapshot, sha256 } => upgrade(request, async move |server| {
                let import = async move { transfer::import(&host, snapshot, sha256, server).await };
                threads::run(import).await?
            }),
            Stream::RemoveSnapshot(id) => {
                let remove = async move {
                    let forgotten = host.templates.forget(id).await;
                    forgotten.and(host.snapshots.remove(&host.snapshots.named(id)).await)
                };
                status_of(threads::run(remove).await.flatten())
            }
            Stream::RemoveVolume(id) => status_of(host.volumes.remove(id).await),
        }
    }

    async fn ship_events(self: Arc<Self>, server: TokioIo<Upgraded>) -> Result<()> {
        let mut server = messages(server);
        let spools = tokio::select! {
            spools = self.spools.lock() => spools,
            _ = server.next() => return Ok(()),
        };
        shipper::ship(&spools, &self.marks_wanted, server).await
    }

    async fn connect_guest(&self, session: SessionId, request: Request<Incoming>) -> StatusCode {
        let Some((guest, in_use)) = self.sessions.guest(session) else {
            return StatusCode::NOT_FOUND;
        };
        let mut resets = guest.resets();
        let Ok(mut guest) = guest.connect().await else { return StatusCode::BAD_GATEWAY };
        upgrade(request, async move |mut server| {
            let copy = copy_bidirectional_with_sizes(
                &mut server,
                &mut guest,
                COPY_BUFFER_BYTES,
                COPY_BUFFER_BYTES,
            );
            // Guest connections break as a matter of course, and both ends resume.
            tokio::select! {
                _ = copy => {}
                _ = resets.changed() => {}
            }
            drop(in_use);
            Ok(())
        })
    }
}

/// Accepts the stream, and sends one message.
fn reply(
    request: Request<Incoming>,
    message: impl Serialize + Send + Sync + 'static,
) -> StatusCode {
    upgrade(request, async move |server| Ok(messages::<_, (), _>(server).send(message).await?))
}

/// Accepts the stream, and hands it to `serve` in a new task.
fn upgrade<F: Future<Output = Result<()>> + Send>(
    request: Request<Incoming>,
    serve: impl FnOnce(TokioIo<Upgraded>) -> F + Send + 'static,
) -> StatusCode {
    let task = async move {
        let served = async move { serve(TokioIo::new(hyper::upgrade::on(request).await?)).await };
        if let Err(error) = served.await {
            tracing::warn!("a stream from the server ended: {error:#}");
        }
    };
    tokio::spawn(task.in_current_span());
    StatusCode::OK
}

fn status_of(outcome: Result<()>) -> StatusCode {
    let Err(error) = outcome else { return StatusCode::OK };
    tracing::error!("{error:#}");
    StatusCode::INTERNAL_SERVER_ERROR
}
