//! One endpoint, its wire and the tasks that wait on it: all that a worker's lock protects.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Weak};
use std::task::Waker;

use mpstack_core::datagram::{Session, SessionId, Uplink};
use mpstack_core::{self as core, ConnectionId, Endpoint, Instant, LocalAddress, StreamError};

use super::accept::AcceptQueue;
use super::datagrams::Datagrams;
use super::detour::Detour;
use super::local_queues::LocalQueues;
use super::slot::{Slot, Wait};
use super::sorter::Sorter;
use super::waiters::Waiters;
use super::{Carriage, Worker};
use crate::wire::Wire;
use crate::{Event, Options, shut_down};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    Running,
    /// No new connections.
    Draining,
    Stopped,
    /// The driver panicked, so the endpoint must not be touched again.
    Broken,
}

pub(crate) struct State {
    pub endpoint: Endpoint,
    pub wire: Wire,
    pub datagrams: Datagrams,
    pub local_queues: LocalQueues,
    pub(super) detour: Detour,
    /// Present if its wire brings other hosts' flows.
    pub sorter: Option<Sorter>,
    pub(super) phase: Phase,
    /// Taken by whoever gives the driver work, so that many writes cost one wake-up.
    pub(super) driver: Option<Waker>,
    pub(super) worker: Weak<Worker>,
    /// By [`ConnectionId::index`].
    slots: Vec<Option<Slot>>,
    listeners: HashMap<SocketAddr, Arc<AcceptQueue>>,
    /// The host's address that each private one stands for.
    public: HashMap<IpAddr, IpAddr>,
    /// Connections with a task that waits for everything to be acknowledged.
    awaiting_ack: Vec<ConnectionId>,
}

impl State {
    pub(super) fn new(endpoint: Endpoint, wire: Wire, worker: Weak<Worker>) -> Self {
        Self {
            endpoint,
            wire,
            datagrams: Datagrams::default(),
            local_queues: LocalQueues::default(),
            detour: Detour::default(),
            sorter: None,
            phase: Phase::Running,
            driver: None,
            worker,
            slots: Vec::new(),
            listeners: HashMap::new(),
            public: HashMap::new(),
            awaiting_ack: Vec::new(),
        }
    }

    pub(super) fn add_source(&mut self, now: Instant, source: &super::Source) {
        let is_twin = matches!(source.carriage, Carriage::Twin | Carriage::TwinOnTrial);
        self.detour.set(source.private, is_twin);
        let overhead = if is_twin {
            mpstack_tun::udp::OVERHEAD
        } else {
            self.wire.overhead()
        };
        let address = LocalAddress::new(source.private)
            .mtu(source.mtu)
            .overhead(overhead)
            .metered(source.metered)
            .reserve(source.reserve)
            .only_for_udp_fallback((source.carriage != Carriage::Native).then_some(is_twin));
        let address = source.link.map_or(address, |id| address.link(id));
        self.endpoint
            .add_address(now, address.backup(source.backup).uplink(source.uplink));
        self.public.insert(source.private, source.public);
        if matches!(source.carriage, Carriage::Replaced | Carriage::TwinOnTrial) {
            self.endpoint
                .sessions_mut()
                .remove_uplink(now, source.private);
        } else if let Some(link) = source.link {
            let id = self.endpoint.address_id(source.private).unwrap_or(0);
            let uplink = Uplink::new(source.private, link)
                .address_id(id)
                .backup(source.backup)
                .metered(source.metered);
            let mtu = source.mtu.saturating_add(overhead);
            self.endpoint
                .sessions_mut()
                .add_uplink(now, uplink.mtu(mtu));
        }
    }

    pub(super) fn remove_source(&mut self, now: Instant, private: IpAddr) {
        self.endpoint.remove_address(now, private);
        // The events of its subflows still need its public address.
        self.dispatch(now);
        self.public.remove(&private);
        self.local_queues.forget(private);
        self.wire.close_port(private);
        self.detour.set(private, false);
        self.datagrams.close_socket(private);
    }

    /// The sockets that send from the stack's addresses, whichever the carrier.
    pub(crate) fn sockets(&mut self) -> &mut crate::wire::UdpWire {
        match &mut self.wire {
            Wire::Udp(udp) => udp,
            _ => &mut self.datagrams.sockets,
        }
    }

    /// Sends the endpoint's next burst, and returns the size of its payload.
    pub(super) fn transmit(&mut self, now: Instant) -> Option<usize> {
        let burst = self.endpoint.poll_transmit(now)?;
        if !self.detour.take(&burst, &mut self.datagrams.sockets) {
            self.wire.send(&burst);
        }
        Some(burst.payload_len())
    }

