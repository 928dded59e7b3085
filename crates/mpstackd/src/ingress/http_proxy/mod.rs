//! `--http-proxy`: CONNECT, and plain requests in absolute form (RFC 9112 3.2).

mod downstream;
mod head;
mod long_heads;
mod upload;

use std::{
    future::{pending, poll_fn},
    io,
    sync::Arc,
};

use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::{
    Method, Request, Response, StatusCode,
    body::Incoming,
    client::conn::http1::{self as client, SendRequest},
    server::conn::http1 as server,
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    io::Interest,
    net::{TcpListener, TcpStream},
    sync::Mutex,
    time::timeout,
};

use super::{Exit, Onward, REQUEST_TIMEOUT, serve_each};
use crate::{
    fair::{Device, Owner, Quota},
    net::{Destination, tcp},
    relay::EndIo,
    shared::Shared,
    tunnel::message::Refusal,
};
use downstream::{ClientIo, Cut, Download};
use head::address_to_client;
pub use head::{address_to_origin, destination};
use long_heads::{HeadLength, MAX_LONG_HEADS};
use upload::Upload;

const MAX_HEADERS: usize = 256;
const MAX_HEAD: usize = 128 * 1024;

type Body = Either<Download, Full<Bytes>>;

/// One client's connection.
struct ProxyConnection<'a> {
    socket: &'a TcpStream,
    device: Device,
    exit: &'a Exit,
    upstream: Mutex<Upstream>,
    cut: Cut,
    head: HeadLength,
}

/// The session's connection to a destination.
#[derive(Default)]
enum Upstream {
    #[default]
    None,
    Origin(Destination, SendRequest<Upload>),
    Connected(Box<Onward>),
}

pub async fn serve(shared: Arc<Shared>, listener: TcpListener, exit: Arc<Exit>) {
    let long_heads = Quota::new(MAX_LONG_HEADS);
    serve_each(&exit, listener, |socket, device| {
        connection(
            socket,
            device,
            shared.clone(),
            exit.clone(),
            long_heads.clone(),
        )
    })
    .await;
}

async fn connection(
    socket: TcpStream,
    device: Device,
    shared: Arc<Shared>,
    exit: Arc<Exit>,
    long_heads: Quota,
) -> io::Result<()> {
    let session = ProxyConnection {
        socket: &socket,
        device,
        exit: &exit,
        upstream: Mutex::default(),
        cut: Cut::default(),
        head: HeadLength::new(),
    };
    match Box::pin(session.serve(&shared, &long_heads)).await {
        Ok(Some((onward, early))) => onward.relay(socket, early).await,
        Ok(None) => {
            tcp::close(socket).await;
            Ok(())
        }
        Err(error) => {
            tcp::delivered(&socket).await;
            Err(error)
        }
    }
}

