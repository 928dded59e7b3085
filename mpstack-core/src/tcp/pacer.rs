//! Spreading a window over time.

use std::time::Duration;

use mpstack_sched::Instant;

/// The most payload in one burst: with its headers it must fit the IP length field.
pub(crate) const MAX_BURST: u64 = 65_535 - 100;
/// A burst carries what the rate allows in this share of a second. Queues of a millisecond exist.
const BURSTS_PER_SECOND: u64 = 2000;
/// The credit of a sender that was not waiting for the pacer.
const RESUME_CREDIT: Duration = Duration::from_micros(100);

/// The payload of one burst at `rate`: at least two segments.
pub(crate) fn burst_size(rate: u64, mss: u64) -> u64 {
    (rate / BURSTS_PER_SECOND).max(2 * mss).min(MAX_BURST)
}

/// A token bucket, kept as the time at which the next burst may leave.
#[derive(Debug)]
pub(crate) struct Pacer {
    release_at: Instant,
    /// The credit that may build up while data waits, to make up for timers that fire late.
    slack: Duration,
    /// The initial window leaves unpaced: its spacing on arrival shows the path's rate.
    unpaced: u64,
    was_resting: bool,
}

impl Pacer {
    pub fn new(slack: Duration, unpaced: u64) -> Self {
        Self {
            release_at: Instant::ZERO,
            slack,
            unpaced,
            was_resting: true,
        }
    }

    pub fn release_at(&self) -> Instant {
        self.release_at
    }

    pub fn burst(&self, rate: u64, mss: u64) -> u64 {
        burst_size(rate, mss).max(self.unpaced).min(MAX_BURST)
    }

    /// Nothing waits for the pacer, so the time from now on is not lost to a late timer.
    pub fn rest(&mut self) {
        self.was_resting = true;
    }

    pub fn on_sent(&mut self, now: Instant, bytes: u64, rate: u64) {
        if self.unpaced >= bytes {
            self.unpaced -= bytes;
            return;
        }
        self.unpaced = 0;
        let credit = if std::mem::take(&mut self.was_resting) {
            RESUME_CREDIT
        } else {
            self.slack
        };
        let cost = Duration::from_nanos(bytes * 1_000_000_000 / rate.max(1));
        self.release_at = self.release_at.max(now.saturating_sub(credit)) + cost;
    }
}
