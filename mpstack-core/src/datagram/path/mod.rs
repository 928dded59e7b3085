//! One route to the peer: filling its packets, and keeping track of whether and how fast it works.

mod liveness;
mod mtu;
mod receipts;
mod sender;
mod space;

use std::collections::VecDeque;
use std::time::Duration;

use mpstack_sched::{Instant, PathId};

use self::liveness::Liveness;
use self::mtu::Mtu;
use self::sender::{Content, PathSender, SEGMENT};
pub(super) use self::space::{NumberSpace, Output};
use super::piece::{Piece, STALE_TIME, Treatment};
use super::wire::{Ack, Cost, Frame, MAX_DATA_HEADER, OVERHEAD};
use super::{PathState, PathStats, Route, Uplink};
use crate::Group;
use crate::congestion::{Class, PathKey, PathSettings, Wakeup};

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

/// What the scheduler knows of a path that is up.
#[derive(Clone, Copy, Debug)]
pub(super) struct Outlook {
    pub slot: usize,
    pub cost: Cost,
    pub timeouts: u32,
    /// See [`PathSender::transit`].
    pub transit: u32,
    pub rtt: Duration,
    /// By when a loss is known.
    pub timeout: Duration,
    /// Bytes per second: the session's share, and the whole path's.
    pub rate: u64,
    pub capacity: u64,
}

pub(super) struct Path {
    pub route: Route,
    pub address_id: u8,
    is_client: bool,
    sender: PathSender,
    liveness: Liveness,
    /// Thin datagrams that wait for this path.
    thin: VecDeque<Piece>,
    /// What of a fat one did not fit in the last packet.
    fat: VecDeque<Piece>,
    is_ping_due: bool,
    response: Option<u64>,
    last_asked_at: Instant,
    last_heard_at: Instant,
    /// Whether it asked its share for a grant in this poll, and in the one before.
    has_asked: [bool; 2],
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
            is_client: uplink.is_some(),
            sender: PathSender::new(settings, Mtu::new(now, limit)),
            liveness: Liveness::new(),
            thin: VecDeque::new(),
            fat: VecDeque::new(),
            is_ping_due: true,
            response: None,
            last_asked_at: now,
            last_heard_at: now,
            has_asked: [false; 2],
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
    pub fn join(&mut self, now: Instant, group: &Group, neighbours: &[u8], wakeup: Wakeup) {
        let key = PathKey {
            addresses: self.route.subflows,
            address_id: if self.is_client { 0 } else { self.address_id },
            neighbours,
        };
        self.sender.share.join(now, group, &key, wakeup);
    }

    pub fn outlook(&self, slot: usize, cost: Cost) -> Option<Outlook> {
        let PathSender { share, rtt, .. } = &self.sender;
        let transit = (self.sender.transit).filter(|_| self.state() == PathState::Up)?;
        let mut view = mpstack_sched::Path::new(PathId::new(0));
        share.describe(Class::Bulk, &mut view);
        let per_second = |window: u64| (window as f64 / rtt.smoothed().as_secs_f64()) as u64;
        let (_, measured) = share.demand(Class::Bulk, Duration::ZERO);
        Some(Outlook {
            slot,
            cost,
            timeouts: self.timeouts(),
            transit,
            rtt: rtt.smoothed(),
            timeout: self.sender.timeout(),
            rate: match view.pacing_rate {
                0 => per_second(view.cwnd),
                paced => per_second(view.cwnd).min(paced),
            },
            // Thin flows alone measure no more than their own rate.
            capacity: measured.max(per_second(share.cwnd()) / 2),
        })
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
    ) {
        if let Some(number) = self.sender.on_ack(now, ack, peer_time, lost) {
            space.sealer.on_acknowledged(now, number);
            self.liveness.on_answer();
        }
    }

