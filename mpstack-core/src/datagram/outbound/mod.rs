//! What waits to be sent. Within each tenant, flows that ask for little go first, then repairs, then
//! the others in turn (RFC 8290).

mod budget;
mod cadence;
mod far_start;
mod flow;
mod placer;
mod plan;
mod playout;
mod profile;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use mpstack_sched::helpers::CopyBudget;
use mpstack_sched::{Ack, Instant, Path, Paths, SchedulerFactory};

use self::budget::TokenBucket;
use self::flow::{Flow, Numbers, cost};
use self::placer::Placer;
pub(super) use self::plan::{Lane, Plan};
use self::profile::Rank;
use super::SessionStats;
use super::piece::{Piece, Treatment};
use crate::Tenant;

/// Bounds the memory that a peer's applications can take.
const MAX_FLOWS: usize = 8192;
/// So many flows at a time have a scheduler. Each runs at every acknowledgement.
const MAX_PLACED: usize = 16;
/// What all flows may queue: 100 ms of 330 Mbit/s.
const MAX_BACKLOG: usize = 4 << 20;
/// The share of all lanes that may go ahead of bulk traffic, and the share that new flows may.
const FAVOURED_SHARE: f64 = 0.5;
const NEW_SHARE: f64 = 0.1;
/// The share of their path that copies may take.
const COPY_SHARE: f64 = 0.2;
/// A flow's turn, in bytes.
const QUANTUM: isize = 1500;
/// A search looks at so many flows, which are others each time since they take turns.
const SAMPLE: usize = 16;
/// What a sender that waits for room may queue: a third of the shortest queue that draws drops.
const WRITER_QUEUE: Duration = Duration::from_millis(5);
const FLOW_LIFETIME: Duration = Duration::from_secs(10);
const SWEEP_INTERVAL: Duration = Duration::from_millis(200);

/// What a tenant has for a lane.
#[derive(Clone, Copy, Debug)]
pub(super) struct Demand {
    pub is_favoured: bool,
    /// How many senders it counts as beside TCP flows.
    pub flows: usize,
}

/// One tenant's flows, each in the order of its turn.
#[derive(Default)]
struct Line {
    tenant: Tenant,
    /// Both are indexed by whether they are favoured. A flow stays listed until a search finds it empty.
    turns: [VecDeque<u32>; 2],
    repairs: [VecDeque<Piece>; 2],
}

impl Line {
    fn is_empty(&self) -> bool {
        self.turns.iter().all(VecDeque::is_empty) && self.repairs.iter().all(VecDeque::is_empty)
    }

    /// Unlists those of the next [`SAMPLE`] flows that have nothing of this kind.
    fn prune(&mut self, flows: &mut BTreeMap<u32, Flow>, favoured: bool) {
        let (turns, mut index) = (&mut self.turns[usize::from(favoured)], 0);
        while index < SAMPLE
            && let Some(flow) = turns.get(index).and_then(|id| flows.get_mut(id))
        {
            flow.is_listed[usize::from(favoured)] = flow.has(favoured);
            match flow.has(favoured) {
                true => index += 1,
                false => drop(turns.remove(index)),
            }
        }
    }
}

pub(super) struct Outbound {
    pub plan: Plan,
    /// Set when a datagram of something like a call is taken.
    pub has_call: bool,
    /// Copies, each with the slot that is to carry it and whether it is a call's.
    pub copies: Vec<(usize, Piece, bool)>,
    /// Set when a datagram is taken from a flow with a scheduler, which may then have more to tag.
    pub has_placed: bool,
    scheduler: SchedulerFactory,
    /// The flows that have one.
    placed: Vec<u32>,
    flows: BTreeMap<u32, Flow>,
    lines: BTreeMap<u32, Line>,
    backlog: usize,
    numbers: Numbers,
    favoured_budget: TokenBucket,
    new_budget: TokenBucket,
    copy_budget: TokenBucket,
    /// The user's limit on copies.
    allowance: Option<CopyBudget>,
    swept_at: Instant,
    stats: SessionStats,
}

