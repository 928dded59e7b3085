//! One flow's queue at the sender, and which of its datagrams a lane should take.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use mpstack_sched::Instant;

use super::cadence::{Cadence, Position};
use super::far_start::FarStart;
use super::placer::{Placer, extent};
use super::plan::{Lane, Plan, Standing};
use super::playout::Playout;
use super::profile::{Profile, Rank};
use crate::Tenant;
use crate::congestion::{Demand, Entitlement};
use crate::datagram::piece::{Piece, STALE_TIME, Treatment};
use crate::datagram::wire::{Due, Label};

/// What a datagram costs beyond its bytes, on the wire or in a queue.
const OVERHEAD: usize = 80;
/// The standing queue that a flow may keep is a round trip, within these bounds. Reno needs that to
/// fill a path across its reductions, and the queue delays no other flow.
const BUFFER: (Duration, Duration) = (Duration::from_millis(15), Duration::from_millis(250));
/// A transfer's also has to last through a repair, so it is two round trips.
const TRANSFER_BUFFER: (Duration, Duration) =
    (Duration::from_millis(60), Duration::from_millis(400));
/// RFC 8289 4.2.
const MIN_INTERVAL: Duration = Duration::from_millis(100);
/// A slower path takes the newest datagram once the oldest has waited for its lag and this much more.
const OVERDUE: Duration = Duration::from_millis(5);
/// A new flow's datagram, such as a DNS query, stays fresh this long: time for a backup to take over,
/// and no longer than its sender would wait to ask again (RFC 6298 2.1).
const QUERY_TIME: Duration = Duration::from_secs(1);
/// One datagram out of order costs a transfer 30% of its window, so it is awaited through a radio's
/// stall and the repair that follows.
const TRANSFER_PATIENCE: Duration = Duration::from_millis(2500);
/// A lane that lags by this much is far.
const FAR_LAG: Duration = Duration::from_millis(100);
/// A queue that has not emptied for this long is no key frame.
const STANDING_TIME: Duration = Duration::from_millis(700);
/// Such a flow needs more than the first lane, as does one that offers this many times its rate. That
/// lasts until it has offered less than the lane carries for this long.
const HUNGRY_EXCESS: f64 = 1.2;
const HUNGRY_TIME: Duration = Duration::from_millis(1500);

pub(super) fn cost(bytes: &Bytes) -> usize {
    bytes.len() + OVERHEAD
}

/// Numbers the session's datagrams.
#[derive(Default)]
pub(super) struct Numbers(u64);

struct Entry {
    bytes: Bytes,
    queued_at: Instant,
    /// Where it begins in the stream of the flow's [`Placer`], if it has one.
    offset: u64,
    is_ordered: bool,
    /// Its rank, if it is worth a copy.
    copy: Option<Rank>,
    /// Its number, and how far back its predecessor's is. A datagram gets them as late as it can,
    /// because the receiver waits for any that has a number.
    place: Option<(u64, u16)>,
}

#[derive(Default)]
pub(super) struct Flow {
    pub tenant: Tenant,
    pub profile: Profile,
    pub cadence: Cadence,
    /// While it sends in bursts, this chooses its paths in place of the plan.
    pub placer: Option<Box<Placer>>,
    entitlement: Entitlement,
    playout: Option<Playout>,
    far_start: Option<FarStart>,
    last_number: Option<u64>,
    entries: VecDeque<Entry>,
    /// So many at the front have a place.
    placed: usize,
    backlog: usize,
    /// The part of the backlog that goes ahead of bulk traffic.
    credit: usize,
    /// When the queue was last empty.
    busy_since: Instant,
    hungry_until: Instant,
    /// When the next is dropped if the queue stays long, and how many were (CoDel, RFC 8289).
    next_drop: Option<(Instant, u32)>,
    /// For the round robins: its bytes in hand, and whether it is in each.
    pub deficit: isize,
    pub is_listed: [bool; 2],
}

impl Flow {
    pub fn backlog(&self) -> usize {
        self.backlog
    }

    pub fn waiting(&self) -> usize {
        self.entries.len()
    }

