//! What a session reports.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

/// One end's view of a session. Counts are of datagrams, since it began.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SessionStats {
    /// Flows that this end has sent on in the last ten seconds.
    pub flows: usize,
    /// Given to this end to send.
    pub sent: u64,
    /// Handed to this end's reader.
    pub received: u64,
    /// Dropped at this end, because they were stale or a queue was full.
    pub dropped: u64,
    /// Sent by the peer, and neither arrived nor repaired.
    pub lost: u64,
    /// Sent again after a loss, whole or in part.
    pub resent: u64,
    /// Sent on a second path as well.
    pub copies: u64,
    /// Arrived early, and waited for their turn.
    pub held: u64,
    /// The sum of those waits.
    pub held_for: Duration,
    /// One for each of the client's links.
    pub paths: Vec<PathStats>,
}

/// One end's view of a path.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PathStats {
    /// This end.
    pub local: IpAddr,
    /// The peer.
    pub remote: SocketAddr,
    /// Whether it works.
    pub state: PathState,
    /// Whether it is held in reserve.
    pub backup: bool,
    /// The smoothed round trip.
    pub rtt: Duration,
    /// The largest UDP payload that is known to pass.
    pub mtu: u16,
    /// Packets with data.
    pub packets_sent: u64,
    /// Those of them that were not acknowledged.
    pub packets_lost: u64,
    /// UDP payload, of all packets.
    pub bytes_sent: u64,
    /// UDP payload, of all authentic packets.
    pub bytes_received: u64,
    /// The datagrams' own bytes, copies included, since the path took these addresses.
    pub payload_sent: u64,
    /// The same for what has arrived.
    pub payload_received: u64,
}

/// Whether UDP passes on a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PathState {
    /// It is new, and its first answer is awaited.
    Probing,
    /// It answers.
    Up,
    /// It has not answered for a second or more.
    Silent,
}

/// Why a packet was dropped without an answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rejection {
    /// It was not made with the session's keys, or was changed or shortened on the way.
    Forged,
    /// It has arrived before, or is too old to tell.
    Replayed,
    /// It ends within its header, its tag or a frame.
    Truncated,
}

impl std::fmt::Display for Rejection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Forged => "the packet is not authentic",
            Self::Replayed => "the packet is a replay",
            Self::Truncated => "the packet is truncated",
        })
    }
}

impl std::error::Error for Rejection {}

/// How many packets were dropped for each [`Rejection`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rejections {
    /// Not authentic, or for no session.
    pub forged: u64,
    /// Seen before.
    pub replayed: u64,
    /// Too short.
    pub truncated: u64,
}

impl Rejections {
    /// Counts one more.
    pub fn count(&mut self, rejection: Rejection) {
        match rejection {
            Rejection::Forged => self.forged += 1,
            Rejection::Replayed => self.replayed += 1,
            Rejection::Truncated => self.truncated += 1,
        }
    }
}
