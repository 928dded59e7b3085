//! One host: its listeners, addresses, connections and datagram sessions, and the loop that drives them.

mod agenda;
mod census;
mod connections;
mod cookies;
mod demux;
mod peer_gone;
mod proxy;
mod sessions;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::task::Waker;

use mpstack_sched::{Instant, SchedulerFactory};

use self::census::Census;
use self::connections::Connections;
pub use self::sessions::Sessions;
use crate::common::Common;
use crate::config::destination;
use crate::connection::Connection;
use crate::tcp::earliest;
use crate::transmit::Outgoing;
use crate::{
    AddressStats, ConnectionConfig, ConnectionId, Counters, EndpointConfig, Event, LocalAddress,
    OpenError, Stream, Transmit,
};

/// All of one host's TCP, MPTCP and [datagram](Self::sessions_mut) state.
///
/// After any call that changes something, drain [`poll_transmit`](Self::poll_transmit) and
/// [`poll_event`](Self::poll_event), then sleep until [`poll_timeout`](Self::poll_timeout) or the next
/// packet. The time passed in must never go back.
pub struct Endpoint {
    common: Common,
    connections: Connections,
    sessions: Sessions,
    listeners: Vec<(SocketAddr, Arc<ConnectionConfig>)>,
    outgoing: Outgoing,
    cookies_until: Instant,
    next_sweep: Instant,
}

impl Endpoint {
    /// Keys, sequence numbers and ports all come from `seed`, so outside tests it must be secret and
    /// random.
    pub fn new(config: EndpointConfig, seed: [u8; 32]) -> Self {
        let common = Common::new(config, seed);
        Self {
            sessions: Sessions::new(common.wakeups.clone()),
            common,
            connections: Connections::default(),
            listeners: Vec::new(),
            outgoing: Outgoing::default(),
            cookies_until: Instant::ZERO,
            next_sweep: Instant::ZERO,
        }
    }

    /// Adds a local address, or changes its settings. Existing connections join from it. Among
    /// addresses that work equally well, new connections prefer the one added first.
    pub fn add_address(&mut self, now: Instant, address: LocalAddress) {
        if self.common.paths.addresses.set(address) {
            self.connections
                .update_all(|connection| connection.on_address_set(now, &self.common, address.ip));
        }
    }

    /// Ends the subflows on an address, tells their peers, and moves their data and datagrams to the
    /// others.
    pub fn remove_address(&mut self, now: Instant, ip: IpAddr) {
        self.sessions.remove_uplink(now, ip);
        self.common.paths.remove_address(ip);
        self.connections
            .update_all(|connection| connection.on_address_removed(now, &mut self.common, ip));
    }

    /// Reports how many packets wait in the queue of an address's uplink, for schedulers that use it.
    pub fn set_local_queue(&mut self, ip: IpAddr, packets: u32) {
        self.common.paths.addresses.set_local_queue(ip, packets);
    }

    /// Accepts MPTCP and plain TCP at `address`, whose IP may be unspecified.
    pub fn listen(
        &mut self,
        address: SocketAddr,
        config: ConnectionConfig,
    ) -> Result<(), OpenError> {
        if address.port() == 0 {
            return Err(OpenError::InvalidAddress(address));
        }
        if self.listeners.iter().any(|(taken, _)| *taken == address) {
            return Err(OpenError::AddressInUse(address));
        }
        self.listeners.push((address, Arc::new(config)));
        Ok(())
    }

    /// Stops accepting. Handshakes under way still complete, and existing connections still take joins.
    pub fn unlisten(&mut self, address: SocketAddr) {
        self.listeners.retain(|(listener, _)| *listener != address);
    }

    /// Opens a connection from the best local address, and then joins from every other.
    pub fn connect(
        &mut self,
        now: Instant,
        remote: SocketAddr,
        config: ConnectionConfig,
    ) -> Result<ConnectionId, OpenError> {
        let remote = destination(remote).ok_or(OpenError::InvalidAddress(remote))?;
        if self.is_full() {
            self.common.counters.connections_refused += 1;
            return Err(OpenError::TooManyConnections(
                self.common.config.max_connections,
            ));
        }
        let config = Arc::new(config.towards(remote));
        let paths = self.common.paths.ranked(now, &config, remote);
        let best = paths.first().ok_or(OpenError::NoPath(remote))?;
        let tuple = self
            .common
            .free_tuple(*best)
            .ok_or(OpenError::NoPort(remote))?;
        Ok(self.connections.insert(false, |id| {
            Connection::connect(now, &mut self.common, id, remote, tuple, config)
        }))
    }

    /// Half-open connections do not count, or a SYN flood could use up the limit.
    fn is_full(&self) -> bool {
        self.connections.count() - self.connections.half_open()
            >= self.common.config.max_connections
    }

