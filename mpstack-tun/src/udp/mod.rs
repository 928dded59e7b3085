//! The UDP carrier: TCP segments inside datagrams, on ordinary sockets.
//!
//! Each [`BoundSocket`] serves one of the stack's private addresses. It takes and gives whole IP packets,
//! so the stack cannot tell it from a TUN device.

#[cfg(target_os = "linux")]
mod errors;
pub(crate) mod frame;
mod handed;
mod offload;
mod peers;

use std::collections::VecDeque;
use std::io::{self, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use quinn_udp::{RecvMeta, Transmit, UdpSocketState};
use smoltcp::wire::TcpPacket;
use socket2::{Domain, Socket, Type};

use crate::addresses::Family;
use crate::error::{Context, bind_failed};
use crate::uplinks::Source;
use crate::{AddressPlan, Lane};
#[cfg(target_os = "linux")]
pub use errors::ErrorWatch;
pub use frame::OVERHEAD;
use frame::{Ends, Quote, Server};
pub use handed::Sockets;
use offload::Cutter;
use peers::{Peer, Peers};

const SOCKET_BUFFER: usize = 4 << 20;
/// What one system call may carry, as many datagrams of equal size.
const MAX_BATCH_BYTES: usize = 65_000;
/// Past this the oldest is forgotten. Its subflow learns the MTU when it sends again.
const MAX_UNSENT: usize = 256;

/// Beside the TUN carrier: the address whose packets take the same way as those of `private`, but inside
/// UDP. It is in no stack's block, and no packet bears it outside the process.
pub fn twin(private: IpAddr) -> IpAddr {
    match private {
        IpAddr::V4(ip) => Ipv4Addr::from_bits(ip.to_bits() ^ 1 << 16).into(),
        IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() ^ 1 << 16).into(),
    }
}

/// One non-blocking UDP socket.
#[derive(Debug)]
pub struct BoundSocket {
    socket: Socket,
    state: UdpSocketState,
    private: IpAddr,
    bound: SocketAddr,
    /// Present if the address to send from depends on the destination.
    source: Option<Source>,
    /// Present if the socket listens.
    peers: Option<Peers>,
    /// Datagrams too large for our own interface, until the error queue gives its MTU.
    unsent: VecDeque<(Peer, Quote)>,
}

/// An IP packet that tells the stack why a datagram did not arrive.
#[derive(Debug)]
pub enum Report<'a> {
    /// An ICMP error: one with the path's MTU, or one that calls the peer unreachable.
    TooBig(&'a [u8]),
    /// A TCP reset. The peer's socket is gone, and with it every subflow that it carried.
    PeerGone(&'a [u8]),
}

/// A datagram of another protocol that shares the carrier's port.
#[derive(Debug)]
#[non_exhaustive]
pub struct Foreign<'a> {
    /// The private address of the socket.
    pub local: IpAddr,
    /// The sender's real address.
    pub source: IpAddr,
    /// What [`BoundSocket::send_foreign`] takes to answer it.
    pub reply_to: SocketAddr,
    /// Whether the socket listens.
    pub is_from_client: bool,
    /// Whether the sender's address is known to bring the carrier's segments too.
    pub is_beside_segments: bool,
    /// Its bytes.
    pub payload: &'a mut [u8],
}

impl<'a> Foreign<'a> {
    /// One whose sender has no stand-in.
    pub fn new(
        local: IpAddr,
        remote: SocketAddr,
        is_from_client: bool,
        payload: &'a mut [u8],
    ) -> Self {
        Self {
            local,
            source: remote.ip().to_canonical(),
            reply_to: remote,
            is_from_client,
            is_beside_segments: false,
            payload,
        }
    }
}

/// One system call reads so many datagrams, or runs of them that the kernel has joined.
const READ_BATCH: usize = 8;
const MAX_READ: usize = 1 << 16;

/// Working space that all ports of a thread can share.
#[derive(Debug, Default)]
pub struct Buffers {
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
    packet: Vec<u8>,
}

