//! ICMP errors: those of path MTU discovery (RFC 1191, RFC 8201), and those that say that a
//! destination cannot be reached (RFC 792, RFC 4443).
//!
//! They quote only the start of our packet, which the checked packet views reject.

use std::net::{IpAddr, SocketAddr};

use smoltcp::wire::{IpProtocol, Ipv4Packet, Ipv6Packet, TcpPacket};

use super::{FourTuple, ParseError};
use crate::StreamError;

const ICMP_HEADER_LEN: usize = 8;
/// The ports and the sequence number, which is all that RFC 792 promises.
const QUOTED_TCP_LEN: usize = 8;

/// The segment that began at `seq` was not delivered.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct IcmpError {
    pub tuple: FourTuple,
    pub seq: u32,
    pub cause: IcmpCause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IcmpCause {
    TooBig {
        mtu: u32,
    },
    /// With the error that it means for a handshake.
    Unreachable(StreamError),
}

pub(super) fn parse_v4(message: &[u8]) -> Result<Option<IcmpError>, ParseError> {
    let (header, quoted) = message
        .split_first_chunk::<ICMP_HEADER_LEN>()
        .ok_or(ParseError::MalformedPacket)?;
    let cause = match *header {
        [3, 4, .., high, low] => IcmpCause::TooBig {
            mtu: u16::from_be_bytes([high, low]).into(),
        },
        [3, 0 | 6 | 9 | 11, ..] => IcmpCause::Unreachable(StreamError::NetworkUnreachable),
        // Protocol or port unreachable, which is how many firewalls reject.
        [3, 2 | 3, ..] => IcmpCause::Unreachable(StreamError::Refused),
        // Type 11 is a hop limit that ran out, as in a routing loop.
        [3, ..] | [11, 0, ..] => IcmpCause::Unreachable(StreamError::HostUnreachable),
        _ => return Ok(None),
    };
    let ip = Ipv4Packet::new_unchecked(quoted.get(..20).ok_or(ParseError::MalformedPacket)?);
    let ends = (ip.src_addr().into(), ip.dst_addr().into());
    let tcp = quoted
        .get(usize::from(ip.header_len())..)
        .unwrap_or_default();
    quoting(ends, ip.next_header(), tcp, cause)
}

pub(super) fn parse_v6(message: &[u8]) -> Result<Option<IcmpError>, ParseError> {
    let (header, quoted) = message
        .split_first_chunk::<ICMP_HEADER_LEN>()
        .ok_or(ParseError::MalformedPacket)?;
    let cause = match *header {
        [2, _, _, _, mtu @ ..] => IcmpCause::TooBig {
            mtu: u32::from_be_bytes(mtu),
        },
        [1, 0, ..] => IcmpCause::Unreachable(StreamError::NetworkUnreachable),
        [1, 4, ..] => IcmpCause::Unreachable(StreamError::Refused),
        [1, ..] | [3, 0, ..] => IcmpCause::Unreachable(StreamError::HostUnreachable),
        _ => return Ok(None),
    };
    let (ip, tcp) = quoted
        .split_at_checked(40)
        .ok_or(ParseError::MalformedPacket)?;
    let ip = Ipv6Packet::new_unchecked(ip);
    quoting(
        (ip.src_addr().into(), ip.dst_addr().into()),
        ip.next_header(),
        tcp,
        cause,
    )
}

fn quoting(
    (local, remote): (IpAddr, IpAddr),
    protocol: IpProtocol,
    tcp: &[u8],
    cause: IcmpCause,
) -> Result<Option<IcmpError>, ParseError> {
    if protocol != IpProtocol::Tcp {
        return Ok(None);
    }
    let tcp = TcpPacket::new_unchecked(
        tcp.get(..QUOTED_TCP_LEN)
            .ok_or(ParseError::MalformedPacket)?,
    );
    let tuple = FourTuple {
        local: SocketAddr::new(local, tcp.src_port()),
        remote: SocketAddr::new(remote, tcp.dst_port()),
    };
    Ok(Some(IcmpError {
        tuple,
        seq: tcp.seq_number().0 as u32,
        cause,
    }))
}
