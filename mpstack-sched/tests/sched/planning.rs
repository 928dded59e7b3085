//! The schedulers that plan for a whole amount: `etc` and `sos`.

use mpstack_sched::{Ack, Etc, Flight, Object, Scheduler, Sos};

use crate::frozen::{Frozen, MSS, id, ms};

/// The segments that each path is dealt while the first one's window is emptied again and again, and
/// then the second one's for what is left of the `unit`.
fn deal_unit(frozen: &mut Frozen, scheduler: &mut Etc, unit: u64) -> [u64; 2] {
    let mut dealt = [0, 0];
    frozen.paths[1].in_flight = frozen.paths[1].cwnd;
    for slot in 0..2 {
        loop {
            let path = &mut frozen.paths[slot];
            path.in_flight = path.cwnd - MSS;
            if dealt[0] + dealt[1] >= unit || frozen.schedule(scheduler)[slot] == 0 {
                break;
            }
            dealt[slot] += frozen.pull(slot).len() as u64;
        }
        frozen.paths[slot].in_flight = frozen.paths[slot].cwnd;
    }
    dealt
}

/// Zeng et al., figure 4: by 80 ms, eight rounds at 10 ms (200 + ... + 207 = 1,628 segments) and two
/// at 35 ms (230 + 231 = 461).
#[test]
fn etc_shares_a_unit_as_its_simulation_of_ack_rounds_does() {
    let mut frozen = Frozen::new(&[(10, 200), (35, 230)], 50_000);
    frozen.leave_slow_start();
    let etc = || Etc::default().unit(2089 * MSS as u32);
    assert_eq!(deal_unit(&mut frozen, &mut etc(), 2089), [1628, 461]);

    // In slow start: 200, 400 and 800 by 30 ms, 230 at 35 ms, and 1,600 at 40 ms.
    let mut frozen = Frozen::new(&[(10, 200), (35, 230)], 50_000);
    assert_eq!(deal_unit(&mut frozen, &mut etc(), 3230), [3000, 230]);
}

#[test]
fn etc_plans_again_after_a_loss_and_after_a_unit_but_not_before() {
    // The unit is 100 + ... + 104 segments on the first path, or three rounds on each of two alike.
    for (first, loss, expected) in [(10, false, 500), (10, true, 303), (510, false, 303)] {
        let mut frozen = Frozen::new(&[(10, 100), (100, 100)], 50_000);
        frozen.leave_slow_start();
        let mut scheduler = Etc::default().unit(510 * MSS as u32);
        assert_eq!(deal_unit(&mut frozen, &mut scheduler, first), [first, 0]);
        frozen.paths[1].srtt = ms(10);
        if loss {
            scheduler.on_loss(id(0), frozen.now);
        }
        assert_eq!(deal_unit(&mut frozen, &mut scheduler, 500)[0], expected);
    }
}

#[test]
fn etc_deals_a_short_transfer_in_the_proportions_of_the_unit() {
    let mut frozen = Frozen::new(&[(10, 300), (10, 100)], 40);
    frozen.leave_slow_start();
    assert_eq!(frozen.schedule(&mut Etc::default()), [30, 10]);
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
    assert_eq!(deal_unit(&mut frozen, &mut scheduler, 1790), [990, 800]);
}

#[test]
fn sos_as_published_tries_a_path_whose_samples_have_aged_with_the_only_copy() {
    for (age_ms, shares) in [(0, [0, 2]), (20_000, [2, 0])] {
        let (mut frozen, mut scheduler) =
            (Frozen::new(&[(10, 100), (11, 100)], 2), Sos::published());
        teach(&mut frozen, &mut scheduler, 0, 1, 40);
        teach(&mut frozen, &mut scheduler, 1, 1, 0);
        frozen.now += ms(age_ms);
        assert_eq!(frozen.schedule(&mut scheduler), shares);
        let slot = usize::from(age_ms == 0);
        frozen.pull(slot);
        scheduler.on_sent(&Flight::new(id(slot), 0..2 * MSS, frozen.now));
        frozen.schedule(&mut scheduler);
        assert!(frozen.pull(1 - slot).is_empty());
    }
}
