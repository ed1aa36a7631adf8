//! A vsock connection that Firecracker carries without corrupting it.
//!
//! Linux puts a packet of about 32 KiB or more into several buffers. If the host's socket fills between
//! two of those buffers, Firecracker before 1.14 sends the first buffer twice. So each write here is
//! short enough for one buffer. See <https://github.com/firecracker-microvm/firecracker/issues/5475>.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_vsock::VsockStream;

/// Leaves room in 32 KiB for the packet's header and the kernel's bookkeeping.
const MAX_WRITE_BYTES: usize = 31 * 1024;

pub struct ShortWrites(pub VsockStream);

impl AsyncRead for ShortWrites {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl AsyncWrite for ShortWrites {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, &bytes[..bytes.len().min(MAX_WRITE_BYTES)])
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}
