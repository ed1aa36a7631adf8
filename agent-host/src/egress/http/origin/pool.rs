//! One session's TLS connections. Sessions share no connection, so no session can delay or poison
//! another's.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use http::{HeaderMap, HeaderValue, Request, Response, Version, header};
use hyper::body::{Body, Incoming};
use paddock_protocol::policy::Destination;
use tokio::{
    sync::Mutex as AsyncMutex,
    time::{Instant, sleep, timeout},
};

use super::sender::{Failure, Origin};
use crate::{
    egress::{
        connection::Connection,
        error::ProxyError,
        http::{body::ProxyBody, in_flight::InFlight},
        memory,
        rules::Rules,
        upstream::Dialled,
    },
    lock,
};

const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
const IDLE_PER_DESTINATION: usize = 32;
/// Past this many destinations, a connection is closed as soon as it has served.
const POOLED_DESTINATIONS: usize = 64;
/// How long a request waits for another request's dial, which may bring a connection that both can
/// use.
const SHARED_DIAL_TIMEOUT: Duration = Duration::from_secs(2);

type Key = (Destination, u16);

#[derive(Default)]
pub struct Pool(Mutex<HashMap<Key, Server>>);

#[derive(Default)]
struct Server {
    idle: Vec<Origin>,
    /// The server's connections cannot be shared, so no dial waits for another.
    is_http1: bool,
    dialling: Arc<AsyncMutex<()>>,
}

/// What one connection of the guest can use without going to the pool.
#[derive(Default)]
pub struct AtHand {
    /// A connection that was dialled before the guest had spoken.
    pub(super) unused: Option<Dialled>,
    /// The HTTP/1 connection of the last request, which is usually ready just in time for the next.
    pub(super) last: Option<Loan>,
}

/// A connection that goes back to the pool on drop, once its response has ended.
pub(super) struct Loan {
    pool: Arc<Pool>,
    key: Key,
    origin: Option<Origin>,
}

impl Drop for Loan {
    fn drop(&mut self) {
        let Some(mut origin) = self.origin.take().filter(|it| is_fresh(it) || !it.is_ready())
        else {
            return;
        };
        let pool = self.pool.clone();
        let key = self.key.clone();
        memory::spawn(async move {
            if origin.wait_until_ready().await {
                pool.keep(key, origin);
            }
        });
    }
}

fn is_fresh(origin: &Origin) -> bool {
    origin.last_used.is_some_and(|at| at.elapsed() < IDLE_TIMEOUT)
}

fn is_usable(origin: &Origin, connection: &Connection, rules: &Rules) -> bool {
    origin.is_ready() && rules.check_addresses(&origin.addresses, connection.port).is_ok()
}

impl Pool {
    pub async fn keep_closing_idle(self: Arc<Self>) {
        loop {
            sleep(IDLE_TIMEOUT / 3).await;
            lock(&self.0).retain(|_, server| {
                server.idle.retain(is_fresh);
                !server.idle.is_empty()
            });
        }
    }

    pub(super) async fn send(
        self: &Arc<Self>,
        connection: &Connection,
        in_flight: &InFlight,
        at_hand: &Mutex<AtHand>,
        mut request: Request<ProxyBody>,
    ) -> Result<Response<Incoming>, ProxyError> {
        let is_upgrade = request.headers().contains_key(header::UPGRADE);
        *request.version_mut() = Version::HTTP_11;
        join_cookies(request.headers_mut());
        remove_hop_headers(request.headers_mut(), is_upgrade);
        let mut response = if is_upgrade {
            let unused = lock(at_hand).unused.take();
            let mut origin = Origin::over_tls(connection, unused, &[b"http/1.1"]).await?;
            origin.send(connection, in_flight, request).await.map_err(|failure| failure.error)?
        } else {
            self.send_pooled(connection, in_flight, at_hand, request).await?
        };
        *response.version_mut() = Version::HTTP_11;
        let has_upgraded = response.status().is_informational();
        remove_hop_headers(response.headers_mut(), has_upgraded);
        Ok(response)
    }

