//! The schedulers that send out of order so that data arrives in order: `sttf`, `otias`, `daps`.

use mpstack_sched::{Daps, Otias, Path, Sttf};
use proptest::prelude::*;

use crate::frozen::{Frozen, MSS, id, ms};
use crate::transport::Transport;

const NEAR_AND_FAR: [(u64, u64); 2] = [(10, 10), (100, 10)];

/// Hurtig et al., figure 6d and section II-C.
#[test]
fn sttf_puts_all_15_segments_on_the_near_path_and_takes_15_ms() {
    assert_eq!(
        Frozen::new(&NEAR_AND_FAR, 15).schedule(&mut Sttf::default()),
        [15, 0]
    );
    assert_eq!(
        Transport::new(&NEAR_AND_FAR)
            .send(&mut Sttf::default(), 15 * MSS)
            .arrived,
        ms(15)
    );
}

/// The far path delivers at 50 ms, the near one at 5, 15, 25, 35 and 45 ms.
#[test]
fn sttf_counts_the_rounds_of_slow_start_and_congestion_avoidance() {
    let cases = [
        (u64::MAX, 10 + 20 + 40 + 80 + 160),
        (30 * MSS, 10 + 20 + 30 + 31 + 32),
        (10 * MSS, 10 + 11 + 12 + 13 + 14),
    ];
    for (ssthresh, near) in cases {
        let mut frozen = Frozen::new(&NEAR_AND_FAR, near + 2);
        frozen.paths[0].ssthresh = ssthresh;
        assert_eq!(frozen.schedule(&mut Sttf::default()), [near, 2]);
        assert_eq!(frozen.pull(1), [near + 1, near + 2]);
    }
}

#[test]
fn sttf_reschedules_what_is_unsent() {
    let (mut frozen, mut scheduler) = (Frozen::new(&NEAR_AND_FAR, 15), Sttf::default());
    frozen.schedule(&mut scheduler);
    frozen.paths[0].srtt = ms(200);
    assert_eq!(frozen.schedule(&mut scheduler), [5, 10]);
}

/// Section II-C: a path left while its queue was long must be tried again.
#[test]
fn sttf_resets_a_stale_rtt() {
    let (mut frozen, mut scheduler) = (Frozen::new(&NEAR_AND_FAR, 5), Sttf::default());
    frozen.paths[0].srtt = ms(150);
    frozen.now += ms(200);
    assert_eq!(frozen.schedule(&mut scheduler), [0, 5]);
    frozen.now += ms(1);
    assert_eq!(frozen.schedule(&mut scheduler), [5, 0]);
    assert!(frozen.backlog.take_requests().rtt_reset(id(0)));
}

/// Algorithm 3, round by round, for the segment that joins `queued` others. In half nanoseconds.
fn transfer_time(path: &Path, queued: u64) -> u128 {
    let (mut cwnd, ssthresh) = (path.cwnd / MSS, path.ssthresh / MSS);
    let (mut sent, mut halves) = (path.room() / MSS, 1);
    while sent <= queued {
        cwnd = if cwnd < ssthresh {
            ssthresh.min(2 * cwnd)
        } else {
            cwnd + 1
        };
        (sent, halves) = (sent + cwnd, halves + 2);
    }
    halves * path.srtt.as_nanos()
}

proptest! {
    #[test]
    fn sttf_gives_each_window_the_segments_that_algorithm_2_would(
        inputs in prop::collection::vec((5..120u64, 1..12u64, 1..30u64, 0..14u64), 1..=8),
        segments in 1..400u64,
    ) {
        let mut frozen = Frozen::new(&inputs.iter().map(|i| (i.0, i.1)).collect::<Vec<_>>(), segments);
        for (slot, (path, input)) in frozen.paths.iter_mut().zip(&inputs).enumerate() {
            (path.ssthresh, path.in_flight) = (input.2 * MSS, input.3 * MSS);
            // The paper breaks no ties, so avoid them.
            path.srtt += std::time::Duration::from_nanos(1009 + slot as u64);
        }
        let mut queues = vec![0; inputs.len()];
        for _ in 0..segments {
            let best = (0..queues.len()).min_by_key(|&s| transfer_time(&frozen.paths[s], queues[s]));
            queues[best.unwrap()] += 1;
        }
        let tagged = frozen.schedule(&mut Sttf::default());
        for (slot, path) in frozen.paths.iter().enumerate() {
            prop_assert_eq!(tagged[slot].min(path.room() / MSS), queues[slot].min(path.room() / MSS));
        }
    }
}

/// Section III-B: windows stay as they are, so the near path delivers 50 before 50 ms.
#[test]
fn otias_queues_past_the_window_by_earliest_arrival() {
    let mut frozen = Frozen::new(&NEAR_AND_FAR, 65);
    assert_eq!(frozen.schedule(&mut Otias::default()), [55, 10]);
    assert_eq!(frozen.pull(1), (51..=60).collect::<Vec<_>>());
}

#[test]
fn otias_never_reschedules() {
    let (mut frozen, mut scheduler) = (Frozen::new(&NEAR_AND_FAR, 15), Otias::default());
    frozen.schedule(&mut scheduler);
    frozen.paths[0].srtt = ms(200);
    frozen.write(1);
    assert_eq!(frozen.schedule(&mut scheduler), [15, 1]);
}

/// Fahmi et al., section II-C: with five times the delay, packets 1 to 5 and packet 6.
#[test]
fn daps_deals_in_the_ratio_of_the_delays() {
    let (mut frozen, mut scheduler) = (Frozen::new(&[(10, 1), (50, 1)], 12), Daps::default());
    for (near, far) in [([1, 2, 3, 4, 5], [6]), ([7, 8, 9, 10, 11], [12])] {
        frozen.schedule(&mut scheduler);
        assert_eq!(
            (frozen.pull(0), frozen.pull(1)),
            (near.to_vec(), far.to_vec())
        );
        frozen.paths.iter_mut().for_each(|path| path.in_flight = 0);
    }
}

/// Windows arrive at 20, 30, 40, 60 and 60 ms. The paths then swap places, to no effect.
#[test]
fn daps_finishes_a_schedule_over_the_common_multiple_whatever_happens() {
    let (mut frozen, mut scheduler) = (Frozen::new(&[(20, 2), (30, 1)], 0), Daps::default());
    let order = [(); 8].map(|()| {
        frozen.write(1);
        let slot = frozen
            .schedule(&mut scheduler)
            .iter()
            .position(|&tagged| tagged == 1)
            .unwrap();
        frozen.pull(slot);
        (frozen.paths[slot].in_flight, frozen.paths[0].srtt) = (0, ms(500));
        slot
    });
    assert_eq!(order, [0, 0, 1, 0, 0, 0, 0, 1]);
}
