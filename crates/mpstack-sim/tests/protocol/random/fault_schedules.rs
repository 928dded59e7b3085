//! Whatever goes wrong, in whatever order: no wrong byte, hang, panic or leak.

use std::time::Duration;

use mpstack_core::{ConnectionConfig, Group};
use mpstack_sim::{Network, Segment, Side, Socket};
use rand::{Rng, seq::IndexedRandom};

use super::{
    for_seeds,
    world::{COMBINATIONS, World},
};
use crate::support::{flows::Echo, *};

/// How bad a schedule gets, and so what may be asked of the connections.
#[derive(Clone, Copy, PartialEq)]
enum Weather {
    /// Any path fails in any way that leaves MPTCP's options alone, and recovers. Streams survive.
    Outages,
    /// Middleboxes too, but one path stays clean. Streams survive.
    OneCleanPath,
    /// Middleboxes anywhere, early closes, aborts and restarts. Streams may end in an error.
    Anything,
}

#[test]
fn random_fault_schedules_end_without_wrong_byte_hang_panic_or_leak() {
    for_seeds(COMBINATIONS * 6, |seed| {
        let mut world = World::new(!seed);
        world.seed = seed;
        let kinds = [Weather::Outages, Weather::OneCleanPath, Weather::Anything];
        let weather = *kinds.choose(&mut world.rng).unwrap();
        let paths = world.paths();
        let checksums = weather == Weather::OneCleanPath && world.rng.random();
        let adjust = |config: ConnectionConfig| {
            if checksums {
                config.checksum(true)
            } else {
                config
            }
        };
        let mut net = world.network(paths, adjust);

        let mut sockets = Vec::new();
        for _ in 0..world.rng.random_range(1..=3) {
            let (client, server) = match weather {
                Weather::Anything => net.connect()?,
                _ => net.establish()?,
            };
            if weather != Weather::Anything {
                exchange(&mut net, client)?;
            }
            sockets.extend([client, server]);
        }
        let span = ms(world.spread(500..20_000));
        sockets
            .iter()
            .for_each(|&socket| world.script(&mut net, socket, span));
        for _ in 0..world.spread(1..20) {
            add_fault(&mut world, &mut net, weather, checksums, span);
        }
        if weather == Weather::Anything {
            add_crash(&mut world, &mut net, &sockets, span);
        }
        net.run_for(span * 2)?;
        finish_all(&mut net, &sockets, weather != Weather::Anything)
    });
}

/// An [`Echo`] panics at a datagram that is changed or comes twice.
#[test]
fn random_fault_schedules_never_change_or_repeat_a_datagram_and_leave_the_session_working() {
    for_seeds(COMBINATIONS, |seed| {
        let mut world = World::new(seed << 32);
        world.seed = seed;
        let groups = Side::BOTH.map(|_| Group::new());
        let grouped =
            |side: Side, config: ConnectionConfig| config.group(groups[side as usize].clone());
        let paths = world.paths();
        let mut net = world.network_by_side(paths, grouped);
        let [client, server] = Side::BOTH.map(|side| grouped(side, world.config()));
        net.open_datagrams(&client, &server, world.rng.random_bool(0.2).then_some(0.1));

        let (socket, peer) = net.establish()?;
        exchange(&mut net, socket)?;
        let span = ms(world.spread(500..8_000));
        for socket in [socket, peer] {
            world.script(&mut net, socket, span);
        }
        for _ in 0..world.spread(1..20) {
            add_fault(&mut world, &mut net, Weather::Outages, false, span);
        }
        let mut echoes = [4..300, 300..1500, 1500..65_000].map(|sizes| {
            let size = world.spread(sizes);
            Echo::new(
                size as usize,
                world.spread(1..300_000 / size.max(300)) as u32,
            )
        });
        flows::run(&mut net, &mut echoes.each_mut().map(|e| e as _), span * 2)?;

        // The links keep their random loss, of up to 8% each way.
        flows::run(&mut net, &mut [], secs(20))?;
        let (mut call, since) = (Echo::new(100, 10), net.now());
        flows::run(&mut net, &mut [&mut call], secs(12))?;
        let call = call.quality(since, net.now().saturating_sub(secs(1)));
        assert!(call.lost < 35.0, "{call:?}");
        finish_all(&mut net, &[socket, peer], true)
    });
}

