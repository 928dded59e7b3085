//! One of the hosts.

use std::time::Duration;

use mpstack_core::{ConnectionId, Endpoint, EndpointConfig, Sessions, datagram::SessionId};

use super::{Side, Socket};

/// The server, or one of the clients.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct HostId(usize);

impl HostId {
    /// The server, or the first client.
    pub fn first(side: Side) -> Self {
        Self(side as usize)
    }

    /// The host on `side` of a client's connections.
    pub fn new(side: Side, client: u8) -> Self {
        match (side, client) {
            (Side::Client, 1..) => Self(usize::from(client) + 1),
            _ => Self::first(side),
        }
    }

    pub fn all(count: usize) -> impl Iterator<Item = Self> {
        (0..count).map(Self)
    }

    /// The first client, the server, then the neighbours.
    pub fn index(self) -> usize {
        self.0
    }

    pub fn side(self) -> Side {
        match self == Self::first(Side::Server) {
            true => Side::Server,
            false => Side::Client,
        }
    }
}

pub(super) struct Node {
    endpoint: Endpoint,
    /// Whether anything has touched the endpoint since it was last asked for packets.
    pub has_work: bool,
    pub timer: Option<Duration>,
    pub session: Option<SessionId>,
    /// The socket that last had each connection index.
    sockets: Vec<Option<(ConnectionId, Socket)>>,
}

impl Node {
    pub fn new(config: EndpointConfig, seed: [u8; 32]) -> Self {
        Self {
            endpoint: Endpoint::new(config, seed),
            has_work: true,
            timer: None,
            session: None,
            sockets: Vec::new(),
        }
    }

    pub fn endpoint(&mut self) -> &mut Endpoint {
        self.has_work = true;
        &mut self.endpoint
    }

    pub fn sessions(&self) -> &Sessions {
        self.endpoint.sessions()
    }

    /// For a change that gives the endpoint no work.
    pub fn sessions_mut(&mut self) -> &mut Sessions {
        self.endpoint.sessions_mut()
    }

    pub fn connection_count(&self) -> usize {
        self.endpoint.connection_count()
    }

    /// The endpoint, and a way to look up sockets while it is borrowed.
    pub fn split(&mut self) -> (&mut Endpoint, impl Fn(ConnectionId) -> Option<Socket>) {
        let sockets = &self.sockets;
        let find = |id: ConnectionId| {
            let (known, socket) = (*sockets.get(id.index())?)?;
            (known == id).then_some(socket)
        };
        (&mut self.endpoint, find)
    }

    pub fn bind(&mut self, id: ConnectionId, socket: Option<Socket>) {
        if self.sockets.len() <= id.index() {
            self.sockets.resize(id.index() + 1, None);
        }
        self.sockets[id.index()] = socket.map(|socket| (id, socket));
    }
}
