//! What a datagram carries through the tunnel: a kind, the far end and the payload.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::Duration,
};

use bytes::Bytes;
use mpstack::IcmpError;

use crate::{fair::Device, net::Destination};

/// Address types, as in SOCKS5 (RFC 1928 5).
const IPV4: u8 = 1;
const NAME: u8 = 3;
const IPV6: u8 = 4;
pub(crate) const DNS_PORT: u16 = 53;
/// The parts of the first byte: the kind, a flag, and which note follows.
const KIND: u8 = 0x03;
const DONT_FRAGMENT: u8 = 0x04;
const NOTE: u8 = 0xf8;
const HOP_LIMIT: u8 = 0x10;
const ERROR: u8 = 0x20;
const TOO_BIG: u8 = 0x30;
const RETURNED: u8 = 0x40;

/// Enough of a datagram for its sender to recognise it in an error.
pub(crate) const QUOTED: usize = 128;
pub(super) const UDP_LIFETIME: Duration = Duration::from_secs(300);

/// From the client, alone: nobody wants the flow's answers any more.
pub(super) const CLOSE: &[u8] = &[0];
/// Stands for the name server that the server itself uses.
pub(crate) const OWN_NAME_SERVER: SocketAddr =
    SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), DNS_PORT);
/// Flow numbers from here on belong to published ports.
pub(super) const PUBLISHED: u32 = 1 << 31;

/// The number under which a visitor's datagrams travel, both ways. Each number has its own queue in
/// the session, so the visitors are spread over 256 of them.
pub(super) fn published_flow(port: u16, visitor: SocketAddr) -> u32 {
    let spread = crate::fair::spread(visitor.ip()) ^ visitor.port();
    PUBLISHED | u32::from(spread & 0xff) << 16 | u32::from(port)
}

pub(super) fn published_port(flow: u32) -> Option<u16> {
    (flow >= PUBLISHED).then_some(flow as u16)
}

/// What kind of flow it belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// From the client: UDP that anybody may answer. From the server: such an answer, by a stranger.
    Open = 1,
    /// UDP that only its destinations may answer.
    Udp = 2,
    /// An ICMP echo, from its sequence number on.
    Ping = 3,
}

/// Where a datagram goes, or where an answer comes from.
#[derive(Clone, Debug, PartialEq)]
pub enum Peer {
    /// Its port is 0 for a ping.
    Address(SocketAddr),
    /// For the server to resolve.
    Name(Destination),
}

/// What IP and ICMP say about a datagram.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Note {
    /// From the client: it may go only this far, as for traceroute.
    HopLimit(u8),
    /// From the server: a datagram for the peer did not arrive, and the payload is its start.
    Error(IcmpError),
    /// The same, for one that must not be fragmented and exceeds this MTU (RFC 4787 REQ-13).
    TooBig(u16),
    /// From the server: the datagram is for that host itself, which only the ordinary route may reach.
    Returned,
}

/// One datagram, in either direction.
#[derive(Debug, PartialEq)]
pub struct Message<'a> {
    /// That of its flow.
    pub kind: Kind,
    /// The end in the world.
    pub peer: Peer,
    /// The application's bytes.
    pub payload: &'a [u8],
    /// Few have one.
    pub note: Option<Note>,
    /// From the client: who sent it.
    pub device: Device,
    /// From the client: its sender would sooner hear that it is too big.
    pub dont_fragment: bool,
}

impl<'a> Message<'a> {
    pub(crate) fn new(kind: Kind, peer: Peer, payload: &'a [u8]) -> Self {
        Self {
            kind,
            peer,
            payload,
            note: None,
            device: Device::default(),
            dont_fragment: false,
        }
    }

    /// What the far end or the way there says about this datagram.
    pub(super) fn answered_by(&self, note: Note) -> Self {
        let length = match note {
            Note::Returned => self.payload.len(),
            _ => self.payload.len().min(QUOTED),
        };
        Self {
            note: Some(note),
            ..Self::new(self.kind, self.peer.clone(), &self.payload[..length])
        }
    }

    /// Its bytes.
    pub fn encode(&self) -> Bytes {
        let first = self.kind as u8 | if self.dont_fragment { DONT_FRAGMENT } else { 0 };
        let [high, low] = self.device.0.to_be_bytes();
        let head: &[u8] = match self.note {
            None => &[first, high, low],
            Some(Note::HopLimit(hops)) => &[first | HOP_LIMIT, high, low, hops],
            Some(Note::Error(error)) => &Peer::Address((error.reporter, 0).into())
                .frame(&[first | ERROR, high, low, error.kind, error.code], &[]),
            Some(Note::TooBig(mtu)) => &[first | TOO_BIG, high, low, (mtu >> 8) as u8, mtu as u8],
            Some(Note::Returned) => &[first | RETURNED, high, low],
        };
        self.peer.frame(head, self.payload).into()
    }