    /// A subflow's addresses as the world knows them.
    pub(crate) fn real_addresses(
        &self,
        local: SocketAddr,
        remote: SocketAddr,
    ) -> (SocketAddr, SocketAddr) {
        let public = self.public.get(&local.ip()).copied().unwrap_or(local.ip());
        (
            SocketAddr::new(public, local.port()),
            (self.datagrams.sockets.real_peer(local.ip(), remote.ip()))
                .unwrap_or_else(|| self.wire.real_peer(local.ip(), remote)),
        )
    }

    pub(crate) fn connect(
        &mut self,
        now: Instant,
        remote: SocketAddr,
        options: Options,
    ) -> io::Result<ConnectionId> {
        self.admit(&options)?;
        // Only this stack speaks the UDP carrier.
        let options = match self.wire {
            Wire::Udp(_) => options.peer_speaks_mptcp(true),
            _ => options,
        };
        self.open(|endpoint| Ok(endpoint.connect(now, remote, options.config)?))
    }

    /// Keeps the connection that `open` starts.
    pub(crate) fn open(
        &mut self,
        open: impl FnOnce(&mut Endpoint) -> io::Result<ConnectionId>,
    ) -> io::Result<ConnectionId> {
        if self.phase != Phase::Running {
            return Err(shut_down());
        }
        let id = open(&mut self.endpoint)?;
        self.insert(Slot::new(id, false));
        Ok(id)
    }

    /// A client sends from `source` alone if it has one.
    pub(crate) fn open_session(
        &mut self,
        now: Instant,
        session: Session,
        source: Option<IpAddr>,
    ) -> io::Result<(SessionId, &Waiters)> {
        if self.phase >= Phase::Stopped {
            return Err(shut_down());
        }
        let message = "a session with this ticket exists";
        let id = (self.endpoint.sessions_mut().insert(now, session, source))
            .ok_or_else(|| io::Error::new(io::ErrorKind::AlreadyExists, message))?;
        Ok((id, self.datagrams.waiters.entry(id).or_default()))
    }

    /// The endpoint's sessions, and the tasks that wait on one. Fails once the stack has stopped.
    pub(crate) fn session(
        &mut self,
        id: SessionId,
    ) -> io::Result<(&mut core::Sessions, &mut Waiters)> {
        let waiters = self.datagrams.waiters.get_mut(&id).ok_or_else(shut_down)?;
        Ok((self.endpoint.sessions_mut(), waiters))
    }

    pub(crate) fn close_session(&mut self, id: SessionId) {
        if self.datagrams.waiters.remove(&id).is_some() {
            self.endpoint.sessions_mut().remove(id);
        }
    }

    pub(crate) fn listen(
        &mut self,
        address: SocketAddr,
        options: &Options,
        queue: &Arc<AcceptQueue>,
    ) -> io::Result<()> {
        self.admit(options)?;
        self.endpoint.listen(address, options.config.clone())?;
        self.listeners.insert(address, queue.clone());
        Ok(())
    }

    fn admit(&mut self, options: &Options) -> io::Result<()> {
        self.local_queues.wanted |= options.reads_local_queue;
        if self.phase == Phase::Running {
            Ok(())
        } else {
            Err(shut_down())
        }
    }

    pub(crate) fn unlisten(&mut self, address: SocketAddr) {
        if self.listeners.remove(&address).is_some() {
            self.endpoint.unlisten(address);
        }
    }

