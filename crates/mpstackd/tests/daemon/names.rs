//! A server that is given by name.

use std::{
    fs,
    net::{IpAddr, UdpSocket},
    sync::{Arc, Mutex},
    thread,
};

use anyhow::Result;
use mpstack_lab::live::{
    http::HttpClient,
    testbed::{Process, live_test},
};
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, ResourceRecord, rdata::RData};

use crate::rig::{CARRIERS, Rig, WEB, in_parallel};

type Addresses = Arc<Mutex<Vec<IpAddr>>>;

/// Answers on every address of the router, for any name, with whatever the result holds then.
pub fn name_server(rig: &Rig, at: &str, addresses: &[&str]) -> Result<Addresses> {
    let addresses = addresses.iter().map(|address| address.parse());
    let addresses = Addresses::new(addresses.collect::<Result<Vec<_>, _>>()?.into());
    let (socket, live) = (
        rig.bed.router().enter(|| UdpSocket::bind((at, 53)))??,
        addresses.clone(),
    );
    thread::spawn(move || -> Result<()> {
        loop {
            let mut datagram = [0; 512];
            let (len, from) = socket.recv_from(&mut datagram)?;
            let query = Packet::parse(&datagram[..len])?;
            let (question, mut reply) = (&query.questions[0], Packet::new_reply(query.id()));
            reply.set_flags(PacketFlag::RECURSION_AVAILABLE);
            reply.questions.push(question.clone());
            for address in live.lock().unwrap().iter() {
                let data = match *address {
                    IpAddr::V4(ip) => RData::A(ip.into()),
                    IpAddr::V6(ip) => RData::AAAA(ip.into()),
                };
                if question.qtype == QTYPE::TYPE(data.type_code()) {
                    let name = question.qname.clone();
                    reply
                        .answers
                        .push(ResourceRecord::new(name, CLASS::IN, 0, data));
                }
            }
            socket.send_to(&reply.build_bytes_vec()?, from)?;
        }
    });
    Ok(addresses)
}

/// A client of `vps.test`, with a `/etc/resolv.conf` of its own.
fn client(rig: &Rig, name_server: &str, flags: &str) -> Result<Process> {
    let line = format!("client --server vps.test:4500 --socks 1080 --admin 9100 {flags}");
    rig.with_name_server(rig.bed.client(), name_server, &line)
}

#[test]
fn the_last_good_address_outlives_the_link_that_has_the_name_server() {
    live_test(|| {
        let rig = Rig::new()?;
        name_server(&rig, "10.1.1.1", &["10.9.0.2"])?;
        let (_server, _client) = (rig.server("")?, client(&rig, "10.1.1.1", "--warm 0")?);
        rig.fetch(1000)?;
        rig.bed.unplug(0)?;
        rig.bed.router().ip("address del 10.1.1.1/24 dev port1")?;
        // Long enough for the address to be asked for again.
        (0..30).try_for_each(|_| {
            thread::sleep(std::time::Duration::from_millis(200));
            rig.fetch(1000)
        })
    });
}

#[test]
fn the_name_resolves_and_is_followed_with_the_first_link_dead() {
    live_test(|| {
        in_parallel(CARRIERS, |carrier| {
            let (rig, flags) = (Rig::new()?, format!("--carrier {carrier} --warm 1"));
            let addresses = name_server(&rig, "10.9.0.1", &["10.9.0.2"])?;
            rig.bed.cut(0)?;
            rig.bed.router().nft("table inet dead { chain c { type filter hook input priority 0; iifname port1 udp dport 53 drop; }; }")?;
            let server =
                format!("server --listen 0.0.0.0:4500 --allow 127.0.0.1 --carrier {carrier}");
            let mut moving = rig.daemon(rig.bed.server(), &server)?;
            let _client = client(&rig, "10.9.0.1", &flags)?;
            rig.client_until(|status| status["tunnel"]["state"] == "up")?;
            rig.fetch(1000)?;

            moving.terminate()?;
            rig.bed.server().ip(
                "address del 10.9.0.2/24 dev eth0\naddress add 10.9.0.3/24 dev eth0\n\
                 route add default via 10.9.0.1",
            )?;
            rig.client_until(|status| status["tunnel"]["state"] == "down")?;
            let _moved = rig.daemon(rig.bed.server(), &server)?;
            *addresses.lock().unwrap() = vec!["10.9.0.3".parse()?];
            rig.client_until(|status| status["tunnel"]["state"] == "up")?;
            rig.fetch(1000)
        })
    });
}

