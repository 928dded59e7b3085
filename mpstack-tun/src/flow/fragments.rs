//! Putting captured IP packets back together.
//!
//! Conntrack has reassembled each datagram already, and the kernel cuts it up again on the way
//! out. So its pieces come at once and in order, and only those of other CPUs come between them.

use std::collections::VecDeque;
use std::net::IpAddr;

use smoltcp::wire::{IpProtocol, Ipv4Packet, Ipv6Packet};

use super::{Captured, packet};

const MAX_UNFINISHED: usize = 32;

/// Turns packets into datagrams.
#[derive(Debug, Default)]
pub struct Reassembly(VecDeque<(Key, Vec<u8>)>);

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
    offset: usize,
    is_last: bool,
    hop_limit: u8,
    may_fragment: bool,
    pub bytes: &'a [u8],
}

impl Reassembly {
    /// Calls `deliver` if `packet` completes a UDP datagram or an echo request. With `is_trusted`
    /// its checksum was checked already, or never computed.
    pub fn read(&mut self, packet: &[u8], is_trusted: bool, deliver: impl FnOnce(Captured<'_>)) {
        let Some(piece) = Piece::of(packet) else {
            return;
        };
        let key = piece.key;
        let finish = |whole: &[u8]| {
            if let Some(datagram) = packet::read(key, whole, is_trusted) {
                deliver(Captured {
                    hop_limit: piece.hop_limit,
                    dont_fragment: piece.is_whole() && !piece.may_fragment,
                    ..datagram
                });
            }
        };
        if piece.is_whole() {
            return finish(piece.bytes);
        }
        let earlier = self.0.iter().position(|(other, _)| *other == key);
        let (_, mut whole) = earlier
            .and_then(|index| self.0.remove(index))
            .unwrap_or((key, Vec::new()));
        if piece.offset != whole.len() {
            return;
        }
        whole.extend_from_slice(piece.bytes);
        if piece.is_last {
            return finish(&whole);
        }
        self.0.truncate(MAX_UNFINISHED - 1);
        self.0.push_front((key, whole));
    }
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
