//! One sender's place on a shared path: what it has in flight there, and whether it is its turn.

use std::sync::MutexGuard;
use std::time::Duration;

use mpstack_sched::{Instant, Path};

use super::shared_path::{PathHandle, Rates, SharedPath};
use super::turn::{Place, Turn};
use super::{
    Class, Delivered, Group, IdleRestart, LossRate, PathKey, PathSettings, Rtt, Sibling, Stamp,
    Tenant, Wakeup,
};

/// What a sender has out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Load {
    pub in_flight: u64,
    /// Whether anything is unacknowledged, be it in flight or lost.
    pub is_busy: bool,
}

/// What other paths between the same addresses may start from (RFC 9040).
pub(crate) struct Experience {
    pub delivered: u64,
    pub link_rate: u64,
    /// When a train last showed that rate.
    pub measured_at: Instant,
    pub cwnd: u64,
    pub min_rtt: Duration,
    pub loss: LossRate,
    /// Whether the window may be passed on: not during recovery, nor if idle time resets it.
    pub has_window: bool,
}

/// When any sender of the group last had an answer on the path, and last asked for one.
pub(crate) struct SignsOfLife {
    pub answered_at: Instant,
    pub probed_at: Instant,
    pub is_metered: bool,
}

pub(crate) struct Share {
    path: PathHandle,
    place: Place,
    mss: u64,
    load: Load,
    /// When it changed paths. Earlier stamps are another path's.
    moved_at: Option<Instant>,
    /// A scheduler's limit on its bytes in flight, and when that ends.
    penalty: Option<(u64, Instant)>,
}

impl Share {
    /// The whole of a new path.
    pub fn new(settings: PathSettings, rtt: Rtt) -> Self {
        Self {
            path: PathHandle::new(SharedPath::new(settings, rtt)),
            place: Place::default(),
            mss: 1,
            load: Load::default(),
            moved_at: None,
            penalty: None,
        }
    }

    fn id(&self) -> usize {
        self.place.member().unwrap_or(0)
    }

