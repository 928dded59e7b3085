//! Counts the TCP payload that enters emulated links, so that Linux and mpstack are measured by
//! the same rule and neither reports on itself.

use std::collections::{BTreeMap, HashMap};
use std::ops::{Add, Range, Sub};

use smoltcp::wire::{IpAddress, IpProtocol, Ipv4Packet, Ipv6Packet, TcpPacket};

/// Past this many flows or data ranges the meter forgets them all.
const MAX_TRACKED: usize = 50_000;
const MPTCP_OPTION: u8 = 30;
const DSS: u8 = 2;

/// What has entered one direction of an emulated link. Sizes are bytes of TCP payload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// First transmissions on flows that began with an MPTCP option.
    pub multipath: u64,
    /// The part of `multipath` whose data had already been sent on some subflow.
    pub duplicate: u64,
    /// The part of `multipath` whose mapping carried a DSS checksum.
    pub checksummed: u64,
    /// First transmissions on plain TCP flows.
    pub plain: u64,
    /// Bytes that a flow sent again.
    pub retransmitted: u64,
    /// Flows that have sent an MPTCP option after their SYN.
    pub subflows: u64,
}

impl Traffic {
    /// All first transmissions.
    pub fn payload(&self) -> u64 {
        self.multipath + self.plain
    }

    fn combine(self, other: Self, operation: fn(u64, u64) -> u64) -> Self {
        Self {
            multipath: operation(self.multipath, other.multipath),
            duplicate: operation(self.duplicate, other.duplicate),
            checksummed: operation(self.checksummed, other.checksummed),
            plain: operation(self.plain, other.plain),
            retransmitted: operation(self.retransmitted, other.retransmitted),
            subflows: operation(self.subflows, other.subflows),
        }
    }
}

impl Add for Traffic {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }
}

impl Sub for Traffic {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        self.combine(earlier, u64::saturating_sub)
    }
}

type FlowKey = (IpAddress, u16, u16);

struct Subflow {
    initial_sequence: u32,
    /// Where the latest segment began. Positions count from 2^32 at the SYN, and never wrap.
    latest: u64,
    /// A set, since two processors can reorder a flow before it reaches the link.
    sent: RangeSet,
    multipath: bool,
    established: bool,
    mapping: Option<Mapping>,
}

#[derive(Clone, Copy)]
struct Mapping {
    /// Add it to a relative subflow sequence number to get a 32-bit data sequence number.
    to_data: u32,
    checksummed: bool,
}

/// Watches one direction of all the links.
#[derive(Default)]
pub(super) struct WireMeter {
    flows: HashMap<FlowKey, Subflow>,
    /// One set serves all connections, because each starts at a random data sequence number.
    sent_data: RangeSet,
}

impl WireMeter {
    pub fn count(&mut self, packet: &[u8], traffic: &mut Traffic) {
        let Some((client, tcp)) = parse(packet) else {
            return;
        };
        let key = (client, tcp.src_port(), tcp.dst_port());
        let sequence = tcp.seq_number().0.cast_unsigned();
        let mut options = mptcp_options(tcp.options()).peekable();
        let has_mptcp = options.peek().is_some();
        if tcp.syn() {
            if self.flows.len() >= MAX_TRACKED {
                self.flows.clear();
            }
            let flow = Subflow {
                initial_sequence: sequence,
                latest: 1 << 32,
                sent: RangeSet::default(),
                multipath: has_mptcp,
                established: false,
                mapping: None,
            };
            self.flows.insert(key, flow);
            return;
        }
        let Some(flow) = self.flows.get_mut(&key) else {
            return;
        };
        if has_mptcp && !tcp.rst() && !flow.established {
            flow.established = true;
            traffic.subflows += 1;
        }
        flow.mapping = options.find_map(dss_mapping).or(flow.mapping);

        let length = tcp.payload().len() as u64;
        if length == 0 {
            return;
        }
        let relative = sequence.wrapping_sub(flow.initial_sequence);
        let step = relative.wrapping_sub(flow.latest as u32).cast_signed();
        flow.latest = flow.latest.saturating_add_signed(step.into());
        let resent = flow.sent.insert(flow.latest..flow.latest + length);
        let fresh = length - resent;
        traffic.retransmitted += resent;
        if fresh == 0 {
            return;
        }
        if !flow.multipath {
            traffic.plain += fresh;
            return;
        }
        traffic.multipath += fresh;
        if let Some(mapping) = flow.mapping {
            let start = u64::from(relative.wrapping_add(mapping.to_data));
            let seen = self.sent_data.insert(start..start + length);
            traffic.duplicate += seen.saturating_sub(resent);
            traffic.checksummed += u64::from(mapping.checksummed) * fresh;
        }
    }
}

