//! Failures that must be seen as failures, and a host left as it was found.

use std::io::{Read, Write};
use std::net::TcpStream;

use anyhow::{Result, ensure};
use mpstack_lab::live::testbed::{Family, Link, Namespace, Signal, Testbed, find_tool, live_test};

use crate::support::*;

#[test]
fn a_reset_at_one_end_is_a_reset_at_the_other() {
    let pairings = MULTIPATH.into_iter().chain([
        OVER_UDP,
        (End::Daemon, End::PlainTcp),
        (End::PlainTcp, End::Daemon),
    ]);
    live_test(|| {
        for_each(
            product(pairings, ["backend", "client"]),
            |(pairing, who)| {
                Setup::new(pairing).start()?.check(|rig| {
                    let (client, server) = rig.socket_pair()?;
                    let (mut quitter, mut other) = if who == "client" {
                        (client, server)
                    } else {
                        (server, client)
                    };
                    other.write_all(b"hello")?;
                    quitter.read_exact(&mut [0; 4])?;
                    quitter.write_all(b"half an answer")?;
                    other.read_exact(&mut [0; 4])?;
                    reset(quitter)?;
                    expect_reset(&other)
                })
            },
        )
    });
}

#[test]
fn a_refusal_behind_the_proxies_is_a_reset() {
    live_test(|| {
        for_each(CARRIERS, |pairing| {
            // Nothing listens on the backend's port 1, nor on the server's port 82.
            let setup = Setup {
                client_flags:
                    "--forward 127.0.0.1:81=10.9.0.2:81 --forward 127.0.0.1:82=10.9.0.2:82".into(),
                server_flags: "--expose 10.9.0.2:81=127.0.0.1:1".into(),
                ..Setup::new(pairing)
            };
            let rig = setup.start()?;
            for port in [81, 82] {
                let connect = || TcpStream::connect(("127.0.0.1", port));
                let stream = rig.bed.client().enter(connect)??;
                stream.set_read_timeout(Some(PATIENCE))?;
                expect_reset(&stream)?;
            }
            Ok(())
        })
    });
}

#[test]
fn malformed_options_are_counted_and_harm_nobody() {
    const MALFORMED: [&[u8]; 5] = [
        &[30, 0, 0, 0],             // no length
        &[30, 40, 0x01, 0x01],      // longer than the header
        &[30, 3, 0x01],             // MP_CAPABLE without its flags
        &[30, 7, 0x10, 0, 1, 2, 3], // a truncated MP_JOIN
        &[30, 6, 0x20, 0x0f, 1, 2], // a DSS without the fields that its flags promise
    ];
    live_test(|| {
        for_each([FROM_LINUX, OVER_UDP], |pairing| {
            Setup::new(pairing).start()?.check(|rig| {
                let (_web, mut http) = (rig.serve()?, rig.http()?);
                let sender = RawSender::new(rig)?;
                for (sent, options) in (1..).zip(MALFORMED) {
                    sender.send_syn(1000 + sent, options)?;
                    eventually(&format!("{options:?} to be counted"), || {
                        let counters = &status(rig.bed.server())?["counters"];
                        let count = |name: &str| counters[name].as_u64().unwrap_or(0);
                        Ok(count("malformed_packets") + count("malformed_options") >= sent.into())
                    })?;
                }
                rig.transfer_on_all(&mut http)
            })
        })
    });
}

fn expect_refusal(host: &Namespace, program: &str, arguments: &str, words: &[&str]) -> Result<()> {
    let mut daemon = host.spawn(program, &arguments.split(' ').collect::<Vec<_>>())?;
    let (status, log) = (daemon.wait(PATIENCE)?, daemon.stderr());
    ensure!(
        status.code().is_some_and(|code| code != 0),
        "{status}: {log}"
    );
    ensure!(
        !daemon.stdout().contains("ready") && !log.contains("panicked"),
        "{log}"
    );
    ensure!(
        words.iter().all(|word| log.contains(word)),
        "expected {words:?} in: {log}"
    );
    Ok(())
}

#[test]
fn a_daemon_that_cannot_start_says_why_and_what_to_do() {
    live_test(|| {
        let bed = Testbed::builder().path(Link::Veth).build()?;
        let before = network_state(bed.client())?;
        let client = "client --forward 127.0.0.1:8002=10.9.0.2:80";
        expect_refusal(
            bed.client(),
            "mpstackd",
            &format!("{client} --path wlan7"),
            &["wlan7", "wan1"],
        )?;

        let daemon = find_tool("mpstackd")?;
        let unprivileged = format!(
            "--bounding-set -all --inh-caps -all {} {client}",
            daemon.display()
        );
        expect_refusal(
            bed.client(),
            "setpriv",
            &unprivileged,
            &["CAP_NET_ADMIN", "root"],
        )?;
        // As for a service's user where the node is root's alone.
        let script = format!(
            "mount -t tmpfs none /dev/net && install -m 0 /dev/null /dev/net/tun && \
             exec setpriv --bounding-set -all,+net_admin {} {client}",
            daemon.display()
        );
        let mut denied = bed
            .client()
            .spawn("unshare", &["--mount", "sh", "-c", &script])?;
        denied.wait_for_log("chmod 666 /dev/net/tun", PATIENCE)?;
        ensure!(!denied.wait(PATIENCE)?.success());
        ensure!(
            network_state(bed.client())? == before,
            "a failed start left something behind"
        );
        Ok(())
    });
}

#[test]
fn a_signal_leaves_the_host_as_it_was() {
    live_test(|| {
        for_each(
            product([Signal::SIGTERM, Signal::SIGINT], Family::ALL),
            |(signal, family)| {
                let mut before = Default::default();
                let mut rig = Setup {
                    family,
                    ..Setup::new(DAEMONS)
                }
                .start_after(|bed| {
                    bed.client()
                        .set_sysctl("net.ipv4.conf.all.rp_filter", "1")?;
                    bed.client().nft("add table inet theirs")?;
                    bed.client().ip("rule add from 192.0.2.1 table 7")?;
                    before = settled_states(bed)?;
                    Ok(())
                })?;
                let _web = rig.serve()?;
                rig.transfer_on_all(&mut rig.http()?)?;
                ensure!(
                    network_state(rig.bed.client())? != before[0],
                    "the daemon's changes go unseen"
                );
                for daemon in [&mut rig.client, &mut rig.server].into_iter().flatten() {
                    daemon.signal(signal)?;
                    let status = daemon.wait(PATIENCE)?;
                    ensure!(status.success(), "{status}: {}", daemon.stderr());
                }
                expect_state(rig.bed.client(), &before[0])?;
                expect_state(rig.bed.server(), &before[1])
            },
        )
    });
}
