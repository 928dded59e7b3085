//! Links that are silent, strip options, reset SYNs or draw ICMP errors while connections open.

use std::{cell::RefCell, rc::Rc, time::Duration};

use mpstack_core::{Health, StreamError};
use mpstack_sim::{MptcpOption, Network, Path, Segment, Side, SimError, Socket, Wire};

use crate::support::*;

fn three_links() -> [Path; 3] {
    [20, 40, 30].map(|rtt| Path::new(20.0, ms(rtt)).nat(secs(60)))
}

/// Runs until the connection is open or has failed, and returns how long that took.
fn open(net: &mut Network) -> Result<(Socket, Duration), SimError> {
    let (started, (client, _)) = (net.now(), net.connect()?);
    net.run_until(secs(40), |net| {
        net.status(client).connected || net.status(client).closed
    })?;
    Ok((client, net.now() - started))
}

#[test]
fn connections_opened_while_every_link_is_silent_still_bond() -> Outcome {
    for has_met_the_server in [false, true] {
        let mut net = usual().build();
        if has_met_the_server {
            net.establish()?;
        }
        net.cut(A);
        net.cut(B);
        let mut clients = Vec::new();
        for _ in 0..18 {
            clients.push(net.connect()?.0);
            net.run_for(ms(500))?;
        }
        net.mend(A);
        net.mend(B);
        net.run_for(secs(3))?;
        for client in clients {
            assert!(is_multipath(&mut net, client));
            assert_eq!(active_subflows(&mut net, client), 2);
        }
    }
    Ok(())
}

#[test]
fn every_syn_keeps_its_option_on_a_path_that_has_passed_it() -> Outcome {
    let mut net = usual().build();
    net.establish()?;
    let syns = [A, B].map(|path| swallow_syns(&mut net, path));
    net.connect()?;
    net.run_for(secs(20))?;
    for syns in syns.map(|syns| syns.take()) {
        assert!(syns.len() > 5);
        assert!(
            syns.iter()
                .all(|syn| syn.mptcp(MptcpOption::Capable).is_some())
        );
    }
    Ok(())
}

#[test]
fn heavy_loss_is_no_reason_to_fall_back() -> Outcome {
    for seed in 0..40 {
        let mut net = usual().seed(seed).build();
        for path in [A, B] {
            net.change_links(path, |link| link.loss(0.6));
        }
        let (client, _) = open(&mut net)?;
        assert!(!net.status(client).fell_back, "seed {seed}");
    }
    Ok(())
}

#[test]
fn clean_links_add_up_beside_a_first_one_that_strips() -> Outcome {
    let mut net = Network::builder().paths(three_links()).build();
    net.set_middlebox(A, boxes::strip(|_, _| true));
    let (client, took) = open(&mut net)?;
    assert!(took < ms(100), "{took:?}");
    net.send(client.peer(), ENDLESS);
    net.run_for(secs(1))?;
    assert!(mbit_over(&mut net, client, secs(2))? > 34.0);
    assert_eq!(health(&mut net, A), Health::StripsMptcp);
    Ok(())
}

#[test]
fn stripping_towards_one_destination_is_not_held_against_the_link() -> Outcome {
    let [a, _] = usual_paths();
    let mut net = Network::builder().path(a).build();
    let port = net.server_address().port();
    net.set_middlebox(
        A,
        boxes::strip(move |segment, _| {
            !segment.has(Segment::SYN)
                && [segment.source.port(), segment.destination.port()].contains(&port)
        }),
    );
    let (stripped, _) = net.connect()?;
    exchange(&mut net, stripped)?;
    assert_eq!(health(&mut net, A), Health::StripsMptcp);
    let (other, _) = net.connect_with(config(), config())?;
    exchange(&mut net, other)?;
    assert!(is_multipath(&mut net, other));
    assert_eq!(health(&mut net, A), Health::Up);
    Ok(())
}

