//! The sockets of the UDP carrier, one for each private address.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::task::{Context, Poll};

use mpstack_core::datagram::Route;
use mpstack_core::{Checksum, Transmit};
use mpstack_tun::udp::{BoundSocket, Buffers, Foreign, Report};

use super::socket::Socket;
use crate::batch_limit::BatchLimit;
use crate::platform::Platform;

pub(crate) struct UdpWire {
    platform: Platform,
    sockets: Vec<Socket>,
    buffers: Buffers,
}

impl Default for UdpWire {
    fn default() -> Self {
        Self::new(Platform::NATIVE)
    }
}

impl UdpWire {
    pub(crate) fn new(platform: Platform) -> Self {
        Self {
            platform,
            sockets: Vec::new(),
            buffers: Buffers::default(),
        }
    }

    pub(crate) fn add(&mut self, port: BoundSocket) -> io::Result<()> {
        self.sockets.push(Socket::new(port, self.platform)?);
        Ok(())
    }

    /// Sends by `port` from now on. The socket that last worked stays open beside it, since a closed
    /// port would tell the peer that this end has gone. `has_worked` says whether that is the present one.
    pub(crate) fn replace(&mut self, port: BoundSocket, has_worked: bool) -> io::Result<()> {
        let private = port.private_address();
        let new = Socket::new(port, self.platform)?;
        let old = (self.sockets).extract_if(.., |socket| socket.serves(private));
        let mut old = Vec::from_iter(old).into_iter();
        let kept = if has_worked { old.next() } else { old.last() };
        self.sockets.push(new);
        self.sockets.extend(kept);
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
        socket.port().real_address(stand_in)
    }

    pub(crate) fn receive(
        &mut self,
        cx: &mut Context<'_>,
        mut deliver: impl FnMut(&[u8], Checksum),
        mut foreign: impl FnMut(Foreign<'_>) -> Option<bool>,
    ) -> bool {
        let mut more = false;
        for socket in &mut self.sockets {
            // Each has its own, so that a busy uplink cannot starve another.
            let mut limit = BatchLimit::for_receiving();
            while limit.remains() {
                let read = socket.poll_read(cx, |port| {
                    let deliver = |packet: &[u8]| deliver(packet, Checksum::Trusted);
                    port.receive_with(&mut self.buffers, deliver, &mut foreign)
                });
                match read {
                    Poll::Pending => break,
                    Poll::Ready(Ok((count, bytes))) => limit.spend_many(count, bytes),
                    Poll::Ready(Err(error)) => {
                        tracing::debug!("cannot receive a datagram: {error}");
                        limit.spend(0);
                    }
                }
            }
            more |= !limit.remains();
        }
        more
    }

    pub(crate) fn receive_errors(
        &mut self,
        cx: &mut Context<'_>,
        mut deliver: impl FnMut(Report<'_>),
    ) -> bool {
        let mut more = false;
        for socket in &mut self.sockets {
            more |= socket.receive_errors(cx, &mut self.buffers, &mut deliver);
        }
        more
    }

    pub(crate) fn send_foreign<'a>(
        &mut self,
        route: &Route,
        payloads: impl Iterator<Item = &'a [u8]>,
    ) -> io::Result<()> {
        let socket = self.sockets.iter_mut().find(|s| s.serves(route.local));
        let port = socket.ok_or(io::ErrorKind::NetworkDown)?.port_mut();
        port.send_foreign(&mut self.buffers, route.remote, payloads)
    }

    pub(crate) fn send(&mut self, burst: &Transmit<'_>) -> io::Result<()> {
        self.send_segments(
            (burst.source().ip(), burst.destination()),
            &burst.header()[burst.tcp_offset()..],
            (burst.segment_size(), burst.payload_len()),
            burst.payload(),
        )
    }

    /// See [`BoundSocket::send_burst`].
    pub(crate) fn send_segments<'a>(
        &mut self,
        (source, destination): (IpAddr, SocketAddr),
        header: &'a [u8],
        sizes: (usize, usize),
        payload: impl Iterator<Item = &'a [u8]>,
    ) -> io::Result<()> {
        let socket = self.sockets.iter_mut().find(|socket| socket.serves(source));
        let port = socket.ok_or(io::ErrorKind::NetworkDown)?.port_mut();
        port.send_burst(&mut self.buffers, destination, header, sizes, payload)
    }
}
