//! One TCP connection from a guest, from its first byte to its entry in the audit trail.
//!
//! | The guest opens with | And then |
//! |---|---|
//! | HTTP | Each request is read |
//! | TLS, to a destination under `passthrough` | The bytes are carried |
//! | TLS, on the web's ports or to an HTTPS server | It is intercepted, and each request is read |
//! | Anything else | The bytes are carried, if the port is open to anything |

pub mod client_hello;
mod intercept;
mod slots;
mod sniff;
mod splice;

use std::{
    net::SocketAddr,
    os::fd::{AsFd, OwnedFd},
    pin::pin,
    sync::{Arc, OnceLock},
    time::Duration,
};

use chrono::Utc;
use paddock_protocol::{
    event::{Connect, Detail},
    policy::{Denial, Destination, MAX_CONNECTIONS},
};
use rustix::net::sockopt;
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    time::{sleep, timeout},
};

use self::{
    client_hello::{Offer, Protocols},
    intercept::Interceptor,
    slots::Places,
    sniff::{Guest, OPENING_LIMIT, Opening},
    splice::pass_through,
};
use super::{
    connection::Connection,
    error::Stop,
    http::{self, Transport},
    rules::Rules,
    session::Session,
    sockets::{accept, tune},
    upstream::Dialled,
};

/// A connection that lasts longer is recorded twice: now, and with its totals when it ends.
const RECORD_WITHIN: Duration = Duration::from_secs(2);
/// Off the web's ports, a guest that is silent for this long may be waiting for the server.
const SILENT_CLIENT: Duration = Duration::from_millis(200);
const GUEST_SOCKET_BYTES: usize = 192 * 1024;
/// The path to the guest is short, so probes are cheap, and they show a connection that it has dropped.
const GUEST_KEEPALIVE: Duration = Duration::from_secs(15);
/// A fatal TLS alert: access denied.
const TLS_REFUSAL: &[u8] = &[21, 3, 3, 0, 2, 2, 49];

/// What one session's connections share.
struct Proxy {
    session: Arc<Session>,
    places: Arc<Places>,
    interceptor: Interceptor,
    http: Arc<http::Shared>,
}

enum Ending {
    /// With any stop, which the guest has been told of in its own protocol.
    Close(Option<Stop>),
    /// A clean end would tell the guest that it has got everything.
    Reset(Option<Stop>),
}

impl From<http::Outcome> for Ending {
    fn from(http::Outcome { stop, is_cut_short }: http::Outcome) -> Self {
        if is_cut_short { Self::Reset(stop) } else { Self::Close(stop) }
    }
}

pub(super) async fn serve(session: Arc<Session>, listener: TcpListener) {
    let http = http::Shared::new(&session);
    let proxy = Arc::new(Proxy {
        session,
        places: Arc::default(),
        interceptor: Interceptor::default(),
        http,
    });
    loop {
        proxy.session.rate_limit.acquire(1).await;
        let guest = accept(&listener).await;
        let Ok(original) = sockopt::ip_original_dst(&guest) else { continue };
        tokio::spawn(proxy.clone().handle(guest, original.into()));
    }
}

impl Proxy {
    async fn handle(self: Arc<Self>, stream: TcpStream, original: SocketAddr) {
        let session = &self.session;
        let started = Utc::now();
        let record = |event| session.spool.record_at(session.id, started, Detail::Connect(event));
        let (connection, admission) = self.admit(original);
        let limit = session.rules().spec.policy.limits.connections.unwrap_or(MAX_CONNECTIONS);
        let Some(place) = self.places.take(limit).await else {
            let _ = stream.set_zero_linger();
            let stop = Stop::Refused(format!("the session already has {limit} connections"));
            return record(connection.stopped(&stop));
        };
        // The stream itself goes to whatever speaks the guest's protocol.
        let Ok(socket) = prepare(&stream) else { return };
        let guest = Guest { stream, first: Vec::new() };
        if let Err(stop) = admission {
            record(connection.stopped(&stop));
            let ending = session.ended.run_until_cancelled(self.explain(&connection, guest, stop));
            close(socket, ending.await.unwrap_or(Ending::Reset(None)));
            return;
        }

        let mut relay = pin!(async {
            let ending = tokio::select! {
                ending = self.relay(&connection, guest) => ending.unwrap_or_else(|stop| Ending::Reset(Some(stop))),
                () = place.until_abandoned(&socket, &connection.totals) => Ending::Reset(None),
                () = session.ended.cancelled() => Ending::Reset(None),
            };
            close(socket, ending)
        });
        let stop = match timeout(RECORD_WITHIN, &mut relay).await {
            Ok(stop) => {
                if stop.is_none() || connection.dialled.get().is_some() {
                    record(connection.event());
                }
                stop
            }
            Err(_) => {
                record(Connect { open: true, ..connection.event() });
                let stop = relay.await;
                session.record(Detail::Disconnect(connection.event()));
                stop
            }
        };
        if let Some(stop) = stop {
            session.record(Detail::Connect(connection.stopped(&stop)));
        }
    }

