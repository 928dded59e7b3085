//! The carrier's wire format: a four-byte header, then one TCP segment without its IP header.
//!
//! ```text
//! 'M' 'P' version reserved | TCP header, options, payload
//! ```
//!
//! UDP's checksum covers the datagram, so the segment's own is not checked. The server's TCP port
//! is taken to be its UDP port, whatever the segment says, so that port forwarding works.

use std::net::IpAddr;

use smoltcp::wire::{IPV4_HEADER_LEN, IPV6_HEADER_LEN, IpProtocol, Ipv4Packet, Ipv6Packet};

/// Version 1.
pub(super) const HEADER: [u8; 4] = *b"MP\x01\0";

const MIN_SEGMENT: usize = 20;

/// The segment in `datagram`, if it has our header and version.
pub(super) fn segment_of(datagram: &[u8]) -> Option<&[u8]> {
    let (header, segment) = datagram.split_at_checked(HEADER.len())?;
    (header[..3] == HEADER[..3] && segment.len() >= MIN_SEGMENT).then_some(segment)
}

/// Writes the IP packet that would have carried `segment`, and returns the segment within it.
pub(super) fn rebuild<'a>(
    source: IpAddr,
    destination: IpAddr,
    segment: &[u8],
    packet: &'a mut Vec<u8>,
) -> Option<&'a mut [u8]> {
    packet.clear();
    match (source, destination) {
        (IpAddr::V4(source), IpAddr::V4(destination)) => {
            packet.resize(IPV4_HEADER_LEN, 0);
            let mut ip = Ipv4Packet::new_unchecked(&mut packet[..]);
            ip.set_version(4);
            ip.set_header_len(IPV4_HEADER_LEN as u8);
            ip.set_total_len(u16::try_from(IPV4_HEADER_LEN + segment.len()).ok()?);
            ip.set_hop_limit(64);
            ip.set_next_header(IpProtocol::Tcp);
            ip.set_src_addr(source);
            ip.set_dst_addr(destination);
            ip.fill_checksum();
        }
        (IpAddr::V6(source), IpAddr::V6(destination)) => {
            packet.resize(IPV6_HEADER_LEN, 0);
            let mut ip = Ipv6Packet::new_unchecked(&mut packet[..]);
            ip.set_version(6);
            ip.set_payload_len(u16::try_from(segment.len()).ok()?);
            ip.set_hop_limit(64);
            ip.set_next_header(IpProtocol::Tcp);
            ip.set_src_addr(source);
            ip.set_dst_addr(destination);
        }
        _ => return None,
    }
    let start = packet.len();
    packet.extend_from_slice(segment);
    Some(&mut packet[start..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_segments_of_our_version_pass() {
        let datagram = |header: &[u8], length| [header, &vec![7; length]].concat();
        assert_eq!(segment_of(&datagram(&HEADER, 20)), Some(&[7; 20][..]));
        assert_eq!(segment_of(&datagram(&HEADER, 19)), None);
        assert_eq!(segment_of(&datagram(b"MP\x02\0", 20)), None);
        assert_eq!(segment_of(b"MP"), None);
    }
}