    /// Locks the path, and brings its count of what is in flight up to date.
    fn lock_with(&mut self, load: Load) -> MutexGuard<'_, SharedPath> {
        let before = std::mem::replace(&mut self.load, load);
        let mut path = self.path.lock();
        path.in_flight = path.in_flight + load.in_flight - before.in_flight;
        path.busy_senders =
            path.busy_senders + usize::from(load.is_busy) - usize::from(before.is_busy);
        path
    }

    /// Moves to the group's path for `key`. The first to take a key brings its own path along.
    pub fn join(&mut self, now: Instant, group: &Group, key: &PathKey<'_>, wakeup: Wakeup) {
        let path = group.path(now, key, || match self.place.member() {
            None => self.path.clone(),
            Some(_) => {
                let old = self.path.lock();
                let mut new = SharedPath::new(old.settings.clone(), Rtt::guess(old.rtt.smoothed()));
                new.set_mss(self.mss);
                PathHandle::new(new)
            }
        });
        let load = self.load;
        if !path.is(&self.path) {
            self.leave();
            (self.path, self.moved_at) = (path, Some(now));
        } else if self.place.member().is_some() {
            return;
        }
        drop(self.lock_with(load));
        self.place.enter(&mut self.path.lock(), wakeup);
    }

    fn leave(&mut self) {
        drop(self.lock_with(Load::default()));
        self.place.leave(&mut self.path.lock());
    }

    pub fn set_tenant(&mut self, tenant: Tenant) {
        self.place.set_tenant(&self.path, tenant);
    }

    /// A place of its own for `tenant`, on the path that this share is on now.
    pub fn turn(&self, wakeup: Wakeup, tenant: Tenant) -> Turn {
        Turn::new(self.path.clone(), self.mss, wakeup, tenant)
    }

    pub fn mss(&self) -> u64 {
        self.mss
    }

    pub fn set_mss(&mut self, mss: u64) {
        self.mss = mss;
        self.path.lock().set_mss(mss);
    }

    /// Says that the sender carries a call, or another lasting flow of low rate. The other senders may
    /// lose the share `spare` of the path to keep its queue short.
    pub fn on_call(&mut self, now: Instant, spare: f64) {
        self.path.lock().on_call(now, spare);
    }

    /// The whole path's window, not this sender's part of it.
    pub fn cwnd(&self) -> u64 {
        self.path.lock().window.cwnd
    }

    /// When to ask again, unless something wakes the sender before.
    pub fn deadline(&self) -> Option<Instant> {
        self.place.deadline()
    }

    /// Whether the pacer's timer or its turn in the queue will wake it, without any ACK of its own.
    pub fn is_waiting(&self) -> bool {
        self.place.is_waiting()
    }

    /// Call before asking for grants. Returns whether the sender may get what it was refused.
    pub fn begin_poll(&mut self, now: Instant) -> bool {
        self.place.begin_poll(now)
    }

    /// How much may leave now as one burst, in whole segments. After a refusal the sender is woken,
    /// or has a [`deadline`](Self::deadline), when its turn comes.
    pub fn grant(&mut self, now: Instant, class: Class) -> u64 {
        let limit = self.penalty_room(now);
        if limit < self.mss {
            return 0;
        }
        (self.place).grant(now, &mut self.path.lock(), class, (self.mss, limit))
    }

    /// What a scheduler's penalty still lets it send.
    fn penalty_room(&mut self, now: Instant) -> u64 {
        self.penalty.take_if(|(_, until)| *until <= now);
        self.penalty
            .map_or(u64::MAX, |(cap, _)| cap.saturating_sub(self.load.in_flight))
    }

    /// Says whether the path's bytes cost money, for all its senders.
    pub fn set_metered(&self, is_metered: bool) {
        self.path.lock().is_metered = is_metered;
    }

    /// Says what the path is kept for, for all its senders.
    pub fn set_reserve(&self, reserve: super::Reserve) {
        self.path.lock().reserve = reserve;
    }

    pub fn reserve(&self) -> super::Reserve {
        self.path.lock().reserve
    }

    pub fn is_metered(&self) -> bool {
        self.path.lock().is_metered
    }

    pub fn on_probe(&self, now: Instant) {
        self.path.lock().probed_at = now;
    }

    /// Whether the path's last round trip, by any sender, began after `sent_at`.
    pub fn has_answer_to_later_than(&self, sent_at: Instant) -> bool {
        let rtt = &self.path.lock().rtt;
        rtt.sampled_at().saturating_sub(rtt.latest()) > sent_at
    }

    pub fn signs_of_life(&self) -> SignsOfLife {
        let path = self.path.lock();
        let of_group = |at| self.place.member().map_or(Instant::ZERO, |_| at);
        SignsOfLife {
            answered_at: of_group(path.rtt.sampled_at()),
            probed_at: of_group(path.probed_at),
            is_metered: path.is_metered,
        }
    }

    /// Call when the sender has taken all that it wants for now.
    pub fn end_poll(&mut self, now: Instant, has_lost: bool) {
        self.place.end_poll(now, &mut self.path.lock(), has_lost);
    }

    /// Shrinks a window that has gone unused. Returns whether it went back to its start, and whether
    /// another sender has found the path silent.
    pub fn review(&mut self, now: Instant) -> (bool, bool) {
        let mut path = self.path.lock();
        (path.check_idle(now), path.is_silent(now))
    }

    /// `bytes` leave, for the first time or again, and count as in flight.
    pub fn on_sent(&mut self, now: Instant, bytes: u64, is_new: bool) -> Stamp {
        let mut guard = self.path.lock();
        let path = &mut *guard;
        let stamp = path.on_sent(now, bytes, is_new);
        path.in_flight += bytes;
        path.busy_senders += usize::from(!self.load.is_busy);
        self.load = Load {
            in_flight: self.load.in_flight + bytes,
            is_busy: true,
        };
        self.place.charge(path, bytes);
        stamp
    }

    /// Call when data has left the flight other than by an acknowledgement.
    pub fn set_load(&mut self, load: Load) {
        if load != self.load {
            self.lock_with(load).wake_next();
        }
    }

    /// A round trip that no data measured.
    pub fn on_rtt_sample(&mut self, now: Instant, rtt: Duration) {
        self.path.lock().on_rtt_sample(now, rtt);
    }

    /// Takes an acknowledgement of new data that left the sender with `load`. Look for losses next,
    /// and then pass the result to [`Self::finish_ack`].
    pub fn begin_ack(&mut self, now: Instant, mut delivered: Delivered, load: Load) -> PendingAck {
        let is_ours = |stamp: &Stamp| self.moved_at.is_none_or(|at| stamp.sent_at > at);
        delivered.newest = delivered.newest.filter(is_ours);
        delivered.unambiguous = delivered.unambiguous.filter(is_ours);
        let (id, before) = (self.id(), self.load.in_flight);
        let mut path = self.lock_with(load);
        let round_started = path.measure(now, &delivered);
        if let Some(stamp) = delivered.newest {
            path.on_progress(id, stamp.sent_at);
        }
        PendingAck {
            delivered,
            round_started,
            prior_in_flight: path.in_flight + before - load.in_flight,
        }
    }

    /// `siblings` are the sender's other paths, if the congestion control is coupled.
    pub fn finish_ack(
        &mut self,
        now: Instant,
        ack: Option<PendingAck>,
        lost: u64,
        load: Load,
        siblings: &[Sibling],
    ) {
        let mut path = self.lock_with(load);
        if let Some(ack) = ack {
            let (round, prior) = (ack.round_started, ack.prior_in_flight);
            path.control(now, &ack.delivered, round, lost, prior, siblings);
        }
        path.update_pacing_rate();
        path.wake_next();
    }

    /// `bytes` were lost, the last of which left at `sent_at`. `is_unseen` says that no call of
    /// [`Self::finish_ack`] will report them, so they are added to the loss rate here.
    pub fn on_lost(&mut self, bytes: u64, sent_at: Instant, is_unseen: bool) {
        let mut path = self.path.lock();
        if is_unseen {
            path.loss.update(0.0, bytes as f64 / self.mss as f64);
        }
        path.on_lost(bytes, sent_at);
    }

    /// The sender begins to repair data that left at `sent_at` or later.
    pub fn begin_recovery(&mut self, now: Instant, sent_at: Instant) {
        self.path.lock().begin_episode(now, self.id(), sent_at);
    }

    pub fn end_recovery(&mut self) {
        self.path.lock().end_episode(self.id());
    }

    /// The last loss was spurious.
    pub fn undo_recovery(&mut self) {
        self.path.lock().undo_episode(self.id());
    }

    /// What left at `since` timed out. Returns whether the window collapsed.
    pub fn on_timeout(&mut self, now: Instant, since: Instant, is_first: bool) -> bool {
        let mut path = self.path.lock();
        path.report_silence(now, since);
        path.on_timeout(now, since, is_first)
    }

    /// What left at `since` got no answer. If nothing else did, the other senders avoid the path too.
    pub fn report_silence(&mut self, now: Instant, since: Instant) {
        self.path.lock().report_silence(now, since);
    }

    /// Halves the window at a scheduler's request: beside other senders only this one's part of it,
    /// and for one round trip.
    pub fn penalise(&mut self, now: Instant) {
        let mut path = self.path.lock();
        if self.has_company_on(&path) {
            let cap = (self.load.in_flight / 2).max(self.mss);
            self.penalty = Some((cap, now + path.rtt.smoothed()));
        } else {
            path.penalise();
        }
    }

    /// Drops an average that has gone stale, unless others keep it fresh.
    pub fn reset_rtt(&mut self) {
        let mut path = self.path.lock();
        if !self.has_company_on(&path) {
            path.rtt.reset_to_minimum();
        }
    }

    /// Brings the sender's own estimate up to date with what others have measured meanwhile.
    pub fn refresh(&self, rtt: &mut Rtt) {
        if self.place.member().is_some() {
            rtt.follow(&self.path.lock().rtt);
        }
    }

    /// Whether other senders have data out on the path.
    pub fn has_company(&self) -> bool {
        self.has_company_on(&self.path.lock())
    }

    fn has_company_on(&self, path: &SharedPath) -> bool {
        path.busy_senders > usize::from(self.load.is_busy)
    }

    /// Whether others take turns with this sender, so that its next burst may be long in coming.
    pub fn is_contended(&self) -> bool {
        self.place.member().is_some_and(|member| {
            let path = self.path.lock();
            path.queue.as_ref().is_some_and(|q| q.others_wait(member))
        })
    }

    pub fn as_sibling(&self) -> Sibling {
        self.path.lock().as_sibling()
    }

    pub fn experience(&self) -> Experience {
        let path = self.path.lock();
        Experience {
            delivered: path.rate.delivered(),
            link_rate: path.link_rate(),
            measured_at: path.rate.train_ended_at(),
            cwnd: path.window.cwnd,
            min_rtt: path.rtt.minimum(),
            loss: path.loss,
            has_window: path.settings.idle_restart != IdleRestart::Reset && !path.is_recovering(),
        }
    }

    pub fn loss(&self) -> LossRate {
        self.path.lock().loss
    }

    /// When a train last showed the link's rate.
    pub fn rate_measured_at(&self) -> Instant {
        self.path.lock().rate.train_ended_at()
    }

    pub fn adopt_loss(&mut self, loss: LossRate) {
        self.path.lock().loss.adopt(loss);
    }

    /// Starts from what was learned on another path between the same addresses (RFC 9040).
    pub fn seed(&mut self, cwnd: u64, link_rate: u64) {
        let mut path = self.path.lock();
        path.window.cwnd = path.window.cwnd.max(cwnd);
        path.rate.seed(link_rate);
        path.update_pacing_rate();
    }

    /// What a sender in `class` keeps in flight if its ACKs take `delay`, and the whole path's rate.
    pub fn demand(&self, class: Class, delay: Duration) -> (u64, u64) {
        let path = self.path.lock();
        let rate = path.rate.delivery_rate();
        let flight = (rate as f64 * delay.as_secs_f64()) as u64;
        let flight = path.window.cwnd.max(flight) as f64 * self.place.share(&path, class);
        (flight as u64, rate.max(path.link_rate()))
    }

    pub fn rates(&self) -> Rates {
        self.path.lock().rates()
    }

    /// The bytes of a turn on its path, if that is several bursts, or else 0.
    pub fn long_turn(&self) -> u64 {
        self.path.lock().long_turn()
    }

    /// Shows a scheduler the sender's share as the window and the rate.
    pub fn describe(&self, class: Class, view: &mut Path) {
        let path = self.path.lock();
        path.describe(self.place.share(&path, class), view);
        (view.mss, view.in_flight) = (self.mss, self.load.in_flight);
        // However small the share, a turn is a whole burst.
        if self.place.is_in_line() && path.room() > 0 {
            let turn = path.room().min(path.burst(self.mss));
            view.cwnd = view.cwnd.max(view.in_flight + turn);
        }
        if let Some((cap, _)) = self.penalty {
            view.cwnd = view.cwnd.min(cap);
        }
    }
}

/// An acknowledgement that the path has measured, and its controller has yet to see.
pub(crate) struct PendingAck {
    delivered: Delivered,
    round_started: bool,
    prior_in_flight: u64,
}

impl Drop for Share {
    fn drop(&mut self) {
        self.leave();
    }
}
