//! Duplicates, within a budget. They insure the end of a burst against loss and delay.

use std::ops::Range;
use std::time::Duration;

use super::Outlook;
use super::budget::CopyBudget;
use super::exposure::{Exposure, Tail};
use super::history::{History, seconds};
use crate::model::TRAIN_SEGMENTS;
use crate::{Backlog, Flight, Instant, MAX_PATHS, PathId, View};

/// A rate measured longer ago than this many seconds is worth measuring again.
const RATE_LIFETIME: f64 = 2.0;
/// Below this round trip a repair is quick, and a second packet costs more than it saves.
const SHORT_RTT: f64 = 0.002;
/// One plan queues at most this many copies.
const MAX_STEPS: usize = 16;
/// Copies are queued about this many seconds' worth at a time, and then the offers are compared again.
const STEP: f64 = 0.001;
/// ACKs that come closer together than this change too little to plan again for each.
const PLAN_INTERVAL: Duration = Duration::from_micros(250);
/// A burst that is less likely than this to lose a segment is not insured against loss.
const NEGLIGIBLE_RISK: f64 = 0.01;
/// A copy must save this share of a round trip.
const MIN_GAIN: f64 = 0.15;
/// The chance that a path has just died. This and the next are weights set by hand, not measured;
/// `mpstack-lab sweep --ablate` shows what the copies gain with them.
const OUTAGE_CHANCE: f64 = 0.002;
/// The chance that a path is as late as it has lately been at its worst.
const BAD_LUCK_CHANCE: f64 = 0.02;

#[derive(Clone, Debug, Default)]
pub(super) struct Copies {
    pub budget: CopyBudget,
    exposure: Exposure,
    /// One past the highest byte sent.
    sent_end: u64,
    /// Whether copies may be waiting in the backlog.
    has_queued: bool,
    next_plan: Instant,
}

impl Copies {
    /// Call before each plan.
    #[inline]
    pub fn observe(&mut self, view: &View<'_>, backlog: &mut Backlog) {
        if view.acked >= self.sent_end {
            self.budget.end_burst();
            self.exposure.clear();
        }
        // New data goes first.
        if backlog.unsent() > 0 && std::mem::take(&mut self.has_queued) {
            view.paths
                .iter()
                .for_each(|path| backlog.untag_path(path.id));
        }
    }

    /// Whether anything has been sent since the last plan, or enough time has passed.
    #[inline]
    pub fn is_due(&self, now: Instant) -> bool {
        now >= self.next_plan
    }

    #[inline]
    pub fn on_sent(&mut self, flight: &Flight) {
        self.next_plan = Instant::ZERO;
        let bytes = flight.range.end - flight.range.start;
        if flight.is_repeat {
            self.budget.spend(bytes);
            self.exposure.on_copy(flight);
        } else {
            self.budget.earn(bytes);
            self.exposure.on_sent(flight);
            self.sent_end = self.sent_end.max(flight.range.end);
        }
    }

    /// A retransmission is the new end of its burst, and may be lost like any other.
    pub fn on_resent(&mut self, flight: &Flight) {
        self.next_plan = Instant::ZERO;
        self.exposure.on_sent(flight);
    }

    pub fn forget(&mut self, path: PathId) {
        self.exposure.forget(path);
    }

    /// Call when everything written has been sent. Without `histories` no path is probed.
    pub fn plan(
        &mut self,
        view: &View<'_>,
        backlog: &mut Backlog,
        outlooks: &[Outlook],
        histories: Option<&mut [History; MAX_PATHS]>,
    ) {
        self.next_plan = view.now + PLAN_INTERVAL;
        if self.budget.available() == 0 || outlooks.iter().all(|outlook| outlook.rtt < SHORT_RTT) {
            return;
        }
        let mut plan = CopyPlan::new(view, outlooks, &self.budget, backlog);
        self.has_queued = true;
        if let Some(histories) = histories {
            plan.probe(histories);
        }
        for _ in 0..MAX_STEPS {
            let Some(offer) = plan.best_offer(&self.exposure) else {
                break;
            };
            let Some(bytes) = plan.affordable(&offer) else {
                break;
            };
            plan.queue(offer.helper, self.exposure.cover(&offer.tail, bytes));
        }
    }
}

/// A path as a carrier of further copies.
#[derive(Clone, Copy, Default)]
struct Helper {
    /// When another segment would have arrived.
    next: f64,
    room: u64,
}

/// One way to insure a tail.
struct Offer {
    tail: Tail,
    helper: usize,
    /// The time that it saves, weighted by how likely it is needed.
    worth: f64,
}

/// Paths are named by their place in the view.
struct CopyPlan<'a> {
    view: &'a View<'a>,
    outlooks: &'a [Outlook],
    helpers: [Helper; MAX_PATHS],
    available: u64,
    burst: u64,
    backlog: &'a mut Backlog,
}

impl<'a> CopyPlan<'a> {
    fn new(
        view: &'a View<'a>,
        outlooks: &'a [Outlook],
        budget: &CopyBudget,
        backlog: &'a mut Backlog,
    ) -> Self {
        let mut plan = Self {
            view,
            outlooks,
            helpers: [Helper::default(); MAX_PATHS],
            available: budget.available(),
            burst: budget.burst(),
            backlog,
        };
        for (index, (path, outlook)) in view.paths.iter().zip(outlooks).enumerate() {
            plan.helpers[index] = Helper {
                next: outlook.next,
                room: if path.metered { 0 } else { path.sendable() },
            };
            plan.account(index, plan.backlog.duplicates_waiting(path.id));
        }
        plan
    }

