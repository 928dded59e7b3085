//! What the two ends say between flows, one record each: a request, and a one-byte answer.

use std::{io, net::SocketAddr};

use mpstack::Reserve;

use crate::{
    datagrams::message::Peer,
    fair::Device,
    net::{Destination, ServerPort},
};

const PING: u8 = 0;
const OPEN: u8 = 1;
const DESCRIBE: u8 = 2;
const PUBLISH: u8 = 4;
const CLAIM: u8 = 5;
const GAUGE: u8 = 6;
const MEASURE: u8 = 7;
const DATAGRAMS: u8 = 16;

/// A client's first record. It is random, and the same on all of one process's connections.
pub type ClientId = [u8; 16];
/// Stands for one connection to a published port.
pub type VisitorId = [u8; 8];

/// What a client says after its [`ClientId`].
#[derive(Debug, PartialEq)]
pub enum Command {
    /// Asks whether the channel is alive and free.
    Ping,
    /// Asks for a flow, which starts right after a positive answer.
    Open(Device, Destination),
    /// Asks for the server's offer.
    Describe,
    /// After a positive answer the port is open for as long as the channel, which carries only
    /// [`Visitor`]s.
    Publish(ServerPort),
    /// Like an open, for the connection that has this ID.
    Claim(VisitorId),
    /// Asks what the server knows of this channel's links.
    Gauge {
        /// The metered ones, by their address IDs.
        metered: Vec<(u8, Reserve)>,
    },
    /// After a positive answer, one end sends zeros until the client resets the channel.
    Measure {
        /// Whether that end is the server.
        is_download: bool,
    },
    /// After a positive answer, the channel belongs to the client's datagrams. It gives the addresses
    /// at which the client reaches the server, which behind a provider's NAT cannot know them.
    Datagrams(Vec<SocketAddr>),
}

impl Command {
    /// The record's plaintext.
    pub fn encode(&self) -> Vec<u8> {
        match self {
            Self::Ping => vec![PING],
            Self::Open(device, to) => {
                let numbers = [device.0, to.port()].map(u16::to_be_bytes);
                [&[OPEN], numbers.as_flattened(), to.host().as_bytes()].concat()
            }
            Self::Describe => vec![DESCRIBE],
            Self::Datagrams(addresses) => (addresses.iter()).fold(vec![DATAGRAMS], |head, &at| {
                Peer::Address(at).frame(&head, &[])
            }),
            Self::Publish(port) => [
                &[PUBLISH, port.is_udp.into()][..],
                &port.number.get().to_be_bytes(),
            ]
            .concat(),
            Self::Gauge { metered } => {
                let encode = |&(id, reserve): &(u8, Reserve)| {
                    [
                        id,
                        u8::from(reserve.overflow) | u8::from(reserve.interactive) << 1,
                    ]
                };
                [GAUGE]
                    .into_iter()
                    .chain(metered.iter().flat_map(encode))
                    .collect()
            }
            Self::Measure { is_download } => vec![MEASURE, (*is_download).into()],
            Self::Claim(visitor_id) => [&[CLAIM][..], visitor_id].concat(),
        }
    }

    /// `None` if it is malformed.
    pub fn decode(record: &[u8]) -> Option<Self> {
        let number = |high, low| u16::from_be_bytes([high, low]);
        match *record {
            [PING] => Some(Self::Ping),
            [OPEN, a, b, c, d, ref host @ ..] => Some(Self::Open(
                Device(number(a, b)),
                Destination::new(str::from_utf8(host).ok()?, number(c, d))?,
            )),
            [DESCRIBE] => Some(Self::Describe),
            [DATAGRAMS, ref list @ ..] => {
                let (first, rest) = Peer::read_address(list)?;
                let second = Peer::read_address(rest).map(|(second, _)| second);
                Some(Self::Datagrams([first].into_iter().chain(second).collect()))
            }
            [PUBLISH, protocol @ (0 | 1), high, low] => Some(Self::Publish(ServerPort {
                number: number(high, low).try_into().ok()?,
                is_udp: protocol == 1,
            })),
            [GAUGE, ref pairs @ ..] => {
                let decode = |pair: &[u8]| match *pair {
                    [id, flags @ ..4] => Some((
                        id,
                        Reserve {
                            overflow: flags & 1 != 0,
                            interactive: flags & 2 != 0,
                        },
                    )),
                    _ => None,
                };
                let metered = pairs.chunks(2).map(decode).collect::<Option<_>>()?;
                Some(Self::Gauge { metered })
            }
            [MEASURE, way @ (0 | 1)] => Some(Self::Measure {
                is_download: way == 1,
            }),
            [CLAIM, ref visitor_id @ ..] => visitor_id.try_into().ok().map(Self::Claim),
            _ => None,
        }
    }
}

/// From the server: somebody has connected to a published port.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Visitor {
    /// What claims the connection.
    pub id: VisitorId,
    /// Where it comes from.
    pub address: SocketAddr,
}

impl Visitor {
    /// The record's plaintext.
    pub fn encode(&self) -> Vec<u8> {
        Peer::Address(self.address).frame(&self.id, &[])
    }

    /// `None` if it is malformed.
    pub fn decode(record: &[u8]) -> Option<Self> {
        let (&id, rest) = record.split_first_chunk()?;
        let (address, _) = Peer::read_address(rest)?;
        Some(Self { id, address })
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

/// `None` if it is malformed.
pub fn decode_answer(record: &[u8]) -> Option<Answer> {
    use Refusal::*;
    let refusals = [
        Failed,
        NotAllowed,
        NetworkUnreachable,
        HostUnreachable,
        Refused,
        TimedOut,
        UnknownName,
        Busy,
    ];
    let mut answers = refusals.map(Err).into_iter().chain([Ok(())]);
    answers.find(|&answer| encode_answer(answer) == record)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_have_the_documented_bytes() {
        let open = Command::Open(Device(0x102), "example.com:443".parse().unwrap());
        let datagrams = Command::Datagrams(vec!["192.0.2.1:80".parse().unwrap()]);
        for (command, bytes) in [
            (open, &b"\x01\x01\x02\x01\xbbexample.com"[..]),
            (datagrams, b"\x10\x01\xc0\0\x02\x01\0\x50"),
        ] {
            assert_eq!(command.encode(), bytes);
            assert_eq!(Command::decode(bytes), Some(command));
        }
        for bad in [
            &b""[..],
            b"\0\0",
            b"\x01\0\0\0\x50",
            b"\x01\0\0\0\x50\xff",
            b"\x01\0\0\0\x50a\nb",
            b"\x10",
        ] {
            assert_eq!(Command::decode(bad), None);
        }
        for code in 0..=8 {
            assert_eq!(encode_answer(decode_answer(&[code]).unwrap()), [code]);
        }
        assert_eq!(decode_answer(&[99]), None);
    }
}
