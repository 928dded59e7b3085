//! How long a path takes to deliver n packets, learned from its ACKs (Fahmi et al., IV-A2).
//!
//! A sample is a packet's round trip and the number n of packets in flight when it left. If they
//! left together, what the round trip exceeds the lowest by is the sum of n inter-packet delays. In
//! a running stream the first of them left up to a round trip earlier, and that is added. Samples
//! are grouped by the power of two below n, and each group gives a mean and a bound.
//!
//! Times are nanoseconds.

use std::collections::VecDeque;
use std::time::Duration;

use super::Limits;
use crate::time::nanos;
use crate::{Ack, Instant, Path};

/// Groups for 1, 2, 4, ... 2^19 packets: more than any window.
const GROUPS: usize = 20;

/// New samples push out the old beyond this many.
const MAX_SAMPLES: usize = 96;

/// Fewer samples than this say little about their spread.
const FEW_SAMPLES: usize = 4;

/// A group with this many times the samples of another is trusted over it.
const OVERRULES: usize = 3;

/// With fewer fresh samples than this a path's delay is in doubt, and old ones fill the gap.
const ENOUGH_SAMPLES: usize = 8;

/// Packets sent close together meet the same queue and are not independent, so a group takes one
/// sample per quarter of a round trip, and at most one in this time.
const MIN_SPACING: Duration = Duration::from_millis(1);

/// Longer than any link takes for a packet, so that it limits no estimate.
const UNKNOWN_PACKET_TIME: f64 = 1e12;

#[derive(Clone, Copy, Debug)]
struct Sample {
    acked_at: Instant,
    rtt: f32,
    packets: u32,
    /// Whether it left in the first round trip after a pause.
    is_early: bool,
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
    /// How much too high the means may be, given how few fresh samples show them.
    pub(super) doubt: f64,
    /// A packet's time on the link, or zero while that has not been measured.
    pub(super) per_packet: f64,
    /// The widest standard deviation of any group.
    pub deviation: f64,
}

impl DelayCurve {
    pub const MAX_PACKETS: u32 = (1 << GROUPS) - 1;

    /// The expected delay of `packets`, which is at least one.
    #[inline]
    pub fn mean(&self, packets: u32) -> f64 {
        interpolate(&self.mean, packets)
    }

