//! Listeners and stacks begin and end cleanly.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use mpstack::{Builder, PathSpec, Stack, UplinkState};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, sleep, timeout};

use crate::support::{Pair, SERVER, pattern, until};

#[tokio::test(start_paused = true)]
async fn a_port_has_one_listener_and_is_free_after_it() -> Result<()> {
    let Pair {
        client,
        server,
        listener,
        ..
    } = Pair::new().await?;
    let kind = async |address| server.listen(address).await.unwrap_err().kind();
    assert_eq!(kind("0.0.0.0:80").await, ErrorKind::AddrInUse);
    assert_eq!(kind("10.9.0.3:80").await, ErrorKind::AddrNotAvailable);
    assert_ne!(server.listen("0.0.0.0:0").await?.local_addr().port(), 0);

    let mut unaccepted = client.connect(SERVER).await?;
    sleep(Duration::from_millis(100)).await;
    drop(listener);
    assert_eq!(
        unaccepted.read_u8().await.unwrap_err().kind(),
        ErrorKind::ConnectionReset
    );
    assert_eq!(
        client.connect(SERVER).await.unwrap_err().kind(),
        ErrorKind::ConnectionRefused
    );
    let _again = server.listen(SERVER).await?;
    client.connect(SERVER).await?;
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn several_tasks_can_accept() -> Result<()> {
    let Pair {
        client, listener, ..
    } = Pair::new().await?;
    let listener = Arc::new(listener);
    let accept = || {
        let listener = listener.clone();
        tokio::spawn(async move { listener.accept().await })
    };
    let (first, second) = (accept(), accept());
    let _streams = tokio::try_join!(client.connect(SERVER), client.connect(SERVER))?;
    assert_ne!(first.await??.1, second.await??.1);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_connect_leaves_nothing() -> Result<()> {
    let pair = Pair::new().await?;
    assert!(
        timeout(Duration::from_millis(1), pair.client.connect(SERVER))
            .await
            .is_err()
    );
    sleep(Duration::from_secs(1)).await;
    assert_eq!(pair.client.connection_count(), 0);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn what_was_written_arrives_after_stream_and_stack_are_dropped() -> Result<()> {
    let pair = Pair::new().await?;
    let (mut near, mut far) = pair.connect().await?;
    near.write_all(&pattern(60_000)).await?;
    drop((near, pair));
    let mut received = Vec::new();
    far.read_to_end(&mut received).await?;
    assert!(received == pattern(60_000));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn shutdown_waits_for_connections_and_then_resets_them() -> Result<()> {
    let pair = Pair::new().await?;
    let (near, far) = pair.connect().await?;
    let (mut lingering, mut kept) = pair.connect().await?;
    let started = Instant::now();
    tokio::spawn(async move {
        sleep(Duration::from_secs(1)).await;
        drop((near, far));
    });
    pair.server.shutdown(Duration::from_secs(5)).await?;
    assert!(started.elapsed() >= Duration::from_secs(5));
    assert_eq!(
        lingering.read_u8().await.unwrap_err().kind(),
        ErrorKind::ConnectionReset
    );
    assert_eq!(
        kept.read_u8().await.unwrap_err().kind(),
        ErrorKind::ConnectionAborted
    );
    assert!(pair.listener.accept().await.is_err());
    assert!(pair.server.listen("10.9.0.2:81").await.is_err());

    // The client's connections have all ended, although one stream is still held.
    let started = Instant::now();
    pair.client.shutdown(Duration::from_secs(5)).await?;
    assert!(started.elapsed() < Duration::from_secs(1));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn status_says_why_a_link_is_unused() -> Result<()> {
    let pair = Pair::with(Stack::builder().path(PathSpec::new("lte").backup(true))).await?;
    let states = || {
        pair.client
            .uplinks()
            .iter()
            .map(|uplink| uplink.state)
            .collect::<Vec<_>>()
    };
    let (mut near, mut far) = pair.connect().await?;
    assert_eq!(states(), [UplinkState::Up, UplinkState::Backup]);
    pair.links[0].cut();
    near.write_all(b"?").await?;
    far.read_u8().await?;
    until("the backup takes over", || {
        states() == [UplinkState::Silent, UplinkState::Up]
    })
    .await
}

#[tokio::test(start_paused = true)]
async fn settings_that_cannot_work_are_refused() -> Result<()> {
    let announce = |builder: Builder, host| builder.announce(([192, 0, 2, host], 0).into());
    for (builder, cause) in [
        (Stack::builder().workers(0), "workers"),
        ((1..=9).fold(Stack::builder(), announce), "at most 8"),
        (Stack::builder().announce("[::]:80".parse()?), "[::]:80"),
        (Stack::builder().deny_initial_joins(true), "no address"),
    ] {
        let error = builder.build_in_memory(&[]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains(cause), "{error}");
    }
    let rules = mpstack::InterceptRules::new();
    let rules = rules.source(("192.0.2.0".parse()?, 33), mpstack::Verdict::Leave);
    let refused = Pair::new().await?.client.intercept(rules).await;
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::InvalidInput);
    Ok(())
}
