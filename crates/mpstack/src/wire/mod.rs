//! What a worker sends packets to and receives them from.

#[cfg(target_os = "linux")]
mod buffers;
mod device;
#[cfg(target_os = "linux")]
mod moderation;
mod socket;
#[cfg(target_os = "linux")]
mod tun;
mod udp;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::task::Context;

use bytes::Bytes;
use mpstack_core::{Checksum, Transmit};
#[cfg(target_os = "linux")]
use mpstack_tun::Queue;
use mpstack_tun::udp::{BoundSocket, Foreign, OVERHEAD, Report};

#[cfg(feature = "memory")]
use crate::memory::Attachment;
pub(crate) use device::DeviceWire;
#[cfg(target_os = "linux")]
use tun::TunWire;
pub(crate) use udp::UdpWire;

pub(crate) enum Wire {
    #[cfg(target_os = "linux")]
    Tun(TunWire),
    Udp(UdpWire),
    Device(DeviceWire),
    #[cfg(feature = "memory")]
    Memory(Attachment),
    Closed,
}

/// An IP packet that has arrived.
#[derive(Clone, Copy)]
pub(crate) enum Packet<'a> {
    Borrowed(&'a [u8]),
    /// The endpoint may keep it instead of a copy.
    #[cfg_attr(not(target_os = "linux"), expect(dead_code))]
    Shared(&'a Bytes),
}

impl<'a> Packet<'a> {
    pub(crate) fn bytes(self) -> &'a [u8] {
        match self {
            Self::Borrowed(bytes) => bytes,
            Self::Shared(bytes) => bytes,
        }
    }
}

impl Wire {
    #[cfg(target_os = "linux")]
    pub(crate) fn tun(queue: Queue) -> io::Result<Self> {
        TunWire::new(queue).map(Self::Tun)
    }

    /// Passes a batch of packets to `deliver`. Returns `true` if more may be waiting; otherwise
    /// the task is woken when some are. See [`BoundSocket::receive_with`] for `foreign`.
    pub(crate) fn receive(
        &mut self,
        cx: &mut Context<'_>,
        mut deliver: impl FnMut(Packet<'_>, Checksum),
        foreign: impl FnMut(Foreign<'_>) -> Option<bool>,
    ) -> io::Result<bool> {
        let borrowed = |packet: &[u8], checksum| deliver(Packet::Borrowed(packet), checksum);
        match self {
            #[cfg(target_os = "linux")]
            Self::Tun(tun) => tun.receive(cx, deliver),
            Self::Device(device) => device.receive(cx, borrowed),
            Self::Udp(udp) => Ok(udp.receive(cx, borrowed, foreign)),
            #[cfg(feature = "memory")]
            Self::Memory(links) => Ok(links.receive(cx, borrowed, foreign)),
            Self::Closed => Ok(false),
        }
    }

    /// As [`receive`](Self::receive), for errors that do not come as packets.
    pub(crate) fn receive_errors(
        &mut self,
        cx: &mut Context<'_>,
        deliver: impl FnMut(Report<'_>),
    ) -> bool {
        match self {
            Self::Udp(udp) => udp.receive_errors(cx, deliver),
            _ => false,
        }
    }

    /// A burst that cannot be sent is lost like any other, and TCP sends it again.
    pub(crate) fn send(&mut self, burst: &Transmit<'_>) {
        let result = match self {
            #[cfg(target_os = "linux")]
            Self::Tun(tun) => tun.send(burst),
            Self::Udp(udp) => udp.send(burst),
            Self::Device(device) => device.send(burst),
            #[cfg(feature = "memory")]
            Self::Memory(links) => return links.send(burst),
            Self::Closed => return,
        };
        if let Err(error) = result {
            tracing::debug!("cannot send to {}: {error}", burst.destination());
        }
    }

    /// Writes a finished IP packet, if this is a device.
    pub(crate) fn send_packet(&mut self, packet: &[u8]) {
        self.queue_packet(packet.to_vec());
        self.flush();
    }

    /// The same, but it may wait for others of its flow until the next [`flush`](Self::flush).
    pub(crate) fn queue_packet(&mut self, packet: Vec<u8>) {
        match self {
            #[cfg(target_os = "linux")]
            Self::Tun(tun) => log_failure(tun.queue_packet(packet)),
            Self::Device(wire) => log_failure(wire.device.send(&packet)),
            _ => {}
        }
    }

    pub(crate) fn flush(&mut self) {
        #[cfg(target_os = "linux")]
        if let Self::Tun(tun) = self {
            log_failure(tun.flush());
        }
    }

    pub(crate) fn offloads(&self) -> bool {
        match self {
            #[cfg(target_os = "linux")]
            Self::Tun(tun) => tun.offloads(),
            _ => false,
        }
    }

    /// The bytes that it adds to each packet.
    pub(crate) fn overhead(&self) -> u16 {
        match self {
            Self::Udp(_) => OVERHEAD,
            _ => 0,
        }
    }

    /// Gives the UDP carrier a socket.
    pub(crate) fn add_port(&mut self, port: BoundSocket) -> io::Result<()> {
        match self {
            Self::Udp(udp) => udp.add(port),
            _ => Err(crate::shut_down()),
        }
    }

    /// Closes the UDP carrier's socket for `private`, if there is one.
    pub(crate) fn close_port(&mut self, private: IpAddr) {
        if let Self::Udp(udp) = self {
            udp.remove(private);
        }
    }

    /// The peer that the endpoint knows as `remote` at its address `local`.
    pub(crate) fn real_peer(&self, local: IpAddr, remote: SocketAddr) -> SocketAddr {
        match self {
            Self::Udp(udp) => udp.real_peer(local, remote.ip()).unwrap_or(remote),
            _ => remote,
        }
    }
}

fn log_failure(written: io::Result<()>) {
    if let Err(error) = written {
        tracing::debug!("cannot write to the device: {error}");
    }
}
