//! Datagrams that an offload has joined.
//!
//! The kernel cuts such a batch up on its way to a device, but logs it as one packet and without the
//! size of its parts. Its checksum gives it away: conntrack lets no wrong one pass otherwise.

use smoltcp::wire::{
    IPV6_HEADER_LEN, IpProtocol, Ipv4Packet, Ipv6Packet, UDP_HEADER_LEN, UdpPacket,
};

/// `None` unless `packet` is a batch of UDP. No parts if their size cannot be told.
pub(super) fn split(packet: &[u8], mtu: usize) -> Option<Vec<Vec<u8>>> {
    let (protocol, addresses, start) = match packet.first()? >> 4 {
        4 => {
            let ip = Ipv4Packet::new_checked(packet).ok()?;
            (ip.next_header(), &packet[12..20], ip.header_len().into())
        }
        _ => {
            let ip = Ipv6Packet::new_checked(packet).ok()?;
            (ip.next_header(), &packet[8..40], IPV6_HEADER_LEN)
        }
    };
    let udp = UdpPacket::new_checked(&packet[start..]).ok()?;
    let (head, payload) = (&packet[..start + UDP_HEADER_LEN], udp.payload());
    if protocol != IpProtocol::Udp || udp.checksum() == 0 {
        return None;
    }
    // RFC 768, with all but the length, which counts twice.
    let pseudo = sum(addresses) + u64::from(u8::from(protocol));
    let fixed = pseudo + sum(&head[start..start + 4]) + u64::from(udp.checksum());
    let verifies = |size: usize, sum| fold(fixed + 2 * (UDP_HEADER_LEN + size) as u64 + sum) == !0;
    if verifies(payload.len(), sum(payload)) {
        return None;
    }
    // A virtual machine or container leaves the checksum, and the cutting, to the network card.
    if udp.checksum() == fold(pseudo + u64::from(udp.len())) {
        return (packet.len() > mtu).then(Vec::new);
    }
    // A card's list of datagrams (`rx-gro-list`) keeps the checksum of the first.
    let longest = &payload[..payload.len().min(mtu)];
    let sums = longest.iter().enumerate().scan(0, |sum, byte| {
        *sum += weigh(byte);
        Some(*sum)
    });
    let mut sizes = (1..).zip(sums).filter(|&(size, sum)| verifies(size, sum));
    Some(match (sizes.next(), sizes.next()) {
        (Some((size, _)), None) => payload.chunks(size).map(|it| part(head, it)).collect(),
        _ => Vec::new(),
    })
}

/// Its checksums are left wrong.
fn part(head: &[u8], payload: &[u8]) -> Vec<u8> {
    let mut packet = [head, payload].concat();
    let (whole, datagram) = (packet.len() as u16, (UDP_HEADER_LEN + payload.len()) as u16);
    UdpPacket::new_unchecked(&mut packet[head.len() - UDP_HEADER_LEN..]).set_len(datagram);
    match head[0] >> 4 {
        4 => Ipv4Packet::new_unchecked(&mut packet).set_total_len(whole),
        _ => Ipv6Packet::new_unchecked(&mut packet).set_payload_len(datagram),
    }
    packet
}

fn sum(bytes: &[u8]) -> u64 {
    bytes.iter().enumerate().map(weigh).sum()
}

fn weigh((index, &byte): (usize, &u8)) -> u64 {
    u64::from(byte) << if index % 2 == 0 { 8 } else { 0 }
}

/// RFC 1071 4.1, for a sum above zero.
fn fold(sum: u64) -> u16 {
    ((sum - 1) % 0xffff + 1) as u16
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Captured, Protocol, Reassembly};

    #[test]
    fn a_list_is_cut_where_its_first_checksum_ends() {
        for ends in [["10.0.0.1:1", "10.0.0.2:2"], ["[fd00::1]:1", "[fd00::2]:2"]] {
            let [inner, outer] = ends.map(|end| end.parse().unwrap());
            let sent = [vec![1; 1251], vec![2; 1251], vec![3; 77]];
            let first = Captured::new(Protocol::Udp, inner, outer, &sent[0]);
            let first = first.to_packets(0, 1500).unwrap().remove(0);
            assert_eq!(split(&first, 1500), None);

            let list = part(&first[..first.len() - sent[0].len()], &sent.concat());
            let mut payloads = Vec::new();
            for packet in split(&list, 1500).unwrap() {
                Reassembly::default().read(&packet, true, |it| payloads.push(it.payload.to_vec()));
            }
            assert_eq!(payloads, sent);
        }
    }
}
