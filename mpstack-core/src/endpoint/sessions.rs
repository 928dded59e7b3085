//! An endpoint's datagram sessions, and the uplinks that its clients send from.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use mpstack_sched::{Instant, SchedulerFactory};
use slab::Slab;

use super::agenda::Agenda;
use crate::congestion::Wakeups;
use crate::datagram::{PathState, Rejection, Rejections, Route, Session, SessionId, Uplink};

struct Slot {
    id: SessionId,
    session: Box<Session>,
    /// A session with this host's own server keeps to one address.
    follows_uplinks: bool,
}

/// The datagram sessions of an [`Endpoint`](crate::Endpoint), which also runs their timers.
///
/// Drain [`poll`](Self::poll) whenever you drain the endpoint's packets.
pub struct Sessions {
    slots: Slab<Slot>,
    indices: BTreeMap<SessionId, u32>,
    agenda: Agenda,
    wakeups: Arc<Wakeups>,
    uplinks: Vec<Uplink>,
    rejections: Rejections,
}

impl Sessions {
    pub(super) fn new(wakeups: Arc<Wakeups>) -> Self {
        Self {
            slots: Slab::new(),
            indices: BTreeMap::new(),
            agenda: Agenda::default(),
            wakeups,
            uplinks: Vec::new(),
            rejections: Rejections::default(),
        }
    }

    /// Adds a session, unless one has its ticket and role. A client sends from `source` alone if it
    /// has one, and otherwise from every uplink.
    pub fn insert(
        &mut self,
        now: Instant,
        mut session: Session,
        source: Option<IpAddr>,
    ) -> Option<SessionId> {
        let (id, index) = (session.id(), self.slots.vacant_key() as u32);
        if self.indices.contains_key(&id) {
            return None;
        }
        session.set_wakeup(self.wakeups.of_session(index));
        match source {
            Some(source) => session.set_uplinks(now, &[Uplink::new(source, 0)]),
            None => session.set_uplinks(now, &self.uplinks),
        }
        self.slots.insert(Slot {
            id,
            session: session.into(),
            follows_uplinks: source.is_none(),
        });
        self.indices.insert(id, index);
        self.agenda.wake(index);
        Some(id)
    }

    /// Ends a session. Its peer is not told.
    pub fn remove(&mut self, id: SessionId) {
        if let Some(index) = self.indices.remove(&id) {
            self.slots.remove(index as usize);
            self.agenda.set_timer(index, None);
        }
    }

    /// Whether there is no session.
    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    /// A session, to look at.
    pub fn get(&self, id: SessionId) -> Option<&Session> {
        Some(&self.slots[*self.indices.get(&id)? as usize].session)
    }

    /// A session, for a change that may give it something to send.
    pub fn get_mut(&mut self, id: SessionId) -> Option<&mut Session> {
        let index = *self.indices.get(&id)?;
        self.agenda.wake(index);
        Some(&mut self.slots[index as usize].session)
    }

    /// The next datagram that has arrived in a session, and its flow.
    pub fn recv(&mut self, id: SessionId) -> Option<(u32, bytes::Bytes)> {
        self.slots[*self.indices.get(&id)? as usize].session.recv()
    }

    /// Adds an address that clients send from, or changes its settings.
    pub fn add_uplink(&mut self, now: Instant, uplink: Uplink) {
        match self.uplinks.iter_mut().find(|old| old.ip() == uplink.ip()) {
            Some(old) => *old = uplink,
            None => self.uplinks.push(uplink),
        }
        self.announce_uplinks(now);
    }

    /// Moves the clients' datagrams off an address.
    pub fn remove_uplink(&mut self, now: Instant, ip: IpAddr) {
        if let Some(place) = self.uplinks.iter().position(|uplink| uplink.ip() == ip) {
            _ = self.uplinks.remove(place);
            self.announce_uplinks(now);
        }
    }

    fn announce_uplinks(&mut self, now: Instant) {
        for (index, slot) in self.slots.iter_mut().filter(|(_, it)| it.follows_uplinks) {
            slot.session.set_uplinks(now, &self.uplinks);
            self.agenda.wake(index as u32);
        }
    }

    pub(super) fn set_scheduler(&mut self, factory: &SchedulerFactory) {
        for (index, slot) in &mut self.slots {
            slot.session.set_scheduler(factory.clone());
            self.agenda.wake(index as u32);
        }
    }

    /// Whether a client hears its server from this address, if any has tried.
    pub fn is_heard(&self, now: Instant, local: IpAddr) -> Option<bool> {
        let clients = self.slots.iter().filter(|(_, slot)| !slot.id.is_server);
        let paths = clients.flat_map(|(_, slot)| slot.session.stats(now).paths);
        let own = paths.filter(|path| path.local == local);
        own.map(|path| path.state == PathState::Up).max()
    }

    /// Takes a UDP payload that came by `route`, and decrypts it in place. `is_from_client` tells
    /// the two ends of a session apart, since one host may hold both.
    pub fn handle_packet(
        &mut self,
        now: Instant,
        route: Route,
        is_from_client: bool,
        packet: &mut [u8],
    ) -> Result<(), Rejection> {
        let result = SessionId::of_packet(packet, is_from_client).and_then(|id| {
            let index = *self.indices.get(&id).ok_or(Rejection::Forged)?;
            (self.slots[index as usize].session).handle_packet(now, route, packet)?;
            self.agenda.wake(index);
            Ok(())
        });
        result.inspect_err(|&why| self.rejections.count(why))
    }

    /// How many packets claimed to belong to a session and were dropped.
    pub fn rejections(&self) -> Rejections {
        self.rejections
    }

    /// Runs the next session that has work, and gives `out` each UDP payload that it sends. Returns
    /// that session, which may now have datagrams to read or room for more.
    pub fn poll(&mut self, now: Instant, out: impl FnMut(&Route, &[u8])) -> Option<&Session> {
        self.wakeups.drain_sessions(|index| self.agenda.wake(index));
        // A session may have gone since it was listed.
        let index = std::iter::from_fn(|| self.agenda.pop_ready())
            .find(|&index| self.slots.contains(index as usize))?;
        let session = &mut self.slots[index as usize].session;
        session.poll(now, out);
        self.agenda.set_timer(index, session.poll_timeout());
        Some(session)
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.agenda.next_timer()
    }

    pub(super) fn on_timeout(&mut self, now: Instant) {
        while let Some(index) = self.agenda.pop_due(now) {
            self.agenda.wake(index);
        }
    }
}
