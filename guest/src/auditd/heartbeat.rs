//! Whether records still reach the log. Each heartbeat sends a record through the kernel, and the
//! next heartbeat checks that the log has grown.

use std::{
    io, mem,
    os::fd::OwnedFd,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use paddock_protocol::guest::{HEARTBEAT, Reply};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};
use tokio::{task::spawn_blocking, time::timeout};

const AUDIT_GET: u16 = 1000;
const AUDIT_TRUSTED_APP: u16 = 1121;
const HEADER_BYTES: usize = 16;
/// Where `struct audit_status` has its count of lost records.
const LOST_OFFSET: usize = HEADER_BYTES + 24;
/// A busy machine may keep auditd waiting for a while.
const MAX_SILENT_BEATS: u32 = 3;

/// How many of the kernel's lost records the host has been told of.
static REPORTED_LOST: AtomicU32 = AtomicU32::new(0);

pub struct Heartbeat {
    /// `None` in a container, which shares someone else's kernel.
    netlink: Option<OwnedFd>,
    log_length: u64,
    silent_beats: u32,
    lost: u32,
}

impl Heartbeat {
    pub fn new() -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let open = || {
            net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, Some(netlink::AUDIT))
        };
        let netlink = super::is_enabled().then(open).transpose()?;
        Ok(Self { netlink, log_length: 0, silent_beats: 0, lost: REPORTED_LOST.load(Relaxed) })
    }

    pub async fn beat(&mut self, log_length: u64, is_full: bool) -> Reply {
        // The connection is still open, so the previous heartbeat has reached the host.
        REPORTED_LOST.store(self.lost, Relaxed);
        let lost_before = self.lost;
        if let Some(netlink) = &self.netlink {
            let has_grown = mem::replace(&mut self.log_length, log_length) != log_length;
            self.silent_beats = if has_grown { 0 } else { self.silent_beats + 1 };
            self.lost = read_lost_count(netlink).unwrap_or(lost_before);
            // The kernel makes a sender sleep while the audit backlog is full.
            if let Ok(netlink) = netlink.try_clone() {
                let _ = timeout(HEARTBEAT, spawn_blocking(move || probe(&netlink))).await;
            }
        }
        let trouble = if is_full {
            Some("its log has filled up".to_owned())
        } else if self.silent_beats >= MAX_SILENT_BEATS {
            Some("auditd has stopped".to_owned())
        } else {
            None
        };
        Reply::Heartbeat { trouble, lost: self.lost.saturating_sub(lost_before) }
    }
}

/// Sends a record for the log, and asks for the kernel's status even if that record is refused.
fn probe(netlink: &OwnedFd) {
    let _ = send(netlink, AUDIT_TRUSTED_APP, b"paddock-heartbeat\0\0\0");
    let _ = send(netlink, AUDIT_GET, &[]);
}

fn send(netlink: &OwnedFd, kind: u16, payload: &[u8]) -> io::Result<usize> {
    let length = (HEADER_BYTES + payload.len()) as u32;
    let request = libc::NLM_F_REQUEST as u16;
    let message =
        [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &request.to_ne_bytes(), &[0; 8], payload];
    Ok(net::send(netlink, &message.concat(), SendFlags::empty())?)
}

/// Reads the status that the previous [`probe`] asked for.
fn read_lost_count(netlink: &OwnedFd) -> Option<u32> {
    let mut answer = [0; 256];
    let mut lost = None;
    while net::recv(netlink, &mut answer, RecvFlags::DONTWAIT).is_ok() {
        if answer[4..6] == AUDIT_GET.to_ne_bytes() {
            lost = answer[LOST_OFFSET..].first_chunk().copied().map(u32::from_ne_bytes);
        }
    }
    lost
}
