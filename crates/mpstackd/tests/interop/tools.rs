//! Real programs, and a transfer long enough for sequence numbers to wrap.

use std::time::Duration;

use anyhow::{Result, ensure};
use mpstack_lab::live::http::check_pattern;
use mpstack_lab::live::testbed::{Direction, Link, live_test};

use crate::support::*;

fn expect_both_links(rig: &Rig, direction: Direction) -> Result<()> {
    let bytes = [rig.payload(0, direction)?, rig.payload(1, direction)?];
    ensure!(
        bytes.iter().all(|&bytes| bytes > 100_000),
        "the links carried {bytes:?}"
    );
    rig.expect_no_protocol_errors()
}

#[test]
fn curl_downloads_over_both_links() {
    live_test(|| {
        let rig = Setup::new(DAEMONS).start()?;
        let _web = rig.serve()?;
        let download = tempfile::NamedTempFile::new()?;
        let file = download.path().display().to_string();
        let url = format!("http://{FORWARD}/bytes/6000000");
        let mut curl = rig
            .bed
            .client()
            .spawn("curl", &["-qfsS", "--noproxy", "*", "-o", &file, &url])?;
        ensure!(curl.wait(PATIENCE)?.success(), "{}", curl.stderr());
        let body = std::fs::read(&file)?;
        ensure!(body.len() == 6_000_000, "{} bytes", body.len());
        check_pattern(0, &body)?;
        expect_both_links(&rig, Direction::Down)
    });
}

#[test]
fn iperf3_runs_each_way_over_both_links() {
    live_test(|| {
        for_each(
            [
                ("--reverse", Direction::Down),
                ("--parallel=3", Direction::Up),
            ],
            |(mode, direction)| {
                let setup = Setup {
                    client_flags: "--forward 127.0.0.1:5201=10.9.0.2:5202".into(),
                    server_flags: "--expose 10.9.0.2:5202=127.0.0.1:5201".into(),
                    ..Setup::new(DAEMONS)
                };
                setup.start()?.check(|rig| {
                    let server = rig
                        .bed
                        .server()
                        .spawn("iperf3", &["-s", "-B", "127.0.0.1", "--forceflush"])?;
                    server.wait_for_line("Server listening", PATIENCE)?;
                    let mut client = rig
                        .bed
                        .client()
                        .spawn("iperf3", &["-c", "127.0.0.1", "-t", "1", mode])?;
                    ensure!(
                        client.wait(PATIENCE)?.success(),
                        "{}{}",
                        client.stdout(),
                        client.stderr()
                    );
                    expect_both_links(rig, direction)
                })
            },
        )
    });
}

#[test]
fn five_gibibytes_arrive_intact() {
    live_test(|| {
        let setup = Setup {
            links: vec![Link::Veth; 2],
            ..Setup::new(DAEMONS)
        };
        setup.start()?.check(|rig| {
            let (_web, started) = (rig.serve()?, std::time::Instant::now());
            let mut received = 0;
            rig.http()?.get_while(5 << 30, |bytes| {
                received = bytes;
                started.elapsed() < Duration::from_secs(300)
            })?;
            ensure!(received == 5 << 30, "only {received} bytes in five minutes");
            rig.expect_no_protocol_errors()
        })
    });
}

#[test]
fn the_demo_runs_in_namespaces_and_on_loopback() {
    live_test(|| for_each([false, true], mpstack_lab::live::demo));
}
