//! The host is left as it was found, and is no router meanwhile.

use std::io::ErrorKind;
use std::net::UdpSocket;
use std::time::Duration;

use anyhow::Result;
use mpstack::host::{Severity, diagnose};
use mpstack::{Carrier, Stack};
use mpstack_lab::live::testbed::{Namespace, live_test};

use crate::support::{Machine, SERVER, echo, joined, two_veths, until};

/// All that a stack may change.
fn settings(host: &Namespace) -> Result<String> {
    let commands = [
        "ip -4 rule",
        "ip -6 rule",
        "ip -4 route show table all",
        "ip -6 route show table all proto static",
        "ls /proc/sys/net/ipv4/conf",
        "nft list ruleset",
        "grep -r . /proc/sys/net/ipv4/conf /proc/sys/net/ipv6/conf --include=*forward* --include=accept_ra",
    ];
    commands
        .into_iter()
        .map(|command| host.run(command))
        .collect()
}

#[test]
fn two_stacks_share_a_host_and_the_last_restores_it() {
    live_test(|| {
        let bed = two_veths().build()?;
        let (client, server) = (Machine::new(bed.client())?, Machine::new(bed.server())?);
        let _server = server.echo_server(Stack::builder(), &[SERVER])?;
        bed.client()
            .set_sysctl("net.ipv4.conf.all.rp_filter", "1")?;
        let before = settings(bed.client())?;

        let (first, second) = (
            client.stack(Stack::builder())?,
            client.stack(Stack::builder())?,
        );
        client.stop(&first)?;
        assert_ne!(settings(bed.client())?, before);
        client.run(async {
            let mut stream = second.connect(SERVER).await?;
            joined(&stream, 2).await?;
            echo(&mut stream, 1_000_000).await
        })?;
        assert_eq!(bed.wrong_source_packets()?, 0);
        client.stop(&second)?;
        assert_eq!(settings(bed.client())?, before);
        Ok(())
    });
}

#[test]
fn the_host_is_restored_without_a_call_to_shutdown() {
    live_test(|| {
        let bed = two_veths().build()?;
        let before = settings(bed.client())?;
        let client = Machine::new(bed.client())?;
        drop(client.stack(Stack::builder())?);
        client.run(until("it is restored", || {
            settings(bed.client()).is_ok_and(|s| s == before)
        }))?;

        // As when `main` returns.
        drop(client.stack(Stack::builder())?);
        bed.client().enter(|| drop(client))?;
        assert_eq!(settings(bed.client())?, before);
        Ok(())
    });
}

#[test]
fn a_failed_start_says_why_and_changes_nothing() {
    live_test(|| {
        let bed = two_veths().build()?;
        let (client, before) = (Machine::new(bed.client())?, settings(bed.client())?);
        let error = client.run(async { Ok(Stack::builder().path("wan9").build().await) })?;
        let error = error.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NotFound);
        assert!(
            error
                .to_string()
                .contains("\"wan9\"; choose from wan1, wan2"),
            "{error}"
        );
        assert_eq!(settings(bed.client())?, before);
        Ok(())
    });
}

#[test]
fn a_listener_that_fails_half_way_gives_its_port_back() {
    live_test(|| {
        let bed = two_veths().build()?;
        let (server, before) = (Machine::new(bed.server())?, settings(bed.server())?);
        let builder = Stack::builder()
            .accept_only(true)
            .announce("10.9.0.2:8080".parse()?);
        let stack = server.stack(builder)?;
        server.run(async {
            let _in_the_way = std::net::TcpListener::bind("10.9.0.2:8080")?;
            assert_eq!(
                stack.listen(SERVER).await.unwrap_err().kind(),
                ErrorKind::AddrInUse
            );
            assert!(!bed.server().run("nft list ruleset")?.contains("dport 80 "));
            Ok(std::net::TcpListener::bind(SERVER)?)
        })?;
        server.stop(&stack)?;
        assert_eq!(settings(bed.server())?, before);
        Ok(())
    });
}

