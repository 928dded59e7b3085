//! An HTTP/2 service in TLS that tells the scheduler how large each response will be.
//!
//!     cargo run -p mpstack-examples --example http2
//!
//! The body comes piece by piece, as from a database or another server. With its size known, the far
//! link starts at once.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use h2::server::SendResponse;
use http::{Request, Response};
use mpstack::memory::Network;
use mpstack::{Bytes, Listener, Stack};
use tokio::time::{Instant, interval, sleep};
use tokio_rustls::rustls::pki_types::PrivatePkcs8KeyDer;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

const SIZE: usize = 1_000_000;
/// What the server gets in a millisecond, which is about what the two links carry.
const PIECE: usize = 23_500;
const WINDOW: u32 = 4 << 20;

async fn serve(listener: Listener, tls: TlsAcceptor) -> Result<()> {
    let (stream, _) = listener.accept().await?;
    // This handle keeps working after TLS and HTTP/2 have taken the stream.
    let control = stream.control().clone();
    let mut connection = h2::server::handshake(tls.accept(stream).await?).await?;
    while let Some((request, respond)) = connection.accept().await.transpose()? {
        if request.uri().path() == "/declared" {
            // Frames and records add 0.3%. A size that close is as good as the exact one.
            control.declare_object(SIZE as u64)?;
        }
        tokio::spawn(send_body(respond));
    }
    Ok(())
}

async fn send_body(mut respond: SendResponse<Bytes>) -> Result<()> {
    let mut body = respond.send_response(Response::new(()), false)?;
    let mut ticks = interval(Duration::from_millis(1));
    for start in (0..SIZE).step_by(PIECE) {
        ticks.tick().await;
        let end = SIZE.min(start + PIECE);
        body.send_data(vec![b'x'; end - start].into(), end == SIZE)?;
    }
    Ok(())
}

/// Both ends of TLS, with a new certificate that only this client trusts.
fn self_signed() -> Result<(TlsAcceptor, TlsConnector)> {
    let identity = rcgen::generate_simple_self_signed(["example.org".into()])?;
    let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
    let mut roots = RootCertStore::empty();
    roots.add(identity.cert.der().clone())?;
    #[allow(
        deprecated,
        reason = "it lacks post-quantum keys, which links in memory do not need"
    )]
    let provider = Arc::new(tokio_rustls::rustls::crypto::ring::default_provider());
    let server = ServerConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![identity.cert.into()], key.into())?;
    let client = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok((Arc::new(server).into(), Arc::new(client).into()))
}

/// The mean time of six responses, after five that warm a new connection up.
async fn mean_time(path: &str) -> Result<Duration> {
    let network = Network::new();
    let links = [("near", 1, 5), ("far", 2, 50)].map(|(name, subnet, ms)| {
        let link = network.link(name, [10, 0, subnet, 2]).rate(100_000_000);
        link.delay(Duration::from_millis(ms))
    });
    let client = Stack::builder().build_in_memory(&links)?;
    let server = Stack::builder().build_in_memory(&[network.link("eth0", [10, 9, 0, 2])])?;

    let (acceptor, tls) = self_signed()?;
    tokio::spawn(serve(server.listen("10.9.0.2:443").await?, acceptor));

    let stream = client.connect("10.9.0.2:443").await?;
    let stream = tls.connect("example.org".try_into()?, stream).await?;
    let (mut requests, connection) = h2::client::Builder::new()
        .initial_window_size(WINDOW)
        .initial_connection_window_size(WINDOW)
        .handshake::<_, Bytes>(stream)
        .await?;
    tokio::spawn(connection);

    let mut times = Vec::new();
    for _ in 0..11 {
        sleep(Duration::from_millis(150)).await;
        let request = Request::get(format!("https://example.org{path}")).body(())?;
        let (asked, mut received) = (Instant::now(), 0);
        let mut body = requests.send_request(request, true)?.0.await?.into_body();
        while received < SIZE {
            let piece = body.data().await.context("the body ends early")??;
            body.flow_control().release_capacity(piece.len())?;
            received += piece.len();
        }
        times.push(asked.elapsed());
    }
    Ok(times[5..].iter().sum::<Duration>() / 6)
}

// With the clock paused, time on the links is exact and passes as fast as the processor allows.
#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn main() -> Result<()> {
    let (plain, declared) = (mean_time("/").await?, mean_time("/declared").await?);
    println!("1 MB takes {plain:.1?}, and {declared:.1?} with its size declared");
    assert!(declared < plain.mul_f64(0.88));
    Ok(())
}
