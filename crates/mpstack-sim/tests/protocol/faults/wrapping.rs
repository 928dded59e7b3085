//! Counters that wrap. Each starts at random, so each test looks for a seed that starts it just
//! short of wrapping.

use mpstack_sim::{MptcpOption, Network, Segment, Side, SimError, Socket};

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

fn data_is_intact_across(counter: Counter) -> Outcome {
    let (mut net, client, capture) = about_to_wrap(counter, 3_000_000)?;
    net.transfer(client.peer(), 12 * MB)?;
    assert_wrapped(&capture, counter);
    close_cleanly(&mut net, client)
}

#[test]
fn subflow_sequence_numbers_wrap() -> Outcome {
    data_is_intact_across(|segment| Some(segment.seq))
}

#[test]
fn low_32_bits_of_the_data_sequence_number_wrap() -> Outcome {
    data_is_intact_across(|segment| {
        let dss = segment
            .mptcp(MptcpOption::Dss)
            .filter(|_| !segment.payload.is_empty())?;
        word(&dss[dss.len() - 10..])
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
