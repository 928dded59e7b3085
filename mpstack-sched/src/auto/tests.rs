use std::ops::Range;

use super::*;
use crate::{Instant, Paths};

const MSS: u64 = 1000;

/// An idle path with a measured rate and a window that does not limit it.
fn path(slot: usize, rtt_ms: u64, segments_per_ms: u64) -> Path {
    let mut path = Path::new(PathId::new(slot));
    (path.mss, path.cwnd, path.link_rate) = (MSS, 1000 * MSS, segments_per_ms * MSS * 1000);
    path.srtt = Duration::from_millis(rtt_ms);
    path.min_rtt = path.srtt;
    path
}

/// Writes `bytes` at time zero and pulls, two segments at a time, until `auto` has no more to say.
/// Returns each path's new bytes and its copies.
fn send(mut auto: Auto, mut paths: [Path; 2], bytes: u64) -> ([u64; 2], [Vec<Range<u64>>; 2]) {
    let (mut new, mut copies) = ([0; 2], [Vec::new(), Vec::new()]);
    let mut backlog = Backlog::new();
    backlog.push(bytes);
    loop {
        let mut usable = Paths::new();
        paths.iter().for_each(|path| usable.push(*path));
        let mut view = View::new(Instant::ZERO, &usable);
        view.written = bytes;
        auto.schedule(&view, &mut backlog);
        let mut is_done = true;
        for (slot, path) in paths.iter_mut().enumerate() {
            let Some(pulled) = backlog.pull(path.id, 2 * MSS, 0, u64::MAX) else {
                continue;
            };
            let length = pulled.range.end - pulled.range.start;
            path.in_flight += length;
            if pulled.duplicate {
                copies[slot].push(pulled.range.clone())
            } else {
                new[slot] += length
            }
            let mut flight = Flight::new(path.id, pulled.range, Instant::ZERO);
            flight.is_repeat = pulled.duplicate;
            auto.on_sent(&flight);
            is_done = false;
        }
        if is_done {
            return (new, copies);
        }
    }
}

fn without_copies() -> Auto {
    Auto::default().duplicate_budget(0.0)
}

/// The far path starts 20 ms late. Both end together at 5 + a = 25 + b / 3 with a + b = 100.
#[test]
fn both_paths_finish_together() {
    let ([near, far], _) = send(
        without_copies(),
        [path(0, 10, 1), path(1, 50, 3)],
        100 * MSS,
    );
    assert!(
        near.abs_diff(40 * MSS) <= MSS && near + far == 100 * MSS,
        "{near} and {far}"
    );
}

#[test]
fn a_path_that_would_finish_last_gets_nothing() {
    assert_eq!(
        send(without_copies(), [path(0, 50, 3), path(1, 10, 1)], 15 * MSS).0,
        [0, 15 * MSS]
    );
}

#[test]
fn a_lossy_path_gets_little_in_a_close_call() {
    let mut lossy = path(1, 60, 10);
    assert!(send(without_copies(), [path(0, 50, 10), lossy], 100 * MSS).0[1] >= 20 * MSS);
    lossy.loss_rate = 0.02;
    assert!(send(without_copies(), [path(0, 50, 10), lossy], 100 * MSS).0[1] <= 5 * MSS);
}

#[test]
fn a_request_is_copied_only_to_a_path_that_beats_its_repair() {
    let copies_on_second = |rtt_ms| {
        send(
            Auto {
                probes: false,
                ..Auto::default()
            },
            [path(0, 20, 5), path(1, rtt_ms, 5)],
            200,
        )
        .1[1]
            .clone()
    };
    assert_eq!(copies_on_second(60).pop(), Some(0..200));
    assert!(copies_on_second(600).is_empty());
}

fn total(copies: &[Range<u64>]) -> u64 {
    copies.iter().map(|copy| copy.end - copy.start).sum()
}

fn lossy(mut path: Path) -> Path {
    path.loss_rate = 0.01;
    path
}

