//! A TLS stream to a destination, as hyper needs it.

use std::{
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use rustls::AlertDescription;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::egress::{error::ProxyError, upstream::SecureStream};

/// Whether a server has demanded a client certificate.
///
/// In TLS 1.3 that alert comes only after the handshake has seemed to end. `h2` turns the error
/// into text, so the stream notes the alert while it still has a type.
#[derive(Clone, Default)]
pub struct CertificateDemand(Arc<AtomicBool>);

impl CertificateDemand {
    /// Replaces the error of a connection that broke for this cause.
    pub fn explain(&self, error: ProxyError) -> ProxyError {
        if self.0.load(Relaxed) {
            ProxyError::Tls("it asks for a client certificate".to_owned())
        } else {
            error
        }
    }

    fn note(&self, error: &io::Error) {
        let cause = error.get_ref().and_then(|cause| cause.downcast_ref());
        if let Some(rustls::Error::AlertReceived(AlertDescription::CertificateRequired)) = cause {
            self.0.store(true, Relaxed);
        }
    }
}

pub struct OriginStream {
    stream: SecureStream,
    demand: CertificateDemand,
    /// The error of a read that had got data before it.
    failure: Option<io::Error>,
}

impl OriginStream {
    pub fn new(stream: SecureStream, demand: CertificateDemand) -> Self {
        Self { stream, demand, failure: None }
    }

    /// Takes all the records that have arrived. A download otherwise passes through every stage a record at a time.
    fn poll_records(
        &mut self,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if let Some(error) = self.failure.take() {
            return Poll::Ready(Err(error));
        }
        let mut filled = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(context, buffer))?;
        while std::mem::replace(&mut filled, buffer.filled().len()) < filled
            && buffer.remaining() > 0
        {
            if let Poll::Ready(Err(error)) = Pin::new(&mut self.stream).poll_read(context, buffer) {
                self.failure = Some(error);
            }
        }
        Poll::Ready(Ok(()))
    }

    pub fn is_http2(&self) -> bool {
        self.stream.get_ref().1.alpn_protocol() == Some(b"h2")
    }
}

impl AsyncRead for OriginStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll_records(context, buffer).map(|read| match read {
            // Many servers end an HTTP/1 body by closing the socket, without a `close_notify`.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof && !self.is_http2() => {
                Ok(())
            }
            read => read.inspect_err(|error| self.demand.note(error)),
        })
    }
}

impl AsyncWrite for OriginStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffers: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(context, buffers)
    }

    /// `h2` then sends a frame's header and its data in one record.
    fn is_write_vectored(&self) -> bool {
        self.is_http2()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
