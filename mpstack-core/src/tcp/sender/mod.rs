//! The sending half of a subflow: its windows and its pacing.

mod ack;

use std::time::Duration;

use mpstack_sched::{Instant, Path};

pub(crate) use self::ack::{AckFields, AckOutcome};
use super::congestion::{Controller, IdleRestart, Sibling, Validation, Window};
use super::pacer::{MAX_BURST, Pacer};
use super::rate::{RateSampler, Stamp};
use super::recovery::{Burst, Recovery, Scoreboard};
use super::rtt::Rtt;
use super::{LossRate, Mapping, SubflowSeq, earliest};
use crate::ConnectionConfig;

/// The first congestion window (RFC 6928).
const INITIAL_SEGMENTS: u64 = 10;

pub(crate) struct Sender {
    pub scoreboard: Scoreboard,
    pub recovery: Recovery,
    pub rtt: Rtt,
    pub window: Window,
    pub rate: RateSampler,
    pub(super) controller: Box<dyn Controller>,
    pub(super) peer_sacks: bool,
    /// The end of the peer's window on this subflow. Stateful firewalls drop what lies past it.
    pub(super) peer_window_end: SubflowSeq,
    validation: Validation,
    pacer: Option<Pacer>,
    pacing_rate: u64,
    /// Whether something is waiting for the pacer alone.
    paced_out: bool,
    pub loss: LossRate,
    /// Bytes delivered at the last two losses, for OLIA.
    delivered_at_loss: [u64; 2],
    last_sent_at: Instant,
    last_acked_at: Instant,
    /// Since when outstanding data has gone without any news.
    waiting_since: Instant,
    pub bytes_sent: u64,
    pub bytes_retransmitted: u64,
    pub window_resets: u64,
}

impl Sender {
    pub(super) fn new(config: &ConnectionConfig, rtt_guess: Duration) -> Self {
        Self {
            scoreboard: Scoreboard::new(),
            recovery: Recovery::default(),
            rtt: Rtt::guess(rtt_guess),
            window: Window {
                cwnd: 1,
                ssthresh: u64::MAX,
                mss: 1,
            },
            rate: RateSampler::default(),
            controller: config.congestion_control.build(),
            peer_sacks: false,
            peer_window_end: SubflowSeq::FIRST_DATA,
            validation: Validation::new(config.idle_restart),
            pacer: config.pacing.then(|| Pacer::new(INITIAL_SEGMENTS * 1460)),
            pacing_rate: 0,
            paced_out: false,
            loss: LossRate::default(),
            delivered_at_loss: [0; 2],
            last_sent_at: Instant::ZERO,
            last_acked_at: Instant::ZERO,
            waiting_since: Instant::ZERO,
            bytes_sent: 0,
            bytes_retransmitted: 0,
            window_resets: 0,
        }
    }

    pub fn set_mss(&mut self, mss: u64) {
        self.window.mss = mss;
        self.window.cwnd = if self.bytes_sent == 0 {
            self.initial_window()
        } else {
            self.window.cwnd.max(mss)
        };
        self.update_pacing_rate();
    }

    fn initial_window(&self) -> u64 {
        INITIAL_SEGMENTS * self.window.mss
    }

    fn update_pacing_rate(&mut self) {
        self.pacing_rate = self
            .controller
            .pacing_rate(&self.window, &self.rtt, &self.rate);
    }

    /// Starts from what another subflow learned of the same path (RFC 9040).
    pub fn seed(&mut self, cwnd: u64, link_rate: u64) {
        self.window.cwnd = self.window.cwnd.max(cwnd);
        self.rate.seed(link_rate);
        self.update_pacing_rate();
    }

    pub fn waiting_since(&self) -> Option<Instant> {
        (!self.scoreboard.is_empty()).then_some(self.waiting_since)
    }

    pub fn deadline(&self) -> Option<Instant> {
        let release_at = self
            .pacer
            .as_ref()
            .filter(|_| self.paced_out)
            .map(Pacer::release_at);
        earliest(self.recovery.deadline(), release_at)
    }

    /// The congestion window's room in whole segments.
    pub(super) fn congestion_room(&self) -> u64 {
        let room = self.window.cwnd.saturating_sub(self.scoreboard.in_flight());
        room - room % self.window.mss
    }

    fn peer_room(&self) -> u64 {
        self.peer_window_end - self.scoreboard.next()
    }

    /// Whether only a window update can let this subflow go on.
    pub fn awaits_window(&self) -> bool {
        self.scoreboard.is_empty() && self.peer_room() == 0
    }

    /// How much new data the windows allow.
    pub fn room(&self) -> u64 {
        let Window { cwnd, mss, .. } = self.window;
        if self.scoreboard.is_empty() {
            return self.congestion_room().min(self.peer_room());
        }
        // Small writes use little window but a whole packet each, so packets are counted too.
        let small_packets = self.scoreboard.burst_count() as u64 * mss
            > 2 * (cwnd + (self.scoreboard.next() - self.scoreboard.unacked()));
        if small_packets || self.scoreboard.has_lost() {
            return 0;
        }
        let peer_room = self.peer_room();
        self.congestion_room().min(peer_room - peer_room % mss)
    }

    /// How much of `room` may leave now as one burst.
    pub fn paced(&mut self, now: Instant, room: u64) -> u64 {
        let mss = self.window.mss;
        let burst = match &self.pacer {
            _ if room == 0 => return 0,
            Some(pacer) if now < pacer.release_at() => {
                self.paced_out = true;
                return 0;
            }
            Some(pacer) => pacer.burst(self.pacing_rate, mss),
            None => MAX_BURST,
        };
        room.min(burst - burst % mss)
    }

