//! What backup and metered links cost while they are not needed, and how soon they take over.

use std::{cell::Cell, rc::Rc, time::Duration};

use mpstack_core::{Group, LocalAddress, Reserve};
use mpstack_sim::{Network, Path, Side, SimError, Socket};

use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Cost {
    Backup,
    Metered,
    Overflow,
    Interactive,
}

/// The client's ends of one group's connections. B is the costly link.
fn group(cost: Cost, count: usize, paths: [Path; 2]) -> Result<(Network, Vec<Socket>), SimError> {
    let grouped = || config().group(Group::new());
    let mut net = (Network::builder().paths(paths))
        .config_at(Side::Client, grouped())
        .config_at(Side::Server, grouped())
        .build();
    let (now, address) = (net.instant(), LocalAddress::new(net.client_ip(B)));
    let address = (address.backup(cost == Cost::Backup))
        .metered(cost != Cost::Backup)
        .reserve(Reserve {
            overflow: cost == Cost::Overflow,
            interactive: cost == Cost::Interactive,
        });
    net.endpoint(Side::Client).add_address(now, address);
    let clients = (0..count).map(|_| Ok(net.establish()?.0));
    let clients = clients.collect::<Result<Vec<_>, SimError>>()?;
    let subflows = net.stats(clients[0]).unwrap().subflows;
    let metered = subflows.iter().filter(|subflow| subflow.metered);
    let ids: Vec<_> = metered
        .map(|it| (it.client_address_id, it.reserve))
        .collect();
    net.stream(clients[0].peer()).unwrap().set_reserves(&ids);
    Ok((net, clients))
}

/// What B carries both ways in ten minutes of `each_second`, as MB a day.
fn daily_cost(
    net: &mut Network,
    mut each_second: impl FnMut(&mut Network, usize),
) -> Result<f64, SimError> {
    net.run_for(secs(30))?;
    let bytes = Rc::new(Cell::new(0));
    let count = bytes.clone();
    net.on_delivery(move |delivery| {
        const ETHERNET_HEADER: usize = 14;
        if delivery.path == B {
            count.set(count.get() + ETHERNET_HEADER + delivery.packet.len());
        }
    });
    for second in 0..600 {
        each_second(net, second);
        net.run_for(secs(1))?;
    }
    Ok(bytes.get() as f64 * 144.0 / 1e6)
}

#[test]
fn an_idle_link_costs_under_2_mb_a_day_and_takes_over_within_a_second() -> Outcome {
    for (cost, count) in [1, 50]
        .map(|n| [(Cost::Backup, n), (Cost::Metered, n)])
        .concat()
    {
        // The oldest connection keeps its subflow on B. The youngest of many has closed it, so its
        // server has to wait until the client notices.
        for (index, from, limit) in [
            (0, Side::Client, secs(1)),
            (0, Side::Server, secs(1)),
            (count - 1, Side::Client, secs(1)),
            (count - 1, Side::Server, secs(2)),
        ] {
            let (mut net, clients) = group(cost, count, usual_paths())?;
            // Each has a heartbeat, both ways.
            let daily = daily_cost(&mut net, |net, second| {
                for side in Side::BOTH.into_iter().filter(|_| second % 50 < count) {
                    net.send(clients[second % 50].at(side), 40);
                }
            })?;
            net.cut(A);
            let took = net.transfer(clients[index].at(from), 1000)?;
            let case = format!("{cost:?}, {index} of {count}, from the {from:?}");
            println!("{case}: {daily:.2} MB a day, {took:.2?}");
            assert!(daily < 2.0 && took < limit, "{case}");
            for sender in clients.iter().flat_map(|&client| [client, client.peer()]) {
                let took = net.transfer(sender, 200)?;
                assert!(took < secs(1), "{case}: {sender:?} took {took:?}");
            }
        }
    }
    Ok(())
}

#[test]
fn a_backup_costs_under_2_mb_a_day_beside_busy_connections() -> Outcome {
    let (mut net, clients) = group(Cost::Backup, 20, usual_paths())?;
    let daily = daily_cost(&mut net, |net, _| {
        (clients[..3].iter()).for_each(|client| net.send(client.peer(), 10_000));
    })?;
    assert!(daily < 2.0, "{daily:.2}");
    Ok(())
}

