//! One TCP connection from a guest, from its first byte to its entry in the audit trail.
//!
//! Many sites share an address, so dialling the allowed name is not enough: the name that the
//! guest then asks for, in TLS or HTTP, must be that same one.

use std::{
    io::Cursor,
    net::{IpAddr, SocketAddr},
    pin::pin,
    sync::{Arc, OnceLock, atomic::Ordering::Relaxed},
    time::Duration,
};

use chrono::Utc;
use paddock_protocol::{
    event::{Connect, Detail},
    policy::{Destination, MAX_CONNECTIONS, Verdict},
    text::quoted,
};
use rustix::net::sockopt;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;

use super::{
    client_hello::{self, Hello},
    http::{self, Transport},
    meter::{Meter, Metered, Totals},
    rules::Rules,
    session::Session,
    sockets::{Duplex, accept, tune},
    splice::pass_through,
    stop::Stop,
    upstream::Dialled,
};

/// For a guest's first words on the web's ports, where the client always speaks first, and for its
/// handshake. Git reads every trusted CA in the middle of that, which is slow in a starved guest.
const OPENING_LIMIT: Duration = Duration::from_secs(120);
/// A connection that lasts longer is recorded twice: now, and with its totals when it ends.
const RECORD_WITHIN: Duration = Duration::from_secs(2);
const GUEST_SOCKET_BYTES: usize = 192 * 1024;
/// A fatal TLS alert: access denied.
const TLS_REFUSAL: &[u8] = &[21, 3, 3, 0, 2, 2, 49];

pub struct Connection {
    pub session: Arc<Session>,
    pub http: Arc<http::Shared>,
    pub destination: Destination,
    pub port: u16,
    verdict: Verdict,
    rule: Option<String>,
    pub dialled: OnceLock<IpAddr>,
    totals: Arc<Totals>,
}

pub async fn serve(session: Arc<Session>, listener: TcpListener) {
    // Each open connection holds one of these.
    let place = Arc::new(());
    let http = Arc::new(http::Shared::new(&session.upstream));
    loop {
        session.pace.take(1).await;
        let guest = accept(&listener).await;
        let Ok(original) = sockopt::ip_original_dst(&guest) else { continue };
        let (session, others, place) =
            (session.clone(), Arc::strong_count(&place) - 1, place.clone());
        let http = http.clone();
        tokio::spawn(async move {
            handle(session, http, guest, original.into(), others).await;
            drop(place);
        });
    }
}

async fn handle(
    session: Arc<Session>,
    http: Arc<http::Shared>,
    guest: TcpStream,
    original: SocketAddr,
    others: usize,
) {
    let (rules, started) = (session.rules(), Utc::now());
    let (destination, port) = (session.destination(original.ip()), original.port());
    let decision = rules.spec.policy.decide(&destination, Some(port));
    let connection = Arc::new(Connection {
        session: session.clone(),
        http,
        destination,
        port,
        verdict: decision.verdict,
        rule: decision.rule.map(ToString::to_string),
        dialled: OnceLock::new(),
        totals: Arc::default(),
    });
    let record = |event| session.spool.record_at(session.id, started, Detail::Connect(event));
    let limit = rules.spec.policy.limits.connections.unwrap_or(MAX_CONNECTIONS);
    if others >= limit as usize {
        let stop = Stop::Refused(format!("the session already has {limit} connections"));
        return record(connection.stopped(&stop));
    }
    tune(&guest);
    // The kernel would grow these to megabytes, outside the VM's limit. The path is short.
    let _ = sockopt::set_socket_send_buffer_size(&guest, GUEST_SOCKET_BYTES);
    let _ = sockopt::set_socket_recv_buffer_size(&guest, GUEST_SOCKET_BYTES);
    if decision.verdict == Verdict::Denied || !session.spool.has_room() {
        let full = || Stop::Refused("the host has no room to record it".to_owned());
        let stop = if decision.verdict == Verdict::Denied { Stop::Denied } else { full() };
        record(connection.stopped(&stop));
        session.ended.run_until_cancelled(connection.explain(guest, stop)).await;
        return;
    }

    // A connection may outlast many changes, and must not keep a withdrawn secret in memory.
    drop(rules);
    let mut relay = pin!(session.ended.run_until_cancelled(connection.relay(guest)));
    let (outcome, was_long) = match timeout(RECORD_WITHIN, &mut relay).await {
        Ok(outcome) => (outcome, false),
        Err(_) => {
            record(Connect { open: true, ..connection.event() });
            (relay.await, true)
        }
    };
    let stop = outcome.and_then(Result::err);
    if was_long {
        session.record(Detail::Disconnect(connection.event()));
    } else if stop.is_none() || connection.dialled.get().is_some() {
        record(connection.event());
    }
    if let Some(stop) = stop {
        session.record(Detail::Connect(connection.stopped(&stop)));
    }
}

