//! One end of a session: its slots, and the order in which things are sent.

use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use mpstack_sched::{Instant, PathId, SchedulerFactory};
use rand_chacha::ChaCha20Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};

use super::dialer::Dialer;
use super::inbound::Inbound;
use super::outbound::Outbound;
use super::path::{NumberSpace, Output, Path};
use super::piece::Piece;
use super::wire::{Frame, Header, SLOTS};
use super::{
    MAX_DATAGRAM, PathState, Rejection, Route, SessionConfig, SessionStats, Ticket, Uplink,
};
use crate::congestion::{PathSettings, Wakeup};
use crate::{Group, Tenant};

/// A session is busy for this long after it was given a datagram.
const BUSY_TIME: Duration = Duration::from_secs(2);
/// A client tries a link's next pair of addresses after this many timeouts.
const TIMEOUTS_PER_ROUTE: u32 = 4;

/// A datagram is longer than [`MAX_DATAGRAM`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TooLarge;

impl std::fmt::Display for TooLarge {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "a datagram holds at most {MAX_DATAGRAM} bytes")
    }
}

impl std::error::Error for TooLarge {}

/// One end of a session, among an endpoint's [`Sessions`](crate::Sessions).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SessionId {
    number: u32,
    pub(crate) is_server: bool,
}

impl SessionId {
    /// The end that a packet is for.
    pub(crate) fn of_packet(packet: &[u8], is_from_client: bool) -> Result<Self, Rejection> {
        Header::parse(packet).map(|header| Self {
            number: header.session,
            is_server: is_from_client,
        })
    }
}

/// One of the client's links, whatever address it has at the time.
struct Slot {
    space: NumberSpace,
    path: Option<Path>,
    candidate: Option<Candidate>,
}

/// An address that the client's packets have begun to come from (RFC 9000 8.2).
struct Candidate {
    route: Route,
    token: u64,
    /// Each packet from it earns one challenge at most.
    is_owed: bool,
}

enum Role {
    Client(Box<Dialer>),
    /// It has randomness for its challenges.
    Server(Box<ChaCha20Rng>),
}

/// One end of a session. It runs once an endpoint [has it](crate::Sessions::insert).
pub struct Session {
    id: SessionId,
    role: Role,
    settings: PathSettings,
    group: Group,
    wakeup: Wakeup,
    slots: Vec<Slot>,
    outbound: Outbound,
    inbound: Inbound,
    /// What paths have handed back since the last poll.
    lost: Vec<Piece>,
    /// Scratch space, which spares each poll an allocation.
    tenants: Vec<Tenant>,
    busy_until: Instant,
    polled_at: Instant,
}

impl Session {
    /// The end that has the links. It tries the addresses of `server` in order.
    pub fn client(
        now: Instant,
        config: SessionConfig,
        ticket: Ticket,
        server: &[SocketAddr],
    ) -> Self {
        Self::new(
            now,
            config,
            ticket,
            Role::Client(Dialer::new(server).into()),
        )
    }

    /// The end that answers. `seed` must be random, and unknown to the client.
    pub fn server(now: Instant, config: SessionConfig, ticket: Ticket, seed: [u8; 32]) -> Self {
        let role = Role::Server(ChaCha20Rng::from_seed(seed).into());
        Self::new(now, config, ticket, role)
    }

    fn new(now: Instant, config: SessionConfig, ticket: Ticket, role: Role) -> Self {
        let is_client = matches!(role, Role::Client(_));
        let slot = |index| Slot {
            space: NumberSpace::new(now, &config, &ticket, is_client, index),
            path: None,
            candidate: None,
        };
        Self {
            id: SessionId {
                number: ticket.session_id(),
                is_server: !is_client,
            },
            role,
            slots: (0..SLOTS as u8).map(slot).collect(),
            settings: config.settings,
            group: config.group.unwrap_or_default(),
            wakeup: Wakeup::default(),
            outbound: Outbound::new(config.duplicates, config.scheduler),
            inbound: Inbound::new(),
            lost: Vec::new(),
            tenants: Vec::new(),
            busy_until: Instant::ZERO,
            polled_at: now,
        }
    }

