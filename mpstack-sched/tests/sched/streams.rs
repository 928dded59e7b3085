//! What must hold for every scheduler over a whole stream.

use mpstack_sched::{Object, SchedulerKind};
use proptest::prelude::*;

use crate::frozen::MSS;
use crate::transport::Transport;

/// RTT in ms, window in bytes, MSS, and whether data has probed the path.
fn any_path() -> impl Strategy<Value = (u64, u64, u64, bool)> {
    let rtt = prop_oneof![Just(0), Just(20), 1..2000u64];
    (
        rtt,
        0..40_000u64,
        prop_oneof![Just(MSS), 88..9000u64],
        any::<bool>(),
    )
}

fn any_limit() -> impl Strategy<Value = u64> {
    prop_oneof![100..3000u64, 3000..100_000u64, Just(1 << 40)]
}

/// Sizes that have nothing to do with what is written.
fn any_objects() -> impl Strategy<Value = Vec<Object>> {
    let size = prop_oneof![Just(0), Just(1), 0..50_000u64, Just(u64::MAX)];
    prop::collection::vec((size, any::<bool>()), 0..8).prop_map(|sizes| {
        let mut end = 0u64;
        let object = |(size, declared)| {
            let start = end;
            end = end.saturating_add(size);
            Object::new(start..end, declared)
        };
        sizes.into_iter().map(object).collect()
    })
}

proptest! {
    #[test]
    fn no_scheduler_stalls_or_sends_a_byte_as_new_twice(
        inputs in prop::collection::vec(any_path(), 1..=8),
        (window, buffer) in (any_limit(), any_limit()),
        objects in any_objects(),
        writes in prop::collection::vec(prop_oneof![1..10u64, 1..80_000u64], 1..4),
        silent in (0..8usize, 0..50_000u64),
    ) {
        for kind in SchedulerKind::ALL {
            let mut transport = Transport::new(&inputs.iter().map(|i| (i.0, 1)).collect::<Vec<_>>());
            for (path, input) in transport.paths.iter_mut().zip(&inputs) {
                (path.cwnd, path.mss, path.bytes_acked) = (input.1, input.2, input.3.into());
            }
            (transport.window, transport.buffer) = (window, buffer);
            transport.objects = objects.clone();
            transport.silent = (inputs.len() > 1).then_some(silent);
            let mut scheduler = kind.build();
            for &bytes in &writes {
                prop_assert_eq!(transport.send(&mut *scheduler, bytes).new_bytes, bytes, "{}", kind);
            }
        }
    }
}

#[test]
fn a_backup_path_carries_data_only_once_the_regular_one_is_gone() {
    for kind in SchedulerKind::ALL {
        let (mut transport, mut scheduler) = (Transport::new(&[(10, 50), (80, 5)]), kind.build());
        transport.paths[0].backup = true;
        assert_eq!(
            transport.send(&mut *scheduler, 100 * MSS).path_bytes[0],
            0,
            "{kind}"
        );
        transport.silent = Some((1, 0));
        assert_eq!(
            transport.send(&mut *scheduler, 100 * MSS).path_bytes,
            [100 * MSS, 0],
            "{kind}"
        );
    }
}

#[test]
fn rescheduling_allocates_nothing() {
    for kind in SchedulerKind::ALL {
        let mut transport = Transport::new(&[(10, 20), (30, 60), (100, 200)]);
        transport
            .paths
            .iter_mut()
            .for_each(|path| path.ssthresh = path.cwnd);
        transport.burst = 2 * MSS;
        let mut scheduler = kind.build();
        // The first transfers let the vectors of runs and holes reach their size.
        for segments in [20_000, 5000, 5000] {
            transport.send(&mut *scheduler, segments * MSS);
        }
        let run = transport.send(&mut *scheduler, 5000 * MSS);
        assert!(run.pulls >= 2500, "{kind}: {run:?}");
        assert_eq!(run.allocations, 0, "{kind}");
    }
}

/// About 10 Gbit/s in all, written 64 kB at a time.
#[test]
fn sttf_and_sos_hand_out_long_runs_on_fast_paths() {
    for kind in [SchedulerKind::Sttf, SchedulerKind::Sos] {
        for paths in [[(2, 1200), (2, 1200)], [(2, 1200), (10, 6000)]] {
            let mut transport = Transport::new(&paths);
            transport
                .paths
                .iter_mut()
                .for_each(|path| path.ssthresh = path.cwnd);
            transport.objects = (0..2000)
                .map(|n| Object::new(n << 16..(n + 1) << 16, false))
                .collect();
            let run = transport.send(&mut *kind.build(), 2000 << 16);
            assert!(
                run.new_bytes / run.pulls > 48_000,
                "{kind} on {paths:?}: {run:?}"
            );
            assert!(
                run.path_bytes
                    .iter()
                    .all(|&bytes| bytes > run.new_bytes / 3),
                "{kind}: {run:?}"
            );
        }
    }
}
