//! Any one packet of a connection's life is lost or doubled.

use std::{cell::RefCell, rc::Rc};

use mpstack_core::StreamError;
use mpstack_sim::{Network, Segment, Side, SimError, Socket, Wire};

use crate::support::*;

/// Runs `life` once for every packet in it and each thing that can happen to that packet.
fn for_each_packet(life: impl Fn(&mut Network) -> Outcome) {
    for copies in [0, 2] {
        for victim in 0.. {
            let mut net = usual().second_server_address(true).build();
            // How many packets have passed, and the one that was hit.
            let seen = Rc::new(RefCell::new((0, None)));
            for path in [A, B] {
                let seen = seen.clone();
                net.set_middlebox(path, move |segment: Segment, wire: &mut Wire| {
                    let (count, hit) = &mut *seen.borrow_mut();
                    let is_victim = *count == victim;
                    *count += 1;
                    for _ in 0..if is_victim { copies } else { 1 } {
                        wire.forward(segment.clone());
                    }
                    if is_victim {
                        *hit = Some(format!("{copies} copies of packet {victim}: {segment}"));
                    }
                });
            }
            let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| life(&mut net)));
            let hit = seen.borrow_mut().1.take();
            assert!(matches!(result, Ok(Ok(()))), "with {hit:?}: {result:?}");
            if hit.is_none() {
                assert!(victim > 10);
                break;
            }
        }
    }
}

/// The connection must recover all the way: no fallback, and a subflow on each link.
fn open(net: &mut Network, first: Side) -> Result<(Socket, Socket), SimError> {
    let (client, server) = net.connect()?;
    assert!(net.transfer(client.at(first), 100)? < secs(2));
    exchange(net, client)?;
    net.run_until(secs(5), |net| {
        paths_in_use(net, server) == [true, true] && net.is_joined(client)
    })?;
    assert!(is_multipath(net, client) && is_multipath(net, server));
    Ok((client, server))
}

fn paths_in_use(net: &mut Network, server: Socket) -> [bool; 2] {
    let subflows = net.stats(server).unwrap().subflows;
    [A, B].map(|path| {
        subflows
            .iter()
            .any(|subflow| net.path_of(subflow.remote.ip()) == Some(path))
    })
}

#[test]
fn handshakes_and_closing_recover() {
    for first in Side::BOTH {
        for_each_packet(|net| {
            let (client, _) = open(net, first)?;
            let closer = client.at(first);
            net.finish(closer);
            net.run_until(secs(2), |net| net.status(closer.peer()).ended)?;
            net.finish(closer.peer());
            net.run_until(secs(2), |net| net.status(closer).ended)?;
            close_cleanly(net, client)
        });
    }
}

#[test]
fn address_and_priority_signals_recover() {
    for_each_packet(|net| {
        let (client, server) = open(net, Side::Client)?;
        let first_address = net.server_address();
        net.run_until(secs(10), |net| {
            net.stats(client)
                .unwrap()
                .subflows
                .iter()
                .any(|subflow| subflow.remote != first_address)
        })?;
        net.run_for(secs(3))?;
        net.set_backup(B, true);
        net.run_until(secs(5), |net| {
            let subflows = net.stats(server).unwrap().subflows;
            subflows
                .iter()
                .all(|subflow| subflow.backup == (net.path_of(subflow.remote.ip()) == Some(B)))
        })?;
        net.set_interface_up(B, false);
        net.run_until(secs(5), |net| paths_in_use(net, server) == [true, false])?;
        exchange(net, client)?;
        close_cleanly(net, client)
    });
}

#[test]
fn fast_close_gets_through() {
    for side in Side::BOTH {
        for_each_packet(|net| {
            let (client, server) = open(net, Side::Client)?;
            let aborter = client.at(side);
            net.stream(aborter).unwrap().abort();
            net.run_until(secs(2), |net| net.status(aborter.peer()).closed)?;
            assert_eq!(net.status(aborter.peer()).error, Some(StreamError::Reset));
            net.close(client);
            net.close(server);
            wait_until_empty(net)
        });
    }
}