    /// What its endpoint knows it by.
    pub fn id(&self) -> SessionId {
        self.id
    }

    /// Call before it has a path.
    pub(crate) fn set_wakeup(&mut self, wakeup: Wakeup) {
        self.wakeup = wakeup;
    }

    /// Tells a client whether the server may send unasked, as for an incoming call. Backup and metered
    /// links are then probed as often as the others, so that no NAT forgets them.
    pub fn expect_datagrams(&mut self, expects: bool) {
        for slot in &mut self.slots {
            slot.space.expects_datagrams = expects;
        }
    }

    /// Tells a client all the addresses that it has now. The first eight links count.
    pub(crate) fn set_uplinks(&mut self, now: Instant, uplinks: &[Uplink]) {
        let Role::Client(dialer) = &mut self.role else {
            return;
        };
        dialer.set_uplinks(uplinks);
        for (index, slot) in self.slots.iter_mut().enumerate() {
            let choice = dialer.choice(index);
            slot.space.cost = choice.map(|(uplink, _)| uplink.cost).unwrap_or_default();
            if slot.path.as_ref().map(|path| path.route) != choice.map(|(_, route)| route) {
                let path =
                    |(uplink, route)| Path::new(now, self.settings.clone(), route, Some(uplink));
                slot.replace(choice.map(path), &mut self.lost);
                self.outbound.on_path_removed(index);
            }
        }
    }

    /// Queues a datagram. Those of one `flow` share a queue and keep their order.
    pub fn send(&mut self, now: Instant, flow: u32, datagram: Bytes) -> Result<(), TooLarge> {
        self.send_as(now, Tenant::default(), flow, datagram)
    }

    /// The same on behalf of `tenant`. A flow moves to another tenant only while it has no queue.
    pub fn send_as(
        &mut self,
        now: Instant,
        tenant: Tenant,
        flow: u32,
        datagram: Bytes,
    ) -> Result<(), TooLarge> {
        if datagram.len() > MAX_DATAGRAM {
            return Err(TooLarge);
        }
        self.busy_until = now + BUSY_TIME;
        self.outbound.push(now, tenant, flow, datagram);
        Ok(())
    }

    /// Says that the next datagrams of `flow`, of so many bytes in all, are useful only together.
    /// The scheduler places them as one object. A wrong size costs only time.
    pub fn declare_object(&mut self, now: Instant, flow: u32, bytes: u64) {
        self.outbound.declare(now, flow, bytes);
    }

    /// Replaces the scheduler that places bursts.
    pub(crate) fn set_scheduler(&mut self, scheduler: SchedulerFactory) {
        self.outbound.set_scheduler(scheduler);
    }

    /// Whether `flow` has so little queued that another datagram will not be dropped for it.
    pub fn has_room(&self, flow: u32) -> bool {
        self.outbound.has_room(flow)
    }

    /// The next datagram that has arrived, and its flow.
    pub(crate) fn recv(&mut self) -> Option<(u32, Bytes)> {
        self.inbound.pop()
    }

    /// Whether [`Sessions::recv`](crate::Sessions::recv) has something.
    pub fn is_readable(&self) -> bool {
        self.inbound.is_readable()
    }

    /// Whether any path is [up](PathState::Up).
    pub fn is_usable(&self) -> bool {
        self.paths().any(|(_, path)| path.state() == PathState::Up)
    }

    fn paths(&self) -> impl Iterator<Item = (&NumberSpace, &Path)> {
        (self.slots.iter()).filter_map(|slot| Some((&slot.space, slot.path.as_ref()?)))
    }

