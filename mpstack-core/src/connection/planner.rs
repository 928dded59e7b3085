//! Asking the scheduler for tags, and choosing the next bytes for a subflow.
//!
//! The scheduler only advises. Windows are enforced here, reinjections go first, and a scheduler that
//! waits when nothing could end the wait is overruled.

use std::ops::Range;

use mpstack_sched::{Ack, Backlog, Flight, Instant, PathId, Paths, View};

use super::mode::Mode;
use super::outbound::Outbound;
use super::rate_probe::{MIN_COPY, RateProbe};
use super::reinjection;
use super::send_buffer::SendBuffer;
use crate::ConnectionConfig;
use crate::common::Common;
use crate::congestion::Class;
use crate::guarded::Guarded;
use crate::memory::{Loan, Memory};
use crate::subflow::{Subflow, SubflowId, Subflows};

pub(crate) struct Planner {
    scheduler: Guarded,
    /// Something changed since the scheduler last ran.
    pub is_stale: bool,
    /// See [`View::guess_sizes`].
    pub guess_sizes: bool,
    /// Something was sent since it last ran, so it may have more to tag.
    pulled_since_run: bool,
    wake_at: Option<Instant>,
    overruled: bool,
    /// Whether only backup subflows work.
    uses_backups: bool,
    /// Where the search for a subflow with something to send begins, so that all get their turn.
    turn: usize,
    /// Once the application has asked for its bandwidth.
    rate_probe: Option<Box<RateProbe>>,
}

/// The parts of a connection that decide what it can send.
pub(super) struct Sending<'a> {
    pub config: &'a ConnectionConfig,
    pub mode: &'a Mode,
    pub loan: &'a Loan,
    pub subflows: &'a mut Subflows,
    pub outbound: &'a mut Outbound,
}

impl Sending<'_> {
    fn send_buffer<'a>(&'a self, memory: &'a Memory) -> SendBuffer<'a> {
        SendBuffer {
            config: self.config,
            subflows: self.subflows,
            outbound: self.outbound,
            loan: self.loan,
            memory,
        }
    }
}

/// Stream bytes for one subflow.
pub(super) struct Assignment {
    pub id: SubflowId,
    pub range: Range<u64>,
    pub is_repeat: bool,
}

impl Planner {
    pub(super) fn new(scheduler: Guarded) -> Self {
        Self {
            scheduler,
            is_stale: true,
            guess_sizes: false,
            pulled_since_run: false,
            wake_at: None,
            overruled: false,
            uses_backups: false,
            turn: 0,
            rate_probe: None,
        }
    }

    pub(super) fn on_ack(&mut self, ack: Option<Ack>, loss: Option<(PathId, Instant)>) {
        if let Some(ack) = ack {
            self.scheduler.call(|s| s.on_ack(&ack));
        }
        if let Some((path, now)) = loss {
            self.scheduler.call(|s| s.on_loss(path, now));
        }
        self.is_stale = true;
    }

    pub(super) fn on_sent(&mut self, flight: &Flight) {
        self.scheduler.call(|s| s.on_sent(flight));
        self.pulled_since_run = true;
    }

    pub(super) fn on_resent(&mut self, flight: &Flight) {
        self.scheduler.call(|s| s.on_resent(flight));
        self.is_stale = true;
    }

    pub(super) fn forget(&mut self, path: PathId, backlog: &mut Backlog) {
        backlog.untag_path(path);
        self.scheduler.call(|s| s.on_path_removed(path));
    }

    pub(super) fn has_panicked(&self) -> bool {
        self.scheduler.has_panicked()
    }

    /// The first unsent bytes leave on any subflow with room, whatever their tag.
    pub(super) fn overrule(&mut self) {
        self.overruled = true;
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.wake_at
    }

    pub(super) fn on_timer(&mut self, now: Instant) {
        self.is_stale |= self.wake_at.take_if(|at| *at <= now).is_some();
    }

    /// The application has asked for its bandwidth.
    pub(super) fn start_rate_probe(&mut self, now: Instant) {
        self.rate_probe.get_or_insert_default().on_question(now);
    }

