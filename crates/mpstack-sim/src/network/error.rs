//! How a simulation fails.

use std::{fmt, time::Duration};

use mpstack_core::{OpenError, StreamError};

use super::Socket;

/// Why a simulation stopped.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum SimError {
    /// What was waited for did not happen in time.
    #[error("still waiting after {waited:?} of simulated time\n{state}")]
    #[non_exhaustive]
    TimedOut {
        /// The limit that ran out.
        waited: Duration,
        /// The connections' state, for a person to read.
        state: String,
    },
    /// A host keeps working without letting time pass.
    #[error("livelock at {at:?}: {cause}\n{state}")]
    #[non_exhaustive]
    Livelock {
        /// The network's time.
        at: Duration,
        /// What keeps happening.
        cause: String,
        /// The connections' state, for a person to read.
        state: String,
    },
    /// An application read something other than what its peer wrote.
    #[error("{socket} read a wrong byte at offset {offset}")]
    #[non_exhaustive]
    WrongByte {
        /// The reader.
        socket: Socket,
        /// The offset in the stream.
        offset: u64,
    },
    /// An application saw a clean end before all that its peer wrote, or read more than that.
    #[error("{socket} read {received} bytes, but its peer wrote {written}")]
    #[non_exhaustive]
    WrongLength {
        /// The reader.
        socket: Socket,
        /// What it read.
        received: u64,
        /// What its peer wrote.
        written: u64,
    },
    /// A connection that was needed failed.
    #[error("{socket} failed at {at:?}: {error}")]
    #[non_exhaustive]
    Failed {
        /// The end that saw it.
        socket: Socket,
        /// The network's time.
        at: Duration,
        /// What the application was told.
        error: StreamError,
    },
    /// The stack refused to open a connection or a listener.
    #[error(transparent)]
    Open(#[from] OpenError),
    /// The capture could not be written.
    #[error("cannot write the capture: {0}")]
    Capture(String),
}

/// The same as `Display`, since this is what `unwrap` and a failed test print.
impl fmt::Debug for SimError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
