//! Describing a network before it runs.

use std::{net::SocketAddr, time::Duration};

use mpstack_core::{ConnectionConfig, EndpointConfig};

use super::{Network, Side};
use crate::LinkConfig;

const MAX_PATHS: usize = 8;

/// One way from the client to the server: an address of the client and a link in each direction.
#[derive(Clone, Debug)]
#[must_use]
pub struct Path {
    /// Indexed by the side that the link leads to.
    pub(super) links: [LinkConfig; 2],
    pub(super) mtu: u16,
    pub(super) backup: bool,
    pub(super) nat_timeout: Option<Duration>,
    pub(super) local_queue: bool,
}

impl Path {
    /// A clean path with this rate each way, this round trip and 50 ms queues.
    pub fn new(mbit: f64, rtt: Duration) -> Self {
        let link = LinkConfig::new(mbit).delay(rtt / 2);
        Self::from_links(link.clone(), link)
    }

    /// A path with one link towards the client and another towards the server.
    pub fn from_links(down: LinkConfig, up: LinkConfig) -> Self {
        Self {
            links: [down, up],
            mtu: 1500,
            backup: false,
            nat_timeout: None,
            local_queue: false,
        }
    }

    /// Changes both links: `path.links(|link| link.loss(0.01))`.
    pub fn links(mut self, change: impl Fn(LinkConfig) -> LinkConfig) -> Self {
        self.links = self.links.map(change);
        self
    }

    /// Changes the link towards one side.
    pub fn link_to(mut self, side: Side, change: impl FnOnce(LinkConfig) -> LinkConfig) -> Self {
        self.links[side as usize] = change(self.links[side as usize].clone());
        self
    }

    /// Sets the MTU of the client's interface, 1,500 by default.
    pub fn mtu(mut self, mtu: u16) -> Self {
        self.mtu = mtu;
        self
    }

    /// Marks the client's address as a backup.
    pub fn backup(mut self, backup: bool) -> Self {
        self.backup = backup;
        self
    }

    /// Puts the client behind a NAT that forgets a flow after `idle_timeout` without a packet.
    pub fn nat(mut self, idle_timeout: Duration) -> Self {
        self.nat_timeout = Some(idle_timeout);
        self
    }

    /// Counts the uplink's queue as the client's own, so that schedulers such as QAware see it.
    pub fn local_queue(mut self, visible: bool) -> Self {
        self.local_queue = visible;
        self
    }
}

/// Describes a [`Network`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct NetworkBuilder {
    pub(super) seed: u64,
    pub(super) ipv6: bool,
    pub(super) paths: Vec<Path>,
    pub(super) bottleneck: Option<[LinkConfig; 2]>,
    pub(super) endpoints: [EndpointConfig; 2],
    pub(super) connections: [ConnectionConfig; 2],
    pub(super) second_server_address: bool,
    pub(super) neighbours: u8,
}

impl NetworkBuilder {
    /// Seeds everything random: the links' faults and both hosts' keys and sequence numbers.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = seed;
        self
    }

    /// Uses IPv6 in place of IPv4.
    pub fn ipv6(mut self, ipv6: bool) -> Self {
        self.ipv6 = ipv6;
        self
    }

    /// Adds a path. The first opens connections.
    pub fn path(mut self, path: Path) -> Self {
        self.paths.push(path);
        self
    }

    /// Adds several paths.
    pub fn paths(mut self, paths: impl IntoIterator<Item = Path>) -> Self {
        self.paths.extend(paths);
        self
    }

    /// Makes every path cross one more link, next to the server, with this setting each way.
    pub fn bottleneck(self, link: LinkConfig) -> Self {
        self.bottleneck_links(link.clone(), link)
    }

    /// The same with one link towards the client and another towards the server.
    pub fn bottleneck_links(mut self, down: LinkConfig, up: LinkConfig) -> Self {
        self.bottleneck = Some([down, up]);
        self
    }

    /// Configures connections at both ends: scheduler, congestion control, buffers.
    pub fn config(mut self, config: ConnectionConfig) -> Self {
        self.connections = [config.clone(), config];
        self
    }

    /// Configures connections at one end.
    pub fn config_at(mut self, side: Side, config: ConnectionConfig) -> Self {
        self.connections[side as usize] = config;
        self
    }

    /// Configures one host.
    pub fn endpoint(mut self, side: Side, config: EndpointConfig) -> Self {
        self.endpoints[side as usize] = config;
        self
    }

    /// Gives the server a second address, which every path reaches, and has it announce that with
    /// ADD_ADDR.
    pub fn second_server_address(mut self, enabled: bool) -> Self {
        self.second_server_address = enabled;
        self
    }

    /// Adds this many clients beside the first, numbered from 1, for
    /// [`connect_from`](Network::connect_from). Each has its own stack and its own address on
    /// every path. They share the links, but not the first client's NAT, middlebox or interface.
    pub fn neighbours(mut self, count: u8) -> Self {
        self.neighbours = count;
        self
    }

    /// Starts both hosts at time zero, with the server listening.
    ///
    /// # Panics
    /// Unless there are one to eight paths.
    pub fn build(mut self) -> Network {
        let paths = self.paths.len();
        assert!(
            (1..=MAX_PATHS).contains(&paths),
            "a network needs 1 to {MAX_PATHS} paths, not {paths}"
        );
        if self.second_server_address {
            let address = SocketAddr::new(super::address::server(self.ipv6, 1), 0);
            let server = &mut self.endpoints[Side::Server as usize];
            *server = server.clone().announce(address);
        }
        Network::new(self)
    }
}