impl BoundSocket {
    /// Opens a socket whose datagrams leave by the uplink of `lane`.
    pub fn on_lane(lane: &Lane) -> io::Result<Self> {
        // A socket that sends from either of two addresses must be bound to neither.
        let source = lane.source.unique_local.map(|_| lane.source);
        let address = source.map_or(lane.public, |_| lane.family().unspecified());
        let port = lane.socket_at(Type::DGRAM, address).and_then(|socket| {
            let port = Self::new(socket, lane.private)?;
            Ok(Self { source, ..port })
        });
        port.doing(format_args!("open a UDP socket on {}", lane.name))
    }

    /// Opens the socket for an [`AddressPlan::host_address`], which reaches only this host.
    pub fn on_host(private: IpAddr) -> io::Result<Self> {
        let loopback = match Family::of(private) {
            Family::V4 => IpAddr::from(Ipv4Addr::LOCALHOST),
            Family::V6 => IpAddr::from(Ipv6Addr::LOCALHOST),
        };
        Self::open(SocketAddr::new(loopback, 0), private)
    }

    /// Opens a socket for clients, at a private address for which `taken` is false.
    pub fn listen(
        address: SocketAddr,
        plan: AddressPlan,
        taken: impl Fn(IpAddr) -> bool,
    ) -> io::Result<Self> {
        let number = plan.free_port_number(|number| taken(plan.address(Family::V6, number)))?;
        let port = Self::open(address, plan.address(Family::V6, number));
        let port = port.map_err(|error| bind_failed(address, error))?;
        Ok(Self {
            peers: Some(Peers::default()),
            ..port
        })
    }

    /// Moves it to the [`twin`](crate::udp::twin) of its private address.
    #[must_use]
    pub fn at_twin(self) -> Self {
        Self {
            private: twin(self.private),
            ..self
        }
    }

