//! Settings of an endpoint and of its connections.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use mpstack_sched::{MAX_PATHS, SchedulerFactory};

use crate::congestion::{CongestionControl, ControllerFactory, Group, IdleRestart, Priority};

/// Settings that hold for a whole [`Endpoint`](crate::Endpoint).
#[derive(Clone, Debug)]
#[must_use]
pub struct EndpointConfig {
    pub(crate) max_connections: usize,
    pub(crate) max_memory: usize,
    pub(crate) announced: Vec<SocketAddr>,
    pub(crate) deny_initial_joins: bool,
    pub(crate) share_path_estimates: bool,
    pub(crate) shard: u32,
    pub(crate) shards: u32,
}

impl Default for EndpointConfig {
    fn default() -> Self {
        Self {
            max_connections: 100_000,
            max_memory: 1 << 30,
            announced: Vec::new(),
            deny_initial_joins: false,
            share_path_estimates: true,
            shard: 0,
            shards: 1,
        }
    }
}

impl EndpointConfig {
    /// Connections past this number are refused. The default is 100,000.
    pub fn max_connections(mut self, count: usize) -> Self {
        self.max_connections = count;
        self
    }

    /// The most that all connections together buffer or offer as windows, beyond the 32 KiB each way
    /// that each is guaranteed. The default is 1 GiB.
    pub fn max_memory(mut self, bytes: usize) -> Self {
        self.max_memory = bytes;
        self
    }

    /// Offers this address to clients with ADD_ADDR. Port 0 stands for the connection's own port.
    /// The first 8 count.
    pub fn announce(mut self, address: SocketAddr) -> Self {
        if self.announced.len() < MAX_PATHS && !self.announced.contains(&address) {
            self.announced.push(address);
        }
        self
    }

    /// Tells clients to join announced addresses only (the C flag), as a server behind a load
    /// balancer must.
    pub fn deny_initial_joins(mut self, deny: bool) -> Self {
        self.deny_initial_joins = deny;
        self
    }

    /// Starts new subflows from what recent ones learned of the same path (RFC 9040). On by default.
    pub fn share_path_estimates(mut self, share: bool) -> Self {
        self.share_path_estimates = share;
        self
    }

    /// Makes this endpoint number `index` of `count` (at most 256) that share their addresses. It
    /// then picks only tokens and local ports that leave the remainder `index` when divided by `count`.
    pub fn shard(mut self, index: usize, count: usize) -> Self {
        self.shards = count.clamp(1, 256) as u32;
        self.shard = (index % self.shards as usize) as u32;
        self
    }
}

/// Settings of one connection, or of all that a listener accepts.
#[derive(Clone, Debug)]
#[must_use]
pub struct ConnectionConfig {
    pub(crate) scheduler: SchedulerFactory,
    pub(crate) congestion_control: CongestionControl,
    pub(crate) group: Option<Group>,
    pub(crate) is_group_pending: bool,
    pub(crate) priority: Priority,
    pub(crate) controller: Option<ControllerFactory>,
    pub(crate) multipath: bool,
    pub(crate) unsent_limit: Option<u64>,
    pub(crate) checksum: bool,
    pub(crate) send_buffer: Option<u64>,
    pub(crate) receive_buffer: Option<u64>,
    pub(crate) max_subflows: usize,
    pub(crate) join_delay: Duration,
    pub(crate) idle_restart: IdleRestart,
    pub(crate) pacing: bool,
    pub(crate) timeout: Duration,
    pub(crate) keepalive: Duration,
    pub(crate) local_ip: Option<IpAddr>,
    pub(crate) peer_speaks_mptcp: bool,
    pub(crate) udp_fallback: bool,
    peer_addresses: Vec<SocketAddr>,
}

impl Default for ConnectionConfig {
    fn default() -> Self {
        Self {
            scheduler: SchedulerFactory::default(),
            congestion_control: CongestionControl::default(),
            group: None,
            is_group_pending: false,
            priority: Priority::default(),
            controller: None,
            multipath: true,
            unsent_limit: None,
            checksum: false,
            send_buffer: None,
            receive_buffer: None,
            max_subflows: MAX_PATHS,
            join_delay: Duration::ZERO,
            idle_restart: IdleRestart::default(),
            pacing: true,
            timeout: Duration::from_secs(120),
            keepalive: Duration::from_secs(45),
            local_ip: None,
            peer_speaks_mptcp: false,
            udp_fallback: false,
            peer_addresses: Vec::new(),
        }
    }
}

/// The most that a self-tuning buffer grows to.
pub(crate) const MAX_TUNED_BUFFER: u64 = 64 << 20;

/// The address as packets carry it, without flow label or scope, if it names one port of one host.
pub(crate) fn destination(address: SocketAddr) -> Option<SocketAddr> {
    let (ip, port) = (address.ip(), address.port());
    (port != 0 && !ip.is_unspecified() && !ip.is_multicast()).then(|| SocketAddr::new(ip, port))
}

pub(crate) fn fixed_buffer(bytes: usize) -> Option<u64> {
    Some((bytes as u64).clamp(4 << 10, 512 << 20))
}

impl ConnectionConfig {
    /// What decides which path carries which data.
    pub fn scheduler(mut self, scheduler: impl Into<SchedulerFactory>) -> Self {
        self.scheduler = scheduler.into();
        self
    }

