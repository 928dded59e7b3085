//! Two servers behind one address, as `docs/load-balancing.md` sets them up.

use std::{
    collections::HashSet,
    io::{Read, Write},
};

use anyhow::Result;
use mpstack_lab::live::{
    http::{HttpClient, HttpServer},
    testbed::{Namespace, Process, Transport, live_test},
};

use crate::{
    rig::{CARRIERS, Rig, WEB, status, status_until},
    udp::{ask, bind, outside, serve_echo},
};

const BALANCER: &str = "table ip balancer {
    chain prerouting {
        type nat hook prerouting priority dstnat;
        ip daddr 203.0.113.1 meta l4proto { tcp, udp } th dport { 4500, 8100 } \
            dnat to numgen inc mod 2 map { 0 : 10.9.0.2, 1 : 10.10.0.2 }
        ip daddr 203.0.113.1 meta l4proto { tcp, udp } th dport 4501 dnat to 10.9.0.2
        ip daddr 203.0.113.1 meta l4proto { tcp, udp } th dport 4502 dnat to 10.10.0.2
    }
}";

fn start_servers(rig: &Rig, second: &Namespace, carrier: &str) -> Result<Vec<Process>> {
    second.add_veth("eth0", rig.bed.router(), "more")?;
    (rig.bed.router()).ip("link set more up\naddress add 10.10.0.1/24 dev more")?;
    second.ip(
        "link set eth0 up\naddress add 10.10.0.2/24 dev eth0\nroute add default via 10.10.0.1",
    )?;
    rig.bed.router().nft(BALANCER)?;
    let start = |(host, port)| {
        let own = format!("--deny-initial-joins --announce 203.0.113.1:{port} --carrier {carrier}");
        let common = "--allow 127.0.0.1 --allow 10.9.0.1 --ports 8100 --admin 9100 --drain 0";
        rig.daemon(
            host,
            &format!("server --listen 0.0.0.0:4500 {own} {common}"),
        )
    };
    [(rig.bed.server(), 4501), (second, 4502)]
        .into_iter()
        .map(start)
        .collect()
}

#[test]
fn joins_reach_the_server_that_has_the_connection() {
    live_test(|| {
        for carrier in CARRIERS {
            let (rig, second) = (Rig::new()?, Namespace::new()?);
            let mut daemons = start_servers(&rig, &second, carrier)?;
            let _web = HttpServer::start(second.listen(Transport::Tcp, WEB.parse()?)?)?;
            let (hosts, common) = (
                [rig.bed.server(), &second],
                format!("--admin 9100 --carrier {carrier}"),
            );
            // Flows take the newest channels. In a larger pool those may all be one server's.
            daemons.push(rig.daemon(
                rig.bed.client(),
                &format!("client --server 203.0.113.1:4500 --socks 1080 --warm 8 {common}"),
            )?);
            rig.warmed(8)?;

            let flows: Vec<_> = (0..8).map(|_| rig.socks(WEB)).collect::<Result<_, _>>()?;
            // Only the joined subflows are left.
            rig.bed.unplug(0)?;
            for flow in flows {
                HttpClient::new(flow).get(200_000)?;
            }
            // On UDP the balancer sees each uplink as one flow, so one server may get them all.
            for host in hosts.into_iter().filter(|_| carrier == "tun") {
                assert!(status(host)?["connections"]["total"].as_u64() > Some(0));
            }
        }
        Ok(())
    });
}

#[test]
fn datagrams_and_visitors_reach_the_client_through_either_server() {
    live_test(|| {
        let (rig, second, visitor) = (Rig::new()?, Namespace::new()?, Namespace::new()?);
        let mut servers = start_servers(&rig, &second, "auto")?;
        visitor.add_veth("eth0", rig.bed.router(), "guest")?;
        (rig.bed.router()).ip("link set guest up\naddress add 10.11.0.1/24 dev guest")?;
        visitor.ip(
            "link set eth0 up\naddress add 10.11.0.2/24 dev eth0\nroute add default via 10.11.0.1",
        )?;
        serve_echo(rig.bed.router(), "10.9.0.1:7")?;
        serve_echo(rig.lan(), "10.7.0.2:7")?;
        let service = rig.lan().listen(Transport::Tcp, "10.7.0.2:22".parse()?)?;
        let ways = "--transparent lan0 --publish 8100=10.7.0.2:22 --publish 8100/udp=10.7.0.2:7";
        let _client = rig.daemon(
            rig.bed.client(),
            &format!("client --server 203.0.113.1:4500 --admin 9100 {ways}"),
        )?;
        for host in [rig.bed.server(), &second] {
            status_until(host, |it| {
                it["clients"][0]["ports"]
                    .as_array()
                    .is_some_and(|it| it.len() == 2)
            })?;
        }

        // The balancer takes turns.
        let door = "203.0.113.1:8100".parse()?;
        for turn in 0..4 {
            let (mut outer, mut byte) = (visitor.connect(Transport::Tcp, door)?, [9]);
            outer.write_all(&[turn])?;
            service.accept()?.0.read_exact(&mut byte)?;
            assert_eq!(byte, [turn]);
        }
        for _ in 0..4 {
            ask(&bind(&visitor, "0.0.0.0:0")?, door, b"knock", b"knock")?;
        }

        // Both links carry a session, and it moves to the other server when its own goes.
        let both_pass =
            |it: &serde_json::Value| it["paths"][0]["udp"] == true && it["paths"][1]["udp"] == true;
        rig.client_until(both_pass)?;
        let (socket, mut exits) = (bind(rig.lan(), "0.0.0.0:0")?, HashSet::new());
        let first = outside(&socket, "10.9.0.1:7", 100)?.ip().to_string();
        let gone = usize::from(first == "10.10.0.2");
        let stays = ["10.10.0.2", "10.9.0.2"][gone];
        let rules = BALANCER.replace(
            "numgen inc mod 2 map { 0 : 10.9.0.2, 1 : 10.10.0.2 }",
            stays,
        );
        rig.bed
            .router()
            .nft(&format!("delete table ip balancer\n{rules}"))?;
        servers[gone].terminate()?;
        exits.extend([first, outside(&socket, "10.9.0.1:7", 100)?.ip().to_string()]);
        assert_eq!(
            exits,
            HashSet::from(["10.9.0.2".into(), "10.10.0.2".into()])
        );
        Ok(())
    });
}
