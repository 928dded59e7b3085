//! Connections, as the applications at their ends use them.

use std::{net::SocketAddr, time::Duration};

use mpstack_core::{ConnectionConfig, ConnectionId, ConnectionStats, Event, Stream, SubflowState};

use super::{Application, HostId, Network, Node, Side, SimError, Socket, SocketStatus, instant};

const JOIN_LIMIT: Duration = Duration::from_secs(60);
/// How long [`Network::transfer`] waits without a byte arriving.
const STALL_LIMIT: Duration = Duration::from_secs(600);

impl Socket {
    pub(super) fn host(self) -> HostId {
        HostId::new(self.side, self.client)
    }
}

impl Network {
    /// Starts a connection, and returns its client's end and its server's.
    pub fn connect(&mut self) -> Result<(Socket, Socket), SimError> {
        let config = self.settings.connections[Side::Client as usize].clone();
        self.connect_from(0, self.server_address(), config)
    }

    /// Starts a connection with its own settings at both ends, to a port of its own. With
    /// `multipath(false)` and a `local_ip`, this is a competing TCP flow on that path.
    pub fn connect_with(
        &mut self,
        client: ConnectionConfig,
        server: ConnectionConfig,
    ) -> Result<(Socket, Socket), SimError> {
        let remote = self.open_port(server)?;
        self.connect_from(0, remote, client)
    }

    /// Makes the server listen on one more port, with these settings, and returns its address.
    pub fn open_port(&mut self, config: ConnectionConfig) -> Result<SocketAddr, SimError> {
        self.last_port = self.last_port.wrapping_add(1);
        self.listen(self.last_port, config)?;
        Ok((self.server_address().ip(), self.last_port).into())
    }

    /// Has [`next_changed`](Self::next_changed) report on this socket.
    pub fn watch(&mut self, socket: Socket) {
        self.application(socket).is_watched = true;
    }

    /// A watched socket whose [`status`](Self::status) may have changed since this last returned
    /// it. With many connections, this spares a look at each after every packet.
    pub fn next_changed(&mut self) -> Option<Socket> {
        while let Some(socket) = self.changed.pop_front() {
            if let Some(ends) = self.connections.get_mut(&socket.connection) {
                ends[socket.side as usize].has_news = false;
                return Some(socket);
            }
        }
        None
    }

    /// Connects, and runs until every path has a subflow at both ends or the connection has turned
    /// out to be plain TCP.
    pub fn establish(&mut self) -> Result<(Socket, Socket), SimError> {
        let (client, server) = self.connect()?;
        self.run_until(JOIN_LIMIT, |net| {
            net.is_joined(client) || net.failed(client).is_err()
        })?;
        self.failed(client).map(|()| (client, server))
    }

    /// Whether both ends are connected and, unless it is plain TCP, have a subflow on every path
    /// that is up.
    pub fn is_joined(&mut self, socket: Socket) -> bool {
        let paths = self.routes.iter().filter(|route| route.is_up).count();
        [socket, socket.peer()].into_iter().all(|end| {
            let stats = self.stats(end).filter(|_| self.status(end).connected);
            stats.is_some_and(|stats| {
                let active = stats
                    .subflows
                    .iter()
                    .filter(|s| s.state == SubflowState::Active);
                !stats.multipath || active.count() >= paths
            })
        })
    }

    /// Writes this many bytes in one write, or in as many as the send buffer makes necessary.
    pub fn send(&mut self, socket: Socket, bytes: u64) {
        self.application(socket).queue(bytes, false);
        self.work(socket);
    }

    /// Declares an object of this size and writes it.
    pub fn send_object(&mut self, socket: Socket, bytes: u64) {
        self.application(socket).queue(bytes, true);
        self.work(socket);
    }

    /// Sends this many bytes and runs until the peer has read them. Returns how long that took.
    pub fn transfer(&mut self, from: Socket, bytes: u64) -> Result<Duration, SimError> {
        let start = self.now;
        self.send(from, bytes);
        self.drain(from)?;
        Ok(self.now - start)
    }

    /// Runs until the peer has read all that was sent. Fails if the connection does, or if ten
    /// minutes pass without a byte arriving.
    pub fn drain(&mut self, from: Socket) -> Result<(), SimError> {
        let (to, goal) = (from.peer(), self.status(from).queued);
        while let before = self.status(to).received
            && before < goal
        {
            self.run_until(STALL_LIMIT, |net| {
                net.status(to).received > before || net.failed(from).is_err()
            })?;
            if self.status(to).received < goal {
                self.failed(from)?;
            }
        }
        Ok(())
    }

    /// An error if either end of the connection has failed.
    pub fn failed(&self, socket: Socket) -> Result<(), SimError> {
        for socket in [socket, socket.peer()] {
            if let Some(error) = self.status(socket).error {
                let at = self.now;
                return Err(SimError::Failed { socket, at, error });
            }
        }
        Ok(())
    }

    /// Ends this direction of the stream once everything sent has been written.
    pub fn finish(&mut self, socket: Socket) {
        self.application(socket).finish_after_writes = true;
        self.work(socket);
    }

    /// Lets go of the socket like `close(2)`. Whatever the stack has not yet taken is discarded.
    /// Closing it again does nothing.
    pub fn close(&mut self, socket: Socket) {
        if !self.connections.contains_key(&socket.connection) {
            return;
        }
        let now = instant(self.now);
        let application = self.application(socket);
        application.is_released = true;
        if let Some(id) = application.id.take() {
            self.host_of(socket).endpoint().release(now, id);
        }
        if self.application(socket.peer()).is_released {
            self.connections.remove(&socket.connection);
        }
    }

