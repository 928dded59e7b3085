//! UDP (RFC 768) and echo messages (RFC 792, RFC 4443), from and to their IP packets.

use std::net::IpAddr;

use smoltcp::wire::{
    IPV6_HEADER_LEN, Icmpv4Message, Icmpv4Packet, Icmpv6Message, Icmpv6Packet, IpProtocol,
    Ipv4Packet, UDP_HEADER_LEN, UdpPacket,
};

use super::{Captured, Protocol};
use crate::udp::frame::append_packet;

/// The type, code, checksum and identifier.
const BEFORE_SEQUENCE: usize = 6;
const FRAGMENT_HEADER_LEN: usize = 8;

/// `None` for anything but sound UDP or an echo request.
pub(super) fn read(
    from: IpAddr,
    to: IpAddr,
    protocol: IpProtocol,
    bytes: &[u8],
) -> Option<Captured<'_>> {
    let ping = |id| {
        let payload = bytes.get(BEFORE_SEQUENCE..)?;
        Some(Captured::new(
            Protocol::Ping,
            (from, id).into(),
            (to, 0).into(),
            payload,
        ))
    };
    match (protocol, from, to) {
        (IpProtocol::Udp, ..) => {
            let udp = UdpPacket::new_checked(bytes).ok()?;
            let (inner, outer) = ((from, udp.src_port()).into(), (to, udp.dst_port()).into());
            udp.verify_checksum(&from.into(), &to.into())
                .then(|| Captured::new(Protocol::Udp, inner, outer, udp.payload()))
        }
        (IpProtocol::Icmp, IpAddr::V4(_), _) => {
            let icmp = Icmpv4Packet::new_checked(bytes).ok()?;
            let is_request = icmp.msg_type() == Icmpv4Message::EchoRequest;
            (is_request && icmp.verify_checksum()).then(|| ping(icmp.echo_ident()))?
        }
        (IpProtocol::Icmpv6, IpAddr::V6(from), IpAddr::V6(to)) => {
            let icmp = Icmpv6Packet::new_checked(bytes).ok()?;
            let is_request = icmp.msg_type() == Icmpv6Message::EchoRequest;
            (is_request && icmp.verify_checksum(&from, &to)).then(|| ping(icmp.echo_ident()))?
        }
        _ => None,
    }
}

/// The packets of an answer. `None` if its ends differ in family, or no packet can hold it.
pub(super) fn write(answer: Captured<'_>, id: u32, mtu: usize) -> Option<Vec<Vec<u8>>> {
    let (from, to) = (answer.outer.ip(), answer.inner.ip());
    let (protocol, message) = message(answer)?;
    let wrap = |protocol, bytes: &[u8]| {
        let mut packet = Vec::with_capacity(IPV6_HEADER_LEN + bytes.len());
        append_packet(from, to, protocol, bytes, &mut packet).map(|()| packet)
    };
    if from.is_ipv4() {
        let mut ip = Ipv4Packet::new_unchecked(wrap(protocol, &message)?);
        ip.set_ident(id as u16);
        ip.fill_checksum();
        return Some(vec![ip.into_inner()]);
    }
    if IPV6_HEADER_LEN + message.len() <= mtu {
        return Some(vec![wrap(protocol, &message)?]);
    }
    // RFC 8200 4.5.
    let size = (mtu - IPV6_HEADER_LEN - FRAGMENT_HEADER_LEN) & !7;
    let fragment = |(index, piece): (usize, &[u8])| {
        let has_more = (index + 1) * size < message.len();
        let place = u16::try_from(index * size).ok()? | u16::from(has_more);
        let parts = [
            &[protocol.into(), 0][..],
            &place.to_be_bytes(),
            &id.to_be_bytes(),
            piece,
        ];
        wrap(IpProtocol::Ipv6Frag, &parts.concat())
    };
    message.chunks(size).enumerate().map(fragment).collect()
}

fn message(answer: Captured<'_>) -> Option<(IpProtocol, Vec<u8>)> {
    let Captured {
        inner,
        outer,
        payload,
        ..
    } = answer;
    let behind = |header| [&[0; UDP_HEADER_LEN][..header], payload].concat();
    match (answer.protocol, outer.ip(), inner.ip()) {
        (Protocol::Udp, from, to) if from.is_ipv4() == to.is_ipv4() => {
            let mut udp = UdpPacket::new_unchecked(behind(UDP_HEADER_LEN));
            udp.set_src_port(outer.port());
            udp.set_dst_port(inner.port());
            udp.set_len(u16::try_from(UDP_HEADER_LEN + payload.len()).ok()?);
            udp.fill_checksum(&from.into(), &to.into());
            Some((IpProtocol::Udp, udp.into_inner()))
        }
        (Protocol::Ping, IpAddr::V4(_), IpAddr::V4(_)) => {
            let mut icmp = Icmpv4Packet::new_checked(behind(BEFORE_SEQUENCE)).ok()?;
            icmp.set_msg_type(Icmpv4Message::EchoReply);
            icmp.set_echo_ident(inner.port());
            icmp.fill_checksum();
            Some((IpProtocol::Icmp, icmp.into_inner()))
        }
        (Protocol::Ping, IpAddr::V6(from), IpAddr::V6(to)) => {
            let mut icmp = Icmpv6Packet::new_unchecked(behind(BEFORE_SEQUENCE));
            icmp.set_msg_type(Icmpv6Message::EchoReply);
            icmp.check_len().ok()?;
            icmp.set_echo_ident(inner.port());
            icmp.fill_checksum(&from, &to);
            Some((IpProtocol::Icmpv6, icmp.into_inner()))
        }
        _ => None,
    }
}
