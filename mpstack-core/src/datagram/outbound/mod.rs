//! What waits to be sent: thin datagrams first, then repairs, then each fat flow in turn (RFC 8290).

mod budget;
mod flow;
mod plan;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use mpstack_sched::Instant;

use self::budget::{Allowance, Budget};
use self::flow::{Flow, Numbers, cost};
pub(super) use self::plan::{Lane, Plan};
use super::SessionStats;
use super::piece::{Piece, STALE_TIME, Treatment};

/// Bounds the memory that a peer's applications can take.
const MAX_FLOWS: usize = 8192;
/// What all flows may queue: 100 ms of 330 Mbit/s.
const MAX_BACKLOG: usize = 4 << 20;
/// The share of its path that thin datagrams may take ahead of others, and their copies of theirs.
const THIN_SHARE: f64 = 0.25;
const COPY_SHARE: f64 = 0.2;
/// A flow's turn, in bytes.
const QUANTUM: isize = 1500;
/// A search looks at so many flows, which are others each time since they take turns.
const SAMPLE: usize = 16;
/// What a sender that waits for room may queue: a third of the shortest queue that draws drops.
const WRITER_QUEUE: Duration = Duration::from_millis(5);
const FLOW_LIFETIME: Duration = Duration::from_secs(10);
/// A new flow's datagram, such as a DNS query, stays fresh this long: time for a backup to take over,
/// and no longer than its sender would wait to ask again (RFC 6298 2.1).
const QUERY_TIME: Duration = Duration::from_secs(1);
const SWEEP_INTERVAL: Duration = Duration::from_millis(200);
/// A lane that lags by more than this leaves repairs to faster ones.
const REPAIR_LAG: Duration = Duration::from_millis(3);

pub(super) struct Outbound {
    pub plan: Plan,
    /// Whether something like a call has sent since the last poll.
    pub has_call: bool,
    flows: BTreeMap<u32, Flow>,
    /// The flows that have a backlog, in turn.
    turns: VecDeque<u32>,
    backlog: usize,
    thin: VecDeque<Piece>,
    repairs: VecDeque<Piece>,
    numbers: Numbers,
    thin_budget: Budget,
    copy_budget: Budget,
    allowance: Option<Allowance>,
    swept_at: Instant,
    stats: SessionStats,
}

impl Outbound {
    pub fn new(duplicates: Option<f64>) -> Self {
        Self {
            plan: Plan::default(),
            has_call: false,
            flows: BTreeMap::new(),
            turns: VecDeque::new(),
            backlog: 0,
            thin: VecDeque::new(),
            repairs: VecDeque::new(),
            numbers: Numbers::default(),
            thin_budget: Budget::new(THIN_SHARE),
            copy_budget: Budget::new(COPY_SHARE),
            allowance: duplicates.map(Allowance::new),
            swept_at: Instant::ZERO,
            stats: SessionStats::default(),
        }
    }

    pub fn push(&mut self, now: Instant, id: u32, bytes: Bytes) {
        self.stats.sent += 1;
        if self.flows.len() >= MAX_FLOWS && !self.flows.contains_key(&id) {
            self.forget_flows();
        }
        let (flow, cost) = (self.flows.entry(id).or_default(), cost(&bytes));
        self.allowance.iter_mut().for_each(|limit| limit.earn(cost));
        let (is_thin, is_new) = (flow.on_datagram(now, &bytes), flow.is_new());
        let affords = |budget: &mut Budget, path: Option<(usize, u64)>| {
            path.is_some_and(|(_, capacity)| budget.take(now, capacity, cost, is_new))
        };
        if is_thin && affords(&mut self.thin_budget, self.plan.first) {
            self.has_call |= flow.is_like_a_call();
            let is_copied = affords(&mut self.copy_budget, self.plan.second)
                && self.allowance.as_mut().is_none_or(|limit| limit.take(cost));
            let lifetime = if is_new { QUERY_TIME } else { STALE_TIME };
            return self.thin.push_back(Piece {
                label: flow.label_thin(id, &bytes, &mut self.numbers, &self.plan),
                bytes,
                treatment: match is_copied {
                    true => Treatment::Copied,
                    false => Treatment::Thin,
                },
                expires_at: now + lifetime.max(self.plan.patience),
            });
        }
        flow.push(now, bytes);
        self.backlog += cost;
        if !std::mem::replace(&mut flow.is_listed, true) {
            self.turns.push_back(id);
        }
        if self.backlog > MAX_BACKLOG || self.turns.len() > MAX_FLOWS / 2 {
            self.make_room(id);
        }
    }