    /// Takes a UDP payload that came by `route`, and decrypts it in place.
    pub(crate) fn handle_packet(
        &mut self,
        now: Instant,
        route: Route,
        packet: &mut [u8],
    ) -> Result<(), Rejection> {
        let header = Header::parse(packet)?;
        let index = usize::from(header.slot);
        let slot = &mut self.slots[index];
        let opened = slot.space.open(now, header.number, packet)?;
        if let Role::Server(random) = &mut self.role
            && opened.is_newest
        {
            slot.space.cost = header.cost;
            slot.note_source(route, random);
        }
        let was_up = (slot.path.as_ref()).is_some_and(|path| path.state() == PathState::Up);
        if let Some(path) = &mut slot.path {
            path.on_packet(now, opened.timestamp);
        }
        for frame in opened.frames.flatten() {
            match (frame, &mut slot.path) {
                (Frame::Data(label, bytes), path) => {
                    path.iter_mut()
                        .for_each(|path| path.payload_received += bytes.len() as u64);
                    if label.due.is_some() {
                        self.outbound.on_timed(now, label.flow);
                    }
                    self.inbound.on_data(now, &label, bytes);
                }
                (Frame::Ack(ack), Some(path)) => {
                    let ack = (&ack, opened.timestamp);
                    if let Some(mut ack) = path.on_ack(now, &mut slot.space, ack, &mut self.lost) {
                        ack.path = PathId::new(index);
                        self.outbound.on_ack(&ack);
                    }
                }
                (Frame::Challenge(token), Some(path)) => path.on_challenge(token),
                (Frame::Response { token, address_id }, _) => {
                    if let Some(proven) = slot.candidate.take_if(|asked| asked.token == token) {
                        let mut path = Path::new(now, self.settings.clone(), proven.route, None);
                        path.address_id = address_id;
                        slot.replace(Some(path), &mut self.lost);
                        self.outbound.on_path_removed(index);
                    }
                }
                _ => {}
            }
        }
        if !was_up {
            self.share_path(now, index);
        }
        Ok(())
    }

    /// A path joins its group once it answers, so that one where UDP is blocked leaves TCP alone.
    fn share_path(&mut self, now: Instant, index: usize) {
        let is_up = |path: &Path| path.state() == PathState::Up;
        let Some(mut path) = self.slots[index].path.take_if(|path| is_up(path)) else {
            return;
        };
        let beside = |other: &&Path| other.route.subflows == path.route.subflows;
        let others = self.paths().map(|(_, other)| other).filter(beside);
        let neighbours: Vec<u8> = others.map(|other| other.address_id).collect();
        path.join(now, &self.group, &neighbours, &self.wakeup);
        self.slots[index].path = Some(path);
    }

    /// Does what is due, and gives `out` each UDP payload that is to be sent now.
    pub(crate) fn poll(&mut self, now: Instant, mut out: impl FnMut(&Route, &[u8])) {
        self.polled_at = now;
        self.inbound.on_timer(now);
        self.outbound.on_timer(now);
        self.review_paths(now);
        while self.send_data(now, &mut out) {}
        for (index, slot) in self.slots.iter_mut().enumerate() {
            if let Some(candidate) = &mut slot.candidate
                && std::mem::take(&mut candidate.is_owed)
            {
                (slot.space).challenge(now, &candidate.route, candidate.token, &mut out);
            }
            match &mut slot.path {
                Some(path) => {
                    path.send_control(now, &mut slot.space, now < self.busy_until, &mut out);
                    let is_wanted = self.outbound.is_short_of(index);
                    path.send_train(now, &mut slot.space, is_wanted, &mut out);
                }
                None => slot.space.rest(),
            }
        }
    }

    /// Runs the paths' timers, plans anew, and takes data off paths that the plan leaves out.
    fn review_paths(&mut self, now: Instant) {
        for (index, slot) in self.slots.iter_mut().enumerate() {
            if let Some(path) = &mut slot.path
                && path.on_timer(now, &mut self.lost)
                && path.state() == PathState::Silent
                && path.timeouts() % TIMEOUTS_PER_ROUTE == 0
                && let Role::Client(dialer) = &mut self.role
                && let Some((uplink, route)) = dialer.advance(index)
            {
                let next = Path::new(now, self.settings.clone(), route, Some(uplink));
                let earlier = std::mem::replace(path, next);
                path.succeed(earlier);
            }
        }
        let outlook =
            |(index, slot): (usize, &Slot)| slot.path.as_ref()?.outlook(index, slot.space.cost);
        let outlooks = self.slots.iter().enumerate().filter_map(outlook);
        self.outbound.plan = self.outbound.plan.next(now, outlooks.collect());
        for (index, slot) in self.slots.iter_mut().enumerate() {
            match (&mut slot.path, self.outbound.plan.lane(index)) {
                (Some(path), Some(lane)) => path.rescue_after = lane.rescue_after,
                (Some(path), None) => path.withdraw(&mut self.lost),
                (None, _) => {}
            }
        }
        self.outbound.repair(now, &mut self.lost);
    }

