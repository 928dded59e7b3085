//! The schedulers that plan for a whole amount: `etc` and `sos`.

use mpstack_sched::{Ack, Etc, Flight, Object, Scheduler, Sos};

use crate::frozen::{Frozen, MSS, id, ms};

/// The second path's part of `count` cycles of the round robin, each set off by one ACK on the first.
fn second_share(frozen: &mut Frozen, scheduler: &mut Etc, count: usize) -> f64 {
    let mut dealt = [0, 0];
    for round in 0..=count {
        let tagged = frozen.schedule(scheduler);
        for slot in 0..2 {
            // The first round only fills the windows.
            dealt[slot] += if round > 0 { tagged[slot] } else { 0 };
            frozen.pull(slot);
            frozen.paths[slot].in_flight = frozen.paths[slot].cwnd;
        }
        frozen.paths[0].in_flight -= MSS;
    }
    dealt[1] as f64 / (dealt[0] + dealt[1]) as f64
}

#[track_caller]
fn assert_near(share: f64, expected: f64) {
    assert!((share - expected).abs() < 0.01, "{share} is not {expected}");
}

/// Zeng et al., figure 4: by 80 ms, eight rounds at 10 ms (200 + ... + 207 = 1,628 segments) and two
/// at 35 ms (230 + 231 = 461).
#[test]
fn etc_shares_a_unit_as_its_simulation_of_ack_rounds_does() {
    let mut frozen = Frozen::new(&[(10, 200), (35, 230)], 50_000);
    frozen.leave_slow_start();
    let etc = || Etc::default().unit(2089 * MSS as u32);
    assert_near(second_share(&mut frozen, &mut etc(), 20), 461.0 / 2089.0);

    // In slow start: 200, 400 and 800 by 30 ms, 230 at 35 ms, and 1,600 at 40 ms.
    let mut frozen = Frozen::new(&[(10, 200), (35, 230)], 50_000);
    assert_near(second_share(&mut frozen, &mut etc(), 20), 230.0 / 3230.0);
}

#[test]
fn etc_plans_again_after_a_loss_and_after_a_unit_but_not_before() {
    // Ten rounds of the first path to one of the second; on like paths, one each.
    for (loss, rounds, expected) in [(false, 20, 0.08), (true, 20, 0.5), (false, 90, 0.5)] {
        let mut frozen = Frozen::new(&[(10, 100), (100, 100)], 50_000);
        frozen.leave_slow_start();
        let mut scheduler = Etc::default();
        second_share(&mut frozen, &mut scheduler, rounds);
        frozen.paths[1].srtt = ms(10);
        if loss {
            scheduler.on_loss(id(0), frozen.now);
        }
        if rounds > 20 {
            second_share(&mut frozen, &mut scheduler, rounds);
        }
        let share = second_share(&mut frozen, &mut scheduler, 20);
        assert!((share - expected).abs() < 0.03, "{loss}, {rounds}: {share}");
    }
}

/// The near path's three rounds of 10, 20 and 40 segments arrive before the far one's first.
#[test]
fn etc_simulates_no_more_than_is_left_or_than_the_window_admits() {
    for (segments, window, far) in [
        (70, 9000, 0),
        (75, 9000, 5),
        (9000, 70, 0),
        (9000, 9000, 10),
    ] {
        let mut frozen = Frozen::new(&[(10, 10), (60, 10)], segments);
        frozen.window_end = window * MSS;
        assert_eq!(frozen.schedule(&mut Etc::default()), [10, far]);
    }
}

#[test]
fn etc_piles_no_tags_on_a_path_that_lags() {
    let (mut frozen, mut scheduler) = (Frozen::new(&[(10, 50), (10, 50)], 50_000), Etc::default());
    for _ in 0..50 {
        let tagged = frozen.schedule(&mut scheduler);
        assert!(tagged[0] >= 50 && tagged[1] <= 100, "{tagged:?}");
        frozen.pull(0);
        (frozen.paths[0].in_flight, frozen.paths[1].in_flight) = (0, 50 * MSS);
    }
}

