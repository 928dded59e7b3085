//! The simulator's link model between UDP sockets on loopback, which needs no privilege.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use mpstack_sim::Link;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use socket2::SockRef;

use crate::scenario::PathSpec;

const IP_AND_UDP_HEADERS: usize = 28;
const STOP_CHECK: Duration = Duration::from_millis(50);

/// A relay that one client can send to in place of the server.
pub struct UdpLink {
    client_side: UdpSocket,
    server_side: UdpSocket,
    spec: PathSpec,
    sent_down: AtomicU64,
    stopped: AtomicBool,
}

impl UdpLink {
    pub fn open(entrance: SocketAddr, server: SocketAddr, spec: &PathSpec) -> io::Result<Self> {
        let client_side = UdpSocket::bind(entrance)?;
        let server_side = UdpSocket::bind((entrance.ip(), 0))?;
        server_side.connect(server)?;
        for socket in [&client_side, &server_side] {
            socket.set_nonblocking(true)?;
            SockRef::from(socket).set_recv_buffer_size(4 << 20)?;
        }
        Ok(Self {
            client_side,
            server_side,
            spec: spec.clone(),
            sent_down: AtomicU64::new(0),
            stopped: AtomicBool::new(false),
        })
    }

    /// The bytes that the server has sent into the link.
    pub fn sent_down(&self) -> u64 {
        self.sent_down.load(Ordering::Relaxed)
    }

    /// Makes [`Self::run`] return.
    pub fn stop(&self) {
        self.stopped.store(true, Ordering::Relaxed);
    }

    pub fn run(&self) -> io::Result<()> {
        let mut up = Link::<Vec<u8>>::new(self.spec.uplink(Duration::ZERO), 1);
        let mut down = Link::<Vec<u8>>::new(self.spec.downlink(Duration::ZERO), 2);
        let (origin, mut client, mut buffer) = (Instant::now(), None, vec![0; 1 << 16]);
        while !self.stopped.load(Ordering::Relaxed) {
            let due = up.next_wake().into_iter().chain(down.next_wake()).min();
            let wait = due.map_or(STOP_CHECK, |due| due.saturating_sub(origin.elapsed()));
            let sockets = [&self.client_side, &self.server_side];
            let mut sockets = sockets.map(|socket| PollFd::new(socket.as_fd(), PollFlags::POLLIN));
            match ppoll(&mut sockets, Some(wait.into()), None) {
                Ok(_) | Err(Errno::EINTR) => {}
                Err(error) => return Err(error.into()),
            }

            let now = origin.elapsed();
            while let Ok((length, from)) = self.client_side.recv_from(&mut buffer) {
                client = Some(from);
                up.send(now, buffer[..length].to_vec(), length + IP_AND_UDP_HEADERS);
            }
            while let Ok(length) = self.server_side.recv(&mut buffer) {
                self.sent_down.fetch_add(length as u64, Ordering::Relaxed);
                down.send(now, buffer[..length].to_vec(), length + IP_AND_UDP_HEADERS);
            }
            // A datagram that a socket refuses is lost, as on a real link.
            while let Some(datagram) = up.receive(now) {
                let _ = self.server_side.send(&datagram);
            }
            while let Some((datagram, client)) = down.receive(now).zip(client) {
                let _ = self.client_side.send_to(&datagram, client);
            }
        }
        Ok(())
    }
}