    /// Whether the pacer has released since [`Self::paced`] last held something back.
    pub fn take_release(&mut self, now: Instant) -> bool {
        let released = self.paced_out
            && self
                .pacer
                .as_ref()
                .is_none_or(|pacer| pacer.release_at() <= now);
        self.paced_out &= !released;
        released
    }

    /// Whether no ACK or pacing timer is still to come.
    pub fn is_idle(&self) -> bool {
        self.scoreboard.is_empty() && !self.paced_out
    }

    /// If window and pacer would have let more leave, the next rate samples understate the path.
    pub fn on_nothing_to_send(&mut self, now: Instant) {
        if !self.paced_out {
            self.rate.on_pause();
            self.pacer.iter_mut().for_each(Pacer::rest);
        }
        let is_released = self
            .pacer
            .as_ref()
            .is_none_or(|pacer| pacer.release_at() <= now);
        if (is_released || self.scoreboard.is_empty())
            && self.congestion_room() > 0
            && !self.scoreboard.has_lost()
        {
            self.on_app_limited();
        }
    }

    fn on_app_limited(&mut self) {
        self.rate.mark_app_limited(self.scoreboard.in_flight());
    }

    /// Shrinks a window that has gone unused. Call it before deciding what to send.
    pub fn check_idle(&mut self, now: Instant) {
        if self.scoreboard.is_empty() {
            let (initial, timeout) = (self.initial_window(), self.rtt.timeout());
            if self.bytes_sent > 0
                && self
                    .validation
                    .decay(now, &mut self.window, initial, self.last_sent_at, timeout)
            {
                self.window_resets += 1;
            }
            self.update_pacing_rate();
        }
    }

    pub fn send(&mut self, now: Instant, mapping: Mapping, local_queue: u32) {
        let was_idle = self.scoreboard.is_empty();
        if was_idle {
            self.waiting_since = now;
            self.controller.on_restart(now.since(self.last_sent_at));
        }
        if self
            .rate
            .on_sent(was_idle, mapping.length.into(), self.window.mss)
        {
            self.update_pacing_rate();
        }
        let in_flight_before = self.scoreboard.in_flight() as u32;
        let stamp = self.account_sent(now, mapping.length.into());
        self.scoreboard.push(Burst {
            mapping,
            stamp,
            in_flight_before,
            local_queue,
        });
        self.validation
            .on_sent(now, self.scoreboard.in_flight(), &self.window);
        if was_idle {
            self.restart_timers(now)
        } else {
            self.restart_probe_timer(now)
        }
    }

    pub(super) fn account_sent(&mut self, now: Instant, bytes: u64) -> Stamp {
        self.bytes_sent += bytes;
        self.last_sent_at = now;
        if self
            .pacer
            .as_ref()
            .is_some_and(|pacer| pacer.is_too_late(now))
        {
            self.on_app_limited();
        }
        if let Some(pacer) = &mut self.pacer {
            pacer.on_sent(now, bytes, self.pacing_rate);
        }
        self.rate.stamp(now, self.scoreboard.is_empty())
    }

    pub(super) fn respond_to_congestion(&mut self, now: Instant) {
        self.delivered_at_loss = [self.rate.delivered(), self.delivered_at_loss[0]];
        let used = self.validation.window_at_loss(&self.window);
        self.controller.on_congestion(now, &mut self.window, used);
        self.update_pacing_rate();
    }

    /// Halves the window at a scheduler's request.
    pub fn penalise(&mut self) {
        if !self.recovery.is_active() {
            let was_in_slow_start = self.window.in_slow_start();
            self.window.cwnd = (self.window.cwnd / 2).max(self.window.mss);
            if !was_in_slow_start {
                self.window.ssthresh = (self.window.ssthresh / 2).max(2 * self.window.mss);
            }
            self.update_pacing_rate();
        }
    }

    pub fn as_sibling(&self) -> Sibling {
        let [last, before] = self.delivered_at_loss;
        Sibling {
            cwnd: self.window.cwnd as f64,
            rtt: self.rtt.smoothed().as_secs_f64(),
            bytes_between_losses: (self.rate.delivered() - last).max(last - before) as f64,
        }
    }

    /// Whether other subflows may start from this one's window.
    pub fn shares_window(&self) -> bool {
        self.validation.rule() != IdleRestart::Reset && !self.recovery.is_active()
    }

    pub fn describe(&self, path: &mut Path) {
        path.mss = self.window.mss;
        path.in_flight = self.scoreboard.in_flight();
        path.cwnd = self.window.cwnd.min(path.in_flight + self.peer_room());
        path.ssthresh = self.window.ssthresh;
        path.srtt = self.rtt.smoothed();
        path.rttvar = self.rtt.deviation();
        path.min_rtt = self.rtt.minimum();
        path.latest_rtt = self.rtt.latest();
        path.rtt_sampled_at = self.rtt.sampled_at();
        path.last_sent_at = self.last_sent_at;
        path.last_acked_at = self.last_acked_at;
        path.delivery_rate = self.rate.delivery_rate();
        path.link_rate = self.rate.link_rate();
        path.pacing_rate = if self.pacer.is_some() {
            self.pacing_rate
        } else {
            0
        };
        path.loss_rate = self.loss.share();
        path.in_recovery = self.recovery.is_active();
        path.bytes_acked = self.rate.delivered();
    }
}
