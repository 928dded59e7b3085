//! A peer that holds the key and sends any frames, each packet after a length byte, into a datagram
//! session that has a working path and data in flight. Nothing may panic, or be delivered twice.

#![no_main]

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use libfuzzer_sys::fuzz_target;
use mpstack_core::datagram::{
    Cipher, MAX_DATAGRAM, PacketKey, Route, Session, SessionConfig, Ticket, Uplink,
};
use mpstack_core::{ConnectionConfig, Endpoint, EndpointConfig, Instant};

/// Accepts everything, so that the input reaches the frame parser.
struct Open;

impl Cipher for Open {
    fn key(&self, _: &[u8; 32]) -> Box<dyn PacketKey> {
        Box::new(Self)
    }
}

impl PacketKey for Open {
    fn seal(&self, _: [u8; 12], _: &[u8], _: &mut [u8]) -> [u8; 16] {
        [0; 16]
    }

    fn open(&self, _: [u8; 12], _: &[u8], _: &mut [u8], _: [u8; 16]) -> bool {
        true
    }
}

/// Runs the timers and the sessions that have work.
fn run(now: Instant, host: &mut Endpoint, mut out: impl FnMut(&Route, &[u8])) {
    host.handle_timeout(now);
    while host.sessions_mut().poll(now, &mut out).is_some() {}
}

fn carry(now: Instant, from: &mut Endpoint, to: &mut Endpoint, is_from_client: bool) {
    run(now, from, |route, packet| {
        let back = Route::new(route.remote.ip(), (route.local, 1).into());
        _ = (to.sessions_mut()).handle_packet(now, back, is_from_client, &mut packet.to_vec());
    });
}

fuzz_target!(|input: &[u8]| {
    let config = SessionConfig::new(&ConnectionConfig::default(), Arc::new(Open));
    let address = SocketAddr::from(([192, 0, 2, 1], 1));
    let (mut now, ticket) = (Instant::ZERO, || Ticket::from_bytes([0; 32]));
    let [mut client, mut server] =
        [0, 1].map(|seed| Endpoint::new(EndpointConfig::default(), [seed; 32]));
    for link in [1, 2] {
        let uplink = Uplink::new([10, 0, 0, link].into(), link.into());
        client.sessions_mut().add_uplink(now, uplink);
    }
    let session = Session::client(now, config.clone(), ticket(), &[address]);
    client.sessions_mut().insert(now, session, None).unwrap();
    let session = Session::server(now, config, ticket(), [0; 32]);
    let id = server.sessions_mut().insert(now, session, None).unwrap();
    for _ in 0..4 {
        now += Duration::from_millis(5);
        carry(now, &mut client, &mut server, true);
        carry(now, &mut server, &mut client, false);
    }
    assert!(server.sessions().get(id).unwrap().is_usable());

    let (mut input, mut number, session_id) = (input, 100u64, ticket().session_id());
    while let Some((&[length, mode], rest)) = input.split_first_chunk() {
        let frames;
        (frames, input) = rest.split_at(rest.len().min(length.into()));
        // The bits of `mode` choose the slot, the source address, a gap in the packet numbers, the
        // size of the datagram that the server sends, and a pause.
        number += 1 + u64::from(mode >> 2 & 1);
        let header = [
            &b"MP\x03"[..],
            &[mode & 1],
            &session_id.to_be_bytes(),
            &number.to_be_bytes()[2..],
        ];
        let packet = [&header.concat(), frames, &[0; 16]].concat();
        let source = [10, 0, 0, 1 + (mode & 3)];
        let route = Route::new(address.ip(), (source, 1).into());
        let sessions = server.sessions_mut();
        for mut packet in [packet.clone(), frames.to_vec()] {
            _ = sessions.handle_packet(now, route, true, &mut packet);
        }
        while let Some((_, datagram)) = sessions.recv(id) {
            assert!(datagram.len() <= MAX_DATAGRAM);
        }
        let replayed = sessions.handle_packet(now, route, true, &mut packet.clone());
        assert!(replayed.is_err());

        let size = [0, 100, 1400, 30_000][usize::from(mode >> 3 & 3)];
        let session = sessions.get_mut(id).unwrap();
        session.send(now, 0, vec![0; size].into()).unwrap();
        now += Duration::from_micros(1 << (3 * (mode >> 5)));
        run(now, &mut server, |_, packet| assert!(packet.len() <= 1472));
        assert!(server.poll_timeout().is_none_or(|deadline| deadline > now));
        while server.sessions_mut().recv(id).is_some() {}
        server.sessions().get(id).unwrap().stats(now);
    }
});
