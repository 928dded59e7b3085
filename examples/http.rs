//! A hyper server and client on mpstack streams, over two in-memory links.
//!
//!     cargo run -p mpstack-examples --example http

use std::time::Duration;

use anyhow::Result;
use http_body_util::{BodyExt, Empty, Full};
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use mpstack::memory::Network;
use mpstack::{Bytes, Listener, Stack};
use tokio::time::Instant;

const FILE_SIZE: usize = 4_000_000;

async fn serve(listener: Listener) -> Result<()> {
    let file = Bytes::from(vec![b'x'; FILE_SIZE]);
    loop {
        let (stream, _) = listener.accept().await?;
        let file = file.clone();
        let respond = service_fn(move |_| {
            let body = Full::new(file.clone());
            async { anyhow::Ok(Response::new(body)) }
        });
        let http = hyper::server::conn::http1::Builder::new();
        tokio::spawn(http.serve_connection(TokioIo::new(stream), respond));
    }
}

// With the clock paused, time on the links is exact and passes as fast as the processor allows.
#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn main() -> Result<()> {
    let network = Network::new();
    let wifi = network
        .link("wifi", [10, 0, 1, 2])
        .delay(Duration::from_millis(8))
        .rate(25_000_000);
    let lte = network
        .link("lte", [10, 0, 2, 2])
        .delay(Duration::from_millis(25))
        .rate(20_000_000);
    let phone = Stack::builder().build_in_memory(&[wifi, lte])?;
    let server = Stack::builder().build_in_memory(&[network.link("eth0", [10, 9, 0, 2])])?;
    tokio::spawn(serve(server.listen("10.9.0.2:80").await?));

    let stream = phone.connect("10.9.0.2:80").await?;
    // hyper takes the stream, so keep a handle for its statistics.
    let control = stream.control().clone();
    let (mut client, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);

    let started = Instant::now();
    let request = Request::get("/file")
        .header("host", "10.9.0.2")
        .body(Empty::<Bytes>::new())?;
    let body = client
        .send_request(request)
        .await?
        .collect()
        .await?
        .to_bytes();
    println!("fetched {} bytes in {:?}", body.len(), started.elapsed());
    assert_eq!(body.len(), FILE_SIZE);

    let subflows = control.stats()?.subflows;
    for subflow in &subflows {
        println!(
            "  {} bytes came to {}",
            subflow.bytes_received, subflow.local
        );
    }
    assert_eq!(
        subflows
            .iter()
            .filter(|subflow| subflow.bytes_received > 0)
            .count(),
        2
    );
    Ok(())
}
