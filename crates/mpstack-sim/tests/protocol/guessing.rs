//! Objects whose sizes TLS hides, written as fast as two unlike links carry them.

use mpstack_sched::SchedulerKind::{self, Auto, Sos};
use mpstack_sim::{Network, Path, SimError, Socket};

use crate::support::*;

/// What 188 Mbit/s brings in an eighth of a millisecond.
const PIECE: u64 = 2937;

fn write(net: &mut Network, socket: Socket, rest: u64) {
    net.send(socket, rest.min(PIECE));
    if rest > PIECE {
        net.after(ms(1) / 8, move |net| write(net, socket, rest - PIECE));
    }
}

/// The mean milliseconds of the objects after the first five, and their share of copies.
fn run(
    kind: SchedulerKind,
    grant: u64,
    sizes: &[u64],
    guess: bool,
) -> Result<(f64, f64), SimError> {
    let paths = [(10, 50), (100, 100)].map(|(rtt, queue)| {
        Path::new(100.0, ms(rtt)).links(|link| link.queue(ms(queue)).grants(ms(grant)))
    });
    let mut net = (Network::builder().paths(paths))
        .config(config().scheduler(kind))
        .build();
    let (client, server) = net.establish()?;
    if guess {
        net.stream(server).unwrap().guess_sizes();
    }
    let (mut time, mut copies, mut end) = (0.0, 0, 0);
    for (index, &size) in sizes.iter().enumerate() {
        let (began, before) = (net.now(), net.stats(server).unwrap().duplicate_bytes);
        end += size;
        write(&mut net, server, size);
        assert!(net.run_for_or_until(secs(5), |net| net.status(client).received == end)?);
        if index >= 5 {
            time += (net.now() - began).as_secs_f64() * 1e3;
            copies += net.stats(server).unwrap().duplicate_bytes - before;
        }
        net.run_for(ms(150))?;
    }
    let timed = &sizes[5..];
    Ok((
        time / timed.len() as f64,
        copies as f64 / timed.iter().sum::<u64>() as f64,
    ))
}

#[test]
fn sizes_that_repeat_save_time_for_few_copies() -> Outcome {
    let mut missed = Vec::new();
    for (kind, grant) in [(Auto, 0), (Auto, 5), (Sos, 0), (Sos, 5)] {
        let (plain, _) = run(kind, grant, &[MB; 11], false)?;
        let (guessed, copies) = run(kind, grant, &[MB; 11], true)?;
        println!("{kind}, {grant} ms: {guessed:.1} against {plain:.1} ms, {copies:.2} copied");
        missed.extend((guessed > 0.88 * plain || copies > 0.15).then_some((kind, grant)));
    }
    assert!(missed.is_empty(), "{missed:?}");
    Ok(())
}

/// It takes 2 ms to notice that the writer has stopped.
#[test]
fn a_size_that_stops_repeating_costs_no_more_than_noticing_it() -> Outcome {
    let mut most = 0.0_f64;
    for (kind, last) in [(Auto, MB / 5), (Sos, MB / 5), (Auto, 2 * MB), (Sos, 2 * MB)] {
        let sizes = [MB, MB, MB, MB, MB, last];
        let ((plain, _), (guessed, _)) =
            (run(kind, 0, &sizes, false)?, run(kind, 0, &sizes, true)?);
        println!("{kind}, {last} bytes: {guessed:.1} against {plain:.1} ms");
        most = most.max(guessed - plain);
    }
    assert!(most < 2.0, "{most} ms");
    Ok(())
}