    /// The connection's streams, until it is released.
    pub fn stream(&mut self, now: Instant, id: ConnectionId) -> Option<Stream<'_>> {
        self.connections.is_held(id).then(|| Stream {
            now,
            connection: self.connections.touch(id.index),
            common: &mut self.common,
        })
    }

    /// Gives a connection up, as `close(2)` does: what was written is still delivered, but unread data
    /// makes it a reset. Every connection must be released in the end, also one that has closed.
    pub fn release(&mut self, now: Instant, id: ConnectionId) {
        if self.connections.is_held(id) {
            self.connections.update(id.index, |connection| {
                connection.release_by_application(now, &mut self.common)
            });
        }
    }

    /// The datagram sessions.
    pub fn sessions(&self) -> &Sessions {
        &self.sessions
    }

    /// The same, to open, use and run them.
    pub fn sessions_mut(&mut self) -> &mut Sessions {
        &mut self.sessions
    }

    /// The next burst to send. ACKs are made here, so one covers all the packets handled since the last call.
    pub fn poll_transmit(&mut self, now: Instant) -> Option<Transmit<'_>> {
        loop {
            if let Some(answer) = self.common.answers.pop_front() {
                self.outgoing.set_control(&answer);
                return Some(Transmit {
                    outgoing: &self.outgoing,
                    owner: None,
                });
            }
            if self.common.paths.take_alarm(now) {
                (self.connections).update_all(|connection| connection.manager.review_by(now));
            }
            (self.common.wakeups).drain(|index| self.connections.wake(index));
            if self.connections.first_ready()?.poll_transmit(
                now,
                &mut self.common,
                &mut self.outgoing,
            ) {
                let index = self.connections.rotate();
                let connection = self.connections.get(index);
                return Some(Transmit {
                    outgoing: &self.outgoing,
                    owner: Some((connection.id, &connection.outbound.queue)),
                });
            }
            self.connections.settle(&mut self.common);
        }
    }

    /// Has `waker` woken, once, when a connection or session gets its turn on a path from a sender of
    /// the other kind, or from another endpoint of its [`Group`](crate::Group). Poll both kinds then.
    pub fn set_waker(&self, waker: Option<&Waker>) {
        self.common.wakeups.set_waker(waker);
    }

    /// The next event of a connection that is not released.
    pub fn poll_event(&mut self) -> Option<(ConnectionId, Event)> {
        std::iter::from_fn(|| self.common.events.pop_front())
            .find(|&(id, _)| self.connections.is_held(id))
    }

    /// When to call [`handle_timeout`](Self::handle_timeout). Ask once
    /// [`poll_transmit`](Self::poll_transmit) has returned `None`.
    pub fn poll_timeout(&self) -> Option<Instant> {
        earliest(
            self.connections.next_deadline(),
            self.sessions.next_deadline(),
        )
    }

    /// Runs the timers that are due. Calling it early does no harm.
    pub fn handle_timeout(&mut self, now: Instant) {
        self.sessions.on_timeout(now);
        while let Some(index) = self.connections.pop_due(now) {
            self.connections.update(index, |connection| {
                connection.on_timeout(now, &mut self.common)
            });
        }
    }

    /// Gives every listener, and every existing connection and session, this scheduler.
    pub fn set_scheduler(&mut self, factory: SchedulerFactory) {
        self.connections
            .update_all(|connection| connection.build_scheduler(&factory));
        self.sessions.set_scheduler(&factory);
        for (_, config) in &mut self.listeners {
            Arc::make_mut(config).scheduler = factory.clone();
        }
    }

    /// Changes [`EndpointConfig::max_connections`] and [`EndpointConfig::max_memory`].
    pub fn set_limits(&mut self, max_connections: usize, max_memory: usize) {
        self.common.config.max_connections = max_connections;
        self.common.memory.set_limit(max_memory);
    }

    /// Changes the settings that every listener gives to the connections to come.
    pub fn reconfigure_listeners(&mut self, change: impl Fn(ConnectionConfig) -> ConnectionConfig) {
        for (_, config) in &mut self.listeners {
            *config = change(ConnectionConfig::clone(config)).into();
        }
    }

    /// The connections that are opening, open, closing or not released yet.
    pub fn connection_count(&self) -> usize {
        self.connections.count()
    }

    /// The payload that all connections buffer, in bytes.
    pub fn buffered_bytes(&self) -> u64 {
        self.common.memory.buffered
    }

    /// Counts of notable events.
    pub fn counters(&self) -> Counters {
        self.common.counters
    }

    /// The ID by which joins name a local address (RFC 8684 3.2).
    pub fn address_id(&self, ip: IpAddr) -> Option<u8> {
        self.common.paths.addresses.id(ip)
    }

    /// Every local address, in the order in which they were added. It visits every connection.
    pub fn address_stats(&self, _now: Instant) -> Vec<AddressStats> {
        let stats = self.common.paths.addresses.stats().into_iter();
        let mut all = Vec::from_iter(stats.map(|stats| Census::new(&self.common, stats)));
        // One pass, since each connection costs a trip to memory.
        for connection in self.connections.iter() {
            for census in &mut all {
                census.count(&self.common, connection);
            }
        }
        all.into_iter().map(Census::finish).collect()
    }
}
