//! Counts what a guest sends and receives, and holds its session to its bandwidth.

use std::{
    io,
    pin::Pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use paddock_protocol::Mebibytes;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::{Instant, Sleep, sleep_until},
};

use crate::lock;

/// How far ahead of its rate a session may get.
const BURST: Duration = Duration::from_millis(250);

pub struct Bandwidth {
    /// 0 for no limit.
    bytes_per_second: AtomicU64,
    paid_until: Mutex<Instant>,
}

impl Bandwidth {
    pub fn new(limit: Option<Mebibytes>) -> Self {
        Self {
            bytes_per_second: AtomicU64::new(limit.map_or(0, Mebibytes::bytes)),
            paid_until: Mutex::new(Instant::now()),
        }
    }

    pub fn set(&self, limit: Option<Mebibytes>) {
        self.bytes_per_second.store(limit.map_or(0, Mebibytes::bytes), Relaxed);
    }

    /// Returns until when the stream must rest, if at all.
    fn spend(&self, bytes: usize) -> Option<Instant> {
        let rate = std::num::NonZero::new(self.bytes_per_second.load(Relaxed))?;
        let now = Instant::now();
        let mut paid_until = lock(&self.paid_until);
        *paid_until =
            now.max(*paid_until) + Duration::from_secs_f64(bytes as f64 / rate.get() as f64);
        (*paid_until > now + BURST).then(|| *paid_until - BURST)
    }
}

#[derive(Default)]
pub struct Totals {
    pub sent: AtomicU64,
    pub received: AtomicU64,
}

/// One connection's.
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
        let mut rest = Rest::default();
        rest.pay(bytes, total, &self.bandwidth);
        std::future::poll_fn(|context| rest.poll(context)).await;
    }
}

/// The guest's side of a connection whose bytes we read.
pub struct Metered<S> {
    stream: S,
    meter: Meter,
    /// One for each direction, as each may have a task of its own to wake.
    rests: [Rest; 2],
}

#[derive(Default)]
struct Rest(Option<Pin<Box<Sleep>>>);

impl Rest {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<()> {
        if let Some(sleep) = &mut self.0 {
            ready!(sleep.as_mut().poll(context));
            self.0 = None;
        }
        Poll::Ready(())
    }

    fn pay(&mut self, bytes: usize, total: &AtomicU64, bandwidth: &Bandwidth) {
        total.fetch_add(bytes as u64, Relaxed);
        self.0 = bandwidth.spend(bytes).map(|until| Box::pin(sleep_until(until)));
    }
}

impl<S> Metered<S> {
    pub fn new(stream: S, meter: Meter) -> Self {
        Self { stream, meter, rests: Default::default() }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Metered<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { stream, meter: Meter { totals, bandwidth }, rests: [rest, _] } = self.get_mut();
        let before = buffer.filled().len();
        ready!(rest.poll(context));
        ready!(Pin::new(stream).poll_read(context, buffer))?;
        rest.pay(buffer.filled().len() - before, &totals.sent, bandwidth);
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Metered<S> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let Self { stream, meter: Meter { totals, bandwidth }, rests: [_, rest] } = self.get_mut();
        ready!(rest.poll(context));
        let length = ready!(Pin::new(stream).poll_write(context, bytes))?;
        rest.pay(length, &totals.received, bandwidth);
        Poll::Ready(Ok(length))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
