//! What the daemon reads from clients and from the other end of the tunnel: SOCKS5, proxied URLs,
//! TLS and QUIC hellos, destinations, tunnel messages, datagrams, the handshake and encrypted records.

#![no_main]

use libfuzzer_sys::fuzz_target;
use mpstackd::parsers::{
    Destination, Device, Gauges, Key, Offer, address_to_origin,
    datagram::Message,
    destination,
    handshake::{self, Cipher, Initiator},
    hello,
    message::{Command, Visitor, decode_answer},
    quic,
    records::MAX_SEALED,
    socks, split_frame,
};

fuzz_target!(|input: &[u8]| {
    match input {
        [0, rest @ ..] => records(rest),
        [b'h', ..] => url(input),
        [_, rest @ ..] => messages(rest),
        [] => {}
    }
});

/// Only the path of a URL goes on to its origin.
fn url(input: &[u8]) {
    for method in ["GET", "CONNECT"] {
        let Ok(mut request) = http::Request::builder().method(method).uri(input).body(()) else {
            return;
        };
        if destination(&request).is_some() && method == "GET" {
            address_to_origin(&mut request);
            assert!(request.uri().authority().is_none());
            assert!(request.headers().contains_key("host"));
        }
    }
}

fn messages(input: &[u8]) {
    assert!(socks::greeting(input).is_none_or(|(_, length)| length <= input.len()));
    decode_answer(input);
    hello::read(input);
    quic::Initial::read(input);
    // Anybody can seal a first packet, but a fuzzer cannot.
    quic::Hello::default().add(&quic::Initial::of_frames(&[], input));
    if let Some(gauges) = Gauges::decode(input) {
        assert_eq!(Gauges::decode(&gauges.encode()), Some(gauges));
    }
    if let Some(message) = Message::decode(input) {
        assert_eq!(Message::decode(&message.encode()), Some(message));
    }
    let mut frames = input.into();
    while let Ok(Some(_)) = split_frame(&mut frames) {}
    if let Some(visitor) = Visitor::decode(input) {
        assert_eq!(Visitor::decode(&visitor.encode()), Some(visitor));
    }
    // An offer's rules are left out if they are too long for a record.
    if let Some(offer) = Offer::decode(input).filter(|_| input.len() < MAX_SEALED / 2) {
        assert_eq!(Offer::decode(&offer.encode()), Some(offer));
    }
    let open = |to| Command::Open(Device(1), to);
    let commands = [
        Command::decode(input),
        socks::request(input)
            .and_then(|(destination, _)| destination.ok())
            .map(open),
        str::from_utf8(input)
            .ok()
            .and_then(|text| text.parse::<Destination>().ok())
            .map(open),
    ];
    for command in commands.into_iter().flatten() {
        assert_eq!(Command::decode(&command.encode()), Some(command));
    }
}

/// Nothing that was made without the key is ever accepted.
fn records(mut input: &[u8]) {
    let key = Key::parse(format!("mpstack-key-v1 {}", "5a".repeat(32)).as_bytes()).unwrap();
    if let Some(hello) = input.first_chunk() {
        assert!(handshake::respond(&key, hello).is_err());
    }
    let (_, hello) = Initiator::new(&key, Cipher::ChaCha).unwrap();
    let (mut records, _) = handshake::respond(&key, &hello).unwrap();
    let mut plain = [0; MAX_SEALED];
    while let Some((&length, rest)) = input.split_first() {
        let mut piece;
        (piece, input) = rest.split_at(rest.len().min(length.into()));
        match records.open(&mut piece, &mut plain) {
            Ok(record) => assert!(record.is_none() && piece.is_empty()),
            Err(_) => return,
        }
    }
}
