//! The kernel's datagram sockets, read and written without waiting or a buffer each.
//!
//! A fast flow's datagrams cross a socket many at a time, by Linux's UDP offloads (`UDP_GRO` and
//! `UDP_SEGMENT` in udp(7)).

use std::{
    cell::RefCell,
    convert::Infallible,
    io::{self, IoSlice, IoSliceMut},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    os::fd::AsRawFd,
    sync::Arc,
};

use nix::{
    libc::{in_addr, in_pktinfo, in6_addr, in6_pktinfo},
    sys::socket::{
        ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, sendmsg,
        setsockopt, sockopt,
    },
};
use socket2::{Domain, Socket, Type};
use tokio::{io::Interest, net::UdpSocket};
use tracing::debug;

/// Holds the burst that a repaired loss releases. `net.core.rmem_max` and `wmem_max` cap it.
const BUFFER: usize = 2 << 20;
/// What every kernel with `UDP_SEGMENT` takes in one call.
const MAX_BATCH_DATAGRAMS: usize = 64;
const MAX_BATCH_BYTES: usize = 65_000;

thread_local! {
    static SCRATCH: RefCell<Vec<u8>> = RefCell::new(vec![0; 1 << 16]);
}

/// A UDP socket. `[::]` takes both families.
pub fn bind(address: SocketAddr) -> io::Result<UdpSocket> {
    bind_with(address, |_| Ok(()))
}

pub(super) fn bind_with(
    address: SocketAddr,
    prepare: impl Fn(&Socket) -> io::Result<()>,
) -> io::Result<UdpSocket> {
    let socket = Socket::new(
        Domain::for_address(address),
        Type::DGRAM.nonblocking(),
        None,
    )?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_recv_buffer_size(BUFFER)?;
    socket.set_send_buffer_size(BUFFER)?;
    // Kernels before 5.0 refuse, and then give one datagram at a time.
    setsockopt(&socket, sockopt::UdpGroSegment, &true).ok();
    // A well-known port must answer from whichever address it was asked at.
    match address {
        _ if address.port() == 0 || !address.ip().is_unspecified() => {}
        SocketAddr::V4(_) => setsockopt(&socket, sockopt::Ipv4PacketInfo, &true)?,
        SocketAddr::V6(_) => setsockopt(&socket, sockopt::Ipv6RecvPacketInfo, &true)?,
    }
    prepare(&socket)?;
    socket.bind(&address.into())?;
    UdpSocket::from_std(socket.into())
}

/// A datagram's two ends, neither of them an IPv4-mapped address.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ends {
    pub peer: SocketAddr,
    /// This host's address, where the socket has several to choose from.
    pub local: Option<IpAddr>,
}

impl From<SocketAddr> for Ends {
    fn from(peer: SocketAddr) -> Self {
        Self { peer, local: None }
    }
}

/// An IPv4-mapped address becomes the IPv4 one.
pub(super) fn canonical(address: SockaddrStorage) -> Option<SocketAddr> {
    let v4 = address.as_sockaddr_in().map(|&v4| SocketAddr::from(v4));
    let mut address = v4.or(address.as_sockaddr_in6().map(|&v6| v6.into()))?;
    address.set_ip(address.ip().to_canonical());
    Some(address)
}

/// Calls `take` with each datagram.
pub async fn for_each(socket: &UdpSocket, mut take: impl FnMut(Ends, &[u8])) -> Infallible {
    loop {
        let read = || SCRATCH.with_borrow_mut(|scratch| read(socket, scratch, &mut take));
        match socket.async_io(Interest::READABLE, read).await {
            Ok(1) => {}
            // The driver must send these on before more are read, or they go stale in its queue.
            Ok(_) => tokio::task::yield_now().await,
            Err(error) => {
                debug!("cannot receive a datagram: {error}");
                tokio::task::yield_now().await;
            }
        }
    }
}

/// Returns how many datagrams it got.
fn read(
    socket: &UdpSocket,
    scratch: &mut [u8],
    mut take: impl FnMut(Ends, &[u8]),
) -> io::Result<usize> {
    let (mut buffers, mut control) = (
        [IoSliceMut::new(scratch)],
        nix::cmsg_space!(i32, in6_pktinfo),
    );
    let flags = MsgFlags::empty();
    let message = recvmsg(socket.as_raw_fd(), &mut buffers, Some(&mut control), flags)?;
    let (mut size, mut local) = (None, None);
    for control in message.cmsgs()? {
        match control {
            ControlMessageOwned::UdpGroSegments(bytes @ 1..) => size = Some(bytes as usize),
            ControlMessageOwned::Ipv4PacketInfo(info) => {
                local = Some(Ipv4Addr::from(info.ipi_spec_dst.s_addr.to_ne_bytes()).into());
            }
            ControlMessageOwned::Ipv6PacketInfo(info) => {
                local = Some(IpAddr::from(info.ipi6_addr.s6_addr).to_canonical());
            }
            _ => {}
        }
    }
    let (peer, length) = (message.address.and_then(canonical), message.bytes);
    let peer = peer.ok_or(io::ErrorKind::InvalidData)?;
    let (from, bytes) = (Ends { peer, local }, &scratch[..length]);
    match size {
        Some(size) => bytes.chunks(size).for_each(|datagram| take(from, datagram)),
        None => take(from, bytes),
    }
    Ok(size.map_or(1, |size| length.div_ceil(size)))
}

