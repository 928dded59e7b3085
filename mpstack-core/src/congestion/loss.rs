//! The share of segments that a path loses.

/// The average covers up to this many segments.
const MEMORY: f64 = 1000.0;

#[derive(Clone, Copy, Debug)]
pub(crate) struct LossRate {
    share: f64,
    /// How many segments the share rests on.
    segments: f64,
}

impl Default for LossRate {
    /// A few segments that all arrive do not show that a path is clean, so it starts from a guess.
    fn default() -> Self {
        Self {
            share: 0.002,
            segments: 100.0,
        }
    }
}

impl LossRate {
    pub fn share(&self) -> f64 {
        self.share
    }

    /// Both amounts are in segments.
    pub fn update(&mut self, delivered: f64, lost: f64) {
        let segments = self.segments + delivered + lost;
        self.share = (self.share * self.segments + lost) / segments;
        self.segments = segments.min(MEMORY);
    }

    /// Takes over another estimate of the same path, unless that rests on fewer segments.
    pub fn adopt(&mut self, other: Self) {
        if other.segments >= self.segments {
            *self = other;
        }
    }
}
