//! RFC 8684's path management and failure signals, with the kernel in each role.

use std::io::{Read, Write};

use anyhow::{Context, Result, ensure};
use mpstack_lab::live::testbed::{Direction, Family, Link, client_ip, live_test};

use crate::support::*;

/// The kernel's counter of completed joins, which differs with its role.
fn joins(rig: &Rig) -> Result<u64> {
    rig.linux_counter(if rig.setup.pairing == TO_LINUX {
        "MPJoinAckRx"
    } else {
        "MPJoinSynAckRx"
    })
}

#[test]
fn every_uplink_joins_once() {
    live_test(|| {
        for_each(product(WITH_LINUX, [3, 8]), |(pairing, paths)| {
            let setup = Setup {
                links: vec![Link::emulated(8.0, 10); paths],
                ..Setup::behind_nat(pairing)
            };
            setup.start()?.check(|rig| {
                let _web = rig.serve()?;
                rig.transfer_on_all(&mut rig.http()?)?;
                ensure!(joins(rig)? == paths as u64 - 1, "{} joins", joins(rig)?);
                rig.expect_no_protocol_errors()
            })
        })
    });
}

#[test]
fn joins_past_the_servers_limit_are_refused_without_harm() {
    live_test(|| {
        for_each(WITH_LINUX, |pairing| {
            let setup = Setup {
                links: vec![Link::emulated(40.0, 10); 3],
                server_flags: "--max-subflows 2".into(),
                ..Setup::new(pairing)
            };
            setup
                .start_after(|bed| bed.server().ip("mptcp limits set subflows 1"))?
                .check(|rig| {
                    let (_web, mut http) = (rig.serve()?, rig.http()?);
                    let used = || {
                        (0..3)
                            .filter(|&path| {
                                rig.payload(path, Direction::Down)
                                    .is_ok_and(|bytes| bytes > 0)
                            })
                            .count()
                    };
                    eventually("a second path", || {
                        Ok(http.get(2_000_000).map(|()| used() >= 2)?)
                    })?;
                    http.get(2_000_000)?;
                    ensure!(used() == 2, "{} paths carried data", used());
                    Ok(())
                })
        })
    });
}

#[test]
fn an_announced_address_or_port_is_echoed_and_joined() {
    let announcements = [
        (Family::V4, "10.9.0.3", None),
        (Family::V4, "10.9.0.2", Some(8080)),
        (Family::V6, "fd00:9::3", None),
        (Family::V6, "fd00:9::3", Some(8080)),
    ];
    live_test(|| {
        for_each(
            product(MULTIPATH, announcements),
            |(pairing, (family, ip, port))| {
                let target = std::net::SocketAddr::new(ip.parse()?, port.unwrap_or(80));
                let announce = port.map_or(ip.to_owned(), |_| target.to_string());
                let setup = Setup {
                    family,
                    server_flags: format!("--announce {announce} --deny-initial-joins"),
                    ..Setup::new(pairing)
                };
                let mut rig = setup.start_after(|bed| {
                let server = bed.server();
                server.ip("address add 10.9.0.3/24 dev eth0\naddress add fd00:9::3/64 dev eth0 nodad")?;
                if pairing.1 == End::Linux {
                    server.set_sysctl("net.mptcp.allow_join_initial_addr_port", "0")?;
                    let port = port.map(|port| format!("port {port}")).unwrap_or_default();
                    server.ip(&format!("mptcp endpoint add {ip} {port} signal"))?;
                }
                let version = if family == Family::V4 { "ip" } else { "ip6" };
                bed.router().nft(&format!(
                    "add counter inet router joined
                    add rule inet router black_holes {version} saddr {ip} tcp sport {} meta length > 1000 counter name joined",
                    target.port()
                ))
            })?;
                rig.check(|rig| {
                    let (_web, mut http) = (rig.serve()?, rig.http()?);
                    eventually("data from the announced address", || {
                        http.get(1_000_000)?;
                        Ok(!rig
                            .bed
                            .router()
                            .run("nft list counter inet router joined")?
                            .contains("packets 0 "))
                    })?;
                    match pairing {
                        TO_LINUX => rig.wait_for_linux_counter("EchoAdd")?,
                        FROM_LINUX => rig.wait_for_linux_counter("AddAddr")?,
                        _ => {}
                    }
                    rig.expect_no_protocol_errors()
                })
            },
        )
    });
}