impl Outbound {
    pub fn new(duplicates: Option<f64>, scheduler: SchedulerFactory) -> Self {
        Self {
            plan: Plan::default(),
            has_call: false,
            copies: Vec::new(),
            has_placed: false,
            scheduler,
            placed: Vec::new(),
            flows: BTreeMap::new(),
            lines: BTreeMap::new(),
            backlog: 0,
            numbers: Numbers::default(),
            favoured_budget: TokenBucket::new(FAVOURED_SHARE),
            new_budget: TokenBucket::new(NEW_SHARE),
            copy_budget: TokenBucket::new(COPY_SHARE),
            allowance: duplicates.map(CopyBudget::strictly),
            swept_at: Instant::ZERO,
            stats: SessionStats::default(),
        }
    }

    fn admit(&mut self, now: Instant, id: u32) {
        if self.flows.len() >= MAX_FLOWS && !self.flows.contains_key(&id) {
            self.forget_flows(now);
        }
    }

    pub fn declare(&mut self, now: Instant, id: u32, bytes: u64) {
        self.admit(now, id);
        (self.flows.entry(id).or_default().cadence).declare(now, bytes);
    }

    /// The peer sets the delay of this flow. If it is a transfer that starts, its ACKs need a steady
    /// delay too.
    pub fn on_timed(&mut self, now: Instant, id: u32) {
        self.admit(now, id);
        self.flows.entry(id).or_default().on_timed(now, &self.plan);
    }

    pub fn push(&mut self, now: Instant, tenant: Tenant, id: u32, bytes: Bytes) {
        self.stats.sent += 1;
        self.admit(now, id);
        let (flow, cost) = (self.flows.entry(id).or_default(), cost(&bytes));
        self.allowance
            .iter_mut()
            .for_each(|limit| limit.earn(cost as u64));
        let (budget, capacity) = (&mut self.favoured_budget, self.plan.capacity);
        let is_standing = flow.has_standing_queue(now);
        let profile = &mut flow.profile;
        profile.on_datagram(now, bytes.len(), cost);
        profile.retry(now, |rate| budget.admit(now, capacity, rate));
        let rank = profile.rank();
        let is_favoured = !profile.is_greedy()
            && (!profile.is_new() || self.new_budget.take(now, capacity, cost, rank))
            && budget.take(now, capacity, cost, rank);
        if is_favoured {
            profile.on_favoured(cost);
        } else if !profile.is_greedy() {
            // A video call backs off before its queue stands, and keeps the share.
            let is_beyond = profile.rate() > budget.rate(capacity) && !profile.is_media();
            if is_standing || is_beyond {
                profile.demote(now);
            }
        }
        // A video call needs a steady delay more than a short one, and keeps to the plan.
        let position = flow
            .cadence
            .on_datagram(now, bytes.len() as u64)
            .filter(|position| {
                position.remaining.is_some() || (flow.profile.is_fat() && !flow.profile.is_media())
            });
        if position.is_some() && flow.placer.is_none() && flow.backlog() == 0 {
            self.placed.retain(|&other| other != id);
            if self.placed.len() < MAX_PLACED {
                flow.placer = Some(Placer::new(&self.scheduler).into());
                self.placed.push(id);
            }
        }
        flow.push(now, bytes, (is_favoured, position), &self.plan);
        self.backlog += cost;

        if flow.tenant.id() == tenant.id() || flow.is_listed == [false; 2] {
            flow.tenant = tenant;
        }
        let line = self.lines.entry(flow.tenant.id()).or_default();
        line.tenant = flow.tenant;
        let kind = usize::from(is_favoured);
        match (std::mem::replace(&mut flow.is_listed[kind], true), rank) {
            (true, _) => {}
            (false, Rank::Voice) if is_favoured => line.turns[kind].push_front(id),
            (false, _) => line.turns[kind].push_back(id),
        }
        self.make_room(id);
    }

