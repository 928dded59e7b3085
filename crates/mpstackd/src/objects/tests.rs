use proptest::prelude::*;

use super::{Boundary, Detector, Protocol, frames::HTTP2_PREFACE};

/// One stretch of a conversation.
#[derive(Clone, Copy)]
enum Part<'a> {
    In(&'a [u8]),
    /// Outbound bytes that are exactly one message or TLS record.
    Message(&'a [u8]),
    /// Outbound bytes that are exactly one chunk or frame.
    Piece(&'a [u8]),
    /// Outbound bytes at whose end there is no boundary.
    Out(&'a [u8]),
}
use Part::{In, Message, Out, Piece};

const GET: Part = In(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n");
const HELLO: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello";
const SETTINGS: &[u8] = b"\0\0\x06\x04\0\0\0\0\0\0\x03\0\0\0\x64";
const LAST_DATA: &[u8] = b"\0\0\x02\0\x01\0\0\0\x01hi";
const CLIENT_HELLO: &[u8] = b"\x16\x03\x01\0\x03abc";

/// Feeds the conversation, starting a new read wherever the direction changes or `cut` says.
fn run(parts: &[Part], cut: impl Fn(usize) -> bool) -> Vec<Boundary> {
    let mut reads: Vec<(bool, Vec<u8>)> = Vec::new();
    let bytes = parts.iter().flat_map(|part| {
        let (In(data) | Message(data) | Piece(data) | Out(data)) = part;
        data.iter().map(move |&byte| (matches!(part, In(_)), byte))
    });
    for (at, (inbound, byte)) in bytes.enumerate() {
        match reads.last_mut() {
            Some((direction, read)) if *direction == inbound && !cut(at) => read.push(byte),
            _ => reads.push((inbound, vec![byte])),
        }
    }
    let (mut detector, mut found) = (Detector::default(), Vec::new());
    for (inbound, read) in reads {
        match inbound {
            true => detector.inbound(&read),
            false => detector.outbound(&read, &mut |boundary| found.push(boundary)),
        }
    }
    found
}

/// Checks the conversation whole, cut in two at every byte, and in reads of every size.
#[track_caller]
fn check(parts: &[Part]) {
    let (mut expected, mut end, mut total) = (Vec::new(), 0, 0);
    for part in parts {
        let (In(data) | Message(data) | Piece(data) | Out(data)) = part;
        total += data.len();
        end += if matches!(part, In(_)) {
            0
        } else {
            data.len() as u64
        };
        if matches!(part, Message(_) | Piece(_)) {
            expected.push(Boundary {
                end,
                ends_message: matches!(part, Message(_)),
            });
        }
    }
    for n in 1..=total {
        assert_eq!(run(parts, |at| at == n), expected, "cut at {n}");
        assert_eq!(run(parts, |at| at % n == 0), expected, "reads of {n}");
    }
}

#[test]
fn a_switch_in_the_middle_of_a_body_reports_no_earlier_boundary() {
    let connect = b"CONNECT a:443 HTTP/1.1\r\nContent-Length: 100\r\n\r\n";
    let granted = In(b"HTTP/1.1 200 OK\r\n\r\n");
    let found = run(&[Out(connect), granted, Out(CLIENT_HELLO)], |_| false);
    let ends: Vec<_> = found.iter().map(|boundary| boundary.end).collect();
    assert_eq!(ends, [connect.len() as u64 + 100]);
}

#[test]
fn content_length_is_known_before_the_body() {
    let head = b"HTTP/1.1 200 OK\r\ncontent-LENGTH: 150000\r\n\r\n";
    let end = head.len() as u64 + 150_000;
    assert_eq!(
        run(&[GET, Out(head)], |_| false),
        [Boundary {
            end,
            ends_message: true
        }]
    );
}

#[test]
fn pipelined_responses_follow_their_requests() {
    check(&[
        GET,
        In(b"HEAD / HTTP/1.1\r\n\r\n"),
        In(b"POST / HTTP/1.1\r\nContent-Length: 19\r\n\r\nHEAD / HTTP/1.1\r\n\r\n"),
        Message(HELLO),
        Message(b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\n"),
        Message(HELLO),
    ]);
}

#[test]
fn interim_204_and_304_responses_have_no_body() {
    check(&[
        GET,
        GET,
        GET,
        Message(b"HTTP/1.1 100 Continue\r\n\r\n"),
        Message(b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n"),
        Message(b"HTTP/1.1 204 No Content\r\n\r\n"),
        Message(b"HTTP/1.1 304 Not Modified\r\nContent-Length: 99\r\n\r\n"),
        Message(HELLO),
    ]);
}

#[test]
fn chunks_extensions_and_trailers() {
    check(&[
        GET,
        GET,
        Piece(b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\nTransfer-Encoding: gzip, Chunked\r\n\r\n"),
        Piece(b"A\r\n0\r\n\r\n56789\r\n"),
        Piece(b"1;name=value\r\nx\r\n"),
        Message(b"0\r\nDigest: none\r\n\r\n"),
        Message(HELLO),
    ]);
}

#[test]
fn uploads_are_objects_too() {
    check(&[
        Message(b"PUT /a HTTP/1.1\r\nContent-Length: 3, 3\r\n\r\nabc"),
        In(HELLO),
        Message(b"\r\nGET / HTTP/1.0\nHost: bare-line-feeds\n\n"),
        Piece(b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"),
        Piece(b"2\r\nab\r\n"),
        Message(b"0\r\n\r\n"),
    ]);
}

#[test]
fn an_upgrade_ends_http() {
    let accept = b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\n\r\n";
    check(&[GET, Message(accept), GET, Out(HELLO)]);
}

#[test]
fn an_upgrade_to_http2_is_followed_on_both_sides() {
    let accept = b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: h2c\r\n\r\n";
    check(&[
        GET,
        Message(accept),
        Piece(SETTINGS),
        In(HTTP2_PREFACE),
        Message(LAST_DATA),
    ]);
    let request = Message(b"GET / HTTP/1.1\r\nUpgrade: h2c\r\n\r\n");
    check(&[
        request,
        In(accept),
        In(SETTINGS),
        Out(HTTP2_PREFACE),
        Piece(SETTINGS),
    ]);
}

#[test]
fn tls_is_found_inside_connect() {
    check(&[
        In(b"CONNECT a:443 HTTP/1.1\r\n\r\n"),
        Message(b"HTTP/1.1 200 OK\r\n\r\n"),
        In(CLIENT_HELLO),
        Message(b"\x16\x03\x03\0\x02hi"),
    ]);
}

#[test]
fn http2_frames_whoever_speaks_first() {
    let (data, unknown) = (b"\0\0\x01\0\0\0\0\0\x01x", b"\0\0\0\xee\x01\0\0\0\0");
    check(&[
        In(HTTP2_PREFACE),
        Piece(SETTINGS),
        Piece(data),
        Piece(unknown),
        Message(LAST_DATA),
    ]);
    check(&[Piece(SETTINGS), In(HTTP2_PREFACE), Message(LAST_DATA)]);
    check(&[
        Out(HTTP2_PREFACE),
        Piece(SETTINGS),
        In(SETTINGS),
        Message(LAST_DATA),
    ]);
    check(&[
        In(SETTINGS),
        Out(HTTP2_PREFACE),
        Piece(SETTINGS),
        Message(LAST_DATA),
    ]);
}

#[test]
fn tls_records_until_one_is_malformed() {
    let (data, empty) = (b"\x17\x03\x03\0\x04data", b"\x17\x03\x03\0\0");
    for bad in [
        b"\x19\x03\x03\0\x01x",
        b"\x17\x04\x03\0\x01x",
        b"\x17\x03\x03\xff\xffx",
    ] {
        check(&[
            Message(CLIENT_HELLO),
            In(data),
            Message(data),
            Message(empty),
            Out(bad),
            Out(data),
        ]);
    }
}

#[test]
fn malformed_or_unsized_responses_end_detection() {
    for bad in [
        "HTTP/1.1 200 OK\r\n\r\n",
        "HTTP/1.1 200 OK\r\nContent-Length: -1\r\n\r\n",
        "HTTP/1.1 200 OK\r\nContent-Length: +0\r\n\r\n",
        "HTTP/1.1 200 OK\r\nContent-Length:\r\n\r\n",
        "HTTP/1.1 200 OK\r\nContent-Length: 99999999999999999999\r\n\r\n",
        "HTTP/1.1 200 OK\r\nContent-Length: 0\r\nContent-Length: 1\r\n\r\n",
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked, gzip\r\n\r\n",
        "HTTP/1.1 200 OK\r\nno colon\r\n\r\n",
        "HTTP/9.9 200 OK\r\nContent-Length: 0\r\n\r\n",
    ] {
        check(&[
            GET,
            GET,
            GET,
            Message(HELLO),
            Out(bad.as_bytes()),
            Out(HELLO),
        ]);
    }
    let chunked = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";
    for bad in ["xyz\r\n", "ffffffffffffffff\r\n", "1ffffffffffffffff\r\n"] {
        check(&[GET, GET, Piece(chunked), Out(bad.as_bytes()), Out(HELLO)]);
    }
}

#[test]
fn other_protocols_are_left_alone_without_a_buffer() {
    let endless_head = [b"GET / HTTP/1.1\r\nA: ".as_slice(), &[b'a'; 70_000]].concat();
    let pipeline = b"GET / HTTP/1.1\r\n\r\n".repeat(2000);
    for greeting in [
        b"SSH-2.0-x\r\n".as_slice(),
        b"220 mail\r\n",
        b"J\0\0",
        &endless_head,
        &pipeline,
    ] {
        let mut detector = Detector::default();
        detector.inbound(greeting);
        assert!(matches!(detector.protocol, Protocol::Unknown));
    }
    check(&[Out(&[0; 40])]);
}

proptest! {
    #[test]
    fn damaged_streams_give_the_same_ordered_boundaries_however_they_are_read(
        sample in prop::sample::select(vec![
            [HELLO, b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n\r\n", HELLO].concat(),
            b"HTTP/1.1 200 OK\r\nContent-Length: 18446744073709551615\r\n\r\n".to_vec(),
        ]),
        damage in prop::collection::vec((any::<prop::sample::Index>(), 9..127u8), 0..3),
        read in 1..40usize,
    ) {
        let mut stream = sample;
        for (at, byte) in damage {
            *at.get_mut(&mut stream) = if byte < 32 { b'\n' } else { byte };
        }
        let parts = [GET, GET, GET, Out(&stream)];
        let found = run(&parts, |_| false);
        prop_assert!(found.is_sorted_by(|a, b| a.end < b.end));
        prop_assert_eq!(run(&parts, |at| at % read == 0), found);
    }
}