#[test]
fn a_removed_address_is_signalled_and_can_return() {
    live_test(|| {
        for_each(product(WITH_LINUX, 0..2), |(pairing, gone)| {
            Setup::new(pairing).start()?.check(|rig| {
                let (_web, mut http) = (rig.serve()?, rig.http()?);
                rig.transfer_on(&mut http, Direction::Down, &[0, 1])?;
                let (address, id) = (client_ip(gone, Family::V4), gone + 1);
                if pairing == TO_LINUX {
                    rig.bed.unplug(gone)?;
                    rig.wait_for_linux_counter("RmAddr")?;
                } else {
                    rig.bed
                        .client()
                        .ip(&format!("mptcp endpoint delete id {id}"))?;
                }
                http.get(1_000_000)?;
                let before = rig.payload(gone, Direction::Down)?;
                http.get(1_000_000)?;
                ensure!(
                    rig.payload(gone, Direction::Down)? == before,
                    "the server still sends to it"
                );

                if pairing == TO_LINUX {
                    rig.bed.plug(gone)?;
                } else {
                    rig.bed.client().ip(&format!(
                        "mptcp endpoint add {address} id {id} dev wan{id} subflow"
                    ))?;
                }
                rig.transfer_on_all(&mut http)?;
                rig.expect_no_linux_errors()
            })
        })
    });
}

#[test]
fn a_backup_carries_data_only_while_the_other_link_is_dead() {
    live_test(|| {
        for_each(MULTIPATH, |pairing| {
            let setup = Setup {
                nat: true,
                client_flags: "--path wan1 --path wan2,backup".into(),
                ..Setup::new(pairing)
            };
            let mut rig = setup.start_after(|bed| match pairing.0 {
                End::Linux => bed.client().ip("mptcp endpoint change id 2 backup"),
                _ => Ok(()),
            })?;
            rig.check(|rig| {
                let (_web, mut http) = (rig.serve()?, rig.http()?);
                http.get(1)?;
                eventually("the join", || {
                    Ok(rig.bed.traffic(1, Direction::Down)?.subflows > 0)
                })?;
                let on_backup = || {
                    anyhow::Ok(rig.payload(1, Direction::Down)? + rig.payload(1, Direction::Up)?)
                };
                http.get(1_000_000)?;
                http.post(1_000_000)?;
                ensure!(on_backup()? == 0, "{} bytes on the backup", on_backup()?);

                rig.bed.cut(0)?;
                rig.transfer_on(&mut http, Direction::Down, &[1])?;
                rig.bed.mend(0)?;
                eventually("the backup to rest", || {
                    let before = on_backup()?;
                    http.get(500_000)?;
                    http.post(500_000)?;
                    Ok(on_backup()? == before)
                })
            })
        })
    });
}

#[test]
fn mp_prio_from_linux_moves_a_download_off_a_path_and_back() {
    live_test(|| {
        Setup::new(FROM_LINUX).start()?.check(|rig| {
            let (_web, mut http) = (rig.serve()?, rig.http()?);
            rig.transfer_on(&mut http, Direction::Down, &[0, 1])?;
            rig.bed.client().ip("mptcp endpoint change id 2 backup")?;
            http.get(200_000)?;
            let before = rig.payload(1, Direction::Down)?;
            http.get(2_000_000)?;
            ensure!(
                rig.payload(1, Direction::Down)? == before,
                "the backup carried data"
            );
            rig.bed.client().ip("mptcp endpoint change id 2 nobackup")?;
            rig.transfer_on(&mut http, Direction::Down, &[0, 1])?;
            rig.expect_no_protocol_errors()
        })
    });
}

#[test]
fn mp_fastclose_is_sent_and_understood() {
    live_test(|| {
        for_each(
            product(WITH_LINUX, ["MPFastcloseTx", "MPFastcloseRx"]),
            |(pairing, counter)| {
                Setup::new(pairing).start()?.check(|rig| {
                    let (client, server) = rig.socket_pair()?;
                    let client_quits = (pairing.0 == End::Linux) == (counter == "MPFastcloseTx");
                    let (mut quitter, mut other) = if client_quits {
                        (client, server)
                    } else {
                        (server, client)
                    };
                    quitter.write_all(b"ping")?;
                    other.read_exact(&mut [0; 4])?;
                    other.write_all(b"left unread")?;
                    quitter.read_exact(&mut [0; 1])?;
                    eventually("the join", || Ok(joins(rig)? > 0))?;
                    reset(quitter)?;
                    expect_reset(&other)?;
                    rig.wait_for_linux_counter(counter)
                })
            },
        )
    });
}

