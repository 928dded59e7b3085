//! The socket options of a connection.

use std::net::SocketAddr;
use std::time::Duration;

use mpstack_core::{CongestionControl, ConnectionConfig, ControllerFactory, Group, Priority};
use mpstack_sched::SchedulerFactory;

use crate::canonical;

/// Beyond a LAN the first handshake takes longer than this, so only nearby connections wait.
const JOIN_DELAY: Duration = Duration::from_millis(10);

/// The settings of one connection, or of all that a listener accepts.
///
/// ```
/// use mpstack::{CongestionControl, Options, SchedulerKind};
///
/// let video = Options::default()
///     .scheduler(SchedulerKind::Sos)
///     .congestion_control(CongestionControl::Bbr)
///     .send_buffer(1 << 20);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) config: ConnectionConfig,
    /// The scheduler needs the uplinks' backlogs, which cost system calls to read.
    pub(crate) reads_local_queue: bool,
    pub(crate) udp_fallback: bool,
}

impl Default for Options {
    fn default() -> Self {
        let options = Self {
            config: ConnectionConfig::default().join_delay(JOIN_DELAY),
            reads_local_queue: false,
            udp_fallback: false,
        };
        options.scheduler(SchedulerFactory::default())
    }
}

impl Options {
    /// What decides which path carries which data: a [`SchedulerKind`](crate::SchedulerKind), or a
    /// [`SchedulerFactory`] for your own. It governs only what this end sends.
    pub fn scheduler(self, scheduler: impl Into<SchedulerFactory>) -> Self {
        let scheduler = scheduler.into();
        let reads_local_queue = scheduler.build().reads_local_queue();
        Self {
            config: self.config.scheduler(scheduler),
            reads_local_queue,
            ..self
        }
    }

    /// The congestion control of every subflow.
    pub fn congestion_control(self, algorithm: CongestionControl) -> Self {
        self.with(|config| config.congestion_control(algorithm))
    }

    /// Shares each path with the other connections of `group`, so that many load a link no more
    /// than one does. By default a connection has a controller of its own on each path.
    pub fn group(self, group: Group) -> Self {
        self.with(|config| config.group(group))
    }

    /// For a listener whose streams get their group later, once the client is known. Until then a
    /// stream offers only a small window, since it could not take back one that is past that
    /// group's [limit](Group::limit_memory).
    pub fn group_pending(self, is_pending: bool) -> Self {
        self.with(|config| config.group_pending(is_pending))
    }

    /// Its priority on the paths that it shares with its [`group`](Self::group).
    pub fn priority(self, priority: Priority) -> Self {
        self.with(|config| config.priority(priority))
    }

    /// Congestion control of your own, in place of a built-in algorithm.
    pub fn controller(self, factory: ControllerFactory) -> Self {
        self.with(|config| config.controller(factory))
    }

    /// Takes writes only while fewer than this many bytes are unsent, as `TCP_NOTSENT_LOWAT` does,
    /// so that the application chooses its data late.
    pub fn unsent_limit(self, bytes: usize) -> Self {
        self.with(|config| config.unsent_limit(bytes))
    }

    /// With `false`, speaks plain TCP on one path.
    pub fn multipath(self, multipath: bool) -> Self {
        self.with(|config| config.multipath(multipath))
    }

    /// Asks for checksums that detect middleboxes which rewrite payload (RFC 8684 3.3). They are
    /// off unless either end asks.
    pub fn checksum(self, checksum: bool) -> Self {
        self.with(|config| config.checksum(checksum))
    }

    /// Fixes the send buffer, between 4 KiB and 512 MiB. By default it tunes itself, up to 64 MiB.
    pub fn send_buffer(self, bytes: usize) -> Self {
        self.with(|config| config.send_buffer(bytes))
    }

    /// Fixes the receive buffer, between 4 KiB and 512 MiB. By default it tunes itself, up to 64 MiB.
    pub fn receive_buffer(self, bytes: usize) -> Self {
        self.with(|config| config.receive_buffer(bytes))
    }

    /// The most subflows at a time, from 1 to the default of 8.
    pub fn max_subflows(self, count: usize) -> Self {
        self.with(|config| config.max_subflows(count))
    }

    /// How long a connection outlives the loss of all its paths. The default is two minutes.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.with(|config| config.timeout(timeout))
    }

    /// How often a client probes idle subflows, so that NATs remember them. The default is 45 s.
    pub fn keepalive(self, interval: Duration) -> Self {
        self.with(|config| config.keepalive(interval))
    }

    /// Says that the peer speaks MPTCP, so an answer without it is the link's fault. The connection
    /// then falls back to plain TCP only after several attempts on every link.
    pub fn peer_speaks_mptcp(self, known: bool) -> Self {
        self.with(|config| config.peer_speaks_mptcp(known))
    }

    /// For the TUN carrier, with mpstack at both ends. A listener then takes the UDP carrier too, on
    /// the same port. A client moves a link to that carrier by itself, inside its open connections, while
    /// the link strips or blocks MPTCP.
    pub fn udp_fallback(self, udp_fallback: bool) -> Self {
        Self {
            udp_fallback,
            ..self.with(|config| config.udp_fallback(udp_fallback))
        }
    }

    /// Further addresses of the same peer, such as its A and AAAA records. Each link opens or joins
    /// by whichever of them it can reach. The first 8 count.
    pub fn peer_addresses(self, addresses: impl IntoIterator<Item = SocketAddr>) -> Self {
        self.with(|config| config.peer_addresses(addresses.into_iter().map(canonical)))
    }

    fn with(self, change: impl FnOnce(ConnectionConfig) -> ConnectionConfig) -> Self {
        Self {
            config: change(self.config),
            ..self
        }
    }
}