    /// Whether the flow's queue is shorter than the farthest lane needs, plus [`WRITER_QUEUE`].
    pub fn has_room(&self, id: u32) -> bool {
        let ahead = self.plan.lanes.last().map_or(0, |lane| lane.overtaken_by);
        let capacity = self.plan.first.map_or(0, |(_, capacity)| capacity);
        let limit = ahead as usize + (capacity as f64 * WRITER_QUEUE.as_secs_f64()) as usize;
        let backlog = self.flows.get(&id).map_or(0, |flow| flow.backlog);
        backlog <= limit.clamp(2 * QUANTUM as usize, MAX_BACKLOG / 2)
    }

    /// Halves the table at least: no more than half of it has a backlog.
    fn forget_flows(&mut self) {
        self.flows
            .retain(|_, flow| flow.is_listed || !flow.is_new());
        if self.flows.len() > MAX_FLOWS * 3 / 4 {
            self.flows.retain(|_, flow| flow.is_listed);
        }
    }

    /// Drops from the fattest flow, and refuses `newest` if too many flows wait.
    fn make_room(&mut self, newest: u32) {
        while self.backlog > MAX_BACKLOG {
            let sample = self.turns.iter().take(SAMPLE).chain([&newest]);
            let fattest = sample.max_by_key(|id| self.flows[id].backlog).copied();
            if !(self.drop_one(fattest.unwrap_or(newest)) || self.drop_one(newest)) {
                break;
            }
        }
        if self.turns.len() > MAX_FLOWS / 2 {
            self.drop_one(newest);
            self.turns.pop_back();
            self.flows.remove(&newest);
        }
    }

    fn drop_one(&mut self, id: u32) -> bool {
        let dropped = self.change(id, Flow::drop_one);
        self.stats.dropped += u64::from(dropped);
        dropped
    }

    /// Changes a flow's queue, and the sum of all with it.
    fn change<T: Default>(&mut self, id: u32, change: impl FnOnce(&mut Flow) -> T) -> T {
        let Some(flow) = self.flows.get_mut(&id) else {
            return T::default();
        };
        self.backlog -= flow.backlog;
        let result = change(flow);
        self.backlog += flow.backlog;
        result
    }

    /// Takes back what was lost, to send it again if there is time.
    pub fn repair(&mut self, now: Instant, lost: &mut Vec<Piece>) {
        for piece in lost.drain(..).filter(|piece| now <= piece.expires_at) {
            match piece.treatment {
                Treatment::Copied => continue,
                Treatment::Thin => self.thin.push_back(piece),
                Treatment::Fat => self.repairs.push_back(piece),
            }
            self.stats.resent += 1;
        }
    }

    /// The next thin datagram, the slot to send it on, and the slot for its copy.
    pub fn pop_thin(&mut self) -> Option<(Piece, usize, Option<usize>)> {
        let (first, _) = self.plan.first?;
        let mut piece = self.thin.pop_front()?;
        let second = self
            .plan
            .second
            .filter(|_| piece.treatment == Treatment::Copied);
        match second {
            Some(_) => self.stats.copies += 1,
            None => piece.treatment = Treatment::Thin,
        }
        Some((piece, first, second.map(|(slot, _)| slot)))
    }

    fn waiting(&self) -> impl Iterator<Item = &Flow> {
        self.turns.iter().take(SAMPLE).map(|id| &self.flows[id])
    }

    /// How many senders the session counts as beside TCP flows.
    pub fn fat_flows(&self) -> usize {
        self.waiting().filter(|flow| flow.is_fat()).count()
    }

