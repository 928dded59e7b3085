//! The kernel's datagram sockets, read and written without waiting or a buffer each.

use std::{
    cell::RefCell,
    convert::Infallible,
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use socket2::{Domain, Socket, Type};
use tokio::{io::Interest, net::UdpSocket};
use tracing::debug;

use crate::os::udp::{self, read, send};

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
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    socket.set_nonblocking(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_recv_buffer_size(BUFFER)?;
    socket.set_send_buffer_size(BUFFER)?;
    udp::prepare(&socket, address)?;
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

/// Drops what the kernel cannot take at once, as a full queue would.
pub fn send_to(socket: &UdpSocket, payload: &[u8], ends: Ends) {
    // The first attempt may only report an earlier datagram's ICMP error, or the local address may be
    // one for broadcasts.
    let sent = send(socket, payload, ends, None).or_else(|_| send(socket, payload, ends, None));
    if let Err(error) = sent.or_else(|_| send(socket, payload, ends.peer.into(), None)) {
        debug!("cannot send a datagram to {}: {error}", ends.peer);
    }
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
