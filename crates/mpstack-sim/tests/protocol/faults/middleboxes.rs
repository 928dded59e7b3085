//! Boxes that strip options, or split, merge, renumber or rewrite segments.

use mpstack_core::{Health, StreamError};
use mpstack_sched::SchedulerKind;
use mpstack_sim::{Middlebox, MptcpOption, Network, Segment, Side, SimError, Wire};

use crate::support::*;

/// The next connection starts on the other link as MPTCP, and by then the link is named.
fn assert_avoided(net: &mut Network, path: usize) -> Outcome {
    let (client, _) = net.connect()?;
    exchange(net, client)?;
    assert!(is_multipath(net, client));
    assert_ne!(
        net.stream(client).unwrap().local_addr().ip(),
        net.client_ip(path)
    );
    net.run_for(ms(200))?;
    assert_eq!(health(net, path), Health::StripsMptcp);
    Ok(())
}

#[test]
fn options_stripped_in_the_handshake_mean_fallback_and_a_clean_link_next_time() -> Outcome {
    let strippers: [fn(&Segment, Side) -> bool; 6] = [
        |_, _| true,
        |segment, to| segment.has(Segment::SYN) && to == Side::Server,
        |segment, to| segment.has(Segment::SYN) && to == Side::Client,
        |segment, _| !segment.has(Segment::SYN),
        |segment, to| !segment.has(Segment::SYN) && to == Side::Server,
        |segment, to| !segment.has(Segment::SYN) && to == Side::Client,
    ];
    for (index, stripper) in strippers.into_iter().enumerate() {
        for first in Side::BOTH {
            println!("stripper {index}, and the {first:?} speaks first");
            let mut net = usual().build();
            net.set_middlebox(A, boxes::strip(stripper));
            let (client, _) = net.connect()?;
            net.transfer(client.at(first), 1000)?;
            transfer_both_ways(&mut net, client, MB)?;
            close_cleanly(&mut net, client)?;
            assert_avoided(&mut net, A)?;
        }
    }
    Ok(())
}

/// The client falls back first. A server that did not follow would send its data a second time.
#[test]
fn options_stripped_from_the_servers_first_data_on_make_both_ends_fall_back() -> Outcome {
    let [a, _] = usual_paths();
    let mut net = Network::builder().path(a).build();
    let (client, server) = net.connect()?;
    net.send(server, 30);
    net.after(ms(25), |net| {
        net.set_middlebox(A, boxes::strip(|_, _| true))
    });
    net.run_for(secs(10))?;
    assert!(net.status(client).fell_back && net.status(server).fell_back);
    transfer_both_ways(&mut net, client, MB)?;
    close_cleanly(&mut net, client)
}

/// The server has seen a DSS by then, so it does not follow the client into fallback.
#[test]
fn client_that_fell_back_alone_never_sees_a_clean_end_too_early() -> Outcome {
    let [a, _] = usual_paths();
    let mut net = Network::builder().path(a).build();
    let (client, server) = net.connect()?;
    net.send(server, MB);
    net.after(ms(21), move |net| net.send(client, 100));
    net.after(ms(22), move |net| net.send(client, 100));
    net.after(ms(23), move |net| net.finish(client));
    net.after(ms(25), |net| {
        net.set_middlebox(A, boxes::strip(|_, _| true))
    });
    net.run_until(secs(1), |net| net.status(client).closed)?;
    assert_eq!(net.status(client).error, Some(StreamError::Reset));
    Ok(())
}

#[test]
fn syn_that_is_dropped_for_its_option_is_repeated_without() -> Outcome {
    let [a, _] = usual_paths();
    let mut net = Network::builder().path(a).build();
    net.set_middlebox(
        A,
        boxes::drop_if(|segment, _| segment.mptcp(MptcpOption::Capable).is_some()),
    );
    let (client, _) = net.connect()?;
    assert!(exchange(&mut net, client)? < secs(10));
    assert!(!is_multipath(&mut net, client));
    close_cleanly(&mut net, client)
}

#[test]
fn options_stripped_on_joins_cost_only_that_subflow() -> Outcome {
    for towards in [None, Some(Side::Client), Some(Side::Server)] {
        let mut net = usual().build();
        net.set_middlebox(
            B,
            boxes::strip(move |_, to| towards.is_none_or(|side| side == to)),
        );
        let (client, _) = net.connect()?;
        transfer_both_ways(&mut net, client, 2 * MB)?;
        assert!(is_multipath(&mut net, client));
        assert_eq!(
            (
                active_subflows(&mut net, client),
                carried(&net, B, Side::Client)
            ),
            (1, 0)
        );
        close_cleanly(&mut net, client)?;
        assert_avoided(&mut net, B)?;
    }
    Ok(())
}

#[test]
fn options_stripped_mid_stream_cost_only_that_subflow() -> Outcome {
    for (path, sender) in [A, B]
        .into_iter()
        .flat_map(|path| Side::BOTH.map(|side| (path, side)))
    {
        let mut net = usual().build();
        let (client, _) = net.establish()?;
        let sender = client.at(sender);
        net.send(sender, 8 * MB);
        net.run_for(ms(400))?;
        net.set_middlebox(path, boxes::strip(|_, _| true));
        net.run_until(secs(4), |net| net.status(sender.peer()).received == 8 * MB)?;
        assert!(is_multipath(&mut net, client));
        assert_avoided(&mut net, path)?;
    }
    Ok(())
}

