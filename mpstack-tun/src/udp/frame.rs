//! The carrier's wire format, and the IP packets that stand for its datagrams and their errors.
//!
//! ```text
//! 'M' 'P' version reserved | TCP header, options, payload
//! ```
//!
//! UDP's checksum covers the datagram, so the segment's own is not checked. The server's TCP port
//! is taken to be its UDP port, whatever the segment says, so that port forwarding works.

use std::net::IpAddr;

use smoltcp::wire::{
    IPV4_HEADER_LEN, IPV6_HEADER_LEN, IpProtocol, Ipv4Packet, Ipv6Packet, TCP_HEADER_LEN,
    TcpPacket, UDP_HEADER_LEN,
};

/// Version 1.
pub(super) const HEADER: [u8; 4] = *b"MP\x01\0";

/// The bytes that the carrier adds to each packet.
pub const OVERHEAD: u16 = (UDP_HEADER_LEN + HEADER.len()) as u16;

/// The start of a datagram that we sent, up to the end of its fixed TCP header.
pub type Quote = [u8; HEADER.len() + TCP_HEADER_LEN];

/// Why a datagram did not arrive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// Its path carries IP packets of at most `mtu` bytes.
    TooBig {
        /// With the datagram's own IP and UDP headers.
        mtu: u32,
    },
    /// No socket has its port.
    PortClosed,
    /// A router has no route to its network.
    NoRoute,
    /// A router cannot reach its host, or will not.
    HostUnreachable,
}

/// The two ends of a datagram as the stack knows them.
#[derive(Clone, Copy, Debug)]
pub struct Ends {
    /// One of our private addresses.
    pub local: IpAddr,
    /// A server, or the stand-in for a client.
    pub remote: IpAddr,
    /// The server's UDP port, and whose it is.
    pub server: Server,
}

/// Which end is the server, and its port.
#[derive(Clone, Copy, Debug)]
pub enum Server {
    /// We are.
    Local(u16),
    /// The peer is.
    Remote(u16),
}

pub(super) fn ip_header_len(address: IpAddr) -> usize {
    match address {
        IpAddr::V4(_) => IPV4_HEADER_LEN,
        IpAddr::V6(_) => IPV6_HEADER_LEN,
    }
}

/// The segment in `datagram`, if it has our header and version.
pub(super) fn segment_of(datagram: &[u8]) -> Option<&[u8]> {
    let (header, segment) = datagram.split_at_checked(HEADER.len())?;
    (header[..3] == HEADER[..3] && segment.len() >= TCP_HEADER_LEN).then_some(segment)
}

impl Ends {
    /// Writes the IP packet that would have carried the segment in `datagram`.
    pub fn unwrap(self, datagram: &[u8], packet: &mut Vec<u8>) -> Option<()> {
        let segment = segment_of(datagram)?;
        let mut tcp = TcpPacket::new_unchecked(self.write(IpProtocol::Tcp, segment, packet)?);
        match self.server {
            Server::Local(port) => tcp.set_dst_port(port),
            Server::Remote(port) => tcp.set_src_port(port),
        }
        Some(())
    }

    /// Adds the payload of a later segment to a packet from [`Self::unwrap`], unless it would not fit.
    pub(super) fn extend(
        self,
        packet: &mut Vec<u8>,
        payload: &[u8],
        is_pushed: bool,
    ) -> Option<()> {
        let total = u16::try_from(packet.len() + payload.len()).ok()?;
        packet.extend_from_slice(payload);
        let (ip, tcp) = packet.split_at_mut(ip_header_len(self.local));
        TcpPacket::new_unchecked(tcp).set_psh(is_pushed);
        if self.local.is_ipv4() {
            let mut ip = Ipv4Packet::new_unchecked(ip);
            ip.set_total_len(total);
            ip.fill_checksum();
        } else {
            Ipv6Packet::new_unchecked(ip).set_payload_len(total - IPV6_HEADER_LEN as u16);
        }
        Some(())
    }

    /// Writes what the stack would have got without the carrier: an ICMP error from a router, or a
    /// reset from a host without the socket. The datagram was sent to the real address `outer`.
    pub fn explain(
        self,
        cause: Cause,
        quote: &Quote,
        outer: IpAddr,
        packet: &mut Vec<u8>,
    ) -> Option<()> {
        let sent = segment_of(quote)?;
        // The type, the code and the rest of the header (RFC 792, RFC 4443).
        let (ipv4, ipv6, [high, low]) = match cause {
            Cause::PortClosed => {
                return self
                    .write(IpProtocol::Tcp, &reset_for(sent)?, packet)
                    .map(drop);
            }
            Cause::NoRoute => ([3, 0], [1, 0], [0; 2]),
            Cause::HostUnreachable => ([3, 1], [1, 3], [0; 2]),
            Cause::TooBig { mtu } => {
                let wrapping = ip_header_len(outer.to_canonical()) + usize::from(OVERHEAD);
                let segment = mtu.saturating_sub(wrapping as u32);
                let mtu = segment.saturating_add(ip_header_len(self.local) as u32);
                (
                    [3, 4],
                    [2, 0],
                    u16::try_from(mtu).unwrap_or(u16::MAX).to_be_bytes(),
                )
            }
        };
        let (protocol, [kind, code]) = match self.local {
            IpAddr::V4(_) => (IpProtocol::Icmp, ipv4),
            IpAddr::V6(_) => (IpProtocol::Icmpv6, ipv6),
        };
        let mut message = vec![kind, code, 0, 0, 0, 0, high, low];
        append_packet(self.local, self.remote, IpProtocol::Tcp, sent, &mut message)?;
        self.write(protocol, &message, packet).map(drop)
    }

