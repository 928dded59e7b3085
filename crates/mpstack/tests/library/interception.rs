//! Rules that take, refuse or leave a LAN's flows, on a host that is a router.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use anyhow::{Result, ensure};
use mpstack::{Captured, Carrier, IcmpError, InterceptRules, Interceptor, Stack, Verdict};
use mpstack_lab::live::testbed::{Testbed, live_test};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};

use crate::support::{Machine, pattern, two_veths};

const TAKEN: u8 = 1;
const DIRECT: u8 = 2;

fn router_with_lan() -> Result<Testbed> {
    let bed = two_veths().lan(true).build()?;
    bed.client().set_sysctl("net.ipv4.ip_forward", "1")?;
    bed.client()
        .set_sysctl("net.ipv6.conf.all.forwarding", "1")?;
    bed.router().nft("flush chain inet router sources")?;
    bed.router()
        .ip("route add 10.7.0.0/24 via 10.1.1.2\nroute add fd00:7::/64 via fd00:1:1::2")?;
    Ok(bed)
}

/// Answers every byte with `who`.
async fn answer(mut stream: impl AsyncRead + AsyncWrite + Unpin, who: u8) -> Result<()> {
    loop {
        stream.read_u8().await?;
        stream.write_u8(who).await?;
    }
}

fn serve_directly(machine: &Machine<'_>) -> Result<()> {
    machine.run(async {
        let listener = TcpListener::bind("[::]:80").await?;
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(answer(stream, DIRECT));
            }
        });
        Ok(())
    })
}

async fn ask(stream: &mut TcpStream) -> Result<u8> {
    stream.write_u8(0).await?;
    Ok(stream.read_u8().await?)
}

async fn verdict(to: IpAddr) -> Result<Verdict> {
    Ok(match TcpStream::connect(SocketAddr::new(to, 80)).await {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => Verdict::Refuse,
        stream => match ask(&mut stream?).await? {
            TAKEN => Verdict::Take,
            _ => Verdict::Leave,
        },
    })
}

#[test]
fn the_first_matching_rule_decides_and_a_change_spares_open_connections() {
    use Verdict::{Leave, Refuse, Take};
    for carrier in [Carrier::Tun, Carrier::Udp] {
        live_test(|| {
            let bed = router_with_lan()?;
            let (client, server) = (Machine::new(bed.client())?, Machine::new(bed.server())?);
            let lan = Machine::new(bed.lan().unwrap())?;
            serve_directly(&server)?;
            let [v4, v6, laptop]: [IpAddr; 3] = [
                "10.9.0.2".parse()?,
                "fd00:9::2".parse()?,
                "10.7.0.2".parse()?,
            ];
            let mut older = lan.run(async { Ok(TcpStream::connect((v4, 80)).await?) })?;

            let stack = client.stack(Stack::builder().carrier(carrier))?;
            let all = || InterceptRules::new().interface("lan0");
            let interceptor = client.run(intercept(&stack, all()))?;
            let mut taken = lan.run(async { Ok(TcpStream::connect((v4, 80)).await?) })?;

            for (rules, expected) in [
                (all().destination((v4, 8), Leave), [Leave, Take]),
                (
                    all()
                        .destination((v4, 32), Take)
                        .destination((v4, 8), Leave),
                    [Take, Take],
                ),
                (all().destination((v6, 0), Refuse), [Take, Refuse]),
                (
                    all()
                        .source((laptop, 32), Leave)
                        .destination((v4, 0), Refuse),
                    [Leave, Take],
                ),
                (
                    all()
                        .destination((v4, 0), Refuse)
                        .destination((v6, 0), Leave),
                    [Refuse, Leave],
                ),
            ] {
                client.run(async {
                    interceptor.set_rules(rules.clone()).await?;
                    let refused = interceptor.set_rules(all().interface("lan9")).await;
                    ensure!(refused.is_err_and(|error| error.kind() == ErrorKind::NotFound));
                    Ok(())
                })?;
                lan.run(async {
                    assert_eq!(
                        [verdict(v4).await?, verdict(v6).await?],
                        expected,
                        "{rules:?}"
                    );
                    assert_eq!(
                        [ask(&mut older).await?, ask(&mut taken).await?],
                        [DIRECT, TAKEN]
                    );
                    Ok(())
                })?;
            }
            client.stop(&stack)
        });
    }
}

