//! One sender's place on a shared path: what it has in flight there, and whether it is its turn.

use std::sync::MutexGuard;
use std::time::Duration;

use mpstack_sched::{Instant, Path};

use super::shared_path::{PathHandle, SharedPath};
use super::{
    Class, Delivered, Group, IdleRestart, LossRate, PathKey, PathSettings, Rtt, Sibling, Stamp,
    Wakeup,
};

/// A sparse sender may run this many segments ahead of the window and the pacer, so that a small
/// message does not wait for the ACK of somebody's download.
const OVERDRAFT_SEGMENTS: u64 = 3;

/// A sender that left the queue stays out of it for this long. Otherwise senders with nothing to
/// send could wake each other for ever, by passing on their turns on two paths.
const REJOIN_DELAY: Duration = Duration::from_micros(500);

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
    /// Its place in the path's queue, if the path is a group's.
    member: Option<usize>,
    mss: u64,
    load: Load,
    /// When it changed paths. Earlier stamps are another path's.
    moved_at: Option<Instant>,
    /// Set while it waits for the pacer alone.
    release_at: Option<Instant>,
    is_in_line: bool,
    may_rejoin_at: Instant,
    /// Whether it was turned away since [`Self::begin_poll`].
    was_refused: bool,
    /// A scheduler's limit on its bytes in flight, and when that ends.
    penalty: Option<(u64, Instant)>,
}

impl Share {
    /// The whole of a new path.
    pub fn new(settings: PathSettings, rtt: Rtt) -> Self {
        Self {
            path: PathHandle::new(SharedPath::new(settings, rtt)),
            member: None,
            mss: 1,
            load: Load::default(),
            moved_at: None,
            release_at: None,
            is_in_line: false,
            may_rejoin_at: Instant::ZERO,
            was_refused: false,
            penalty: None,
        }
    }

