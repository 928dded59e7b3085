//! A live video sender that follows the bandwidth and drops the frames that would be late.
//!
//!     cargo run -p mpstack-examples --example video

use std::time::Duration;

use anyhow::{Result, ensure};
use mpstack::memory::{Link, Network};
use mpstack::{Control, Event, Frame, Stack, Stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, sleep};

const FULL_RATE: u64 = 4_000_000;
const LOWEST_RATE: u64 = 300_000;
const FRAMES_PER_SECOND: u32 = 30;
const SECONDS: u32 = 20;
/// A frame that arrives later than this is late.
const LATE: Duration = Duration::from_millis(200);
/// Shorter than `LATE`, because the stack can only predict when a frame will arrive.
const DEADLINE: Duration = Duration::from_millis(160);
const TROUBLE_BEGINS: Duration = Duration::from_secs(5);

/// Stands in for an encoder: the frame's length, its number, and that number's low byte as filling.
fn encode(number: u32, bits_per_second: u64) -> Vec<u8> {
    let length = (bits_per_second / 8) as u32 / FRAMES_PER_SECOND;
    let filling = vec![number as u8; length as usize];
    [&length.to_be_bytes()[..], &number.to_be_bytes(), &filling].concat()
}

fn filmed_at(number: u32) -> Duration {
    Duration::from_secs(1) * number / FRAMES_PER_SECOND
}

/// 90% of the estimated bandwidth, less what drains the unsent bytes in a third of a second.
fn bit_rate(control: &Control) -> Result<u64> {
    let bandwidth = control.bandwidth()?.unwrap_or(FULL_RATE / 4);
    let waiting_bits = 8.0 * control.unsent()? as f64;
    Ok((0.9 * bandwidth as f64 - 3.0 * waiting_bits) as u64)
}

/// Returns the number of frames that were dropped.
async fn film(mut stream: Stream, start: Instant) -> Result<usize> {
    let control = stream.control().clone();
    let mut events = control.events();
    let dropped = tokio::spawn(async move {
        let mut dropped = 0;
        while let Some(event) = events.next().await {
            // A real encoder would stop referring to that frame.
            dropped += usize::from(matches!(event, Event::FrameDropped(_)));
        }
        dropped
    });
    for number in 0..SECONDS * FRAMES_PER_SECOND {
        tokio::time::sleep_until(start + filmed_at(number)).await;
        let picture = encode(number, bit_rate(&control)?.clamp(LOWEST_RATE, FULL_RATE));
        stream
            .send_frame(Frame::new(picture).deadline(DEADLINE))
            .await?;
    }
    stream.shutdown().await?;
    Ok(dropped.await?)
}

struct Shown {
    at: Duration,
    is_late: bool,
    is_full: bool,
}

async fn watch(mut stream: Stream, start: Instant) -> Result<Vec<Shown>> {
    let mut shown = Vec::new();
    while stream.peek(&mut [0]).await? > 0 {
        let (length, number) = (stream.read_u32().await?, stream.read_u32().await?);
        let mut filling = vec![0; length as usize];
        stream.read_exact(&mut filling).await?;
        ensure!(
            filling.iter().all(|&byte| byte == number as u8),
            "frame {number} is torn"
        );
        shown.push(Shown {
            at: start.elapsed(),
            is_late: start.elapsed() > filmed_at(number) + LATE,
            is_full: length == (FULL_RATE / 8) as u32 / FRAMES_PER_SECOND,
        });
    }
    Ok(shown)
}

/// Streams over two links. `trouble` is called on each with `true`, and `lasting` seconds later
/// with `false`.
async fn broadcast(name: &str, lasting: u64, trouble: fn(&Link, bool)) -> Result<()> {
    let network = Network::new();
    let links = [("wifi", 1, 8), ("lte", 2, 25)].map(|(name, subnet, ms)| {
        let link = network.link(name, [10, 0, subnet, 2]);
        link.delay(Duration::from_millis(ms)).rate(6_000_000)
    });
    let camera = Stack::builder().build_in_memory(&links)?;
    let studio = Stack::builder().build_in_memory(&[network.link("eth0", [10, 9, 0, 2])])?;
    let listener = studio.listen("10.9.0.2:5000").await?;
    let stream = camera.connect("10.9.0.2:5000").await?;
    let (screen, _) = listener.accept().await?;

    let (start, lasting) = (Instant::now(), Duration::from_secs(lasting));
    let weather = async {
        for (after, begins) in [(TROUBLE_BEGINS, true), (lasting, false)] {
            sleep(after).await;
            links.iter().for_each(|link| trouble(link, begins));
        }
        Ok(())
    };
    let (dropped, shown, ()) =
        tokio::try_join!(film(stream, start), watch(screen, start), weather)?;

    let late = shown.iter().filter(|frame| frame.is_late).count();
    let last_poor = shown.iter().rfind(|frame| frame.is_late || !frame.is_full);
    let back = last_poor.map(|frame| frame.at.saturating_sub(TROUBLE_BEGINS + lasting));
    let back = back.unwrap_or_default();
    println!(
        "{name}: {} frames shown, {late} of them late, {dropped} dropped; full rate again after {back:.1?}",
        shown.len()
    );
    ensure!(shown.len() + dropped == (SECONDS * FRAMES_PER_SECOND) as usize);
    ensure!(late * 50 < shown.len());
    ensure!(back < Duration::from_secs(3));
    Ok(())
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn main() -> Result<()> {
    let slow: fn(&Link, bool) =
        |link, begins| _ = link.clone().rate(if begins { 500_000 } else { 6_000_000 });
    let outage: fn(&Link, bool) = |link, begins| if begins { link.cut() } else { link.mend() };
    let slowly = broadcast("5 s at 1 Mbit/s", 5, slow).await;
    broadcast("2 s without links", 2, outage).await.and(slowly)
}
