//! What `lowq` gives up while a call uses the path. Times are seconds.

use std::time::Duration;

use mpstack_sched::Instant;

use super::interval::Interval;

/// The queue is steered to this share of its target, the estimate grows by smaller steps, and the
/// window is tighter. Chosen on the lab's `call-loaded` case.
const TARGET: f64 = 0.25;
pub(super) const GROWTH: f64 = 0.03;
pub(super) const WINDOW_GAIN: f64 = 1.1;
/// Start-up's overshoot is this less one, in round trips of queue.
pub(super) const STARTUP_GAIN: f64 = 1.6;
/// The aim leaves room for this many times the spread of the round trips.
const JITTER: f64 = 3.0;
/// The small steps end this far above the rate at which the link was last full.
pub(super) const CAUTION: f64 = 1.2;
/// A call is over after this long without a datagram.
const LIFETIME: Duration = Duration::from_millis(500);
/// A radio fades faster than a sender can follow, so only spare room keeps its queue short. Each
/// interval with a queue that a caller would hear gives up a step of the window.
const AUDIBLE_QUEUE: f64 = 0.045;
const RESTRAINT_STEP: f64 = 0.1;
/// This share of the window returns each second.
const RECOVERY: f64 = 0.05;

#[derive(Debug, Default)]
pub(super) struct Call {
    sent_at: Instant,
    /// The share of the window that goes unused.
    restraint: f64,
    /// The most that may.
    spare: f64,
}

/// The queue to steer to, in place of `target`. An aim within the `noise` or the `spread` is never
/// met, and would keep the rate low for ever.
pub(super) fn aim(target: f64, noise: f64, spread: f64) -> f64 {
    noise.max(JITTER * spread).clamp(TARGET * target, target)
}

impl Call {
    pub fn on_datagram(&mut self, now: Instant, spare: f64) {
        (self.sent_at, self.spare) = (now, spare);
    }

    pub fn is_over(&self, now: Instant) -> bool {
        now.since(self.sent_at) > LIFETIME
    }

    pub fn on_interval(&mut self, interval: &Interval, floor: f64) {
        let is_heard = interval.mean_rtt > floor + AUDIBLE_QUEUE && !interval.app_limited;
        self.restraint = match is_heard {
            true => (self.restraint + RESTRAINT_STEP).min(self.spare),
            false => (self.restraint - RECOVERY * interval.length).max(0.0),
        };
    }

    /// What [`Self::restrain`] took off to leave `window`.
    pub fn withheld(&self, window: u64) -> u64 {
        (window as f64 * self.restraint / (1.0 - self.restraint)) as u64
    }

    pub fn restrain(&self, window: u64) -> u64 {
        (window as f64 * (1.0 - self.restraint)) as u64
    }
}