/// What a guest's first bytes look like.
enum Opening {
    Tls(Hello),
    Http,
    Other,
    Nothing,
}

impl Connection {
    async fn relay(self: &Arc<Self>, mut guest: TcpStream) -> Result<(), Stop> {
        let (mut first, is_inspected) = (Vec::new(), self.is_inspected(&self.session.rules()));
        let (opening, upstream) = if self.is_web() || is_inspected {
            let opening = timeout(OPENING_LIMIT, read_opening(&mut guest, &mut first)).await;
            (opening.unwrap_or(Opening::Nothing), None)
        } else {
            // Here the server may speak first, as in SSH or MySQL.
            let upstream = self.dial(false).await?;
            tokio::select! {
                opening = read_opening(&mut guest, &mut first) => (opening, Some(upstream)),
                _ = upstream.stream.readable() => (Opening::Other, Some(upstream)),
            }
        };
        // Looked at again, since the guest decides how long its opening takes.
        let (is_inspected, is_tls) =
            (self.is_inspected(&self.session.rules()), matches!(opening, Opening::Tls(_)));
        match opening {
            Opening::Http => {
                return http::serve(self, self.metered(first, guest), Transport::plain(upstream))
                    .await;
            }
            Opening::Tls(hello) => {
                if let Err(stop) = self.check_hello(hello) {
                    let _ = guest.write_all(TLS_REFUSAL).await;
                    return Err(stop);
                }
                if is_inspected {
                    return self.intercept(self.metered(first, guest), Transport::Tls).await;
                }
            }
            Opening::Nothing if upstream.is_none() => return Ok(()),
            Opening::Other if self.is_web() || is_inspected => {
                return Err(Stop::Refused(format!("port {} carries only TLS and HTTP", self.port)));
            }
            Opening::Other | Opening::Nothing => {}
        }
        let upstream = match upstream {
            Some(upstream) => Ok(upstream),
            None => self.dial(false).await,
        };
        let upstream = match upstream {
            Err(stop @ Stop::Refused(_)) if is_tls => {
                return self
                    .intercept(self.metered(first, guest), Transport::Refusing(stop.clone()))
                    .await
                    .and(Err(stop));
            }
            upstream => upstream?.stream,
        };
        let meter = self.meter();
        tokio::select! {
            biased;
            stop = self.withdrawn(|rules| self.is_denied(rules) || self.is_inspected(rules)) => Err(stop),
            // Either side may reset. The other finds out when its stream is dropped.
            _ = pass_through(&guest, &first, &upstream, &meter) => Ok(()),
        }
    }

    /// Returns when the session's rules are, or become, such that `is_over`.
    pub async fn withdrawn(&self, is_over: impl Fn(&Rules) -> bool) -> Stop {
        drop(self.session.rules.subscribe().wait_for(|rules| is_over(rules)).await);
        Stop::Refused("it was cut by a change of policy".to_owned())
    }

    fn is_denied(&self, rules: &Rules) -> bool {
        rules.spec.policy.decide(&self.destination, Some(self.port)).verdict == Verdict::Denied
    }

    fn is_inspected(&self, rules: &Rules) -> bool {
        rules.inspects(&self.destination, self.port)
    }

    async fn intercept(
        self: &Arc<Self>,
        guest: impl Duplex,
        transport: Transport,
    ) -> Result<(), Stop> {
        let config = self.session.certificates.config_for(&self.destination);
        let accept = TlsAcceptor::from(config.map_err(|error| Stop::Failed(format!("{error:#}")))?)
            .accept(guest);
        let late = |_| {
            let seconds = OPENING_LIMIT.as_secs();
            Stop::Failed(format!("the guest did not finish its TLS handshake within {seconds} s"))
        };
        let guest = timeout(OPENING_LIMIT, accept).await.map_err(late)?.map_err(|error| {
            Stop::Failed(format!(
                "the guest broke off TLS, and may not trust Paddock's CA: {error}"
            ))
        })?;
        match guest.get_ref().1.alpn_protocol() {
            Some(b"h2") => http::serve_h2(self, guest, transport).await,
            _ => http::serve(self, guest, transport).await,
        }
    }

    fn is_web(&self) -> bool {
        self.port == 80 || self.port == 443
    }