    /// `None` if it is malformed.
    pub fn decode(bytes: &'a [u8]) -> Option<Self> {
        let (&[first, high, low], rest) = bytes.split_first_chunk()?;
        let mut kinds = [Kind::Open, Kind::Udp, Kind::Ping].into_iter();
        let kind = kinds.find(|&kind| kind as u8 == first & KIND)?;
        let (note, rest) = match (first & NOTE, rest) {
            (0, _) => (None, rest),
            (HOP_LIMIT, [hops @ 1..=u8::MAX, rest @ ..]) => (Some(Note::HopLimit(*hops)), rest),
            (ERROR, [kind, code, rest @ ..]) => {
                let (reporter, rest) = Peer::read_address(rest)?;
                (
                    Some(Note::Error(IcmpError::new(reporter.ip(), *kind, *code)?)),
                    rest,
                )
            }
            (TOO_BIG, [high, low, rest @ ..]) => {
                (Some(Note::TooBig(u16::from_be_bytes([*high, *low]))), rest)
            }
            (RETURNED, _) => (Some(Note::Returned), rest),
            _ => return None,
        };
        let (peer, payload) = Peer::read(rest)?;
        Some(Self {
            kind,
            peer,
            payload,
            note,
            device: Device(u16::from_be_bytes([high, low])),
            dont_fragment: first & DONT_FRAGMENT != 0,
        })
    }

    pub(crate) fn is_lookup(&self) -> bool {
        matches!(self.peer, Peer::Address(address) if address.port() == DNS_PORT)
    }

    /// How long it keeps its flow alive: RFC 4787 REQ-5, and RFC 5508 REQ-2 for a ping.
    pub(super) fn lifetime(&self) -> Duration {
        match self.kind {
            Kind::Ping => Duration::from_secs(60),
            _ if self.is_lookup() => Duration::from_secs(20),
            _ => UDP_LIFETIME,
        }
    }
}

impl Peer {
    /// `head`, then the type, the address and the port, then `payload`.
    pub fn frame(&self, head: &[u8], payload: &[u8]) -> Vec<u8> {
        let join = |kind: &[u8], host: &[u8], port: u16| {
            [head, kind, host, &port.to_be_bytes(), payload].concat()
        };
        match self {
            Self::Address(SocketAddr::V4(to)) => join(&[IPV4], &to.ip().octets(), to.port()),
            Self::Address(SocketAddr::V6(to)) => join(&[IPV6], &to.ip().octets(), to.port()),
            Self::Name(to) => join(
                &[NAME, to.host().len() as u8],
                to.host().as_bytes(),
                to.port(),
            ),
        }
    }

    /// Like [`read`](Self::read), where a name is malformed.
    pub fn read_address(bytes: &[u8]) -> Option<(SocketAddr, &[u8])> {
        match Self::read(bytes)? {
            (Self::Address(address), rest) => Some((address, rest)),
            (Self::Name(_), _) => None,
        }
    }

    /// Undoes [`frame`](Self::frame), after the head.
    pub fn read(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (length, rest) = match *bytes {
            [IPV4, ref rest @ ..] => (4, rest),
            [IPV6, ref rest @ ..] => (16, rest),
            [NAME, length, ref rest @ ..] => (length.into(), rest),
            _ => return None,
        };
        let (host, rest) = rest.split_at_checked(length)?;
        let (&port, payload) = rest.split_first_chunk()?;
        let port = u16::from_be_bytes(port);
        let at = |ip: IpAddr| Self::Address((ip.to_canonical(), port).into());
        let peer = match bytes[0] {
            IPV4 => at(<[u8; 4]>::try_from(host).ok()?.into()),
            IPV6 => at(<[u8; 16]>::try_from(host).ok()?.into()),
            _ => Destination::new(str::from_utf8(host).ok()?, port)?.into(),
        };
        Some((peer, payload))
    }
}

impl From<Destination> for Peer {
    fn from(to: Destination) -> Self {
        match to.literal() {
            Some(address) => Self::Address((address.ip().to_canonical(), address.port()).into()),
            None => Self::Name(to),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_have_the_documented_bytes_and_a_cut_header_is_refused() {
        let closed = IcmpError::new([192, 0, 2, 9].into(), 3, 3).map(Note::Error);
        let (dns, v6) = (
            &b"\x01\xc0\0\x02\x01\0\x35"[..],
            &b"\x04\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x01\0\x01"[..],
        );
        for (kind, note, head, peer, far_end) in [
            (Kind::Open, None, &b"\x05\0\x07"[..], "192.0.2.1:53", dns),
            (
                Kind::Udp,
                None,
                b"\x06\0\x07",
                "a.example:443",
                b"\x03\x09a.example\x01\xbb",
            ),
            (Kind::Ping, None, b"\x07\0\x07", "[::1]:1", v6),
            (
                Kind::Udp,
                Some(Note::HopLimit(2)),
                b"\x16\0\x07\x02",
                "192.0.2.1:53",
                dns,
            ),
            (
                Kind::Udp,
                closed,
                b"\x26\0\x07\x03\x03\x01\xc0\0\x02\x09\0\0",
                "192.0.2.1:53",
                dns,
            ),
            (
                Kind::Udp,
                Some(Note::TooBig(1280)),
                b"\x36\0\x07\x05\0",
                "192.0.2.1:53",
                dns,
            ),
            (
                Kind::Udp,
                Some(Note::Returned),
                b"\x46\0\x07",
                "192.0.2.1:53",
                dns,
            ),
        ] {
            let message = Message {
                note,
                device: Device(7),
                dont_fragment: true,
                ..Message::new(kind, peer.parse::<Destination>().unwrap().into(), b"hi")
            };
            let header = &[head, far_end].concat()[..];
            let bytes = message.encode();
            assert_eq!(bytes, [header, b"hi"].concat());
            assert_eq!(Message::decode(&bytes), Some(message));
            assert!((0..header.len()).all(|length| Message::decode(&header[..length]).is_none()));
        }
    }
}
