//! UDP (RFC 768), echo messages (RFC 792, RFC 4443) and SYNs, from and to their IP packets.

use std::net::{IpAddr, SocketAddr};

use smoltcp::wire::{
    IPV6_HEADER_LEN, Icmpv4Message, Icmpv4Packet, Icmpv6Message, Icmpv6Packet, IpProtocol,
    Ipv4Packet, TCP_HEADER_LEN, TcpPacket, TcpSeqNumber, UDP_HEADER_LEN, UdpPacket,
};

use super::piece::{Key, Piece};
use super::{Captured, Ends, IcmpError, Protocol};
use crate::udp::frame::append_packet;

/// The type, code, checksum and identifier.
const BEFORE_SEQUENCE: usize = 6;
const FRAGMENT_HEADER_LEN: usize = 8;
/// ICMP types in IPv4 and IPv6.
const ECHO_REQUEST: [u8; 2] = [8, 128];
const ECHO_REPLY: [u8; 2] = [0, 129];
/// Keeps an error within 576 bytes (RFC 1812 4.3.2.3).
const MAX_QUOTED: usize = 512;

/// The first packet of a TCP connection.
#[derive(Clone, Debug)]
pub struct Syn {
    /// Its flow.
    pub ends: Ends,
    /// All of it.
    pub packet: Vec<u8>,
    /// What an answer acknowledges.
    next_seq: TcpSeqNumber,
}

impl Syn {
    /// `None` for any other packet. The checksum is not checked.
    pub fn read(packet: &[u8]) -> Option<Self> {
        let piece = Piece::of(packet).filter(|piece| piece.key.protocol == IpProtocol::Tcp)?;
        let tcp = TcpPacket::new_checked(piece.bytes).ok()?;
        if !tcp.syn() || tcp.ack() || tcp.rst() {
            return None;
        }
        Some(Self {
            ends: ends(packet)?,
            packet: packet.to_vec(),
            next_seq: tcp.seq_number() + tcp.segment_len(),
        })
    }

    /// The packet with which a closed port answers it (RFC 9293 3.10.7.1).
    pub fn reset(&self) -> Option<Vec<u8>> {
        acknowledgement(self.ends, self.next_seq, true)
    }

    /// The packet that reports `error` about it.
    pub fn error(&self, error: IcmpError) -> Option<Vec<u8>> {
        let quoted = &self.packet[..self.packet.len().min(MAX_QUOTED)];
        report(error, self.ends.inner.ip(), quoted)
    }
}

/// An unacceptable segment, which the inner end must answer (RFC 9293 3.10.7.4).
#[cfg(target_os = "linux")]
pub(crate) fn probe(connection: Ends) -> Option<Vec<u8>> {
    acknowledgement(connection, TcpSeqNumber(0), false)
}

fn acknowledgement(flow: Ends, number: TcpSeqNumber, resets: bool) -> Option<Vec<u8>> {
    let Ends { inner, outer, .. } = flow;
    let mut tcp = TcpPacket::new_unchecked([0; TCP_HEADER_LEN]);
    tcp.set_src_port(outer.port());
    tcp.set_dst_port(inner.port());
    tcp.set_ack_number(number);
    tcp.set_header_len(TCP_HEADER_LEN as u8);
    tcp.set_rst(resets);
    tcp.set_ack(true);
    tcp.fill_checksum(&outer.ip().into(), &inner.ip().into());
    let (segment, mut packet) = (tcp.into_inner(), Vec::new());
    append_packet(
        outer.ip(),
        inner.ip(),
        IpProtocol::Tcp,
        &segment,
        &mut packet,
    )
    .map(|()| packet)
}

/// The flow of a whole TCP segment, UDP datagram or echo request from the inner end.
pub fn ends(packet: &[u8]) -> Option<Ends> {
    let Piece { key, bytes, .. } = Piece::of(packet).filter(Piece::is_whole)?;
    if key.protocol != IpProtocol::Tcp {
        return read(key, bytes, true).map(|datagram| datagram.ends());
    }
    let tcp = TcpPacket::new_checked(bytes).ok()?;
    Some(Ends {
        protocol: Protocol::Tcp,
        inner: (key.source, tcp.src_port()).into(),
        outer: (key.destination, tcp.dst_port()).into(),
    })
}

