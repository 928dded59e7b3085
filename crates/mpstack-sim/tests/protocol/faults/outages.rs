//! Links that go silent, and hosts that die.

use std::collections::HashSet;

use mpstack_core::{Health, StreamError};
use mpstack_sim::{Middlebox, MptcpOption, Network, Segment, Side, Wire};

use crate::support::boxes::{drop_if, reset_syns};
use crate::support::*;

#[test]
fn new_connections_open_through_b_while_a_is_a_black_hole() -> Outcome {
    let mut net = usual().build();
    net.cut(A);
    for _ in 0..3 {
        let (client, server) = net.connect()?;
        net.run_until(ms(500), |net| {
            net.status(client).connected && net.status(server).connected
        })?;
        exchange(&mut net, client)?;
        assert!(is_multipath(&mut net, client));
    }
    let now = net.instant();
    assert_eq!(
        net.endpoint(Side::Client).address_stats(now)[A].health,
        Health::Silent
    );
    Ok(())
}

#[test]
fn download_survives_a_black_hole_on_either_link() -> Outcome {
    for path in [A, B] {
        let mut net = usual().build();
        let (client, server) = net.establish()?;
        net.send(server, 20 * MB);
        net.run_for(secs(1))?;
        net.cut(path);
        let gap = longest_gap(&mut net, client, secs(1))?;
        assert!(gap < ms(200), "stalled for {gap:?}");
        close_cleanly(&mut net, client)?;
    }
    Ok(())
}

#[test]
fn silent_link_is_used_again_within_five_seconds_of_its_return() -> Outcome {
    for (silence, sender) in [10, 13, 1200, 1203]
        .into_iter()
        .flat_map(|s| Side::BOTH.map(|side| (s, side)))
    {
        let mut net = usual().build();
        let (client, _) = net.establish()?;
        let sender = client.at(sender);
        net.transfer(sender, MB)?;
        net.cut(B);
        let returns_at = net.now() + secs(silence);
        net.transfer(sender, 2 * MB)?;
        while net.now() + secs(2) < returns_at {
            exchange(&mut net, client)?;
            net.run_for(secs(1))?;
        }
        net.send(sender, ENDLESS);
        net.run_for(returns_at.saturating_sub(net.now()))?;
        net.mend(B);
        wait_until_used(&mut net, B, sender.side().other(), secs(5))?;
    }
    Ok(())
}

#[test]
fn streams_resume_after_all_links_were_gone_for_30_seconds() -> Outcome {
    for is_told in [false, true] {
        let mut net = usual().build();
        let (client, server) = net.establish()?;
        net.send(server, 8 * MB);
        net.send(client, 8 * MB);
        net.run_for(ms(300))?;
        let set_up = |net: &mut Network, up| {
            for path in [A, B] {
                match (is_told, up) {
                    (true, _) => net.set_interface_up(path, up),
                    (false, false) => net.cut(path),
                    (false, true) => net.mend(path),
                }
            }
        };
        set_up(&mut net, false);
        net.run_for(secs(30))?;
        set_up(&mut net, true);
        let before = [client, server].map(|end| (end, net.status(end).received));
        net.run_until(secs(5), |net| {
            before
                .iter()
                .all(|&(end, had)| net.status(end).received > had + 100_000)
        })?;
        close_cleanly(&mut net, client)?;
    }
    Ok(())
}

#[test]
fn streams_resume_when_a_goes_before_b_appears() -> Outcome {
    let mut net = usual().build();
    net.set_interface_up(B, false);
    let (client, server) = net.establish()?;
    net.send(server, 5 * MB);
    net.run_for(ms(300))?;
    net.set_interface_up(A, false);
    net.run_for(secs(20))?;
    net.set_interface_up(B, true);
    wait_until_used(&mut net, B, Side::Client, secs(2))?;
    close_cleanly(&mut net, client)
}

