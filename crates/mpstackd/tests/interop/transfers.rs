//! Checked data in both directions, for every pairing and wire format.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::time::Duration;

use anyhow::{Result, ensure};
use mpstack_lab::live::http::{check_pattern, pattern};
use mpstack_lab::live::testbed::{Direction, Family, Link, live_test, router_port, uplink};

use crate::support::*;

const OFFLOADS: [&str; 2] = ["--offload on", "--offload off"];

/// Who asks for DSS checksums. Either end's wish binds both (RFC 8684 3.1).
#[derive(Clone, Copy, Debug, PartialEq)]
enum Checksums {
    Nobody,
    Client,
    Server,
}

fn multipath_matrix(pairing: Pairing) -> Result<()> {
    let checksums = [Checksums::Nobody, Checksums::Client, Checksums::Server];
    for_each(
        product(product(Family::ALL, OFFLOADS), checksums),
        |((family, offload), asks)| {
            let flag = |end| if asks == end { "--checksum on" } else { "" }.to_owned();
            let setup = Setup {
                family,
                flags: offload.into(),
                client_flags: flag(Checksums::Client),
                server_flags: flag(Checksums::Server),
                ..Setup::new(pairing)
            };
            let mut rig = setup.start_after(|bed| match asks {
                Checksums::Nobody => Ok(()),
                Checksums::Client => bed.client().set_sysctl("net.mptcp.checksum_enabled", "1"),
                Checksums::Server => bed.server().set_sysctl("net.mptcp.checksum_enabled", "1"),
            })?;
            rig.check(|rig| {
                let _web = rig.serve()?;
                rig.transfer_on_all(&mut rig.http()?)?;
                for (path, direction) in product(0..2, [Direction::Down, Direction::Up]) {
                    let traffic = rig.bed.traffic(path, direction)?;
                    ensure!(
                        traffic.multipath > 100_000 && traffic.plain == 0,
                        "{traffic:?}"
                    );
                    ensure!(
                        (traffic.checksummed > 0) == (asks != Checksums::Nobody),
                        "{traffic:?}"
                    );
                }
                rig.expect_no_protocol_errors()
            })
        },
    )
}

#[test]
fn daemon_to_linux() {
    live_test(|| multipath_matrix(TO_LINUX));
}

#[test]
fn linux_to_daemon() {
    live_test(|| multipath_matrix(FROM_LINUX));
}

#[test]
fn daemon_to_daemon() {
    live_test(|| multipath_matrix(DAEMONS));
}

#[test]
fn each_role_falls_back_for_plain_tcp() {
    let pairings = [(End::Daemon, End::PlainTcp), (End::PlainTcp, End::Daemon)];
    let flags = product(OFFLOADS, ["--checksum on", "--checksum off"]);
    live_test(|| {
        for_each(
            product(product(pairings, Family::ALL), flags),
            |((pairing, family), flags)| {
                let setup = Setup {
                    family,
                    links: vec![Link::Veth; 2],
                    flags: format!("{} {}", flags.0, flags.1),
                    ..Setup::new(pairing)
                };
                setup.start()?.check(|rig| {
                    let (_web, mut http) = (rig.serve()?, rig.http()?);
                    http.get(5_000_001)?;
                    http.post(5_000_001)?;
                    rig.expect_no_protocol_errors()
                })
            },
        )
    });
}

/// Emulated links carry single frames. These keep bursts of 64 kB whole from end to end.
#[test]
fn whole_bursts_cross_links_with_offloads() {
    let cases = product(product(MULTIPATH, Family::ALL), ["off", "on"]);
    live_test(|| {
        for_each(cases, |((pairing, family), checksum)| {
            let setup = Setup {
                family,
                links: vec![Link::Veth; 2],
                flags: format!("--checksum {checksum}"),
                ..Setup::new(pairing)
            };
            let mut rig = setup.start_after(|bed| {
                let limit = "root tbf rate 100mbit burst 100kb latency 20ms";
                (0..2).try_for_each(|path| {
                    bed.client()
                        .run(&format!("tc qdisc add dev {} {limit}", uplink(path)))?;
                    bed.router()
                        .run(&format!("tc qdisc add dev {} {limit}", router_port(path)))?;
                    Ok(())
                })
            })?;
            rig.check(|rig| {
                let _web = rig.serve()?;
                rig.transfer_on_all(&mut rig.http()?)?;
                rig.expect_no_protocol_errors()
            })
        })
    });
}

#[test]
fn loss_reordering_and_duplication_leave_data_intact() {
    live_test(|| {
        for_each(product(MULTIPATH, ["off", "on"]), |(pairing, checksum)| {
            let setup = Setup {
                nat: true,
                flags: format!("--checksum {checksum}"),
                ..Setup::new(pairing)
            };
            setup.start()?.check(|rig| {
                let (_web, mut http) = (rig.serve()?, rig.http()?);
                rig.transfer_on(&mut http, Direction::Down, &[0, 1])?;
                for path in 0..2 {
                    rig.bed.reconfigure(path, |_, link| {
                        link.loss(0.01)
                            .duplicate(0.01)
                            .reorder(0.02, Duration::from_millis(4))
                    })?;
                }
                rig.transfer_on_all(&mut http)?;
                rig.expect_no_protocol_errors()
            })
        })
    });
}

#[test]
fn either_end_can_close_its_half_first() {
    let pairings = MULTIPATH
        .into_iter()
        .chain([(End::Daemon, End::PlainTcp), (End::PlainTcp, End::Daemon)]);
    live_test(|| {
        for_each(
            product(product(pairings, [true, false]), [0, 30_000]),
            |((pairing, client_first), size)| {
                Setup::new(pairing).start()?.check(|rig| {
                    let (client, server) = rig.socket_pair()?;
                    let (first, second) = if client_first {
                        (&client, &server)
                    } else {
                        (&server, &client)
                    };
                    for (mut from, mut to, size) in [(first, second, size), (second, first, 50_000)]
                    {
                        from.write_all(pattern(0, size))?;
                        from.shutdown(Shutdown::Write)?;
                        let mut received = Vec::new();
                        to.read_to_end(&mut received)?;
                        ensure!(
                            received.len() as u64 == size,
                            "{} of {size} bytes",
                            received.len()
                        );
                        check_pattern(0, &received)?;
                    }
                    rig.expect_no_protocol_errors()
                })
            },
        )
    });
}
