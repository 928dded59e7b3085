//! The sockets of the UDP carrier, one for each private address.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::task::{Context, Poll};

use mpstack_core::{Checksum, Transmit};
use mpstack_tun::Readable;
use mpstack_tun::udp::{Buffers, ErrorWatch, Port, Report};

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
    pub(super) fn add(&mut self, port: Port) -> io::Result<()> {
        self.sockets.push(Socket {
            errors: ErrorWatch::new(&port)?,
            port: Readable::new(port)?,
            has_errors: false,
        });
        Ok(())
    }

    pub(super) fn remove(&mut self, private: IpAddr) {
        self.sockets.retain(|socket| !socket.serves(private));
    }

    pub(super) fn real_peer(&self, local: IpAddr, stand_in: IpAddr) -> Option<SocketAddr> {
        let socket = self.sockets.iter().find(|socket| socket.serves(local))?;
        socket.port.real_address(stand_in)
    }

    pub(super) fn receive(
        &mut self,
        cx: &mut Context<'_>,
        mut deliver: impl FnMut(&[u8], Checksum),
    ) -> bool {
        let mut more = false;
        for Socket { port, .. } in &mut self.sockets {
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

    pub(super) fn receive_errors(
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

    pub(super) fn send(&mut self, burst: &Transmit<'_>) -> io::Result<()> {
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
