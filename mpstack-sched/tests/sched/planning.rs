//! The schedulers that plan for a whole amount: `etc` and `sos`.

use mpstack_sched::{Ack, Etc, Flight, Object, Scheduler, Sos};

use crate::frozen::{Frozen, MSS, id, ms};

/// Zeng et al., figure 4: by 80 ms, eight rounds at 10 ms (20 + ... + 27 = 188 segments) and two
/// at 35 ms (23 + 24 = 47). That is four to one.
fn figure_4() -> (Frozen, Etc) {
    let mut frozen = Frozen::new(&[(10, 20), (35, 23)], 5000);
    frozen.leave_slow_start();
    (frozen, Etc::default().unit(235 * MSS as u32))
}

/// Sends about `segments` as fast as they are tagged, and returns the second path's part.
fn second_share(frozen: &mut Frozen, scheduler: &mut Etc, segments: usize) -> f64 {
    let mut sent = [0, 0];
    while sent[0] + sent[1] < segments {
        frozen.schedule(scheduler);
        for (slot, sent) in sent.iter_mut().enumerate() {
            *sent += frozen.pull(slot).len();
            frozen.paths[slot].in_flight = 0;
        }
    }
    sent[1] as f64 / (sent[0] + sent[1]) as f64
}

#[track_caller]
fn assert_near(share: f64, expected: f64) {
    assert!((share - expected).abs() < 0.01, "{share} is not {expected}");
}

#[test]
fn etc_shares_a_unit_as_its_simulation_of_ack_rounds_does() {
    let (mut frozen, mut scheduler) = figure_4();
    assert_near(
        second_share(&mut frozen, &mut scheduler, 2000),
        47.0 / 235.0,
    );

    // In slow start: 20, 40 and 80 by 30 ms, 23 at 35 ms, and 160 at 40 ms.
    let (mut frozen, mut scheduler) = figure_4();
    frozen
        .paths
        .iter_mut()
        .for_each(|path| path.ssthresh = u64::MAX);
    assert_near(
        second_share(&mut frozen, &mut scheduler, 2000),
        23.0 / 323.0,
    );
}

#[test]
fn etc_plans_again_after_a_loss_and_after_a_unit_but_not_before() {
    // On like paths, 4 MB are 18 rounds of each (1,953 segments) and one more of the first.
    let even = 1953.0 / (2.0 * 1953.0 + 118.0);
    for loss in [false, true] {
        let mut frozen = Frozen::new(&[(10, 100), (1000, 100)], 20_000);
        frozen.leave_slow_start();
        let mut scheduler = Etc::default();
        assert_near(second_share(&mut frozen, &mut scheduler, 1000), 0.0);
        frozen.paths[1].srtt = ms(10);
        if loss {
            scheduler.on_loss(id(0), frozen.now);
        }
        assert_near(
            second_share(&mut frozen, &mut scheduler, 2500),
            if loss { even } else { 0.0 },
        );
        second_share(&mut frozen, &mut scheduler, 500);
        assert_near(second_share(&mut frozen, &mut scheduler, 2000), even);
    }
}

#[test]
fn etc_sends_only_duplicates_on_an_unprobed_path() {
    let (mut frozen, mut scheduler) = (Frozen::new(&[(50, 10), (10, 3)], 8), Etc::default());
    frozen.paths[1].bytes_acked = 0;
    assert_eq!(frozen.schedule(&mut scheduler), [8, 0]);
    frozen.pull(0);
    frozen.schedule(&mut scheduler);
    assert_eq!(frozen.pull(1), [1, 2, 3]);
}

/// Teaches SOS that n packets take n × `per_packet_ms` on a path, give or take `spread_ms`.
fn teach(
    frozen: &mut Frozen,
    scheduler: &mut Sos,
    slot: usize,
    per_packet_ms: u64,
    spread_ms: u64,
) {
    for round in 0..4 {
        for packets in [1, 2, 4, 8, 16, 32, 64] {
            frozen.schedule(scheduler);
            let sent_at = frozen.now;
            let delay = packets * per_packet_ms + spread_ms * (round % 2);
            frozen.now += frozen.paths[slot].min_rtt + ms(delay);
            let mut ack = Ack::new(id(slot), frozen.now, sent_at);
            ack.in_flight_at_send = packets * MSS;
            scheduler.on_ack(&ack);
        }
    }
}

/// One way takes 5 + n ms on the first path and 20 + n ms on the second.
fn taught(segments: u64) -> (Frozen, Sos) {
    let (mut frozen, mut scheduler) = (
        Frozen::new(&[(10, 100), (40, 100)], segments),
        Sos::default(),
    );
    teach(&mut frozen, &mut scheduler, 0, 1, 0);
    teach(&mut frozen, &mut scheduler, 1, 1, 0);
    (frozen, scheduler)
}

