//! Floods of segments that the simulated server never asked for, and segments that are damaged.

use std::net::SocketAddr;

use mpstack_sim::{MptcpOption, Network, Segment, Side};

use super::resources::growth;
use crate::support::*;

/// No path leads back to these.
fn stranger(index: u32) -> SocketAddr {
    ([203, 0, 113, index as u8], 1024 + (index >> 8) as u16).into()
}

/// Sends the server 100,000 copies of `syn` from different strangers within two seconds, while
/// real clients connect and join.
fn flood_with(net: &mut Network, syn: Segment) -> Outcome {
    for round in 0..10 {
        let (client, server) = net.connect()?;
        net.send(client, 200);
        for index in round * 10_000..(round + 1) * 10_000 {
            let mut syn = syn.clone();
            (syn.source, syn.seq) = (stranger(index), index);
            net.inject(Side::Server, &syn.to_bytes());
            if index % 50 == 0 {
                net.run_for(ms(1))?;
            }
        }
        assert_eq!(net.status(server).received, 200);
        assert!(
            is_multipath(net, client) && net.is_joined(client),
            "{}",
            net.describe()
        );
    }
    Ok(())
}

fn first_syn_with(capture: &Capture, subtype: MptcpOption) -> Segment {
    let mut segments = capture.to(Side::Server, None).into_iter();
    segments
        .find(|segment| segment.mptcp(subtype).is_some())
        .unwrap()
}

#[test]
fn flood_of_syns_or_joins_costs_bounded_state_and_clients_are_served() -> Outcome {
    for subtype in [MptcpOption::Capable, MptcpOption::Join] {
        let mut net = usual().build();
        let capture = Capture::start(&mut net);
        let (client, _) = net.establish()?;
        let syn = first_syn_with(&capture, subtype);
        assert!(growth(|| flood_with(&mut net, syn)).1 < 10 * MB);
        assert!(net.connection_count(Side::Server) < 5000);
        assert!(exchange(&mut net, client)? < ms(100));
    }
    Ok(())
}

#[test]
fn flood_of_joins_does_not_keep_out_the_real_one() -> Outcome {
    let mut net = usual().build();
    let capture = Capture::start(&mut net);
    let (client, _) = net.establish()?;
    let mut join = first_syn_with(&capture, MptcpOption::Join);
    net.change_address(B);
    for index in 0..2000 {
        join.source = stranger(index);
        net.inject(Side::Server, &join.to_bytes());
        net.run_for(ms(1))?;
    }
    assert_eq!(active_subflows(&mut net, client), 2);
    Ok(())
}

/// A connection's latest data segment to the server, as the server saw it.
fn data_segment(
    net: &mut Network,
    client: mpstack_sim::Socket,
) -> Result<Segment, mpstack_sim::SimError> {
    exchange(net, client)?;
    let capture = Capture::start(net);
    net.transfer(client, 10)?;
    let mut segments = capture.to(Side::Server, None).into_iter();
    Ok(segments
        .find(|segment| !segment.payload.is_empty())
        .unwrap())
}

#[test]
fn flood_of_tiny_out_of_order_segments_costs_bounded_state() -> Outcome {
    for multipath in [true, false] {
        let config = config()
            .multipath(multipath)
            .receive_buffer(4 * MB as usize);
        let mut net = usual().config(config).build();
        let (victim, _) = net.establish()?;
        let (bystander, _) = net.establish()?;
        let template = data_segment(&mut net, victim)?;
        let (_, peak) = growth(|| {
            // Every second byte, from the far end of the window inwards: nothing merges.
            for gap in (1..200_000).rev().map(|index| 100 + 2 * index) {
                net.inject(Side::Server, &one_byte_at(&template, gap).to_bytes());
            }
            Ok(())
        });
        assert!(peak < 8 * MB);
        assert!(exchange(&mut net, bystander)? < ms(200));
    }
    Ok(())
}

/// One byte, `gap` past the start of `template`, with a mapping of its own.
fn one_byte_at(template: &Segment, gap: u32) -> Segment {
    let mut segment = template.clone();
    segment.seq = segment.seq.wrapping_add(gap);
    segment.payload = vec![0];
    if let Some(dss) = segment.mptcp_mut(MptcpOption::Dss) {
        // From its end, the option holds the length, the subflow sequence and the DSN's low word.
        let end = dss.len();
        for field in [end - 10..end - 6, end - 6..end - 2] {
            let number = u32::from_be_bytes(dss[field.clone()].try_into().unwrap());
            dss[field].copy_from_slice(&number.wrapping_add(gap).to_be_bytes());
        }
        dss[end - 2..].copy_from_slice(&[0, 1]);
    }
    segment
}

#[test]
fn truncated_or_malformed_packets_are_dropped_and_counted() -> Outcome {
    let mut net = usual().build();
    let (client, _) = net.establish()?;
    let mut next = data_segment(&mut net, client)?;
    next = one_byte_at(&next, 10);
    let packet = next.to_bytes();

    (0..packet.len()).for_each(|length| net.inject(Side::Server, &packet[..length]));
    let mut damaged = packet.clone();
    *damaged.last_mut().unwrap() ^= 1;
    net.inject(Side::Server, &damaged);
    // A length of zero, a length past the header's end, and a DSS shorter than its flags say.
    for option in [
        vec![30, 0, 0x20, 1],
        vec![30, 30, 0x20, 1],
        vec![30, 4, 0x20, 0x05],
    ] {
        next.options = vec![option];
        net.inject(Side::Server, &next.to_bytes());
    }
    let counters = net.endpoint(Side::Server).counters();
    let counts = (
        counters.malformed_packets,
        counters.bad_checksums,
        counters.malformed_options,
    );
    assert_eq!(counts, (packet.len() as u64, 1, 3));
    transfer_both_ways(&mut net, client, 100_000)?;
    close_cleanly(&mut net, client)
}

/// RFC 5961 sections 3 and 4.
#[test]
fn reset_or_syn_with_an_inexact_sequence_number_changes_nothing() -> Outcome {
    let mut net = usual().config(config().multipath(false)).build();
    let (client, _) = net.establish()?;
    let data = data_segment(&mut net, client)?;
    for flags in [Segment::RST, Segment::SYN] {
        let mut forged = Segment::new(data.source, data.destination, flags);
        forged.seq = data.seq.wrapping_add(1000);
        net.inject(Side::Server, &forged.to_bytes());
    }
    exchange(&mut net, client)?;
    close_cleanly(&mut net, client)
}
