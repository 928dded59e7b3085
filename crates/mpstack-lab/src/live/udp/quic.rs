//! An endless transfer over quinn's QUIC, with its default CUBIC and RFC 9002's loss detection,
//! which takes three reordered packets for a loss.

use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, bail};
use quinn::rustls::{RootCertStore, pki_types::PrivatePkcs8KeyDer};
use quinn::{
    ClientConfig, Connection, Endpoint, EndpointConfig, ServerConfig, TokioRuntime, TransportConfig,
};
use tokio::{runtime::Runtime, task::JoinSet};

use crate::live::http::{check_pattern, pattern};

const SERVER_NAME: &str = "lab.test";
/// Enough that flow control never limits the rate on the lab's links.
const WINDOW: u32 = 16 << 20;

/// It runs until it is stopped or dropped.
#[derive(Debug)]
pub struct QuicTransfer {
    received: Arc<AtomicU64>,
    ends: JoinSet<Result<()>>,
    _runtime: Runtime,
}

impl QuicTransfer {
    /// Connects one socket to the other, and starts to send towards the client or from it.
    pub fn start(client: UdpSocket, server: UdpSocket, upload: bool) -> Result<Self> {
        let address = server.local_addr()?;
        Self::start_via(client, server, address, upload)
    }

    /// The same, where the client reaches the server at another address.
    pub fn start_via(
        client: UdpSocket,
        server: UdpSocket,
        address: SocketAddr,
        upload: bool,
    ) -> Result<Self> {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder.worker_threads(2).enable_all().build()?;
        let (client, server) = runtime.block_on(connect(client, server, address))?;
        let (sender, receiver) = if upload {
            (client, server)
        } else {
            (server, client)
        };
        let (received, mut ends) = (Arc::<AtomicU64>::default(), JoinSet::new());
        ends.spawn_on(send(sender), runtime.handle());
        ends.spawn_on(receive(receiver, Arc::clone(&received)), runtime.handle());
        Ok(Self {
            received,
            ends,
            _runtime: runtime,
        })
    }

    /// The bytes that have arrived in order.
    pub fn received(&self) -> u64 {
        self.received.load(Ordering::Relaxed)
    }

    /// Ends the transfer, and fails if it had already failed.
    pub fn stop(mut self) -> Result<()> {
        self.ends.try_join_next().unwrap_or(Ok(Ok(())))?
    }
}

/// The client's end of a new connection, and the server's.
async fn connect(
    client: UdpSocket,
    server: UdpSocket,
    address: SocketAddr,
) -> Result<(Connection, Connection)> {
    let identity = rcgen::generate_simple_self_signed([SERVER_NAME.into()])?;
    let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
    let mut roots = RootCertStore::empty();
    roots.add(identity.cert.der().clone())?;
    let mut transport = TransportConfig::default();
    (transport.stream_receive_window(WINDOW.into())).send_window(WINDOW.into());
    let transport = Arc::new(transport);

    let mut accepting = ServerConfig::with_single_cert(vec![identity.cert.into()], key.into())?;
    accepting.transport_config(Arc::clone(&transport));
    let mut dialling = ClientConfig::with_root_certificates(Arc::new(roots))?;
    dialling.transport_config(transport);
    let endpoint = |config, socket| {
        Endpoint::new(
            EndpointConfig::default(),
            config,
            socket,
            Arc::new(TokioRuntime),
        )
    };
    let (client, server) = (endpoint(None, client)?, endpoint(Some(accepting), server)?);

    let connecting = client.connect_with(dialling, address, SERVER_NAME)?;
    let accepted = tokio::spawn(async move {
        anyhow::Ok(
            server
                .accept()
                .await
                .context("the QUIC server closed")?
                .await?,
        )
    });
    let client = connecting.await.context("QUIC could not connect")?;
    Ok((client, accepted.await??))
}

async fn send(connection: Connection) -> Result<()> {
    let (mut stream, mut offset) = (connection.open_uni().await?, 0);
    loop {
        offset += stream.write(pattern(offset, 1 << 16)).await? as u64;
    }
}

async fn receive(connection: Connection, received: Arc<AtomicU64>) -> Result<()> {
    let mut stream = connection.accept_uni().await?;
    while let Some(chunk) = stream.read_chunk(usize::MAX, true).await? {
        check_pattern(chunk.offset, &chunk.bytes)?;
        received.fetch_add(chunk.bytes.len() as u64, Ordering::Relaxed);
    }
    bail!("the QUIC stream ended")
}
