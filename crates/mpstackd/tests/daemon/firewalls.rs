//! The transparent modes beside the router's own firewall, and across a crash.

use std::{
    io::{ErrorKind, Write},
    net::SocketAddr,
    time::Duration,
};

use anyhow::{Result, ensure};
use mpstack_lab::live::testbed::{Process, Signal, live_test};

use crate::{rig::*, udp::*};

const SITE: &str = "10.9.0.2:81";
const SITE_V6: &str = "[fd00:9::2]:81";

/// A router whose ordinary route works, with these chains in its firewall.
fn router(chains: &str) -> Result<Rig> {
    let rig = Rig::new()?;
    rig.make_router()?;
    serve_sources(rig.bed.server(), "[::]:81")?;
    (rig.bed.client()).nft(&format!("table inet theirs {{\n{chains}\n}}"))?;
    Ok(rig)
}

fn chain(hook: &str, priority: &str, rules: &str) -> String {
    format!("chain {hook}_ {{ type filter hook {hook} priority {priority}; {rules}; }}\n")
}

fn tcp_source(rig: &Rig, site: &str) -> Result<SocketAddr> {
    source_of(&try_connect(rig.lan(), site, PATIENCE)?)
}

fn check_bonded(rig: &Rig) -> Result<()> {
    for seen in [
        tcp_source(rig, SITE)?,
        tcp_source(rig, SITE_V6)?,
        outside(&bind(rig.lan(), "0.0.0.0:0")?, ECHO, 100)?,
        outside(&bind(rig.lan(), "[::]:0")?, ECHO_V6, 100)?,
    ] {
        ensure!(is_bonded(seen), "it came from {seen}");
    }
    Ok(())
}

fn check_nothing_leaves(rig: &Rig) -> Result<()> {
    let connected = try_connect(rig.lan(), SITE, BRIEFLY);
    ensure!(connected.is_err(), "a connection got out");
    let socket = bind(rig.lan(), "0.0.0.0:0")?;
    socket.send_to(b"anybody?", ECHO)?;
    ensure!(socket.recv(&mut [0]).is_err(), "a datagram got out");
    Ok(())
}

fn kill(client: &mut Process, signal: Signal) -> Result<()> {
    client.signal(signal)?;
    client.wait(PATIENCE).map(drop)
}

#[test]
fn a_device_that_forward_bars_stays_barred() {
    live_test(|| {
        in_parallel(["", "oifname \"wan*\""], |towards| {
            let rule = format!("ip saddr 10.7.0.2 {towards} drop");
            let rig = router(&chain("forward", "filter", &rule))?;
            let _daemons = start(&rig, "", TRANSPARENT)?;
            assert!(is_bonded(tcp_source(&rig, SITE_V6)?));
            check_nothing_leaves(&rig)
        })
    });
}

#[test]
fn an_input_chain_that_drops_by_default_stops_nothing() {
    live_test(|| {
        let rules =
            "policy drop; ct state established accept; iif lo accept; meta l4proto icmpv6 accept";
        let rig = router(&chain("input", "filter", rules))?;
        let _daemons = start(&rig, "", TRANSPARENT)?;
        check_bonded(&rig)
    });
}

#[test]
fn a_limit_on_syns_in_input_sees_none_of_the_lans() {
    live_test(|| {
        let rule =
            "iifname lan0 tcp flags syn limit rate over 25/second burst 50 packets counter drop";
        let rig = router(&chain("input", "filter", rule))?;
        let _daemons = start(&rig, "", TRANSPARENT)?;
        in_parallel(0..120, |_| tcp_source(&rig, SITE).map(drop))?;
        let listing = rig.bed.client().run("nft list table inet theirs")?;
        assert!(listing.contains("counter packets 0 "), "{listing}");
        Ok(())
    });
}