    /// Whether it has bytes that are `favoured`, or else bytes that are not.
    pub fn has(&self, favoured: bool) -> bool {
        match favoured {
            true => self.credit > 0,
            false => self.backlog > self.credit,
        }
    }

    pub fn has_standing_queue(&self, now: Instant) -> bool {
        self.backlog > 0 && now.since(self.busy_since) > STANDING_TIME
    }

    /// Queues the datagram that the profile saw last.
    pub fn push(
        &mut self,
        now: Instant,
        bytes: Bytes,
        (is_favoured, position): (bool, Option<Position>),
        plan: &Plan,
    ) {
        self.placer.take_if(|_| position.is_none());
        let placed = self.placer.as_mut().zip(position);
        let offset = placed.map_or(0, |(placer, position)| placer.push(bytes.len(), position));
        let is_waiting = self.waited(now) > OVERDUE;
        (self.entitlement).review(
            now,
            if is_waiting {
                Demand::Waiting
            } else {
                Demand::Idle
            },
        );
        self.entitlement.on_sent(bytes.len() as u64);
        let profile = &self.profile;
        let excess = if now < self.hungry_until {
            1.0
        } else {
            HUNGRY_EXCESS
        };
        if self.has_standing_queue(now) || profile.rate() > excess * plan.first_rate as f64 {
            self.hungry_until = now + HUNGRY_TIME;
        }
        // A flow that is not clocked by its ACKs has no slow start to lose.
        let may_be_quic = self.cadence.began_padded() && !profile.is_media() && position.is_none();
        if profile.is_first() && plan.starts_far {
            self.far_start = plan.widest().map(|lane| FarStart::new(now, lane));
        }
        (self.far_start).take_if(|start| start.ends_at <= now || !may_be_quic);
        if self.backlog == 0 {
            self.busy_since = now;
        }
        self.backlog += cost(&bytes);
        self.credit += usize::from(is_favoured) * cost(&bytes);
        let is_copied = is_favoured && (!profile.is_fat() || profile.is_media());
        self.entries.push_back(Entry {
            bytes,
            queued_at: now,
            offset,
            is_ordered: profile.needs_order() || self.is_transfer(),
            copy: is_copied.then(|| profile.rank()),
            place: None,
        });
    }

    /// See [`Outbound::on_timed`](super::Outbound::on_timed).
    pub fn on_timed(&mut self, now: Instant, plan: &Plan) {
        if self.far_start.is_none() && self.profile.is_new() {
            self.far_start = plan.widest().map(|lane| FarStart::new(now, lane));
        }
    }

    pub fn is_starting(&self, now: Instant) -> bool {
        self.far_start.is_some_and(|start| now < start.ends_at)
    }

    fn remove(&mut self, index: usize) -> Option<Entry> {
        let entry = self.entries.remove(index)?;
        self.backlog -= cost(&entry.bytes);
        self.credit = self.credit.min(self.backlog);
        self.placed -= usize::from(entry.place.is_some());
        Some(entry)
    }

    /// Drops the oldest that the receiver will not wait for. Returns whether there was one.
    pub fn drop_one(&mut self) -> bool {
        self.remove(self.placed).is_some()
    }

    fn waited(&self, now: Instant) -> Duration {
        let oldest = self.entries.front();
        oldest.map_or(Duration::ZERO, |entry| now.since(entry.queued_at))
    }

    /// Whether it is like a download, whose sender takes any loss for congestion and repairs it.
    fn is_transfer(&self) -> bool {
        self.cadence.began_with_handshake() && self.profile.was_fat() && !self.profile.is_media()
    }

    /// The length of its queue. A transfer's stands still while the links do, and is no longer for that.
    fn queue_time(&self, now: Instant) -> Duration {
        let (waited, rate) = (self.waited(now), self.profile.peak_rate().max(1.0));
        match self.is_transfer() {
            true => waited.min(Duration::from_secs_f64(self.backlog as f64 / rate)),
            false => waited,
        }
    }

    fn lifetime(&self) -> Duration {
        match self.profile.is_new() {
            true => QUERY_TIME,
            false => STALE_TIME,
        }
    }

