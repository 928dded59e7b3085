//! The UDP carrier: TCP segments inside datagrams, on ordinary sockets.
//!
//! Each [`Port`] serves one of the stack's private addresses. It takes and gives whole IP packets,
//! so the stack cannot tell it from a TUN device.

mod frame;
mod peers;

use std::io::{self, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};

use quinn_udp::{RecvMeta, Transmit, UdpSocketState};
use smoltcp::wire::{IPV4_HEADER_LEN, IPV6_HEADER_LEN, TcpPacket, UDP_HEADER_LEN};
use socket2::{Domain, Socket, Type};

use crate::addresses::Family;
use crate::error::{Context, bind_failed};
use crate::{AddressPlan, Lane, sys};
use peers::{Peer, Peers};

/// The bytes that the carrier adds to each packet.
pub const OVERHEAD: u16 = (UDP_HEADER_LEN + frame::HEADER.len()) as u16;

const SOCKET_BUFFER: usize = 4 << 20;
/// What one system call may carry, as many datagrams of equal size.
const MAX_BATCH_BYTES: usize = 65_000;

/// One non-blocking UDP socket.
#[derive(Debug)]
pub struct Port {
    socket: Socket,
    state: UdpSocketState,
    private: IpAddr,
    bound: SocketAddr,
    /// Present if the socket listens.
    peers: Option<Peers>,
}

/// Working space that all ports of a thread can share.
#[derive(Debug, Default)]
pub struct Buffers {
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
    packet: Vec<u8>,
}

impl Port {
    /// Opens a socket whose datagrams leave by the uplink of `lane`.
    pub fn on_lane(lane: &Lane) -> io::Result<Self> {
        let port = Self::open(
            SocketAddr::new(lane.public, 0),
            Some(lane.link),
            lane.private,
        );
        port.doing(format_args!("open a UDP socket on {}", lane.name))
    }

    /// Opens the socket for an [`AddressPlan::host_address`], which reaches only this host.
    pub fn on_host(private: IpAddr) -> io::Result<Self> {
        let loopback = match Family::of(private) {
            Family::V4 => IpAddr::from(Ipv4Addr::LOCALHOST),
            Family::V6 => IpAddr::from(Ipv6Addr::LOCALHOST),
        };
        Self::open(SocketAddr::new(loopback, 0), None, private)
    }

    /// Opens a socket for clients, at a private address for which `taken` is false.
    pub fn listen(
        address: SocketAddr,
        plan: AddressPlan,
        taken: impl Fn(IpAddr) -> bool,
    ) -> io::Result<Self> {
        let number = plan.free_port_number(|number| taken(plan.address(Family::V6, number)))?;
        let port = Self::open(address, None, plan.address(Family::V6, number));
        let port = port.map_err(|error| bind_failed(address, error))?;
        Ok(Self {
            peers: Some(Peers::default()),
            ..port
        })
    }

