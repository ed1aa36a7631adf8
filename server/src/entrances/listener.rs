//! The API's port, which speaks TLS to everyone, and also plain HTTP to this machine.

use std::{
    convert::Infallible,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::Arc,
    time::Duration,
};

use axum::Router;
use hyper::{
    body::Incoming,
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
    time::timeout,
};
use tokio_rustls::TlsAcceptor;

use super::router;
use crate::{
    error::{Error, RequestError},
    platform::{
        app::App,
        peers::{ConnectionLimit, Peer, accept},
    },
};

const MAX_CONNECTIONS: usize = 8192;
/// A reverse proxy on this machine speaks for many peers, so `localhost` has no such limit.
const MAX_CONNECTIONS_PER_ADDRESS: usize = 1024;
/// The time allowed for the TLS handshake, and for each request's head.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
const TLS_HANDSHAKE: u8 = 22;

pub async fn serve(app: Arc<App>, listener: TcpListener) -> Infallible {
    let tls = TlsAcceptor::from(app.keys.tls.clone());
    let router = router::router(app);
    let refusal = Router::new().fallback(async || Error::from(RequestError::TlsRequired));
    let remote = ConnectionLimit::new(MAX_CONNECTIONS, MAX_CONNECTIONS_PER_ADDRESS);
    let local = ConnectionLimit::new(MAX_CONNECTIONS, MAX_CONNECTIONS);
    loop {
        let (stream, peer) = accept(&listener).await;
        let is_localhost =
            [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)].contains(&peer.ip());
        let limit = if is_localhost { &local } else { &remote };
        let Some(permit) = limit.admit(peer.ip()) else { continue };
        let is_local = peer.ip().is_loopback();
        let plain = if is_local { router.clone() } else { refusal.clone() };
        let tls = tls.clone();
        let router = router.clone();
        tokio::spawn(async move {
            let mut first = [0];
            match timeout(HANDSHAKE_TIMEOUT, stream.peek(&mut first)).await {
                Ok(Ok(1)) if first[0] == TLS_HANDSHAKE => {
                    if let Ok(Ok(stream)) = timeout(HANDSHAKE_TIMEOUT, tls.accept(stream)).await {
                        serve_http(stream, Peer { address: peer.ip(), has_tls: true }, router)
                            .await;
                    }
                }
                Ok(Ok(1)) => {
                    serve_http(stream, Peer { address: peer.ip(), has_tls: false }, plain).await
                }
                _ => {}
            }
            drop(permit);
        });
    }
}

async fn serve_http(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    peer: Peer,
    router: Router,
) {
    let router = TowerToHyperService::new(router);
    let service = service_fn(move |mut request: hyper::Request<Incoming>| {
        request.extensions_mut().insert(peer);
        router.call(request)
    });
    let _ = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HANDSHAKE_TIMEOUT)
        .serve_connection(TokioIo::new(stream), service)
        .with_upgrades()
        .await;
}
