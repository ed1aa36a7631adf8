//! What the requests of one connection, and of one session, share.

use std::sync::{
    Arc, Mutex, OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use hyper::upgrade::OnUpgrade;
use tokio::sync::{Semaphore, watch};

use super::{
    in_flight::{InFlight, InFlightRequests},
    lfs_links::Links,
    limits::{BUFFER_KIB, MAX_REQUESTS},
    mcp_endpoints::Endpoints,
    models::Meter,
    origin::{Pool, Transport},
    secrets::{issued::Issued, redactor::RedactorCache, scrub::Scrubber},
};
use crate::egress::{connection::Connection, error::ProxyError, rules::Rules, session::Session};

/// What the requests of one session share.
pub struct SessionState {
    pub(super) pool: Arc<Pool>,
    pub(super) issued: Issued,
    pub(super) lfs_links: Links,
    pub(super) mcp_endpoints: Arc<Endpoints>,
    pub(super) redactors: Arc<RedactorCache>,
    pub(super) requests: Arc<Semaphore>,
    /// The room for bodies that must be held whole, in KiB.
    pub(super) buffers: Arc<Semaphore>,
    pub(super) meter: Meter,
}

impl SessionState {
    pub async fn until_between_calls(&self) {
        self.meter.until_idle().await;
    }

    pub fn new(session: &Session) -> Arc<Self> {
        let pool = Arc::<Pool>::default();
        session.spawn(pool.clone().keep_closing_idle());
        let redactors = Arc::<RedactorCache>::default();
        session.spawn(clear_at_each_change(redactors.clone(), session.rules.subscribe()));
        Arc::new(Self {
            pool,
            redactors,
            issued: Issued::default(),
            lfs_links: Links::default(),
            mcp_endpoints: Arc::default(),
            requests: Arc::new(Semaphore::new(MAX_REQUESTS)),
            buffers: Arc::new(Semaphore::new(BUFFER_KIB)),
            meter: Meter::default(),
        })
    }
}

/// Keeps a revoked secret's value from staying in memory.
async fn clear_at_each_change(
    redactors: Arc<RedactorCache>,
    mut rules: watch::Receiver<Arc<Rules>>,
) {
    while rules.changed().await.is_ok() {
        redactors.clear();
    }
}

/// What the requests of one connection share.
pub struct Relay {
    pub shared: Arc<SessionState>,
    pub connection: Arc<Connection>,
    pub transport: Transport,
    pub requests: InFlightRequests,
    pub upgrade: Mutex<Option<Upgrade>>,
    /// Why the connection as a whole went wrong, for its own event.
    pub error: OnceLock<ProxyError>,
    /// A response broke off, which only a reset can tell a client of HTTP/1.
    pub is_cut_short: AtomicBool,
}

pub struct Upgrade {
    pub guest: OnUpgrade,
    pub origin: OnUpgrade,
    pub scrubber: Option<Scrubber>,
    pub in_flight: Arc<InFlight>,
}

/// How a connection ended.
pub struct Outcome {
    pub error: Option<ProxyError>,
    pub is_cut_short: bool,
}

impl Relay {
    pub fn new(
        shared: &Arc<SessionState>,
        connection: &Arc<Connection>,
        transport: Transport,
    ) -> Arc<Self> {
        Arc::new(Self {
            shared: shared.clone(),
            connection: connection.clone(),
            transport,
            requests: InFlightRequests::default(),
            upgrade: Mutex::default(),
            error: OnceLock::new(),
            is_cut_short: AtomicBool::new(false),
        })
    }

    /// Notes why the connection went wrong. Only the first error is kept.
    pub fn note(&self, error: &ProxyError) {
        let _ = self.error.set(error.clone());
    }

    /// A change of policy cuts the connection only if a request that is no longer allowed is under
    /// way. An idle connection stays, so that its next request can be told why it is refused.
    pub async fn supervise(&self, serving: impl Future<Output = ()>) -> Outcome {
        let began_under = Arc::downgrade(&self.connection.session.rules());
        let is_over = |rules: &Rules| match self.transport {
            // The client must connect again to profit from whatever has changed.
            Transport::Refusing(_) => !std::ptr::eq(rules, began_under.as_ptr()),
            Transport::Plain(_) | Transport::Tls(_) => self.requests.any_withdrawn(rules),
        };
        tokio::select! {
            biased;
            error = self.connection.withdrawn(is_over) => Outcome { error: Some(error), is_cut_short: true },
            () = serving => {
                Outcome { error: self.error.get().cloned(), is_cut_short: self.is_cut_short.load(Relaxed) }
            }
        }
    }
}
