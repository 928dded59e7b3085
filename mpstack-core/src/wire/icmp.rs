//! The ICMP errors of path MTU discovery (RFC 1191, RFC 8201).
//!
//! They quote only the start of our packet, which the checked packet views reject.

use std::net::{IpAddr, SocketAddr};

use smoltcp::wire::{IpProtocol, Ipv4Packet, Ipv6Packet, TcpPacket};

use super::{FourTuple, Packet, ParseError};

const ICMP_HEADER_LEN: usize = 8;
/// The ports and the sequence number, which is all that RFC 792 promises.
const QUOTED_TCP_LEN: usize = 8;

/// A router could not forward the segment that began at `seq`.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct TooBig {
    pub tuple: FourTuple,
    pub seq: u32,
    pub mtu: u32,
}

pub(super) fn parse_v4(message: &[u8]) -> Result<Packet<'static>, ParseError> {
    let (header, quoted) = message
        .split_first_chunk::<ICMP_HEADER_LEN>()
        .ok_or(ParseError::MalformedPacket)?;
    let [3, 4, _, _, _, _, high, low] = *header else {
        return Ok(Packet::Other);
    };
    let ip = Ipv4Packet::new_unchecked(quoted.get(..20).ok_or(ParseError::MalformedPacket)?);
    let ends = (ip.src_addr().into(), ip.dst_addr().into());
    let tcp = quoted
        .get(usize::from(ip.header_len())..)
        .unwrap_or_default();
    too_big(
        ends,
        ip.next_header(),
        tcp,
        u16::from_be_bytes([high, low]).into(),
    )
}

pub(super) fn parse_v6(message: &[u8]) -> Result<Packet<'static>, ParseError> {
    let (header, quoted) = message
        .split_first_chunk::<ICMP_HEADER_LEN>()
        .ok_or(ParseError::MalformedPacket)?;
    let [2, _, _, _, mtu @ ..] = *header else {
        return Ok(Packet::Other);
    };
    let (ip, tcp) = quoted
        .split_at_checked(40)
        .ok_or(ParseError::MalformedPacket)?;
    let ip = Ipv6Packet::new_unchecked(ip);
    too_big(
        (ip.src_addr().into(), ip.dst_addr().into()),
        ip.next_header(),
        tcp,
        u32::from_be_bytes(mtu),
    )
}

fn too_big(
    (local, remote): (IpAddr, IpAddr),
    protocol: IpProtocol,
    tcp: &[u8],
    mtu: u32,
) -> Result<Packet<'static>, ParseError> {
    if protocol != IpProtocol::Tcp {
        return Ok(Packet::Other);
    }
    let tcp = TcpPacket::new_unchecked(
        tcp.get(..QUOTED_TCP_LEN)
            .ok_or(ParseError::MalformedPacket)?,
    );
    let tuple = FourTuple {
        local: SocketAddr::new(local, tcp.src_port()),
        remote: SocketAddr::new(remote, tcp.dst_port()),
    };
    Ok(Packet::TooBig(TooBig {
        tuple,
        seq: tcp.seq_number().0 as u32,
        mtu,
    }))
}
