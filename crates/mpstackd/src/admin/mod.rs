//! `--admin`: the status page, `/status`, `/history` and `/metrics`. All of it is read-only.

mod datagrams;
mod history;
mod metrics;
mod paths;
mod query;
mod source;
pub mod speedtest;
mod status;
mod table;
mod totals;

use std::{convert::Infallible, sync::Arc, time::Duration};

use bytes::Bytes;
use http_body_util::Full;
use hyper::{
    Method, Request, Response, StatusCode,
    body::Incoming,
    header::{self, HeaderValue},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Semaphore,
    time::timeout,
};

use crate::net::{response, retry_accept, tcp};
pub use paths::Paths;
pub use query::query;
pub use source::Source;
pub use status::PathStatus;

const MAX_CLIENTS: usize = 64;
const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(5);

const PAGE: &str = concat!(
    include_str!("page.html"),
    "<script>\n",
    include_str!("page.js"),
    "</script>\n"
);

pub async fn serve(listener: TcpListener, source: Arc<Source>) {
    let room = Arc::new(Semaphore::new(MAX_CLIENTS));
    loop {
        let (socket, _) = retry_accept(|| listener.accept()).await;
        let Ok(seat) = room.clone().try_acquire_owned() else {
            continue;
        };
        let source = source.clone();
        tokio::spawn(async move {
            timeout(EXCHANGE_TIMEOUT, exchange(socket, &source))
                .await
                .ok();
            drop(seat);
        });
    }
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
        "/history" => response(
            StatusCode::OK,
            "application/json",
            source.history().to_json(),
        ),
        "/metrics" => response(
            StatusCode::OK,
            metrics::CONTENT_TYPE,
            metrics::render(&source.status()),
        ),
        _ => response(StatusCode::NOT_FOUND, text, "try /, /status or /metrics\n"),
    }
}
