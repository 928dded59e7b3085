//! Listeners are reached as kernel sockets would be, on both carriers.

use std::io::ErrorKind;
use std::net::UdpSocket;

use anyhow::Result;
use mpstack::{Carrier, InterceptRules, Stack, Verdict};
use mpstack_lab::live::testbed::{Namespace, Transport, live_test};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::{Machine, SERVER, active, echo, joined, two_veths, until};

const CARRIERS: [Carrier; 2] = [Carrier::Tun, Carrier::Udp];

#[test]
fn a_wildcard_takes_both_families_and_reports_real_addresses() {
    live_test(|| {
        let bed = two_veths().build()?;
        let (client, server) = (Machine::new(bed.client())?, Machine::new(bed.server())?);
        for (carrier, offload) in [
            (Carrier::Tun, true),
            (Carrier::Tun, false),
            (Carrier::Udp, true),
        ] {
            let strays = bed.wrong_source_packets()?;
            let builder = Stack::builder().carrier(carrier).offload(offload);
            let (near, far) = (client.stack(builder.clone())?, server.stack(builder)?);
            assert_eq!(near.offloads(), carrier == Carrier::Tun && offload);
            let listener = server.run(async { Ok(far.listen("[::]:80").await?) })?;
            for (to, from) in [(SERVER, "10.1.1.2"), ("[fd00:9::2]:80", "fd00:1:1::2")] {
                client.run(async {
                    let mut stream = near.connect(to).await?;
                    let (accepted, peer) = listener.accept().await?;
                    assert_eq!(stream.local_addr().ip().to_string(), from);
                    assert_eq!(peer.ip().to_string(), from);
                    let (mut reader, mut writer) = accepted.into_split();
                    tokio::spawn(async move { tokio::io::copy(&mut reader, &mut writer).await });
                    joined(&stream, 2).await?;
                    echo(&mut stream, 1_000_000).await
                })?;
            }
            let counters = near.counters();
            assert_eq!((counters.malformed_packets, counters.bad_checksums), (0, 0));
            assert_eq!(bed.wrong_source_packets()?, strays);
            client.stop(&near)?;
            server.stop(&far)?;
        }
        Ok(())
    });
}

#[test]
fn a_host_with_only_loopback_reaches_itself() {
    live_test(|| {
        let host = Namespace::new()?;
        let machine = Machine::new(&host)?;
        for carrier in CARRIERS {
            let builder = Stack::builder().carrier(carrier);
            let server = machine.echo_server(builder.clone(), &["127.0.0.1:80", "0.0.0.0:81"])?;
            let client = machine.stack(builder)?;
            machine.run(async {
                for to in ["127.0.0.1:80", "127.0.0.2:81"] {
                    echo(&mut client.connect(to).await?, 200_000).await?;
                    echo(&mut server.connect(to).await?, 200_000).await?;
                    if carrier == Carrier::Tun {
                        echo(&mut TcpStream::connect(to).await?, 200_000).await?;
                    }
                }
                Ok(())
            })?;
        }
        Ok(())
    });
}

#[test]
fn a_loopback_listener_is_out_of_a_neighbours_reach() {
    live_test(|| {
        let bed = two_veths().build()?;
        let server = Machine::new(bed.server())?;
        let stack = server.echo_server(Stack::builder(), &["127.0.0.1:80", "10.9.0.2:81"])?;
        let router = bed.router();
        router.set_sysctl("net.ipv4.conf.servers.route_localnet", "1")?;
        router.ip("address flush dev lo\nroute add 127.0.0.1 via 10.9.0.2\nroute add 198.19.0.0/16 via 10.9.0.2")?;
        let reaches = |to: &str| -> Result<bool> {
            let to: std::net::SocketAddr = to.parse()?;
            let socket = router.socket(Transport::Tcp, to.ip())?;
            Ok(socket
                .connect_timeout(&to.into(), std::time::Duration::from_millis(200))
                .is_ok())
        };
        router.connect(Transport::Tcp, "10.9.0.2:81".parse()?)?;
        for to in ["10.9.0.2:80", "127.0.0.1:80", "198.19.64.2:80"] {
            assert!(!reaches(to)?, "{to}");
        }
        assert_eq!(stack.counters().connections_accepted, 1);
        Ok(())
    });
}

