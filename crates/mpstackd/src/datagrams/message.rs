//! What a datagram carries through the tunnel: a kind, the far end and the payload.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use bytes::Bytes;
use mpstack::IcmpError;

use crate::net::Destination;

/// Address types, as in SOCKS5 (RFC 1928 5).
const IPV4: u8 = 1;
const NAME: u8 = 3;
const IPV6: u8 = 4;
const DNS_PORT: u16 = 53;
/// Added to the kind when a note follows it.
const HOP_LIMIT: u8 = 0x40;
const ERROR: u8 = 0x80;

/// From the client, alone: nobody wants the flow's answers any more.
pub(super) const CLOSE: &[u8] = &[0];

/// What kind of flow it belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// UDP that anybody may answer.
    Open = 1,
    /// UDP that only its destinations may answer.
    Connected = 2,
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
}

impl<'a> Message<'a> {
    pub(crate) fn new(kind: Kind, peer: Peer, payload: &'a [u8]) -> Self {
        Self {
            kind,
            peer,
            payload,
            note: None,
        }
    }

    /// Its bytes.
    pub fn encode(&self) -> Bytes {
        let kind = self.kind as u8;
        let head: &[u8] = match self.note {
            None => &[kind],
            Some(Note::HopLimit(hops)) => &[kind | HOP_LIMIT, hops],
            Some(Note::Error(error)) => &Peer::Address((error.reporter, 0).into())
                .frame(&[kind | ERROR, error.kind, error.code], &[]),
        };
        self.peer.frame(head, self.payload).into()
    }

    /// `None` if it is malformed, or of a later release's kind.
    pub fn decode(bytes: &'a [u8]) -> Option<Self> {
        let (&code, rest) = bytes.split_first()?;
        let kinds = [Kind::Open, Kind::Connected, Kind::Ping];
        let kind = kinds
            .into_iter()
            .find(|&kind| kind as u8 == code & !(HOP_LIMIT | ERROR))?;
        let (note, rest) = match (code & (HOP_LIMIT | ERROR), rest) {
            (0, _) => (None, rest),
            (HOP_LIMIT, [hops @ 1..=u8::MAX, rest @ ..]) => (Some(Note::HopLimit(*hops)), rest),
            (ERROR, [kind, code, rest @ ..]) => {
                let (Peer::Address(reporter), rest) = Peer::read(rest)? else {
                    return None;
                };
                (
                    Some(Note::Error(IcmpError::new(reporter.ip(), *kind, *code)?)),
                    rest,
                )
            }
            _ => return None,
        };
        let (peer, payload) = Peer::read(rest)?;
        Some(Self {
            kind,
            peer,
            payload,
            note,
        })
    }

    /// How long it keeps its flow alive: RFC 4787 REQ-5, and RFC 5508 REQ-2 for a ping.
    pub(super) fn lifetime(&self) -> Duration {
        Duration::from_secs(match (self.kind, &self.peer) {
            (Kind::Ping, _) => 60,
            (_, Peer::Address(address)) if address.port() == DNS_PORT => 20,
            _ => 300,
        })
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
        for (kind, note, peer, header) in [
            (
                Kind::Open,
                None,
                "192.0.2.1:53",
                &b"\x01\x01\xc0\0\x02\x01\0\x35"[..],
            ),
            (
                Kind::Connected,
                None,
                "a.example:443",
                b"\x02\x03\x09a.example\x01\xbb",
            ),
            (
                Kind::Open,
                Some(Note::HopLimit(2)),
                "192.0.2.1:53",
                b"\x41\x02\x01\xc0\0\x02\x01\0\x35",
            ),
            (
                Kind::Open,
                closed,
                "192.0.2.1:53",
                b"\x81\x03\x03\x01\xc0\0\x02\x09\0\0\x01\xc0\0\x02\x01\0\x35",
            ),
            (
                Kind::Ping,
                None,
                "[::1]:1",
                b"\x03\x04\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x01\0\x01",
            ),
        ] {
            let peer = peer.parse::<Destination>().unwrap().into();
            let message = Message {
                kind,
                peer,
                payload: b"hi",
                note,
            };
            let bytes = message.encode();
            assert_eq!(bytes, [header, b"hi"].concat());
            assert_eq!(Message::decode(&bytes), Some(message));
            assert!((0..header.len()).all(|length| Message::decode(&header[..length]).is_none()));
        }
    }
}
