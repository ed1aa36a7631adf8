//! One TCP connection from a guest, from its first byte to its entry in the audit trail.
//!
//! | The guest opens with | And then |
//! |---|---|
//! | HTTP | Each request is read |
//! | TLS, to a destination under `passthrough` | The bytes are carried |
//! | TLS, on the web's ports or to an HTTPS server | It is intercepted, and each request is read |
//! | Anything else | The bytes are carried, if the port is open to anything |
//!
//! Where a rule asks, nothing is dialled before a yes. HTTP is asked about request by request, and any other
//! protocol as a whole connection.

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
    policy::{Decision, Denial, Destination, MAX_CONNECTIONS, Subject, Verdict},
};
use rustix::net::sockopt;
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    time::{sleep, timeout},
};

use self::{
    client_hello::{ClientHello, Protocols},
    intercept::Interceptor,
    slots::Slots,
    sniff::{Guest, HANDSHAKE_TIMEOUT, Protocol},
    splice::pass_through,
};
use super::{
    allowance,
    connection::Connection,
    error::ProxyError,
    http::{self, Transport},
    memory,
    rules::Rules,
    session::Session,
    sockets::{accept, tune},
    upstream::Dialled,
};

/// A connection that lasts longer is recorded twice: now, and with its totals at the end.
const RECORD_WITHIN: Duration = Duration::from_secs(2);
/// Off the web's ports, a guest that is silent for this long may be waiting for the server.
const SILENT_CLIENT: Duration = Duration::from_millis(200);
const GUEST_SOCKET_BYTES: usize = 192 * 1024;
/// The path to the guest is short, so probes are cheap, and they show a connection that the guest
/// has dropped.
const GUEST_KEEPALIVE: Duration = Duration::from_secs(15);
/// A fatal TLS alert: access denied.
const TLS_REFUSAL: &[u8] = &[21, 3, 3, 0, 2, 2, 49];

/// What one session's connections share.
struct Proxy {
    session: Arc<Session>,
    slots: Arc<Slots>,
    interceptor: Interceptor,
    http: Arc<http::SessionState>,
}

enum Ending {
    /// An orderly close, with any error that the guest has been told of in its own protocol.
    Close(Option<ProxyError>),
    /// A reset, where a clean end would tell the guest that it has got everything.
    Reset(Option<ProxyError>),
}

impl From<http::Outcome> for Ending {
    fn from(http::Outcome { error, is_cut_short }: http::Outcome) -> Self {
        if is_cut_short { Self::Reset(error) } else { Self::Close(error) }
    }
}

pub(super) async fn serve(session: Arc<Session>, listener: TcpListener) {
    let http = http::SessionState::new(&session);
    session.spawn(keep_time(session.clone(), http.clone()));
    let proxy = Arc::new(Proxy {
        session,
        slots: Arc::default(),
        interceptor: Interceptor::default(),
        http,
    });
    loop {
        proxy.session.admit_events(1).await;
        let guest = accept(&listener).await;
        let Ok(original) = sockopt::ip_original_dst(&guest) else { continue };
        memory::spawn(proxy.clone().handle(guest, original.into()));
    }
}

async fn keep_time(session: Arc<Session>, http: Arc<http::SessionState>) {
    session.questions.keep_time(session.rules.subscribe(), || http.until_between_calls()).await;
}

