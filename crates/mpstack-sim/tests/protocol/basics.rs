//! Opening connections and moving data on clean paths.

use mpstack_core::{CongestionControl, ConnectionConfig, StreamError};
use mpstack_sched::SchedulerKind;
use mpstack_sim::{MptcpOption, Network, Path, Side};

use crate::support::*;

#[test]
fn one_path_carries_data_both_ways() -> Outcome {
    let mut net = Network::builder().path(Path::new(50.0, ms(20))).build();
    let (client, _) = net.establish()?;
    transfer_both_ways(&mut net, client, MB)?;
    assert!(is_multipath(&mut net, client));
    close_cleanly(&mut net, client)
}

#[test]
fn both_paths_carry_data_in_every_family_with_and_without_checksums() -> Outcome {
    for (ipv6, checksum) in [(false, false), (false, true), (true, false), (true, true)] {
        // One side asking for checksums is enough (RFC 8684 3.1).
        let asker = if ipv6 { Side::Server } else { Side::Client };
        let mut net = usual()
            .ipv6(ipv6)
            .config_at(asker, config().checksum(checksum))
            .build();
        let (client, server) = net.establish()?;
        transfer_both_ways(&mut net, client, 5 * MB)?;
        for end in [client, server] {
            let stats = net.stats(end).unwrap();
            assert!(stats.multipath && stats.checksum == checksum, "{stats:?}");
            assert!(carried(&net, A, end.side()).min(carried(&net, B, end.side())) > MB / 2);
            let counters = net.endpoint(end.side()).counters();
            assert_eq!(
                (
                    counters.dss_checksum_failures,
                    counters.bad_checksums,
                    counters.fallbacks
                ),
                (0, 0, 0)
            );
        }
        close_cleanly(&mut net, client)?;
    }
    Ok(())
}

#[test]
fn on_near_paths_a_connection_joins_only_once_it_has_lasted_or_grown() -> Outcome {
    for (bytes, wait, subflows) in [(200, 2, 1), (200, 12, 2), (20_000, 2, 2)] {
        let near = Path::new(1000.0, std::time::Duration::from_micros(200));
        let mut net = Network::builder()
            .paths([near.clone(), near])
            .config(ConnectionConfig::default().join_delay(ms(10)))
            .build();
        let (client, _) = net.connect()?;
        net.transfer(client, bytes)?;
        net.run_for(ms(wait))?;
        assert_eq!(
            active_subflows(&mut net, client),
            subflows,
            "{bytes} bytes, {wait} ms"
        );
    }
    Ok(())
}

#[test]
fn eight_paths_all_carry_data() -> Outcome {
    let mut net = Network::builder()
        .paths((0..8).map(|i| Path::new(5.0, ms(20 + 5 * i))))
        .build();
    let (client, server) = net.establish()?;
    net.transfer(server, 8 * MB)?;
    assert!(
        (0..8).all(|path| carried(&net, path, Side::Client) > MB / 2),
        "{}",
        net.describe()
    );
    close_cleanly(&mut net, client)
}

#[test]
fn every_scheduler_and_congestion_control_fills_equal_paths() -> Outcome {
    let schedulers = SchedulerKind::ALL
        .iter()
        .map(|&kind| (kind, CongestionControl::default()));
    let controls = CongestionControl::ALL
        .iter()
        .map(|&cc| (SchedulerKind::default(), cc));
    for (scheduler, cc) in schedulers.chain(controls) {
        let paths = [Path::new(20.0, ms(20)), Path::new(20.0, ms(20))];
        let config = config().scheduler(scheduler).congestion_control(cc);
        let mut net = Network::builder().paths(paths).config(config).build();
        let (client, server) = net.establish()?;
        net.send(server, ENDLESS);
        net.run_for(secs(1))?;
        let share = mbit_over(&mut net, client, secs(3))? / (40.0 * 1420.0 / 1514.0);
        let least = if scheduler.name() == "redundant" {
            0.45
        } else {
            0.9
        };
        assert!(
            share > least,
            "{scheduler} with {cc} gets {share:.2} of capacity"
        );
    }
    Ok(())
}

#[test]
fn either_side_can_speak_first_before_the_handshake_ends() -> Outcome {
    for first in Side::BOTH {
        let mut net = usual().build();
        let (client, _) = net.connect()?;
        let speaker = client.at(first);
        let one_way_trips = if first == Side::Client { 3 } else { 4 };
        assert!(net.transfer(speaker, 1000)? < ms(10 * one_way_trips + 1));
        net.run_until(secs(1), |net| net.is_joined(client))?;
        assert_eq!(active_subflows(&mut net, client), 2);
        close_cleanly(&mut net, client)?;
    }
    Ok(())
}

#[test]
fn either_side_falls_back_when_the_other_speaks_only_tcp() -> Outcome {
    for plain in Side::BOTH {
        let mut net = usual().config_at(plain, config().multipath(false)).build();
        let capture = Capture::start(&mut net);
        let (client, server) = net.establish()?;
        transfer_both_ways(&mut net, client, MB)?;
        assert!(!is_multipath(&mut net, client) && !is_multipath(&mut net, server));
        assert!(
            Side::BOTH
                .iter()
                .all(|&side| capture.options(side, MptcpOption::Dss).is_empty())
        );
        // The other link is asked once whether the server or the first link lacks MPTCP.
        let asked = net.traffic(B, Side::Server).packets_sent;
        assert_eq!(asked, if plain == Side::Server { 2 } else { 0 });
        let (next, _) = net.establish()?;
        assert_eq!(net.traffic(B, Side::Server).packets_sent, asked);
        assert!(!net.stream(next).unwrap().could_bond());
        net.close(next);
        net.close(next.peer());
        close_cleanly(&mut net, client)?;
    }
    Ok(())
}

#[test]
fn connections_side_by_side_keep_their_data_apart() -> Outcome {
    let mut net = usual().build();
    let pairs = (0..20)
        .map(|_| net.connect())
        .collect::<Result<Vec<_>, _>>()?;
    let sockets: Vec<_> = pairs.into_iter().flat_map(<[_; 2]>::from).collect();
    sockets.iter().for_each(|&socket| net.send(socket, 200_000));
    sockets.iter().try_for_each(|&socket| net.drain(socket))
}

#[test]
fn a_closed_port_refuses_at_once() -> Outcome {
    let mut net = usual().build();
    let port = net.server_address().port();
    net.endpoint(Side::Server).unlisten(([0; 4], port).into());
    let (client, _) = net.connect()?;
    net.run_until(ms(100), |net| net.status(client).closed)?;
    assert_eq!(net.status(client).error, Some(StreamError::Refused));
    Ok(())
}

#[test]
fn a_declared_object_is_reported_with_its_time() -> Outcome {
    let mut net = usual().build();
    let (_, server) = net.establish()?;
    let start = net.now();
    net.send_object(server, 150_000);
    net.run_until(secs(1), |net| net.status(server).last_object.is_some())?;
    let report = net.status(server).last_object.unwrap();
    assert_eq!((report.size, report.elapsed), (150_000, net.now() - start));
    assert_eq!(net.status(server.peer()).received, 150_000);
    Ok(())
}