    /// Retries once if a server closes an idle connection just as a request sets out. The guest's
    /// own client would retry on a new connection, but cannot know that the old connection was
    /// idle.
    async fn send_pooled(
        self: &Arc<Self>,
        connection: &Connection,
        in_flight: &InFlight,
        at_hand: &Mutex<AtHand>,
        request: Request<ProxyBody>,
    ) -> Result<Response<Incoming>, ProxyError> {
        let AtHand { unused, last } = std::mem::take(&mut *lock(at_hand));
        let can_serve = |origin: &mut Origin| {
            is_fresh(origin) && is_usable(origin, connection, &connection.session.rules())
        };
        let mut origin = match last.and_then(|mut loan| loan.origin.take_if(can_serve)) {
            Some(origin) => origin,
            None => self.check_out(connection, unused).await?,
        };
        let (head, body) = request.into_parts();
        let spare_head = origin.last_used.map(|_| head.clone());
        let spare_body = (head.method.is_idempotent() && body.is_end_stream()).then(Box::default);
        let response =
            match origin.send(connection, in_flight, Request::from_parts(head, body)).await {
                Ok(response) => response,
                Err(Failure { error, unsent }) => {
                    let (head, body) = spare_head.zip(unsent.or(spare_body)).ok_or(error)?;
                    origin = self.dial(connection, None).await?;
                    let sent =
                        origin.send(connection, in_flight, Request::from_parts(head, *body)).await;
                    sent.map_err(|failure| failure.error)?
                }
            };
        if origin.share().is_none() {
            origin.last_used = Some(Instant::now());
            lock(at_hand).last =
                Some(Loan { pool: self.clone(), key: key_of(connection), origin: Some(origin) });
        }
        Ok(response)
    }

    async fn check_out(
        &self,
        connection: &Connection,
        unused: Option<Dialled>,
    ) -> Result<Origin, ProxyError> {
        if connection.dialled.get().is_none() {
            self.follow_moved_name(connection).await;
        }
        if let Some(origin) = self.take_idle(connection) {
            return Ok(origin);
        }
        let dialling = || {
            self.with(key_of(connection), |server| {
                (!server.is_http1).then(|| server.dialling.clone())
            })
            .flatten()
        };
        let mut _dial_lock = None;
        if let Some(dial_lock) = dialling() {
            let locked = timeout(SHARED_DIAL_TIMEOUT, dial_lock.lock_owned()).await;
            if let Some(origin) = self.take_idle(connection) {
                return Ok(origin);
            }
            _dial_lock = locked.ok().filter(|_| dialling().is_some());
        }
        self.dial(connection, unused).await
    }

    /// A guest's new connection goes where the name leads now, however busy an older connection is.
    async fn follow_moved_name(&self, connection: &Connection) {
        if self.with(key_of(connection), |server| server.idle.is_empty()) != Some(false) {
            return;
        }
        let upstream = &connection.session.upstream;
        if let Some(present) = upstream.addresses_of(&connection.destination).await {
            let is_current =
                |origin: &Origin| origin.addresses.iter().any(|address| present.contains(address));
            self.with(key_of(connection), |server| server.idle.retain(is_current));
        }
    }

    async fn dial(
        &self,
        connection: &Connection,
        unused: Option<Dialled>,
    ) -> Result<Origin, ProxyError> {
        let origin = Origin::over_tls(connection, unused, &[b"h2", b"http/1.1"]).await?;
        match origin.share() {
            Some(shared) => self.keep(key_of(connection), shared),
            None => _ = self.with(key_of(connection), |server| server.is_http1 = true),
        }
        Ok(origin)
    }

    fn take_idle(&self, connection: &Connection) -> Option<Origin> {
        let rules = connection.session.rules();
        let mut servers = lock(&self.0);
        let idle = &mut servers.get_mut(&key_of(connection))?.idle;
        idle.retain(|origin| is_usable(origin, connection, &rules));
        let mut origin = idle.pop()?;
        origin.last_used = Some(Instant::now());
        idle.extend(origin.share());
        Some(origin)
    }

    fn keep(&self, key: Key, mut origin: Origin) {
        self.with(key, |server| {
            if server.idle.len() < IDLE_PER_DESTINATION {
                origin.last_used = Some(Instant::now());
                server.idle.push(origin);
            }
        });
    }

    fn with<T>(&self, key: Key, act: impl FnOnce(&mut Server) -> T) -> Option<T> {
        let mut servers = lock(&self.0);
        let has_room = servers.len() < POOLED_DESTINATIONS || servers.contains_key(&key);
        has_room.then(|| act(servers.entry(key).or_default()))
    }
}

fn key_of(connection: &Connection) -> Key {
    (connection.destination.clone(), connection.port)
}

fn remove_hop_headers(headers: &mut HeaderMap, is_upgrade: bool) {
    // `Alt-Svc` would send the client to HTTP/3, which cannot leave.
    for name in ["connection", "keep-alive", "proxy-connection", "alt-svc"] {
        headers.remove(name);
    }
    if is_upgrade {
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    } else {
        headers.remove(header::UPGRADE);
    }
}

/// HTTP/2 sends each cookie as a header of its own, and HTTP/1 allows only one.
fn join_cookies(headers: &mut HeaderMap) {
    let cookies: Vec<&[u8]> =
        headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if cookies.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&cookies.join(&b"; "[..]))
    {
        headers.insert(header::COOKIE, joined);
    }
}
