//! The ends of a QUIC or WebRTC flow, each on a socket and a thread.

use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use nix::poll::{PollFd, PollFlags, ppoll};
use socket2::SockRef;

use super::{MAX_DATAGRAM, POLL};
use crate::senders::{Peer, Tally};

/// Room for what a tunnel releases at once after it has waited for a lost datagram.
const RECEIVE_BUFFER: usize = 4 << 20;

type Shared = Mutex<Box<dyn Peer>>;

/// It runs until it is stopped or dropped.
pub struct Peers {
    began: Instant,
    ends: [Arc<Shared>; 2],
    threads: [JoinHandle<Result<()>>; 2],
}

impl Peers {
    /// Starts the client's end and the server's, which answers whoever wrote to it last.
    pub fn start(ends: [Box<dyn Peer>; 2], client: UdpSocket, server: UdpSocket) -> Result<Self> {
        let (began, address) = (Instant::now(), server.local_addr()?);
        let ends = ends.map(|peer| Arc::new(Mutex::new(peer)));
        let threads = [(&ends[0], client, Some(address)), (&ends[1], server, None)].map(
            |(peer, socket, remote)| {
                let peer = Arc::downgrade(peer);
                thread::spawn(move || run(&peer, &socket, remote, began))
            },
        );
        Ok(Self {
            began,
            ends,
            threads,
        })
    }

    /// What each end has received so far.
    pub fn tallies(&self) -> [Tally; 2] {
        (self.ends.each_ref()).map(|peer| lock(peer).tally(self.began.elapsed()))
    }

    /// Ends the flow, and fails if it had already failed.
    pub fn stop(self) -> Result<()> {
        drop(self.ends);
        let mut threads = self.threads.into_iter();
        threads.try_for_each(|thread| thread.join().map_err(|_| anyhow!("a sender panicked"))?)
    }
}

fn lock(peer: &Shared) -> MutexGuard<'_, Box<dyn Peer>> {
    peer.lock().unwrap_or_else(PoisonError::into_inner)
}

fn run(
    peer: &Weak<Shared>,
    socket: &UdpSocket,
    mut remote: Option<SocketAddr>,
    began: Instant,
) -> Result<()> {
    socket.set_nonblocking(true)?;
    SockRef::from(socket).set_recv_buffer_size(RECEIVE_BUFFER)?;
    SockRef::from(socket).set_send_buffer_size(RECEIVE_BUFFER)?;
    let mut buffer = vec![0; MAX_DATAGRAM];
    while let Some(peer) = peer.upgrade() {
        let arrived = socket.recv_from(&mut buffer).ok();
        if let Some((length, from)) = arrived {
            remote = Some(from);
            lock(&peer).receive(began.elapsed(), &buffer[..length])?;
        }
        // What cannot be sent is lost, and the sender finds that out.
        let send = &mut |datagram: &[u8]| _ = remote.map(|to| socket.send_to(datagram, to));
        let due = lock(&peer).poll(began.elapsed(), send)?;
        if arrived.is_none() {
            let wait = due.unwrap_or(Duration::MAX).saturating_sub(began.elapsed());
            let readable = &mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)];
            ppoll(readable, Some(wait.min(POLL).into()), None).ok();
        }
    }
    Ok(())
}
