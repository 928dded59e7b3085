//! How much may go ahead of bulk traffic, and how much may be copied.

use mpstack_sched::Instant;

/// However slow a path seems, two calls fit. Bytes per second.
const MIN_RATE: f64 = 32_000.0;
/// What can be saved up: this many seconds' worth, and at least [`MIN_BURST`].
const BURST_TIME: f64 = 0.1;
const MIN_BURST: f64 = 32_000.0;

/// A token bucket that fills at a share of a path's capacity.
pub(super) struct Budget {
    share: f64,
    /// What has been taken and not yet earned back.
    debt: f64,
    updated_at: Instant,
}

impl Budget {
    pub fn new(share: f64) -> Self {
        Self {
            share,
            debt: 0.0,
            updated_at: Instant::ZERO,
        }
    }

    /// A new flow gets only the upper half of the bucket, so that a flood of them leaves a call its
    /// place.
    pub fn take(&mut self, now: Instant, capacity: u64, bytes: usize, is_new: bool) -> bool {
        let rate = (self.share * capacity as f64).max(MIN_RATE);
        let earned = rate * now.since(self.updated_at).as_secs_f64();
        (self.debt, self.updated_at) = ((self.debt - earned).max(0.0), now);
        let depth = (rate * BURST_TIME).max(MIN_BURST) / if is_new { 2.0 } else { 1.0 };
        let fits = self.debt + bytes as f64 <= depth;
        if fits {
            self.debt += bytes as f64;
        }
        fits
    }
}

/// The user's limit on copies, as a share of all bytes.
pub(super) struct Allowance {
    share: f64,
    credit: f64,
}

impl Allowance {
    pub fn new(share: f64) -> Self {
        Self { share, credit: 0.0 }
    }

    pub fn earn(&mut self, bytes: usize) {
        self.credit = (self.credit + self.share * bytes as f64).min(MIN_BURST);
    }

    pub fn take(&mut self, bytes: usize) -> bool {
        let fits = self.credit >= bytes as f64;
        if fits {
            self.credit -= bytes as f64;
        }
        fits
    }
}
