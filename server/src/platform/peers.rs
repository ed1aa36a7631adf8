//! Limits for each network address, so that no single peer can lock the others out.

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv6Addr, SocketAddr},
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use tokio::{
    net::{TcpListener, TcpStream},
    time::sleep,
};

use super::clock;

/// The most addresses that a [`RateLimit`] remembers.
const MAX_ADDRESSES: usize = 65_536;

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
fn source(peer: IpAddr) -> IpAddr {
    match peer.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    }
}

/// Accepts a connection, waiting out a shortage of file descriptors.
pub async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok((stream, peer)) => {
                let _ = stream.set_nodelay(true);
                return (stream, peer);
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
