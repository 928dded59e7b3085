//! One QUIC transfer, alone or beside a TCP one.

use std::thread::sleep;
use std::time::Instant;

use anyhow::Result;

use super::{Measurement, Session};
use crate::live::http::Transfer;
use crate::live::udp::QuicTransfer;
use crate::scenario::Bulk;

pub fn run(session: &Session<'_>, bulk: &Bulk, beside_tcp: bool) -> Result<Measurement> {
    let http = session.connect()?;
    let (client, server) = (session.datagram_socket()?, session.datagram_server()?);
    session.play(|| {
        let quic = QuicTransfer::start(client, server, bulk.upload)?;
        let tcp = beside_tcp.then(|| match bulk.upload {
            true => Transfer::upload_to(http, &session.web),
            false => Transfer::download(http),
        });
        let tcp = tcp.transpose()?;
        let received = || [quic.received(), tcp.as_ref().map_or(0, Transfer::received)];
        let ramp = session.scenario.ramp(bulk);
        sleep(ramp);
        let (started, before) = (Instant::now(), received());
        sleep(bulk.duration - ramp);
        let (elapsed, after) = (started.elapsed(), received());
        let [ours, other] = [0, 1].map(|flow| (after[flow] - before[flow]) as f64);
        quic.stop()?;
        tcp.into_iter().try_for_each(Transfer::stop)?;
        Ok(Measurement {
            goodput_mbit: Some(ours * 8e-6 / elapsed.as_secs_f64()),
            quic_share: beside_tcp.then(|| ours / (ours + other).max(1.0)),
            ..Measurement::default()
        })
    })
}
