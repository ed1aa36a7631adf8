//! Which addresses are on the public internet. Whoever controls a name could otherwise point it at
//! one of our machines, their neighbours, or a cloud's metadata service.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket},
    sync::LazyLock,
};

use ipnet::IpNet;

/// IANA's special-purpose ranges, and all of IPv6 outside global unicast. The latter takes in the
/// prefixes that embed an IPv4 address.
#[rustfmt::skip]
const SPECIAL: &[&str] = &[
    "0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12",
    "192.0.0.0/24", "192.0.2.0/24", "192.88.99.0/24", "192.168.0.0/16", "198.18.0.0/15",
    "198.51.100.0/24", "203.0.113.0/24", "224.0.0.0/3",
    "::/3", "4000::/2", "8000::/1", "2001::/23", "2001:db8::/32", "2002::/16", "3fff::/20",
];

pub static SPECIAL_RANGES: LazyLock<Vec<IpNet>> =
    LazyLock::new(|| SPECIAL.iter().filter_map(|range| range.parse().ok()).collect());

pub fn is_special(address: IpAddr) -> bool {
    SPECIAL_RANGES.iter().any(|range| range.contains(&address.to_canonical()))
}

/// Whether `address` is this machine's. Asks the routing table, which sends nothing and is right
/// even for an address added just now: the way to one of the machine's own addresses starts from
/// that address.
pub fn is_local(address: IpAddr) -> bool {
    source_for(address).is_none_or(|route| route.is_ok_and(|from| from == address))
}

/// Whether this machine has a route to the internet by IPv4. Sends nothing.
pub fn has_ipv4() -> bool {
    has_default_route(Ipv4Addr::new(192, 0, 2, 1).into())
}

pub fn has_only_ipv6() -> bool {
    !has_ipv4() && has_default_route(Ipv6Addr::new(0x3fff, 0, 0, 0, 0, 0, 0, 1).into())
}

/// `unused` is an address for documentation, so only a default route leads there.
fn has_default_route(unused: IpAddr) -> bool {
    source_for(unused).is_some_and(|route| route.is_ok())
}

/// The address that a packet to `address` would come from. `None` if there is no socket to ask with.
fn source_for(address: IpAddr) -> Option<io::Result<IpAddr>> {
    let any: IpAddr =
        if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    Some(socket.connect((address, 9)).and_then(|()| Ok(socket.local_addr()?.ip())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_listed_range_is_in_force() {
        assert_eq!(SPECIAL_RANGES.len(), SPECIAL.len());
    }

    #[test]
    fn the_machine_knows_its_own_address() {
        assert!(is_local(Ipv4Addr::LOCALHOST.into()));
    }
}