#[test]
fn a_port_is_held_while_it_is_needed_and_no_longer() {
    live_test(|| {
        let bed = two_veths().build()?;
        let (client, server) = (Machine::new(bed.client())?, Machine::new(bed.server())?);
        let (near, far) = (
            client.stack(Stack::builder().path("wan1"))?,
            server.stack(Stack::builder())?,
        );
        let is_free = || {
            bed.server()
                .enter(|| std::net::TcpListener::bind(SERVER).is_ok())
                .unwrap()
        };
        let listener = server.run(async {
            let kernel = std::net::TcpListener::bind(SERVER)?;
            let taken = far.listen(SERVER).await.unwrap_err();
            assert_eq!(taken.kind(), ErrorKind::AddrInUse);
            assert!(taken.to_string().contains("choose another"), "{taken}");
            drop(kernel);
            Ok(far.listen(SERVER).await?)
        })?;
        assert!(!is_free());
        client.run(async {
            let stream = near.connect(SERVER).await?;
            let accepted = listener.accept().await?;
            drop(listener);
            assert_eq!(
                near.connect(SERVER).await.unwrap_err().kind(),
                ErrorKind::ConnectionRefused
            );
            near.set_paths(Vec::new()).await?;
            joined(&stream, 2).await?;
            drop((stream, accepted));
            until("the port is free", is_free).await
        })
    });
}

#[test]
fn an_announced_port_takes_joins_but_no_connections() {
    live_test(|| {
        let bed = two_veths().build()?;
        let (client, server) = (Machine::new(bed.client())?, Machine::new(bed.server())?);
        for carrier in CARRIERS {
            let builder = Stack::builder().carrier(carrier);
            let announcing = builder.clone().announce("10.9.0.2:8080".parse()?);
            let _server = server.echo_server(announcing.deny_initial_joins(true), &[SERVER])?;
            let stack = client.stack(builder)?;
            client.run(async {
                let mut stream = stack.connect(SERVER).await?;
                echo(&mut stream, 1000).await?;
                until("wan2 joins", || {
                    active(&stream).iter().any(|ip| ip == "10.1.2.2")
                })
                .await?;
                assert!(
                    stream.stats()?.subflows[1..]
                        .iter()
                        .all(|s| s.remote.port() == 8080)
                );
                let refusal = stack.connect("10.9.0.2:8080").await.unwrap_err();
                assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);
                Ok(())
            })?;
        }
        Ok(())
    });
}

#[test]
fn the_udp_carrier_counts_junk_and_answers_none_of_it() {
    live_test(|| {
        let host = Namespace::new()?;
        let machine = Machine::new(&host)?;
        let server =
            machine.echo_server(Stack::builder().carrier(Carrier::Udp), &["127.0.0.1:80"])?;
        let socket = host.enter(|| UdpSocket::bind("127.0.0.1:0"))??;
        for junk in [
            &b""[..],
            b"GET / HTTP/1.0\r\n\r\n",
            b"MP\x01\0short",
            &[b'M', b'P', 3, 0].repeat(9),
            // Version 2 is a datagram session's, and this one belongs to none.
            &[b'M', b'P', 2, 0].repeat(9),
        ] {
            socket.send_to(junk, "127.0.0.1:80")?;
        }
        machine.run(until("all are counted", || {
            server.counters().malformed_packets == 4 && server.datagram_rejections().forged == 1
        }))?;
        socket.set_nonblocking(true)?;
        assert!(socket.recv(&mut [0; 100]).is_err());
        Ok(())
    });
}

#[test]
fn interception_takes_passing_tcp_but_not_the_bypassed() {
    live_test(|| {
        let bed = two_veths().lan(true).build()?;
        let odd_name = "l\"}an;<b>";
        bed.client()
            .set_sysctl("net.ipv6.conf.lan0.keep_addr_on_down", "1")?;
        bed.client().ip("link set lan0 down")?;
        bed.client()
            .run(&format!("ip link set lan0 name {odd_name}"))?;
        bed.client().run(&format!("ip link set {odd_name} up"))?;
        let (client, lan) = (
            Machine::new(bed.client())?,
            Machine::new(bed.lan().unwrap())?,
        );
        let stack = client.stack(Stack::builder().carrier(Carrier::Udp))?;
        let rules = InterceptRules::new().interface(odd_name);
        let rules = rules.destination(("192.0.2.7".parse()?, 24), Verdict::Leave);
        let interceptor = client.run(async { Ok(stack.intercept(rules).await?) })?;
        lan.run(async {
            let bypassed = tokio::spawn(TcpStream::connect("192.0.2.1:80"));
            for to in ["203.0.113.5:443", "[2001:db8::5]:443"] {
                let sender =
                    tokio::spawn(async move { TcpStream::connect(to).await?.write_u8(7).await });
                let incoming = interceptor.accept().await?;
                assert_eq!(incoming.ends().outer, to.parse()?);
                assert_eq!(incoming.accept().await?.read_u8().await?, 7);
                sender.await??;
            }
            let own = TcpStream::connect("10.7.0.1:443").await.unwrap_err();
            assert_eq!(own.kind(), ErrorKind::ConnectionRefused);
            assert!(!bypassed.is_finished() || bypassed.await?.is_err());
            Ok(())
        })?;
        drop(interceptor);
        let gone = || {
            bed.client()
                .run("nft list ruleset")
                .is_ok_and(|r| !r.contains("mpstack0in"))
        };
        client.run(until("its table is gone", gone))
    });
}
