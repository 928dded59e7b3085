//! Errors that reach the application.

use std::error::Error;
use std::net::SocketAddr;
use std::{fmt, io};

/// Why a connection or listener could not be created.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OpenError {
    /// A listener already has this address.
    AddressInUse(SocketAddr),
    /// The port is zero, or the destination is not one host.
    InvalidAddress(SocketAddr),
    /// No local address is of the destination's family.
    NoPath(SocketAddr),
    /// Every local port towards this destination is taken.
    NoPort(SocketAddr),
    /// The endpoint holds as many connections as it may.
    TooManyConnections(usize),
}

impl fmt::Display for OpenError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AddressInUse(address) => write!(f, "{address} already has a listener"),
            Self::InvalidAddress(address) => {
                write!(f, "{address} is not an address that TCP can use")
            }
            Self::NoPath(address) => write!(
                f,
                "no path can reach {address}: none is up with an address of that family"
            ),
            Self::NoPort(address) => write!(f, "no local port is free towards {address}"),
            Self::TooManyConnections(limit) => {
                write!(f, "the limit of {limit} connections is reached")
            }
        }
    }
}

impl Error for OpenError {}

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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StreamError {
    /// Try again after the next `Readable` or `Writable` [`Event`](crate::Event).
    WouldBlock,
    /// Nothing listens at the destination.
    Refused,
    /// The peer, or something on the way, ended the connection by force.
    Reset,
    /// No path worked for the configured timeout.
    TimedOut,
    /// This side aborted the connection.
    Aborted,
    /// The stream was already finished for writing.
    Finished,
    /// 4,096 declared objects are waiting already.
    TooManyObjects,
    /// A router said that it has no route to the destination's network.
    NetworkUnreachable,
    /// A router said that it cannot reach the destination, or may not.
    HostUnreachable,
    /// The frame is larger than 64 MiB.
    FrameTooLarge,
    /// The application's scheduler or congestion controller panicked.
    Panicked,
}

impl fmt::Display for StreamError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::WouldBlock => "the stream is not ready",
            Self::Refused => "connection refused",
            Self::Reset => "connection reset by the peer",
            Self::TimedOut => "connection timed out: no path answers",
            Self::Aborted => "connection aborted",
            Self::Finished => "the stream is closed for writing",
            Self::TooManyObjects => "too many declared objects are waiting",
            Self::NetworkUnreachable => "network is unreachable",
            Self::HostUnreachable => "no route to host",
            Self::FrameTooLarge => "a frame may have 64 MiB at most",
            Self::Panicked => "the connection's scheduler or congestion controller panicked",
        })
    }
}

impl Error for StreamError {}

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