    fn admit(&self, original: SocketAddr) -> (Arc<Connection>, Result<(), Stop>) {
        let session = self.session.clone();
        let destination = session.destination(original.ip());
        let port = original.port();
        let decision = session.rules().spec.policy.decide(&destination, Some(port));
        let admission = match decision.clone().enforce() {
            Ok(_) if !session.spool.has_room() => Err(Stop::no_room_to_record()),
            Ok(_) => Ok(()),
            Err(denial) if session.rules().is_sealed() => {
                let reason =
                    "its run has ended, so the session has no egress and no secrets".to_owned();
                Err(Denial::Limited { reason, widening: denial.widening() }.into())
            }
            Err(denial) => Err(Stop::Denied(denial)),
        };
        let (verdict, rule) = decision.summary();
        let connection = Connection {
            session,
            destination,
            port,
            verdict,
            rule,
            dialled: OnceLock::new(),
            totals: Arc::default(),
        };
        (Arc::new(connection), admission)
    }

    async fn relay(&self, connection: &Arc<Connection>, mut guest: Guest) -> Result<Ending, Stop> {
        let (opening, upstream) = match self.open(connection, &mut guest).await {
            Err(stop) if stop.is_refusal() => {
                return Ok(self.explain(connection, guest, stop).await);
            }
            opened => opened?,
        };
        let is_open = |rules: &Rules| rules.is_open(&connection.destination, connection.port);
        match opening {
            Opening::Http => {
                let guest = guest.metered(connection);
                let transport = Transport::plain(upstream);
                Ok(http::serve_http1(&self.http, connection, guest, transport).await.into())
            }
            Opening::Tls(offer) => self.relay_tls(connection, guest, offer, upstream).await,
            Opening::Nothing if upstream.is_none() => Ok(Ending::Close(None)),
            // Asked only now, since the guest decides how long its opening takes.
            Opening::Other | Opening::Nothing => match upstream {
                Some(upstream) if is_open(&self.session.rules()) => {
                    carry(connection, guest, upstream, is_open).await
                }
                _ => Err(connection.only_http()),
            },
        }
    }

    /// Off the web's ports the server may speak first, as in SSH or MySQL, so it is dialled meanwhile.
    async fn open(
        &self,
        connection: &Connection,
        guest: &mut Guest,
    ) -> Result<(Opening, Option<Dialled>), Stop> {
        if connection.is_web() {
            let opening = timeout(OPENING_LIMIT, guest.read_opening()).await;
            return Ok((opening.unwrap_or(Opening::Nothing), None));
        }
        let expects_http = !self.session.rules().is_open(&connection.destination, connection.port);
        if expects_http && let Ok(opening) = timeout(SILENT_CLIENT, guest.read_opening()).await {
            return Ok((opening, None));
        }
        let upstream = connection.dial(false).await?;
        let opening = tokio::select! {
            opening = guest.read_opening() => opening,
            _ = upstream.stream.readable() => Opening::Other,
            () = sleep(OPENING_LIMIT), if expects_http => Opening::Other,
        };
        Ok((opening, Some(upstream)))
    }

    async fn relay_tls(
        &self,
        connection: &Arc<Connection>,
        mut guest: Guest,
        offer: Option<Offer>,
        mut upstream: Option<Dialled>,
    ) -> Result<Ending, Stop> {
        let Connection { destination, port, .. } = &**connection;
        let offer = match check_offer(connection, offer) {
            Ok(offer) => offer,
            Err(stop) => return Ok(refuse_tls(&mut guest, stop).await),
        };
        let is_open = |rules: &Rules| rules.is_open(destination, *port);
        let is_passed = |rules: &Rules| rules.passes_through(destination, *port);
        // What is hidden in an encrypted hello gets nowhere once the proxy has answered it.
        let may_pass = !offer.is_encrypted;
        let is_listed = may_pass && is_passed(&self.session.rules());
        let is_other_protocol = may_pass
            && !is_listed
            && !connection.is_web()
            && offer.protocols != Protocols::Http
            && is_open(&self.session.rules())
            && !self.interceptor.serves_https(connection, &mut upstream).await?;
        if !is_listed && !is_other_protocol {
            if offer.protocols == Protocols::Other && !connection.is_web() {
                return Ok(refuse_tls(&mut guest, connection.only_http()).await);
            }
            return self.intercept(connection, guest, Transport::tls(upstream)).await;
        }
        match connection.reuse_or_dial(upstream, false).await {
            Ok(upstream) if is_listed => carry(connection, guest, upstream, is_passed).await,
            Ok(upstream) => carry(connection, guest, upstream, is_open).await,
            Err(stop) if stop.is_refusal() => {
                Ok(self.explain_in_tls(connection, guest, stop).await)
            }
            Err(stop) => Err(stop),
        }
    }

