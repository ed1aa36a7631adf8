//! HTTP/2 with a guest. This module uses `h2` directly, since hyper cannot answer `Expect:
//! 100-continue` there.

use std::{
    future::poll_fn,
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use h2::{Reason, RecvStream, SendStream, server::SendResponse};
use http::{Request, Response, StatusCode, header};
use http_body_util::BodyExt;
use hyper::body::{Body, Frame};
use tokio::{task::JoinSet, time::timeout};

use super::escape::{self, Http2};
use crate::egress::{
    connection::Connection,
    http::{
        body::ProxyBody,
        exchange,
        head::header_text,
        limits::{HEAD_TIMEOUT, MAX_HEAD_BYTES, STREAM_WINDOW, STREAMS_PER_CONNECTION},
        origin::Transport,
        relay::{Outcome, Relay, SessionState},
    },
    sockets::Duplex,
};

/// HTTP/1's connection headers, which HTTP/2 forbids.
const CONNECTION_HEADERS: &[&str] =
    &["connection", "keep-alive", "proxy-connection", "te", "transfer-encoding", "upgrade"];

pub(in crate::egress) async fn serve(
    shared: &Arc<SessionState>,
    connection: &Arc<Connection>,
    guest: impl Duplex,
    transport: Transport,
) -> Outcome {
    let relay = Relay::new(shared, connection, transport);
    let (reader, writer) = tokio::io::split(guest);
    let handshake = h2::server::Builder::new()
        .max_header_list_size(MAX_HEAD_BYTES as u32)
        // With no table, escaping one request's path cannot change what a later request refers to.
        .header_table_size(0)
        .max_concurrent_streams(STREAMS_PER_CONNECTION)
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(STREAMS_PER_CONNECTION * STREAM_WINDOW)
        .max_send_buffer_size(STREAM_WINDOW as usize)
        .handshake(tokio::io::join(escape::targets(reader, Http2::default()), writer));
    let serving = async {
        let Ok(Ok(mut guest)) = timeout(HEAD_TIMEOUT, handshake).await else { return };
        let mut streams = JoinSet::new();
        while let Some(Ok((request, responder))) = guest.accept().await {
            while streams.try_join_next().is_some() {}
            streams.spawn(paddock_heap::inherit(serve_stream(relay.clone(), request, responder)));
        }
    };
    relay.supervise(serving).await
}

async fn serve_stream(
    relay: Arc<Relay>,
    request: Request<RecvStream>,
    mut responder: SendResponse<Bytes>,
) -> Result<(), h2::Error> {
    if header_text(request.headers(), header::EXPECT) == "100-continue" {
        let mut interim = Response::new(());
        *interim.status_mut() = StatusCode::CONTINUE;
        responder.send_informational(interim)?;
    }
    let request = request.map(|stream| ProxyBody::new(RequestBody { stream, has_data_left: true }));
    let response = tokio::select! {
        response = exchange::respond(&relay, request) => response,
        reset = poll_fn(|context| responder.poll_reset(context)) => return reset.map(drop),
    };
    let (mut head, body) = response.into_parts();
    CONNECTION_HEADERS.iter().for_each(|name| drop(head.headers.remove(*name)));
    let stream = responder.send_response(Response::from_parts(head, ()), body.is_end_stream())?;
    if body.is_end_stream() { Ok(()) } else { send_body(stream, body).await }
}

async fn send_body(mut stream: SendStream<Bytes>, mut body: ProxyBody) -> Result<(), h2::Error> {
    loop {
        let frame = tokio::select! {
            biased;
            frame = body.frame() => frame,
            reset = poll_fn(|context| stream.poll_reset(context)) => return reset.map(drop),
        };
        match frame.map(|frame| frame.map(Frame::into_data)) {
            Some(Ok(Ok(bytes))) => send_data(&mut stream, bytes).await?,
            Some(Ok(Err(frame))) => {
                return stream.send_trailers(frame.into_trailers().unwrap_or_default());
            }
            Some(Err(_)) => {
                stream.send_reset(Reason::INTERNAL_ERROR);
                return Ok(());
            }
            None => return stream.send_data(Bytes::new(), true),
        }
    }
}

/// Waits for the guest's window, so that a guest that does not read fills no memory.
async fn send_data(stream: &mut SendStream<Bytes>, mut bytes: Bytes) -> Result<(), h2::Error> {
    while !bytes.is_empty() {
        stream.reserve_capacity(bytes.len());
        while stream.capacity() == 0 {
            poll_fn(|context| stream.poll_capacity(context)).await.ok_or(Reason::CANCEL)??;
        }
        stream.send_data(bytes.split_to(stream.capacity().min(bytes.len())), false)?;
    }
    Ok(())
}

struct RequestBody {
    stream: RecvStream,
    has_data_left: bool,
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        if self.has_data_left {
            match ready!(self.stream.poll_data(context)).transpose().map_err(io::Error::other)? {
                Some(bytes) => {
                    let _ = self.stream.flow_control().release_capacity(bytes.len());
                    return Poll::Ready(Some(Ok(Frame::data(bytes))));
                }
                None => self.has_data_left = false,
            }
        }
        let trailers = ready!(self.stream.poll_trailers(context)).map_err(io::Error::other)?;
        Poll::Ready(trailers.map(|trailers| Ok(Frame::trailers(trailers))))
    }

    fn is_end_stream(&self) -> bool {
        self.stream.is_end_stream()
    }
}