    fn check_hello(&self, hello: Hello) -> Result<(), Stop> {
        let reason = match (hello, &self.destination) {
            (Hello::Names(Some(name)), _) => return self.check_name("TLS", &name),
            (Hello::Names(None), Destination::Address(_)) => return Ok(()),
            (Hello::Names(None), _) => "TLS named no server",
            (Hello::Encrypted, _) => "TLS hid the server's name (Encrypted ClientHello)",
            (Hello::Incomplete | Hello::Malformed, _) => "the TLS handshake is malformed",
        };
        Err(Stop::Refused(reason.to_owned()))
    }

    pub fn check_name(&self, protocol: &str, asked: &str) -> Result<(), Stop> {
        match asked.parse::<Destination>() {
            Ok(named) if named == self.destination => Ok(()),
            _ => Err(Stop::Refused(format!("{protocol} asked for {} instead", quoted(asked)))),
        }
    }

    pub async fn dial(&self, is_plain_http: bool) -> Result<Dialled, Stop> {
        let upstream =
            self.session.upstream.dial(&self.destination, self.port, is_plain_http).await?;
        if let Ok(peer) = upstream.stream.peer_addr() {
            let _ = self.dialled.set(peer.ip());
        }
        Ok(upstream)
    }

    /// The guest's stream, with what was already read put back.
    fn metered(&self, first: Vec<u8>, guest: TcpStream) -> impl Duplex + use<> {
        let (reader, writer) = guest.into_split();
        let guest = tokio::io::join(Cursor::new(first).chain(reader), writer);
        Metered::new(guest, self.meter())
    }

    fn meter(&self) -> Meter {
        Meter { totals: self.totals.clone(), bandwidth: self.session.bandwidth.clone() }
    }

    /// Tells the guest why, where its protocol has a way to.
    async fn explain(self: &Arc<Self>, mut guest: TcpStream, stop: Stop) {
        let (mut first, transport) = (Vec::new(), Transport::Refusing(stop));
        // On other ports the guest may be waiting for the server, and must not wait long.
        let patience = if self.is_web() { OPENING_LIMIT } else { Duration::from_millis(200) };
        match timeout(patience, read_opening(&mut guest, &mut first)).await {
            Ok(Opening::Http) => {
                drop(http::serve(self, self.metered(first, guest), transport).await)
            }
            Ok(Opening::Tls(hello)) => match self.check_hello(hello) {
                Ok(()) => drop(self.intercept(self.metered(first, guest), transport).await),
                Err(_) => drop(guest.write_all(TLS_REFUSAL).await),
            },
            _ => drop(guest.set_zero_linger()),
        }
    }

    fn event(&self) -> Connect {
        Connect {
            destination: self.destination.to_string(),
            port: self.port,
            protocol: "tcp".to_owned(),
            verdict: self.verdict,
            rule: self.rule.clone(),
            reason: None,
            address: self.dialled.get().map(ToString::to_string),
            bytes_sent: self.totals.sent.load(Relaxed),
            bytes_received: self.totals.received.load(Relaxed),
            open: false,
        }
    }

    fn stopped(&self, stop: &Stop) -> Connect {
        let event = Connect { address: None, bytes_sent: 0, bytes_received: 0, ..self.event() };
        match stop.clone() {
            Stop::Denied => Connect { verdict: Verdict::Denied, ..event },
            Stop::Refused(why) => {
                Connect { verdict: Verdict::Denied, rule: None, reason: Some(why), ..event }
            }
            Stop::Failed(_) | Stop::Broken(_) => {
                Connect { reason: Some(stop.to_string()), ..event }
            }
        }
    }
}

/// Reads into `first` until it is clear what the guest speaks. Nothing is lost if it is cancelled.
async fn read_opening(guest: &mut TcpStream, first: &mut Vec<u8>) -> Opening {
    // Each read looks at everything again, so a guest that drips bytes is slowed.
    for reads in 0u64.. {
        if reads > 32 {
            sleep(Duration::from_millis(reads.min(1000))).await;
        }
        first.reserve(4096);
        if !matches!(guest.read_buf(first).await, Ok(1..)) {
            return if first.is_empty() { Opening::Nothing } else { Opening::Other };
        }
        if client_hello::starts_tls(first) {
            match client_hello::parse(first) {
                Hello::Incomplete => continue,
                hello => return Opening::Tls(hello),
            }
        }
        match http::starts_request(first) {
            Some(true) => return Opening::Http,
            Some(false) => return Opening::Other,
            None => {}
        }
    }
    Opening::Other
}
