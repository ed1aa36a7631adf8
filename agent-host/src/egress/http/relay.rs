//! What the requests of one connection, and of one session, share.

use std::sync::{
    Arc, Mutex, OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use hyper::upgrade::OnUpgrade;
use tokio::sync::{Semaphore, watch};

use super::{
    in_flight::{Flight, Flights},
    limits::{BUFFER_KIB, MAX_METERED_CALLS, MAX_REQUESTS},
    origin::{Pool, Transport},
    secrets::{issued::Issued, redactor::RedactorCache, scrub::Scrubber},
};
use crate::egress::{connection::Connection, error::Stop, rules::Rules, session::Session};

/// One session's.
pub struct Shared {
    pub(super) pool: Arc<Pool>,
    pub(super) issued: Issued,
    pub(super) redactors: Arc<RedactorCache>,
    pub(super) requests: Arc<Semaphore>,
    /// For bodies that must be held whole, in KiB.
    pub(super) buffers: Arc<Semaphore>,
    pub(super) metered_calls: Arc<Semaphore>,
}

impl Shared {
    pub fn new(session: &Session) -> Arc<Self> {
        let pool = Arc::<Pool>::default();
        session.spawn(pool.clone().keep_closing_idle());
        let redactors = Arc::<RedactorCache>::default();
        session.spawn(clear_at_each_change(redactors.clone(), session.rules.subscribe()));
        Arc::new(Self {
            pool,
            redactors,
            issued: Issued::default(),
            requests: Arc::new(Semaphore::new(MAX_REQUESTS)),
            buffers: Arc::new(Semaphore::new(BUFFER_KIB)),
            metered_calls: Arc::new(Semaphore::new(MAX_METERED_CALLS)),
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

/// One connection's.
pub struct Relay {
    pub shared: Arc<Shared>,
    pub connection: Arc<Connection>,
    pub transport: Transport,
    pub flights: Flights,
    pub upgrade: Mutex<Option<Upgrade>>,
    /// Why the connection as a whole went wrong, for its own event.
    pub stop: OnceLock<Stop>,
    /// An answer broke off, which only a reset can tell a client of HTTP/1.
    pub is_cut_short: AtomicBool,
}

pub struct Upgrade {
    pub guest: OnUpgrade,
    pub origin: OnUpgrade,
    pub scrubber: Option<Scrubber>,
    pub flight: Arc<Flight>,
}

/// How a connection ended.
pub struct Outcome {
    pub stop: Option<Stop>,
    pub is_cut_short: bool,
}

impl Relay {
    pub fn new(
        shared: &Arc<Shared>,
        connection: &Arc<Connection>,
        transport: Transport,
    ) -> Arc<Self> {
        Arc::new(Self {
            shared: shared.clone(),
            connection: connection.clone(),
            transport,
            flights: Flights::default(),
            upgrade: Mutex::default(),
            stop: OnceLock::new(),
            is_cut_short: AtomicBool::new(false),
        })
    }

    /// The first cause stands.
    pub fn note(&self, stop: &Stop) {
        let _ = self.stop.set(stop.clone());
    }

    /// A change of policy cuts the connection only if a request that it withdraws is under way. An
    /// idle one stays, so that its next request can be told why it is refused.
    pub async fn watch_over(&self, converse: impl Future<Output = ()>) -> Outcome {
        let began_under = Arc::downgrade(&self.connection.session.rules());
        let is_over = |rules: &Rules| match self.transport {
            // The client must connect again to profit from whatever has changed.
            Transport::Refusing(_) => !std::ptr::eq(rules, began_under.as_ptr()),
            Transport::Plain(_) | Transport::Tls(_) => self.flights.any_withdrawn(rules),
        };
        tokio::select! {
            biased;
            stop = self.connection.withdrawn(is_over) => Outcome { stop: Some(stop), is_cut_short: true },
            () = converse => {
                Outcome { stop: self.stop.get().cloned(), is_cut_short: self.is_cut_short.load(Relaxed) }
            }
        }
    }
}
