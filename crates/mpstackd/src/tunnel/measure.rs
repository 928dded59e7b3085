//! Fills a channel with zeros, to measure what it can carry.

use std::{future::poll_fn, io, time::Duration};

use bytes::Bytes;
use tokio::time::{Instant, sleep, timeout};

use super::{Channel, records::MAX_PLAIN};
use crate::relay::{CHUNK, Framing};

/// Time for the controller to find the rate, in seconds and round trips, and then to average it.
const SETTLE: Duration = Duration::from_secs(2);
const SETTLE_ROUND_TRIPS: u32 = 10;
const MEASURE: Duration = Duration::from_secs(3);
/// A server takes part in one measurement no longer than this.
const LIMIT: Duration = Duration::from_secs(30);
/// What Ethernet, IPv4 and TCP with its options add to a segment. Providers count these too.
const HEADERS: f64 = 14.0 + 20.0 + 60.0;

/// The server's part, until the client resets the channel.
pub async fn serve(mut channel: Channel, is_download: bool) {
    timeout(LIMIT, run(&mut channel, is_download)).await.ok();
    channel.stream().abort();
}

/// The client's part. Returns Mbit/s on the wire.
pub async fn rate(mut channel: Channel, is_download: bool) -> io::Result<f64> {
    let control = channel.stream().control().clone();
    let carried = || {
        let stats = control.stats()?;
        let bytes = if is_download {
            stats.bytes_received
        } else {
            stats.bytes_acked
        };
        io::Result::Ok((bytes, Instant::now(), stats.subflows))
    };
    let watch = async {
        let slowest = carried()?.2.iter().map(|subflow| subflow.min_rtt).max();
        let settle = SETTLE + SETTLE_ROUND_TRIPS * slowest.unwrap_or_default();
        sleep(settle.min(LIMIT / 2)).await;
        let (before, began, _) = carried()?;
        sleep(MEASURE).await;
        let (after, ended, subflows) = carried()?;
        let mss = subflows.iter().map(|subflow| subflow.mss).max();
        let on_wire = (after - before) as f64 * (1.0 + HEADERS / mss.unwrap_or(u64::MAX) as f64);
        Ok(on_wire * 8e-6 / (ended - began).as_secs_f64())
    };
    // Resets the channel even if this future is dropped, so that the server stops sending.
    let _reset = super::channel::ResetOnDrop(Some(control.clone()));
    tokio::select! {
        rate = watch => rate,
        Err(error) = run(&mut channel, !is_download) => Err(error),
    }
}

async fn run(channel: &mut Channel, sends: bool) -> io::Result<()> {
    let zeros = Bytes::from(vec![0; 4 * MAX_PLAIN]);
    loop {
        if sends {
            let mut sealed = channel.encode(zeros.clone())?;
            while !sealed.is_empty() {
                poll_fn(|cx| channel.stream().poll_write_bytes(cx, &mut sealed)).await?;
            }
        } else if poll_fn(|cx| channel.poll_decode(cx, &mut Vec::new(), CHUNK)).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        tokio::task::coop::consume_budget().await;
    }
}
