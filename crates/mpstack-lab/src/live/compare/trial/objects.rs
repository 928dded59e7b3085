//! Timed objects, alone or beside a download.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::{EXCHANGE_BYTES, Measurement, Session, direction};
use crate::live::http::{HttpClient, Transfer};
use crate::scenario::Objects;
use crate::stats::millis;

pub fn run(session: &Session<'_>, objects: &Objects) -> Result<Measurement> {
    let mut client = session.connect()?;
    session.play(|| {
        time_objects(session, &mut client, objects, objects.warm)?;
        let before = session.traffic(direction(objects.upload))?;
        let times = time_objects(session, &mut client, objects, objects.count)?;
        let traffic = session.traffic_since(direction(objects.upload), &before)?;
        let mut measurement = Measurement::of_times(times).with_traffic(&traffic);
        measurement.goodput_mbit = measurement
            .mean_ms
            .map(|ms| objects.size as f64 * 8e-3 / ms);
        Ok(measurement)
    })
}

pub fn run_under_load(session: &Session<'_>) -> Result<Measurement> {
    const QUEUES_FILL: Duration = Duration::from_secs(3);
    let exchanges = Objects {
        count: 100,
        gap: Duration::from_millis(50),
        ..Objects::new(EXCHANGE_BYTES)
    };
    let (mut client, loader) = (session.connect()?, session.connect()?);
    session.play(|| {
        let download = Transfer::download(loader)?;
        sleep(QUEUES_FILL);
        let (started, before) = (Instant::now(), download.received());
        let times = time_objects(session, &mut client, &exchanges, exchanges.count)?;
        let bits = (download.received() - before) as f64 * 8.0;
        let goodput_mbit = Some(bits / 1e6 / started.elapsed().as_secs_f64());
        download.stop()?;
        Ok(Measurement {
            goodput_mbit,
            ..Measurement::of_times(times)
        })
    })
}

fn time_objects(
    session: &Session<'_>,
    client: &mut HttpClient,
    objects: &Objects,
    count: u32,
) -> Result<Vec<f64>> {
    // The server runs in this process, so its clock is ours.
    let response_began = || {
        session
            .web
            .last_response()
            .context("the server sent nothing")
    };
    let mut times = Vec::new();
    for _ in 0..count {
        let began = Instant::now();
        let time = if objects.upload {
            client.post(objects.size)?;
            // The server's small response stands in for a request: it takes the same one-way trip.
            if objects.request {
                began.elapsed()
            } else {
                response_began()? - began
            }
        } else {
            client.get(objects.size)?;
            if objects.request {
                began.elapsed()
            } else {
                response_began()?.elapsed()
            }
        };
        times.push(millis(time));
        sleep(objects.gap);
    }
    Ok(times)
}
