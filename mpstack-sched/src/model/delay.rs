//! How long a path takes to deliver n packets, learned from its ACKs (Fahmi et al., IV-A2).
//!
//! A sample is a packet's round trip and the number n of packets in flight when it left. What the
//! round trip exceeds the lowest by is the sum of n inter-packet delays. Samples are grouped by
//! the power of two below n, and each group gives a mean and a Chernoff-Hoeffding bound.
//!
//! Times are nanoseconds.

use std::collections::VecDeque;
use std::time::Duration;

use statrs::statistics::Statistics;

use crate::time::nanos;
use crate::{Ack, Instant, Path};

/// Groups for 1, 2, 4, ... 2^19 packets: more than any window.
const GROUPS: usize = 20;

/// New samples push out the old beyond this many.
const MAX_SAMPLES: usize = 96;

/// The range of fewer samples than this says little about their spread.
const FEW_SAMPLES: usize = 4;

/// Packets sent close together meet the same queue and tell the same story, so a group takes one
/// sample per quarter of a round trip, and at most one in this time.
const MIN_SPACING: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Debug)]
struct Sample {
    acked_at: Instant,
    rtt: f32,
    packets: u32,
}

impl Sample {
    fn group(&self) -> usize {
        self.packets.ilog2() as usize
    }
}

/// The delay of n packets beyond the lowest round trip, known at powers of two and linear between
/// them. It never falls as n grows.
#[derive(Clone, Debug, Default)]
pub(crate) struct DelayCurve {
    pub(super) mean: [f64; GROUPS + 1],
    pub(super) bound: [f64; GROUPS + 1],
}

impl DelayCurve {
    pub const MAX_PACKETS: u32 = (1 << GROUPS) - 1;

    /// The expected delay of `packets`, which is at least one.
    #[inline]
    pub fn mean(&self, packets: u32) -> f64 {
        interpolate(&self.mean, packets)
    }

    /// The delay that `packets` exceed with probability ε at most.
    #[inline]
    pub fn bound(&self, packets: u32) -> f64 {
        interpolate(&self.bound, packets)
    }

    /// The most packets, fewer than `limit`, whose bound is within `time`.
    #[inline]
    pub fn packets_within(&self, time: f64, limit: u32) -> u32 {
        if time < self.bound[0] {
            return 0;
        }
        let mut group = limit.ilog2() as usize;
        while self.bound[group] > time {
            group -= 1;
        }
        let (low, high) = (self.bound[group], self.bound[group + 1]);
        let part = if time >= high {
            1.0
        } else {
            (time - low) / (high - low)
        };
        ((f64::from(1u32 << group) * (1.0 + part)) as u32).min(limit - 1)
    }
}

#[inline]
fn interpolate(knots: &[f64; GROUPS + 1], packets: u32) -> f64 {
    let packets = packets.clamp(1, DelayCurve::MAX_PACKETS);
    let group = packets.ilog2() as usize;
    let part = f64::from(packets << (GROUPS - group)) / f64::from(1u32 << GROUPS) - 1.0;
    knots[group] + (knots[group + 1] - knots[group]) * part
}

#[derive(Clone, Debug)]
pub(crate) struct DelayEstimator {
    samples: VecDeque<Sample>,
    /// For each group, the earliest sending time that it takes a sample from.
    next_sample: [Instant; GROUPS],
    spacing: Duration,
    mss: u64,
    curve: DelayCurve,
    /// When the curve must be fitted again, and the ε that it was fitted for.
    valid_until: Instant,
    epsilon: f64,
    /// New samples wait until then, so that a busy path is fitted once per round trip.
    next_fit: Instant,
}

impl Default for DelayEstimator {
    fn default() -> Self {
        Self {
            samples: VecDeque::with_capacity(MAX_SAMPLES),
            next_sample: [Instant::ZERO; GROUPS],
            spacing: MIN_SPACING,
            mss: 1,
            curve: DelayCurve::default(),
            valid_until: Instant::ZERO,
            epsilon: 0.0,
            next_fit: Instant::ZERO,
        }
    }
}