    /// Gives each tenant a go on each path, the best lane first. Returns whether another round may
    /// send more, because one tenant has passed its turn to another or made copies, or a scheduler
    /// may have more to tag.
    fn send_data(&mut self, now: Instant, out: &mut Output<'_>) -> bool {
        let (outbound, mut goes_on) = (&mut self.outbound, false);
        outbound.schedule(now, |index| {
            let Slot { space, path, .. } = &self.slots[index];
            Some(path.as_ref()?.describe(index, space.cost))
        });
        let lanes = outbound.plan.lanes.clone();
        let others = (0..SLOTS).filter(|&slot| lanes.iter().all(|lane| lane.slot != slot));
        for index in lanes.iter().map(|lane| lane.slot).chain(others) {
            let Slot { space, path, .. } = &mut self.slots[index];
            let Some(path) = path else { continue };
            let lane = outbound.plan.lane(index);
            self.tenants.clear();
            self.tenants
                .extend(outbound.tenants().chain(path.tenants()));
            self.tenants.sort_by_key(|tenant| tenant.id());
            self.tenants.dedup_by_key(|tenant| tenant.id());
            for &tenant in &self.tenants {
                loop {
                    let demand = lane.and_then(|lane| outbound.demand(now, tenant, &lane));
                    let source = &mut |demand| outbound.pop(now, tenant, &lane?, demand);
                    if !path.send(now, space, (tenant, demand), source, out) {
                        break;
                    }
                    goes_on |= self.tenants.len() > 1;
                }
            }
            if std::mem::take(&mut outbound.has_call) {
                path.on_call(now, outbound.plan.spare_for_call(index));
            }
        }
        for (index, copy, is_call) in outbound.copies.drain(..) {
            if let Some(path) = &mut self.slots[index].path {
                if is_call && outbound.plan.needs_copies {
                    path.on_call(now, outbound.plan.spare_for_call(index));
                }
                path.push_copy(copy);
                goes_on = true;
            }
        }
        goes_on | std::mem::take(&mut outbound.has_placed)
    }

    /// When [`poll`](Self::poll) is due, unless something happens before.
    pub(crate) fn poll_timeout(&self) -> Option<Instant> {
        let is_busy = self.polled_at < self.busy_until;
        let paths = self
            .paths()
            .map(|(space, path)| path.deadline(space, is_busy));
        let queues = [
            self.inbound.deadline(),
            self.outbound.deadline(self.polled_at),
        ];
        paths.chain(queues).flatten().min()
    }

    /// This end's counts and paths.
    pub fn stats(&self, now: Instant) -> SessionStats {
        let mut stats = self.inbound.stats(now);
        self.outbound.report(&mut stats);
        stats.paths = self
            .paths()
            .map(|(space, path)| path.stats(space))
            .collect();
        stats
    }
}

impl Slot {
    fn replace(&mut self, path: Option<Path>, lost: &mut Vec<Piece>) {
        if let Some(mut old) = std::mem::replace(&mut self.path, path) {
            old.close(lost);
        }
    }

    /// The client's newest packet came by `route`. Data keeps to the old route until a new one has
    /// echoed a challenge, because anybody on the way can send a copy from another address.
    fn note_source(&mut self, route: Route, random: &mut ChaCha20Rng) {
        if self.path.as_ref().is_some_and(|path| path.route == route) {
            return;
        }
        let known = self.candidate.take().filter(|known| known.route == route);
        self.candidate = Some(Candidate {
            route,
            token: known.map_or_else(|| random.next_u64(), |known| known.token),
            is_owed: true,
        });
    }
}
