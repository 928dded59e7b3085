//! Names for the two sides of the network, and for the ends of a connection.

use std::fmt;

/// One of the two hosts, or the direction towards it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Side {
    /// The host with several paths, which opens connections.
    Client,
    /// The host that listens.
    Server,
}

impl Side {
    /// The client, then the server.
    pub const BOTH: [Self; 2] = [Self::Client, Self::Server];

    /// The opposite side.
    pub fn other(self) -> Self {
        match self {
            Self::Client => Self::Server,
            Self::Server => Self::Client,
        }
    }
}

/// One end of a connection. The server's end can be used before the connection is accepted: what
/// is sent on it waits. Using a socket after both ends were closed panics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Socket {
    pub(crate) connection: u32,
    pub(crate) side: Side,
    pub(crate) client: u8,
}

impl Socket {
    /// The host that it is on.
    pub fn side(self) -> Side {
        self.side
    }

    /// The other end.
    pub fn peer(self) -> Self {
        self.at(self.side.other())
    }

    /// The end of the same connection that is on `side`.
    pub fn at(self, side: Side) -> Self {
        Self { side, ..self }
    }
}

impl fmt::Display for Socket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let side = ["client", "server"][self.side as usize];
        write!(f, "the {side} of connection {}", self.connection)
    }
}
