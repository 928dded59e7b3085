//! `mpstackd status`: asks a running daemon.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::{Request, client::conn::http1, header};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpStream, runtime, time::timeout};

use super::{status::Status, table};

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_SIZE: usize = 16 << 20;

/// The daemon's status as JSON or as a table.
pub fn query(admin: SocketAddr, json: bool) -> Result<String> {
    let runtime = runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let body = runtime
        .block_on(async { timeout(TIMEOUT, fetch(admin)).await.context("no answer")? })
        .with_context(|| {
            format!("no status from {admin} (does the daemon run with --admin {admin}?)")
        })?;
    present(&body, json).with_context(|| format!("what answers at {admin} is not mpstackd"))
}

/// `None` if `body` is no status.
pub fn present(body: &[u8], json: bool) -> Option<String> {
    let status = serde_json::from_slice::<Status>(body)
        .ok()
        .filter(|status| !status.role.is_empty())?;
    Some(if json {
        String::from_utf8_lossy(body).into_owned()
    } else {
        table::render(&status)
    })
}

async fn fetch(admin: SocketAddr) -> Result<Bytes> {
    let (mut sender, http) =
        http1::handshake(TokioIo::new(TcpStream::connect(admin).await?)).await?;
    tokio::spawn(http);
    let request = Request::get("/status").header(header::HOST, admin.to_string());
    let response = sender
        .send_request(request.body(Empty::<Bytes>::new())?)
        .await?;
    ensure!(
        response.status().is_success(),
        "it answered {}",
        response.status()
    );
    let body = Limited::new(response.into_body(), MAX_SIZE).collect().await;
    Ok(body.map_err(|error| anyhow!(error))?.to_bytes())
}
