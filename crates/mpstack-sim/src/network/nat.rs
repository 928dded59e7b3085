//! A NAT that forgets idle flows.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use crate::Segment;

const FIRST_PORT: u16 = 1024;

/// Like Linux's, it maps any outgoing packet that it does not know to a new port, and drops
/// incoming ones.
pub(super) struct Nat {
    pub public_ip: IpAddr,
    idle_timeout: Duration,
    next_port: u16,
    ports: BTreeMap<(SocketAddr, SocketAddr), u16>,
    flows: BTreeMap<u16, Flow>,
}

struct Flow {
    inside: SocketAddr,
    outside: SocketAddr,
    used_at: Duration,
}

impl Nat {
    pub fn new(public_ip: IpAddr, idle_timeout: Duration) -> Self {
        Self {
            public_ip,
            idle_timeout,
            next_port: FIRST_PORT,
            ports: BTreeMap::new(),
            flows: BTreeMap::new(),
        }
    }

    pub fn forget(&mut self) {
        self.ports.clear();
        self.flows.clear();
    }

    pub fn outbound(&mut self, now: Duration, mut segment: Segment) -> Segment {
        let (inside, outside) = (segment.source, segment.destination);
        let known = self.ports.get(&(inside, outside)).copied();
        let port = known.filter(|&port| self.refresh(now, port).is_some());
        let port = port.unwrap_or_else(|| {
            let port = self.next_port;
            self.next_port = port.checked_add(1).unwrap_or(FIRST_PORT);
            self.remove(port);
            self.ports.insert((inside, outside), port);
            let flow = Flow {
                inside,
                outside,
                used_at: now,
            };
            self.flows.insert(port, flow);
            port
        });
        segment.source = SocketAddr::new(self.public_ip, port);
        segment
    }

    pub fn inbound(&mut self, now: Duration, mut segment: Segment) -> Option<Segment> {
        let flow = self.refresh(now, segment.destination.port())?;
        segment.destination = flow.inside;
        (segment.source == flow.outside).then_some(segment)
    }

    fn refresh(&mut self, now: Duration, port: u16) -> Option<&Flow> {
        if now - self.flows.get(&port)?.used_at > self.idle_timeout {
            self.remove(port);
        }
        let flow = self.flows.get_mut(&port)?;
        flow.used_at = now;
        Some(flow)
    }

    fn remove(&mut self, port: u16) {
        if let Some(flow) = self.flows.remove(&port) {
            self.ports.remove(&(flow.inside, flow.outside));
        }
    }
}