impl Proxy {
    async fn handle(self: Arc<Self>, stream: TcpStream, original: SocketAddr) {
        let session = &self.session;
        let started = Utc::now();

        // The stream itself goes to whatever speaks the guest's protocol.
        let Ok(socket) = prepare(&stream).map(Arc::new) else { return };
        let (connection, admission) = self.admit(original, &socket);
        let record = |event| {
            let approved_at =
                connection.approved_at.get().filter(|_| connection.verdict == Verdict::Asked);
            session.record_at(approved_at.copied().unwrap_or(started), Detail::Connect(event));
        };
        let limit = session.rules().spec.policy.limits.connections.unwrap_or(MAX_CONNECTIONS);
        let Some(slot) = self.slots.acquire(limit).await else {
            let _ = stream.set_zero_linger();
            let error = ProxyError::Refused(format!("the session already has {limit} connections"));
            return record(connection.failure_event(&error));
        };
        if allowance::is_asked_at(&connection.destination, connection.port) {
            return allowance::answer(session, &self.http, stream).await;
        }

        let guest = Guest { stream, first: Vec::new() };
        if let Err(error) = admission {
            record(connection.failure_event(&error));
            let ending = tokio::select! {
                ending = self.explain(&connection, guest, error) => ending,
                () = session.ended.cancelled() => Ending::Reset(None),
                () = session.memory.reclaimed.notified() => Ending::Reset(None),
            };
            close(socket, ending);
            return;
        }

        let mut relay = pin!(async {
            let ending = tokio::select! {
                ending = self.relay(&connection, guest) => ending.unwrap_or_else(|error| Ending::Reset(Some(error))),
                () = slot.until_abandoned(&socket, &connection.totals) => Ending::Reset(None),
                () = session.ended.cancelled() => Ending::Reset(None),
                () = session.memory.reclaimed.notified() => Ending::Reset(Some(ProxyError::out_of_memory())),
            };
            close(socket, ending)
        });
        let error = match timeout(RECORD_WITHIN, &mut relay).await {
            Ok(error) => {
                if error.is_none() || connection.dialled.get().is_some() {
                    record(connection.event());
                }
                error
            }
            Err(_) => {
                let opening = Connect { open: true, ..connection.event() };
                let is_held = opening.verdict == Verdict::Asked;
                record(opening);
                let error = tokio::select! {
                    biased;
                    _ = connection.approved_at.wait(), if is_held => {
                        record(Connect { open: true, ..connection.event() });
                        relay.await
                    }
                    error = &mut relay => error,
                };
                session.record(Detail::Disconnect(connection.event()));
                error
            }
        };
        if let Some(error) = error {
            session.record(Detail::Connect(connection.failure_event(&error)));
        }
    }

    fn admit(
        &self,
        original: SocketAddr,
        socket: &Arc<OwnedFd>,
    ) -> (Arc<Connection>, Result<(), ProxyError>) {
        let session = self.session.clone();
        let destination = session.destination(original.ip());
        let port = original.port();
        let decision = session.rules().spec.policy.decide(&destination, Some(port));
        let admission = match decision.clone() {
            Decision::Deny(denial) if session.rules().is_sealed() => {
                let reason =
                    "its run has ended, so the session has no egress and no secrets".to_owned();
                Err(Denial::Limited { reason, widening: denial.widening() }.into())
            }
            Decision::Deny(denial) => Err(ProxyError::Denied(denial)),
            _ if !session.spool.has_room() => Err(ProxyError::no_room_to_record()),
            Decision::Allow(_) | Decision::Observe(_) | Decision::Ask(_) => Ok(()),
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
            socket: Arc::downgrade(socket),
            approval: OnceLock::new(),
            approved_at: tokio::sync::SetOnce::new(),
        };
        (Arc::new(connection), admission)
    }

    async fn relay(
        &self,
        connection: &Arc<Connection>,
        mut guest: Guest,
    ) -> Result<Ending, ProxyError> {
        let (protocol, upstream) = match self.open(connection, &mut guest).await {
            Err(error) if error.is_refusal() => {
                return Ok(self.explain(connection, guest, error).await);
            }
            opened => opened?,
        };
        let is_open = |rules: &Rules| connection.is_open(rules);
        match protocol {
            Protocol::Http => {
                let guest = guest.metered(connection);
                let transport = Transport::plain(upstream);
                Ok(http::serve_http1(&self.http, connection, guest, transport).await.into())
            }
            Protocol::Tls(hello) => self.relay_tls(connection, guest, hello, upstream).await,
            Protocol::Nothing if upstream.is_none() => Ok(Ending::Close(None)),
            // The policy is asked only now, since the guest decides how long its first bytes take.
            Protocol::Other | Protocol::Nothing => match upstream {
                Some(upstream) if is_open(&self.session.rules()) => {
                    carry(connection, guest, upstream, is_open).await
                }
                _ => Err(connection.only_http()),
            },
        }
    }

