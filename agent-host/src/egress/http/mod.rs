//! HTTP from a guest, plain or intercepted. Every request on a connection is read, because each names
//! its own host, and each is decided by the rules of that moment.
//!
//! [`exchange`] takes one request from its head to its event, and reads top to bottom.

mod body;
mod credentials;
mod exchange;
pub mod git;
mod models;
mod origin;

mod refusal;
mod scrub;
mod sigv4;

use std::{
    sync::{Arc, Mutex, OnceLock, Weak},
    time::Duration,
};

use futures_util::FutureExt;
use hyper::{
    server::conn::{http1, http2},
    service::service_fn,
    upgrade::OnUpgrade,
};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
pub(super) use origin::Transport;
use tokio::sync::Semaphore;

use self::{exchange::Flight, origin::Pool, scrub::Scrubber};
use super::{proxy::Connection, rules::Rules, sockets::Duplex, stop::Stop, upstream::Upstream};
use crate::lock;

const MAX_HEAD_BYTES: usize = 128 * 1024;
/// For the head of a request, which also ends idle connections.
const HEAD_LIMIT: Duration = Duration::from_secs(120);
/// Of one session at once. With the windows below, this bounds the memory that it can take.
const MAX_REQUESTS: usize = 512;
const STREAM_WINDOW: u32 = 256 * 1024;
const STREAMS_PER_CONNECTION: u32 = 128;

/// What one session's connections share.
pub(super) struct Shared {
    pool: Pool,
    requests: Arc<Semaphore>,
    /// For bodies that must be held whole, in KiB.
    buffers: Arc<Semaphore>,
    model_calls: Arc<Semaphore>,
}

impl Shared {
    pub fn new(upstream: &Arc<Upstream>) -> Self {
        Self {
            pool: Pool::new(upstream),
            requests: Arc::new(Semaphore::new(MAX_REQUESTS)),
            buffers: Arc::new(Semaphore::new(64 * 1024)),
            model_calls: Arc::new(Semaphore::new(models::MAX_CALLS)),
        }
    }
}

/// Whether these bytes start an HTTP/1 request, or `None` if it is too early to say.
pub(super) fn starts_request(bytes: &[u8]) -> Option<bool> {
    if bytes.len() > MAX_HEAD_BYTES {
        return Some(true);
    }
    let bytes = bytes.trim_ascii_start();
    let line_end = bytes.iter().position(|byte| *byte == b'\n');
    let line = &bytes[..line_end.unwrap_or(bytes.len())];
    match line_end {
        Some(_) => Some(line.windows(8).any(|word| word == b" HTTP/1.")),
        // Binary protocols send no line feed, and wait for an answer.
        None if line.iter().any(|byte| byte.is_ascii_control() && *byte != b'\r') => Some(false),
        None if line.first().is_some_and(|byte| !byte.is_ascii_uppercase()) => Some(false),
        None => None,
    }
}

struct Relay {
    connection: Arc<Connection>,
    transport: Transport,
    flights: Mutex<Vec<Weak<Flight>>>,
    upgrade: Mutex<Option<Upgrade>>,
    /// Why the connection as a whole went wrong, for its own event.
    stop: OnceLock<Stop>,
}

struct Upgrade {
    guest: OnUpgrade,
    origin: OnUpgrade,
    scrubber: Option<Scrubber>,
    _flight: Arc<Flight>,
}

pub(super) async fn serve(
    connection: &Arc<Connection>,
    guest: impl Duplex,
    transport: Transport,
) -> Result<(), Stop> {
    let relay = Relay::new(connection, transport);
    let service = service_fn(|request| exchange::answer(relay.clone(), request).never_error());
    let converse = async {
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_LIMIT)
            .max_buf_size(MAX_HEAD_BYTES)
            .preserve_header_case(true)
            .auto_date_header(false)
            .half_close(true)
            .serve_connection(TokioIo::new(guest), service)
            .with_upgrades()
            .await?;
        let Some(Upgrade { guest, origin, scrubber, _flight }) = lock(&relay.upgrade).take() else {
            return Ok(());
        };
        let (guest, origin) = tokio::try_join!(guest, origin)?;
        body::carry_websocket(TokioIo::new(guest), TokioIo::new(origin), scrubber).await;
        Ok(())
    };
    relay.watch_over(converse).await
}

pub(super) async fn serve_h2(
    connection: &Arc<Connection>,
    guest: impl Duplex,
    transport: Transport,
) -> Result<(), Stop> {
    let relay = Relay::new(connection, transport);
    let service = service_fn(|request| exchange::answer(relay.clone(), request).never_error());
    let converse = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .keep_alive_interval(HEAD_LIMIT)
        .keep_alive_timeout(HEAD_LIMIT)
        .auto_date_header(false)
        .max_header_list_size(MAX_HEAD_BYTES as u32)
        .max_concurrent_streams(STREAMS_PER_CONNECTION)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(STREAMS_PER_CONNECTION * STREAM_WINDOW)
        .max_send_buf_size(STREAM_WINDOW as usize)
        .serve_connection(TokioIo::new(guest), service);
    relay.watch_over(converse).await
}

impl Relay {
    fn new(connection: &Arc<Connection>, transport: Transport) -> Arc<Self> {
        let (flights, upgrade, stop) = Default::default();
        Arc::new(Self { connection: connection.clone(), transport, flights, upgrade, stop })
    }

    /// A change of policy cuts the connection only if a request that it withdraws is under way. An
    /// idle one stays, so that its next request can be told why it is refused.
    async fn watch_over(
        &self,
        converse: impl Future<Output = hyper::Result<()>>,
    ) -> Result<(), Stop> {
        let began_under = Arc::downgrade(&self.connection.session.rules());
        let is_over = |rules: &Rules| match self.transport {
            // The client must connect again to profit from whatever has changed.
            Transport::Refusing(_) => !std::ptr::eq(rules, began_under.as_ptr()),
            _ => lock(&self.flights)
                .iter()
                .filter_map(Weak::upgrade)
                .any(|flight| flight.is_withdrawn(rules)),
        };
        let served = tokio::select! {
            biased;
            stop = self.connection.withdrawn(is_over) => return Err(stop),
            served = converse => served,
        };
        match (self.stop.get(), served) {
            (Some(stop), _) => Err(stop.clone()),
            (None, Err(error)) if error.is_parse() => {
                Err(Stop::Refused("the HTTP request is malformed".into()))
            }
            (None, _) => Ok(()),
        }
    }
}