    fn id(&self) -> usize {
        self.member.unwrap_or(0)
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
        let path = group.path(now, key, || match self.member {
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
        } else if self.member.is_some() {
            return;
        }
        let member = self
            .lock_with(load)
            .queue
            .get_or_insert_default()
            .join(wakeup);
        self.member = Some(member);
    }

    fn leave(&mut self) {
        let member = self.member.take();
        (self.release_at, self.is_in_line) = (None, false);
        let mut path = self.lock_with(Load::default());
        if let (Some(member), Some(queue)) = (member, &mut path.queue) {
            queue.leave(member);
            path.end_episode(member);
            path.wake_next();
        }
    }

    pub fn mss(&self) -> u64 {
        self.mss
    }

    pub fn set_mss(&mut self, mss: u64) {
        self.mss = mss;
        self.path.lock().set_mss(mss);
    }

    /// Says that the sender carries a call, or another lasting flow of low rate.
    pub fn on_call(&mut self, now: Instant) {
        self.path.lock().on_call(now);
    }

    /// Says that `flows` take turns behind this sender, each of which deserves a sender's share.
    pub fn set_weight(&mut self, flows: usize) {
        if let (Some(member), Some(queue)) = (self.member, &mut self.path.lock().queue) {
            queue.set_weight(member, flows);
        }
    }

    /// The whole path's window, not this sender's part of it.
    pub fn cwnd(&self) -> u64 {
        self.path.lock().window.cwnd
    }

    /// When to ask again, unless something wakes the sender before.
    pub fn deadline(&self) -> Option<Instant> {
        self.release_at
    }

    /// Whether the pacer's timer or its turn in the queue will wake it, without any ACK of its own.
    pub fn is_waiting(&self) -> bool {
        self.release_at.is_some() || (self.is_in_line && self.was_refused)
    }

    /// Call before asking for grants. Returns whether the sender may get what it was refused.
    pub fn begin_poll(&mut self, now: Instant) -> bool {
        self.was_refused = false;
        self.release_at.take_if(|at| *at <= now).is_some() || self.is_in_line
    }

    /// How much may leave now as one burst, in whole segments. After a refusal the sender is woken,
    /// or has a [`deadline`](Self::deadline), when its turn comes.
    pub fn grant(&mut self, now: Instant, class: Class) -> u64 {
        let limit = self.penalty_room(now);
        if limit < self.mss {
            return 0;
        }
        let mut guard = self.path.lock();
        let path = &mut *guard;
        let (room, release_at) = self.allowance(path, class);
        let room = room.min(limit) - room.min(limit) % self.mss;
        let mut has_turn = room > 0;
        if let (Some(member), Some(queue)) = (self.member, &mut path.queue) {
            has_turn &= queue.wait(member, class);
            queue.set_alert(member, has_turn);
            self.is_in_line = true;
            self.was_refused = !has_turn || now < release_at;
            if !has_turn {
                self.release_at = None;
                if room > 0 && now < self.may_rejoin_at {
                    queue.withdraw(member);
                    (self.release_at, self.is_in_line) = (Some(self.may_rejoin_at), false);
                }
                // A change of class may have put another first.
                path.wake_next();
            }
        }
        if has_turn && now < release_at {
            self.release_at = Some(release_at);
        } else if has_turn {
            return room.min(path.burst(self.mss));
        }
        0
    }

    /// What a scheduler's penalty still lets it send.
    fn penalty_room(&mut self, now: Instant) -> u64 {
        self.penalty.take_if(|(_, until)| *until <= now);
        self.penalty
            .map_or(u64::MAX, |(cap, _)| cap.saturating_sub(self.load.in_flight))
    }

    /// How much the window lets a sender in `class` send, and when the pacer does.
    fn allowance(&self, path: &SharedPath, class: Class) -> (u64, Instant) {
        let (mut room, mut release_at) = (path.room(), path.release_at());
        if path.is_shared() && class == Class::Sparse {
            let overdraft = OVERDRAFT_SEGMENTS * self.mss;
            room = (path.window.cwnd + overdraft).saturating_sub(path.in_flight);
            release_at = release_at.saturating_sub(path.pacing_time(overdraft));
        } else if self.member.is_some() && room >= path.window.mss {
            // The path wakes a sender when the path's MSS fits, and this sender's may be larger.
            room = room.max(self.mss);
        }
        (room, release_at)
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
        let of_group = |at| self.member.map_or(Instant::ZERO, |_| at);
        SignsOfLife {
            answered_at: of_group(path.rtt.sampled_at()),
            probed_at: of_group(path.probed_at),
            is_metered: path.is_metered,
        }
    }

    /// Call when the sender has taken all that it wants for now.
    pub fn end_poll(&mut self, now: Instant, has_lost: bool) {
        let mut guard = self.path.lock();
        let path = &mut *guard;
        if let (Some(member), Some(queue)) = (self.member, &mut path.queue) {
            let others_wait = queue.others_wait(member);
            if !self.was_refused && std::mem::take(&mut self.is_in_line) {
                (self.release_at, self.may_rejoin_at) = (None, now + REJOIN_DELAY);
                queue.withdraw(member);
                path.wake_next();
            }
            // The path is not idle while another sender waits and the window has room for it.
            if others_wait && path.room() >= path.window.mss {
                return;
            }
        }
        path.on_nothing_to_send(now, self.release_at.is_some(), has_lost);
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
        self.release_at = self.release_at.map(|_| path.release_at());
        self.may_rejoin_at = Instant::ZERO;
        let turn = path.long_turn();
        if let (Some(member), Some(queue)) = (self.member, &mut path.queue) {
            queue.charge(member, bytes, turn);
            path.wake_next();
        }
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
        if self.member.is_some() {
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
        self.member.is_some_and(|member| {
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

    fn fraction(&self, path: &SharedPath, class: Class) -> f64 {
        let place = self.member.zip(path.queue.as_ref());
        place.map_or(1.0, |(member, queue)| queue.share(member, class))
    }

    /// What a sender in `class` keeps in flight if its ACKs take `delay`, and the whole path's rate.
    pub fn demand(&self, class: Class, delay: Duration) -> (u64, u64) {
        let path = self.path.lock();
        let rate = path.rate.delivery_rate();
        let flight = (rate as f64 * delay.as_secs_f64()) as u64;
        let flight = path.window.cwnd.max(flight) as f64 * self.fraction(&path, class);
        (flight as u64, rate.max(path.link_rate()))
    }

    /// The bytes of a turn on its path, if that is several bursts, or else 0.
    pub fn long_turn(&self) -> u64 {
        self.path.lock().long_turn()
    }

    /// Shows a scheduler the sender's share as the window and the rate.
    pub fn describe(&self, class: Class, view: &mut Path) {
        let path = self.path.lock();
        path.describe(self.fraction(&path, class), view);
        (view.mss, view.in_flight) = (self.mss, self.load.in_flight);
        // However small the share, a turn is a whole burst.
        if self.is_in_line && path.room() > 0 {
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
