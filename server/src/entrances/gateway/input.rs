//! What a client has sent on one channel, and the guest has not taken yet.
//!
//! russh refills a channel's window when data arrives, not when it is consumed, and waiting for
//! room would stall every channel of the connection. So data is always accepted at once, and the
//! connection keeps the window nearly shut while any channel is behind.

use bytes::{Bytes, BytesMut};
use paddock_protocol::guest::{Channel, MAX_CHUNK, Pipe};
use tokio::sync::watch;

use crate::error::{Error, Result};

/// Above this many bytes, a channel is behind.
const HIGH_WATER: usize = 2 << 20;
/// Only a client that ignores the window reaches this limit.
const MAX_BYTES: usize = 32 << 20;

#[derive(Clone, Default)]
pub struct Input(watch::Sender<Buffer>);

#[derive(Default)]
struct Buffer {
    bytes: BytesMut,
    has_ended: bool,
}

pub struct Overflow;

impl Input {
    pub fn push(&self, data: &[u8]) -> Result<(), Overflow> {
        let fits = self.0.borrow().bytes.len() + data.len() <= MAX_BYTES;
        fits.then(|| self.0.send_modify(|buffer| buffer.bytes.extend_from_slice(data)))
            .ok_or(Overflow)
    }

    pub fn end(&self) {
        self.0.send_modify(|buffer| buffer.has_ended = true);
    }

    pub fn len(&self) -> usize {
        self.0.borrow().bytes.len()
    }

    pub fn is_behind(&self) -> bool {
        self.len() > HIGH_WATER
    }

    /// Returns at the end of input, or when the guest wants no more.
    pub async fn send_to(&self, guest: &Channel) {
        while let Some(bytes) = self.next().await {
            if guest.write(Pipe::Stdin, bytes).await.is_err() {
                return;
            }
        }
        let _ = guest.end(None).await;
    }

    /// All of the input, for a command of the gateway's own.
    pub async fn read_to_end(&self, limit: usize) -> Result<Vec<u8>> {
        let mut all = Vec::new();
        while let Some(bytes) = self.next().await {
            all.extend(bytes);
            if all.len() > limit {
                return Err(Error::invalid(format!("the input is longer than {limit} bytes")));
            }
        }
        Ok(all)
    }

    /// The next chunk of input, or `None` at the end of input.
    async fn next(&self) -> Option<Bytes> {
        drop(
            self.0
                .subscribe()
                .wait_for(|buffer| buffer.has_ended || !buffer.bytes.is_empty())
                .await,
        );
        let mut chunk = BytesMut::new();
        self.0
            .send_modify(|buffer| chunk = buffer.bytes.split_to(buffer.bytes.len().min(MAX_CHUNK)));
        (!chunk.is_empty()).then(|| chunk.freeze())
    }
}
