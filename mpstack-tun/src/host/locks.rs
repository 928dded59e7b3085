//! Locks between the stacks of one network namespace.
//!
//! Each is a socket with an abstract name. Those belong to the namespace, need no file system, and
//! are released by the kernel however their owner ends.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::{Duration, Instant};

use crate::addresses::NAME_PREFIX;

#[derive(Debug)]
pub(crate) struct Lock {
    _socket: UnixDatagram,
}

impl Lock {
    /// Held for a stack's lifetime. `None` if a running stack has the slot.
    pub(crate) fn slot(slot: u8) -> io::Result<Option<Self>> {
        Self::try_take(&slot.to_string())
    }

    /// Held while deciding on sysctls, which all stacks share.
    pub(crate) fn setup() -> io::Result<Self> {
        let started = Instant::now();
        while started.elapsed() < Duration::from_secs(20) {
            if let Some(lock) = Self::try_take("setup")? {
                return Ok(lock);
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        let message = format!(
            "another process keeps the lock @{NAME_PREFIX}/setup; `ss -xap` names it, so end it"
        );
        Err(io::Error::new(io::ErrorKind::TimedOut, message))
    }

    fn try_take(name: &str) -> io::Result<Option<Self>> {
        let address = SocketAddr::from_abstract_name(format!("{NAME_PREFIX}/{name}"))?;
        match UnixDatagram::bind_addr(&address) {
            Ok(socket) => Ok(Some(Self { _socket: socket })),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => Ok(None),
            Err(error) => Err(error),
        }
    }
}
