//! The API's port. It speaks TLS to everyone, and also plain HTTP to this machine.

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::{Router, http::StatusCode};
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
    sync::Semaphore,
    time::timeout,
};
use tokio_rustls::TlsAcceptor;

use super::router;
use crate::{
    error::Error,
    platform::{
        app::App,
        peers::{Peer, accept},
    },
};

const MAX_CONNECTIONS: usize = 8192;
/// For the TLS handshake, and for each request's head.
const GREETING_LIMIT: Duration = Duration::from_secs(30);
const TLS_HANDSHAKE: u8 = 22;

pub async fn serve(app: Arc<App>, listener: TcpListener) -> Infallible {
    let (tls, router) = (TlsAcceptor::from(app.keys.tls.clone()), router::router(app));
    let refusal = Router::new().fallback(async || {
        Error::new(
            StatusCode::BAD_REQUEST,
            "tls_required",
            "plain HTTP works on loopback only. Use https://",
        )
    });
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let place = places.clone().acquire_owned().await;
        let (stream, peer) = accept(&listener).await;
        let is_local = peer.ip().to_canonical().is_loopback();
        let plain = if is_local { router.clone() } else { refusal.clone() };
        let (tls, router) = (tls.clone(), router.clone());
        tokio::spawn(async move {
            let mut first = [0];
            match timeout(GREETING_LIMIT, stream.peek(&mut first)).await {
                Ok(Ok(1)) if first[0] == TLS_HANDSHAKE => {
                    if let Ok(Ok(stream)) = timeout(GREETING_LIMIT, tls.accept(stream)).await {
                        serve_http(stream, Peer { address: peer.ip(), has_tls: true }, router)
                            .await;
                    }
                }
                Ok(Ok(1)) => {
                    serve_http(stream, Peer { address: peer.ip(), has_tls: false }, plain).await
                }
                _ => {}
            }
            drop(place);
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
        .header_read_timeout(GREETING_LIMIT)
        .serve_connection(TokioIo::new(stream), service)
        .with_upgrades()
        .await;
}
