//! One window for each path, and who gets to use it.

use mpstack_core::{CongestionControl, EndpointConfig, Priority};
use mpstack_sched::SchedulerKind;
use mpstack_sim::{Network, Path, Side};

use super::*;

fn bloated() -> [Path; 2] {
    [(12.0, 24), (18.0, 56)].map(|(mbit, rtt)| Path::new(mbit, ms(rtt)).links(|l| l.queue(ms(300))))
}

fn jain(rates: &[f64]) -> f64 {
    let squares: f64 = rates.iter().map(|rate| rate * rate).sum();
    rates.iter().sum::<f64>().powi(2) / (rates.len() as f64 * squares)
}

#[test]
fn fifty_downloads_fill_the_links_equally_and_leave_a_chat_alone() -> Outcome {
    let mut net = Network::builder().paths(bloated()).build();
    let home = Household::new(&mut net, 0, config())?;
    let chat = home.open(&mut net, 1)?[0];
    let readers = home.download(&mut net, 50)?;
    net.run_for(secs(3))?;
    let (rates, p95) = rates(&mut net, &readers, |net| chat_p95(net, chat))?;
    assert!(
        rates.iter().sum::<f64>() > 0.93 * payload(30.0),
        "{rates:?}"
    );
    assert!(jain(&rates) > 0.98, "{rates:?}");
    assert!(p95 < ms(24 + 15), "{p95:?}");
    assert_eq!(net.endpoint(Side::Server).counters().retransmitted_bytes, 0);
    Ok(())
}

#[test]
fn every_scheduler_and_controller_works_on_its_share() -> Outcome {
    let schedulers = SchedulerKind::ALL.iter().map(|&kind| {
        // It sends everything twice, so it gets no more than the faster link carries.
        let links = if kind == SchedulerKind::Redundant {
            18.0
        } else {
            30.0
        };
        (format!("{kind:?}"), config().scheduler(kind), links)
    });
    let controls = CongestionControl::ALL.iter();
    let controls = controls.map(|&cc| (cc.to_string(), config().congestion_control(cc), 30.0));
    let mut failed = Vec::new();
    for (name, config, links) in schedulers.chain(controls) {
        let mut net = Network::builder().paths(bloated()).build();
        let readers = Household::new(&mut net, 0, config)?.download(&mut net, 6)?;
        net.run_for(secs(3))?;
        let (rates, ()) = rates(&mut net, &readers, |net| net.run_for(secs(3)))?;
        let sum: f64 = rates.iter().sum();
        if sum < 0.8 * payload(links) || jain(&rates) < 0.9 {
            failed.push((name, rates));
        }
    }
    assert!(failed.is_empty(), "{failed:.1?}");
    Ok(())
}

#[test]
fn a_new_flow_goes_ahead_of_downloads_even_on_a_used_connection() -> Outcome {
    let mut net = Network::builder().paths(bloated()).build();
    let home = Household::new(&mut net, 0, config())?;
    let pooled = home.open(&mut net, 1)?[0].peer();
    home.download(&mut net, 30)?;
    net.run_for(secs(2))?;
    net.transfer(pooled, 200_000)?;
    let as_bulk = net.transfer(pooled, 80_000)?;
    net.stream(pooled).unwrap().start_flow();
    let as_new = net.transfer(pooled, 80_000)?;
    assert!(
        as_bulk > ms(400) && as_new < ms(90),
        "{as_bulk:?}, then {as_new:?}"
    );
    Ok(())
}

#[test]
fn priorities_divide_a_path_without_starving_anyone() -> Outcome {
    for (priority, share) in [(Priority::High, 16.0 / 17.0), (Priority::Low, 1.0 / 17.0)] {
        let mut net = Network::builder().path(Path::new(20.0, ms(30))).build();
        let readers = Household::new(&mut net, 0, config())?.download(&mut net, 2)?;
        net.stream(readers[0].peer())
            .unwrap()
            .set_priority(priority);
        net.run_for(secs(2))?;
        let (rates, ()) = rates(&mut net, &readers, |net| net.run_for(secs(3)))?;
        let got = rates[0] / (rates[0] + rates[1]);
        assert!((got - share).abs() < 0.02, "{priority:?}: {rates:?}");
    }
    Ok(())
}

#[test]
fn a_client_with_many_flows_takes_no_more_than_one_with_few() -> Outcome {
    let path = Path::new(40.0, ms(30)).links(|link| link.queue(ms(200)));
    let mut net = Network::builder().path(path).neighbours(1).build();
    let mut readers = Household::new(&mut net, 0, config())?.download(&mut net, 20)?;
    readers.extend(Household::new(&mut net, 1, config())?.download(&mut net, 1)?);
    net.run_for(secs(6))?;
    let (rates, ()) = rates(&mut net, &readers, |net| net.run_for(secs(4)))?;
    let lone_share = rates[20] / rates.iter().sum::<f64>();
    assert!((0.35..0.65).contains(&lone_share), "{lone_share}");
    Ok(())
}