impl DelayEstimator {
    #[inline]
    pub fn record(&mut self, ack: &Ack) {
        let packets = ack
            .in_flight_at_send
            .div_ceil(self.mss)
            .clamp(1, DelayCurve::MAX_PACKETS.into());
        let next_sample = &mut self.next_sample[packets.ilog2() as usize];
        if ack.sent_at < *next_sample {
            return;
        }
        *next_sample = ack.sent_at + self.spacing;
        if self.samples.len() == MAX_SAMPLES {
            self.samples.pop_front();
        }
        let rtt = nanos(ack.now.since(ack.sent_at)) as f32;
        self.samples.push_back(Sample {
            acked_at: ack.now,
            rtt,
            packets: packets as u32,
        });
        self.valid_until = self.valid_until.min(self.next_fit);
    }

    /// Fits the curve again if samples have come or expired, and says whether it did.
    #[inline]
    pub fn refresh(&mut self, now: Instant, path: &Path, epsilon: f64, max_age: Duration) -> bool {
        if now < self.valid_until && epsilon == self.epsilon {
            return false;
        }
        while self
            .samples
            .pop_front_if(|oldest| now >= oldest.acked_at + max_age)
            .is_some()
        {}
        self.valid_until = self.samples.front().map_or(now, |oldest| oldest.acked_at) + max_age;
        self.next_fit = now + path.min_rtt;
        self.spacing = (path.min_rtt / 4).max(MIN_SPACING);
        (self.mss, self.epsilon) = (path.segment(), epsilon);
        self.fit(nanos(path.min_rtt) as f64);
        true
    }

    #[inline]
    pub fn curve(&self) -> &DelayCurve {
        &self.curve
    }

    fn fit(&mut self, min_rtt: f64) {
        let mut groups = [None; GROUPS + 1];
        let mut present = self
            .samples
            .iter()
            .fold(0u32, |all, sample| all | 1 << sample.group());
        while present != 0 {
            let group = present.trailing_zeros() as usize;
            groups[group] = Some(self.summarise(group, min_rtt));
            present &= present - 1;
        }
        let widest = groups
            .iter()
            .flatten()
            .fold(0.0, |widest, group| group.range.max(widest));
        // Equation 3, with the observed range for a and b.
        let hoeffding = (-self.epsilon.ln() / 2.0).sqrt();

        // Below the first known group the delay is zero: the lowest round trip alone.
        let (mut mean, mut margin) = (0.0, 0.0);
        let (mut highest_mean, mut highest_bound) = (0.0f64, 0.0f64);
        for (knot, group) in groups.iter().enumerate() {
            (mean, margin) = match group {
                Some(group) if group.count < FEW_SAMPLES => (group.mean, hoeffding * widest),
                Some(group) => (group.mean, hoeffding * group.range),
                // Equation 10 for twice the packets, and the square root of equation 2.
                None => (mean * 2.0, margin * std::f64::consts::SQRT_2),
            };
            highest_mean = highest_mean.max(mean);
            highest_bound = highest_bound.max(mean + margin);
            (self.curve.mean[knot], self.curve.bound[knot]) = (highest_mean, highest_bound);
        }
    }

    /// A group's delays, each scaled by equation 10 to the group's power of two.
    fn summarise(&self, group: usize, min_rtt: f64) -> Summary {
        let (mut delays, mut count) = ([0.0; MAX_SAMPLES], 0);
        for sample in self.samples.iter().filter(|sample| sample.group() == group) {
            let delay = (f64::from(sample.rtt) - min_rtt).max(0.0);
            delays[count] = delay * f64::from(1u32 << group) / f64::from(sample.packets);
            count += 1;
        }
        let delays = &delays[..count];
        let range = Statistics::max(delays) - Statistics::min(delays);
        Summary {
            mean: delays.mean(),
            range,
            count,
        }
    }
}

#[derive(Clone, Copy)]
struct Summary {
    mean: f64,
    range: f64,
    count: usize,
}

#[cfg(test)]
mod tests;