#[test]
fn etc_resends_what_blocks_the_window() {
    let mut frozen = Frozen::new(&[(10, 10), (100, 10)], 50);
    frozen.backlog.tag(id(1), MSS);
    frozen.pull(1);
    (frozen.oldest, frozen.window_end) = (Some(Flight::new(id(1), 0..MSS, frozen.now)), MSS);
    frozen.schedule(&mut Etc::default());
    assert_eq!(frozen.pull(0), [1]);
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

#[test]
fn etc_probes_a_metered_path_with_new_data() {
    let mut frozen = Frozen::new(&[(50, 10), (10, 3)], 100);
    (frozen.paths[1].bytes_acked, frozen.paths[1].metered) = (0, true);
    assert_eq!(frozen.schedule(&mut Etc::default()), [10, 3]);
    assert_eq!(frozen.backlog.duplicates_waiting(id(1)), 0);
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

#[test]
fn sos_leaves_a_varying_path_and_measures_it_with_copies_when_its_samples_have_aged() {
    for (age_ms, copies) in [(0, vec![]), (10_000, vec![1, 2])] {
        let (mut frozen, mut scheduler) = (Frozen::new(&[(10, 100), (11, 100)], 2), Sos::default());
        for _ in 0..2 {
            teach(&mut frozen, &mut scheduler, 0, 1, 40);
        }
        teach(&mut frozen, &mut scheduler, 1, 1, 0);
        frozen.now += ms(age_ms);
        assert_eq!(frozen.schedule(&mut scheduler), [0, 2]);
        frozen.pull(1);
        scheduler.on_sent(&Flight::new(id(1), 0..2 * MSS, frozen.now));
        frozen.schedule(&mut scheduler);
        assert_eq!(frozen.pull(0), copies);
    }
}

#[test]
fn sos_copies_a_lone_segment_onto_a_nearer_path_unless_that_is_metered() {
    for (metered, copies) in [(false, vec![1]), (true, vec![])] {
        let (mut frozen, mut scheduler) = (Frozen::new(&[(10, 100), (11, 100)], 1), Sos::default());
        for _ in 0..2 {
            teach(&mut frozen, &mut scheduler, 0, 40, 0);
        }
        teach(&mut frozen, &mut scheduler, 1, 1, 0);
        frozen.paths[0].metered = metered;
        assert_eq!(frozen.schedule(&mut scheduler), [0, 1]);
        frozen.pull(1);
        scheduler.on_sent(&Flight::new(id(1), 0..MSS, frozen.now));
        frozen.schedule(&mut scheduler);
        assert_eq!(frozen.pull(0), copies);
    }
}

/// Two links of one segment a millisecond, whose rate the transport has measured.
fn measured(segments: u64) -> (Frozen, Sos) {
    let (mut frozen, mut scheduler) = (
        Frozen::new(&[(10, 900), (40, 900)], segments),
        Sos::default(),
    );
    (frozen.paths[0].link_rate, frozen.paths[1].link_rate) = (1000 * MSS, 1000 * MSS);
    teach(&mut frozen, &mut scheduler, 0, 1, 0);
    teach(&mut frozen, &mut scheduler, 1, 1, 0);
    (frozen, scheduler)
}

#[test]
fn sos_does_not_count_what_has_crossed_the_link_as_waiting() {
    for (elapsed_ms, shares) in [(0, [45, 10]), (20, [35, 20])] {
        let (mut frozen, mut scheduler) = measured(55);
        frozen.schedule(&mut scheduler);
        frozen.paths[1].in_flight = 20 * MSS;
        frozen.now += ms(elapsed_ms);
        // This only has it plan again.
        scheduler.on_loss(id(0), frozen.now);
        assert_eq!(frozen.schedule(&mut scheduler), shares);
    }
}

#[test]
fn sos_holds_back_what_would_only_wait_in_a_links_queue() {
    let (mut frozen, mut scheduler) = measured(5000);
    // 100 ms on the near path, and on the far one 1.5 times the 72 ms that 32 segments take.
    let [near, far] = frozen.schedule(&mut scheduler)[..] else {
        unreachable!()
    };
    assert!(
        near.abs_diff(100) <= 1 && far.abs_diff(108) <= 1,
        "{near} and {far}"
    );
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
        (frozen.paths[1].min_rtt, frozen.paths[1].link_rate) = (ms(60), 100_000 * MSS);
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
fn sos_divides_a_first_piece_in_the_ratio_of_the_rates() {
    let (mut frozen, mut scheduler) = taught(12);
    frozen.objects = vec![Object::new(0..55 * MSS, true)];
    (frozen.paths[0].link_rate, frozen.paths[1].link_rate) = (1000 * MSS, 500 * MSS);
    assert_eq!(frozen.schedule(&mut scheduler), [8, 4]);
}

#[test]
fn sos_measures_a_far_path_with_copies_before_it_starts_early_on_it() {
    let (mut frozen, mut scheduler) = taught(10);
    frozen.objects = vec![Object::new(0..200 * MSS, true)];
    assert_eq!(frozen.schedule(&mut scheduler), [10, 0]);
    frozen.pull(0);
    frozen.write(2);
    assert_eq!(frozen.schedule(&mut scheduler), [2, 0]);
    assert_eq!(frozen.pull(1), [3, 4, 5, 6, 7, 8, 9, 10]);
}

#[test]
fn sos_measures_a_path_that_a_stream_without_pauses_has_long_avoided() {
    for (idle_ms, copies) in [(0, 0), (10_001, 16)] {
        let (mut frozen, mut scheduler) = (Frozen::new(&[(10, 20), (900, 20)], 40), Sos::default());
        frozen.schedule(&mut scheduler);
        frozen.pull(0);
        frozen.now += ms(idle_ms);
        frozen.schedule(&mut scheduler);
        assert_eq!(frozen.backlog.duplicates_waiting(id(1)), copies * MSS);
    }
}

/// Under a coupled control, the second path's window stays at 40 while the first gains one segment
/// a round. By the twentieth round the unit has 40 + ... + 59 = 990 segments and 800.
#[test]
fn etc_grows_each_window_as_its_congestion_control_does() {
    let mut frozen = Frozen::new(&[(10, 40), (10, 40)], 0);
    frozen.leave_slow_start();
    let mut scheduler = Etc::default().unit(1790 * MSS as u32);
    for _ in 0..500 {
        frozen.paths[1].bytes_acked += 40 * MSS;
        frozen.schedule(&mut scheduler);
    }
    scheduler.on_loss(id(0), frozen.now);
    frozen.write(50_000);
    assert_near(
        second_share(&mut frozen, &mut scheduler, 20),
        800.0 / 1790.0,
    );
}