    /// Off the web's ports the server may speak first, as in SSH or MySQL, so the server is dialled
    /// meanwhile.
    async fn open(
        &self,
        connection: &Connection,
        guest: &mut Guest,
    ) -> Result<(Protocol, Option<Dialled>), ProxyError> {
        let Connection { destination, port, .. } = connection;
        let needs_approval = connection.verdict == Verdict::Asked;
        let may_be_approved =
            needs_approval && self.session.rules().is_open_once_approved(destination, *port);
        if connection.is_web() || (needs_approval && !may_be_approved) {
            let protocol = timeout(HANDSHAKE_TIMEOUT, guest.sniff()).await;
            return Ok((protocol.unwrap_or(Protocol::Nothing), None));
        }
        let is_closed = || !connection.is_open(&self.session.rules());
        let sniffed = match is_closed() {
            true => timeout(SILENT_CLIENT, guest.sniff()).await.ok(),
            false => None,
        };
        if needs_approval && sniffed.as_ref().is_none_or(Protocol::is_unreadable) {
            let may_half_close = matches!(sniffed, Some(Protocol::Other));
            let permit =
                connection.ask(Subject::connection(destination, *port), may_half_close).await?;
            let _ = connection.approval.set(permit);
        } else if let Some(protocol) = sniffed {
            return Ok((protocol, None));
        } else {
            let subject = || Subject::connection(destination, *port);
            self.session.questions.note_allowed(&self.session.rules(), subject);
        }
        let expects_http = is_closed();
        let upstream = connection.dial(false).await?;
        if let Some(protocol) = sniffed {
            return Ok((protocol, Some(upstream)));
        }
        let protocol = tokio::select! {
            protocol = guest.sniff() => protocol,
            _ = upstream.stream.readable() => Protocol::Other,
            () = sleep(HANDSHAKE_TIMEOUT), if expects_http => Protocol::Other,
        };
        Ok((protocol, Some(upstream)))
    }

    async fn relay_tls(
        &self,
        connection: &Arc<Connection>,
        mut guest: Guest,
        hello: Option<ClientHello>,
        mut upstream: Option<Dialled>,
    ) -> Result<Ending, ProxyError> {
        let Connection { destination, port, .. } = &**connection;
        let hello = match check_hello(connection, hello) {
            Ok(hello) => hello,
            Err(error) => return Ok(refuse_tls(&mut guest, error).await),
        };
        let is_open = |rules: &Rules| connection.is_open(rules);
        let is_passed = |rules: &Rules| rules.passes_through(destination, *port);
        // An intercepted hello is never passed on, so a name that is encrypted in the hello gets
        // nowhere.
        let may_pass = !hello.is_encrypted;
        let is_listed = may_pass && is_passed(&self.session.rules());
        let is_other_protocol = may_pass
            && !is_listed
            && !connection.is_web()
            && hello.protocols != Protocols::Http
            && is_open(&self.session.rules())
            && !self.interceptor.serves_https(connection, &mut upstream).await?;
        if !is_listed && !is_other_protocol {
            if hello.protocols == Protocols::Other && !connection.is_web() {
                return Ok(refuse_tls(&mut guest, connection.only_http()).await);
            }
            return self.intercept(connection, guest, Transport::tls(upstream)).await;
        }
        match connection.reuse_or_dial(upstream, false).await {
            Ok(upstream) if is_listed => carry(connection, guest, upstream, is_passed).await,
            Ok(upstream) => carry(connection, guest, upstream, is_open).await,
            Err(error) if error.is_refusal() => {
                Ok(self.explain_in_tls(connection, guest, error).await)
            }
            Err(error) => Err(error),
        }
    }

