//! A router with a random firewall lets out, refuses and redirects the same flows with the daemon as
//! without.
//!
//! `MPSTACK_SEEDS=0..200` runs other seeds.

use std::{
    io::{self, ErrorKind, Read, Write},
    net::{IpAddr, SocketAddr, UdpSocket},
    thread,
    time::Duration,
};

use anyhow::{Result, ensure};
use mpstack_lab::live::testbed::{Namespace, Transport, live_test};
use rand::{Rng, SeedableRng, seq::IndexedRandom};
use rand_chacha::ChaCha8Rng;
use socket2::{Domain, Protocol, SockRef, Socket, Type};

use crate::{rig::*, udp::ALLOW};

const FLOWS: u64 = 30;
/// How long a flow must hear nothing to count as dropped.
const SILENCE: Duration = Duration::from_millis(700);
/// In IPv4 and IPv6. The last is on the second LAN.
const DEVICES: [[&str; 2]; 3] = [
    ["10.7.0.2", "fd00:7::2"],
    ["10.7.0.3", "fd00:7::3"],
    ["10.6.0.2", "fd00:6::2"],
];
const SITES: [[&str; 2]; 2] = [["10.9.0.3", "fd00:9::3"], ["10.9.0.4", "fd00:9::4"]];
/// Nothing listens on the last.
const PORTS: [u16; 3] = [81, 82, 83];
const MACS: [&str; 2] = ["02:00:00:00:00:07", "02:00:00:00:00:06"];
const MARKS: [&str; 3] = ["0x1", "0x100", "0x30000"];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Tcp,
    Udp,
    Ping,
}

#[derive(Debug)]
struct Flow {
    kind: Kind,
    from: SocketAddr,
    to: SocketAddr,
}

#[derive(Debug, PartialEq)]
enum Outcome {
    /// By the service at this address, which is empty for a ping.
    Answered(String),
    Failed(Option<i32>),
    Silent,
}

/// With whether its firewall accepts established flows first.
struct Draw(ChaCha8Rng, bool);

impl Draw {
    fn one<T: Clone>(&mut self, of: &[T]) -> T {
        of.choose(&mut self.0).unwrap().clone()
    }

    /// Where every packet meets it, it holds for all of a flow's packets or for none.
    fn test(&mut self, chain: &str) -> String {
        let (is_routed, sees_first_only) = (chain == "passing", self.1 && chain != "marking");
        let family = self.0.random_range(0..2);
        let (ip, not) = (["ip", "ip6"][family], self.one(&["", "", "", "!="]));
        match self.0.random_range(0..if is_routed { 11 } else { 8 }) {
            0 => format!("{ip} saddr {not} {}", self.one(&DEVICES)[family]),
            1 => format!("{ip} daddr {not} {}", self.one(&SITES)[family]),
            2 => format!("ether saddr {not} {}", self.one(&MACS)),
            3 => format!(
                "{} dport {not} {}",
                self.one(&["tcp", "udp"]),
                self.one(&PORTS)
            ),
            4 => format!("iifname {not} {}", self.one(&["lan0", "lan1"])),
            5 => format!(
                "meta l4proto {}",
                self.one(&["tcp", "udp", "{ icmp, icmpv6 }"])
            ),
            6 if sees_first_only => "ct state new".into(),
            6 | 7 if chain == "marking" => "meta nfproto ipv4".into(),
            6 | 7 => format!("{} mark {}", self.one(&["meta", "ct"]), self.one(&MARKS)),
            8 => "ct status dnat".into(),
            _ => format!(
                "oifname {}",
                self.one(&["wan1", "wan2", "\"wan*\"", "lan1"])
            ),
        }
    }

    /// Up to `most` rules, each a jump for every test, so that no two tests can contradict.
    fn rules(&mut self, chain: &str, most: usize, action: impl Fn(&mut Self) -> String) -> String {
        let mut script = String::new();
        for rule in 0..self.0.random_range(0..=most) {
            let mut from = chain.to_owned();
            for step in 0..self.0.random_range(1..=2) {
                let (to, test) = (format!("{chain}_{rule}_{step}"), self.test(chain));
                script += &format!(
                    "add chain inet theirs {to}\nadd rule inet theirs {from} {test} jump {to}\n"
                );
                from = to;
            }
            script += &format!("add rule inet theirs {from} {}\n", action(self));
        }
        script
    }

    fn verdict(&mut self) -> String {
        let rejections = [
            "reject",
            "reject with icmpx admin-prohibited",
            "meta l4proto tcp reject with tcp reset",
        ];
        let rejection = self.one(&rejections);
        self.one(&["accept", "accept", "drop", rejection]).into()
    }