    /// Drops what is stale, and signals a standing queue to the flow's sender. Returns how many
    /// datagrams that took.
    pub fn shed(&mut self, now: Instant, plan: &Plan) -> u64 {
        // Waiting for the fastest path costs nothing while the slowest would be no sooner. And a
        // drop before the links are full would end the sender's slow start far too early.
        let startup = 2 * plan.rtt * u32::from(plan.is_starting);
        let buffer = match self.is_transfer() {
            true => (2 * plan.rtt).clamp(TRANSFER_BUFFER.0, TRANSFER_BUFFER.1),
            false => plan.rtt.clamp(BUFFER.0, BUFFER.1),
        };
        let target = plan.spread + buffer + startup;
        // A sender that never yields stands at this limit, and has no use for a whole buffer.
        let limit = target - buffer / 2 + self.lifetime();
        let before = self.entries.len();
        let is_stale = |entry: &Entry| now.since(entry.queued_at) > limit;
        while self.entries.get(self.placed).is_some_and(is_stale) && self.queue_time(now) > limit {
            self.drop_one();
        }
        // The receiver waits for those with a place, so they go only if no path takes them.
        let abandoned = (2 * limit).max(TRANSFER_PATIENCE * u32::from(self.is_transfer()));
        while self.waited(now) > abandoned {
            self.remove(0);
        }
        // A sender needs one round trip to see a drop, and another to drain the queue.
        let interval = (2 * (plan.rtt + target)).max(MIN_INTERVAL);
        let next_drop = self.next_drop;
        self.next_drop = match next_drop {
            _ if self.queue_time(now) < target || self.entries.len() < 3 => None,
            None => Some((now + interval, 0)),
            Some((at, drops)) if at <= now && self.drop_one() => {
                let pause = interval.div_f64(f64::from(drops + 1).sqrt());
                Some((now + pause, drops + 1))
            }
            waiting => waiting,
        };
        (before - self.entries.len()) as u64
    }

    fn standing(&self, now: Instant, plan: &Plan, lane: &Lane) -> Standing {
        let of = |lane: &Lane| match now < self.hungry_until {
            true => lane.usual,
            false => lane.worst,
        };
        match self.far_start.and_then(|start| plan.lane(start.slot)) {
            Some(far) if far.slot == lane.slot => Standing::default(),
            // Nearer lanes wait until that one is full.
            Some(far) if of(lane).lag < of(&far).lag => Standing {
                lag: OVERDUE,
                overtaken_by: u32::MAX.into(),
            },
            _ => of(lane),
        }
    }

    /// Whether the lane's cost allows the flow on it.
    fn may_use(&self, lane: &Lane) -> bool {
        let is_call = self.profile.is_media() || !self.profile.is_fat();
        self.entitlement.covers(lane.reserve) || (lane.reserve.interactive && is_call)
    }

    /// Whether its scheduler may choose `lane`. On one that is far or stalls, a small error in the scheduler's
    /// forecast would make a frame late, so the plan must agree that the queue needs it.
    pub fn offers(&self, now: Instant, plan: &Plan, lane: &Lane) -> bool {
        let is_near = lane.worst.lag.min(lane.usual.lag) < FAR_LAG && lane.worst.lag < 2 * FAR_LAG;
        self.may_use(lane) && (is_near || self.index_for(now, plan, lane, 1).is_some())
    }

    /// Where its queue begins in the stream of its [`Placer`].
    pub fn first_offset(&self) -> Option<u64> {
        Some(self.entries.front()?.offset)
    }

    /// Whether it may have a datagram for `lane`. `flows` share the lanes.
    pub fn has_for(&self, now: Instant, plan: &Plan, lane: &Lane, flows: usize) -> bool {
        match &self.placer {
            _ if !self.may_use(lane) => false,
            Some(placer) => placer.has_tags(lane.slot) || self.pulled_by(lane.slot).is_some(),
            None => self.index_for(now, plan, lane, flows).is_some(),
        }
    }