#[test]
fn known_peer_waits_for_a_slow_clean_link_and_is_plain_only_if_all_strip() -> Outcome {
    for all_strip in [false, true] {
        let paths = [Path::new(20.0, ms(20)), Path::new(20.0, ms(700))];
        let mut net = (Network::builder().paths(paths))
            .config(config().peer_speaks_mptcp(true))
            .build();
        net.set_middlebox(A, boxes::strip(|_, _| true));
        net.set_middlebox(B, boxes::strip(move |_, _| all_strip));
        let (client, _) = open(&mut net)?;
        exchange(&mut net, client)?;
        assert_eq!(is_multipath(&mut net, client), !all_strip);
        assert!(!net.stream(client).unwrap().could_bond());
        assert_eq!(health(&mut net, A), Health::StripsMptcp);
    }
    Ok(())
}

#[test]
fn plain_connection_says_when_a_new_one_could_bond() -> Outcome {
    let mut net = usual().build();
    net.set_middlebox(A, boxes::strip(|_, _| true));
    net.cut(B);
    let (plain, took) = open(&mut net)?;
    assert!(took < ms(300) && !is_multipath(&mut net, plain));
    assert!(!net.stream(plain).unwrap().could_bond());
    net.mend(B);
    net.run_for(secs(15))?;
    assert!(net.stream(plain).unwrap().could_bond());
    let (next, _) = open(&mut net)?;
    assert!(is_multipath(&mut net, next));
    Ok(())
}

#[test]
fn stripping_link_does_not_push_a_connection_onto_a_backup() -> Outcome {
    let [a, b] = usual_paths();
    let mut net = Network::builder().paths([a, b.backup(true)]).build();
    net.set_middlebox(A, boxes::strip(|_, _| true));
    let (client, _) = open(&mut net)?;
    exchange(&mut net, client)?;
    assert_eq!(net.traffic(B, Side::Server).packets_sent, 0);
    Ok(())
}

#[test]
fn link_that_resets_syns_is_passed_over_and_named() -> Outcome {
    let mut net = usual().build();
    net.set_middlebox(A, boxes::reset_syns());
    let (client, took) = open(&mut net)?;
    assert!(took < ms(90), "{took:?}");
    exchange(&mut net, client)?;
    assert_eq!(health(&mut net, A), Health::Refused);

    // Its resets end neither this connection nor a new one while the good link is away.
    net.set_interface_up(B, false);
    net.run_for(secs(3))?;
    net.set_interface_up(B, true);
    exchange(&mut net, client)?;
    net.cut(B);
    net.after(secs(3), |net| net.mend(B));
    let (next, _) = open(&mut net)?;
    exchange(&mut net, next)?;

    net.remove_middlebox(A);
    net.run_until(secs(60), |net| net.is_joined(client))?;
    assert_eq!(health(&mut net, A), Health::Up);
    Ok(())
}

#[test]
fn closed_port_is_refused_soon_and_blames_no_link() -> Outcome {
    for (b_is_cut, limit) in [(false, ms(90)), (true, ms(1600))] {
        let mut net = usual().build();
        let address = ([0, 0, 0, 0], net.server_address().port()).into();
        net.endpoint(Side::Server).unlisten(address);
        if b_is_cut {
            net.cut(B);
        }
        let (client, took) = open(&mut net)?;
        assert_eq!(net.status(client).error, Some(StreamError::Refused));
        assert!(took < limit, "{took:?}");
        assert_ne!(health(&mut net, A), Health::Refused);
    }
    Ok(())
}

type Syns = Rc<RefCell<Vec<Segment>>>;

fn swallow_syns(net: &mut Network, path: usize) -> Syns {
    let syns = Syns::default();
    let kept = syns.clone();
    net.set_middlebox(
        path,
        move |segment: Segment, wire: &mut Wire| match segment.has(Segment::SYN) {
            true => kept.borrow_mut().push(segment),
            false => wire.forward(segment),
        },
    );
    syns
}

/// Runs for `time`, and answers each of `syns` with an ICMP error.
fn reject(net: &mut Network, syns: &[Syns], kind: [u8; 2], time: Duration) -> Outcome {
    let end = net.now() + time;
    while net.now() < end {
        net.run_for(ms(10))?;
        for syn in syns.iter().flat_map(|syns| syns.take()) {
            net.inject(Side::Client, &icmp_error(kind, &syn));
        }
    }
    Ok(())
}

