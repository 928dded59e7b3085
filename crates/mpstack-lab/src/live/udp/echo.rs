//! A server that sends every datagram back.

use std::collections::BTreeSet;
use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use super::{MAX_DATAGRAM, POLL};

/// Dropping it stops it.
#[derive(Debug)]
pub struct Echo {
    sources: Arc<Mutex<BTreeSet<SocketAddr>>>,
}

impl Echo {
    /// Answers on this socket.
    pub fn start(socket: UdpSocket) -> io::Result<Self> {
        socket.set_read_timeout(Some(POLL))?;
        let sources = Arc::<Mutex<BTreeSet<_>>>::default();
        let shared = Arc::downgrade(&sources);
        thread::spawn(move || {
            let mut buffer = vec![0; MAX_DATAGRAM];
            while let Some(sources) = shared.upgrade() {
                if let Ok((length, source)) = socket.recv_from(&mut buffer) {
                    (sources.lock().unwrap_or_else(PoisonError::into_inner)).insert(source);
                    // An answer that cannot be sent is a loss, which the caller counts.
                    let _ = socket.send_to(&buffer[..length], source);
                }
            }
        });
        Ok(Self { sources })
    }

    /// Every address that it has heard from.
    pub fn sources(&self) -> BTreeSet<SocketAddr> {
        let sources = self.sources.lock();
        sources.unwrap_or_else(PoisonError::into_inner).clone()
    }
}
