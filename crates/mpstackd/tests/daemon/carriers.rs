//! Each link finds its own way through.

use std::time::{Duration, Instant};

use anyhow::Result;
use mpstack_lab::live::{
    http::{HttpClient, Transfer},
    testbed::live_test,
};
use serde_json::Value;

use crate::{rig::*, udp::*};

fn obstruct(rig: &Rig, rules: &str) -> Result<()> {
    (rig.bed.router()).nft(&format!(
        "table inet box {{ chain c {{ type filter hook forward priority -10; {rules}; }}; }}"
    ))
}

/// Waits until the link has brought another megabyte.
fn carries(rig: &Rig, path: usize) -> Result<Value> {
    let received = |status: &Value| status["paths"][path]["bytes_received"].as_u64().unwrap();
    let before = received(&status(rig.bed.client())?);
    rig.client_until(|status| received(status) > before + 1_000_000)
}

#[test]
fn a_link_that_strips_or_blocks_mptcp_moves_to_udp_inside_an_open_connection() {
    live_test(|| {
        let cases = [
            ("iifname port2 reset tcp option mptcp", ""),
            ("iifname port2 meta l4proto tcp drop", "--workers 2"),
            ("iifname port2 meta l4proto tcp reject with tcp reset", ""),
        ];
        in_parallel(cases, |&(rule, flags)| {
            let rig = Rig::slow()?;
            let _daemons = start(&rig, flags, &format!("{TRANSPARENT} --warm 1 {flags}"))?;
            rig.warmed(1)?;
            let downloads = [(); 2]
                .map(|()| Transfer::download(HttpClient::new(rig.socks(WEB).unwrap())).unwrap());
            obstruct(&rig, rule)?;
            rig.client_until(|status| status["paths"][1]["carrier"] == "udp")?;
            let status = carries(&rig, 1)?;
            assert!(status["paths"][1]["state"] == "up" && status["paths"][0]["carrier"] == "tun");

            rig.bed.cut(0)?;
            rig.fetch(100_000)?;
            assert!(is_bonded(outside(
                &bind(rig.lan(), "0.0.0.0:0")?,
                ECHO,
                1200
            )?));
            for download in downloads {
                download.wait_for_more(200_000)?;
                download.stop()?;
            }
            Ok(())
        })
    });
}

#[test]
fn ends_with_no_carrier_given_meet_whatever_the_other_has() {
    live_test(|| {
        let cases = [
            ("", "--carrier udp", "accept"),
            ("--carrier udp", "", "accept"),
            ("", "", "reset tcp option mptcp"),
            ("", "", "meta l4proto tcp drop"),
            ("", "", "tcp option mptcp exists drop"),
        ];
        in_parallel(cases, |&(server, client, rule)| {
            let rig = Rig::new()?;
            obstruct(&rig, rule)?;
            let _daemons = (
                rig.server(server)?,
                rig.client(&format!("--warm 2 {client}"))?,
            );
            rig.client_until(|status| {
                (0..2).all(|path| status["paths"][path]["carrier"] == "udp")
            })?;
            rig.warmed(2)?;
            let mut web = HttpClient::new(rig.socks(WEB)?);
            rig.bed.cut(0)?;
            Ok(web.get(100_000)?)
        })
    });
}

#[test]
fn a_link_whose_nat_goes_deaf_to_its_udp_port_takes_another() {
    live_test(|| {
        in_parallel(CARRIERS, |carrier| {
            let (rig, both) = (Rig::new()?, format!("--carrier {carrier}"));
            let _daemons = start(
                &rig,
                &both,
                &format!("{both} {TRANSPARENT} --path wan1 --warm 1"),
            )?;
            let (mut web, call) = (
                HttpClient::new(rig.socks(WEB)?),
                bind(rig.lan(), "0.0.0.0:0")?,
            );
            let first = outside(&call, ECHO, 160)?;
            let sockets = rig.bed.client().run("ss -Hnua src 10.1.1.2")?;
            let address = sockets.split_whitespace().nth(3).unwrap();
            let port = address.rsplit(':').next().unwrap();
            obstruct(&rig, &format!("udp dport {port} drop"))?;

            let deaf_at = Instant::now();
            rig.client_until(|status| {
                call.send_to(b"hello?", ECHO).ok();
                status["paths"][0]["udp"] != true
            })?;
            rig.client_until(|status| {
                status["datagrams"]["state"] == "udp" && status["paths"][0]["udp"] == true
            })?;
            web.get(100_000)?;
            assert_eq!(outside(&call, ECHO, 160)?, first);
            // Without a fresh port it would never return. The bound allows for a busy machine.
            assert!(deaf_at.elapsed() < Duration::from_secs(20));
            Ok(())
        })
    });
}
