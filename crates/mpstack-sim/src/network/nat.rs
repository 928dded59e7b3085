//! A NAT that forgets idle flows.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

const FIRST_PORT: u16 = 1024;

/// Like Linux's, it maps any outgoing packet that it does not know to a new port, and drops
/// incoming ones.
pub(super) struct Nat {
    pub public_ip: IpAddr,
    idle_timeout: Duration,
    next_port: u16,
    ports: BTreeMap<(SocketAddr, SocketAddr), u16>,
    flows: BTreeMap<u16, NatMapping>,
}

struct NatMapping {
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

    /// The source that a packet leaves with.
    pub fn outbound(
        &mut self,
        now: Duration,
        inside: SocketAddr,
        outside: SocketAddr,
    ) -> SocketAddr {
        let known = self.ports.get(&(inside, outside)).copied();
        let port = known.filter(|&port| self.refresh(now, port).is_some());
        let port = port.unwrap_or_else(|| {
            let port = self.next_port;
            self.next_port = port.checked_add(1).unwrap_or(FIRST_PORT);
            self.remove(port);
            self.ports.insert((inside, outside), port);
            let flow = NatMapping {
                inside,
                outside,
                used_at: now,
            };
            self.flows.insert(port, flow);
            port
        });
        SocketAddr::new(self.public_ip, port)
    }

    /// The destination inside, if the packet may enter.
    pub fn inbound(
        &mut self,
        now: Duration,
        from: SocketAddr,
        to: SocketAddr,
    ) -> Option<SocketAddr> {
        let flow = self.refresh(now, to.port())?;
        (from == flow.outside).then_some(flow.inside)
    }

    fn refresh(&mut self, now: Duration, port: u16) -> Option<&NatMapping> {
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