#[test]
fn other_programs_marks_and_strict_filters_change_nothing() {
    let mwan3 = "meta mark set meta mark & 0xffffc0ff | 0x100; ct mark set meta mark";
    let overwriting = "meta mark set 0x12340000; ct mark set 7";
    live_test(|| {
        let cases = [
            (mwan3, "0"),
            (overwriting, "0"),
            ("accept", "1"),
            (mwan3, "1"),
        ];
        in_parallel(cases, |&(rules, is_strict)| {
            let rig = router(&chain("prerouting", "mangle", rules))?;
            let host = rig.bed.client();
            host.ip(
                "route add default via 10.1.2.1 table 7\nroute add 10.7.0.0/24 dev lan0 table 7",
            )?;
            host.ip("rule add fwmark 0x100/0x3f00 table 7 priority 2001")?;
            host.set_sysctl("net.ipv4.conf.all.src_valid_mark", is_strict)?;
            host.set_sysctl("net.ipv4.conf.all.rp_filter", is_strict)?;
            let _daemons = start(&rig, "", TRANSPARENT)?;
            check_bonded(&rig)?;
            assert_eq!(rig.bed.wrong_source_packets()?, 0);
            Ok(())
        })
    });
}

#[test]
fn a_saved_ruleset_or_a_flush_is_repaired() {
    live_test(|| {
        let rig = router("")?;
        let host = rig.bed.client();
        let [_server, mut earlier] = start(&rig, "", &format!("{TRANSPARENT} --bypass 10.9.0.2"))?;
        let saved = host.run("nft list ruleset")?;
        earlier.terminate()?;
        let _client = rig.client(TRANSPARENT)?;
        let tables = host.run("nft list tables")?;
        let ours = tables.lines().filter(|table| table.contains("mpstack"));
        let flush = String::from_iter(ours.map(|table| format!("flush {table}\n")));
        let sound = host.run("nft list ruleset")?.lines().count();
        for damage in [format!("flush ruleset\n{saved}"), flush] {
            host.nft(&damage)?;
            eventually(|| {
                ensure!(host.run("nft list ruleset")?.lines().count() == sound);
                check_bonded(&rig)
            })?;
        }
        Ok(())
    });
}

#[test]
fn a_block_outlasts_a_crash_and_a_restart_but_not_a_stop() {
    live_test(|| {
        in_parallel([Signal::SIGKILL, Signal::SIGUSR1], |&signal| {
            let rig = router("")?;
            let host = rig.bed.client();
            let settings = || anyhow::Ok(host.run("nft list ruleset")? + &host.run("ip rule")?);
            let before = settings()?;
            let [_server, mut client] = start(&rig, "", TRANSPARENT)?;
            let open = || {
                let stream = try_connect(rig.lan(), SITE, PATIENCE)?;
                source_of(&stream).map(|_| stream)
            };
            let (waiting, mut sending) = (open()?, open()?);
            kill(&mut client, signal)?;
            if sending.write_all(b"?").is_ok() {
                assert_reset(&sending);
            }
            check_nothing_leaves(&rig)?;
            assert!(host.run("mpstackd doctor")?.contains("mpstackd unblock"));

            // Its server keeps the successor waiting.
            rig.silence(4500, true)?;
            let arguments = format!(
                "client {CLIENT_FLAGS} {TRANSPARENT} --key-file {}",
                rig.file("key")
            );
            let mut client = host.spawn("mpstackd", &Vec::from_iter(arguments.split(' ')))?;
            while !client.stdout().contains("ready") {
                ensure!(client.is_running(), client.stderr());
                check_nothing_leaves(&rig)?;
            }
            rig.silence(4500, false)?;
            eventually(|| check_bonded(&rig))?;
            assert_reset(&waiting);

            assert!(client.terminate()?.success());
            assert_eq!(settings()?, before);
            assert!(!is_bonded(tcp_source(&rig, SITE)?));
            Ok(())
        })
    });
}

#[test]
fn a_crash_blocks_nothing_if_told_so_and_a_block_can_be_lifted() {
    live_test(|| {
        in_parallel(
            ["--when-down direct", "unblock", "no transparent"],
            |&way| {
                let rig = router("")?;
                let flags = if way.starts_with("--") { way } else { "" };
                let [_server, mut client] = start(&rig, "", &format!("{TRANSPARENT} {flags}"))?;
                kill(&mut client, Signal::SIGKILL)?;
                let _successor = (way == "no transparent")
                    .then(|| rig.client(""))
                    .transpose()?;
                if way == "unblock" {
                    rig.bed.client().run("mpstackd unblock")?;
                    assert!(!rig.bed.client().run("nft list tables")?.contains("mpstack"));
                }
                assert!(!is_bonded(tcp_source(&rig, SITE)?));
                assert!(!is_bonded(outside(
                    &bind(rig.lan(), "0.0.0.0:0")?,
                    ECHO,
                    9
                )?));
                Ok(())
            },
        )
    });
}

