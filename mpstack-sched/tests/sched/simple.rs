//! `qaware`, `roundrobin` and `redundant`.

use mpstack_sched::{Ack, QAware, Redundant, RoundRobin, Scheduler};

use crate::frozen::{Frozen, MSS, id, ms};
use crate::transport::Transport;

/// Equation 3. The first path's (n + 1)·S runs 50, 60, 70, ... and the second's 22, 44, 66, ...
#[test]
fn qaware_picks_the_least_expected_wait() {
    let mut frozen = Frozen::new(&[(10, 50), (22, 50)], 6);
    frozen.paths[0].local_queue = 4;
    frozen.schedule(&mut QAware::default());
    assert_eq!(
        (frozen.pull(0), frozen.pull(1)),
        (vec![3, 4, 6], vec![1, 2, 5])
    );
}

#[test]
fn qaware_waits_for_the_best_path_rather_than_lengthen_another_queue() {
    let mut frozen = Frozen::new(&[(10, 50), (10, 50)], 100);
    (frozen.paths[0].in_flight, frozen.paths[1].local_queue) = (50 * MSS, 8);
    assert_eq!(
        frozen.schedule(&mut QAware::default().queue_limit(8)),
        [8, 0]
    );
}

#[test]
fn qaware_feeds_an_idle_path_while_the_best_is_full() {
    let mut frozen = Frozen::new(&[(10, 50), (500, 5)], 100);
    assert_eq!(frozen.schedule(&mut QAware::default()), [16, 0]);
    frozen.paths[0].in_flight = 50 * MSS;
    assert_eq!(frozen.schedule(&mut QAware::default()), [16, 5]);
}

/// Equation 2: a round trip of 100 ms of which 40 were local gives 0.8 × 10 + 0.2 × 60 = 20 ms.
#[test]
fn qaware_averages_the_round_trip_without_the_local_wait() {
    for (other_rtt, shares) in [(19, [0, 1]), (21, [1, 0])] {
        let (mut frozen, mut scheduler) = (
            Frozen::new(&[(10, 9), (other_rtt, 9)], 0),
            QAware::default(),
        );
        frozen.paths[0].delivery_rate = 1000 * MSS;
        frozen.schedule(&mut scheduler);
        let mut ack = Ack::new(id(0), frozen.now + ms(100), frozen.now);
        ack.local_queue_at_send = 40;
        scheduler.on_ack(&ack);
        frozen.write(1);
        assert_eq!(frozen.schedule(&mut scheduler), shares);
    }
}

#[test]
fn roundrobin_takes_turns_and_passes_over_full_windows() {
    let mut frozen = Frozen::new(&[(10, 9), (500, 1), (50, 9)], 7);
    frozen.schedule(&mut RoundRobin::default());
    assert_eq!(
        [0, 1, 2].map(|slot| frozen.pull(slot)),
        [vec![1, 4, 6], vec![2], vec![3, 5, 7]]
    );

    let mut frozen = Frozen::new(&[(10, 9), (50, 9)], 7);
    frozen.schedule(&mut RoundRobin::default().segments_per_turn(3));
    assert_eq!(frozen.pull(1), [4, 5, 6]);
}

#[test]
fn redundant_sends_everything_once_on_every_path() {
    let run = Transport::new(&[(20, 10); 3]).send(&mut Redundant::default(), 95 * MSS);
    assert_eq!(run.path_bytes, [95 * MSS; 3]);
}

#[test]
fn redundant_skips_what_is_acknowledged() {
    let (mut frozen, mut scheduler) = (Frozen::new(&[(10, 8), (100, 3)], 8), Redundant::default());
    frozen.schedule(&mut scheduler);
    frozen.pull(0);
    (frozen.acked, frozen.paths[0].cwnd) = (4 * MSS, MSS);
    frozen.schedule(&mut scheduler);
    assert_eq!(frozen.pull(1), [5, 6, 7]);
}
