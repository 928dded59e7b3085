//! Every scheduler and congestion control against Linux, and what they learn from the host.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mpstack::{CongestionControl, SchedulerKind};
use mpstack_lab::live::http::Transfer;
use mpstack_lab::live::testbed::{Link, live_test};
use serde_json::Value;

use crate::support::*;

fn moves_data_with_linux(flags: impl Iterator<Item = String>) -> Result<()> {
    for_each(product(flags, WITH_LINUX), |(flags, pairing)| {
        Setup {
            flags,
            ..Setup::new(pairing)
        }
        .start()?
        .check(|rig| {
            let _web = rig.serve()?;
            rig.transfer_on_all(&mut rig.http()?)?;
            rig.expect_no_protocol_errors()
        })
    })
}

#[test]
fn every_scheduler_moves_data_with_linux() {
    let flags = SchedulerKind::ALL
        .iter()
        .map(|name| format!("--scheduler {name}"));
    live_test(|| moves_data_with_linux(flags));
}

#[test]
fn every_congestion_control_moves_data_with_linux() {
    let flags = CongestionControl::ALL
        .iter()
        .map(|name| format!("--cc {name}"));
    live_test(|| moves_data_with_linux(flags));
}

#[test]
fn a_content_length_reaches_sos() {
    live_test(|| {
        let setup = Setup {
            flags: "--scheduler sos".into(),
            ..Setup::new(DAEMONS)
        };
        setup.start()?.check(|rig| {
            let (web, mut http) = (rig.serve()?, rig.http()?);
            // With the head alone in its write, only its Content-Length can tell the size.
            web.set_split_head(true);
            http.get(3_000_000)?;
            let status = status(rig.bed.server())?;
            let head = "HTTP/1.1 200 OK\r\nContent-Length: 3000000\r\n\r\n".len();
            ensure!(
                status["scheduler"] == "sos" && status["objects"]["largest"] == 3_000_000 + head
            );
            Ok(())
        })
    });
}

/// During an upload, the mean packets in the slow uplink's qdisc and the most that the daemon saw.
fn backlog_under(scheduler: &str) -> Result<(f64, u64)> {
    const SAMPLES: u32 = 30;
    let setup = Setup {
        links: vec![Link::emulated(100.0, 10), Link::emulated(20.0, 30)],
        flags: format!("--scheduler {scheduler} --cc cubic"),
        ..Setup::new(DAEMONS)
    };
    let limit = "tc qdisc add dev wan1 root tbf rate 10mbit burst 10kb latency 300ms";
    let rig = setup.start_after(|bed| bed.client().run(limit).map(drop))?;
    let (_web, upload) = (rig.serve()?, Transfer::upload(rig.http()?)?);
    sleep(Duration::from_secs(2));
    let (mut queued, mut seen) = (0.0, 0);
    for _ in 0..SAMPLES {
        let qdisc: Value =
            serde_json::from_str(&rig.bed.client().run("tc -s -j qdisc show dev wan1")?)?;
        queued += qdisc[0]["qlen"].as_f64().context("tc shows no qlen")?;
        let uplink = &status(rig.bed.client())?["paths"][0];
        seen = seen.max(uplink["local_queue"].as_u64().context("no local_queue")?);
        sleep(Duration::from_millis(100));
    }
    upload.stop()?;
    Ok((queued / f64::from(SAMPLES), seen))
}

#[test]
fn qaware_sees_the_qdisc_and_keeps_it_shorter() {
    live_test(|| {
        let (minrtt, _) = backlog_under("minrtt")?;
        let (qaware, seen) = backlog_under("qaware")?;
        println!("mean backlog in packets: minrtt {minrtt:.1}, qaware {qaware:.1}");
        ensure!(seen > 0, "qaware never saw a backlog");
        ensure!(
            qaware < 0.8 * minrtt,
            "{qaware} packets under qaware, {minrtt} under minrtt"
        );
        Ok(())
    });
}