/// Data arrives intact and soon with the box on either link. Returns the least that link carried.
fn survives<M: Middlebox + 'static>(
    make: impl Fn() -> M,
    checksums: &[bool],
) -> Result<u64, SimError> {
    let mut least = u64::MAX;
    for (path, &checksum) in [A, B]
        .into_iter()
        .flat_map(|path| checksums.iter().map(move |c| (path, c)))
    {
        let paths = usual_paths().map(|path| path.links(|link| link.loss(0.001)));
        let mut net = Network::builder()
            .paths(paths)
            .config(config().checksum(checksum))
            .build();
        let (client, _) = net.establish()?;
        exchange(&mut net, client)?;
        net.set_middlebox(path, make());
        transfer_both_ways(&mut net, client, 4 * MB)?;
        assert!(
            net.now() < secs(10) && is_multipath(&mut net, client),
            "{}",
            net.describe()
        );
        least = least.min(carried(&net, path, Side::Client));
        close_cleanly(&mut net, client)?;
    }
    Ok(least)
}

#[test]
fn split_segments_arrive_intact_and_the_link_stays_in_use() -> Outcome {
    for copy_options in [true, false] {
        assert!(survives(|| boxes::split(500, copy_options), &[false, true])? > MB / 4);
    }
    Ok(())
}

#[test]
fn merged_segments_arrive_intact() -> Outcome {
    survives(boxes::Merge::default, &[false, true]).map(drop)
}

#[test]
fn rewritten_payload_is_caught_by_checksums_while_a_clean_subflow_lives() -> Outcome {
    survives(boxes::rewrite_payload, &[true]).map(drop)
}

/// RFC 8684 3.6 and 3.7.
#[test]
fn subflow_with_a_bad_checksum_is_reset_with_mp_fail_and_a_reason() -> Outcome {
    const MIDDLEBOX_INTERFERENCE: u8 = 6;
    let mut net = usual().config(config().checksum(true)).build();
    let (_, server) = net.establish()?;
    let capture = Capture::start(&mut net);
    net.set_middlebox(A, boxes::rewrite_payload());
    net.transfer(server, 100_000)?;
    let segments = capture.to(Side::Server, Some(A));
    let reset = segments
        .iter()
        .find(|segment| segment.has(Segment::RST))
        .unwrap();
    assert!(reset.mptcp(MptcpOption::Fail).is_some());
    assert_eq!(
        reset.mptcp(MptcpOption::TcpRst).unwrap()[3],
        MIDDLEBOX_INTERFERENCE
    );
    Ok(())
}

/// RFC 8684 3.3.2 and 3.3.6: only a DATA_ACK frees data.
#[test]
fn data_that_a_proxy_acknowledged_and_lost_is_sent_again() -> Outcome {
    // A scheduler that sends no copies of its own.
    let mut net = usual()
        .config(config().scheduler(SchedulerKind::Sttf))
        .build();
    let capture = Capture::start(&mut net);
    let (client, server) = net.establish()?;
    exchange(&mut net, client)?;
    net.run_for(ms(200))?;
    // With the client's own timestamp and DATA_ACK, the forged ACK is believed and blames no path.
    for path in [A, B] {
        let options = capture.to(Side::Server, Some(path)).pop().unwrap().options;
        net.set_middlebox(path, move |segment: Segment, wire: &mut Wire| {
            if !segment.payload.is_empty() {
                let mut ack = Segment::new(segment.destination, segment.source, Segment::ACK);
                (ack.options, ack.window) = (options.clone(), 1000);
                (ack.seq, ack.ack) = (
                    segment.ack,
                    segment.seq.wrapping_add(segment.payload.len() as u32),
                );
                wire.reply(ack);
            }
        });
    }
    net.send(server, 1000);
    net.run_for(ms(5))?;
    [A, B]
        .into_iter()
        .for_each(|path| net.remove_middlebox(path));
    net.run_until(secs(3), |net| net.status(client).received == 1200)?;
    close_cleanly(&mut net, client)
}

#[test]
fn renumbered_segments_arrive_intact_on_both_links() -> Outcome {
    let paths = usual_paths().map(|path| path.links(|link| link.loss(0.002)));
    let mut net = Network::builder()
        .paths(paths)
        .config(config().checksum(true))
        .build();
    net.set_middlebox(A, boxes::renumber(0x7654_3210));
    net.set_middlebox(B, boxes::renumber(0xfedc_ba98));
    let (client, _) = net.establish()?;
    transfer_both_ways(&mut net, client, 4 * MB)?;
    assert!(carried(&net, A, Side::Client).min(carried(&net, B, Side::Client)) > MB / 4);
    close_cleanly(&mut net, client)
}

/// RFC 8684 3.7. The box spoils the checksum and not the data, which the test could not check then.
#[test]
fn bad_checksum_on_the_last_subflow_falls_back_with_mp_fail() -> Outcome {
    for receiver in Side::BOTH {
        let [a, _] = usual_paths();
        let mut net = Network::builder()
            .path(a)
            .config(config().checksum(true))
            .build();
        let (client, server) = net.establish()?;
        transfer_both_ways(&mut net, client, 100_000)?;
        let capture = Capture::start(&mut net);
        net.set_middlebox(A, move |mut segment: Segment, wire: &mut Wire| {
            if wire.towards() == receiver
                && !segment.payload.is_empty()
                && let Some([.., checksum]) = segment.mptcp_mut(MptcpOption::Dss)
            {
                *checksum ^= 1;
            }
            wire.forward(segment);
        });
        transfer_both_ways(&mut net, client, MB)?;

        assert!(
            !capture
                .options(receiver.other(), MptcpOption::Fail)
                .is_empty()
        );
        assert!(net.endpoint(receiver).counters().dss_checksum_failures > 0);
        assert!(net.status(client).fell_back && net.status(server).fell_back);
        close_cleanly(&mut net, client)?;
    }
    Ok(())
}