    /// Stops or resumes reading. A socket otherwise reads all that arrives, at once.
    pub fn pause_reading(&mut self, socket: Socket, paused: bool) {
        self.application(socket).is_paused = paused;
        self.work(socket);
    }

    /// Calls `act` with the time and the stream whenever the application at this end wakes, after
    /// it has read and before it writes.
    pub fn on_wake(
        &mut self,
        socket: Socket,
        act: impl FnMut(Duration, &mut Stream<'_>) + 'static,
    ) {
        self.application(socket).on_wake = Some(Box::new(act));
    }

    /// Makes one read of up to `max` bytes on a paused socket.
    pub fn read(&mut self, socket: Socket, max: usize) {
        self.with_stream(socket, |application, now, stream| {
            application.read_once(now, stream, max)
        });
    }

    /// What the application at this end has seen.
    pub fn status(&self, socket: Socket) -> &SocketStatus {
        let ends = self.connections.get(&socket.connection);
        &ends.expect("both ends of the connection were closed")[socket.side as usize].status
    }

    /// The stack's view of the connection, unless it is not yet accepted or already closed.
    pub fn stats(&mut self, socket: Socket) -> Option<ConnectionStats> {
        let id = self.application(socket).id?;
        let (endpoint, _) = self.hosts[socket.host().index()].split();
        Some(endpoint.stream(instant(self.now), id)?.stats())
    }

    /// The stream itself, to abort it, declare objects or change its scheduler. Reading or writing
    /// through it would upset the check of the data.
    pub fn stream(&mut self, socket: Socket) -> Option<Stream<'_>> {
        let (now, id) = (instant(self.now), self.application(socket).id?);
        self.host_of(socket).endpoint().stream(now, id)
    }

    /// Starts a connection from the first client, 0, or from a
    /// [neighbour](super::NetworkBuilder::neighbours).
    pub fn connect_from(
        &mut self,
        client: u8,
        remote: SocketAddr,
        config: ConnectionConfig,
    ) -> Result<(Socket, Socket), SimError> {
        let now = instant(self.now);
        let host = &mut self.hosts[HostId::new(Side::Client, client).index()];
        let id = host.endpoint().connect(now, remote, config)?;
        let connection = self.connections_opened;
        self.connections_opened += 1;
        let sockets = Side::BOTH.map(|side| Socket {
            connection,
            side,
            client,
        });
        self.connections
            .insert(connection, sockets.map(Application::new));
        self.bind(sockets[0], id);
        Ok(sockets.into())
    }

    fn bind(&mut self, socket: Socket, id: ConnectionId) {
        self.application(socket).id = Some(id);
        self.host_of(socket).bind(id, Some(socket));
    }

    fn host_of(&mut self, socket: Socket) -> &mut Node {
        &mut self.hosts[socket.host().index()]
    }

    fn application(&mut self, socket: Socket) -> &mut Application {
        let ends = self.connections.get_mut(&socket.connection);
        &mut ends.expect("both ends of the connection were closed")[socket.side as usize]
    }

    /// Passes a host's events to its applications. `sender` made the packet that it has just
    /// handled, which tells whose connection an accepted one is. Returns whether there were any.
    pub(super) fn handle_events(&mut self, host: HostId, sender: Option<Socket>) -> bool {
        let (side, mut any) = (host.side(), false);
        while let Some((id, event)) = self.hosts[host.index()].endpoint().poll_event() {
            any = true;
            self.observers
                .log(self.now, format_args!("{side:?} {id:?} {event:?}"));
            if matches!(event, Event::Accepted { .. }) {
                self.accept(id, sender.map(Socket::peer));
            }
            let socket = self.hosts[host.index()].split().1(id);
            if let Some(socket) = socket.filter(|s| self.connections.contains_key(&s.connection)) {
                let application = self.application(socket);
                application.on_event(event);
                if application.is_watched && !std::mem::replace(&mut application.has_news, true) {
                    self.changed.push_back(socket);
                }
                self.work(socket);
            }
        }
        any
    }

    fn accept(&mut self, id: ConnectionId, socket: Option<Socket>) {
        let is_waiting = |socket: &Socket| {
            let ends = self.connections.get(&socket.connection);
            ends.is_some_and(|[_, server]| !server.status.connected && !server.is_released)
        };
        match socket.filter(is_waiting) {
            Some(socket) => self.bind(socket, id),
            None => {
                let (now, host) = (instant(self.now), &mut self.hosts[Side::Server as usize]);
                host.bind(id, None);
                host.endpoint().release(now, id);
            }
        }
    }

    fn work(&mut self, socket: Socket) {
        self.with_stream(socket, Application::work);
    }

    fn with_stream(
        &mut self,
        socket: Socket,
        act: impl FnOnce(&mut Application, Duration, &mut Stream<'_>) -> Result<(), SimError>,
    ) {
        let Some(ends) = self.connections.get_mut(&socket.connection) else {
            return;
        };
        let written = ends[socket.side.other() as usize].status.written;
        let application = &mut ends[socket.side as usize];
        let endpoint = self.hosts[socket.host().index()].endpoint();
        let stream = application
            .id
            .and_then(|id| endpoint.stream(instant(self.now), id));
        let Some(mut stream) = stream else { return };
        let result = act(application, self.now, &mut stream).and_then(|()| {
            let SocketStatus {
                received, ended, ..
            } = application.status;
            match received > written || (ended && received < written) {
                true => Err(SimError::WrongLength {
                    socket,
                    received,
                    written,
                }),
                false => Ok(()),
            }
        });
        if let Err(error) = result {
            self.failure.get_or_insert(error);
        }
    }
}
