//! Moving packets from the hosts to the links and back.

use std::net::IpAddr;

use mpstack_core::Checksum;

use super::{HostId, Network, Side, SimError, instant};
use crate::packet::{Datagram, Label, Packet, Shown};

/// No window that a host could sensibly open holds this many packets.
const MAX_PACKETS_AT_ONCE: usize = 1_000_000;
const MAX_SPARE_BUFFERS: usize = 256;

impl Network {
    /// Hands a host any bytes as if they had just arrived, without crossing a path.
    pub fn inject(&mut self, side: Side, packet: &[u8]) {
        if let Some(datagram) = Datagram::parse(packet)
            && self.hosts[side as usize].session.is_some()
        {
            return self.deliver_datagram(side, datagram);
        }
        let now = instant(self.now);
        self.endpoint(side)
            .handle_packet(now, packet, Checksum::Verify);
        self.handle_events(HostId::first(side), None);
    }

    /// Puts everything that a host has to send on its paths.
    pub(super) fn transmit(&mut self, host: HostId) -> Result<(), SimError> {
        let side = host.side();
        if host == HostId::first(Side::Client) {
            self.report_local_queues();
        }
        let mut outgoing = std::mem::take(&mut self.outgoing);
        let mut packets = 0;
        while self.next_burst(host, &mut outgoing) {
            packets += outgoing.len();
            if packets > MAX_PACKETS_AT_ONCE {
                let last = Shown(&outgoing[0].1.bytes);
                return Err(self.livelock(format!("the {side:?} never stops sending: {last}")));
            }
            for (client_ip, packet) in outgoing.drain(..) {
                self.send_packet(side, client_ip, packet);
            }
        }
        self.outgoing = outgoing;
        for route in &mut self.routes {
            route.flush(self.now, side.other());
        }
        Ok(())
    }

    fn report_local_queues(&mut self) {
        let endpoint = self.hosts[Side::Client as usize].endpoint();
        for route in self.routes.iter_mut().filter(|r| r.settings.local_queue) {
            let packets = route.links[Side::Server as usize].queue_len(self.now);
            if std::mem::replace(&mut route.reported_queue, packets) != packets {
                endpoint.set_local_queue(route.client_ip, packets as u32);
            }
        }
    }

    /// Cuts the host's next burst into packets, each with the client's address in it.
    fn next_burst(&mut self, host: HostId, packets: &mut Vec<(IpAddr, Packet)>) -> bool {
        let (endpoint, socket_of) = self.hosts[host.index()].split();
        let Some(burst) = endpoint.poll_transmit(instant(self.now)) else {
            return false;
        };
        let client = match host.side() {
            Side::Client => burst.source(),
            Side::Server => burst.destination(),
        };
        for index in 0..burst.segment_count() {
            let mut bytes = self.spare_buffers.pop().unwrap_or_default();
            bytes.clear();
            burst.write_segment(index, &mut bytes);
            let skipped = index * burst.segment_size();
            let label = Label {
                path: 0,
                client: 0,
                sender: burst.connection().and_then(&socket_of),
                sent_at: self.now,
                data_offset: burst.data_offset().map(|offset| offset + skipped as u64),
                payload_len: (burst.payload_len() - skipped).min(burst.segment_size()),
                is_repeat: burst.is_repeat(),
                is_udp: false,
            };
            packets.push((client.ip(), Packet { bytes, label }));
        }
        true
    }

    pub(super) fn send_packet(&mut self, from: Side, client_ip: IpAddr, mut packet: Packet) {
        let (now, towards) = (self.now, from.other());
        self.failure = self
            .observers
            .sent(now, from, &packet)
            .err()
            .or(self.failure.take());
        let mut routes = self.routes.iter_mut().enumerate();
        let found = routes.find_map(|(path, r)| Some((path, r.client_at(from, client_ip)?, r)));
        let Some((path, client, route)) = found else {
            return self
                .observers
                .log(now, "  dropped: no path has that address");
        };
        (packet.label.path, packet.label.client) = (path, client);
        let traffic = &mut route.traffic[usize::from(client)][towards as usize];
        traffic.packets_sent += 1;
        traffic.payload_sent += packet.label.payload_len as u64;

        let length = packet.bytes.len();
        let accepted = match &mut self.bottleneck {
            Some([down, _]) if towards == Side::Client => down.send(now, packet, length),
            _ => route.enter(now, towards, packet),
        };
        if !accepted {
            self.observers.log(now, "  dropped");
        }
    }

    /// Moves on every packet that has reached the end of a link. Returns whether there was one.
    pub(super) fn deliver_due(&mut self) -> bool {
        let now = self.now;
        let mut any = false;
        while let Some(packet) = (self.bottleneck.as_mut()).and_then(|[down, _]| down.receive(now))
        {
            any = true;
            let route = &mut self.routes[packet.label.path];
            route.enter(now, Side::Client, packet);
            route.flush(now, Side::Client);
        }
        for path in 0..self.routes.len() {
            for side in Side::BOTH {
                while let Some(packet) = self.routes[path].links[side as usize].receive(now) {
                    any = true;
                    let length = packet.bytes.len();
                    match &mut self.bottleneck {
                        Some([_, up]) if side == Side::Server => _ = up.send(now, packet, length),
                        _ => self.deliver(side, packet),
                    }
                }
            }
        }
        while let Some(packet) = (self.bottleneck.as_mut()).and_then(|[_, up]| up.receive(now)) {
            any = true;
            self.deliver(Side::Server, packet);
        }
        any
    }

    fn deliver(&mut self, side: Side, packet: Packet) {
        let (now, label) = (self.now, packet.label);
        let host = HostId::new(side, label.client);
        let traffic = &mut self.routes[label.path].traffic[usize::from(label.client)];
        traffic[side as usize].payload_delivered += label.payload_len as u64;
        self.failure = self
            .observers
            .delivered(now, side, &packet)
            .err()
            .or(self.failure.take());
        if let Some(datagram) = label
            .is_udp
            .then(|| Datagram::parse(&packet.bytes))
            .flatten()
        {
            return self.deliver_datagram(side, datagram);
        }
        (self.hosts[host.index()].endpoint()).handle_packet(
            instant(now),
            &packet.bytes,
            Checksum::Verify,
        );
        self.handle_events(host, label.sender);
        if self.spare_buffers.len() < MAX_SPARE_BUFFERS {
            self.spare_buffers.push(packet.bytes);
        }
    }
}
