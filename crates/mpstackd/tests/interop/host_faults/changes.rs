//! The host changes under the daemon: its addresses, its links, and the daemon's own death.

use std::io::{Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use mpstack_lab::live::http::Transfer;
use mpstack_lab::live::testbed::{Direction, Family, Link, Testbed, live_test};

use super::wait_for_state;
use crate::support::*;

#[test]
fn an_uplink_with_a_new_address_carries_data_again() {
    live_test(|| {
        for_each(OUR_CLIENT, |pairing| {
            Setup::behind_nat(pairing).start()?.check(|rig| {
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
        for_each(product(OUR_CLIENT, Family::ALL), |(pairing, family)| {
            Setup {
                family,
                ..Setup::behind_nat(pairing)
            }
            .start()?
            .check(|rig| {
                let (_web, mut http) = (rig.serve()?, rig.http()?);
                rig.transfer_on_all(&mut http)?;
                rig.bed.renumber_nat(0, 1)?;
                rig.transfer_on_all(&mut http)
            })
        })
    });
}

#[test]
fn a_thousand_link_flaps_leak_nothing() {
    live_test(|| {
        for_each(CARRIERS, |pairing| {
            let links = vec![Link::emulated(5.0, 2); 2];
            Setup {
                links,
                ..Setup::behind_nat(pairing)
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
                    let before = rig.frames(1, Direction::Down)?;
                    eventually("data on the link", || {
                        Ok(rig.frames(1, Direction::Down)? > before + 200_000)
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
        })
    });
}

#[test]
fn a_killed_daemon_restarts_without_help_and_old_flows_fail() {
    live_test(|| {
        for_each(
            product(CARRIERS, ["client", "server"]),
            |(pairing, victim)| {
                let mut before = Default::default();
                let mut rig = Setup::behind_nat(pairing).start_after(|bed| {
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
            },
        )
    });
}

/// A dying process frees its port before its device and its slot, so its successor takes another
/// slot. Conntrack would go on leading the old subflows to the first, where nobody resets them.
#[test]
fn a_successor_that_starts_before_the_killed_server_is_gone_cleans_up_after_it() {
    live_test(|| {
        let pairings = [DAEMONS, (End::PlainTcp, End::Daemon)];
        for_each(product(pairings, Family::ALL), |(pairing, family)| {
            let setup = Setup {
                family,
                ..Setup::behind_nat(pairing)
            };
            setup.start()?.check(|rig| {
                let web = rig.serve()?;
                let upload = Transfer::upload_to(rig.http()?, &web)?;
                upload.wait_for_more(1_000_000)?;
                rig.server = None;
                // These two stand in for what the dying process still holds.
                let slot = SocketAddr::from_abstract_name("mpstack/0")?;
                let lock = rig
                    .bed
                    .server()
                    .enter(|| UnixDatagram::bind_addr(&slot))??;
                rig.bed.server().ip("tuntap add mpstack0 mode tun")?;
                rig.start_daemons()?;
                rig.bed.server().ip("link delete mpstack0")?;
                drop(lock);

                eventually("the old flow to fail", || Ok(upload.has_ended()))?;
                eventually("the old table to go", || {
                    Ok(!rig
                        .bed
                        .server()
                        .run("nft list tables")?
                        .contains("mpstack0"))
                })?;
                rig.http()?.get(100_000)?;
                Ok(())
            })
        })
    });
}

/// The kernel sends about one ICMP error a second, and idle flows would provoke none.
#[test]
fn on_udp_every_flow_of_a_killed_daemon_fails_without_a_restart() {
    live_test(|| {
        let cases = product(Family::ALL, ["client", "server"]);
        for_each(cases, |(family, victim)| {
            let setup = Setup {
                family,
                ..Setup::behind_nat(OVER_UDP)
            };
            setup.start()?.check(|rig| {
                let mut survivors = Vec::new();
                let mut others = Vec::new();
                for _ in 0..50 {
                    let (mut client, mut server) = rig.socket_pair()?;
                    client.write_all(b"?")?;
                    server.read_exact(&mut [0])?;
                    let (survivor, other) = match victim {
                        "client" => (server, client),
                        _ => (client, server),
                    };
                    survivors.push(survivor);
                    others.push(other);
                }
                // Long enough for the probes that follow any data to end.
                sleep(Duration::from_secs(3));
                match victim {
                    "client" => rig.client = None,
                    _ => rig.server = None,
                }
                survivors[0].write_all(b"anyone there?")?;
                let killed = Instant::now();
                survivors.iter().try_for_each(expect_reset)?;
                ensure!(
                    killed.elapsed() < PATIENCE,
                    "it took {:?}",
                    killed.elapsed()
                );
                Ok(())
            })
        })
    });
}

#[test]
fn a_replugged_modem_keeps_its_counters() {
    live_test(|| {
        let setup = Setup {
            client_flags: "--path wan*".into(),
            ..Setup::new(OVER_UDP)
        };
        setup.start()?.check(|rig| {
            let (_web, mut http) = (rig.serve()?, rig.http()?);
            rig.transfer_on_all(&mut http)?;
            let before = wait_for_state(rig, "wan2", "up")?["bytes_received"].as_u64();
            rig.bed.unplug(1)?;
            rig.bed.client().ip("link set wan2 name gone")?;
            wait_for_state(rig, "wan2", "absent")?;
            rig.bed.client().ip("link set gone name wan2")?;
            rig.bed.plug(1)?;
            let after = wait_for_state(rig, "wan2", "up")?["bytes_received"].as_u64();
            ensure!(
                before > Some(0) && after >= before,
                "{before:?} became {after:?}"
            );
            Ok(())
        })
    });
}

#[test]
fn forwarding_and_the_device_come_back_when_switched_off() {
    live_test(|| {
        let router = |bed: &Testbed| bed.client().set_sysctl("net.ipv4.ip_forward", "1");
        Setup::new(TO_LINUX).start_after(router)?.check(|rig| {
            let (_web, mut http) = (rig.serve()?, rig.http()?);
            rig.bed.client().set_sysctl("net.ipv4.ip_forward", "0")?;
            rig.transfer_on_all(&mut http)?;
            rig.bed.client().ip("link set mpstack0 down")?;
            rig.transfer_on_all(&mut http)
        })
    });
}
