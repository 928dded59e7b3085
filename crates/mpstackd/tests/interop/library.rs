//! The library against Linux, for what the daemon's flags and sockets do not show.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mpstack::{Options, Stack, SubflowState};
use mpstack_lab::live::testbed::{Family, Link, Testbed, Transport, live_test, server_ip};
use socket2::SockRef;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::support::*;

fn two_links() -> Result<Testbed> {
    let bed = Testbed::builder()
        .path(Link::Veth)
        .path(Link::Veth)
        .build()?;
    bed.prepare_linux_server()?;
    Ok(bed)
}

fn server(family: Family) -> SocketAddr {
    SocketAddr::new(server_ip(family), 80)
}

/// Runs `test` with a stack on the testbed's client.
fn with_stack(bed: &Testbed, test: impl AsyncFnOnce(&Stack) -> Result<()> + Send) -> Result<()> {
    bed.client().enter(|| {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_all().build()?.block_on(async {
            let stack = Stack::builder().build().await?;
            let outcome = timeout(PATIENCE, test(&stack)).await;
            stack.shutdown(Duration::ZERO).await?;
            outcome.context("the test ran out of time")?
        })
    })?
}

#[test]
fn a_link_without_ipv6_joins_by_the_peers_other_address() {
    live_test(|| {
        let bed = two_links()?;
        bed.client()
            .set_sysctl("net.ipv6.conf.wan2.disable_ipv6", "1")?;
        let _listener = bed.server().listen(Transport::Mptcp, "[::]:80".parse()?)?;
        with_stack(&bed, async |stack| {
            let options = Options::default().peer_addresses([server(Family::V4)]);
            let stream = stack.connect_with(server(Family::V6), options).await?;
            let sources = || {
                let subflows = stream.stats()?.subflows.into_iter();
                let active = subflows.filter(|subflow| subflow.state == SubflowState::Active);
                anyhow::Ok(active.map(|s| s.local.ip().to_string()).collect::<Vec<_>>())
            };
            while sources()?.len() < 2 {
                sleep(Duration::from_millis(10)).await;
            }
            sleep(Duration::from_millis(200)).await;
            ensure!(
                sources()? == ["fd00:1:1::2", "10.1.2.2"],
                "{:?}",
                sources()?
            );
            Ok(())
        })
    });
}

#[test]
fn icmp_errors_on_every_link_give_the_true_error() {
    let errors = [
        ("no-route", ErrorKind::NetworkUnreachable),
        ("host-unreachable", ErrorKind::HostUnreachable),
        ("port-unreachable", ErrorKind::ConnectionRefused),
    ];
    live_test(|| {
        for_each(product(errors, Family::ALL), |((with, kind), family)| {
            let bed = two_links()?;
            filter(&bed, &format!("tcp dport 80 reject with icmpx {with}"))?;
            with_stack(&bed, async |stack| {
                let error = stack.connect(server(family)).await.err();
                ensure!(
                    error.as_ref().is_some_and(|e| e.kind() == kind),
                    "{error:?}"
                );
                Ok(())
            })
        })
    });
}

#[test]
fn a_dropped_stream_outlasts_a_reader_that_pauses_past_its_timeout() {
    const SIZE: usize = 500_000;
    live_test(|| {
        for_each([Transport::Mptcp, Transport::Tcp], |transport| {
            let bed = two_links()?;
            let listener = bed.server().listen(transport, server(Family::V4))?;
            SockRef::from(&listener).set_recv_buffer_size(32 << 10)?;
            with_stack(&bed, async |stack| {
                let options = Options::default()
                    .timeout(Duration::from_secs(1))
                    .send_buffer(SIZE);
                let mut stream = stack.connect_with(server(Family::V4), options).await?;
                let (mut reader, _) = spawn_blocking(move || listener.accept()).await??;
                reader.shutdown(Shutdown::Write)?;
                stream.write_all(&[7; SIZE]).await?;
                drop(stream);
                sleep(Duration::from_secs(3)).await;
                reader.set_read_timeout(Some(PATIENCE))?;
                let read = spawn_blocking(move || reader.read_to_end(&mut Vec::new())).await??;
                ensure!(read == SIZE, "{read} bytes arrived");
                Ok(())
            })
        })
    });
}

#[test]
fn what_linux_sent_before_its_fin_is_read_after_its_reset() {
    live_test(|| {
        for_each([Transport::Mptcp, Transport::Tcp], |transport| {
            let bed = two_links()?;
            let listener = bed.server().listen(transport, server(Family::V4))?;
            with_stack(&bed, async |stack| {
                let mut stream = stack.connect(server(Family::V4)).await?;
                let (mut writer, _) = spawn_blocking(move || listener.accept()).await??;
                writer.write_all(&[7; 10_000])?;
                writer.shutdown(Shutdown::Write)?;
                while stream.stats()?.bytes_received < 10_000 {
                    sleep(Duration::from_millis(10)).await;
                }
                // Closing with unread data resets. By then the end has arrived, as it was sent first.
                stream.write_all(b"unread").await?;
                stream.acknowledged().await?;
                drop(writer);
                ensure!(stream.control().closed().await.is_err());
                ensure!(stream.read_to_end(&mut Vec::new()).await? == 10_000);
                Ok(())
            })
        })
    });
}
