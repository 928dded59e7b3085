//! The window, pacer, estimates and liveness of one path, for all senders that cross it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use mpstack_sched::{Instant, Path};

use super::algorithms::{AckInfo, Controller, INITIAL_SEGMENTS, Sibling, Window};
use super::fair_queue::FairQueue;
use super::pacer::{MAX_BURST, Pacer, turn_size};
use super::rate::RateSampler;
use super::validation::Validation;
use super::{CongestionControl, ControllerFactory, IdleRestart, LossRate, Rtt, Stamp};

/// A sparse sender may run this many segments ahead of the window and the pacer, so that a small
/// message does not wait for the ACK of somebody's download.
pub(super) const OVERDRAFT_SEGMENTS: u64 = 3;
/// Senders renew a report of silence at each timeout, so an older one is out of date.
const SILENCE_LIFETIME: Duration = Duration::from_secs(3);

#[derive(Clone, Debug)]
#[cfg_attr(test, derive(Default))]
pub(crate) struct PathSettings {
    pub algorithm: CongestionControl,
    /// Takes the place of `algorithm`.
    pub custom: Option<ControllerFactory>,
    pub idle_restart: IdleRestart,
    pub pacing: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct RttSample {
    pub rtt: Duration,
    /// The part of it that the acknowledgement spent queueing on its way back, where that is known.
    pub reverse_queue: Duration,
}

/// What one acknowledgement reported for the first time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Delivered {
    pub bytes: u64,
    /// Of the transmission that left last.
    pub newest: Option<Stamp>,
    /// Of the last that was not a repeat, and so gave `sample` (Karn's rule).
    pub unambiguous: Option<Stamp>,
    pub sample: Option<RttSample>,
    /// Whether it came when the data arrived, and not in answer to a retransmission.
    pub is_prompt: bool,
}

/// A whole path's, in bytes per second.
pub(crate) struct Rates {
    /// What the window and the pacer allow now.
    pub allowed: u64,
    /// The most that it is known to carry.
    pub capacity: u64,
    /// The bottleneck's, or 0 if unknown.
    pub link: u64,
    pub is_starting: bool,
}

/// One response to loss, however many senders saw some.
struct Episode {
    /// The sender that began it, and whose recovery ends it.
    leader: usize,
    began_at: Instant,
    is_over: bool,
    /// After a timeout the window grows again at once; in fast recovery it does not.
    after_timeout: bool,
    /// The window before, until it is restored.
    undo: Option<Window>,
}

pub(super) struct SharedPath {
    pub settings: PathSettings,
    pub window: Window,
    pub rtt: Rtt,
    pub rate: RateSampler,
    pub loss: LossRate,
    /// Only a path of a group has one.
    pub queue: Option<Box<FairQueue>>,
    pub in_flight: u64,
    /// What sparse senders may send however far the flight exceeds the window. Half of each ACK adds
    /// to it, so a call goes on while the flight drains (as in RFC 6937).
    pub sparse_credit: u64,
    /// The senders that have unacknowledged data.
    pub busy_senders: usize,
    pub is_metered: bool,
    pub reserve: super::Reserve,
    pub probed_at: Instant,
    /// [`AckInfo::group_draining_at`] in nanoseconds, the same for all paths of a group.
    pub draining_at: Arc<AtomicU64>,
    controller: Box<dyn Controller>,
    validation: Validation,
    pacer: Option<Pacer>,
    pacing_rate: u64,
    episode: Option<Episode>,
    /// Bytes delivered at the last two losses, for OLIA.
    delivered_at_loss: [u64; 2],
    has_sent: bool,
    last_sent_at: Instant,
    last_acked_at: Instant,
    silent_until: Instant,
}

#[derive(Clone)]
pub(super) struct PathHandle(Arc<Mutex<SharedPath>>);

impl PathHandle {
    pub fn new(path: SharedPath) -> Self {
        Self(Arc::new(Mutex::new(path)))
    }