impl ProxyConnection<'_> {
    /// Serves requests until the client is done, or a CONNECT turns the connection into a flow.
    /// Returns that flow, and the bytes that were read behind its request.
    async fn serve(
        self,
        shared: &Shared,
        long_heads: &Quota,
    ) -> io::Result<Option<(Box<Onward>, Bytes)>> {
        let service = service_fn(|request| Box::pin(self.respond(request)));
        let io = TokioIo::new(ClientIo {
            socket: self.socket,
            cut: &self.cut,
            head: &self.head,
        });
        let mut http = server::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(REQUEST_TIMEOUT)
            .max_headers(MAX_HEADERS)
            .max_buf_size(MAX_HEAD)
            .half_close(true)
            .preserve_header_case(true)
            .auto_date_header(false)
            .serve_connection(io, service);
        let served = tokio::select! {
            biased;
            served = poll_fn(|cx| http.poll_without_shutdown(cx)) => served,
            // While it waits for the origin, hyper does not read from a client that may half-close.
            _ = self.socket.ready(Interest::ERROR) => {
                return Err(io::ErrorKind::ConnectionReset.into());
            }
            () = self.head.displaced(long_heads, Owner::local(self.device)) => {
                return Err(io::Error::other("too many long request heads are unfinished"));
            }
            () = shared.draining() => {
                std::pin::Pin::new(&mut http).graceful_shutdown();
                poll_fn(|cx| http.poll_without_shutdown(cx)).await
            }
        };
        // hyper has answered a malformed request itself, and an idle client has lost nothing. Any
        // other error cut a response short, and so ends in a reset.
        if let Err(error) = served
            && !(error.is_parse() || error.is_timeout())
        {
            return Err(io::Error::other(error));
        }
        // A copy, so that the flow does not keep hyper's whole buffer alive.
        let early = Bytes::copy_from_slice(&http.into_parts().read_buf);
        Ok(match std::mem::take(&mut *self.upstream.lock().await) {
            Upstream::Connected(onward) => Some((onward, early)),
            _ => None,
        })
    }

    async fn respond(&self, mut request: Request<Incoming>) -> hyper::Result<Response<Body>> {
        let in_body = self.head.on_complete();
        let Some(to) = destination(&request) else {
            let help = "this is a proxy: ask for an http:// URL, or CONNECT to a host and port";
            return Ok(explain(StatusCode::BAD_REQUEST, help));
        };
        let mut upstream = self.upstream.lock().await;
        let reusable = match std::mem::take(&mut *upstream) {
            Upstream::Origin(origin, mut sender)
                if origin == to && request.method() != Method::CONNECT =>
            {
                sender.ready().await.ok().map(|()| sender)
            }
            _ => None,
        };
        let reused = reusable.is_some();
        let mut sender = match reusable {
            Some(sender) => sender,
            None => match self.exit.open(self.device, &to).await {
                Err(refusal) => return Ok(explain(status_of(refusal), refusal)),
                Ok(onward) if request.method() == Method::CONNECT => {
                    *upstream = Upstream::Connected(Box::new(onward));
                    return Ok(Response::new(Either::Right(Full::default())));
                }
                Ok(onward) => speak_http(onward).await?,
            },
        };

        address_to_origin(&mut request);
        let (request, go_on) = Upload::gate(request, in_body);
        // A client need not wait for `100 Continue`.
        let body_begins = async {
            self.socket.peek(&mut [0]).await.ok();
            go_on.notify_one();
            pending().await
        };
        let response = tokio::select! {
            response = sender.send_request(request) => response,
            never = body_begins => never,
        };
        *upstream = Upstream::Origin(to, sender);
        match response {
            Ok(mut response) => {
                address_to_client(&mut response);
                Ok(response.map(|body| Either::Left(Download(body, self.cut.clone()))))
            }
            // The origin closed the connection as we reused it. Failing too makes the client retry.
            Err(error) if reused => Err(error),
            Err(error) => Ok(explain(
                StatusCode::BAD_GATEWAY,
                format!("the origin failed: {error}"),
            )),
        }
    }
}

async fn speak_http(onward: Onward) -> hyper::Result<SendRequest<Upload>> {
    let (sender, http) = client::Builder::new()
        .max_headers(MAX_HEADERS)
        .preserve_header_case(true)
        .handshake(TokioIo::new(EndIo::new(onward)))
        .await?;
    tokio::spawn(async move {
        if let Ok(parts) = http.without_shutdown().await
            && let Ok(Ok(onward)) = timeout(REQUEST_TIMEOUT, parts.io.into_inner().close()).await
        {
            onward.close().await;
        }
    });
    Ok(sender)
}

fn status_of(refusal: Refusal) -> StatusCode {
    match refusal {
        Refusal::NotAllowed => StatusCode::FORBIDDEN,
        Refusal::TimedOut => StatusCode::GATEWAY_TIMEOUT,
        Refusal::Busy => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::BAD_GATEWAY,
    }
}

fn explain(status: StatusCode, cause: impl std::fmt::Display) -> Response<Body> {
    crate::net::response(
        status,
        "text/plain; charset=utf-8",
        format!("mpstackd: {cause}\n"),
    )
    .map(Either::Right)
}