    fn timeout_at(&self) -> Option<Instant> {
        // The address may be somebody else's by now, so a server waits to hear from it.
        let is_abandoned = !self.is_client
            && self.state() == PathState::Silent
            && self.last_heard_at <= self.last_asked_at;
        let next = self.liveness.next_timeout(self.sender.timeout());
        (next.or_else(|| self.sender.timeout_at())).filter(|_| !is_abandoned)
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
            self.sender.share.deadline(),
            space.receipts.due_at(),
        ];
        deadlines.into_iter().flatten().min()
    }

    /// Begins a poll. Returns whether the path timed out.
    pub fn on_timer(&mut self, now: Instant, lost: &mut Vec<Piece>) -> bool {
        self.has_asked = [false, self.has_asked[0]];
        self.sender.share.begin_poll(now);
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
        let has_hope = self.timeouts() < GIVE_UP_TIMEOUTS;
        lost.extend(self.fat.drain(..));
        for piece in std::mem::take(&mut self.thin) {
            match piece.treatment {
                Treatment::Copied if has_hope => self.thin.push_back(piece),
                _ => lost.push(piece),
            }
        }
    }

    /// Hands back everything, because the route is gone.
    pub fn close(&mut self, lost: &mut Vec<Piece>) {
        self.sender.rescue(lost);
        self.withdraw(lost);
    }

    pub fn on_call(&mut self, now: Instant) {
        self.sender.share.on_call(now);
    }

    pub fn push_thin(&mut self, piece: Piece) {
        self.thin.push_back(piece);
    }

    pub fn send_thin(&mut self, now: Instant, space: &mut NumberSpace, out: &mut Output<'_>) {
        while (self.thin.pop_front_if(|piece| piece.expires_at < now)).is_some() {}
        while !self.thin.is_empty() && self.grant(now, Class::Sparse) > 0 {
            self.send_packet(now, space, Class::Sparse, &mut || None, out);
        }
    }

    /// Sends one burst, if it is this session's turn, of the fat datagrams that `source` gives.
    /// `flows` take turns behind it. Returns whether it sent any.
    pub fn send_fat(
        &mut self,
        now: Instant,
        space: &mut NumberSpace,
        flows: usize,
        source: &mut dyn FnMut() -> Option<Piece>,
        out: &mut Output<'_>,
    ) -> bool {
        // Asking in another class would give up the thin datagrams' place in line.
        if !self.thin.is_empty() {
            return false;
        }
        let granted = self.grant(now, Class::Bulk);
        self.sender.share.set_weight(flows);
        let mut spent = 0;
        while spent + SEGMENT <= granted
            && let Some(bytes) = self.send_packet(now, space, Class::Bulk, source, out)
        {
            spent += bytes;
        }
        spent > 0
    }

    /// Whether the rest of a fat datagram waits for this path.
    pub fn has_fat(&self) -> bool {
        !self.fat.is_empty()
    }

    fn grant(&mut self, now: Instant, class: Class) -> u64 {
        if !std::mem::replace(&mut self.has_asked[0], true) {
            self.sender.share.review(now);
        }
        self.sender.share.grant(now, class)
    }

    /// Fills a packet. Only what no packet could hold whole is split, and then so that packets are
    /// full. Returns what it counts as.
    fn send_packet(
        &mut self,
        now: Instant,
        space: &mut NumberSpace,
        class: Class,
        source: &mut dyn FnMut() -> Option<Piece>,
        out: &mut Output<'_>,
    ) -> Option<u64> {
        let mtu = self.sender.mtu.size();
        let most = usize::from(mtu) - OVERHEAD - MAX_DATA_HEADER;
        let queue = match class {
            Class::Sparse => &mut self.thin,
            _ => &mut self.fat,
        };
        let mut pieces = Vec::with_capacity(2);
        space.begin(now);
        while let Some(room @ MIN_PART..) = space.room(mtu).checked_sub(MAX_DATA_HEADER)
            && let Some(mut piece) = queue.pop_front().or_else(&mut *source)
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
        if self.has_asked.contains(&true) {
            self.sender.share.end_poll(now, false);
        }
        let is_answering = self.state() == PathState::Up && self.timeouts() == 0;
        if is_answering && let Some(size) = self.sender.mtu.next_probe(now) {
            space.begin(now);
            space.put(&Frame::Ping);
            space.pad(size);
            self.finish(now, space, Content::MtuProbe, out);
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
