use std::time::Duration;

use proptest::prelude::*;

use super::*;

const MS: f64 = 1e6;
const MSS: u64 = 1000;

/// The curve of equation 2, n·μ + √n·w.
fn curve(mu_ms: f64, w_ms: f64) -> DelayCurve {
    let packets = |knot: usize| (1u64 << knot) as f64;
    DelayCurve {
        mean: std::array::from_fn(|knot| packets(knot) * mu_ms * MS),
        bound: std::array::from_fn(|k| (packets(k) * mu_ms + packets(k).sqrt() * w_ms) * MS),
        ..DelayCurve::default()
    }
}

fn path(slot: usize, rtt_ms: u64, cwnd: u64, in_flight: u64, pacing_rate: u64) -> Path {
    let mut path = Path::new(PathId::new(slot));
    (path.mss, path.cwnd, path.in_flight) = (MSS, cwnd * MSS, in_flight * MSS);
    (path.min_rtt, path.pacing_rate) = (Duration::from_millis(rtt_ms), pacing_rate);
    path
}

/// Equation 5 by trying every partition.
fn brute_force(paths: &[PathBound], packets: u32) -> f64 {
    let time = |path: &PathBound, share| if share == 0 { 0.0 } else { path.time(share) };
    match paths {
        [only] => time(only, packets),
        _ => (0..=packets)
            .map(|share| time(&paths[0], share).max(brute_force(&paths[1..], packets - share)))
            .fold(f64::INFINITY, f64::min),
    }
}

#[test]
fn a_share_of_several_windows_follows_equation_7() {
    let curve = curve(0.5, 2.0);
    let bound = PathBound::new(&path(0, 40, 16, 0, 0), &curve);
    // 68 packets are 4 windows and 4 packets. E[rtt] = 40 + 16 × 0.5, and its w is √16 × 2.
    // The second window leaves with the first ACK, 16 × 0.5 before the last.
    let expected = 4.0 * 48.0 - 8.0 + 8.0 * (2.0 - 1.0) + (4.0 * 0.5 + 2.0 * 2.0) + 20.0;
    assert_eq!(bound.time(68), expected * MS);
    // Packets in flight count as part of the share.
    assert_eq!(
        PathBound::new(&path(0, 40, 16, 10, 0), &curve).time(58),
        expected * MS
    );
}

/// Figure 4: the quicker path whose delay varies pays off only for large objects.
#[test]
fn a_varying_path_is_used_only_for_large_objects() {
    let (steady, varying) = (curve(1.0, 0.0), curve(0.25, 8.0));
    let steady = PathBound::new(&path(0, 10, 4096, 0, 0), &steady);
    let varying = PathBound::new(&path(1, 10, 4096, 0, 0), &varying);
    let share = |packets| varying.share(&[&steady, &varying], packets * MSS, packets);
    assert_eq!(share(8), 0);
    // 1024 × 0.25 + 32 × 8 = 512 × 1.
    assert_eq!(share(1536), 1024);
}

fn any_path() -> impl Strategy<Value = (u64, u64, u64, u64, f64, f64)> {
    // Round values make ties, which are the hard case.
    let rtt = prop_oneof![Just(20), 1..200u64];
    let pacing = prop_oneof![Just(0), Just(1_000_000), 100_000..10_000_000u64];
    let time = || prop_oneof![Just(0.0), Just(1.0), 0.0..10.0];
    (rtt, 1..24u64, 0..30u64, pacing, time(), time())
}

proptest! {
    #[test]
    fn the_split_equals_a_brute_force_search(
        inputs in prop::collection::vec(any_path(), 1..=4),
        packets in 1..48u64,
        busy_ms in prop::option::of(0..100u64),
    ) {
        let bounds: Vec<_> = inputs.iter().enumerate().map(|(slot, i)| {
            let (path, mut curve) = (path(slot, i.0, i.1, i.2, i.3), curve(i.4, i.5));
            curve.per_packet = busy_ms.map_or(0.0, |_| i.4 * MS);
            let mut bound = PathBound::new(&path, &curve);
            bound.advance(Instant::ZERO + Duration::from_millis(busy_ms.unwrap_or(0)), &path);
            bound
        }).collect();
        let all: Vec<_> = bounds.iter().collect();

        let shares = bounds.iter().map(|bound| (bound, bound.share(&all, packets * MSS, packets)));
        let (mut total, mut latest) = (0, 0.0f64);
        for (bound, share) in shares.filter(|&(_, share)| share > 0) {
            total += share;
            latest = latest.max(bound.time(share as u32));
        }
        prop_assert_eq!(total, packets);
        prop_assert!((latest - brute_force(&bounds, packets as u32)).abs() < 1.0);
    }
}
