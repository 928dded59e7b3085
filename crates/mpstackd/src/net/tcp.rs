//! Kernel TCP sockets that end in a reset unless we say otherwise.

use std::{io, net::SocketAddr, os::fd::AsFd, time::Duration};

use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::net::{TcpListener, TcpStream};

/// Finds a peer that vanished, within two minutes.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(60))
    .with_interval(Duration::from_secs(10))
    .with_retries(6);

/// Readies a socket for relaying. A zero linger time turns every way of closing it into a reset,
/// even the death of the process, so a cut stream can never pass for a whole one.
pub fn prepare(socket: &impl AsFd) -> io::Result<()> {
    let socket = SockRef::from(socket);
    socket.set_linger(Some(Duration::ZERO))?;
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&KEEPALIVE)
}

/// Closes a prepared socket in the orderly way: what was written still arrives.
pub fn close(stream: TcpStream) -> io::Result<()> {
    SockRef::from(&stream).set_linger(None)
}

/// The sockets that it accepts inherit its preparation.
pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(
        Domain::for_address(address),
        Type::STREAM.nonblocking(),
        None,
    )?;
    socket.set_reuse_address(true)?;
    prepare(&socket)?;
    socket.bind(&address.into())?;
    // The kernel lowers this to net.core.somaxconn.
    socket.listen(i32::MAX)?;
    TcpListener::from_std(socket.into())
}
