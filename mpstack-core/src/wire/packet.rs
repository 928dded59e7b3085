//! Reading one IP packet.

use std::net::{IpAddr, SocketAddr};

use bytes::Bytes;
use smoltcp::wire::{IpProtocol, Ipv4Packet, Ipv6Packet, TcpPacket};

use super::{Flags, FourTuple, IcmpError, Options, ParseError, icmp};

/// Whether a received packet's TCP checksum still has to be checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Checksum {
    /// Check it, and drop the packet if it is wrong.
    Verify,
    /// The device checked it, or the packet never left this host's memory.
    Trusted,
}

#[derive(Debug)]
pub(crate) struct Segment<'a> {
    pub tuple: FourTuple,
    pub seq: u32,
    pub ack: u32,
    pub flags: Flags,
    pub window: u16,
    pub options: Options,
    pub payload: &'a [u8],
    /// What the payload lies in, if it may be kept.
    pub buffer: Option<&'a Bytes>,
}

impl Segment<'_> {
    /// Whether this opens a subflow.
    pub fn is_bare_syn(&self) -> bool {
        self.flags.has(Flags::SYN) && !self.flags.has(Flags::ACK | Flags::RST)
    }
}

#[expect(
    clippy::large_enum_variant,
    reason = "lives on the stack for one packet"
)]
pub(crate) enum Packet<'a> {
    Tcp(Segment<'a>),
    Icmp(IcmpError),
    /// Well formed, and of no use to us.
    Other,
}

pub(crate) fn parse(bytes: &[u8], checksum: Checksum) -> Result<Packet<'_>, ParseError> {
    let malformed = |_| ParseError::MalformedPacket;
    let (source, destination, protocol, payload) = match bytes.first().map(|byte| byte >> 4) {
        Some(4) => {
            let ip = Ipv4Packet::new_checked(bytes).map_err(malformed)?;
            // We set Don't Fragment and announce an MSS, so fragments are not reassembled.
            if ip.header_len() < 20 || ip.more_frags() || ip.frag_offset() != 0 {
                return Err(ParseError::MalformedPacket);
            }
            if checksum == Checksum::Verify && !ip.verify_checksum() {
                return Err(ParseError::BadChecksum);
            }
            (
                IpAddr::V4(ip.src_addr()),
                IpAddr::V4(ip.dst_addr()),
                ip.next_header(),
                ip.payload(),
            )
        }
        Some(6) => {
            let ip = Ipv6Packet::new_checked(bytes).map_err(malformed)?;
            (
                IpAddr::V6(ip.src_addr()),
                IpAddr::V6(ip.dst_addr()),
                ip.next_header(),
                ip.payload(),
            )
        }
        _ => return Err(ParseError::MalformedPacket),
    };
    match protocol {
        IpProtocol::Tcp => parse_tcp(source, destination, payload, checksum),
        IpProtocol::Icmp if source.is_ipv4() => {
            Ok(icmp::parse_v4(payload)?.map_or(Packet::Other, Packet::Icmp))
        }
        IpProtocol::Icmpv6 if source.is_ipv6() => {
            Ok(icmp::parse_v6(payload)?.map_or(Packet::Other, Packet::Icmp))
        }
        _ => Ok(Packet::Other),
    }
}

fn parse_tcp(
    source: IpAddr,
    destination: IpAddr,
    bytes: &[u8],
    checksum: Checksum,
) -> Result<Packet<'_>, ParseError> {
    let tcp = TcpPacket::new_checked(bytes).map_err(|_| ParseError::MalformedPacket)?;
    let unanswerable =
        source.is_multicast() || source.is_unspecified() || destination.is_multicast();
    if unanswerable || tcp.src_port() == 0 || tcp.dst_port() == 0 {
        return Err(ParseError::MalformedPacket);
    }
    if checksum == Checksum::Verify && !tcp.verify_checksum(&source.into(), &destination.into()) {
        return Err(ParseError::BadChecksum);
    }
    let mut segment = Segment {
        tuple: FourTuple {
            local: SocketAddr::new(destination, tcp.dst_port()),
            remote: SocketAddr::new(source, tcp.src_port()),
        },
        seq: tcp.seq_number().0 as u32,
        ack: tcp.ack_number().0 as u32,
        flags: Flags(bytes[Flags::POSITION]),
        window: tcp.window_len(),
        options: Options::default(),
        payload: tcp.payload(),
        buffer: None,
    };
    segment
        .options
        .read(tcp.options())
        .map_err(|_| ParseError::MalformedOption)?;
    Ok(Packet::Tcp(segment))
}
