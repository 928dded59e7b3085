//! Rules that take, refuse or leave a LAN's connections, on a host that is a router.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use anyhow::{Result, ensure};
use mpstack::{Carrier, InterceptRules, Stack, Verdict};
use mpstack_lab::live::testbed::{Testbed, live_test};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::support::{Machine, two_veths};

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
async fn answer(mut stream: TcpStream, who: u8) -> Result<()> {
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
            let interceptor =
                client.run(async { Ok(Arc::new(stack.intercept_with(all()).await?)) })?;
            let accepting = interceptor.clone();
            client.run(async {
                tokio::spawn(async move {
                    while let Ok((stream, _)) = accepting.accept().await {
                        tokio::spawn(answer(stream, TAKEN));
                    }
                });
                Ok(())
            })?;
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
