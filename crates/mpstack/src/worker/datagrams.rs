//! A worker's datagram sessions, and the sockets that they need beside the TUN carrier.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use mpstack_core::Instant;
use mpstack_core::datagram::{
    self, Rejection, Rejections, Route, Session, SessionStats, Ticket, Uplink,
};
use mpstack_sched::SchedulerFactory;
use mpstack_tun::udp::{BoundSocket, Foreign, Report};
use tokio::sync::watch;

use super::Clock;
use super::agenda::{Agenda, Item};
use crate::wire::{UdpWire, Wire};
use crate::{Tenant, shut_down};

/// A stack may hold both ends of a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SessionKey {
    id: u32,
    is_server: bool,
}

impl SessionKey {
    pub(crate) fn client(ticket: &Ticket) -> Self {
        Self {
            id: ticket.session_id(),
            is_server: false,
        }
    }

    pub(crate) fn server(ticket: &Ticket) -> Self {
        Self {
            is_server: true,
            ..Self::client(ticket)
        }
    }
}

struct Entry {
    session: Session,
    /// A session with this host's own server keeps to one address.
    follows_uplinks: bool,
    work: Arc<Item<SessionKey>>,
    deadline: Option<Instant>,
    reader: Option<Waker>,
    /// The tasks that wait for room, each with its flow.
    writers: Vec<(u32, Waker)>,
    usable: watch::Sender<bool>,
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.usable.send_replace(false);
        self.reader.take().into_iter().for_each(Waker::wake);
        self.writers.drain(..).for_each(|(_, writer)| writer.wake());
    }
}

/// Packets for one route, which can leave in few system calls.
#[derive(Default)]
struct Batch {
    route: Option<Route>,
    bytes: Vec<u8>,
    lengths: Vec<usize>,
}

impl Batch {
    fn flush(&mut self, sockets: &mut UdpWire, wire: &mut Wire) {
        let Some(route) = self.route.take() else {
            return;
        };
        let mut rest = &self.bytes[..];
        let packets = (self.lengths.drain(..)).filter_map(|length| rest.split_off(..length));
        let result = match wire {
            Wire::Udp(udp) => udp.send_foreign(&route, packets),
            #[cfg(feature = "memory")]
            Wire::Memory(links) => {
                links.send_foreign(&route, packets);
                Ok(())
            }
            _ => sockets.send_foreign(&route, packets),
        };
        if let Err(error) = result {
            tracing::debug!("cannot send to {}: {error}", route.remote);
        }
        self.bytes.clear();
    }
}

#[derive(Default)]
pub(crate) struct Datagrams {
    sessions: BTreeMap<SessionKey, Entry>,
    agenda: Agenda<SessionKey>,
    uplinks: Vec<Uplink>,
    /// Other carriers than TUN have sockets of their own.
    pub sockets: UdpWire,
    /// For each of those that listens, the addresses at which its listener's subflows arrive.
    listeners: HashMap<IpAddr, Vec<IpAddr>>,
    batch: Batch,
    is_closed: bool,
    pub rejections: Rejections,
}

impl Datagrams {
    pub(crate) fn has_socket(&self, private: IpAddr) -> bool {
        self.sockets.serves(private)
    }

    /// `listener` has the private addresses of the listener that the port belongs to, if any.
    pub(crate) fn add_socket(
        &mut self,
        port: BoundSocket,
        listener: Vec<IpAddr>,
    ) -> io::Result<()> {
        let private = port.private_address();
        self.sockets.add(port)?;
        self.listeners.insert(private, listener);
        Ok(())
    }

    pub(crate) fn close_socket(&mut self, private: IpAddr) {
        self.sockets.remove(private);
        self.listeners.remove(&private);
    }

    /// Adds an uplink's address, or changes it.
    pub(super) fn add_uplink(&mut self, now: Instant, uplink: Uplink) {
        match self.uplinks.iter_mut().find(|old| old.ip() == uplink.ip()) {
            Some(old) => *old = uplink,
            None => self.uplinks.push(uplink),
        }
        self.announce_uplinks(now);
    }

    pub(super) fn remove_uplink(&mut self, now: Instant, private: IpAddr) {
        if self.uplinks.iter().any(|uplink| uplink.ip() == private) {
            self.uplinks.retain(|uplink| uplink.ip() != private);
            self.announce_uplinks(now);
        }
    }