#[test]
fn a_router_goes_on_forwarding_into_its_lan() {
    live_test(|| {
        let bed = router_with_lan()?;
        let (client, server) = (Machine::new(bed.client())?, Machine::new(bed.server())?);
        let lan = Machine::new(bed.lan().unwrap())?;
        serve_directly(&lan)?;
        let stack = client.stack(Stack::builder())?;
        for laptop in ["10.7.0.2", "fd00:7::2"] {
            assert_eq!(server.run(verdict(laptop.parse()?))?, Verdict::Leave);
        }
        client.stop(&stack)
    });
}

/// Answers every byte with [`TAKEN`], and every datagram with itself behind that, unless the rules
/// refuse them.
async fn intercept(stack: &Stack, rules: InterceptRules) -> Result<Arc<Interceptor>> {
    let interceptor = Arc::new(stack.intercept(rules).await?);
    let flows = interceptor.clone();
    tokio::spawn(async move {
        let connections = async {
            while let Ok(incoming) = flows.accept().await {
                match flows.verdict(incoming.ends()) {
                    Verdict::Refuse => incoming.refuse(),
                    _ => drop(tokio::spawn(async {
                        answer(incoming.accept().await?, TAKEN).await
                    })),
                }
            }
        };
        let echo = |got: Captured<'_>| {
            let payload = [&[TAKEN], got.payload].concat();
            let mut answer = got.with_payload(&payload);
            if flows.verdict(got.ends()) == Verdict::Refuse {
                answer.error = Some(IcmpError::port_unreachable(got.outer.ip()));
            }
            flows.answer(answer).unwrap();
        };
        tokio::join!(connections, flows.for_each_datagram(echo))
    });
    Ok(interceptor)
}

/// Answers every datagram to port 80 with itself behind [`DIRECT`].
async fn echo_directly() -> Result<()> {
    let socket = UdpSocket::bind("[::]:80").await?;
    tokio::spawn(async move {
        let mut buffer = [DIRECT; 5000];
        while let Ok((length, from)) = socket.recv_from(&mut buffer[1..]).await {
            socket.send_to(&buffer[..=length], from).await.ok();
        }
    });
    Ok(())
}

/// By a datagram that has to be fragmented both ways.
async fn udp_verdict(to: IpAddr) -> Result<Verdict> {
    let socket = UdpSocket::bind("[::]:0").await?;
    socket.connect((to, 80)).await?;
    let (sent, mut answer) = (pattern(3000), [0; 5000]);
    socket.send(&sent).await?;
    Ok(match socket.recv(&mut answer).await {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => Verdict::Refuse,
        length => {
            ensure!(answer[1..length?] == sent, "the echo differs");
            if answer[0] == TAKEN {
                Verdict::Take
            } else {
                Verdict::Leave
            }
        }
    })
}

#[test]
fn a_lans_datagrams_are_taken_but_not_its_answers_to_the_outside() {
    use Verdict::{Leave, Refuse, Take};
    let [v4, v6]: [IpAddr; 2] = ["10.9.0.2", "fd00:9::2"].map(|ip| ip.parse().unwrap());
    let all = || InterceptRules::new().interface("lan0");
    let firewall = "table inet theirs { chain passing { type filter hook forward priority 0;
        policy drop; iifname lan0 oifname wan1 accept; iifname wan1 accept; }\n}";
    for (carrier, rules, firewall, expected) in [
        (Carrier::Tun, all(), "", [Take, Take]),
        (
            Carrier::Udp,
            all()
                .destination((v4, 8), Leave)
                .destination((v6, 0), Refuse),
            "",
            [Leave, Refuse],
        ),
        // Taking them would cut the LAN off.
        (Carrier::Udp, all(), firewall, [Leave, Leave]),
    ] {
        live_test(|| {
            let bed = router_with_lan()?;
            bed.client()
                .set_sysctl("net.ipv4.conf.all.rp_filter", "1")?;
            bed.client().nft(firewall)?;
            let (client, server) = (Machine::new(bed.client())?, Machine::new(bed.server())?);
            let lan = Machine::new(bed.lan().unwrap())?;
            server.run(echo_directly())?;
            lan.run(echo_directly())?;
            let stack = client.stack(Stack::builder().carrier(carrier))?;
            client.run(intercept(&stack, rules))?;
            assert_eq!(
                [lan.run(udp_verdict(v4))?, lan.run(udp_verdict(v6))?],
                expected
            );
            for laptop in ["10.7.0.2", "fd00:7::2"] {
                assert_eq!(server.run(udp_verdict(laptop.parse()?))?, Leave);
            }
            client.stop(&stack)
        });
    }
}

