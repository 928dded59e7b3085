//! `minrtt`, and the two schedulers that teach it to wait: `blest` and `ecf`.

use mpstack_sched::{Blest, Ecf, Flight, MinRtt, Sttf};

use crate::frozen::{Frozen, MSS, id, ms};
use crate::transport::Transport;

const NEAR_AND_FAR: [(u64, u64); 2] = [(10, 10), (100, 10)];

/// Hurtig et al., section II-C: ten segments on the near path, five on the far one, 50 ms.
#[test]
fn minrtt_spills_the_15_segments_onto_the_far_path() {
    assert_eq!(
        Frozen::new(&NEAR_AND_FAR, 15).schedule(&mut MinRtt::default()),
        [10, 5]
    );
    let run = Transport::new(&NEAR_AND_FAR).send(&mut MinRtt::default(), 15 * MSS);
    assert_eq!(run.arrived, ms(50));
}

#[test]
fn minrtt_fills_any_number_of_paths_in_order_of_rtt() {
    let mut frozen = Frozen::new(&[(30, 4), (10, 2), (40, 9), (20, 3)], 10);
    assert_eq!(frozen.schedule(&mut MinRtt::default()), [4, 2, 1, 3]);
    assert_eq!(frozen.pull(3), [3, 4, 5]);
}

/// The far path holds segments 1 and 2, which fill the peer's window.
fn blocked(holder: (u64, u64)) -> Frozen {
    let mut frozen = Frozen::new(&[(10, 10), holder], 50);
    frozen.backlog.tag(id(1), 2 * MSS);
    frozen.pull(1);
    frozen.oldest = Some(Flight::new(id(1), 0..2 * MSS, frozen.now));
    frozen.window_end = 2 * MSS;
    frozen
}

#[test]
fn minrtt_resends_if_the_holder_is_over_four_times_as_far_or_has_a_tiny_window() {
    for (holder, resent) in [
        ((41, 10), vec![1, 2]),
        ((40, 10), vec![]),
        ((40, 4), vec![1, 2]),
    ] {
        let (mut frozen, mut scheduler) = (blocked(holder), MinRtt::default());
        frozen.schedule(&mut scheduler);
        frozen.schedule(&mut scheduler);
        assert_eq!(frozen.pull(0), resent, "holder {holder:?}");
    }
}

#[test]
fn minrtt_penalises_the_holder_once_per_round_trip() {
    let (mut frozen, mut scheduler) = (blocked((100, 10)), MinRtt::default());
    let penalties = [0, 99, 1].map(|later| {
        frozen.now += ms(later);
        frozen.schedule(&mut scheduler);
        frozen.backlog.take_requests().penalised(id(1))
    });
    assert_eq!(penalties, [true, false, true]);

    frozen.schedule(&mut MinRtt::default().penalisation(false));
    assert!(!frozen.backlog.take_requests().penalised(id(1)));
}

#[test]
fn minrtt_unblocks_a_full_send_buffer_but_leaves_an_open_window_alone() {
    let mut frozen = blocked((100, 10));
    frozen.window_end = u64::MAX;
    frozen.schedule(&mut MinRtt::default());
    assert_eq!(frozen.backlog.duplicates_waiting(id(0)), 0);

    frozen.backlog.pull_first(u64::MAX, u64::MAX);
    frozen.buffer_end = frozen.written;
    frozen.schedule(&mut MinRtt::default());
    assert_eq!(frozen.pull(0), [1, 2]);
}

/// Algorithm 1 with rtts = 10: X = (10 + 4.5) × 10 = 145 segments, and the rest of the send
/// window is the far path's.
#[test]
fn blest_leaves_the_near_path_the_window_that_it_will_need() {
    for (window, in_flight, far) in [
        (145, 0, 0),
        (146, 0, 1),
        (149, 0, 4),
        (149, 3, 1),
        (900, 0, 5),
    ] {
        let mut frozen = Frozen::new(&NEAR_AND_FAR, 15);
        (frozen.window_end, frozen.paths[1].in_flight) = (window * MSS, in_flight * MSS);
        assert_eq!(
            frozen.schedule(&mut Blest::default().slow_start_estimate(false)),
            [10, far],
            "window {window}"
        );
    }
}

/// In its first slow start, the near path sends 10 × (2^10 − 1) segments in ten rounds.
#[test]
fn blest_expects_a_window_in_its_first_slow_start_to_double() {
    for (window, ssthresh, far) in [
        (10_230, u64::MAX, 0),
        (10_232, u64::MAX, 2),
        (900, 99 * MSS, 5),
    ] {
        let mut frozen = Frozen::new(&NEAR_AND_FAR, 15);
        (frozen.window_end, frozen.paths[0].ssthresh) = (window * MSS, ssthresh);
        assert_eq!(frozen.schedule(&mut Blest::default()), [10, far]);
    }
}