#[test]
fn a_host_that_was_no_router_forwards_nothing_until_it_is_made_one() {
    live_test(|| {
        let bed = two_veths().lan(true).build()?;
        let client = Machine::new(bed.client())?;
        // Listening turns forwarding on for the LAN's interface too.
        let stack = client.echo_server(Stack::builder(), &["0.0.0.0:80"])?;
        bed.router().nft("delete chain inet router sources")?;
        bed.router().ip("route add 10.7.0.0/24 via 10.1.1.2")?;
        let receiver = bed.server().enter(|| UdpSocket::bind("10.9.0.2:9"))??;
        receiver.set_read_timeout(Some(Duration::from_millis(300)))?;
        let sender = bed
            .lan()
            .unwrap()
            .enter(|| UdpSocket::bind("0.0.0.0:0"))??;
        let passes = || {
            sender
                .send_to(b"x", "10.9.0.2:9")
                .and(receiver.recv(&mut [0]))
                .is_ok()
        };

        assert!(!passes());
        bed.client().set_sysctl("net.ipv4.ip_forward", "1")?;
        client.run(until("the new router forwards", passes))?;
        client.stop(&stack)?;
        assert_eq!(
            bed.client()
                .run("cat /proc/sys/net/ipv4/conf/lan0/forwarding")?
                .trim(),
            "1"
        );
        Ok(())
    });
}

#[test]
fn flushed_rules_come_back_but_a_deleted_device_ends_the_stack() {
    live_test(|| {
        let bed = two_veths().build()?;
        let (client, before) = (Machine::new(bed.client())?, settings(bed.client())?);
        let stack = client.stack(Stack::builder())?;
        let rules = || Ok::<_, anyhow::Error>(bed.client().run("ip rule")?.len());
        let (firewall, rule_text) = (bed.client().run("nft list ruleset")?, rules()?);
        bed.client().nft("flush ruleset")?;
        bed.client().ip("rule del priority 91")?;
        client.run(until("both are back", || {
            bed.client()
                .run("nft list ruleset")
                .is_ok_and(|now| now == firewall)
                && rules().is_ok_and(|now| now == rule_text)
        }))?;

        bed.client().ip("link del mpstack0")?;
        let failure = client.run(async { Ok(stack.failed().await) })?;
        assert!(failure.to_string().contains("TUN device"), "{failure}");
        client.stop(&stack)?;
        assert_eq!(settings(bed.client())?, before);
        Ok(())
    });
}

#[test]
fn diagnosis_finds_a_firewall_that_drops_and_its_fix_works() {
    live_test(|| {
        let bed = two_veths().build()?;
        let problems = || {
            let mut findings = bed.client().enter(|| diagnose(Carrier::Tun, &[]))?;
            findings.retain(|finding| finding.severity != Severity::Ok);
            anyhow::Ok(findings)
        };
        assert!(problems()?.is_empty());
        let chain = "chain passing { type filter hook forward priority 0; policy drop; }";
        bed.client()
            .nft(&format!("table inet strict {{ {chain}\n}}"))?;
        let fix = problems()?.remove(0).fix.unwrap();
        for command in fix.split('`').skip(1).step_by(2) {
            let mut shell = bed.client().spawn("sh", &["-c", command])?;
            assert!(shell.wait(Duration::from_secs(20))?.success());
        }
        assert!(problems()?.is_empty());

        let (client, server) = (Machine::new(bed.client())?, Machine::new(bed.server())?);
        let _server = server.echo_server(Stack::builder(), &[SERVER])?;
        let stack = client.stack(Stack::builder())?;
        client.run(async { echo(&mut stack.connect(SERVER).await?, 1000).await })
    });
}

#[test]
fn the_kernel_never_answers_for_a_port_whose_rules_are_gone() {
    live_test(|| {
        let bed = two_veths().build()?;
        let address = SERVER.parse()?;
        let mut host = bed.server().enter(|| {
            let mut host = mpstack_tun::Host::claim()?;
            host.expose(address).map(|_| host)
        })??;
        let knock = || {
            let patience = Duration::from_millis(300);
            let connect = || std::net::TcpStream::connect_timeout(&address, patience).is_ok();
            bed.client().enter(connect)
        };
        bed.server().nft("flush ruleset")?;
        assert!(!knock()?);
        bed.server().enter(|| host.restore())??;
        bed.server()
            .enter(|| std::net::TcpListener::bind(address))??;
        Ok(())
    });
}
