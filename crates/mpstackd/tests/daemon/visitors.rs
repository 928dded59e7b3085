//! What a published service hears of its visitors, and they of it.

use std::{io::ErrorKind, net::IpAddr};

use anyhow::{Result, ensure};
use mpstack_lab::live::testbed::{Namespace, Process, live_test};
use nix::sys::socket::{getsockopt, sockopt};

use crate::{rig::*, udp::*};

fn start_server(rig: &Rig) -> Result<Process> {
    let flags = format!("server --listen [::]:4500 --ports 8100-8109 {ALLOW} --drain 0");
    rig.daemon(rig.bed.server(), &flags)
}

fn publish(rig: &Rig, target: &str, flags: &str) -> Result<Process> {
    let client = rig.client(&format!(
        "--publish 8100={target} --publish 8100/udp={target} {flags}"
    ))?;
    rig.client_until(|status| (0..2).all(|port| status["published"][port]["state"] == "up"))?;
    Ok(client)
}

/// The visitor's address as the service hears it, which must be the same for TCP and UDP.
fn heard_as(visitor: &Namespace, server: &str) -> Result<IpAddr> {
    let port = format!("{server}:8100");
    let by_tcp = source_of(&try_connect(visitor, &port, PATIENCE)?)?;
    let by_udp = outside(&bind(visitor, "[::]:0")?, &port, 3000)?;
    ensure!(by_tcp.ip() == by_udp.ip(), "{by_tcp} and {by_udp}");
    Ok(by_tcp.ip())
}

#[test]
fn a_service_hears_a_visitors_own_address_or_else_one_that_is_nobodys() {
    live_test(|| {
        let cases = [
            ("10.7.0.2:7", "", ["10.9.0.1", "198.18."]),
            ("127.0.0.1:7", "--transparent lan0", ["10.9.0.1", "198.18."]),
            ("localhost:7", "", ["10.9.0.1", "198.18."]),
            ("[fd00:7::2]:7", "", ["64:ff9b::a09:1", "fd00:9::1"]),
            ("10.7.0.2:7,masquerade", "", ["10.7.0.1"; 2]),
        ];
        in_parallel(cases, |&(target, flags, expected)| {
            let rig = Rig::new()?;
            for host in [rig.lan(), rig.bed.client()] {
                serve_sources(host, "[::]:7")?;
                serve_echo(
                    host,
                    if target.contains("7.0.2") || target.contains("::2") {
                        "[::]:7"
                    } else {
                        "127.0.0.1:7"
                    },
                )?;
            }
            let (_server, _client) = (start_server(&rig)?, publish(&rig, target, flags)?);
            for (server, expected) in ["10.9.0.2", "[fd00:9::2]"].into_iter().zip(expected) {
                let heard = heard_as(rig.bed.router(), server)?.to_string();
                assert!(heard.starts_with(expected), "{heard} by {server}");
            }
            let heard = heard_as(rig.bed.server(), "127.0.0.1")?.to_string();
            let stand_ins = ["198.18.", "64:ff9b::c612:"];
            let is_nobodys = stand_ins.iter().any(|it| heard.starts_with(it));
            assert_eq!(is_nobodys, !target.contains("masquerade"), "{heard}");
            Ok(())
        })
    });
}

#[test]
fn a_port_whose_visitors_would_look_local_stays_closed() {
    live_test(|| {
        in_parallel(["[::1]:7", "10.1.1.1:7"], |target| {
            let rig = Rig::new()?;
            let _server = start_server(&rig)?;
            let _client = rig.client(&format!("--publish 8100={target}"))?;
            rig.client_until(|it| {
                it["published"][0]["error"]
                    .to_string()
                    .contains("masquerade")
            })?;
            let visit = try_connect(rig.bed.router(), "10.9.0.2:8100", PATIENCE);
            assert_eq!(visit.unwrap_err().kind(), ErrorKind::ConnectionRefused);
            Ok(())
        })
    });
}

#[test]
fn an_exchange_that_sends_first_sends_from_its_published_port() {
    live_test(|| {
        let rig = Rig::new()?;
        serve_echo(rig.bed.router(), "10.9.0.1:7")?;
        let _server = start_server(&rig)?;
        let _client = publish(&rig, "10.7.0.2:5060", TRANSPARENT)?;
        let exchange = bind(rig.lan(), "10.7.0.2:5060")?;
        assert_eq!(
            outside(&exchange, "10.9.0.1:7", 160)?,
            "10.9.0.2:8100".parse()?
        );
        Ok(())
    });
}

#[test]
fn a_sender_that_forbids_fragments_hears_the_servers_mtu() {
    live_test(|| {
        let rig = Rig::new()?;
        serve_echo(rig.bed.router(), "[::]:7")?;
        rig.bed
            .server()
            .ip("route add 10.9.0.1 dev eth0 mtu 1300\nroute add fd00:9::1 dev eth0 mtu 1300")?;
        let _daemons = start(&rig, "", "--transparent lan0 --transparent-host")?;
        let families = [("0.0.0.0:0", "10.9.0.1:7"), ("[::]:0", "[fd00:9::1]:7")];
        let hosts = [rig.lan(), rig.bed.client()];
        for (host, (any, to)) in hosts.iter().flat_map(|host| families.map(|it| (host, it))) {
            let socket = bind(host, any)?;
            socket.set_read_timeout(Some(PATIENCE))?;
            socket.connect(to)?;
            socket.send(&[0; 1400])?;
            let error = socket.recv(&mut [0]).unwrap_err();
            assert_eq!(error.raw_os_error(), Some(nix::libc::EMSGSIZE), "{to}");
            let mtu = match any {
                "[::]:0" => rustix::net::sockopt::ipv6_mtu(&socket)?,
                _ => getsockopt(&socket, sockopt::IpMtu)? as u32,
            };
            assert_eq!(mtu, 1300);
            // Its kernel now cuts such a datagram up, and then it passes.
            assert!(is_bonded(outside(&bind(host, any)?, to, 1400)?));
        }
        Ok(())
    });
}
