//! Limits for each network address, so that no single peer can lock the others out.

use std::{
    collections::HashMap,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    time::sleep,
};

use super::clock;

/// The most addresses that a [`RateLimit`] remembers.
const MAX_ADDRESSES: usize = 65_536;
const BACKLOG: u32 = 1024;

#[derive(Clone, Copy)]
pub struct Peer {
    pub address: std::net::IpAddr,
    pub has_tls: bool,
}

/// Limits the connections that are open at once, in all and from each address.
#[derive(Clone)]
pub struct ConnectionLimit {
    total: usize,
    per_address: usize,
    open: Arc<Mutex<Vec<IpAddr>>>,
}

/// Counts as one open connection until it is dropped.
pub struct Permit {
    limit: ConnectionLimit,
    source: IpAddr,
}

/// Counts each address's attempts during the present minute.
#[derive(Default)]
pub struct RateLimit(Mutex<Minute>);

#[derive(Default)]
struct Minute {
    number: i64,
    counts: HashMap<IpAddr, u32>,
}

impl ConnectionLimit {
    pub fn new(total: usize, per_address: usize) -> Self {
        Self { total, per_address, open: Arc::default() }
    }

    pub fn admit(&self, peer: IpAddr) -> Option<Permit> {
        let source = source(peer);
        let mut open = self.open.lock().unwrap_or_else(PoisonError::into_inner);
        let from_source = open.iter().filter(|other| **other == source).count();
        if open.len() >= self.total || from_source >= self.per_address {
            return None;
        }
        open.push(source);
        Some(Permit { limit: self.clone(), source })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut open = self.limit.open.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(index) = open.iter().position(|other| *other == self.source) {
            open.swap_remove(index);
        }
    }
}

impl RateLimit {
    /// Counts one attempt, and says whether the peer is still within `per_minute`.
    pub fn admit(&self, peer: IpAddr, per_minute: u32) -> bool {
        let number = clock::now().timestamp() / 60;
        let mut minute = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if minute.number != number || minute.counts.len() >= MAX_ADDRESSES {
            *minute = Minute { number, ..Minute::default() };
        }
        let count = minute.counts.entry(source(peer)).or_default();
        *count += 1;
        *count <= per_minute
    }
}

/// The address that a peer is counted under. Whoever has one IPv6 address has its whole /64.
pub fn source(peer: IpAddr) -> IpAddr {
    match peer.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    }
}

/// `[::]` takes IPv4 too, whatever the system's default is, and also on a kernel that has IPv6 turned off.
pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(_) => match TcpSocket::new_v6() {
            Err(_) if address.ip().is_unspecified() => {
                return listen((Ipv4Addr::UNSPECIFIED, address.port()).into());
            }
            socket => socket?,
        },
    };
    if address.is_ipv6() {
        rustix::net::sockopt::set_ipv6_v6only(&socket, false)?;
    }
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// Accepts a connection, waiting out a shortage of file descriptors.
pub async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok((stream, peer)) => {
                let _ = stream.set_nodelay(true);
                return (stream, SocketAddr::new(peer.ip().to_canonical(), peer.port()));
            }
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                sleep(Duration::from_millis(200)).await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_listener_on_every_ipv6_address_takes_ipv4_and_shows_its_peers_plainly() {
        let listener = listen("[::]:0".parse().unwrap()).unwrap();
        let port = listener.local_addr().unwrap().port();
        let _client = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await.unwrap();
        assert_eq!(accept(&listener).await.1.ip(), Ipv4Addr::LOCALHOST);
    }

    #[test]
    fn one_network_cannot_take_every_connection() {
        let limit = ConnectionLimit::new(3, 2);
        let admit = |address: &str| limit.admit(address.parse().unwrap());
        let first = admit("2001:db8::1").unwrap();
        let _second = admit("2001:db8::2").unwrap();
        assert!(admit("2001:db8::3").is_none());
        let _other = admit("192.0.2.1").unwrap();
        assert!(admit("192.0.2.2").is_none());
        drop(first);
        assert!(admit("2001:db8::3").is_some());
    }
}
