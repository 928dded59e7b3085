//! Two servers behind one address, as `docs/load-balancing.md` sets them up.

use mpstack_lab::live::{
    http::{HttpClient, HttpServer},
    testbed::{Namespace, Transport, live_test},
};

use crate::rig::{CARRIERS, Rig, WEB, status};

const BALANCER: &str = "table ip balancer {
    chain prerouting {
        type nat hook prerouting priority dstnat;
        ip daddr 203.0.113.1 meta l4proto { tcp, udp } th dport 4500 \
            dnat to numgen inc mod 2 map { 0 : 10.9.0.2, 1 : 10.10.0.2 }
        ip daddr 203.0.113.1 meta l4proto { tcp, udp } th dport 4501 dnat to 10.9.0.2
        ip daddr 203.0.113.1 meta l4proto { tcp, udp } th dport 4502 dnat to 10.10.0.2
    }
}";

#[test]
fn joins_reach_the_server_that_has_the_connection() {
    live_test(|| {
        for carrier in CARRIERS {
            let (rig, second) = (Rig::new()?, Namespace::new()?);
            second.add_veth("eth0", rig.bed.router(), "more")?;
            rig.bed
                .router()
                .ip("link set more up\naddress add 10.10.0.1/24 dev more")?;
            second.ip("link set eth0 up\naddress add 10.10.0.2/24 dev eth0\nroute add default via 10.10.0.1")?;
            rig.bed.router().nft(BALANCER)?;
            let _web = HttpServer::start(second.listen(Transport::Tcp, WEB.parse()?)?)?;

            let (hosts, mut daemons) = ([rig.bed.server(), &second], Vec::new());
            let common = format!("--admin 9100 --carrier {carrier}");
            for (host, port) in hosts.into_iter().zip([4501, 4502]) {
                let own = format!("--deny-initial-joins --announce 203.0.113.1:{port}");
                daemons.push(rig.daemon(
                    host,
                    &format!("server --listen 0.0.0.0:4500 --allow 127.0.0.1 {own} {common}"),
                )?);
            }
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
