//! A token bucket that drops what exceeds it, as in RFC 2697 with no excess burst.

#[derive(Clone, Copy, Debug)]
pub(super) struct Policer {
    pub bits_per_second: f64,
    pub bucket_bytes: usize,
}

/// How far a policer's bucket is from full, which is how it starts.
#[derive(Debug, Default)]
pub(super) struct Bucket {
    spent_bytes: f64,
    refilled_at: u64,
}

impl Bucket {
    /// Takes the tokens for a frame, if there are enough.
    pub fn admits(&mut self, policer: Policer, now: u64, bytes: usize) -> bool {
        let elapsed = now.saturating_sub(self.refilled_at) as f64 / 1e9;
        self.spent_bytes = (self.spent_bytes - elapsed * policer.bits_per_second / 8.0).max(0.0);
        self.refilled_at = now;
        let fits = self.spent_bytes + bytes as f64 <= policer.bucket_bytes as f64;
        if fits {
            self.spent_bytes += bytes as f64;
        }
        fits
    }
}
