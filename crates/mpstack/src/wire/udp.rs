//! The sockets of the UDP carrier, one for each private address.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::task::{Context, Poll};

use mpstack_core::datagram::Route;
use mpstack_core::{Checksum, Transmit};
use mpstack_tun::Readable;
use mpstack_tun::udp::{Buffers, ErrorWatch, Foreign, Port, Report};

use super::Budget;

#[derive(Default)]
pub(crate) struct UdpWire {
    sockets: Vec<Socket>,
    buffers: Buffers,
}

struct Socket {
    port: Readable<Port>,
    errors: ErrorWatch,
    /// Its error queue has not been read to the end.
    has_errors: bool,
}

impl UdpWire {
    pub(crate) fn add(&mut self, port: Port) -> io::Result<()> {
        self.sockets.push(Socket {
            errors: ErrorWatch::new(&port)?,
            port: Readable::new(port)?,
            has_errors: false,
        });
        Ok(())
    }

    pub(crate) fn remove(&mut self, private: IpAddr) {
        self.sockets.retain(|socket| !socket.serves(private));
    }

    pub(crate) fn serves(&self, private: IpAddr) -> bool {
        self.sockets.iter().any(|socket| socket.serves(private))
    }

    pub(crate) fn real_peer(&self, local: IpAddr, stand_in: IpAddr) -> Option<SocketAddr> {
        let socket = self.sockets.iter().find(|socket| socket.serves(local))?;
        socket.port.real_address(stand_in)
    }

    pub(crate) fn receive(
        &mut self,
        cx: &mut Context<'_>,
        mut deliver: impl FnMut(&[u8], Checksum),
        mut foreign: impl FnMut(Foreign<'_>) -> Option<bool>,
    ) -> bool {
        let mut more = false;
        for Socket { port, .. } in &mut self.sockets {
            // Each has its own, so that a busy uplink cannot starve another.
            let mut budget = Budget::default();
            while budget.remains() {
                let read = port.poll_read(cx, |port| {
                    let deliver = |packet: &[u8]| deliver(packet, Checksum::Trusted);
                    port.receive_with(&mut self.buffers, deliver, &mut foreign)
                });
                match read {
                    Poll::Pending => break,
                    Poll::Ready(Ok((count, bytes))) => budget.spend_many(count, bytes),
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

    pub(crate) fn receive_errors(
        &mut self,
        cx: &mut Context<'_>,
        mut deliver: impl FnMut(Report<'_>),
    ) -> bool {
        for socket in &mut self.sockets {
            while socket.errors.poll_event(cx).is_ready() {
                socket.has_errors = true;
            }
            let mut budget = Budget::default();
            while socket.has_errors && budget.remains() {
                let read = socket.port.receive_error(&mut self.buffers, &mut deliver);
                socket.has_errors = read.is_ok();
                budget.spend(0);
            }
        }
        self.sockets.iter().any(|socket| socket.has_errors)
    }

    pub(crate) fn send_foreign<'a>(
        &mut self,
        route: &Route,
        payloads: impl Iterator<Item = &'a [u8]>,
    ) -> io::Result<()> {
        let socket = self.sockets.iter_mut().find(|s| s.serves(route.local));
        let port = &mut socket.ok_or(io::ErrorKind::NetworkDown)?.port;
        port.send_foreign(&mut self.buffers, route.remote, payloads)
    }

    pub(crate) fn send(&mut self, burst: &Transmit<'_>) -> io::Result<()> {
        let source = burst.source().ip();
        let socket = self.sockets.iter_mut().find(|socket| socket.serves(source));
        let port = &mut socket.ok_or(io::ErrorKind::NetworkDown)?.port;
        let write = |index, packet: &mut Vec<u8>| burst.write_segment(index, packet);
        port.send(
            &mut self.buffers,
            burst.destination(),
            burst.segment_count(),
            write,
        )
    }
}

impl Socket {
    fn serves(&self, private: IpAddr) -> bool {
        self.port.private_address() == private
    }
}