    fn account(&mut self, index: usize, bytes: u64) {
        let helper = &mut self.helpers[index];
        helper.next += bytes as f64 / self.outlooks[index].rate;
        helper.room = helper.room.saturating_sub(bytes);
        self.available = self.available.saturating_sub(bytes);
    }

    fn queue(&mut self, index: usize, copy: Range<u64>) {
        self.account(index, copy.end - copy.start);
        self.backlog.duplicate(self.view.paths[index].id, copy);
    }

    fn with_room(&self) -> impl Iterator<Item = usize> {
        (0..self.outlooks.len()).filter(|&index| self.helpers[index].room > 0)
    }

    /// Spends a train of copies on a path that could have helped, if its rate is out of date.
    fn probe(&mut self, histories: &mut [History; MAX_PATHS]) {
        let view = self.view;
        let drained = self.outlooks.iter().map(|outlook| outlook.drained);
        let finish = drained.fold(0.0, f64::max);
        let unmeasured = self.with_room().find(|&index| {
            let path = &view.paths[index];
            let measured_at = histories[path.id.index()].measured_at;
            measured_at.is_none_or(|at| seconds(view.now, at) > RATE_LIFETIME)
                && path.min_rtt.as_secs_f64() / 2.0 < finish
                && self.outlooks[index].drained < finish
        });
        let Some(index) = unmeasured else { return };
        let path = &view.paths[index];
        let train = (TRAIN_SEGMENTS * path.segment()).saturating_sub(path.in_flight);
        let room = self.available.min(self.helpers[index].room);
        if train <= room.min(view.written - view.acked) {
            histories[path.id.index()].measured_at = Some(view.now);
            self.queue(index, view.written - train..view.written);
        }
    }

    fn best_offer(&self, exposure: &Exposure) -> Option<Offer> {
        if self.available == 0 {
            return None;
        }
        let mut tails = [const { None }; MAX_PATHS];
        let mut finish = 0.0_f64;
        for ((path, outlook), slot) in self.view.paths.iter().zip(self.outlooks).zip(&mut tails) {
            *slot = exposure.tail(path, self.view.acked).map(|tail| {
                let arrival = outlook.drained - tail.followed_by as f64 / outlook.rate;
                finish = finish.max(arrival);
                (tail, arrival)
            });
        }
        let offers = tails.into_iter().enumerate().filter_map(|(holder, tail)| {
            let (tail, arrival) = tail?;
            self.offer(holder, tail, arrival, finish)
        });
        offers.max_by(|a, b| a.worth.total_cmp(&b.worth))
    }

    /// The best copy of a tail that is due at `arrival`, in a burst that is due at `finish`.
    fn offer(&self, holder: usize, tail: Tail, arrival: f64, finish: f64) -> Option<Offer> {
        let (path, outlook) = (&self.view.paths[holder], &self.outlooks[holder]);
        let is_last = tail.followed_by == 0 && self.backlog.duplicates_waiting(path.id) == 0;
        // No later segment reveals the loss of the last one, so its repair takes three round trips.
        let repaired = arrival + outlook.rtt * if is_last { 3.0 } else { 1.1 };
        let is_request = self.burst <= 2 * path.segment();
        let segments = (self.burst / path.segment()).max(4) as f64;
        let loss = match path.loss_rate * segments > NEGLIGIBLE_RISK {
            true => path.loss_rate,
            false => 0.0,
        };
        let outage = if is_request { OUTAGE_CHANCE } else { 0.0 };
        let gain = |late: f64, early: f64| (late - early - MIN_GAIN * outlook.rtt).max(0.0);
        let saved = |helper: usize, late| gain(late, self.helpers[helper].next.max(finish));
        let worth_elsewhere = |helper: usize| {
            let sooner = match arrival >= finish {
                true => gain(arrival, self.helpers[helper].next),
                false => 0.0,
            };
            (loss + outage) * saved(helper, repaired)
                + BAD_LUCK_CHANCE * (sooner + saved(helper, arrival + outlook.bad_luck))
        };
        let others = self.with_room().filter(|&helper| helper != holder);
        let mut best = (holder, 0.0);
        for helper in others {
            let worth = worth_elsewhere(helper);
            if worth > best.1 {
                best = (helper, worth);
            }
        }
        // A copy on the same path helps only against loss: it shares a stall or an outage.
        let needs_other_path =
            outlook.bad_luck >= outlook.rtt / 4.0 || (is_request && best.1 > 0.0);
        let worth_here = loss * saved(holder, repaired);
        if !needs_other_path && self.helpers[holder].room > 0 && worth_here > best.1 {
            best = (holder, worth_here);
        }
        let (helper, worth) = best;
        (worth > 0.0).then_some(Offer {
            tail,
            helper,
            worth,
        })
    }

    /// How much of the tail to copy in one step: whole segments, unless that is all of it.
    fn affordable(&self, offer: &Offer) -> Option<u64> {
        let mss = self.view.paths[offer.helper].segment();
        let step = (self.outlooks[offer.helper].rate * STEP) as u64;
        let limit = (step.min(self.available / 4).max(mss))
            .min(self.helpers[offer.helper].room)
            .min(self.available);
        let length = offer.tail.range.end - offer.tail.range.start;
        let bytes = match length <= limit {
            true => length,
            false => limit - limit % mss,
        };
        (bytes > 0).then_some(bytes)
    }
}
