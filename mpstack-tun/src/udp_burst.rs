//! UDP datagrams of one flow that enter the kernel as one packet, and are cut apart after routing.

use smoltcp::wire::{
    IPV4_HEADER_LEN, IPV6_HEADER_LEN, IpAddress, IpProtocol, Ipv4Packet, Ipv6Packet,
    UDP_HEADER_LEN, UdpPacket, checksum,
};

/// Linux's `UDP_MAX_SEGMENTS`.
const MAX_SEGMENTS: usize = 64;
const PORTS: usize = 4;

/// Finished IP packets, of which all but the last have one size.
#[derive(Debug, Default)]
pub struct UdpBurst {
    packets: Vec<Vec<u8>>,
}

/// The addresses and ports of a whole UDP datagram, and where its UDP header starts.
fn flow(packet: &[u8]) -> Option<(IpAddress, IpAddress, &[u8], usize)> {
    let (source, destination, start) = if packet.first()? >> 4 == 4 {
        let ip = Ipv4Packet::new_checked(packet).ok()?;
        let is_plain = usize::from(ip.header_len()) == IPV4_HEADER_LEN
            && !ip.more_frags()
            && ip.frag_offset() == 0;
        (is_plain && ip.next_header() == IpProtocol::Udp)
            .then(|| (ip.src_addr().into(), ip.dst_addr().into(), IPV4_HEADER_LEN))?
    } else {
        let ip = Ipv6Packet::new_checked(packet).ok()?;
        (ip.next_header() == IpProtocol::Udp)
            .then(|| (ip.src_addr().into(), ip.dst_addr().into(), IPV6_HEADER_LEN))?
    };
    // An empty datagram would vanish among the others.
    (packet.len() > start + UDP_HEADER_LEN)
        .then(|| (source, destination, &packet[start..][..PORTS], start))
}

impl UdpBurst {
    /// Whether `packet` may follow. Any may be the first.
    pub fn takes(&self, packet: &[u8]) -> bool {
        let (Some(first), Some(last)) = (self.packets.first(), self.packets.last()) else {
            return true;
        };
        let count = self.packets.len() + 1;
        count <= MAX_SEGMENTS
            && count * first.len() <= u16::MAX.into()
            && last.len() == first.len()
            && packet.len() <= first.len()
            && flow(first).is_some_and(|own| flow(packet) == Some(own))
    }

    /// Adds a packet that it [takes](Self::takes).
    pub fn push(&mut self, packet: Vec<u8>) {
        self.packets.push(packet);
    }

    pub(crate) fn packets(&self) -> &[Vec<u8>] {
        &self.packets
    }

    pub(crate) fn clear(&mut self) {
        self.packets.clear();
    }

    /// The headers of all together, with the pseudo-header's sum as the checksum, if there are several.
    pub(crate) fn header(&self) -> Option<Vec<u8>> {
        let [first, _, ..] = &self.packets[..] else {
            return None;
        };
        let (source, destination, _, start) = flow(first)?;
        let mut header = first[..start + UDP_HEADER_LEN].to_vec();
        let payloads = self.packets.iter().map(|it| it.len() - header.len());
        let length = (UDP_HEADER_LEN + payloads.sum::<usize>()) as u16;
        if start == IPV4_HEADER_LEN {
            let mut ip = Ipv4Packet::new_unchecked(&mut header);
            ip.set_total_len(IPV4_HEADER_LEN as u16 + length);
            ip.fill_checksum();
        } else {
            Ipv6Packet::new_unchecked(&mut header).set_payload_len(length);
        }
        let sum = checksum::pseudo_header(&source, &destination, IpProtocol::Udp, length.into());
        let mut udp = UdpPacket::new_unchecked(&mut header[start..]);
        udp.set_len(length);
        udp.set_checksum(sum);
        Some(header)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Captured, Protocol};

    #[test]
    fn only_one_flows_datagrams_of_one_size_and_a_shorter_last_go_together() {
        let packet = |port, length| {
            let ends = (([10, 0, 0, 1], port).into(), ([10, 9, 0, 2], 443).into());
            let payload = vec![7; length];
            let datagram = Captured::new(Protocol::Udp, ends.0, ends.1, &payload);
            datagram.to_packets(0, 1500).unwrap().remove(0)
        };
        let mut burst = UdpBurst::default();
        burst.push(packet(1, 1000));
        let others = [(1, 1000), (1, 999), (1, 1001), (1, 0), (2, 1000)];
        let taken = others.map(|(port, length)| burst.takes(&packet(port, length)));
        assert_eq!(taken, [true, true, false, false, false]);
        burst.push(packet(1, 999));
        assert!(!burst.takes(&packet(1, 999)));
    }
}