    fn translation(&mut self) -> String {
        let family = self.0.random_range(0..2);
        let (ip, port) = (["ip", "ip6"][family], self.one(&PORTS));
        let host = self.one(&[SITES[0], SITES[1], DEVICES[2]])[family];
        let service = SocketAddr::new(host.parse().unwrap(), port);
        self.one(&[
            format!("dnat {ip} to {host}"),
            format!("meta l4proto {{ tcp, udp }} dnat {ip} to {service}"),
            format!("meta l4proto {{ tcp, udp }} redirect to :{port}"),
        ])
    }

    fn ruleset(&mut self) -> String {
        let policies = ["accept", "accept", "drop"];
        let [input, forward] = [self.one(&policies), self.one(&policies)];
        // The stack's own packets need what `doctor` asks for.
        let passes = match self.1 {
            true => "ct state established,related accept; iifname \"mpstack*\" accept",
            false => "iifname { \"mpstack*\", \"wan*\" } accept; oifname \"mpstack*\" accept",
        };
        let mut script = format!(
            "add table inet theirs\ndelete table inet theirs\ntable inet theirs {{
                chain marking {{ type filter hook prerouting priority mangle; ct direction reply return; }}
                chain translating {{ type nat hook prerouting priority dstnat; iifname != \"lan*\" return; }}
                chain entering {{ type filter hook input priority filter; policy {input};
                    ct state established,related accept; iifname != \"lan*\" accept; icmpv6 type != echo-request accept; }}
                chain passing {{ type filter hook forward priority filter; policy {forward}; {passes}; }}
                chain leaving {{ type nat hook postrouting priority srcnat; oifname \"wan*\" masquerade; }}
            }}\n"
        );
        script += &self.rules("marking", 3, |it| {
            format!("{} mark set {}", it.one(&["meta", "ct"]), it.one(&MARKS))
        });
        script += &self.rules("translating", 3, Self::translation);
        script += &self.rules("entering", 2, Self::verdict);
        script += &self.rules("passing", 6, Self::verdict);
        script + self.one(&["", "add rule inet theirs passing oifname \"wan*\" accept"])
    }

    /// Each has a port of its own, so that none meets an earlier one's conntrack entry.
    fn flow(&mut self, number: u64) -> Flow {
        let family = self.0.random_range(0..2);
        let ip = |pair: [&str; 2]| pair[family].parse::<IpAddr>().unwrap();
        Flow {
            kind: self.one(&[Kind::Tcp, Kind::Tcp, Kind::Udp, Kind::Udp, Kind::Ping]),
            from: (ip(self.one(&DEVICES)), 2000 + (number % 30_000) as u16).into(),
            to: (ip(self.one(&SITES)), self.one(&PORTS)).into(),
        }
    }
}

/// Two LANs, a router, and two sites.
struct House {
    rig: Rig,
    guests: Namespace,
}

impl House {
    fn new() -> Result<Self> {
        let (rig, guests) = (Rig::new()?, Namespace::new()?);
        let (router, sites) = (rig.bed.client(), rig.bed.server());
        let add = |device, [v4, v6]: [&str; 2]| {
            format!("address add {v4}/24 dev {device}\naddress add {v6}/64 dev {device} nodad\n")
        };
        guests.add_veth("eth0", router, "lan1")?;
        router.ip(&format!(
            "link set lan1 up\n{}",
            add("lan1", ["10.6.0.1", "fd00:6::1"])
        ))?;
        guests.ip(&format!(
            "link set eth0 address {} up\n{}route add default via 10.6.0.1\nroute add default via fd00:6::1",
            MACS[1],
            add("eth0", DEVICES[2]),
        ))?;
        rig.lan().ip(&format!(
            "link set eth0 address {}\n{}",
            MACS[0],
            add("eth0", DEVICES[1])
        ))?;
        sites.ip(&SITES.map(|site| add("eth0", site)).concat())?;
        for (flag, gateway) in [("-4", "10.1.2.1"), ("-6", "fd00:1:2::1")] {
            router.run(&format!(
                "ip {flag} route add default via {gateway} table 7"
            ))?;
            router.run(&format!(
                "ip {flag} rule add table main suppress_prefixlength 0 priority 2000"
            ))?;
            router.run(&format!(
                "ip {flag} rule add fwmark 0x100/0x3f00 table 7 priority 2001"
            ))?;
        }
        router.set_sysctl("net.ipv4.ip_forward", "1")?;
        router.set_sysctl("net.ipv6.conf.all.forwarding", "1")?;
        for host in [router, sites, rig.lan(), &guests] {
            host.set_sysctl("net.ipv4.ping_group_range", "0 0")?;
            host.set_sysctl("net.ipv4.icmp_ratemask", "0")?;
            host.set_sysctl("net.ipv6.icmp.ratelimit", "0")?;
        }
        let gateways = [["10.7.0.1", "fd00:7::1"], ["10.6.0.1", "fd00:6::1"]];
        for (host, all) in [
            (sites, &SITES[..]),
            (router, &gateways),
            (&guests, &DEVICES[2..]),
        ] {
            for ip in all.as_flattened() {
                for &port in &PORTS[..2] {
                    serve(host, SocketAddr::new(ip.parse()?, port))?;
                }
            }
        }
        Ok(Self { rig, guests })
    }

    /// Also returns the source that a service has heard.
    fn try_flow(&self, flow: &Flow, patience: Duration) -> Result<(Outcome, String)> {
        let is_guest = DEVICES[2].contains(&&*flow.from.ip().to_string());
        let host = if is_guest {
            &self.guests
        } else {
            self.rig.lan()
        };
        let (kind, protocol, request) = match (flow.kind, flow.to) {
            (Kind::Tcp, _) => (Type::STREAM, Protocol::TCP, 0),
            (Kind::Udp, _) => (Type::DGRAM, Protocol::UDP, 0),
            (Kind::Ping, SocketAddr::V4(_)) => (Type::DGRAM, Protocol::ICMPV4, 8),
            (Kind::Ping, SocketAddr::V6(_)) => (Type::DGRAM, Protocol::ICMPV6, 128),
        };
        let domain = Domain::for_address(flow.to);
        let mut socket = host.enter(|| Socket::new(domain, kind, Some(protocol)))??;
        socket.bind(&flow.from.into())?;
        socket.set_read_timeout(Some(patience))?;
        let mut answer = [0; 200];
        let exchange = (socket.connect_timeout(&flow.to.into(), patience))
            .and_then(|()| socket.write_all(&[request, 0, 0, 0, 0, 0, 0, 1]))
            .and_then(|()| socket.read(&mut answer));
        let outcome = match exchange {
            Ok(_) if flow.kind == Kind::Ping => Outcome::Answered(String::new()),
            Ok(length) => {
                let line = String::from_utf8_lossy(&answer[..length]);
                let (service, source) = line.split_once(' ').unwrap_or_default();
                return Ok((Outcome::Answered(service.into()), source.into()));
            }
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) => {
                Outcome::Silent
            }
            Err(error) => Outcome::Failed(error.raw_os_error()),
        };
        Ok((outcome, String::new()))
    }
}

/// Answers TCP and UDP with its own address and the source's.
fn serve(host: &Namespace, at: SocketAddr) -> Result<()> {
    let (listener, socket) = (
        host.listen(Transport::Tcp, at)?,
        host.enter(|| UdpSocket::bind(at))??,
    );
    let line = move |from: SocketAddr| format!("{at} {}", from.ip());
    thread::spawn(move || {
        while let Ok((mut stream, from)) = listener.accept() {
            SockRef::from(&stream).set_read_timeout(Some(PATIENCE)).ok();
            stream.write_all(line(from).as_bytes()).ok();
            thread::spawn(move || io::copy(&mut stream, &mut io::sink()));
        }
    });
    thread::spawn(move || {
        while let Ok((_, from)) = socket.recv_from(&mut [0]) {
            socket.send_to(line(from).as_bytes(), from).ok();
        }
    });
    Ok(())
}

#[test]
fn the_routers_own_rules_decide_as_they_do_without_the_daemon() {
    live_test(|| {
        let (plain, bonded) = (House::new()?, House::new()?);
        let _server = bonded.rig.server(ALLOW)?;
        let _client = bonded.rig.client("--transparent lan0 --transparent lan1")?;
        // Neighbour discovery waits for the links' own addresses, which takes a second or two.
        for house in [&plain, &bonded] {
            for (from, to) in [(house.rig.lan(), "fd00:7::1"), (&house.guests, "fd00:6::1")] {
                crate::udp::ping(from, to, 8)?;
            }
        }
        for seed in seeds(6)? {
            let mut draw = Draw(ChaCha8Rng::seed_from_u64(seed), seed % 4 != 0);
            let ruleset = draw.ruleset();
            in_parallel([0, 1], |&it| {
                [&plain, &bonded][it].rig.bed.client().nft(&ruleset)
            })?;
            let flows = (0..FLOWS).map(|number| draw.flow(seed * FLOWS + number));
            let compared = in_parallel(flows, |flow| {
                let (expected, _) = plain.try_flow(flow, SILENCE)?;
                let patience = if expected == Outcome::Silent {
                    SILENCE
                } else {
                    PATIENCE
                };
                let (seen, source) = bonded.try_flow(flow, patience)?;
                ensure!(seen == expected, "{seen:?}, not {expected:?}");
                // A site hears the server from one of its own addresses.
                let is_site = |it: &str| it.contains("10.9.0.") || it.contains("fd00:9::");
                let has_left = matches!(&seen, Outcome::Answered(service) if is_site(service));
                ensure!(
                    !has_left || is_site(&source),
                    "it went outside the tunnel, from {source}"
                );
                Ok(())
            });
            compared.map_err(|error| error.context(format!("seed {seed}:\n{ruleset}")))?;
        }
        Ok(())
    });
}
