//! The round trip without any queue of ours, and how much it varies. All times are seconds.

use std::time::Duration;

use mpstack_sched::Instant;

use super::interval::Interval;

/// The lowest round trip covers one to two of these.
const LOWEST_EPOCH: Duration = Duration::from_secs(60);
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

    pub fn on_sample(&mut self, now: Instant, rtt: f64) {
        if self.lowest[0] == 0.0 {
            (self.lowest, self.epoch_started) = ([rtt; 2], now);
        } else if now.since(self.epoch_started) > LOWEST_EPOCH {
            (self.lowest, self.epoch_started) = ([rtt, self.lowest[0]], now);
        }
        self.lowest[0] = self.lowest[0].min(rtt);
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

    /// Follows round trips that fall below the floor.
    pub fn follow(&mut self, interval: &Interval) {
        let queue = interval.min_rtt - self.rtt();
        if queue < -self.noise {
            self.measured += (queue + self.noise) / SPANS.floor;
        }
    }

    /// Takes the floor from an interval that met no queue of ours, and returns it.
    pub fn measure(&mut self, interval: &Interval) -> f64 {
        // A thin flight meets less jitter than a full one, and its mean is the better guide.
        self.measured = (interval.mean_rtt - self.spread).max(interval.min_rtt);
        self.measured
    }

    pub fn on_longer_route(&mut self, rtt: f64) {
        self.lowest = [rtt; 2];
    }
}
