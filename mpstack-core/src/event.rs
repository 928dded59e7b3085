//! What an endpoint tells its application.

use std::net::SocketAddr;
use std::time::Duration;

/// Names one connection of an [`Endpoint`](crate::Endpoint) until it is released.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId {
    pub(crate) index: u32,
    /// Keeps a released name from reaching the next connection in its slot.
    pub(crate) generation: u32,
}

impl ConnectionId {
    /// A small number for indexing tables. A later connection may get it again after release.
    pub fn index(self) -> usize {
        self.index as usize
    }
}

/// Something that happened on a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A peer completed its handshake. This is the first event of an incoming connection.
    Accepted {
        /// The address that was given to [`Endpoint::listen`](crate::Endpoint::listen).
        listener: SocketAddr,
    },
    /// The handshake of an outgoing connection is complete.
    Connected,
    /// Data, the end of the stream or an error can be read. It comes once, and again only after a
    /// read would have blocked.
    Readable,
    /// A write that would have blocked can be tried again.
    Writable,
    /// The connection is over; [`Stream::error`](crate::Stream::error) says whether it failed. Data
    /// that had arrived can still be read.
    Closed,
    /// The peer has all of a declared object or a frame.
    ObjectDelivered(ObjectReport),
    /// A [`Frame`](crate::Frame) could not arrive in time, and none of it was sent.
    FrameDropped(ObjectReport),
    /// A subflow changed state.
    Path(PathEvent),
    /// The connection goes on as plain TCP.
    FellBack,
}

/// What became of one declared object or frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ObjectReport {
    /// What the call that declared, ended or sent it returned.
    pub id: u64,
    /// Its size in bytes.
    pub size: u64,
    /// From the writing of its first byte to the acknowledgement of its last, or to its dropping.
    pub elapsed: Duration,
}

/// A change to one subflow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PathEvent {
    /// This host's end.
    pub local: SocketAddr,
    /// The peer's end.
    pub remote: SocketAddr,
    /// What happened.
    pub change: PathChange,
}

/// The kinds of [`PathEvent`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PathChange {
    /// It can carry data. The first subflow reports this too.
    Joined,
    /// It stopped answering, and its data goes elsewhere.
    Silent,
    /// It answers again.
    Recovered,
    /// It is gone, while the connection lives on.
    Closed,
}