#[test]
fn a_drain_leaks_nothing() {
    live_test(|| {
        let rig = router("")?;
        serve_echo(rig.bed.server(), "[::]:7")?;
        let _server = rig.server(ALLOW)?;
        let flags = format!("client --server 10.9.0.2:4500 {TRANSPARENT} --admin 9100 --drain 600");
        let mut client = rig.daemon(rig.bed.client(), &flags)?;
        let open = try_connect(rig.lan(), SITE, PATIENCE)?;
        source_of(&open)?;
        client.signal(Signal::SIGTERM)?;
        rig.client_until(|status| status["draining"] == true)?;
        check_bonded(&rig)?;
        drop(open);
        assert!(client.wait(PATIENCE)?.success());
        Ok(())
    });
}

#[test]
fn where_the_firewall_stops_taken_flows_when_down_decides_and_the_status_says_so() {
    let rules = "policy drop; iifname lan0 oifname \"wan*\" accept; iifname \"wan*\" accept";
    live_test(|| {
        in_parallel(["block", "direct"], |&when_down| {
            let rig = router(&chain("forward", "filter", rules))?;
            let flags = format!("{TRANSPARENT} --carrier udp --when-down {when_down}");
            let _daemons = start(&rig, "--carrier udp", &flags)?;
            let error = status(rig.bed.client())?["transparent_error"].to_string();
            assert!(
                error.contains(when_down) && error.contains("forward_"),
                "{error}"
            );
            match when_down {
                "block" => check_nothing_leaves(&rig)?,
                _ => assert!(!is_bonded(tcp_source(&rig, SITE)?)),
            }
            for command in error.split('`').filter(|part| part.starts_with("nft ")) {
                (rig.bed.client()).nft(&command[4..].replace(['\'', '\\'], ""))?;
            }
            rig.client_until(|status| status["transparent_error"].is_null())?;
            check_bonded(&rig)
        })
    });
}

/// Each by the chains from which it can be told.
#[test]
fn the_fix_for_a_managed_firewall_is_in_its_own_terms() {
    live_test(|| {
        let cases = [
            (
                "inet firewalld",
                "filter_FORWARD_POLICIES",
                "firewall-cmd --permanent",
            ),
            ("inet fw4", "forward_lan", "uci commit firewall"),
            ("ip filter", "ufw-before-forward", "ufw route allow"),
            ("ip filter", "DOCKER-USER", "/etc/docker/daemon.json"),
        ];
        in_parallel(cases, |&(table, inner, fix)| {
            let rig = Rig::new()?;
            rig.bed.client().nft(&format!(
                "table {table} {{ chain {inner} {{ }}\nchain FORWARD {{ type filter hook forward \
                 priority 0; policy drop; ct state established accept; jump {inner}; }}\n}}"
            ))?;
            let report = rig.bed.client().spawn("mpstackd", &["doctor"])?;
            eventually(|| {
                ensure!(report.stdout().contains(fix), report.stdout());
                Ok(())
            })
        })
    });
}

#[test]
fn a_lan_gets_the_answer_that_the_server_got_and_no_other() {
    live_test(|| {
        let rig = router("")?;
        rig.bed.router().ip("route add blackhole 10.9.0.77")?;
        rig.bed
            .server()
            .ip("route add 10.9.0.77 via 10.9.0.1\nroute add unreachable 10.9.0.78")?;
        let _daemons = start(&rig, "", TRANSPARENT)?;
        for (site, patience, answer) in [
            ("10.9.0.2:1", PATIENCE, ErrorKind::ConnectionRefused),
            ("[fd00:9::2]:1", PATIENCE, ErrorKind::ConnectionRefused),
            ("10.9.0.78:81", PATIENCE, ErrorKind::HostUnreachable),
            (
                "10.9.0.77:82",
                Duration::from_millis(1500),
                ErrorKind::TimedOut,
            ),
        ] {
            let outcome = try_connect(rig.lan(), site, patience).map(drop);
            assert_eq!(outcome.map_err(|error| error.kind()), Err(answer), "{site}");
        }
        Ok(())
    });
}