    fn announce_uplinks(&mut self, now: Instant) {
        for entry in self.sessions.values_mut().filter(|e| e.follows_uplinks) {
            entry.session.set_uplinks(now, &self.uplinks);
            entry.work.list();
        }
    }

    /// A client sends from `source` alone if it has one. Returns whether the session is usable.
    pub(crate) fn insert(
        &mut self,
        now: Instant,
        key: SessionKey,
        mut session: Session,
        source: Option<IpAddr>,
    ) -> io::Result<watch::Receiver<bool>> {
        if self.is_closed {
            return Err(shut_down());
        }
        if self.sessions.contains_key(&key) {
            let message = "a session with this ticket exists";
            return Err(io::Error::new(io::ErrorKind::AlreadyExists, message));
        }
        match source {
            Some(source) => session.set_uplinks(now, &[Uplink::new(source, 0)]),
            None => session.set_uplinks(now, &self.uplinks),
        }
        let (usable, receiver) = watch::channel(false);
        let entry = Entry {
            session,
            follows_uplinks: source.is_none(),
            work: self.agenda.item(key),
            deadline: None,
            reader: None,
            writers: Vec::new(),
            usable,
        };
        entry.work.list();
        self.sessions.insert(key, entry);
        Ok(receiver)
    }

    pub(crate) fn remove(&mut self, key: SessionKey) {
        let deadline = self.sessions.remove(&key).and_then(|entry| entry.deadline);
        self.agenda.move_timer(key, deadline, None);
    }

    /// Whether a client's sessions hear their server from this address, if any has tried.
    pub(crate) fn is_heard(&self, now: Instant, local: IpAddr) -> Option<bool> {
        let clients = self.sessions.iter().filter(|(key, _)| !key.is_server);
        let paths = clients.flat_map(|(_, entry)| entry.session.stats(now).paths);
        let own = paths.filter(|path| path.local == local);
        own.map(|path| path.state == datagram::PathState::Up).max()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.sessions.is_empty()
    }

    pub(super) fn close(&mut self) {
        *self = Self {
            is_closed: true,
            rejections: self.rejections,
            ..Self::default()
        };
    }

    pub(crate) fn send(
        &mut self,
        now: Instant,
        key: SessionKey,
        tenant: Tenant,
        flow: u32,
        datagram: Bytes,
    ) -> io::Result<()> {
        let entry = self.sessions.get_mut(&key).ok_or_else(shut_down)?;
        entry.work.list();
        let queued = entry.session.send_as(now, tenant, flow, datagram);
        queued.map_err(|error| io::Error::new(io::ErrorKind::InvalidInput, error))
    }

    pub(crate) fn declare_object(
        &mut self,
        now: Instant,
        key: SessionKey,
        flow: u32,
        size: u64,
    ) -> io::Result<()> {
        let entry = self.sessions.get_mut(&key).ok_or_else(shut_down)?;
        entry.session.declare_object(now, flow, size);
        Ok(())
    }

    pub(crate) fn set_scheduler(&mut self, scheduler: &SchedulerFactory) {
        for entry in self.sessions.values_mut() {
            entry.work.list();
            entry.session.set_scheduler(scheduler.clone());
        }
    }

    pub(crate) fn expect_datagrams(&mut self, key: SessionKey, expects: bool) {
        if let Some(entry) = self.sessions.get_mut(&key) {
            entry.work.list();
            entry.session.expect_datagrams(expects);
        }
    }

    pub(crate) fn poll_room(
        &mut self,
        key: SessionKey,
        flow: u32,
        writer: &Waker,
    ) -> Poll<io::Result<()>> {
        let entry = self.sessions.get_mut(&key).ok_or_else(shut_down)?;
        if entry.session.has_room(flow) {
            return Poll::Ready(Ok(()));
        }
        entry
            .writers
            .retain(|(id, old)| *id != flow || !old.will_wake(writer));
        entry.writers.push((flow, writer.clone()));
        Poll::Pending
    }

    pub(crate) fn recv(
        &mut self,
        key: SessionKey,
        reader: Option<&Waker>,
    ) -> Poll<io::Result<(u32, Bytes)>> {
        let entry = self.sessions.get_mut(&key).ok_or_else(shut_down)?;
        let datagram = entry.session.recv();
        if let (None, Some(reader)) = (&datagram, reader) {
            entry.reader = Some(reader.clone());
        }
        datagram.map_or(Poll::Pending, |datagram| Poll::Ready(Ok(datagram)))
    }

