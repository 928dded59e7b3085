//! How much may go ahead of bulk traffic, and how much may be copied.

use mpstack_sched::Instant;

use super::profile::{Mean, Rank};

/// However slow a path seems, two voice calls fit. Bytes per second.
const MIN_RATE: f64 = 32_000.0;
/// What can be saved up: this many seconds' worth, and at least [`MIN_BURST`].
const BURST_TIME: f64 = 0.3;
const MIN_BURST: f64 = 32_000.0;
/// Flows are let back in while they leave this share of a budget to newcomers.
const RESERVE: f64 = 0.3;

/// A token bucket that fills at a share of a capacity.
pub(super) struct TokenBucket {
    share: f64,
    /// What has been taken and not yet earned back.
    debt: f64,
    taken: Mean<500>,
    updated_at: Instant,
}

impl TokenBucket {
    pub fn new(share: f64) -> Self {
        Self {
            share,
            debt: 0.0,
            taken: Mean::default(),
            updated_at: Instant::ZERO,
        }
    }

    /// In bytes per second.
    pub fn rate(&self, capacity: u64) -> f64 {
        (self.share * capacity as f64).max(MIN_RATE)
    }

    fn refill(&mut self, now: Instant, capacity: u64) {
        let pause = now.since(self.updated_at).as_secs_f64();
        self.taken.add(pause, 0.0);
        self.debt = (self.debt - self.rate(capacity) * pause).max(0.0);
        self.updated_at = now;
    }

    /// A higher rank draws the bucket lower, so lower ranks run dry first.
    pub fn take(&mut self, now: Instant, capacity: u64, bytes: usize, rank: Rank) -> bool {
        self.refill(now, capacity);
        let depth = (self.rate(capacity) * BURST_TIME).max(MIN_BURST);
        let reach = match rank {
            Rank::Growing => 0.5,
            Rank::Steady => 0.8,
            Rank::Voice => 1.0,
        };
        let fits = self.debt + bytes as f64 <= reach * depth;
        if fits {
            self.debt += bytes as f64;
            self.taken.add(0.0, bytes as f64);
        }
        fits
    }

    /// Counts on one more flow of `rate`, if there is room for it.
    pub fn admit(&mut self, now: Instant, capacity: u64, rate: f64) -> bool {
        self.refill(now, capacity);
        let others = self.taken.rate / (1.0 - RESERVE);
        let fits = others + rate <= self.rate(capacity);
        if fits {
            self.taken.rate += rate;
        }
        fits
    }
}
