//! A peer with an IPv4 and an IPv6 address. The simulated network has one family, so the two
//! endpoints are wired together here, without delay.

use std::net::{IpAddr, SocketAddr};

use mpstack_core::{
    Checksum, ConnectionId, Endpoint, EndpointConfig, Health, Instant, LocalAddress, SubflowState,
};

use crate::support::*;

const SERVER: [&str; 2] = ["[2001:db8::1]:80", "192.0.2.1:80"];

struct Pair {
    now: Instant,
    client: Endpoint,
    server: Endpoint,
}

impl Pair {
    /// Each of `links` lists the client's addresses on it.
    fn new(links: &[&[&str]]) -> Self {
        let [mut client, mut server] =
            [1, 2].map(|seed| Endpoint::new(EndpointConfig::default(), [seed; 32]));
        server.listen("[::]:80".parse().unwrap(), config()).unwrap();
        for (link, addresses) in (0..).zip(links) {
            for ip in *addresses {
                let address = LocalAddress::new(ip.parse().unwrap());
                client.add_address(Instant::ZERO, address.link(link));
            }
        }
        Self {
            now: Instant::ZERO,
            client,
            server,
        }
    }

    /// Runs for three seconds. Whatever comes from an address that `is_broken` is lost.
    fn connect(&mut self, known: &[&str], is_broken: impl Fn(IpAddr) -> bool) -> ConnectionId {
        let known: Vec<SocketAddr> = known.iter().map(|text| text.parse().unwrap()).collect();
        let config = config().peer_addresses(known.clone());
        let id = self.client.connect(self.now, known[0], config).unwrap();
        let carry = |now, from: &mut Endpoint, to: &mut Endpoint| {
            from.handle_timeout(now);
            while let Some(burst) = from.poll_transmit(now) {
                let mut packet = Vec::new();
                burst.write_segment(0, &mut packet);
                if !is_broken(burst.source().ip()) {
                    to.handle_packet(now, &packet, Checksum::Verify);
                }
            }
        };
        for _ in 0..300 {
            self.now += ms(10);
            carry(self.now, &mut self.client, &mut self.server);
            carry(self.now, &mut self.server, &mut self.client);
        }
        id
    }

    /// The client's addresses that have a subflow, all of which must work.
    fn sources(&mut self, id: ConnectionId) -> Vec<String> {
        let subflows = self.client.stream(self.now, id).unwrap().stats().subflows;
        assert!(subflows.iter().all(|s| s.state == SubflowState::Active));
        let mut sources: Vec<_> = subflows.iter().map(|s| s.local.ip().to_string()).collect();
        sources.sort();
        sources
    }
}

#[test]
fn each_link_gets_one_subflow_in_a_family_that_it_has() {
    let mut pair = Pair::new(&[&["10.1.0.2", "fd01::2"], &["10.2.0.2"], &["fd03::2"]]);
    let id = pair.connect(&SERVER, |_| false);
    assert_eq!(pair.sources(id), ["10.2.0.2", "fd01::2", "fd03::2"]);
}

#[test]
fn a_family_that_is_broken_or_absent_gives_way_to_the_other() {
    let both: [&[&str]; 2] = [&["10.1.0.2", "fd01::2"], &["10.2.0.2", "fd02::2"]];
    let mut pair = Pair::new(&both);
    let id = pair.connect(&SERVER, |ip| ip.is_ipv6());
    assert_eq!(pair.sources(id), ["10.1.0.2", "10.2.0.2"]);

    let mut pair = Pair::new(&both);
    let id = pair.connect(&SERVER, |ip| ip.is_ipv4());
    assert_eq!(pair.sources(id), ["fd01::2", "fd02::2"]);

    let mut pair = Pair::new(&[&["10.1.0.2"], &["10.2.0.2"]]);
    let id = pair.connect(&SERVER, |_| false);
    assert_eq!(pair.sources(id), ["10.1.0.2", "10.2.0.2"]);
}

#[test]
fn link_without_the_peers_family_is_named() {
    let mut pair = Pair::new(&[&["fd01::2"], &["10.2.0.2"]]);
    pair.connect(&SERVER[..1], |_| false);
    let stats = pair.client.address_stats(pair.now);
    assert_eq!(
        [stats[0].health, stats[1].health],
        [Health::Up, Health::WrongFamily]
    );
}
