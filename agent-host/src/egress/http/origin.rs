//! How requests get to their destination.

use std::{
    error::Error,
    io,
    net::IpAddr,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use http::{HeaderMap, HeaderValue, Request, Response, Uri, Version, header};
use hyper::{
    body::Incoming,
    client::conn::http1::{self, SendRequest},
    rt::{Read, ReadBufCursor, Write},
};
use hyper_util::{
    client::legacy::{
        Client,
        connect::{self, Connected},
    },
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use paddock_protocol::policy::Destination;
use tokio::{net::TcpStream, sync::Mutex};
use tokio_rustls::client::TlsStream;
use tokio_util::task::AbortOnDropHandle;

use super::{MAX_HEAD_BYTES, MAX_REQUESTS, Relay, STREAM_WINDOW, body::Flow};
use crate::egress::{
    stop::Stop,
    upstream::{Dialled, Upstream},
};

const IDLE_LIMIT: Duration = Duration::from_secs(30);
const IDLE_PER_DESTINATION: usize = 32;

pub enum Transport {
    /// One connection for the guest's one, as the guest would have had.
    Plain(Mutex<Plain>),
    /// The session's pool.
    Tls,
    /// There is only a reason to give.
    Refusing(Stop),
}

#[derive(Default)]
pub struct Plain {
    /// Dialled before it was known that the guest speaks HTTP.
    unused: Option<Dialled>,
    origin: Option<Origin>,
}

struct Origin {
    sender: SendRequest<Flow>,
    is_proxy: bool,
    _driver: AbortOnDropHandle<hyper::Result<()>>,
}

impl Transport {
    pub fn plain(unused: Option<Dialled>) -> Self {
        Self::Plain(Mutex::new(Plain { unused, origin: None }))
    }

    pub(super) async fn send(
        &self,
        relay: &Relay,
        mut request: Request<Flow>,
        is_upgrade: bool,
    ) -> Result<Response<Incoming>, Stop> {
        if request.headers().contains_key(header::TRANSFER_ENCODING) {
            request.headers_mut().remove(header::CONTENT_LENGTH);
        }
        let sent = match self {
            Self::Plain(plain) => plain.lock().await.send(relay, request).await,
            Self::Tls => relay.connection.http.pool.send(relay, request, is_upgrade).await,
            Self::Refusing(stop) => Err(stop.clone()),
        };
        sent.inspect_err(|stop| drop(relay.stop.set(stop.clone())))
    }
}

/// As a client writes it in `Host`.
pub fn authority(destination: &Destination, port: u16, usual_port: u16) -> String {
    if port == usual_port { destination.to_string() } else { format!("{destination}:{port}") }
}

fn absolute(relay: &Relay, scheme: &str, usual_port: u16, uri: &Uri) -> Result<Uri, Stop> {
    let host = authority(&relay.connection.destination, relay.connection.port, usual_port);
    let target = uri.path_and_query().map_or("/", |target| target.as_str());
    Uri::builder()
        .scheme(scheme)
        .authority(host)
        .path_and_query(target)
        .build()
        .map_err(|error| broke_off(&error))
}

/// Gives the deepest cause, which is one of ours if the dial failed.
fn broke_off(error: &(dyn Error + 'static)) -> Stop {
    let cause =
        std::iter::successors(Some(error), |error| (*error).source()).last().unwrap_or(error);
    cause.downcast_ref().cloned().unwrap_or_else(|| Stop::Broken(cause.to_string()))
}

impl Plain {
    async fn send(
        &mut self,
        relay: &Relay,
        mut request: Request<Flow>,
    ) -> Result<Response<Incoming>, Stop> {
        let mut origin = self.origin(relay).await?;
        if origin.is_proxy {
            if request.method() == http::Method::TRACE {
                return Err(Stop::Refused(
                    "TRACE would echo the login of the operator's proxy".into(),
                ));
            }
            *request.uri_mut() = absolute(relay, "http", 80, request.uri())?;
            let login = relay
                .connection
                .session
                .upstream
                .proxy_login()
                .and_then(|login| login.try_into().ok());
            request.headers_mut().remove(header::PROXY_AUTHORIZATION);
            request
                .headers_mut()
                .extend(login.map(|login: HeaderValue| (header::PROXY_AUTHORIZATION, login)));
        }
        let response =
            origin.sender.send_request(request).await.map_err(|error| broke_off(&error))?;
        self.origin = Some(origin);
        Ok(response)
    }

    /// The last request's connection if the server has kept it open, or else a new one.
    async fn origin(&mut self, relay: &Relay) -> Result<Origin, Stop> {
        if let Some(mut origin) = self.origin.take()
            && origin.sender.ready().await.is_ok()
        {
            return Ok(origin);
        }
        let Dialled { stream, is_proxy } = match self.unused.take() {
            Some(dialled) => dialled,
            None => relay.connection.dial(true).await?,
        };
        let mut builder = http1::Builder::new();
        builder.preserve_header_case(true).max_buf_size(MAX_HEAD_BYTES);
        let (sender, driver) =
            builder.handshake(TokioIo::new(stream)).await.map_err(|error| broke_off(&error))?;
        Ok(Origin {
            sender,
            is_proxy,
            _driver: AbortOnDropHandle::new(tokio::spawn(driver.with_upgrades())),
        })
    }
}

/// One session's connections. Sessions share none, so none can delay or poison another's.
pub struct Pool {
    any_version: Client<Connector, Flow>,
    for_upgrades: Client<Connector, Flow>,
}

impl Pool {
    pub fn new(upstream: &Arc<Upstream>) -> Self {
        let client = |protocols| {
            Client::builder(TokioExecutor::new())
                .timer(TokioTimer::new())
                .pool_timer(TokioTimer::new())
                .pool_idle_timeout(IDLE_LIMIT)
                .pool_max_idle_per_host(IDLE_PER_DESTINATION)
                .http1_preserve_header_case(true)
                .http1_max_buf_size(MAX_HEAD_BYTES)
                .http2_initial_stream_window_size(2 * STREAM_WINDOW)
                // Every stream can fill its own window without filling the connection's.
                .http2_initial_connection_window_size(2 * STREAM_WINDOW * MAX_REQUESTS as u32)
                .build(Connector { upstream: upstream.clone(), protocols })
        };
        Self { any_version: client(&[b"h2", b"http/1.1"]), for_upgrades: client(&[b"http/1.1"]) }
    }

    async fn send(
        &self,
        relay: &Relay,
        mut request: Request<Flow>,
        is_upgrade: bool,
    ) -> Result<Response<Incoming>, Stop> {
        *request.uri_mut() = absolute(relay, "https", 443, request.uri())?;
        // This version goes on either kind of connection.
        *request.version_mut() = Version::HTTP_11;
        let headers = request.headers_mut();
        headers.remove(header::HOST);
        join_cookies(headers);
        remove_hop_headers(headers, is_upgrade);

        let client = if is_upgrade { &self.for_upgrades } else { &self.any_version };
        let mut response = client.request(request).await.map_err(|error| broke_off(&error))?;
        if let Some(Peer(address)) = response.extensions().get() {
            let _ = relay.connection.dialled.set(*address);
        }
        *response.version_mut() = Version::HTTP_11;
        let has_upgraded = response.status().is_informational();
        remove_hop_headers(response.headers_mut(), has_upgraded);
        Ok(response)
    }
}

fn remove_hop_headers(headers: &mut HeaderMap, is_upgrade: bool) {
    // `Alt-Svc` would send the client to HTTP/3, which cannot leave.
    for name in ["connection", "keep-alive", "proxy-connection", "alt-svc"] {
        headers.remove(name);
    }
    if is_upgrade {
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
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

#[derive(Clone)]
struct Connector {
    upstream: Arc<Upstream>,
    protocols: &'static [&'static [u8]],
}

#[derive(Clone)]
struct Peer(IpAddr);

struct Secured(TokioIo<TlsStream<TcpStream>>);

impl tower_service::Service<Uri> for Connector {
    type Response = Secured;
    type Error = Stop;
    type Future = BoxFuture<'static, Result<Secured, Stop>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Stop>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let Self { upstream, protocols } = self.clone();
        async move {
            let destination = uri
                .host()
                .unwrap_or_default()
                .parse()
                .map_err(|why: &str| Stop::Failed(why.to_owned()))?;
            let stream =
                upstream.dial_tls(&destination, uri.port_u16().unwrap_or(443), protocols).await?;
            Ok(Secured(TokioIo::new(stream)))
        }
        .boxed()
    }
}

impl connect::Connection for Secured {
    fn connected(&self) -> Connected {
        let (socket, tls) = self.0.inner().get_ref();
        let connected = socket
            .peer_addr()
            .map_or_else(|_| Connected::new(), |peer| Connected::new().extra(Peer(peer.ip())));
        if tls.alpn_protocol() == Some(b"h2") { connected.negotiated_h2() } else { connected }
    }
}

impl Read for Secured {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        // Many servers end a body by closing the socket, without TLS's own farewell.
        Pin::new(&mut self.0).poll_read(context, buffer).map(|read| match read {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(()),
            read => read,
        })
    }
}

impl Write for Secured {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}
