//! What `--transparent` takes, leaves and refuses, by what the server offers.

use std::{io::ErrorKind, net::TcpStream};

use anyhow::Result;
use mpstack_lab::live::{
    http::{HttpClient, HttpServer},
    testbed::{Namespace, Transport, live_test},
};
use nix::sys::socket::{setsockopt, sockopt};

use crate::{
    rig::{PATIENCE, Rig, eventually, status},
    udp,
};

fn fetch(rig: &Rig, address: &str) -> Result<()> {
    Ok(HttpClient::new(rig.lan().connect(Transport::Tcp, address.parse()?)?).get(10_000)?)
}

#[test]
fn a_modems_page_keeps_the_ordinary_route_with_or_without_the_server() {
    live_test(|| {
        let rig = Rig::new()?;
        let modem = rig.bed.router();
        rig.make_router()?;
        modem.ip("address add 192.168.100.1/32 dev lo")?;
        let _page = HttpServer::start(modem.listen(Transport::Tcp, "0.0.0.0:80".parse()?)?)?;

        let mut early = rig.client("--transparent lan0 --warm 1")?;
        fetch(&rig, "192.168.100.1:80")?;
        early.terminate()?;

        let mut server = rig.server("--allow 10.9.0.2")?;
        let _client = rig.client("--transparent lan0 --warm 1")?;
        let pages = ["192.168.100.1:80", "10.1.2.1:80"];
        pages.iter().try_for_each(|page| fetch(&rig, page))?;
        fetch(&rig, "10.9.0.2:8000")?;
        assert_eq!(status(rig.bed.server())?["connections"]["total"], 1);

        server.terminate()?;
        rig.client_until(|status| status["tunnel"]["state"] == "down")?;
        pages.iter().try_for_each(|page| fetch(&rig, page))?;
        assert!(fetch(&rig, "10.9.0.2:8000").is_err());
        Ok(())
    });
}

#[test]
fn a_family_that_the_server_lacks_is_refused_before_the_handshake() {
    live_test(|| {
        let rig = Rig::new()?;
        rig.bed
            .server()
            .set_sysctl("net.ipv6.conf.eth0.disable_ipv6", "1")?;
        let _server = rig.server("--allow 10.9.0.2 --allow fd00:9::/64")?;
        let _client = rig.client("--transparent lan0 --warm 1")?;
        for address in ["[2001:db8::1]:80", "[fd00:9::2]:8000"] {
            let connected = rig.lan().enter(|| TcpStream::connect(address))?;
            let kind = connected.err().map(|error| error.kind());
            assert_eq!(kind, Some(ErrorKind::ConnectionRefused), "{address}");
        }
        fetch(&rig, "10.9.0.2:8000")
    });
}

#[test]
fn several_lans_are_taken_but_not_a_bypassed_device() {
    live_test(|| {
        let (rig, guests) = (Rig::new()?, Namespace::new()?);
        let home = rig.bed.client();
        guests.add_veth("eth0", home, "lan1")?;
        home.ip("link set lan1 up\naddress add 10.6.0.1/24 dev lan1")?;
        guests.ip(
            "link set eth0 up\naddress add 10.6.0.2/24 dev eth0\nroute add default via 10.6.0.1",
        )?;
        home.set_sysctl("net.ipv4.ip_forward", "1")?;
        home.nft("table ip home { chain out { type nat hook postrouting priority 100; ip saddr 10.7.0.0/24 masquerade; }; }")?;
        let _server = rig.server("--allow 10.9.0.2 --allow fd00:9::2")?;
        let _client =
            rig.client("--transparent lan0 --transparent lan1 --bypass-source 10.7.0.2 --warm 1")?;

        fetch(&rig, "10.9.0.2:8000")?;
        assert_eq!(status(rig.bed.server())?["connections"]["total"], 0);
        fetch(&rig, "[fd00:9::2]:8000")?;
        HttpClient::new(guests.connect(Transport::Tcp, "10.9.0.2:8000".parse()?)?).get(1000)?;
        assert_eq!(status(rig.bed.server())?["connections"]["total"], 2);
        Ok(())
    });
}

/// The kernel logs a flow's first packets without cutting them up.
#[test]
fn datagrams_that_are_sent_as_a_batch_never_arrive_as_one() {
    live_test(|| {
        let rig = Rig::new()?;
        rig.bed.client().nft(
            "table inet theirs { chain passing { type filter hook forward priority 0; policy drop; \
             ct state established accept; oifname \"wan*\" accept; }; }",
        )?;
        let _daemons = udp::start(&rig, "", udp::TRANSPARENT)?;
        for to in ["10.9.0.2:9", "[fd00:9::2]:9"] {
            let (sender, sink) = (
                udp::bind(rig.lan(), "[::]:0")?,
                udp::bind(rig.bed.server(), to)?,
            );
            setsockopt(&sender, sockopt::UdpGsoSegment, &1200)?;
            let first = eventually(|| {
                sender.send_to(&[7; 3000], to)?;
                Ok(sink.recv(&mut [0; 4000])?)
            })?;
            sink.set_read_timeout(Some(PATIENCE))?;
            let rest = [sink.recv(&mut [0; 4000])?, sink.recv(&mut [0; 4000])?];
            assert_eq!((first, rest), (1200, [1200, 600]));
        }
        Ok(())
    });
}