#[test]
fn the_hosts_own_traffic_is_taken_except_from_the_stacks_sockets() {
    live_test(|| {
        let bed = two_veths().build()?;
        let (client, server) = (Machine::new(bed.client())?, Machine::new(bed.server())?);
        serve_directly(&server)?;
        server.run(echo_directly())?;
        let stack = client.stack(Stack::builder())?;
        client.run(async {
            intercept(&stack, InterceptRules::new().own_traffic(true)).await?;
            for ip in ["10.9.0.2", "fd00:9::2"] {
                let ip = ip.parse()?;
                assert_eq!(
                    [verdict(ip).await?, udp_verdict(ip).await?],
                    [Verdict::Take; 2]
                );
                let mut direct = stack.tcp_through("wan2", (ip, 80).into()).await?;
                assert_eq!(ask(&mut direct).await?, DIRECT);
                let (direct, mut who) = (stack.udp_through("wan2", (ip, 80).into()).await?, [0]);
                direct.send(b"").await?;
                direct.recv(&mut who).await?;
                assert_eq!(who, [DIRECT]);
            }
            Ok(())
        })?;
        client.stop(&stack)
    });
}

#[test]
fn a_visitor_reaches_the_lan_and_loopback_from_its_own_address_past_a_closed_firewall() {
    live_test(|| {
        let bed = two_veths().lan(true).build()?;
        let closed = |hook| {
            format!(
                "chain {hook} {{ type filter hook {hook} priority 0; policy drop; ct state established accept; icmpv6 type != 128 accept; }}"
            )
        };
        let (input, forward) = (closed("input"), closed("forward"));
        bed.client()
            .nft(&format!("table inet theirs {{\n{input}\n{forward}\n}}"))?;
        let (client, lan) = (
            Machine::new(bed.client())?,
            Machine::new(bed.lan().unwrap())?,
        );
        let stack = client.stack(Stack::builder().carrier(Carrier::Udp))?;
        let interceptor = client.run(intercept(&stack, InterceptRules::new().visited_port(80)))?;
        for (host, service, visitor) in [
            (&lan, "10.7.0.2:80", "203.0.113.9:1234"),
            (&lan, "[fd00:7::2]:80", "[2001:db8::9]:1234"),
            (&client, "127.0.0.1:80", "203.0.113.9:1234"),
            (&client, "10.7.0.1:80", "203.0.113.9:1234"),
        ] {
            let (service, visitor) = (service.parse()?, visitor.parse()?);
            let refused = client.run(async { Ok(interceptor.connect(visitor, service).await) })?;
            assert_eq!(refused.unwrap_err().kind(), ErrorKind::ConnectionRefused);
            let listener = host.run(async { Ok(TcpListener::bind(service).await?) })?;
            let mut stream =
                client.run(async { Ok(interceptor.connect(visitor, service).await?) })?;
            host.run(async {
                let (stream, seen) = listener.accept().await?;
                assert_eq!(seen, visitor);
                tokio::spawn(answer(stream, DIRECT));
                Ok(())
            })?;
            client.run(async {
                stream.write_u8(0).await?;
                assert_eq!(stream.read_u8().await?, DIRECT);
                stream.abort();
                Ok(())
            })?;
        }
        client.stop(&stack)
    });
}
