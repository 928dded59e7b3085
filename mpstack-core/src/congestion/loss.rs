//! The share of segments that a path loses.

/// The average covers up to this many segments.
const MEMORY: f64 = 1000.0;
const GUESS: f64 = 0.002;

#[derive(Clone, Copy, Debug)]
pub(crate) struct LossRate {
    share: f64,
    /// How many segments the share rests on.
    segments: f64,
    /// The weight that the guess still has in it.
    guessed: f64,
}

impl Default for LossRate {
    /// A few segments that all arrive do not show that a path is clean, so it starts from a guess.
    fn default() -> Self {
        Self {
            share: GUESS,
            segments: 100.0,
            guessed: 1.0,
        }
    }
}

impl LossRate {
    pub fn share(&self) -> f64 {
        self.share
    }

    /// Without the guess, once as many segments have been seen as it stands for.
    pub fn measured(&self) -> Option<f64> {
        let seen = || (self.share - GUESS * self.guessed).max(0.0) / (1.0 - self.guessed);
        (self.guessed <= 0.5).then(seen)
    }

    /// Both amounts are in segments.
    pub fn update(&mut self, delivered: f64, lost: f64) {
        let segments = self.segments + delivered + lost;
        self.share = (self.share * self.segments + lost) / segments;
        self.guessed *= self.segments / segments;
        self.segments = segments.min(MEMORY);
    }

    /// Takes over another estimate of the same path, unless that rests on fewer segments.
    pub fn adopt(&mut self, other: Self) {
        if other.segments >= self.segments {
            *self = other;
        }
    }
}

#[test]
fn the_measured_share_owes_nothing_to_the_guess() {
    let mut loss = LossRate::default();
    loss.update(20.0, 0.0);
    assert_eq!(loss.measured(), None);
    loss.update(170.0, 10.0);
    assert!((loss.measured().unwrap() - 0.05).abs() < 1e-9);
}