    pub fn has_fat_for(&self, now: Instant, lane: &Lane) -> bool {
        let fits = |flow: &Flow| flow.index_for(now, lane, self.turns.len()).is_some();
        (lane.lag <= REPAIR_LAG && !self.repairs.is_empty()) || self.waiting().any(fits)
    }

    pub fn pop_fat(&mut self, now: Instant, lane: &Lane) -> Option<Piece> {
        while lane.lag <= REPAIR_LAG
            && let Some(piece) = self.repairs.pop_front()
        {
            if now <= piece.expires_at {
                return Some(piece);
            }
        }
        let mut passed = 0;
        while passed < self.turns.len().min(SAMPLE) {
            let (id, flows) = (self.turns[0], self.turns.len());
            let flow = self.flows.get_mut(&id)?;
            if flow.deficit <= 0 {
                flow.deficit += QUANTUM;
                self.turns.rotate_left(1);
                continue;
            }
            self.backlog -= flow.backlog;
            self.stats.dropped += flow.shed(now, &self.plan);
            let index = flow.index_for(now, lane, flows);
            let taken = index.and_then(|index| flow.take(id, index, &mut self.numbers, &self.plan));
            self.backlog += flow.backlog;
            if flow.backlog == 0 {
                flow.is_listed = false;
                self.turns.pop_front();
            } else if taken.is_none() {
                passed += 1;
                self.turns.rotate_left(1);
            }
            if let Some((label, bytes)) = taken {
                flow.deficit -= cost(&bytes) as isize;
                return Some(Piece {
                    label,
                    bytes,
                    treatment: Treatment::Fat,
                    expires_at: now + STALE_TIME.max(label.patience + lane.lag),
                });
            }
        }
        None
    }

    /// When to poll again, given the time of the last poll.
    pub fn deadline(&self, polled_at: Instant) -> Option<Instant> {
        let lanes = self.plan.lanes.iter().skip(1);
        let overdue =
            lanes.flat_map(|lane| self.waiting().filter_map(|flow| flow.overdue_at(lane)));
        let pause = match self.backlog + self.thin.len() + self.repairs.len() {
            0 => FLOW_LIFETIME,
            _ => SWEEP_INTERVAL,
        };
        let sweep = (!self.flows.is_empty()).then(|| self.swept_at + pause);
        overdue.filter(|&at| at > polled_at).chain(sweep).min()
    }

    /// Drops what has gone stale without any path asking for it, and forgets idle flows.
    pub fn on_timer(&mut self, now: Instant) {
        if now.since(self.swept_at) < SWEEP_INTERVAL {
            return;
        }
        self.swept_at = now;
        self.thin.retain(|piece| now <= piece.expires_at);
        self.repairs.retain(|piece| now <= piece.expires_at);
        self.backlog = 0;
        self.flows.retain(|_, flow| {
            self.stats.dropped += flow.shed(now, &self.plan);
            self.backlog += flow.backlog;
            flow.is_listed = flow.backlog > 0;
            flow.is_listed || now.since(flow.last_at) < FLOW_LIFETIME
        });
        let is_listed = |id: &u32| self.flows.get(id).is_some_and(|flow| flow.is_listed);
        self.turns.retain(is_listed);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn floods_of_flows_and_of_bytes_stay_within_the_limits() {
        for (flows, size) in [(u32::MAX, 0), (u32::MAX, 60_000), (3, 1200), (20_000, 1200)] {
            let mut outbound = Outbound::new(None);
            let bytes = Bytes::from(vec![0; size]);
            for index in 0..100_000 {
                outbound.push(Instant::ZERO, index % flows, bytes.clone());
                assert!(outbound.flows.len() <= MAX_FLOWS && outbound.backlog <= MAX_BACKLOG);
            }
            outbound.on_timer(Instant::ZERO + FLOW_LIFETIME);
            assert_eq!((outbound.flows.len(), outbound.backlog), (0, 0));
            assert_eq!(outbound.stats.dropped, 100_000);
        }
    }
}
