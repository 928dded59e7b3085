//! An axum server and a hyper client on mpstack streams, over two in-memory links.
//!
//!     cargo run -p mpstack-examples --example http

use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::routing::get;
use http_body_util::{BodyExt, Empty};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use mpstack::memory::Network;
use mpstack::{Bytes, Control, HttpConnector, Stack};
use tokio::time::Instant;

const FILE_SIZE: usize = 4_000_000;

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
    let site = Router::new().route("/file", get(async || vec![b'x'; FILE_SIZE]));
    tokio::spawn(axum::serve(server.listen("10.9.0.2:80").await?, site).into_future());

    let client: Client<_, Empty<Bytes>> =
        Client::builder(TokioExecutor::new()).build(HttpConnector::new(phone));
    // The connector has no TLS, so it refuses an https URL rather than send it in the clear.
    assert!(
        client
            .get("https://10.9.0.2:80/file".parse()?)
            .await
            .is_err()
    );

    let started = Instant::now();
    let response = client.get("http://10.9.0.2/file".parse()?).await?;
    let control = response.extensions().get::<Control>().cloned();
    let control = control.context("the connector leaves it in every response")?;
    let body = response.collect().await?.to_bytes();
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