#[test]
fn past_the_timeout_streams_end_in_an_error() -> Outcome {
    for is_busy in [true, false] {
        let mut net = usual().config(config().timeout(secs(40))).build();
        let (client, server) = net.establish()?;
        net.send(server, if is_busy { ENDLESS } else { 1000 });
        net.run_for(ms(300))?;
        net.cut(A);
        net.cut(B);
        net.run_for(secs(39))?;
        net.failed(client)?;
        // An end with nothing to send finds out through its keepalives.
        net.run_until(secs(if is_busy { 5 } else { 200 }), |net| {
            net.status(server).closed
        })?;
        net.run_until(secs(200), |net| net.status(client).closed)?;
        for end in [client, server] {
            assert_eq!(
                (net.status(end).error, net.status(end).ended),
                (Some(StreamError::TimedOut), false)
            );
        }
    }
    Ok(())
}

#[test]
fn backup_carries_payload_only_while_the_other_link_is_down() -> Outcome {
    for sender in Side::BOTH {
        let [a, b] = usual_paths();
        let mut net = Network::builder()
            .paths([a.links(|link| link.rate(10.0)), b.backup(true)])
            .build();
        let (client, _) = net.establish()?;
        let on_backup = |net: &Network| net.traffic(B, sender.other()).payload_sent;
        net.send(client.at(sender), ENDLESS);
        net.run_for(secs(5))?;
        assert_eq!(on_backup(&net), 0);

        net.cut(A);
        wait_until_used(&mut net, B, sender.other(), secs(1))?;
        net.run_for(secs(4))?;
        net.mend(A);
        net.run_for(secs(5))?;
        let before = on_backup(&net);
        net.run_for(secs(5))?;
        assert_eq!(on_backup(&net), before);
        wait_until_used(&mut net, A, sender.other(), ms(500))?;
    }
    Ok(())
}

/// The old subflows draw no resets: a rebooted firewall drops their packets, or their link is down.
#[test]
fn refused_joins_tell_of_a_restart_that_silent_subflows_hide() -> Outcome {
    let new_firewall = || {
        let mut known = HashSet::new();
        drop_if(move |segment, towards| {
            if segment.has(Segment::SYN) {
                known.insert(segment.source);
            }
            towards == Side::Server && !known.contains(&segment.source)
        })
    };
    for cut in [None, Some(A), Some(B)] {
        for sender in Side::BOTH {
            let mut net = usual().build();
            let (client, _) = net.establish()?;
            net.send(client.at(sender), ENDLESS);
            net.run_for(secs(2))?;
            net.restart(Side::Server);
            for path in [A, B] {
                net.set_middlebox(path, new_firewall());
            }
            cut.into_iter().for_each(|path| net.cut(path));
            net.run_until(secs(10), |net| net.status(client).closed)?;
            assert_eq!(net.status(client).error, Some(StreamError::Reset));
        }
    }
    Ok(())
}

/// A captive portal resets whatever it sees, which says nothing of the server.
#[test]
fn a_link_that_resets_joins_does_not_end_a_connection_whose_other_link_is_out() -> Outcome {
    let mut net = usual().build();
    let (client, server) = net.establish()?;
    net.send(server, ENDLESS);
    net.run_for(secs(2))?;
    net.cut(B);
    net.set_middlebox(A, |segment: Segment, wire: &mut Wire| {
        if segment.has(Segment::SYN) && segment.mptcp(MptcpOption::Join).is_some() {
            reset_syns().handle(segment, wire);
        }
    });
    net.run_for(secs(30))?;
    net.mend(B);
    wait_until_used(&mut net, B, Side::Client, secs(5))?;
    assert_eq!(net.status(client).error, None);
    Ok(())
}

#[test]
fn after_a_restart_old_flows_fail_promptly_and_new_ones_work() -> Outcome {
    for (side, is_busy) in Side::BOTH
        .into_iter()
        .flat_map(|side| [(side, true), (side, false)])
    {
        let mut net = usual().build();
        let (client, _) = net.establish()?;
        let survivor = client.at(side.other());
        net.send(survivor, if is_busy { ENDLESS } else { 1000 });
        net.run_for(ms(500))?;
        net.restart(side);
        net.send(survivor, 1);
        net.run_until(secs(if side == Side::Server { 2 } else { 10 }), |net| {
            net.status(survivor).closed
        })?;
        assert_eq!(
            (net.status(survivor).error, net.status(survivor).ended),
            (Some(StreamError::Reset), false)
        );

        let (client, _) = net.establish()?;
        exchange(&mut net, client)?;
    }
    Ok(())
}
