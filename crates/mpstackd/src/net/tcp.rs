//! Kernel TCP sockets that end in a reset unless we say otherwise.

use std::{
    io,
    net::{Shutdown, SocketAddr},
    time::Duration,
};

use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::{
    net::{TcpListener, TcpStream},
    time::sleep,
};

use crate::os::unacknowledged_bytes;

/// Finds a peer that vanished, within two minutes.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(60))
    .with_interval(Duration::from_secs(10));

/// Readies a socket for relaying. A zero linger time turns every way of closing it into a reset,
/// even the death of the process, so a cut stream can never pass for a whole one.
pub fn prepare(socket: &Socket) -> io::Result<()> {
    socket.set_linger(Some(Duration::ZERO))?;
    socket.set_tcp_nodelay(true)?;
    // What may wait in a socket beyond its peer's window: a millisecond at a gigabit.
    #[cfg(target_os = "linux")]
    socket.set_tcp_notsent_lowat(128 * 1024)?;
    // Otherwise nobody could listen on its port while it lasts. On Windows it would let
    // another program take the port.
    socket.set_reuse_address(cfg!(unix))?;
    #[cfg(unix)]
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_retries(6))?;
    socket.set_tcp_keepalive(&KEEPALIVE)
}

/// Lets a prepared socket close in the orderly way when it is dropped.
pub fn release(stream: &TcpStream) {
    SockRef::from(stream).set_linger(None).ok();
}

/// Closes a prepared socket in the orderly way, once its peer has all that was written. Closing it
/// sooner would lose that if anything is unread, or if the peer pauses for minutes.
pub async fn close(stream: TcpStream) {
    release(&stream);
    SockRef::from(&stream).shutdown(Shutdown::Write).ok();
    delivered(&stream).await;
}

/// Waits until the peer has acknowledged all that was written, or the connection is gone. The
/// kernel has no event for that.
pub async fn delivered(stream: &TcpStream) {
    let mut pause = Duration::from_millis(1);
    while unacknowledged_bytes(stream).is_ok_and(|bytes| bytes > 0) && stream.peer_addr().is_ok() {
        sleep(pause).await;
        pause = Duration::from_secs(1).min(2 * pause);
    }
}

/// The sockets that it accepts inherit its preparation.
pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    prepare(&socket)?;
    socket.bind(&address.into())?;
    // The kernel lowers this to net.core.somaxconn.
    socket.listen(i32::MAX)?;
    TcpListener::from_std(socket.into())
}
