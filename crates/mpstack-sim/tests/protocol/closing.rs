//! Ending connections: half-close, reset and release.

use mpstack_core::StreamError;
use mpstack_sim::{MptcpOption, Network, Side};

use crate::support::*;

#[test]
fn half_closed_connection_still_carries_the_other_direction() -> Outcome {
    for multipath in [true, false] {
        let mut net = usual().config(config().multipath(multipath)).build();
        let (client, server) = net.establish()?;
        net.send(client, 1000);
        net.finish(client);
        net.run_until(ms(100), |net| net.status(server).ended)?;
        net.run_for(secs(200))?;
        net.transfer(server, 3 * MB)?;
        assert!(!net.status(client).ended);
        assert_eq!(carried(&net, B, Side::Client) > MB / 4, multipath);
        close_cleanly(&mut net, client)?;
    }
    Ok(())
}

#[test]
fn connection_without_data_closes() -> Outcome {
    let mut net = usual().build();
    let (client, _) = net.connect()?;
    close_cleanly(&mut net, client)
}

#[test]
fn released_socket_still_delivers_what_it_took() -> Outcome {
    let mut net = usual().build();
    let (client, server) = net.establish()?;
    net.send(server, 2 * MB);
    net.run_until(secs(5), |net| net.status(server).written == 2 * MB)?;
    net.close(server);
    net.run_until(secs(5), |net| net.status(client).ended)?;
    assert_eq!(net.status(client).received, 2 * MB);
    net.close(client);
    wait_until_empty(&mut net)
}

#[test]
fn abort_reaches_the_peer_as_a_reset_never_as_a_clean_end() -> Outcome {
    for (multipath, side) in [true, false]
        .into_iter()
        .flat_map(|m| Side::BOTH.map(|side| (m, side)))
    {
        let mut net = usual().config(config().multipath(multipath)).build();
        let (client, server) = net.establish()?;
        let aborter = client.at(side);
        net.send(server, ENDLESS);
        net.run_for(ms(300))?;
        let capture = Capture::start(&mut net);
        net.stream(aborter).unwrap().abort();
        net.run_until(ms(200), |net| net.status(aborter.peer()).closed)?;

        let status = net.status(aborter.peer());
        assert_eq!(
            (status.error, status.ended),
            (Some(StreamError::Reset), false)
        );
        assert_eq!(
            capture
                .options(side.other(), MptcpOption::FastClose)
                .is_empty(),
            !multipath
        );
        net.close(client);
        net.close(server);
        wait_until_empty(&mut net)?;
    }
    Ok(())
}

#[test]
fn closing_with_unread_data_resets() -> Outcome {
    let mut net = usual().build();
    let (client, server) = net.establish()?;
    net.pause_reading(client, true);
    net.send(server, 1000);
    net.run_for(ms(100))?;
    net.close(client);
    net.run_until(ms(200), |net| net.status(server).closed)?;
    assert_eq!(net.status(server).error, Some(StreamError::Reset));
    Ok(())
}

#[test]
fn data_fin_gets_through_when_its_path_has_just_died() -> Outcome {
    for path in [A, B] {
        let mut net = usual().build();
        let (client, server) = net.establish()?;
        exchange(&mut net, client)?;
        net.cut(path);
        net.finish(server);
        net.run_until(secs(2), |net| net.status(client).ended)?;
        close_cleanly(&mut net, client)?;
    }
    Ok(())
}

/// The server has closed, and its last ACKs die with the client's only address.
#[test]
fn address_change_during_the_last_round_trip_still_ends_cleanly() -> Outcome {
    for last_bytes in [0, 1000] {
        let [a, _] = usual_paths();
        let mut net = Network::builder().path(a).build();
        let (client, server) = net.establish()?;
        net.finish(server);
        net.run_for(secs(1))?;
        net.send(client, last_bytes);
        net.finish(client);
        net.run_until(secs(1), |net| net.status(server).closed)?;
        if last_bytes == 0 {
            // With all data confirmed, it does not even matter whether the server remembers.
            net.restart(Side::Server);
        }
        net.change_address(A);
        net.cut(A);
        net.mend(A);
        net.run_until(secs(2), |net| net.status(client).closed)?;
        net.failed(client)?;
    }
    Ok(())
}
