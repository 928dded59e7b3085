//! Voice calls and queries.

use super::*;
use crate::support::flows::Echo;

#[test]
fn a_call_notices_no_fault_of_one_link() -> Outcome {
    let faults: [fn(&mut Network, usize); 6] = [
        Network::cut,
        Network::change_address,
        Network::forget_nat_flows,
        |net, path| net.cut_towards(path, Side::Client),
        |net, path| net.set_interface_up(path, false),
        |net, path| net.block_udp(path, true),
    ];
    for (fault, path) in faults.into_iter().flat_map(|f| [(f, A), (f, B)]) {
        let mut net = tunnel(home())?;
        net.after(secs(2), move |net| fault(net, path));
        let call = measure(&mut net, Echo::call(), 6)?;
        assert!(call.lost == 0.0 && call.longest_gap < ms(80), "{call:?}");
    }
    Ok(())
}

#[test]
fn a_call_over_two_lossy_links_loses_next_to_nothing() -> Outcome {
    let mut net = tunnel(home().into_iter().map(|path| lossy(path, 0.03)).collect())?;
    let call = measure(&mut net, Echo::call(), 120)?;
    assert!(call.lost < 0.5 && call.p99 < ms(60), "{call:?}");
    Ok(())
}

#[test]
fn a_call_on_one_lossy_link_is_repaired() -> Outcome {
    let mut net = tunnel(vec![lossy(link(20.0, 5.0, 30, 100), 0.03)])?;
    let call = measure(&mut net, Echo::call(), 60)?;
    assert!(call.lost < 1.0 && call.p99 < ms(120), "{call:?}");
    Ok(())
}

#[test]
fn a_call_does_not_wait_behind_downloads_and_uploads() -> Outcome {
    let cable_and_dsl = vec![link(100.0, 10.0, 25, 400), link(12.0, 2.0, 35, 800)];
    for (paths, capacity, rtt) in [(home(), 70.0, 20), (cable_and_dsl, 112.0, 25)] {
        let mut net = tunnel(paths)?;
        let downloads = transfers(&mut net, Side::Server, 8)?;
        transfers(&mut net, Side::Client, 4)?;
        net.run_for(secs(2))?;
        let before = read_by(&net, &downloads);
        let call = measure(&mut net, Echo::call(), 6)?;
        let rate = mbit(read_by(&net, &downloads) - before, 8);
        println!("{rate:.1} of {capacity} Mbit/s");
        assert!(call.lost < 0.3 && call.p99 < ms(rtt + 25), "{call:?}");
        assert!(rate > 0.8 * capacity, "{rate}");
    }
    Ok(())
}

#[test]
fn a_call_costs_the_downloads_little_on_uneven_links() -> Outcome {
    let jittery = link(40.0, 10.0, 20, 200).links(|link| link.jitter(ms(8)));
    let granted = link(40.0, 10.0, 40, 300).links(|link| link.grants(ms(8)));
    for path in [jittery, granted] {
        let mut rates = Vec::new();
        for calls in [0, 1] {
            let mut net = tunnel(vec![path.clone()])?;
            let downloads = transfers(&mut net, Side::Server, 2)?;
            flows::run(&mut net, &mut [&mut Echo::call() as _][..calls], secs(8))?;
            rates.push(mbit(read_by(&net, &downloads), 8));
        }
        println!("{rates:.1?}");
        assert!(rates[1] > 0.85 * rates[0], "{rates:?}");
    }
    Ok(())
}

#[test]
fn jitter_does_not_hold_down_a_download_that_starts_during_a_call() -> Outcome {
    let mut shares = Vec::new();
    for (down, rtt, jitter) in [(50.0, 60, 4), (70.0, 90, 5), (90.0, 120, 7), (120.0, 40, 3)] {
        let path = link(down, 20.0, rtt, 150).links(|link| link.jitter(ms(jitter)));
        let (mut net, mut call) = (tunnel(vec![path])?, Echo::call());
        flows::run(&mut net, &mut [&mut call], secs(1))?;
        let download = transfers(&mut net, Side::Server, 1)?;
        flows::run(&mut net, &mut [&mut call], secs(5))?;
        let before = read_by(&net, &download);
        flows::run(&mut net, &mut [&mut call], secs(4))?;
        shares.push(mbit(read_by(&net, &download) - before, 4) / down);
    }
    assert!(shares.iter().all(|&share| share > 0.8), "{shares:.2?}");
    Ok(())
}

