//! Frames with deadlines and priorities, objects that the writer ends, and peeking.

use std::io::ErrorKind;
use std::time::Duration;

use anyhow::Result;
use mpstack::{Event, Events, Frame, Stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};

use crate::support::*;

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// The id and size of the next object, and whether it was delivered.
async fn fate(events: &mut Events) -> (u64, u64, bool) {
    loop {
        match events.next().await.expect("the connection has ended") {
            Event::ObjectDelivered(object) => return (object.id, object.size, true),
            Event::FrameDropped(frame) => return (frame.id, frame.size, false),
            _ => {}
        }
    }
}

#[tokio::test(start_paused = true)]
async fn frames_leave_by_priority_and_late_ones_not_at_all() -> Result<()> {
    let pair = Pair::new().await?;
    let (mut near, mut far) = pair.connect().await?;
    let mut events = near.control().events();
    near.write_all(&[0; 200_000]).await?;
    let frames = [
        Frame::new(vec![1; 1000]),
        Frame::new(vec![2; 1000]).deadline(ms(10)),
        Frame::new(vec![3; 1000]).deadline(ms(900)).priority(1),
        Frame::new(vec![4; 500_000]).deadline(ms(120)),
        Frame::new(Vec::new()),
    ];
    for frame in frames {
        near.send_frame(frame).await?;
    }
    assert!(near.control().unsent()? > 600_000);
    near.write_all(&[5]).await?;
    near.send_frame(Frame::new(vec![6])).await?;
    near.shutdown().await?;

    let mut received = Vec::new();
    far.read_to_end(&mut received).await?;
    assert_eq!(
        received[200_000..],
        [&[3; 1000][..], &[1; 1000], &[5, 6]].concat()
    );
    let mut fates = Vec::new();
    for _ in 0..6 {
        fates.push(fate(&mut events).await);
    }
    fates.sort();
    let delivered: Vec<_> = fates.iter().map(|&(.., delivered)| delivered).collect();
    assert_eq!(delivered, [true, false, true, false, true, true]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_outage_drops_frames_on_time_and_bounds_what_waits() -> Result<()> {
    let pair = Pair::new().await?;
    let (mut near, _far) = pair.connect().await?;
    pair.links.iter().for_each(|link| link.cut());
    near.write_all(&[0; 100_000]).await?;
    sleep(ms(3000)).await;
    let mut events = near.control().events();
    let id = near
        .send_frame(Frame::new(vec![0; 10]).deadline(ms(50)))
        .await?;
    assert_eq!(timeout(ms(52), fate(&mut events)).await?, (id, 10, false));

    let flood = async { while near.send_frame(Frame::new(vec![0; 100_000])).await.is_ok() {} };
    assert!(timeout(ms(1000), flood).await.is_err());
    assert!(near.control().unsent()? < 2_000_000);
    let huge = near.send_frame(Frame::new(vec![0; 65 << 20])).await;
    assert_eq!(huge.unwrap_err().kind(), ErrorKind::InvalidInput);
    Ok(())
}

/// More frames than a reader's queue holds, of which every second one is too late.
const FLOOD: u64 = 40_000;

async fn flood(stream: &mut Stream) -> Result<()> {
    for index in 0..FLOOD {
        let deadline = ms(index % 2 * 60_000);
        (stream.send_frame(Frame::new(vec![0; 10]).deadline(deadline))).await?;
    }
    Ok(stream.acknowledged().await?)
}

#[tokio::test(start_paused = true)]
async fn a_slow_reader_hears_of_every_frame() -> Result<()> {
    let pair = Pair::new().await?;
    let (mut near, mut far) = pair.connect().await?;
    tokio::spawn(async move { far.read_to_end(&mut Vec::new()).await });
    let mut events = near.control().events();
    let reader = tokio::spawn(async move {
        let mut ids = Vec::new();
        for index in 0..FLOOD {
            ids.push(fate(&mut events).await.0);
            if index % 1000 == 0 {
                sleep(ms(500)).await;
            }
        }
        ids
    });
    flood(&mut near).await?;
    let mut ids = timeout(ms(60_000), reader).await??;
    ids.sort();
    assert!(ids.into_iter().eq(0..FLOOD));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_reader_that_stopped_holds_nobody_up_and_learns_what_it_missed() -> Result<()> {
    let pair = Pair::new().await?;
    let (mut near, mut far) = pair.connect().await?;
    tokio::spawn(async move { far.read_to_end(&mut Vec::new()).await });
    let start = tokio::time::Instant::now();
    flood(&mut near).await?;
    let mut events = near.control().events();
    timeout(start.elapsed() + ms(2000), flood(&mut near)).await??;
    assert_eq!(events.next().await, Some(Event::Missed(FLOOD - 16_384)));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn frames_that_wait_when_the_connection_fails_are_reported() -> Result<()> {
    let pair = Pair::new().await?;
    let (mut near, _far) = pair.connect().await?;
    let mut events = near.control().events();
    let id = near.send_frame(Frame::new(vec![0; 10])).await?;
    near.abort();
    assert_eq!(fate(&mut events).await, (id, 10, false));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_object_ends_where_the_writer_says() -> Result<()> {
    let pair = Pair::new().await?;
    let (mut near, _far) = pair.connect().await?;
    let mut events = near.control().events();
    for (declared, written) in [(Some(1000), 1029), (Some(5000), 0), (None, 300)] {
        let id = declared.map(|size| near.declare_object(size)).transpose()?;
        near.write_all(&pattern(written)).await?;
        let ended = near.control().end_object()?;
        assert_eq!(
            fate(&mut events).await,
            (id.unwrap_or(ended), written as u64, true)
        );
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn peeking_leaves_the_data_to_be_read() -> Result<()> {
    let pair = Pair::new().await?;
    let (mut near, mut far) = pair.connect().await?;
    let data = pattern(150_000);
    near.write_all(&data).await?;
    near.shutdown().await?;
    far.read_exact(&mut [0; 10]).await?;
    near.acknowledged().await?;
    let (mut peeked, mut read) = (vec![0; 200_000], Vec::new());
    let length = far.peek(&mut peeked).await?;
    far.read_to_end(&mut read).await?;
    assert!(peeked[..length] == data[10..] && read == data[10..]);
    assert_eq!(far.peek(&mut peeked).await?, 0);
    Ok(())
}
