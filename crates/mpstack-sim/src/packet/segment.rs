//! A TCP segment in a form that is easy to inspect and edit.

use std::net::SocketAddr;

use smoltcp::wire::{IpProtocol, TcpPacket, TcpSeqNumber};

use super::{Label, Packet, ip};

const TCP_HEADER: usize = 20;
const FLAGS_BYTE: usize = 13;
const OPTION_END: u8 = 0;
const OPTION_NOP: u8 = 1;
const OPTION_MPTCP: u8 = 30;

/// The subtypes of the Multipath TCP option (RFC 8684 section 7.1).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MptcpOption {
    /// MP_CAPABLE
    Capable = 0,
    /// MP_JOIN
    Join = 1,
    /// The data sequence signal
    Dss = 2,
    /// ADD_ADDR
    AddAddr = 3,
    /// REMOVE_ADDR
    RemoveAddr = 4,
    /// MP_PRIO
    Prio = 5,
    /// MP_FAIL
    Fail = 6,
    /// MP_FASTCLOSE
    FastClose = 7,
    /// MP_TCPRST
    TcpRst = 8,
}

/// A TCP segment with its IP addresses. Lengths and checksums are computed when it is sent on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    /// Where it comes from.
    pub source: SocketAddr,
    /// Where it goes.
    pub destination: SocketAddr,
    /// The sequence number.
    pub seq: u32,
    /// The acknowledgement number.
    pub ack: u32,
    /// [`Segment::SYN`] and the other flags.
    pub flags: u8,
    /// The window field, unscaled.
    pub window: u16,
    /// Each option with its kind and length bytes, without padding.
    pub options: Vec<Vec<u8>>,
    /// The data.
    pub payload: Vec<u8>,
    label: Label,
}

impl Segment {
    /// The FIN flag.
    pub const FIN: u8 = 0x01;
    /// The SYN flag.
    pub const SYN: u8 = 0x02;
    /// The RST flag.
    pub const RST: u8 = 0x04;
    /// The ACK flag.
    pub const ACK: u8 = 0x10;

    /// An empty segment with these flags and a full window.
    pub fn new(source: SocketAddr, destination: SocketAddr, flags: u8) -> Self {
        Self {
            source,
            destination,
            seq: 0,
            ack: 0,
            flags,
            window: u16::MAX,
            options: Vec::new(),
            payload: Vec::new(),
            label: Label::default(),
        }
    }

    /// Parses an IP packet, if it holds a well-formed TCP segment. Checksums are not verified.
    pub fn parse(packet: &[u8]) -> Option<Self> {
        let (source, destination, IpProtocol::Tcp, bytes) = ip::parse(packet)? else {
            return None;
        };
        let tcp = TcpPacket::new_checked(bytes).ok()?;
        Some(Self {
            source: (source, tcp.src_port()).into(),
            destination: (destination, tcp.dst_port()).into(),
            seq: tcp.seq_number().0 as u32,
            ack: tcp.ack_number().0 as u32,
            flags: bytes[FLAGS_BYTE],
            window: tcp.window_len(),
            options: split_options(tcp.options())?,
            payload: tcp.payload().to_vec(),
            label: Label::default(),
        })
    }

    /// The IP packet.
    ///
    /// # Panics
    /// If the options exceed 40 bytes, or the two addresses differ in family.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = vec![0; TCP_HEADER];
        bytes.extend(self.options.iter().flatten());
        let header_len = bytes.len().next_multiple_of(4);
        assert!(header_len <= 60, "TCP options are limited to 40 bytes");
        bytes.resize(header_len, OPTION_NOP);
        bytes.extend(&self.payload);
        bytes[FLAGS_BYTE] = self.flags;

        let (source, destination) = (self.source.ip(), self.destination.ip());
        let mut tcp = TcpPacket::new_unchecked(&mut bytes);
        tcp.set_src_port(self.source.port());
        tcp.set_dst_port(self.destination.port());
        tcp.set_seq_number(TcpSeqNumber(self.seq as i32));
        tcp.set_ack_number(TcpSeqNumber(self.ack as i32));
        tcp.set_header_len(header_len as u8);
        tcp.set_window_len(self.window);
        tcp.fill_checksum(&source.into(), &destination.into());
        ip::wrap(source, destination, IpProtocol::Tcp, &bytes)
    }

    /// Whether all of these flags are set.
    pub fn has(&self, flags: u8) -> bool {
        self.flags & flags == flags
    }

    /// The first Multipath TCP option of this subtype, from its kind byte on.
    pub fn mptcp(&self, subtype: MptcpOption) -> Option<&[u8]> {
        let mut options = self.options.iter().map(Vec::as_slice);
        options.find(|option| mptcp_subtype(option) == Some(subtype as u8))
    }

    /// The same option, to edit.
    pub fn mptcp_mut(&mut self, subtype: MptcpOption) -> Option<&mut [u8]> {
        let mut options = self.options.iter_mut().map(Vec::as_mut_slice);
        options.find(|option| mptcp_subtype(option) == Some(subtype as u8))
    }

    /// Removes every Multipath TCP option.
    pub fn strip_mptcp(&mut self) {
        self.options
            .retain(|option| option.first() != Some(&OPTION_MPTCP));
    }

    pub(crate) fn from_packet(packet: &Packet) -> Option<Self> {
        let label = packet.label;
        Self::parse(&packet.bytes).map(|segment| Self { label, ..segment })
    }

    pub(crate) fn to_packet(&self, path: usize) -> Packet {
        let label = Label {
            path,
            payload_len: self.payload.len(),
            ..self.label
        };
        let bytes = self.to_bytes();
        Packet { bytes, label }
    }
}

pub(super) fn mptcp_subtype(option: &[u8]) -> Option<u8> {
    match option {
        [OPTION_MPTCP, _, subtype, ..] => Some(subtype >> 4),
        _ => None,
    }
}

fn split_options(mut bytes: &[u8]) -> Option<Vec<Vec<u8>>> {
    let mut options = Vec::new();
    loop {
        match *bytes {
            [] | [OPTION_END, ..] => return Some(options),
            [OPTION_NOP, ..] => bytes = &bytes[1..],
            [_, length @ 2..=40, ..] => {
                let (option, rest) = bytes.split_at_checked(length.into())?;
                options.push(option.to_vec());
                bytes = rest;
            }
            _ => return None,
        }
    }
}