    /// Each flow gets the new scheduler once its queue is empty.
    pub fn set_scheduler(&mut self, scheduler: SchedulerFactory) {
        self.flows.values_mut().for_each(|flow| flow.placer = None);
        self.scheduler = scheduler;
    }

    fn each_placer(&mut self, mut call: impl FnMut(&mut Placer)) {
        for id in &self.placed {
            let placer = self
                .flows
                .get_mut(id)
                .and_then(|flow| flow.placer.as_deref_mut());
            placer.into_iter().for_each(&mut call);
        }
    }

    pub fn on_ack(&mut self, ack: &Ack) {
        self.each_placer(|placer| placer.on_ack(ack));
    }

    /// Another route has taken the slot.
    pub fn on_path_removed(&mut self, slot: usize) {
        self.each_placer(|placer| placer.on_path_removed(slot));
    }

    /// Runs the flows' schedulers. `describe` gives the path in a slot.
    pub fn schedule(&mut self, now: Instant, describe: impl Fn(usize) -> Option<Path>) {
        self.placed.retain(|id| {
            let Some(flow) = self.flows.get_mut(id) else {
                return false;
            };
            let mut paths = Paths::new();
            let lanes = self
                .plan
                .lanes
                .iter()
                .filter(|lane| flow.offers(now, &self.plan, lane));
            lanes
                .filter_map(|lane| describe(lane.slot))
                .for_each(|path| paths.push(path));
            let (queued, rank) = (flow.first_offset(), flow.profile.rank());
            let Some(placer) = &mut flow.placer else {
                return false;
            };
            placer.schedule(now, &paths, queued, |slot, piece| {
                let cost = cost(&piece.bytes);
                if self.copy_budget.take(now, self.plan.capacity, cost, rank)
                    && self
                        .allowance
                        .as_mut()
                        .is_none_or(|limit| limit.take(cost as u64))
                {
                    self.copies.push((slot, piece, false));
                    self.stats.copies += 1;
                }
            });
            true
        });
    }

    /// Whether the flow's queue is shorter than the farthest lane needs, plus [`WRITER_QUEUE`].
    pub fn has_room(&self, id: u32) -> bool {
        let lanes = self.plan.lanes.iter();
        let ahead = lanes.map(|lane| lane.usual.overtaken_by).max();
        let queue = self.plan.capacity as f64 * WRITER_QUEUE.as_secs_f64();
        let limit = ahead.unwrap_or(0) as usize + queue as usize;
        let backlog = self.flows.get(&id).map_or(0, Flow::backlog);
        backlog <= limit.clamp(2 * QUANTUM as usize, MAX_BACKLOG / 2)
    }

    /// Whether datagrams wait while the plan leaves `slot` out.
    pub fn is_short_of(&self, slot: usize) -> bool {
        self.backlog > SAMPLE * QUANTUM as usize && self.plan.lane(slot).is_none()
    }

    /// Frees a quarter of the table at least, of the flows that have shown least.
    fn forget_flows(&mut self, now: Instant) {
        let keeps: [fn(&Flow) -> bool; 4] = [
            |flow| flow.backlog() > 0 || !flow.profile.is_new(),
            |flow| !flow.profile.is_new(),
            |flow| flow.profile.rank() != Rank::Growing,
            |_| false,
        ];
        for keep in keeps {
            if self.flows.len() > MAX_FLOWS * 3 / 4 {
                self.sweep(now, keep);
            }
        }
    }

    /// Drops from the fattest flow while too much waits.
    fn make_room(&mut self, newest: u32) {
        while self.backlog > MAX_BACKLOG {
            let lines = self.lines.values().take(SAMPLE);
            let sample = lines.flat_map(|line| line.turns[0].iter().take(SAMPLE));
            let fattest = (sample.chain([&newest])).max_by_key(|id| self.flows[id].backlog());
            if !(self.drop_one(*fattest.unwrap_or(&newest)) || self.drop_one(newest)) {
                break;
            }
        }
    }

