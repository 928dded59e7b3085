//! Carries the packets of an endpoint's datagram sessions. Beside the TUN carrier they need sockets
//! of their own.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::{IpAddr, SocketAddr};

use mpstack_core::datagram::{self, Route, SessionId};
use mpstack_core::{Instant, Sessions};
use mpstack_tun::udp::{BoundSocket, Foreign};

use super::Clock;
use super::waiters::Waiters;
use crate::wire::{UdpWire, Wire};

/// Packets for one route, which can leave in few system calls.
#[derive(Default)]
struct Batch {
    route: Option<Route>,
    bytes: Vec<u8>,
    lengths: Vec<usize>,
}

impl Batch {
    fn flush(&mut self, sockets: &mut UdpWire, wire: &mut Wire) {
        let Some(route) = self.route.take() else {
            return;
        };
        let mut rest = &self.bytes[..];
        let packets = (self.lengths.drain(..)).filter_map(|length| rest.split_off(..length));
        let result = match wire {
            Wire::Udp(udp) => udp.send_foreign(&route, packets),
            #[cfg(feature = "memory")]
            Wire::Memory(links) => {
                links.send_foreign(&route, packets);
                Ok(())
            }
            _ => sockets.send_foreign(&route, packets),
        };
        if let Err(error) = result {
            tracing::debug!("cannot send to {}: {error}", route.remote);
        }
        self.bytes.clear();
    }
}

#[derive(Default)]
pub(crate) struct Datagrams {
    /// Every session that a task holds is here, until the stack stops.
    pub(super) waiters: BTreeMap<SessionId, Waiters>,
    /// Other carriers than TUN have sockets of their own.
    pub sockets: UdpWire,
    /// For each of those that listens, the addresses at which its listener's subflows arrive.
    listeners: HashMap<IpAddr, Vec<IpAddr>>,
    batch: Batch,
}

impl Datagrams {
    pub(crate) fn has_socket(&self, private: IpAddr) -> bool {
        self.sockets.serves(private)
    }

    /// `listener` has the private addresses of the listener that the port belongs to, if any.
    pub(crate) fn add_socket(
        &mut self,
        port: BoundSocket,
        listener: Vec<IpAddr>,
    ) -> io::Result<()> {
        let private = port.private_address();
        self.sockets.add(port)?;
        self.listeners.insert(private, listener);
        Ok(())
    }

    pub(crate) fn close_socket(&mut self, private: IpAddr) {
        self.sockets.remove(private);
        self.listeners.remove(&private);
    }

    /// A path's addresses as the endpoint has them, if it runs on one of our own sockets.
    pub(crate) fn real_route(&self, local: IpAddr, remote: SocketAddr) -> (IpAddr, SocketAddr) {
        let remote = self.sockets.real_peer(local, remote.ip()).unwrap_or(remote);
        let local = self.listener_address(local, remote.ip()).unwrap_or(local);
        (local, remote)
    }

    fn listener_address(&self, socket: IpAddr, client: IpAddr) -> Option<IpAddr> {
        let mut addresses = self.listeners.get(&socket)?.iter().copied();
        addresses.find(|address| address.is_ipv4() == client.is_ipv4())
    }

    /// Takes a UDP payload that is no segment of the carrier. Returns whether it was authentic, or
    /// `None` if it is not for a session at all.
    pub(super) fn deliver(
        &self,
        now: Instant,
        packet: Foreign<'_>,
        sessions: &mut Sessions,
    ) -> Option<bool> {
        if !datagram::is_packet(packet.payload) {
            return None;
        }
        let mut route = Route::new(packet.local, packet.reply_to);
        let shared_with = self.listener_address(packet.local, packet.source);
        if let Some(address) = shared_with.filter(|_| !packet.is_beside_segments) {
            route = route.shared_with(address, packet.source);
        }
        let result = sessions.handle_packet(now, route, packet.is_from_client, packet.payload);
        Some(result.is_ok())
    }

    /// Runs the sessions that have work, and wakes their tasks.
    pub(super) fn transmit(&mut self, clock: Clock, sessions: &mut Sessions, wire: &mut Wire) {
        let Self { batch, sockets, .. } = self;
        while let Some(session) = sessions.poll(clock.now(), |route, packet| {
            if batch.route != Some(*route) {
                batch.flush(sockets, wire);
            }
            batch.route = Some(*route);
            batch.bytes.extend_from_slice(packet);
            batch.lengths.push(packet.len());
        }) {
            batch.flush(sockets, wire);
            if let Some(waiters) = self.waiters.get_mut(&session.id()) {
                waiters.wake(session);
            }
        }
    }
}
