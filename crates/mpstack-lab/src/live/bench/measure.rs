//! One measurement on one chain.

use std::net::TcpStream;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::chain::{Chain, Service};
use crate::live::http::{Responder, Transfer};

const WARM_UP: Duration = Duration::from_millis(300);
/// So many clients open connections at once, which keeps the proxies busy.
const OPENERS: usize = 8;

pub struct Throughput {
    pub gbit: f64,
    pub cpu_seconds_per_gb: f64,
}

/// Of so many transfers together.
pub fn throughput(chain: &Chain, upload: bool, flows: usize, time: Duration) -> Result<Throughput> {
    let start = |_| {
        let client = chain.connect(Service::Bulk)?;
        anyhow::Ok(match upload {
            true => Transfer::upload(client)?,
            false => Transfer::download(client)?,
        })
    };
    let transfers = (0..flows).map(start).collect::<Result<Vec<_>>>()?;
    let received = || transfers.iter().map(Transfer::received).sum::<u64>();
    let throughput = watch(chain, time, || received() + chain.web.uploaded_bytes())?;
    transfers.into_iter().try_for_each(Transfer::stop)?;
    // What is still in the buffers must not run into the next measurement.
    sleep(WARM_UP / 3);
    Ok(throughput)
}

pub fn quic_throughput(chain: &Chain, time: Duration) -> Result<Throughput> {
    let transfer = chain.quic_download()?;
    let throughput = watch(chain, time, || transfer.received())?;
    transfer.stop()?;
    sleep(WARM_UP / 3);
    Ok(throughput)
}

fn watch(chain: &Chain, time: Duration, delivered: impl Fn() -> u64) -> Result<Throughput> {
    sleep(WARM_UP);
    let (started, bytes, cpu) = (Instant::now(), delivered(), chain.cpu_time()?);
    sleep(time);
    let gigabytes = (delivered() - bytes) as f64 / 1e9;
    Ok(Throughput {
        gbit: gigabytes * 8.0 / started.elapsed().as_secs_f64(),
        cpu_seconds_per_gb: (chain.cpu_time()? - cpu).as_secs_f64() / gigabytes,
    })
}

/// The median time of a small request and its response, in microseconds.
pub fn exchange_micros(chain: &Chain, time: Duration) -> Result<f64> {
    let mut client = chain.connect(Service::Small)?;
    let (started, mut times) = (Instant::now(), Vec::new());
    while times.is_empty() || started.elapsed() < time / 2 {
        let began = Instant::now();
        client.get(Responder::SIZE)?;
        times.push(began.elapsed().as_secs_f64() * 1e6);
    }
    Ok(median(times))
}

/// How many connections a second open, make one exchange and close.
pub fn connections_per_second(chain: &Chain, time: Duration) -> Result<f64> {
    let started = Instant::now();
    let counts = on_each_opener(|| {
        let mut count = 0u32;
        while started.elapsed() < time {
            open(chain)?;
            count += 1;
        }
        Ok(f64::from(count))
    })?;
    Ok(counts.iter().sum::<f64>() / started.elapsed().as_secs_f64())
}

/// Opens at least `count` connections, each with one exchange behind it.
pub fn open_many(chain: &Chain, count: usize) -> Result<Vec<TcpStream>> {
    let each = || {
        (0..count.div_ceil(OPENERS))
            .map(|_| open(chain))
            .collect::<Result<Vec<_>>>()
    };
    Ok(on_each_opener(each)?.into_iter().flatten().collect())
}

/// The larger share of a core that either proxy uses while nothing is sent, in percent.
pub fn idle_cpu_percent(chain: &Chain, time: Duration) -> Result<f64> {
    let times = || {
        chain
            .proxies
            .iter()
            .map(|proxy| proxy.cpu_time())
            .collect::<Result<Vec<_>>>()
    };
    let before = times()?;
    sleep(time);
    let used = times()?
        .into_iter()
        .zip(before)
        .map(|(after, before)| after - before);
    Ok(used.max().unwrap_or_default().div_duration_f64(time) * 100.0)
}

/// The larger resident memory of the two proxies, in bytes.
pub fn resident_bytes(chain: &Chain) -> Result<f64> {
    let mut sizes = chain.proxies.iter().map(|proxy| proxy.resident_bytes());
    sizes.try_fold(0.0, |largest, size| Ok(f64::max(largest, size? as f64)))
}

pub fn median(values: Vec<f64>) -> f64 {
    crate::stats::quantile(&values, 0.5)
}

fn open(chain: &Chain) -> Result<TcpStream> {
    let mut client = chain.connect(Service::Small)?;
    client.get(Responder::SIZE)?;
    Ok(client.into_stream())
}

fn on_each_opener<T: Send>(work: impl Fn() -> Result<T> + Sync) -> Result<Vec<T>> {
    thread::scope(|scope| {
        let openers: Vec<_> = (0..OPENERS).map(|_| scope.spawn(&work)).collect();
        let results = openers.into_iter().map(|opener| opener.join());
        results
            .map(|result| result.ok().context("a client panicked")?)
            .collect()
    })
}
