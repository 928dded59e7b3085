//! Generated links whose rate and delay vary as those of recorded ones do.
//!
//! The logarithm of the rate is the sum of a slow and a fast part. Their deviations, the slow
//! part's memory and the outages are fitted to two minutes each of LTE in a car (Mahimahi's AT&T and
//! Verizon traces) and of a Starlink dish (LeoCC's, with delays from irtt).

use std::{iter::repeat_n, time::Duration};

use mpstack_sim::{DelayTrace, Trace};
use rand::Rng;
use rand_chacha::ChaCha8Rng;

/// A generated link repeats after so many slots of 100 ms.
const SLOTS: usize = 1200;
const SLOT_MILLIS: usize = 100;
/// Starlink hands a dish to another satellite every 15 s.
const HANDOVER_STEPS: usize = 1500;
/// A wandering delay holds for 0.4 s.
const WANDER_STEPS: usize = 40;

/// How a kind of link varies.
pub(super) struct Radio {
    slow: f64,
    fast: f64,
    /// The slow part's correlation from one slot to the next.
    memory: f64,
    /// The chance that an outage begins in a slot, and that it goes on for another.
    outage: (f64, f64),
    has_handovers: bool,
}

impl Radio {
    pub const NAMES: [&str; 2] = ["lte", "starlink"];

    pub fn named(name: &str) -> Self {
        match name {
            "lte" => Self {
                slow: 0.7,
                fast: 0.4,
                memory: 0.96,
                outage: (0.03, 0.55),
                has_handovers: false,
            },
            _ => Self {
                slow: 0.18,
                fast: 0.28,
                memory: 0.985,
                outage: (0.001, 0.2),
                has_handovers: true,
            },
        }
    }

    /// Capacity with this mean.
    pub fn capacity(&self, rng: &mut ChaCha8Rng, mbit: f64) -> Option<Trace> {
        let (mut slow, mut is_out) = (0.0, false);
        let slot = |_| {
            slow = self.memory * slow + (1.0 - self.memory.powi(2)).sqrt() * normal(rng);
            is_out = rng.random_bool(if is_out { self.outage.1 } else { self.outage.0 });
            f64::from(!is_out) * (self.slow * slow + self.fast * normal(rng)).exp()
        };
        let levels: Vec<f64> = (0..SLOTS).map(slot).collect();
        let scale = mbit * SLOTS as f64 / levels.iter().sum::<f64>();
        Trace::from_rates((levels.iter()).flat_map(|level| repeat_n(level * scale, SLOT_MILLIS)))
    }

    /// Delay beyond the path's own: up to 20 ms for each satellite, and 6 ms for a missed frame.
    pub fn delays(&self, rng: &mut ChaCha8Rng) -> Option<DelayTrace> {
        let mut level = 0.0;
        let step = |index: usize| {
            if index.is_multiple_of(HANDOVER_STEPS) {
                level = 20.0 * rng.random::<f64>().powi(2);
            }
            super::from_millis(level + rng.random::<f64>() + 6.0 * f64::from(rng.random_bool(0.12)))
        };
        DelayTrace::new((0..10 * SLOTS).map(step)).filter(|_| self.has_handovers)
    }
}

/// A delay that is drawn anew from 0 to `most` every 0.4 s.
pub(super) fn wander(rng: &mut ChaCha8Rng, most: Duration) -> Option<DelayTrace> {
    let levels = (0..10 * SLOTS / WANDER_STEPS).map(|_| most.mul_f64(rng.random()));
    DelayTrace::new(levels.flat_map(|level| repeat_n(level, WANDER_STEPS)))
}

fn normal(rng: &mut ChaCha8Rng) -> f64 {
    rng.sample(rand_distr::StandardNormal)
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;

    use super::*;

    #[test]
    fn a_generated_link_has_the_mean_that_was_asked_for() {
        for name in Radio::NAMES {
            let trace = Radio::named(name).capacity(&mut ChaCha8Rng::seed_from_u64(1), 7.0);
            assert!((trace.unwrap().mean_mbit() - 7.0).abs() < 0.1);
        }
    }
}
