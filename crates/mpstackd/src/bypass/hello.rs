//! The name in a connection's first bytes: a TLS hello's (RFC 6066 3), or an HTTP request's.

use hyper::http::uri::Authority;
use rustls::server::Acceptor;

/// A hello with post-quantum keys takes 2 kB.
pub const MAX_HELLO: usize = 16 << 10;
const TLS_HANDSHAKE: u8 = 22;
const METHODS: [&str; 8] = [
    "GET ",
    "HEAD ",
    "POST ",
    "PUT ",
    "DELETE ",
    "OPTIONS ",
    "PATCH ",
    "PROPFIND ",
];

/// What the bytes so far say.
#[derive(Debug, PartialEq)]
pub enum Reading {
    /// More may bring a name.
    Partial,
    /// The name, or that there is none.
    Complete(Option<String>),
}

/// Reads the start of a TCP stream.
pub fn read(bytes: &[u8]) -> Reading {
    let may_be = |method: &&str| method.bytes().zip(bytes).all(|(a, &b)| a == b);
    let reading = match bytes {
        [TLS_HANDSHAKE, ..] => tls(bytes),
        _ if METHODS.iter().any(may_be) => http(bytes),
        _ => Reading::Complete(None),
    };
    match reading {
        Reading::Partial if bytes.len() >= MAX_HELLO => Reading::Complete(None),
        reading => reading,
    }
}

/// Reads handshake messages without records, as QUIC carries them (RFC 9001 4).
pub(super) fn of_messages(messages: &[u8]) -> Reading {
    let [high, low] = (messages.len() as u16).to_be_bytes();
    match messages {
        [] => Reading::Partial,
        _ => read(&[&[TLS_HANDSHAKE, 3, 1, high, low], messages].concat()),
    }
}

fn tls(mut bytes: &[u8]) -> Reading {
    let mut acceptor = Acceptor::default();
    while !bytes.is_empty() {
        match acceptor.read_tls(&mut bytes).map(|_| acceptor.accept()) {
            Ok(Ok(None)) => {}
            Ok(Ok(Some(hello))) => {
                return Reading::Complete(hello.client_hello().server_name().map(String::from));
            }
            _ => return Reading::Complete(None),
        }
    }
    Reading::Partial
}

fn http(bytes: &[u8]) -> Reading {
    let mut headers = [httparse::EMPTY_HEADER; 128];
    let mut request = httparse::Request::new(&mut headers);
    match request.parse(bytes) {
        Ok(httparse::Status::Partial) => Reading::Partial,
        Ok(httparse::Status::Complete(_)) => {
            let host = request
                .headers
                .iter()
                .find(|it| it.name.eq_ignore_ascii_case("host"));
            let authority = host.and_then(|it| Authority::try_from(it.value).ok());
            let is_name = |host: &String| {
                host.trim_matches(['[', ']'])
                    .parse::<std::net::IpAddr>()
                    .is_err()
            };
            Reading::Complete(authority.map(|it| it.host().to_owned()).filter(is_name))
        }
        Err(_) => Reading::Complete(None),
    }
}

#[test]
fn only_what_may_yet_give_a_name_is_waited_for() {
    let named = Reading::Complete(Some("video.test".into()));
    assert_eq!(
        read(b"GET / HTTP/1.1\r\nhost: video.test:8080\r\n\r\n"),
        named
    );
    for partial in [
        &b""[..],
        b"GE",
        b"GET / HTTP/1.1\r\nHost: vid",
        b"\x16\x03\x01\x02\x00\x01",
    ] {
        assert_eq!(read(partial), Reading::Partial);
    }
    for nameless in [
        &b"SSH-2.0"[..],
        b"HELLO",
        b"\x16\xff\xff\0\x01x",
        b"GET / HTTP/1.1\r\nHost: [::1]\r\n\r\n",
    ] {
        assert_eq!(read(nameless), Reading::Complete(None));
    }
}
