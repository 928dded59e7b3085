//! Asking the scheduler for tags, and choosing the next bytes for a subflow.
//!
//! The scheduler only advises. Windows are enforced here, reinjections go first, and a scheduler that
//! waits when nothing could end the wait is overruled.

use std::ops::Range;

use mpstack_sched::{
    Ack, Backlog, Flight, Instant, PathId, Paths, Scheduler, SchedulerFactory, View,
};

use super::Connection;
use super::guard::Guarded;
use super::sounding::MIN_COPY;
use crate::congestion::Class;
use crate::host::Host;
use crate::subflow::{Subflow, SubflowId};

pub(crate) struct Planning {
    scheduler: Guarded,
    /// Something changed since the scheduler last ran.
    pub is_stale: bool,
    /// Something was sent since it last ran, so it may have more to tag.
    pulled_since_run: bool,
    pub(super) wake_at: Option<Instant>,
    overruled: bool,
    /// Whether only backup subflows work.
    uses_backups: bool,
    /// Where the search for a subflow with something to send begins, so that all get their turn.
    turn: usize,
}

/// Stream bytes for one subflow.
pub(super) struct Assignment {
    pub id: SubflowId,
    pub range: Range<u64>,
    pub is_repeat: bool,
}

impl Planning {
    pub(super) fn new(scheduler: Guarded) -> Self {
        Self {
            scheduler,
            is_stale: true,
            pulled_since_run: false,
            wake_at: None,
            overruled: false,
            uses_backups: false,
            turn: 0,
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
}

impl Connection {
    pub fn set_scheduler(&mut self, scheduler: Box<dyn Scheduler>) {
        self.replace_scheduler(Guarded::new(scheduler));
    }

    pub fn build_scheduler(&mut self, factory: &SchedulerFactory) {
        self.replace_scheduler(Guarded::build(factory));
    }

    fn replace_scheduler(&mut self, scheduler: Guarded) {
        self.outbound.backlog.untag_all();
        self.planning = Planning {
            uses_backups: self.planning.uses_backups,
            ..Planning::new(scheduler)
        };
    }

    /// Call after a subflow came, went, fell silent, recovered or changed priority.
    pub(super) fn on_paths_changed(&mut self, now: Instant) {
        self.planning.is_stale = true;
        self.choose_tier();
        self.manager.review_by(now);
        if self.subflows.any_works() {
            self.give_up = None;
        } else if self.give_up.is_none() {
            self.give_up = Some(self.patience_without_paths(now));
        }
    }

    /// Turns to the backups if no other subflow works, or if the group has found their paths silent.
    fn choose_tier(&mut self) {
        let has_backup = (self.subflows.working()).any(|s| s.is_backup() && !s.is_shunned);
        let is_out = |subflow: &Subflow| subflow.is_backup() || (has_backup && subflow.is_shunned);
        self.planning.uses_backups = self.subflows.working().all(is_out);
        for id in self.subflows.ids() {
            if let Some(path) = self.subflows[id].slot.filter(|_| !self.is_usable(id)) {
                self.outbound.backlog.untag_path(path);
            }
        }
    }

    /// The subflows that take new data now.
    pub(super) fn usable(&self) -> impl Iterator<Item = &Subflow> {
        (self.subflows.iter()).filter(|subflow| self.is_usable(subflow.id()))
    }

    fn is_usable(&self, id: SubflowId) -> bool {
        let subflow = &self.subflows[id];
        subflow.is_working() && subflow.is_backup() == self.planning.uses_backups
    }

    /// Takes in what other connections have found of the shared paths.
    fn review_shared_paths(&mut self, now: Instant) {
        let mut any_is_shunned = false;
        for subflow in self.subflows.iter_mut() {
            subflow.is_shunned = subflow.tcb.sender.review_path(now);
            any_is_shunned |= subflow.is_shunned;
        }
        if any_is_shunned || self.planning.uses_backups {
            self.choose_tier();
        }
        let is_left = |id| self.is_usable(id) && !self.subflows[id].is_shunned;
        let has_choice = self.subflows.ids().any(is_left);
        for subflow in self
            .subflows
            .iter_mut()
            .filter(|subflow| subflow.is_shunned)
        {
            subflow.is_shunned = has_choice;
            if let Some(path) = subflow.slot.filter(|_| has_choice) {
                self.outbound.backlog.untag_path(path);
            }
        }
    }

    /// With nothing left but copies, it takes only what the other connections leave.
    fn class_of_assignments(&self) -> Class {
        let outbound = &self.outbound;
        let only_copies = outbound.unsent() == 0 && outbound.reinjections.is_empty();
        match self.class() {
            Class::Fresh | Class::Bulk if only_copies => Class::Spare,
            class => class,
        }
    }

    /// How much new data the subflow may send now, as one burst.
    fn budget(&mut self, now: Instant, id: SubflowId) -> u64 {
        // Until Linux has sent a DATA_ACK it drops whatever arrives out of order.
        let could_overtake = !self.mode.saw_dss()
            && (self.subflows.ids().take_while(|&other| other != id))
                .any(|older| self.is_usable(older));
        if !self.is_usable(id) || could_overtake || self.subflows[id].is_shunned {
            return 0;
        }
        let class = self.class_of_assignments();
        self.subflows[id].tcb.sender.budget(now, class)
    }

    pub(super) fn next_assignment(&mut self, now: Instant, host: &Host) -> Option<Assignment> {
        if self.outbound.unacknowledged() == 0 {
            return None;
        }
        if self.planning.is_stale {
            self.review_shared_paths(now);
        }
        if let Some(reinjection) = self.next_reinjection(now) {
            return Some(reinjection);
        }
        if !self.mode.may_reorder() {
            self.planning.is_stale = false;
            return self.next_in_order(now);
        }
        if self.planning.is_stale {
            self.run_scheduler(now, host);
        }
        let (tagged, some_have_room) = self.next_tagged(now);
        if tagged.is_some() || !some_have_room {
            return tagged;
        }
        if self.planning.pulled_since_run {
            self.run_scheduler(now, host);
            if let (Some(tagged), _) = self.next_tagged(now) {
                return Some(tagged);
            }
        }
        let is_idle = |id: SubflowId| !self.is_usable(id) || self.subflows[id].tcb.sender.is_idle();
        let would_wait_for_ever =
            self.planning.wake_at.is_none() && self.subflows.ids().all(is_idle);
        if std::mem::take(&mut self.planning.overruled) || would_wait_for_ever {
            return self.next_in_order(now);
        }
        None
    }

    /// The usable subflow with the lowest RTT among those that may send now, and its budget.
    pub(super) fn quickest_with_room(&mut self, now: Instant) -> Option<(SubflowId, u64)> {
        self.quickest_of(now, self.subflows.ids())
    }

    fn quickest_of(
        &mut self,
        now: Instant,
        ids: impl Iterator<Item = SubflowId>,
    ) -> Option<(SubflowId, u64)> {
        let budgets = ids.map(|id| (self.budget(now, id), self.subflows[id].srtt(), id));
        budgets
            .filter(|&(budget, ..)| budget > 0)
            .min_by_key(|&(_, rtt, _)| rtt)
            .map(|(budget, _, id)| (id, budget))
    }

    /// Copies that measure a path for which the scheduler has nothing.
    pub(super) fn next_sounding(&mut self, now: Instant) -> Option<Assignment> {
        self.sounding.as_ref()?;
        let unacknowledged = self.outbound.acked..self.outbound.backlog.first_unsent();
        if unacknowledged.end - unacknowledged.start < MIN_COPY || !self.mode.may_join() {
            return None;
        }
        let mut sounding = self.sounding.take()?;
        let chosen = sounding.choose(now, self.usable()).map(Subflow::id);
        let assignment = chosen.and_then(|id| {
            let range = sounding.take(unacknowledged, self.budget(now, id))?;
            Some(Assignment {
                id,
                range,
                is_repeat: true,
            })
        });
        self.sounding = Some(sounding);
        assignment
    }

    fn next_reinjection(&mut self, now: Instant) -> Option<Assignment> {
        let owed = self
            .outbound
            .reinjections
            .first()
            .filter(|_| self.mode.is_sound() && self.mode.is_confirmed())?;
        let (id, budget) = self.quickest_of(now, self.rescuers().into_iter())?;
        let range = owed.start..owed.end.min(owed.start + budget);
        self.outbound.reinjections.remove(range.clone());
        Some(Assignment {
            id,
            range,
            is_repeat: true,
        })
    }

    fn next_in_order(&mut self, now: Instant) -> Option<Assignment> {
        if self.outbound.backlog.unsent() == 0 {
            return None;
        }
        let (id, mut budget) = self.quickest_with_room(now)?;
        // The keys ride on the first data, in place of a mapping that would cover more.
        if self.is_multipath() && !self.mode.is_confirmed() && self.outbound.backlog.sent_end() == 0
        {
            budget = budget.min(self.subflows[id].tcb.sender.mss());
        }
        let window_end = if self.is_multipath() {
            self.outbound.window_end
        } else {
            u64::MAX
        };
        let range = self.outbound.backlog.pull_first(budget, window_end)?;
        Some(Assignment {
            id,
            range,
            is_repeat: false,
        })
    }

    /// Also says whether any subflow had room and no tag.
    fn next_tagged(&mut self, now: Instant) -> (Option<Assignment>, bool) {
        let ids = self.subflows.ids();
        let count = ids.len();
        let first = self.planning.turn.min(count);
        let mut some_have_room = false;
        for position in (first..count).chain(0..first) {
            let id = ids.as_slice()[position];
            let budget = self.budget(now, id);
            let Some(path) = self.subflows[id].slot.filter(|_| budget > 0) else {
                continue;
            };
            let outbound = &mut self.outbound;
            if let Some(pulled) =
                outbound
                    .backlog
                    .pull(path, budget, outbound.acked, outbound.window_end)
            {
                self.planning.turn = position + 1;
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

    fn run_scheduler(&mut self, now: Instant, host: &Host) {
        (self.planning.is_stale, self.planning.pulled_since_run) = (false, false);
        let mut paths = Paths::new();
        let class = self.class();
        let is_offered = |subflow: &&Subflow| subflow.is_working() && !subflow.is_shunned;
        for subflow in self.subflows.iter().filter(is_offered) {
            let Some(mut path) = subflow.describe(class) else {
                continue;
            };
            path.local_queue = host.paths.addresses.local_queue(subflow.path().local);
            paths.push(path);
        }
        if paths.as_slice().is_empty() {
            return;
        }
        let mut view = View::new(now, &paths);
        view.acked = self.outbound.acked;
        view.written = self.outbound.queue.end();
        view.window_end = self.outbound.window_end;
        view.buffer_end = view.written.max(view.acked + self.send_buffer(host));
        view.objects = self.outbound.objects.pending();
        let holders = self
            .subflows
            .iter()
            .filter_map(|subflow| subflow.flight_holding(view.acked));
        view.oldest = holders.min_by_key(|flight| flight.sent_at);
        self.planning
            .scheduler
            .call(|s| s.schedule(&view, &mut self.outbound.backlog));

        let requests = self.outbound.backlog.take_requests();
        self.planning.wake_at = requests.wake_at.filter(|&at| at > now);
        for subflow in self.subflows.iter_mut() {
            let path = subflow.slot.and_then(|id| view.path(id));
            // With one path there is nowhere to turn, and a backup waits for a real timeout.
            subflow.liveness.patience = path
                .filter(|_| view.paths.len() > 1)
                .and_then(|path| self.planning.scheduler.call(|s| s.silence_limit(path))?);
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