#[test]
fn copies_stay_within_the_budget() {
    let strictly = |share| Auto::default().duplicate_budget(share);
    for (auto, segments, expected) in [
        (Auto::default(), 60, 20 * MSS + 1..=60_600),
        (Auto::default(), 150, 6250..=12_000),
        (strictly(0.04), 150, 3000..=6000),
        (strictly(0.04), 60, 1200..=2400),
        (strictly(0.0), 60, 0..=0),
    ] {
        let paths = [lossy(path(0, 20, 5)), path(1, 30, 5)];
        let copied = total(&send(auto, paths, segments * MSS).1.concat());
        assert!(
            expected.contains(&copied),
            "{copied} is not in {expected:?}"
        );
    }
}

#[test]
fn a_lossy_path_repeats_its_own_tail_when_no_other_is_near() {
    let copies = |near| send(Auto::default(), [near, path(1, 600, 5)], 20 * MSS).1;
    assert_eq!(copies(path(0, 20, 5)).map(|copies| total(&copies)), [0, 0]);
    let [here, far] = copies(lossy(path(0, 20, 5)));
    assert_eq!((total(&here), total(&far)), (20 * MSS, 0));
    assert!(here[0].start >= 15 * MSS, "the end goes first: {here:?}");
}

#[test]
fn a_request_on_a_lossy_path_is_copied_to_another() {
    let paths = [lossy(path(0, 20, 5)), path(1, 60, 5)];
    let copies = send(Auto::default(), paths, 200).1;
    assert_eq!(copies.map(|copies| total(&copies)), [0, 200]);
}

/// The far path's share among the first 20 segments of an object, written two every `gap_us`. The
/// links take one segment a millisecond each, and no ACK comes.
fn far_share_of_pieces(declared: u64, gap_us: u64) -> u64 {
    let (mut auto, mut backlog, mut paths) = (without_copies(), Backlog::new(), Paths::new());
    paths.push(path(0, 100, 1));
    paths.push(path(1, 200, 1));
    let objects = [crate::Object::new(0..declared * MSS, true)];
    for piece in 0..10 {
        let now = Instant::ZERO + Duration::from_micros(piece * gap_us);
        backlog.push(2 * MSS);
        while backlog.unsent() > 0 {
            let mut view = View::new(now, &paths);
            (view.written, view.objects) = ((piece + 1) * 2 * MSS, &objects);
            auto.schedule(&view, &mut backlog);
            for path in paths.as_mut_slice() {
                if let Some(pulled) = backlog.pull(path.id, MSS, 0, u64::MAX) {
                    (path.in_flight, path.last_sent_at) = (path.in_flight + MSS, now);
                    auto.on_sent(&Flight::new(path.id, pulled.range, now));
                }
            }
        }
    }
    paths.as_slice()[1].in_flight / MSS
}

#[test]
fn a_far_path_starts_early_on_a_declared_object_only_if_it_will_be_needed() {
    assert!((9..=11).contains(&far_share_of_pieces(200, 1000)));
    // The near path would finish this one before the far path's first byte arrived.
    assert_eq!(far_share_of_pieces(40, 1000), 0);
    // It keeps up with this writer, which shows from the second piece on.
    assert!(far_share_of_pieces(200, 4000) <= 1);
}

#[test]
fn tags_are_whole_quanta_where_a_path_has_one() {
    const QUANTUM: u64 = 45 * MSS;
    let mut paths = Paths::new();
    for (slot, rtt_ms) in [(0, 1), (1, 5)] {
        let mut path = path(slot, rtt_ms, 200);
        path.quantum = QUANTUM;
        paths.push(path);
    }
    let mut backlog = Backlog::new();
    backlog.push(30 * QUANTUM);
    let mut view = View::new(Instant::ZERO, &paths);
    view.written = backlog.unsent();
    without_copies().schedule(&view, &mut backlog);
    for path in paths.as_slice() {
        let pull = || backlog.pull(path.id, QUANTUM, 0, u64::MAX);
        let bursts = std::iter::from_fn(pull).map(|pulled| pulled.range.end - pulled.range.start);
        let bursts: Vec<_> = bursts.collect();
        assert!(
            !bursts.is_empty() && bursts.iter().all(|&length| length == QUANTUM),
            "{bursts:?}"
        );
    }
}
