//! One route to the peer: filling its packets, and keeping track of whether and how fast it works.

mod liveness;
mod mtu;
mod quality;
mod queues;
mod receipts;
mod sender;
mod space;

use std::time::Duration;

use mpstack_sched::{Instant, PathId};

use self::liveness::Liveness;
use self::mtu::Mtu;
use self::queues::Queues;
pub(super) use self::sender::SEGMENT;
use self::sender::{Content, PathSender};
pub(super) use self::space::{NumberSpace, Output};
use super::outbound::Demand;
use super::piece::{Piece, STALE_TIME};
use super::transit::Transit;
use super::wire::{Ack, Cost, Frame, MAX_DATA_HEADER, OVERHEAD};
use super::{PathState, PathStats, Route, Uplink};
use crate::congestion::{Class, PathKey, PathSettings, Wakeup};
use crate::{Group, Reserve, Tenant};

/// How often a client probes an idle path. NATs forget UDP after as little as 20 s.
const KEEPALIVE: Duration = Duration::from_secs(15);
/// The same on a backup or metered link, as for a subflow. It comes to 0.3 MB a day.
const SPARING_KEEPALIVE: Duration = Duration::from_secs(45);
/// How often a path is probed while others carry data, so that its delay and health are known.
const STANDBY_PROBE: Duration = Duration::from_millis(250);
/// After this many timeouts, what is in flight no longer holds the window.
const GIVE_UP_TIMEOUTS: u32 = 3;
/// A datagram is not split to fill less room than this.
const MIN_PART: usize = 64;

/// A train has as many packets as an initial window (RFC 6928).
const TRAIN_PACKETS: u64 = 10;
/// Trains are this far apart at least, and take no more of a link than one part in this many.
const TRAIN_INTERVAL: Duration = Duration::from_secs(3);
const TRAIN_SHARE: u32 = 20;
/// A radio's rate at one moment says little, so a new path gets so many, this far apart.
const FIRST_TRAINS: (u8, Duration) = (3, Duration::from_millis(500));

/// What the scheduler knows of a path that is up.
#[derive(Clone, Copy, Debug)]
pub(super) struct Outlook {
    pub slot: usize,
    pub cost: Cost,
    pub reserve: Reserve,
    pub timeouts: u32,
    /// A full packet's usual delay, and the highest of late.
    pub transit: Transit,
    pub peak: Transit,
    /// How much later than usual its unlucky packets arrive, repairs included.
    pub risk: Duration,
    pub rtt: Duration,
    pub min_rtt: Duration,
    /// By when a loss is known.
    pub timeout: Duration,
    /// Bytes per second: the session's share, and the whole path's.
    pub rate: u64,
    pub capacity: u64,
    /// Whether it has yet to be filled, and so may carry far more.
    pub is_starting: bool,
}

pub(super) struct Path {
    pub route: Route,
    pub address_id: u8,
    /// See [`Lane::rescue_after`](super::outbound::Lane::rescue_after).
    pub rescue_after: Option<Duration>,
    is_client: bool,
    sender: PathSender,
    liveness: Liveness,
    queues: Queues,
    joined_at: Instant,
    /// When the last train left.
    train_at: Option<Instant>,
    first_trains: u8,
    is_ping_due: bool,
    response: Option<u64>,
    last_asked_at: Instant,
    last_heard_at: Instant,
    packets_sent: u64,
    payload_sent: u64,
    pub payload_received: u64,
}

impl Path {
    /// A client's path leaves by an uplink; a server's does not.
    pub fn new(now: Instant, settings: PathSettings, route: Route, uplink: Option<Uplink>) -> Self {
        let headers = if route.remote.is_ipv4() { 28 } else { 48 };
        let limit = uplink.map_or(mtu::MAX_SIZE, |uplink| uplink.mtu.saturating_sub(headers));
        Self {
            route,
            address_id: uplink.map_or(0, |uplink| uplink.address_id),
            rescue_after: None,
            is_client: uplink.is_some(),
            sender: PathSender::new(settings, Mtu::new(now, limit)),
            liveness: Liveness::new(),
            queues: Queues::default(),
            joined_at: now,
            train_at: None,
            first_trains: FIRST_TRAINS.0,
            is_ping_due: true,
            response: None,
            last_asked_at: now,
            last_heard_at: now,
            packets_sent: 0,
            payload_sent: 0,
            payload_received: 0,
        }
    }

    /// Goes on from another route of the same link, which got no answer.
    pub fn succeed(&mut self, earlier: Self) {
        self.liveness = earlier.liveness;
    }

