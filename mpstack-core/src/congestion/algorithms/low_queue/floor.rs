//! The round trip without any queue of ours, and whether a rival keeps the bottleneck full.
//!
//! A sender that yields to delay starves beside one that does not, and on a link whose delay rises
//! by itself. So it makes a *check* now and then, like BBR's ProbeRTT: it empties its own part of
//! the queue and sees what remains. All times are seconds.

use std::time::Duration;

use mpstack_sched::Instant;

use super::interval::Interval;

/// The lowest round trip covers one to two of these.
const LOWEST_EPOCH: Duration = Duration::from_secs(60);
/// Checks begin on multiples of these, so that one host's senders empty a common queue together.
const CHECK_PERIOD: Duration = Duration::from_secs(4);
const CONTESTED_CHECK_PERIOD: Duration = Duration::from_secs(2);
const URGENT_CHECK_PERIOD: Duration = Duration::from_millis(125);
/// A check costs about half a round trip of sending, so far paths have fewer.
const MIN_ROUNDS_BETWEEN_CHECKS: f64 = 10.0;
/// A queue of our own is back at its target after this many round trips, even if the link has slowed.
const SQUEEZE_ROUNDS: f64 = 5.0;
/// A queue that has fallen to this share of its peak is draining.
const DRAINED: f64 = 0.5;
/// Draining an overshoot of our own leaves at least this share of the rate.
const OVERSHOOT_RATE: f64 = 0.85;
/// If the floor rises twice within this time, a rival is filling the queue.
const PUSH_MEMORY: Duration = Duration::from_secs(10);
/// A round trip this far below the floor is no jitter. The check met a queue, as when the link slowed
/// during it.
const STALE_FLOOR: f64 = 0.2;
/// An interval adds to the noise at most this, twice the noise and a quarter of its queue, so that
/// one sudden change hardly counts.
const NOISE_STEP: f64 = 0.001;

/// The number of intervals that each moving average covers.
struct Spans {
    spread: f64,
    noise: f64,
    floor: f64,
}

const SPANS: Spans = Spans {
    spread: 8.0,
    noise: 10.0,
    floor: 12.0,
};

#[derive(Clone, Copy, Debug)]
struct Check {
    /// Since when the flight has been small enough.
    drained_at: Option<Instant>,
    cause: Cause,
}

/// A queue that stays above its target.
#[derive(Clone, Copy, Debug)]
struct Squeeze {
    /// The rate when it began.
    from: f64,
    rounds: f64,
    /// The most by which it has exceeded the target.
    peak: f64,
}

impl Squeeze {
    /// Whether it has outlasted an overshoot of our own, which drains at little cost in `rate`.
    fn is_suspect(&self, excess: f64, rate: f64) -> bool {
        let is_draining = excess < DRAINED * self.peak && rate > OVERSHOOT_RATE * self.from;
        self.rounds >= SQUEEZE_ROUNDS && !is_draining
    }
}

/// Why a check was made.
#[derive(Clone, Copy, Debug)]
pub(super) enum Cause {
    Routine,
    /// A queue ended the search for the link's rate.
    Startup,
    /// A queue has pushed the rate down from this.
    Squeezed(f64),
}

#[derive(Debug, Default)]
pub(super) struct Floor {
    lowest: [f64; 2],
    epoch_started: Instant,
    /// What the last check found, or anything lower since.
    measured: f64,
    /// How far an interval's mean usually lies above its minimum.
    spread: f64,
    /// How far an interval's minimum usually lies from the line through the last two.
    noise: f64,
    last_min_rtts: [f64; 2],
    check: Option<Check>,
    checked_at: Instant,
    squeeze: Option<Squeeze>,
    pushed_at: Option<Instant>,
    /// Whether a rival keeps the bottleneck's queue full.
    is_contested: bool,
    /// Checks in a row that found a contested floor unchanged.
    calm_checks: u8,
}

/// Whether a multiple of `period` lies after `earlier` and not after `later`.
fn crosses(period: Duration, earlier: Instant, later: Instant) -> bool {
    let period = period.as_nanos() as u64;
    earlier.as_nanos() / period < later.as_nanos() / period
}

impl Floor {
    /// The lowest round trip of the last minute or two.
    pub fn lowest(&self) -> f64 {
        self.lowest[0].min(self.lowest[1])
    }

    /// What an interval's minimum is without a queue of ours.
    pub fn rtt(&self) -> f64 {
        self.measured.max(self.lowest())
    }

    pub fn spread(&self) -> f64 {
        self.spread
    }

    pub fn noise(&self) -> f64 {
        self.noise
    }

    /// How much more delay may come of jitter alone as the flight grows: where the order is kept, a
    /// packet waits for the latest of those before it. A rival raises the floor without that spread,
    /// and our own bursts spread round trips by the time of a `segment`.
    pub fn jitter(&self, segment: f64) -> f64 {
        (2.0 * (self.spread - segment).max(0.0)).min((self.rtt() - self.lowest()) / 2.0)
    }

    pub fn is_contested(&self) -> bool {
        self.is_contested
    }

    pub fn is_checking(&self) -> bool {
        self.check.is_some()
    }

