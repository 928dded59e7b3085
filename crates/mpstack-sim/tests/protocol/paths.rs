//! Path management: joins, announced and removed addresses, and priorities.

use mpstack_core::EndpointConfig;
use mpstack_sim::{MptcpOption, Segment, Side, Wire};

use crate::support::*;

#[test]
fn interface_that_comes_up_later_is_joined() -> Outcome {
    let mut net = usual().build();
    net.set_interface_up(B, false);
    let (_, server) = net.establish()?;
    net.send(server, ENDLESS);
    net.run_for(secs(1))?;
    assert_eq!(carried(&net, B, Side::Client), 0);
    net.set_interface_up(B, true);
    wait_until_used(&mut net, B, Side::Client, secs(1))
}

#[test]
fn removed_address_is_announced_and_its_subflow_goes_at_both_ends() -> Outcome {
    for path in [A, B] {
        let mut net = usual().build();
        let (client, server) = net.establish()?;
        let capture = Capture::start(&mut net);
        net.send(server, 8 * MB);
        net.run_for(ms(400))?;
        net.set_interface_up(path, false);
        net.run_until(secs(2), |net| {
            net.stats(server).unwrap().subflows.len() == 1
        })?;
        assert!(
            !capture
                .options(Side::Server, MptcpOption::RemoveAddr)
                .is_empty()
        );
        assert_eq!(net.stats(client).unwrap().subflows.len(), 1);
        close_cleanly(&mut net, client)?;
    }
    Ok(())
}

#[test]
fn announced_address_is_echoed_and_joined() -> Outcome {
    let mut net = usual().second_server_address(true).build();
    let capture = Capture::start(&mut net);
    let (client, _) = net.establish()?;
    exchange(&mut net, client)?;
    net.run_for(secs(10))?;

    let is_echo = |option: &Vec<u8>| option[2] & 1 == 1;
    let announcements = capture.options(Side::Client, MptcpOption::AddAddr);
    assert!(
        announcements.len() == 1 && !is_echo(&announcements[0]),
        "{announcements:?}"
    );
    assert!(
        capture
            .options(Side::Server, MptcpOption::AddAddr)
            .iter()
            .any(is_echo)
    );
    let subflows = net.stats(client).unwrap().subflows;
    assert!(
        subflows
            .iter()
            .any(|subflow| subflow.remote != net.server_address())
    );
    transfer_both_ways(&mut net, client, MB)?;
    close_cleanly(&mut net, client)
}

#[test]
fn server_that_denies_initial_joins_gets_them_at_its_announced_address_only() -> Outcome {
    let server = EndpointConfig::default().deny_initial_joins(true);
    let mut net = usual()
        .second_server_address(true)
        .endpoint(Side::Server, server)
        .build();
    let capture = Capture::start(&mut net);
    let (client, _) = net.connect()?;
    exchange(&mut net, client)?;
    net.run_for(secs(1))?;
    let mut joins = capture.to(Side::Server, None);
    joins.retain(|segment| segment.mptcp(MptcpOption::Join).is_some());
    assert!(
        !joins.is_empty()
            && joins
                .iter()
                .all(|join| join.destination != net.server_address())
    );
    Ok(())
}

/// Damages the last byte of every option of this subtype that has this length.
fn damage(subtype: MptcpOption, length: usize) -> impl FnMut(Segment, &mut Wire) {
    move |mut segment, wire| {
        if let Some(option) = segment
            .mptcp_mut(subtype)
            .filter(|option| option.len() == length)
        {
            option[length - 1] ^= 1;
        }
        wire.forward(segment);
    }
}

#[test]
fn join_with_a_wrong_hmac_never_carries_data() -> Outcome {
    // The SYN, SYN/ACK and third ACK end in a nonce, a nonce and an HMAC: each spoils a proof.
    for length in [12, 16, 24] {
        let mut net = usual().build();
        net.set_middlebox(B, damage(MptcpOption::Join, length));
        let (client, _) = net.connect()?;
        transfer_both_ways(&mut net, client, 3 * MB)?;
        assert_eq!(Side::BOTH.map(|side| carried(&net, B, side)), [0, 0]);
        let failures = Side::BOTH.map(|side| net.endpoint(side).counters().hmac_failures);
        assert_ne!(failures, [0, 0]);
        close_cleanly(&mut net, client)?;
    }
    Ok(())
}

#[test]
fn announcement_with_a_wrong_hmac_is_ignored() -> Outcome {
    let mut net = usual().second_server_address(true).build();
    for path in [A, B] {
        net.set_middlebox(path, damage(MptcpOption::AddAddr, 16));
    }
    let (client, _) = net.establish()?;
    exchange(&mut net, client)?;
    net.run_for(secs(5))?;
    assert!(net.endpoint(Side::Client).counters().hmac_failures > 0);
    let subflows = net.stats(client).unwrap().subflows;
    assert!(
        subflows
            .iter()
            .all(|subflow| subflow.remote == net.server_address())
    );
    Ok(())
}

#[test]
fn priority_change_moves_the_peers_data() -> Outcome {
    let mut net = usual().build();
    let (_, server) = net.establish()?;
    net.send(server, ENDLESS);
    net.run_for(ms(500))?;
    for path in [A, B] {
        net.set_backup(path, true);
        net.run_for(ms(500))?;
        let before = carried(&net, path, Side::Client);
        net.run_for(ms(500))?;
        assert_eq!(carried(&net, path, Side::Client), before);
        net.set_backup(path, false);
        wait_until_used(&mut net, path, Side::Client, secs(1))?;
    }
    Ok(())
}

#[test]
fn subflow_limit_holds_at_either_end() -> Outcome {
    for side in Side::BOTH {
        let mut net = usual().config_at(side, config().max_subflows(1)).build();
        let (client, server) = net.connect()?;
        net.transfer(server, 3 * MB)?;
        assert_eq!(
            (
                active_subflows(&mut net, client),
                carried(&net, B, Side::Client)
            ),
            (1, 0)
        );
        close_cleanly(&mut net, client)?;
    }
    Ok(())
}