    pub fn lock(&self) -> MutexGuard<'_, SharedPath> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// For the group, which holds the only other handle.
    pub fn has_senders(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

impl SharedPath {
    pub fn new(settings: PathSettings, rtt: Rtt) -> Self {
        Self {
            settings: settings.clone(),
            window: Window {
                cwnd: 1,
                ssthresh: u64::MAX,
                mss: 1,
            },
            rtt,
            rate: RateSampler::default(),
            loss: LossRate::default(),
            queue: None,
            in_flight: 0,
            sparse_credit: 0,
            busy_senders: 0,
            is_metered: false,
            reserve: super::Reserve::default(),
            probed_at: Instant::ZERO,
            draining_at: Arc::default(),
            controller: (settings.custom.as_ref())
                .map_or_else(|| settings.algorithm.build(), ControllerFactory::build),
            validation: Validation::new(settings.idle_restart),
            pacer: settings.pacing.then(|| Pacer::new(INITIAL_SEGMENTS * 1460)),
            pacing_rate: 0,
            episode: None,
            delivered_at_loss: [0; 2],
            has_sent: false,
            last_sent_at: Instant::ZERO,
            last_acked_at: Instant::ZERO,
            silent_until: Instant::ZERO,
        }
    }

    pub fn is_shared(&self) -> bool {
        self.queue.as_ref().is_some_and(|queue| queue.members() > 1)
    }

    pub fn set_mss(&mut self, mss: u64) {
        self.window.mss = mss;
        self.window.cwnd = if self.has_sent {
            self.window.cwnd.max(mss)
        } else {
            self.initial_window()
        };
        self.update_pacing_rate();
    }

    fn initial_window(&self) -> u64 {
        INITIAL_SEGMENTS * self.window.mss
    }

    pub fn update_pacing_rate(&mut self) {
        self.pacing_rate = self
            .controller
            .pacing_rate(&self.window, &self.rtt, &self.rate);
    }

    /// The bottleneck's rate in bytes per second, or 0 if unknown.
    pub fn link_rate(&self) -> u64 {
        self.controller.link_rate(&self.rate)
    }

    pub fn rates(&self) -> Rates {
        let by_window = (self.window.cwnd as f64 / self.rtt.smoothed().as_secs_f64()) as u64;
        let link = self.link_rate();
        // Senders that do not fill the link measure no more than their own rate.
        let guess = u64::from(!self.rate.link_was_full()) * by_window / 2;
        let capacity = link.max(self.rate.delivery_rate()).max(guess);
        let paced = self.pacer.as_ref().map_or(u64::MAX, |_| self.pacing_rate);
        Rates {
            allowed: by_window.min(paced).min(capacity),
            capacity,
            link,
            is_starting: self.window.ssthresh == u64::MAX,
        }
    }

    pub fn room(&self) -> u64 {
        self.window.cwnd.saturating_sub(self.in_flight)
    }

    /// The window for sparse senders.
    pub fn sparse_window(&self) -> u64 {
        self.window.cwnd + self.controller.withheld(&self.window)
    }

    /// When the pacer lets the next burst leave.
    pub fn release_at(&self) -> Instant {
        self.pacer.as_ref().map_or(Instant::ZERO, Pacer::release_at)
    }

    /// The most that may leave at once, in whole segments.
    pub fn burst(&self, mss: u64) -> u64 {
        let pacer = self.pacer.as_ref();
        let burst = pacer.map_or(MAX_BURST, |pacer| pacer.burst(self.pacing_rate, mss));
        (burst - burst % mss).max(mss)
    }

    /// The same for a sender that comes at `now`, perhaps late.
    pub fn burst_at(&self, now: Instant, mss: u64) -> u64 {
        let due = (self.pacer.as_ref()).map_or(1, |it| it.bursts_due(now, self.pacing_rate, mss));
        (due * self.burst(mss)).min(MAX_BURST - MAX_BURST % mss)
    }

    /// The bytes of a turn, if it is several bursts, or else 0.
    pub fn long_turn(&self) -> u64 {
        Some(turn_size(self.pacing_rate))
            .filter(|&turn| turn > MAX_BURST)
            .unwrap_or(0)
    }

    /// The time that `bytes` take at the pacer's rate.
    pub fn pacing_time(&self, bytes: u64) -> Duration {
        Duration::from_nanos(bytes * 1_000_000_000 / self.pacing_rate.max(1))
    }

    pub fn wake_next(&mut self) {
        if self.room() >= self.window.mss
            && let Some(queue) = &mut self.queue
        {
            queue.wake_next();
        }
    }

    /// No sender has anything for the path. If window and pacer would have let more leave, the next
    /// rate samples understate it.
    pub fn on_nothing_to_send(&mut self, now: Instant, awaits_pacer: bool, has_lost: bool) {
        if !awaits_pacer {
            self.rate.on_pause();
            self.pacer.iter_mut().for_each(Pacer::rest);
        }
        if (self.release_at() <= now || self.busy_senders == 0)
            && self.room() >= self.window.mss
            && !has_lost
        {
            self.rate.mark_app_limited(self.in_flight);
        }
    }

    /// Shrinks a window that has gone unused. Returns whether it went back to its start.
    pub fn check_idle(&mut self, now: Instant) -> bool {
        if self.busy_senders > 0 {
            return false;
        }
        let (initial, timeout) = (self.initial_window(), self.rtt.timeout());
        let shrank = self.has_sent
            && self
                .validation
                .decay(now, &mut self.window, initial, self.last_sent_at, timeout);
        self.update_pacing_rate();
        shrank && self.window.cwnd == initial
    }

    /// Call before the bytes count as in flight.
    pub fn on_sent(&mut self, now: Instant, bytes: u64, is_new: bool) -> Stamp {
        let was_idle = self.busy_senders == 0;
        if is_new {
            // A path that is shorter than the pacer's gaps is empty before every burst, but not idle.
            if was_idle && self.pacer.as_ref().is_none_or(Pacer::is_resting) {
                self.controller.on_restart(now.since(self.last_sent_at));
            }
            if self.rate.on_sent(was_idle, bytes, self.window.mss) {
                self.update_pacing_rate();
            }
            self.validation
                .on_sent(now, self.in_flight + bytes, &self.window);
        }
        if self.room() == 0 {
            self.sparse_credit = self.sparse_credit.saturating_sub(bytes);
        }
        (self.has_sent, self.last_sent_at) = (true, now);
        if let Some(pacer) = &mut self.pacer {
            if pacer.is_too_late(now) {
                self.rate.mark_app_limited(self.in_flight);
            }
            pacer.on_sent(now, bytes, self.pacing_rate);
        }
        self.rate.stamp(now, was_idle, self.in_flight)
    }

    pub fn on_rtt_sample(&mut self, now: Instant, rtt: Duration) {
        self.rtt.update(now, rtt);
        self.silent_until = Instant::ZERO;
    }

    /// The first step of an acknowledgement, before losses are looked for. Returns whether a new
    /// round trip began.
    pub fn measure(&mut self, now: Instant, delivered: &Delivered) -> bool {
        if let Some(sample) = delivered.sample {
            self.rtt.update(now, sample.rtt);
        }
        (self.last_acked_at, self.silent_until) = (now, Instant::ZERO);
        let overdraft = OVERDRAFT_SEGMENTS * self.window.mss;
        self.sparse_credit = overdraft.min(self.sparse_credit + delivered.bytes / 2);
        let (min_rtt, drained) = (self.rtt.minimum(), self.in_flight == 0);
        // The ACK of a lone last segment may have been delayed.
        let shows_spacing = delivered.is_prompt && (!drained || delivered.bytes > self.window.mss);
        let newest_sent_at = delivered.newest.map(|stamp| stamp.sent_at);
        if let Some(stamp) = delivered.unambiguous
            && shows_spacing
            && Some(stamp.sent_at) == newest_sent_at
        {
            self.rate
                .extend_train(now, delivered.bytes, &stamp, min_rtt);
        }
        if drained {
            self.rate.end_train();
        }
        self.rate
            .on_delivery(now, delivered.bytes, delivered.newest.as_ref(), min_rtt)
    }

    /// The second step. `lost` is what the acknowledgement showed to be lost.
    pub fn control(
        &mut self,
        now: Instant,
        delivered: &Delivered,
        round_started: bool,
        lost: u64,
        prior_in_flight: u64,
        siblings: &[Sibling],
    ) {
        let segments = |bytes: u64| bytes as f64 / self.window.mss as f64;
        self.loss.update(segments(delivered.bytes), segments(lost));
        self.validation.on_ack(round_started, self.in_flight);
        let may_grow = match self.open_episode() {
            // Retransmissions fill the window then, and validation counts only new data.
            Some(open) => open.after_timeout,
            None => self.validation.is_used(&self.window),
        };
        let info = AckInfo {
            now,
            bytes: delivered.bytes,
            lost,
            prior_in_flight,
            in_flight: self.in_flight,
            rtt: &self.rtt,
            rtt_sample: delivered.sample.map(|sample| sample.rtt),
            reverse_queue: delivered
                .sample
                .map_or(Duration::ZERO, |sample| sample.reverse_queue),
            sent_into_empty_path: delivered
                .unambiguous
                .is_some_and(|stamp| stamp.into_empty_path),
            rate: &self.rate,
            round_started,
            app_limited: delivered.newest.is_none_or(|stamp| stamp.app_limited),
            may_grow,
            own: self.as_sibling(),
            siblings,
            group_draining_at: Instant::from_nanos(self.draining_at.load(Ordering::Relaxed)),
        };
        self.controller.on_ack(&mut self.window, &info);
        if self.controller.is_draining() {
            self.draining_at.store(now.as_nanos(), Ordering::Relaxed);
        }
        if self.controller.holds_back() {
            self.rate.mark_app_limited(self.in_flight);
        }
    }

    /// `bytes` were lost, the last of which left at `sent_at`.
    pub fn on_lost(&mut self, bytes: u64, sent_at: Instant) {
        self.controller.on_lost(bytes, sent_at);
    }

    pub fn on_call(&mut self, now: Instant, spare: f64) {
        self.controller.on_call(now, spare);
    }

    fn open_episode(&self) -> Option<&Episode> {
        self.episode.as_ref().filter(|episode| !episode.is_over)
    }

    fn episode_of(&mut self, sender: usize) -> Option<&mut Episode> {
        self.episode
            .as_mut()
            .filter(|episode| episode.leader == sender)
    }

    pub fn is_recovering(&self) -> bool {
        self.open_episode().is_some()
    }

    /// A sender begins to repair data that left at `sent_at` or later. Loss of what left before the
    /// last episode began does not start another (RFC 9002 7.3.2).
    pub fn begin_episode(&mut self, now: Instant, sender: usize, sent_at: Instant) {
        let is_known = self.episode.as_ref().is_some_and(|last| {
            !last.is_over || (last.leader != sender && sent_at <= last.began_at)
        });
        if is_known {
            return;
        }
        self.episode = Some(Episode {
            leader: sender,
            began_at: now,
            is_over: false,
            after_timeout: false,
            undo: Some(self.window),
        });
        self.delivered_at_loss = [self.rate.delivered(), self.delivered_at_loss[0]];
        let used = self.validation.window_at_loss(&self.window);
        self.controller.on_congestion(now, &mut self.window, used);
        self.update_pacing_rate();
    }

    pub fn end_episode(&mut self, sender: usize) {
        if let Some(episode) = self.episode_of(sender)
            && !std::mem::replace(&mut episode.is_over, true)
        {
            self.controller.on_recovery_end(&mut self.window);
        }
    }

    /// The leader may be stuck for reasons of its own, so another's success ends an episode too.
    pub fn on_progress(&mut self, sender: usize, sent_at: Instant) {
        if let Some(episode) = self.open_episode()
            && episode.leader != sender
            && sent_at > episode.began_at
        {
            self.end_episode(episode.leader);
        }
    }

    /// The sender's last loss was spurious.
    pub fn undo_episode(&mut self, sender: usize) {
        if let Some(before) = self.episode_of(sender).and_then(|own| own.undo.take()) {
            self.window.cwnd = self.window.cwnd.max(before.cwnd);
            self.window.ssthresh = self.window.ssthresh.max(before.ssthresh);
            self.controller.on_undo();
        }
    }

    /// Whether no sender got an answer in the later half of a wait that began at `since`.
    fn is_unanswered(&self, now: Instant, since: Instant) -> bool {
        self.last_acked_at <= since + now.since(since) / 2
    }

    /// A sender's timer ran out after a wait that began at `since`. The window collapses only if the
    /// whole path is unanswered. Returns whether it did.
    pub fn on_timeout(&mut self, now: Instant, since: Instant, is_first: bool) -> bool {
        if self.is_shared() && !(is_first && self.is_unanswered(now, since)) {
            return false;
        }
        if is_first {
            self.controller.on_timeout(&mut self.window);
        }
        if let Some(episode) = &mut self.episode {
            episode.after_timeout = true;
        }
        self.window.cwnd = self.window.mss;
        true
    }

    /// A sender has given up waiting for an answer to what left at `since`.
    pub fn report_silence(&mut self, now: Instant, since: Instant) {
        if self.is_shared() && self.is_unanswered(now, since) {
            self.silent_until = now + SILENCE_LIFETIME;
        }
    }

    pub fn is_silent(&self, now: Instant) -> bool {
        now < self.silent_until
    }

    /// Halves the window at a scheduler's request.
    pub fn penalise(&mut self) {
        let was_in_slow_start = self.window.in_slow_start();
        self.window.cwnd = (self.window.cwnd / 2).max(self.window.mss);
        if !was_in_slow_start {
            self.window.ssthresh = (self.window.ssthresh / 2).max(2 * self.window.mss);
        }
        self.update_pacing_rate();
    }

    pub fn as_sibling(&self) -> Sibling {
        let [last, before] = self.delivered_at_loss;
        Sibling {
            cwnd: self.window.cwnd as f64,
            rtt: self.rtt.smoothed().as_secs_f64(),
            bytes_between_losses: (self.rate.delivered() - last).max(last - before) as f64,
        }
    }

    /// Fills in what a scheduler sees of a path of which its connection gets `share`.
    pub fn describe(&self, share: f64, path: &mut Path) {
        let part = |whole: u64| match whole {
            0 | u64::MAX => whole,
            _ => ((whole as f64 * share) as u64).max(1),
        };
        path.metered = self.is_metered;
        path.quantum = match self.long_turn() {
            0 => 0,
            _ => self.burst(self.window.mss),
        };
        path.cwnd = part(self.window.cwnd);
        path.ssthresh = part(self.window.ssthresh);
        path.srtt = self.rtt.smoothed();
        path.rttvar = self.rtt.deviation();
        path.min_rtt = self.rtt.minimum();
        path.latest_rtt = self.rtt.latest();
        path.rtt_sampled_at = self.rtt.sampled_at();
        path.delivery_rate = part(self.rate.delivery_rate());
        path.link_rate = part(self.link_rate());
        path.pacing_rate = self.pacer.as_ref().map_or(0, |_| part(self.pacing_rate));
        path.loss_rate = self.loss.share();
        path.bytes_acked = self.rate.delivered();
    }
}