#[test]
fn icmp_error_for_a_syn_brings_the_next_link_and_names_this_one() -> Outcome {
    let mut net = usual().build();
    let syns = [swallow_syns(&mut net, A)];
    let (client, server) = net.connect()?;
    reject(&mut net, &syns, [3, 1], ms(90))?;
    assert!(net.status(client).connected);
    for _ in 0..20 {
        net.send(server, 100);
        reject(&mut net, &syns, [3, 1], secs(5))?;
    }
    assert_eq!(health(&mut net, A), Health::Unreachable);
    net.remove_middlebox(A);
    net.run_until(secs(3), |net| net.is_joined(client))?;
    assert_eq!(health(&mut net, A), Health::Up);
    Ok(())
}

#[test]
fn icmp_errors_on_every_link_give_the_true_error_at_once() -> Outcome {
    let cases = [
        (false, [3, 0], StreamError::NetworkUnreachable),
        (false, [3, 1], StreamError::HostUnreachable),
        (false, [3, 3], StreamError::Refused),
        (false, [3, 13], StreamError::HostUnreachable),
        (false, [11, 0], StreamError::HostUnreachable),
        (true, [1, 0], StreamError::NetworkUnreachable),
        (true, [1, 3], StreamError::HostUnreachable),
        (true, [1, 4], StreamError::Refused),
    ];
    for (ipv6, kind, error) in cases {
        let mut net = usual().ipv6(ipv6).build();
        let syns = [A, B].map(|path| swallow_syns(&mut net, path));
        let (client, _) = net.connect()?;
        reject(&mut net, &syns, kind, ms(30))?;
        assert_eq!(net.status(client).error, Some(error), "{kind:?}");
    }
    Ok(())
}

/// RFC 5927 4.1.
#[test]
fn icmp_error_that_quotes_another_sequence_number_is_ignored() -> Outcome {
    let [a, _] = usual_paths();
    let mut net = Network::builder().path(a).build();
    let syns = swallow_syns(&mut net, A);
    let (client, _) = net.connect()?;
    net.run_for(ms(10))?;
    let mut syn = syns.take().remove(0);
    syn.seq ^= 1;
    net.inject(Side::Client, &icmp_error([3, 1], &syn));
    net.remove_middlebox(A);
    exchange(&mut net, client).map(drop)
}

#[test]
fn third_link_takes_over_within_three_seconds_under_a_limit_of_two() -> Outcome {
    let limits = [[2, 2], [2, 8], [8, 2]];
    for ([at_client, at_server], sender, was_idle) in limits.into_iter().flat_map(|limits| {
        let cases = Side::BOTH.map(|side| (limits, side, false));
        cases.into_iter().chain([(limits, Side::Client, true)])
    }) {
        println!("limits {at_client} and {at_server}, the {sender:?} sends, idle: {was_idle}");
        let paths = [20, 40, 50].map(|rtt| Path::new(2.0, ms(rtt)).nat(secs(60)));
        let mut net = (Network::builder().paths(paths))
            .config_at(Side::Client, config().max_subflows(at_client))
            .config_at(Side::Server, config().max_subflows(at_server))
            .build();
        let (client, _) = net.connect()?;
        let sender = client.at(sender);
        net.send(sender, if was_idle { 100 } else { ENDLESS });
        net.run_for(secs(20))?;
        assert_eq!(health(&mut net, 2), Health::OverLimit);
        net.cut(A);
        net.cut(B);
        net.send(sender, MB);
        net.run_for(ms(100))?;
        let before = net.status(sender.peer()).received;
        net.run_until(ms(2900), |net| net.status(sender.peer()).received > before)?;
    }
    Ok(())
}

#[test]
fn backup_gives_its_place_back_under_a_limit_of_one() -> Outcome {
    let [a, b] = [Path::new(2.0, ms(20)), Path::new(2.0, ms(40)).backup(true)];
    let mut net = (Network::builder().paths([a, b]))
        .config(config().max_subflows(1))
        .build();
    let (client, _) = net.connect()?;
    net.send(client, ENDLESS);
    net.run_for(secs(1))?;
    net.cut(A);
    wait_until_used(&mut net, B, Side::Server, secs(3))?;
    net.mend(A);
    wait_until_used(&mut net, A, Side::Server, secs(5))
}
