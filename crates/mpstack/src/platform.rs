//! What a stack asks of the operating system, in Linux's own way or in one that works anywhere.

use std::io;

use mpstack_tun::{Finding, Lane, Snapshot};

/// Returns the packets that wait to leave by an uplink.
pub(crate) type QueueReader = Box<dyn FnMut() -> u32 + Send>;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Platform {
    /// Interfaces are polled, timers and sockets are tokio's, and ICMP errors go unread.
    pub is_portable: bool,
    pub read_host: fn() -> io::Result<Snapshot>,
}

impl Platform {
    pub(crate) const NATIVE: Self = Self {
        is_portable: cfg!(not(target_os = "linux")),
        read_host: Snapshot::take,
    };

    #[cfg(feature = "portable")]
    pub(crate) const PORTABLE: Self = Self {
        is_portable: true,
        read_host: Snapshot::take_portably,
    };

    /// For a host that restricts reading its interfaces, as Android does. It reports none.
    pub(crate) const BLIND: Self = Self {
        is_portable: true,
        read_host: || Ok(Snapshot::default()),
    };

    pub(crate) fn queue_reader(self, lane: &Lane) -> io::Result<Option<QueueReader>> {
        match lane {
            #[cfg(target_os = "linux")]
            lane if !self.is_portable => {
                let mut probe = mpstack_tun::QueueProbe::new(lane)?;
                // It fails only for a link that has just gone.
                Ok(Some(Box::new(move || probe.packets().unwrap_or(0))))
            }
            _ => Ok(None),
        }
    }

    pub(crate) fn socket_obstacle(self, lane: &Lane) -> Option<Finding> {
        match lane {
            #[cfg(target_os = "linux")]
            lane if !self.is_portable => lane.socket_obstacle(),
            _ => None,
        }
    }
}
