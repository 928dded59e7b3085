//! One of the two hosts.

use std::time::Duration;

use mpstack_core::{ConnectionId, Endpoint, EndpointConfig, Instant};

use super::Socket;

pub(super) struct Host {
    endpoint: Endpoint,
    /// Whether anything has touched the endpoint since it was last asked for packets.
    pub has_work: bool,
    pub timer: Option<Duration>,
    /// The socket that last had each connection index.
    sockets: Vec<Option<(ConnectionId, Socket)>>,
}

impl Host {
    pub fn new(config: EndpointConfig, seed: [u8; 32]) -> Self {
        Self {
            endpoint: Endpoint::new(config, seed),
            has_work: true,
            timer: None,
            sockets: Vec::new(),
        }
    }

    pub fn endpoint(&mut self) -> &mut Endpoint {
        self.has_work = true;
        &mut self.endpoint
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

pub(super) fn instant(time: Duration) -> Instant {
    Instant::from_nanos(time.as_nanos() as u64)
}
