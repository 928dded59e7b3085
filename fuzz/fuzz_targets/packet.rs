//! IP packets and the UDP carrier's datagrams, each after a length byte, into a listening endpoint:
//! the frame, IP, TCP, option and ICMP parsers, and the handshake. And the same into a capture.

#![no_main]

use std::net::IpAddr;
use std::time::Duration;

use libfuzzer_sys::fuzz_target;
use mpstack_core::{Checksum, ConnectionConfig, Endpoint, EndpointConfig, Instant};
use mpstack_sim::Segment;
use mpstack_tun::parsers::{Cause, Ends, Server};

fuzz_target!(|input: &[u8]| {
    let mut endpoint = Endpoint::new(EndpointConfig::default(), [0; 32]);
    for address in ["0.0.0.0:8000", "[::]:8000"] {
        endpoint
            .listen(address.parse().unwrap(), ConnectionConfig::default())
            .unwrap();
    }
    let (mut now, mut input, mut pieces) = (Instant::ZERO, input, Vec::new());
    while let Some((&length, rest)) = input.split_first() {
        let piece;
        (piece, input) = rest.split_at(rest.len().min(length.into()));
        pieces.push(piece);
        if as_datagram(&mut endpoint, now, piece).is_none() {
            endpoint.claims(piece);
            endpoint.handle_packet(now, piece, Checksum::Trusted);
        }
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
    mpstack_tun::parsers::captured(pieces.into_iter());
});

/// The frame's reserved byte picks the family, the role, and whether the datagram arrives or is
/// quoted in an error.
fn as_datagram(endpoint: &mut Endpoint, now: Instant, datagram: &[u8]) -> Option<()> {
    let mode = *datagram.get(3)?;
    let [local, remote]: [IpAddr; 2] = match mode & 1 {
        0 => [[192, 0, 2, 1], [10, 0, 0, 1]].map(IpAddr::from),
        _ => [[0xfd; 16], [0xfc; 16]].map(IpAddr::from),
    };
    let server = match mode & 2 {
        0 => Server::Local(8000),
        _ => Server::Remote(8000),
    };
    let ends = Ends {
        local,
        remote,
        server,
    };
    let mut packet = Vec::new();
    match mode >> 2 & 3 {
        0 | 1 => ends.unwrap(datagram, &mut packet)?,
        2 => {
            let mtu = u32::from_be_bytes(*datagram.last_chunk()?);
            let quote = datagram.first_chunk()?;
            ends.explain(Cause::TooBig { mtu }, quote, remote, &mut packet)?
        }
        _ => {
            let quote = datagram.first_chunk()?;
            ends.explain(Cause::PortClosed, quote, remote, &mut packet)?;
            assert!(Segment::parse(&packet).is_some_and(|reset| reset.has(Segment::RST)));
            endpoint.handle_peer_gone(now, &packet);
            return Some(());
        }
    }
    endpoint.handle_packet(now, &packet, Checksum::Trusted);
    Some(())
}
