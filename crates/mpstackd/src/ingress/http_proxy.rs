//! `--http-proxy`: CONNECT, and plain requests in absolute form (RFC 9112 3.2).

use std::{future::poll_fn, io, sync::Arc};

use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::{
    HeaderMap, Method, Request, Response, StatusCode, Uri, Version,
    body::Incoming,
    client::conn::http1::{self as client, SendRequest},
    header,
    server::conn::http1 as server,
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Mutex,
    time::timeout,
};

use super::{REQUEST_TIMEOUT, serve_each};
use crate::{
    daemon::Shared,
    net::{Destination, tcp},
    relay::{Flow, FlowIo},
    tunnel::{Channel, Client, message::Refusal},
};

const MAX_HEADERS: usize = 256;
const MAX_HEAD: usize = 128 * 1024;

type Body = Either<Incoming, Full<Bytes>>;

/// Where one client connection currently leads.
#[derive(Default)]
enum Upstream {
    #[default]
    None,
    Origin(Destination, SendRequest<Incoming>),
    Connected(Box<Flow<Channel>>),
}

pub async fn serve(shared: Arc<Shared>, listener: TcpListener, tunnel: Arc<Client>) {
    serve_each(shared.clone(), listener, |socket| {
        connection(socket, shared.clone(), tunnel.clone())
    })
    .await;
}

async fn connection(socket: TcpStream, shared: Arc<Shared>, tunnel: Arc<Client>) -> io::Result<()> {
    let (socket, connected) = Box::pin(serve_requests(socket, &shared, &tunnel)).await?;
    match connected {
        Some(flow) => tunnel.relay(socket, flow).await,
        None => tcp::close(socket),
    }
}

/// Serves requests until the client is done, or a CONNECT turns the connection into a flow.
async fn serve_requests(
    socket: TcpStream,
    shared: &Shared,
    tunnel: &Arc<Client>,
) -> io::Result<(TcpStream, Option<Flow<Channel>>)> {
    let upstream = Mutex::default();
    let service = service_fn(|request| Box::pin(respond(request, tunnel, &upstream)));
    let mut http = server::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(REQUEST_TIMEOUT)
        .max_headers(MAX_HEADERS)
        .max_buf_size(MAX_HEAD)
        .preserve_header_case(true)
        .auto_date_header(false)
        .serve_connection(TokioIo::new(socket), service);
    let served = tokio::select! {
        served = poll_fn(|cx| http.poll_without_shutdown(cx)) => served,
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
    let server::Parts { io, read_buf, .. } = http.into_parts();
    let Upstream::Connected(mut flow) = std::mem::take(&mut *upstream.lock().await) else {
        return Ok((io.into_inner(), None));
    };
    flow.send_early(&read_buf).await?;
    Ok((io.into_inner(), Some(*flow)))
}

async fn respond(
    mut request: Request<Incoming>,
    tunnel: &Arc<Client>,
    upstream: &Mutex<Upstream>,
) -> hyper::Result<Response<Body>> {
    let Some(to) = destination(&request) else {
        let help = "this is a proxy: ask for an http:// URL, or CONNECT to a host and port";
        return Ok(explain(StatusCode::BAD_REQUEST, help));
    };
    let mut upstream = upstream.lock().await;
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
        None => match tunnel.open(&to).await {
            Err(refusal) => return Ok(explain(status_of(refusal), refusal)),
            Ok(flow) if request.method() == Method::CONNECT => {
                *upstream = Upstream::Connected(Box::new(flow));
                return Ok(Response::new(Either::Right(Full::default())));
            }
            Ok(flow) => speak_http(flow, tunnel.clone()).await?,
        },
    };

    address_to_origin(&mut request);
    let response = sender.send_request(request).await;
    *upstream = Upstream::Origin(to, sender);
    match response {
        Ok(mut response) => {
            remove_hop_headers(response.headers_mut());
            *response.version_mut() = Version::HTTP_11;
            Ok(response.map(Either::Left))
        }
        // The origin closed an idle connection just then. Clients know to retry when we do too.
        Err(error) if reused => Err(error),
        Err(error) => Ok(explain(
            StatusCode::BAD_GATEWAY,
            format!("the origin failed: {error}"),
        )),
    }
}

async fn speak_http(
    flow: Flow<Channel>,
    tunnel: Arc<Client>,
) -> hyper::Result<SendRequest<Incoming>> {
    let (sender, http) = client::Builder::new()
        .max_headers(MAX_HEADERS)
        .preserve_header_case(true)
        .handshake(TokioIo::new(FlowIo::new(flow)))
        .await?;
    tokio::spawn(async move {
        if let Ok(parts) = http.without_shutdown().await
            && let Ok(Ok(channel)) = timeout(REQUEST_TIMEOUT, parts.io.into_inner().close()).await
        {
            tunnel.recycle(channel);
        }
    });
    Ok(sender)
}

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
    *request.version_mut() = Version::HTTP_11;
    remove_hop_headers(request.headers_mut());
    if let Some(host) = host_and_port(&uri).and_then(|host| host.parse().ok()) {
        request.headers_mut().insert(header::HOST, host);
    }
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

fn status_of(refusal: Refusal) -> StatusCode {
    match refusal {
        Refusal::NotAllowed => StatusCode::FORBIDDEN,
        Refusal::TimedOut => StatusCode::GATEWAY_TIMEOUT,
        Refusal::Busy => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::BAD_GATEWAY,
    }
}

fn explain(status: StatusCode, cause: impl std::fmt::Display) -> Response<Body> {
    crate::admin::response(
        status,
        "text/plain; charset=utf-8",
        format!("mpstackd: {cause}\n"),
    )
    .map(Either::Right)
}
