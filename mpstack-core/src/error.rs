//! Errors that reach the application.

use std::io;
use std::net::SocketAddr;

/// Why a connection or listener could not be created.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum OpenError {
    /// A listener already has this address.
    #[error("{0} already has a listener")]
    AddressInUse(SocketAddr),
    /// The port is zero, or the destination is not one host.
    #[error("{0} is not an address that TCP can use")]
    InvalidAddress(SocketAddr),
    /// No local address is of the destination's family.
    #[error("no path can reach {0}: none is up with an address of that family")]
    NoPath(SocketAddr),
    /// Every local port towards this destination is taken.
    #[error("no local port is free towards {0}")]
    NoPort(SocketAddr),
    /// The endpoint holds as many connections as it may.
    #[error("the limit of {0} connections is reached")]
    TooManyConnections(usize),
}

impl From<OpenError> for io::Error {
    fn from(error: OpenError) -> Self {
        let kind = match error {
            OpenError::AddressInUse(_) => io::ErrorKind::AddrInUse,
            OpenError::InvalidAddress(_) => io::ErrorKind::InvalidInput,
            OpenError::NoPath(_) => io::ErrorKind::NetworkUnreachable,
            OpenError::NoPort(_) => io::ErrorKind::AddrNotAvailable,
            OpenError::TooManyConnections(_) => io::ErrorKind::QuotaExceeded,
        };
        Self::new(kind, error)
    }
}

/// Why an operation on a [`Stream`](crate::Stream) did not happen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum StreamError {
    /// Try again after the next `Readable` or `Writable` [`Event`](crate::Event).
    #[error("the stream is not ready")]
    WouldBlock,
    /// Nothing listens at the destination.
    #[error("connection refused")]
    Refused,
    /// The peer, or something on the way, ended the connection by force.
    #[error("connection reset by the peer")]
    Reset,
    /// No path worked for the configured timeout.
    #[error("connection timed out: no path answers")]
    TimedOut,
    /// This side aborted the connection.
    #[error("connection aborted")]
    Aborted,
    /// The stream was already finished for writing.
    #[error("the stream is closed for writing")]
    Finished,
    /// 4,096 declared objects are waiting already.
    #[error("too many declared objects are waiting")]
    TooManyObjects,
    /// A router said that it has no route to the destination's network.
    #[error("network is unreachable")]
    NetworkUnreachable,
    /// A router said that it cannot reach the destination, or may not.
    #[error("no route to host")]
    HostUnreachable,
    /// The frame is larger than 64 MiB.
    #[error("a frame may have 64 MiB at most")]
    FrameTooLarge,
    /// The application's scheduler or congestion controller panicked.
    #[error("the connection's scheduler or congestion controller panicked")]
    Panicked,
}

impl From<StreamError> for io::Error {
    fn from(error: StreamError) -> Self {
        let kind = match error {
            StreamError::WouldBlock => return io::ErrorKind::WouldBlock.into(),
            StreamError::Refused => io::ErrorKind::ConnectionRefused,
            StreamError::Reset => io::ErrorKind::ConnectionReset,
            StreamError::TimedOut => io::ErrorKind::TimedOut,
            StreamError::Aborted => io::ErrorKind::ConnectionAborted,
            StreamError::NetworkUnreachable => io::ErrorKind::NetworkUnreachable,
            StreamError::HostUnreachable => io::ErrorKind::HostUnreachable,
            StreamError::FrameTooLarge => io::ErrorKind::InvalidInput,
            StreamError::Panicked => io::ErrorKind::Other,
            StreamError::Finished => io::ErrorKind::BrokenPipe,
            StreamError::TooManyObjects => io::ErrorKind::QuotaExceeded,
        };
        Self::new(kind, error)
    }
}