    pub fn on_sample(&mut self, now: Instant, rtt: f64) {
        if self.lowest[0] == 0.0 {
            (self.lowest, self.epoch_started, self.checked_at) = ([rtt; 2], now, now);
        } else if now.since(self.epoch_started) > LOWEST_EPOCH {
            (self.lowest, self.epoch_started) = ([rtt, self.lowest[0]], now);
        }
        self.lowest[0] = self.lowest[0].min(rtt);
    }

    pub fn check_after_startup(&mut self) {
        self.check = Some(Check {
            drained_at: None,
            cause: Cause::Startup,
        });
    }

    /// The flight is as small as a check needs.
    pub fn on_drained(&mut self, now: Instant) {
        if let Some(check) = &mut self.check {
            check.drained_at.get_or_insert(now);
        }
    }

    /// The senders paused, which empties the queue as well as any check.
    pub fn on_idle(&mut self) {
        (self.check, self.squeeze) = (None, None);
    }

    /// Takes any interval outside a check.
    pub fn measure_jitter(&mut self, interval: &Interval, target: f64) {
        let spread = (interval.mean_rtt - interval.min_rtt).min(2.0 * self.spread + target);
        self.spread += (spread - self.spread) / SPANS.spread;
        let [last, before] = self.last_min_rtts;
        self.last_min_rtts = [interval.min_rtt, last];
        // A queue that builds or drains at a steady pace leaves the second difference at zero.
        let step = (interval.min_rtt - 2.0 * last + before).abs() / 2.0;
        self.noise += (step
            .min(2.0 * self.noise + NOISE_STEP + 0.25 * (interval.min_rtt - self.lowest()).abs())
            - self.noise)
            / SPANS.noise;
    }

    /// Takes an interval outside a check, at whose end the sender's estimate is `rate`. `target` is
    /// the queue that it aims for.
    pub fn on_interval(&mut self, interval: &Interval, rate: f64, target: f64) {
        let (now, queue) = (interval.ended_at, interval.min_rtt - self.rtt());
        if queue < -STALE_FLOOR && !self.is_contested {
            self.measured = interval.min_rtt;
        } else if queue < -self.noise && !self.is_contested {
            self.measured += (queue + self.noise) / SPANS.floor;
        }
        if interval.min_rtt < self.lowest() + target / 3.0 && !self.is_contested {
            self.checked_at = now;
        }
        let is_long = queue > 1.2 * target && !interval.app_limited && !self.is_contested;
        let last = self.squeeze.unwrap_or(Squeeze {
            from: rate,
            rounds: 0.0,
            peak: 0.0,
        });
        self.squeeze = is_long.then_some(Squeeze {
            rounds: last.rounds + interval.length / interval.mean_rtt,
            peak: last.peak.max(queue - target),
            ..last
        });
        let is_squeezed = is_long && last.is_suspect(queue - target, rate);
        let rounds_since = |at: Instant| now.since(at).as_secs_f64() / interval.mean_rtt;
        let period = match (is_squeezed, self.is_contested) {
            (true, _) => URGENT_CHECK_PERIOD,
            _ if interval.app_limited => return,
            _ if rounds_since(self.checked_at) < MIN_ROUNDS_BETWEEN_CHECKS => return,
            (_, true) => CONTESTED_CHECK_PERIOD,
            _ => CHECK_PERIOD,
        };
        let began_at = now.saturating_sub(Duration::from_secs_f64(interval.length));
        if crosses(period, began_at, now) {
            self.check = Some(Check {
                drained_at: None,
                cause: if is_squeezed {
                    Cause::Squeezed(last.from)
                } else {
                    Cause::Routine
                },
            });
        }
    }

    /// Takes an interval during a check. If it ends the check and shows that the queue was not the
    /// sender's own, returns the cause.
    pub fn on_check_interval(&mut self, interval: &Interval, target: f64) -> Option<Cause> {
        let check = self.check.take_if(|check| {
            check
                .drained_at
                .is_some_and(|at| interval.first_sent_at >= at && interval.samples > 1)
        })?;
        let (now, before) = (interval.ended_at, self.rtt());
        (self.checked_at, self.squeeze) = (now, None);
        // A thin flight meets less jitter than a full one, and its mean is the better guide.
        self.measured = (interval.mean_rtt - self.spread).max(interval.min_rtt);
        let is_steady = (self.measured - before).abs() < target / 2.0;
        if self.is_contested {
            let is_empty = self.measured < self.lowest() + target;
            self.calm_checks = if is_steady { self.calm_checks + 1 } else { 0 };
            self.is_contested = !is_empty && self.calm_checks < 2;
            self.pushed_at = Some(now);
            return None;
        }
        let is_foreign = match check.cause {
            Cause::Routine => self.measured > before + target,
            Cause::Startup => self.measured > before + target / 3.0,
            Cause::Squeezed(_) => !is_steady && self.measured > self.lowest() + target,
        };
        if is_steady
            && matches!(check.cause, Cause::Routine)
            && interval.min_rtt > self.lowest() + 2.0 * target
        {
            // The route has become longer.
            self.lowest = [interval.min_rtt; 2];
        }
        if !is_foreign {
            return None;
        }
        let last = self.pushed_at.replace(now);
        self.is_contested = matches!(check.cause, Cause::Squeezed(_))
            && last.is_some_and(|at| now.since(at) < PUSH_MEMORY);
        self.calm_checks = 0;
        Some(check.cause)
    }
}
