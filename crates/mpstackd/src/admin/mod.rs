//! `--admin`: the status page, `/status`, `/history`, `/timeline` and `/metrics`. All of it is read-only.

pub mod control;
mod datagrams;
pub mod messages;
mod metrics;
mod paths;
mod query;
mod recorder;
pub mod remote;
mod source;
pub mod speedtest;
mod status;
mod table;
mod totals;

use std::{convert::Infallible, net::IpAddr, sync::Arc, time::Duration};

use bytes::Bytes;
use http_body_util::Full;
use hyper::{
    Method, Request, Response, StatusCode,
    body::Incoming,
    header::{self, HeaderValue},
    http::uri::Authority,
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{
    net::{TcpListener, TcpStream},
    time::timeout,
};

use crate::{
    config::HostName,
    fair::{Owner, Quota},
    net::{response, retry_accept, tcp},
};
pub use query::{present, query};
pub use source::Source;
pub use status::{PathStatus, Reload};

const MAX_CLIENTS: usize = 64;
const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(5);

const PAGE: &str = concat!(
    include_str!("page.html"),
    "<script>\n",
    include_str!("page.js"),
    "</script>\n"
);

pub async fn serve(listener: TcpListener, source: Arc<Source>) {
    let places = Quota::new(MAX_CLIENTS);
    loop {
        let (socket, peer) = retry_accept(|| listener.accept()).await;
        let (place, source) = (places.displace(Owner::stranger(peer.ip())), source.clone());
        tokio::spawn(async move {
            place
                .hold(timeout(EXCHANGE_TIMEOUT, exchange(socket, &source)))
                .await
        });
    }
}

/// A web page can point its own name at this port and then read it, unless names are checked (DNS
/// rebinding). No page has an address or `localhost` as its name, and a browser always sends one.
fn is_our_host(request: &Request<Incoming>, named: &[HostName]) -> bool {
    let is_ours = |host: &HeaderValue| {
        let Ok(authority) = Authority::try_from(host.as_bytes()) else {
            return false;
        };
        let host = authority.host().trim_matches(['[', ']']);
        let is_named = |name: HostName| name.0 == "localhost" || named.contains(&name);
        host.parse::<IpAddr>().is_ok() || host.parse().is_ok_and(is_named)
    };
    request.headers().get_all(header::HOST).iter().all(is_ours)
}

async fn exchange(mut socket: TcpStream, source: &Source) {
    let service =
        service_fn(|request| std::future::ready(Ok::<_, Infallible>(route(&request, source))));
    let mut http = http1::Builder::new();
    http.keep_alive(false)
        .half_close(true)
        .max_buf_size(64 * 1024);
    http.serve_connection(TokioIo::new(&mut socket), service)
        .await
        .ok();
    tcp::release(&socket);
}

fn route(request: &Request<Incoming>, source: &Source) -> Response<Full<Bytes>> {
    let text = "text/plain; charset=utf-8";
    if !is_our_host(request, &source.shared.settings().admin_host) {
        let help = "ask for this page by its address, or give its name in --admin-host\n";
        return response(StatusCode::FORBIDDEN, text, help);
    }
    if ![Method::GET, Method::HEAD].contains(request.method()) {
        let mut response = response(StatusCode::METHOD_NOT_ALLOWED, text, "use GET\n");
        response
            .headers_mut()
            .insert(header::ALLOW, HeaderValue::from_static("GET, HEAD"));
        return response;
    }
    match request.uri().path() {
        "/" => response(StatusCode::OK, "text/html; charset=utf-8", PAGE),
        "/status" => response(
            StatusCode::OK,
            "application/json",
            source.status().to_json(),
        ),
        "/history" => response(StatusCode::OK, "application/json", source.last_hour()),
        "/timeline" => {
            let seconds = request
                .uri()
                .query()
                .and_then(|it| it.strip_prefix("seconds=")?.parse().ok());
            response(
                StatusCode::OK,
                "application/json",
                source.timeline(seconds.unwrap_or(3600)),
            )
        }
        "/metrics" => response(
            StatusCode::OK,
            metrics::CONTENT_TYPE,
            metrics::render(&source.status()),
        ),
        _ => response(StatusCode::NOT_FOUND, text, "try /, /status or /metrics\n"),
    }
}