/// Drops what the kernel cannot take at once, as a full queue would.
pub fn send_to(socket: &UdpSocket, payload: &[u8], ends: Ends) {
    // The first attempt may only report an earlier datagram's ICMP error, or the local address may be
    // one for broadcasts.
    let sent = send(socket, payload, ends, None).or_else(|_| send(socket, payload, ends, None));
    if let Err(error) = sent.or_else(|_| send(socket, payload, ends.peer.into(), None)) {
        debug!("cannot send a datagram to {}: {error}", ends.peer);
    }
}

/// With a `size`, the bytes are several datagrams.
fn send(socket: &UdpSocket, bytes: &[u8], ends: Ends, size: Option<u16>) -> nix::Result<usize> {
    let (v4, v6) = match ends.local {
        Some(IpAddr::V4(ip)) => {
            let ipi_spec_dst = in_addr {
                s_addr: u32::from_ne_bytes(ip.octets()),
            };
            (
                Some(in_pktinfo {
                    ipi_ifindex: 0,
                    ipi_spec_dst,
                    ipi_addr: ipi_spec_dst,
                }),
                None,
            )
        }
        Some(IpAddr::V6(ip)) => {
            let ipi6_addr = in6_addr {
                s6_addr: ip.octets(),
            };
            (
                None,
                Some(in6_pktinfo {
                    ipi6_addr,
                    ipi6_ifindex: 0,
                }),
            )
        }
        None => (None, None),
    };
    let mut control = Vec::from_iter(size.as_ref().map(ControlMessage::UdpGsoSegments));
    control.extend(v4.as_ref().map(ControlMessage::Ipv4PacketInfo));
    control.extend(v6.as_ref().map(ControlMessage::Ipv6PacketInfo));
    let to = SockaddrStorage::from(ends.peer);
    sendmsg(
        socket.as_raw_fd(),
        &[IoSlice::new(bytes)],
        &control,
        MsgFlags::empty(),
        Some(&to),
    )
}

/// Datagrams that can leave in one system call: by one socket, to one address, and all of one size
/// but the last. They leave when another does not fit, at the latest when the batch is dropped.
#[derive(Default)]
pub struct Batch {
    route: Option<(Arc<UdpSocket>, Ends)>,
    bytes: Vec<u8>,
    size: usize,
}

impl Batch {
    pub fn push(&mut self, socket: &Arc<UdpSocket>, payload: &[u8], to: impl Into<Ends>) {
        let to = to.into();
        let fits = (self.route.as_ref())
            .is_some_and(|(by, at)| Arc::ptr_eq(by, socket) && *at == to)
            && (1..=self.size).contains(&payload.len())
            && self.bytes.len().is_multiple_of(self.size)
            && self.bytes.len() < MAX_BATCH_DATAGRAMS * self.size
            && self.bytes.len() + payload.len() <= MAX_BATCH_BYTES;
        if !fits {
            self.flush();
            (self.route, self.size) = (Some((socket.clone(), to)), payload.len());
        }
        self.bytes.extend_from_slice(payload);
    }

    pub fn flush(&mut self) {
        let Some((socket, to)) = self.route.take() else {
            return;
        };
        if self.bytes.len() == self.size {
            send_to(&socket, &self.bytes, to);
        } else if send(&socket, &self.bytes, to, Some(self.size as u16)).is_err() {
            // Only singly does the kernel fragment what is too large for the route.
            (self.bytes.chunks(self.size)).for_each(|payload| send_to(&socket, payload, to));
        }
        self.bytes.clear();
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        self.flush();
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::mpsc;

    use super::*;

    #[tokio::test]
    async fn datagrams_keep_their_bounds_and_order_through_both_offloads() {
        let open = || Arc::new(bind("127.0.0.1:0".parse().unwrap()).unwrap());
        let (senders, receiver) = ([open(), open()], open());
        let to = receiver.local_addr().unwrap();
        let sizes = [
            [10; 70].as_slice(),
            &[1200, 1200, 5, 5, 0, 0, 1200, 1300],
            &[9000; 9],
        ]
        .concat();
        let (mut batch, mut sent) = (Batch::default(), Vec::new());
        for (index, size) in sizes.into_iter().enumerate() {
            let (sender, payload) = (&senders[usize::from(index == 3)], vec![index as u8; size]);
            batch.push(sender, &payload, to);
            sent.push((sender.local_addr().unwrap(), payload));
        }
        drop(batch);

        let (arrivals, mut arrived) = mpsc::unbounded_channel();
        let take =
            move |from: Ends, payload: &[u8]| arrivals.send((from.peer, payload.to_vec())).unwrap();
        tokio::spawn(async move { for_each(&receiver, take).await });
        for expected in sent {
            assert_eq!(arrived.recv().await, Some(expected));
        }
    }
}