    pub fn state(&self) -> PathState {
        self.liveness.state()
    }

    pub fn timeouts(&self) -> u32 {
        self.liveness.timeouts()
    }

    /// Takes its place beside the subflows that cross the same link.
    pub fn join(&mut self, now: Instant, group: &Group, neighbours: &[u8], wakeup: &Wakeup) {
        let key = PathKey {
            addresses: self.route.subflows,
            address_id: if self.is_client { 0 } else { self.address_id },
            neighbours,
        };
        self.sender
            .share
            .join(now, group, &key, wakeup.for_tenant(0));
        self.joined_at = now;
        self.queues.follow(&self.sender.share, wakeup);
    }

    pub fn outlook(&self, slot: usize, cost: Cost) -> Option<Outlook> {
        let PathSender { share, quality, .. } = &self.sender;
        let transit = (quality.transit()).filter(|_| self.state() == PathState::Up)?;
        let (rates, timeout) = (share.rates(), self.sender.timeout());
        // Pings are small, and do not show how long a slow link takes over a full packet.
        let sending = (SEGMENT * 1_000_000).checked_div(rates.link);
        Some(Outlook {
            slot,
            cost,
            reserve: share.reserve(),
            timeouts: self.timeouts(),
            transit: transit + Duration::from_micros(sending.unwrap_or(0)),
            peak: transit + quality.excess(),
            risk: quality.risk(timeout),
            rtt: self.sender.rtt.smoothed(),
            min_rtt: self.sender.rtt.minimum(),
            timeout,
            rate: (rates.allowed as f64 * self.queues.share().unwrap_or(1.0)) as u64,
            capacity: rates.capacity,
            is_starting: rates.is_starting,
        })
    }

    /// The path as a scheduler sees it.
    pub fn describe(&self, slot: usize, cost: Cost) -> mpstack_sched::Path {
        let mut view = mpstack_sched::Path::new(PathId::new(slot));
        self.sender.describe(&mut view);
        view.metered |= cost.metered;
        view.last_sent_at = self.last_asked_at;
        view
    }

    pub fn on_packet(&mut self, now: Instant, timestamp: u32) {
        self.sender.reverse_queue.on_micros(now, timestamp);
        self.last_heard_at = now;
    }

    pub fn on_challenge(&mut self, token: u64) {
        // If the response is lost, the ping's timeout brings another challenge.
        (self.response, self.is_ping_due) = (Some(token), true);
    }

    pub fn on_ack(
        &mut self,
        now: Instant,
        space: &mut NumberSpace,
        (ack, peer_time): (&Ack, u32),
        lost: &mut Vec<Piece>,
    ) -> Option<mpstack_sched::Ack> {
        let (number, report) = self.sender.on_ack(now, ack, peer_time, lost)?;
        space.sealer.on_acknowledged(now, number);
        space.receipts.rtt = self.sender.rtt.minimum();
        self.liveness.on_answer();
        Some(report)
    }

    fn timeout_at(&self) -> Option<Instant> {
        // The address may be somebody else's by now, so a server waits to hear from it.
        let is_abandoned = !self.is_client
            && self.state() == PathState::Silent
            && self.last_heard_at <= self.last_asked_at;
        let next = self.liveness.next_timeout(self.sender.timeout());
        (next.or_else(|| self.sender.timeout_at(self.rescue_after))).filter(|_| !is_abandoned)
    }

    /// `is_busy` says whether the session is sending data.
    fn probe_at(&self, space: &NumberSpace, is_busy: bool) -> Option<Instant> {
        let is_free = space.cost.is_free();
        let keepalive = match is_free || space.expects_datagrams {
            true => KEEPALIVE,
            false => SPARING_KEEPALIVE,
        };
        let at = match (is_busy && is_free, self.is_client) {
            (true, _) => self.last_asked_at + STANDBY_PROBE,
            (false, true) => self.last_asked_at + keepalive,
            // A server asks only when the client's keepalives have stopped.
            (false, false) => self.last_asked_at.max(self.last_heard_at) + 2 * keepalive,
        };
        (self.timeouts() == 0).then_some(at)
    }

    pub fn deadline(&self, space: &NumberSpace, is_busy: bool) -> Option<Instant> {
        let deadlines = [
            self.timeout_at(),
            self.probe_at(space, is_busy),
            self.sender.loss_deadline(),
            self.first_train_at(space),
            self.queues.deadline(),
            space.receipts.due_at(),
        ];
        deadlines.into_iter().flatten().min()
    }

