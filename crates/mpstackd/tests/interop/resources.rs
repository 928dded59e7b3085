//! Memory, descriptors and state stay bounded.

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mpstack_lab::live::http::{Responder, pattern};
use mpstack_lab::live::testbed::{Link, Process, live_test};

use crate::support::*;

fn bare(pairing: Pairing) -> Setup {
    Setup {
        links: vec![Link::Veth; 2],
        ..Setup::new(pairing)
    }
}

fn each_daemon<T>(rig: &Rig, measure: fn(&Process) -> Result<T>) -> Result<Vec<T>> {
    [&rig.client, &rig.server]
        .into_iter()
        .flatten()
        .map(measure)
        .collect()
}

fn expect_growth_below(rig: &Rig, before: &[u64], megabytes: u64) -> Result<()> {
    let after = each_daemon(rig, Process::resident_bytes)?;
    let bounded = after
        .iter()
        .zip(before)
        .all(|(after, before)| *after < before + megabytes * 1_000_000);
    ensure!(bounded, "resident bytes grew from {before:?} to {after:?}");
    Ok(())
}

/// Every tenth connection is abandoned: reset before its answer, or closed without a word.
fn short_connections(rig: &Rig, count: usize) -> Result<()> {
    const CLIENTS: usize = 5;
    for_each(0..CLIENTS, |_| {
        for index in 0..count / CLIENTS {
            let mut http = rig.http()?;
            match index % 20 {
                0 => drop(http),
                10 => {
                    http.request(Responder::SIZE)?;
                    reset(http.into_stream())?;
                }
                _ => http
                    .get(Responder::SIZE)
                    .with_context(|| format!("connection {index}"))?,
            }
        }
        Ok(())
    })
}

fn short_connections_leave_nothing(pairing: Pairing) -> Result<()> {
    let mut rig = bare(pairing).start_after(|bed| {
        [bed.client(), bed.server()].iter().try_for_each(|host| {
            // The kernel's own state for closed connections would otherwise use up the ports.
            host.set_sysctl("net.ipv4.tcp_max_tw_buckets", "0")
        })
    })?;
    rig.check(|rig| {
        let _responder = Responder::start(rig.listener()?)?;
        let descriptors = each_daemon(rig, Process::open_descriptors)?;
        short_connections(rig, 10_000)?;
        let memory = each_daemon(rig, Process::resident_bytes)?;
        short_connections(rig, 90_000)?;
        for host in [rig.bed.client(), rig.bed.server()] {
            eventually("every connection to end", || {
                let connections = &status(host)?["connections"];
                Ok(connections["open"] == 0 && connections["per_worker"] == serde_json::json!([0]))
            })?;
        }
        eventually("the descriptors to close", || {
            let open = each_daemon(rig, Process::open_descriptors)?;
            Ok(open
                .iter()
                .zip(&descriptors)
                .all(|(now, before)| now <= before))
        })?;
        expect_growth_below(rig, &memory, 10)
    })
}

#[test]
fn a_hundred_thousand_short_connections_leave_nothing_behind() {
    live_test(|| short_connections_leave_nothing(DAEMONS));
}

#[test]
fn short_connections_over_udp_leave_nothing_behind() {
    live_test(|| short_connections_leave_nothing(OVER_UDP));
}

#[test]
fn a_reader_that_stops_holds_back_the_writer_and_then_gets_everything() {
    live_test(|| {
        for_each(MULTIPATH.into_iter().chain([OVER_UDP]), |pairing| {
            bare(pairing).start()?.check(|rig| {
                let memory = each_daemon(rig, Process::resident_bytes)?;
                let (mut reader, mut writer) = rig.socket_pair()?;
                writer.set_write_timeout(Some(Duration::from_millis(700)))?;
                let mut written = 0;
                while let Ok(length) = writer.write(pattern(written, u64::MAX)) {
                    written += length as u64;
                    ensure!(written < 200_000_000, "nothing holds the writer back");
                }
                expect_growth_below(rig, &memory, 80)?;
                drop(writer);
                let mut received = Vec::new();
                std::io::Read::read_to_end(&mut reader, &mut received)?;
                ensure!(
                    received.len() as u64 == written,
                    "{} of {written} bytes",
                    received.len()
                );
                Ok(mpstack_lab::live::http::check_pattern(0, &received)?)
            })
        })
    });
}

#[test]
fn clients_are_served_among_many_handshakes_that_never_finish() {
    const MP_CAPABLE: &[u8] = &[30, 4, 0x01, 0x01];
    const MP_JOIN: &[u8] = &[30, 12, 0x10, 1, 1, 2, 3, 4, 5, 6, 7, 8];
    live_test(|| {
        // Without this rule the client's kernel would reset each of them, which frees the server.
        let ignore = "add rule inet router black_holes tcp dport 1000-29999 drop";
        for_each([FROM_LINUX, OVER_UDP], |pairing| {
            bare(pairing)
                .start_after(|bed| bed.router().nft(ignore))?
                .check(|rig| {
                    let (_web, sender) = (rig.serve()?, RawSender::new(rig)?);
                    let memory = each_daemon(rig, Process::resident_bytes)?;
                    for port in 1000..30_000 {
                        sender.send_syn(port, if port % 4 == 0 { MP_JOIN } else { MP_CAPABLE })?;
                        if port % 500 == 0 {
                            rig.http()?.get(20_000)?;
                        }
                    }
                    expect_growth_below(rig, &memory, 30)
                })
        })
    });
}