    fn drop_one(&mut self, id: u32) -> bool {
        let Some(flow) = self.flows.get_mut(&id) else {
            return false;
        };
        self.backlog -= flow.backlog();
        let dropped = flow.drop_one();
        self.backlog += flow.backlog();
        self.stats.dropped += u64::from(dropped);
        dropped
    }

    /// Takes back what was lost, to send it again if there is time.
    pub fn repair(&mut self, now: Instant, lost: &mut Vec<Piece>) {
        let is_due =
            |piece: &Piece| piece.is_worth_repair(now) && piece.treatment != Treatment::Copy;
        for piece in lost.drain(..).filter(is_due) {
            let line = self.lines.entry(piece.tenant.id()).or_default();
            line.tenant = piece.tenant;
            line.repairs[usize::from(piece.treatment == Treatment::Favoured)].push_back(piece);
        }
    }

    /// The tenants that may have something to send.
    pub fn tenants(&self) -> impl Iterator<Item = Tenant> {
        let lines = self.lines.values().filter(|line| !line.is_empty());
        lines.map(|line| line.tenant)
    }

    pub fn demand(&mut self, now: Instant, tenant: Tenant, lane: &Lane) -> Option<Demand> {
        let line = self.lines.get_mut(&tenant.id())?;
        [true, false].into_iter().find_map(|is_favoured| {
            line.prune(&mut self.flows, is_favoured);
            let kind = usize::from(is_favoured);
            let turns = &line.turns[kind];
            let waiting = || turns.iter().take(SAMPLE).map(|id| &self.flows[id]);
            let fits = |flow: &Flow| flow.has_for(now, &self.plan, lane, turns.len());
            let has_repair = lane.takes_repairs(is_favoured, line.repairs[kind].len());
            (has_repair || waiting().any(fits)).then(|| Demand {
                is_favoured,
                flows: waiting().filter(|flow| flow.profile.is_fat()).count(),
            })
        })
    }

    /// The next of a tenant's datagrams that `lane` should carry.
    pub fn pop(
        &mut self,
        now: Instant,
        tenant: Tenant,
        lane: &Lane,
        demand: Demand,
    ) -> Option<Piece> {
        let line = self.lines.get_mut(&tenant.id())?;
        let (kind, treatment) = match demand.is_favoured {
            true => (1, Treatment::Favoured),
            false => (0, Treatment::Bulk),
        };
        while lane.takes_repairs(demand.is_favoured, line.repairs[kind].len())
            && let Some(piece) = line.repairs[kind].pop_front()
        {
            if piece.is_worth_repair(now) {
                self.stats.resent += 1;
                return Some(piece);
            }
        }
        let (turns, mut passed) = (&mut line.turns[kind], 0);
        while passed < turns.len().min(SAMPLE) {
            let (id, flows) = (turns[0], turns.len());
            let flow = self.flows.get_mut(&id)?;
            if flow.deficit <= 0 && !demand.is_favoured {
                flow.deficit += QUANTUM;
                turns.rotate_left(1);
                continue;
            }
            self.backlog -= flow.backlog();
            self.stats.dropped += flow.shed(now, &self.plan);
            let is_due = flow.has(demand.is_favoured);
            let index = is_due
                .then(|| flow.next_for(now, &self.plan, lane, flows))
                .flatten();
            self.has_placed |= index.is_some() && flow.placer.is_some();
            let (numbers, place) = (&mut self.numbers, (&self.plan, lane));
            let taken =
                index.and_then(|index| flow.take(now, (id, index), treatment, numbers, place));
            self.backlog += flow.backlog();
            if !flow.has(demand.is_favoured) {
                flow.is_listed[kind] = false;
                turns.pop_front();
            } else if taken.is_none() || demand.is_favoured {
                passed += 1;
                turns.rotate_left(1);
            }
            let Some((piece, copy)) = taken else { continue };
            match demand.is_favoured {
                true => self.has_call |= flow.profile.is_like_a_call(),
                false => flow.deficit -= cost(&piece.bytes) as isize,
            }
            let video_rate = flow.profile.video_rate(piece.bytes.len());
            if let Some(rank) = copy {
                self.copy(now, &piece, lane.slot, rank, video_rate);
            }
            return Some(piece);
        }
        None
    }