    /// The place in the queue of the datagram that `lane` should take now.
    pub fn next_for(
        &mut self,
        now: Instant,
        plan: &Plan,
        lane: &Lane,
        flows: usize,
    ) -> Option<usize> {
        if !self.may_use(lane) {
            return None;
        }
        if self.placer.is_none() {
            return self.index_for(now, plan, lane, flows);
        }
        let step = extent(self.entries.front()?.bytes.len());
        loop {
            if let Some(index) = self.pulled_by(lane.slot) {
                return Some(index);
            }
            self.placer.as_mut()?.pull_next(now, lane.slot, step)?;
        }
    }

    /// The first datagram that begins in what the path in `slot` has pulled, or that another has left.
    fn pulled_by(&self, slot: usize) -> Option<usize> {
        let placer = self.placer.as_ref()?;
        if placer.is_orphan(self.first_offset()?) {
            return Some(0);
        }
        let Range { start, end } = placer.pulled(slot);
        let index = self.entries.partition_point(|entry| entry.offset < start);
        (self.entries.get(index)?.offset < end).then_some(index)
    }

    /// The datagram that `lane` should carry, so that it arrives just after those before it, which
    /// faster lanes will take. `flows` share those lanes.
    fn index_for(&self, now: Instant, plan: &Plan, lane: &Lane, flows: usize) -> Option<usize> {
        let (count, standing) = (self.entries.len(), self.standing(now, plan, lane));
        let ahead = standing.overtaken_by as usize / flows;
        let index = ahead.saturating_mul(count).checked_div(self.backlog)?;
        let is_overdue = self.waited(now) >= standing.lag + OVERDUE;
        (index < count)
            .then_some(index)
            .or(is_overdue.then_some(count - 1))
    }

    /// When a lane that it has nothing for should be asked again.
    pub fn overdue_at(&self, now: Instant, plan: &Plan, lane: &Lane) -> Option<Instant> {
        let lag = Some(self.standing(now, plan, lane).lag).filter(|lag| !lag.is_zero())?;
        Some(self.entries.front()?.queued_at + lag + OVERDUE)
    }

    /// Takes a datagram for `lane`, and returns its rank too if it is worth a copy.
    pub fn take(
        &mut self,
        now: Instant,
        (id, index): (u32, usize),
        treatment: Treatment,
        numbers: &mut Numbers,
        (plan, lane): (&Plan, &Lane),
    ) -> Option<(Piece, Option<Rank>)> {
        while self.placed <= index {
            let entry = self.entries.get_mut(self.placed)?;
            let number = numbers.0;
            let last = self.last_number.replace(number);
            let follows = last.and_then(|last| u16::try_from(number - last).ok());
            entry.place = Some((number, follows.filter(|_| entry.is_ordered).unwrap_or(0)));
            (numbers.0, self.placed) = (number + 1, self.placed + 1);
        }
        let credit = self.credit;
        let entry = self.remove(index)?;
        if treatment != Treatment::Bulk {
            self.credit = credit.saturating_sub(cost(&entry.bytes));
        }
        let (number, follows) = entry.place?;
        let (patience, lifetime) = match self.is_transfer() {
            true => (TRANSFER_PATIENCE, TRANSFER_PATIENCE),
            false => (
                plan.patience,
                self.lifetime().max(plan.patience + lane.usual.lag),
            ),
        };
        let label = Label {
            flow: id,
            number,
            follows,
            patience,
            due: self.due(now, entry.queued_at, plan, lane),
            offset: 0,
            total: entry.bytes.len() as u32,
        };
        let piece = Piece {
            label,
            bytes: entry.bytes,
            tenant: self.tenant,
            treatment,
            expires_at: now + lifetime,
            has_arrived: None,
        };
        if let Some(placer) = &mut self.placer {
            placer.on_sent(now, lane.slot, entry.offset, &piece);
        }
        Some((piece, entry.copy))
    }

    /// When the receiver should hand over a datagram that `lane` takes now, if not at once.
    fn due(&mut self, now: Instant, queued_at: Instant, plan: &Plan, lane: &Lane) -> Option<Due> {
        if !self.profile.is_media() {
            self.playout = None;
            return self.far_start?.due(now, queued_at);
        }
        let needed = lane.peak + now.since(queued_at);
        let playout = (self.playout).get_or_insert_with(|| Playout::new(now, plan.least));
        Some(playout.delay(now, needed, plan.least).after(queued_at))
    }
}