#[test]
fn each_link_reaches_the_server_in_the_family_that_it_has() {
    live_test(|| {
        in_parallel(CARRIERS, |carrier| {
            let rig = Rig::new()?;
            name_server(&rig, "10.1.2.1", &["10.9.0.2", "fd00:9::2"])?;
            rig.bed.client().ip("address del 10.1.1.2/24 dev wan1")?;
            rig.bed
                .client()
                .set_sysctl("net.ipv6.conf.wan2.disable_ipv6", "1")?;
            let server = format!("server --listen [::]:4500 --allow 127.0.0.1 --carrier {carrier}");
            let _server = rig.daemon(rig.bed.server(), &server)?;
            let _client = client(&rig, "10.1.2.1", &format!("--carrier {carrier} --warm 2"))?;
            rig.warmed(2)?;
            let mut web = HttpClient::new(rig.socks(WEB)?);
            rig.bed.unplug(1)?;
            web.get(100_000)?;
            // New connections need no IPv4 either.
            (0..4)
                .map(|_| rig.socks(WEB))
                .collect::<Result<Vec<_>>>()
                .map(drop)
        })
    });
}

/// The resolver's own questions are taken into the tunnel, which waits for one of the answers.
#[test]
fn a_host_whose_resolver_needs_the_tunnel_still_finds_its_server() {
    live_test(|| {
        in_parallel(["dnsmasq", "unbound"], |&resolver| {
            let rig = Rig::new()?;
            let addresses = name_server(&rig, "10.9.0.1", &["10.9.0.2"])?;
            let config = rig.file("resolver.conf");
            let (text, arguments) = match resolver {
                "dnsmasq" => (
                    "no-resolv\nno-hosts\nserver=10.9.0.1\nuser=\ngroup=\npid-file=\n",
                    ["--no-daemon", "-C", &config],
                ),
                _ => (
                    "server:\n username: ''\n chroot: ''\n pidfile: ''\n use-syslog: no\n \
                     module-config: iterator\n local-zone: test. nodefault\n\
                     forward-zone:\n name: .\n forward-addr: 10.9.0.1\n",
                    ["-d", "-c", &config],
                ),
            };
            fs::write(&config, text)?;
            let _resolver = rig.bed.client().spawn(resolver, &arguments)?;
            let server = "server --listen 0.0.0.0:4500 --allow 127.0.0.1 --allow 10.9.0.0/24";
            let mut moving = rig.daemon(rig.bed.server(), server)?;
            (0..2).try_for_each(|path| rig.bed.unplug(path))?;
            let _client = client(&rig, "127.0.0.1", "--transparent-host --warm 1")?;
            rig.client_until(|status| status["tunnel"]["state"] == "down")?;
            (0..2).try_for_each(|path| rig.bed.plug(path))?;
            rig.client_until(|status| status["datagrams"]["state"] == "udp")?;

            moving.terminate()?;
            rig.bed.server().ip(
                "address del 10.9.0.2/24 dev eth0\naddress add 10.9.0.3/24 dev eth0\n\
                 route add default via 10.9.0.1",
            )?;
            rig.client_until(|status| status["tunnel"]["state"] == "down")?;
            *addresses.lock().unwrap() = vec!["10.9.0.3".parse()?];
            let _moved = rig.daemon(rig.bed.server(), server)?;
            rig.client_until(|status| status["tunnel"]["state"] == "up")?;
            rig.fetch(1000)
        })
    });
}
