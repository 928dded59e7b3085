use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use statrs::distribution::{ContinuousCDF, Normal};

use super::*;
use crate::PathId;

const MS: f64 = 1e6;
const MAX_AGE: Duration = Duration::from_secs(10);

/// A path with a lowest round trip of 20 ms, sampled every 30 ms.
struct Probe {
    estimator: DelayEstimator,
    path: Path,
    now: Instant,
}

impl Probe {
    fn new() -> Self {
        let mut path = Path::new(PathId::new(0));
        path.min_rtt = Duration::from_millis(20);
        let mut probe = Self {
            estimator: DelayEstimator::default(),
            path,
            now: Instant::ZERO,
        };
        probe.curve();
        probe
    }

    fn sample(&mut self, packets: u64, delay_ms: f64) {
        self.now += Duration::from_millis(30);
        let acked_at = self.now + self.path.min_rtt + Duration::from_secs_f64(delay_ms / 1e3);
        let mut ack = Ack::new(self.path.id, acked_at, self.now);
        ack.in_flight_at_send = packets * self.path.mss;
        self.estimator.record(&ack);
    }

    /// For two paths, so with ε/2.
    fn curve(&mut self) -> &DelayCurve {
        self.estimator.refresh(self.now, &self.path, 0.025, MAX_AGE);
        self.estimator.curve()
    }
}

#[track_caller]
fn assert_ms(nanos: f64, ms: f64) {
    assert!(
        (nanos / MS - ms).abs() < 0.01,
        "{} ms is not {ms} ms",
        nanos / MS
    );
}

#[test]
fn the_margin_is_students_quantile_of_the_samples() {
    let mut probe = Probe::new();
    for delay_ms in [2.0, 2.0, 10.0, 10.0] {
        probe.sample(1, delay_ms);
    }
    assert_ms(probe.curve().mean(1), 6.0);
    // The deviation of a fifth sample is 4 × √(5 / 3), and t(0.975, 3) is 3.18.
    let deviations = (probe.curve().bound(1) / MS - 6.0) / 5.164;
    assert!((3.18..3.3).contains(&deviations), "{deviations}");
}

#[test]
fn one_packets_jitter_is_not_multiplied_once_the_links_rate_is_known() {
    let mut probe = Probe::new();
    probe.path.link_rate = probe.path.mss * 1000;
    probe.sample(4, 30.0);
    assert_ms(probe.curve().mean(128), 30.0 + 124.0);
    assert_ms(probe.curve().mean(1), 30.0 - 3.0);
}

#[test]
fn a_burst_and_a_running_stream_teach_the_same_curve() {
    let mut probe = Probe::new();
    probe.path.link_rate = probe.path.mss * 1000;
    for delay_ms in [64.0, 44.0, 64.0, 44.0] {
        probe.sample(64, delay_ms);
    }
    assert_ms(probe.curve().bound(64), 64.0);
}

#[test]
fn a_thin_group_does_not_raise_the_bound_of_a_well_known_larger_one() {
    let mut probe = Probe::new();
    probe.path.link_rate = probe.path.mss * 100_000;
    for delay_ms in [10.0, 10.0, 10.0, 200.0] {
        probe.sample(8, delay_ms);
    }
    for _ in 0..12 {
        probe.sample(64, 50.0);
    }
    assert_ms(probe.curve().bound(64), 50.0);
}

#[test]
fn a_packet_sent_during_a_repair_gives_no_sample() {
    let mut probe = Probe::new();
    probe.sample(8, 3.0);
    let sent_at = probe.now + Duration::from_millis(30);
    (probe.now, probe.path.in_recovery) = (sent_at, true);
    probe.curve();
    probe.now += Duration::from_millis(500);
    let mut ack = Ack::new(probe.path.id, probe.now, sent_at);
    ack.in_flight_at_send = 8 * probe.path.mss;
    probe.estimator.record(&ack);
    assert_ms(probe.curve().bound(8), 3.0);
}

#[test]
fn extrapolates_from_the_nearest_smaller_count_by_equation_10() {
    let mut probe = Probe::new();
    probe.sample(4, 1.0);
    probe.sample(20, 10.0);
    assert_ms(probe.curve().mean(8), 8.0 / 4.0 * 1.0);
    assert_ms(probe.curve().mean(20), 10.0);
    assert_ms(probe.curve().mean(300), 300.0 / 20.0 * 10.0);
    // With no smaller count known, the lowest round trip stands alone.
    assert_ms(probe.curve().bound(2), 0.0);
}

#[test]
fn old_samples_give_way_to_new_ones_and_are_doubted_in_time() {
    let mut probe = Probe::new();
    probe.sample(8, 500.0);
    for _ in 0..MAX_SAMPLES {
        probe.sample(8, 3.0);
    }
    assert_ms(probe.curve().bound(8), 3.0);
    assert_ms(probe.curve().doubt, 0.0);
    probe.now += MAX_AGE + Duration::from_secs(1);
    assert_ms(probe.curve().bound(8), 3.0);
    assert_eq!(probe.curve().doubt, f64::INFINITY);
    for _ in 0..ENOUGH_SAMPLES {
        probe.sample(8, 1.0);
    }
    assert_ms(probe.curve().bound(8), 1.0);
}

/// Equation 4 on two like paths: both shares must meet their bounds 95 times in 100.
#[test]
fn the_bound_holds_on_sampled_delays() {
    type Delay = fn(&mut ChaCha8Rng, u64) -> f64;
    fn exponential(rng: &mut ChaCha8Rng) -> f64 {
        -(1.0 - rng.random::<f64>()).ln()
    }
    let cases: [(&str, Delay); 4] = [
        ("uniform", |rng, n| {
            (0..n).map(|_| rng.random_range(0.1..0.5)).sum()
        }),
        ("exponential", |rng, n| {
            (0..n).map(|_| 0.3 * exponential(rng)).sum()
        }),
        ("rare stalls", |rng, n| {
            (0..n)
                .map(|_| if rng.random_bool(0.05) { 5.0 } else { 0.2 })
                .sum()
        }),
        ("one jitter for all", |rng, n| {
            0.3 * n as f64 + 20.0 * exponential(rng)
        }),
    ];
    for (name, delay) in cases {
        let mut rng = ChaCha8Rng::seed_from_u64(1);
        let mut probes = [Probe::new(), Probe::new()];
        let (warm, trials, mut held) = (100, 4000, 0);
        for trial in 0..warm + trials {
            let mut within = true;
            for probe in &mut probes {
                let packets = rng.random_range(1..100);
                let delay_ms = delay(&mut rng, packets);
                within &= delay_ms * MS <= probe.curve().bound(packets as u32) + 1.0;
                probe.sample(packets, delay_ms);
            }
            held += usize::from(trial >= warm && within);
        }
        assert!(
            held * 100 >= trials * 95,
            "{name}: held {held} times of {trials}"
        );
    }
}

#[test]
fn the_normal_quantile_agrees_with_statrs() {
    for tail in (0..60).map(|step| 0.5 * 0.75_f64.powi(step)) {
        let exact = -Normal::standard().inverse_cdf(tail);
        assert!((normal_quantile(tail) - exact).abs() < 4.5e-4, "{tail}");
    }
}
