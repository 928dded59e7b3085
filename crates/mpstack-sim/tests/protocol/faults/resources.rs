//! Memory and connections stay bounded, and return to where they began.

use allocation_counter::measure;
use mpstack_core::{EndpointConfig, OpenError};
use mpstack_sim::{Network, Path, Side, SimError};

use crate::support::*;

/// How many more bytes are allocated after `work` than before, and at most in between.
pub fn growth(work: impl FnOnce() -> Outcome) -> (i64, u64) {
    let info = measure(|| work().unwrap());
    println!(
        "{} bytes stayed, of at most {}",
        info.bytes_current, info.bytes_max
    );
    (info.bytes_current, info.bytes_max)
}

#[test]
fn link_that_flaps_a_thousand_times_leaks_nothing() -> Outcome {
    let mut net = usual().build();
    let (client, server) = net.establish()?;
    let flap = |net: &mut Network, times: u64| {
        for round in 0..times {
            net.set_interface_up(B, false);
            if round % 2 == 0 {
                net.change_address(B);
            }
            net.send(server, 20_000);
            net.run_for(ms(round % 7 * 30))?;
            net.set_interface_up(B, true);
            // Some flaps come in the middle of the join.
            net.run_for(ms(round % 5 * 60))?;
        }
        net.run_for(secs(200))
    };
    // A fast transfer fills the pool of pages, which is no leak.
    net.transfer(server, 3 * MB)?;
    flap(&mut net, 100)?;
    let grown = growth(|| flap(&mut net, 1000)).0;
    assert!(grown < 20_000, "{grown} bytes");

    assert_eq!(
        [client, server].map(|end| net.stats(end).unwrap().subflows.len()),
        [2, 2]
    );
    let now = net.instant();
    assert_eq!(net.endpoint(Side::Client).address_stats(now).len(), 2);
    net.send(server, 5 * MB);
    wait_until_used(&mut net, B, Side::Client, secs(2))?;
    close_cleanly(&mut net, client)
}

#[test]
fn stopped_reader_bounds_memory_and_resumes_even_if_the_window_update_is_lost() -> Outcome {
    for (multipath, lose_update) in [(true, false), (true, true), (false, true)] {
        let mut net = usual().config(config().multipath(multipath)).build();
        let (client, server) = net.establish()?;
        net.transfer(server, 3 * MB)?;
        net.pause_reading(client, true);
        net.send(server, ENDLESS);
        // Far longer than the timeout: a peer that answers is alive (RFC 9293 3.8.6.1).
        assert!(growth(|| net.run_for(secs(600))).1 < 16 * MB);
        assert!(net.status(server).written < 32 * MB);

        if lose_update {
            [A, B]
                .into_iter()
                .for_each(|path| net.cut_towards(path, Side::Server));
        }
        let written = net.status(server).written;
        net.pause_reading(client, false);
        net.run_for(ms(200))?;
        [A, B].into_iter().for_each(|path| net.mend(path));
        net.run_until(secs(if lose_update { 10 } else { 2 }), |net| {
            net.status(client).received > written
        })?;
    }
    Ok(())
}

/// Batches of short connections. In each, a tenth are dropped at some stage without finishing.
fn churn(net: &mut Network, batches: u32) -> Outcome {
    for _ in 0..batches {
        let pairs = (0..200)
            .map(|_| net.connect())
            .collect::<Result<Vec<_>, _>>()?;
        for (index, &(client, server)) in pairs.iter().enumerate() {
            net.send(client, 100);
            net.send(server, 500);
            if index % 10 == 0 {
                net.after(ms(index as u64 / 20), move |net| net.close(client));
            } else {
                net.finish(client);
                net.finish(server);
            }
        }
        net.run_for(secs(1))?;
        for (index, (client, server)) in pairs.into_iter().enumerate() {
            if index % 10 != 0 {
                assert!(net.status(client).received == 500 && net.status(server).ended);
                net.close(client);
            }
            net.close(server);
        }
    }
    wait_until_empty(net)?;
    net.run_for(secs(200))
}

#[test]
fn hundred_thousand_short_connections_leave_nothing_behind() -> Outcome {
    let paths = [ms(2), ms(4)].map(|rtt| Path::new(1000.0, rtt));
    let mut net = Network::builder().paths(paths).build();
    // Tables keep the size that the steady load needs.
    churn(&mut net, 100)?;
    assert!(growth(|| churn(&mut net, 500)).0 < 500_000);
    Ok(())
}

#[test]
fn past_the_connection_limit_new_ones_are_refused_and_the_rest_served() -> Outcome {
    for side in Side::BOTH {
        let mut net = usual()
            .endpoint(side, EndpointConfig::default().max_connections(3))
            .build();
        let served = (0..3)
            .map(|_| net.establish())
            .collect::<Result<Vec<_>, _>>()?;
        let start = net.now();
        let refusal = net.establish().unwrap_err();
        match side {
            Side::Client => assert!(matches!(
                refusal,
                SimError::Open(OpenError::TooManyConnections(3))
            )),
            Side::Server => assert!(matches!(refusal, SimError::Failed { .. }), "{refusal}"),
        }
        assert!(net.now() - start < ms(200));
        served
            .iter()
            .try_for_each(|&(client, _)| exchange(&mut net, client).map(drop))?;
    }
    Ok(())
}

#[test]
fn memory_limit_holds_across_connections_whose_readers_have_stopped() -> Outcome {
    let limited = EndpointConfig::default().max_memory(2 * MB as usize);
    let mut net = usual().endpoint(Side::Server, limited).build();
    let pairs = (0..40)
        .map(|_| net.establish())
        .collect::<Result<Vec<_>, _>>()?;
    for &(client, server) in &pairs {
        net.pause_reading(client, true);
        net.send(server, ENDLESS);
    }
    net.run_for(secs(20))?;
    let held = pairs
        .iter()
        .map(|&(_, server)| net.stream(server).unwrap().unacknowledged());
    let held: u64 = held.sum();
    assert!(
        held <= 2 * MB + 40 * 65_536,
        "the server holds {held} bytes"
    );

    let (client, _) = net.establish()?;
    transfer_both_ways(&mut net, client, MB)
}

#[test]
fn receiver_that_is_short_of_memory_holds_back_its_peers_and_loses_none() -> Outcome {
    for config in [config(), config().checksum(true), config().multipath(false)] {
        let limited = EndpointConfig::default().max_memory(MB as usize);
        let mut net = usual()
            .config(config)
            .endpoint(Side::Client, limited)
            .build();
        let pairs = (0..8)
            .map(|_| net.establish())
            .collect::<Result<Vec<_>, _>>()?;
        for &(client, server) in &pairs {
            net.pause_reading(client, true);
            net.send(server, MB);
        }
        net.run_for(secs(300))?;
        assert!(net.endpoint(Side::Client).buffered_bytes() < 2 * MB);

        let resumed_at = net.now();
        pairs
            .iter()
            .for_each(|&(client, _)| net.pause_reading(client, false));
        for &(_, server) in &pairs {
            net.drain(server)?;
            // Data that was refused is no sign of a small MTU.
            assert!(
                net.stats(server)
                    .unwrap()
                    .subflows
                    .iter()
                    .all(|subflow| subflow.mss > 1400)
            );
        }
        assert!(
            net.now() - resumed_at < secs(15),
            "{:?}",
            net.now() - resumed_at
        );
    }
    Ok(())
}