#[test]
fn sos_makes_the_paths_finish_an_object_together() {
    for (segments, shares) in [(15, [15, 0]), (17, [16, 1]), (55, [35, 20])] {
        let (mut frozen, mut scheduler) = taught(segments);
        assert_eq!(frozen.schedule(&mut scheduler), shares);
    }
}

#[test]
fn sos_counts_packets_in_flight_and_replans() {
    let (mut frozen, mut scheduler) = taught(15);
    frozen.paths[0].in_flight = 10 * MSS;
    assert_eq!(frozen.schedule(&mut scheduler), [10, 5]);
    frozen.paths[0].in_flight = 0;
    assert_eq!(frozen.schedule(&mut scheduler), [15, 0]);
}

/// A spread of 20 ms adds 10 ms to the mean and 27.2 ms of margin, so the first path's bound is
/// 42.2 + n ms.
#[test]
fn sos_leaves_a_varying_path_and_tries_it_again_when_its_samples_have_aged() {
    let (mut frozen, mut scheduler) = (Frozen::new(&[(10, 100), (40, 100)], 20), Sos::default());
    teach(&mut frozen, &mut scheduler, 0, 1, 20);
    teach(&mut frozen, &mut scheduler, 1, 1, 0);
    assert_eq!(frozen.schedule(&mut scheduler), [0, 20]);
    frozen.now += ms(10_000);
    assert_eq!(frozen.schedule(&mut scheduler), [20, 0]);
}

#[test]
fn sos_serves_several_objects_in_turn() {
    // The first object, 17 segments, splits 16 and 1. Together the two would split 35 and 20.
    let (mut frozen, mut scheduler) = taught(55);
    frozen.objects = vec![
        Object::new(0..17 * MSS, true),
        Object::new(17 * MSS..55 * MSS, true),
    ];
    assert_eq!(frozen.schedule(&mut scheduler), [16, 1]);
    assert!(matches!(frozen.pull(1)[..], [..=17]));
    frozen.pull(0);
    assert_eq!(frozen.schedule(&mut scheduler), [19, 19]);
}

#[test]
fn sos_plans_for_the_unwritten_part_of_a_declared_object() {
    // The first path is full, and its next window starts to arrive at 5 + 14 + 1 ms.
    for (declared_end, second) in [(3, 0), (200, 3)] {
        let (mut frozen, mut scheduler) = taught(3);
        (frozen.paths[0].cwnd, frozen.paths[0].in_flight) = (4 * MSS, 4 * MSS);
        frozen.paths[1].min_rtt = ms(60);
        frozen.objects = vec![Object::new(0..declared_end * MSS, true)];
        assert_eq!(frozen.schedule(&mut scheduler), [0, second]);
    }
}

#[test]
fn sos_resends_what_blocks_the_window() {
    let (mut frozen, mut scheduler) = taught(50);
    frozen.backlog.untag_all();
    frozen.backlog.tag(id(1), MSS);
    frozen.pull(1);
    (frozen.oldest, frozen.window_end) = (Some(Flight::new(id(1), 0..MSS, frozen.now)), MSS);
    frozen.schedule(&mut scheduler);
    assert_eq!(frozen.pull(0), [1]);
    assert!(!frozen.backlog.take_requests().penalised(id(1)));
}

#[test]
fn sos_divides_a_first_piece_in_the_ratio_of_the_whole_object() {
    // The whole 55 segments split 35 and 20.
    let (mut frozen, mut scheduler) = taught(11);
    frozen.objects = vec![Object::new(0..55 * MSS, true)];
    assert_eq!(frozen.schedule(&mut scheduler), [7, 4]);
}

/// Under a coupled control, the second path's window stays at 10 while the first gains one segment
/// a round. By the tenth round the unit has 10 + ... + 19 = 145 segments and 100.
#[test]
fn etc_grows_each_window_as_its_congestion_control_does() {
    let mut frozen = Frozen::new(&[(10, 10), (10, 10)], 0);
    frozen.leave_slow_start();
    let mut scheduler = Etc::default().unit(245 * MSS as u32);
    for _ in 0..500 {
        frozen.paths[1].bytes_acked += 10 * MSS;
        frozen.schedule(&mut scheduler);
    }
    scheduler.on_loss(id(0), frozen.now);
    frozen.write(5000);
    assert_near(
        second_share(&mut frozen, &mut scheduler, 2000),
        100.0 / 245.0,
    );
}