    pub(crate) fn stream(
        &mut self,
        now: Instant,
        id: ConnectionId,
    ) -> io::Result<core::Stream<'_>> {
        if self.phase == Phase::Broken {
            return Err(StreamError::Aborted.into());
        }
        let dropped = || io::Error::new(io::ErrorKind::NotConnected, "the stream has been dropped");
        self.endpoint.stream(now, id).ok_or_else(dropped)
    }

    pub(crate) fn error(&mut self, now: Instant, id: ConnectionId) -> Option<io::Error> {
        self.slot(id)?;
        self.stream(now, id)
            .map_or_else(Some, |stream| stream.error().map(Into::into))
    }

    pub(crate) fn slot(&mut self, id: ConnectionId) -> Option<&mut Slot> {
        self.slots
            .get_mut(id.index())?
            .as_mut()
            .filter(|slot| slot.id == id)
    }

    fn insert(&mut self, slot: Slot) {
        let index = slot.id.index();
        if self.slots.len() <= index {
            self.slots.resize_with(index + 1, || None);
        }
        self.slots[index] = Some(slot);
    }

    pub(super) fn wait(&mut self, id: ConnectionId, wait: Wait, waker: &Waker) {
        let first = self.slot(id).is_some_and(|slot| slot.wait(wait, waker));
        if first && wait == Wait::Acknowledged {
            self.awaiting_ack.push(id);
        }
    }

    /// Lets the connection finish by itself.
    pub(crate) fn release(&mut self, now: Instant, id: ConnectionId) {
        if self.slot(id).is_some() {
            self.close_slot(id);
            self.slots[id.index()] = None;
        }
        if self.phase != Phase::Broken {
            self.endpoint.release(now, id);
        }
    }

    /// Resets a connection that nobody will own.
    pub(crate) fn discard(&mut self, now: Instant, id: ConnectionId) {
        if let Ok(mut stream) = self.stream(now, id) {
            stream.abort();
        }
        self.release(now, id);
    }

    fn close_slot(&mut self, id: ConnectionId) {
        if let Some(slot) = self.slot(id) {
            slot.close();
        }
    }

    /// Passes the endpoint's events on. Returns whether a task has something to do now.
    pub(super) fn dispatch(&mut self, now: Instant) -> bool {
        let mut woke = false;
        while let Some((id, event)) = self.endpoint.poll_event() {
            woke |= self.deliver(now, id, event);
        }
        let mut awaiting_ack = std::mem::take(&mut self.awaiting_ack);
        awaiting_ack.retain(|&id| {
            let waiting = self
                .stream(now, id)
                .is_ok_and(|stream| !stream.is_acknowledged());
            woke |= !waiting && self.wake(id, Wait::Acknowledged);
            waiting
        });
        self.awaiting_ack = awaiting_ack;
        woke
    }

    fn deliver(&mut self, now: Instant, id: ConnectionId, event: core::Event) -> bool {
        match event {
            core::Event::Readable => return self.wake(id, Wait::Readable),
            core::Event::Writable => return self.wake(id, Wait::Writable),
            core::Event::Connected => {
                self.slot(id)
                    .into_iter()
                    .for_each(|slot| slot.connected = true);
                return self.wake(id, Wait::Writable);
            }
            core::Event::Accepted { listener } => {
                self.insert(Slot::new(id, true));
                let queue = self.listeners.get(&listener);
                if !queue.is_some_and(|queue| queue.offer(self.worker.clone(), id)) {
                    self.discard(now, id);
                }
                return true;
            }
            core::Event::Closed => self.close_slot(id),
            core::Event::ObjectDelivered(report) => {
                self.publish(id, Event::ObjectDelivered(report))
            }
            core::Event::FrameDropped(report) => self.publish(id, Event::FrameDropped(report)),
            core::Event::Path(mut path) => {
                (path.local, path.remote) = self.real_addresses(path.local, path.remote);
                tracing::debug!(
                    "subflow {} to {}: {:?}",
                    path.local,
                    path.remote,
                    path.change
                );
                self.publish(id, Event::Path(path));
            }
            core::Event::FellBack => {
                self.log_fallback(now, id);
                self.publish(id, Event::FellBack);
            }
            _ => {}
        }
        false
    }

    fn log_fallback(&mut self, now: Instant, id: ConnectionId) {
        let Ok(stream) = self.stream(now, id) else {
            return;
        };
        let (local, peer, stats) = (stream.local_addr(), stream.peer_addr(), stream.stats());
        let (_, peer) = self.real_addresses(local, peer);
        // At the start it is the ordinary way of meeting a peer without MPTCP.
        if stats.bytes_received + stats.bytes_acked == 0 {
            tracing::debug!("the connection with {peer} uses plain TCP");
        } else {
            tracing::warn!(
                "the connection with {peer} fell back to plain TCP: something on its path \
                 removes MPTCP's options or changes the payload"
            );
        }
    }

    fn wake(&mut self, id: ConnectionId, wait: Wait) -> bool {
        self.slot(id).is_some_and(|slot| slot.wake(wait))
    }

    fn publish(&mut self, id: ConnectionId, event: Event) {
        self.slot(id)
            .into_iter()
            .for_each(|slot| slot.publish(event));
    }

    /// Connections that are still exchanging packets.
    pub(super) fn open_connections(&self) -> usize {
        if self.phase >= Phase::Stopped {
            return 0;
        }
        let closed = self
            .slots
            .iter()
            .flatten()
            .filter(|slot| slot.closed)
            .count();
        self.endpoint.connection_count().saturating_sub(closed)
    }

    pub(super) fn stop_accepting(&mut self) {
        self.phase = self.phase.max(Phase::Draining);
        for (address, queue) in self.listeners.drain() {
            queue.close();
            if self.phase != Phase::Broken {
                self.endpoint.unlisten(address);
            }
        }
    }

    /// Resets every open connection and closes the wire.
    pub(super) fn stop(&mut self, now: Instant) {
        self.stop_accepting();
        if self.phase != Phase::Broken {
            self.dispatch(now);
        }
        let open = self.slots.iter().flatten().filter(|slot| !slot.closed);
        for id in open.map(|slot| slot.id).collect::<Vec<_>>() {
            if let Ok(mut stream) = self.stream(now, id) {
                stream.abort();
            }
            self.close_slot(id);
        }
        if self.phase < Phase::Stopped {
            while self.transmit(now).is_some() {}
            self.phase = Phase::Stopped;
        }
        self.wire = Wire::Closed;
        self.sorter = None;
        self.datagrams = Datagrams::default();
    }
}
