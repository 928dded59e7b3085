//! Bursty loss: Gilbert's two-state channel, in continuous time.
//!
//! A burst lasts for a time, as a radio's fade does. Counted in packets, it would wait for every
//! retransmission of an idle flow, however long that backed off.

use rand::Rng;

#[derive(Debug, Default)]
pub(super) struct Fading {
    is_bad: bool,
    sampled_at: u64,
}

impl Fading {
    /// Whether the channel is in a burst at `now`. Bursts take up `share` of the time and last
    /// `mean_burst` nanoseconds on average.
    pub fn is_bad(&mut self, rng: &mut impl Rng, now: u64, share: f64, mean_burst: u64) -> bool {
        let elapsed = now.saturating_sub(self.sampled_at) as f64;
        let memory = (-elapsed / (mean_burst as f64 * (1.0 - share))).exp();
        let chance = share + (f64::from(self.is_bad) - share) * memory;
        self.sampled_at = now;
        self.is_bad = rng.random::<f64>() < chance;
        self.is_bad
    }
}