    fn open(address: SocketAddr, link: Option<u32>, private: IpAddr) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        if let Some(link) = link {
            // The option is the same for both families.
            socket.bind_device_by_index_v4(std::num::NonZeroU32::new(link))?;
        }
        socket.bind(&address.into())?;
        if sys::force_buffer_sizes(&socket, SOCKET_BUFFER as i32).is_err() {
            socket.set_recv_buffer_size(SOCKET_BUFFER)?;
            socket.set_send_buffer_size(SOCKET_BUFFER)?;
        }
        let state = UdpSocketState::new((&socket).into())?;
        let bound = socket.local_addr()?.as_socket().unwrap_or(address);
        Ok(Self {
            socket,
            state,
            private,
            bound,
            peers: None,
        })
    }

    /// The address at which the stack sees this socket.
    pub fn private_address(&self) -> IpAddr {
        self.private
    }

    /// The address to which the socket is bound.
    pub fn local_addr(&self) -> SocketAddr {
        self.bound
    }

    /// The real address of a client that the stack knows as `stand_in`.
    pub fn real_address(&self, stand_in: IpAddr) -> Option<SocketAddr> {
        let remote = self.peers.as_ref()?.get(stand_in)?.remote;
        Some(SocketAddr::new(remote.ip().to_canonical(), remote.port()))
    }

    /// Reads once, and calls `deliver` with an IP packet for each datagram. Their checksums are to
    /// be trusted. A datagram that is not ours becomes an empty packet, for the stack to count.
    pub fn receive(
        &mut self,
        buffers: &mut Buffers,
        mut deliver: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        buffers.incoming.resize(usize::from(u16::MAX), 0);
        let mut meta = [RecvMeta::default()];
        let slices = &mut [IoSliceMut::new(&mut buffers.incoming)];
        self.state.recv((&self.socket).into(), slices, &mut meta)?;
        let [meta] = meta;
        let peer = Peer {
            remote: meta.addr,
            local: meta.dst_ip,
        };
        if meta.len == 0 {
            deliver(&[]);
        }
        for datagram in buffers.incoming[..meta.len].chunks(meta.stride.max(1)) {
            match self.unwrap(peer, datagram, &mut buffers.packet) {
                Some(()) => deliver(&buffers.packet),
                None => deliver(&[]),
            }
        }
        Ok(())
    }

    fn unwrap(&mut self, peer: Peer, datagram: &[u8], packet: &mut Vec<u8>) -> Option<()> {
        let segment = frame::segment_of(datagram)?;
        let source = self
            .peers
            .as_mut()
            .map_or(peer.remote.ip(), |peers| peers.stand_in(peer));
        let segment = frame::rebuild(source, self.private, segment, packet)?;
        let mut tcp = TcpPacket::new_unchecked(segment);
        match self.peers {
            Some(_) => tcp.set_dst_port(self.bound.port()),
            None => tcp.set_src_port(peer.remote.port()),
        }
        Some(())
    }

    /// Sends `count` packets to `destination`. `write` appends each in turn to a buffer.
    pub fn send(
        &self,
        buffers: &mut Buffers,
        destination: SocketAddr,
        count: usize,
        mut write: impl FnMut(usize, &mut Vec<u8>),
    ) -> io::Result<()> {
        let peer = match &self.peers {
            Some(peers) => peers
                .get(destination.ip())
                .ok_or(io::ErrorKind::HostUnreachable)?,
            None => Peer {
                remote: destination,
                local: None,
            },
        };
        let ip_header = if self.private.is_ipv4() {
            IPV4_HEADER_LEN
        } else {
            IPV6_HEADER_LEN
        };
        let Buffers {
            outgoing, packet, ..
        } = buffers;
        outgoing.clear();
        let mut stride = 0;
        for index in 0..count {
            packet.clear();
            write(index, packet);
            let segment = packet.get(ip_header..).unwrap_or_default();
            let length = frame::HEADER.len() + segment.len();
            // Only the last datagram of a batch may be shorter than the first.
            let fits = length <= stride
                && outgoing.len() % stride == 0
                && outgoing.len() / stride < self.state.max_gso_segments()
                && outgoing.len() + length <= MAX_BATCH_BYTES;
            if !fits {
                self.flush(peer, outgoing, stride)?;
                stride = length;
            }
            outgoing.extend_from_slice(&frame::HEADER);
            outgoing.extend_from_slice(segment);
        }
        self.flush(peer, outgoing, stride)
    }

    fn flush(&self, peer: Peer, batch: &mut Vec<u8>, stride: usize) -> io::Result<()> {
        if !batch.is_empty() {
            let transmit = Transmit {
                destination: peer.remote,
                ecn: None,
                contents: batch,
                segment_size: Some(stride),
                src_ip: peer.local,
            };
            self.state.try_send((&self.socket).into(), &transmit)?;
            batch.clear();
        }
        Ok(())
    }
}

impl AsFd for Port {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
