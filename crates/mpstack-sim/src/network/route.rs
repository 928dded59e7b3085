//! A path at work: its MTU check, middlebox, NAT and two links.

use std::{net::IpAddr, time::Duration};

use mpstack_core::LocalAddress;

use super::{Middlebox, NetworkBuilder, Path, Side, Wire, address, nat::Nat};
use crate::{
    Link, LinkStats, Segment,
    packet::{self, Datagram, Label, Packet},
};

/// What one direction of a path has carried.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Packets that the host sent.
    pub packets_sent: u64,
    /// TCP payload bytes that the host sent, repeats included.
    pub payload_sent: u64,
    /// TCP payload bytes that reached the other host, repeats included.
    pub payload_delivered: u64,
    /// Packets of the host's that the queue or the policer turned away.
    pub packets_refused: u64,
    /// The link's own counts, over all clients.
    pub link: LinkStats,
}

pub(super) struct Route {
    index: usize,
    pub settings: Path,
    pub client_ip: IpAddr,
    pub address_changes: u16,
    /// Whether the client knows the interface to be up. A cut is another matter.
    pub is_up: bool,
    pub reported_queue: usize,
    pub mtu: u16,
    pub sends_icmp: bool,
    pub blocks_udp: bool,
    pub middlebox: Option<Box<dyn Middlebox>>,
    pub nat: Option<Nat>,
    /// The addresses of the clients after the first.
    neighbour_ips: Vec<IpAddr>,
    /// Indexed by the side that the packets go to.
    pub links: [Link<Packet>; 2],
    /// Indexed by the client, then by that side.
    pub traffic: Vec<[Traffic; 2]>,
}

impl Route {
    pub fn new(index: usize, network: &NetworkBuilder, mut seed: impl FnMut() -> u64) -> Self {
        let (settings, ipv6) = (network.paths[index].clone(), network.ipv6);
        let neighbour_ip = |client| address::neighbour(ipv6, index, client);
        let nat = |timeout| Nat::new(address::public(ipv6, index), timeout);
        Self {
            index,
            client_ip: address::client(ipv6, index, 0),
            address_changes: 0,
            is_up: true,
            reported_queue: 0,
            mtu: settings.mtu,
            sends_icmp: true,
            blocks_udp: false,
            middlebox: None,
            nat: settings.nat_timeout.map(nat),
            links: settings.links.clone().map(|link| Link::new(link, seed())),
            neighbour_ips: (1..=network.neighbours).map(neighbour_ip).collect(),
            traffic: vec![Default::default(); usize::from(network.neighbours) + 1],
            settings,
        }
    }

    pub fn ip_of(&self, client: u8) -> IpAddr {
        match client {
            0 => self.client_ip,
            _ => self.neighbour_ips[usize::from(client) - 1],
        }
    }

    pub fn local_address_of(&self, client: u8) -> LocalAddress {
        let address = LocalAddress::new(self.ip_of(client));
        address.mtu(self.settings.mtu).backup(self.settings.backup)
    }

    /// The client that one side knows by this address.
    pub fn client_at(&self, side: Side, ip: IpAddr) -> Option<u8> {
        let first = match &self.nat {
            Some(nat) if side == Side::Server => nat.public_ip,
            _ => self.client_ip,
        };
        let mut all = std::iter::once(&first).chain(&self.neighbour_ips);
        all.position(|known| *known == ip).map(|at| at as u8)
    }

    /// Takes a packet for one side. Returns false if the link dropped it at once.
    pub fn enter(&mut self, now: Duration, towards: Side, packet: Packet) -> bool {
        if packet.label.is_udp {
            let passed = self.translate_udp(now, towards, packet);
            return passed.is_some_and(|packet| self.enqueue(now, towards, packet));
        }
        if packet.bytes.len() > self.mtu.into() {
            self.refuse_too_big(now, towards.other(), &packet);
            return false;
        }
        if packet.label.client > 0 || (self.middlebox.is_none() && self.nat.is_none()) {
            return self.enqueue(now, towards, packet);
        }
        let segment = Segment::from_packet(&packet);
        let segment = segment.and_then(|mut segment| match &mut self.nat {
            Some(nat) if towards == Side::Client => {
                segment.destination = nat.inbound(now, segment.source, segment.destination)?;
                Some(segment)
            }
            _ => Some(segment),
        });
        let Some(segment) = segment else { return false };
        let mut wire = Wire::new(now, towards);
        match &mut self.middlebox {
            Some(middlebox) => middlebox.handle(segment, &mut wire),
            None => wire.forward(segment),
        }
        self.emit(now, wire)
    }

    /// One that is too big gets no ICMP error, which the session would ignore.
    fn translate_udp(
        &mut self,
        now: Duration,
        towards: Side,
        mut packet: Packet,
    ) -> Option<Packet> {
        if self.blocks_udp || packet.bytes.len() > self.mtu.into() {
            return None;
        }
        if let Some(nat) = &mut self.nat {
            let mut datagram = Datagram::parse(&packet.bytes)?;
            match towards {
                Side::Server => datagram.from = nat.outbound(now, datagram.from, datagram.to),
                Side::Client => datagram.to = nat.inbound(now, datagram.from, datagram.to)?,
            }
            packet.bytes = datagram.to_bytes();
        }
        Some(packet)
    }

    pub fn flush(&mut self, now: Duration, towards: Side) {
        if let Some(middlebox) = &mut self.middlebox {
            let mut wire = Wire::new(now, towards);
            middlebox.flush(&mut wire);
            self.emit(now, wire);
        }
    }

    fn emit(&mut self, now: Duration, wire: Wire) -> bool {
        let mut any_sent = false;
        for (towards, mut segment) in wire.output {
            if let (Some(nat), Side::Server) = (&mut self.nat, towards) {
                segment.source = nat.outbound(now, segment.source, segment.destination);
            }
            any_sent |= self.enqueue(now, towards, segment.to_packet(self.index));
        }
        any_sent
    }

    fn refuse_too_big(&mut self, now: Duration, sender: Side, packet: &Packet) {
        if let Some(bytes) = packet::too_big(&packet.bytes, self.mtu).filter(|_| self.sends_icmp) {
            let label = Label {
                path: self.index,
                client: packet.label.client,
                sent_at: now,
                ..Label::default()
            };
            self.enqueue(now, sender, Packet { bytes, label });
        }
    }

    fn enqueue(&mut self, now: Duration, towards: Side, packet: Packet) -> bool {
        let (length, client) = (packet.bytes.len(), usize::from(packet.label.client));
        let link = &mut self.links[towards as usize];
        let before = link.stats().refused();
        let accepted = (self.is_up || client > 0) && link.send(now, packet, length);
        self.traffic[client][towards as usize].packets_refused += link.stats().refused() - before;
        accepted
    }
}