    async fn intercept(
        &self,
        connection: &Arc<Connection>,
        guest: Guest,
        transport: Transport,
    ) -> Result<Ending, Stop> {
        let guest = match self.interceptor.accept(connection, guest.metered(connection)).await {
            Ok(Some(guest)) => guest,
            left => return Ok(Ending::Close(left.err())),
        };
        let outcome = match guest.get_ref().1.alpn_protocol() {
            Some(b"h2") => http::serve_http2(&self.http, connection, guest, transport).await,
            _ => http::serve_http1(&self.http, connection, guest, transport).await,
        };
        Ok(outcome.into())
    }

    /// Tells the guest why it is refused, where its protocol has a way to.
    async fn explain(&self, connection: &Arc<Connection>, mut guest: Guest, stop: Stop) -> Ending {
        let patience = if connection.is_web() { OPENING_LIMIT } else { SILENT_CLIENT };
        match timeout(patience, guest.read_opening()).await {
            Ok(Opening::Http) => {
                let transport = Transport::Refusing(stop.clone());
                http::serve_http1(&self.http, connection, guest.metered(connection), transport)
                    .await;
                Ending::Close(Some(stop))
            }
            Ok(Opening::Tls(offer)) => match check_offer(connection, offer) {
                Ok(_) => self.explain_in_tls(connection, guest, stop).await,
                Err(_) => refuse_tls(&mut guest, stop).await,
            },
            Ok(Opening::Other | Opening::Nothing) | Err(_) => Ending::Reset(Some(stop)),
        }
    }

    async fn explain_in_tls(
        &self,
        connection: &Arc<Connection>,
        guest: Guest,
        stop: Stop,
    ) -> Ending {
        drop(self.intercept(connection, guest, Transport::Refusing(stop.clone())).await);
        Ending::Close(Some(stop))
    }
}

/// Sets up a guest's socket, and returns a second handle on it.
fn prepare(guest: &TcpStream) -> std::io::Result<OwnedFd> {
    tune(guest);
    sockopt::set_tcp_keepidle(guest, GUEST_KEEPALIVE)?;
    // The kernel would grow these to megabytes, outside the VM's limit. The path is short.
    sockopt::set_socket_send_buffer_size(guest, GUEST_SOCKET_BYTES)?;
    sockopt::set_socket_recv_buffer_size(guest, GUEST_SOCKET_BYTES)?;
    guest.as_fd().try_clone_to_owned()
}

fn close(socket: OwnedFd, ending: Ending) -> Option<Stop> {
    match ending {
        Ending::Close(stop) => stop,
        Ending::Reset(stop) => {
            let _ = sockopt::set_socket_linger(socket, Some(Duration::ZERO));
            stop
        }
    }
}

fn check_offer(connection: &Connection, offer: Option<Offer>) -> Result<Offer, Stop> {
    let offer = offer.ok_or_else(|| Stop::Refused("the TLS handshake is malformed".to_owned()))?;
    match (&offer.name, &connection.destination) {
        (Some(name), _) => connection.check_name("TLS", name)?,
        // There a server has many sites, and would choose one by what follows.
        (None, Destination::Name(_)) if connection.is_web() => {
            return Err(Stop::Refused("TLS named no server".to_owned()));
        }
        (None, _) => {}
    }
    Ok(offer)
}

async fn refuse_tls(guest: &mut Guest, stop: Stop) -> Ending {
    let _ = guest.stream.write_all(TLS_REFUSAL).await;
    Ending::Close(Some(stop))
}

/// Carries bytes unread, for as long as the connection is allowed and `may_go_unread`.
async fn carry(
    connection: &Connection,
    guest: Guest,
    upstream: Dialled,
    may_go_unread: impl Fn(&Rules) -> bool,
) -> Result<Ending, Stop> {
    let Connection { destination, port, .. } = connection;
    let is_over = |rules: &Rules| {
        rules.spec.policy.decide(destination, Some(*port)).enforce().is_err()
            || rules.check_addresses(&upstream.addresses, *port).is_err()
            || !may_go_unread(rules)
    };
    let meter = connection.meter();
    let ending = tokio::select! {
        biased;
        stop = connection.withdrawn(is_over) => Err(stop),
        carried = pass_through(&guest.stream, &guest.first, &upstream.stream, &meter) => match carried {
            Ok(()) => return Ok(Ending::Close(None)),
            Err(_) => Ok(Ending::Reset(None)),
        },
    };
    let _ = upstream.stream.set_zero_linger();
    ending
}
