//! IP headers and the ICMP error for a packet that is too big.

use std::net::IpAddr;

use smoltcp::{
    phy::ChecksumCapabilities,
    wire::{
        Icmpv4Message, Icmpv4Packet, Icmpv6Message, Icmpv6Packet, IpProtocol, IpRepr, Ipv4Packet,
        Ipv6Packet,
    },
};

const ICMP_HEADER: usize = 8;
/// RFC 1812 4.3.2.3 and RFC 4443 2.4: as much of the packet as fits in the minimum MTU.
const QUOTED_V4: usize = 576 - 20 - ICMP_HEADER;
const QUOTED_V6: usize = 1280 - 40 - ICMP_HEADER;

/// The source, destination, protocol and payload of an IP packet.
pub(super) fn parse(packet: &[u8]) -> Option<(IpAddr, IpAddr, IpProtocol, &[u8])> {
    if packet.first()? >> 4 == 4 {
        let ip = Ipv4Packet::new_checked(packet).ok()?;
        let (source, destination) = (ip.src_addr().into(), ip.dst_addr().into());
        Some((source, destination, ip.next_header(), ip.payload()))
    } else {
        let ip = Ipv6Packet::new_checked(packet).ok()?;
        let (source, destination) = (ip.src_addr().into(), ip.dst_addr().into());
        Some((source, destination, ip.next_header(), ip.payload()))
    }
}

pub(super) fn wrap(from: IpAddr, to: IpAddr, protocol: IpProtocol, payload: &[u8]) -> Vec<u8> {
    let header = IpRepr::new(from.into(), to.into(), protocol, payload.len(), 64);
    let mut packet = vec![0; header.buffer_len()];
    header.emit(&mut packet[..], &ChecksumCapabilities::default());
    packet[header.header_len()..].copy_from_slice(payload);
    packet
}

/// What a router answers when `packet` exceeds the `mtu` of its next hop (RFC 1191, RFC 8201).
pub(crate) fn too_big(packet: &[u8], mtu: u16) -> Option<Vec<u8>> {
    let (sender, router, ..) = parse(packet)?;
    let quoted = if sender.is_ipv4() {
        QUOTED_V4
    } else {
        QUOTED_V6
    };
    let mut message = vec![0; ICMP_HEADER];
    message[6..].copy_from_slice(&mtu.to_be_bytes());
    message.extend(packet.iter().take(quoted));
    if let (IpAddr::V6(from), IpAddr::V6(to)) = (router, sender) {
        let mut icmp = Icmpv6Packet::new_unchecked(&mut message);
        icmp.set_msg_type(Icmpv6Message::PktTooBig);
        icmp.fill_checksum(&from, &to);
        return Some(wrap(router, sender, IpProtocol::Icmpv6, &message));
    }
    const FRAGMENTATION_NEEDED: u8 = 4;
    let mut icmp = Icmpv4Packet::new_unchecked(&mut message);
    icmp.set_msg_type(Icmpv4Message::DstUnreachable);
    icmp.set_msg_code(FRAGMENTATION_NEEDED);
    icmp.fill_checksum();
    Some(wrap(router, sender, IpProtocol::Icmp, &message))
}