    /// Writes a packet from the remote end, and returns the payload within it.
    fn write<'a>(
        self,
        protocol: IpProtocol,
        payload: &[u8],
        packet: &'a mut Vec<u8>,
    ) -> Option<&'a mut [u8]> {
        packet.clear();
        append_packet(self.remote, self.local, protocol, payload, packet)?;
        Some(&mut packet[ip_header_len(self.local)..])
    }
}

/// RFC 9293 3.10.7.1. Its numbers come from the quote, so a forger must guess them as for any reset.
fn reset_for(sent: &[u8]) -> Option<[u8; TCP_HEADER_LEN]> {
    let sent = Some(TcpPacket::new_unchecked(sent)).filter(|sent| !sent.rst())?;
    let mut reset = TcpPacket::new_unchecked([0; TCP_HEADER_LEN]);
    reset.set_src_port(sent.dst_port());
    reset.set_dst_port(sent.src_port());
    reset.set_header_len(TCP_HEADER_LEN as u8);
    reset.set_rst(true);
    if sent.ack() {
        reset.set_seq_number(sent.ack_number());
    } else {
        reset.set_ack(true);
        reset.set_ack_number(sent.seq_number() + 1);
    }
    Some(reset.into_inner())
}

pub(crate) fn append_packet(
    source: IpAddr,
    destination: IpAddr,
    protocol: IpProtocol,
    payload: &[u8],
    out: &mut Vec<u8>,
) -> Option<()> {
    match (source, destination) {
        (IpAddr::V4(source), IpAddr::V4(destination)) => {
            let mut ip = Ipv4Packet::new_unchecked([0; IPV4_HEADER_LEN]);
            ip.set_version(4);
            ip.set_header_len(IPV4_HEADER_LEN as u8);
            ip.set_total_len(u16::try_from(IPV4_HEADER_LEN + payload.len()).ok()?);
            ip.set_hop_limit(64);
            ip.set_next_header(protocol);
            ip.set_src_addr(source);
            ip.set_dst_addr(destination);
            ip.fill_checksum();
            out.extend(ip.into_inner());
        }
        (IpAddr::V6(source), IpAddr::V6(destination)) => {
            let mut ip = Ipv6Packet::new_unchecked([0; IPV6_HEADER_LEN]);
            ip.set_version(6);
            ip.set_payload_len(u16::try_from(payload.len()).ok()?);
            ip.set_hop_limit(64);
            ip.set_next_header(protocol);
            ip.set_src_addr(source);
            ip.set_dst_addr(destination);
            out.extend(ip.into_inner());
        }
        _ => return None,
    }
    out.extend_from_slice(payload);
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// From port 0x0102 to 0x0304, with sequence number 5 and acknowledgement 6.
    fn quote(flags: u8) -> Quote {
        let mut quote = Quote::default();
        quote[..4].copy_from_slice(&HEADER);
        quote[4..18].copy_from_slice(&[1, 2, 3, 4, 0, 0, 0, 5, 0, 0, 0, 6, 0x50, flags]);
        quote
    }

    fn explain(inner: &str, outer: &str, cause: Cause, flags: u8) -> Option<Vec<u8>> {
        let (ip, mut packet) = (inner.parse().unwrap(), Vec::new());
        let ends = Ends {
            local: ip,
            remote: ip,
            server: Server::Local(0x0102),
        };
        ends.explain(cause, &quote(flags), outer.parse().unwrap(), &mut packet)?;
        Some(packet.split_off(ip_header_len(ip)))
    }

    #[test]
    fn only_whole_segments_of_our_version_pass() {
        let datagram = |header: &[u8], length| [header, &vec![7; length]].concat();
        assert_eq!(segment_of(&datagram(&HEADER, 20)), Some(&[7; 20][..]));
        assert_eq!(segment_of(&datagram(&HEADER, 19)), None);
        assert_eq!(segment_of(&datagram(b"MP\x02\0", 20)), None);
        assert_eq!(segment_of(b"MP"), None);
    }

    #[test]
    fn an_mtu_is_given_as_the_stack_counts_it() {
        for (inner, outer, mtu) in [
            ("10.0.0.1", "10.0.0.1", 1388u16),
            ("fd00::1", "fd00::1", 1388),
            ("fd00::1", "::ffff:10.0.0.1", 1408),
        ] {
            let message = explain(inner, outer, Cause::TooBig { mtu: 1400 }, 0x10).unwrap();
            assert_eq!(message[6..8], mtu.to_be_bytes(), "{outer}");
        }
    }

    #[test]
    fn a_closed_port_resets_anything_but_a_reset() {
        let answer = |flags| {
            explain("10.0.0.1", "10.0.0.1", Cause::PortClosed, flags).map(|tcp| tcp[..14].to_vec())
        };
        let to_ack = [3, 4, 1, 2, 0, 0, 0, 6, 0, 0, 0, 0, 0x50, 0x04];
        let to_syn = [3, 4, 1, 2, 0, 0, 0, 0, 0, 0, 0, 6, 0x50, 0x14];
        assert_eq!(answer(0x10).unwrap(), to_ack);
        assert_eq!(answer(0x02).unwrap(), to_syn);
        assert_eq!(answer(0x14), None);
    }
}
