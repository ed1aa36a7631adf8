//! HTTP/1 with a guest, and what follows an upgrade.

use std::{
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderMap, Request, Response, header};
use hyper::{
    body::{Body, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{
    escape::{self, Http1},
    trailers::{PendingTrailers, TrailerWriter},
};
use crate::{
    egress::{
        connection::Connection,
        error::ProxyError,
        http::{
            body::{Filter, ProxyBody},
            exchange,
            head::content_length,
            limits::{HEAD_TIMEOUT, MAX_HEAD_BYTES, MAX_HEADERS},
            origin::Transport,
            relay::{Outcome, Relay, SessionState, Upgrade},
            secrets::scrub::Scrubber,
        },
        sockets::Duplex,
    },
    lock,
};

/// How much of a response with a length is read ahead, to see whether trailers follow.
const READ_AHEAD_BYTES: usize = 64 * 1024;
const READ_AHEAD_TIMEOUT: Duration = Duration::from_millis(250);

pub(in crate::egress) async fn serve(
    shared: &Arc<SessionState>,
    connection: &Arc<Connection>,
    guest: impl Duplex,
    transport: Transport,
) -> Outcome {
    let relay = Relay::new(shared, connection, transport);
    let trailers = PendingTrailers::default();
    let (reader, writer) = tokio::io::split(guest);
    let guest = tokio::io::join(
        escape::targets(reader, Http1::default()),
        TrailerWriter::new(writer, trailers.clone()),
    );
    let service = service_fn(|request: Request<Incoming>| {
        let end = EndOfResponse { relay: relay.clone(), trailers: trailers.clone() };
        async move {
            let response = exchange::respond(&end.relay, request.map(ProxyBody::from)).await;
            frame(response, end).await
        }
    });
    let serving = async {
        let served = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_TIMEOUT)
            .max_buf_size(MAX_HEAD_BYTES)
            .max_header_size(MAX_HEAD_BYTES)
            .max_headers(MAX_HEADERS)
            .preserve_header_case(true)
            .auto_date_header(false)
            .half_close(true)
            .serve_connection(TokioIo::new(guest), service)
            .with_upgrades()
            .await;
        if let Err(error) = served
            && error.is_parse()
        {
            relay.note(&malformed(connection, &error));
        }
        let upgrade = lock(&relay.upgrade).take();
        if let Some(upgrade) = upgrade {
            relay.is_cut_short.store(carry(upgrade).await.is_err(), Relaxed);
        }
    };
    relay.supervise(serving).await
}

/// Trailers can follow only a body that is sent in chunks, and HTTP/2 lets a body with trailers
/// have a length as well.
async fn frame(
    response: Response<ProxyBody>,
    mut end: EndOfResponse,
) -> io::Result<Response<ProxyBody>> {
    let (mut head, mut body) = response.into_parts();
    let is_short = content_length(&head.headers).is_some_and(|length| length <= READ_AHEAD_BYTES);
    let has_trailers = head.headers.contains_key(header::TRAILER)
        || (is_short && body.has_trailers(READ_AHEAD_TIMEOUT).await.inspect_err(|_| end.fail())?);
    if has_trailers {
        head.headers.remove(header::CONTENT_LENGTH);
    }
    let is_whole = body.size_hint().exact().is_some();
    Ok(Response::from_parts(head, if is_whole { body } else { body.filtered(end) }))
}

fn malformed(connection: &Connection, error: &hyper::Error) -> ProxyError {
    if error.is_parse_too_large() {
        let kib = MAX_HEAD_BYTES / 1024;
        ProxyError::Refused(format!(
            "a request's head has more than {kib} KiB or {MAX_HEADERS} headers"
        ))
    } else if !connection.is_web()
        && !connection.session.rules().is_open(&connection.destination, connection.port)
    {
        connection.only_http()
    } else {
        ProxyError::Refused("the HTTP request is malformed".into())
    }
}

struct EndOfResponse {
    relay: Arc<Relay>,
    trailers: PendingTrailers,
}

impl Filter for EndOfResponse {
    fn data(&mut self, bytes: Bytes) -> Bytes {
        bytes
    }

    fn finish(&mut self, trailers: Option<&mut HeaderMap>) -> Bytes {
        if let Some(trailers) = trailers {
            self.trailers.set(&std::mem::take(trailers));
        }
        Bytes::new()
    }

    fn fail(&mut self) {
        self.relay.is_cut_short.store(true, Relaxed);
    }
}

async fn carry(Upgrade { guest, origin, scrubber, in_flight: _flight }: Upgrade) -> io::Result<()> {
    let (guest, origin) = tokio::try_join!(guest, origin).map_err(io::Error::other)?;
    let mut guest = TokioIo::new(guest);
    let mut origin = TokioIo::new(origin);
    let carried = match scrubber {
        Some(scrubber) => carry_scrubbed(guest, origin, scrubber).await,
        None => tokio::io::copy_bidirectional(&mut guest, &mut origin).await.map(drop),
    };
    // A peer that has said everything may close without a `close_notify`.
    let has_closed = |error: &io::Error| {
        matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::NotConnected)
    };
    carried.or_else(|error| if has_closed(&error) { Ok(()) } else { Err(error) })
}

async fn carry_scrubbed(
    guest: impl Duplex,
    origin: impl Duplex,
    mut scrubber: Scrubber,
) -> io::Result<()> {
    let (mut from_guest, mut to_guest) = tokio::io::split(guest);
    let (mut from_origin, mut to_origin) = tokio::io::split(origin);
    let up = async {
        tokio::io::copy(&mut from_guest, &mut to_origin).await?;
        to_origin.shutdown().await
    };
    let down = async {
        let mut buffer = vec![0; 16 * 1024];
        while let length @ 1.. = from_origin.read(&mut buffer).await? {
            to_guest.write_all(&scrubber.push(Bytes::copy_from_slice(&buffer[..length]))).await?;
            to_guest.flush().await?;
        }
        to_guest.write_all(&scrubber.release()).await?;
        to_guest.shutdown().await
    };
    tokio::try_join!(up, down).map(drop)
}