    /// The delay that `packets` exceed with probability ε, as far as the samples show.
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
    /// The standard deviations by which a normal delay exceeds its mean with that probability. The
    /// margin of equation 3 is over twice as wide, and leaves a varying path idle for too long.
    deviations: f64,
    /// New samples wait until then, so that a busy path is fitted once per round trip.
    next_fit: Instant,
    /// When the path was last seen repairing a loss.
    recovering_at: Option<Instant>,
    /// When that first round trip ends.
    early_until: Instant,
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
            deviations: 0.0,
            next_fit: Instant::ZERO,
            recovering_at: None,
            early_until: Instant::ZERO,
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
        // During a repair, packets wait in the queue behind some that no longer count as in flight.
        if ack.sent_at < *next_sample || Some(ack.sent_at) <= self.recovering_at {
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
            is_early: ack.sent_at < self.early_until,
        });
        self.valid_until = self.valid_until.min(self.next_fit);
    }

    /// Starts afresh if even the newest sample is older than `max_age`.
    pub fn forget_if_aged(&mut self, now: Instant, max_age: Duration) {
        if (self.samples.back()).is_some_and(|newest| now >= newest.acked_at + max_age) {
            self.samples.clear();
            (self.curve, self.valid_until) = (DelayCurve::default(), now);
        }
    }

    /// Fits the curve again if samples have come or expired, and says whether it did.
    #[inline]
    pub fn refresh(&mut self, now: Instant, path: &Path, epsilon: f64, max_age: Duration) -> bool {
        if path.in_recovery {
            self.recovering_at = Some(now);
        }
        if path.in_flight == 0 {
            self.early_until = now + path.min_rtt;
        }
        let is_due = now >= self.valid_until || epsilon != self.epsilon;
        if is_due {
            self.refit(now, path, epsilon, max_age);
        }
        is_due
    }

    /// Out of line, or the compiler would take the quantile's logarithm at every ACK.
    #[inline(never)]
    fn refit(&mut self, now: Instant, path: &Path, epsilon: f64, max_age: Duration) {
        let old = self
            .samples
            .partition_point(|sample| now >= sample.acked_at + max_age);
        let fresh = self.samples.len() - old;
        self.valid_until = self.samples.get(old).map_or(now, |oldest| oldest.acked_at) + max_age;
        self.samples
            .drain(..old.saturating_sub(ENOUGH_SAMPLES.saturating_sub(fresh)));
        self.next_fit = now + path.min_rtt;
        self.spacing = (path.min_rtt / 4).max(MIN_SPACING);
        if epsilon != self.epsilon {
            self.deviations = normal_quantile(epsilon.min(0.5));
        }
        (self.mss, self.epsilon) = (path.segment(), epsilon);
        let per_packet = match path.link_rate.max(path.delivery_rate) {
            0 => UNKNOWN_PACKET_TIME,
            rate => path.segment() as f64 * 1e9 / rate as f64,
        };
        self.curve.per_packet = if path.link_rate > 0 { per_packet } else { 0.0 };
        self.fit(nanos(path.min_rtt) as f64, per_packet);
        if fresh < ENOUGH_SAMPLES {
            self.curve.doubt = f64::INFINITY;
        }
    }

    #[inline]
    pub fn curve(&self) -> &DelayCurve {
        &self.curve
    }

    /// Equation 10 makes delay proportional to the packets, which would multiply one packet's jitter
    /// by hundreds. So each further packet adds at most `per_packet`, its time on the link.
    fn fit(&mut self, min_rtt: f64, per_packet: f64) {
        let groups = self.summarise(min_rtt, per_packet);
        let known = || groups.iter().flatten();
        let Some(smallest) = known().next() else {
            return;
        };
        let widest = known().fold(0.0, |widest, group| group.deviation.max(widest));
        self.curve.deviation = widest;
        let deviation = |group: &Summary| match group.count {
            ..FEW_SAMPLES => widest,
            _ => group.deviation,
        };
        let fewer =
            |packets: f64| (smallest.mean - (smallest.packets - packets) * per_packet).max(0.0);
        let error = deviation(smallest) / (smallest.count as f64).sqrt();
        self.curve.doubt = self.deviations * error;

        let end = groups
            .iter()
            .rposition(Option::is_some)
            .map_or(0, |last| last + 1);
        let (mut mean, mut margin) = (0.0f64, 0.0);
        let (mut highest_mean, mut highest_bound) = (0.0f64, 0.0f64);
        for (knot, group) in groups.iter().enumerate() {
            let packets = f64::from(1u32 << knot);
            (mean, margin) = match group {
                Some(group) => (group.mean, self.deviations * deviation(group)),
                None if packets < smallest.packets => {
                    (fewer(packets), self.deviations * deviation(smallest))
                }
                // Equation 10 for twice the packets, whose error doubles too.
                None if mean <= packets / 2.0 * per_packet && margin <= mean => {
                    (2.0 * mean, 2.0 * margin)
                }
                None => (mean + mean.min(packets / 2.0 * per_packet), margin),
            };
            // Fewer packets take no longer than more do, so a larger group with far more samples
            // overrules this one. Without the link's rate, the groups are scaled too unlike for that.
            let needed = OVERRULES * group.map_or(0, |group| group.count).max(FEW_SAMPLES);
            let larger = groups[knot.min(end)..end].iter().flatten();
            let surer =
                larger.filter(|larger| larger.count >= needed && self.curve.per_packet > 0.0);
            let bound = surer.fold(mean + margin, |bound, surer| {
                bound.min(surer.mean + self.deviations * surer.deviation)
            });
            highest_mean = highest_mean.max(mean.min(bound));
            highest_bound = highest_bound.max(bound);
            (self.curve.mean[knot], self.curve.bound[knot]) = (highest_mean, highest_bound);
        }
    }

    /// Each group's delays, scaled to its power of two.
    fn summarise(&self, min_rtt: f64, per_packet: f64) -> [Option<Summary>; GROUPS + 1] {
        let mut running = [0; GROUPS + 1];
        for sample in &self.samples {
            running[sample.group()] += usize::from(!sample.is_early);
        }
        let mut moments = [Moments::default(); GROUPS + 1];
        for sample in &self.samples {
            let group = sample.group();
            // A first flight also waits for its own jitter, which a running stream overlaps. Mixing the
            // two would pass for spread, and a long transfer ends as a running stream.
            if sample.is_early && running[group] >= ENOUGH_SAMPLES {
                continue;
            }
            let (in_flight, packets) = (f64::from(sample.packets), f64::from(1u32 << group));
            let waited = (f64::from(sample.rtt) - min_rtt).at_least(0.0);
            let on_link = in_flight * self.curve.per_packet;
            let delay = on_link.at_least(waited).at_most(waited + min_rtt);
            let each = (delay / in_flight).at_most(per_packet);
            // Scaling in proportion divides the variance by n², where equation 2 has it grow with n.
            let shrunk = if on_link == 0.0 {
                in_flight / packets
            } else {
                1.0
            };
            moments[group].add(delay - each * (in_flight - packets), shrunk);
        }
        std::array::from_fn(|group| moments[group].summary(group, self.deviations))
    }
}

