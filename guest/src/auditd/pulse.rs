//! Whether records still reach the log. Each beat sends one through the kernel, and looks for it.

use std::{
    io,
    os::fd::OwnedFd,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use paddock_protocol::guest::Reply;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

const GET_STATUS: u16 = 1000;
const TRUSTED_APP: u16 = 1121;
const HEADER_BYTES: usize = 16;
/// In `struct audit_status`.
const LOST_OFFSET: usize = HEADER_BYTES + 24;
/// A busy machine may keep auditd waiting for a while.
const PATIENCE: u32 = 3;

/// How many of the kernel's losses the host has been told of.
static REPORTED: AtomicU32 = AtomicU32::new(0);

pub struct Pulse {
    /// `None` in a container, whose kernel is not ours to ask.
    kernel: Option<OwnedFd>,
    length: u64,
    silent_beats: u32,
    lost: u32,
}

impl Pulse {
    pub fn new() -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let open = || {
            net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, Some(netlink::AUDIT))
        };
        let kernel = super::is_on().then(open).transpose()?;
        Ok(Self { kernel, length: 0, silent_beats: 0, lost: REPORTED.load(Relaxed) })
    }

    pub async fn beat(&mut self, log_length: u64, is_full: bool) -> Reply {
        // The connection has outlasted the last beat, so that one has arrived.
        REPORTED.store(self.lost, Relaxed);
        let before = self.lost;
        if let Some(kernel) = &self.kernel {
            let has_grown = std::mem::replace(&mut self.length, log_length) != log_length;
            self.silent_beats = if has_grown { 0 } else { self.silent_beats + 1 };
            self.lost = lost(kernel).unwrap_or(before);
            // The kernel makes a sender sleep while its backlog is full.
            if let Ok(kernel) = kernel.try_clone() {
                let _ = tokio::time::timeout(
                    super::HEARTBEAT,
                    tokio::task::spawn_blocking(move || {
                        send(&kernel, TRUSTED_APP, b"paddock-heartbeat\0\0\0").and(send(
                            &kernel,
                            GET_STATUS,
                            &[],
                        ))
                    }),
                )
                .await;
            }
        }
        let trouble = match (is_full, self.silent_beats >= PATIENCE) {
            (true, _) => Some("its log has filled up".to_owned()),
            (_, true) => Some("auditd has stopped".to_owned()),
            _ => None,
        };
        Reply::Heartbeat { trouble, lost: self.lost.saturating_sub(before) }
    }
}

fn send(kernel: &OwnedFd, kind: u16, payload: &[u8]) -> io::Result<usize> {
    let length = (HEADER_BYTES + payload.len()) as u32;
    let request = libc::NLM_F_REQUEST as u16;
    let message =
        [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &request.to_ne_bytes(), &[0; 8], payload];
    Ok(net::send(kernel, &message.concat(), SendFlags::empty())?)
}

/// From the answer to the last beat's question.
fn lost(kernel: &OwnedFd) -> Option<u32> {
    let (mut answer, mut lost) = ([0; 256], None);
    while net::recv(kernel, &mut answer, RecvFlags::DONTWAIT).is_ok() {
        if answer[4..6] == GET_STATUS.to_ne_bytes() {
            lost = answer[LOST_OFFSET..].first_chunk().copied().map(u32::from_ne_bytes);
        }
    }
    lost
}
