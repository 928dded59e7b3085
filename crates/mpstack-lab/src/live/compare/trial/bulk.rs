//! Bulk transfers, alone or beside Linux TCP flows.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::super::contender::{Kind, kernel_cc};
use super::super::rivals::RivalServer;
use super::{Measurement, Session, direction};
use crate::live::http::Transfer;
use crate::live::testbed::Traffic;
use crate::scenario::Bulk;

/// Long enough for two of BBR's ten-second cycles.
pub const FAIRNESS_TIME: Duration = Duration::from_secs(25);
const FAIRNESS_PORT: u16 = 82;

pub fn run(session: &Session<'_>, bulk: &Bulk) -> Result<Measurement> {
    let client = session.connect()?;
    session.play(|| {
        let transfer = match bulk.upload {
            true => Transfer::upload(client)?,
            false => Transfer::download(client)?,
        };
        let (goodput_mbit, traffic) = measure_after_ramp(session, bulk, &transfer)?;
        transfer.stop()?;
        let measurement = Measurement {
            goodput_mbit: Some(goodput_mbit),
            ..Measurement::default()
        };
        Ok(measurement.with_traffic(&traffic))
    })
}

pub fn run_beside_rivals(session: &Session<'_>) -> Result<Measurement> {
    let contender = session.contender;
    let daemon_cc = contender.settings.cc.unwrap_or_default();
    let cc = match contender.kind.has_daemon_server() {
        true => Some(kernel_cc(daemon_cc)),
        false => contender.linux_cc.as_deref(),
    };
    let client = session.connect()?;
    let server = RivalServer::start(&session.bed, session.bed.client(), FAIRNESS_PORT, cc)?;
    let rivals = (0..session.bed.paths()).map(|path| server.connect(path));
    let rivals = rivals.collect::<Result<Vec<_>>>()?;
    let bulk = Bulk {
        duration: FAIRNESS_TIME,
        upload: false,
    };
    session.play(|| {
        let rivals = rivals.into_iter().map(Transfer::download);
        let rivals = rivals.collect::<Result<Vec<_>, _>>()?;
        let transfer = Transfer::download(client)?;
        let (goodput_mbit, traffic) = measure_after_ramp(session, &bulk, &transfer)?;
        rivals
            .into_iter()
            .chain([transfer])
            .try_for_each(Transfer::stop)?;
        let ratios = traffic
            .iter()
            .map(|path| path.multipath as f64 / path.plain.max(1) as f64);
        Ok(Measurement {
            goodput_mbit: Some(goodput_mbit),
            rival_ratio: ratios.reduce(f64::max),
            path_bytes: traffic.iter().map(|path| path.multipath).collect(),
            ..Measurement::default()
        })
    })
}

/// The goodput and each path's traffic, leaving out the time in which the windows open.
fn measure_after_ramp(
    session: &Session<'_>,
    bulk: &Bulk,
    transfer: &Transfer,
) -> Result<(f64, Vec<Traffic>)> {
    let delivered = || transfer.received() + session.web.uploaded_bytes();
    let ramp = session.scenario.ramp(bulk);
    sleep(ramp);
    let (started, bytes) = (Instant::now(), delivered());
    let before = session.traffic(direction(bulk.upload))?;
    sleep(bulk.duration - ramp);
    let (read, elapsed) = (delivered() - bytes, started.elapsed());
    let traffic = session.traffic_since(direction(bulk.upload), &before)?;
    // Bytes that arrived out of order during the ramp are read after it, so count no more than was
    // sent after it.
    let sent = traffic.iter().map(|path| match session.contender.kind {
        Kind::Tcp => path.plain,
        _ => path.multipath - path.duplicate,
    });
    let mbit = read.min(sent.sum()) as f64 * 8e-6 / elapsed.as_secs_f64();
    Ok((mbit, traffic))
}