/// `None` for anything but sound UDP or an echo request.
pub(super) fn read(key: Key, bytes: &[u8], is_trusted: bool) -> Option<Captured<'_>> {
    let (from, to, protocol) = (key.source, key.destination, key.protocol);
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
            (is_trusted || udp.verify_checksum(&from.into(), &to.into()))
                .then(|| Captured::new(Protocol::Udp, inner, outer, udp.payload()))
        }
        (IpProtocol::Icmp, IpAddr::V4(_), _) => {
            let icmp = Icmpv4Packet::new_checked(bytes).ok()?;
            let is_request = icmp.msg_type() == Icmpv4Message::EchoRequest;
            (is_request && (is_trusted || icmp.verify_checksum()))
                .then(|| ping(icmp.echo_ident()))?
        }
        (IpProtocol::Icmpv6, IpAddr::V6(from), IpAddr::V6(to)) => {
            let icmp = Icmpv6Packet::new_checked(bytes).ok()?;
            let is_request = icmp.msg_type() == Icmpv6Message::EchoRequest;
            (is_request && (is_trusted || icmp.verify_checksum(&from, &to)))
                .then(|| ping(icmp.echo_ident()))?
        }
        _ => None,
    }
}

/// The packets of an answer. `None` if its ends differ in family, or no packet can hold it.
pub(super) fn write(answer: Captured<'_>, id: u32, mtu: usize) -> Option<Vec<Vec<u8>>> {
    let (from, to) = (answer.outer.ip(), answer.inner.ip());
    let (protocol, message) = match answer.protocol {
        Protocol::Tcp => return None,
        Protocol::Udp => udp(answer.outer, answer.inner, answer.payload)?,
        Protocol::Ping => echo(from, to, ECHO_REPLY, answer.inner.port(), answer.payload)?,
    };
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

/// An error that quotes the start of what the inner end has `sent`.
pub(super) fn write_error(sent: Captured<'_>, error: IcmpError) -> Option<Vec<u8>> {
    let Captured { inner, outer, .. } = sent;
    let quoted = &sent.payload[..sent.payload.len().min(MAX_QUOTED)];
    let (protocol, original) = match sent.protocol {
        Protocol::Tcp => return None,
        Protocol::Udp => udp(inner, outer, quoted)?,
        Protocol::Ping => echo(inner.ip(), outer.ip(), ECHO_REQUEST, inner.port(), quoted)?,
    };
    let mut quoted = Vec::new();
    append_packet(inner.ip(), outer.ip(), protocol, &original, &mut quoted)?;
    report(error, inner.ip(), &quoted)
}

fn report(error: IcmpError, to: IpAddr, quoted: &[u8]) -> Option<Vec<u8>> {
    let [high, low] = error.mtu.to_be_bytes();
    let message = [&[error.kind, error.code, 0, 0, 0, 0, high, low], quoted].concat();
    let (protocol, message) = seal_icmp(error.reporter, to, message)?;
    let mut packet = Vec::new();
    append_packet(error.reporter, to, protocol, &message, &mut packet).map(|()| packet)
}

fn udp(from: SocketAddr, to: SocketAddr, payload: &[u8]) -> Option<(IpProtocol, Vec<u8>)> {
    if from.is_ipv4() != to.is_ipv4() {
        return None;
    }
    let mut udp = UdpPacket::new_unchecked([&[0; UDP_HEADER_LEN], payload].concat());
    udp.set_src_port(from.port());
    udp.set_dst_port(to.port());
    udp.set_len(u16::try_from(UDP_HEADER_LEN + payload.len()).ok()?);
    udp.fill_checksum(&from.ip().into(), &to.ip().into());
    Some((IpProtocol::Udp, udp.into_inner()))
}

fn echo(
    from: IpAddr,
    to: IpAddr,
    types: [u8; 2],
    id: u16,
    payload: &[u8],
) -> Option<(IpProtocol, Vec<u8>)> {
    let head = [types[usize::from(to.is_ipv6())], 0, 0, 0];
    seal_icmp(from, to, [&head[..], &id.to_be_bytes(), payload].concat())
}

/// Fills in the checksum.
fn seal_icmp(from: IpAddr, to: IpAddr, mut message: Vec<u8>) -> Option<(IpProtocol, Vec<u8>)> {
    match (from, to) {
        (IpAddr::V4(_), IpAddr::V4(_)) => {
            Icmpv4Packet::new_checked(&mut message)
                .ok()?
                .fill_checksum();
            Some((IpProtocol::Icmp, message))
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            Icmpv6Packet::new_checked(&mut message)
                .ok()?
                .fill_checksum(&from, &to);
            Some((IpProtocol::Icmpv6, message))
        }
        _ => None,
    }
}
