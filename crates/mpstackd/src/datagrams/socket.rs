//! The kernel's datagram sockets, read and written without waiting or a buffer each.
//!
//! A fast flow's datagrams cross a socket many at a time, by Linux's UDP offloads (`UDP_GRO` and
//! `UDP_SEGMENT` in udp(7)).

use std::{
    cell::RefCell,
    convert::Infallible,
    io::{self, IoSlice, IoSliceMut},
    net::SocketAddr,
    os::fd::AsRawFd,
    sync::Arc,
};

use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, sendmsg, setsockopt,
    sockopt,
};
use socket2::{Domain, SockRef, Socket, Type};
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
    socket.bind(&address.into())?;
    UdpSocket::from_std(socket.into())
}

/// An IPv4-mapped address becomes the IPv4 one.
pub(super) fn canonical(address: SockaddrStorage) -> Option<SocketAddr> {
    let v4 = address.as_sockaddr_in().map(|&v4| SocketAddr::from(v4));
    let mut address = v4.or(address.as_sockaddr_in6().map(|&v6| v6.into()))?;
    address.set_ip(address.ip().to_canonical());
    Some(address)
}

/// Calls `take` with each datagram and its source, which is never an IPv4-mapped address.
pub async fn for_each(socket: &UdpSocket, mut take: impl FnMut(SocketAddr, &[u8])) -> Infallible {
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
    mut take: impl FnMut(SocketAddr, &[u8]),
) -> io::Result<usize> {
    let (mut buffers, mut control) = ([IoSliceMut::new(scratch)], nix::cmsg_space!(i32));
    let flags = MsgFlags::empty();
    let message = recvmsg(socket.as_raw_fd(), &mut buffers, Some(&mut control), flags)?;
    let size = message.cmsgs()?.find_map(|control| match control {
        ControlMessageOwned::UdpGroSegments(size @ 1..) => Some(size as usize),
        _ => None,
    });
    let (from, length) = (message.address.and_then(canonical), message.bytes);
    let (from, bytes) = (from.ok_or(io::ErrorKind::InvalidData)?, &scratch[..length]);
    match size {
        Some(size) => bytes.chunks(size).for_each(|datagram| take(from, datagram)),
        None => take(from, bytes),
    }
    Ok(size.map_or(1, |size| length.div_ceil(size)))
}

/// Drops what the kernel cannot take at once, as a full queue would.
pub fn send_to(socket: &UdpSocket, payload: &[u8], to: SocketAddr) {
    // Tokio's own `try_send_to` refuses until its reactor has seen a new socket.
    let send = || SockRef::from(socket).send_to(payload, &to.into());
    // The first attempt may only report an earlier datagram's ICMP error.
    if let Err(error) = send().or_else(|_| send()) {
        debug!("cannot send a datagram to {to}: {error}");
    }
}

/// Datagrams that can leave in one system call: by one socket, to one address, and all of one size
/// but the last. They leave when another does not fit, at the latest when the batch is dropped.
#[derive(Default)]
pub struct Batch {
    route: Option<(Arc<UdpSocket>, SocketAddr)>,
    bytes: Vec<u8>,
    size: usize,
}

impl Batch {
    pub fn push(&mut self, socket: &Arc<UdpSocket>, payload: &[u8], to: SocketAddr) {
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
        } else if self.send_together(&socket, to).is_err() {
            // Only singly does the kernel fragment what is too large for the route.
            (self.bytes.chunks(self.size)).for_each(|payload| send_to(&socket, payload, to));
        }
        self.bytes.clear();
    }

    fn send_together(&self, socket: &UdpSocket, to: SocketAddr) -> nix::Result<usize> {
        sendmsg(
            socket.as_raw_fd(),
            &[IoSlice::new(&self.bytes)],
            &[ControlMessage::UdpGsoSegments(&(self.size as u16))],
            MsgFlags::empty(),
            Some(&SockaddrStorage::from(to)),
        )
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
        let take = move |from, payload: &[u8]| arrivals.send((from, payload.to_vec())).unwrap();
        tokio::spawn(async move { for_each(&receiver, take).await });
        for expected in sent {
            assert_eq!(arrived.recv().await, Some(expected));
        }
    }
}
