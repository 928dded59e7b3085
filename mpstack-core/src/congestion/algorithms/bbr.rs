//! BBR version 1 (Cardwell et al., ACM Queue 2016), which is what Linux ships.
//!
//! Unlike Linux's, it also takes the rate of packet trains. A short object then leaves at link
//! speed, and the start-up need not overshoot the link to find it.

use std::time::Duration;

use mpstack_sched::Instant;

use super::ack_aggregation::AckAggregation;
use super::{
    AckInfo, Controller, MIN_SEGMENTS, MIN_WINDOW_TIME, PROBE_GAIN, RateSampler, Rtt, STARTUP_GAIN,
    Window, app_limited_gain, bytes_in, startup_pacing_rate,
};
use crate::congestion::pacer::burst_size;

// These are the values of Linux's `tcp_bbr.c`.
const GAIN_CYCLE: [f64; 8] = [PROBE_GAIN, 0.75, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0];
/// The rate is a maximum, and so a little high. Without this a standing queue creeps up.
const PACING_MARGIN: f64 = 0.99;
/// The paper's `cwnd_gain`.
const WINDOW_GAIN: f64 = 2.0;
/// Start-up ends after this many rounds in which the rate grew by less than [`PROBE_GAIN`].
const FLAT_ROUNDS: u32 = 3;
/// The paper's RTprop filter window, and its time in ProbeRTT.
const MIN_RTT_LIFETIME: Duration = Duration::from_secs(10);
const PROBE_RTT_TIME: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Mode {
    #[default]
    Startup,
    Drain,
    ProbeRate {
        phase: usize,
        since: Instant,
    },
    ProbeRtt {
        ends_at: Option<Instant>,
    },
}

#[derive(Debug, Default)]
pub(super) struct Bbr {
    mode: Mode,
    path_is_full: bool,
    plateau_rate: u64,
    flat_rounds: u32,
    min_rtt: Option<(Duration, Instant)>,
    /// The window before recovery or an RTT probe took it down.
    saved_cwnd: u64,
    /// In the first round of a recovery, one segment leaves for each that arrived.
    conserving_until: Option<Instant>,
    entering_recovery: bool,
    has_lost: bool,
    /// Delivered and lost bytes in this round.
    round: (u64, u64),
    aggregation: AckAggregation,
}

impl Bbr {
    fn rate(&self, sampler: &RateSampler) -> u64 {
        sampler.delivery_rate().max(sampler.link_rate())
    }

    /// `gain` times the bandwidth-delay product, and room for bursts.
    fn target_in_flight(&self, ack: &AckInfo<'_>, gain: f64, mss: u64) -> u64 {
        let rate = self.rate(ack.rate);
        let min_rtt = self
            .min_rtt
            .map_or(ack.rtt.minimum(), |(rtt, _)| rtt)
            .max(MIN_WINDOW_TIME);
        (gain * bytes_in(rate, min_rtt) as f64) as u64 + 3 * burst_size(rate, mss)
    }

    fn check_path_is_full(&mut self, ack: &AckInfo<'_>, mss: u64) {
        let (delivered, lost) = std::mem::take(&mut self.round);
        // From version 2: heavy loss ends the search too, or a shallow queue overflows for rounds.
        let overflowed = lost >= 8 * mss && lost * 10 > delivered;
        if !ack.app_limited {
            let rate = ack.rate.delivery_rate();
            if rate as f64 >= self.plateau_rate as f64 * PROBE_GAIN {
                (self.plateau_rate, self.flat_rounds) = (rate, 0);
            } else {
                self.flat_rounds += 1;
            }
        }
        // One round without growth is enough when both the trains and the RTT show a full link.
        // An RTT that has doubled is more than our pacing could cause, and is taken for jitter.
        let rise = ack.rtt.smoothed().div_duration_f64(ack.rtt.minimum());
        let is_queueing = ack.rate.link_was_full() && (PROBE_GAIN..2.0).contains(&rise);
        self.path_is_full =
            overflowed || self.flat_rounds >= if is_queueing { 1 } else { FLAT_ROUNDS };
    }

    fn cruise(&self, now: Instant) -> Mode {
        // Flows that share a bottleneck should not probe in step. Any phase but the draining one will do.
        Mode::ProbeRate {
            phase: (2 + now.as_nanos() / 1000 % 7) as usize % GAIN_CYCLE.len(),
            since: now,
        }
    }

    fn advance_mode(&mut self, window: &mut Window, ack: &AckInfo<'_>) {
        let mss = window.mss;
        self.mode = match self.mode {
            Mode::Startup if self.path_is_full => Mode::Drain,
            Mode::Drain if ack.in_flight <= self.target_in_flight(ack, 1.0, mss) => {
                self.cruise(ack.now)
            }
            Mode::ProbeRate { phase, since } => {
                let gain = GAIN_CYCLE[phase];
                let lasted = self
                    .min_rtt
                    .is_some_and(|(rtt, _)| ack.now.since(since) > rtt);
                let is_over = if gain > 1.0 {
                    lasted
                        && (ack.lost > 0
                            || ack.prior_in_flight >= self.target_in_flight(ack, gain, mss))
                } else {
                    lasted
                        || (gain < 1.0
                            && ack.prior_in_flight <= self.target_in_flight(ack, 1.0, mss))
                };
                if is_over {
                    Mode::ProbeRate {
                        phase: (phase + 1) % GAIN_CYCLE.len(),
                        since: ack.now,
                    }
                } else {
                    self.mode
                }
            }
            Mode::ProbeRtt { ends_at: None } if ack.in_flight <= MIN_SEGMENTS * mss => {
                Mode::ProbeRtt {
                    ends_at: Some(ack.now + PROBE_RTT_TIME.max(ack.rtt.minimum())),
                }
            }
            Mode::ProbeRtt { ends_at: Some(end) } if ack.now >= end => {
                self.min_rtt = self.min_rtt.map(|(rtt, _)| (rtt, ack.now));
                window.cwnd = window.cwnd.max(std::mem::take(&mut self.saved_cwnd));
                if self.path_is_full {
                    self.cruise(ack.now)
                } else {
                    Mode::Startup
                }
            }
            mode => mode,
        };
    }

