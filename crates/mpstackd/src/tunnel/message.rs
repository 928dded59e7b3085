//! What the two ends say between flows, one record each: a request, and a one-byte answer.

use std::io;

use super::greeting::Introduction;
use crate::net::{Destination, Port};

const PING: u8 = 0;
const OPEN: u8 = 1;
const DESCRIBE: u8 = 2;
const INTRODUCE: u8 = 3;
const PUBLISH: u8 = 4;
const CLAIM: u8 = 5;
const GAUGE: u8 = 6;
const MEASURE: u8 = 7;
const DATAGRAMS: u8 = 16;

/// Stands for one connection to a published port.
pub(crate) type VisitorId = [u8; 8];

/// All that a client may say. Version 1 has only requests.
#[derive(Debug, PartialEq)]
pub(super) enum Command {
    Request(Request),
    /// Asks for the server's offer.
    Describe,
    /// Gets no answer.
    Introduce(Introduction),
    /// After a positive answer, the channel carries only the IDs of visitors, or a UDP port's datagrams.
    Publish(Port),
    /// Like an open, for the connection that has this ID.
    Claim(VisitorId),
    /// Asks what the server knows of this channel's links, and names the metered ones by their
    /// address IDs.
    Gauge {
        metered: Vec<u8>,
    },
    /// After a positive answer, one end sends zeros until the client resets the channel.
    Measure {
        is_download: bool,
    },
    /// After a positive answer, the channel belongs to the client's datagrams.
    Datagrams,
}

impl Command {
    pub(super) fn encode(&self) -> Vec<u8> {
        match self {
            Self::Request(request) => request.encode(),
            Self::Describe => vec![DESCRIBE],
            Self::Datagrams => vec![DATAGRAMS],
            Self::Introduce(introduction) => [vec![INTRODUCE], introduction.encode()].concat(),
            Self::Publish(port) => [
                &[PUBLISH, port.is_udp.into()][..],
                &port.number.get().to_be_bytes(),
            ]
            .concat(),
            Self::Gauge { metered } => [&[GAUGE], &metered[..]].concat(),
            Self::Measure { is_download } => vec![MEASURE, (*is_download).into()],
            Self::Claim(visitor_id) => [&[CLAIM][..], visitor_id].concat(),
        }
    }

    pub(super) fn decode(record: &[u8]) -> Option<Self> {
        match record {
            [DATAGRAMS, ..] => Some(Self::Datagrams),
            [DESCRIBE, ..] => Some(Self::Describe),
            [INTRODUCE, fields @ ..] => Introduction::decode(fields).map(Self::Introduce),
            &[PUBLISH, protocol @ (0 | 1), high, low] => Some(Self::Publish(Port {
                number: u16::from_be_bytes([high, low]).try_into().ok()?,
                is_udp: protocol == 1,
            })),
            [GAUGE, metered @ ..] => Some(Self::Gauge {
                metered: metered.into(),
            }),
            &[MEASURE, way @ (0 | 1)] => Some(Self::Measure {
                is_download: way == 1,
            }),
            [CLAIM, visitor_id @ ..] => visitor_id.try_into().ok().map(Self::Claim),
            _ => Request::decode(record).map(Self::Request),
        }
    }
}

/// From the client.
#[derive(Debug, PartialEq)]
pub enum Request {
    /// Asks whether the channel is alive and free.
    Ping,
    /// Asks for a flow, which starts right after a positive answer.
    Open(Destination),
}

impl Request {
    /// The record's plaintext.
    pub fn encode(&self) -> Vec<u8> {
        match self {
            Self::Ping => vec![PING],
            Self::Open(to) => {
                [&[OPEN][..], &to.port().to_be_bytes(), to.host().as_bytes()].concat()
            }
        }
    }

    /// `None` if it is malformed.
    pub fn decode(record: &[u8]) -> Option<Self> {
        match *record {
            [PING] => Some(Self::Ping),
            [OPEN, high, low, ref host @ ..] => {
                let port = u16::from_be_bytes([high, low]);
                Destination::new(str::from_utf8(host).ok()?, port).map(Self::Open)
            }
            _ => None,
        }
    }
}

/// From the server.
pub type Answer = Result<(), Refusal>;

/// Why there is no flow.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    /// Any other cause.
    #[error("the tunnel is down, or its server could not connect")]
    Failed = 1,
    /// The server's guard forbids the destination.
    #[error("the server does not allow this destination (see its --allow)")]
    NotAllowed = 2,
    /// The server has no route.
    #[error("the network is unreachable from the server")]
    NetworkUnreachable = 3,
    /// A router reported the host unreachable.
    #[error("the host is unreachable from the server")]
    HostUnreachable = 4,
    /// The destination sent a reset.
    #[error("the destination refused the connection")]
    Refused = 5,
    /// The destination sent nothing.
    #[error("the destination did not answer in time")]
    TimedOut = 6,
    /// The name has no address.
    #[error("the server could not resolve the name")]
    UnknownName = 7,
    /// The server is full.
    #[error("the server is at its limit of connections")]
    Busy = 8,
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::ConnectionRefused => Self::Refused,
            io::ErrorKind::HostUnreachable => Self::HostUnreachable,
            io::ErrorKind::NetworkUnreachable => Self::NetworkUnreachable,
            io::ErrorKind::TimedOut => Self::TimedOut,
            _ => Self::Failed,
        }
    }
}

/// The record's plaintext.
pub fn encode_answer(answer: Answer) -> [u8; 1] {
    [answer.map_or_else(|refusal| refusal as u8, |()| 0)]
}

/// `None` if it is malformed. A code from a later release reads as [`Refusal::Failed`].
pub fn decode_answer(record: &[u8]) -> Option<Answer> {
    use Refusal::*;
    let known = [
        NotAllowed,
        NetworkUnreachable,
        HostUnreachable,
        Refused,
        TimedOut,
        UnknownName,
        Busy,
    ];
    match *record {
        [0] => Some(Ok(())),
        [code] => Some(Err(known
            .into_iter()
            .find(|&known| known as u8 == code)
            .unwrap_or(Failed))),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_have_the_documented_bytes() {
        let open = Request::Open("example.com:443".parse().unwrap());
        assert_eq!(open.encode(), b"\x01\x01\xbbexample.com");
        assert_eq!(Request::decode(&open.encode()), Some(open));
        for bad in [
            &b""[..],
            b"\0\0",
            b"\x01\0\x50",
            b"\x01\0\x50\xff",
            b"\x01\0\x50a\nb",
            b"\x02",
        ] {
            assert_eq!(Request::decode(bad), None);
        }
        for code in 0..=8 {
            assert_eq!(encode_answer(decode_answer(&[code]).unwrap()), [code]);
        }
        assert_eq!(decode_answer(&[99]), Some(Err(Refusal::Failed)));
    }
}
