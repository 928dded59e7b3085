//! Ending connections: half-close, reset and release.

use mpstack_core::StreamError;
use mpstack_sim::{MptcpOption, Network, Segment, Side, Wire};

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

#[test]
fn released_socket_waits_for_a_reader_that_pauses_for_minutes() -> Outcome {
    // The larger amount waits behind a closed window, and the smaller in FIN-WAIT-2.
    for (multipath, bytes) in [(true, MB), (true, 1000), (false, MB), (false, 1000)] {
        let config = config().multipath(multipath).receive_buffer(64 << 10);
        let mut net = usual().config(config.send_buffer(2 << 20)).build();
        let (client, server) = net.establish()?;
        net.pause_reading(client, true);
        net.send(server, bytes);
        if bytes == MB {
            net.finish(client);
        }
        net.run_for(secs(1))?;
        net.close(server);
        net.run_for(secs(600))?;
        net.pause_reading(client, false);
        net.run_until(secs(10), |net| net.status(client).ended)?;
        let status = net.status(client);
        assert_eq!((status.received, status.error), (bytes, None));
        net.close(client);
        wait_until_empty(&mut net)?;
    }
    Ok(())
}

#[test]
fn released_socket_does_not_wait_for_ever() -> Outcome {
    let config = config().timeout(secs(10)).receive_buffer(64 << 10);
    let mut net = usual().config(config).build();
    let (client, server) = net.establish()?;
    net.pause_reading(client, true);
    net.send(server, 100_000);
    net.run_for(secs(1))?;
    net.close(server);
    net.run_until(secs(301), |net| net.connection_count(Side::Server) == 0)?;
    net.run_for(secs(1))?;
    net.pause_reading(client, false);
    let status = net.status(client);
    assert_eq!(
        (status.ended, status.error),
        (false, Some(StreamError::Reset))
    );
    Ok(())
}

#[test]
fn what_came_before_a_failure_is_read_and_only_a_finished_stream_ends_cleanly() -> Outcome {
    for (multipath, finished) in [(true, true), (true, false), (false, true), (false, false)] {
        for error in [StreamError::Reset, StreamError::TimedOut] {
            let mut net = usual().config(config().multipath(multipath)).build();
            let (client, server) = net.establish()?;
            net.pause_reading(client, true);
            net.send(server, 100_000);
            if finished {
                net.finish(server);
            }
            net.run_for(secs(1))?;
            match error {
                StreamError::Reset => net.stream(server).unwrap().abort(),
                _ => [A, B].into_iter().for_each(|path| net.cut(path)),
            }
            net.run_for(secs(240))?;
            net.pause_reading(client, false);
            let status = net.status(client);
            assert_eq!(
                (status.received, status.ended, status.error),
                (100_000, finished, Some(error))
            );
        }
    }
    Ok(())
}

/// RFC 8684 3.3.3. The box makes the client look like a peer that half-closes in this way.
#[test]
fn reply_follows_a_data_fin_that_came_with_a_fin() -> Outcome {
    const DATA_FIN: u8 = 0x10;
    let [a, _] = usual_paths();
    let mut net = Network::builder().path(a).build();
    let (client, server) = net.establish()?;
    exchange(&mut net, client)?;
    let mut fin: Option<u32> = None;
    net.set_middlebox(A, move |mut segment: Segment, wire: &mut Wire| {
        let ends_stream =
            (segment.mptcp(MptcpOption::Dss)).is_some_and(|dss| dss[3] & DATA_FIN != 0);
        match (wire.towards(), fin) {
            (Side::Server, _) if segment.has(Segment::SYN) => return,
            (Side::Server, None) if ends_stream => {
                segment.flags |= Segment::FIN;
                fin = Some(segment.seq);
            }
            (Side::Server, Some(fin)) if segment.seq == fin && !segment.has(Segment::FIN) => {
                segment.seq = fin.wrapping_add(1)
            }
            (Side::Client, Some(fin)) if segment.ack == fin.wrapping_add(1) => segment.ack = fin,
            _ => {}
        }
        wire.forward(segment);
    });
    net.finish(client);
    net.run_until(secs(1), |net| net.status(server).ended)?;
    net.run_for(secs(10))?;
    net.transfer(server, MB)?;
    net.finish(server);
    net.run_until(secs(1), |net| {
        net.status(client).ended && net.status(server).closed
    })?;
    net.failed(client)
}

#[test]
fn a_pause_is_not_counted_as_a_timeout_whenever_it_ends() -> Outcome {
    for pause in (4000..6000).step_by(40).map(ms) {
        let config = config().timeout(secs(1)).receive_buffer(64 << 10);
        let mut net = usual().config(config).build();
        let (client, server) = net.establish()?;
        net.pause_reading(client, true);
        net.send(server, 200_000);
        net.run_for(pause)?;
        net.pause_reading(client, false);
        net.drain(server)?;
        assert_eq!(net.status(client).received, 200_000);
    }
    Ok(())
}