    fn update_min_rtt(&mut self, window: &Window, ack: &AckInfo<'_>) {
        let Some(sample) = ack.rtt_sample else { return };
        let (min_rtt, measured_at) = *self.min_rtt.get_or_insert((sample, ack.now));
        let age = ack.now.since(measured_at);
        // A sender that pauses measures the empty path for free, and needs no probe.
        let is_free_probe = ack.sent_into_empty_path && age > MIN_RTT_LIFETIME / 4;
        if sample < min_rtt || is_free_probe || age > MIN_RTT_LIFETIME {
            self.min_rtt = Some((sample, ack.now));
        }
        if age > MIN_RTT_LIFETIME && !is_free_probe && !matches!(self.mode, Mode::ProbeRtt { .. }) {
            self.saved_cwnd = self.saved_cwnd.max(window.cwnd);
            self.mode = Mode::ProbeRtt { ends_at: None };
        }
    }

    fn update_window(&mut self, window: &mut Window, ack: &AckInfo<'_>) {
        let mss = window.mss;
        let mut cwnd = window.cwnd.saturating_sub(ack.lost);
        // No packet conservation when application-limited: the flight is far below what the path holds.
        if std::mem::take(&mut self.entering_recovery) && !ack.rate.is_app_limited() {
            self.conserving_until = Some(ack.now + ack.rtt.smoothed());
            cwnd = 0;
        }
        self.conserving_until = self.conserving_until.filter(|&until| ack.now < until);
        if self.conserving_until.is_some() {
            cwnd = cwnd.max(ack.in_flight + ack.bytes);
        } else if self.path_is_full {
            let target = self.target_in_flight(ack, WINDOW_GAIN, mss)
                + self.aggregation.allowance(self.rate(ack.rate));
            cwnd = (cwnd + ack.bytes).min(target);
        } else if ack.rate.link_was_full() && cwnd < self.target_in_flight(ack, 1.0, mss) {
            // The path is known to hold this much, and pacing spreads it out.
            cwnd += 3 * ack.bytes;
        } else if cwnd < self.target_in_flight(ack, STARTUP_GAIN, mss) {
            cwnd += ack.bytes;
        }
        let is_probing = matches!(self.mode, Mode::ProbeRtt { .. });
        window.cwnd = if is_probing {
            MIN_SEGMENTS * mss
        } else {
            cwnd.max(MIN_SEGMENTS * mss)
        };
        // BBR has no threshold, but schedulers read it to predict growth.
        window.ssthresh = if self.path_is_full {
            window.cwnd
        } else {
            u64::MAX
        };
    }
}

impl Controller for Bbr {
    fn on_ack(&mut self, window: &mut Window, ack: &AckInfo<'_>) {
        self.round = (self.round.0 + ack.bytes, self.round.1 + ack.lost);
        if ack.round_started && !self.path_is_full {
            self.check_path_is_full(ack, window.mss);
        }
        let rate = self.rate(ack.rate);
        self.aggregation.update(ack, rate, window.cwnd);
        self.advance_mode(window, ack);
        self.update_min_rtt(window, ack);
        self.update_window(window, ack);
    }

    fn on_congestion(&mut self, _now: Instant, window: &mut Window, _used: u64) {
        self.saved_cwnd = self.saved_cwnd.max(window.cwnd);
        self.entering_recovery = true;
        self.has_lost = true;
    }

    fn on_timeout(&mut self, _window: &mut Window) {
        (self.entering_recovery, self.conserving_until) = (false, None);
        self.plateau_rate = 0;
    }

    fn on_recovery_end(&mut self, window: &mut Window) {
        (self.entering_recovery, self.conserving_until) = (false, None);
        if !self.holds_back() {
            window.cwnd = window.cwnd.max(std::mem::take(&mut self.saved_cwnd));
        }
    }

    fn holds_back(&self) -> bool {
        matches!(self.mode, Mode::ProbeRtt { .. })
    }

    fn pacing_rate(&self, window: &Window, rtt: &Rtt, sampler: &RateSampler) -> u64 {
        let rate = self.rate(sampler) as f64;
        let is_known = self.path_is_full || sampler.link_was_full();
        let paced = match self.mode {
            Mode::Drain => rate / STARTUP_GAIN,
            Mode::ProbeRtt { .. } => rate,
            _ if !is_known => startup_pacing_rate(rate, window, rtt),
            _ if sampler.is_app_limited() => {
                app_limited_gain(sampler, sampler.link_was_full() && self.has_lost) * rate
            }
            Mode::Startup => PROBE_GAIN * rate,
            Mode::ProbeRate { phase, .. } => GAIN_CYCLE[phase] * PACING_MARGIN * rate,
        };
        // However low the estimate falls, two segments leave in each round trip.
        paced.max((2 * window.mss) as f64 / rtt.smoothed().as_secs_f64()) as u64
    }
}
