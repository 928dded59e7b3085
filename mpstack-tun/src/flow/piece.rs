//! The payload of one IP packet, and its place in a datagram.

use std::net::IpAddr;

use smoltcp::wire::{IpProtocol, Ipv4Packet, Ipv6Packet};

/// RFC 791 3.2, RFC 8200 4.5.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Key {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: IpProtocol,
    id: u32,
}

pub(super) struct Piece<'a> {
    pub key: Key,
    pub offset: usize,
    pub is_last: bool,
    pub hop_limit: u8,
    pub may_fragment: bool,
    pub bytes: &'a [u8],
}

impl<'a> Piece<'a> {
    pub(super) fn is_whole(&self) -> bool {
        self.offset == 0 && self.is_last
    }

    pub(super) fn of(packet: &'a [u8]) -> Option<Self> {
        if packet.first()? >> 4 == 4 {
            let ip = Ipv4Packet::new_checked(packet).ok()?;
            return Some(Self {
                key: Key {
                    source: ip.src_addr().into(),
                    destination: ip.dst_addr().into(),
                    protocol: ip.next_header(),
                    id: ip.ident().into(),
                },
                offset: ip.frag_offset().into(),
                is_last: !ip.more_frags(),
                hop_limit: ip.hop_limit(),
                may_fragment: !ip.dont_frag(),
                bytes: ip.payload(),
            });
        }
        let ip = Ipv6Packet::new_checked(packet).ok()?;
        let (header, bytes) = match ip.next_header() {
            IpProtocol::Ipv6Frag => ip
                .payload()
                .split_first_chunk()
                .map(|(h, rest)| (*h, rest))?,
            whole => ([whole.into(), 0, 0, 0, 0, 0, 0, 0], ip.payload()),
        };
        let [protocol, _, high, low, id @ ..] = header;
        Some(Self {
            key: Key {
                source: ip.src_addr().into(),
                destination: ip.dst_addr().into(),
                protocol: protocol.into(),
                id: u32::from_be_bytes(id),
            },
            offset: u16::from_be_bytes([high, low & !7]).into(),
            is_last: low & 1 == 0,
            hop_limit: ip.hop_limit(),
            may_fragment: false,
            bytes,
        })
    }
}
