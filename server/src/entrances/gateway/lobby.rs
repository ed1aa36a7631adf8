//! Limits the connections that have not logged in yet, so that no one address can take all places.

use std::{
    net::{IpAddr, Ipv6Addr},
    sync::{Arc, Mutex},
};

const PLACES: usize = 1024;
const PLACES_PER_ADDRESS: usize = 64;

#[derive(Clone, Default)]
pub struct Lobby(Arc<Mutex<Vec<IpAddr>>>);

pub struct Place(Lobby, IpAddr);

impl Lobby {
    pub fn enter(&self, peer: IpAddr) -> Option<Place> {
        let source = match peer.to_canonical() {
            // Whoever has one IPv6 address has its whole /64.
            IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
            address => address,
        };
        let mut waiting = self.0.lock().ok()?;
        if waiting.len() >= PLACES
            || waiting.iter().filter(|other| **other == source).count() >= PLACES_PER_ADDRESS
        {
            return None;
        }
        waiting.push(source);
        Some(Place(self.clone(), source))
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        if let Ok(mut waiting) = self.0.0.lock()
            && let Some(index) = waiting.iter().position(|other| *other == self.1)
        {
            waiting.swap_remove(index);
        }
    }
}
