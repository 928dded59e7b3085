//! Links that are silent, strip options, reset SYNs or draw ICMP errors while connections open.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use mpstack_lab::live::http::Transfer;
use mpstack_lab::live::testbed::{Direction, Link, live_test};

use crate::support::*;

fn expect_path_state(rig: &Rig, path: usize, state: &str) -> Result<()> {
    eventually(&format!("path {path} to be {state}"), || {
        Ok(status(rig.bed.client())?["paths"][path]["state"] == state)
    })
}

#[test]
fn connections_opened_while_both_links_are_silent_still_bond() {
    live_test(|| {
        for_each([TO_LINUX, OVER_UDP], |pairing| {
            Setup::new(pairing).start()?.check(|rig| {
                let _web = rig.serve()?;
                rig.bed.cut(0)?;
                rig.bed.cut(1)?;
                // Their SYNs are at every stage of the back-off when the links return.
                let mut clients = Vec::new();
                for _ in 0..6 {
                    clients.push(rig.http()?);
                    sleep(Duration::from_secs(1));
                }
                rig.bed.mend(0)?;
                rig.bed.mend(1)?;
                for http in &mut clients {
                    http.get(1000)?;
                }
                let fallbacks = &status(rig.bed.client())?["counters"]["fallbacks"];
                ensure!(fallbacks == 0, "{fallbacks} connections fell back");
                rig.transfer_on_all(&mut clients[0])
            })
        })
    });
}

#[test]
fn the_first_connection_bonds_the_clean_links_beside_a_first_one_that_strips() {
    live_test(|| {
        for_each([TO_LINUX, DAEMONS], |pairing| {
            let setup = Setup {
                links: vec![Link::emulated(40.0, 10); 3],
                ..Setup::new(pairing)
            };
            let mut rig =
                setup.start_after(|bed| filter(bed, "iifname port1 reset tcp option mptcp"))?;
            rig.check(|rig| {
                let _web = rig.serve()?;
                rig.transfer_on(&mut rig.http()?, Direction::Down, &[1, 2])?;
                expect_path_state(rig, 0, "strips-mptcp")
            })
        })
    });
}

#[test]
fn a_first_link_that_rejects_syns_is_passed_over_and_named() {
    let rejections = [
        ("tcp reset", "refused"),
        ("icmpx port-unreachable", "refused"),
        ("icmpx no-route", "unreachable"),
    ];
    live_test(|| {
        for_each(rejections, |(with, state)| {
            let rule = format!("iifname port1 meta l4proto tcp reject with {with}");
            let mut rig = Setup::new(TO_LINUX).start_after(|bed| filter(bed, &rule))?;
            rig.check(|rig| {
                let _web = rig.serve()?;
                for _ in 0..10 {
                    rig.http()?.get(30_000)?;
                }
                expect_path_state(rig, 0, state)
            })
        })
    });
}

#[test]
fn a_third_link_takes_over_under_a_limit_of_two_subflows() {
    live_test(|| {
        for_each(product(CARRIERS, [true, false]), |(pairing, downloads)| {
            let setup = Setup {
                links: [10, 10, 60].map(|rtt| Link::emulated(4.0, rtt)).into(),
                flags: "--max-subflows 2".into(),
                ..Setup::new(pairing)
            };
            setup.start()?.check(|rig| {
                let _web = rig.serve()?;
                let (transfer, direction) = match downloads {
                    true => (Transfer::download(rig.http()?)?, Direction::Down),
                    false => (Transfer::upload(rig.http()?)?, Direction::Up),
                };
                eventually("both of the first links to carry data", || {
                    Ok(rig.frames(0, direction)?.min(rig.frames(1, direction)?) > 100_000)
                })?;
                expect_path_state(rig, 2, "over-limit")?;
                rig.bed.cut(0)?;
                rig.bed.cut(1)?;
                eventually("the third link to carry data", || {
                    Ok(rig.frames(2, direction)? > 20_000)
                })?;
                Ok(transfer.stop()?)
            })
        })
    });
}

/// RFC 8684 3.3.2. Linux's data sequence numbers have 64 bits.
#[test]
fn linux_gets_only_long_data_acks() {
    live_test(|| {
        let mut rig = Setup::new(TO_LINUX).start_after(|bed| {
            bed.router()
                .nft("add counter inet router short\nadd counter inet router long")?;
            let dss = "tcp dport 80 tcp option @30,16,4 2 tcp option @30,30,2";
            filter(bed, &format!("{dss} 1 counter name short"))?;
            filter(bed, &format!("{dss} 3 counter name long"))
        })?;
        rig.check(|rig| {
            let _web = rig.serve()?;
            rig.transfer_on_all(&mut rig.http()?)?;
            let is_zero = |name| {
                let listing =
                    (rig.bed.router()).run(&format!("nft list counter inet router {name}"));
                listing.map(|listing| listing.contains("packets 0 "))
            };
            ensure!(is_zero("short")? && !is_zero("long")?);
            rig.expect_no_protocol_errors()
        })
    });
}