#[test]
fn an_idle_connection_avoids_a_path_that_another_found_dead() -> Outcome {
    let mut net = Network::builder().paths(bloated()).build();
    let config = config().scheduler(SchedulerKind::MinRtt);
    let home = Household::new(&mut net, 0, config)?;
    let idle = home.open(&mut net, 1)?[0];
    home.download(&mut net, 1)?;
    net.run_for(secs(2))?;
    net.cut(A);
    net.run_for(ms(500))?;
    // By itself it would wait for a timeout of over 200 ms.
    let took = net.transfer(idle.peer(), 1000)?;
    assert!(took < ms(60), "{took:?}");
    Ok(())
}

#[test]
fn a_writer_on_slow_links_is_not_far_ahead_of_its_peer() -> Outcome {
    let slow = [Path::new(0.8, ms(30)), Path::new(1.2, ms(70))];
    for count in [1, 40] {
        let mut net = Network::builder().paths(slow.clone()).build();
        Household::new(&mut net, 0, config())?.download(&mut net, count)?;
        // Forty head starts of 100 kB take these links 20 s.
        net.run_for(secs(25))?;
        // A second of the links, beyond twice the guaranteed buffer: a write is freed only whole.
        let held = net.endpoint(Side::Server).buffered_bytes();
        assert!(
            held < 250_000 + count as u64 * (64 << 10),
            "{count} hold {held}"
        );
    }
    Ok(())
}

#[test]
fn one_clients_stopped_readers_neither_pass_the_limit_nor_slow_another() -> Outcome {
    const STOPPED: u64 = 200;
    let limited = EndpointConfig::default().max_memory(4 * MB as usize);
    let builder = Network::builder().path(Path::new(100.0, ms(40)));
    let mut net = builder
        .neighbours(1)
        .endpoint(Side::Server, limited)
        .build();
    let stopped = Household::new(&mut net, 0, config())?.open(&mut net, STOPPED as usize)?;
    for &writer in &stopped {
        net.pause_reading(writer.peer(), true);
        net.send(writer, 3 * MB);
    }
    net.run_for(secs(5))?;
    let held = net.endpoint(Side::Server).buffered_bytes();
    assert!(held <= 4 * MB + STOPPED * (32 << 10), "{held}");

    let writer = Household::new(&mut net, 1, config())?.open(&mut net, 1)?[0];
    net.send(writer, ENDLESS);
    net.run_for(secs(2))?;
    let mbit = mbit_over(&mut net, writer.peer(), secs(2))?;
    assert!(mbit > 0.9 * payload(100.0), "{mbit}");
    Ok(())
}

#[test]
fn readers_that_pause_one_after_another_leave_a_new_download_its_rate() -> Outcome {
    let limited = || EndpointConfig::default().max_memory(30 << 20);
    let mut net = (Network::builder().paths([Path::new(10.0, ms(20)), Path::new(20.0, ms(60))]))
        .endpoint(Side::Server, limited())
        .endpoint(Side::Client, limited())
        .build();
    let home = Household::new(&mut net, 0, config())?;
    for reader in home.open(&mut net, 40)? {
        net.send(reader.peer(), ENDLESS);
        net.run_for(secs(1))?;
        net.pause_reading(reader, true);
        net.run_for(ms(500))?;
    }
    let reader = home.download(&mut net, 1)?[0];
    net.run_for(secs(2))?;
    let mbit = mbit_over(&mut net, reader, secs(2))?;
    assert!(mbit > 0.9 * payload(30.0), "{mbit}");
    Ok(())
}

#[test]
fn idle_connections_that_join_a_limited_group_late_leave_it_room_to_send() -> Outcome {
    let mut net = Network::builder().path(Path::new(100.0, ms(40))).build();
    let (port, group) = (net.open_port(config().group_pending(true))?, Group::new());
    group.limit_memory(Some(16 * MB as usize));
    let mut readers = Vec::new();
    for _ in 0..40 {
        let (reader, writer) = net.connect_from(0, port, config())?;
        net.run_for(ms(100))?;
        net.stream(writer).unwrap().set_group(&group);
        readers.push(reader);
    }
    net.send(readers[39].peer(), ENDLESS);
    net.run_for(secs(2))?;
    let mbit = mbit_over(&mut net, readers[39], secs(2))?;
    assert!(mbit > 0.9 * payload(100.0), "{mbit}");
    Ok(())
}
