//! Writing IP and TCP headers, for a whole burst or for one segment of it.

use std::net::IpAddr;

use smoltcp::wire::{IpProtocol, Ipv4Packet, Ipv6Packet, TcpPacket, TcpSeqNumber, checksum};

use super::{Flags, FourTuple, Options, PayloadSum, TCP_HEADER_LEN};

const HOP_LIMIT: u8 = 64;

/// The fields of an outgoing segment.
#[derive(Clone, Debug)]
pub(crate) struct Header {
    pub tuple: FourTuple,
    pub seq: u32,
    pub ack: u32,
    pub flags: Flags,
    pub window: u16,
    pub options: Options,
}

/// An IP and a TCP header in wire form.
pub(crate) struct HeaderBytes {
    bytes: [u8; 100],
    length: usize,
}

impl Default for HeaderBytes {
    fn default() -> Self {
        Self {
            bytes: [0; 100],
            length: 0,
        }
    }
}

impl HeaderBytes {
    pub fn as_slice(&self) -> &[u8] {
        &self.bytes[..self.length]
    }
}

impl Header {
    pub fn new(tuple: FourTuple, seq: u32, ack: u32, flags: Flags) -> Self {
        Self {
            tuple,
            seq,
            ack,
            flags,
            window: 0,
            options: Options::default(),
        }
    }

    /// The TCP checksum is left at the pseudo-header's sum, for a device or [`finish_segment`].
    pub fn write(&self, payload_len: usize, out: &mut HeaderBytes) {
        let options = self.options.write();
        let tcp_offset = self.tuple.ip_header_len();
        let tcp_header_len = TCP_HEADER_LEN + options.len();
        *out = HeaderBytes {
            length: tcp_offset + tcp_header_len,
            ..HeaderBytes::default()
        };
        let bytes = &mut out.bytes[..out.length];
        write_ip(&self.tuple, &mut bytes[..tcp_offset]);

        let tcp_bytes = &mut bytes[tcp_offset..];
        tcp_bytes[Flags::POSITION] = self.flags.0;
        tcp_bytes[TCP_HEADER_LEN..].copy_from_slice(&options);
        let mut tcp = TcpPacket::new_unchecked(tcp_bytes);
        tcp.set_src_port(self.tuple.local.port());
        tcp.set_dst_port(self.tuple.remote.port());
        tcp.set_seq_number(TcpSeqNumber(self.seq as i32));
        tcp.set_ack_number(TcpSeqNumber(self.ack as i32));
        tcp.set_header_len(tcp_header_len as u8);
        tcp.set_window_len(self.window);
        set_lengths(&self.tuple, bytes, tcp_header_len + payload_len);
    }
}

fn write_ip(tuple: &FourTuple, bytes: &mut [u8]) {
    match (tuple.local.ip(), tuple.remote.ip()) {
        (IpAddr::V4(source), IpAddr::V4(destination)) => {
            let mut ip = Ipv4Packet::new_unchecked(bytes);
            ip.set_version(4);
            ip.set_header_len(20);
            ip.set_dont_frag(true);
            ip.set_hop_limit(HOP_LIMIT);
            ip.set_next_header(IpProtocol::Tcp);
            ip.set_src_addr(source);
            ip.set_dst_addr(destination);
        }
        (IpAddr::V6(source), IpAddr::V6(destination)) => {
            let mut ip = Ipv6Packet::new_unchecked(bytes);
            ip.set_version(6);
            ip.set_hop_limit(HOP_LIMIT);
            ip.set_next_header(IpProtocol::Tcp);
            ip.set_src_addr(source);
            ip.set_dst_addr(destination);
        }
        _ => unreachable!("both ends of a subflow are of one family"),
    }
}

/// Sets the fields that depend on the segment's length.
fn set_lengths(tuple: &FourTuple, packet: &mut [u8], tcp_len: usize) {
    let (ip, tcp) = packet.split_at_mut(tuple.ip_header_len());
    if tuple.local.is_ipv4() {
        let total_len = (ip.len() + tcp_len) as u16;
        let mut ip = Ipv4Packet::new_unchecked(ip);
        ip.set_total_len(total_len);
        ip.fill_checksum();
    } else {
        Ipv6Packet::new_unchecked(ip).set_payload_len(tcp_len as u16);
    }
    let (source, destination) = (tuple.local.ip().into(), tuple.remote.ip().into());
    let pseudo_header =
        checksum::pseudo_header(&source, &destination, IpProtocol::Tcp, tcp_len as u32);
    TcpPacket::new_unchecked(tcp).set_checksum(pseudo_header);
}

/// Does what segmentation offload would: turns a copy of a burst's header, followed by the payload
/// that lies `skipped` bytes into the burst, into a finished packet.
pub(crate) fn finish_segment(tuple: &FourTuple, packet: &mut [u8], skipped: usize, is_last: bool) {
    let tcp_offset = tuple.ip_header_len();
    set_lengths(tuple, packet, packet.len() - tcp_offset);
    let mut tcp = TcpPacket::new_unchecked(&mut packet[tcp_offset..]);
    tcp.set_seq_number(TcpSeqNumber(
        tcp.seq_number().0.wrapping_add(skipped as i32),
    ));
    if !is_last {
        tcp.set_psh(false);
    }
    let mut sum = PayloadSum::default();
    sum.add(&packet[tcp_offset..]);
    TcpPacket::new_unchecked(&mut packet[tcp_offset..]).set_checksum(sum.finish());
}
