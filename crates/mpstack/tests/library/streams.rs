//! A stream behaves like a TCP socket.

use std::future::poll_fn;
use std::io::{ErrorKind, IoSlice};
use std::time::Duration;

use anyhow::Result;
use mpstack::{Bytes, Event, Options, PathChange, Stack, Stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};

use crate::support::{Pair, SERVER, active, pattern};

#[tokio::test(start_paused = true)]
async fn each_direction_ends_by_itself_and_both_links_carry_data() -> Result<()> {
    let pair = Pair::new().await?;
    let (near, mut far) = pair.connect().await?;
    assert_eq!(
        (near.peer_addr(), near.local_addr()),
        (far.local_addr(), far.peer_addr())
    );
    let (mut from, mut to) = near.into_split();
    tokio::spawn(async move { to.write_all(&pattern(2_000_000)).await });

    let mut request = Vec::new();
    far.read_to_end(&mut request).await?;
    assert!(request == pattern(2_000_000));
    far.write_all(b"thanks").await?;
    far.shutdown().await?;
    assert_eq!(
        far.write(b"more").await.unwrap_err().kind(),
        ErrorKind::BrokenPipe
    );

    let mut answer = String::new();
    from.read_to_string(&mut answer).await?;
    assert_eq!(answer, "thanks");
    from.control().closed().await?;
    assert!(
        pair.client
            .uplinks()
            .iter()
            .all(|uplink| uplink.bytes_sent > 500_000)
    );
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn vectored_and_shared_writes_keep_their_order() -> Result<()> {
    let pair = Pair::new().await?;
    let (mut near, mut far) = pair.connect().await?;
    let slices = [&b"one "[..], b"", b"two "].map(IoSlice::new);
    assert_eq!(near.write_vectored(&slices).await?, 8);
    near.write_bytes(&mut Bytes::from("three")).await?;
    drop(near);

    assert_eq!(far.read_bytes(3).await?.unwrap(), "one");
    let mut chunks = Vec::new();
    while far.read_chunks(&mut chunks, 4).await? > 0 {}
    assert!(chunks.iter().all(|chunk| chunk.len() <= 4));
    assert_eq!(chunks.concat(), b" two three");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_write_loses_and_repeats_nothing() -> Result<()> {
    let options = Options::default()
        .send_buffer(50_000)
        .receive_buffer(50_000);
    let pair = Pair::with(Stack::builder().options(options)).await?;
    let (mut near, mut far) = pair.connect().await?;
    let reader = tokio::spawn(async move {
        let mut received = Vec::new();
        far.read_to_end(&mut received).await.map(|_| received)
    });
    let (mut data, mut cancellations) = (Bytes::from(pattern(500_000)), 0);
    while timeout(Duration::from_millis(7), near.write_bytes(&mut data))
        .await
        .is_err()
    {
        cancellations += 1;
    }
    near.shutdown().await?;
    assert!(cancellations > 5);
    assert!(reader.await?? == pattern(500_000));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_abort_is_an_error_for_reader_writer_and_watcher() -> Result<()> {
    let pair = Pair::new().await?;
    let (mut near, mut far) = pair.connect().await?;
    let control = far.control().clone();
    let watcher = tokio::spawn(async move { control.closed().await.unwrap_err() });
    near.write_all(b"last words").await?;
    near.acknowledged().await?;
    near.abort();

    assert_eq!(
        poll_fn(|cx| far.poll_failed(cx)).await.kind(),
        ErrorKind::ConnectionReset
    );
    assert_eq!(watcher.await?.kind(), ErrorKind::ConnectionReset);
    let mut received = Vec::new();
    assert_eq!(
        far.read_to_end(&mut received).await.unwrap_err().kind(),
        ErrorKind::ConnectionReset
    );
    assert_eq!(received, b"last words");
    assert!(far.write(b"anybody?").await.is_err());
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn dropping_a_stream_with_unread_data_resets_it() -> Result<()> {
    let pair = Pair::new().await?;
    let (mut near, far) = pair.connect().await?;
    near.write_all(b"unread").await?;
    near.acknowledged().await?;
    let control = far.control().clone();
    drop(far);
    assert_eq!(
        near.read_u8().await.unwrap_err().kind(),
        ErrorKind::ConnectionReset
    );
    assert_eq!(control.stats().unwrap_err().kind(), ErrorKind::NotConnected);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn failures_have_the_kinds_of_tcp() -> Result<()> {
    let options = Options::default().timeout(Duration::from_secs(5));
    let pair = Pair::with(Stack::builder().options(options).max_connections(2)).await?;
    let kind = async |address| pair.client.connect(address).await.unwrap_err().kind();
    assert_eq!(kind("10.9.0.2:81").await, ErrorKind::ConnectionRefused);
    assert_eq!(kind("10.9.0.3:80").await, ErrorKind::TimedOut);
    assert_eq!(kind("[fd00::1]:80").await, ErrorKind::NetworkUnreachable);

    let (mut near, _far) = pair.connect().await?;
    let _second = pair.connect().await?;
    assert_eq!(kind(SERVER).await, ErrorKind::QuotaExceeded);
    pair.links.iter().for_each(|link| link.cut());
    near.write_all(b"into the void").await?;
    assert_eq!(
        near.read_u8().await.unwrap_err().kind(),
        ErrorKind::TimedOut
    );
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn events_report_objects_and_paths() -> Result<()> {
    let pair = Pair::new().await?;
    let (mut near, mut far) = pair.connect().await?;
    tokio::spawn(async move { tokio::io::copy(&mut far, &mut tokio::io::sink()).await });
    let mut events = near.control().events();
    pair.links[0].cut();
    let id = near.declare_object(100_000)?;
    near.write_all(&pattern(100_000)).await?;
    sleep(Duration::from_secs(3)).await;
    assert_eq!(active(&near), ["10.1.2.2"]);
    drop(near);

    let (mut silent, mut delivered) = (Vec::new(), Vec::new());
    while let Some(event) = events.next().await {
        match event {
            Event::Path(path) if path.change == PathChange::Silent => silent.push(path.local.ip()),
            Event::ObjectDelivered(object) => delivered.push((object.id, object.size)),
            _ => {}
        }
    }
    assert_eq!(
        silent.first().map(ToString::to_string).as_deref(),
        Some("10.1.1.2")
    );
    assert_eq!(delivered, [(id, 100_000)]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_control_remembers_how_its_dropped_stream_ended() -> Result<()> {
    let pair = Pair::new().await?;
    let end_of = async |stream: Stream| {
        let control = stream.control().clone();
        drop(stream);
        control.closed().await.map_err(|error| error.kind())
    };

    let (mut near, far) = pair.connect().await?;
    far.abort();
    assert!(near.read_u8().await.is_err());
    assert_eq!(end_of(near).await, Err(ErrorKind::ConnectionReset));

    let (mut near, _far) = pair.connect().await?;
    near.write_all(b"under way").await?;
    assert_eq!(end_of(near).await, Err(ErrorKind::NotConnected));

    let (near, far) = pair.connect().await?;
    near.finish();
    far.finish();
    near.control().closed().await?;
    assert_eq!(end_of(near).await, Ok(()));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn data_lost_to_an_abort_is_not_acknowledged() -> Result<()> {
    let pair = Pair::new().await?;
    let (mut near, _far) = pair.connect().await?;
    near.write_all(b"never sent").await?;
    near.abort();
    let error = near.acknowledged().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionAborted);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_is_always_ready_lets_other_tasks_run() -> Result<()> {
    let pair = Pair::new().await?;
    let (mut near, far) = pair.connect().await?;
    drop(far);
    assert_eq!(near.read(&mut [0]).await?, 0);
    let other = tokio::spawn(async {});
    for _ in 0..1000 {
        assert_eq!(near.read(&mut [0]).await?, 0);
    }
    assert!(other.is_finished());
    Ok(())
}

/// Sends 300 kB over one link with these conditions, and returns the sender's subflow.
async fn upload_over(
    conditions: impl FnOnce(mpstack::memory::Link) -> mpstack::memory::Link,
) -> Result<mpstack::SubflowStats> {
    let pair = Pair::with(Stack::builder().options(Options::default().multipath(false))).await?;
    _ = conditions(pair.links[0].clone().rate(2_000_000));
    let options = pair
        .client
        .options()
        .congestion_control(mpstack::CongestionControl::Reno);
    let mut near = pair.client.connect_with(SERVER, options).await?;
    let (_far, _) = pair.listener.accept().await?;
    near.write_all(&pattern(300_000)).await?;
    near.acknowledged().await?;
    Ok(near.stats()?.subflows.remove(0))
}

#[tokio::test(start_paused = true)]
async fn in_memory_links_have_a_queue_loss_and_jitter() -> Result<()> {
    let (deep, ms) = (Duration::from_secs(10), Duration::from_millis);
    let bloated = upload_over(|link| link.queue(deep)).await?;
    assert!(bloated.srtt > ms(300) && bloated.bytes_retransmitted == 0);
    let shallow = upload_over(|link| link.queue(ms(10))).await?;
    assert!(shallow.srtt < ms(40) && shallow.bytes_retransmitted > 0);
    let lossy = upload_over(|link| link.queue(deep).loss(0.05)).await?;
    assert!(lossy.bytes_retransmitted > 5000);
    let jittery = upload_over(|link| link.queue(ms(10)).jitter(ms(80))).await?;
    assert!(jittery.srtt > ms(60));
    Ok(())
}