#[test]
fn rewritten_payload_costs_a_subflow_and_no_data() {
    live_test(|| {
        for_each(
            product(WITH_LINUX, [Direction::Down, Direction::Up]),
            |(pairing, direction)| {
                Setup::new(pairing)
                    .start_after(ask_for_checksums)?
                    .check(|rig| {
                        let (_web, mut http) = (rig.serve()?, rig.http()?);
                        rig.transfer_on_all(&mut http)?;
                        rig.bed.corrupt_next_segment(1, direction);
                        let linux_receives =
                            (pairing.0 == End::Linux) == (direction == Direction::Down);
                        let counter = if linux_receives {
                            "MPFailTx"
                        } else {
                            "MPFailRx"
                        };
                        eventually(counter, || {
                            rig.transfer_on(&mut http, direction, &[0])?;
                            Ok(rig.linux_counter(counter)? > 0)
                        })?;
                        Ok(http.get(500_000).and_then(|()| http.post(500_000))?)
                    })
            },
        )
    });
}

/// RFC 8684 3.7: the only subflow falls back to TCP, and the rewritten byte then gets through.
#[test]
fn rewritten_payload_on_the_only_subflow_falls_back() {
    live_test(|| {
        for_each(
            product(WITH_LINUX, [Direction::Down, Direction::Up]),
            |(pairing, direction)| {
                let setup = Setup {
                    links: vec![Link::emulated(40.0, 10)],
                    ..Setup::new(pairing)
                };
                setup.start_after(ask_for_checksums)?.check(|rig| {
                    let linux_receives =
                        (pairing.0 == End::Linux) == (direction == Direction::Down);
                    // Linux sends nothing more after its own infinite mapping, to Linux either.
                    let size = if linux_receives { 2_000_000 } else { 20_000 };
                    let (client, server) = rig.socket_pair()?;
                    let (mut from, mut to) = match direction {
                        Direction::Up => (client, server),
                        Direction::Down => (server, client),
                    };
                    from.write_all(b"ping")?;
                    to.read_exact(&mut [0; 4])?;
                    to.write_all(b"pong")?;
                    from.read_exact(&mut [0; 4])?;
                    rig.bed.corrupt_next_segment(0, direction);
                    let mut received = vec![0; size];
                    std::thread::scope(|scope| {
                        scope.spawn(|| from.write_all(&vec![0; size]));
                        to.read_exact(&mut received)
                    })?;
                    ensure!(received.iter().filter(|&&byte| byte != 0).count() == 1);
                    let daemon = rig
                        .client
                        .as_ref()
                        .or(rig.server.as_ref())
                        .context("no daemon")?;
                    daemon.wait_for_log("falling back to plain TCP", PATIENCE)?;
                    rig.wait_for_linux_counter(if linux_receives {
                        "InfiniteMapRx"
                    } else {
                        "MPFailRx"
                    })
                })
            },
        )
    });
}

#[test]
fn a_link_that_strips_options_is_named_and_avoided() {
    live_test(|| {
        for_each(
            product([TO_LINUX, DAEMONS], 0..2),
            |(pairing, stripping)| {
                let mut rig = Setup::new(pairing).start_after(|bed| {
                    let port = format!("port{}", stripping + 1);
                    bed.router().nft(&format!(
                        "add rule inet router black_holes iifname {port} reset tcp option mptcp"
                    ))
                })?;
                rig.check(|rig| {
                    let _web = rig.serve()?;
                    eventually("the status to name the link", || {
                        rig.http()?.get(300_000)?;
                        Ok(
                            status(rig.bed.client())?["paths"][stripping]["state"]
                                == "strips-mptcp",
                        )
                    })?;
                    let before = rig.bed.traffic(1 - stripping, Direction::Down)?;
                    rig.http()?.get(300_000)?;
                    let clean = rig.bed.traffic(1 - stripping, Direction::Down)? - before;
                    ensure!(
                        clean.multipath >= 300_000,
                        "the clean link carried {clean:?}"
                    );
                    Ok(())
                })
            },
        )
    });
}
