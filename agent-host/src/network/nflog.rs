//! NFLOG, by which nftables passes on the packets that it rejects.

use std::{os::fd::OwnedFd, time::Duration};

use anyhow::{Result, bail};
use netlink_packet_core::{NetlinkMessage, NetlinkPayload};
use netlink_packet_netfilter::{
    NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
    nflog::{ConfigCmd, ConfigFlags, ConfigMode, PacketNla, Timeout, ULogMessage, config_request},
};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

/// Enough of each packet for its addresses and ports.
const COPIED_BYTES: u32 = 128;

/// Opens a socket that receives this NFLOG group. Opening takes root, and reading does not.
pub fn subscribe(group: u16) -> Result<OwnedFd> {
    let family = AddressFamily::NETLINK;
    let protocol = Some(netlink::NETFILTER);
    let socket = net::socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?;
    let settings = vec![
        ConfigCmd::Bind.into(),
        ConfigFlags::SEQ.into(),
        ConfigMode::new_packet(COPIED_BYTES).into(),
        Timeout::from(Duration::from_millis(10)).into(),
    ];
    let request = config_request(NetfilterProtoFamily::IPv4, group, settings);
    let mut buffer = vec![0; request.buffer_len()];
    request.serialize(&mut buffer);
    net::send(&socket, &buffer, SendFlags::empty())?;
    // The kernel has answered by the time that `send` returns.
    let mut answer = [0; 1024];
    let (length, _) = net::recv(&socket, &mut answer, RecvFlags::DONTWAIT)?;
    match NetlinkMessage::<NetfilterMessage>::deserialize(&answer[..length])?.payload {
        NetlinkPayload::Error(error) if error.code.is_some() => bail!("cannot read NFLOG: {error}"),
        _ => Ok(socket),
    }
}

/// The packets in what was read from the socket, each after its sequence number.
pub fn packets(mut bytes: &[u8]) -> Vec<(u32, Vec<u8>)> {
    let mut packets = Vec::new();
    while let Ok(message) = NetlinkMessage::<NetfilterMessage>::deserialize(bytes) {
        bytes =
            bytes.get((message.header.length as usize).next_multiple_of(4)..).unwrap_or_default();
        let NetlinkPayload::InnerMessage(message) = message.payload else { continue };
        let NetfilterMessageInner::ULog(ULogMessage::Packet(attributes)) = message.inner else {
            continue;
        };
        let mut packet = (0, Vec::new());
        for attribute in attributes {
            match attribute {
                PacketNla::Seq(sequence) => packet.0 = sequence,
                PacketNla::Payload(payload) => packet.1 = payload,
                _ => {}
            }
        }
        packets.push(packet);
    }
    packets
}