/// Schedules one fault that starts within `span`, and its repair within another.
fn add_fault(
    world: &mut World,
    net: &mut Network,
    weather: Weather,
    checksums: bool,
    span: Duration,
) {
    let first_path = usize::from(weather == Weather::OneCleanPath);
    if first_path == net.path_count() {
        return;
    }
    let path = world.rng.random_range(first_path..net.path_count());
    let start = world.time(ms(0)..span);
    let end = start + ms(world.spread(1..span.as_millis() as u64));
    let (flag, side): (bool, _) = (
        world.rng.random(),
        *Side::BOTH.choose(&mut world.rng).unwrap(),
    );
    let (size, mbit) = (
        world.spread(100..1400) as usize,
        world.spread(1..100) as f64,
    );
    let mtu = world.rng.random_range(1280..1500);
    let kind = world
        .rng
        .random_range(0..if weather == Weather::Outages { 9 } else { 16 });

    net.after(start, move |net| match kind {
        0 => net.cut(path),
        1 => net.cut_towards(path, side),
        2 => net.set_interface_up(path, false),
        3 => net.change_address(path),
        4 => net.forget_nat_flows(path),
        5 => net.set_backup(path, flag),
        6 => net.change_links(path, |link| link.rate(mbit).delay(ms(size as u64 / 4))),
        7 => net.set_path_mtu(path, mtu, flag),
        8 => net.set_middlebox(path, boxes::split(size, true)),
        9 => net.set_middlebox(path, boxes::split(size, false)),
        10 => net.set_middlebox(path, boxes::Merge::default()),
        11 => net.set_middlebox(
            path,
            boxes::strip(move |_, towards| flag || towards == side),
        ),
        12 => net.set_middlebox(
            path,
            boxes::strip(move |segment, _| segment.has(Segment::SYN) == flag),
        ),
        13 if checksums => net.set_middlebox(path, boxes::rewrite_payload()),
        15 => net.set_middlebox(path, boxes::reset_syns()),
        _ => net.set_middlebox(
            path,
            boxes::drop_if(|segment, _| segment.has(Segment::RST) || segment.has(Segment::FIN)),
        ),
    });
    net.after(end, move |net| match kind {
        0 | 1 => net.mend(path),
        2 => net.set_interface_up(path, true),
        8.. => net.remove_middlebox(path),
        _ => {}
    });
}

fn add_crash(world: &mut World, net: &mut Network, sockets: &[Socket], span: Duration) {
    let victim = *sockets.choose(&mut world.rng).unwrap();
    let (kind, sockets) = (world.rng.random_range(0..5), sockets.to_vec());
    net.after(world.time(ms(0)..span), move |net| match kind {
        0 => _ = net.stream(victim).map(|mut stream| stream.abort()),
        1 => {
            net.restart(victim.side());
            sockets
                .iter()
                .filter(|s| s.side() == victim.side())
                .for_each(|&s| net.close(s));
        }
        2 => net.close(victim),
        _ => {}
    });
}

/// Every socket that exists must get to an end, and then both hosts must forget it.
fn finish_all(net: &mut Network, sockets: &[Socket], must_survive: bool) -> Outcome {
    sockets.iter().for_each(|&socket| net.finish(socket));
    let progress = |net: &Network| {
        sockets
            .iter()
            .map(|&socket| net.status(socket).received)
            .sum::<u64>()
    };
    let is_over = |net: &mut Network| {
        (sockets.iter()).all(|&socket| net.status(socket).closed || net.stats(socket).is_none())
    };
    while !is_over(net) {
        let before = progress(net);
        net.run_until(secs(600), |net| {
            progress(net) > before || sockets.iter().all(|&s| net.status(s).closed)
        })
        .or_else(|error| match error {
            mpstack_sim::SimError::TimedOut { .. } if is_over(net) => Ok(()),
            error => Err(error),
        })?;
    }
    for &socket in sockets {
        let status = net.status(socket).clone();
        if must_survive {
            net.failed(socket)?;
        }
        if status.closed && status.error.is_none() && net.stats(socket).is_some() {
            assert!(
                status.ended && status.received == net.status(socket.peer()).written,
                "{}",
                net.describe()
            );
        }
    }
    sockets.iter().for_each(|&socket| net.close(socket));
    wait_until_empty(net)
}
