//! One session's TLS connections. Sessions share none, so none can delay or poison another's.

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
        error::Stop,
        http::{body::Flow, in_flight::Flight},
        upstream::Dialled,
    },
    lock,
};

const IDLE_LIMIT: Duration = Duration::from_secs(30);
const IDLE_PER_DESTINATION: usize = 32;
/// Past this many, a connection is closed as soon as it has served.
const POOLED_DESTINATIONS: usize = 64;
/// For another request's dial, which may bring a connection that both can use.
const SHARED_DIAL_PATIENCE: Duration = Duration::from_secs(2);

type Key = (Destination, u16);

#[derive(Default)]
pub struct Pool(Mutex<HashMap<Key, Server>>);

#[derive(Default)]
struct Server {
    idle: Vec<Origin>,
    /// Its connections cannot be shared, so no dial waits for another.
    is_http1: bool,
    dialling: Arc<AsyncMutex<()>>,
}

impl Pool {
    pub async fn keep_closing_idle(self: Arc<Self>) {
        let is_fresh =
            |origin: &Origin| origin.last_used.is_some_and(|at| at.elapsed() < IDLE_LIMIT);
        loop {
            sleep(IDLE_LIMIT / 3).await;
            lock(&self.0).retain(|_, server| {
                server.idle.retain(is_fresh);
                !server.idle.is_empty()
            });
        }
    }

    pub(super) async fn send(
        self: &Arc<Self>,
        connection: &Connection,
        flight: &Flight,
        unused: Option<Dialled>,
        mut request: Request<Flow>,
    ) -> Result<Response<Incoming>, Stop> {
        let is_upgrade = request.headers().contains_key(header::UPGRADE);
        *request.version_mut() = Version::HTTP_11;
        join_cookies(request.headers_mut());
        remove_hop_headers(request.headers_mut(), is_upgrade);
        let mut response = if is_upgrade {
            let mut origin = Origin::over_tls(connection, unused, &[b"http/1.1"]).await?;
            origin.send(connection, flight, request).await.map_err(|failure| failure.stop)?
        } else {
            self.send_pooled(connection, flight, unused, request).await?
        };
        *response.version_mut() = Version::HTTP_11;
        let has_upgraded = response.status().is_informational();
        remove_hop_headers(response.headers_mut(), has_upgraded);
        Ok(response)
    }

    /// A server can close an idle connection just as a request sets out on it. The guest's own client
    /// would then try a new one, but cannot know that it should.
    async fn send_pooled(
        self: &Arc<Self>,
        connection: &Connection,
        flight: &Flight,
        unused: Option<Dialled>,
        request: Request<Flow>,
    ) -> Result<Response<Incoming>, Stop> {
        let mut origin = self.check_out(connection, unused).await?;
        let (head, body) = request.into_parts();
        let spare_head = origin.last_used.map(|_| head.clone());
        let spare_body = (head.method.is_idempotent() && body.is_end_stream()).then(Box::default);
        let response = match origin.send(connection, flight, Request::from_parts(head, body)).await
        {
            Ok(response) => response,
            Err(Failure { stop, unsent }) => {
                let (head, body) = spare_head.zip(unsent.or(spare_body)).ok_or(stop)?;
                origin = self.dial(connection, None).await?;
                let sent = origin.send(connection, flight, Request::from_parts(head, *body)).await;
                sent.map_err(|failure| failure.stop)?
            }
        };
        if origin.share().is_none() {
            let pool = self.clone();
            let key = key_of(connection);
            tokio::spawn(async move {
                if origin.becomes_free().await {
                    pool.keep(key, origin);
                }
            });
        }
        Ok(response)
    }

    async fn check_out(
        &self,
        connection: &Connection,
        unused: Option<Dialled>,
    ) -> Result<Origin, Stop> {
        if connection.dialled.get().is_none() {
            self.follow_moved_name(connection).await;
        }
        if let Some(origin) = self.take_idle(connection) {
            return Ok(origin);
        }
        let dialling = || {
            self.with(key_of(connection), |it| (!it.is_http1).then(|| it.dialling.clone()))
                .flatten()
        };
        let mut _turn = None;
        if let Some(turns) = dialling() {
            let turn = timeout(SHARED_DIAL_PATIENCE, turns.lock_owned()).await;
            if let Some(origin) = self.take_idle(connection) {
                return Ok(origin);
            }
            _turn = turn.ok().filter(|_| dialling().is_some());
        }
        self.dial(connection, unused).await
    }

    /// A guest's new connection goes where the name leads now, however busy an older one is.
    async fn follow_moved_name(&self, connection: &Connection) {
        if self.with(key_of(connection), |server| server.idle.is_empty()) != Some(false) {
            return;
        }
        let upstream = &connection.session.upstream;
        if let Some(present) = upstream.addresses_of(&connection.destination).await {
            let is_current =
                |origin: &Origin| origin.addresses.iter().any(|it| present.contains(it));
            self.with(key_of(connection), |server| server.idle.retain(is_current));
        }
    }

    async fn dial(&self, connection: &Connection, unused: Option<Dialled>) -> Result<Origin, Stop> {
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
        idle.retain(|origin| {
            !origin.is_closed() && rules.check_addresses(&origin.addresses, connection.port).is_ok()
        });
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
    if let (2.., Ok(joined)) = (cookies.len(), HeaderValue::from_bytes(&cookies.join(&b"; "[..]))) {
        headers.insert(header::COOKIE, joined);
    }
}