    fn open(address: SocketAddr, private: IpAddr) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.bind(&address.into())?;
        Self::new(socket, private)
    }

    fn new(socket: Socket, private: IpAddr) -> io::Result<Self> {
        #[cfg(target_os = "linux")]
        crate::sys::set_buffer_sizes(&socket, SOCKET_BUFFER)?;
        // Others may refuse a size that Linux would cap, and then keep their default.
        #[cfg(not(target_os = "linux"))]
        (socket.set_recv_buffer_size(SOCKET_BUFFER))
            .and(socket.set_send_buffer_size(SOCKET_BUFFER))
            .ok();
        let state = UdpSocketState::new((&socket).into())?;
        let bound = socket
            .local_addr()?
            .as_socket()
            .ok_or(io::ErrorKind::InvalidInput)?;
        Ok(Self {
            socket,
            state,
            private,
            bound,
            source: None,
            peers: None,
            unsent: VecDeque::new(),
        })
    }

    /// Another handle on the socket, by which a runtime can wait for it.
    pub fn try_clone_socket(&self) -> io::Result<UdpSocket> {
        Ok(self.socket.try_clone()?.into())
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

    /// Reads once, and calls `deliver` with an IP packet for each datagram, or for several that
    /// continue each other. Their checksums are to be trusted. A datagram that is not ours becomes an empty packet, for the stack to count.
    pub fn receive(&mut self, buffers: &mut Buffers, deliver: impl FnMut(&[u8])) -> io::Result<()> {
        self.receive_with(buffers, deliver, |_| None).map(drop)
    }

    /// Like [`receive`](Self::receive), but first offers `foreign` each datagram that is not ours.
    /// If it takes one, it says whether the sender may be answered. Returns how many packets that
    /// made, and how many bytes were read.
    pub fn receive_with(
        &mut self,
        buffers: &mut Buffers,
        mut deliver: impl FnMut(&[u8]),
        mut foreign: impl FnMut(Foreign<'_>) -> Option<bool>,
    ) -> io::Result<(usize, usize)> {
        if buffers.incoming.is_empty() {
            buffers.incoming = vec![0; READ_BATCH * MAX_READ];
        }
        let mut metas = [RecvMeta::default(); READ_BATCH];
        let mut slots = buffers.incoming.chunks_mut(MAX_READ);
        let slices: &mut [_; READ_BATCH] =
            &mut std::array::from_fn(|_| IoSliceMut::new(slots.next().unwrap_or_default()));
        let filled = self.state.recv((&self.socket).into(), slices, &mut metas)?;
        let (mut count, mut bytes) = (0, 0);
        for (meta, slice) in metas.iter().zip(slices).take(filled) {
            let read = (meta, &mut slice[..meta.len]);
            count += self.sort(read, &mut buffers.packet, &mut deliver, &mut foreign);
            bytes += meta.len;
        }
        Ok((count, bytes))
    }

    /// Hands over one sender's datagrams, and returns how many packets they made.
    fn sort(
        &mut self,
        (meta, bytes): (&RecvMeta, &mut [u8]),
        packet: &mut Vec<u8>,
        deliver: &mut impl FnMut(&[u8]),
        foreign: &mut impl FnMut(Foreign<'_>) -> Option<bool>,
    ) -> usize {
        let peer = Peer {
            remote: meta.addr,
            local: meta.dst_ip,
        };
        if meta.len == 0 {
            deliver(&[]);
        }
        let datagrams = bytes.chunks_mut(meta.stride.max(1));
        let (mut datagrams, mut count) = (datagrams.peekable(), 0);
        while let Some(datagram) = datagrams.next() {
            count += 1;
            if let Some(ends) = self.unwrap(peer, datagram, packet) {
                let mut last = datagram;
                while let Some(next) = datagrams.next_if(|next| {
                    offload::continuation(last, next)
                        .and_then(|(payload, psh)| ends.extend(packet, payload, psh))
                        .is_some()
                }) {
                    last = next;
                }
                deliver(packet);
                continue;
            }
            let mut other = Foreign::new(self.private, peer.remote, self.peers.is_some(), datagram);
            if let Some(peers) = &self.peers {
                other.reply_to.set_ip(peers.stand_in(peer));
                other.is_beside_segments = peers.sends_segments(other.reply_to.ip());
            }
            match (foreign(other), &mut self.peers) {
                (None, _) => deliver(&[]),
                (Some(true), Some(peers)) => _ = peers.admit(peer, false),
                _ => {}
            }
        }
        count.max(1)
    }

    fn unwrap(&mut self, peer: Peer, datagram: &[u8], packet: &mut Vec<u8>) -> Option<Ends> {
        frame::segment_of(datagram)?;
        let stand_in = self.peers.as_mut().map(|peers| peers.admit(peer, true));
        let ends = self.ends(peer, stand_in);
        ends.unwrap(datagram, packet).map(|()| ends)
    }

    fn ends(&self, peer: Peer, stand_in: Option<IpAddr>) -> Ends {
        Ends {
            local: self.private,
            remote: stand_in.unwrap_or(peer.remote.ip()),
            server: match stand_in {
                Some(_) => Server::Local(self.bound.port()),
                None => Server::Remote(peer.remote.port()),
            },
        }
    }

    /// Reads one error, once an [`ErrorWatch`] is ready, and calls `deliver` with what it means.
    #[cfg(target_os = "linux")]
    pub fn receive_error(
        &mut self,
        buffers: &mut Buffers,
        mut deliver: impl FnMut(Report<'_>),
    ) -> io::Result<()> {
        use errors::Entry;
        use frame::Cause;

        let mut report = |port: &Self, peer: Peer, cause, quote: &Quote| {
            let stand_in = port.peers.as_ref().map(|peers| peers.stand_in(peer));
            let (ends, packet) = (port.ends(peer, stand_in), &mut buffers.packet);
            match ends.explain(cause, quote, peer.remote.ip(), packet) {
                Some(()) if cause == Cause::PortClosed => deliver(Report::PeerGone(packet)),
                Some(()) => deliver(Report::TooBig(packet)),
                None => {}
            }
        };
        match errors::read(&self.socket)? {
            Entry::Returned(peer, cause, quote) => report(self, peer, cause, &quote),
            Entry::Unsent { remote, mtu } => {
                let is_meant = |peer: &Peer| peer.remote.ip() == remote.ip();
                for (peer, quote) in self.unsent.iter().filter(|(peer, _)| is_meant(peer)) {
                    report(self, *peer, Cause::TooBig { mtu }, quote);
                }
                self.unsent.retain(|(peer, _)| !is_meant(peer));
            }
            Entry::Other => {}
        }
        Ok(())
    }

    /// Sends `payload_len` bytes of `payload` in segments of `segment_size`, each behind a copy of
    /// `tcp_header`. Only the last keeps its push flag.
    pub fn send_burst<'a>(
        &mut self,
        buffers: &mut Buffers,
        destination: SocketAddr,
        tcp_header: &'a [u8],
        (segment_size, payload_len): (usize, usize),
        payload: impl Iterator<Item = &'a [u8]>,
    ) -> io::Result<()> {
        TcpPacket::new_checked(tcp_header).map_err(|_| io::ErrorKind::InvalidInput)?;
        let (peer, outgoing) = (self.peer_at(destination)?, &mut buffers.outgoing);
        let mut cutter = Cutter::new(tcp_header, segment_size, payload_len, payload);
        outgoing.clear();
        let mut stride = 0;
        while let Some(length) = cutter.next_len() {
            if !self.may_append(outgoing, stride, length) {
                self.flush(peer, outgoing, stride)?;
                stride = length;
            }
            cutter.append_next(outgoing);
        }
        self.flush(peer, outgoing, stride)
    }

    /// Sends UDP payloads as they are. One that fails does not hold up the others.
    pub fn send_foreign<'a>(
        &mut self,
        buffers: &mut Buffers,
        destination: SocketAddr,
        payloads: impl Iterator<Item = &'a [u8]>,
    ) -> io::Result<()> {
        let (peer, outgoing) = (self.peer_at(destination)?, &mut buffers.outgoing);
        outgoing.clear();
        let (mut stride, mut result) = (0, Ok(()));
        for payload in payloads.filter(|payload| !payload.is_empty()) {
            // A lone large one may be a probe that our own interface refuses.
            let follows_lone = outgoing.len() == stride && payload.len() < stride;
            if follows_lone || !self.may_append(outgoing, stride, payload.len()) {
                result = result.and(self.flush(peer, outgoing, stride));
                stride = payload.len();
            }
            outgoing.extend_from_slice(payload);
        }
        result.and(self.flush(peer, outgoing, stride))
    }

    fn peer_at(&self, destination: SocketAddr) -> io::Result<Peer> {
        Ok(match &self.peers {
            Some(peers) => peers
                .get(destination.ip())
                .ok_or(io::ErrorKind::HostUnreachable)?,
            None => Peer {
                remote: destination,
                local: self.source.map(|source| source.towards(destination.ip())),
            },
        })
    }

    /// Only the last datagram of a batch may be shorter than the first.
    fn may_append(&self, batch: &[u8], stride: usize, length: usize) -> bool {
        length <= stride
            && batch.len().is_multiple_of(stride)
            && batch.len() / stride < self.state.max_gso_segments()
            && batch.len() + length <= MAX_BATCH_BYTES
    }

    fn flush(&mut self, peer: Peer, batch: &mut Vec<u8>, stride: usize) -> io::Result<()> {
        if batch.is_empty() {
            return Ok(());
        }
        let send = |contents| {
            let transmit = Transmit {
                destination: peer.remote,
                ecn: None,
                contents,
                segment_size: Some(stride),
                src_ip: peer.local,
            };
            self.state.try_send((&self.socket).into(), &transmit)
        };
        let result = send(batch).or_else(|error| match (error.kind(), error.raw_os_error()) {
            (io::ErrorKind::WouldBlock, _) | (_, Some(libc::ENOBUFS)) => Err(error),
            // An ICMP error fails the socket's next call, whatever that is about.
            _ => send(batch),
        });
        let errno = result.as_ref().err().and_then(io::Error::raw_os_error);
        if let (Some(libc::EMSGSIZE | libc::EINVAL), Some(&quote)) = (errno, batch.first_chunk()) {
            if batch.len() > stride {
                // The kernel queues the MTU only for a datagram that it refuses singly.
                send(&batch[..stride]).ok();
            }
            if self.unsent.len() == MAX_UNSENT {
                self.unsent.pop_front();
            }
            self.unsent.push_back((peer, quote));
        }
        batch.clear();
        result
    }
}

#[cfg(unix)]
impl std::os::fd::AsFd for BoundSocket {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