#[test]
fn a_flood_of_new_flows_leaves_a_call_and_an_upload_their_share() -> Outcome {
    let mut net = tunnel(home())?;
    let upload = transfers(&mut net, Side::Client, 1)?;
    for tick in 0..4000 {
        net.after(secs(1) + ms(tick), move |net| {
            for flow in 0..10 {
                let flow = 1 + 10 * tick as u32 + flow;
                net.send_datagram(Side::Client, flow, vec![0; 500].into());
            }
        });
    }
    let mut echo = Echo::call();
    flows::run(&mut net, &mut [&mut echo], secs(2))?;
    let before = read_by(&net, &upload);
    flows::run(&mut net, &mut [&mut echo], secs(3))?;
    let (call, stats) = (
        echo.quality(secs(5), net.now()),
        net.datagram_stats(Side::Client),
    );
    let rate = mbit(read_by(&net, &upload) - before, 3);
    assert!(call.lost == 0.0 && call.p99 < ms(60), "{call:?}");
    assert!(rate > 5.0, "{rate}");
    assert!(stats.flows <= 8192 && stats.dropped > 10_000, "{stats:?}");
    Ok(())
}

#[test]
fn copies_keep_to_an_explicit_budget_and_a_cut_is_then_repaired() -> Outcome {
    for (share, copies) in [(0.0, 0..1), (0.1, 10..31)] {
        let mut net = tunnel_with(home(), Some(share))?;
        net.after(secs(3), |net| net.cut(A));
        let call = measure(&mut net, Echo::call(), 6)?;
        assert!(copies.contains(&net.datagram_stats(Side::Client).copies));
        assert!(call.lost == 0.0 && call.longest_gap < ms(150), "{call:?}");
    }
    Ok(())
}

#[test]
fn a_backup_carries_nothing_until_it_is_needed() -> Outcome {
    let mut paths = home();
    paths[B] = paths[B].clone().backup(true);
    let mut net = tunnel(paths)?;
    let on_backup = |net: &Network| Side::BOTH.map(|s| net.datagram_stats(s).paths[B].packets_sent);
    measure(&mut net, Echo::video(), 1)?;
    measure(&mut net, Echo::call(), 2)?;
    assert_eq!(on_backup(&net), [0, 0]);

    net.after(secs(1), |net| net.cut(A));
    net.after(secs(3), |net| net.mend(A));
    let call = measure(&mut net, Echo::call(), 6)?;
    assert!(call.lost < 5.0 && call.longest_gap < ms(400), "{call:?}");
    let before = on_backup(&net);
    measure(&mut net, Echo::call(), 2)?;
    assert_eq!(on_backup(&net), before);
    Ok(())
}

#[test]
fn a_lone_query_is_answered_although_the_first_link_died_while_all_was_idle() -> Outcome {
    for duplicates in [None, Some(0.0)] {
        let mut net = tunnel_with(home(), duplicates)?;
        net.run_for(secs(600))?;
        net.cut(A);
        let query = measure(&mut net, Echo::new(40, 1), 0)?;
        assert!(query.lost == 0.0 && query.p99 < ms(200), "{query:?}");
    }
    Ok(())
}

#[test]
fn a_lone_query_waits_for_the_backup_to_take_over() -> Outcome {
    let mut net = tunnel(vec![
        link(30.0, 6.0, 100, 200),
        link(40.0, 10.0, 50, 500).nat(secs(60)).backup(true),
    ])?;
    net.run_for(secs(600))?;
    net.cut(A);
    let query = measure(&mut net, Echo::new(40, 1), 0)?;
    assert!(query.lost == 0.0 && query.p99 < secs(1), "{query:?}");
    Ok(())
}
