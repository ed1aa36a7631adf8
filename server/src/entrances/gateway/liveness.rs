//! Noticing that a client has vanished. Until then, the client's terminal counts as attached.
//!
//! Only TCP is asked. A libssh2 client answers no SSH keepalive while its program is busy elsewhere.
//! `TCP_USER_TIMEOUT` would also drop a client that is alive but has stopped reading.
#![allow(unsafe_code)]

use std::{
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    time::Duration,
};

use rustix::net::sockopt;
use tokio::{net::TcpStream, time::sleep};

/// A client is gone when this many packets in a row have had no answer.
const PROBES: u8 = 3;

pub struct Liveness {
    socket: OwnedFd,
    limit: Duration,
    interval: Duration,
}

impl Liveness {
    /// Has the kernel probe an idle connection, and end that connection after `limit` without an answer.
    pub fn watch(stream: &TcpStream, limit: Duration) -> io::Result<Self> {
        let interval = (limit / u32::from(PROBES + 1))
            .clamp(Duration::from_secs(1), Duration::from_secs(3600));
        sockopt::set_tcp_keepidle(stream, interval)?;
        sockopt::set_tcp_keepintvl(stream, interval)?;
        sockopt::set_tcp_keepcnt(stream, PROBES.into())?;
        sockopt::set_socket_keepalive(stream, true)?;
        Ok(Self { socket: stream.as_fd().try_clone_to_owned()?, limit, interval })
    }

    /// Covers a connection with output under way, which the kernel would keep for a quarter of an hour.
    pub async fn until_vanished(&self) {
        while self.info().is_ok_and(|info| !self.has_vanished(&info)) {
            sleep(self.interval).await;
        }
    }

    fn has_vanished(&self, info: &libc::tcp_info) -> bool {
        let silence = Duration::from_millis(info.tcpi_last_ack_recv.into());
        silence >= self.limit && info.tcpi_retransmits.max(info.tcpi_probes) >= PROBES
    }

    fn info(&self) -> io::Result<libc::tcp_info> {
        // SAFETY: the structure holds only integers, for which zero is a value.
        let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
        let mut length = size_of_val(&info) as libc::socklen_t;
        let socket = self.socket.as_raw_fd();
        let buffer = (&raw mut info).cast();
        // SAFETY: the kernel writes at most `length` bytes, which is the size of `info`.
        match unsafe {
            libc::getsockopt(socket, libc::IPPROTO_TCP, libc::TCP_INFO, buffer, &mut length)
        } {
            0 => Ok(info),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