    /// The congestion control of every subflow.
    pub fn congestion_control(mut self, algorithm: CongestionControl) -> Self {
        (self.congestion_control, self.controller) = (algorithm, None);
        self
    }

    /// Congestion control of your own, in place of a built-in algorithm. On a path that a group
    /// shares, that of the first connection to use it counts.
    pub fn controller(mut self, factory: ControllerFactory) -> Self {
        self.controller = Some(factory);
        self
    }

    /// Takes writes only while fewer than this many bytes are unsent, as `TCP_NOTSENT_LOWAT` does,
    /// so that the application chooses its data late.
    pub fn unsent_limit(mut self, bytes: usize) -> Self {
        self.unsent_limit = Some((bytes as u64).max(1));
        self
    }

    /// Shares each path with the other connections of `group`. By default a connection has a
    /// controller of its own on each.
    pub fn group(mut self, group: Group) -> Self {
        self.group = Some(group);
        self
    }

    /// For a server that will call [`Stream::set_group`](crate::Stream::set_group). Until then the
    /// connection offers only a small window, since it could not take back one that is past that
    /// group's limit.
    pub fn group_pending(mut self, is_pending: bool) -> Self {
        self.is_group_pending = is_pending;
        self
    }

    /// Its claim on the paths that it shares with its [`group`](Self::group).
    pub fn priority(mut self, priority: Priority) -> Self {
        self.priority = priority;
        self
    }

    /// With `false`, speaks plain TCP only.
    pub fn multipath(mut self, multipath: bool) -> Self {
        self.multipath = multipath;
        self
    }

    /// Asks for DSS checksums, which detect middleboxes that rewrite payload. They are also used
    /// whenever the peer asks.
    pub fn checksum(mut self, checksum: bool) -> Self {
        self.checksum = checksum;
        self
    }

    /// Fixes the send buffer, between 4 KiB and 512 MiB. By default it tunes itself, up to 64 MiB.
    pub fn send_buffer(mut self, bytes: usize) -> Self {
        self.send_buffer = fixed_buffer(bytes);
        self
    }

    /// Fixes the receive buffer, between 4 KiB and 512 MiB. By default it tunes itself, up to 64 MiB.
    pub fn receive_buffer(mut self, bytes: usize) -> Self {
        self.receive_buffer = fixed_buffer(bytes);
        self
    }

    /// The most subflows at a time, from 1 to the default of 8.
    pub fn max_subflows(mut self, count: usize) -> Self {
        self.max_subflows = count.clamp(1, MAX_PATHS);
        self
    }

    /// Opens further subflows only this long after the first SYN, up to 1 s, or once 14 kB have been
    /// carried. That spares short connections their joins (RFC 8684 3.9.2). By default none wait.
    pub fn join_delay(mut self, delay: Duration) -> Self {
        self.join_delay = delay.min(Duration::from_secs(1));
        self
    }

    /// What becomes of a congestion window that goes unused.
    pub fn idle_restart(mut self, rule: IdleRestart) -> Self {
        self.idle_restart = rule;
        self
    }

    /// Spreads each window over the round trip. On by default.
    pub fn pacing(mut self, pacing: bool) -> Self {
        self.pacing = pacing;
        self
    }

    /// How long a connection outlives the loss of all its paths. The default is 120 s; opening one
    /// is given up after 30 s at the latest.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// How often a client probes idle subflows, so that NATs remember them. The default is 45 s, and
    /// the least 1 s.
    pub fn keepalive(mut self, interval: Duration) -> Self {
        self.keepalive = interval.clamp(Duration::from_secs(1), Duration::from_secs(86_400));
        self
    }

    /// Connects from this local address only.
    pub fn local_ip(mut self, ip: IpAddr) -> Self {
        self.local_ip = Some(ip);
        self
    }

    /// Says that the peer speaks MPTCP, so an answer without it is the path's fault. The connection
    /// then becomes plain TCP only once every path has had several chances to do better.
    pub fn peer_speaks_mptcp(mut self, known: bool) -> Self {
        self.peer_speaks_mptcp = known;
        self
    }

    /// Says that the peer also takes segments inside UDP, so that the
    /// [addresses for that](crate::LocalAddress::only_for_udp_fallback) can be used.
    pub fn udp_fallback(mut self, udp_fallback: bool) -> Self {
        self.udp_fallback = udp_fallback;
        self
    }

    /// Further addresses of the same peer, such as its A and AAAA records. Each link opens or joins
    /// by whichever of them it can reach. The first 8 that TCP can use count.
    pub fn peer_addresses(mut self, addresses: impl IntoIterator<Item = SocketAddr>) -> Self {
        self.peer_addresses.clear();
        for address in addresses.into_iter().filter_map(destination) {
            if self.peer_addresses.len() < MAX_PATHS && !self.peer_addresses.contains(&address) {
                self.peer_addresses.push(address);
            }
        }
        self
    }

    /// All of the peer's addresses, starting with `first`.
    pub(crate) fn peer(&self, first: SocketAddr) -> impl Iterator<Item = SocketAddr> {
        let others = self.peer_addresses.iter().copied();
        std::iter::once(first).chain(others.filter(move |&other| other != first))
    }

    /// Keeps the address that the application asked for, in case another wins the handshake.
    pub(crate) fn towards(mut self, remote: SocketAddr) -> Self {
        if !self.peer_addresses.is_empty() {
            self.peer_addresses = self.peer(remote).collect();
        }
        self
    }
}