    /// Begins a poll. Returns whether the path timed out.
    pub fn on_timer(&mut self, now: Instant, lost: &mut Vec<Piece>) -> bool {
        self.queues.begin_poll(now);
        self.sender.on_loss_timer(now, lost);
        if self.timeout_at().is_none_or(|at| at > now) {
            return false;
        }
        self.liveness.on_timeout(now);
        self.is_ping_due = true;
        match self.timeouts() {
            GIVE_UP_TIMEOUTS.. => self.sender.give_up(now, lost),
            _ => self.sender.rescue(lost),
        }
        true
    }

    /// Hands back what waits for this path, but for copies while there is hope for them.
    pub fn withdraw(&mut self, lost: &mut Vec<Piece>) {
        (self.queues).withdraw(self.timeouts() < GIVE_UP_TIMEOUTS, lost);
    }

    /// Hands back everything, because the route is gone.
    pub fn close(&mut self, lost: &mut Vec<Piece>) {
        self.sender.rescue(lost);
        self.withdraw(lost);
    }

    pub fn on_call(&mut self, now: Instant, spare: f64) {
        self.sender.share.on_call(now, spare);
    }

    pub fn push_copy(&mut self, piece: Piece) {
        self.queues.of(piece.tenant, &self.sender.share).pieces[1].push_back(piece);
    }

    /// The tenants that have pieces bound to this path.
    pub fn tenants(&self) -> impl Iterator<Item = Tenant> {
        self.queues.tenants()
    }

    /// Sends one burst, if it is the tenant's turn: of its pieces here, and of what `source` gives for
    /// its `demand`. Returns whether it sent any.
    pub fn send(
        &mut self,
        now: Instant,
        space: &mut NumberSpace,
        (tenant, demand): (Tenant, Option<Demand>),
        source: &mut dyn FnMut(Demand) -> Option<Piece>,
        out: &mut Output<'_>,
    ) -> bool {
        let wants = |is_favoured| {
            let demand = demand.filter(|demand| demand.is_favoured == is_favoured);
            (demand.is_some() || self.queues.has(tenant, is_favoured))
                .then_some((is_favoured, demand))
        };
        let Some((is_favoured, demand)) = wants(true).or_else(|| wants(false)) else {
            return false;
        };
        let queue = self.queues.of(tenant, &self.sender.share);
        if queue.ask(now) {
            self.sender.share.review(now);
        }
        let class = if is_favoured {
            Class::Sparse
        } else {
            Class::Bulk
        };
        let granted =
            (queue.turn).grant(now, tenant, class, demand.map_or(1, |demand| demand.flows));
        let source = &mut || source(demand?);
        let mut spent = 0;
        while spent + SEGMENT <= granted
            && let Some(bytes) = self.send_packet(now, space, (tenant, is_favoured), source, out)
        {
            spent += bytes;
        }
        if spent > 0 {
            self.queues
                .of(tenant, &self.sender.share)
                .turn
                .charge(spent);
        }
        spent > 0
    }

    fn first_train_at(&self, space: &NumberSpace) -> Option<Instant> {
        // The shared path learns nothing from what left at the moment of joining.
        let at = (self.train_at).map_or(self.joined_at + Duration::from_millis(1), |last| {
            last + FIRST_TRAINS.1.max(TRAIN_SHARE * self.train_time())
        });
        (self.first_trains > 0 && space.cost.is_free() && self.is_answering()).then_some(at)
    }

    fn train_time(&self) -> Duration {
        let capacity = self.sender.share.rates().capacity.max(1);
        Duration::from_secs_f64((TRAIN_PACKETS * SEGMENT) as f64 / capacity as f64)
    }

    /// Measures the link's rate with a train of padding, unless something else just has: while the path
    /// is new, and again now and then if it `is_wanted`.
    pub fn send_train(
        &mut self,
        now: Instant,
        space: &mut NumberSpace,
        is_wanted: bool,
        out: &mut Output<'_>,
    ) {
        let is_first = self.first_train_at(space).is_some_and(|at| at <= now);
        if !(is_first || (is_wanted && !space.cost.backup && self.is_answering())) {
            return;
        }
        let rest = match is_first {
            true => FIRST_TRAINS.1 / 2,
            false => TRAIN_INTERVAL.max(TRAIN_SHARE * self.train_time()),
        };
        let measured_at =
            Some(self.sender.share.rate_measured_at()).filter(|&at| at > Instant::ZERO);
        let is_needed = (self.train_at.max(measured_at)).is_none_or(|at| now.since(at) >= rest);
        if is_first || is_needed {
            (self.train_at, self.first_trains) = (Some(now), self.first_trains.saturating_sub(1));
        }
        if !is_needed {
            return;
        }
        for _ in 0..TRAIN_PACKETS {
            self.send_padded(now, space, self.sender.mtu.size(), Content::Padding, out);
        }
    }

