//! What a message's head says about its body (RFC 9112 6.3).

use std::{collections::VecDeque, mem::MaybeUninit};

use httparse::{Header, ParserConfig, Request, Response};

use super::{HTTP2_PREFACE, NextProtocol, reader::Body};

const MAX_HEADERS: usize = 256;

/// A request's method, as far as it changes the framing of the response.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Method {
    Head,
    Connect,
    Other,
}

pub(super) fn request(head: &[u8]) -> Option<(Method, Body)> {
    let mut headers = [MaybeUninit::uninit(); MAX_HEADERS];
    let mut request = Request::new(&mut []);
    let status = request.parse_with_uninit_headers(head, &mut headers).ok()?;
    let method = match request.method.filter(|_| status.is_complete())? {
        "HEAD" => Method::Head,
        "CONNECT" => Method::Connect,
        _ => Method::Other,
    };
    Some((method, body(request.headers, Some(Body::Length(0)))?))
}

/// Frames the answer to the oldest unanswered request, and sets `switch` if HTTP/1 ends with it.
pub(super) fn response(
    head: &[u8],
    unanswered: &mut VecDeque<Method>,
    we_request: bool,
    switch: &mut Option<NextProtocol>,
) -> Option<Body> {
    let mut headers = [MaybeUninit::uninit(); MAX_HEADERS];
    let mut response = Response::new(&mut []);
    let status = ParserConfig::default()
        .parse_response_with_uninit_headers(&mut response, head, &mut headers)
        .ok()?;
    let code = response.code.filter(|_| status.is_complete())?;
    if code == 101 {
        let is_http2 = values(response.headers, "upgrade").any(|v| v.eq_ignore_ascii_case(b"h2c"));
        let skip = if we_request { HTTP2_PREFACE.len() } else { 0 };
        *switch = Some(if is_http2 {
            NextProtocol::Http2 { skip }
        } else {
            NextProtocol::Unknown
        });
    }
    if code < 200 {
        return Some(Body::Length(0));
    }
    match (unanswered.pop_front()?, code) {
        (Method::Connect, 200..300) => {
            *switch = Some(NextProtocol::Tunnel);
            Some(Body::Length(0))
        }
        (Method::Head, _) | (_, 204 | 304) => Some(Body::Length(0)),
        // With neither header the body runs until the connection closes: it has no size to tell.
        _ => body(response.headers, None),
    }
}

fn body(headers: &[Header<'_>], otherwise: Option<Body>) -> Option<Body> {
    if let Some(coding) = values(headers, "transfer-encoding").last() {
        return coding
            .eq_ignore_ascii_case(b"chunked")
            .then_some(Body::Chunked);
    }
    let mut lengths = values(headers, "content-length").map(decimal);
    let Some(length) = lengths.next() else {
        return otherwise;
    };
    length
        .filter(|_| lengths.all(|other| other == length))
        .map(Body::Length)
}

/// The comma-separated values of every header with this name.
fn values<'a>(headers: &'a [Header<'a>], name: &'a str) -> impl Iterator<Item = &'a [u8]> {
    headers
        .iter()
        .filter(move |header| header.name.eq_ignore_ascii_case(name))
        .flat_map(|header| header.value.split(|&byte| byte == b','))
        .map(<[u8]>::trim_ascii)
}

fn decimal(digits: &[u8]) -> Option<u64> {
    str::from_utf8(digits)
        .ok()
        .filter(|text| !text.starts_with('+'))?
        .parse()
        .ok()
}
