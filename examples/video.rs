//! Video frames sent as objects, so that the SOS scheduler plans for each frame's last byte.
//!
//!     cargo run -p mpstack-examples --example video

use std::time::Duration;

use anyhow::Result;
use mpstack::memory::Network;
use mpstack::{Bytes, Event, Options, SchedulerKind, Stack, Stream};
use tokio::io::AsyncWriteExt;

const FRAMES: usize = 90;
const FRAME_INTERVAL: Duration = Duration::from_micros(33_333);
/// An encoder hands a frame over in slices. Only the declaration says that they belong together.
const SLICES: usize = 4;

async fn film(stream: &mut Stream) -> Result<()> {
    let mut clock = tokio::time::interval(FRAME_INTERVAL);
    for number in 0..FRAMES {
        clock.tick().await;
        let size = if number % 30 == 0 { 160_000 } else { 24_000 };
        stream.declare_object(size as u64)?;
        for _ in 0..SLICES {
            stream
                .write_bytes(&mut Bytes::from(vec![0; size / SLICES]))
                .await?;
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
    Ok(stream.shutdown().await?)
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn main() -> Result<()> {
    let network = Network::new();
    let wifi = network
        .link("wifi", [10, 0, 1, 2])
        .delay(Duration::from_millis(8))
        .rate(12_000_000);
    let lte = network
        .link("lte", [10, 0, 2, 2])
        .delay(Duration::from_millis(25))
        .rate(20_000_000);
    let camera = Stack::builder().build_in_memory(&[wifi, lte])?;
    let studio = Stack::builder().build_in_memory(&[network.link("eth0", [10, 9, 0, 2])])?;

    let listener = studio.listen("10.9.0.2:5000").await?;
    let options = Options::default().scheduler(SchedulerKind::Sos);
    let mut stream = camera.connect_with("10.9.0.2:5000", options).await?;
    let (mut screen, _) = listener.accept().await?;
    tokio::spawn(async move { tokio::io::copy(&mut screen, &mut tokio::io::sink()).await });

    let mut events = stream.control().events();
    film(&mut stream).await?;
    let mut delays = Vec::new();
    while let Some(event) = events.next().await {
        if let Event::ObjectDelivered(frame) = event {
            delays.push(frame.elapsed);
        }
    }

    assert_eq!(delays.len(), FRAMES);
    delays.sort();
    println!("{FRAMES} frames, from first byte written to last byte acknowledged:");
    println!(
        "  median {:?}, slowest {:?}",
        delays[FRAMES / 2],
        delays[FRAMES - 1]
    );
    Ok(())
}
