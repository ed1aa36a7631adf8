//! Counts what a guest sends and receives, and holds its session to its bandwidth.

use std::{
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use paddock_protocol::Mebibytes;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::{Sleep, sleep_until},
};

use crate::platform::rate_limit::RateLimiter;

/// How far ahead of its rate a session may get.
const BURST: Duration = Duration::from_millis(250);

/// One session's limit, for both directions together.
pub struct Bandwidth(RateLimiter);

impl Bandwidth {
    pub fn new(limit: Option<Mebibytes>) -> Self {
        Self(RateLimiter::new(limit.map_or(0, Mebibytes::bytes), BURST))
    }

    pub fn set(&self, limit: Option<Mebibytes>) {
        self.0.set_rate(limit.map_or(0, Mebibytes::bytes));
    }
}

#[derive(Default)]
pub struct Totals {
    pub sent: AtomicU64,
    pub received: AtomicU64,
}

/// Charges one connection's bytes to its totals and to its session's bandwidth.
pub struct Meter {
    pub totals: Arc<Totals>,
    pub bandwidth: Arc<Bandwidth>,
}

impl Meter {
    pub async fn send(&self, bytes: usize) {
        self.pay(bytes, &self.totals.sent).await;
    }

    pub async fn receive(&self, bytes: usize) {
        self.pay(bytes, &self.totals.received).await;
    }

    async fn pay(&self, bytes: usize, total: &AtomicU64) {
        let mut delay = Delay::default();
        delay.pay(bytes, total, &self.bandwidth);
        std::future::poll_fn(|context| delay.poll(context)).await;
    }
}

/// The guest's side of a connection whose bytes the proxy reads.
pub struct Metered<S> {
    stream: S,
    meter: Meter,
    /// A delay for each direction, as each direction may have a task of its own to wake.
    delays: [Delay; 2],
}

#[derive(Default)]
struct Delay(Option<Pin<Box<Sleep>>>);

impl Delay {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<()> {
        if let Some(sleep) = &mut self.0 {
            ready!(sleep.as_mut().poll(context));
            self.0 = None;
        }
        Poll::Ready(())
    }

    fn pay(&mut self, bytes: usize, total: &AtomicU64, bandwidth: &Bandwidth) {
        total.fetch_add(bytes as u64, Relaxed);
        self.0 = bandwidth.0.charge(bytes).map(|until| Box::pin(sleep_until(until)));
    }
}

impl<S> Metered<S> {
    pub fn new(stream: S, meter: Meter) -> Self {
        Self { stream, meter, delays: Default::default() }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Metered<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { stream, meter: Meter { totals, bandwidth }, delays: [delay, _] } =
            self.get_mut();
        let before = buffer.filled().len();
        ready!(delay.poll(context));
        ready!(Pin::new(stream).poll_read(context, buffer))?;
        delay.pay(buffer.filled().len() - before, &totals.sent, bandwidth);
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Metered<S> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[io::IoSlice::new(bytes)])
    }

    /// TLS offers several records at once, which then take one system call.
    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffers: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let Self { stream, meter: Meter { totals, bandwidth }, delays: [_, delay] } =
            self.get_mut();
        ready!(delay.poll(context));
        let length = ready!(Pin::new(stream).poll_write_vectored(context, buffers))?;
        delay.pay(length, &totals.received, bandwidth);
        Poll::Ready(Ok(length))
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
