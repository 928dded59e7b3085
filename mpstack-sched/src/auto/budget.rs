//! How much may be sent twice.

/// Saved credit is capped, so that a long download cannot pay for a storm of copies later.
const MAX_CREDIT: f64 = 32_000.0;
/// A burst of up to this many bytes may be sent twice: one loss would dominate its time, and a copy
/// costs little.
const SMALL_BURST: u64 = 100_000;
/// A larger one may repeat this share of its first [`LARGE_BURST`] bytes.
const BURST_SHARE: f64 = 0.07;
const LARGE_BURST: u64 = 1_000_000;

/// A share of all new bytes, and by default an allowance for each burst besides. A burst lasts until
/// all of it is acknowledged.
#[derive(Clone, Debug)]
pub struct CopyBudget {
    share: f64,
    favours_bursts: bool,
    credit: f64,
    burst: u64,
    /// What this burst has used of its allowance.
    allowed: u64,
}

impl Default for CopyBudget {
    fn default() -> Self {
        Self {
            favours_bursts: true,
            ..Self::strictly(0.01)
        }
    }
}

impl CopyBudget {
    /// Copies may come to this share of the new bytes.
    pub fn strictly(share: f64) -> Self {
        Self {
            share: share.max(0.0),
            favours_bursts: false,
            credit: 0.0,
            burst: 0,
            allowed: 0,
        }
    }

    #[inline]
    pub(super) fn end_burst(&mut self) {
        (self.burst, self.allowed) = (0, 0);
    }

    /// Counts new bytes.
    #[inline]
    pub fn earn(&mut self, bytes: u64) {
        self.burst += bytes;
        self.credit = (self.credit + self.share * bytes as i64 as f64).min(MAX_CREDIT);
    }

    pub(super) fn spend(&mut self, bytes: u64) {
        let free = bytes.min(self.allowance());
        self.allowed += free;
        self.credit = (self.credit - (bytes - free) as f64).max(-MAX_CREDIT);
    }

    /// Counts a copy, if there is enough for it.
    pub fn take(&mut self, bytes: u64) -> bool {
        let fits = self.available() >= bytes;
        self.spend(bytes * u64::from(fits));
        fits
    }

    pub(super) fn burst(&self) -> u64 {
        self.burst
    }

    /// Whether all of the present burst may be sent twice.
    #[inline]
    pub(super) fn covers_burst(&self) -> bool {
        self.favours_bursts && self.burst <= SMALL_BURST
    }

    pub(super) fn available(&self) -> u64 {
        self.allowance() + self.credit as u64
    }

    fn allowance(&self) -> u64 {
        let whole = match self.burst {
            _ if !self.favours_bursts => 0,
            burst if burst <= SMALL_BURST => burst,
            burst => (burst.min(LARGE_BURST) as f64 * BURST_SHARE) as u64,
        };
        whole.saturating_sub(self.allowed)
    }
}
