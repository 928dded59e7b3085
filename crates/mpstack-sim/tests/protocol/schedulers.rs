//! Every scheduler on the real core: capacity, and its own effect against `minrtt`.

use std::time::Duration;

use mpstack_core::{CongestionControl, ConnectionConfig};
use mpstack_sched::SchedulerKind::{self, *};
use mpstack_sim::{Network, Path, Side, SimError, Socket};

use crate::support::*;

/// A connection, and the server's end of it.
fn serve(paths: [Path; 2], config: ConnectionConfig) -> Result<(Network, Socket), SimError> {
    let mut net = Network::builder().paths(paths).config(config).build();
    let server = net.establish()?.1;
    Ok((net, server))
}

/// The papers' schedulers assume a congestion control that follows losses.
fn with(kind: SchedulerKind) -> ConnectionConfig {
    config()
        .scheduler(kind)
        .congestion_control(CongestionControl::Cubic)
}

fn near_far() -> [Path; 2] {
    [
        Path::new(100.0, ms(10)),
        Path::new(100.0, ms(100)).links(|link| link.queue(ms(100))),
    ]
}

/// The times of `count` objects in ms, lowest first, after three untimed ones.
fn object_times(
    paths: [Path; 2],
    kind: SchedulerKind,
    size: u64,
    count: usize,
) -> Result<Vec<f64>, SimError> {
    let (mut net, server) = serve(paths, with(kind))?;
    let mut times = Vec::new();
    for _ in 0..3 + count {
        times.push(net.transfer(server, size)?.as_secs_f64() * 1e3);
        net.run_for(ms(150))?;
    }
    let mut times = times.split_off(3);
    times.sort_by(f64::total_cmp);
    Ok(times)
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// Asserts that `cost` under `kind` is below `ratio` times what it is under `minrtt`.
#[track_caller]
fn beats_minrtt(
    kind: SchedulerKind,
    ratio: f64,
    cost: impl Fn(SchedulerKind) -> Result<f64, SimError>,
) -> Outcome {
    let (ours, baseline) = (cost(kind)?, cost(MinRtt)?);
    println!("{kind} {ours:.1}, minrtt {baseline:.1}");
    assert!(ours < ratio * baseline, "{kind} {ours}, minrtt {baseline}");
    Ok(())
}

#[test]
fn every_scheduler_fills_two_equal_paths() -> Outcome {
    let capacity = 2.0 * 50.0 * 1420.0 / 1514.0;
    for &kind in SchedulerKind::ALL {
        for cc in [CongestionControl::Cubic, CongestionControl::Bbr] {
            let paths = [(); 2].map(|()| Path::new(50.0, ms(20)));
            let (mut net, server) = serve(paths, with(kind).congestion_control(cc))?;
            net.send(server, ENDLESS);
            net.run_for(secs(1))?;
            let share = mbit_over(&mut net, server.peer(), secs(1))? / capacity;
            println!("{kind} with {cc}: {:.0}% of capacity", 100.0 * share);
            let least = if kind == Redundant { 0.4 } else { 0.8 };
            assert!(share >= least, "{kind} with {cc}: {share}");
        }
    }
    Ok(())
}

#[test]
fn sttf_and_otias_keep_a_short_transfer_off_the_far_path() -> Outcome {
    let first_object = |kind| {
        let (mut net, server) = serve(near_far(), with(kind))?;
        Ok(net.transfer(server, 22_000)?.as_secs_f64() * 1e3)
    };
    beats_minrtt(Sttf, 0.4, first_object)?;
    beats_minrtt(Otias, 0.4, first_object)
}

#[test]
fn blest_keeps_a_small_window_from_blocking() -> Outcome {
    beats_minrtt(Blest, 0.9, |kind| {
        let (mut net, server) = serve(near_far(), with(kind).receive_buffer(200_000))?;
        Ok(net.transfer(server, 10 * MB)?.as_secs_f64() * 1e3)
    })
}

#[test]
fn ecf_does_not_leave_the_end_of_a_chunk_to_the_slow_path() -> Outcome {
    let paths = || {
        [
            Path::new(0.3, ms(100)).links(|link| link.queue(secs(1))),
            Path::new(8.6, ms(40)),
        ]
    };
    beats_minrtt(Ecf, 0.9, |kind| {
        Ok(mean(&object_times(paths(), kind, 500_000, 10)?))
    })
}

/// Figure 6c of its paper: objects of 1,000 packets, and WiFi's delay varying by 10 ms.
#[test]
fn sos_shortens_the_tail_beside_a_jittery_path() -> Outcome {
    let path = |rtt| Path::new(40.0, ms(rtt)).links(|link| link.queue_packets(1000));
    let paths = || {
        [
            path(20).link_to(Side::Client, |link| link.jitter(ms(10))),
            path(40),
        ]
    };
    beats_minrtt(Sos, 0.9, |kind| {
        Ok(object_times(paths(), kind, 1_428_000, 20)?[18])
    })
}

#[test]
fn qaware_keeps_the_local_queue_shorter() -> Outcome {
    beats_minrtt(QAware, 0.7, |kind| {
        let limited = Path::new(10.0, ms(20))
            .links(|link| link.queue_packets(200))
            .local_queue(true);
        let (mut net, server) = serve([limited, Path::new(20.0, ms(20))], with(kind))?;
        net.send(server.peer(), ENDLESS);
        let mut lengths = Vec::new();
        for _ in 0..500 {
            net.run_for(ms(10))?;
            lengths.push(net.queue_len(A, Side::Server) as f64);
        }
        assert!(
            net.status(server).received > 15 * MB,
            "{kind} did not fill the links"
        );
        Ok(mean(&lengths))
    })
}

#[test]
fn daps_holds_less_data_out_of_order() -> Outcome {
    beats_minrtt(Daps, 0.9, |kind| {
        let paths = [Path::new(20.0, ms(20)), Path::new(20.0, ms(200))];
        let (mut net, server) = serve(paths, with(kind))?;
        net.send(server, 200_000);
        let mut held_kb = Vec::new();
        for _ in 0..100 {
            net.run_for(ms(2))?;
            let arrived = carried(&net, A, Side::Client) + carried(&net, B, Side::Client);
            held_kb.push((arrived - net.status(server.peer()).received) as f64 / 1e3);
        }
        Ok(mean(&held_kb))
    })
}

#[test]
fn roundrobin_spreads_even_a_thin_stream() -> Outcome {
    beats_minrtt(RoundRobin, 0.6, |kind| {
        let (mut net, server) = serve(near_far(), with(kind))?;
        for _ in 0..20 {
            net.transfer(server, 1000)?;
        }
        Ok(carried(&net, A, Side::Client) as f64)
    })
}

#[test]
fn redundant_hides_an_outage() -> Outcome {
    beats_minrtt(Redundant, 0.5, |kind| {
        let (mut net, server) = serve(usual_paths(), with(kind))?;
        net.transfer(server, 1000)?;
        net.cut(A);
        Ok(net.transfer(server, 1000)?.as_secs_f64() * 1e3)
    })
}

/// The time of an object of 600 kB that the application writes in equal pieces.
fn sos_object(
    paths: [Path; 2],
    declared: bool,
    pieces: u64,
    pause: Duration,
) -> Result<Duration, SimError> {
    const SIZE: u64 = 600_000;
    let (mut net, server) = serve(paths, with(Sos))?;
    for _ in 0..3 {
        net.transfer(server, SIZE)?;
        net.run_for(ms(150))?;
    }
    let start = net.now();
    if declared {
        net.stream(server).unwrap().declare_object(SIZE).unwrap();
    }
    for _ in 1..pieces {
        net.send(server, SIZE / pieces);
        net.run_for(pause)?;
    }
    net.transfer(server, SIZE / pieces)?;
    Ok(net.now() - start)
}

#[test]
fn a_declared_object_finishes_no_later_and_sooner_when_written_piece_by_piece() -> Outcome {
    let paths = || [Path::new(20.0, ms(10)), Path::new(50.0, ms(120))];
    for (pieces, pause_ms, sooner) in [(1, 0, false), (60, 3, true), (10, 100, false)] {
        let time = |declared| sos_object(paths(), declared, pieces, ms(pause_ms));
        let (declared, undeclared) = (time(true)?, time(false)?);
        println!("{pieces} pieces, {pause_ms} ms apart: {declared:?} declared, {undeclared:?} not");
        assert!(declared <= undeclared.mul_f64(if sooner { 0.95 } else { 1.0 }));
    }
    Ok(())
}

#[test]
fn a_wrong_declaration_neither_stalls_nor_corrupts_the_stream() -> Outcome {
    for &kind in SchedulerKind::ALL {
        for sizes in [
            &[0, 1][..],
            &[1000, 50_000],
            &[1 << 50],
            &[u64::MAX, u64::MAX],
        ] {
            let (mut net, server) = serve(usual_paths(), with(kind))?;
            for &size in sizes {
                // The core may refuse a size. The stream must go on either way.
                _ = net.stream(server).unwrap().declare_object(size);
            }
            assert!(
                net.transfer(server, 200_000)? < ms(500),
                "{kind} with {sizes:?}"
            );
            close_cleanly(&mut net, server)?;
        }
    }
    Ok(())
}
