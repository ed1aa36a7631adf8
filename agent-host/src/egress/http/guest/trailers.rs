//! Writes a response's trailers in HTTP/1.
//!
//! hyper writes only the trailers that the response's head has announced, and only if the request
//! has asked for trailers. Servers such as nginx and gRPC's announce none. So hyper ends the body
//! without trailers, and this writer inserts them as the last chunk goes by.

use std::{
    io,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
};

use bytes::{Buf, BytesMut};
use http::HeaderMap;
use tokio::io::AsyncWrite;

use crate::lock;

const LAST_CHUNK: &[u8] = b"0\r\n\r\n";

/// The trailers of the response that is just ending.
#[derive(Clone, Default)]
pub struct PendingTrailers(Arc<Mutex<Option<Vec<u8>>>>);

impl PendingTrailers {
    pub fn set(&self, trailers: &HeaderMap) {
        let lines = trailers.iter().flat_map(|(name, value)| {
            [name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat()
        });
        *lock(&self.0) = Some(lines.collect());
    }
}

pub struct TrailerWriter<W> {
    writer: W,
    pending: PendingTrailers,
    /// What hyper still had to write when the body ended, which its own buffer bounds.
    tail: BytesMut,
}

impl<W> TrailerWriter<W> {
    pub fn new(writer: W, pending: PendingTrailers) -> Self {
        Self { writer, pending, tail: BytesMut::new() }
    }
}

impl<W: AsyncWrite + Unpin> TrailerWriter<W> {
    fn poll_tail(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.tail.is_empty() {
            let written = ready!(Pin::new(&mut self.writer).poll_write(context, &self.tail))?;
            if written == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            self.tail.advance(written);
        }
        Poll::Ready(Ok(()))
    }
}

impl<W: AsyncWrite + Unpin> AsyncWrite for TrailerWriter<W> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_tail(context))?;
        // Without vectored writes, hyper offers all that it has in one piece.
        let lines = lock(&self.pending.0).take();
        match (lines, bytes.strip_suffix(LAST_CHUNK)) {
            (Some(lines), Some(before)) => {
                self.tail = [before, b"0\r\n", &lines, b"\r\n"].concat().as_slice().into();
                Poll::Ready(Ok(bytes.len()))
            }
            _ => Pin::new(&mut self.writer).poll_write(context, bytes),
        }
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_tail(context))?;
        Pin::new(&mut self.writer).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_tail(context))?;
        Pin::new(&mut self.writer).poll_shutdown(context)
    }
}
