//! UDP and ping through the tunnel, by every way in.

use std::{
    io::{ErrorKind, Read, Write},
    net::{SocketAddr, UdpSocket},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use mpstack_lab::live::{
    http::HttpClient,
    testbed::{Link, Transport, live_test},
};
use nix::sys::socket::{setsockopt, sockopt};
use serde_json::Value;

use crate::{rig::*, udp::*};

#[test]
fn a_lans_udp_and_ping_keep_one_outside_port_across_cuts() {
    live_test(|| {
        in_parallel(CARRIERS, |carrier| {
            let (rig, both) = (Rig::new()?, format!("--carrier {carrier}"));
            // One carrier's server pings by a ping socket, and the other's by a raw one.
            if *carrier == "tun" {
                rig.bed
                    .server()
                    .set_sysctl("net.ipv4.ping_group_range", "0 0")?;
            }
            serve_echo(rig.bed.router(), "10.9.0.1:7")?;
            let _daemons = start(
                &rig,
                &both,
                &format!("{both} {TRANSPARENT} --open-nat 10.7.0.2"),
            )?;
            let socket = bind(rig.lan(), "0.0.0.0:0")?;
            let first = outside(&socket, ECHO, 0)?;
            ensure!(is_bonded(first), "it came from {first}");
            assert_eq!(outside(&socket, "10.9.0.1:7", 9000)?, first);
            assert!(is_bonded(outside(
                &bind(rig.lan(), "[::]:0")?,
                ECHO_V6,
                9000
            )?));
            ping(rig.lan(), "10.9.0.1", 3000)?;
            ping(rig.lan(), "fd00:9::1", 3000)?;

            let (stranger, mut heard) = (bind(rig.bed.router(), "10.9.0.1:0")?, [0; 9]);
            socket.set_read_timeout(Some(PATIENCE))?;
            stranger.send_to(b"calling", first)?;
            while socket.recv_from(&mut heard)?.1 != stranger.local_addr()? {}
            assert_eq!(&heard[..7], b"calling");
            socket.set_read_timeout(Some(BRIEFLY))?;

            rig.client_until(|status| (0..2).all(|path| status["paths"][path]["udp"] == true))?;
            for path in [0, 1] {
                rig.bed.cut(path)?;
                assert_eq!(outside(&socket, ECHO, 160)?, first);
                rig.bed.mend(path)?;
            }
            rig.bed.renumber_nat(0, 1)?;
            assert_eq!(outside(&socket, ECHO, 160)?, first);

            rig.bed.unplug(1)?;
            rig.bed.client().ip(
                "address del 10.1.1.2/24 dev wan1\naddress add 10.1.1.77/24 dev wan1\n\
                 route add default via 10.1.1.1 dev wan1 metric 100",
            )?;
            assert_eq!(outside(&socket, ECHO, 160)?, first);
            Ok(())
        })
    });
}

#[test]
fn icmp_errors_come_back_and_datagrams_count_on_their_link() {
    live_test(|| {
        let rig = Rig::new()?;
        // Only a hop limit that was passed on lets a packet expire at the router, which drops the rest.
        rig.bed.router().ip("route add 198.51.100.1 via 10.9.0.2")?;
        rig.silence(1, true)?;
        let _daemons = start(&rig, "", TRANSPARENT)?;
        let first_error = |to: &str, hops| {
            let to: SocketAddr = to.parse()?;
            let socket = bind(rig.lan(), "[::]:0")?;
            setsockopt(&socket, sockopt::Ipv4RecvErr, &true)?;
            setsockopt(&socket, sockopt::Ipv6RecvErr, &true)?;
            socket.set_ttl(hops)?;
            let started = Instant::now();
            while started.elapsed() < PATIENCE {
                let sent = socket.send_to(b"anybody?", to);
                match sent.and_then(|_| socket.recv(&mut [0])) {
                    Err(error) if error.kind() != ErrorKind::WouldBlock => return Ok(error.kind()),
                    _ => {}
                }
            }
            bail!("no error from {to}")
        };
        assert_eq!(first_error("10.9.0.2:1", 64)?, ErrorKind::ConnectionRefused);
        assert_eq!(
            first_error("[fd00:9::2]:1", 64)?,
            ErrorKind::ConnectionRefused
        );
        assert_eq!(
            first_error("198.51.100.1:1", 2)?,
            ErrorKind::HostUnreachable
        );

        let socket = bind(rig.lan(), "0.0.0.0:0")?;
        (0..10).try_for_each(|_| outside(&socket, ECHO, 9000).map(drop))?;
        let carried = |status: &Value, list: &str| {
            let all = status[list].as_array().into_iter().flatten();
            all.filter_map(|it| it["bytes_received"].as_u64())
                .sum::<u64>()
        };
        rig.client_until(|status| carried(status, "paths") > 90_000)?;
        status_until(rig.bed.server(), |status| {
            carried(status, "clients") > 90_000
        })
        .map(drop)
    });
}

#[test]
fn a_call_is_copied_to_a_second_link_unless_that_is_metered() {
    live_test(|| {
        in_parallel([("", true), (",metered", false)], |&(option, is_copied)| {
            let rig = Rig::with_links([Link::emulated(10.0, 10), Link::emulated(10.0, 100)])?;
            let _daemons = start(
                &rig,
                "",
                &format!("{TRANSPARENT} --warm 1 --path wan1 --path wan2{option}"),
            )?;
            let socket = bind(rig.lan(), "0.0.0.0:0")?;
            let call = || (0..50).try_for_each(|_| outside(&socket, ECHO, 200).map(drop));
            rig.client_until(|status| status["paths"][1]["udp"] == true)?;
            call()?;
            let before = status(rig.bed.client())?;
            call()?;
            let after = status(rig.bed.client())?;
            for key in ["bytes_sent", "bytes_received"] {
                let [before, after] =
                    [&before, &after].map(|it| it["paths"][1][key].as_u64().unwrap());
                assert_eq!(
                    after - before > 5000,
                    is_copied,
                    "{key}: {before}, then {after}"
                );
            }
            Ok(())
        })
    });
}

#[test]
fn where_udp_does_not_pass_datagrams_travel_in_tcp_and_the_status_says_so() {
    live_test(|| {
        in_parallel(["filtered", "taken"], |&obstacle| {
            let rig = Rig::new()?;
            let _taken = (obstacle == "taken")
                .then(|| bind(rig.bed.server(), "10.9.0.2:4500"))
                .transpose()?;
            rig.bed
                .router()
                .nft("add rule inet router black_holes udp dport 4500 drop")?;
            let [server, _client] = start(&rig, "", TRANSPARENT)?;
            let socket = bind(rig.lan(), "0.0.0.0:0")?;
            for size in [1, 1200, 60_000] {
                assert!(is_bonded(outside(&socket, ECHO, size)?));
            }
            let status = rig.client_until(|status| status["datagrams"]["state"] == "tcp")?;
            assert!(count(&status, "sent_in_tcp") >= 3);
            match obstacle {
                "taken" => server.wait_for_log("inside the tunnel's TCP", PATIENCE),
                _ => rig
                    .client_until(|status| status["paths"][1]["udp"] == false)
                    .map(drop),
            }
        })
    });
}

#[test]
fn what_the_server_does_not_take_keeps_the_ordinary_route() {
    live_test(|| {
        let cases = [
            ("--datagrams off", "--when-down direct", ECHO),
            ("", "--datagrams off", ECHO),
            ("", "--bypass 10.9.0.2", ECHO),
            ("", "", "10.1.1.1:7"),
        ];
        in_parallel(cases, |&(server, client, to)| {
            let rig = Rig::new()?;
            rig.make_router()?;
            serve_echo(rig.bed.router(), "[::]:7")?;
            let [_server, daemon] = start(&rig, server, &format!("{TRANSPARENT} {client}"))?;
            let seen = outside(&bind(rig.lan(), "0.0.0.0:0")?, to, 100)?;
            ensure!(!is_bonded(seen), "it came from {seen}");
            if !server.is_empty() {
                daemon.wait_for_log("takes no datagrams", PATIENCE)?;
            }
            Ok(())
        })
    });
}

#[test]
fn datagrams_follow_when_down_and_come_back_with_the_server() {
    live_test(|| {
        in_parallel(["block", "direct"], |&when_down| {
            let rig = Rig::new()?;
            rig.make_router()?;
            let [mut server, _client] =
                start(&rig, "", &format!("{TRANSPARENT} --when-down {when_down}"))?;
            let socket = bind(rig.lan(), "0.0.0.0:0")?;
            assert!(is_bonded(outside(&socket, ECHO, 100)?));

            server.terminate()?;
            rig.client_until(|status| status["tunnel"]["state"] == "down")?;
            if when_down == "direct" {
                assert!(!is_bonded(outside(&socket, ECHO, 100)?));
            } else {
                socket.send_to(b"blocked", ECHO)?;
                assert!(socket.recv(&mut [0]).is_err());
            }

            let _server = rig.server(ALLOW)?;
            rig.client_until(|status| status["datagrams"]["state"] == "udp")?;
            assert!(is_bonded(outside(&socket, ECHO, 100)?));
            Ok(())
        })
    });
}

#[test]
fn a_call_alone_finds_out_that_the_server_is_silent() {
    live_test(|| {
        let rig = Rig::new()?;
        // Beside a metered link the next ping is 15 s away or more.
        let _daemons = start(
            &rig,
            "",
            "--forward-udp 5300=localhost:7 --path wan*,metered",
        )?;
        let socket = bind(rig.bed.client(), "127.0.0.1:0")?;
        outside(&socket, "127.0.0.1:5300", 100)?;
        rig.client_until(|status| {
            status["paths"][0]["idle_rtt_ms"].is_number() && status["uptime_s"].as_f64() > Some(2.5)
        })?;
        rig.silence(4500, true)?;
        let silenced = Instant::now();
        rig.client_until(|status| {
            socket.send_to(b"hello?", "127.0.0.1:5300").ok();
            status["tunnel"]["state"] == "down"
        })?;
        assert!(silenced.elapsed() < Duration::from_secs(12));
        Ok(())
    });
}

#[test]
fn socks_relays_for_its_client_alone_and_for_as_long_as_it_stays() {
    live_test(|| {
        let rig = Rig::new()?;
        let _daemons = start(&rig, "", "")?;
        let mut control = rig.local(1080)?;
        control.write_all(b"\x05\x01\0\x05\x03\0\x01\0\0\0\0\0\0")?;
        let mut replies = [0; 12];
        control.read_exact(&mut replies)?;
        assert_eq!(replies[..10], *b"\x05\0\x05\0\0\x01\x7f\0\0\x01");
        let relay = SocketAddr::from((
            [127, 0, 0, 1],
            u16::from_be_bytes([replies[10], replies[11]]),
        ));
        let wrap = |to: &str, payload: &[u8]| {
            anyhow::Ok([&[0; 3], &socks_request(to)?[6..], payload].concat())
        };

        let socket = bind(rig.bed.client(), "127.0.0.1:0")?;
        let mut ports = Vec::new();
        for (to, from) in [
            (ECHO, ECHO),
            (ECHO_V6, ECHO_V6),
            ("localhost:7", "127.0.0.1:7"),
        ] {
            let (answer, _) = ask(&socket, relay, &wrap(to, to.as_bytes())?, to.as_bytes())?;
            let echo = answer
                .strip_prefix(&wrap(from, b"")?[..])
                .context("a wrong header")?;
            ports.push(read_echo(echo)?.0.port());
        }
        assert_eq!(ports, [ports[0]; 3]);

        for forbidden in [
            "127.0.0.2:7",
            "192.168.1.1:53",
            "[::1]:7",
            "[::ffff:127.0.0.2]:7",
        ] {
            socket.send_to(&wrap(forbidden, b"")?, relay)?;
        }
        status_until(rig.bed.server(), |status| count(status, "refused") == 4)?;

        let other = bind(rig.bed.client(), "127.0.0.9:0")?;
        other.send_to(&wrap(ECHO, b"other")?, relay)?;
        assert!(other.recv(&mut [0]).is_err());

        control.shutdown(std::net::Shutdown::Write)?;
        assert_eq!(control.read(&mut [0])?, 0);
        bind(rig.bed.client(), &relay.to_string()).map(drop)
    });
}

#[test]
fn a_forwarded_port_hears_only_its_destination_and_the_server_only_its_client() {
    live_test(|| {
        let rig = Rig::new()?;
        let _daemons = start(&rig, "", "--forward-udp 5300=localhost:7")?;
        let [first, second] = [(); 2].map(|()| bind(rig.bed.client(), "127.0.0.1:0").unwrap());
        let seen = outside(&first, "127.0.0.1:5300", 2000)?;
        assert_ne!(outside(&second, "127.0.0.1:5300", 2000)?, seen);

        bind(rig.bed.server(), "127.0.0.1:0")?.send_to(b"stranger", seen)?;
        let outsider = bind(rig.bed.router(), "0.0.0.0:0")?;
        for length in [10, 100] {
            outsider.send_to(
                &[&b"MP\x03"[..], &vec![0; length]].concat(),
                "10.9.0.2:4500",
            )?;
        }
        let counts =
            |status: &Value| ["refused", "forged", "truncated"].map(|name| count(status, name));
        status_until(rig.bed.server(), |status| counts(status) == [1; 3])?;
        assert!(outsider.recv(&mut [0]).is_err());
        Ok(())
    });
}

#[test]
fn the_hosts_own_traffic_is_bonded_and_survives_its_first_link() {
    live_test(|| {
        in_parallel(CARRIERS, |carrier| {
            let (rig, both) = (Rig::new()?, format!("--carrier {carrier}"));
            let _daemons = start(&rig, &both, &format!("{both} --transparent-host"))?;
            let (host, socket) = (rig.bed.client(), bind(rig.bed.client(), "0.0.0.0:0")?);
            let first = outside(&socket, ECHO, 3000)?;
            assert!(is_bonded(first));
            let mut http = HttpClient::new(host.connect(Transport::Tcp, "10.9.0.2:8000".parse()?)?);
            http.get(100_000)?;

            rig.bed.cut(0)?;
            http.get(100_000)?;
            assert_eq!(outside(&socket, ECHO, 100)?, first);
            ping(host, "fd00:9::1", 3000)
        })
    });
}

#[test]
fn a_flood_of_new_flows_spares_a_call_and_tcp() {
    live_test(|| {
        let rig = Rig::new()?;
        let [server, client] = start(&rig, "", TRANSPARENT)?;
        let call = bind(rig.lan(), "0.0.0.0:0")?;
        let first = outside(&call, ECHO, 160)?;
        assert_eq!(outside(&call, ECHO, 160)?, first);
        let before = [server.resident_bytes()?, client.resident_bytes()?];

        rig.lan().enter(|| {
            for port in 1024..30_000 {
                UdpSocket::bind(("0.0.0.0", port))?.send_to(b"flood", "10.9.0.2:9")?;
                if port % 1000 == 0 {
                    call.send_to(b"still here", ECHO)?;
                }
            }
            anyhow::Ok(())
        })??;
        HttpClient::new(
            rig.lan()
                .connect(Transport::Tcp, "10.9.0.2:8000".parse()?)?,
        )
        .get(1_000_000)?;
        assert_eq!(outside(&call, ECHO, 160)?, first);
        let status = status(rig.bed.client())?;
        assert!(
            count(&status, "over_limit") > 0 && status["datagrams"]["flows"].as_u64() <= Some(4096)
        );
        for (daemon, before) in [server, client].iter().zip(before) {
            assert!(daemon.resident_bytes()? < before + 30_000_000);
        }
        let tracked = rig
            .bed
            .client()
            .run("cat /proc/sys/net/netfilter/nf_conntrack_count")?;
        assert!(tracked.trim().parse::<u32>()? < 1000);
        Ok(())
    });
}

#[test]
fn datagrams_hold_up_no_exit_and_leave_nothing_on_the_host() {
    live_test(|| {
        let rig = Rig::new()?;
        serve_echo(rig.bed.server(), ECHO)?;
        let host = rig.bed.client();
        let settings = || {
            let forwarding = "grep -r . /proc/sys/net/ipv4/conf --include=forwarding";
            let commands = ["ip -4 rule", "ip -6 rule", "nft list ruleset", forwarding];
            commands
                .into_iter()
                .map(|command| host.run(command))
                .collect::<Result<String>>()
        };
        let before = settings()?;
        let server = format!("server --listen 10.9.0.2:4500 {ALLOW} --drain 600");
        let client =
            format!("client --server 10.9.0.2:4500 {TRANSPARENT} --transparent-host --drain 600");
        let mut server = rig.daemon(rig.bed.server(), &server)?;
        for leaves_first in ["client", "server"] {
            let mut client = rig.daemon(host, &client)?;
            outside(&bind(rig.lan(), "0.0.0.0:0")?, ECHO, 100)?;
            ensure!(leaves_first == "client" || server.terminate()?.success());
            ensure!(client.terminate()?.success());
            assert_eq!(settings()?, before);
        }
        Ok(())
    });
}
