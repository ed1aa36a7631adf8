//! What every socket of the egress process has in common.

use std::{os::fd::OwnedFd, time::Duration};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    net::sockopt,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
};

pub trait Duplex: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Duplex for T {}

/// Accepts a connection, waiting out a shortage of file descriptors.
pub async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => return stream,
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

/// No added latency, and no connection kept for a peer that has vanished.
pub fn tune(stream: &TcpStream) {
    let _ = stream.set_nodelay(true);
    let _ = sockopt::set_socket_keepalive(stream, true);
    let _ = sockopt::set_tcp_keepidle(stream, Duration::from_secs(120));
}

/// Whether the peer has finished sending (`RDHUP`), and whether the connection has failed (`ERR`).
pub fn state_of(socket: &OwnedFd) -> PollFlags {
    let mut sockets = [PollFd::new(socket, PollFlags::RDHUP)];
    let _ = poll(&mut sockets, Some(&Timespec::default()));
    sockets[0].revents()
}
