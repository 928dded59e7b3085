//! Raw IP packets, each after a length byte, into a listening endpoint: the IP, TCP, option and
//! ICMP parsers, and the handshake.

#![no_main]

use std::time::Duration;

use libfuzzer_sys::fuzz_target;
use mpstack_core::{Checksum, ConnectionConfig, Endpoint, EndpointConfig, Instant};
use mpstack_sim::Segment;

fuzz_target!(|input: &[u8]| {
    let mut endpoint = Endpoint::new(EndpointConfig::default(), [0; 32]);
    for address in ["0.0.0.0:8000", "[::]:8000"] {
        endpoint
            .listen(address.parse().unwrap(), ConnectionConfig::default())
            .unwrap();
    }
    let (mut now, mut input) = (Instant::ZERO, input);
    while let Some((&length, rest)) = input.split_first() {
        let packet;
        (packet, input) = rest.split_at(rest.len().min(length.into()));
        endpoint.handle_packet(now, packet, Checksum::Trusted);
        while let Some(burst) = endpoint.poll_transmit(now) {
            let mut answer = Vec::new();
            burst.write_segment(0, &mut answer);
            assert!(
                Segment::parse(&answer).is_some(),
                "we sent a malformed packet"
            );
        }
        now += Duration::from_millis(400);
        endpoint.handle_timeout(now);
    }
});
