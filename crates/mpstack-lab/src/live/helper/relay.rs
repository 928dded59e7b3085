//! The peer that `mpstackd` is measured against: a plain proxy between the kernel's TCP and MPTCP.
//!
//! Like `mpstackd` it is one process with one event loop. It copies through one large buffer and
//! keeps per connection only what the other side would not take yet.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr};

use anyhow::Result;
use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Token};
use nix::errno::Errno;
use slab::Slab;
use socket2::{Domain, Protocol, Socket, Type};

const BUFFER: usize = 256 * 1024;
/// Tokens from here on are listeners; below, `2 * connection + side`.
const FIRST_LISTENER: usize = usize::MAX / 2;

/// Relays connections until the process is killed. `addresses` are pairs: where to listen, then
/// where to connect. A server accepts MPTCP and opens TCP; a client does the opposite.
pub fn relay(server: bool, cc: Option<&str>, addresses: &[SocketAddr]) -> Result<()> {
    let (accepted, opened) = match server {
        true => (Protocol::MPTCP, Protocol::TCP),
        false => (Protocol::TCP, Protocol::MPTCP),
    };
    let mut poll = Poll::new()?;
    let mut routes = Vec::new();
    for &[from, to] in addresses.as_chunks().0 {
        let socket = open(from, accepted, cc)?;
        socket.bind(&from.into())?;
        socket.listen(4096)?;
        let mut listener = TcpListener::from_std(socket.into());
        let token = Token(FIRST_LISTENER + routes.len());
        poll.registry()
            .register(&mut listener, token, Interest::READABLE)?;
        routes.push((listener, to));
    }
    println!("ready");

    let (mut events, mut buffer) = (Events::with_capacity(256), vec![0; BUFFER]);
    let mut connections = Slab::<[Side; 2]>::new();
    loop {
        match poll.poll(&mut events, None) {
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            polled => polled?,
        }
        for event in &events {
            let token = event.token().0;
            if let Some((listener, to)) = routes.get(token.wrapping_sub(FIRST_LISTENER)) {
                while let Ok((inbound, _)) = listener.accept() {
                    let mut sides = [inbound, connect(*to, opened, cc)?].map(Side::new);
                    for (index, side) in sides.iter_mut().enumerate() {
                        let token = Token(2 * connections.vacant_key() + index);
                        let interest = Interest::READABLE | Interest::WRITABLE;
                        poll.registry()
                            .register(&mut side.stream, token, interest)?;
                    }
                    connections.insert(sides);
                }
            } else if let Some(sides) = connections.get_mut(token / 2) {
                sides[token % 2].readable |= event.is_readable() || event.is_error();
                let [a, b] = sides;
                let moved = a.pump(b, &mut buffer).and_then(|()| b.pump(a, &mut buffer));
                if moved.is_err() || (a.ended && b.ended) {
                    connections.remove(token / 2);
                }
            }
        }
    }
}

fn open(like: SocketAddr, protocol: Protocol, cc: Option<&str>) -> io::Result<Socket> {
    let socket = Socket::new(
        Domain::for_address(like),
        Type::STREAM.nonblocking(),
        Some(protocol),
    )?;
    socket.set_tcp_nodelay(true)?;
    if let Some(cc) = cc.filter(|_| protocol == Protocol::MPTCP) {
        socket.set_tcp_congestion(cc.as_bytes())?;
    }
    Ok(socket)
}

fn connect(to: SocketAddr, protocol: Protocol, cc: Option<&str>) -> io::Result<TcpStream> {
    let socket = open(to, protocol, cc)?;
    match socket.connect(&to.into()) {
        Err(error) if error.raw_os_error() != Some(Errno::EINPROGRESS as i32) => Err(error),
        _ => Ok(TcpStream::from_std(socket.into())),
    }
}

struct Side {
    stream: TcpStream,
    readable: bool,
    /// Read from this side and not yet taken by the other.
    waiting: Vec<u8>,
    ended: bool,
}

impl Side {
    fn new(stream: TcpStream) -> Self {
        Self {
            stream,
            readable: false,
            waiting: Vec::new(),
            ended: false,
        }
    }

    fn pump(&mut self, other: &mut Self, buffer: &mut [u8]) -> io::Result<()> {
        let written = other.write_some(&self.waiting)?;
        self.waiting.drain(..written);
        while self.readable && !self.ended && self.waiting.is_empty() {
            match self.stream.read(buffer) {
                Ok(0) => {
                    self.ended = true;
                    other.stream.shutdown(Shutdown::Write)?;
                }
                Ok(length) => {
                    let written = other.write_some(&buffer[..length])?;
                    self.waiting.extend_from_slice(&buffer[written..length]);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.readable = false,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn write_some(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut written = 0;
        while written < bytes.len() {
            match self.stream.write(&bytes[written..]) {
                Ok(length) => written += length,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        Ok(written)
    }
}