    pub(crate) fn stats(&self, now: Instant, key: SessionKey) -> SessionStats {
        let entry = self.sessions.get(&key);
        entry.map_or_else(SessionStats::default, |entry| entry.session.stats(now))
    }

    /// A path's addresses as the endpoint has them, if it runs on one of our own sockets.
    pub(crate) fn real_route(&self, local: IpAddr, remote: SocketAddr) -> (IpAddr, SocketAddr) {
        let remote = self.sockets.real_peer(local, remote.ip()).unwrap_or(remote);
        let local = self.listener_address(local, remote.ip()).unwrap_or(local);
        (local, remote)
    }

    fn listener_address(&self, socket: IpAddr, client: IpAddr) -> Option<IpAddr> {
        let mut addresses = self.listeners.get(&socket)?.iter().copied();
        addresses.find(|address| address.is_ipv4() == client.is_ipv4())
    }

    /// Takes a UDP payload that is no segment of the carrier. Returns whether it was authentic, or
    /// `None` if it is not for a session at all.
    pub(super) fn deliver(&mut self, now: Instant, packet: Foreign<'_>) -> Option<bool> {
        if !datagram::is_packet(packet.payload) {
            return None;
        }
        let mut route = Route::new(packet.local, packet.reply_to);
        let shared_with = self.listener_address(packet.local, packet.source);
        if let Some(address) = shared_with.filter(|_| !packet.is_beside_segments) {
            route = route.shared_with(address, packet.source);
        }
        let is_server = packet.is_from_client;
        let result = datagram::session_id(packet.payload).and_then(|id| {
            let entry = self.sessions.get_mut(&SessionKey { id, is_server });
            let entry = entry.ok_or(Rejection::Forged)?;
            entry.session.handle_packet(now, route, packet.payload)?;
            entry.work.list();
            Ok(())
        });
        Some(result.map_err(|why| self.rejections.count(why)).is_ok())
    }

    /// Reads our own sockets, and runs the sessions that have work. Returns whether more may wait.
    /// `deliver` gets the UDP carrier's segments, and the errors about them as IP packets.
    pub(super) fn turn(
        &mut self,
        cx: &mut Context<'_>,
        clock: Clock,
        wire: &mut Wire,
        mut deliver: impl FnMut(&[u8]),
    ) -> bool {
        let mut sockets = std::mem::take(&mut self.sockets);
        let foreign = |packet: Foreign<'_>| self.deliver(clock.now(), packet);
        let mut more = sockets.receive(cx, |packet, _| deliver(packet), foreign);
        // A closed UDP port ends only the subflow, since the peer may well be there by TCP.
        more |=
            sockets.receive_errors(cx, |(Report::TooBig(packet) | Report::PeerGone(packet))| {
                deliver(packet);
            });
        self.sockets = sockets;
        if self.is_empty() {
            return more;
        }
        for key in self.agenda.take_due(clock.now(), cx.waker()) {
            let Some(entry) = self.sessions.get_mut(&key) else {
                continue;
            };
            entry.work.unlist();
            let Self { batch, sockets, .. } = self;
            entry.session.poll(clock.now(), |route, packet| {
                if batch.route != Some(*route) {
                    batch.flush(sockets, wire);
                }
                batch.route = Some(*route);
                batch.bytes.extend_from_slice(packet);
                batch.lengths.push(packet.len());
            });
            batch.flush(sockets, wire);
            entry.session.set_waker(&entry.work.clone().into());
            let before = std::mem::replace(&mut entry.deadline, entry.session.poll_timeout());
            self.agenda.move_timer(key, before, entry.deadline);
            let usable = entry.session.is_usable();
            (entry.usable).send_if_modified(|old| std::mem::replace(old, usable) != usable);
            let reader = entry.reader.take_if(|_| entry.session.is_readable());
            reader.into_iter().for_each(Waker::wake);
            let writers = entry
                .writers
                .extract_if(.., |(flow, _)| entry.session.has_room(*flow));
            writers.for_each(|(_, writer)| writer.wake());
        }
        more
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.agenda.deadline()
    }
}