    async fn intercept(
        &self,
        connection: &Arc<Connection>,
        guest: Guest,
        transport: Transport,
    ) -> Result<Ending, ProxyError> {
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

    /// Tells the guest why it is refused, where the protocol allows.
    async fn explain(
        &self,
        connection: &Arc<Connection>,
        mut guest: Guest,
        error: ProxyError,
    ) -> Ending {
        let wait = if connection.is_web() { HANDSHAKE_TIMEOUT } else { SILENT_CLIENT };
        match timeout(wait, guest.sniff()).await {
            Ok(Protocol::Http) => {
                let transport = Transport::Refusing(error.clone());
                http::serve_http1(&self.http, connection, guest.metered(connection), transport)
                    .await;
                Ending::Close(Some(error))
            }
            Ok(Protocol::Tls(hello)) => match check_hello(connection, hello) {
                Ok(_) => self.explain_in_tls(connection, guest, error).await,
                Err(_) => refuse_tls(&mut guest, error).await,
            },
            Ok(Protocol::Other | Protocol::Nothing) | Err(_) => Ending::Reset(Some(error)),
        }
    }

    async fn explain_in_tls(
        &self,
        connection: &Arc<Connection>,
        guest: Guest,
        error: ProxyError,
    ) -> Ending {
        drop(self.intercept(connection, guest, Transport::Refusing(error.clone())).await);
        Ending::Close(Some(error))
    }
}

/// Sets up a guest's socket, and returns a second handle on the socket.
fn prepare(guest: &TcpStream) -> std::io::Result<OwnedFd> {
    tune(guest);
    sockopt::set_tcp_keepidle(guest, GUEST_KEEPALIVE)?;
    // The kernel would grow the buffers to megabytes, outside the VM's limit. The path is short.
    sockopt::set_socket_send_buffer_size(guest, GUEST_SOCKET_BYTES)?;
    sockopt::set_socket_recv_buffer_size(guest, GUEST_SOCKET_BYTES)?;
    // Nor does the path lose or delay packets, so pacing them, as BBR does, only costs time. Every kernel has Reno.
    let _ = sockopt::set_tcp_congestion(guest, "reno");
    guest.as_fd().try_clone_to_owned()
}

fn close(socket: Arc<OwnedFd>, ending: Ending) -> Option<ProxyError> {
    match ending {
        Ending::Close(error) => error,
        Ending::Reset(error) => {
            let _ = sockopt::set_socket_linger(socket, Some(Duration::ZERO));
            error
        }
    }
}

fn check_hello(
    connection: &Connection,
    hello: Option<ClientHello>,
) -> Result<ClientHello, ProxyError> {
    let hello =
        hello.ok_or_else(|| ProxyError::Refused("the TLS handshake is malformed".to_owned()))?;
    match (&hello.name, &connection.destination) {
        (Some(name), _) => connection.check_name("TLS", name)?,
        // On the web's ports a server has many sites, and would choose a site by what follows.
        (None, Destination::Name(_)) if connection.is_web() => {
            return Err(ProxyError::Refused("TLS named no server".to_owned()));
        }
        (None, _) => {}
    }
    Ok(hello)
}

async fn refuse_tls(guest: &mut Guest, error: ProxyError) -> Ending {
    let _ = guest.stream.write_all(TLS_REFUSAL).await;
    Ending::Close(Some(error))
}

/// Carries bytes unread, for as long as the connection is allowed and `may_go_unread`.
async fn carry(
    connection: &Connection,
    guest: Guest,
    upstream: Dialled,
    may_go_unread: impl Fn(&Rules) -> bool,
) -> Result<Ending, ProxyError> {
    let Connection { destination, port, .. } = connection;
    let is_over = |rules: &Rules| {
        rules
            .spec
            .policy
            .decide(destination, Some(*port))
            .refuses(connection.approval.get().is_some())
            || rules.check_addresses(&upstream.addresses, *port).is_err()
            || !may_go_unread(rules)
    };
    let meter = connection.meter();
    let ending = tokio::select! {
        biased;
        error = connection.withdrawn(is_over) => Err(error),
        carried = pass_through(&guest.stream, &guest.first, &upstream.stream, &meter) => match carried {
            Ok(()) => return Ok(Ending::Close(None)),
            Err(_) => Ok(Ending::Reset(None)),
        },
    };
    let _ = upstream.stream.set_zero_linger();
    ending
}