/// The TCP segment in a packet, and the lower of its two addresses: that is the client's.
fn parse(packet: &[u8]) -> Option<(IpAddress, TcpPacket<&[u8]>)> {
    let (address, protocol, payload) = if packet.first()? >> 4 == 4 {
        let ip = Ipv4Packet::new_checked(packet).ok()?;
        (
            ip.src_addr().min(ip.dst_addr()).into(),
            ip.next_header(),
            ip.payload(),
        )
    } else {
        let ip = Ipv6Packet::new_checked(packet).ok()?;
        (
            ip.src_addr().min(ip.dst_addr()).into(),
            ip.next_header(),
            ip.payload(),
        )
    };
    let segment = match protocol {
        IpProtocol::Tcp => payload,
        // The UDP carrier's header, after UDP's own.
        IpProtocol::Udp => payload.get(8..)?.strip_prefix(b"MP\x01\0")?,
        _ => return None,
    };
    Some((address, TcpPacket::new_checked(segment).ok()?))
}

/// The bodies of the MPTCP options, after kind and length.
fn mptcp_options(mut options: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        loop {
            match *options {
                [1, ..] => options = &options[1..],
                [kind @ 2..=255, length @ 2..=255, ..] => {
                    let (option, rest) = options.split_at_checked(length.into())?;
                    options = rest;
                    if kind == MPTCP_OPTION {
                        return Some(&option[2..]);
                    }
                }
                _ => return None,
            }
        }
    })
}

/// RFC 8684 3.3.
fn dss_mapping(option: &[u8]) -> Option<Mapping> {
    let ([subtype, flags], fields) = option.split_first_chunk()?;
    let flag = |bit: u8| usize::from(flags >> bit & 1);
    if subtype >> 4 != DSS || flag(2) == 0 {
        return None;
    }
    let data_ack_and_high_half = flag(0) * (4 + 4 * flag(1)) + 4 * flag(3);
    let (data, fields) = fields.get(data_ack_and_high_half..)?.split_first_chunk()?;
    let (subflow, length_and_checksum) = fields.split_first_chunk()?;
    let subflow = u32::from_be_bytes(*subflow);
    (subflow != 0).then_some(Mapping {
        to_data: u32::from_be_bytes(*data).wrapping_sub(subflow),
        checksummed: length_and_checksum.len() == 4,
    })
}

/// Disjoint ranges, as start to end.
#[derive(Default)]
struct RangeSet(BTreeMap<u64, u64>);

impl RangeSet {
    /// Only this much of a range is kept, so that numbers that have wrapped count as new.
    const MAX_LENGTH: u64 = 1 << 30;

    /// Adds `new` and returns how much of it was there already.
    fn insert(&mut self, new: Range<u64>) -> u64 {
        if self.0.len() >= MAX_TRACKED {
            self.0.clear();
        }
        let (mut merged, mut overlap) = (new.clone(), 0);
        while let Some((&start, &end)) = self.0.range(..=new.end).next_back()
            && end >= new.start
        {
            overlap += end.min(new.end) - start.max(new.start);
            merged = merged.start.min(start)..merged.end.max(end);
            self.0.remove(&start);
        }
        let start = merged
            .start
            .max(merged.end.saturating_sub(Self::MAX_LENGTH));
        self.0.insert(start, merged.end);
        overlap
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An IPv4 segment from `port` with `length` bytes of payload.
    fn segment(port: u8, syn: bool, sequence: u32, options: &[u8], length: usize) -> Vec<u8> {
        let mut packet = vec![0; 60 + length];
        packet[..4].copy_from_slice(&[0x45, 0, 0, 60 + length as u8]);
        (packet[9], packet[21], packet[23]) = (6, port, 80);
        packet[24..28].copy_from_slice(&sequence.to_be_bytes());
        (packet[32], packet[33]) = (10 << 4, if syn { 0x02 } else { 0x10 });
        packet[40..][..options.len()].copy_from_slice(options);
        packet
    }

    fn mapping(data: u8, subflow: u8) -> [u8; 14] {
        [30, 14, 0x20, 0x04, 0, 0, 0, data, 0, 0, 0, subflow, 0, 100]
    }

    #[test]
    fn duplicates_are_told_from_retransmissions_and_plain_flows() {
        let (mut meter, mut traffic) = (WireMeter::default(), Traffic::default());
        for packet in [
            segment(1, true, u32::MAX, &[30, 4, 0x01, 0x01], 0),
            segment(2, true, 500, &[30, 4, 0x10, 0x00], 0),
            segment(3, true, 0, &[], 0),
            segment(1, false, 0, &mapping(0, 1), 100),
            segment(1, false, 0, &mapping(0, 1), 100),
            segment(2, false, 501, &mapping(70, 1), 100),
            segment(3, false, 5, &[], 3),
            segment(3, false, 1, &[], 4),
        ] {
            meter.count(&packet, &mut traffic);
        }
        let expected = Traffic {
            multipath: 200,
            duplicate: 30,
            checksummed: 0,
            plain: 7,
            retransmitted: 100,
            subflows: 2,
        };
        assert_eq!(traffic, expected);
    }
}
