//! Locks between the stacks of one network namespace.
//!
//! Each is a socket with an abstract name. Those belong to the namespace, need no file system, and
//! are released by the kernel however their owner ends.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::{Duration, Instant};

use crate::addresses::NAME_PREFIX;

/// Removing a device waits for the kernel's other users of it, usually for some tens of milliseconds.
const EXIT_TIME: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub(crate) struct Lock {
    _socket: UnixDatagram,
}

impl Lock {
    /// Held for a stack's lifetime. `None` if a running stack has the slot.
    pub(crate) fn slot(slot: u8) -> io::Result<Option<Self>> {
        Self::try_take(&slot.to_string())
    }

    /// Whether the slot is free, or soon will be. A dying process loses its device first.
    pub(crate) fn frees_up(slot: u8) -> bool {
        matches!(Self::take_within(&slot.to_string(), EXIT_TIME), Ok(Some(_)))
    }

    /// Held while deciding on sysctls, which all stacks share.
    pub(crate) fn setup() -> io::Result<Self> {
        Self::take_within("setup", Duration::from_secs(20))?.ok_or_else(|| {
            let message = format!(
                "another process keeps the lock @{NAME_PREFIX}/setup; `ss -xap` names it, so end it"
            );
            io::Error::new(io::ErrorKind::TimedOut, message)
        })
    }

    fn take_within(name: &str, patience: Duration) -> io::Result<Option<Self>> {
        let started = Instant::now();
        loop {
            match Self::try_take(name)? {
                None if started.elapsed() < patience => {
                    std::thread::sleep(Duration::from_millis(5))
                }
                lock => return Ok(lock),
            }
        }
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