/// The sums from which a group's mean, deviation and skewness follow.
#[derive(Clone, Copy, Default)]
struct Moments {
    count: usize,
    /// The first delay. The powers are of the distance from it, which keeps them exact.
    origin: f64,
    powers: [f64; 3],
    /// The sum of the factors by which scaling has shrunk the variance.
    shrunk: f64,
}

impl Moments {
    #[inline]
    fn add(&mut self, delay: f64, shrunk: f64) {
        if self.count == 0 {
            self.origin = delay;
        }
        let (x, [first, second, third]) = (delay - self.origin, self.powers);
        self.powers = [first + x, second + x * x, third + x * x * x];
        (self.count, self.shrunk) = (self.count + 1, self.shrunk + shrunk);
    }

    #[inline]
    fn summary(&self, group: usize, z: f64) -> Option<Summary> {
        let samples = (self.count > 0).then_some(self.count as f64)?;
        let [mean, square, cube] = self.powers.map(|sum| sum / samples);
        let deviation = (square - mean * mean).at_least(0.0).sqrt();
        let third = cube - 3.0 * mean * square + 2.0 * mean.powi(3);
        let skewness = third / deviation.at_least(1.0).powi(3);
        // Widens the variance to that of a new sample's distance from this estimated mean.
        let further = self.shrunk / samples * (samples + 1.0) / (samples - 1.0).at_least(1.0);
        Some(Summary {
            packets: f64::from(1u32 << group),
            mean: self.origin + mean,
            deviation: deviation * further.sqrt() * widening(z, self.count, skewness),
            count: self.count,
        })
    }
}

/// How much wider than the normal quantile `z` a margin must be: Student's correction for few
/// samples, and Cornish and Fisher's for a long tail, each to the first order.
fn widening(z: f64, samples: usize, skewness: f64) -> f64 {
    let freedom = (samples.max(FEW_SAMPLES) - 1) as f64;
    let student = 1.0 / (1.0 - (z * z + 1.0) / (4.0 * freedom)).max(0.5);
    student + skewness.max(0.0) * (z - 1.0 / z).max(0.0) / 6.0
}

#[derive(Clone, Copy)]
struct Summary {
    packets: f64,
    mean: f64,
    deviation: f64,
    count: usize,
}

/// The deviations that a normal variable exceeds with the chance `tail`, of a half at most.
/// Abramowitz and Stegun 26.2.23, which errs by under 0.00045.
fn normal_quantile(tail: f64) -> f64 {
    let t = (-2.0 * tail.ln()).sqrt();
    let numerator = 2.515517 + t * (0.802853 + t * 0.010328);
    let denominator = 1.0 + t * (1.432788 + t * (0.189269 + t * 0.001308));
    (t - numerator / denominator).max(0.0)
}

#[cfg(test)]
mod tests;