    pub(super) fn replace_scheduler(&mut self, scheduler: Guarded, backlog: &mut Backlog) {
        backlog.untag_all();
        *self = Self {
            guess_sizes: self.guess_sizes,
            uses_backups: self.uses_backups,
            rate_probe: self.rate_probe.take(),
            ..Self::new(scheduler)
        };
    }

    /// Turns to the backups if no other subflow works, or if the group has found their paths silent.
    pub(super) fn choose_tier(&mut self, parts: &mut Sending<'_>) {
        let has_backup = (parts.subflows.working()).any(|s| s.is_backup() && !s.is_shunned);
        let is_out = |subflow: &Subflow| subflow.is_backup() || (has_backup && subflow.is_shunned);
        self.uses_backups = parts.subflows.working().all(is_out);
        for id in parts.subflows.ids() {
            if let Some(path) = parts.subflows[id]
                .slot
                .filter(|_| !self.is_usable(&parts.subflows[id]))
            {
                parts.outbound.backlog.untag_path(path);
            }
        }
    }

    /// The subflows that take new data now.
    pub(super) fn usable<'a>(
        &self,
        subflows: &'a Subflows,
    ) -> impl Iterator<Item = &'a Subflow> + Clone {
        subflows.iter().filter(|subflow| self.is_usable(subflow))
    }

    fn is_usable(&self, subflow: &Subflow) -> bool {
        subflow.is_working() && subflow.is_backup() == self.uses_backups
    }

    /// Takes in what other connections have found of the shared paths.
    fn review_shared_paths(&mut self, parts: &mut Sending<'_>, now: Instant) {
        let mut any_is_shunned = false;
        for subflow in parts.subflows.iter_mut() {
            subflow.is_shunned = subflow.tcb.sender.review_path(now);
            any_is_shunned |= subflow.is_shunned;
        }
        if any_is_shunned || self.uses_backups {
            self.choose_tier(parts);
        }
        self.spare_reserved_links(parts, now);
        let is_left = |id| self.is_usable(&parts.subflows[id]) && !parts.subflows[id].is_shunned;
        let has_choice = parts.subflows.ids().any(is_left);
        for subflow in parts
            .subflows
            .iter_mut()
            .filter(|subflow| subflow.is_shunned)
        {
            subflow.is_shunned = has_choice;
            if let Some(path) = subflow.slot.filter(|_| has_choice) {
                parts.outbound.backlog.untag_path(path);
            }
        }
    }

    /// Shuns the links that are kept for other traffic than this flow, unless only such links work.
    fn spare_reserved_links(&self, parts: &mut Sending<'_>, now: Instant) {
        parts.outbound.review_entitlement(now);
        let entitlement = &parts.outbound.entitlement;
        let may_use = |subflow: &Subflow| entitlement.covers(subflow.tcb.sender.share.reserve());
        if (self.usable(parts.subflows)).any(|subflow| !subflow.is_shunned && may_use(subflow)) {
            for subflow in parts.subflows.iter_mut() {
                subflow.is_shunned |= !may_use(subflow);
            }
        }
    }

    /// How much new data the subflow may send now, as one burst.
    fn budget(&self, parts: &mut Sending<'_>, now: Instant, id: SubflowId) -> u64 {
        // Until Linux has sent a DATA_ACK it drops whatever arrives out of order.
        let could_overtake = !parts.mode.saw_dss()
            && (parts.subflows.ids().take_while(|&other| other != id))
                .any(|older| self.is_usable(&parts.subflows[older]));
        if !self.is_usable(&parts.subflows[id]) || could_overtake || parts.subflows[id].is_shunned {
            return 0;
        }
        let class = class_of_assignments(parts.outbound);
        parts.subflows[id].tcb.sender.budget(now, class)
    }

    pub(super) fn next_assignment(
        &mut self,
        parts: &mut Sending<'_>,
        now: Instant,
        common: &Common,
    ) -> Option<Assignment> {
        (self.next_needed(parts, now, common)).or_else(|| self.next_rate_probe(parts, now))
    }

    fn next_needed(
        &mut self,
        parts: &mut Sending<'_>,
        now: Instant,
        common: &Common,
    ) -> Option<Assignment> {
        if parts.outbound.unacknowledged() == 0 {
            return None;
        }
        if self.is_stale {
            self.review_shared_paths(parts, now);
        }
        if let Some(reinjection) = self.next_reinjection(parts, now) {
            return Some(reinjection);
        }
        if !parts.mode.may_reorder() {
            self.is_stale = false;
            return self.next_in_order(parts, now);
        }
        if self.is_stale {
            self.run_scheduler(parts, now, common);
        }
        let (tagged, some_have_room) = self.next_tagged(parts, now);
        if tagged.is_some() || !some_have_room {
            return tagged;
        }
        if self.pulled_since_run {
            self.run_scheduler(parts, now, common);
            if let (Some(tagged), _) = self.next_tagged(parts, now) {
                return Some(tagged);
            }
        }
        let is_idle = |id: SubflowId| {
            !self.is_usable(&parts.subflows[id]) || parts.subflows[id].tcb.sender.is_idle()
        };
        let would_wait_for_ever = self.wake_at.is_none() && parts.subflows.ids().all(is_idle);
        if std::mem::take(&mut self.overruled) || would_wait_for_ever {
            return self.next_in_order(parts, now);
        }
        None
    }

    /// The usable subflow with the lowest RTT among those that may send now, and its budget.
    pub(super) fn quickest_with_room(
        &self,
        parts: &mut Sending<'_>,
        now: Instant,
    ) -> Option<(SubflowId, u64)> {
        let all = parts.subflows.ids();
        self.quickest_of(parts, now, all)
    }

    fn quickest_of(
        &self,
        parts: &mut Sending<'_>,
        now: Instant,
        ids: impl Iterator<Item = SubflowId>,
    ) -> Option<(SubflowId, u64)> {
        let budgets = ids.map(|id| (self.budget(parts, now, id), parts.subflows[id].srtt(), id));
        budgets
            .filter(|&(budget, ..)| budget > 0)
            .min_by_key(|&(_, rtt, _)| rtt)
            .map(|(budget, _, id)| (id, budget))
    }

    /// Copies that measure a path for which the scheduler has nothing.
    fn next_rate_probe(&mut self, parts: &mut Sending<'_>, now: Instant) -> Option<Assignment> {
        self.rate_probe.as_ref()?;
        let unacknowledged = parts.outbound.acked..parts.outbound.backlog.first_unsent();
        if unacknowledged.end - unacknowledged.start < MIN_COPY || !parts.mode.may_join() {
            return None;
        }
        let mut rate_probe = self.rate_probe.take()?;
        let chosen = rate_probe
            .choose(now, self.usable(parts.subflows))
            .map(Subflow::id);
        let assignment = chosen.and_then(|id| {
            let range = rate_probe.take(unacknowledged, self.budget(parts, now, id))?;
            Some(Assignment {
                id,
                range,
                is_repeat: true,
            })
        });
        self.rate_probe = Some(rate_probe);
        assignment
    }

    fn next_reinjection(&self, parts: &mut Sending<'_>, now: Instant) -> Option<Assignment> {
        let owed = parts
            .outbound
            .reinjections
            .first()
            .filter(|_| parts.mode.is_sound() && parts.mode.is_confirmed())?;
        let rescuers = reinjection::rescuers(self.usable(parts.subflows));
        let (id, budget) = self.quickest_of(parts, now, rescuers.into_iter())?;
        let range = owed.start..owed.end.min(owed.start + budget);
        parts.outbound.reinjections.remove(range.clone());
        Some(Assignment {
            id,
            range,
            is_repeat: true,
        })
    }

    fn next_in_order(&self, parts: &mut Sending<'_>, now: Instant) -> Option<Assignment> {
        if parts.outbound.backlog.unsent() == 0 {
            return None;
        }
        let (id, mut budget) = self.quickest_with_room(parts, now)?;
        // The keys ride on the first data, in place of a mapping that would cover more.
        if !parts.mode.is_plain()
            && !parts.mode.is_confirmed()
            && parts.outbound.backlog.sent_end() == 0
        {
            budget = budget.min(parts.subflows[id].tcb.sender.mss());
        }
        let window_end = if !parts.mode.is_plain() {
            parts.outbound.window_end
        } else {
            u64::MAX
        };
        let range = parts.outbound.backlog.pull_first(budget, window_end)?;
        Some(Assignment {
            id,
            range,
            is_repeat: false,
        })
    }

    /// Also says whether any subflow had room and no tag.
    fn next_tagged(&mut self, parts: &mut Sending<'_>, now: Instant) -> (Option<Assignment>, bool) {
        let ids = parts.subflows.ids();
        let count = ids.len();
        let first = self.turn.min(count);
        let mut some_have_room = false;
        for position in (first..count).chain(0..first) {
            let id = ids.as_slice()[position];
            let budget = self.budget(parts, now, id);
            let Some(path) = parts.subflows[id].slot.filter(|_| budget > 0) else {
                continue;
            };
            let outbound = &mut *parts.outbound;
            if let Some(pulled) =
                outbound
                    .backlog
                    .pull(path, budget, outbound.acked, outbound.window_end)
            {
                self.turn = position + 1;
                return (
                    Some(Assignment {
                        id,
                        range: pulled.range,
                        is_repeat: pulled.duplicate,
                    }),
                    true,
                );
            }
            some_have_room = true;
        }
        (None, some_have_room)
    }

    fn run_scheduler(&mut self, parts: &mut Sending<'_>, now: Instant, common: &Common) {
        (self.is_stale, self.pulled_since_run) = (false, false);
        let mut paths = Paths::new();
        let class = parts.outbound.class();
        let is_offered = |subflow: &&Subflow| subflow.is_working() && !subflow.is_shunned;
        for subflow in parts.subflows.iter().filter(is_offered) {
            let Some(mut path) = subflow.describe(class) else {
                continue;
            };
            path.local_queue = common.paths.addresses.local_queue(subflow.path().local);
            paths.push(path);
        }
        if paths.as_slice().is_empty() {
            return;
        }
        let mut view = View::new(now, &paths);
        view.acked = parts.outbound.acked;
        view.written = parts.outbound.queue.end();
        view.window_end = parts.outbound.window_end;
        view.buffer_end = view
            .written
            .max(view.acked + parts.send_buffer(&common.memory).size());
        view.objects = parts.outbound.objects.pending();
        view.guess_sizes = self.guess_sizes;
        let holders = parts
            .subflows
            .iter()
            .filter_map(|subflow| subflow.flight_holding(view.acked));
        view.oldest = holders.min_by_key(|flight| flight.sent_at);
        self.scheduler
            .call(|s| s.schedule(&view, &mut parts.outbound.backlog));

        let requests = parts.outbound.backlog.take_requests();
        self.wake_at = requests.wake_at.filter(|&at| at > now);
        for subflow in parts.subflows.iter_mut() {
            let path = subflow.slot.and_then(|id| view.path(id));
            // With one path there is nowhere to turn, and a backup waits for a real timeout.
            subflow.liveness.patience = path
                .filter(|_| view.paths.len() > 1)
                .and_then(|path| self.scheduler.call(|s| s.silence_limit(path))?);
            let Some(path) = path else { continue };
            if requests.penalised(path.id) {
                subflow.tcb.sender.penalise(now);
            }
            if requests.rtt_reset(path.id) {
                subflow.tcb.sender.reset_rtt();
            }
        }
    }
}

/// With nothing left but copies, a connection takes only what the others leave.
fn class_of_assignments(outbound: &Outbound) -> Class {
    let only_copies = outbound.unsent() == 0 && outbound.reinjections.is_empty();
    match outbound.class() {
        Class::Fresh | Class::Bulk if only_copies => Class::Spare,
        class => class,
    }
}
