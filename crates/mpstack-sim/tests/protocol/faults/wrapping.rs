//! Counters that wrap. Each starts at random, so each test looks for a seed that starts it just
//! short of wrapping.

use mpstack_sim::{MptcpOption, Network, Segment, Side, SimError, Socket, Wire};

use crate::support::*;

const OPTION_TIMESTAMPS: u8 = 8;

type Counter = fn(&Segment) -> Option<u32>;

fn word(bytes: &[u8]) -> Option<u32> {
    Some(u32::from_be_bytes(*bytes.first_chunk()?))
}

/// A lossy connection on which `counter`, in segments to the client, is within `margin` of wrapping.
fn about_to_wrap(counter: Counter, margin: u32) -> Result<(Network, Socket, Capture), SimError> {
    for seed in 0.. {
        let mut net = usual().seed(seed).build();
        let capture = Capture::start(&mut net);
        let (client, server) = net.connect()?;
        net.transfer(server, 1)?;
        let first = capture
            .to(Side::Client, Some(A))
            .iter()
            .find_map(counter)
            .unwrap();
        if first > u32::MAX - margin {
            for path in [A, B] {
                net.change_links(path, |link| link.loss(0.002).reorder(0.01, ms(2)));
            }
            return Ok((net, client, capture));
        }
    }
    unreachable!("the seeds are endless")
}

fn assert_wrapped(capture: &Capture, counter: Counter) {
    let last = capture
        .to(Side::Client, Some(A))
        .iter()
        .rev()
        .find_map(counter)
        .unwrap();
    assert!(last < 1 << 30, "the counter is still at {last}");
}

fn data_is_intact_across(counter: Counter, prepare: fn(&mut Network)) -> Outcome {
    let (mut net, client, capture) = about_to_wrap(counter, 3_000_000)?;
    prepare(&mut net);
    net.transfer(client.peer(), 12 * MB)?;
    assert_wrapped(&capture, counter);
    assert!(is_multipath(&mut net, client) && net.now() < secs(10));
    close_cleanly(&mut net, client)
}

#[test]
fn subflow_sequence_numbers_wrap() -> Outcome {
    data_is_intact_across(|segment| Some(segment.seq), |_| {})
}

/// Makes our stack look like one that sends only 4-byte numbers (RFC 8684 3.3).
fn shorten_dss(mut segment: Segment, wire: &mut Wire) {
    if let Some(mut dss) = segment.mptcp(MptcpOption::Dss).map(Vec::from) {
        let mut field = 4;
        for (present, long) in [(0x01, 0x02), (0x04, 0x08)] {
            if dss[3] & long != 0 {
                dss.drain(field..field + 4);
                (dss[1], dss[3]) = (dss[1] - 4, dss[3] & !long);
            }
            field += if dss[3] & present != 0 { 4 } else { 0 };
        }
        segment.strip_mptcp();
        segment.options.push(dss);
    }
    wire.forward(segment);
}

#[test]
fn data_sequence_numbers_of_32_bits_wrap() -> Outcome {
    let low_word: Counter = |segment| {
        let dss = segment
            .mptcp(MptcpOption::Dss)
            .filter(|_| !segment.payload.is_empty())?;
        word(&dss[dss.len() - 10..])
    };
    data_is_intact_across(low_word, |net| {
        [A, B]
            .into_iter()
            .for_each(|path| net.set_middlebox(path, shorten_dss));
    })
}

#[test]
fn timestamps_wrap() -> Outcome {
    let timestamp: Counter = |segment| {
        word(
            &segment
                .options
                .iter()
                .find(|option| option[0] == OPTION_TIMESTAMPS)?[2..],
        )
    };
    let (mut net, client, capture) = about_to_wrap(timestamp, 3_000_000)?;
    // At a tick a millisecond, the wrap comes within 50 minutes.
    for _ in 0..310 {
        assert!(exchange(&mut net, client)? < secs(2));
        net.run_for(secs(10))?;
    }
    assert!(net.transfer(client.peer(), MB)? < secs(3));
    assert_wrapped(&capture, timestamp);
    close_cleanly(&mut net, client)
}
