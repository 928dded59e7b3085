//! What RFC 8684 and RFC 2883 require of single options.

use mpstack_sim::{MptcpOption, Segment, Side, Wire};

use crate::support::*;

/// RFC 8684 3.3.2.
#[test]
fn long_data_sequence_numbers_get_long_data_acks() -> Outcome {
    const LONG_ACK: u8 = 0x03;
    let mut net = usual().build();
    let capture = Capture::start(&mut net);
    let (client, _) = net.establish()?;
    net.change_links(A, |link| link.loss(0.02));
    transfer_both_ways(&mut net, client, MB / 2)?;
    close_cleanly(&mut net, client)?;
    for side in Side::BOTH {
        let options = capture.options(side, MptcpOption::Dss);
        assert!(options.len() > 100);
        assert!(options.iter().all(|dss| dss[3] & LONG_ACK == LONG_ACK));
    }
    Ok(())
}

/// RFC 8684 3.3.
#[test]
fn checksum_that_was_not_agreed_or_is_missing_resets_the_subflow() -> Outcome {
    const MPTCP_ERROR: u8 = 1;
    for agreed in [false, true] {
        let mut net = usual().config(config().checksum(agreed)).build();
        let (client, server) = net.establish()?;
        let capture = Capture::start(&mut net);
        net.set_middlebox(A, move |mut segment: Segment, wire: &mut Wire| {
            let has_data = !segment.payload.is_empty();
            if let Some(dss) = (segment.options.iter_mut()).find(|o| o[0] == 30 && has_data) {
                dss[1] = if agreed { dss[1] - 2 } else { dss[1] + 2 };
                dss.resize(dss[1].into(), 0);
            }
            wire.forward(segment);
        });
        net.transfer(server, 1000)?;
        net.run_for(ms(100))?;
        let resets = capture.options(Side::Server, MptcpOption::TcpRst);
        assert_eq!(resets.first().map(|reset| reset[3]), Some(MPTCP_ERROR));
        assert!(is_multipath(&mut net, client));
    }
    Ok(())
}

/// RFC 8684 3.1. An ADD_ADDR shows that the server has the keys, but not that a DSS gets through.
#[test]
fn client_joins_only_after_the_first_dss() -> Outcome {
    let mut net = usual().second_server_address(true).build();
    let capture = Capture::start(&mut net);
    net.set_middlebox(
        A,
        boxes::drop_if(|segment, to| {
            to == Side::Client && segment.mptcp(MptcpOption::Dss).is_some()
        }),
    );
    let (client, _) = net.connect()?;
    net.run_for(ms(500))?;
    assert!(
        !capture
            .options(Side::Client, MptcpOption::AddAddr)
            .is_empty()
    );
    assert!(capture.options(Side::Server, MptcpOption::Join).is_empty());
    net.remove_middlebox(A);
    net.run_until(secs(3), |net| net.is_joined(client))
}

/// RFC 2883 4.
#[test]
fn duplicate_above_a_hole_is_followed_by_the_block_that_encloses_it() -> Outcome {
    const SACK: u8 = 5;
    let mut net = usual().config(config().multipath(false)).build();
    let (_, server) = net.establish()?;
    let capture = Capture::start(&mut net);
    let mut seen: Vec<Segment> = Vec::new();
    net.set_middlebox(A, move |segment: Segment, wire: &mut Wire| {
        if segment.payload.is_empty() {
            return wire.forward(segment);
        }
        seen.push(segment.clone());
        match seen.len() {
            1 | 4 => {}
            6 => wire.forward(seen[1].clone()),
            _ => wire.forward(segment),
        }
    });
    net.transfer(server, 8000)?;
    let edge = |bytes: &[u8]| u32::from_be_bytes(bytes.try_into().unwrap());
    let acks = capture.to(Side::Server, None);
    let mut sacks = acks
        .iter()
        .flat_map(|ack| &ack.options)
        .filter(|o| o[0] == SACK);
    assert!(sacks.any(|sack| {
        let edges: Vec<_> = sack[2..].chunks(4).map(edge).collect();
        edges.len() == 6 && edges[0] == edges[2] && edges[1] != edges[3]
    }));
    Ok(())
}
