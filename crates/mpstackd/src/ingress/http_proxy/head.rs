//! What a proxy reads from the head of a message, and what it changes there.

use hyper::{
    HeaderMap, Method, Request, Response, Uri, Version,
    header::{self, HeaderValue},
};

use crate::net::Destination;

/// Where a proxy request leads, if it is one.
pub fn destination<B>(request: &Request<B>) -> Option<Destination> {
    let uri = request.uri();
    let authority = host_and_port(uri)?;
    let has_port = !authority.ends_with(']') && authority.contains(':');
    match (request.method() == Method::CONNECT, uri.scheme_str()) {
        (false, Some("http")) if !has_port => Destination::new(authority, 80),
        (false, Some("http")) | (true, None) => authority.parse().ok(),
        _ => None,
    }
}

fn host_and_port(uri: &Uri) -> Option<&str> {
    uri.authority()?.as_str().rsplit('@').next()
}

/// RFC 9112 3.2.2: the URL's host replaces any `Host` header, and only the path goes on.
pub fn address_to_origin<B>(request: &mut Request<B>) {
    let uri = std::mem::take(request.uri_mut());
    let query = uri
        .query()
        .map(|query| format!("?{query}"))
        .unwrap_or_default();
    *request.uri_mut() = format!("{}{query}", uri.path()).parse().unwrap_or_default();
    let version = std::mem::replace(request.version_mut(), Version::HTTP_11);
    pass_on(request.headers_mut(), version);
    if let Some(host) = host_and_port(&uri).and_then(|host| host.parse().ok()) {
        request.headers_mut().insert(header::HOST, host);
    }
}

/// Readies the head of the origin's response for the client.
pub fn address_to_client<B>(response: &mut Response<B>) {
    let version = std::mem::replace(response.version_mut(), Version::HTTP_11);
    pass_on(response.headers_mut(), version);
}

/// RFC 9110 7.6.3. `received` is the version in which the message came.
fn pass_on(headers: &mut HeaderMap, received: Version) {
    remove_hop_headers(headers);
    let via = match received {
        Version::HTTP_10 => "1.0 mpstackd",
        _ => "1.1 mpstackd",
    };
    headers.append(header::VIA, HeaderValue::from_static(via));
}

/// RFC 9110 7.6.1. `Transfer-Encoding` stays, since hyper frames the body anew by it.
fn remove_hop_headers(headers: &mut HeaderMap) {
    let values = headers
        .get_all(header::CONNECTION)
        .iter()
        .filter_map(|value| value.to_str().ok());
    let listed: Vec<String> = values
        .flat_map(|value| value.split(','))
        .map(|name| name.trim().to_owned())
        .collect();
    let always = [
        "connection",
        "keep-alive",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "upgrade",
    ];
    for name in listed.iter().map(String::as_str).chain(always) {
        headers.remove(name);
    }
}