#[test]
fn blest_penalises_and_sttf_resends_unless_told_to_follow_their_paper() {
    for enabled in [false, true] {
        let mut frozen = blocked((100, 10));
        frozen.schedule(&mut Blest::default().penalisation(enabled));
        assert_eq!(frozen.backlog.take_requests().penalised(id(1)), enabled);

        let mut frozen = blocked((100, 10));
        frozen.schedule(&mut Sttf::default().opportunistic_retransmission(enabled));
        assert_eq!(frozen.pull(0) == [1, 2], enabled);
    }
}

/// Figure 6: both round trips go on the near path.
#[test]
fn blest_delivers_the_15_segments_in_15_ms() {
    let mut transport = Transport::new(&NEAR_AND_FAR);
    transport.window = 64 * 1024;
    assert_eq!(
        transport.send(&mut Blest::default(), 15 * MSS).arrived,
        ms(15)
    );
}

#[test]
fn blest_raises_lambda_after_blocking_and_lowers_it_without() {
    let mut scheduler = Blest::default()
        .lambda_steps(0.2, 0.1)
        .slow_start_estimate(false);
    let mut frozen = blocked((100, 100));
    frozen.schedule(&mut scheduler);
    // The window is 200 and the far path holds 2. X·λ is 174, 159.5, 145 and then stays.
    frozen.window_end = 200 * MSS;
    frozen.write(200);
    let far = [(); 4].map(|()| {
        frozen.now += ms(10);
        frozen.schedule(&mut scheduler)[1]
    });
    assert_eq!(far, [24, 38, 53, 53]);
}

/// Lim et al., section 3.2: 20 ms against 100 ms, counted until the last ACK.
#[test]
fn ecf_waits_for_the_near_path_with_the_11th_packet() {
    assert_eq!(
        Transport::new(&NEAR_AND_FAR)
            .send(&mut Ecf::default(), 11 * MSS)
            .acked,
        ms(20)
    );
    assert_eq!(
        Transport::new(&NEAR_AND_FAR)
            .send(&mut MinRtt::default(), 11 * MSS)
            .acked,
        ms(100)
    );
}

/// The near path's window is full, and `k` segments wait.
fn ecf_far_share(scheduler: &mut Ecf, far_rtt: u64, deviation: u64, k: u64) -> u64 {
    let mut frozen = Frozen::new(&[(10, 10), (far_rtt, 10)], k);
    frozen.paths[0].in_flight = 10 * MSS;
    frozen.paths[1].rttvar = ms(deviation);
    frozen.schedule(scheduler)[1]
}

#[test]
fn ecf_uses_the_far_path_while_the_first_inequality_fails() {
    // (1 + k/10) × 10 < 100 + δ holds below k = 90 + δ.
    for (deviation, k, far) in [
        (0, 89, 0),
        (0, 90, 1),
        (0, 93, 4),
        (0, 500, 10),
        (20, 109, 0),
        (20, 111, 2),
    ] {
        assert_eq!(
            ecf_far_share(&mut Ecf::default(), 100, deviation, k),
            far,
            "k = {k}"
        );
    }
}

#[test]
fn ecf_stops_waiting_only_past_the_hysteresis() {
    // While waiting, the limit is 1.25 × 100 ms, which is k = 115.
    let mut scheduler = Ecf::default();
    let far = [50, 114, 115, 100].map(|k| ecf_far_share(&mut scheduler, 100, 0, k));
    assert_eq!(far, [0, 0, 10, 10]);

    let mut scheduler = Ecf::default().beta(0.0);
    assert_eq!(
        [50, 114].map(|k| ecf_far_share(&mut scheduler, 100, 0, k)),
        [0, 10]
    );
}

#[test]
fn ecf_does_not_wait_if_the_second_inequality_fails() {
    // One window on the far path takes 25 ms, against 2 × 10 ms + δ.
    assert_eq!(ecf_far_share(&mut Ecf::default(), 25, 5, 3), 0);
    assert_eq!(ecf_far_share(&mut Ecf::default(), 25, 6, 3), 3);
}

#[test]
fn ecf_as_printed_waits_only_with_enough_for_the_second_inequality() {
    // k / 10 × 100 ms reaches 2 × 10 ms at k = 2.
    let far = [1, 2].map(|k| ecf_far_share(&mut Ecf::published(), 100, 0, k));
    assert_eq!(far, [1, 0]);
}