#[test]
fn a_quiet_connection_stays_reachable_and_bonds_again_when_it_gets_busy() -> Outcome {
    let (mut net, clients) = group(Cost::Metered, 10, usual_paths())?;
    net.run_for(secs(200))?;
    for &client in &clients {
        assert!(net.transfer(client.peer(), 100)? < ms(20));
    }
    assert_eq!(active_subflows(&mut net, clients[9]), 1);
    net.send(clients[9].peer(), ENDLESS);
    wait_until_used(&mut net, B, Side::Client, Duration::from_millis(700))
}

#[test]
fn only_the_metered_link_is_spared_copies() -> Outcome {
    let lossy = [(20, 0.05), (30, 0.0)]
        .map(|(rtt, loss)| Path::new(20.0, ms(rtt)).links(|link| link.loss(loss)));
    for (from, is_told) in [
        (Side::Client, true),
        (Side::Server, true),
        (Side::Server, false),
    ] {
        let (mut net, clients) = group(Cost::Metered, 2, lossy.clone())?;
        if !is_told {
            net.stream(clients[0].peer()).unwrap().set_metered(&[]);
        }
        let sender = clients[1].at(from);
        for _ in 0..200 {
            net.transfer(sender, 500)?;
            net.run_for(ms(200))?;
        }
        // What A has timed out on moves to B all the same.
        let on_b = carried(&net, B, from.other());
        assert_eq!(on_b < 10_000, is_told, "{from:?}: {on_b}");
        assert!(net.stats(sender).unwrap().duplicate_bytes > 50_000);
    }
    Ok(())
}

/// The share of what arrives `during` a run that comes over B, and B's Mbit/s.
fn use_of_b(
    net: &mut Network,
    during: impl FnOnce(&mut Network) -> Outcome,
) -> Result<(f64, f64), SimError> {
    let bytes = Rc::new([Cell::new(0.0), Cell::new(0.0)]);
    let (count, began) = (bytes.clone(), net.now());
    net.on_delivery(move |delivery| {
        count[delivery.path].update(|sum| sum + delivery.packet.len() as f64)
    });
    during(net)?;
    let (a, b) = (bytes[A].get(), bytes[B].get());
    Ok((b / (a + b), b * 8e-6 / (net.now() - began).as_secs_f64()))
}

#[test]
fn an_overflow_link_waits_until_the_other_is_full_or_fails() -> Outcome {
    for (near, far) in [(30, 15), (20, 80)] {
        let paths = [Path::new(20.0, ms(near)), Path::new(30.0, ms(far))];
        let (mut net, clients) = group(Cost::Overflow, 1, paths)?;
        let writer = clients[0].peer();
        for pause in [20, 2000, 4000] {
            let (share, _) = use_of_b(&mut net, |net| {
                (0..8000 / pause).try_for_each(|_| {
                    net.send(writer, 625 * pause);
                    net.run_for(ms(pause))
                })
            })?;
            assert!(share < 0.01, "5 Mbit/s in pieces of {pause} ms: {share}");
        }
        net.send(writer, ENDLESS);
        net.run_for(secs(2))?;
        let (_, mbit) = use_of_b(&mut net, |net| net.run_for(secs(1)))?;
        assert!(mbit > 0.85 * 30.0, "{mbit}");
    }
    let (mut net, clients) = group(
        Cost::Overflow,
        1,
        [Path::new(20.0, ms(20)), Path::new(30.0, ms(40))],
    )?;
    net.cut(A);
    assert!(exchange(&mut net, clients[0])? < secs(1));
    Ok(())
}

#[test]
fn an_interactive_link_carries_first_parts_and_bulk_only_when_alone() -> Outcome {
    let paths = [Path::new(4.0, ms(30)), Path::new(30.0, ms(40))];
    let (mut net, clients) = group(Cost::Interactive, 2, paths)?;
    let [download, page] = [clients[0], clients[1]];
    net.send(download.peer(), ENDLESS);
    net.run_for(secs(3))?;
    let (share, _) = use_of_b(&mut net, |net| net.run_for(secs(5)))?;
    assert!(share < 0.01, "{share}");

    net.send(page.peer(), 800_000);
    net.run_for(ms(600))?;
    assert_eq!(net.status(page).received, 800_000);

    net.cut(A);
    net.run_for(secs(2))?;
    let (_, mbit) = use_of_b(&mut net, |net| net.run_for(secs(1)))?;
    assert!(mbit > 25.0, "{mbit}");
    Ok(())
}
