//! Records what nftables rejected before reaching a listener: UDP, ICMP and all of IPv6.

use std::{net::IpAddr, os::fd::OwnedFd, sync::Arc};

use etherparse::{IpNumber, LaxIpSlice};
use paddock_protocol::{
    event::{Connect, Detail, Gap},
    policy::Verdict,
};
use tokio::io::{Interest, unix::AsyncFd};

use super::session::Session;
use crate::network::nflog;

pub(super) async fn record(session: Arc<Session>, socket: AsyncFd<OwnedFd>) {
    let mut buffer = vec![0; 16 * 1024];
    let mut expected = 0;
    loop {
        let read = |socket: &OwnedFd| Ok(rustix::io::read(socket, &mut buffer[..])?);
        // An overflow is an error here, and shows below as a jump in the sequence.
        let length = socket.async_io(Interest::READABLE, read).await.unwrap_or(0);
        let packets = nflog::packets(&buffer[..length]);
        session.admit_events(packets.len().max(1)).await;
        for (sequence, packet) in packets {
            if sequence != expected {
                let reason = "packets were rejected faster than they could be recorded".to_owned();
                let lost = Some(sequence.wrapping_sub(expected).into());
                session.record(Detail::Gap(Gap { reason, lost }));
            }
            expected = sequence.wrapping_add(1);
            if let Some((address, protocol, port)) = describe(&packet) {
                session.record(Detail::Connect(rejected(&session, address, protocol, port)));
            }
        }
    }
}

fn describe(packet: &[u8]) -> Option<(IpAddr, String, u16)> {
    let (ip, _) = LaxIpSlice::from_slice(packet).ok()?;
    let port =
        ip.payload().payload.get(2..4).map_or(0, |port| u16::from_be_bytes([port[0], port[1]]));
    let (protocol, port) = match ip.payload_ip_number() {
        IpNumber::TCP => ("tcp".to_owned(), port),
        IpNumber::UDP => ("udp".to_owned(), port),
        IpNumber::ICMP | IpNumber::IPV6_ICMP => ("icmp".to_owned(), 0),
        IpNumber(other) => (other.to_string(), 0),
    };
    Some((ip.destination_addr(), protocol, port))
}

fn rejected(session: &Session, address: IpAddr, protocol: String, port: u16) -> Connect {
    let reason = match (address, protocol.as_str(), port) {
        (IpAddr::V6(_), ..) => "sessions have no IPv6",
        (_, "tcp", _) | (_, "udp", 53) => "the session is opening connections too fast",
        _ => "only TCP leaves a session",
    };
    Connect {
        destination: session.destination(address).to_string(),
        port,
        protocol,
        verdict: Verdict::Denied,
        rule: None,
        reason: Some(reason.to_owned()),
        remedy: None,
        address: None,
        bytes_sent: 0,
        bytes_received: 0,
        open: false,
    }
}