    fn send_padded(
        &mut self,
        now: Instant,
        space: &mut NumberSpace,
        size: u16,
        content: Content,
        out: &mut Output<'_>,
    ) {
        space.begin(now);
        space.put(&Frame::Ping);
        space.pad(size);
        self.finish(now, space, content, out);
    }

    fn is_answering(&self) -> bool {
        self.state() == PathState::Up && self.timeouts() == 0
    }

    /// Fills a packet. Only what no packet could hold whole is split, and then so that packets are
    /// full. Returns what it counts as.
    fn send_packet(
        &mut self,
        now: Instant,
        space: &mut NumberSpace,
        (tenant, is_favoured): (Tenant, bool),
        source: &mut dyn FnMut() -> Option<Piece>,
        out: &mut Output<'_>,
    ) -> Option<u64> {
        let mtu = self.sender.mtu.size();
        let most = usize::from(mtu) - OVERHEAD - MAX_DATA_HEADER;
        let queue =
            &mut self.queues.of(tenant, &self.sender.share).pieces[usize::from(is_favoured)];
        let mut pieces = Vec::<Piece>::with_capacity(2);
        space.begin(now);
        while let Some(room @ MIN_PART..) = space.room(mtu).checked_sub(MAX_DATA_HEADER)
            // A datagram that is taken and does not fit is bound to this path, however slow it is.
            && let is_hopeless = (pieces.last()).is_some_and(|last| (room + 1..=most).contains(&(last.label.total as usize)))
            && let Some(mut piece) = queue.pop_front().or_else(|| (!is_hopeless).then(&mut *source)?)
        {
            if piece.bytes.len() > room {
                let front = (piece.label.total as usize > most).then(|| piece.split_to(room));
                // Once a part has left, the rest must follow however long the whole takes.
                piece.expires_at = piece.expires_at.max(now + STALE_TIME);
                queue.push_front(piece);
                let Some(front) = front else { break };
                piece = front;
            }
            space.put(&Frame::Data(piece.label, &piece.bytes));
            self.payload_sent += piece.bytes.len() as u64;
            pieces.push(piece);
        }
        if pieces.is_empty() {
            return None;
        }
        space.put_ack(now, mtu);
        self.packets_sent += 1;
        Some(self.finish(now, space, Content::Data(pieces), out))
    }

    fn finish(
        &mut self,
        now: Instant,
        space: &mut NumberSpace,
        content: Content,
        out: &mut Output<'_>,
    ) -> u64 {
        let (number, size) = space.finish(now, &self.route, out);
        self.last_asked_at = now;
        self.sender.on_sent(now, number, size, content)
    }

    /// Ends a poll with what needs no grant: probes, and acknowledgements that found no ride.
    pub fn send_control(
        &mut self,
        now: Instant,
        space: &mut NumberSpace,
        is_busy: bool,
        out: &mut Output<'_>,
    ) {
        self.queues.end_poll(now);
        if self.is_answering()
            && let Some(size) = self.sender.mtu.next_probe(now)
        {
            self.send_padded(now, space, size, Content::MtuProbe, out);
            // Its acknowledgement shows at once whether the probe was lost.
            self.is_ping_due = true;
        }
        let is_due = |at: Option<Instant>| at.is_some_and(|at| at <= now);
        let pings = std::mem::take(&mut self.is_ping_due) || is_due(self.probe_at(space, is_busy));
        if !pings && !is_due(space.receipts.due_at()) {
            return;
        }
        space.begin(now);
        if let Some(token) = self.response.take() {
            let address_id = self.address_id;
            space.put(&Frame::Response { token, address_id });
        }
        space.put_ack(now, self.sender.mtu.size());
        if pings {
            space.put(&Frame::Ping);
            self.finish(now, space, Content::Ping, out);
        } else {
            space.finish(now, &self.route, out);
        }
    }

    pub fn stats(&self, space: &NumberSpace) -> PathStats {
        PathStats {
            local: self.route.local,
            remote: self.route.remote,
            state: self.state(),
            backup: space.cost.backup,
            rtt: self.sender.rtt.smoothed(),
            mtu: self.sender.mtu.size(),
            packets_sent: self.packets_sent,
            packets_lost: self.sender.packets_lost,
            bytes_sent: space.bytes_sent,
            bytes_received: space.bytes_received,
            payload_sent: self.payload_sent,
            payload_received: self.payload_received,
        }
    }
}
