//! Spreading a window over time.

use std::time::Duration;

use mpstack_sched::Instant;

/// The most payload in one burst: with its headers it must fit the IP length field.
pub(crate) const MAX_BURST: u64 = 65_535 - 100;

/// A token bucket, kept as the time at which the next burst may leave.
#[derive(Debug)]
pub(crate) struct Pacer {
    release_at: Instant,
    /// The credit that may build up, to make up for timers that fire late.
    slack: Duration,
    /// The initial window leaves unpaced: its spacing on arrival shows the path's rate.
    unpaced: u64,
}

impl Pacer {
    pub fn new(slack: Duration, unpaced: u64) -> Self {
        Self {
            release_at: Instant::ZERO,
            slack,
            unpaced,
        }
    }

    pub fn release_at(&self) -> Instant {
        self.release_at
    }

    /// About a millisecond's worth, and at least two segments.
    pub fn burst(&self, rate: u64, mss: u64) -> u64 {
        (rate / 1000).max(2 * mss).max(self.unpaced).min(MAX_BURST)
    }

    pub fn on_sent(&mut self, now: Instant, bytes: u64, rate: u64) {
        if self.unpaced >= bytes {
            self.unpaced -= bytes;
            return;
        }
        self.unpaced = 0;
        let cost = Duration::from_nanos(bytes * 1_000_000_000 / rate.max(1));
        self.release_at = self.release_at.max(now.saturating_sub(self.slack)) + cost;
    }
}
