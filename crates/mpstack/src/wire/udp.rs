//! The sockets of the UDP carrier, one for each private address.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::task::{Context, Poll};

use mpstack_core::{Checksum, Transmit};
use mpstack_tun::Readable;
use mpstack_tun::udp::{Buffers, Port};

use super::Budget;

#[derive(Default)]
pub(crate) struct UdpWire {
    ports: Vec<Readable<Port>>,
    buffers: Buffers,
}

impl UdpWire {
    pub(super) fn add(&mut self, port: Port) -> io::Result<()> {
        self.ports.push(Readable::new(port)?);
        Ok(())
    }

    pub(super) fn remove(&mut self, private: IpAddr) {
        self.ports.retain(|port| port.private_address() != private);
    }

    pub(super) fn real_peer(&self, local: IpAddr, stand_in: IpAddr) -> Option<SocketAddr> {
        find(&self.ports, local)?.real_address(stand_in)
    }

    pub(super) fn receive(
        &mut self,
        cx: &mut Context<'_>,
        mut deliver: impl FnMut(&[u8], Checksum),
    ) -> bool {
        let mut more = false;
        for port in &mut self.ports {
            // Each has its own, so that a busy uplink cannot starve another.
            let mut budget = Budget::default();
            while budget.remains() {
                let read = port.poll_read(cx, |port| {
                    port.receive(&mut self.buffers, |packet| {
                        budget.spend(packet.len());
                        deliver(packet, Checksum::Trusted);
                    })
                });
                match read {
                    Poll::Pending => break,
                    Poll::Ready(Ok(())) => {}
                    Poll::Ready(Err(error)) => {
                        tracing::debug!("cannot receive a datagram: {error}");
                        budget.spend(0);
                    }
                }
            }
            more |= !budget.remains();
        }
        more
    }

    pub(super) fn send(&mut self, burst: &Transmit<'_>) -> io::Result<()> {
        let port = find(&self.ports, burst.source().ip()).ok_or(io::ErrorKind::NetworkDown)?;
        let write = |index, packet: &mut Vec<u8>| burst.write_segment(index, packet);
        port.send(
            &mut self.buffers,
            burst.destination(),
            burst.segment_count(),
            write,
        )
    }
}

fn find(ports: &[Readable<Port>], private: IpAddr) -> Option<&Port> {
    ports
        .iter()
        .find(|port| port.private_address() == private)
        .map(|port| &**port)
}