    /// Has another path than `slot` carry the piece too, if its `rank` can afford that. A frame needs all
    /// its datagrams, so a video is copied only if the whole of its `video_rate` fits.
    fn copy(&mut self, now: Instant, piece: &Piece, slot: usize, rank: Rank, video_rate: f64) {
        let cost = cost(&piece.bytes);
        if let Some((other, capacity)) = self.plan.copier(slot)
            && video_rate <= self.copy_budget.rate(capacity)
            && self.copy_budget.take(now, capacity, cost, rank)
            && self
                .allowance
                .as_mut()
                .is_none_or(|limit| limit.take(cost as u64))
        {
            let copy = Piece {
                treatment: Treatment::Copy,
                ..piece.clone()
            };
            self.copies.push((other, copy, self.has_call));
            self.stats.copies += 1;
        }
    }

    /// When to poll again, given the time of the last poll.
    pub fn deadline(&self, polled_at: Instant) -> Option<Instant> {
        let turns = self.lines.values().flat_map(|line| &line.turns);
        let waiting = turns.flat_map(|turns| turns.iter().take(SAMPLE));
        let overdue = waiting.flat_map(|id| {
            let flow = &self.flows[id];
            (self.plan.lanes.iter())
                .filter_map(move |lane| flow.overdue_at(polled_at, &self.plan, lane))
        });
        let pause = match self.tenants().next() {
            None => FLOW_LIFETIME,
            Some(_) => SWEEP_INTERVAL,
        };
        let sweep = (!self.flows.is_empty()).then(|| self.swept_at + pause);
        let placers = (self.placed.iter()).filter_map(|id| self.flows.get(id)?.placer.as_ref());
        let due = overdue.chain(placers.filter_map(|placer| placer.deadline()));
        due.filter(|&at| at > polled_at).chain(sweep).min()
    }

    /// Drops what has gone stale without any path asking for it, and forgets idle flows.
    pub fn on_timer(&mut self, now: Instant) {
        if now.since(self.swept_at) >= SWEEP_INTERVAL {
            self.swept_at = now;
            self.sweep(now, |flow| {
                let is_recent = now.since(flow.profile.last_at()) < FLOW_LIFETIME;
                flow.backlog() > 0 || is_recent || flow.is_starting(now)
            });
        }
    }

    fn sweep(&mut self, now: Instant, keep: impl Fn(&Flow) -> bool) {
        self.backlog = 0;
        self.flows.retain(|_, flow| {
            self.stats.dropped += flow.shed(now, &self.plan);
            let is_kept = keep(flow);
            if !is_kept {
                self.stats.dropped += flow.waiting() as u64;
            }
            self.backlog += usize::from(is_kept) * flow.backlog();
            flow.is_listed = [0, 1].map(|kind| flow.is_listed[kind] && flow.has(kind == 1));
            is_kept
        });
        self.lines.retain(|_, line| {
            for (kind, turns) in line.turns.iter_mut().enumerate() {
                turns.retain(|id| self.flows.get(id).is_some_and(|flow| flow.is_listed[kind]));
                line.repairs[kind].retain(|piece| piece.is_worth_repair(now));
            }
            !line.is_empty()
        });
    }

    /// Adds the sender's half of the statistics.
    pub fn report(&self, stats: &mut SessionStats) {
        stats.flows = self.flows.len();
        stats.sent = self.stats.sent;
        stats.dropped += self.stats.dropped;
        stats.resent = self.stats.resent;
        stats.copies = self.stats.copies;
    }
}
