//! What the tests share.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mpstack::memory::{Link, Network};
use mpstack::{Builder, Listener, Stack, Stream, SubflowState};
use mpstack_lab::live::testbed::{self, Namespace, Testbed, TestbedBuilder};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Runtime;

pub const SERVER: &str = "10.9.0.2:80";
const PATIENCE: Duration = Duration::from_secs(30);

pub fn pattern(length: usize) -> Vec<u8> {
    (0..length as u32)
        .map(|i| (i.wrapping_mul(0x9e37_79b9) >> 24) as u8)
        .collect()
}

/// A client with two in-memory links, and a server that listens.
pub struct Pair {
    pub client: Stack,
    pub server: Stack,
    pub listener: Listener,
    pub links: [Link; 2],
}

impl Pair {
    pub async fn new() -> Result<Self> {
        Self::with(Stack::builder()).await
    }

    pub async fn with(client: Builder) -> Result<Self> {
        let network = Network::new();
        let link = |name, subnet, ms| {
            network
                .link(name, [10, 1, subnet, 2])
                .delay(Duration::from_millis(ms))
                .rate(20_000_000)
        };
        let links = [link("wifi", 1, 5), link("lte", 2, 15)];
        let server = Stack::builder().build_in_memory(&[network.link("eth0", [10, 9, 0, 2])])?;
        let listener = server.listen(SERVER).await?;
        Ok(Self {
            client: client.build_in_memory(&links)?,
            server,
            listener,
            links,
        })
    }

    /// The client's end and the server's, with both subflows.
    pub async fn connect(&self) -> Result<(Stream, Stream)> {
        let near = self.client.connect(SERVER).await?;
        let (far, _) = self.listener.accept().await?;
        joined(&near, 2).await?;
        Ok((near, far))
    }
}

/// A namespace with a runtime whose threads are in it.
pub struct Machine<'a> {
    namespace: &'a Namespace,
    runtime: Runtime,
}

impl<'a> Machine<'a> {
    pub fn new(namespace: &'a Namespace) -> Result<Self> {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = namespace.enter(|| builder.worker_threads(2).enable_all().build())??;
        Ok(Self { namespace, runtime })
    }

    pub fn run<T: Send>(&self, work: impl Future<Output = Result<T>> + Send) -> Result<T> {
        let bounded = async { tokio::time::timeout(PATIENCE, work).await };
        self.namespace
            .enter(|| self.runtime.block_on(bounded))?
            .context("the test is stuck")?
    }

    pub fn stack(&self, builder: Builder) -> Result<Stack> {
        self.run(async { Ok(builder.build().await?) })
    }

    /// Starts a server that echoes at each of `addresses`.
    pub fn echo_server(&self, builder: Builder, addresses: &[&str]) -> Result<Stack> {
        let stack = self.stack(builder.accept_only(true))?;
        self.run(async {
            for address in addresses {
                tokio::spawn(serve_echo(stack.listen(*address).await?));
            }
            Ok(())
        })?;
        Ok(stack)
    }

    pub fn stop(&self, stack: &Stack) -> Result<()> {
        self.run(async { Ok(stack.shutdown(Duration::ZERO).await?) })
    }
}

pub fn two_veths() -> TestbedBuilder {
    Testbed::builder()
        .path(testbed::Link::Veth)
        .path(testbed::Link::Veth)
}

pub async fn serve_echo(listener: Listener) {
    while let Ok((stream, _)) = listener.accept().await {
        let (mut from, mut to) = stream.into_split();
        tokio::spawn(async move { tokio::io::copy(&mut from, &mut to).await });
    }
}

/// Sends `length` bytes to an echo server and checks what comes back.
pub async fn echo<S>(stream: &mut S, length: usize) -> Result<()>
where
    S: AsyncReadExt + AsyncWriteExt + Unpin,
{
    let (sent, mut received) = (pattern(length), vec![0; length]);
    let (mut from, mut to) = tokio::io::split(stream);
    tokio::try_join!(to.write_all(&sent), from.read_exact(&mut received))?;
    ensure!(sent == received, "the echo differs");
    Ok(())
}

/// The local addresses of the subflows that work, sorted.
pub fn active(stream: &Stream) -> Vec<String> {
    let subflows = stream
        .stats()
        .map(|stats| stats.subflows)
        .unwrap_or_default()
        .into_iter();
    let subflows = subflows.filter(|subflow| subflow.state == SubflowState::Active);
    let mut addresses: Vec<_> = subflows
        .map(|subflow| subflow.local.ip().to_string())
        .collect();
    addresses.sort();
    addresses
}

pub async fn joined(stream: &Stream, subflows: usize) -> Result<()> {
    until("the subflows have joined", || {
        active(stream).len() == subflows
    })
    .await
}

pub async fn until(what: &str, mut holds: impl FnMut() -> bool) -> Result<()> {
    let started = Instant::now();
    while !holds() {
        ensure!(
            started.elapsed() < PATIENCE / 2,
            "gave up waiting until {what}"
        );
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    Ok(())
}
