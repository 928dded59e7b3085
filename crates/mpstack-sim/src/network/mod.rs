//! A client and a server, joined by paths, on a virtual clock.

mod address;
mod application;
mod builder;
mod clock;
mod datagrams;
mod error;
mod faults;
mod forward;
mod host;
mod middlebox;
mod nat;
mod observe;
mod pattern;
mod route;
mod socket;

use std::{
    collections::{BTreeMap, VecDeque},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use mpstack_core::{ConnectionConfig, Endpoint, Instant, LocalAddress};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::{Link, Side, Socket, packet::Packet};
use application::Application;
pub use application::SocketStatus;
pub use builder::{NetworkBuilder, Path};
pub use error::SimError;
use host::{HostId, Node};
pub use middlebox::{Middlebox, Wire};
pub use observe::Delivery;
use route::Route;
pub use route::Traffic;

const SERVER_PORT: u16 = 8000;

type Action = Box<dyn FnOnce(&mut Network)>;

/// A client and a server, joined by paths, on a virtual clock.
///
/// Time passes only inside [`run_until`](Self::run_until) and the calls built on it. Paths are
/// numbered from 0 in the order in which they were added; any other number panics.
pub struct Network {
    settings: NetworkBuilder,
    rng: ChaCha8Rng,
    now: Duration,
    /// Indexed by [`HostId::index`].
    hosts: Vec<Node>,
    routes: Vec<Route>,
    /// Indexed by the side that the packets go to.
    bottleneck: Option<[Link<Packet>; 2]>,
    plain_udp: Option<datagrams::PlainUdp>,
    connections: BTreeMap<u32, [Application; 2]>,
    connections_opened: u32,
    /// Watched sockets whose status has changed.
    changed: VecDeque<Socket>,
    last_port: u16,
    /// Keyed by time, then by the order in which they were added.
    agenda: BTreeMap<(Duration, u64), Action>,
    actions_added: u64,
    /// A failure inside a call that cannot report it. The next run returns it.
    failure: Option<SimError>,
    observers: observe::Observers,
    /// Packets that a host has just made, and buffers of delivered ones to use again.
    outgoing: Vec<(IpAddr, Packet)>,
    spare_buffers: Vec<Vec<u8>>,
}

impl Network {
    /// Starts to describe a network.
    pub fn builder() -> NetworkBuilder {
        NetworkBuilder::default()
    }

    fn new(settings: NetworkBuilder) -> Self {
        let mut rng = ChaCha8Rng::seed_from_u64(settings.seed);
        let hosts = (settings.endpoints.clone()).map(|config| Node::new(config, rng.random()));
        let routes = (0..settings.paths.len()).map(|i| Route::new(i, &settings, || rng.random()));
        let routes = routes.collect();
        let both_ways =
            |links: [crate::LinkConfig; 2]| links.map(|link| Link::new(link, rng.random()));
        let mut network = Self {
            bottleneck: settings.bottleneck.clone().map(both_ways),
            settings,
            rng,
            now: Duration::ZERO,
            hosts: hosts.into(),
            routes,
            plain_udp: None,
            connections: BTreeMap::new(),
            connections_opened: 0,
            changed: VecDeque::new(),
            last_port: SERVER_PORT,
            agenda: BTreeMap::new(),
            actions_added: 0,
            failure: None,
            observers: observe::Observers::from_environment(),
            outgoing: Vec::new(),
            spare_buffers: Vec::new(),
        };
        Side::BOTH.into_iter().for_each(|side| network.boot(side));
        (1..=network.settings.neighbours).for_each(|client| network.add_neighbour(client));
        network
    }

    fn add_neighbour(&mut self, client: u8) {
        let config = self.settings.endpoints[Side::Client as usize].clone();
        let mut host = Node::new(config, self.rng.random());
        for route in &self.routes {
            (host.endpoint()).add_address(instant(self.now), route.local_address_of(client));
        }
        self.hosts.push(host);
    }

    /// Gives a fresh host its addresses and, if it is the server, its listener.
    fn boot(&mut self, side: Side) {
        let now = instant(self.now);
        let endpoint = self.hosts[side as usize].endpoint();
        if side == Side::Client {
            for route in self.routes.iter().filter(|route| route.is_up) {
                endpoint.add_address(now, route.local_address_of(0));
            }
            return;
        }
        for index in 0..=u8::from(self.settings.second_server_address) {
            let ip = address::server(self.settings.ipv6, index);
            endpoint.add_address(now, LocalAddress::new(ip));
        }
        let config = self.settings.connections[side as usize].clone();
        self.failure = self
            .listen(SERVER_PORT, config)
            .err()
            .or(self.failure.take());
    }

    fn listen(&mut self, port: u16, config: ConnectionConfig) -> Result<(), SimError> {
        let any: IpAddr = match self.settings.ipv6 {
            true => Ipv6Addr::UNSPECIFIED.into(),
            false => Ipv4Addr::UNSPECIFIED.into(),
        };
        Ok(self
            .endpoint(Side::Server)
            .listen((any, port).into(), config)?)
    }

    /// The simulated time since the network was built.
    pub fn now(&self) -> Duration {
        self.now
    }

    /// The same time, as the core's methods take it.
    pub fn instant(&self) -> mpstack_core::Instant {
        instant(self.now)
    }

    /// A host's stack, for its counters and settings.
    pub fn endpoint(&mut self, side: Side) -> &mut Endpoint {
        self.hosts[side as usize].endpoint()
    }

    /// How many connections a host's stack still holds, closing ones included.
    pub fn connection_count(&self, side: Side) -> usize {
        self.hosts[side as usize].connection_count()
    }

    /// How many paths there are.
    pub fn path_count(&self) -> usize {
        self.routes.len()
    }

    /// The client's own address on a path.
    pub fn client_ip(&self, path: usize) -> IpAddr {
        self.routes[path].client_ip
    }

    /// The address on a path of the first client, 0, or of a
    /// [neighbour](NetworkBuilder::neighbours).
    pub fn ip_of(&self, client: u8, path: usize) -> IpAddr {
        self.routes[path].ip_of(client)
    }

    /// The path of a subflow, from the client's address as either side knows it.
    pub fn path_of(&self, client_ip: IpAddr) -> Option<usize> {
        let has = |route: &Route| {
            (Side::BOTH.iter()).any(|&side| route.client_at(side, client_ip).is_some())
        };
        self.routes.iter().position(has)
    }

    /// Where the server listens.
    pub fn server_address(&self) -> SocketAddr {
        SocketAddr::new(address::server(self.settings.ipv6, 0), SERVER_PORT)
    }
}

fn instant(time: Duration) -> Instant {
    Instant::from_nanos(time.as_nanos() as u64)
}
