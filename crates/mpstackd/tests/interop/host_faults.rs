//! Faults in which the host takes part: its addresses, its links, its MTU and the daemon's death.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use mpstack_lab::live::http::Transfer;
use mpstack_lab::live::testbed::{Direction, Family, Link, live_test};

use crate::errors::{expect_state, network_state, settled_states};
use crate::rig::*;

#[test]
fn an_uplink_with_a_new_address_carries_data_again() {
    live_test(|| {
        for_each([TO_LINUX, DAEMONS], |pairing| {
            Setup {
                nat: true,
                ..Setup::new(pairing)
            }
            .start()?
            .check(|rig| {
                let (_web, mut http) = (rig.serve()?, rig.http()?);
                rig.transfer_on_all(&mut http)?;
                rig.bed.client().ip("address delete 10.1.1.2/24 dev wan1
                    address add 10.1.1.77/24 dev wan1
                    route replace default via 10.1.1.1 dev wan1 metric 100")?;
                rig.transfer_on_all(&mut http)?;
                rig.expect_no_linux_errors()
            })
        })
    });
}

#[test]
fn an_uplink_with_a_new_nat_mapping_carries_data_again() {
    live_test(|| {
        for_each(
            product([TO_LINUX, DAEMONS], Family::ALL),
            |(pairing, family)| {
                Setup {
                    family,
                    nat: true,
                    ..Setup::new(pairing)
                }
                .start()?
                .check(|rig| {
                    let (_web, mut http) = (rig.serve()?, rig.http()?);
                    rig.transfer_on_all(&mut http)?;
                    rig.bed.renumber_nat(0, 1)?;
                    rig.transfer_on_all(&mut http)
                })
            },
        )
    });
}

#[test]
fn a_thousand_link_flaps_leak_nothing() {
    live_test(|| {
        let links = vec![Link::emulated(5.0, 2); 2];
        Setup {
            links,
            nat: true,
            ..Setup::new(DAEMONS)
        }
        .start()?
        .check(|rig| {
            let (_web, download) = (rig.serve()?, Transfer::download(rig.http()?)?);
            let flap = |times| -> Result<()> {
                for _ in 0..times {
                    rig.bed.client().ip("link set wan2 down
                        link set wan2 up
                        route replace default via 10.1.2.1 dev wan2 metric 200")?;
                    sleep(Duration::from_millis(3));
                }
                let before = rig.payload(1, Direction::Down)?;
                eventually("data on the link", || {
                    Ok(rig.payload(1, Direction::Down)? > before + 200_000)
                })
            };
            let usage = || -> Result<_> {
                let daemons = [&rig.client, &rig.server].into_iter().flatten();
                daemons
                    .map(|daemon| Ok((daemon.resident_bytes()?, daemon.open_descriptors()?)))
                    .collect::<Result<Vec<_>>>()
            };
            flap(20)?;
            let (state, before) = (network_state(rig.bed.client())?, usage()?);
            flap(1000)?;
            download.wait_for_more(200_000)?;
            for (before, after) in before.iter().zip(usage()?) {
                ensure!(
                    after.0 < before.0 + 4_000_000 && after.1 <= before.1,
                    "{before:?} grew to {after:?}"
                );
            }
            let now = network_state(rig.bed.client())?;
            ensure!(
                now.len() == state.len(),
                "routes and rules grew from {state:#?} to {now:#?}"
            );
            eventually("one subflow on each link", || {
                let status = status(rig.bed.client())?;
                Ok((0..2).all(|path| status["paths"][path]["subflows"] == 1))
            })?;
            Ok(download.stop()?)
        })
    });
}

/// Where a path's MTU drops to 1,300 bytes.
#[derive(Clone, Copy, Debug)]
enum Narrowing {
    Uplink,
    RouterWithIcmp,
    RouterInSilence,
}

#[test]
fn a_path_whose_mtu_shrinks_keeps_carrying_data() {
    let places = [
        Narrowing::Uplink,
        Narrowing::RouterWithIcmp,
        Narrowing::RouterInSilence,
    ];
    live_test(|| {
        for_each(product(places, Family::ALL), |(place, family)| {
            Setup {
                family,
                nat: true,
                ..Setup::new(DAEMONS)
            }
            .start()?
            .check(|rig| {
                let (_web, mut http) = (rig.serve()?, rig.http()?);
                rig.transfer_on_all(&mut http)?;
                let router = rig.bed.router();
                router.ip("link set port1 mtu 1300")?;
                if let Narrowing::Uplink = place {
                    rig.bed.client().ip("link set wan1 mtu 1300")?;
                } else {
                    // A device's MTU binds only what it sends, so this covers the way up.
                    let via = "dev servers mtu lock 1300 table 9";
                    router.ip(&format!(
                        "route add 10.9.0.0/24 {via}\nroute add fd00:9::/64 {via}"
                    ))?;
                    router.run("ip -4 rule add iif port1 table 9")?;
                    router.run("ip -6 rule add iif port1 table 9")?;
                }
                if let Narrowing::RouterInSilence = place {
                    router.nft(
                        "add chain inet router icmp_out { type filter hook output priority 0; }
                        add rule inet router icmp_out icmp type destination-unreachable drop
                        add rule inet router icmp_out icmpv6 type packet-too-big drop",
                    )?;
                }
                rig.transfer_on_all(&mut http)
            })
        })
    });
}

#[test]
fn a_killed_daemon_restarts_without_help_and_old_flows_fail() {
    live_test(|| {
        for_each(["client", "server"], |victim| {
            let mut before = Default::default();
            let mut rig = Setup {
                nat: true,
                ..Setup::new(DAEMONS)
            }
            .start_after(|bed| {
                before = settled_states(bed)?;
                Ok(())
            })?;
            rig.check(|rig| {
                let web = rig.serve()?;
                let download = Transfer::download(rig.http()?)?;
                download.wait_for_more(1_000_000)?;
                // Dropping a process sends it SIGKILL.
                *(if victim == "client" {
                    &mut rig.client
                } else {
                    &mut rig.server
                }) = None;
                rig.start_daemons()?;
                eventually("the old flow to fail", || {
                    Ok(download.has_ended() && web.connections() == 0)
                })?;
                let error = download.stop().err().map(|error| error.kind());
                ensure!(
                    error == Some(std::io::ErrorKind::ConnectionReset),
                    "it ended with {error:?}"
                );
                rig.transfer_on_all(&mut rig.http()?)?;

                for daemon in [&mut rig.client, &mut rig.server].into_iter().flatten() {
                    ensure!(daemon.terminate()?.success());
                }
                expect_state(rig.bed.client(), &before[0])?;
                expect_state(rig.bed.server(), &before[1])
            })
        })
    });
}
