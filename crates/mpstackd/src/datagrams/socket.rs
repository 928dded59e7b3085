//! The kernel's datagram sockets, read and written without waiting or a buffer each.

use std::{cell::RefCell, convert::Infallible, future::poll_fn, io, net::SocketAddr, task::ready};

use socket2::{Domain, SockRef, Socket, Type};
use tokio::{io::ReadBuf, net::UdpSocket};
use tracing::debug;

/// Holds the burst that a repaired loss releases. `net.core.rmem_max` and `wmem_max` cap it.
const BUFFER: usize = 2 << 20;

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
    socket.bind(&address.into())?;
    UdpSocket::from_std(socket.into())
}

/// Calls `take` with each datagram and its source, which is never an IPv4-mapped address.
pub async fn for_each(socket: &UdpSocket, mut take: impl FnMut(SocketAddr, &[u8])) -> Infallible {
    loop {
        let read = poll_fn(|cx| {
            SCRATCH.with_borrow_mut(|scratch| {
                let mut buffer = ReadBuf::new(scratch);
                let mut from = ready!(socket.poll_recv_from(cx, &mut buffer))?;
                from.set_ip(from.ip().to_canonical());
                take(from, buffer.filled());
                io::Result::Ok(()).into()
            })
        });
        if let Err(error) = read.await {
            debug!("cannot receive a datagram: {error}");
            tokio::task::yield_now().await;
        }
    }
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
