//! Other people's firewalls, on the client and on the server.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::{Context, ensure};
use mpstack_lab::live::testbed::{Family, live_test};
use smoltcp::wire::TcpPacket;
use socket2::{Domain, Protocol, Socket, Type};

use super::{apply_fix, doctor, expect_words, wait_for_state};
use crate::support::*;

/// As ufw leaves a host, with a chain for the user's rules.
const DEFAULT_DENY: &str = "table inet theirs {
    chain user { }
    chain input {
        type filter hook input priority 0; policy drop;
        iif lo accept
        meta l4proto ipv6-icmp accept
        ct state established,related accept
        ct state invalid drop
        ct status dnat accept
        jump user
    }
    chain forward {
        type filter hook forward priority 0; policy drop;
        ct state established,related accept
    }
}";

#[test]
fn the_servers_input_rules_decide_who_reaches_its_port() {
    live_test(|| {
        let pairings = [FROM_LINUX, DAEMONS, OVER_UDP];
        for_each(product(pairings, Family::ALL), |(pairing, family)| {
            let setup = Setup {
                family,
                ..Setup::new(pairing)
            };
            setup
                .start_after(|bed| bed.server().nft(DEFAULT_DENY))?
                .check(|rig| {
                    let (_web, server) = (rig.serve()?, rig.bed.server());
                    server.nft("add rule inet theirs user th dport 80 accept")?;
                    rig.transfer_on_all(&mut rig.http()?)?;
                    rig.expect_no_protocol_errors()?;
                    let log = rig.server.as_ref().context("no server")?.stderr();
                    ensure!(!log.contains("forward"), "a false alarm: {log}");

                    let address = rig.public_address();
                    let connect =
                        || TcpStream::connect_timeout(&address, Duration::from_millis(500));
                    for (rule, expected) in [
                        ("tcp dport 80 drop", ErrorKind::TimedOut),
                        (
                            "tcp dport 80 reject with tcp reset",
                            ErrorKind::ConnectionRefused,
                        ),
                        (
                            "ip saddr 192.0.2.7 tcp dport 80 accept",
                            ErrorKind::TimedOut,
                        ),
                    ] {
                        server.nft(&format!(
                            "flush chain inet theirs user\nadd rule inet theirs user {rule}"
                        ))?;
                        let outcome = rig
                            .bed
                            .router()
                            .enter(connect)?
                            .map_err(|error| error.kind());
                        ensure!(
                            outcome.as_ref().err() == Some(&expected),
                            "{rule}: {outcome:?}"
                        );
                    }
                    Ok(())
                })
        })
    });
}

#[test]
fn a_forward_chain_that_ends_in_a_reject_is_named_and_its_fix_works() {
    let firewall = "table inet cloud {
        chain last { reject with icmpx admin-prohibited; }
        chain passing {
            type filter hook forward priority 0; policy accept;
            iifname { \"docker0\", \"lan0\" } accept
            ip saddr 10.0.0.0/8 tcp dport 25 accept
            ct state vmap { invalid : drop, related : accept }
            counter jump last
        }
    }";
    live_test(|| {
        for_each(["client", "server"], |end| {
            Setup::new(DAEMONS).start()?.check(|rig| {
                let (host, daemon) = match end {
                    "client" => (rig.bed.client(), &rig.client),
                    _ => (rig.bed.server(), &rig.server),
                };
                let daemon = daemon.as_ref().context("no daemon")?;
                host.nft(firewall)?;
                let words = [
                    "reject rule (handle ",
                    "chain last of table inet cloud",
                    "nft insert",
                ];
                daemon.wait_for_log(words[0], PATIENCE)?;
                expect_words(&daemon.stderr(), &words)?;
                if end == "client" {
                    expect_words(&wait_for_state(rig, "wan1", "blocked")?.to_string(), &words)?;
                }
                let (_, report) = doctor(host, "")?;
                expect_words(&report, &words)?;

                apply_fix(host, &report)?;
                let (_, report) = doctor(host, "")?;
                ensure!(!report.contains("cloud"), "{report}");
                let _web = rig.serve()?;
                rig.transfer_on_all(&mut rig.http()?)?;
                wait_for_state(rig, "wan1", "up").map(drop)
            })
        })
    });
}

#[test]
fn the_clients_kernel_does_not_reset_a_subflow_for_an_invalid_segment() {
    live_test(|| {
        for_each(Family::ALL, |family| {
            let setup = Setup {
                family,
                ..Setup::new(TO_LINUX)
            };
            setup.start()?.check(|rig| {
                let (mut client, mut server) = rig.socket_pair()?;
                rig.bed.router().nft(
                    "add counter inet router resets
                    add rule inet router black_holes tcp flags & rst == rst counter name resets",
                )?;
                // No TCP sends SYN and FIN together, so conntrack does not translate this.
                let (from, to) = (server.local_addr()?, server.peer_addr()?);
                let mut segment = TcpPacket::new_unchecked([0; 20]);
                segment.set_src_port(from.port());
                segment.set_dst_port(to.port());
                segment.set_header_len(20);
                segment.set_syn(true);
                segment.set_fin(true);
                segment.set_ack(true);
                segment.fill_checksum(&from.ip().into(), &to.ip().into());
                let open = || Socket::new(Domain::for_address(to), Type::RAW, Some(Protocol::TCP));
                let raw = rig.bed.server().enter(open)??;
                raw.send_to(segment.as_ref(), &SocketAddr::new(to.ip(), 0).into())?;

                // By the time that these have gone there and back, so has the segment.
                for _ in 0..5 {
                    server.write_all(b"?")?;
                    client.read_exact(&mut [0])?;
                    client.write_all(b"!")?;
                    server.read_exact(&mut [0])?;
                }
                let resets = rig
                    .bed
                    .router()
                    .run("nft list counter inet router resets")?;
                ensure!(resets.contains("packets 0 "), "{resets}");
                Ok(())
            })
        })
    });
}
