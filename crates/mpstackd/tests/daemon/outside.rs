//! What goes outside the tunnel takes a link that works.

use std::{
    fs,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use mpstack_lab::live::testbed::{Namespace, live_test};
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, TYPE, rdata::RData};

use crate::{names::name_server, rig::*, udp::*};

/// Asks once, and returns the address in the answer.
fn look_up(host: &Namespace, server: &str, name: &str, flags: PacketFlag) -> Result<[u8; 4]> {
    let mut query = Packet::new_query(7);
    query.set_flags(flags);
    let question = Question::new(Name::new(name)?, TYPE::A.into(), CLASS::IN.into(), false);
    query.questions.push(question);
    let (socket, mut reply) = (bind(host, "0.0.0.0:0")?, [0; 512]);
    socket.set_read_timeout(Some(Duration::from_secs(2)))?;
    socket.send_to(&query.build_bytes_vec()?, (server, 53))?;
    let length = socket.recv(&mut reply)?;
    match Packet::parse(&reply[..length])?
        .answers
        .first()
        .map(|it| &it.rdata)
    {
        Some(RData::A(a)) => Ok(a.address.to_be_bytes()),
        other => anyhow::bail!("{other:?}"),
    }
}

/// The first link's modem is cut off too, as if it had nobody to ask.
fn silence_first_link(rig: &Rig) -> Result<()> {
    rig.bed.cut(0)?;
    rig.bed.router().nft(
        "table inet dead { chain c { type filter hook input priority 0; iifname port1 udp dport 53 drop; ip daddr 10.1.1.1 drop; }; }",
    )
}

#[test]
fn the_routers_resolver_outlives_the_link_of_its_name_server() {
    const RECURSIVE: PacketFlag = PacketFlag::RECURSION_DESIRED;
    live_test(|| {
        // The name server that dnsmasq asks, and the one that is left to answer.
        let cases = [
            ("10.9.0.1", "10.9.0.1"),
            ("10.1.1.1", "10.1.2.1"),
            ("10.1.1.1", "the server's"),
        ];
        in_parallel(cases, |&(upstream, survivor)| {
            let rig = Rig::new()?;
            name_server(&rig, upstream, &["192.0.2.1"])?;
            let expected = match survivor {
                "10.9.0.1" => 1,
                "10.1.2.1" => name_server(&rig, survivor, &["192.0.2.2"]).map(|_| 2)?,
                _ => name_server(&rig, "10.9.0.1", &["192.0.2.3"]).map(|_| 3)?,
            };
            let config = rig.file("dnsmasq.conf");
            let text =
                format!("no-resolv\nno-hosts\nserver={upstream}\nuser=\ngroup=\npid-file=\n");
            fs::write(&config, text)?;
            let _resolver = rig
                .bed
                .client()
                .spawn("dnsmasq", &["--no-daemon", "-C", &config])?;
            let server = format!("server {SERVER_FLAGS}");
            let _server = rig.with_name_server(rig.bed.server(), "10.9.0.1", &server)?;
            let _client = rig.client(TRANSPARENT)?;
            let ask = |name| look_up(rig.lan(), "10.7.0.1", name, RECURSIVE);
            assert_eq!(eventually(|| ask("before.example"))?, [192, 0, 2, 1]);

            silence_first_link(&rig)?;
            assert_eq!(ask("after.example")?, [192, 0, 2, expected]);
            // Whoever asks an authority for itself is not given another's word.
            let iterative = look_up(rig.bed.client(), upstream, "a.example", PacketFlag::empty());
            assert_eq!(iterative.is_ok(), upstream == survivor);
            Ok(())
        })
    });
}

#[test]
fn new_flows_outside_the_tunnel_leave_a_silent_link() {
    live_test(|| {
        let cases = [
            "--transparent lan0 --bypass 10.9.0.2",
            "--transparent lan0 --bypass-source 10.7.0.2",
            "--transparent lan0 --when-down direct",
            "--transparent-host --bypass 10.9.0.2",
            "--transparent-host --when-down direct",
        ];
        in_parallel(cases, |&flags| {
            let rig = Rig::new()?;
            rig.make_router()?;
            serve_sources(rig.bed.server(), "[::]:81")?;
            let [mut server, _client] = start(&rig, "", flags)?;
            if flags.contains("direct") {
                server.terminate()?;
                rig.client_until(|status| status["tunnel"]["state"] == "down")?;
            }
            let host = if flags.contains("lan0") {
                rig.lan()
            } else {
                rig.bed.client()
            };
            let by_udp = || outside(&bind(host, "0.0.0.0:0")?, ECHO, 100);
            let by_tcp = || source_of(&try_connect(host, "10.9.0.2:81", PATIENCE)?);
            let first = by_tcp()?.ip();
            ensure!(!is_bonded((first, 0).into()) && by_udp()?.ip() == first);

            rig.bed.cut(0)?;
            // Without a server, nothing but the datagrams themselves can find out.
            let second = if flags.contains("direct") {
                by_udp()
            } else {
                by_tcp()
            }?
            .ip();
            ensure!(second != first && !is_bonded((second, 0).into()));
            assert_eq!([by_tcp()?.ip(), by_udp()?.ip()], [second; 2]);
            ping(host, "10.9.0.2", 100)?;

            if flags.contains("bypass-source") {
                rig.bed.mend(0)?;
                let mended = Instant::now();
                while by_tcp()?.ip() != first {
                    ensure!(mended.elapsed() < PATIENCE, "the first link stays unused");
                    std::thread::sleep(BRIEFLY);
                }
            }
            Ok(())
        })
    });
}
